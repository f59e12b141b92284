"""Rank against bracket length and N, for five, two and random fields, beside Witt's bound."""

import jax
import numpy as np
from common import arguments

import reluode
from reluode import plot

args = arguments(__doc__, "rank_growth.png")
key, rng = jax.random.key(0), np.random.default_rng(0)
families = {
    "five fields": reluode.five_fields(2),
    "two fields": reluode.two_fields(2),
    "five random quadratic": reluode.random_polynomial_fields(key, 2),
    "five random tanh": reluode.random_tanh_fields(key, 2),
}
sizes = [2, 3] if args.quick else [2, 5, 10, 20, 50]
figure, (left, right) = plot.panels(2)
plot.style.axes(right, "points N", "length that reaches rank 2N").set(title="Brackets needed")
for k, (name, fields) in enumerate(families.items()):
    ranks = [reluode.hormander_rank(fields, rng.uniform(-1, 1, (n, 2))) for n in sizes]
    lengths = [len(rank.growth) if rank.verdict == "full" else np.nan for rank in ranks]
    plot.rank_growth(ranks[-1], name=name, generators=len(fields) if k < 2 else None, ax=left)
    right.plot(sizes, lengths, marker=plot.style.marker(k), label=name)
    print(f"{name}: growth {ranks[-1].growth}; lengths {dict(zip(sizes, lengths, strict=True))}")
left.set_title(f"N = {sizes[-1]} points in the plane")
plot.style.legend(right)
plot.save(figure, args.out)
