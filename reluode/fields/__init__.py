"""Fields."""

from reluode.fields.neurons import (
    RELU,
    THIN,
    Activation,
    Field,
    Momentum,
    Neurons,
    Params,
    State,
    contract,
)

__all__ = [
    "RELU",
    "THIN",
    "Activation",
    "Field",
    "Momentum",
    "Neurons",
    "Params",
    "State",
    "contract",
]
