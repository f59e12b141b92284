"""The exact numbers that a table of points may stand for.

The float 0.1 is a binary fraction near 1/10, and whoever gave it may have meant either. A proof
about the points must therefore hold in every reading.
"""

import numbers
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from reluode._base.errors import ReluodeError
from reluode._base.floats import EPS

Number = int | Fraction | Decimal
Reading = Shaped[np.ndarray, "N m"]  # Its entries are Fractions.

# Floats that all need more digits than the first of these, and of which some need more than any
# decimal keeps in a float, came out of a computation and stand for no decimals.
TYPED_DIGITS = 10
KEPT_DIGITS = 15
# A computed number may hold this many roundings, as an entry of a product of matrices does.
ROUNDINGS = 8
# Beside a coordinate of this size, a small one is likelier to be in other units than to be its
# rounding, as an orbit's angular speed is beside its radius.
ORDINARY = 1e6
MIN_EXPONENT = -5000  # A smaller power of ten would make exact arithmetic slow.


def readings(points: Any, shape: tuple[int, ...]) -> list[Reading]:
    """The different readings of valid points: in binary, as their floats print, as written, and
    with 0 for each coordinate that may be nothing but rounding."""
    entries = _entries(points)
    binary, printed, written = zip(*map(_read, entries), strict=True)
    digits = [len(v.normalize().as_tuple().digits) for v in printed if isinstance(v, Decimal)]
    computed = digits and min(digits) > TYPED_DIGITS and max(digits) > KEPT_DIGITS
    # Text may tell apart numbers that round to one float, and must then be read as written.
    merged = written != printed and len(set(written)) > len(set(printed))
    found = [binary] if computed and not merged else dict.fromkeys([binary, printed, written])
    tables = [np.reshape(list(map(Fraction, each)), shape) for each in found]
    residues = _residues(entries, tables[0].astype(float))
    if residues.any():
        tables.append(tables[-1] * ~residues)
    return tables


def _residues(entries: list[Any], x: Float[np.ndarray, "N m"]) -> Bool[np.ndarray, "N m"]:
    """The computed coordinates that are within the rounding of their point's largest one, as
    cos(π/2) is beside sin(π/2)."""
    floats = [isinstance(v, float | np.floating | str) for v in entries]
    eps = [max(float(np.finfo(v).eps), EPS) if isinstance(v, np.floating) else EPS for v in entries]
    largest = np.abs(x).max(1, keepdims=True)
    rounding = np.reshape(np.multiply(floats, eps), x.shape) * largest
    residues = (x != 0) & (np.abs(x) <= ROUNDINGS * rounding) & (largest < ORDINARY)
    residues[residues] = [digits_of(repr(v)) > TYPED_DIGITS for v in x[residues].tolist()]
    return residues


def digits_of(text: str) -> int:
    """The number of significant digits in a decimal."""
    return len(Decimal(text).normalize().as_tuple().digits)


def as_decimal(value: float) -> Fraction | None:
    """The decimal that a float prints as, unless that is too long to have been typed."""
    printed = repr(float(value))
    return Fraction(Decimal(printed)) if digits_of(printed) <= KEPT_DIGITS else None


def _entries(points: Any) -> list[Any]:
    """The entries row by row, each in its own type, where one array would round them to one."""
    if hasattr(points, "columns"):
        points = list(zip(*(np.asarray(column) for _, column in points.items()), strict=True))
    if isinstance(points, list | tuple):
        return [entry for part in points for entry in _entries(part)]
    return list(np.asarray(points).flat)


def _read(entry: Any) -> tuple[Number, Number, Number]:
    if isinstance(entry, str):
        if entry.strip().lstrip("+-").isdigit():
            return _read(int(entry))
        if Decimal(entry).adjusted() < MIN_EXPONENT:
            raise ReluodeError(f"the coordinate {entry} is too small to be taken exactly")
        return *_read(float(entry))[:2], Decimal(entry)
    if isinstance(entry, numbers.Integral | Fraction | Decimal):
        exact = entry if isinstance(entry, Fraction | Decimal) else int(entry)
        return exact, exact, exact
    value = entry if isinstance(entry, np.floating) else float(entry)
    printed = Decimal(np.format_float_scientific(value))
    return Fraction(*value.as_integer_ratio()), printed, printed
