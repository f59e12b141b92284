"""Training in standard units, and turning the result into a control on the user's coordinates.

The network is trained from standard points to standard targets. Conjugating it by the targets'
units is exact. Where the points have other units, a few layers in front convert them.
"""

import collections
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reluode._base.errors import ReluodeError
from reluode._base.floats import Numbers, backend, gentle_factors
from reluode._base.scales import Units
from reluode.control import Control
from reluode.fields import Activation, Params
from reluode.flows.integrator import Integrator, scan_layers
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
    eps = float(np.finfo(like.w.dtype).eps)
    duration = float(np.max(like.durations))
    sigma = like.field.sigma
    assert sigma is not None
    height, bias, reach, rise = _linear_part(sigma, like.w.dtype)
    axes = np.eye(like.dimension)[moved]
    logarithm = np.log(target.scale / source.scale)[moved, None]
    count = math.ceil(4 * np.abs(logarithm).max() / -math.log(eps))

    def shift(by: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, float]]:
        return [(axes * by / (duration * height), 0 * axes, 1.0)] if by[moved].any() else []

    stages = shift(-source.centre) if count else []
    for k in range(count):
        spread = source.scale[moved, None] * np.exp(logarithm * k / count)
        growth = np.expm1(logarithm / count) if like.scheme == "euler" else logarithm / count
        w = axes * growth * spread / (duration * rise)
        a = axes * reach / spread
        w, a = (np.hstack([v, -v]).reshape(-1, like.dimension) for v in (w, a))
        stages.append((w, a, bias))
    stages += shift(target.centre if count else target.centre - source.centre)

    # A pair must act at once, except that each ReLU keeps to its own side of 0.
    width = 1 if sigma.power == 1 and like.width == 1 else max(like.width // 2 * 2, 2)
    neurons = [np.c_[w, a, np.full(len(w), b)] for w, a, b in stages]
    rows = np.vstack([np.pad(v, [(0, -len(v) % width), (0, 0)]) for v in neurons])
    layers = rows.reshape(-1, width, rows.shape[1])
    layers = np.pad(layers, [(0, 0), (0, max(like.width - width, 0)), (0, 0)])
    return _like(like, layers, duration)


def squashing_layers(squashes: Sequence[Squash], like: Control) -> Control:
    """ReLU layers that do these squashes, to go before `like`."""
    dtype = like.w.dtype
    duration = float(np.max(like.durations))
    axes = np.eye(like.dimension)
    # Neurons on one side of different columns commute, so those of a stage can share a layer.
    stages = collections.defaultdict(list)
    done: collections.Counter[tuple[int, int]] = collections.Counter()
    for column, side, knot, factor in squashes:
        for gentle in gentle_factors(factor, dtype):
            stage = done[column, side]
            done[column, side] += 1
            growth = gentle - 1 if like.scheme == "euler" else math.log(gentle)
            normal = side * axes[column]
            stages[side, stage].append(np.r_[growth / duration * normal, normal, -side * knot])
    rows = np.vstack([np.pad(v, [(0, -len(v) % like.width), (0, 0)]) for v in stages.values()])
    return _like(like, rows.reshape(-1, like.width, rows.shape[1]), duration)


def _like(like: Control, layers: Float[np.ndarray, "K P 2d+1"], duration: float) -> Control:
    """A control of the same kind, whose neurons are the rows (w, a, b)."""
    w, a, b = np.split(layers.astype(like.w.dtype), [like.dimension, -1], -1)
    durations = np.full(len(w), duration, w.dtype)
    return like.replace(params={"w": w, "a": a, "b": b[..., 0]}, durations=durations)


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
