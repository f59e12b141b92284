"""Saved controls: a plain .npz that NumPy alone can replay."""

import functools
import json
import os
from typing import Any

import jax
import numpy as np

from reluode._base.checks import require_choice, require_count, require_float64
from reluode._base.errors import ReluodeError
from reluode.control import Control, require_control
from reluode.control.layers import Scheme
from reluode.fields import Field
from reluode.fields.descriptions import from_description
from reluode.io.archives import read_archive
from reluode.io.atomic import replacing
from reluode.io.meta import Meta, require_keys, require_sensible, version_for
from reluode.models import regions
from reluode.models.base import Map, Model
from reluode.models.calibration import Calibration
from reluode.models.classifier import Classifier, Labeller
from reluode.models.density import Density
from reluode.models.narrow import NarrowNetwork
from reluode.models.regressor import Regressor
from reluode.models.transport import Transport

FORMAT_VERSION = 2
NARROW = ("first", "matrices", "offsets")
READOUT = ("readout", "offset")
Arrays = dict[str, np.ndarray]


def save(path: str | os.PathLike[str], model: Control | Map) -> None:
    """Write a control, or a model with its readout and column names, to a NumPy .npz file.

    The file is replaced only once the new one is complete, so a failure leaves the old one as it
    was.

    Args:
        path: The file to write.
        model: A `Control`, or any model or result that holds a map. A training that diverged is
            refused.
    """
    if isinstance(model, Map):
        model.require_sound()
        model = model.as_saved()
    arrays, meta = _contents(model)
    if isinstance(model, Regressor):
        arrays |= {name: getattr(model, name) for name in READOUT}
        meta["target_columns"] = model.target_columns
    arrays = {name: np.asarray(x, np.float64) for name, x in arrays.items()}
    meta |= {"labels": None, "columns": None}
    if isinstance(model, Map):
        meta.update(columns=model.columns, added_dimensions=model.added_dimensions)
        if isinstance(model, Labeller) and model.labels:
            described = model.regions and list(map(regions.describe, model.regions))
            meta.update(labels=model.labels, regions=described, label_column=model.label_column)
            if model.calibration is not None:
                meta["calibration"] = model.calibration.describe()
        elif isinstance(model, Density):
            meta["density"] = "normal"
        elif not isinstance(model, Regressor):
            gain = getattr(model, "gain", None)
            meta.update(gain=gain and float(gain), converged=getattr(model, "converged", True))
            meta.update(tolerance=getattr(model, "tolerance", None))
    meta = {"format_version": version_for(meta), **meta, "keys": list(meta)}
    try:  # Whatever is written must load, so it is loaded first.
        text = json.dumps(meta)
        _restore(arrays, json.loads(text), _custom_field(model, meta))
    except (TypeError, ValueError) as error:
        raise ReluodeError(f"this could not be loaded again, so is not saved: {error}") from error
    with replacing(path) as stream:
        np.savez(stream, **arrays, meta=text)  # type: ignore[arg-type]


def _custom_field(model: Control | Map, meta: Meta) -> Field | None:
    return getattr(model, "control", model).field if meta["field"] == "custom" else None  # type: ignore[union-attr]


def _contents(model: Control | Map) -> tuple[dict[str, Any], Meta]:
    if isinstance(model, NarrowNetwork):
        arrays = {name: getattr(model, name) for name in NARROW}
        return arrays, {"field": "narrow", "activation": "relu", "integrator": None}
    control = model.control if isinstance(model, Model) else model
    if not isinstance(control, Control):
        raise ReluodeError(f"save takes a path and then a control or a result, not {type(model)}")
    require_control(control)
    arrays = {**control.params, "durations": control.durations}
    solved = "diffrax" if control.scheme == "ode" and control.closed_form_failure() else "exact"
    return arrays, control.field.describe() | {
        "integrator": "euler" if control.scheme == "euler" else solved,
        "dtype": functools.reduce(np.promote_types, (v.dtype for v in arrays.values())).name,
    }


