"""Layers and time against N, for the explicit control of the five fields and for the search."""

import numpy as np
from common import arguments

import reluode
from reluode import plot

args = arguments(__doc__, "steering_growth.png")
sizes = {"explicit": [2, 4, 8, 16, 32, 100, 300, 1000], "search": [2, 4, 6, 8, 12, 16, 20]}
# The search is given up where it gets slow. The construction always finishes.
budgets = {"explicit": 300, "search": 30}
figure, (depth, time) = plot.panels(2)
plot.style.axes(depth, "points N", "layers", title="Depth")
plot.style.axes(time, "points N", "seconds", title="Time, with the check, without compiling")
fields = reluode.five_fields(2)
for method, counts in sizes.items():
    solved = {}
    for n in counts[: 1 if args.quick else None]:
        x, y = np.random.default_rng(n).uniform(-1, 1, (2, n, 2))
        result = reluode.steer(fields, x, y, method=method, key=0, budget=budgets[method])
        print(f"{method}, N = {n}: {result}")
        if not result.ok:
            break
        solved[n] = reluode.steer(fields, x, y, method=method, key=0)
    look = plot.style.next_look(depth)
    depth.loglog(list(solved), [r.layers for r in solved.values()], label=method, **look)
    time.loglog(list(solved), [r.seconds for r in solved.values()], **look)
depth.loglog([2, 1000], [70, 35_000], ":", color=plot.style.INK, label="35 N")
plot.style.legend(depth)
plot.save(figure, args.out)
