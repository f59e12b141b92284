import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import cli, cli_json
from PIL import Image

import reluode
from reluode import classify, datasets, plot

X, Y = datasets.seven_points()
SHEAR = classify(X, Y, "shear", angle=0)


def axes():
    return plot.panels()[1][0]


def test_the_pictures_show_the_computed_numbers():
    settings = dict(matplotlib.rcParams)
    paths = np.array(plot.trajectories(SHEAR, X, Y, ax=axes()).collections[0].get_segments())
    assert_allclose(paths[:, 0], X)
    assert_allclose(paths[:, -1, 0], Y + 0.5, atol=1e-12)
    h, d = plot.profile(SHEAR, X, Y, ax=axes()).lines[0].get_data()
    assert_allclose(np.interp(X[:, 1], h, d), Y + 0.5 - X[:, 0], atol=1e-12)
    assert_allclose(
        plot.control_over_time(SHEAR, ax=axes()).lines[0].get_ydata()[:-1], SHEAR.control.w[:, 0, 0]
    )
    curves = np.array(plot.coordinate(SHEAR, X, Y, ax=axes()).collections[0].get_segments())
    assert curves[0, :, 0].tolist() == list(range(8))
    assert dict(matplotlib.rcParams) == settings


def test_a_long_control_is_sampled_to_its_end():
    paths = plot.trajectories(SHEAR.control.refine(500), X, ax=axes()).collections[0].get_segments()
    assert len(paths[0]) < 2000
    assert_allclose(np.array(paths)[:, -1, 0], Y + 0.5, atol=1e-9)


def test_users_text_stays_text(tmp_path):
    labels, table = (
        np.where(Y, r"$\oops{$", "_hidden"),
        pd.DataFrame(X, columns=["cost $ in $", "b"]),
    )
    ax = plot.regions(classify(table, labels), table, labels, ax=axes())
    plot.save(ax.figure, tmp_path / "figure.png")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"\$\oops{\$", "_hidden"]


WIDE = np.c_[X, X**2]
MODELS = {
    "line": lambda: (classify(X[:, 1], X[:, 1] > 0.5), np.c_[X[:, 1]]),
    "wide": lambda: (classify(WIDE, Y, "clusters"), np.c_[WIDE, Y]),
    "momentum": lambda: (reluode.classify_momentum(X, Y), np.c_[X, Y]),
    "narrow": lambda: (reluode.classify_narrow(X, Y), np.c_[X, Y]),
    "interpolation": lambda: (reluode.interpolate(X, X[::-1]), X),
    "affine": lambda: (reluode.Control.affine(reluode.five_fields(2), np.eye(5) / 2), X),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_command_draws_every_kind_of_result(name, tmp_path):
    model, table = MODELS[name]()
    reluode.save(tmp_path / "c.npz", model), np.save(tmp_path / "t.npy", table)
    words = ("plot", tmp_path / "c.npz", tmp_path / "t.npy", "--out")
    cli_json(*words, tmp_path / "figure.png")
    assert np.asarray(Image.open(tmp_path / "figure.png")).std() > 10
    if name == "affine":
        cli_json(*words, tmp_path / "figure.gif")
        assert Image.open(tmp_path / "figure.gif").n_frames > 20
        assert "file ending" in cli(*words, tmp_path / "figure.txt").stderr
