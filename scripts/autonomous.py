"""The error of one constant control against its width, beside the published rate."""

import numpy as np
from common import arguments

import reluode
from reluode import plot

args = arguments(__doc__, "autonomous.png")
(n, d), widths = (12, 3), np.array([8] if args.quick else [4, 8, 16, 32, 64])
x, y = np.random.default_rng(0).random((2, n, d))
errors = [
    reluode.steer_autonomous(x, y, int(p), key=0, steps=25 if args.quick else 3000).error
    for p in widths
]
print(dict(zip(widths.tolist(), np.round(errors, 5).tolist(), strict=True)))
rate = reluode.autonomous_rate(d, widths)
figure, (ax,) = plot.panels()
plot.style.axes(ax, "width P", "largest miss").set_title(f"{n} points in dimension {d}")
ax.loglog(widths, errors, "o-", label="trained")
ax.loglog(
    widths,
    rate * errors[0] / rate[0],
    "--",
    color=plot.style.INK,
    label="published rate, scaled to the first",
)
plot.style.legend(ax)
ax.set_xticks(widths, map(str, widths))
ax.set_xticks([], minor=True)
plot.save(figure, args.out)
