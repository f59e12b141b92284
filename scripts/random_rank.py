"""How often random families reach full numerical rank, by bracket length: one vmap over draws."""

import jax
import numpy as np
from common import arguments

import reluode
from reluode import plot, stats

args = arguments(__doc__, "random_rank.png")
draws, n, length = (4, 3, 2) if args.quick else (200, 20, 5)
families = {
    "5 quadratic": lambda key: reluode.random_polynomial_fields(key, 2),
    "5 cubic": lambda key: reluode.random_polynomial_fields(key, 2, degree=3),
    "5 tanh": lambda key: reluode.random_tanh_fields(key, 2),
    "3 neural": lambda key: reluode.random_neural_fields(key, 2, 3),
}
figure, (ax,) = plot.panels()
plot.style.axes(ax, "bracket length", "share of draws with full rank")
for k, (name, family) in enumerate(families.items()):

    def full(key: jax.Array, family=family) -> jax.Array:  # noqa: ANN001
        points = jax.random.uniform(jax.random.fold_in(key, 1000), (n, 2), minval=-1)
        return reluode.lie.rank_kernel(family(key), points, length).growth == 2 * n

    keys = jax.random.split(jax.random.key(k), draws)
    counts = np.asarray(jax.lax.map(full, keys, batch_size=4).sum(0))
    low, high = np.transpose([stats.wilson(count, draws) for count in counts])
    share = counts / draws
    ax.errorbar(
        np.arange(1, length + 1) + 0.05 * (k - 1.5),
        share,
        [share - low, high - share],
        marker=plot.style.marker(k),
        label=name,
    )
    print(f"{name}: {counts.tolist()} of {draws}")
ax.set(title=f"N = {n} in the plane, Wilson 95% intervals", xticks=range(1, length + 1))
plot.style.legend(ax)
plot.save(figure, args.out)
