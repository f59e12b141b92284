"""Checking a gradient against autodiff, central differences and Taylor's theorem."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from reluode._base.checks import require_float64, require_positive
from reluode._base.errors import ReluodeError
from reluode._base.results import Result
from reluode.control import Control
from reluode.flows import Integrator, flow, trainable
from reluode.gradients import differences
from reluode.gradients.adjoint import adjoint_grad
from reluode.gradients.differences import RESOLUTION, STEP, TAYLOR_STEPS, Vector, scales
from reluode.gradients.objective import Objective, as_objective

# These are the relative errors allowed. A hand adjoint differs from autodiff by rounding alone, a
# solver's gradient by its error control too, and a difference by its own truncation.
ADJOINT_TOLERANCE = 1e-9
SOLVER_TOLERANCE = 1e-5
DIFFERENCES_TOLERANCE = 1e-6
LEAST_SLOPE = 1.5  # Taylor remainders fall with the slope 2 for a right gradient, and 1 otherwise.
MAX_ENTRIES = 2000  # The differences take a sample from every layer of a larger gradient.
FLOOR = 1e-4  # A layer's gradient below this share of the largest may be mostly cancellation.
KINK = 30 * STEP  # A pre-activation this near 0, relatively, may change sign within a difference.
KINK_SAFETY = 4  # A step grows to at most KINK over this, since a difference also looks further.
NEAR_ZERO = 1e-3  # A parameter or a duration this small is near the kink of its absolute value.

Claim = tuple[Partial, PyTree]  # This pairs a function with its claimed gradient.


class Cell(NamedTuple):
    """The relative errors in one layer of one block of parameters, against the two references.
    An error is NaN if its reference could measure nothing."""

    block: str
    layer: int | None
    autodiff: float
    differences: float
    passed: bool


class GradientCheck(Result):
    """A comparison of a claimed gradient g of a function J with three references.

    They are autodiff, finite differences, and the Taylor remainder |J(θ + εv) − J(θ) − ε g·v| along
    a direction v, which falls like ε² only if g is right.

    Attributes:
        passed: Whether the gradient passed the check.
        cells: The relative errors against autodiff and differences, for each layer of each block of
            parameters.
        reason: The grounds of the verdict, in words.
        max_relative_error: The largest relative error against `jax.grad`, or against differences if
            JAX cannot trace the function.
        slope: The power of ε with which the remainders fall. It is 2 for a right gradient, 1 for a
            wrong one, and NaN if they are all rounding.
        steps: The values of ε that were tried.
        remainders: The Taylor remainder at each of them.
        kinks: The rows at or near a kink of a ReLU, where J has no derivative. They count against
            autodiff, but are left out of the other two tests.
    """

    passed: bool = eqx.field(static=True)
    cells: tuple[Cell, ...] = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    max_relative_error: float
    slope: float
    steps: Vector
    remainders: Vector
    kinks: tuple[int, ...] = eqx.field(static=True)

    @property
    def faults(self) -> list[tuple[str, int | None]]:
        """(block, layer) of each cell that is wrong or could not be measured."""
        return [(cell.block, cell.layer) for cell in self.cells if not cell.passed]

    @property
    def ok(self) -> bool:
        """The same as `passed`."""
        return self.passed

    def __repr__(self) -> str:
        return (
            f"GradientCheck(passed={self.passed}, "
            f"max_relative_error={self.max_relative_error:.2g}, slope={self.slope:.2f}, "
            f"kinks={len(self.kinks)}, faults={self.faults[:8]}: {self.reason})"
        )


def check_gradient(
    subject: Control | Callable[[PyTree], ArrayLike], *args: Any, **options: Any
) -> GradientCheck:
    """Check the hand adjoint of a control, or any claimed gradient of any function.

    It has two forms, and both need float64.

    `check_gradient(control, x, y, objective=None, integrator=None, gradient=None, tolerance=None)`

    `check_gradient(function, params, gradient, tolerance=1e-9)`

    Args:
        subject: A control, or a function from parameters to one number.
        *args: After a control come `x`, `y`, `objective` and `integrator`, as for `adjoint_grad`.
            After a function come `params`, which is any pytree, and `gradient`, which is a pytree
            like it or a function of the parameters that returns one.
        **options: Any of those by name. With a control, `gradient` is your own function of
            (control, x, y) that returns the gradient as a `Control`, and is checked in place of the
            hand adjoint. `tolerance` is the relative error allowed against autodiff. It is 1e-9 by
            default, or 1e-5 for an integrator without a hand adjoint.

    Returns:
        The verdict, with the `faults` that say which layers and parameters are wrong.
    """
    require_float64("A gradient check")
    if isinstance(subject, Control):
        return _check_control(subject, *args, **options)
    return _check_function(subject, *args, **options)


def _check_function(
    function: Callable[[PyTree], ArrayLike],
    params: PyTree,
    gradient: PyTree | Callable[[PyTree], PyTree],
    tolerance: float = ADJOINT_TOLERANCE,
) -> GradientCheck:
    params = jax.tree.map(lambda v: np.asarray(v, float), params)
    # The wrapper is fresh, since the function may read state that has changed since its last trace.
    claim = (Partial(lambda p: function(p)), gradient(params) if callable(gradient) else gradient)
    return _compare(params, claim, claim, tolerance)


def _check_control(
    control: Control,
    x: ArrayLike,
    y: ArrayLike,
    objective: Objective | None = None,
    integrator: Integrator | None = None,
    gradient: Callable[..., Control] | None = None,
    tolerance: float | None = None,
) -> GradientCheck:
    cost = as_objective(objective)
    stepper = trainable(control, integrator)
    control = jax.tree.map(lambda v: v.astype(float), control)
    points, targets, _ = cost.batch(control, np.asarray(x, float), np.asarray(y))
    claimed = gradient or (lambda c, x, y: adjoint_grad(c, x, y, cost, stepper)[1])

    def on(rows: Bool[np.ndarray, " N"]) -> Claim:
        data = points[rows], targets[rows]
        return Partial(_cost_through(stepper), cost, *jax.device_put(data)), claimed(control, *data)

    kinked = _at_kinks(*stepper.single_steps(control), np.asarray(points))
    whole = on(np.ones(len(points), bool))
    smooth: Claim | None = whole
    if kinked.any():
        smooth = None if kinked.all() else on(~kinked)
    # The costs have kinks of their own, from |θ|₁ and from each duration's absolute value.
    clear = jax.tree.map(lambda v: (np.abs(v) >= NEAR_ZERO) | (cost.l1 is None), control)
    if control.held is None:
        clear = clear.replace(free=np.abs(control.durations) >= NEAR_ZERO)
    tolerance = tolerance or (ADJOINT_TOLERANCE if stepper.has_adjoint else SOLVER_TOLERANCE)
    kinks = tuple(np.flatnonzero(kinked).tolist())
    # The remaining rows are clear of kinks only within KINK, so the steps must not outgrow it.
    growth = KINK / STEP / KINK_SAFETY if _has_kinks(control) else np.inf
    return _compare(control, whole, smooth, tolerance, _flat(clear, control) > 0, kinks, growth)


@functools.lru_cache(16)
def _cost_through(integrator: Integrator) -> Callable[..., Array]:
    """One function for each integrator, so that repeated checks share their compilations."""
    return lambda objective, x, y, control: objective(control, x, y, integrator)


@jax.jit
def _value(function: Partial, params: PyTree) -> Array:
    return function(params)


_value_and_grad = jax.jit(jax.value_and_grad(_value, 1))


def _has_kinks(control: Control) -> bool:
    return control.field.sigma is not None and control.field.sigma.power == 1


def _at_kinks(
    control: Control, integrator: Integrator, x: Float[np.ndarray, "N d"]
) -> Bool[np.ndarray, " N"]:
    """The rows for which a short step in one parameter may change the sign of a pre-activation."""
    kinked = np.zeros(len(x), bool)
    if _has_kinks(control):
        path = np.asarray(flow(control, x, integrator, trajectory=True))
        path = path[..., : control.a.shape[-1]]  # Neurons do not see a momentum.
        layers = (np.asarray(v) for v in (control.w, control.a, control.b, control.durations))
        # A step in an earlier layer moves the states too, and by far more if its w is large.
        motion = np.zeros_like(path[0])
        for states, w, a, b, h in zip(path[:-1], *layers, strict=True):
            heights = states @ a.T + b
            size = 1 + np.abs(states) @ (1 + np.abs(a.T))
            is_near = np.abs(heights) < KINK * (size + motion @ np.abs(a.T))
            acts = w.any(1)
            kinked |= (is_near & acts).any(1)
            pushes = (size * (heights > 0)).max(1)
            motion = np.maximum(motion, np.outer(pushes, np.abs(h * w).max(0)))
    return kinked


@np.errstate(all="ignore")
def _compare(
    params: PyTree,
    whole: Claim,
    smooth: Claim | None,
    tolerance: float,
    movable: Bool[np.ndarray, " n"] | bool = True,
    kinks: tuple[int, ...] = (),
    growth: float = np.inf,
) -> GradientCheck:
    """Autodiff judges the `whole` claim, and differences judge its `smooth` part, if it has one.
    Parameters that are not `movable` are near a kink at 0, which no step may cross."""
    require_positive(tolerance, "the tolerance")
    theta = _flat(params, params)
    cells = _cells(params)
    claimed = _flat(whole[1], params)
    places = [cell[2] for cell in cells]
    unknown = np.full_like(theta, np.nan)
    try:
        value, gradient = _value_and_grad(whole[0], params)
        exact = _flat(gradient, params) if np.isfinite(value) else unknown
        traced = True
    except TypeError:  # JAX cannot trace NumPy code, which differences can still check.
        exact = unknown
        traced = False
    function, smooth_gradient = smooth or whole
    smooth_claimed = _flat(smooth_gradient, params)
    f = _on_vectors(function, params, traced)

    steps = _first_steps(params, theta)
    rng = np.random.default_rng(0)
    share = 0 if smooth is None else min(1, MAX_ENTRIES / len(theta))
    usable = [cell[(movable | (theta != 0))[cell]] for cell in places]
    groups = [rng.permutation(cell)[: int(np.ceil(share * len(cell)))] for cell in usable]
    estimate, noise, steps = differences.gradient(f, theta, steps, groups, exact, growth)
    direction = rng.normal(size=len(theta)) * movable * np.minimum(steps / STEP, 1)
    slope, remainders = differences.taylor(
        f if smooth else lambda _: np.nan, theta, smooth_claimed, direction
    )
    if slope >= LEAST_SLOPE and not smooth_claimed.any():
        # No relative error can confirm a zero, but a function seen to curve and not to slope does.
        level = np.abs(estimate) <= noise
        estimate[level] = noise[level] = 0

    by_autodiff = np.abs(claimed - exact) / scales(np.abs(exact), places, steps, FLOOR)
    miss = np.abs(smooth_claimed - estimate)
    clear = np.abs(estimate) - noise
    size = scales(clear, groups, steps, FLOOR)
    allowed = max(DIFFERENCES_TOLERANCE, tolerance) * scales(clear, groups, steps, 0) + noise
    wrong = (miss > allowed) | (by_autodiff > tolerance) | ~np.isfinite(claimed)
    measured = (noise <= RESOLUTION * size) | (miss > allowed)
    table = []
    for (block, layer, entries), probed in zip(cells, groups, strict=True):
        errors = (miss / size)[probed[measured[probed]]]
        confirmed = (by_autodiff[entries] <= tolerance if traced else measured[probed]).all()
        figures = float(by_autodiff[entries].max()), float(max(errors, default=np.nan))
        passed = bool(confirmed and not wrong[entries].any())
        table.append(Cell(block, layer, *figures, passed))
    used = {"autodiff": traced, "differences": measured.any()}
    references = " and ".join(name for name in used if used[name])
    passed = all(cell.passed for cell in table) and not slope < LEAST_SLOPE
    if wrong.any() or slope < LEAST_SLOPE:
        reason = "the gradient is wrong, or the function is not smooth here"
    elif passed:
        reason = f"the gradient agrees with {references}"
    else:
        reason = "the function is not finite here, or its rounding hides its gradient"
    worst = float(np.max([cell.autodiff if traced else cell.differences for cell in table]))
    return GradientCheck(
        passed, tuple(table), reason, worst, slope, TAYLOR_STEPS, remainders, kinks
    )


def _on_vectors(function: Partial, params: PyTree, traced: bool) -> differences.Function:
    """The function of flattened parameters, which is compiled if it can be `traced`."""
    leaves, structure = jax.tree.flatten(params)
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def f(vector: Vector) -> float:
        pieces = zip(np.split(vector.copy(), ends), leaves, strict=True)
        moved = jax.tree.unflatten(structure, [v.reshape(leaf.shape) for v, leaf in pieces])
        value = _value(function, moved) if traced else function(moved)
        if np.size(value) != 1:
            raise ReluodeError(f"the function must give one number, not shape {np.shape(value)}")
        return np.asarray(value, float).item()

    return f


def _first_steps(params: PyTree, theta: Vector) -> Vector:
    """A block whose entries are all small is in small units, and so needs short steps."""
    units = []
    for block in map(np.asarray, jax.tree.leaves(params)):
        largest = np.abs(block).max(initial=0)
        units.append(np.full(block.size, min(largest, 1) or 1))
    return STEP * np.maximum(np.abs(theta), np.concatenate(units))


def _flat(gradient: PyTree, params: PyTree) -> Vector:
    shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (gradient, params)]
    if shapes[0] != shapes[1]:
        raise ReluodeError(f"the gradient has shapes {shapes[0]}, and the parameters {shapes[1]}")
    if not any(map(np.prod, shapes[1])):
        raise ReluodeError("there are no parameters, and so no gradient to check")
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)]).astype(float)


def _cells(params: PyTree) -> list[tuple[str, int | None, Int[np.ndarray, " k"]]]:
    """A block's name, a layer along its first axis, and that layer's places when flattened."""
    cells: list[tuple[str, int | None, np.ndarray]] = []
    start = 0
    for path, leaf in jax.tree.leaves_with_path(params):
        name = jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("params.")
        name = "durations" if name == "free" and isinstance(params, Control) else name
        name = name or "params"
        places = start + np.arange(leaf.size)
        start += leaf.size
        if leaf.ndim == 0 or (len(leaf) > MAX_ENTRIES and not isinstance(params, Control)):
            cells.append((name, None, places))
        elif leaf.size:
            cells.extend((name, k, row) for k, row in enumerate(places.reshape(len(leaf), -1)))
    return cells
