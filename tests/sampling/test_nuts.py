"""The sampler against posteriors that are known, within its own Monte Carlo error."""

import itertools
import threading

import numpy as np
import pytest
import scipy.stats

import gradkiln as gk
from gradkiln.sampling.adaptation import windows
from gradkiln.solvers.failures import guarded, is_rejecting

pytestmark = pytest.mark.filterwarnings("ignore:nuts.*(divergence|max_tree_depth)")

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def nuts(*arguments, **options):
    return gk.mcmc.nuts(*arguments, **{"seed": 0, "progress": False} | options)


def standard(x):
    return -gk.sum(x * x) / 2


def assert_mean(draws, expected):
    """Within 4.5 standard errors, which are found from the means of 40 stretches."""
    means = np.asarray(draws).reshape(40, -1, *draws.shape[2:]).mean(1)
    np.testing.assert_array_less(np.abs(means.mean(0) - expected), 4.5 * means.std(0, ddof=1) / np.sqrt(40))


def eight_schools(p, effects):
    prior = -((p["mean"] / 5) ** 2) / 2 - gk.log1p((p["spread"] / 5) ** 2) + standard(p["offsets"])
    return prior + standard((effects - p["mean"] - p["spread"] * p["offsets"]) / ERRORS)


@pytest.fixture(scope="module")
def schools():
    start, lower = {"mean": 0.0, "spread": 1.0, "offsets": [0.0] * 8}, {"spread": 0}
    options = {"args": EFFECTS, "bounds": (lower, None), "num_samples": 10_000, "target_accept_prob": 0.9}
    return nuts(eight_schools, start, **options)


def test_eight_schools_matches_quadrature(schools):
    mean, spread = np.meshgrid(np.linspace(-20, 30, 201), np.arange(0.05, 80, 0.1))
    variances = ERRORS**2 + spread[..., None] ** 2
    weights = np.exp(-np.sum((EFFECTS - mean[..., None]) ** 2 / variances + np.log(variances), -1) / 2)
    weights *= np.exp(-((mean / 5) ** 2) / 2) / (1 + (spread / 5) ** 2)
    first = (EFFECTS[0] * spread**2 + mean * ERRORS[0] ** 2) / variances[..., 0]
    p = schools.samples
    pairs = [(p["mean"], mean), (p["mean"] ** 2, mean**2), (p["spread"], spread), (p["spread"] ** 2, spread**2)]
    for draws, grid in [*pairs, (p["mean"] + p["spread"] * p["offsets"][..., 0], first)]:
        assert_mean(draws, np.average(grid, weights=weights))
    assert 0.85 < schools.sample_stats["acceptance_rate"].mean() < 0.98


def test_arviz_takes_the_result(schools):
    arviz = pytest.importorskip("arviz")
    data = schools.to_arviz()
    assert data.posterior["offsets"].shape == (4, 10_000, 8)
    assert int(data.sample_stats["diverging"].sum()) == schools.divergences
    assert float(arviz.rhat(data)["spread"]) < 1.01 and float(arviz.ess(data)["spread"]) > 10_000


