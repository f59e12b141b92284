"""The command `certify`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import files, options
from reluode.cli.options import Data, Label, Reading, Saved
from reluode.cli.terminal import Report, attributes, note

# Unless they are asked for, radii are found only up to the second amount of `radius_work`, and
# balls are split only up to the first. Each takes some seconds.
SPLIT_WORK = 3e7
MOST_WORK = 4e8


@dataclass(frozen=True)
class Robustness:
    """The options about the inputs near each row of a classifier's table."""

    radius: Annotated[
        float, Option(help="Also prove each label for changes of up to this in every column.")
    ] = 0.0
    scale: options.Scale = None
    radii: Annotated[
        bool | None,
        Option("--radii/--no-radii", help="Find each row's radius. Default: if that is quick."),
    ] = None
    splits: Annotated[
        int | None, Option(min=0, help="How often a row's ball may be split. More proves more.")
    ] = None


def certify(
    control: Saved,
    data: Data,
    reading: Reading,
    near: Robustness,
    targets: Annotated[Path | None, Argument(help="The targets, for a map of points.")] = None,
    label: Label = None,
    tolerance: options.Tolerance = None,
) -> Report:
    """Prove that a control classifies a table, and how robustly, or takes it to its targets."""
    model: Any = files.load_map(control)
    labelled = bool(getattr(model, "labels", ()))
    regression = isinstance(model, reluode.Regressor)
    if (labelled or regression) == (targets is not None):
        raise ReluodeError(
            f"{control} holds a "
            + (
                "classifier, which takes one table with labels"
                if labelled
                else "regression, which takes one table with targets"
            )
            if targets
            else f"{control} holds a map of points, so give the sources and then the targets"
        )
    if not labelled and near != Robustness():
        raise ReluodeError("--radius, --scale, --radii and --splits belong to a classifier")
    with reading.open(data, label) as given:
        rows = given.measured if regression else given.labelled
        x, y, _ = given.paired(reading.read(targets), model) if targets else rows(model)
        ball: dict[str, Any] = {"scale": options.scale_of(near.scale, x)}
        ball |= {} if near.splits is None else {"splits": near.splits}
        allowed = options.tolerance_of(tolerance)
        proof = reluode.certify(model, x, y, radius=near.radius, tolerance=allowed, **ball)
        figures = attributes(proof, "proved margin bits" if labelled else "proved error bits")
        if labelled and near.radii is not False:
            figures |= _radii(model, x, y, ball, bool(near.radii))
    figures |= {
        "rows_wrong": given.lines(proof.wrong),
        "rows_in_doubt": given.lines(proof.in_doubt),
    }
    if near.radius and proof.counterexamples is not None:
        first = proof.counterexamples[:1].ravel().tolist()
        figures |= {
            "rows_missed": given.lines(proof.missed),
            "rows_not_robust": given.lines(proof.not_robust),
            "radius": near.radius,
            "counterexample": first,
        }
    cause = "not proved" + f" within the radius {near.radius:g}" * (near.radius > 0)
    cause += f": {len(proof.missed)} rows are wrong"
    cause += f", {len(proof.not_robust)} right but not robust," * (near.radius > 0)
    cause += f" and {len(proof.in_doubt)} in doubt"
    cause += ", whose paths may meet a pole" * (proof.error == float("inf"))
    return Report(figures, None if proof.ok else cause)


def _radii(model: Any, x: Any, y: Any, ball: dict[str, Any], asked: bool) -> dict[str, float]:
    """The least and the median radius within which the rows keep their given labels."""
    import numpy as np

    from reluode._base.labels import classes_of
    from reluode.verify.radius import radius_work

    try:
        work = 0 if asked else radius_work(model, x)
        if work > MOST_WORK:
            raise ReluodeError("they would take long to find; ask for them with --radii")
        radii = reluode.robust_radius(
            model, x, **({"splits": 0} if work > SPLIT_WORK else {}) | ball
        )
    except ReluodeError as error:
        if asked:
            raise
        note(f"no radii: {error}")
        return {}
    radii[model.classes(x) != classes_of(y, len(x), model.labels)] = 0
    return {"least_radius": float(radii.min()), "median_radius": float(np.median(radii))}
