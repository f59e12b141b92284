import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from oracles import ROOT, python, random_control

from reluode import ReluodeError, classify, datasets, flow, load, read_table, save

POINTS, LABELS = [[0.5, -1.25], [1000.0, 2.0], [3.0, 4e-3]], ["é a", "b", "é a"]
CLEAN = "u,v,kind\n0.5,-1.25,é a\n1000,2,b\n3,4e-3,é a\n"
BODY = CLEAN.split("\n", 1)[1]


def table(tmp_path, text, **options):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / "t.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BODY,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").strip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        BODY.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("-1", "−1"),
        "Measurements\n\n" + CLEAN,
        "Measurements\n" + BODY,
        "Measurements, May 2020\nSite 4,,\n" + CLEAN,
        "# made by hand, in a hurry, twice\n" + CLEAN,
        '"u","v","kind"\n"0,5","-1,25","é a"\n"1000","2","b"\n"3","4e-3","é a"\n',
        pd.DataFrame(POINTS, columns=["u", "v"]).assign(kind=LABELS).to_csv(),
    ],
)
def test_everyday_spellings_give_one_table(tmp_path, text):
    read = table(tmp_path, text)
    assert read.points([0, 1]).tolist() == POINTS
    assert read.labels(2).tolist() == LABELS
    assert read.names == (("u", "v", "kind") if "kind" in text else None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("1000", ""), r"row 3, column 1 \(u\): the cell is empty"),
        (CLEAN.replace("1000", "many"), "row 3, column 1.*'many'"),
        (CLEAN.replace("1000", "inf"), "row 3, column 1.*'inf'"),
        (CLEAN.replace(",b", ","), "row 3, column 3.*empty"),
        (CLEAN.replace(",b", ""), "row 3 has 2 cells.*column 3 is missing"),
        (CLEAN.replace(",b", ",b,c"), "row 3 has 4 cells"),
        (CLEAN.replace("1000", '"1,000"'), "row 3, column 1.*thousands"),
        (BODY.replace("0.5", "NA"), "row 1, column 1.*'NA'"),
        (BODY.replace("0.5", ""), "row 1, column 1.*empty"),
        (BODY.replace("0.5", "oops"), "could be a header or a row"),
        ("1,a\n1,2,a\n3,4,b\n", "row 1 has 2 cells"),
        ("0,1,2\n0.5,1.5,0\n2.5,3.5,1\n", "could be a header or a row"),
        ("u;v;k\n1.234;2;a\n3;4;b\n", "--decimal"),
        ("u,v,k\n1,2,1\n3,4,1.0\n", "spelled two ways"),
        ("u,v,k\n1,2,1\n3,4,NaN\n", "row 3, column 3.*missing"),
        ("u,v,k\nx,2,1\ny,4,0\n", "row 2, column 1.*--columns"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        ("", "no rows"),
        ("u,v,k\n", "no rows"),
    ],
)
def test_faults_are_located(tmp_path, text, cause):
    with pytest.raises(ReluodeError, match=cause):
        read = table(tmp_path, text)
        read.points([0, 1]), read.labels(2)


def test_ambiguities_can_be_settled(tmp_path):
    assert table(tmp_path, "u;v\n1.234;2\n", decimal=".").points().tolist() == [[1.234, 2]]
    assert table(tmp_path, "0,1\n0.5,1.5\n", header=True).names == ("0", "1")
    assert len(table(tmp_path, "0,1\n0.5,1.5\n", header=False).points()) == 2
    assert table(tmp_path, " 1.5  2\n-3   4\n").points().tolist() == [[1.5, 2], [-3, 4]]


def test_numpy_files(tmp_path):
    np.save(tmp_path / "t.npy", np.c_[POINTS, [1, 0, 1]])
    np.savez(tmp_path / "t.npz", y=LABELS, X=POINTS)
    for name, labels in ("t.npy", [1, 0, 1]), ("t.npz", LABELS):
        read = read_table(tmp_path / name)
        assert (read.points([0, 1]).tolist(), read.labels(2).tolist()) == (POINTS, labels)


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


def test_format_1_still_opens():
    model = load(ROOT / "tests" / "data" / "format1-classifier.npz")
    assert (model.labels, model.columns) == (("0", "1"), ("x1", "x2"))
    assert model.accuracy(*datasets.cloud()) == 1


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
