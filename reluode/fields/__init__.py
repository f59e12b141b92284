"""Fields: maps from one layer's parameters and a state to a velocity, with all that each knows.

- `base` has the protocols `Field` and `ClosedForm`, and `activations` the functions σ.
- `neural` has the neurons, and `affine` the control-affine systems. Neither imports the other.
- `descriptions` rebuilds a field of either kind from a control file.
"""

from reluode.fields.activations import Activation, ActivationLike
from reluode.fields.base import ClosedForm, Field, Params, State
from reluode.fields.neural.momentum import Momentum
from reluode.fields.neural.neurons import RELU, Neurons

__all__ = [
    "RELU",
    "Activation",
    "ActivationLike",
    "ClosedForm",
    "Field",
    "Momentum",
    "Neurons",
    "Params",
    "State",
]
