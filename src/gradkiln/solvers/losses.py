"""Robust losses. Each reshapes the residuals so that their sum of squares is the loss, for an ordinary fit."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradkiln.functions import namespace as gk
from gradkiln.solvers.landscape import Array
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.differentiation import grad, jvp

_TINY = 1e-18  # Below this, each ratio is 1 to the last digit.
_NORMAL_GRID = np.linspace(-8, 8, 4001)

# SciPy's rho(z) over z, where z is the square of a residual over `f_scale`.
_RATIOS: dict[str, Callable[[Tensor], Tensor]] = {
    "soft_l1": lambda z: 2 / (1 + gk.sqrt(1 + z)),
    "huber": lambda z: gk.where(z > 1, (2 * gk.sqrt(z) - 1) / z, 1),
    "cauchy": lambda z: gk.log1p(z) / z,
    "arctan": lambda z: gk.atan(z) / z,
}


class RobustLoss:
    def __init__(self, name: str, scale: float) -> None:
        if not isinstance(name, str) or name not in _RATIOS:
            raise ValueError(f"least_squares: unknown loss {name!r:.40}; choose one of linear, {', '.join(_RATIOS)}")
        if not 0 < scale < math.inf:
            raise ValueError(f"least_squares: got f_scale={scale}; pass the size of residual at which outliers begin")
        self._ratio, self._scale = _RATIOS[name], float(scale)

    def __call__(self, residuals: Tensor) -> Tensor:
        return residuals * gk.sqrt(self._ratio(gk.maximum((residuals / self._scale) ** 2, _TINY)))

    def _influence(self, residuals: Array) -> list[Array]:
        """The first and second derivatives of the loss by each residual."""
        slope = grad(lambda own: gk.sum(self(own) ** 2) / 2)
        return [part.numpy() for part in jvp(slope, (residuals,), (np.ones_like(residuals),))]

    def sum_of_squares(self, residuals: Array, parameters: int) -> float:
        """What stands for that sum in the covariance, by Huber's formula with its correction for few readings."""
        slopes, curvatures = self._influence(residuals)
        mean = curvatures.mean()
        if not mean > 0:
            return math.inf
        correction = 1 + parameters / residuals.size * curvatures.var() / mean**2
        return float(correction**2 * (slopes @ slopes) / mean**2)

    def inflation(self) -> float:
        """How much larger the variances are than those of least squares, for standard normal noise."""
        slopes, density = self._influence(_NORMAL_GRID)[0], np.exp(-(_NORMAL_GRID**2) / 2)
        return float(density.sum() * (density @ slopes**2) / (density @ (_NORMAL_GRID * slopes)) ** 2)
