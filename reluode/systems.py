"""Ready-made control-affine systems. Equal arguments give equal systems, which save by name."""

from reluode.fields.affine.classical import (
    bloch,
    brockett,
    car,
    chained,
    double_integrator,
    spins,
    trailers,
    unicycle,
)

__all__ = [
    "bloch",
    "brockett",
    "car",
    "chained",
    "double_integrator",
    "spins",
    "trailers",
    "unicycle",
]
