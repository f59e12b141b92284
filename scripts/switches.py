"""Switches against dimension and against N on random labels, beside the bounds."""

import numpy as np
from common import arguments

from reluode import classify, plot

args = arguments(__doc__, "switches.png")
draws, budget = (1, 0.1) if args.quick else (3, 10)
studies = {
    "dimension d, with 30 + 30 points": {
        d: (30, d) for d in ([20] if args.quick else [2, 3, 5, 10, 20])
    },
    "points n in a class, with d = 5": {n: (n, 5) for n in ([] if args.quick else [10, 20, 40])},
}
figure, axes = plot.panels(2)
titles = "Random labels, as the dimension grows", "Random labels, as the classes grow"
for ax, title, (name, cases) in zip(axes, titles, studies.items(), strict=True):
    plot.style.axes(ax, name, "switches: median and range", title=title).set_xticks(list(cases))
    for k, method in enumerate(("runs", "clusters", "search") if cases else ()):
        samples = [
            [
                (np.random.default_rng([seed, n, d]).random((2 * n, d)), np.arange(2 * n) % 2)
                for seed in range(draws)
            ]
            for n, d in cases.values()
        ]
        counts = [
            [classify(*data, method, budget=budget).switches for data in sample]
            for sample in samples
        ]
        low, middle, high = np.percentile(counts, [0, 50, 100], axis=1)
        ax.errorbar(
            list(cases),
            middle,
            [middle - low, high - middle],
            marker=plot.style.marker(k),
            label=f"search, {budget} s" if method == "search" else method,
        )
        print(f"{name}: {method} {dict(zip(cases, counts, strict=True))}")
    groups = np.array([-(-n // d) for n, d in cases.values()])
    ax.plot(list(cases), 4 * groups - 1, "--", color=plot.style.INK, label="published, 4⌈n/d⌉ − 1")
    ax.plot(list(cases), 3 * groups, color="0.85", lw=7, zorder=0, label="our bound, 3⌈n/d⌉")
    plot.style.legend(ax)
plot.save(figure, args.out)
