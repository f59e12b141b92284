"""The continuous adjoint differs from the discrete one by O(h)."""

import numpy as np
from common import arguments
from jax.flatten_util import ravel_pytree

import reluode
from reluode import plot

args = arguments(__doc__, "adjoint_gap.png")
rng, (x, y) = np.random.default_rng(0), reluode.datasets.cloud()
control = reluode.Control.neurons(
    *rng.normal(size=(2, 4, 6, 2)), rng.normal(size=(4, 6)), activation="tanh"
)
objective = reluode.Objective(running=0.5, l2=0.01)


def gradient(integrator: reluode.flows.Integrator) -> np.ndarray:
    return ravel_pytree(reluode.adjoint_grad(control, x, y, objective, integrator)[1])[0]


continuous, steps = gradient(reluode.Diffrax()), 4 ** np.arange(1, 3 if args.quick else 6)
gaps = np.array([np.linalg.norm(gradient(reluode.Euler(int(n))) - continuous) for n in steps])
h, gaps = control.durations[0] / steps, gaps / np.linalg.norm(continuous)
order = np.polyfit(np.log(h), np.log(gaps), 1)[0]
print(f"order {order:.3f}")

figure, (ax,) = plot.panels()
plot.style.axes(ax, "Euler step h", "relative distance").set_title(
    "Discrete against continuous adjoint"
)
ax.loglog(h, gaps, "o-", label=f"measured, order {order:.2f}")
ax.loglog(h, h * gaps[-1] / h[-1] / 2, "--", color=plot.style.INK, label="order 1")
plot.style.legend(ax)
plot.save(figure, args.out)
