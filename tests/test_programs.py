"""The scripts and the manual's code all run."""

import re
import runpy
import sys

import pytest
from oracles import ROOT

import reluode

SCRIPTS = sorted(
    {path.stem for path in (ROOT / "scripts").glob("*.py")}
    - {"common", "examples", "laboratory", "turnpike", "tutorial"}
)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The code of each of these pages takes four seconds or more.
SLOW_PAGES = {"controls", "training", "densities", "likelihood", "optimal-control", "sweeps"}
TUTORIAL = sorted((ROOT / "docs" / "tutorial").glob("*.md"))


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


def page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES)) for page in PAGES],
    ids=page_name,
)
def test_manual(page, tmp_path):
    runpy.run_path(str(ROOT / "scripts" / "tutorial.py"))["execute"](page, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIAL, ids=page_name)
def test_a_tutorial_page_draws_the_pictures_that_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tutorial", page.stem, "--out", str(tmp_path)])
    runpy.run_path(str(ROOT / "scripts" / "tutorial.py"), run_name="__main__")
    shown = re.findall(r"!\[.*?\]\((.+?)\)", page.read_text(encoding="utf-8"))
    assert {path.name for path in tmp_path.iterdir()} == set(shown)
    assert all((tmp_path / name).stat().st_size > 5000 for name in shown)


@pytest.mark.parametrize("page", [PAGES[0], *sorted((ROOT / "docs").rglob("*.md"))], ids=page_name)
def test_links(page):
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"^```.*?^```", "", text, flags=re.S | re.M)
    for link in re.findall(r"\]\((?!https?://)([^)#]+)", prose):
        assert (page.parent / link).exists(), link
    for file in re.findall(r"`((?:scripts|tests|benchmarks)/\w+\.py)`", text):
        assert (ROOT / file).exists(), file


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in reluode.__all__ if f"`{name}" not in text] == []
