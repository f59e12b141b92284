from concurrent.futures import ThreadPoolExecutor

import flint
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import precise, random_control

from reluode import Ball, Classifier, Control, ReluodeError, certify, classify, datasets, flow

X = np.random.default_rng(0).normal(size=(10, 2))
Y = np.arange(10) % 2


@pytest.mark.parametrize("max_bits", [12, 30, 8192])
@pytest.mark.parametrize("seed", range(4))
def test_boxes_contain_the_true_flow_at_any_precision(seed, max_bits):
    control = random_control(seed, layers=6).concatenate(classify(X, Y, "shear", angle=30).control)
    proof, truth = certify(control, X, Y, max_bits=max_bits), precise(control, X)
    assert ((proof.lower <= truth) & (truth <= proof.upper)).all()
    if max_bits > 100:
        assert_allclose(proof.lower, proof.upper, rtol=1e-14)


def test_names_wrong_and_doubtful_points():
    x, y = datasets.cloud()
    result = classify(x, y, "shear", knots="midpoint", angle=60)
    assert certify(result, x, y).margin == pytest.approx(0.5, abs=1e-9)
    flipped = np.where(np.isin(np.arange(72), [3, 40]), 1 - y, y)
    proof = certify(result, x, flipped)
    assert (proof.proved, proof.wrong, proof.in_doubt) == (False, (3, 40), ())
    coarse = certify(result, x, y, max_bits=12)
    assert coarse.in_doubt and not coarse.wrong and not coarse.proved
    rest = Control.neurons([[0, 0]], [[0, 0]], [0])
    assert certify(rest, [[0, 0], [1, 0]], [0, 1]).in_doubt == (1,)


def test_catches_shears_that_only_look_orthogonal():
    x, y = datasets.two_gaussians(jax.random.key(0), 300, deviation=2)
    x, y, phi = np.asarray(x), np.asarray(y), np.pi / 3
    a, u = np.array([np.sin(phi), np.cos(phi)]), np.array([np.cos(phi), -np.sin(phi)])
    order = np.argsort(x @ a)
    h, goals = (x @ a)[order], ((y + 0.5 - x[:, 0]) / u[0])[order]
    knots = np.append(h[0] - 1, (h[1:] + h[:-1]) / 2)
    v = np.linalg.solve(np.maximum(h[:, None] - knots, 0), goals)
    control = Control.neurons(np.outer(v, u), np.tile(a, (300, 1)), -knots, 1.0)
    top = order[-4:]  # true shears along an axis land these within 1e-9
    proof, truth = certify(control, x[top], np.arange(4) % 2), precise(control, x[top])
    assert ((proof.lower <= truth) & (truth <= proof.upper)).all()
    assert np.abs(proof.lower[:, 0] - y[top] - 0.5).max() > 1e-7


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "softplus"])
def test_resnets(activation):
    control = random_control(1, width=3, activation=activation, scheme="euler")
    proof, final = certify(control, X, Y), np.asarray(flow(control, X))
    assert_allclose(proof.lower, final, atol=1e-13)
    assert proof.wrong == tuple(np.flatnonzero((final[:, 0] > 1) != Y))


def test_refusals():
    with pytest.raises(ReluodeError, match="do not commute"):
        certify(random_control(0, width=2), X, Y)
    with pytest.raises(ReluodeError, match="row 1: the label 7"):
        certify(classify(X, Y), X, 7 * Y)


def test_a_bare_control_reads_labels_as_class_numbers():
    x, y = datasets.cloud()
    control = classify(x, y).control
    lie = certify(control, x[y == 0], np.ones(38))
    assert not lie.proved and not lie.ok and len(lie.wrong) == 38
    assert certify(control, x[y == 1], np.ones(34)).proved
    for labels in (2 * y - 1, np.where(y, "a", "b")):
        with pytest.raises(ReluodeError, match=r"Classifier\(control, labels\)"):
            certify(control, x, labels)


@pytest.mark.parametrize("seed", range(6))
def test_planted_wrong_labels_are_never_proved(seed):
    rng = np.random.default_rng(seed)
    y = np.arange(10) % 3
    model, rows = classify(X, y), rng.permutation(10)[: rng.integers(1, 10)]
    lies = y[rows].copy()
    lies[0] = (lies[0] + rng.integers(1, 3)) % 3
    assert certify(model, X[rows], lies).wrong == (0,)


def test_a_point_that_blows_up_is_not_proved():
    rising = Control.neurons([[1.0]], [[1.0]], [0.0], activation="relu^2")
    assert certify(rising, [[0.9], [2.0]], [1, 1]).in_doubt == (1,)


def test_overlapping_regions_prove_only_the_predicted_label():
    rest = Control.neurons([[0, 0]], [[0, 0]], [0])
    model = Classifier(rest, (0, 1), regions=(Ball([0, 0], 2), Ball([1, 0], 2)))
    assert model.predict([[0.9, 0]]) == [1] and certify(model, [[0.9, 0]], [1]).proved
    assert certify(model, [[0.9, 0]], [0]).wrong == (0,)


def test_threads_leave_flints_precision_alone():
    before, control = flint.ctx.prec, random_control(0, layers=30)
    with ThreadPoolExecutor(8) as pool:
        proofs = list(pool.map(lambda bits: certify(control, X, Y, max_bits=bits), [30, 900] * 16))
    assert flint.ctx.prec == before
    assert all((proof.lower == proofs[k % 2].lower).all() for k, proof in enumerate(proofs))


def test_no_proof_is_about_a_rounded_integer():
    control = Control.neurons([[2.0, 0]], [[0, 1.0]], [-(2.0**53)])
    assert certify(control, np.array([[0, 2**53]]), [0]).proved
    with pytest.raises(ReluodeError, match="row 0: float64 cannot hold"):
        certify(control, np.array([[0, 2**53 + 1]]), [0])
