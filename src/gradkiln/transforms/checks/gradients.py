"""Comparing derivatives with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.core.dtypes import complex128, float32, float64, is_complex, is_differentiable, is_half, part_of
from gradkiln.tensors import tree
from gradkiln.tensors.operands import as_tensor, node_of
from gradkiln.tensors.tensor import Tensor, wrap
from gradkiln.transforms.differentiation import jvp, vjp

Flat = Callable[..., list[Tensor]]

_MODE_NAMES = {"fwd": "forward", "rev": "reverse"}
# The step, and the relative and absolute tolerances.
_DEFAULTS = {float32: (4e-3, 1e-2, 1e-3), float64: (4e-6, 1e-5, 1e-8)}


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or (
        isinstance(leaf, Tensor | np.ndarray | np.generic) and is_differentiable(leaf.dtype)
    )


def check_grads(
    function: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raise AssertionError unless the derivatives of `function(*args)` agree with central differences.

    Every mixture of the `modes` is tried up to `order`, by each float in the nested `args`, along seeded random
    directions. The step `eps` and the tolerances suit the data type unless given; float64 makes the test far sharper.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"check_grads: got {type(args).__name__} as args; pass a tuple, as in check_grads(f, (x,))")
    if order < 1 or not modes or not set(modes) <= set(_MODE_NAMES):
        raise ValueError(f"check_grads: got order={order}, modes={modes!r}; use order >= 1 and a tuple of 'fwd', 'rev'")
    leaves, structure = tree.flatten(tuple(args))
    active = [position for position, leaf in enumerate(leaves) if _is_float(leaf)]
    names = tree.leaf_names(structure, "args")

    def flat(*values: Tensor) -> list[Tensor]:
        given = dict(zip(active, values))
        returned = function(*structure.unflatten(given.get(position, leaf) for position, leaf in enumerate(leaves)))
        return [as_tensor("check_grads", leaf) for leaf in tree.flatten(returned)[0] if _is_float(leaf)]

    point = [np.array(leaves[position]) for position in active]
    types = {value.dtype for value in flat(*map(_tensor, point))}
    if not point or not types:
        raise TypeError("check_grads: there is nothing to check; the arguments and the result must both hold floats")
    types.update(array.dtype for array in point)
    if any(map(is_half, types)):
        raise TypeError("check_grads: half-size floats are too coarse for finite differences; use float32 or float64")
    defaults = _DEFAULTS[float32 if float32 in map(part_of, types) else float64]
    settings = [default if given is None else given for given, default in zip((eps, rtol, atol), defaults)]
    _Checker(modes, *settings).check(flat, point, [names[position] for position in active], order, [])


def _tensor(array: np.ndarray) -> Tensor:
    return wrap(node_of("check_grads", array, array.dtype))


def _joined(values: Sequence[Any]) -> np.ndarray:
    arrays = [np.asarray(value).ravel() for value in values]
    return np.concatenate(arrays, dtype=complex128 if any(is_complex(own.dtype) for own in arrays) else float64)


class _Checker:
    def __init__(self, modes: Sequence[str], step: float, rtol: float, atol: float) -> None:
        self.modes, self.step, self.rtol, self.atol = modes, step, rtol, atol
        self.generator = np.random.default_rng(0)

    def random_like(self, value: Any) -> np.ndarray:
        """Never near zero, where it would hide an element's error."""

        def part() -> np.ndarray:
            return self.generator.choice([-1.0, 1.0], value.shape) * self.generator.uniform(0.5, 1.5, value.shape)

        return np.asarray(part() + 1j * part() if is_complex(value.dtype) else part(), value.dtype)

    def difference(
        self, function: Flat, point: list[np.ndarray], position: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A direction for one argument, the slope along it, and the rounding error that the slope may have."""
        centre = point[position]
        step = self.step * np.maximum(1, np.abs(centre) / 100) * self.random_like(centre)
        ends = [np.asarray(centre + sign * step, centre.dtype) for sign in (1, -1)]
        above, below = (function(*map(_tensor, [*point[:position], end, *point[position + 1 :]])) for end in ends)
        noise = _joined([8 * np.finfo(value.dtype).eps * np.abs(np.asarray(value)) for value in above]) / self.step
        direction = np.asarray((ends[0] - ends[1]) / (2 * self.step), centre.dtype)
        return direction, (_joined(above) - _joined(below)) / (2 * self.step), noise

    def check(self, function: Flat, point: list[np.ndarray], names: list[str], order: int, path: list[str]) -> None:
        tensors = tuple(map(_tensor, point))
        weights = [self.random_like(value) for value in function(*tensors)]
        pulled = vjp(function, *tensors)[1](list(map(_tensor, weights))) if "rev" in self.modes else None
        for position, name in enumerate(names):
            with np.errstate(invalid="ignore"):
                direction, slope, noise = self.difference(function, point, position)
            allowed = self.atol + self.rtol * np.abs(slope) + noise
            if "fwd" in self.modes:
                tangents = [direction if index == position else np.zeros_like(x) for index, x in enumerate(point)]
                found = _joined(jvp(function, tensors, tuple(map(_tensor, tangents)))[1])
                _compare(found, slope, allowed, name, ["fwd", *path])
            if pulled is not None:
                found = _joined([pulled[position]]) @ _joined([direction])
                seed = _joined(weights)
                # A transpose keeps only the real part of this pairing, unless the function is holomorphic.
                _compare(found.real, (seed @ slope).real, np.linalg.norm(seed * allowed), name, ["rev", *path])
        if order == 1:
            return
        directions = tuple(_tensor(self.random_like(array)) for array in point)
        derived: dict[str, Flat] = {
            "fwd": lambda *values: list(jvp(function, values, directions)[1]),
            "rev": lambda *values: list(vjp(function, *values)[1](list(map(_tensor, weights)))),
        }
        for mode in self.modes:
            self.check(derived[mode], point, names, order - 1, [mode, *path])


def _compare(found: Any, expected: Any, allowed: Any, name: str, path: list[str]) -> None:
    found, expected = np.ravel(found), np.ravel(expected)
    wrong = np.flatnonzero(~((np.abs(found - expected) <= allowed) & np.isfinite(expected)))
    if wrong.size:
        raise AssertionError(
            f"check_grads: the derivative of order {len(path)} by {name}, in "
            f"{' over '.join(_MODE_NAMES[mode] for mode in path)} mode, is {found[wrong[0]]:.8g} along a random "
            f"direction, but finite differences give {expected[wrong[0]]:.8g}. Correct the rule; or, if the function "
            "has a kink or changes quickly near this point, move the point or pass a smaller eps"
        )
