"""A density's error against its number of switches, as constructed and after training."""

import numpy as np
from common import arguments

from reluode import datasets, fit_density, plot

args = arguments(__doc__, "density_error.png")
rows, counts = (600, [1, 2]) if args.quick else (20_000, [2, 4, 8, 16, 32])
figure, axes = plot.panels(2)
for ax, (name, law) in zip(axes, datasets.LAWS.items(), strict=True):
    x, fresh = law.sample(1, rows), law.sample(2, 2 * rows)
    plot.style.axes(
        ax, "switches", "Kullback–Leibler divergence, in nats", title=name[0].upper() + name[1:]
    )
    for refine, label in ((False, "constructed"), (True, "then trained")):
        fits = [fit_density(x, slices=count, refine=refine) for count in counts]
        errors = [float(np.mean(law.log_prob(fresh) - fit.log_prob(fresh))) for fit in fits]
        switches = [fit.switches for fit in fits]
        ax.semilogy(switches, errors, label=label, **plot.style.next_look(ax))
        print(name, label, dict(zip(switches, np.round(errors, 3).tolist(), strict=True)))
    plot.style.legend(ax)
plot.save(figure, args.out)
