"""The Brockett integrator climbs by going round a circle, at an energy that tends to 2π."""

import numpy as np
from common import arguments
from examples import draw, solve

from reluode import plot, systems

args = arguments(__doc__, "brockett.png")
sources, targets = [[0, 0, 0]], [[0, 0, 1]]
result = solve(args, systems.brockett(), sources, targets, horizon=1)
print(f"The least energy is 2K tan(π/K) = {2 * result.layers * np.tan(np.pi / result.layers):.6g}.")
figure, _ = draw("The Brockett integrator", result, sources, targets, ("x", "y", "z"))
plot.save(figure, args.out)
