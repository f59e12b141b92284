import contextlib
import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from oracles import ROOT, python, random_control

import reluode
from reluode import ReluodeError, classify, datasets, flow, load, save
from reluode.io.archives import read_archive


def test_a_saved_classifier_is_plain_and_whole(tmp_path):
    x, y = datasets.cloud()
    result = classify(
        pd.DataFrame(x, columns=["u", "v"]), y == 1, "shear", width=5, added_dimensions=1
    )
    save(tmp_path / "c.npz", result)
    with np.load(tmp_path / "c.npz", allow_pickle=False) as file:
        assert {name: file[name].shape for name in file} == {
            "w": (15, 5, 3), "a": (15, 5, 3), "b": (15, 5), "durations": (15,), "meta": ()
        }  # fmt: skip
        meta = json.loads(str(file["meta"]))
    assert (meta["labels"], meta["columns"], meta["integrator"]) == (
        [False, True],
        ["u", "v"],
        "exact",
    )
    assert_array_equal(load(tmp_path / "c.npz").transform(x), result.transform(x))


@pytest.mark.slow
def test_a_fresh_process_gets_activation_scheme_and_dtype(tmp_path):
    control = random_control(0, width=2, activation="tanh", scheme="euler")
    control = jax.tree.map(lambda v: v.astype("float32"), control)
    save(tmp_path / "single.npz", control)
    save(tmp_path / "double.npz", random_control(0))
    program = """
import reluode
control = reluode.load("single.npz")
print(control.w.dtype, reluode.flow(control, [1.0, 2.0]).tolist())
try:
    reluode.load("double.npz")
except reluode.ReluodeError as error:
    print(error)
"""
    printed = python("-c", program, cwd=tmp_path)
    assert printed.startswith(f"float32 {flow(control, np.float32([1, 2])).tolist()}")
    assert "jax_enable_x64" in printed


