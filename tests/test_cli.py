import itertools
import json
import re
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from oracles import cli, cli_json, python
from sklearn.datasets import load_iris
from typer.testing import CliRunner

import reluode
from reluode.cli import app
from reluode.cli.terminal import report


@pytest.fixture
def iris(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = load_iris(as_frame=True)
    table = data.data.assign(species=data.target_names[data.target])
    table.to_csv("iris.csv", index=False)
    return table


def test_classify_predict_certify(iris):
    made = cli_json("classify", "iris.csv", "--width", 2, "--out", "c.npz")
    with np.load("c.npz") as file:
        assert file["w"].shape == (made["layers"], 2, 4)
    assert made["switches"] == made["layers"] - 1

    iris[iris.columns[::-1]].to_csv("other.csv", sep=";", decimal=",")
    iris.to_csv("bare.csv", header=False, index=False)
    np.save("points.npy", iris.iloc[:, :4].to_numpy())
    for name in ("iris.csv", "other.csv", "bare.csv", "points.npy"):
        assert cli_json("predict", "c.npz", name)["labels"] == iris.species.tolist()
    for name in ("iris.csv", "other.csv", "bare.csv"):
        proof = cli_json("certify", "c.npz", name)
        assert proof["proved"] and proof["margin"] == pytest.approx(made["margin"], abs=1e-6)

    iris.loc[4, "species"] = "virginica"
    iris.to_csv("wrong.csv", index=False)
    failed = cli("certify", "c.npz", "wrong.csv", "--json")
    assert failed.exit_code == 1 and '"rows_wrong": [6]' in failed.stdout


def test_labels_keep_their_spelling_and_columns_can_be_chosen(iris):
    pd.DataFrame({"y": ["01", "+2", "10"], "note": "text", "u": [1, 2, 3], "v": 0}).to_csv("t.csv")
    cli_json("classify", "t.csv", "--label", "y", "--columns", "v,u", "--out", "c.npz")
    assert cli("predict", "c.npz", "t.csv").stdout.split() == ["01", "+2", "10"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("classify clash.csv --out c.npz", "rows 3 and 5: the same point"),
        ("classify absent.csv --out c.npz", "absent.csv: No such file"),
        ("classify iris.csv --label kind --out c.npz", "no column 'kind'"),
        ("classify iris.csv --width 0 --out c.npz", "width"),
        ("classify iris.csv --out nowhere/c.npz", "folder"),
        ("classify iris.csv --out iris.csv", "overwrite an input"),
        ("predict c.npz clash.csv", "lacks the columns"),
        ("predict iris.csv iris.csv", "not a plain .npz"),
    ],
)
def test_refusals_leave_the_output_alone(iris, tmp_path, words, cause):
    cli_json("classify", "iris.csv", "--out", "c.npz")
    (tmp_path / "clash.csv").write_text("u,v,y\n\n1,2,a\n0,0,a\n1,2,b\n")
    before = (tmp_path / "c.npz").read_bytes()
    result = cli(*words.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr
    assert (tmp_path / "c.npz").read_bytes() == before


@pytest.mark.slow
def test_demo(tmp_path):
    figures = cli_json("demo", "--out", tmp_path / "demo.png")
    assert figures["proved"] and figures["method"] == "chain"
    assert figures["fresh_error"] < 0.02 and figures["midpoint_shear_fresh_error"] > 0.3
    assert matplotlib.image.imread(tmp_path / "demo.png").std() > 0.05


def test_the_midpoint_shear_errs_on_fresh_points_of_the_bundled_cloud():
    shear = reluode.classify(*reluode.datasets.cloud("train"), "shear", knots="midpoint", angle=60)
    assert 1 - shear.accuracy(*reluode.datasets.cloud("joint")) == pytest.approx(0.38)


def test_help_imports_no_jax():
    assert python("-c", "import sys, reluode.cli; print('jax' in sys.modules)").strip() == "False"


def test_predicted_labels_keep_their_commas_and_have_one_kind_of_space(tmp_path):
    data, control = tmp_path / "data.csv", tmp_path / "c.npz"
    data.write_text('u,v,kind\n0,0,"a, b"\n1,2,c\n3,1,"a,\xa0b"\n', encoding="utf-8")
    assert cli("classify", data, "--out", control).exit_code == 0
    assert cli("predict", control, data).stdout == '"a, b"\nc\n"a, b"\n'


@pytest.fixture
def small(tmp_path, monkeypatch):
    """A table t.csv of eight labelled points, and its classifier c.npz."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(8, 2))
    table = pd.DataFrame({"kind": [0, 1] * 4, "u": x[:, 0], "v": x[:, 1], "site": [1, 1, 0, 0] * 2})
    table.to_csv("t.csv", index=False)
    cli_json("classify", "t.csv", "--label", "kind", "--columns", "u,v", "--out", "c.npz")
    return table


def refusal(*words):
    result = cli(*words)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def test_empty_rows_keep_their_place_among_predictions(small):
    first, *rows = small[:4].to_csv(index=False).splitlines()
    Path("new.csv").write_text("\n".join([first, rows[0], ",,,", rows[1], "", *rows[2:], ",,,"]))
    assert cli("predict", "c.npz", "new.csv").stdout == '0\n""\n1\n0\n1\n'
    expected = {"labels": list("0101"), "rows": [2, 4, 6, 7], "accuracy": 1}
    assert cli_json("predict", "c.npz", "new.csv") == expected


def test_a_label_is_never_printed_as_a_formula(small):
    labels = ["=SUM(A1)", "@home", "+A1", "-1+2", "-1.5", "+2", "-1e-3", "a=b"]
    small[["u", "v"]].assign(kind=labels).to_csv("t.csv", index=False)
    cli_json("classify", "t.csv", "--out", "c.npz")
    printed = cli("predict", "c.npz", "t.csv").stdout.split()
    assert printed == [f"'{label}" for label in labels[:4]] + labels[4:]
    assert cli_json("predict", "c.npz", "t.csv")["labels"] == labels
    small[["u", "v"]].assign(kind=printed).to_csv("pasted.csv", index=False)
    assert cli_json("predict", "c.npz", "pasted.csv")["accuracy"] == 1


def test_samples_read_back_and_are_what_their_name_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shear = reluode.Control.neurons([[1.0, 0]], [[0, 1.0]], [0.0])
    density = reluode.Density(shear, columns=["-log10(p)", "=mass"])
    reluode.save("d.npz", density)
    expected = density.log_prob(density.sample(0, 5))
    for name, delimiter in ("s.csv", ","), ("s.tsv", "\t"), ("s.txt", ","):
        cli_json("sample", "d.npz", "-n", 5, "--out", name)
        frame = pd.read_csv(name, sep=delimiter)
        assert list(frame) == ["'-log10(p)", "'=mass"]
        assert cli_json("predict", "d.npz", name)["log_prob"] == pytest.approx(expected)
        assert density.log_prob(frame.iloc[:, ::-1]) == pytest.approx(expected)
    for name in "s.xlsx", "s.XLS", "s.parquet", "s.npy", "s.npz", "s.json", "s.csv.gz":
        refusal = cli("sample", "d.npz", "--out", name)
        assert refusal.exit_code == 1 and ".csv or .tsv" in refusal.stderr
        assert not Path(name).exists()


def test_other_spellings_of_a_table_give_the_same_predictions(small):
    expected = cli_json("predict", "c.npz", "t.csv")["labels"]
    other = small.set_axis(["é", " U", "V ", "site"], axis=1)
    other.to_excel("t.xlsx"), other.to_parquet("t.parquet")
    other.to_csv("windows.csv", sep=";", decimal=",", encoding="cp1252")
    for words in ["t.xlsx"], ["t.parquet"], ["windows.csv", "--encoding", "cp1252"]:
        assert cli_json("predict", "c.npz", *words)["labels"] == expected
    piped = CliRunner().invoke(app, ["predict", "c.npz", "-"], input=other.to_csv())
    assert piped.stdout.split() == expected


def test_columns_that_are_no_coordinates_are_named(small):
    points = small[["u", "v"]]
    points.assign(id=range(1, 9), kind=small.kind).to_csv("id.csv", index=False)
    assert "column 3 (id) identifies the rows" in refusal("classify", "id.csv", "--out", "c.npz")
    assert cli_json("classify", "id.csv", "--columns", "id,u", "--out", "c.npz")["dimension"] == 2
    points.assign(t=range(8), kind=small.kind).to_csv("time.csv", index=False)
    assert "column 3 (t) counts the rows" in cli("classify", "time.csv", "--out", "c.npz").stderr
    np.savez("hot.npz", X=points, y=np.eye(3)[np.arange(8) % 3])
    assert "columns 3 to 5 look like one-hot" in refusal("classify", "hot.npz", "--out", "c.npz")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("steer t.csv t.csv --fields notes.txt --out notes.txt", "overwrite an input"),
        ("train t.csv --checkpoint new.npz --out ./new.npz", "overwrite an input"),
        ("classify t.csv --out notes.txt", "not a saved control"),
        ("interpolate t.csv t.csv --out arrays.npz", "not a saved control"),
    ],
)
def test_only_a_control_is_overwritten(small, tmp_path, words, cause):
    Path("notes.txt").write_text("1, 0\n0, x1\n")
    np.savez("arrays.npz", x=np.ones(3))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in refusal(*words.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_two_tables_meet_by_name(small):
    sources = small[["u", "v"]]
    targets = sources[::-1] + [10, 0]
    sources.to_csv("a.csv", index=False)
    targets[["v", "u"]].to_csv("b.csv", header=["V", "U"], index=False)
    cli_json("interpolate", "a.csv", "b.csv", "--out", "c.npz")
    np.testing.assert_allclose(cli_json("predict", "c.npz", "a.csv")["points"], targets, atol=1e-6)
    targets.to_csv("b.csv", header=["v", "w"], index=False)
    assert "neither by name nor" in refusal("interpolate", "a.csv", "b.csv", "--out", "c.npz")


def test_json_is_valid_whatever_the_figures(capsys):
    report({"a": np.inf, "b": [[1.0, np.nan]]}, True)
    assert json.loads(capsys.readouterr().out) == {"a": None, "b": [[1.0, None]]}


def test_the_label_column_is_saved(small):
    assert cli_json("certify", "c.npz", "t.csv")["proved"]
    small.rename(columns={"kind": "sort"}).to_csv("other.csv", index=False)
    assert "lacks the column of labels" in refusal("certify", "c.npz", "other.csv")
    assert cli_json("certify", "c.npz", "other.csv", "--label", "sort")["proved"]


@pytest.mark.parametrize(
    "words", ["certify", "gradcheck", "plot --out f.png", "train --out c.npz --start"]
)
def test_a_label_that_the_model_lacks_is_named(small, words):
    small.assign(kind=[0, 1, 7, 1] * 2).to_csv("t.csv", index=False)
    assert "t.csv, row 4: the label '7' is not one of" in refusal(*words.split(), "c.npz", "t.csv")


def test_a_label_is_the_same_number_in_any_spelling(small):
    small.astype(float).to_csv("t.csv", index=False)
    assert cli_json("certify", "c.npz", "t.csv")["proved"]


@pytest.mark.slow
def test_printed_words_say_what_was_measured(small):
    assert "margin in output space" in cli("certify", "c.npz", "t.csv").stdout
    printed = cli("train", "t.csv", "--start", "c.npz", "--steps", 0, "--out", "c.npz").stdout
    words = dict(re.split("  +", line) for line in printed.splitlines())
    assert words["training accuracy"] == "1" and "accuracy" not in words
    assert words["is flow compares"] == reluode.check_flow(reluode.load("c.npz"), [[0, 0]]).checked


def test_rank_takes_the_numbers_as_typed(tmp_path):
    (tmp_path / "p.csv").write_text("u;v\n9007199254740992;0,5\n9007199254740993;0,5\n")
    assert cli_json("rank", tmp_path / "p.csv")["verdict"] == "full"


def test_a_limit_is_stated_in_exact_counts(tmp_path):
    np.save(tmp_path / "p.npy", np.random.default_rng(0).random((1667, 3)))
    assert re.search("5,001 .* limit is 5,000", refusal("rank", tmp_path / "p.npy"))


def test_points_without_an_image_are_refused(small):
    blow_up = reluode.Control.affine(reluode.polynomial_fields(["x1^2"]), np.ones((1, 1)))
    reluode.save("c.npz", blow_up)
    Path("new.csv").write_text("u\n0.5\n2\n")
    assert "new.csv, row 3: " in refusal("predict", "c.npz", "new.csv", "--json")


@pytest.mark.parametrize(
    "words",
    [
        "predict c.npz t.csv",
        "certify c.npz t.csv",
        "classify t.csv --label kind --columns u,v --out new.npz",
        "interpolate a.csv t.csv --out new.npz",
        "rank t.csv --columns u,v",
        *(
            pytest.param(words, marks=pytest.mark.slow)
            for words in (
                "train t.csv --label kind --columns u,v --steps 20 --out new.npz",
                "train t.csv --start c.npz --steps 2 --out new.npz",
                "gradcheck c.npz t.csv",
                "plot c.npz t.csv --kind regions --out new.png",
                "steer a.csv t.csv --out new.npz",
            )
        ),
    ],
)
def test_permuting_named_columns_changes_no_result(small, words):
    def result(order):
        small[list(order)].to_csv("t.csv", index=False)
        figures = cli_json(*words.split()) | {"seconds": None}
        if "new.npz" in words:
            with np.load("new.npz") as file:
                figures["saved"] = {name: file[name].tolist() for name in file}
        return figures, Path("new.png").read_bytes() if "new.png" in words else None

    (small[["u", "v"]] * [0.9, 1.2]).to_csv("a.csv", index=False)
    first, *others = map(result, list(itertools.permutations(small.columns))[::5])
    assert others == [first] * 4
