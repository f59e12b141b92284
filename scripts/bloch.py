"""One bounded pulse flips 20 spins that have different offsets and gains."""

import numpy as np
from common import arguments
from examples import draw, solve

from reluode import plot, systems

args = arguments(__doc__, "bloch.png")
count, horizon = (2, 12) if args.quick else (20, 60)
offsets, gains = np.linspace(-1, 1, count), np.random.default_rng(0).uniform(0.8, 1.2, count)
sources, targets = systems.spins(offsets, gains), systems.spins(offsets, gains, (0, 0, -1))
bounds = (-0.5, 0.5)
result = solve(args, systems.bloch(), sources, targets, 256, horizon=horizon, bounds=bounds)
title = f"One pulse flips {count} spins"
figure, axes = draw(title, result, sources, targets, ("time", "z"), bounds=bounds, spare=1)
axes[0].set_title("Height of each spin")
# All the paths together would cover the sphere, so this panel shows one.
middle = [count // 2]
sphere = plot.trajectories(result, sources[middle], axes=("x", "y", "z"), ax=axes[-1])
longitude, colatitude = np.mgrid[0 : 2 * np.pi : 49j, 0 : np.pi : 25j]
ring = np.sin(colatitude) * np.exp(1j * longitude)
look = {"color": "#BBBBBB", "linewidth": 0.4, "rstride": 4, "cstride": 4}
sphere.plot_wireframe(ring.real, ring.imag, np.cos(colatitude), **look)
sphere.set(xticks=[-1, 0, 1], yticks=[-1, 0, 1], zticks=[-1, 0, 1], title="A spin near resonance")
sphere.grid(False)
sphere.set_box_aspect((1, 1, 1), zoom=0.85)
plot.save(figure, args.out)
