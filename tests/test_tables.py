import numpy as np
import pandas as pd
import pytest

from reluode import ReluodeError, read_table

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
