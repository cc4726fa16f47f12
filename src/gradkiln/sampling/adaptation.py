"""Warm-up: the step size by dual averaging in compiled code, and the mass in NumPy between windows of draws."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradkiln.functions import namespace as gk
from gradkiln.tensors.tensor import Tensor

_SHRINKAGE, _DELAY, _FORGETTING = 0.05, 10, 0.75
"""Hoffman and Gelman's γ, t₀ and κ."""
_FIRST_WINDOW = 12
_RIDGE = 1e-6
"""Added to the correlations, so that directions in which a window did not move keep their scale."""
_SETTLED = 100
"""A window of this many draws has seen enough of a variable for its spread to bound the scale."""


class StepSize(NamedTuple):
    """The state of dual averaging. The first three are logarithms of step sizes."""

    current: Any
    average: Any
    centre: Any
    shortfall: Any
    count: Any


def restarted(log_step: float) -> np.ndarray:
    return np.array(StepSize(log_step, log_step, log_step + np.log(10), 0, 0), np.float64)


def adapted(old: StepSize, shortfall: Tensor) -> StepSize:
    """After a draw whose acceptance rate was `shortfall` below the target."""
    count = old.count + 1
    mean = old.shortfall + (shortfall - old.shortfall) / (count + _DELAY)
    current = old.centre - gk.sqrt(count) / _SHRINKAGE * mean
    average = old.average + (current - old.average) * gk.exp(-_FORGETTING * gk.log(count))
    return StepSize(current, average, old.centre, mean, count)


def windows(num_warmup: int) -> list[int]:
    """The lengths of the windows, which grow. The mass is estimated after each but the last."""
    last = min(num_warmup, max(num_warmup // 8, 30))
    left, length = num_warmup - last, _FIRST_WINDOW
    lengths = []
    while left >= length:
        lengths.append(length if left >= length * 5 // 2 else left)
        left, length = left - lengths[-1], length * 3 // 2
    return [*lengths, last + left] if num_warmup else []


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, _RIDGE**2) ** exponent @ vectors.T


def estimate_scale(positions: np.ndarray, gradients: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The scale under which the draws and their gradients have the same covariance, as a standard normal's do.

    For a Gaussian this is exact after a few draws, in any units, long before the chain has crossed it.
    """
    spread, steepness = positions.std(0), gradients.std(0)
    with np.errstate(all="ignore"):
        scale = np.where(steepness > 0, np.sqrt(spread / steepness), spread)
    if len(positions) >= _SETTLED:  # A density that is nearly flat between walls has no gradient to tell its width.
        scale = np.minimum(scale, 2 * spread)
    if not np.all(np.isfinite(scale) & (scale > 0) & (positions[0] != positions).any(0)):
        return old
    if old.ndim == 1:
        return scale
    ridge = _RIDGE * np.eye(len(scale))
    wide, steep = (np.atleast_2d(np.cov(each.T)) + ridge for each in (positions / scale, gradients * scale))
    root, inverse_root = _power(steep, 0.5), _power(steep, -0.5)
    return scale[:, None] * _power(inverse_root @ _power(root @ wide @ root, 0.5) @ inverse_root, 0.5)
