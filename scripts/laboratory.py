"""The course's registered comparison: a trained network (A) against a constructed shear (B).

Both are chosen on the validation split, and evaluated once on the joint sample.
"""

import argparse

import numpy as np
import optax

import reluode
from reluode import datasets, stats
from reluode.cli.terminal import report
from reluode.runtime import configure

DEPTHS, PENALTIES, ANGLES = (5, 10, 20), (0, 1e-3, 1e-2, 1e-1), (0, 30, 60, 120, 150)


def initial(depth: int) -> reluode.Control:
    """The identity, with eight hyperplanes fanned out in every layer."""
    theta = np.pi * (np.arange(8) + 0.5) / 8 - np.pi / 2
    a = np.tile(np.stack([np.cos(theta), np.sin(theta)], 1), (depth, 1, 1))
    b = np.tile(np.linspace(-0.5, 0.5, 8), (depth, 1))
    return reluode.Control.neurons(0 * a, a, b, 2 / depth, activation="tanh", scheme="euler")


def sweep_a(steps: int = 1000) -> reluode.Sweep:
    return reluode.sweep(
        *datasets.cloud("train"),
        grid={"start": {depth: initial(depth) for depth in DEPTHS}, "l2": PENALTIES},
        validation=datasets.cloud("validation"),
        optimiser=optax.adam,
        learning_rate=0.05,
        steps=steps,
        standardise=False,
        keep_best=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json = parser.parse_args().json
    configure()
    x, y = datasets.cloud("train")
    grid = sweep_a()
    chosen = grid.best("validation_loss")
    shears = {phi: reluode.classify(x, y, "shear", knots="midpoint", angle=phi) for phi in ANGLES}
    phi = max(ANGLES, key=lambda phi: shears[phi].accuracy(*datasets.cloud("validation")))
    models = {"A": grid.results[chosen], "B": shears[phi], "runs": reluode.classify(x, y, "runs")}

    fresh, truth = datasets.cloud("joint")
    predicted = {name: model.predict(fresh) for name, model in models.items()}
    scores = {name: stats.evaluate(truth, labels) for name, labels in predicted.items()}
    figures = {"K": grid.points[chosen]["start"], "alpha": grid.points[chosen]["l2"], "phi": phi}
    figures |= stats.discordance(truth, predicted["A"], predicted["B"])._asdict()
    if as_json:
        for name, score in scores.items():
            figures |= {f"errors_{name}": score.errors, f"wilson95_{name}": score.interval}
            figures[f"per_class_{name}"] = list(score.per_class.values())
        losses = grid.table.validation_loss.tolist()
        report(figures | {"validation_losses": losses, "outside_registration": ["runs"]}, True)
        return
    print(f"model  layers  errors of {len(truth)}    rate  Wilson 95%      class 0  class 1")
    for name, s in scores.items():
        print(
            f"{name:5}  {models[name].control.layers:6}  {s.errors:14}  {s.rate:6.2%}  "
            f"{s.interval[0]:6.2%}–{s.interval[1]:6.2%}   "
            f"{s.per_class[0]:7.2%}  {s.per_class[1]:7.2%}"
            + "  (added for comparison)"
            * (name == "runs")
        )
    print()
    report(figures, False)


if __name__ == "__main__":
    main()
