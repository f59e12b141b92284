"""The command `steer`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import reluode
from reluode.cli import files, options
from reluode.cli.geometry import Family
from reluode.cli.options import Data, Out, Reading
from reluode.cli.terminal import Report, attributes, note


def steer(
    sources: Data,
    targets: Data,
    out: Out,
    family: Family,
    reading: Reading,
    method: Annotated[
        Literal["auto", "optimal", "explicit", "search"],
        Option(help="optimal minimises the energy. explicit is for many points and five fields."),
    ] = "auto",
    layers: Annotated[int | None, Option(help="Of an optimal control. Default: 64 to 256.")] = None,
    horizon: options.Horizon = 1.0,
    bounds: options.Bounds = None,
    starts: Annotated[
        int | None, Option(help="Random controls to minimise the energy from.")
    ] = None,
    readout: Annotated[
        Literal["identity", "displacement"],
        Option(help="displacement reads λ(X − x), and solves for λ."),
    ] = "identity",
    tolerance: options.Tolerance = None,
    budget: options.Budget = 300.0,
) -> Report:
    """Find a control of fixed fields that takes each source to its target."""
    inputs = sources, targets, Path(family.fields)
    files.require_control_output(out, *inputs)
    with reading.open(sources) as given:
        x, y, names = given.paired(reading.read(targets))
        result = reluode.steer(
            family.build(x.shape[1], reading.encoding),
            x,
            y,
            key=family.seed,
            method=method,
            layers=layers,
            horizon=horizon,
            bounds=options.bounds_of(bounds),
            starts=starts,
            readout=readout,
            tolerance=options.tolerance_of(tolerance),
            budget=budget,
            progress=True,
        )
    assert not isinstance(result, list)  # A table is never a batch.
    failure = None
    if not result.converged:
        out = files.best_effort_output(out, *inputs)
        spent = f" in {result.seconds:.3g} s" * (result.method != "explicit")
        failure = (
            f"no convergence{spent}: the best control misses by {result.error:.2g}, and is in {out}"
        )
    reluode.save(out, result.replace(columns=names))
    if result.converged and not result.ok:
        note(f"warning: the true flow lands, but predict misses by {result.predict_error:.2g}")
    if result.converged and result.confined:
        note("note: the paths were confined, as the energy kept falling when they went further out")
    figures = "converged method layers error predict_error energy optimality confined_optimality "
    figures += "cost stretch gain seconds"
    return Report(attributes(result, figures), failure)
