"""The user's density as a function of one unbounded vector, traced once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.dtypes import float64, is_float
from gradkiln.functions import namespace as gk
from gradkiln.solvers.failures import rejecting_failures
from gradkiln.solvers.flatten import Packing
from gradkiln.tensors import tree
from gradkiln.tensors.operands import as_tensor
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.differentiation import value_and_grad
from gradkiln.transforms.tracing import Closure, trace
from gradkiln.transforms.vectorizing import vmap


class Target:
    """A variable with one bound is sampled as the logarithm of its distance, and one with two as a logit."""

    def __init__(self, log_density: Callable[..., Any], x0: Any, args: Any, bounds: Any) -> None:
        self.packing = packing = Packing("nuts", x0)
        self.function = packing.bind(log_density, args)
        x = packing.start.astype(float64)
        lower, upper = packing.limits((None, None) if bounds is None else bounds)
        if not np.all((lower < x) & (x < upper)):
            raise ValueError("nuts: x0 lies on one of its bounds; start strictly between them")
        self.has_both, self.has_any = np.isfinite(lower) & np.isfinite(upper), np.isfinite(lower) | np.isfinite(upper)
        self.origin = np.where(np.isfinite(lower), lower, np.where(self.has_any, upper, 0))
        self.width = np.where(self.has_both, upper - lower, np.where(np.isfinite(lower), 1, -1))
        with np.errstate(all="ignore"):
            share = (x - self.origin) / self.width
            self.first = np.where(
                self.has_both, np.log((x - lower) / (upper - x)), np.where(self.has_any, np.log(share), x)
            )

    def bounded(self, free: Tensor) -> Tensor:
        if not self.has_any.any():
            return free
        share = gk.where(self.has_both, gk.sigmoid(free), gk.exp(free)) if self.has_both.any() else gk.exp(free)
        return gk.where(self.has_any, self.origin + self.width * share, free)

    def _log_density(self, free: Tensor) -> Tensor:
        value = as_tensor("nuts: the result of log_density", self.function(self.bounded(free)))
        if value.shape or not is_float(value.dtype):
            raise TypeError(
                f"nuts: log_density returned {value.dtype} of shape {value.shape}; sum its terms to one float"
            )
        value = gk.astype(value, float64)
        if self.has_any.any():  # The logarithm of the Jacobian, but for a constant.
            value = value + gk.sum(gk.where(self.has_any, free, 0))
        if self.has_both.any():
            value = value - 2 * gk.sum(gk.where(self.has_both, gk.softplus(free), 0))
        return value

    def __call__(self, free: Tensor) -> tuple[Tensor, Tensor]:
        with rejecting_failures():
            return value_and_grad(self._log_density)(free)

    def start(self) -> tuple[np.ndarray, float, np.ndarray]:
        """The first position, density and gradient. Here a solve or a distribution that fails raises, to say why."""
        traced = trace("nuts", lambda free: value_and_grad(self._log_density)(free), [(self.first.shape, float64)])
        closure = Closure(traced)
        if closure.changed:
            raise RuntimeError(
                "nuts: log_density draws random numbers or changes a tensor from outside, so it is not one density; "
                "do that before the call, and put a module with dropout or batch norm in eval() mode"
            )
        value, gradient = closure.body(traced).evaluate([*[node.value for node in closure.constants], self.first])
        if not np.isfinite(value):
            raise ValueError(
                f"nuts: log_density is {value} at x0; start where the density is positive and finite, and give "
                "bounds=(lower, upper) for variables that have them"
            )
        if not np.isfinite(gradient).all():
            leaves, structure = tree.flatten(self.packing.unpack(gradient))
            names = [
                name for name, leaf in zip(tree.leaf_names(structure, "x0"), leaves) if not gk.isfinite(leaf).all()
            ]
            raise ValueError(
                f"nuts: the gradient of log_density by {', '.join(names)} is not finite at x0; start somewhere else"
            )
        return self.first, float(value), gradient

    def unpack(self, positions: np.ndarray) -> Any:
        """Draws in rows, nested as the start was."""
        return vmap(vmap(self.packing.unpack))(self.bounded(gk.asarray(positions)))
