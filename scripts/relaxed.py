"""A cost that is not convex in the measure, although the field is linear in it."""

import jax
import jax.numpy as jnp
import numpy as np
from common import arguments

import reluode
from reluode import plot

args = arguments(__doc__, "relaxed.png")
# A contraction and an expansion of the half-line: mixed, they take 1 to exp(4θ − 2).
atoms = reluode.Control.neurons([[[-2.0], [2.0]]], [[[1.0], [1.0]]], [[0.0, 0.0]])


def cost(theta: jax.Array) -> jax.Array:
    return (reluode.flow(reluode.relaxed(atoms, jnp.stack([1 - theta, theta])), [1.0])[0] - 6) ** 2


theta = np.linspace(0, 1, 41)
costs = np.asarray(jax.vmap(cost)(theta))
print(f"cost at ½: {costs[20]:.4f}; mean of the costs at 0 and 1: {(costs[0] + costs[-1]) / 2:.4f}")
figure, (ax,) = plot.panels()
plot.style.axes(ax, "θ, in μ = (1 − θ)δ₁ + θδ₂", "squared miss").set_title(
    "The cost rises above its chord"
)
ax.plot(theta, costs, label="cost")
ax.plot([0, 1], costs[[0, -1]], "--", color=plot.style.INK, label="chord")
plot.style.legend(ax)
plot.save(figure, args.out)
