"""Every distribution against PyTorch's and SciPy's."""

import numpy as np
import pytest
from scipy import special, stats

import gradkiln as gk
from gradkiln import distributions as gd
from gradkiln.solvers.failures import rejecting_failures

LOC, SCALE, SHAPE = np.array([-1.5, 0.7]), np.array([0.6, 2.5]), np.array([0.4, 7.0])
CHANCE, COUNTS = np.array([0.15, 0.8]), np.array([[9.0], [200.0]])
WEIGHTS = np.array([[0.5, 2.0, 1.5], [3.0, 0.3, 1.0]])
TRIANGLE = np.array([[1.2, 0.0], [-0.7, 0.5]])
CASES = [
    ("Normal", {"loc": LOC, "scale": SCALE}, stats.norm(LOC, SCALE)),
    ("LogNormal", {"loc": LOC, "scale": SCALE / 3}, stats.lognorm(SCALE / 3, 0, np.exp(LOC))),
    ("HalfNormal", {"scale": SCALE}, stats.halfnorm(0, SCALE)),
    ("Uniform", {"low": LOC, "high": LOC + SCALE}, stats.uniform(LOC, SCALE)),
    ("Exponential", {"rate": SCALE}, stats.expon(0, 1 / SCALE)),
    ("Laplace", {"loc": LOC, "scale": SCALE}, stats.laplace(LOC, SCALE)),
    ("Cauchy", {"loc": LOC, "scale": SCALE}, stats.cauchy(LOC, SCALE)),
    ("HalfCauchy", {"scale": SCALE}, stats.halfcauchy(0, SCALE)),
    ("StudentT", {"df": SHAPE, "loc": LOC, "scale": SCALE}, stats.t(SHAPE, LOC, SCALE)),
    ("Gamma", {"concentration": SHAPE, "rate": SCALE}, stats.gamma(SHAPE, 0, 1 / SCALE)),
    ("Beta", {"concentration1": SHAPE, "concentration0": SCALE}, stats.beta(SHAPE, SCALE)),
    ("Bernoulli", {"probs": CHANCE}, stats.bernoulli(CHANCE)),
    ("Bernoulli", {"logits": LOC}, stats.bernoulli(special.expit(LOC))),
    ("Binomial", {"total_count": COUNTS, "probs": CHANCE}, stats.binom(COUNTS.astype(int), CHANCE)),
    ("Binomial", {"total_count": COUNTS, "logits": LOC}, stats.binom(COUNTS.astype(int), special.expit(LOC))),
    ("Poisson", {"rate": np.array([0.3, 9.5, 10, 150])}, stats.poisson(np.array([0.3, 9.5, 10, 150]))),
    ("Categorical", {"probs": WEIGHTS}, None),
    ("Categorical", {"logits": WEIGHTS}, None),
    ("Dirichlet", {"concentration": WEIGHTS}, None),
    ("MultivariateNormal", {"loc": WEIGHTS[:, :2], "scale_tril": TRIANGLE}, None),
    ("MultivariateNormal", {"loc": LOC, "covariance_matrix": TRIANGLE @ TRIANGLE.T * SCALE[:, None, None]}, None),
    ("MultivariateNormal", {"loc": LOC, "precision_matrix": TRIANGLE @ TRIANGLE.T}, None),
]
IN_SCIPY = [case for case in CASES if case[2] is not None]
LEVELS = np.array([0.001, 0.05, 0.3, 0.5, 0.8, 0.99])


def each(cases):
    names = [f"{name}-{list(parameters)[-1]}" for name, parameters, _ in cases]
    return pytest.mark.parametrize(("name", "parameters", "reference"), cases, ids=names)


def close(found, expected, tolerance=1e-11):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), tolerance, tolerance, strict=True)


def assert_mean(draws, expected):
    draws = np.asarray(draws, float)
    np.testing.assert_array_less(
        np.abs(draws.mean(0) - expected), 4.5 * draws.std(0) / np.sqrt(len(draws)) + 2 / len(draws)
    )


def shifted(parameters):
    """Another member of the family, whose support covers the first's."""
    changes = {"total_count": lambda n: n, "low": lambda low: low - 1, "high": lambda high: high + 2}
    return {
        key: changes.get(key, lambda x: x * 0.8 + 0.1 * (x > 0) * np.abs(x) ** 0.5)(x) for key, x in parameters.items()
    }


