import re
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris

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
        "# " + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Size,Size,Class\n" + CLEAN,
        CLEAN.replace("é", "e\u0301", 1),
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
        (CLEAN.encode("cp1252"), "not UTF-8.*--encoding"),
        (CLEAN.encode("utf-16"), "not UTF-8.*--encoding"),
        (CLEAN.replace("kind\n", "kind\ncm,kg,\n"), "lines 1 and 2 both look like headers"),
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


def test_bytes_in_an_archive_are_utf8(tmp_path):
    np.savez(tmp_path / "t.npz", y=[label.encode() for label in LABELS])
    assert read_table(tmp_path / "t.npz").labels(0).tolist() == LABELS
    np.savez(tmp_path / "t.npz", y=[label.encode("cp1252") for label in LABELS])
    with pytest.raises(ReluodeError, match="utf-8"):
        read_table(tmp_path / "t.npz")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('u,v,k\n1,2,x\n3,4,"y\n5,6,x\n7,8,y\n', 3),
        ('u,v,k\n1,2,x\n3,4,"y\n5,6,"x"\n7,8,y\n', 3),
        ('u,v,k\n1,2,x\n3,4,"y\n5,6,x"\n7,8,y\n', 3),
        ('u,v,k\n1,2,x\n3,4,"y', 3),
        ('u,v,k\n1,2,x\n3,4,"y\n' + "5,6,x\n" * 30_000, 3),
        ('"Title\n1,2,x\n"3",4,y\n5,6,x\n', 1),
    ],
    ids=["open", "reopened", "closed by chance", "last line", "long file", "title"],
)
def test_an_unclosed_quote_is_located(tmp_path, text, line):
    with pytest.raises(ReluodeError, match=f"(line|row) {line}\\b.*quote"):
        table(tmp_path, text).labels(2)


def test_a_cell_may_span_lines(tmp_path):
    read = table(tmp_path, 'u,note,k\n1,"two\nlines, ""quoted""",x\n3,"one" ,y\n')
    assert (read.points([0]).tolist(), read.lines.tolist()) == ([[1], [3]], [2, 4])


@pytest.mark.parametrize(
    ("names", "labels", "scale"),
    [
        ([400, 500, 600, 700, "species"], "text", 1),
        ([2.5, 1.5, 3.5, 0.5, "species"], "text", 1),
        ([400, 500, 600, 700, "species"], "integers", 1),
        ([0, 1, 2, 3, 4], "integers", 10),
        ([0, 1, 2, 3, 4], "text", 10),
        ([400, 500, 600, 700], None, 10),
        ([2024.5, 2023.5, 2022.5, 2021.5], None, 1),
        ([1, 2, 3, 4], None, 1),
    ],
)
def test_a_header_of_numbers_is_never_read_as_a_row(tmp_path, names, labels, scale):
    iris = load_iris()
    frame = pd.DataFrame(iris.data if scale == 1 else (scale * iris.data).round().astype(int))
    if labels:
        frame[4] = iris.target_names[iris.target] if labels == "text" else iris.target
    text = frame.to_csv(header=names, index=False)
    with pytest.raises(ReluodeError, match="line 1 .* a header or a row"):
        table(tmp_path, text)
    assert table(tmp_path, text, header=True).names == tuple(map(str, names))
    assert len(table(tmp_path, frame.to_csv(header=False, index=False)).lines) == 150


@pytest.mark.parametrize(
    "text", ["u\tv\n1.200\t1\n950\t2\n", "u v\n1.200 1\n950 2\n", "u\n1.200\n950\n"]
)
def test_a_point_that_may_group_thousands_is_ambiguous(tmp_path, text):
    with pytest.raises(ReluodeError, match="row 2, column 1.*'1.200'.*thousands.*--decimal"):
        table(tmp_path, text).points()
    assert table(tmp_path, text, decimal=".").points()[0, 0] == 1.2
    assert table(tmp_path, text.replace("950", "9.5")).points()[0, 0] == 1.2


@pytest.mark.parametrize("last", ["21,21,Total", "3.5,3.5,Mean", "21,21,Summe"])
def test_a_summary_row_is_named(tmp_path, last):
    rows = "u,v,k\n" + "".join(f"{j},{7 - j},{'ab'[j % 2]}\n" for j in range(1, 7))
    with pytest.raises(ReluodeError, match=f"row 8.*{last.split(',')[2]}.*summary"):
        table(tmp_path, rows + last).points([0, 1])
    assert len(table(tmp_path, rows + "21,21,a").points([0, 1])) == 7


