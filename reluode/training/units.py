"""Training in standard units, and turning the result into a control on the user's coordinates.

The network is trained from standard points to standard targets. Conjugating it by the targets'
units is exact. Where the points have other units, a few layers in front convert them.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend, gentle_count
from reluode._base.scales import Units
from reluode.control import Control
from reluode.fields import Activation, Params
from reluode.flows.integrator import Integrator, scan_layers
from reluode.ridges import stages
from reluode.ridges.stages import Stage
from reluode.tabular.outliers import Squash

MODERATE = 4  # A network bridges units within this factor of each other by itself.
STRIPS = Units.identity(1)  # The strips of the classes are fixed in the user's x¹.


def bridged(points: Units, leading: Units) -> tuple[Units, Units]:
    """The units of the initial and the final states, given those of the targets' coordinates."""
    count = len(leading.scale)
    target = Units(*(np.append(new, old[count:]) for new, old in zip(leading, points, strict=True)))
    ratio = points.scale / target.scale
    shift = (points.centre - target.centre) / target.scale
    near = np.maximum.reduce([ratio, 1 / ratio, np.abs(shift)]) <= MODERATE
    return Units(*np.where(near, target, points)), target


def conjugate(control: Control, units: Units) -> Control:
    """The control of neurons that does to x what the given one does to its standard form."""
    centre, scale = (v[None, None].astype(control.w.dtype) for v in units)
    _, w, a, b = backend(control.w, control.a, control.b)
    a = a / scale
    return control.replace(params={"w": w * scale, "a": a, "b": b - (a * centre).sum(-1)})


def unit_layers(source: Units, target: Units, like: Control) -> Control | None:
    """Layers that change points from the source's units to the target's, to go before `like`.

    Constant neurons shift a coordinate, and a pair of opposite neurons scales it. Each layer
    scales by a bounded factor, because a contraction loses that much to rounding.
    """
    moved = np.flatnonzero(np.not_equal(source, target).any(0))
    if not len(moved):
        return None
    sigma = like.field.sigma
    assert sigma is not None
    height, bias, reach, rise = _linear_part(sigma, like.w.dtype)
    axes = np.eye(like.dimension)[moved]
    logarithm = np.log(target.scale / source.scale)[moved, None]
    count = gentle_count(np.abs(logarithm).max(), like.w.dtype)

    def paired(rows: np.ndarray) -> np.ndarray:
        return np.hstack([rows, -rows]).reshape(-1, like.dimension)

    def shift(by: np.ndarray) -> list[Stage]:
        constant = Stage(0 * axes, np.ones(len(axes)), axes * by / height)
        return [constant] if by[moved].any() else []

    steps = shift(-source.centre) if count else []
    for k in range(count):
        spread = source.scale[moved, None] * np.exp(logarithm * k / count)
        growth = np.expm1(logarithm / count) if like.scheme == "euler" else logarithm / count
        push = paired(axes * growth * spread / rise)
        steps.append(Stage(paired(axes * reach / spread), np.full(len(push), bias), push))
    steps += shift(target.centre if count else target.centre - source.centre)

    # A pair must act at once, except that each ReLU keeps to its own side of 0.
    width = 1 if sigma.power == 1 and like.width == 1 else max(like.width // 2 * 2, 2)
    return _like(like, steps, width)


def squashing_layers(squashes: Sequence[Squash], like: Control) -> Control:
    """ReLU layers that do these squashes, to go before `like`."""
    steps = stages.squashing(squashes, like.dimension, like.w.dtype, like.scheme)
    return _like(like, steps, like.width)


def _like(like: Control, steps: Sequence[Stage], width: int) -> Control:
    """The stages as a control of the same kind, in which so many neurons of each layer work."""
    dtype = like.w.dtype
    duration = float(np.max(like.durations))
    idle = [(0, 0), (0, max(like.width - width, 0)), (0, 0)]
    layers = stages.layers_of(steps, width, duration)
    params = {name: np.pad(v, idle[: v.ndim]).astype(dtype) for name, v in layers.items()}
    return like.replace(params=params, durations=np.full(len(params["w"]), duration, dtype))


@functools.lru_cache(64)
def _linear_part(sigma: Activation, dtype: np.dtype) -> tuple[float, float, float, float]:
    """σ(1), and a bias b and a reach r for which σ(b + rs) − σ(b − rs) = rise·s, to rounding."""
    small = float(np.finfo(dtype).eps) ** (1 / 3) / 4
    for bias, reach in ((0.0, 1.0), (0.0, small), (0.5, small)):
        inputs = np.append(1, bias + reach * np.array([1, -1, 8, -8])).astype(dtype)
        with jax.enable_x64(dtype == np.float64):
            height, up, down, far_up, far_down = np.asarray(sigma(jnp.asarray(inputs)), float)
        if height and abs(far_up - far_down - 8 * (up - down)) < 8 * small * abs(up - down):
            return height, bias, reach, up - down
    raise ReluodeError(f"the activation {sigma} cannot change units; pass standardise=False")


def step_scales(
    control: Control,
    x: Float[Array, "N d"],
    integrator: Integrator,
    spread: Float[Numbers, " d"],
    tolerance: Float[Numbers, " m"],
) -> Params:
    """A length for each parameter of a warm start, by which the optimiser's steps are multiplied.

    A constructed control has parameters so sensitive that a usual step would wreck it. Each length
    moves the leading coordinates of the final states by about their `tolerance`. It is at most the
    unit that the points' `spread` gives the parameter, and a power of two, which divides exactly.
    """
    x = x[:: -(-len(x) // 256)]

    def readout(params: Params) -> Array:
        ends = scan_layers(integrator, False, control.replace(params=params), x)
        return ends[:, : len(tolerance)] / tolerance[None]

    ends, pullback = jax.vjp(readout, control.params)
    signs = np.random.default_rng(0).choice([-1, 1], (8, *ends.shape)) / np.sqrt(len(x))
    (probes,) = jax.vmap(pullback)(signs.astype(ends.dtype))
    least = {"w": 1 / spread[None, None], "a": spread[None, None]}
    scales = {}
    for name, probe in probes.items():
        sensitivity = jnp.sqrt(jnp.nan_to_num((probe**2).mean(0)))
        mantissa, exponent = jnp.frexp(jnp.maximum(sensitivity, least.get(name, 1)))
        scales[name] = jnp.ldexp(jnp.ones_like(mantissa), (mantissa < 0.5**0.5) - exponent)
    return scales
