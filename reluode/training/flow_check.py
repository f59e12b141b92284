"""Whether the map of a control is really the flow that it stands for."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from reluode._base.floats import Numbers, backend
from reluode._base.labels import strip_of
from reluode._base.results import Result
from reluode.control import Control, own_precision
from reluode.fields import Params
from reluode.flows import Diffrax, Euler, Exact, Integrator, flow
from reluode.models.base import Model
from reluode.models.regions import Region
from reluode.models.transport import Transport

Points = Float[Numbers, "N d"]
Classes = int | Sequence[Region]

REFINEMENT = 16  # So many Euler steps for one come close enough to the ODE to show the difference.
MAX_DRIFT = 0.01  # A flow's outputs move by at most this share of their spread when it is refined.
MAX_WORK = 2e10  # The points are sampled if their determinants would take more operations.
LEAST_POINTS = 16  # The sample is never smaller, since its quartiles must show the spread.
JACOBIAN_ENTRIES = 2**20  # The Jacobians are taken in batches with about this many numbers.


class FlowCheck(Result):
    """A comparison of a map with its refinement, which is the same control in shorter steps.

    The counts are leaves of the pytree, so that `jax.vmap` stacks them.

    Attributes:
        points: The number of points that were checked.
        checked: What was compared, in words.
        folds: How many of the points meet an Euler step with det(I + h Df) ≤ 0. Such a step turns
            space over, which no flow does.
        flips: How many change their label under refinement.
        failures: How many have no finite image.
        drift: The largest change of an output under refinement, in the units of the outputs.
        relative_drift: The largest such change as a share of the spread of its coordinate.
    """

    points: int = eqx.field(static=True)
    checked: str = eqx.field(static=True)
    folds: int
    flips: int
    failures: int
    drift: float
    relative_drift: float

    @property
    def is_flow(self) -> bool:
        """Whether there are no folds, flips or failures, and the relative drift is at most 0.01."""
        return (self.folds + self.flips + self.failures == 0) & (self.relative_drift <= MAX_DRIFT)

    @property
    def ok(self) -> bool:
        """The same as `is_flow`."""
        return self.is_flow


def check_flow(
    control: Control | Model,
    x: ArrayLike,
    classes: Classes = 2,
    integrator: Integrator | None = None,
) -> FlowCheck:
    """Check whether a map is close to the flow of its ODE, by comparing it with shorter steps.

    Args:
        control: A control or a model.
        x: The points at which to check, of shape [N, d]. Of very many, a sample is taken.
        classes: How labels are read for a bare control: the number of strips, 1 if there are no
            labels, or the region of each label. A model brings its own.
        integrator: The integrator that stood in for an ODE in training, with which that ODE is then
            compared. By default each layer of an ODE is compared with its two halves. A ResNet is
            always compared with 16 Euler steps for each of its own.

    Returns:
        The figures of the comparison, and the verdict `is_flow`.
    """
    model = control if isinstance(control, Model) else Transport(control)
    if model is control:
        classes = getattr(model, "regions", None) or len(getattr(model, "labels", ())) or 1
    states = np.asarray(model.states(x), model.control.durations.dtype)
    displacement = getattr(model, "gain", None) is not None
    states = states.reshape(-1, states.shape[-1])
    with own_precision(model.control):
        check = measure_flow(model.control, states, classes, displacement, integrator)
    return jax.tree.map(lambda figure: figure.item(), check)


def measure_flow(
    control: Control,
    x: Points,
    classes: Classes = 2,
    displacement: bool = False,
    integrator: Integrator | None = None,
) -> FlowCheck:
    """The pure core of `check_flow`, which can be jitted, and vmapped over controls and points.

    With `displacement` the outputs are X − x and not the final states X.
    """
    d = control.dimension
    work_per_point = len(control.durations) * d * d * (d + control.width)
    affordable = max(int(MAX_WORK / work_per_point), LEAST_POINTS)
    stride = -(-len(x) // affordable)
    x = x[::stride]
    ends = flow(control, x)
    if control.scheme == "euler":
        checked = f"folds, and each Euler step against {REFINEMENT} shorter ones"
        refined = flow(control, x, Euler(REFINEMENT))
        folded = _folded(control, x)
    elif integrator is not None and integrator not in (Exact(), Diffrax()):
        checked = "the ODE against the integrator that it was trained through"
        refined = flow(control, x, integrator)
        folded = jnp.zeros(len(x), bool)
    else:
        # An ODE cannot fold, but it can blow up, and its solver can fail or be inaccurate.
        checked = "each layer of the ODE against its two halves"
        refined = flow(control.refine(2), x)
        folded = jnp.zeros(len(x), bool)
    flipped = _labels(ends, classes) != _labels(refined, classes)
    return FlowCheck(len(x), checked, *_figures(x, ends, refined, folded, flipped, displacement))


def _labels(ends: Points, classes: Classes) -> Int[Numbers, " N"]:
    xp, ends = backend(ends)
    ends = xp.where(xp.isfinite(ends), ends, 0)
    if isinstance(classes, Sequence):
        return xp.stack([region.depth(ends) for region in classes]).argmax(0)
    return strip_of(ends[:, 0], max(classes, 1))


@jax.jit
def _figures(
    x: Points, ends: Points, refined: Points, folded: Array, flipped: Array, displacement: bool
) -> tuple[Array, ...]:
    finite = (jnp.isfinite(ends) & jnp.isfinite(refined)).all(1)
    ends, refined = (jnp.where(finite[:, None], states, x) for states in (ends, refined))
    outputs = ends - displacement * x
    travel = jnp.abs(ends - x)
    drift = jnp.abs(ends - refined)
    # Each coordinate has its own unit, and quartiles keep one outlier from excusing all the rest.
    quartiles = jnp.array([0.25, 0.5, 0.75], outputs.dtype)
    low, median, high = jnp.quantile(outputs, quartiles, axis=0, keepdims=True)
    spread = high - low + jnp.abs(outputs - median)
    # Rounding and a solver's tolerance are no drift, even where the outputs hardly spread.
    eps = jnp.finfo(ends.dtype).eps
    excess = drift - jnp.sqrt(eps) * travel - REFINEMENT * eps * jnp.abs(ends)
    relative = jnp.where(excess > 0, drift / jnp.where(spread > 0, spread, travel), 0)
    # If no point could be measured, a drift of 0 would look like the best of results.
    largest, share = (jnp.where(finite.any(), v.max(), jnp.inf) for v in (drift, relative))
    return folded.sum(), (flipped & finite).sum(), (~finite).sum(), largest, share


@jax.jit
def _folded(control: Control, x: Points) -> Bool[Array, " N"]:
    def advance(point: Array, layer: Params) -> tuple[Array, Array]:
        def step(z: Array) -> Array:
            return Euler().step(control.field, layer, z[:, None])[:, 0]

        sign, _ = jnp.linalg.slogdet(jax.jacfwd(step)(point))
        return step(point), ~(sign > 0)  # A sign of NaN counts as a fold.

    batch = max(JACOBIAN_ENTRIES // (control.dimension * (control.dimension + control.width)), 1)
    return jax.lax.map(
        lambda z: jax.lax.scan(advance, z, Euler().prepare(control))[1].any(),
        x.astype(jnp.result_type(x, control.durations)),
        batch_size=min(batch, len(x)),
    )
