"""Success rate, depth and cost of the search, against N and against the number of fields."""

import jax
import numpy as np
from common import arguments

import reluode
from reluode import plot, stats

args = arguments(__doc__, "steering_costs.png")
seeds, budget = (1, 30) if args.quick else (4, 20)
five = reluode.five_fields(2)
studies = {
    "points N, with five fields": {n: (five, n) for n in ([2] if args.quick else [2, 4, 8, 12])},
    "random neural fields, with N = 4": {
        q: (reluode.random_neural_fields(jax.random.key(q), 2, q), 4)
        for q in ([] if args.quick else [2, 3, 5, 7])
    },
}
figure, axes = plot.panels(3, 2)
for row, (name, cases) in enumerate(studies.items()):
    rate = plot.style.axes(axes[3 * row], name, "share, with Wilson 95%", title="Success rate")
    depth = plot.style.axes(axes[3 * row + 1], name, "layers", title="Depth of each solution")
    cost = plot.style.axes(axes[3 * row + 2], name, "∫|u| dt", title="Cost of each solution")
    for value, (fields, n) in cases.items():
        problems = (np.random.default_rng(seed).uniform(-1, 1, (2, n, 2)) for seed in range(seeds))
        results = [
            reluode.steer(fields, *pair, key=0, method="search", budget=budget) for pair in problems
        ]
        solved = [result for result in results if result.converged]
        share, (low, high) = len(solved) / seeds, stats.wilson(len(solved), seeds)
        look = {"color": plot.style.colour(0), "marker": "o", "linestyle": ""}
        rate.errorbar(value, share, [[share - low], [high - share]], **look)
        depth.semilogy([value] * len(solved), [r.layers for r in solved], **look)
        cost.semilogy([value] * len(solved), [r.cost for r in solved], **look)
        print(f"{name}: {value}: {len(solved)} of {seeds}, layers {[r.layers for r in solved]}")
    for ax in (rate, depth, cost):
        ax.set_xticks(list(cases))
    rate.set_ylim(-0.05, 1.05)
plot.save(figure, args.out)
