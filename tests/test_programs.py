"""The scripts and the manual's code all run."""

import re
import runpy
import sys

import pytest
from oracles import ROOT

import reluode

SCRIPTS = sorted(
    {path.stem for path in (ROOT / "scripts").glob("*.py")}
    - {"common", "examples", "laboratory", "turnpike"}
)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_script(name, tmp_path, monkeypatch):
    """The script's variables, after it has drawn its figures at a tiny size."""
    files = {"gallery": "gallery", "permutation": "figure.gif", "dealing": "figure.gif"}
    out = tmp_path / files.get(name, "figure.png")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(out)])
    names = runpy.run_path(str(ROOT / "scripts" / f"{name}.py"), run_name="__main__")
    assert all(path.stat().st_size > 5000 for path in (out.iterdir() if out.is_dir() else [out]))
    return names


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_script(name, tmp_path, monkeypatch):
    run_script(name, tmp_path, monkeypatch)


@pytest.mark.slow
def test_the_turnpike(tmp_path, monkeypatch):
    """With a running cost, the error is small from t = 2 on, whatever the horizon. With the final
    cost alone, it is still large at that time, and falls only towards the end."""
    errors = run_script("turnpike", tmp_path, monkeypatch)["errors"]
    for horizon in (4, 8):
        final, running = errors[horizon, 0], errors[horizon, 1]
        assert running[8:].max() < 0.02 * running[0]
        assert final[8] > 0.1 * final[0] > 5 * final[-1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
        exec(block, names)
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for file in re.findall(r"`((?:scripts|tests|benchmarks)/\w+\.py)`", text):
        assert (ROOT / file).exists(), file


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in reluode.__all__ if f"`{name}" not in text] == []
