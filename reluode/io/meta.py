"""What the entry `meta` of a saved file must hold.

Most keys are optional, so a file that has lost one can pass for another model. A file therefore
lists its own `keys`. Those of earlier releases do not, and are judged by the keys that they have.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from reluode._base.errors import ReluodeError

Meta = dict[str, Any]
Test = Callable[[Any], bool]

DTYPES = ("float64", "float32", "float16", "bfloat16")
# Each key on the left was always written together with those on its right.
COMPANIONS = {
    "regions": ("added_dimensions",),
    "label_column": ("regions",),
    "calibration": ("regions",),
    "density": ("added_dimensions",),
    "target_columns": ("added_dimensions",),
    "converged": ("added_dimensions", "gain"),
    "gain": ("converged",),
    "tolerance": ("converged",),
}
# Besides labels, each of these keys makes a control a model of one kind.
KINDS = ("density", "target_columns", "converged")


def version_for(meta: Meta) -> int:
    """The oldest format that holds this. Version 1 would overlook a drift or a readout."""
    newer = meta.keys() & {"drift", "target_columns", "density"}
    return 2 if newer or meta["field"] == "system" else 1


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and not math.isnan(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_finite_table(value: Any) -> bool:
    table = np.asarray(value)
    return table.dtype.kind in "if" and bool(np.isfinite(table).all())


def _are_labels(value: Any) -> bool:
    plain = _list_of(lambda label: isinstance(label, str | bool) or _is_number(label))
    return plain(value) and 0 < len(value) == len(set(value))


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _or_null(test: Test) -> Test:
    return lambda value: value is None or test(value)


_NAMES = (_or_null(_list_of(_is_text)), "a list of names, or null")
# The constructors check the other values. These are the ones that they would convert or accept.
VALUES: dict[str, tuple[Test, str]] = {
    "keys": (_list_of(_is_text), "a list of names"),
    "dtype": (lambda v: v in DTYPES, f"one of {', '.join(DTYPES)}"),
    "labels": (_or_null(_are_labels), "a list of different labels, or null"),
    "columns": _NAMES,
    "target_columns": _NAMES,
    "label_column": (_or_null(_is_text), "a name, or null"),
    "added_dimensions": (lambda v: type(v) is int and v >= 0, "a count"),
    "regions": (_or_null(_list_of(lambda v: isinstance(v, dict))), "a list of regions, or null"),
    "converged": (lambda v: isinstance(v, bool), "true or false"),
    "gain": (_or_null(lambda v: _is_number(v) and 0 < abs(v) < math.inf), "a factor, or null"),
    "tolerance": (_or_null(_list_of(lambda v: _is_number(v) and v >= 0)), "lengths, or null"),
    "cutoff": (_or_null(_is_number), "a radius, or null"),
    "drift": (_is_text, "text"),
    "polynomials": (_list_of(_is_text), "a list of fields"),
    **dict.fromkeys(("C", "b", "mix"), (_is_finite_table, "a table of finite numbers")),
}


def require_keys(given: Collection[str], needed: Collection[str], where: str = "meta") -> None:
    if lacking := [key for key in needed if key not in given]:
        raise ReluodeError(f"its {where} lacks {', '.join(map(repr, lacking))}")


def require_sensible(meta: Meta) -> None:
    """Refuse a meta that `save` cannot have written."""
    for key, (test, meaning) in VALUES.items():
        if key in meta and not test(meta[key]):
            raise ReluodeError(f"{key!r} in its meta must be {meaning}, not {meta[key]!r:.60}")
    require_keys(meta, meta.get("keys", ()))
    require_keys(meta, ("field", "integrator", "labels", "columns"))
    if meta["field"] != "narrow":
        require_keys(meta, ["dtype"])
    for key, companions in COMPANIONS.items():
        if key in meta:
            require_keys(meta, companions)
    _require_one_kind(meta)
    if meta["format_version"] > version_for(meta):
        raise ReluodeError(
            "its format is that of a drift, a density or a regression, but its meta lacks "
            "'drift', 'density' and 'target_columns'"
        )
    if meta["field"] in ("neural", "tanh"):
        q = len(meta["C"])
        m = np.shape(meta["C"])[-1]
        if [np.shape(meta[key]) for key in ("C", "b", "mix")] != [(q, m, m), (q, m), (q, 3)]:
            raise ReluodeError("the shapes of 'C', 'b' and 'mix' in its meta do not fit")


def _require_one_kind(meta: Meta) -> None:
    kinds = [key for key in KINDS if key in meta]
    if meta["labels"] is not None:
        require_keys(meta, ["added_dimensions"])
        kinds.append("labels")
    if len(kinds) > 1:
        raise ReluodeError(f"its meta has both {kinds[0]!r} and {kinds[1]!r}")
    if "added_dimensions" in meta and not kinds:
        raise ReluodeError(
            "it holds a model, but its meta lacks the 'labels', 'density', 'target_columns' or "
            "'converged' that says of which kind"
        )
