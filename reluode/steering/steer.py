"""`steer`: a control of fixed vector fields whose ODE flow takes sources to targets."""

import time
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float
from threadpoolctl import threadpool_limits

from reluode._base import checks, keys
from reluode._base.columns import column_names
from reluode._base.errors import ReluodeError
from reluode._base.progress import reporting
from reluode._base.scales import half_ranges
from reluode.fields.systems import VectorField, VectorFields, as_fields
from reluode.models.transport import Approximation, distinct_pairs
from reluode.steering.obstacles import obstacle
from reluode.steering.search import Search

Readout = Literal["identity", "displacement"]
MAX_STATE = 400  # This limits N·m.


class Steering(Approximation):
    """`error` is the largest miss in any coordinate, by a diffrax solve of the returned control
    that shares nothing with the search. `stretch` is the largest norm of the flow's Jacobian at a
    source: the factor by which it magnifies an error in that point."""

    stretch: float = eqx.field(kw_only=True)
    seconds: float = eqx.field(kw_only=True)

    @property
    def cost(self) -> float:
        """∫ |u| dt."""
        return self.control.l1_cost

    def __repr__(self) -> str:
        gain = "" if self.gain is None else f", gain={self.gain:.4g}"
        return (
            f"Steering({'converged' if self.converged else 'NOT CONVERGED'}, "
            f"error={self.error:.2g}, layers={self.layers}, cost={self.cost:.4g}, "
            f"stretch={self.stretch:.3g}{gain})"
        )


def steer(
    fields: VectorFields | Sequence[VectorField],
    sources: ArrayLike,
    targets: ArrayLike,
    *,
    key: keys.Key,
    readout: Readout = "identity",
    tolerance: float | None = None,
    budget: float = 300.0,
    attempts: int | None = None,
    progress: bool | Callable[[float, float, float], None] = False,
) -> Steering:
    """Steer all the sources [N, m] to their targets with one control of horizon 1.

    With the "displacement" readout the targets are λ(X − x), and the gain λ is solved for too.
    `tolerance` defaults to 1e-7 of each target coordinate's half range, or up to 1e-3 of a very
    narrow one's. The search stops after `budget` seconds or so many fresh `attempts`; check
    `converged`, since it then returns its best control. `key` is a JAX key or a seed.
    """
    started = time.monotonic()
    checks.require_float64("Steering")
    checks.require_choice(readout, "the readout", get_args(Readout))
    checks.require_positive(budget, "the time budget")
    checks.require_count(limit := 10**9 if attempts is None else attempts, "the number of attempts")
    rng, direct = keys.generator(key), readout == "identity"
    x, y, _ = distinct_pairs(sources, targets, merging=not direct)
    checks.require_size(x.size, "the stacked state", MAX_STATE)
    system = as_fields(fields, x.shape[1])
    allowed = _default_tolerance(y) if tolerance is None else np.full(system.m, tolerance)
    checks.require_positive(allowed.min(), "the tolerance")
    if direct and (reason := obstacle(system, x, y, allowed)):
        raise ReluodeError(f"the targets cannot be reached: {reason}")

    # The factorisations are small, and idle BLAS threads would spin on the cores that XLA needs.
    with threadpool_limits(1, "blas"), reporting(progress, "steering, miss") as bar:
        report = bar or (lambda *_: None)
        search = Search(system, x, y, direct, allowed, started + budget, rng, report)
        model, misses, stretch = search.solve(limit)
    return Steering(
        model.control,
        columns=column_names(sources),
        gain=model.gain,
        converged=bool((misses <= allowed).all()),
        error=float(misses.max()),
        stretch=stretch,
        seconds=time.monotonic() - started,
    )


def _default_tolerance(y: checks.Points) -> Float[np.ndarray, " m"]:
    """Fields mix the coordinates, so the widest one's rounding reaches them all. That may cost a
    narrow coordinate all but three digits, or all of them if it is itself only rounding."""
    half = half_ranges(y)
    limit = np.where(half > 1e-14 * half.max(), 1e-3 * half, np.inf)
    return np.clip(1e-11 * half.max(), 1e-7 * half, limit)
