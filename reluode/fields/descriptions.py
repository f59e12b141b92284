"""Rebuilding a field from what its `describe` wrote into a control file."""

from collections.abc import Callable
from typing import Any

from reluode._base.checks import require_choice
from reluode.fields.affine import classical
from reluode.fields.affine.families import activated_fields, five_fields, polynomial_fields
from reluode.fields.affine.systems import VectorFields
from reluode.fields.base import Field
from reluode.fields.neural.momentum import Momentum
from reluode.fields.neural.neurons import Neurons


def from_description(meta: dict[str, Any]) -> Field:
    """The field that a control file describes."""
    neurons: dict[str, Callable[[], Field]] = {
        "neurons": lambda: Neurons(meta["activation"]),
        "momentum": lambda: Momentum(Neurons(meta["activation"])),
    }
    systems: dict[str, Callable[[], VectorFields]] = {
        "system": lambda: _classical(meta["name"], meta["arguments"]),
        "five": lambda: five_fields(meta["m"], meta["cutoff"]),
        "polynomial": lambda: polynomial_fields(meta["polynomials"]),
        "neural": lambda: activated_fields("neural", meta["C"], meta["b"], meta["mix"]),
        "tanh": lambda: activated_fields("tanh", meta["C"], meta["b"], meta["mix"]),
    }
    kind = meta["field"]
    require_choice(kind, "the field", neurons | systems)
    return neurons[kind]() if kind in neurons else systems[kind]().with_drift(meta.get("drift"))


def _classical(name: str, arguments: dict[str, float]) -> VectorFields:
    require_choice(name, "the system", classical.NAMED)
    return classical.NAMED[name](**arguments)
