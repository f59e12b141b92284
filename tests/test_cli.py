import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from oracles import cli, cli_json, python
from sklearn.datasets import load_iris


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


def test_demo(tmp_path):
    figures = cli_json("demo", "--out", tmp_path / "demo.png")
    assert figures["proved"] and figures["midpoint_shear_fresh_error"] == pytest.approx(0.38)
    assert matplotlib.image.imread(tmp_path / "demo.png").std() > 0.05


def test_help_imports_no_jax():
    assert python("-c", "import sys, reluode.cli; print('jax' in sys.modules)").strip() == "False"


def test_predicted_labels_keep_their_commas_and_have_one_kind_of_space(tmp_path):
    data, control = tmp_path / "data.csv", tmp_path / "c.npz"
    data.write_text('u,v,kind\n0,0,"a, b"\n1,2,c\n3,1,"a,\xa0b"\n', encoding="utf-8")
    assert cli("classify", data, "--out", control).exit_code == 0
    assert cli("predict", control, data).stdout == '"a, b"\nc\n"a, b"\n'
