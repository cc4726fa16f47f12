"""Probability distributions, with the classes and arguments of `torch.distributions`."""

from gradkiln.distributions.base import Distribution, Independent
from gradkiln.distributions.continuous import (
    Beta,
    Cauchy,
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    Laplace,
    LogNormal,
    Normal,
    StudentT,
    Uniform,
)
from gradkiln.distributions.discrete import Bernoulli, Binomial, Categorical, Poisson
from gradkiln.distributions.divergences import kl_divergence, register_kl
from gradkiln.distributions.multivariate import Dirichlet, MultivariateNormal

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "Independent",
    "Laplace",
    "LogNormal",
    "MultivariateNormal",
    "Normal",
    "Poisson",
    "StudentT",
    "Uniform",
    "kl_divergence",
    "register_kl",
]
