"""The command `plot`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import files, options
from reluode.cli.options import Label, Reading, Saved
from reluode.cli.terminal import Report

Kind = Literal[
    "overview",
    "trajectories",
    "snapshots",
    "regions",
    "coordinate",
    "control",
    "profile",
    "collapse",
    "robustness",
    "density",
    "samples",
    "predictions",
]
# These pictures have a choice of axes.
VIEWS = {"trajectories", "snapshots", "density", "samples"}
SNAPSHOTS = 5
# Beyond this many layers a classifier's paths are a tangle, so the overview shows snapshots.
DEEP = 100


def plot(
    control: Saved,
    out: Annotated[Path, Option(help="The figure: .png, .pdf or .svg, or .gif for an animation.")],
    reading: Reading,
    data: Annotated[
        Path | None, Argument(help="A table of points, or - for stdin. --kind control needs none.")
    ] = None,
    kind: Annotated[Kind, Option(help="overview shows all the panels that suit.")] = "overview",
    label: Label = None,
    axes: Annotated[
        str | None,
        Option(
            help="Two or three coordinates for the paths, by name or number from 1, or time: x,y,z"
        ),
    ] = None,
    targets: Annotated[
        Path | None, Option(help="A table of targets to mark beside the paths.")
    ] = None,
    bounds: options.Bounds = None,
    scale: options.Scale = None,
) -> Report:
    """Draw what a control does to a table of points."""
    files.require_output(out, control, *filter(None, (data, targets)))
    model: Any = files.load_map(control)
    draw = reluode.plot
    labelled = bool(getattr(model, "labels", ()))
    moves = hasattr(model, "control")
    regression = isinstance(model, reluode.Regressor)
    suits = {
        "trajectories": moves,
        "regions": labelled,
        "coordinate": moves and labelled,
        "control": moves,
    }
    if isinstance(model, reluode.Density):
        suits = {"density": True, "samples": True}
    names = [name for name in suits if suits[name]] if kind == "overview" else [kind]
    animated = out.suffix.lower() == ".gif"
    if (axes is not None or targets) and not (animated or VIEWS & set(names)):
        raise ReluodeError("--axes and --targets belong to a picture of the trajectories")
    if targets and kind == "snapshots" and not animated:
        raise ReluodeError("--targets belongs to a picture of the trajectories")
    if targets and isinstance(model, reluode.Density):
        raise ReluodeError("a density has no targets")
    if bounds and (animated or "control" not in names):
        raise ReluodeError("--bounds belongs to a picture of the control")
    if kind == "predictions" and not regression:
        raise ReluodeError(f"{control} holds no regression, which --kind predictions needs")
    if scale is not None and (animated or kind != "robustness"):
        raise ReluodeError("--scale belongs to --kind robustness")
    if data is None:
        if animated or kind != "control":
            raise ReluodeError("this picture needs a table of points; only --kind control does not")
        figure, (ax,) = draw.panels()
        draw.control_over_time(model, bounds=options.bounds_of(bounds), ax=ax)
        draw.save(figure, out)
        return Report({"figure": str(out)})
    paths: dict[str, Any] = {
        "axes": None if axes is None else _view(axes, model.features + model.added_dimensions)
    }
    with reading.open(data, label) as given:
        x, y = (
            given.labelled(model)[:2]
            if given.has_labels(model)
            else (given.points_for(model), None)
        )
        if targets:
            paths["targets"] = given.paired(reading.read(targets), model)[1]
        if animated:
            if isinstance(model, reluode.Density):
                draw.animate_density(model, x, out=out, **paths)
            else:
                draw.animate(model, x, y, out=out, **paths)
            return Report({"figure": str(out)})
        if kind == "overview" and regression and given.target_positions(model):
            names.insert(0, "predictions")
        plain = kind == "overview" and not (targets or bounds)
        if plain and labelled and moves and _tangled(model, x):
            names = ["regions", "snapshots"]
        count = len(names) + (SNAPSHOTS - 1) * ("snapshots" in names)
        figure, panels = draw.panels(*((count // 2, 2) if count in (4, 6) else (count, 1)))
        for name, ax in zip(names, panels, strict=False):
            if name == "snapshots":
                draw.snapshots(model, x, y, ax=panels[-SNAPSHOTS:], **paths)
            elif name == "predictions":
                draw.predictions(model, *given.measured(model)[:2], ax=ax)
            elif name == "control":
                draw.control_over_time(model, bounds=options.bounds_of(bounds), ax=ax)
            elif name == "robustness":
                draw.robustness(model, x, y, scale=options.scale_of(scale, x), ax=ax)
            elif name == "trajectories":
                draw.trajectories(model, x, y, ax=ax, **paths)
            elif name in VIEWS:
                getattr(draw, name)(model, x, ax=ax, **paths)
            else:
                getattr(draw, name)(model, *([x] if name == "collapse" else [x, y]), ax=ax)
    draw.save(figure, out)
    return Report({"figure": str(out)})


def _tangled(model: Any, x: Any) -> bool:
    """Whether the paths turn too often or go too far to show what the flow does."""
    from reluode.plot.views import MAX_PATHS, Scene

    if model.layers < SNAPSHOTS - 1:
        return False
    return model.layers > DEEP or Scene.of(model, x, None, MAX_PATHS).goes_far()


def _view(text: str, dimension: int) -> list[int | str]:
    """The coordinates that `--axes` lists. Its numbers count from 1, and the library's from 0."""
    words = [word.strip() for word in text.split(",")]
    if any(word.isdecimal() and not 1 <= int(word) <= dimension for word in words):
        raise ReluodeError(
            f"--axes counts the coordinates from 1 to {dimension}, so cannot be {text}"
        )
    if len(words) not in (2, 3) or len(set(words)) < len(words):
        raise ReluodeError(f"--axes must list two or three different coordinates, not {text!r}")
    return [int(word) - 1 if word.isdecimal() else word for word in words]
