"""The commands `rank` and `steer`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import options
from reluode.cli.terminal import report

Fields = Annotated[
    str,
    Option(
        help="five, two, or a random family: polynomial, neural, tanh. Or a text file with one "
        "polynomial field a line, such as: x2^2, x1 - 1/3"
    ),
]
Count = Annotated[int | None, Option(min=1, max=1000, help="How many random fields to draw.")]
Budget = Annotated[float, Option(help="The time budget in seconds.")]


def _fields(name: str, m: int, count: int | None, seed: int, encoding: str) -> Any:
    import jax

    if name in ("polynomial", "neural", "tanh"):
        return getattr(reluode, f"random_{name}_fields")(
            jax.random.key(seed), m, *([count] if count else [])
        )
    if count is not None:
        raise ReluodeError("--count belongs to the random families: polynomial, neural and tanh")
    if name in ("five", "two"):
        return getattr(reluode, f"{name}_fields")(m)
    if not Path(name).is_file():
        raise ReluodeError(
            f"--fields must be five, two, polynomial, neural, tanh or a file, not {name!r}"
        )
    from reluode.io.text import read_lines

    lines = [line.partition("#")[0].strip() for line in read_lines(Path(name), encoding)]
    return reluode.polynomial_fields([line for line in lines if line])


def rank(
    points: options.Data,
    fields: Fields = "five",
    count: Count = None,
    method: Annotated[
        Literal["auto", "exact", "numerical"], Option(help="auto is exact if it can be.")
    ] = "auto",
    max_length: Annotated[int | None, Option(help="The longest brackets to try.")] = None,
    budget: Budget = 60.0,
    columns: options.Columns = None,
    seed: options.Seed = 0,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Decide Hörmander's rank condition at a table of points."""
    from reluode.cli import inputs

    table = inputs.open_table(points, header, decimal, encoding)
    x = table.points(inputs.fresh(table, columns))
    with inputs.rows_of(table):
        result = reluode.hormander_rank(
            _fields(fields, x.shape[1], count, seed, encoding),
            x,
            method,
            max_length=max_length,
            budget=budget,
        )
    figures = {
        name: getattr(result, name)
        for name in ("rank", "dimension", "verdict", "proved", "reason", "growth")
    }
    if result.equal_rows:
        figures["equal_rows"] = table.lines[list(result.equal_rows)].tolist()
    if result.singular_values is not None:
        figures |= {
            "singular_values": result.singular_values.tolist(),
            "tolerance": result.tolerance,
        }
    report(figures | {"words": result.words}, as_json)


def steer(
    sources: options.Data,
    targets: options.Data,
    out: options.Out,
    fields: Fields = "five",
    count: Count = None,
    readout: Annotated[
        Literal["identity", "displacement"],
        Option(help="displacement reads λ(X − x), and solves for λ."),
    ] = "identity",
    tolerance: Annotated[float | None, Option(help="Default: 1e-7 of the targets' size.")] = None,
    budget: Budget = 300.0,
    columns: options.Columns = None,
    seed: options.Seed = 0,
    header: options.Header = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Find a control of fixed fields that takes each source to its target."""
    from reluode.cli import inputs

    inputs.require_control_output(out, sources, targets, Path(fields))
    table, x, y, names = inputs.paired(sources, targets, columns, header, decimal, encoding)
    with inputs.rows_of(table):
        result = reluode.steer(
            _fields(fields, x.shape[1], count, seed, encoding),
            x,
            y,
            key=seed,
            readout=readout,
            tolerance=tolerance,
            budget=budget,
            progress=True,
        )
    # A best effort never takes the place of a control that lands.
    path = out if result.converged else out.with_suffix(".unconverged.npz")
    inputs.require_control_output(path, sources, targets)
    reluode.save(path, dataclasses.replace(result, columns=names))
    figures = ("converged", "layers", "error", "cost", "stretch", "gain", "seconds")
    report(
        {name: value for name in figures if (value := getattr(result, name)) is not None}, as_json
    )
    if not result.converged:
        raise ReluodeError(
            f"no convergence in {budget:g} s: the best control "
            f"misses by {result.error:.2g}, and is in {path}"
        )
