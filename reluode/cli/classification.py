"""The commands `classify` and `predict`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import files, options
from reluode.cli.options import Data, Label, Out, Reading, Saved
from reluode.cli.terminal import Report, as_csv, attributes, note

if TYPE_CHECKING:
    from reluode._base.checks import Points
    from reluode.cli.inputs import Input


@dataclass(frozen=True)
class Construction:
    """The options that `classify` passes on to the library."""

    method: Annotated[
        Literal["auto", "shortest", "shear", "runs", "clusters", "search"],
        Option(help="auto generalises to new rows. The others only memorise."),
    ] = "auto"
    width: options.Width = 1
    horizon: options.Horizon = 1.0
    angle: Annotated[float | None, Option(help="Heights along (sin φ, cos φ), in degrees.")] = None
    knots: Annotated[Literal["previous", "midpoint"], Option(help="Of shear.")] = "previous"
    added_dimensions: options.Added = 0
    budget: options.Budget = 30.0
    seed: options.Seed = 0


def classify(
    data: Data, out: Out, settings: Construction, reading: Reading, label: Label = None
) -> Report:
    """Construct and verify a control that classifies a table."""
    files.require_control_output(out, data)
    keywords = dict(vars(settings))
    key = keywords.pop("seed")
    with reading.open(data, label) as given:
        x, y, names = given.labelled()
        result = reluode.classify(x, y, key=key, **keywords)
    reluode.save(out, result.replace(**names))
    sizes = {"points": len(x), "dimension": x.shape[1], "classes": len(result.labels)}
    figures = sizes | attributes(result, "method layers switches margin sup_cost l1_cost")
    if estimate := result.estimate:
        figures |= {
            "estimated_accuracy": estimate.accuracy,
            "estimate_interval": [estimate.low, estimate.high],
            "majority_rate": estimate.majority_rate,
        }
    return Report(figures)


def predict(
    control: Saved,
    data: Data,
    reading: Reading,
    label: Label = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Print each label's probability too, under a header.")
    ] = False,
) -> Report:
    """Print each row's label, value, log-density or image. Columns match by name."""
    model: Any = files.load_map(control)
    if probabilities and not getattr(model, "labels", ()):
        raise ReluodeError(f"{control} holds no classifier, so it has no probabilities")
    with reading.open(data, label) as given:
        points = given.points_for(model)
        predicted = model.predict(points)
        chances = model.predict_proba(points).tolist() if probabilities else [[]] * len(points)
    lines = given.table.lines.tolist()
    results = predicted.reshape(len(predicted), -1).tolist()
    key = "labels" if predicted.ndim == 1 else "points"
    key = "log_prob" if isinstance(model, reluode.Density) else key
    regression = isinstance(model, reluode.Regressor)
    key = "predictions" if regression else key
    figures = {key: predicted.tolist(), "rows": lines}
    rows = {line: [*row, *more] for line, row, more in zip(lines, results, chances, strict=True)}
    # A row of empty cells keeps its place, so that the output can be pasted beside the input.
    empty: list[object] = [""] * len(rows[lines[0]])
    rows |= {line: empty for line in given.table.empty_lines if line < lines[-1]}
    if probabilities:
        rows[0] = ["label", *(f"P({name})" for name in model.labels)]
        figures |= {"classes": list(model.labels), "probabilities": chances}
    text = as_csv(rows[line] for line in sorted(rows))
    score = _r_squared(model, given) if regression else _accuracy(model, given, points)
    return Report(figures | score, text=text)


def _r_squared(model: "reluode.Regressor", given: "Input") -> dict[str, float]:
    """R², if the table has the columns of the model's targets."""
    if not (targets := given.target_positions(model)):
        return {}
    columns = ", ".join(map(given.table.describe, targets))
    try:
        score = model.score(*given.measured(model)[:2])
    except ReluodeError as error:
        note(f"note: no R² is given, because of the targets: {error}")
        return {}
    note(f"R² {score:.4g} against {columns} of these {len(given.table.lines)} rows")
    return {"r2": score}


def _accuracy(model: Any, given: "Input", points: "Points") -> dict[str, float]:
    """The accuracy, if the table has a column of the model's labels."""
    if not given.has_labels(model):
        return {}
    try:
        accuracy = model.accuracy(points, given.labelled(model)[1])
    except ReluodeError:
        # Labelling rows needs no labels, so a column that is partly empty does not stop it.
        note("note: no accuracy is given, as the other column does not hold only known labels")
        return {}
    note(f"accuracy {accuracy:.4g} on the labels of these {len(points)} rows")
    return {"accuracy": accuracy}
