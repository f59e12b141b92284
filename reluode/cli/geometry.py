"""The commands `interpolate` and `rank`, whose tables hold only points."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import reluode
from reluode._base.errors import ReluodeError
from reluode.cli import files, options
from reluode.cli.options import Data, Out, Reading
from reluode.cli.terminal import Report, attributes

SYSTEMS = "unicycle, car, trailers, brockett, chained, double_integrator, bloch"


@dataclass(frozen=True)
class Family:
    """The options that choose the vector fields."""

    fields: Annotated[
        str,
        Option(
            help=f"five, two, a random family: polynomial, neural, tanh, or a system: {SYSTEMS}. "
            "Or a text file with one polynomial field a line, such as: x2^2, x1 - 1/3"
        ),
    ] = "five"
    drift: Annotated[
        str | None,
        Option(help="A polynomial drift, such as 'x2, -x1'. It replaces a system's own drift."),
    ] = None
    count: Annotated[int | None, Option(min=1, max=1000, help="Of random fields to draw.")] = None
    seed: options.Seed = 0

    def build(self, m: int, encoding: str) -> "reluode.VectorFields":
        fields = self._named(m, encoding)
        return fields if self.drift is None else fields.with_drift(self.drift)

    def _named(self, m: int, encoding: str) -> "reluode.VectorFields":
        from reluode.fields.affine.classical import NAMED
        from reluode.io.text import read_lines

        name = self.fields
        count = [self.count] if self.count else []
        if name in ("polynomial", "neural", "tanh"):
            return getattr(reluode, f"random_{name}_fields")(self.seed, m, *count)
        if count:
            raise ReluodeError("--count belongs to the random families: polynomial, neural, tanh")
        if name in ("five", "two"):
            return getattr(reluode, f"{name}_fields")(m)
        if Path(name).is_file():
            lines = [line.partition("#")[0].strip() for line in read_lines(Path(name), encoding)]
            return reluode.polynomial_fields([line for line in lines if line])
        if name not in NAMED:
            raise ReluodeError(
                f"--fields must be five, two, polynomial, neural, tanh, {SYSTEMS} or a file, "
                f"not {name!r}"
            )
        # The table's width gives the number of trailers, or the length of the chain.
        return NAMED[name](*{"trailers": [max(m - 3, 0)], "chained": [m]}.get(name, []))


def interpolate(
    sources: Data,
    targets: Data,
    out: Out,
    reading: Reading,
    width: options.Width = 1,
    horizon: options.Horizon = 1.0,
    tolerance: options.Tolerance = None,
    seed: options.Seed = 0,
) -> Report:
    """Construct and verify a control that takes each source to its target."""
    files.require_control_output(out, sources, targets)
    with reading.open(sources) as given:
        x, y, names = given.paired(reading.read(targets))
        result = reluode.interpolate(
            x, y, width=width, horizon=horizon, tolerance=options.tolerance_of(tolerance), key=seed
        )
    reluode.save(out, result.replace(columns=names))
    return Report({"points": len(x)} | attributes(result, "layers switches error"))


def rank(
    points: Data,
    family: Family,
    reading: Reading,
    method: Annotated[
        Literal["auto", "exact", "ball", "numerical", "jacfwd"],
        Option(help="auto gives a proof if it can."),
    ] = "auto",
    invariant: Annotated[
        list[str] | None,
        Option(help="A polynomial that no field changes, such as 'x1^2 + x2^2'. May be repeated."),
    ] = None,
    max_length: Annotated[int | None, Option(help="The longest brackets to try.")] = None,
    budget: options.Budget = 60.0,
) -> Report:
    """Decide Hörmander's rank condition at a table of points."""
    with reading.open(points) as given:
        x = given.table.unrounded(given.coordinates())
        fields = family.build(x.shape[1], reading.encoding)
        result = reluode.hormander_rank(
            fields, x, method, invariants=invariant, max_length=max_length, budget=budget
        )
    figures = attributes(
        result, "rank dimension greatest question verdict proved reason growth length"
    )
    if result.invariants:
        figures["invariants"] = result.invariants
    if result.equal_rows:
        figures["equal_rows"] = given.lines(result.equal_rows)
    if result.singular_values is not None:
        figures["singular_values"] = result.singular_values.tolist()
    return Report(figures | attributes(result, "tolerance words"))