@pytest.mark.parametrize("dense_mass", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_ill_scaled_correlated_gaussian(dense_mass):
    scales, centre = np.logspace(-6, 6, 6), np.logspace(-6, 6, 6) * 3
    correlation = 0.95 ** np.abs(np.subtract.outer(range(6), range(6)))
    whitening = np.linalg.inv(np.linalg.cholesky(correlation)) / scales
    chains = nuts(lambda x: standard(whitening @ (x - centre)), np.zeros(6), num_samples=3000, dense_mass=dense_mass)
    z = (chains.samples.numpy() - centre) / scales
    assert_mean(z, 0)
    assert_mean(z[..., None] * z[..., None, :], correlation)
    assert chains.divergences == 0 and chains.sample_stats["n_steps"].mean() < (8 if dense_mass else 50)


@pytest.mark.slow
def test_bounds_of_every_kind_keep_the_density_in_its_own_units():
    def log_density(p):
        share, (wait, negative) = p
        return 2 * gk.log(share - 1) + 4 * gk.log(3 - share) - wait + 3 * negative

    start, bounds = (2.0, (np.float32(1), 0.0)), ((1, (0, None)), (3, (None, 2)))
    share, (wait, negative) = nuts(log_density, start, bounds=bounds, num_samples=5000).samples
    assert wait.dtype == gk.float32 and share.dtype == gk.float64
    for draws, exact in [
        (share, scipy.stats.beta(3, 5, 1, 2)),
        (wait, scipy.stats.expon()),
        (2 - negative, scipy.stats.expon(0, 1 / 3)),
    ]:
        assert_mean(draws.numpy()[..., None] < exact.ppf([0.05, 0.5, 0.95]), [0.05, 0.5, 0.95])


def test_a_failed_solve_is_a_rejected_step():
    def log_density(x):
        return standard(guarded(x, {"the solve failed": x < 0}, is_rejecting()))

    with pytest.warns(RuntimeWarning, match="draws ended in a divergence"):
        chains = nuts(log_density, 1.0, num_samples=10_000)
    assert chains.samples.min() >= 0 and chains.divergences == chains.sample_stats["diverging"].sum() > 0
    assert_mean(chains.samples, np.sqrt(2 / np.pi))
    with pytest.raises(RuntimeError, match="the solve failed"):
        nuts(log_density, -1.0)


@pytest.mark.slow
def test_a_seed_decides_the_samples_and_threads_do_not(threads, capsys):
    weight, runs = gk.tensor(2.0, requires_grad=True), []
    for count, seed in [(1, 0), (3, 0), (3, 1)]:
        threads(count)
        options = {"num_warmup": 50, "num_samples": 30_000, "num_chains": 3, "max_tree_depth": 2, "progress": True}
        runs.append(nuts(lambda x: standard(x * weight), 0.0, seed=seed, **options))
    assert gk.array_equal(runs[0].samples, runs[1].samples) and not gk.array_equal(runs[0].samples, runs[2].samples)
    assert len(set(runs[0].samples[:, -1].tolist())) == 3 and runs[0].sample_stats["n_steps"].max() == 3
    assert_mean(runs[0].samples ** 2, 0.25)
    assert "90150/90150" in capsys.readouterr().err


def test_a_variable_without_a_prior_is_reported():
    with pytest.warns(RuntimeWarning, match="proper prior"):
        nuts(lambda x: -gk.softplus(-x), 0.0, num_warmup=100, num_samples=50, num_chains=1)


def test_an_error_in_a_chain_stops_them_all():
    table = gk.zeros(2, dtype=gk.float64)
    with pytest.raises(IndexError, match="out of range"):
        nuts(lambda x: standard(x) + table[gk.astype(x * x, gk.int64)], 0.0)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("nuts")]


@pytest.mark.parametrize(
    ("log_density", "x0", "options", "error", "message"),
    [
        (gk.log, -1.0, {}, ValueError, "log_density is nan at x0; start where"),
        (gk.log, 0.0, {}, ValueError, "log_density is -inf at x0"),
        (lambda p: gk.sqrt(p["b"]) - p["a"], {"a": 1.0, "b": 0.0}, {}, ValueError, r"by x0\['b'\] is not finite"),
        (standard, np.nan, {}, ValueError, "x0 holds NaN"),
        (lambda x: -x * x, np.ones(2), {}, TypeError, r"shape \(2,\); sum its terms"),
        (lambda x: standard(x - gk.random.normal()), 0.0, {}, RuntimeError, "draws random numbers"),
        (standard, 0.0, {"bounds": (0, None)}, ValueError, "on one of its bounds"),
        (lambda p: p["a"], {"a": 1.0}, {"bounds": ({"b": 0}, None)}, ValueError, "nested and shaped like x0"),
        (standard, 0.0, {"num_samples": 0}, ValueError, "num_samples=0"),
        (standard, 0.0, {"num_chains": 1.5}, ValueError, "num_chains=1.5"),
        (standard, 0.0, {"target_accept_prob": 80}, ValueError, "between 0 and 1"),
    ],
)
def test_bad_input_is_explained(log_density, x0, options, error, message):
    with pytest.raises(error, match=message):
        nuts(log_density, x0, **options)


def test_the_windows_fill_any_warm_up():
    for count in itertools.chain(range(200), [1000, 12_345]):
        assert sum(windows(count)) == count and all(windows(count))


@pytest.mark.slow
def test_a_long_run_on_heavy_tails_and_a_curved_ridge():
    def log_density(x):
        return -3 * gk.log1p(x[0] ** 2 / 5) + standard(x[1]) + standard(x[2] - x[1] ** 2 / 2) + standard(x[3:])

    x = nuts(log_density, np.zeros(100), num_samples=50_000, target_accept_prob=0.95).samples.numpy()
    levels = np.array([0.01, 0.25, 0.5, 0.9, 0.99])
    assert_mean(x[..., :1] < scipy.stats.t(5).ppf(levels), levels)
    assert_mean(x[..., 2], 0.5)
    assert_mean((x[..., 3:] ** 2).mean(-1), 1)


@pytest.mark.slow
def test_the_manuals_change_of_variables_for_shares():
    def log_density(z):
        shares = gk.softmax(gk.pad(z, (0, 1)))
        return gk.distributions.Dirichlet([0.7, 2, 5]).log_prob(shares) + gk.log(shares).sum()

    z = nuts(log_density, np.zeros(2), num_samples=5000).samples
    assert_mean(gk.softmax(gk.pad(z, ((0, 0), (0, 0), (0, 1))), -1), np.array([0.7, 2, 5]) / 7.7)
