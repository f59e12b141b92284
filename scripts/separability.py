"""The law of the fewest label changes over d axes, against a vmapped Monte Carlo."""

import functools

import jax
import numpy as np
from common import arguments

from reluode import plot, probability

args = arguments(__doc__, "separability.png")
n, keys = 10, jax.random.split(jax.random.key(0), 100 if args.quick else 20_000)
figure, (left, right) = plot.panels(2)
plot.style.axes(left, "fewest label changes", "probability").set_title(
    f"{n} + {n} points: law (lines), samples (markers)"
)
plot.style.axes(right, "points in a class", "probability").set_title(
    "Some axis separates the colours"
)
for k, d in enumerate((1, 5, 50)):
    draws = jax.vmap(functools.partial(probability.sample_changes, n=n, d=d))(keys)
    law, seen = probability.changes_law(n, d), np.bincount(draws, minlength=2 * n) / len(keys)
    left.plot(law, color=plot.style.colour(k), label=f"d = {d}")
    left.plot(seen, plot.style.marker(k), color=plot.style.colour(k), markersize=4)
    right.semilogy(
        range(1, 21), [probability.separable(size, d) for size in range(1, 21)], label=f"d = {d}"
    )
    print(f"d = {d}: largest difference {np.abs(law - seen).max():.4f}")
for ax in (left, right):
    ax.set_xticks(range(0, 21, 5))
    plot.style.legend(ax)
plot.save(figure, args.out)
