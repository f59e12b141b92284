import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import precise, random_control, replay

from reluode import (
    Control,
    Diffrax,
    Objective,
    ReluodeError,
    adjoint_grad,
    classify,
    datasets,
    five_fields,
    flow,
    polynomial_fields,
    random_neural_fields,
)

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


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_costs_in_any_units(unit):
    control = Control.neurons([[3 * unit, 4 * unit]], [[0, 0]], [1])
    assert_allclose([control.l1_cost, control.prune().sup_cost], 5 * unit, rtol=1e-15)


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


@pytest.mark.slow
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


@pytest.mark.parametrize("index", [1, np.int64(1), np.array(1), jnp.int32(1), [1], -3], ids=repr)
def test_one_layer_keeps_its_axis(index):
    control = random_control(0)
    assert (control[index].w == control.w[1:2]).all() and control[index].durations.shape == (1,)


@given(seeds)
def test_a_negative_duration_runs_its_layer_backwards(seed):
    control = random_control(seed).concatenate(random_control(seed)[-1])
    signs = np.random.default_rng(seed).choice([-1, 1], 5)
    negative = control.replace(durations=control.durations * signs)
    twin = control.replace(params=control.params | {"w": control.w * signs[:, None, None]})
    for name in ("layers", "switches", "horizon", "sup_cost", "l1_cost", "l2_cost"):
        assert getattr(negative, name) == pytest.approx(getattr(twin, name)), name
    for same in (negative, negative.prune(), negative.rescale(2), negative.regroup(1)):
        assert_allclose(replay(same, X), replay(twin, X), atol=1e-11)
    objective = Objective(running=0.3, l2=0.1)
    ours, theirs = (adjoint_grad(c, X, X[:, 0] > 0, objective) for c in (negative, twin))
    assert_allclose(ours[0], theirs[0], rtol=1e-12)
    assert_allclose(ours[1].durations * signs, theirs[1].durations, atol=1e-12)


def test_random_controls_vmap_and_hold_their_durations():
    keys = jax.random.split(jax.random.key(0), 3)
    batch = jax.vmap(lambda key: Control.random(key, 4, 5, 2, activation="tanh"))(keys)
    control = Control.random(keys[1], 4, 5, 2, activation="tanh")
    assert_allclose(batch.a[1], control.a)
    assert batch.layers.tolist() == [4] * 3 and not np.allclose(batch.a[0], batch.a[1])
    for held in (control, control[1:].pad(5).refine(2), control.free_durations().hold_durations()):
        decayed = jax.tree.map(lambda v: 0.9 * v, held)
        assert (decayed.durations == held.durations).all() and not (decayed.a == held.a).all()
    gradient = jax.grad(lambda c: flow(c, X).sum())(control.free_durations())
    assert np.abs(gradient.durations).min() > 0


def test_five_fields_are_equal_however_they_were_made():
    written = polynomial_fields(["x2, 0", "0, x1", "0, 1", "x2^2, 0", "x1*x2, x2^2"])
    for same in (five_fields(m=2), five_fields(np.int64(2), None), written):
        assert same == five_fields(2) and hash(same) == hash(five_fields(2))
    assert five_fields(2) != five_fields(2, 3.0) == five_fields(2, cutoff=3)


def test_controls_of_every_field_pickle():
    families = five_fields(2), five_fields(2, 3.0), random_neural_fields(0, 2, 5)
    controls = [Control.affine(fields, np.eye(5) / 9, scheme="euler") for fields in families]
    controls += [random_control(0, activation=name, scheme="euler") for name in ("relu^3", "tanh")]
    for control in controls:
        copy = pickle.loads(pickle.dumps(control))
        assert copy.field == control.field and (flow(copy, X) == flow(control, X)).all()


def test_coefficients_count_as_written():
    ((((_, coefficient),),),) = (
        v.components for v in polynomial_fields(["0.10000000000000000001*x"])
    )
    assert coefficient == Fraction(10**19 + 1, 10**20)
