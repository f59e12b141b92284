"""Other public functions and commands at a usual size and at ten times that.

`growth` is the ratio of the two times, and `recompilations` counts those of a repeated call.
"""

import tempfile
from collections.abc import Callable, Iterator

import jax
import numpy as np
from harness import Row, timed, whole_command

import reluode as r

COMPILATIONS: list[str] = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: COMPILATIONS.append(event) if "backend_compile" in event else None
)


def calls(scale: int, folder: str) -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(scale)
    n = 200 * scale
    x, y, goal, wide = rng.random((n, 3)), np.arange(n) % 2, rng.random((n, 3)), rng.random((n, 20))
    many, labels = rng.random((100 * n, 3)), rng.integers(2, size=100 * n)
    model, few = r.classify(x, y, "shear"), slice(n // 10)
    resnet = r.Control.neurons(
        *rng.normal(size=(2, 8, 8, 3)), rng.normal(size=(8, 8)), scheme="euler"
    )
    np.savetxt(f"{folder}/t.csv", np.c_[many, labels], delimiter=",")
    balls = {k: r.Ball([3 * k] * 3, 1) for k in (0, 1)}
    return {
        "classify": lambda: r.classify(x, y),
        "classify, clusters": lambda: r.classify(wide, y, "clusters"),
        "classify_into": lambda: r.classify_into(x, y, balls),
        "classify_smoothly": lambda: r.classify_smoothly(x, y),
        "classify_narrow": lambda: r.classify_narrow(x, y),
        "classify_momentum": lambda: r.classify_momentum(x[few], y[few]),
        "classify_power": lambda: r.classify_power(x[few], y[few], 2),
        "interpolate": lambda: r.interpolate(x, goal, tolerance=1e-3),
        "predict": lambda: model.predict(many),
        "certify": lambda: r.certify(model, x, y),
        "regroup": lambda: model.control.regroup(4),
        "save and load": lambda: (r.save(f"{folder}/c.npz", model), r.load(f"{folder}/c.npz")),
        "read_table": lambda: r.read_table(f"{folder}/t.csv").points(),
        "flow, Euler": lambda: r.flow(resnet, many),
        "flow, diffrax": lambda: r.flow(resnet, x, r.Diffrax()),
        "check_gradient": lambda: r.check_gradient(resnet, x, y),
        "check_flow": lambda: r.check_flow(resnet, x),
        "train": lambda: r.train(x, y, key=0, steps=200),
        "hormander_rank": lambda: r.hormander_rank(r.five_fields(3), x[few]),
        "changes_law": lambda: r.probability.changes_law(100 * n, 50),
        "evaluate": lambda: r.stats.evaluate(labels, labels[::-1]),
    }


def commands(scale: int, folder: str) -> Iterator[tuple[str, float]]:
    rng, saved = np.random.default_rng(scale), f"{folder}/saved.npz"
    table = np.c_[rng.random((10**4 * scale, 2)), rng.integers(2, size=10**4 * scale)]
    data, few = {"t": table}, {"t": table[: 100 * scale]}
    pairs = {"a": table[: 20 * scale, :2], "b": table[-20 * scale :, :2]}
    for name, control, tables, options in [
        ("classify", (), data, ("--out", saved)),
        ("predict", (saved,), {"t": table[:, :2]}, ()),
        ("certify", (saved,), data, ()),
        ("plot", (saved,), data, ("--out", "figure.png")),
        ("interpolate", (), pairs, ("--out", "c.npz")),
        ("train", (), data, ("--out", saved)),
        ("gradcheck", (saved,), few, ()),
    ]:
        yield f"reluode {name}", whole_command(name, tables, *options, control=control)[0]


def run(quick: bool) -> list[Row]:
    rows: dict[str, Row] = {}
    for scale, key in [(1, "usual_s")] if quick else [(1, "usual_s"), (10, "tenfold_s")]:
        with tempfile.TemporaryDirectory() as folder:
            for name, call in list(calls(scale, folder).items())[: 2 if quick else None]:
                first = timed(call)[0]
                COMPILATIONS.clear()
                row = rows.setdefault(name, {"case": name, "first_s": first})
                row |= {key: timed(call)[0], "recompilations": len(COMPILATIONS)}
            for name, seconds in () if quick else commands(scale, folder):
                rows.setdefault(name, {"case": name})[key] = seconds
    return [
        row if quick else row | {"growth": row["tenfold_s"] / row["usual_s"]}
        for row in rows.values()
    ]
