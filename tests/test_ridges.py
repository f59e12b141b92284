"""Chains of ridge maps must give what the layers give one by one, however they are reached."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from reluode import (
    Control,
    Density,
    ReluodeError,
    Transport,
    fit_density,
    flow,
    flow_and_log_det,
    load,
    save,
)
from reluode.ridges import carried, long_runs, stages, writing

X = np.random.default_rng(0).normal(size=(256, 2)) * 2
ARMS = ("outward", "inward", "shears", "pair", "inward pair", "unordered")


def arm(rng, kind, n):
    """The rows (w, a, b) of n neurons with one normal, or of a pair with opposite normals."""
    a = rng.normal(size=2) if rng.random() < 0.6 else 3 * rng.choice([-1, 1]) * np.eye(2)[n % 2]
    w, sides = rng.normal(size=(n, 2)), np.ones(n)
    thresholds = np.sort(rng.normal(size=n).round(1))  # Some of them are ties.
    if "pair" in kind:
        sides[: n // 2] = -1
        thresholds[: n // 2] = -thresholds[: n // 2][::-1]
    if kind == "shears":
        w = np.outer(2.0 ** rng.integers(-2, 2, n) * rng.choice([-1, 1], n), [a[1], -a[0]])
    rows = np.c_[w, np.outer(sides, a), -thresholds]
    if kind in ("shears", "unordered"):
        return rng.permutation(rows)
    return rows[::-1] if "inward" in kind else rows


def in_runs(seed, lengths=(20, 1, 27), kinds=ARMS[:5]):
    rng = np.random.default_rng(seed)
    rows = np.vstack([arm(rng, rng.choice(kinds), n) for n in lengths])
    return Control.neurons(rows[:, :2], rows[:, 2:4], rows[:, 4], rng.uniform(0, 0.3, len(rows)))


def long(seed):
    """A control that is long enough for a model to carry its chain."""
    control = in_runs(seed, (120, 1, 167))
    return control.replace(durations=control.durations / 8)


def one_by_one(control, x):
    log_det = np.zeros(len(x))
    arrays = (np.asarray(v)[:, 0] for v in (control.w, control.a, control.b))
    for w, a, b, t in zip(*arrays, np.asarray(control.durations), strict=True):
        s, c = x @ a + b, a @ w
        x = x + np.outer(np.maximum(s, 0), w) * (np.expm1(c * t) / c if c else t)
        log_det += c * t * (s > 0)
    return x, log_det


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, rtol=1e-11, atol=1e-11)


def scaling(factor, repeats, order=np.repeat):
    """x ↦ factor^repeats · x on the line, by neurons on both sides of 0."""
    a = order([1.0, -1.0], repeats)[:, None]
    return Control.neurons(np.log(factor) * a, a, np.zeros(2 * repeats), 1.0)


@pytest.mark.parametrize("seed", range(40))
def test_neurons_are_read_inverted_and_written_back(seed):
    control = in_runs(seed, (9, 1, 12, 2, 7), ARMS)
    chain, (ends, log_det) = long_runs.read(control).chain(), one_by_one(control, X)
    assert_same(chain(X.T), (ends.T, log_det))
    assert_same(chain.inverse()(ends.T), (X.T, -log_det))
    steps, offset = writing.stages_of(chain, np.zeros(2))
    written = stages.control_of([*steps, stages.translation(-offset)], 1, 1.0)
    assert_same(one_by_one(written, X), (ends, log_det))


@pytest.mark.parametrize("kind", ARMS[:5])
def test_an_ordered_run_is_one_map(kind):
    control = in_runs(0, (30,), [kind])
    assert len(long_runs.chain_of(control).sizes) == 1
    assert_same(flow_and_log_det(control, X), one_by_one(control, X))


@pytest.mark.slow
def test_traced_controls_with_padding_long_runs_or_no_runs():
    function = jax.jit(flow_and_log_det)
    controls = [in_runs(seed, (40, 1, 9, 30)).pad(90) for seed in range(20)]
    controls += [in_runs(1, (1,) * 80).pad(90)]
    assert [long_runs.chain_of(c) is None for c in controls[-2:]] == [False, True]
    for control in controls:
        assert_same(function(control, X), one_by_one(control, X))
    batch = jax.tree.map(lambda *parts: jnp.stack(parts), *controls[-3:])
    ends = jax.vmap(flow, (0, None))(batch, X)
    assert_same(ends, [one_by_one(control, X)[0] for control in controls[-3:]])


def test_a_model_that_is_an_argument_of_jit_follows_its_own_chain():
    """Another chain is sealed in on purpose, so that the result shows which of the two was used."""
    model, chain = Transport(long(0)), long_runs.chain_of(long(1))
    other = Transport(model.control)
    other._carrier.carried = carried.Carried(chain, carried._checksum(model.control, chain))
    transform = jax.jit(lambda model, x: model.transform(x))
    assert_same([transform(model, X)], one_by_one(model.control, X)[:1])
    assert_same([transform(other, X)], one_by_one(long(1), X)[:1])


def test_a_known_model_keeps_its_chain_under_transformations():
    density = Density(long(0))
    mapped = jax.jit(jax.vmap(density.log_prob))
    assert_allclose(mapped(X), density.log_prob(X), rtol=1e-12)
    sample = jax.jit(lambda key: density.sample(key, len(X)))
    assert_allclose(sample(3), density.sample(3, len(X)), rtol=1e-12)
    for program in (mapped.lower(X).as_text(), sample.lower(3).as_text()):
        assert "tensor<288x1x2xf64>" not in program  # That is the shape of the layers' w.


def test_saved_and_pickled_models_carry_a_chain_again(tmp_path):
    model = Density(long(0))
    save(tmp_path / "model.npz", model)
    for copy in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert copy._carried.belongs_to(copy.control)
        assert_array_equal(copy.log_prob(X), model.log_prob(X))


def in_place(model):
    model = jax.tree.map(np.array, model)
    model.control.w[5] += 1
    return model


EDITS = {
    "in place": in_place,
    "one leaf": lambda m: eqx.tree_at(lambda m: m.control.params["w"], m, -m.control.w),
    "durations": lambda m: eqx.tree_at(lambda m: m.control.free, m, m.control.free[::-1]),
    "every leaf": lambda m: jax.tree.map(lambda v: 0.9 * v, m),
    "replace": lambda m: m.replace(control=m.control.reverse()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_leaves_no_stale_chain(edit):
    model = EDITS[edit](Density(long(0)))
    ends, log_det = one_by_one(model.control, X)
    assert np.abs(ends - one_by_one(long(0), X)[0]).max() > 0.01
    assert_same([model.transform(X), flow(model, X)], [ends, ends])
    assert_allclose(model.log_prob(X), stats.norm.logpdf(ends).sum(1) + log_det, rtol=1e-11)
    assert_same(
        [model.transform(model.sample(0, 9))], [jax.random.normal(jax.random.key(0), (9, 2))]
    )


@pytest.mark.slow
def test_a_model_trains_through_its_neurons():
    def loss(model):
        return -model.log_prob(X).mean()

    optimiser = optax.adamw(1e-3)

    def step(state, _):
        model, moments = state
        value, gradient = jax.value_and_grad(loss)(model)
        updates, moments = optimiser.update(gradient, moments, model)
        return (optax.apply_updates(model, updates), moments), value

    control = long(0)
    expected = jax.grad(lambda control: loss(Density(control)))(control)
    assert_same(*map(jax.tree.leaves, (jax.grad(loss)(Density(control)).control, expected)))
    model = Density(control)
    (model, _), values = jax.lax.scan(step, (model, optimiser.init(model)), length=5)
    ends, log_det = one_by_one(model.control, X)
    assert loss(model) == pytest.approx(-(stats.norm.logpdf(ends).sum(1) + log_det).mean())
    assert jax.jit(loss)(model) == pytest.approx(loss(model))
    assert loss(model) < values[0]


@pytest.mark.slow
def test_samples_and_scores_of_a_model_that_is_an_argument():
    model = Density(long(2))
    for call in (lambda m: m.sample(0, 50), lambda m: m.score(X), lambda m: m.log_prob(X[0])):
        assert_same([jax.jit(call)(model)], [call(model)])


@pytest.mark.parametrize("rates", [[2.0] * 20, [2.0] * 20 + [-2.0] * 20, [-2.0] * 20])
def test_an_oblique_stretch_leaves_the_other_coordinates_alone(rates):
    n, x = len(rates), np.abs(X)
    control = Control.neurons(np.outer(rates, [0, 1]), np.ones((n, 2)), np.zeros(n), 1.0)
    expected = np.exp(sum(rates)) * x.sum(1) - x[:, 0]
    for ends in (flow(control, x), Transport(control).transform(x)):
        assert_array_equal(ends[:, 0], x[:, 0])
        assert_same([ends[:, 1]], [expected])


def test_a_changed_chain_is_not_followed():
    model = Transport(long(0))
    clipped = jax.tree.map(lambda v: v.clip(-20, 20), model)
    assert_array_equal(clipped.control.w, model.control.w)
    assert_same([clipped.transform(X)], one_by_one(model.control, X)[:1])
    assert jax.eval_shape(lambda: model).replace(columns=["u", "v"]).columns == ("u", "v")


@pytest.mark.parametrize("a", [[1.0], [0.0, -3.0]])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_stretch_that_is_undone_keeps_its_digits(a, sign):
    """The slope rises to e⁴⁰, or falls to its inverse, and comes back to 1."""
    a, rates = np.array(a), sign * np.repeat([2.0, -2.0], 20)
    control = Control.neurons(np.outer(rates, a / (a @ a)), np.tile(a, (40, 1)), np.zeros(40), 1.0)
    x = X[:, : len(a)]
    chain = long_runs.chain_of(control)
    ends = flow(control, x), Transport(control).transform(x), chain.inverse()(x.T)[0].T
    assert_same(ends, [x] * 3)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.gamma(0.1, size=2000),
        lambda rng: rng.beta(0.05, 1, size=2000),
        lambda rng: rng.lognormal(0, 8, size=2000),
    ],
)
def test_a_spiky_density_is_its_layers(draw):
    x = draw(np.random.default_rng(0))[:, None]
    model = fit_density(x)
    assert_allclose(model.transform(x), one_by_one(model.control, x)[0], atol=1e-9)


def test_shears_have_the_derivative_of_their_layers_on_a_knot():
    w, a = np.tile([0.0, 1], (20, 1)), np.tile([-1.0, 0], (20, 1))
    control = Control.neurons(w, a, -np.arange(20.0), 1.0)
    assert jax.jacfwd(lambda x: flow(control, x))(jnp.array([-3.0, 0]))[1, 0] == -3


def test_a_far_hyperplane_costs_no_digits():
    """Each neuron is nearly a translation, and its threshold lies 10⁹ away."""
    control = Control.neurons(np.ones((20, 1)), np.full((20, 1), 1e-9), np.ones(20), 0.05)
    x = X[:, :1]
    assert_same([flow(control, x), Transport(control).transform(x)], one_by_one(control, x)[:1] * 2)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_far_knot_costs_the_near_ones_no_digits(reverse):
    w, b = np.r_[1e-9, np.full(19, 0.1)], np.r_[1e9, np.linspace(2, -2, 19) / 3]
    control, x = Control.neurons(w[:, None], np.ones((20, 1)), b, 1.0), X[:, :1]
    control = control.reverse() if reverse else control
    assert_same(flow_and_log_det(control, x), one_by_one(control, x))


@pytest.mark.parametrize("rate", [-720.0, -5000.0])
def test_a_contraction_beyond_the_floats_ends_on_its_hyperplane(rate):
    w, x = [[rate, 0], [-0.5, 0.1]], np.abs(X) + 1
    control = Control.neurons(w, [[1.0, 0], [1, 0]], [-1.0, 1], 1.0)
    assert_same([Transport(control).transform(x)], one_by_one(control, x)[:1])


@pytest.mark.parametrize("rate", [-40.0, 40.0, -2000.0, 2000.0])
def test_points_that_stay_are_not_reached_by_an_overflow(rate):
    control = Control.neurons(np.full((40, 1), rate), np.ones((40, 1)), -np.arange(40.0), 1.0)
    x = -np.abs(X[:, :1])
    assert_array_equal(flow(control, x), x)
    assert_array_equal(Transport(control).transform(x), x)


@pytest.mark.parametrize(("factor", "repeats"), [(2.0**-4, 16), (2.0**4, 16), (0.5, 1)])
@pytest.mark.parametrize("order", [np.repeat, np.tile])
def test_a_normal_law_in_any_units_and_on_the_hyperplane(factor, repeats, order):
    density, scale = Density(scaling(factor, repeats, order)), factor**-repeats
    x = scale * np.array([-2, 0, 0.5])
    assert_allclose(density.log_prob(x), stats.norm.logpdf(x, scale=scale), rtol=1e-12)
    assert_allclose(density.score(x)[::2, 0], -x[::2] / scale**2, rtol=1e-12)


@pytest.mark.parametrize("order", [np.repeat, np.tile])
def test_a_strong_contraction_after_other_knots_keeps_its_digits(order):
    bend = Control.neurons([[0.3], [0.2]], [[1.0], [-1.0]], [1.0, 0.7], 1.0)
    control, x = bend.concatenate(scaling(2.0**-4, 15, order)), np.array([[-2], [0.1], [0.5]])
    assert_allclose(flow(control, x), one_by_one(control, x)[0], rtol=1e-12)


def test_a_density_takes_what_other_models_take():
    density = Density(in_runs(0), columns=["u", "v"])
    values, frame = density.log_prob(X), pd.DataFrame(X[:, ::-1], columns=["v", "u"])
    for result in (values, density.transform(frame), density.sample(0, len(X))):
        assert type(result) is np.ndarray
    assert_allclose(density.log_prob(frame), values)
    assert density.log_prob(X[3]).shape == ()
    assert_allclose(density.log_prob(frame.iloc[3]), values[3])
    assert density.sample(0, 0).shape == (0, 2)
    assert density.log_prob([1e308, -1e308]) == density.log_prob([1e200, 0]) == -np.inf
    assert np.isnan(jax.jit(density.log_prob)(jnp.array([np.nan, 0])))


@pytest.mark.parametrize(
    ("control", "cause"),
    [
        (lambda: Control.random(0, 2, 1, 2), "Euler steps can fold"),
        (lambda: Control.random(0, 2, 1, 2, scheme="ode", activation="relu^2"), "blow up"),
        (lambda: X, "takes a Control"),
    ],
)
def test_a_control_that_is_no_flow_has_no_density(control, cause):
    with pytest.raises(ReluodeError, match=cause):
        Density(control())