@pytest.mark.parametrize("delimiter", ", ")
def test_the_header_of_savetxt(tmp_path, delimiter):
    np.savetxt(tmp_path / "t.txt", POINTS, delimiter=delimiter, header=f"a{delimiter}b")
    read = read_table(tmp_path / "t.txt")
    assert (read.names, read.points().tolist()) == (("a", "b"), POINTS)


def test_names_match_but_for_case_and_outer_spaces(tmp_path):
    read = table(tmp_path, "Mass ,t,T\n1,2,3\n")
    assert [read.position(name) for name in (" mass", "t", "T")] == [0, 1, 2]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encodings(tmp_path, encoding):
    assert table(tmp_path, CLEAN.encode(encoding), encoding=encoding).labels(2).tolist() == LABELS
    with pytest.raises(ReluodeError, match="not the name of a text encoding"):
        table(tmp_path, CLEAN, encoding="ansi-ish")


@pytest.mark.parametrize(
    ("name", "library"), [("t.xlsx", "openpyxl"), ("t.parquet", "pyarrow.parquet")]
)
def test_workbooks_and_parquet(tmp_path, monkeypatch, name, library):
    def write(frame):
        frame.to_excel(path, startrow=1) if name == "t.xlsx" else frame.to_parquet(path)
        return read_table(path)

    path = tmp_path / name
    frame = pd.DataFrame(POINTS, columns=["u", "v"]).assign(kind=LABELS, code=["01", "2", "10"])
    read = write(frame)
    assert (read.names, read.points([0, 1]).tolist()) == (("u", "v", "kind", "code"), POINTS)
    assert (read.labels(2).tolist(), read.labels(3).tolist()) == (LABELS, ["01", "2", "10"])
    with pytest.raises(ReluodeError, match=f"row {4 if name == 't.xlsx' else 2}, column 3.*empty"):
        write(frame.assign(kind=["a", None, "b"])).labels(2)
    path.write_text(CLEAN)
    with pytest.raises(ReluodeError, match="damaged"):
        read_table(path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ReluodeError, match=r"\[tables\]"):
        read_table(path)


@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", "."), (" ", ".")]),
    st.booleans(),
)
def test_what_pandas_writes_is_read_to_the_last_bit(tmp_path_factory, points, marks, index):
    frame = pd.DataFrame([(0.5, 0.25), *points], columns=["u", "v"]).assign(kind='a,; "b"')
    text = frame.to_csv(sep=marks[0], decimal=marks[1], index=index and marks[0] != " ")
    read = table(tmp_path_factory.getbasetemp(), text)
    assert read.points([0, 1]).tolist() == frame[["u", "v"]].to_numpy().tolist()
    assert read.labels(2).tolist() == frame.kind.tolist()


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!", "#¡REF!", "Err:502"])
def test_the_error_value_of_a_spreadsheet_is_no_label(tmp_path, error):
    frame = pd.DataFrame(POINTS, columns=["u", "v"]).assign(kind=["#1", error, "#yes!"])
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    for read in read_table(tmp_path / "t.xlsx"), table(tmp_path, frame.to_csv(index=False)):
        with pytest.raises(ReluodeError, match=rf"row 3, column 3 \(kind\): '{re.escape(error)}'"):
            read.labels(2)
    assert table(tmp_path, frame.drop(1).to_csv()).labels(2).tolist() == ["#1", "#yes!"]
    with pytest.raises(ReluodeError, match="row 1, column 1"):
        table(tmp_path, f"{error},a\n1,b\n2,a\n").points([0])


def test_columns_that_are_not_used_may_hold_anything(tmp_path):
    frame = pd.DataFrame(POINTS, columns=["u", "v"]).assign(
        kind=[label.encode() for label in LABELS],
        blob=[b"\xff\x00", None, b"\x89PNG"],
        lists=[[1, 2], [], None],
        records=[{"a": 1}] * 3,
        day=pd.date_range("2020-01-01", periods=3),
    )
    for written in frame, frame.set_index("u", drop=False), frame.set_index("u"):
        written.to_parquet(tmp_path / "t.parquet")
        read = read_table(tmp_path / "t.parquet")
        assert read.names == tuple(frame.columns)
        assert (read.points([0, 1]).tolist(), read.labels(2).tolist()) == (POINTS, LABELS)
    with pytest.raises(ReluodeError, match="blob.*not a finite number"):
        read.points([3])
    np.savez(tmp_path / "t.npz", x=POINTS, day=frame.day.to_numpy())
    assert read_table(tmp_path / "t.npz").points([0, 1]).tolist() == POINTS
