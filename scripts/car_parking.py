"""A car parks behind and beside itself, with bounds on its speed and its steering rate."""

from common import arguments
from examples import draw, outline, poses, solve

from reluode import plot, systems

args = arguments(__doc__, "car_parking.png")
# The units are metres, seconds and radians.
wheelbase, bounds = 2.7, ([-1.0, -0.4], [1.0, 0.4])
sources, targets = [[6, 2.5, 0, 0]], [[0, 0, 0, 0]]
result = solve(args, systems.car(wheelbase), sources, targets, horizon=10, bounds=bounds)
views = ("x", "y"), ("time", "φ")
figure, axes = draw("A car parks", result, sources, targets, *views, bounds=bounds)
for state, alpha in poses(result, sources[0], 5):
    outline(axes[0], state[:2], state[2], 1.3 * wheelbase, 1.7, alpha=alpha)
axes[1].set_title("Steering angle")
plot.save(figure, args.out)
