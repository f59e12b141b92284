"""The chained form moves its last coordinate alone, along a bracket of length 4."""

from common import arguments
from examples import draw, solve

from reluode import plot, systems

args = arguments(__doc__, "chained.png")
sources, targets = [[0, 0, 0, 0, 0]], [[0, 0, 0, 0, 1]]
result = solve(args, systems.chained(5), sources, targets, horizon=1)
views = ("x1", "x2"), ("x3", "x4", "x5")
figure, _ = draw("The chained form in five dimensions", result, sources, targets, *views)
plot.save(figure, args.out)
