"""Random numbers under NumPy's generator names, with the same stream eagerly and compiled."""

from typing import TYPE_CHECKING

from gradkiln.functions.methods.advice import missing_in
from gradkiln.functions.random import (
    Generator,
    bernoulli,
    beta,
    binomial,
    choice,
    default_generator,
    default_rng,
    exponential,
    gamma,
    get_state,
    integers,
    normal,
    permutation,
    poisson,
    random,
    seed,
    set_state,
    shuffle,
    standard_normal,
    uniform,
)

__all__ = [
    "Generator",
    "bernoulli",
    "beta",
    "binomial",
    "choice",
    "default_generator",
    "default_rng",
    "exponential",
    "gamma",
    "get_state",
    "integers",
    "normal",
    "permutation",
    "poisson",
    "random",
    "seed",
    "set_state",
    "shuffle",
    "standard_normal",
    "uniform",
]


if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