def load(path: str | os.PathLike[str], fields: Field | None = None) -> Any:
    """Open a file that `save` wrote.

    Args:
        path: The file to read.
        fields: The field of the control, if it was written in Python, since a file holds no code.
            For the library's own fields, leave it out.

    Returns:
        What was saved: a `Classifier`, a `Regressor`, a `Density`, a `Transport` of points, a
        `NarrowNetwork` or a bare `Control`.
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
            if fields is not None
            else f"{path} belongs to fields written in Python; give them to load as fields="
        )
    if isinstance(fields, Field) and ("drift" in meta) != ("drift" in fields.describe()):
        raise ReluodeError(
            f"{path} was saved with a drift; give it to load as fields=fields.with_drift(drift)"
            if "drift" in meta
            else f"{path} was saved without a drift, and these fields have one"
        )
    try:
        return _restore(arrays, meta, fields)
    except KeyError as error:
        raise ReluodeError(f"{path} is damaged: it lacks {error}") from error
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise ReluodeError(f"{path} is damaged: {error}") from error


def _control(arrays: Arrays, meta: Meta, field: Field | None) -> Control:
    require_choice(meta["integrator"], "the integrator", ("exact", "euler", "diffrax"))
    field = from_description(meta) if field is None else field
    if meta["field"] == "system":  # An argument that is missing would take its default.
        require_keys(meta["arguments"], field.describe()["arguments"], "system")
    names = [name for name in arrays if name not in ("meta", "durations", *READOUT)]
    params = {name: arrays[name].astype(meta["dtype"]) for name in names}
    durations = arrays["durations"]
    scheme: Scheme = "euler" if meta["integrator"] == "euler" else "ode"
    # Training may have made a duration negative, which a new control is not allowed to have.
    control = Control.of(field, params, np.abs(durations), scheme=scheme)
    signed = np.copysign(np.asarray(control.durations), durations, dtype=control.durations.dtype)
    return control.replace(durations=jax.device_put(signed))


def _restore(arrays: Arrays, meta: Meta, fields: Field | None) -> Control | Map:
    require_sensible(meta)
    if arrays.keys() & READOUT:
        require_keys(meta, ["target_columns"])
    labels = meta["labels"]
    known: dict[str, Any] = {
        "columns": meta["columns"],
        "added_dimensions": meta.get("added_dimensions", 0),
    }
    if labels is not None:
        known |= {
            "labels": labels,
            "label_column": meta.get("label_column"),
            "regions": list(map(_region, meta.get("regions") or ())),
        }
        if meta.get("calibration") is not None:
            known["calibration"] = Calibration.from_description(meta["calibration"])
    if meta["field"] == "narrow":
        known |= {name: arrays[name] for name in NARROW}
        model: Map = NarrowNetwork(**known)
        if not all(np.isfinite(arrays[name]).all() for name in NARROW):
            raise ReluodeError("its layers are not finite")
    else:
        control = _control(arrays, meta, fields)
        if labels is not None:
            model = Classifier(control, **known)
        elif "density" in meta:
            require_choice(meta["density"], "the law at the end of a density's flow", ["normal"])
            model = Density(control, **known)
        elif "target_columns" in meta:
            known |= {name: arrays[name].astype(control.amplitudes.dtype) for name in READOUT}
            model = Regressor(control, target_columns=meta["target_columns"], **known)
        elif "converged" in meta:
            known |= {name: meta.get(name) for name in ("gain", "converged", "tolerance")}
            model = Transport(control, **known)
        else:
            return control
    _require_fitting(model)
    model.require_sound()
    return model


def _region(description: dict[str, Any]) -> regions.Region:
    region = regions.from_description(description)
    require_keys(description, regions.describe(region), "region")
    return region


def _require_fitting(model: Map) -> None:
    """Refuse lists of the wrong length, which NumPy might broadcast."""
    features = model.features
    require_count(features, "the number of coordinates that are not added")
    if model.columns is not None and len(model.columns) != features:
        raise ReluodeError(f"{len(model.columns)} column names do not fit {features} coordinates")
    if isinstance(model, Transport) and model.tolerance and len(model.tolerance) != features:
        raise ReluodeError(f"{len(model.tolerance)} tolerances do not fit {features} coordinates")
    if isinstance(model, Classifier) and model.regions:
        dimensions = [len(region.core().centre) for region in model.regions]
        if dimensions != [model.control.dimension] * len(model.labels):
            raise ReluodeError("it needs one region for each label, in the control's dimension")
