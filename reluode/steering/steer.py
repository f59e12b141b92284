"""`steer`: a control of fixed vector fields whose ODE flow takes sources to targets."""

import time
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike
from threadpoolctl import threadpool_limits

from reluode._backend.processor import using_cpu
from reluode._base import checks, keys
from reluode._base.columns import column_names
from reluode._base.errors import ReluodeError, RowError
from reluode._base.progress import reporting
from reluode.fields.systems import VectorField, VectorFields, as_fields
from reluode.models.transport import Approximation, allowed_misses, distinct_pairs
from reluode.steering import explicit
from reluode.steering.obstacles import obstacle
from reluode.steering.search import FEW, Search

Method = Literal["auto", "explicit", "search"]
Readout = Literal["identity", "displacement"]
MAX_STATE = 400  # This limits N·m in the search.
QUICK_STATE = 30  # The search is quick up to this N·m.


class Steering(Approximation):
    """`error` is the true flow's largest miss in any coordinate. It is a bound from ball
    arithmetic, or else comes from a solve that shares nothing with the `method` that found it.
    `predict_error` is the largest miss of `predict`, which rounds to float64 in every layer.
    `stretch` is the largest norm of the flow's Jacobian at a source."""

    method: str = eqx.field(static=True, kw_only=True)
    predict_error: float = eqx.field(kw_only=True)
    stretch: float = eqx.field(kw_only=True)
    seconds: float = eqx.field(kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the true flow lands within the tolerance, and `predict` does too."""
        return self.converged and bool(self.predict_error <= max(self.tolerance or ()))

    @property
    def cost(self) -> float:
        """∫ |u| dt."""
        return self.control.l1_cost

    def __repr__(self) -> str:
        gain = "" if self.gain is None else f", gain={self.gain:.4g}"
        return (
            f"Steering({self.method}, {'converged' if self.converged else 'NOT CONVERGED'}, "
            f"error={self.error:.2g}, predict_error={self.predict_error:.2g}, "
            f"layers={self.layers}, cost={self.cost:.4g}, stretch={self.stretch:.3g}{gain})"
        )


def steer(
    fields: VectorFields | Sequence[VectorField],
    sources: ArrayLike,
    targets: ArrayLike,
    *,
    key: keys.Key | None = None,
    method: Method = "auto",
    readout: Readout = "identity",
    tolerance: float | None = None,
    budget: float = 300.0,
    attempts: int | None = None,
    progress: bool | Callable[[float, float, float], None] = False,
) -> Steering:
    """Steer all the sources [N, m] to their targets with one control of horizon 1.

    The "explicit" method is for the five fields: it constructs the control in O(N) layers, with no
    randomness, and proves it. The "search" takes any fields, and needs a `key`. By default the five
    fields are searched only for a few points, where that gives gentler paths.

    With the "displacement" readout the targets are λ(X − x), and the gain λ is searched for too.
    `tolerance` defaults to 1e-7 of each target coordinate's half range, and no less than 1e-11 of
    the widest. The work stops after `budget` seconds, or the search after so many fresh `attempts`.
    Check `converged`, since the result is then the best control so far.
    """
    started = time.monotonic()
    checks.require_float64("Steering")
    checks.require_choice(method, "the method", get_args(Method))
    checks.require_choice(readout, "the readout", get_args(Readout))
    checks.require_positive(budget, "the time budget")
    checks.require_count(limit := 10**9 if attempts is None else attempts, "the number of attempts")
    direct, deadline = readout == "identity", started + budget
    x, y, rows = distinct_pairs(sources, targets, merging=not direct)
    system, allowed = as_fields(fields, x.shape[1]), allowed_misses(y, tolerance)
    method = _chosen(method, system, x, y, direct)

    # The factorisations are small, and idle BLAS threads would spin on the cores that XLA needs.
    with using_cpu(), threadpool_limits(1, "blas"):
        if method == "explicit":
            try:
                model, misses, stretch = explicit.solve(system, x, y, allowed, deadline)
            except RowError as error:
                raise RowError(rows[list(error.rows)], error.cause) from None
        else:
            checks.require_size(x.size, "the search's stacked state", MAX_STATE)
            if direct and (reason := obstacle(system, x, y, allowed)):
                raise ReluodeError(f"the targets cannot be reached: {reason}")
            with reporting(progress, "steering, miss") as bar:
                rng, report = keys.generator(key), bar or (lambda *_: None)
                search = Search(system, x, y, direct, allowed, deadline, rng, report)
                model, misses, stretch = search.solve(limit)
    # This runs where the caller's `predict` will, and so rounds as that does.
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = np.abs(model.read(x, model.transform(x)) - y).max()
    return Steering(
        model.control,
        columns=column_names(sources),
        gain=model.gain,
        converged=bool((misses <= allowed).all()),
        tolerance=tuple(allowed),
        method=method,
        error=float(misses.max()),
        predict_error=float(np.inf if np.isnan(rounded) else rounded),
        stretch=stretch,
        seconds=time.monotonic() - started,
    )


def _chosen(
    method: Method, system: VectorFields, x: checks.Points, y: checks.Points, direct: bool
) -> Method:
    possible = direct and explicit.applies(system)
    if method == "explicit" and not possible:
        raise ReluodeError("the explicit method needs the five fields, and the identity readout")
    if method != "auto":
        return method
    few = len(x) <= FEW * system.m and x.size <= QUICK_STATE
    return "explicit" if possible and not few and explicit.suits(system, x, y) else "search"