@each(CASES)
def test_values_and_gradients_match_pytorch(name, parameters, reference):
    torch = pytest.importorskip("torch")
    x = getattr(gd, name)(**parameters).sample((5,)).numpy()
    has_entropy = name not in ("Poisson", "Binomial")  # SciPy has these.
    has_divergence = name not in ("StudentT", "HalfCauchy", "LogNormal", "HalfNormal")

    def results(library, module):
        leaves = {key: library.tensor(value, requires_grad=key != "total_count") for key, value in parameters.items()}
        p = getattr(module, name)(**leaves)
        q = getattr(module, name)(**{key: library.tensor(value) for key, value in shifted(parameters).items()})
        found = [p.log_prob(library.tensor(x)), *([p.entropy()] if has_entropy else [])]
        found += [module.kl_divergence(p, q), module.kl_divergence(q, p)] if has_divergence else []
        sum((term[library.isfinite(term)] ** 2).sum() for term in found).backward()
        found += [leaf.grad for leaf in leaves.values() if leaf.requires_grad]
        names = ["probs", "logits"] if name in ("Categorical", "Bernoulli", "Binomial") else []
        names += [] if name == "Categorical" else ["mean", "variance", "stddev"]
        names += ["covariance_matrix", "precision_matrix", "scale_tril"] if name == "MultivariateNormal" else []
        found += [getattr(p, attribute) for attribute in names]
        return [tuple(p.batch_shape), tuple(p.event_shape), p.has_rsample, tuple(p.sample((3,)).shape)], found

    (shapes, ours), (their_shapes, theirs) = results(gk, gd), results(torch, torch.distributions)
    assert shapes == their_shapes
    for own, other in zip(ours, theirs, strict=True):
        close(own.detach(), other.detach().numpy(), 1e-7)  # PyTorch's trigamma has only these digits.


@each(IN_SCIPY)
def test_values_match_scipy(name, parameters, reference):
    p = getattr(gd, name)(**parameters)
    levels = LEVELS.reshape(-1, *[1] * len(p.batch_shape))
    x = reference.ppf(levels)
    close(p.log_prob(x), reference.logpdf(x) if p.has_rsample else reference.logpmf(x))
    close(p.entropy(), reference.entropy(), 1e-10)
    if p.has_rsample and name != "StudentT":
        close(p.cdf(x), reference.cdf(x))
        close(p.cdf(x - 3), reference.cdf(x - 3))
    if p.has_rsample and name not in ("StudentT", "Gamma", "Beta"):
        close(p.icdf(levels), x)


@each(IN_SCIPY)
def test_draws_have_scipys_quantiles(name, parameters, reference):
    p = getattr(gd, name)(**parameters)
    x = reference.ppf(LEVELS.reshape(-1, *[1] * len(p.batch_shape)))
    assert_mean(p.sample((20_000, 1)).numpy() <= x, reference.cdf(x))


@each([case for case in CASES if case[2] is None])
def test_draws_of_vectors_and_categories(name, parameters, reference):
    p = getattr(gd, name)(**parameters)
    x = p.sample((20_000,))
    assert_mean(-p.log_prob(x), p.entropy().numpy())
    if name == "Categorical":
        assert x.dtype == gk.int64
        assert_mean(x.numpy()[..., None] == np.arange(3), p.probs.numpy())
    else:
        assert_mean(x, p.mean.numpy())
        assert_mean((x - p.mean) ** 2, p.variance.numpy())


@each([case for case in CASES if case[0] in ("HalfCauchy", "LogNormal", "HalfNormal")])
def test_a_divergence_is_a_mean_over_draws(name, parameters, reference):
    p, q = getattr(gd, name)(**parameters), getattr(gd, name)(**shifted(parameters))
    x = p.sample((100_000,))
    assert_mean(p.log_prob(x) - q.log_prob(x), gd.kl_divergence(p, q).numpy())


@each([case for case in CASES if case[0] in ("Normal", "Uniform", "Gamma", "Beta", "Dirichlet", "StudentT")])
def test_the_derivative_of_draws_is_that_of_their_mean(name, parameters, reference):
    """For any f, the mean of the derivative of f(x) equals that of f(x) times the derivative of `log_prob`."""
    wide = {key: np.broadcast_to(value, (10_000, *value.shape)) for key, value in parameters.items()}
    if name == "Uniform":  # Its support moves, so that does not hold.
        assert_mean(gk.grad(lambda own: gd.Uniform(**own).rsample().sum())(wide)["low"], 0.5)
        return

    def difference(own):
        p = getattr(gd, name)(**own)
        x = p.rsample()
        f = gk.tanh(x[..., 0] if p.event_shape else x)
        return gk.sum(f - gk.stop_gradient(f) * p.log_prob(gk.stop_gradient(x)))

    for slope in gk.grad(difference)(wide).values():
        assert_mean(slope, 0)


