"""Fitted densities: they integrate to 1, samples follow them, and they are near the true law."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import cli, cli_json, replay
from PIL import Image
from scipy import stats

import reluode
from reluode import ReluodeError, fit_density, flow, plot, transport_law
from reluode.datasets import LAWS
from reluode.fit.density.slices import NODES, control_of, standardising, still
from reluode.ridges import RidgeChain

EIGHT = LAWS["eight Gaussians"]


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.fixture(scope="module")
def ring():
    return fit_density(EIGHT.sample(0, 3000), refine=False)


def cell_masses(log_prob, reach=8.0, side=640):
    middles = (np.arange(side) + 0.5) * 2 * reach / side - reach
    grid = np.stack(np.meshgrid(middles, middles, indexing="ij"), -1)
    return np.exp(log_prob(grid)) * (2 * reach / side) ** 2


@pytest.mark.parametrize("name", LAWS)
def test_the_known_laws_integrate_to_one_and_have_their_entropy(name):
    law, entropy = LAWS[name], {"checkerboard": np.log(32), "eight Gaussians": 2.83}[name]
    assert cell_masses(law.log_prob, side=160).sum() == pytest.approx(1, abs=1e-6)
    assert -law.log_prob(law.sample(0, 20_000)).mean() == pytest.approx(entropy, abs=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_the_neurons_are_the_slices(seed):
    draw, slices = rng(seed), []
    for _ in range(4):
        a, u = np.linalg.qr(draw.normal(size=(3, 2)))[0].T
        knots, images = np.cumsum(draw.uniform(0.2, 1, (2, 6)), 1) - draw.uniform(0, 4, (2, 1))
        slices.append((a, knots, images, u, draw.normal(size=6)))
    centre, factors = np.array([3.0, 0, -1]), np.exp2([0, 30, -20])
    expected = 5 * draw.normal(size=(200, 3))
    x = centre + factors * expected
    for a, knots, images, u, shear in slices:
        h = expected @ a
        longer = (
            np.r_[v[0] - 1e4 * (v[1] - v[0]), v, v[-1] + 1e4 * (v[-1] - v[-2])]
            for v in (knots, images)
        )
        expected = expected + np.outer(np.interp(h, *longer) - h, a)
        expected += np.outer(np.interp(h, knots, shear), u)
    units = [standardising(a, 0, factor) for a, factor in zip(np.eye(3), factors, strict=True)]
    maps = [RidgeChain.of_knots(*one[:3], np.outer(one[4], one[3])) for one in slices]
    chain = RidgeChain.joined(*units, *maps)
    assert_allclose(chain((x - centre).T)[0].T, expected, atol=1e-7)
    assert_allclose(replay(control_of(chain, centre, 2.0), x), expected, atol=1e-7)


def test_a_smooth_slice_has_the_slope_that_it_reports():
    one = still(np.ones(1)).replace(log_slopes=rng().normal(size=len(NODES)), middle=0.3)
    h = rng(1).uniform(-5, 5, 100)
    above, below = (one.on_heights(h + step)[0] for step in (1e-6, -1e-6))
    assert_allclose((above - below) / 2e-6, one.on_heights(h)[1], rtol=1e-5)
    assert one.on_heights(np.zeros(1))[0] == pytest.approx(0.3)


def test_it_integrates_to_one_and_samples_follow_it(ring):
    masses = cell_masses(ring.log_prob)
    assert masses.sum() == pytest.approx(1, abs=3e-3)
    expected = 20_000 * masses.reshape(16, 40, 16, 40).sum((1, 3))
    counts = np.histogram2d(*np.asarray(ring.sample(1, 20_000)).T, [np.linspace(-8, 8, 17)] * 2)[0]
    full = expected > 10
    statistic = ((counts - expected)[full] ** 2 / expected[full]).sum()
    assert stats.chi2.sf(statistic, full.sum()) > 1e-4


def test_the_inverse_returns_the_points(ring):
    x = np.asarray(EIGHT.sample(2, 500))
    assert_allclose(flow(ring.control.reverse(), ring.transform(x)), x, rtol=0, atol=1e-9)
    assert_allclose(ring.transform(x), replay(ring.control, x), atol=1e-9)


def test_the_construction_alone_finds_the_modes(ring):
    fresh = EIGHT.sample(3, 5000)
    assert 0 < np.mean(EIGHT.log_prob(fresh) - ring.log_prob(fresh)) < 0.4  # One Gaussian: 1.4.


def test_units_only_change_the_density_by_their_volume():
    x = rng().gamma(2, size=(600, 3)) @ np.triu(np.ones((3, 3)))
    scale, shift = np.array([1e9, 1e-9, 7]), np.array([0, 1e-6, -1e6])
    plain, moved = (fit_density(v[:500], refine=False) for v in (x, x * scale + shift))
    assert_allclose(
        moved.log_prob(x[500:] * scale + shift) + np.log(7), plain.log_prob(x[500:]), atol=1e-4
    )


@pytest.mark.parametrize(
    "law", [stats.norm(3, 2), stats.lognorm(2), stats.cauchy(), stats.uniform()]
)
def test_laws_on_the_line(law):
    x, fresh = law.rvs((2, 4000), random_state=0)
    fit = fit_density(x, refine=False)
    assert np.mean(law.logpdf(fresh) - fit.log_prob(fresh[:, None])) < 0.05
    assert stats.kstest(np.ravel(fit.sample(0, 2000)), law.cdf).statistic < 0.05


def test_a_normal_column_needs_few_switches_by_default():
    assert fit_density(stats.norm.rvs(size=1000, random_state=1)).switches < 50


def test_counts_are_spread_over_their_step():
    fit = fit_density(rng().poisson(3, 5000), refine=False)
    assert fit.resolution == (1,)
    shares = np.mean(np.round(fit.sample(0, 20_000)) == np.arange(8), 0)
    assert_allclose(shares, stats.poisson(3).pmf(np.arange(8)), atol=0.02)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.assign(c=2.5), "constant column.*'c'"),
        (lambda t: t.assign(c=3 * t.a - 1), "columns 'a', 'c' is an affine function"),
        (lambda t: t[:9], "needs 10 rows"),
        (lambda t: t.assign(b=np.nan), "row 0: column 1"),
    ],
)
def test_tables_without_a_density_are_refused(change, cause):
    with pytest.raises(ReluodeError, match=cause):
        fit_density(change(pd.DataFrame(rng().normal(size=(50, 2)), columns=["a", "b"])))


def test_transport_carries_one_law_to_another(ring):
    carry = transport_law(ring, rng().exponential([1, 100], (3000, 2)), refine=False)
    for column, scale in zip(carry.predict(EIGHT.sample(4, 2000)).T, (1, 100), strict=True):
        assert stats.kstest(column, stats.expon(scale=scale).cdf).statistic < 0.07
    with pytest.raises(ReluodeError, match="dimension"):
        transport_law(ring, rng().normal(size=100), refine=False)


def test_the_commands(tmp_path):
    table = pd.DataFrame(rng().gamma(3, size=(300, 2)), columns=["=mass", "age"])
    data, out = tmp_path / "data.csv", tmp_path / "density.npz"
    table.to_csv(data, index=False)
    fit = fit_density(table, refine=False)
    figures = cli_json("density", data, "--out", out, "--no-refine")
    assert figures["held_out"] == pytest.approx(fit.held_out)
    table[["age", "=mass"]].to_csv(data, index=False)
    assert_allclose(cli_json("predict", out, data)["log_prob"], fit.log_prob(table), atol=1e-9)
    assert_allclose(cli_json("sample", out, "-n", 5, "--seed", 3)["points"], fit.sample(3, 5))
    assert cli("sample", out, "-n", 1).stdout.startswith("'=mass,age\n")
    assert "exists" in cli("sample", out, "--out", data).stderr
    assert isinstance(reluode.load(out), reluode.Density)


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 2, 3])
def test_figures(d, tmp_path):
    x = rng().normal(size=(2000, d)) + 5 * np.arange(d)
    fit, (_, axes) = fit_density(x, refine=False), plot.panels(2)
    view = {"axes": (d - 1, 0)} if d > 1 else {}
    ax = plot.density(fit, x, ax=axes[0], **view)
    peak = ax.lines[0].get_ydata().max() if d == 1 else ax.images[0].get_array().max()
    assert peak == pytest.approx((2 * np.pi) ** (-min(d, 2) / 2), rel=0.3)
    assert np.mean(plot.samples(fit, x, ax=axes[1], **view).get_xlim()) == pytest.approx(
        5 * d - 5, abs=0.5
    )
    plot.animate_density(fit, out=tmp_path / "mass.gif", frames=4, **view)
    assert Image.open(tmp_path / "mass.gif").n_frames > 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("checkerboard", 0.115), ("eight Gaussians", 0.025)])
def test_the_default_is_near_the_entropy(name, most):
    law = LAWS[name]
    fit, fresh = fit_density(law.sample(5, 20_000), key=jax.random.key(1)), law.sample(6, 40_000)
    assert fit.refined
    assert 0 < np.mean(law.log_prob(fresh) - fit.log_prob(fresh)) < most
    assert cell_masses(fit.log_prob).sum() == pytest.approx(1, abs=3e-3)
