"""Saved controls: a plain .npz that NumPy alone can replay."""

import json
import os
from typing import Any

import numpy as np

from reluode._base.checks import require_choice, require_count, require_float64
from reluode._base.errors import ReluodeError
from reluode.control import Control
from reluode.fields import Field, Momentum, Neurons
from reluode.fields.families import from_recipe
from reluode.fields.systems import VectorFields
from reluode.flows import default_integrator
from reluode.io.archives import read_archive
from reluode.io.atomic import replacing
from reluode.models import regions
from reluode.models.classifier import Classifier, Labeller, Map, Model
from reluode.models.narrow import NarrowNetwork
from reluode.models.transport import Transport

FORMAT_VERSION = 1


def save(path: str | os.PathLike[str], model: Control | Map) -> None:
    """Write a control, or a result with its readout and column names, atomically."""
    arrays, meta = _contents(model)
    arrays = {name: np.asarray(x, np.float64) for name, x in arrays.items()}
    if not all(np.isfinite(x).all() for x in arrays.values()):
        raise ReluodeError("the control holds NaN or infinity, so could not be loaded again")
    meta = {"format_version": FORMAT_VERSION, **meta, "labels": None, "columns": None}
    if isinstance(model, Map):
        meta.update(columns=model.columns, added_dimensions=model.added_dimensions)
        if isinstance(model, Labeller) and model.labels:
            meta.update(
                labels=model.labels,
                regions=model.regions and list(map(regions.describe, model.regions)),
            )
        else:
            meta.update(
                gain=getattr(model, "gain", None), converged=getattr(model, "converged", True)
            )
    with replacing(path) as stream:
        np.savez(stream, **arrays, meta=json.dumps(meta))


def _contents(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(model, NarrowNetwork):
        arrays = {"first": model.first, "matrices": model.matrices, "offsets": model.offsets}
        return arrays, {"field": "narrow", "activation": "relu", "integrator": None}
    control = model.control if isinstance(model, Model) else model
    if not isinstance(control, Control):
        raise ReluodeError(f"save takes a path and then a control or a result, not {type(model)}")
    if control.durations.ndim != 1:
        raise ReluodeError("this is a batch of controls; save them one at a time")
    meta = _describe(control.field) | {
        "integrator": type(default_integrator(control)).__name__.lower()
    }
    return {**control.params, "durations": control.durations}, meta | {
        "dtype": control.amplitudes.dtype.name
    }


def _describe(field: Field) -> dict[str, Any]:
    if isinstance(field, VectorFields):
        return {"activation": None, **json.loads(field.recipe or '{"field": "custom"}')}
    if isinstance(field, Momentum):
        return _describe(field.force) | {"field": "momentum"}
    if isinstance(field, Neurons) and isinstance(field.activation, str):
        return {"field": "neurons", "activation": field.activation}
    raise ReluodeError(
        f"{field} is Python code, which a control file cannot hold; use a named activation"
    )


def load(path: str | os.PathLike[str], fields: VectorFields | None = None) -> Any:
    """What was saved: a `Classifier`, a `Transport` of points to points, or a bare `Control`.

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
) -> Control | Map:
    def read(*names: str) -> list[np.ndarray]:
        return [arrays[name].astype(meta.get("dtype", "float64")) for name in names]

    columns, added, labels = (
        meta.get("columns"),
        meta.get("added_dimensions", 0),
        meta.get("labels"),
    )
    require_count(added, "added_dimensions", 0)
    known: dict[str, Any] = {"columns": columns and tuple(columns), "added_dimensions": added}
    if labels is not None:
        require_count(len(labels), "the number of labels")
        known |= {
            "labels": tuple(labels),
            "regions": tuple(map(regions.from_description, meta.get("regions") or ())) or None,
        }
    if meta["field"] == "narrow":
        first, matrices, offsets = read("first", "matrices", "offsets")
        model: Map = NarrowNetwork(first=first, matrices=matrices, offsets=offsets, **known)
    else:
        require_choice(meta["integrator"], "the integrator", ("exact", "euler", "diffrax"))
        scheme: Any = "euler" if meta["integrator"] == "euler" else "ode"
        if meta["field"] in ("neurons", "momentum"):
            kind: dict[str, Any] = {
                "activation": meta["activation"],
                "momentum": meta["field"] == "momentum",
            }
            control = Control.neurons(*read("w", "a", "b", "durations"), scheme=scheme, **kind)
        else:
            control = Control.affine(
                fields or from_recipe(meta), *read("u", "durations"), scheme=scheme
            )
        if labels is not None:
            model = Classifier(control, **known)
        elif "converged" in meta:
            model = Transport(control, gain=meta.get("gain"), converged=meta["converged"], **known)
        else:
            return control
    if columns is not None and len(columns) != model.features:
        raise ReluodeError(f"{len(columns)} column names do not fit {model.features} coordinates")
    return model
