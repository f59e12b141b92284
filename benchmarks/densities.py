"""Densities, beside flowjax's autoregressive spline flow and a Gaussian mixture."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from harness import Row, interleave, isolated, timed
from sklearn import datasets as tables
from sklearn.mixture import GaussianMixture

from reluode import datasets, fit_density

SEED, QUERIES = 2027, 40_000


def spline_flow(x: np.ndarray, seed: int) -> tuple[Callable, Callable]:
    """The fitted flow's log-density and sampler. It works in standard units and in float32."""
    from flowjax.bijections import RationalQuadraticSpline
    from flowjax.distributions import Normal
    from flowjax.flows import masked_autoregressive_flow
    from flowjax.train import fit_to_data

    mean, scale, keys = x.mean(0), x.std(0), jax.random.split(jax.random.key(seed))
    with jax.enable_x64(False):
        flow = masked_autoregressive_flow(
            keys[0],
            base_dist=Normal(jnp.zeros(x.shape[1])),
            transformer=RationalQuadraticSpline(knots=8, interval=4),
        )
        batch = {"batch_size": 256 if len(x) > 2000 else 32, "show_progress": False}
        z = jnp.asarray((x - mean) / scale)
        flow, _ = fit_to_data(keys[1], flow, z, learning_rate=2e-3, **batch)
    log_prob, sample = eqx.filter_jit(flow.log_prob), eqx.filter_jit(flow.sample)
    return jax.enable_x64(False)(
        lambda y: log_prob(jnp.asarray((y - mean) / scale)) - np.log(scale).sum()
    ), jax.enable_x64(False)(lambda: sample(keys[0], (QUERIES,)) * scale + mean)


def mixture(x: np.ndarray, fresh: np.ndarray) -> float:
    """The mean log-density of the mixture whose size a tenth of the rows prefer."""
    mean, scale, held = x.mean(0), x.std(0), len(x) // 10
    z = (x - mean) / scale
    fits = [
        GaussianMixture(k, reg_covar=floor, random_state=0).fit(z[held:])
        for k in (1, 2, 4, 8, 16, 32)
        for floor in (1e-6, 1e-2)
    ]
    best = max(fits, key=lambda fit: fit.score(z[:held]))
    return best.score((fresh - mean) / scale) - np.log(scale).sum()


def law(name: str, rows: int) -> Row:
    """Gaps to the entropy, and times. The first fit compiles, and the second is of new rows."""
    true = datasets.LAWS[name]
    fresh = np.asarray(true.sample(SEED, QUERIES))
    entropy, row = -float(true.log_prob(fresh).mean()), {"case": name}
    gaps: dict[str, list[float]] = {"reluode": [], "flowjax": []}
    for seed, when in ((SEED + 1, "first_fit_s"), (SEED + 2, "fit_s")):
        x = np.asarray(true.sample(seed, rows))
        row[f"reluode_{when}"], ours = timed(lambda: fit_density(x, key=seed))  # noqa: B023
        row[f"flowjax_{when}"], (log_prob, sample) = timed(lambda: spline_flow(x, seed))  # noqa: B023
        for fit, values in (("reluode", ours.log_prob(fresh)), ("flowjax", log_prob(fresh))):
            gaps[fit].append(-float(values.mean()) - entropy)
    row |= {f"{fit}_gap": np.mean(values) for fit, values in gaps.items()}
    row["mixture_gap"] = -mixture(x, fresh) - entropy
    times = interleave(
        {
            "reluode_log_prob": lambda: ours.log_prob(fresh),
            "flowjax_log_prob": lambda: log_prob(fresh),
            "reluode_sample": lambda: ours.sample(0, QUERIES),
            "flowjax_sample": sample,
        }
    )
    row |= {f"{call}_s": timing.seconds for call, timing in times.items()}
    return row | {f"{call}_first_s": timing.first for call, timing in times.items()}


def table(name: str, splits: int) -> Row:
    """Mean held-out log-densities. Every model gets the same rows, with noise of each column's
    rounding step added, since repeated values have no density."""
    data, scores = getattr(tables, f"load_{name}")().data, []
    steps = np.array([np.median(np.diff(np.unique(column))) for column in data.T])
    for seed in range(SEED, SEED + splits):
        rng = np.random.default_rng(seed)
        rows = rng.permutation(data + steps * rng.uniform(-0.5, 0.5, data.shape))
        fresh, x = np.split(rows, [len(rows) // 5])
        ours, peer = fit_density(x, key=seed).log_prob(fresh), spline_flow(x, seed)[0](fresh)
        scores.append([ours.mean(), peer.mean(), mixture(x, fresh)])
    names = ("reluode_log_density", "flowjax_log_density", "mixture_log_density")
    return {"case": name, **dict(zip(names, np.mean(scores, 0), strict=True))}


def run(quick: bool) -> list[Row]:
    if quick:  # Compiling the peers would take too long for a smoke test.
        x, fresh = (np.asarray(datasets.LAWS["checkerboard"].sample(k, 500)) for k in (0, 1))
        seconds, fit = timed(lambda: fit_density(x, refine=False))
        return [
            {"case": "checkerboard", "fit_s": seconds, "log_density": fit.log_prob(fresh).mean()}
        ]
    rows = [isolated(law, name, 20_000) for name in datasets.LAWS]
    return rows + [isolated(table, name, 3) for name in ("wine", "breast_cancer")]
