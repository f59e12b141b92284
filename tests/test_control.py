import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import precise, random_control, replay

from reluode import Control, Diffrax, ReluodeError, classify, datasets, flow

X = np.random.default_rng(0).normal(size=(9, 2))
seeds = st.integers(0, 10**6)


def test_counts_and_costs():
    w = [[3.0, 4], [3, 4], [9, 9], [0, 0], [0, 0], [0, 1]]
    control = Control.neurons(w, np.ones((6, 2)), [0, 0, 0, 1, 2, 0], [1, 2, 0, 1, 1, 4])
    for get in (lambda f: f(control), lambda f: jax.jit(f)(control)):
        figures = get(lambda c: (c.layers, c.switches, c.sup_cost, c.l1_cost, c.l2_cost, c.horizon))
        assert figures == (5, 2, 5, 19, 79, 9)
    pruned = control.prune()
    assert pruned.durations.tolist() == [3, 4]
    assert_allclose(flow(pruned, X / 100), replay(control, X / 100), rtol=1e-12)
    assert control.prune(100).l1_cost == 0
    assert control.replace(scheme="euler").prune().layers == 3


def test_costs_have_finite_gradients_at_rest():
    rest = Control.neurons(np.zeros((3, 2)), np.ones((3, 2)), np.zeros(3))
    gradient = jax.grad(lambda c: c.sup_cost + c.l1_cost + c.l2_cost)(rest)
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(gradient))


@given(seeds)
def test_algebra(seed):
    first, second = random_control(seed), random_control(seed + 1)
    y = replay(first, X)
    assert_allclose(flow(first.concatenate(second), X), replay(second, y), atol=1e-11)
    assert_allclose(flow(first.reverse(), y), X, atol=1e-11)
    for same in (first.rescale(7.3), first.refine(3), first.pad(6, 2), first.regroup(2)):
        assert_allclose(flow(same, X), y, atol=1e-11)
    slow = first.rescale(3 * first.horizon)
    assert_allclose(
        [slow.sup_cost, slow.l1_cost, slow.l2_cost],
        [first.sup_cost / 3, first.l1_cost, first.l2_cost / 3],
    )
    assert first.refine(3).switches == first.switches == 3


def test_concatenation_widens_and_checks():
    narrow, wide = random_control(0), random_control(1, width=3)
    assert_allclose(flow(narrow.concatenate(wide), X), flow(wide, replay(narrow, X)), atol=1e-7)
    for other in (random_control(0, d=3), random_control(0, activation="tanh")):
        with pytest.raises(ReluodeError, match="one field, scheme and dimension"):
            narrow.concatenate(other)


@pytest.mark.parametrize("options", [{}, {"scheme": "euler"}, {"activation": "tanh"}])
def test_padding_changes_no_value_gradient_or_count(options):
    control = random_control(2, **options)
    padded = control.pad(7)
    both = [
        jax.value_and_grad(lambda c: (flow(c, X) ** 2).sum() + c.l1_cost)(c)
        for c in (control, padded)
    ]
    assert_allclose(both[0][0], both[1][0], rtol=1e-14)
    jax.tree.map(lambda g, h: assert_allclose(g, h[:4], rtol=1e-12), both[0][1], both[1][1])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(both[1][1]))
    assert (padded.layers, padded.switches) == (4, 3)


def test_regroup_joins_exactly_the_commuting_neighbours():
    e = np.eye(3)
    control = Control.neurons(e[[0, 0, 0, 1]], e[[1, 2, 1, 0]], [0.1, 0.2, 0.3, 0.4], [1, 2, 3, 4])
    grouped, x = control.regroup(4), np.random.default_rng(1).normal(size=(20, 3))
    assert (grouped.layers, grouped.horizon) == (2, 10)
    assert_allclose(flow(grouped, x, Diffrax()), replay(control, x), atol=1e-7)
    with pytest.raises(ReluodeError, match="do not commute"):
        random_control(0, width=2).regroup(1)


def test_oblique_shears_stay_exactly_orthogonal():
    x, y = datasets.cloud()
    control = classify(x, y, "shear", angle=60).control.regroup(3).rescale(0.37)
    assert control.layers == 24
    assert_allclose(precise(control, x)[:, 0].astype(float), y + 0.5, atol=1e-5)


def test_batched_counts():
    batch = jax.tree.map(lambda *v: jnp.stack(v), random_control(0), random_control(1)[:2].pad(4))
    assert (batch.layers.tolist(), batch.switches.tolist()) == ([4, 2], [3, 1])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Control.neurons(np.ones((2, 2)), np.ones((2, 3)), np.ones(2)), "shape"),
        (lambda: Control.neurons([[1, 0]], [[0, 1]], [0], [-1]), "negative"),
        (lambda: Control.neurons([[1, 0]], [[0, 1]], [0], [1, 2]), "1 durations"),
        (lambda: Control.neurons([[np.nan, 0]], [[0, 1]], [0]), "w is not finite"),
        (lambda: random_control(0, activation="rlu"), "relu, tanh"),
        (lambda: random_control(0).rescale(0), "horizon"),
        (lambda: random_control(0).pad(2), "at least 4"),
        (lambda: random_control(0).refine(10**9), "limit"),
        (lambda: random_control(0, scheme="euler").reverse(), "does not invert"),
    ],
)
def test_refusals(build, cause):
    with pytest.raises(ReluodeError, match=cause):
        build()
