"""Learning the control: the objective, its adjoint, gradient checks, training and sweeps."""
