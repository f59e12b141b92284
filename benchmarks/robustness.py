"""Proved radii beside an attack and interval arithmetic, and their time in the plane."""

from collections.abc import Callable, Iterable

import jax
import numpy as np
from harness import Row, timed
from sklearn.datasets import load_digits, load_wine
from sklearn.model_selection import train_test_split

from reluode import Classifier, certify, classify, datasets, flow, robust_radius
from reluode.verify.relaxation import steps_of


def first_changes(model: Classifier, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """How far each point moves along its directions [k, N, d] before its label changes."""
    classes, high = model.classes(x), np.full(directions.shape[:2], np.inf)

    def changed(lengths: np.ndarray) -> np.ndarray:
        return model.classes(x + lengths[..., None] * directions) != classes

    for length in 2.0 ** np.arange(10, -14, -0.5):
        high[changed(np.full(high.shape, length))] = length
    reached, high = high < np.inf, np.minimum(high, 2.0**10)
    low = high / 2**0.5
    for _ in range(8):
        middle = (low + high) / 2
        low, high = np.where(changed(middle), (low, middle), (middle, high))
    return np.where(reached, high, np.inf)


def attack(model: Classifier, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The distance of the nearest point with another label that sign-gradient steps find.

    The control's last layers have no gradient, so each rival class is attacked on the scores that
    they read. Each round takes the gradient halfway to the last round's point.
    """
    control, readout = model.control[: model.calibration.layer], model.calibration.readout[:, :-1]
    leads = readout[:, None] - readout[model.classes(x)]
    gradient = jax.jit(jax.grad(lambda points: (flow(control, points) * leads).sum()))
    points, best = np.broadcast_to(x, leads.shape), np.full(len(x), np.inf)
    for _ in range(3):
        directions = np.sign(np.asarray(gradient(points))) * scale
        lengths = first_changes(model, x, directions)
        best = np.minimum(best, lengths.min(0))
        points = x + np.nan_to_num(lengths, posinf=0)[..., None] / 2 * directions
    return best


@np.errstate(all="ignore")
def interval_radii(model: Classifier, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """What boxes alone prove, with the exact range of every whole run of neurons."""
    steps, classes = steps_of(model.control), model.classes(x)
    low, high = np.full(len(x), -50.0), np.full(len(x), 10.0)
    for _ in range(12):
        middle = (low + high) / 2
        lower, upper = ((x + sign * 2 ** middle[:, None] * scale).T for sign in (-1, 1))
        for step in steps:
            size = np.maximum(-lower, upper)
            step.relax(*step.heights(lower, upper), size).advance(lower, upper)
        proved = np.minimum(model.margins(lower.T, classes), model.margins(upper.T, classes)) > 0
        low, high = np.where(proved, (middle, high), (low, middle))
    return 2**low


def changes_inside(model: Classifier, x: np.ndarray, halves: np.ndarray, samples: int) -> int:
    """The number of sampled corners and inner points that have another label than their centre."""
    rng, classes, count = np.random.default_rng(0), model.classes(x), 0
    for _ in range(samples // 100):
        steps = rng.uniform(-1, 1, (50, *x.shape))
        count += (model.classes(x + np.vstack([steps, np.sign(steps)]) * halves) != classes).sum()
    return int(count)


def table(name: str, load: Callable, seeds: Iterable[int], size: int) -> list[Row]:
    x, y = load(return_X_y=True)
    figures = {"own units": [], "deviations": []}
    for seed in seeds:
        known, new, labels, _ = train_test_split(x, y, test_size=0.3, random_state=seed, stratify=y)
        model, new = classify(known, labels), new[:size]
        for units, scale in zip(figures, (np.ones(x.shape[1]), known.std(0)), strict=True):
            seconds, radii = timed(lambda: robust_radius(model, new, scale=scale))  # noqa: B023
            distances, intervals = attack(model, new, scale), interval_radii(model, new, scale)
            changes = changes_inside(model, new, radii[:, None] * scale, 1000)
            changes += (distances <= radii).sum()
            medians = [np.median(v) for v in (radii, distances, intervals, radii / distances)]
            figures[units].append([*medians, seconds, changes])
    names = ["radius", "attack", "intervals", "share_of_attack", "radii_s"]
    return [
        {"case": f"{name}, {units}", "points": len(new)}
        | dict(zip(names, np.mean(rows, 0).tolist(), strict=False))
        | {"changes": int(np.sum(rows, 0)[-1])}
        for units, rows in figures.items()
    ]


def plane(name: str, x: jax.Array, y: jax.Array, method: str) -> Row:
    """A radius is within 1% of the true distance if 1.01 times it has a counterexample."""
    model, x = classify(x, y, method), np.asarray(x)
    seconds, radii = timed(lambda: robust_radius(model, x))
    tight = np.isin(np.arange(len(x)), certify(model, x, y, radius=1.01 * radii, splits=2).wrong)
    # Where `certify` finds none, the diagonals are searched.
    steps = np.linspace(1, 1.01, 50)[:, None, None] * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    if not tight.all():
        points = x[~tight] + steps.reshape(-1, 1, 2) * radii[~tight, None]
        tight[~tight] = (model.classes(points) != model.classes(x[~tight])).any(0)
    return {
        "case": f"{name}, {method}",
        "layers": model.layers,
        "radius": np.median(radii),
        "within_1_percent": tight.mean(),
        "changes": changes_inside(model, x, radii[:, None], 1000),
        "radii_s": seconds,
    }


def planes(quick: bool) -> list[Row]:
    n = 40 if quick else 1000
    moons, methods = datasets.moons(71, n, 0.2), ["shortest", "shear", "runs", "clusters"]
    rows = [plane("moons", *moons, method) for method in methods]
    rows.append(plane("random labels", *datasets.random_labels(72, n), "shortest"))
    if not quick:
        rows.append(plane("moons", *moons, "auto"))
        rows.append(plane("spirals", *datasets.spirals(73, n, noise=0.05, classes=3), "auto"))
        rows.append(plane("chessboard", *datasets.chessboard(74, n), "auto"))
    return rows


def tables(quick: bool) -> list[Row]:
    if quick:
        return table("wine", load_wine, [101], 8)
    seeds = range(101, 106)
    return table("wine", load_wine, seeds, 54) + table("digits", load_digits, seeds, 60)


def run(quick: bool) -> list[Row]:
    return planes(quick) + tables(quick)
