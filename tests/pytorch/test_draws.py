"""Draws are ours, so they are compared with PyTorch's by their distributions."""

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch import distributions as D

import gradkiln as gk

pytestmark = pytest.mark.usefixtures("on_numpy")

COUNT = 4000
LEAST_CHANCE = 1e-4

# Each takes a vector full of one positive number.
DRAWS = {
    "rand": lambda a: torch.rand_like(a) * a,
    "normal": lambda a: torch.normal(a, a),
    "randint": lambda a: torch.randint(-2, 5, a.shape),
    "random_": lambda a: torch.empty_like(a, dtype=torch.uint8).random_(),
    "randperm": lambda a: torch.randperm(COUNT).diff(),
    "geometric": lambda a: torch.empty_like(a).geometric_(0.3),
    "log_normal": lambda a: torch.empty_like(a).log_normal_(1, 0.5),
    "dropout": lambda a: F.dropout(a, 0.25),
    "native_dropout": lambda a: torch.native_dropout(a, 0.25, True)[0],
    "rrelu": lambda a: F.rrelu(-a, training=True),
    "gumbel_softmax": lambda a: F.gumbel_softmax(torch.stack([a, -a], 1))[:, 0],
    "Bernoulli": lambda a: D.Bernoulli(logits=a).sample(),
    "Categorical": lambda a: D.Categorical(torch.stack([a, a * a, a + 1], 1)).sample(),
    "Multinomial": lambda a: D.Multinomial(7, torch.stack([a, a + 1], 1)).sample()[:, 0],
    "Cauchy": lambda a: D.Cauchy(a, a).sample(),
    "Exponential": lambda a: D.Exponential(a).sample(),
    "Gamma": lambda a: D.Gamma(a, 2.0).sample(),
    "Beta": lambda a: D.Beta(a, a + 1).sample(),
    "Dirichlet": lambda a: D.Dirichlet(torch.stack([a, 2 * a, a + 1], 1)).sample()[:, 1],
    "StudentT": lambda a: D.StudentT(a + 1).sample(),
    "Poisson": lambda a: D.Poisson(a * a).sample(),
    "Binomial": lambda a: D.Binomial(50, a / 8).sample(),
    "NegativeBinomial": lambda a: D.NegativeBinomial(a, 0.6).sample(),
    "MultivariateNormal": lambda a: D.MultivariateNormal(a[:2], torch.eye(2) + a[0]).sample((COUNT,)).sum(1),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_pytorchs_distribution(name):
    torch.manual_seed(0)
    compiled = gk.jit(DRAWS[name])
    for value in (0.3, 6.0):
        a = torch.full((COUNT,), value)
        found, expected = compiled(a), DRAWS[name](a)
        assert found.dtype == expected.dtype
        assert scipy.stats.ks_2samp(found, expected, method="asymp").pvalue > LEAST_CHANCE
        assert not compiled(a).equal(found)
    assert compiled.trace_count == 1


@pytest.mark.parametrize("make", [lambda a: D.Gamma(a, 2.0), lambda a: D.Beta(a, 1.5), lambda a: D.Beta(0.7, a)])
def test_the_gradient_of_draws_is_that_of_their_mean(make):
    @gk.jit
    def slopes(a):
        a = a.detach().requires_grad_()
        return torch.autograd.grad(make(a).rsample().sum(), a)[0], torch.autograd.grad(make(a).mean.sum(), a)[0][0]

    torch.manual_seed(0)
    for value in (0.2, 1.0, 30.0):
        found, expected = slopes(torch.full((COUNT // 4,), value))
        assert abs(found.mean() - expected) < 4 * found.std() / len(found) ** 0.5
    assert slopes.trace_count == 1


def test_the_slope_of_each_draw_is_pytorchs():
    """PyTorch's own formulas are fits, which are good to about three digits."""
    torch.manual_seed(0)
    a, b = (torch.rand(2, 200, dtype=torch.float64) * 6 - 2).exp()
    gamma, beta = D.Gamma(a, 1.0).sample(), D.Beta(a, b).sample()

    def slopes(a, b, gamma, beta):
        return torch._standard_gamma_grad(a, gamma), torch._dirichlet_grad(beta, a, a + b)

    torch.testing.assert_close(gk.jit(slopes)(a, b, gamma, beta), slopes(a, b, gamma, beta), rtol=1e-2, atol=0)
