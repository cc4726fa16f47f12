"""Constraints in SciPy's forms, as rows that must each be zero or not be negative."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradkiln.functions import namespace as gk
from gradkiln.solvers.flatten import Packing
from gradkiln.solvers.landscape import Array
from gradkiln.solvers.unknowns import as_floats
from gradkiln.tensors import tree
from gradkiln.tensors.tensor import Tensor

_UPPER_LIMITS = {"eq": 0, "ineq": np.inf}


def _with_limits(packing: Packing, given: Any) -> tuple[Callable[[Tensor], Any], Any, Any]:
    """A function of all the numbers, with its lower and upper limits."""
    name = packing.function
    if isinstance(given, Mapping):
        if unknown := sorted(given.keys() - {"type", "fun", "args"}):
            raise ValueError(f"{name}: a constraint has the keys {unknown}; give only type, fun and args, and no jac")
        if given.get("type") in _UPPER_LIMITS and callable(given.get("fun")):
            return packing.bind(given["fun"], given.get("args", ())), 0, _UPPER_LIMITS[given["type"]]
    elif hasattr(given, "lb") and (hasattr(given, "fun") or hasattr(given, "A")):
        if np.any(given.keep_feasible):
            raise ValueError(f"{name}: keep_feasible is not supported; only bounds= hold at every trial point")
        if hasattr(given, "fun"):
            return packing.bind(given.fun, ()), given.lb, given.ub
        matrix = given.A.toarray() if hasattr(given.A, "toarray") else np.asarray(given.A)
        if matrix.shape[-1] != packing.start.size:
            raise ValueError(
                f"{name}: a constraint's matrix has shape {matrix.shape}; give it a column for each number"
            )
        return lambda vector: matrix @ vector, given.lb, given.ub
    raise TypeError(
        f"{name}: got the constraint {given!r:.60}; pass {{'type': 'eq', 'fun': g}} for g(x) = 0, {{'type': 'ineq', "
        "'fun': g} for g(x) >= 0, SciPy's LinearConstraint or NonlinearConstraint, or a list of these"
    )


def _numbers(name: str, result: Any) -> Tensor:
    return gk.concat([as_floats(f"{name}: a constraint", leaf).reshape(-1) for leaf in tree.flatten(result)[0]])


class Constraints:
    def __init__(self, packing: Packing, given: Any) -> None:
        self._name, self._parts, kinds = packing.function, [], []
        for own in given if isinstance(given, list | tuple) else [given]:
            function, *limits = _with_limits(packing, own)
            with np.errstate(all="ignore"):
                count = _numbers(self._name, function(gk.asarray(packing.start))).size
            if any(np.size(limit) not in (1, count) for limit in limits):
                raise ValueError(f"{packing.function}: a constraint gives {count} numbers; give lb and ub one for each")
            lower, upper = (np.broadcast_to(np.ravel(limit).astype(float), count) for limit in limits)
            below, above = np.isfinite(lower), np.isfinite(upper) & (lower != upper)
            self._parts.append((function, lower, upper, below, above))
            kinds += [*(lower == upper)[below], *[False] * above.sum()]
        self.is_equality: Array = np.array(kinds, bool)
        """For each row."""

    def __bool__(self) -> bool:
        return bool(self._parts)

    def rows(self, vector: Tensor) -> list[Tensor]:
        rows = []
        for function, lower, upper, below, above in self._parts:
            values = _numbers(self._name, function(vector))
            rows += [values[below] - lower[below], upper[above] - values[above]]
        return rows
