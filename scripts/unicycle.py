"""A unicycle moves one unit sideways, which neither of its fields can do alone."""

from common import arguments
from examples import draw, outline, poses, solve

from reluode import plot, systems

args = arguments(__doc__, "unicycle.png")
sources, targets = [[0, 0, 0]], [[0, 1, 0]]
result = solve(args, systems.unicycle(), sources, targets, horizon=1)
figure, axes = draw("A unicycle moves sideways", result, sources, targets, ("x", "y"))
for state, alpha in poses(result, sources[0], 9):
    outline(axes[0], state[:2], state[2], 0.1, 0.05, alpha=alpha)
plot.save(figure, args.out)
