"""A mass goes from rest to rest. Without bounds the force is 6 − 12t, and here it saturates."""

from common import arguments
from examples import draw, solve

from reluode import plot, systems

args = arguments(__doc__, "double_integrator.png")
sources, targets, bounds = [[0, 0]], [[1, 0]], (-4.5, 4.5)
result = solve(args, systems.double_integrator(), sources, targets, horizon=1, bounds=bounds)
figure, _ = draw("The double integrator", result, sources, targets, ("x", "v"), bounds=bounds)
plot.save(figure, args.out)
