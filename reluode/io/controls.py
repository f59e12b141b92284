"""Saved controls: a plain .npz that NumPy alone can replay."""

import json
import os
from typing import Any

import numpy as np

from reluode.checks import require_choice, require_count, require_float64
from reluode.classifier import Classifier
from reluode.control import Control
from reluode.errors import ReluodeError
from reluode.families import from_recipe
from reluode.fields import Neurons
from reluode.flows import default_integrator
from reluode.io.archives import read_archive
from reluode.io.atomic import replacing
from reluode.systems import VectorFields

FORMAT_VERSION = 1


def save(path: str | os.PathLike[str], model: Control | Classifier) -> None:
    """Write a control, or a classifier with its labels and column names, atomically."""
    control = model if isinstance(model, Control) else getattr(model, "control", None)
    if not isinstance(control, Control):
        raise ReluodeError(f"save takes a path and then a control or a result, not {type(model)}")
    if control.durations.ndim != 1:
        raise ReluodeError("this is a batch of controls; save them one at a time")
    arrays = {**control.params, "durations": control.durations}
    arrays64: dict[str, Any] = {name: np.asarray(x, np.float64) for name, x in arrays.items()}
    if not all(np.isfinite(x).all() for x in arrays64.values()):
        raise ReluodeError("the control holds NaN or infinity, so could not be loaded again")
    meta = {
        "format_version": FORMAT_VERSION,
        **_describe(control),
        "integrator": type(default_integrator(control)).__name__.lower(),
        "dtype": control.amplitudes.dtype.name,
        "labels": None,
        "columns": None,
    }
    if isinstance(model, Classifier) and model.labels:
        meta.update(
            labels=model.labels, columns=model.columns, added_dimensions=model.added_dimensions
        )
    with replacing(path) as stream:
        np.savez(stream, **arrays64, meta=json.dumps(meta))


def _describe(control: Control) -> dict[str, Any]:
    field = control.field
    if isinstance(field, VectorFields):
        return {"activation": None, **json.loads(field.recipe or '{"field": "custom"}')}
    if isinstance(field, Neurons) and isinstance(field.activation, str):
        return {"field": "neurons", "activation": field.activation}
    raise ReluodeError(
        f"{field} is Python code, which a control file cannot hold; use a named activation"
    )


def load(path: str | os.PathLike[str], fields: VectorFields | None = None) -> Any:
    """What was saved: a `Classifier` if it had labels, else a `Control`.

    A file holds no code, so a control of the user's own functions needs them as `fields`.
    """
    arrays = read_archive(path)
    try:
        meta = json.loads(arrays["meta"].item())
        version = meta["format_version"]
        require_count(version, "the format version")
    except (KeyError, TypeError, ValueError) as error:
        raise ReluodeError(
            f"{path} is not a reluode control: it has no valid meta entry"
        ) from error
    if version > FORMAT_VERSION:
        raise ReluodeError(
            f"{path} has format version {version}, and this reluode reads up to {FORMAT_VERSION}; "
            "upgrade reluode"
        )
    if meta.get("dtype", "float64") == "float64":
        require_float64("Loading a float64 control")
    if (meta.get("field") == "custom") != (fields is not None):
        raise ReluodeError(
            f"{path} names its own field, so takes no fields="
            if fields
            else f"{path} belongs to fields written in Python; give them to load as fields="
        )
    try:
        return _restore(arrays, meta, fields)
    except KeyError as error:
        raise ReluodeError(f"{path} is damaged: it lacks {error}") from error
    except (TypeError, ValueError) as error:
        raise ReluodeError(f"{path} is damaged: {error}") from error


def _restore(
    arrays: dict[str, np.ndarray], meta: dict[str, Any], fields: VectorFields | None
) -> Control | Classifier:
    require_choice(meta["integrator"], "the integrator", ("exact", "euler", "diffrax"))
    scheme: Any = "euler" if meta["integrator"] == "euler" else "ode"

    def read(name: str) -> np.ndarray:
        return arrays[name].astype(meta.get("dtype", "float64"))

    if meta["field"] == "neurons":
        control = Control.neurons(
            *map(read, ("w", "a", "b", "durations")), activation=meta["activation"], scheme=scheme
        )
    else:
        control = Control.affine(
            fields or from_recipe(meta), read("u"), read("durations"), scheme=scheme
        )
    if meta.get("labels") is None:
        return control
    columns, added = meta.get("columns"), meta.get("added_dimensions", 0)
    require_count(added, "added_dimensions", 0)
    require_count(len(meta["labels"]), "the number of labels")
    if columns is not None and len(columns) + added != control.dimension:
        raise ReluodeError(f"{len(columns)} column names do not fit dimension {control.dimension}")
    return Classifier(control, tuple(meta["labels"]), columns and tuple(columns), added)
