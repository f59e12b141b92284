"""The turnpike: with a running cost, the error falls early and stays down, whatever the horizon."""

import jax
import numpy as np
from common import arguments

import reluode
from reluode import plot

args = arguments(__doc__, "turnpike.png")
x, y = reluode.datasets.moons(jax.random.key(0), 200)
targets = np.where(np.asarray(y)[:, None], [2.0, 1.0], [-1.0, -1.0])
rng, step = np.random.default_rng(0), 0.25


def identity(horizon: int) -> reluode.Control:
    a = rng.normal(size=(int(horizon / step), 8, 2))
    return reluode.Control.neurons(
        0 * a, a, rng.normal(size=a.shape[:2]), step, activation="tanh", scheme="euler"
    )


grid = reluode.sweep(
    x,
    targets,
    grid={
        "start": {T: identity(T) for T in ([4, 8] if args.quick else [4, 8, 16])},
        "running": [0, 1],
    },
    loss="squared",
    l2=1e-3,
    standardise=False,
    steps=300 if args.quick else 4000,
)
figure, axes = plot.panels(2)
errors = {}
for point, result in zip(grid.points, grid.results, strict=True):
    path = np.asarray(reluode.flow(result.control, x, trajectory=True))
    error = errors[point["start"], point["running"]] = ((path - targets) ** 2).sum(-1).mean(-1)
    axes[point["running"]].semilogy(
        step * np.arange(len(path)),
        error,
        color=plot.style.colour(grid.points.index(point) // 2),
        label=f"T = {point['start']}",
    )
    print(f"{point}: error {error[8]:.3g} at t = 2, and {error[-1]:.3g} at the end")
for ax, title in zip(axes, ("Final cost only", "With a running cost"), strict=True):
    plot.style.axes(ax, "time", "mean squared error").set_title(title)
    plot.style.legend(ax)
axes[1].sharey(axes[0])
axes[1].autoscale()
plot.save(figure, args.out)
