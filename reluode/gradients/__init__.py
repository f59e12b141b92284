"""The cost of a control, its gradient by the adjoint, and checks of that gradient."""