def test_a_gamma_draw_moves_with_its_quantile():
    shapes = np.logspace(-1, 6, 40)
    x, pull_back = gk.vjp(gk.random.gamma, shapes)
    levels, step = special.gammainc(shapes, x.numpy()), shapes * 1e-6
    expected = (special.gammaincinv(shapes + step, levels) - special.gammaincinv(shapes - step, levels)) / (2 * step)
    np.testing.assert_allclose(pull_back(np.ones(40))[0], expected, 1e-6)


def test_tiny_concentrations_give_draws_inside_the_support():
    for p in (gd.Gamma(1e-4, 1.0), gd.Beta(1e-4, 1e-4), gd.Dirichlet([1e-4] * 3)):
        assert gk.isfinite(p.log_prob(p.sample((500,)))).all()
    assert_mean(gd.Beta(1e-4, 3e-4).sample((5000,)), 0.25)


@pytest.mark.parametrize(("n", "p"), [(0, 0.3), (5, 1.0), (1, 0.5), (21, 0.5), (10**12, 1e-12), (10**14, 0.999)])
def test_counts_at_the_extremes(n, p):
    for draws, variance in [(gk.random.binomial(n, p, 5000), n * p * (1 - p)), (gk.random.poisson(n * p, 5000), n * p)]:
        assert draws.dtype == gk.int64
        assert_mean(draws.numpy() - n * p, 0)
        assert_mean((draws.numpy() - n * p) ** 2, variance)


def draw_and_score(cases, parameters):
    found = []
    for (name, _, _), own in zip(cases, parameters):
        p = getattr(gd, name)(**own)
        x = p.sample((2,))
        found.append((x, p.log_prob(x), p.entropy()))
    return found


