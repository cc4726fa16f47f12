"""Nested parameters as the one vector that a solver works on."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, reshape
from gradkiln.core.context import context
from gradkiln.core.devices import is_on_gpu
from gradkiln.core.dtypes import float32, float64, is_complex, is_float
from gradkiln.core.node import Node, constant
from gradkiln.primitives.arrays.movement import slice_axis
from gradkiln.tensors import tree
from gradkiln.tensors.operands import Parameter, is_weak, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap


def _is_numbers(value: Any) -> bool:
    return type(value) is list and bool(value) and all(is_weak(item) or _is_numbers(item) for item in value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(item is None or np.isscalar(item) for item in value)


def _filled(bound: Any, absent: float) -> np.ndarray:
    array = np.asarray(bound)
    return np.where(np.equal(array, np.array(None)), absent, array).astype(np.float64)


def _completed(bound: Any, start: Any, absent: float) -> Any:
    """A dict of bounds needs only the names that have one."""
    if not (isinstance(bound, dict) and isinstance(start, dict) and bound.keys() <= start.keys()):
        return bound
    whole = copy.copy(start)
    for name, part in start.items():
        given = name in bound
        whole[name] = _completed(bound[name], part, absent) if given else tree.map_leaves(lambda _: absent, part)
    return whole


def _start(function: str, leaf: Any) -> Node:
    if is_complex(node_of(function, leaf).dtype):
        raise TypeError(f"{function}: x0 is complex; pass its two parts, and join them in the function as x + 1j * y")
    node = node_of(function, leaf, float64 if is_weak(leaf) or _is_numbers(leaf) else None)
    return node if is_float(node.dtype) else cast(node, float64)


class Packing:
    """The layout of a starting point. As in SciPy, a list of numbers is one array, and numbers are float64."""

    def __init__(self, function: str, x0: Any) -> None:
        if context.scope is not None:
            raise RuntimeError(
                f"{function}: called inside {context.scope.name}, but it compiles what it needs by itself; "
                "call it outside, or write the iteration with gk.scan or gk.while_loop"
            )
        self.function, self._x0 = function, x0
        leaves, self.structure = tree.flatten(x0, _is_numbers)
        self.frozen = {
            place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Parameter) and not leaf.requires_grad
        }
        nodes = [_start(function, leaf) for leaf in self._free(leaves)]
        if any(is_on_gpu(node.value) for node in nodes):
            raise ValueError(f"{function}: x0 is on 'cuda', but the solver runs on the CPU; pass x0.cpu()")
        self.types = [node.type for node in nodes]
        if not sum(node.value.size for node in nodes):
            raise ValueError(f"{function}: x0 holds no numbers that may change; pass the parameters' starting values")
        self.start: np.ndarray = np.concatenate([node.value.ravel() for node in nodes])
        self.is_single = np.concatenate([np.full(node.value.size, node.dtype == float32) for node in nodes])
        for name, node in zip(self._free(tree.leaf_names(self.structure, "x0")), nodes):
            if not np.isfinite(node.value).all():
                raise ValueError(f"{function}: {name} holds NaN or infinity; start from finite values")

    def _free(self, entries: list[Any]) -> list[Any]:
        """Of one entry for each leaf, those that the solver may change."""
        return [entry for place, entry in enumerate(entries) if place not in self.frozen]

    def unpack(self, vector: Tensor | np.ndarray, frozen: Callable[[Tensor], Tensor] = Tensor.detach) -> Any:
        """The parameters, nested and typed as the starting point is. A frozen one goes through `frozen`."""
        whole = read(vector) if isinstance(vector, Tensor) else constant(np.array(vector))
        leaves, offset = [], 0
        for shape, dtype in self.types:
            size = math.prod(shape)
            leaves.append(wrap(cast(reshape(slice_axis(whole, 0, offset, size), shape), dtype)))
            offset += size
        for place, leaf in self.frozen.items():
            leaves.insert(place, frozen(leaf))
        return self.structure.unflatten(leaves)

    def rounded(self, vector: np.ndarray) -> np.ndarray:
        """A float64 vector, with each number rounded to its parameter's type."""
        with np.errstate(over="ignore"):
            return np.where(self.is_single, vector.astype(float32), vector)

    def bind(self, function: Callable[..., Any], args: Any) -> Callable[[Tensor], Any]:
        """`function(parameters, *args)` as a function of the vector. One argument needs no tuple."""
        extra = args if isinstance(args, tuple) else (args,)
        return lambda vector: function(self.unpack(vector), *extra)

    def limits(self, bounds: Any) -> tuple[np.ndarray, np.ndarray]:
        """The vectors of lower and upper bounds, from (lower, upper) or from a list with such a pair per number."""
        is_listed = isinstance(bounds, list) or (isinstance(bounds, tuple) and len(bounds) != 2)
        if hasattr(bounds, "lb") and hasattr(bounds, "ub"):  # SciPy's `Bounds`.
            lower, upper = np.asarray(bounds.lb, float64), np.asarray(bounds.ub, float64)
            if {lower.shape, upper.shape} - {(), (1,), self.start.shape}:
                raise ValueError(f"{self.function}: got bounds={bounds!r:.60}; x0 holds {self.start.size} numbers")
        elif is_listed and len(bounds) == self.start.size and all(map(_is_pair, bounds)):
            lower, upper = (_filled(side, absent) for side, absent in zip(zip(*bounds), (-np.inf, np.inf)))
        elif not isinstance(bounds, tuple) or len(bounds) != 2:
            raise ValueError(
                f"{self.function}: got bounds={bounds!r:.60}; pass one tuple (lower, upper), each of them None, a "
                f"number or nested like x0, or a list of {self.start.size} tuples (lower, upper)"
            )
        elif self.start.size == 2 and all(map(_is_pair, bounds)) and self.function != "least_squares":
            # SciPy's `minimize` reads this as a pair for each number, and its `least_squares` as (lower, upper).
            raise ValueError(
                f"{self.function}: bounds={bounds!r} can be read two ways; write [(lower, upper), (lower, upper)]"
            )
        else:
            lower, upper = self._limit(bounds[0], -np.inf), self._limit(bounds[1], np.inf)
        lower, upper = self.rounded(lower), self.rounded(upper)  # This broadcasts them.
        if not np.all((lower <= self.start) & (self.start <= upper)):
            raise ValueError(f"{self.function}: x0 is outside bounds=(lower, upper); start within them")
        return lower, upper

    def _limit(self, bound: Any, absent: float) -> np.ndarray:
        try:
            uniform = bound is None or is_weak(bound)
            bound = _completed(bound, self._x0, absent)
            parts = [bound] * len(self.types) if uniform else self._free(self.structure.flatten_up_to(bound))
            arrays = [np.broadcast_to(_filled(part, absent), shape) for part, (shape, _) in zip(parts, self.types)]
            return np.concatenate([array.ravel() for array in arrays])
        except ValueError as error:
            raise ValueError(f"{self.function}: each bound must be nested and shaped like x0: {error}") from None


def scipy_optimize(function: str) -> Any:
    try:
        import scipy.optimize
    except ImportError as error:
        raise ImportError(f"{function}: this method is SciPy's; install it with pip install scipy") from error
    return scipy.optimize
