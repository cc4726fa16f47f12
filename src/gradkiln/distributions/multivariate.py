"""Distributions of a vector."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from gradkiln.core.shapes import Shape
from gradkiln.distributions.base import Distribution, Domain, floats, parameter
from gradkiln.distributions.continuous import inside_one
from gradkiln.functions import namespace as gk
from gradkiln.functions import special
from gradkiln.functions.linalg.decompositions import cholesky
from gradkiln.functions.linalg.elements import diagonal
from gradkiln.functions.linalg.factored import cho_solve
from gradkiln.functions.linalg.operands import check_matrices
from gradkiln.functions.linalg.systems import solve_triangular
from gradkiln.functions.random import default_generator, require
from gradkiln.tensors.tensor import Tensor, read

_ROUNDING = 1e-5
"""What a sum to 1, or a matrix's symmetry, may be off by: more than float32 leaves, even in a float64 copy."""


def log_multivariate_beta(concentration: Tensor) -> Tensor:
    return gk.sum(gk.lgamma(concentration), -1) - gk.lgamma(gk.sum(concentration, -1))


def mean_logarithms(concentration: Tensor) -> Tensor:
    """Of the parts of a Dirichlet draw."""
    return gk.digamma(concentration) - gk.digamma(gk.sum(concentration, -1, keepdims=True))


def log_determinant(triangle: Tensor) -> Tensor:
    return gk.sum(gk.log(diagonal(triangle)), -1)


def whitened_square(triangle: Tensor, columns: Tensor) -> Tensor:
    """The sum of the squares of triangle⁻¹ @ columns."""
    return gk.sum(solve_triangular(triangle, columns, lower=True) ** 2, (-2, -1))


class Dirichlet(Distribution):
    """Shares that sum to 1, whose means are in proportion to the last axis of `concentration`."""

    has_rsample = True
    _domains: ClassVar = {"concentration": Domain("positive", lambda x: gk.all(x > 0, -1))}
    _ranks: ClassVar = {"concentration": 1}
    _support = Domain("shares that sum to 1", lambda x: gk.all(x >= 0, -1) & (gk.abs(gk.sum(x, -1) - 1) < _ROUNDING))
    _cancels = True
    concentration = parameter("concentration")

    def __init__(self, concentration: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, concentration=concentration)
        self.event_shape = self.concentration.shape[-1:]

    def _log_prob(self, x: Tensor, concentration: Tensor) -> Tensor:
        return gk.sum(special.xlogy(concentration - 1, x), -1) - log_multivariate_beta(concentration)

    def _draw(self, shape: Shape, concentration: Tensor) -> Tensor:
        shares = gk.softmax(default_generator._log_gamma(concentration, shape), -1)
        return inside_one(gk.astype(shares, concentration.dtype))

    def _entropy(self, concentration: Tensor) -> Tensor:
        return log_multivariate_beta(concentration) - gk.sum((concentration - 1) * mean_logarithms(concentration), -1)

    def _mean(self, concentration: Tensor) -> Tensor:
        return concentration / gk.sum(concentration, -1, keepdims=True)

    def _variance(self, concentration: Tensor) -> Tensor:
        mean = self._mean(concentration)
        return mean * (1 - mean) / (gk.sum(concentration, -1, keepdims=True) + 1)


class MultivariateNormal(Distribution):
    """Of mean `loc`. Give one of the covariance, its inverse, and its lower Cholesky factor."""

    has_rsample = True
    _ranks: ClassVar = {"loc": 1, "scale_tril": 2}
    _support = Domain("numbers", lambda x: gk.all(x == x, -1))
    loc, scale_tril = parameter("loc"), parameter("scale_tril")

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = {"covariance_matrix": covariance_matrix, "precision_matrix": precision_matrix, "scale_tril": scale_tril}
        given = [name for name, value in forms.items() if value is not None]
        if len(given) != 1:
            raise ValueError(f"MultivariateNormal: pass exactly one of {', '.join(forms)}")
        (self._form,) = given
        mean, matrix = floats("MultivariateNormal", loc, forms[self._form])
        check_matrices(f"MultivariateNormal: {self._form}", read(matrix), square=True)
        if mean.shape[-1:] != matrix.shape[-1:]:
            raise ValueError(f"MultivariateNormal: loc of shape {mean.shape} does not match a matrix {matrix.shape}")
        if covariance_matrix is not None:
            scale_tril = cholesky(matrix)
        elif precision_matrix is not None:  # Reversed, its factor is U with U Uᵀ the precision.
            lower = gk.flip(cholesky(gk.flip(matrix, (-2, -1))), (-2, -1)).mT
            scale_tril = solve_triangular(lower, gk.eye(matrix.shape[-1], dtype=matrix.dtype), lower=True)
        self._take(validate_args, loc=loc, scale_tril=scale_tril)
        self.event_shape = mean.shape[-1:]
        if self._checks and self._form != "scale_tril":
            roots = gk.sqrt(diagonal(matrix))
            symmetric = gk.abs(matrix - matrix.mT) <= _ROUNDING * roots[..., None] * roots[..., None, :]
            require(read(symmetric), f"MultivariateNormal: {self._form} must be symmetric")

    def _conditions(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        triangle = named["scale_tril"]
        holds = gk.all(diagonal(triangle) > 0, -1)
        if self._form == "scale_tril":
            holds = holds & gk.all(gk.triu(triangle, 1) == 0, (-2, -1))
        text = "lower triangular, with a positive diagonal" if self._form == "scale_tril" else "positive definite"
        return {"loc must be numbers": self._support.holds(named["loc"]), f"{self._form} must be {text}": holds}

    @property
    def covariance_matrix(self) -> Tensor:
        return self.scale_tril @ self.scale_tril.mT

    @property
    def precision_matrix(self) -> Tensor:
        triangle = self.scale_tril
        return cho_solve((triangle, True), gk.eye(triangle.shape[-1], dtype=triangle.dtype))

    def _log_prob(self, x: Tensor, loc: Tensor, triangle: Tensor) -> Tensor:
        constant = log_determinant(triangle) + math.log(math.tau) / 2 * loc.shape[-1]
        return -whitened_square(triangle, (x - loc)[..., None]) / 2 - constant

    def _draw(self, shape: Shape, loc: Tensor, triangle: Tensor) -> Tensor:
        return loc + (triangle @ default_generator.standard_normal(shape, loc.dtype)[..., None])[..., 0]

    def _entropy(self, loc: Tensor, triangle: Tensor) -> Tensor:
        return log_determinant(triangle) + (math.log(math.tau) + 1) / 2 * loc.shape[-1]

    def _mean(self, loc: Tensor, triangle: Tensor) -> Tensor:
        return loc

    def _variance(self, loc: Tensor, triangle: Tensor) -> Tensor:
        return gk.sum(triangle**2, -1)
