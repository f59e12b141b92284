"""Training in standard units, and folding them back into a control on the user's coordinates."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reluode._base.errors import ReluodeError
from reluode._base.scales import spreads
from reluode.control import Control
from reluode.fields import RELU, Neurons
from reluode.flows import Integrator, flow

MODERATE = 4  # x¹ needs no change of units if its mean and spread are within this factor of 1


class Units(NamedTuple):
    """Standard coordinates z = (x − centre)/scale.

    Conjugating a control by this map is exact. But the strips are fixed in the user's x¹, so for
    them (`strips`) x¹ really has to become z¹, which takes a few layers in front.
    """

    centre: np.ndarray
    scale: np.ndarray
    strips: bool = False

    @classmethod
    def none(cls, d: int) -> "Units":
        return cls(np.zeros(d), np.ones(d))

    @classmethod
    def of(cls, x: np.ndarray, strips: bool) -> "Units":
        centre, scale = x.mean(0), spreads(x)
        # A column that is nearly always the same would turn its rare values into outliers.
        scale = np.maximum(scale, np.ptp(x, axis=0) / 6)
        if strips and abs(centre[0]) <= MODERATE and 1 / MODERATE <= scale[0] <= MODERATE:
            centre[0], scale[0], strips = 0, 1, False
        return cls(centre, scale, strips)

    def standard(self, x: np.ndarray) -> np.ndarray:
        """The points, or targets for their leading coordinates, in standard units."""
        return (x - self.centre[: x.shape[1]]) / self.scale[: x.shape[1]]

    def fold(self, control: Control) -> Control:
        """The control that does to x what the given one does to z."""
        centre, scale = self.centre.copy(), self.scale.copy()
        if not centre.any() and (scale == 1).all():
            return control
        if self.strips:
            centre[0], scale[0] = 0, 1
        w, a, b = (np.asarray(v, float) for v in (control.w, control.a, control.b))
        params = {"w": w * scale, "a": a / scale, "b": b - (a / scale) @ centre}
        folded = control.replace(
            params={k: jax.device_put(v.astype(control.w.dtype)) for k, v in params.items()}
        )
        return self.opening(control).concatenate(folded) if self.strips else folded

    def opening(self, like: Control) -> Control:
        """Layers that turn x¹ into z¹: a constant neuron shifts it, and σ(s) − σ(−s) scales it.

        That difference is s for ReLU and softplus, and a multiple of s near 0 for any smooth σ.
        Each layer scales by a bounded factor, because a contraction loses that much to rounding.
        """
        assert isinstance(like.field, Neurons)
        eps, t = float(jnp.finfo(like.w.dtype).eps), float(np.max(np.asarray(like.durations)))
        small = 1.0 if like.field == RELU else eps ** (1 / 3) / 4
        one, plus, minus = map(float, like.field.sigma(jnp.array([1.0, small, -small])))
        if one == 0 or plus == minus:
            raise ReluodeError(
                f"the activation {like.field} cannot change the units of x¹; pass standardise=False"
            )
        layers = [([-self.centre[0] / (t * one), 0], [0, 0], [1, 0])]
        count = math.ceil(abs(math.log(self.scale[0])) / -math.log(eps) * 4)
        for k in range(count):
            spread, factor = self.scale[0] ** (1 - k / count), self.scale[0] ** (-1 / count)
            speed = (factor - 1 if like.scheme == "euler" else math.log(factor)) / t
            w, a = speed * spread / (plus - minus), small / spread
            layers.append(([w, -w], [a, -a], [0, 0]))
        w1, a1, b = np.array(layers, like.w.dtype).swapaxes(0, 1)
        if like.field == RELU and like.width == 1:  # each neuron acts on its own side of 0
            w1, a1, b = (np.delete(v.ravel(), 1)[:, None] for v in (w1, a1, b))
        e1 = np.eye(1, like.dimension, dtype=like.w.dtype)[0]
        return Control.neurons(
            w1[..., None] * e1,
            a1[..., None] * e1,
            b,
            t,
            activation=like.field.activation,
            scheme=like.scheme,
        )


def step_scales(
    control: Control, x: np.ndarray, integrator: Integrator, read: int
) -> dict[str, Any]:
    """A length for each parameter of a warm start, by which the optimiser's steps are multiplied.

    A constructed control has parameters so sensitive that a usual step would wreck it. Each
    length is what moves the `read` leading coordinates by about their spread, at most the natural
    unit of its parameter, and a power of two so that dividing by it loses nothing.
    """
    x = x[:: -(-len(x) // 256)].astype(control.durations.dtype)
    end, pullback = jax.vjp(
        lambda p: flow(control.replace(params=p), x, integrator)[:, :read], control.params
    )
    signs = np.random.default_rng(0).choice([-1, 1], (8, *end.shape)) / np.sqrt(len(x))
    size = 1 if read == 1 else spreads(np.asarray(end, float))
    (probes,) = jax.vmap(pullback)((signs / size).astype(end.dtype))
    natural = {"w": spreads(x), "a": 1 / spreads(x)}
    scales = {}
    for name, probe in probes.items():
        sensitivity = np.sqrt(np.mean(np.nan_to_num(np.asarray(probe, float)) ** 2, 0))
        length = 1 / np.maximum(sensitivity, 1 / natural.get(name, np.ones(())))
        scales[name] = np.exp2(np.round(np.log2(length))).astype(end.dtype)
    return scales