@pytest.mark.parametrize(
    "cases", [[CASES[0], CASES[9], CASES[17]], pytest.param(CASES, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_compiled_and_mapped_code_gives_the_same(cases):
    parameters = [{key: gk.tensor(np.stack([value] * 2)) for key, value in own.items()} for _, own, _ in cases]
    mapped, runs = gk.vmap(lambda own: draw_and_score(cases, own)), []
    for function in (mapped, gk.jit(mapped)):
        gk.random.seed(3)
        runs.append([part for own in function(parameters) for part in own])
    for eager, compiled in zip(*runs):
        close(compiled, eager)
    assert not gk.array_equal(*runs[0][0])


@each(CASES)
def test_float32_stays_float32_and_batches_expand(name, parameters, reference):
    p = getattr(gd, name)(**{key: value.astype(np.float32) for key, value in parameters.items()})
    p = p.expand((3, *p.batch_shape))
    x = p.sample()
    assert x.shape == p.batch_shape + p.event_shape and x.dtype == (gk.int64 if name == "Categorical" else gk.float32)
    for result in (p.log_prob(x[0]), p.entropy()):
        assert (result.shape, result.dtype) == (p.batch_shape, gk.float32) and gk.isfinite(result).all()


def test_python_numbers_keep_their_digits_beside_float64():
    close(gd.Normal(0.1, 0.3).log_prob(np.array(0.7)), stats.norm(0.1, 0.3).logpdf(0.7), 1e-15)
    close(gd.Dirichlet([0.1, 0.3]).log_prob(np.array([0.2, 0.8])), stats.beta(0.1, 0.3).logpdf(0.2), 1e-14)
    assert gd.Normal(0, 1).sample().dtype == gk.float32


def test_impossible_outcomes_have_no_nan():
    masked = gk.tensor([0.0, -np.inf, 0.0])
    assert gk.grad(lambda logits: gd.Categorical(logits=logits).entropy())(masked).tolist() == [0, 0, 0]
    assert gk.grad(lambda probs: gd.Categorical(probs).log_prob(0))(gk.tensor([1.0, 0])).tolist() == [0, -1]
    assert gk.grad(lambda p: gd.Bernoulli(p).log_prob(0))(0.0) == -1
    assert gd.Bernoulli(logits=[-np.inf, np.inf]).log_prob(1).tolist() == [-np.inf, 0]
    assert gd.Poisson(0.0).log_prob([0, 1]).tolist() == [0, -np.inf]
    assert gd.Poisson(0.0).entropy() == gd.Binomial(4, 1.0).entropy() == 0
    sure, even = gd.Categorical([1.0, 0]), gd.Categorical([1.0, 1])
    assert [gd.kl_divergence(even, sure), gd.kl_divergence(sure, sure)] == [np.inf, 0]


def test_independent_sums_the_last_axes():
    base, other = gd.Normal(WEIGHTS, 2.0), gd.Normal(0.0, WEIGHTS)
    p = gd.Independent(base, 1)
    x = p.expand((4, 2)).rsample()
    assert (p.batch_shape, p.event_shape, x.shape) == ((2,), (3,), (4, 2, 3))
    close(p.log_prob(x), base.log_prob(x).sum(-1))
    close(p.entropy(), base.entropy().sum(-1))
    close(gd.kl_divergence(p, gd.Independent(other, 1)), gd.kl_divergence(base, other).sum(-1))


def test_bad_parameters_and_values_raise_or_are_rejected(staged):
    score = staged(lambda rate, x: gd.Exponential(rate).log_prob(x))
    one = gk.tensor(1.0)
    with pytest.raises(ValueError, match="Exponential: rate must be positive"):
        score(-one, one)
    with pytest.raises(ValueError, match="log_prob: the value must be 0 or more"):
        score(one, -one)
    with rejecting_failures():
        assert gk.isnan(score(-one, one)) and score(one, -one) == -np.inf
    assert gk.isnan(gd.Exponential(1.0, validate_args=False).log_prob(np.nan))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: gd.Bernoulli(), ValueError, "either probs or logits"),
        (lambda: gd.Uniform(1, 1), ValueError, "low must be below high"),
        (lambda: gd.Normal([0, 1], [1, 2, 3]), ValueError, "Normal"),
        (lambda: gd.Categorical(0.5), ValueError, "1 or more axes"),
        (lambda: gd.Categorical([1, 1]).log_prob(2), ValueError, "number of categories"),
        (lambda: gd.Dirichlet([1, 1]).log_prob([1.0]), ValueError, r"end in \(2,\)"),
        (lambda: gd.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), ValueError, "positive definite"),
        (lambda: gd.MultivariateNormal([0, 0], [[1, 0], [0.5, 1]]), ValueError, "symmetric"),
        (lambda: gd.MultivariateNormal([0, 0], scale_tril=[[1, 1], [0, 1]]), ValueError, "lower triangular"),
        (lambda: gd.Poisson(1.0).rsample(), NotImplementedError, "use sample"),
        (lambda: gd.Gamma(1, 1).icdf(0.5), NotImplementedError, "Gamma has no icdf"),
        (lambda: gd.kl_divergence(gd.Normal(0, 1), gd.Cauchy(0, 1)), NotImplementedError, "register_kl"),
        (lambda: gk.random.gamma(0.0), ValueError, "shape must be positive"),
        (lambda: gk.random.poisson(np.nan), ValueError, "lam must be"),
        (lambda: gk.random.binomial(2.5, 0.5), ValueError, "whole number"),
    ],
)
def test_bad_input_is_explained(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.filterwarnings("ignore:nuts.*divergence")
def test_the_sampler_takes_a_step_outside_the_support_as_a_rejection():
    def log_density(rate):
        return gd.Gamma(1.5, 1.0).log_prob(rate) + gd.Poisson(rate).log_prob([0, 0]).sum()

    draws = gk.mcmc.nuts(log_density, 1.0, num_samples=10_000, seed=0, progress=False).samples.numpy()
    assert_mean(draws.reshape(40, -1).mean(1), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "p"), [(20, 0.5), (23, 0.45), (1000, 0.0101), (400, 0.9), (30, 0.2)])
def test_every_count_has_its_probability(n, p):
    size = 500_000
    for draws, exact in [
        (gk.random.binomial(n, p, size), stats.binom(n, p)),
        (gk.random.poisson(n * p, size), stats.poisson(n * p)),
    ]:
        counts = np.arange(exact.ppf(1e-4), exact.ppf(1 - 1e-4) + 1).astype(int)
        found, expected = np.bincount(draws.numpy())[counts], exact.pmf(counts) * size
        assert stats.chi2(len(counts)).sf(np.sum((found - expected) ** 2 / expected)) > 1e-4


def test_large_counts_keep_their_digits_in_float32():
    n = 2.0**20
    for p, x, reference in [
        (gd.Poisson(n), n + 100, stats.poisson(n).logpmf),
        (gd.Binomial(n, 0.25), n / 4, stats.binom(n, 0.25).logpmf),
        (gd.Gamma(n, n), 1.0, stats.gamma(n, 0, 1 / n).logpdf),
        (gd.Beta(n, n), 0.5, stats.beta(n, n).logpdf),
        (gd.Dirichlet([n, n]), [0.5, 0.5], stats.dirichlet([n, n]).logpdf),
    ]:
        close(p.log_prob(x), np.float32(reference(x)), 1e-6)
    close(gd.Gamma(n, 1).entropy(), np.float32(stats.gamma(n).entropy()), 1e-6)
    close(gd.kl_divergence(gd.Gamma(n + 1024, 1), gd.Gamma(n, 1)), np.float32(0.5), 1e-3)
