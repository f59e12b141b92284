import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import random_control

from reluode import (
    Ball,
    Classifier,
    Control,
    Transport,
    check_flow,
    five_fields,
    flow,
    polynomial_fields,
)
from reluode.training.flow_check import measure_flow

X = np.array([[-1.0, 0.5], [0.5, 1], [2, 2]])


def growth(rate, axis=0, **options):
    """x′ = rate·x in one coordinate, where that is positive."""
    normal = np.eye(2)[[axis]]
    return Control.neurons(rate * normal, normal, [0], **{"scheme": "euler"} | options)


def test_folds_and_flips_are_counted():
    mirror = check_flow(growth(-3.0), X)  # One step takes x¹ to −2x¹.
    assert (mirror.points, mirror.folds, mirror.flips, mirror.ok) == (3, 2, 0, False)
    longer = check_flow(growth(0.9), X)  # One step multiplies by 1.9, and the flow by 2.46.
    assert (longer.points, longer.folds, longer.flips, longer.ok) == (3, 0, 1, False)
    assert check_flow(growth(0.9).refine(50), X).is_flow is True


@pytest.mark.parametrize("units", [(1, 1), (1e9, 1), (1, 1e-12), (1e-12, 1e12)])
def test_outputs_that_drift_without_a_fold_or_a_flip_are_no_flow(units):
    check = check_flow(growth(3.0, axis=1), X * units)
    assert (check.folds, check.flips, check.is_flow) == (0, 0, False)
    assert check.drift == pytest.approx(2 * units[1] * ((1 + 3 / 16) ** 16 - 4))
    assert check_flow(growth(0.01, axis=1), X * units).is_flow


def test_an_outlier_or_a_single_point_hides_no_drift():
    far = np.c_[np.zeros(9), [-1e9, *range(1, 9)]]
    assert not check_flow(growth(1.0, axis=1), far).is_flow
    assert not check_flow(growth(1.0, axis=1), X[:1]).is_flow
    assert check_flow(growth(0.01, axis=1), X[:1]).is_flow


def test_an_ode_is_really_checked():
    # Under x′ = x², the point x is infinite at time 1/x.
    blown = check_flow(growth(1.0, activation="relu^2", scheme="ode"), X)
    assert (blown.failures, blown.is_flow) == (1, False) and "ODE" in blown.checked
    assert check_flow(growth(0.4, activation="relu^2", scheme="ode"), X).is_flow
    pole = Control.affine(five_fields(2), [[0, 0, 0, 0, 1.5]])
    assert check_flow(pole, X).failures == 2
    unsolved = Control.affine(polynomial_fields(["x1^2, 0"]), [[1.0]])
    assert check_flow(unsolved, X).failures == 1


def test_a_model_brings_its_readout():
    control = growth(0.1, axis=1)  # The last point ends at 2.2, and at 2.21 when refined.
    regions = (Ball([2, 1.205], 1), Ball([2, 3.205], 1))
    assert check_flow(Classifier(control, ("a", "b"), regions=regions), X).flips == 1
    assert check_flow(Classifier(control, ("a", "b")), X).is_flow
    near_an_edge = X * [1.818, 1]
    assert check_flow(growth(0.1), near_an_edge).flips == 1
    assert check_flow(Transport(growth(0.1)), near_an_edge).is_flow
    assert not check_flow(Transport(control, gain=10.0), X).is_flow


def test_a_batch_is_judged_as_its_members_are_and_as_a_finer_scheme_would():
    control = random_control(0, width=3, activation="tanh", scheme="euler")
    members = [
        control.replace(params={**control.params, "w": size * control.w})
        for size in np.geomspace(0.01, 10, 8)
    ]
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    verdicts = jax.jit(jax.vmap(lambda c: measure_flow(c, X, 1)))(batch).is_flow.tolist()
    assert verdicts == [check_flow(member, X, 1).is_flow for member in members]
    assert verdicts[0] and not verdicts[-1]
    for member, verdict in zip(members, verdicts, strict=True):
        ends = flow(member, X)
        error = (np.abs(ends - flow(member.refine(256), X)) / np.ptp(ends, axis=0)).max()
        assert error < 0.02 if verdict else error > 0.004


def test_the_result_pickles():
    check = pickle.loads(pickle.dumps(check_flow(growth(-3.0), X)))
    assert (check.folds, check.ok, jax.jit(lambda c: c.folds)(check)) == (2, False, 2)
