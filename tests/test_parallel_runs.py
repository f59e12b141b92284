"""Runs of parallel neurons go by tables, which must give what the layers give one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from reluode import Control, ReluodeError, flow, flow_and_log_det
from reluode.fields.neural import parallel
from reluode.flows.tables import by_tables
from reluode.models.density import Density

X = np.random.default_rng(0).normal(size=(1024, 2)) * 2


def in_runs(seed, lengths=(20, 1, 27)):
    """Neurons in no order, with normals ±a in each run and any w."""
    rng, n = np.random.default_rng(seed), sum(lengths)
    a = np.repeat(rng.normal(size=(len(lengths), 2)), lengths, 0) * rng.choice([-1, 1], (n, 1))
    return Control.neurons(rng.normal(size=(n, 2)), a, rng.normal(size=n), rng.uniform(0, 0.3, n))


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


def scaling(factor, repeats):
    """x ↦ factor^repeats · x on the line, by neurons on both sides of 0."""
    a = np.tile([[1.0], [-1.0]], (repeats, 1))
    return Control.neurons(np.log(factor) * a, a, np.zeros(2 * repeats), 1.0)


@pytest.mark.parametrize("seed", range(8))
def test_tables_agree_with_the_layers_and_invert(seed):
    control = in_runs(seed)
    assert by_tables(control) is not None
    ends, log_det = flow_and_log_det(control, X)
    assert_same((ends, log_det), one_by_one(control, X))
    assert_same((flow(control, X), flow(control.reverse(), ends)), (ends, X))


def test_a_known_control_keeps_its_tables_under_transformations():
    density = Density(in_runs(0))
    mapped = jax.jit(jax.vmap(density.log_prob))
    assert_allclose(mapped(X), density.log_prob(X), rtol=1e-12)
    sample = jax.jit(lambda key: density.sample(key, len(X)))
    assert_allclose(sample(3), density.sample(3, len(X)), rtol=1e-12)
    for program in (mapped.lower(X).as_text(), sample.lower(3).as_text()):
        assert "tensor<48x1x2xf64>" not in program  # That is the shape of the layers' w.


@pytest.mark.slow
def test_traced_controls_with_padding_long_runs_or_no_runs():
    lengths = [(150, 1, 9), (1,) * 160]
    function = jax.jit(flow_and_log_det)
    controls = [in_runs(1, each).pad(170) for each in lengths]
    assert [bool(parallel.pay_when_traced(c.params, c.durations)) for c in controls] == [
        True,
        False,
    ]
    for control in controls:
        assert_same(function(control, X), one_by_one(control, X))
    assert_same([jax.jit(flow)(controls[0], X)], one_by_one(controls[0], X)[:1])


def test_an_edit_leaves_no_stale_table():
    control = jax.tree.map(np.array, in_runs(0))
    before = flow(control, X)
    control.w[5] += 1
    assert_same(flow_and_log_det(control, X), one_by_one(control, X))
    assert np.abs(flow(control, X) - before).max() > 0.01


@pytest.mark.parametrize(("factor", "repeats"), [(2.0**-4, 16), (2.0**4, 16), (0.5, 1)])
def test_a_normal_law_in_any_units_and_on_the_hyperplane(factor, repeats):
    density, scale = Density(scaling(factor, repeats)), factor**-repeats
    x = scale * np.array([-2, 0, 0.5])
    assert_allclose(density.log_prob(x), stats.norm.logpdf(x, scale=scale), rtol=1e-12)
    assert_allclose(density.score(x)[::2, 0], -x[::2] / scale**2, rtol=1e-12)


def test_a_strong_contraction_after_other_knots_keeps_its_digits():
    bend = Control.neurons([[0.3], [0.2]], [[1.0], [-1.0]], [1.0, 0.7], 1.0)
    control, x = bend.concatenate(scaling(2.0**-4, 15)), np.array([[-2], [0.1], [0.5]])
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