def test_bad_control_files(tmp_path):
    path = tmp_path / "c.npz"
    save(path, random_control(0))
    whole, parts = path.read_bytes(), dict(np.load(path))
    with pytest.raises(ReluodeError, match="Python code"):
        save(path, random_control(0, activation=lambda s: s))
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]

    newer = json.dumps({**json.loads(str(parts["meta"])), "format_version": 99})
    for changed, cause in (
        ({"x": np.ones(3)}, "not a reluode control"),
        ({**parts, "meta": newer}, "version 99.*upgrade"),
        ({**parts, "b": np.ones(3)}, "damaged.*shape"),
        ({"meta": parts["meta"]}, "damaged.*lacks"),
        ({**parts, "w": np.array([{}])}, "not a plain"),
    ):
        np.savez(path, **changed)
        with pytest.raises(ReluodeError, match=cause):
            load(path)
    for broken in (whole[: len(whole) // 2], b"", b"u,v\n1,2\n"):
        path.write_bytes(broken)
        with pytest.raises(ReluodeError, match="truncated"):
            load(path)


def saveable(rng):
    """A random control or model, from every kind that a file can hold."""
    five, scheme = reluode.five_fields(2), rng.choice(["ode", "euler"]).item()
    control = [
        lambda: random_control(rng.integers(99), scheme=scheme),
        lambda: random_control(0, width=2, activation="softplus", scheme="euler"),
        lambda: random_control(0, d=1, momentum=True, scheme="euler"),
        lambda: reluode.Control.random(0, 4, 2, 2, dtype="float32"),
        lambda: reluode.Control.affine(five.subset([3, 1]), np.tile(np.eye(2), (2, 1))),
        lambda: reluode.Control.affine(reluode.two_fields(2), np.eye(4, 2), scheme="euler"),
    ][rng.integers(6)]()
    if rng.random() < 0.5:
        control = control.replace(durations=control.durations * np.int8([1, -1, 0, 1]))
    labels = [
        np.int64([3, 7]),
        np.float32([0.5, 2]),
        np.array(["é", "=1"]),
        np.array([False, True]),
    ]
    regions = (reluode.Box([-np.inf, 0], [0, np.inf]), reluode.HalfSpace([1, 0], np.float32(1)))
    return [
        lambda: control,
        lambda: reluode.Transport(control, gain=np.float32(2), converged=np.False_),
        lambda: reluode.Classifier(control, tuple(labels[rng.integers(4)]), label_column="kind"),
        lambda: reluode.Classifier(control, (0, 1), regions=regions, columns=np.arange(2)),
    ][rng.integers(4)]()


def test_whatever_is_saved_loads_as_the_same_map(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 2))
    for _ in range(60):
        save(tmp_path / "c.npz", model := saveable(rng))
        loaded = load(tmp_path / "c.npz")
        assert_array_equal(flow(loaded, x), flow(model, x))
        for name in ("labels", "regions", "columns", "label_column", "gain", "converged"):
            assert getattr(loaded, name, None) == getattr(model, name, None)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    control = random_control(0)
    misnamed = reluode.Classifier(control, (0, 1), columns=("only",))
    for broken in (control[:0], jax.tree.map(lambda v: v * np.nan, control), misnamed):
        with pytest.raises(ReluodeError, match="could not be loaded again"):
            save(tmp_path / "c.npz", broken)
    assert not list(tmp_path.iterdir())


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    # The array is longer than the block that `zipfile` reads ahead, so its end can be missed.
    path, array = tmp_path / "a.npz", np.arange(2000.0).reshape(1000, 2)
    np.savez(path, w=array)
    whole = path.read_bytes()
    header, data = whole.index(b"\x93NUMPY"), whole.index(array.tobytes())
    for place in [*range(data + 1), *range(data + array.nbytes, len(whole))]:
        for bit in range(8):
            flipped = bytearray(whole)
            flipped[place] ^= 1 << bit
            path.write_bytes(flipped)
            if header <= place <= data:
                with pytest.raises(ReluodeError, match="checksum"):
                    load(path)
            else:
                with contextlib.suppress(ReluodeError):
                    assert_array_equal(read_archive(path)["w"], array)


def test_a_damaged_header_without_a_checksum_is_refused(tmp_path):
    np.save(path := tmp_path / "t.npy", np.ones((3, 2)))
    path.write_bytes(path.read_bytes().replace(b"}", b"|"))
    with pytest.raises(ReluodeError, match="damaged"):
        reluode.read_table(path)


RELEASED = {path.stem: path for path in sorted((ROOT / "tests" / "data").glob("format*/*.npz"))}


def edited(source, target, edit):
    arrays = dict(np.load(source))
    meta = json.loads(str(arrays["meta"]))
    edit(meta)
    np.savez(target, **arrays | {"meta": json.dumps(meta)})
    return target


def keys_of(path):
    return list(json.loads(str(np.load(path)["meta"])))


@pytest.mark.parametrize("name", ["calibrated", "density", "regions", "regression", "system"])
def test_a_file_that_has_lost_any_key_is_refused(tmp_path, name):
    save(path := tmp_path / "c.npz", load(RELEASED[name]))
    for key in set(keys_of(path)) - {"keys"}:
        with pytest.raises(ReluodeError, match=f"lacks '{key}'|no valid meta"):
            load(edited(path, tmp_path / "d.npz", lambda meta, key=key: meta.pop(key)))


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_that_has_lost_a_key_is_refused(tmp_path, name):
    # Releases also wrote files without these keys.
    optional = {"tolerance", "calibration", "label_column"}
    optional |= {"regions"} if name != "calibrated" else set()
    optional |= {"drift"} if name == "system" else set()
    optional |= {"activation"} if name == "narrow" or "u" in np.load(RELEASED[name]) else set()
    for key in set(keys_of(RELEASED[name])) - optional:
        with pytest.raises(ReluodeError, match=f"'{key}'|no valid meta"):
            load(edited(RELEASED[name], tmp_path / "d.npz", lambda meta, key=key: meta.pop(key)))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("density", {"dtype": dtype}) for dtype in ("int64", "bool", "complex128", None)),
        *(("named", {"labels": labels}) for labels in ("ab", ["a", "a"], [[0], [1]], None)),
        ("named", {"columns": "uv"}),
        ("named", {"added_dimensions": True}),
        ("named", {"added_dimensions": 3, "columns": None}),
        ("named", {"density": "normal"}),
        ("drift", {"drift": None}),
        *(("five", {"gain": gain}) for gain in (0, "2", [1, 2], float("nan"))),
        ("five", {"converged": "false"}),
        ("five", {"tolerance": [1.0]}),
        ("cutoff", {"cutoff": True}),
        ("tanh", {"b": [[0.0]]}),
        ("system", {"name": "car", "drift": "0, 0, 0, 0"}),
        ("regions", {"regions": [{"kind": "Ball", "centre": [0, 0], "radius": 1}]}),
        ("regions", {"regions": [{"kind": "Ball", "centre": [0], "radius": 1}] * 2}),
        ("regions", {"regions": [{"kind": "HalfSpace", "normal": [0, 1]}] * 2}),
    ],
)
def test_a_meta_that_makes_no_sense_is_refused(tmp_path, name, change):
    with pytest.raises(ReluodeError, match="damaged"):
        load(edited(RELEASED[name], tmp_path / "d.npz", lambda meta: meta.update(change)))
