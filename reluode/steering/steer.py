"""`steer`: a control of fixed vector fields whose ODE flow takes sources to targets."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from threadpoolctl import threadpool_limits

from reluode._base import checks, keys
from reluode._base.errors import ReluodeError
from reluode._base.progress import reporting
from reluode._base.scales import half_ranges
from reluode.fields.families import five_fields
from reluode.fields.systems import VectorField, VectorFields, as_fields
from reluode.models.transport import Transport, distinct_pairs
from reluode.steering.model import Model
from reluode.steering.obstacles import obstacle
from reluode.steering.search import FEW, Search
from reluode.steering.units import normalising

Readout = Literal["identity", "displacement"]
MAX_STATE = 400  # N·m


@dataclass(frozen=True, eq=False, kw_only=True)
class Steering(Transport):
    """`error` is the largest miss in any coordinate, by a diffrax solve of the returned control
    that shares nothing with the search. `stretch` is the largest norm of the flow's Jacobian at a
    source: the factor by which it magnifies an error in that point."""

    error: float
    stretch: float
    seconds: float

    @property
    def cost(self) -> float:
        """∫ |u| dt."""
        return self.control.l1_cost

    def __repr__(self) -> str:
        gain = "" if self.gain is None else f", gain={self.gain:.4g}"
        return (
            f"Steering({'converged' if self.converged else 'NOT CONVERGED'}, "
            f"error={self.error:.2g}, "
            f"layers={self.layers}, cost={self.cost:.4g}, stretch={self.stretch:.3g}{gain})"
        )


def steer(
    fields: VectorFields | Sequence[VectorField],
    sources: Any,
    targets: Any,
    *,
    key: Any,
    readout: Readout = "identity",
    tolerance: float | None = None,
    budget: float = 300.0,
    progress: bool | Callable[..., None] = False,
) -> Steering:
    """Steer all the sources [N, m] to their targets with one control of horizon 1.

    With the "displacement" readout the targets are λ(X − x), and the gain λ is solved for too.
    `tolerance` defaults to 1e-7 of each target coordinate's half range, and no less than 1e-11 of
    the widest. The search stops after `budget` seconds; check `converged`, since it then returns
    its best control. `key` is a JAX key or a seed.
    """
    started = time.monotonic()
    checks.require_float64("Steering")
    checks.require_choice(readout, "the readout", get_args(Readout))
    checks.require_positive(budget, "the time budget")
    rng, direct = keys.generator(key), readout == "identity"
    x, y, _ = distinct_pairs(sources, targets, merging=not direct)
    checks.require_size(x.size, "the stacked state", MAX_STATE)
    system = as_fields(fields, x.shape[1])
    # Fields mix the coordinates, so the widest one's rounding reaches them all.
    allowed = np.maximum(1e-7 * half_ranges(y), 1e-11 * half_ranges(y).max())
    allowed = allowed if tolerance is None else np.full(system.m, tolerance)
    checks.require_positive(allowed.min(), "the tolerance")
    if direct and (reason := obstacle(system, x, y, allowed)):
        raise ReluodeError(f"the targets cannot be reached: {reason}")

    model, driven = Model(system), len(system)
    head = tail = np.zeros((0, len(model.order)))
    if system == five_fields(max(system.m, 2)):
        head = normalising(
            model, x if not direct or len(x) > 2 * system.m else np.vstack([x, y]), rng
        )
        tail = normalising(model, y, rng) if direct and len(x) > 2 * system.m else head
        # V₁ to V₄ keep volume, and steer any points. V₅ squeezes space and has a pole, both of
        # which magnify rounding over a long journey.
        driven = 4 if len(x) > FEW * system.m else 5
    search = Search(model, driven, x, y, head, tail, allowed, started + budget, rng)
    # The factorisations are small, and idle BLAS threads would spin on the cores that XLA needs.
    with threadpool_limits(1, "blas"), reporting(progress, "steering, miss") as report:
        control, gain, misses, stretch = search.run(direct, report or (lambda *_: None))
    return Steering(
        control,
        columns=checks.column_names(sources),
        gain=gain,
        converged=bool((misses <= allowed).all()),
        error=float(misses.max()),
        stretch=stretch,
        seconds=time.monotonic() - started,
    )
