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
    model, (ax, *row) = classify(table, labels), plot.panels(3)[1]
    plot.regions(model, table, labels, ax=ax)
    assert plot.snapshots(model, table, ax=row)[1].get_xlabel().count(r"\$") == 2
    plot.save(ax.figure, tmp_path / "figure.png")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"\$\oops{\$", "_hidden"]


def words_on(ax):
    key = ax.get_legend()
    return [key.get_title().get_text(), *(text.get_text() for text in key.get_texts())]


# Two shears carry the points a thousand units away along (1, 1), and nearly all the way back.
FAR = reluode.Control.neurons([[100, 100], [-99.9, -99.9]], [[1, -1]] * 2, [10, 10], [1, 1])


def test_far_paths_stay_parallel_and_the_figure_says_how_far_they_go():
    ax = plot.trajectories(FAR, X, Y, ax=axes())
    reach = X + 100 * (X[:, :1] - X[:, 1:] + 10)
    assert f"to {round(reach[:, 0].max(), -1):g}." in words_on(ax)[0] and np.ptp(ax.get_xlim()) < 10
    assert words_on(ax)[1:] == ["label 0", "label 1", "start", "end"]
    paths = ax.collections[0].get_segments()
    steps = np.array([np.diff(ax.transData.transform(path[:2]), axis=0)[0] for path in paths])
    assert_allclose(steps[:, 1] / steps[:, 0], steps[0, 1] / steps[0, 0])
    whole = plot.trajectories(FAR, X, Y, whole=True, ax=axes())
    whole.autoscale_view()
    assert whole.get_xlim()[1] > reach[:, 0].max() and not words_on(whole)[0]


def test_a_spread_of_rounding_errors_sets_no_scale():
    there_and_back = reluode.Control.neurons([[0, 1], [0, -1]], [[1, 0]] * 2, [10, 10], [1, 1])
    ax = plot.trajectories(there_and_back, np.c_[X[:, 0], 1e-16 * X[:, 1]], ax=axes())
    assert ax.get_ylim()[1] > 10 + X[:, 0].max() and not words_on(ax)[0]


def test_snapshots_hold_the_states_and_skip_the_inside_of_a_run():
    # The first three shears share a normal, so they are one run.
    w, a = [[1, 0], [-3, 0], [1, 0], [0, 2]], [[0, 1]] * 3 + [[1, 0]]
    control = reluode.Control.neurons(w, a, [1, 0, -1, 0], np.ones(4))
    row = plot.snapshots(control, X, ax=plot.panels(3)[1])
    assert [ax.get_title() for ax in row] == ["Start", "After 3 of 4 layers", "After 4 of 4 layers"]
    p = X[:, 0] + np.maximum(X[:, 1:] + [1, 0, -1], 0) @ [1, -3, 1]
    clouds = X, np.c_[p, X[:, 1]], np.c_[p, X[:, 1] + 2 * np.maximum(p, 0)]
    for ax, cloud in zip(row, clouds, strict=True):
        assert_allclose(ax.collections[0].get_offsets(), cloud, atol=1e-12)
    for layers in ([5], [-1], [0.5], [], 2, [0, 1]):
        with pytest.raises(reluode.ReluodeError, match="layers|snapshots"):
            plot.snapshots(control, X, layers=layers, ax=[axes()])


def test_an_animation_follows_a_cloud_that_goes_far(tmp_path):
    ax = plot.animate(FAR, X, times=[0, 1], out=tmp_path / "far.gif")
    reach = X[:, 0] + 100 * (X[:, 0] - X[:, 1] + 10)
    low, high = ax.get_xlim()
    assert 500 < low < reach.min() and reach.max() < high and "follow" in words_on(ax)[0]


