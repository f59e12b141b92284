"""Checking a gradient against autodiff, central differences and Taylor's theorem."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from reluode._base.checks import require_float64
from reluode._base.errors import ReluodeError
from reluode._base.floats import EPS
from reluode.control import Control
from reluode.fields import RELU
from reluode.flows import Diffrax, Integrator, flow
from reluode.learn.adjoint import adjoint_grad, differentiable
from reluode.learn.objective import Objective, single_steps

STEP = 1e-6  # of central differences
DIFFERENCES_TOLERANCE = 1e-6
ENTRIES = 2000  # differenced one by one; a larger gradient is sampled in every layer
KINK = 30 * STEP  # a pre-activation this near 0, relatively, may change sign within a difference
TAYLOR_STEPS = 0.1 * 0.5 ** np.arange(20)


class Cell(NamedTuple):
    """One layer of one parameter block: relative errors against the two references."""

    block: str
    layer: int | None
    autodiff: float
    differences: float
    passed: bool


@dataclass(frozen=True, eq=False)
class GradientCheck:
    """`max_relative_error` is against `jax.grad`, or against differences if JAX cannot trace the
    function. `slope` is that of the Taylor `remainders` against `steps`: 2 for a right gradient,
    1 for a wrong one, NaN if they are all rounding. `kinks` are the rows that sit at a ReLU kink,
    which count against autodiff but are left out of the other two tests."""

    cells: tuple[Cell, ...]
    max_relative_error: float
    slope: float
    steps: np.ndarray
    remainders: np.ndarray
    kinks: tuple[int, ...] = ()

    @property
    def faults(self) -> list[tuple[str, int | None]]:
        """(block, layer) of each cell that fails."""
        return [(cell.block, cell.layer) for cell in self.cells if not cell.passed]

    @property
    def passed(self) -> bool:
        return not self.faults and not self.slope < 1.5

    def __repr__(self) -> str:
        return (
            f"GradientCheck(passed={self.passed}, "
            f"max_relative_error={self.max_relative_error:.2g}, "
            f"slope={self.slope:.2f}, kinks={len(self.kinks)}, faults={self.faults[:8]})"
        )


def check_gradient(subject: Any, *args: Any, **options: Any) -> GradientCheck:
    """Check the hand adjoint of a control, or any claimed gradient of any function.

    check_gradient(control, x, y, objective=None, integrator=None, gradient=None, tolerance=…)
    check_gradient(function, params, gradient, tolerance=1e-9)

    In the first form `gradient(control, x, y)` replaces the hand adjoint. In the second, `params`
    is any pytree, and `gradient` is a pytree like it or a function that returns one.
    """
    require_float64("A gradient check")
    return (_check_control if isinstance(subject, Control) else _check_function)(
        subject, *args, **options
    )


def _check_control(
    control: Control,
    x: Any,
    y: Any,
    objective: Objective | None = None,
    integrator: Integrator | None = None,
    gradient: Callable[..., Control] | None = None,
    tolerance: float | None = None,
) -> GradientCheck:
    cost, stepper = objective or Objective(), differentiable(control, integrator)
    control = jax.tree.map(lambda v: v.astype(float), control)
    x, y, _ = cost.batch(control, np.asarray(x, float), np.asarray(y))
    solved = isinstance(stepper, Diffrax)
    if solved and cost.running is not None:
        raise ReluodeError(
            "the continuous adjoint integrates the running cost, which the objective sums over "
            "layers; they differ by O(h), so check it with Euler() or Exact()"
        )
    claim = gradient or (lambda c, x, y: adjoint_grad(c, x, y, cost, stepper)[1])
    tolerance = tolerance or (1e-5 if solved else 1e-9)

    def on(rows: np.ndarray) -> tuple[Callable[[Control], Any], Control]:
        data = jax.device_put((x[rows], y[rows]))
        return Partial(_cost_through(stepper), cost, *data), claim(control, x[rows], y[rows])

    kinked = _at_kinks(*single_steps(control, stepper), x)
    whole = on(np.ones(len(x), bool))
    smooth = None if kinked.all() else on(~kinked) if kinked.any() else whole
    # |θ|₁ has kinks of its own, which no step of the Taylor test may cross.
    still = None if cost.l1 is None else np.abs(_flat(control, control)) < 1e-3
    return replace(
        _compare(control, whole, smooth, tolerance, still),
        kinks=tuple(np.flatnonzero(kinked).tolist()),
    )


@functools.lru_cache(16)
def _cost_through(integrator: Integrator) -> Callable[..., Any]:
    """One function for each integrator, so that repeated checks share their compilations."""
    return lambda objective, x, y, control: objective(control, x, y, integrator)


@jax.jit
def _value(function: Partial, params: Any) -> Any:
    return function(params)


_autodiff = jax.jit(jax.grad(_value, 1))


def _at_kinks(control: Control, integrator: Integrator, x: Any) -> np.ndarray:
    kinked = np.zeros(len(x), bool)
    if control.field == RELU:
        path = np.asarray(flow(control, x, integrator, trajectory=True))
        layers = (np.asarray(v) for v in (control.w, control.a, control.b))
        for states, w, a, b in zip(path[:-1], *layers, strict=True):
            size = 1 + np.abs(states) @ (1 + np.abs(a.T))
            kinked |= ((np.abs(states @ a.T + b) < KINK * size) & w.any(1)).any(1)
    return kinked


def _check_function(
    function: Callable[[Any], Any], params: Any, gradient: Any, tolerance: float = 1e-9
) -> GradientCheck:
    params = jax.tree.map(lambda v: np.asarray(v, float), params)
    # A fresh wrapper, since the function may read state that has changed since its last trace.
    pair = (Partial(lambda p: function(p)), gradient(params) if callable(gradient) else gradient)
    return _compare(params, pair, pair, tolerance, None)


def _compare(
    params: Any, whole: Any, smooth: Any, tolerance: float, still: np.ndarray | None
) -> GradientCheck:
    """`whole` and `smooth` pair a function with its claimed gradient; `smooth` has no kinks."""
    theta, (leaves, structure) = _flat(params, params), jax.tree.flatten(params)
    cells, claimed, ends = (
        _cells(params),
        _flat(whole[1], params),
        np.cumsum([v.size for v in leaves]),
    )
    try:
        exact, traced = _flat(_autodiff(whole[0], params), params), True
    except (jax.errors.JAXTypeError, TypeError):  # NumPy code, which differences can still check
        exact, traced = np.full_like(claimed, np.nan), False

    differences, noise = np.full((2, len(theta)), np.nan)
    smooth_claimed, slope, remainders = claimed, np.nan, np.full_like(TAYLOR_STEPS, np.nan)
    if smooth is not None:

        def f(v: np.ndarray) -> float:
            pieces = zip(np.split(v, ends[:-1]), leaves, strict=True)
            moved = jax.tree.unflatten(
                structure, [piece.reshape(leaf.shape) for piece, leaf in pieces]
            )
            return float(_value(smooth[0], moved) if traced else smooth[0](moved))

        smooth_claimed, rng = _flat(smooth[1], params), np.random.default_rng(0)
        share = min(1, ENTRIES / len(theta))
        for _, _, entries in cells:
            for i in rng.permutation(entries)[: int(np.ceil(share * len(entries)))]:
                differences[i], noise[i] = _central(f, theta, i)
        direction = rng.normal(size=len(theta)) * (1 if still is None else ~still)
        slope, remainders = _taylor(f, theta, smooth_claimed, direction)

    table = []
    for block, layer, entries in cells:
        by_autodiff = _error(claimed, exact, entries, 1e-4) if traced else np.nan
        probed = entries[~np.isnan(noise[entries])]
        by_differences = (
            _error(smooth_claimed, differences, probed, 1e-4) if len(probed) else np.nan
        )
        allowed = (
            max(DIFFERENCES_TOLERANCE, tolerance) * np.abs(differences[probed]).max(initial=0)
            + noise[probed]
        )
        close = (np.abs(smooth_claimed - differences)[probed] <= allowed).all()
        table.append(
            Cell(
                block,
                layer,
                by_autodiff,
                by_differences,
                bool(close and (not traced or by_autodiff <= tolerance)),
            )
        )
    worst = np.max([cell.autodiff if traced else cell.differences for cell in table])
    return GradientCheck(tuple(table), float(worst), slope, TAYLOR_STEPS, remainders)


def _flat(gradient: Any, params: Any) -> np.ndarray:
    shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (gradient, params)]
    if shapes[0] != shapes[1]:
        raise ReluodeError(f"the gradient has shapes {shapes[0]}, and the parameters {shapes[1]}")
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)]).astype(float)


def _cells(params: Any) -> list[tuple[str, int | None, np.ndarray]]:
    """A block's name, a layer along its first axis, and that layer's places when flattened."""
    cells: list[tuple[str, int | None, np.ndarray]] = []
    start = 0
    for path, leaf in jax.tree.leaves_with_path(params):
        name = (
            jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("params.")
            or "params"
        )
        places, start = start + np.arange(leaf.size), start + leaf.size
        if leaf.ndim == 0 or (len(leaf) > ENTRIES and not isinstance(params, Control)):
            cells.append((name, None, places))
        elif leaf.size:
            cells.extend((name, k, row) for k, row in enumerate(places.reshape(len(leaf), -1)))
    return cells


def _error(claimed: np.ndarray, reference: np.ndarray, entries: np.ndarray, floor: float) -> float:
    """Relative to the cell's largest entry, or to `floor` of the whole gradient's if larger."""
    largest = np.abs(reference[np.isfinite(reference)]).max(initial=0)
    scale = max(np.abs(reference[entries]).max(), floor * largest, np.finfo(float).tiny)
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.abs(claimed - reference)[entries].max() / scale)


def _central(f: Callable[[np.ndarray], float], theta: np.ndarray, i: int) -> tuple[float, float]:
    """A central difference, and its uncertainty: rounding, and the change when the step doubles."""
    h, e = STEP * max(abs(theta[i]), 1), np.arange(len(theta)) == i
    values = [f(theta + k * h * e) for k in (1, -1, 2, -2)]
    near, far = (values[0] - values[1]) / (2 * h), (values[2] - values[3]) / (4 * h)
    return near, np.nan_to_num(2 * abs(near - far) + 30 * EPS * abs(values[0]) / h)


def _taylor(
    f: Callable[[np.ndarray], float], theta: np.ndarray, gradient: np.ndarray, direction: np.ndarray
) -> tuple[float, np.ndarray]:
    """The remainders |f(θ + εv) − f(θ) − ε g·v|, and their slope at the least ε above rounding."""
    v, value = direction / max(np.linalg.norm(direction), 1), f(theta)
    remainders = np.abs([f(theta + e * v) - value - e * (gradient @ v) for e in TAYLOR_STEPS])
    rounding = 1e3 * EPS * (abs(value) + np.abs(gradient) @ np.abs(theta))
    clear = remainders[np.logical_and.accumulate(remainders > rounding) & np.isfinite(remainders)]
    slope = np.median(np.log2(clear[:-1] / clear[1:])[-5:]) if len(clear) > 2 else np.nan
    return float(slope), remainders
