"""A unicycle with two trailers moves one unit sideways, and ends straight."""

import numpy as np
from common import arguments
from examples import draw, outline, poses, solve

from reluode import plot, systems

args = arguments(__doc__, "trailers.png")
sources, targets = [[0, 0, 0, 0, 0]], [[0, 1, 0, 0, 0]]
result = solve(args, systems.trailers(2), sources, targets, horizon=1)
views = ("x", "y"), ("θ", "θ1", "θ2")
figure, axes = draw("Two trailers move sideways", result, sources, targets, *views)
for state, alpha in poses(result, sources[0], 4):
    axle = state[:2]
    outline(axes[0], axle, state[2], 0.4, 0.3, alpha=alpha, color="#D55E00")
    for heading in state[3:]:
        axle = axle - [np.cos(heading), np.sin(heading)]
        outline(axes[0], axle, heading, 1, 0.3, alpha=alpha)
axes[1].set_title("Headings")
plot.save(figure, args.out)