def test_the_legend_is_off_the_axes_and_the_boxes_are_off_each_other():
    x = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    ax = plot.robustness(SHEAR, x, ax=axes())
    ax.figure.draw_without_rendering()
    key = ax.get_legend().get_window_extent()
    assert 0 <= key.y0 < key.y1 < ax.xaxis.label.get_window_extent().y0
    boxes = [path.get_extents() for path in ax.collections[-1].get_paths()]
    assert len(boxes) == 12 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_a_picture_of_the_control_needs_no_table(tmp_path):
    reluode.save(tmp_path / "c.npz", SHEAR)
    words = ("plot", tmp_path / "c.npz", "--out", tmp_path / "figure.png")
    assert "needs a table" in cli(*words).stderr
    cli_json(*words, "--kind", "control")
    assert np.asarray(Image.open(tmp_path / "figure.png")).std() > 10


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


# One layer turns this spin 30 times about the z axis.
SPIN = reluode.systems.spins(60 * np.pi, 1, (1, 0, 0))
PRECESSION = reluode.Control.affine(reluode.systems.bloch(), [[0.0, 0.0]])


def test_paths_follow_their_arcs_within_a_layer():
    ax = plot.trajectories(PRECESSION, SPIN, axes=("y", 0), ax=axes())
    (path,) = ax.collections[0].get_segments()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("y", "x")
    assert_allclose(np.linalg.norm((path[1:] + path[:-1]) / 2, axis=1), 1, atol=2e-3)

    figure, (flat,) = plot.panels()
    ax = plot.trajectories(PRECESSION, SPIN, axes=("time", "x", "y"), targets=SPIN, ax=flat)
    t, x, y = np.asarray(ax.collections[0]._segments3d[0]).T
    assert figure.axes == [ax] and ax.get_zlabel() == "y" and ax.get_zlim()[0] <= y.min()
    assert_allclose(x + 1j * y, np.exp(60j * np.pi * t), atol=1e-7)


def test_each_input_has_a_step_curve_and_its_bounds():
    control = reluode.Control.affine(reluode.systems.unicycle(), [[1, 0], [-2, 0]], [1, 2]).pad(4)
    ax = plot.control_over_time(control, bounds=([-2, -np.inf], 3), ax=axes())
    assert ax.lines[0].get_xydata().tolist() == [[0, 1], [1, -2], [3, -2]]
    assert [line.get_ydata()[0] for line in ax.lines[1:]] == [0, -2, 3]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["v", "ω", "bounds"]
    for bounds in ((1, 0), ([1, 2, 3], 4), 5):
        with pytest.raises(reluode.ReluodeError, match="bound"):
            plot.control_over_time(control, bounds=bounds, ax=axes())


@pytest.mark.parametrize("view", [(0,), (0, 0), (0, 5), (0, -1), (0, "w"), (0, 1, 2, 3), 2, "xy"])
def test_bad_axes_are_refused(view):
    with pytest.raises(reluode.ReluodeError, match="ax[ie]s must be"):
        plot.trajectories(PRECESSION, SPIN, axes=view, ax=axes())


@pytest.mark.slow
def test_the_command_takes_axes_targets_and_bounds(tmp_path):
    reluode.save(tmp_path / "c.npz", PRECESSION), np.save(table := tmp_path / "t.npy", SPIN)
    words = ("plot", tmp_path / "c.npz", table, "--out", out := tmp_path / "figure.png")
    pictures = set()
    for extra in ([], ["--axes", "1,y,3"], ["--targets", table], ["--bounds", -1, 1]):
        cli_json(*words, *extra)
        pictures.add(out.read_bytes())
    assert len(pictures) == 4
    assert "from 1 to 5" in cli(*words, "--axes", "0,1").stderr
    assert "trajectories" in cli(*words, "--axes", "1,2", "--kind", "control").stderr
    plot.animate(PRECESSION, SPIN, axes=(0, 1, 2), frames=3, out=tmp_path / "figure.gif")
    assert Image.open(tmp_path / "figure.gif").n_frames == 3
