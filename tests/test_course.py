"""The course's tables, computed by the library."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import precise

from reluode import Control, Euler, classify, datasets, flow

X, Y = datasets.seven_points()
COURSE = {"method": "shear", "knots": "midpoint", "angle": 0}


def test_seven_points(expected):
    table, result = expected["seven_points"], classify(X, Y, **COURSE)
    assert (X.tolist(), Y.tolist()) == (table["X"], table["y"])
    assert_allclose(-result.control.b[:, 0], table["knots"], rtol=1e-14)
    assert_allclose(result.control.w[:, 0, 0], table["speeds"], rtol=1e-13)
    assert (result.layers, result.switches) == (table["n_layers"], table["switches"])
    assert_allclose(
        [result.sup_cost, result.l1_cost], [table["max_speed"], table["l1_in_time"]], rtol=1e-13
    )
    assert_allclose(result.margin, table["margin"], atol=1e-11)
    assert_allclose(
        result.transform(table["new_points"])[:, 0], table["new_points_final_x1"], rtol=1e-13
    )


def test_horizons(expected):
    for row in expected["seven_points"]["horizon"]:
        built = classify(X, Y, horizon=row["T"], **COURSE).control
        for control in (built, classify(X, Y, **COURSE).control.rescale(row["T"])):
            assert_allclose(
                [control.sup_cost, control.l1_cost],
                [row["max_speed"], row["l1_in_time"]],
                rtol=1e-13,
            )


def test_widths(expected):
    narrow = classify(X, Y, **COURSE).control
    for row in expected["seven_points"]["width"]:
        for control in (
            classify(X, Y, width=row["width"], **COURSE).control,
            narrow.regroup(row["width"]),
        ):
            assert (control.layers, control.switches) == (row["n_layers"], row["switches"])
            # One rounding of displacements that reach 70.
            assert abs(precise(control, X) - precise(narrow, X)).max() <= np.spacing(70.0)


@pytest.mark.parametrize("rate", [-0.9, 0.6])
def test_euler_has_its_closed_form_and_first_order(rate):
    """For s′ = rate·s, n steps give s(1 + rate/n)ⁿ, which misses by s·e^rate·rate²/2n."""
    control, s = Control.neurons([[0, rate]], [[0, 1]], [0]), 1.5
    for n in (200, 2000):
        error = (flow(control, [0, s]) - flow(control, [0, s], Euler(n)))[1]
        assert error == pytest.approx(s * (np.exp(rate) - (1 + rate / n) ** n), rel=1e-7)
        assert error == pytest.approx(s * np.exp(rate) * rate**2 / (2 * n), rel=1 / n)


def test_euler_is_exact_for_a_shear():
    control = Control.neurons([[0.9, 0]], [[0, 1]], [0])
    assert_allclose(flow(control, [0, 1.5], Euler(200)), [0.9 * 1.5, 1.5], rtol=1e-13)


def test_angles(expected):
    """An exactly orthogonal frame turns φ by 1e-12, and close heights magnify that in the costs."""
    x, y = datasets.cloud()
    for row in expected["phi_table"]:
        result = classify(x, y, "shear", knots="midpoint", angle=row["phi_deg"])
        assert (result.layers, result.accuracy(x, y)) == (row["n_layers"], row["train_accuracy"])
        assert result.accuracy(*datasets.cloud("validation")) == row["validation_accuracy"]
        assert_allclose(
            [result.sup_cost, result.l1_cost], [row["max_speed"], row["l1_in_time"]], rtol=1e-7
        )
        for final in (precise(result.control, x), flow(result.control, x)):
            assert abs(final[:, 0] - y - 0.5).max() <= row["landing_error"]
