"""What releases saved still opens, and the code of the first one's manual still runs.

Release 0.1 wrote the files in data/format1, and release 0.3 those in data/format2. Each recorded
its own outputs for them.
"""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import ROOT

from reluode import Control, Transport, datasets, load

DATA = ROOT / "tests" / "data"
OUTPUTS = json.loads((DATA / "format1" / "outputs.json").read_text())
POINTS = np.array(OUTPUTS.pop("points"))
PAGES = dict(
    page.split("\n", 1) for page in (DATA / "manual-0.1.md").read_text("utf-8").split("\n## ")[1:]
)


@pytest.mark.parametrize("name", OUTPUTS)
def test_format_1_gives_the_same_map(name):
    model = load(DATA / "format1" / f"{name}.npz")
    model = Transport(model) if isinstance(model, Control) else model
    assert_allclose(model.transform(POINTS), OUTPUTS[name]["transform"], rtol=1e-9, atol=1e-9)
    if isinstance(model, Transport):
        assert_allclose(model.predict(POINTS), OUTPUTS[name]["predict"], atol=1e-9)
    else:
        assert_array_equal(model.predict(POINTS), OUTPUTS[name]["predict"])


def test_format_1_keeps_its_labels_and_columns():
    model = load(DATA / "format1" / "cloud.npz")
    assert (model.labels, model.columns) == (("0", "1"), ("x1", "x2"))
    assert model.accuracy(*datasets.cloud()) == 1
    assert load(DATA / "format1" / "five.npz").converged is False


FORMAT_2 = json.loads((DATA / "format2" / "outputs.json").read_text())


@pytest.mark.parametrize("name", FORMAT_2)
def test_format_2_gives_the_same_outputs(name):
    model = load(DATA / "format2" / f"{name}.npz")
    for method, expected in FORMAT_2[name].items():
        assert_allclose(getattr(model, method)(POINTS), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_released_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, blocks = {}, re.findall(r"^```python\n(.*?)^```", PAGES[page], re.S | re.M)
    assert blocks
    for block in blocks:
        exec(block, names)
