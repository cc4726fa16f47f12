"""What a solve that fails does: it raises, or gives NaN where the caller can try somewhere else."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gradkiln.core.context import context
from gradkiln.functions import namespace as gk
from gradkiln.primitives.control.host import check
from gradkiln.tensors import tree
from gradkiln.tensors.modes import Mode
from gradkiln.tensors.tensor import Tensor, read


@dataclass(frozen=True)
class _Rejecting:
    """The mode is held as the thread's observer, because `jit` keeps a separate version for each observer."""

    outer: Callable[..., None] | None

    def __call__(self, node: Any, inputs: tuple[Any, ...]) -> None:
        if self.outer is not None:
            self.outer(node, inputs)


class rejecting_failures(Mode):
    """A context manager and decorator under which a solve that fails gives NaN and `success=False`, and does not raise.

    The mode belongs to the thread, and compiled functions are compiled once more for it. `minimize`, `least_squares`
    and the sampler turn it on for their trial points.
    """

    def _switch_on(self) -> None:
        if not is_rejecting():
            context.observer = _Rejecting(context.observer)


def is_rejecting() -> bool:
    return isinstance(context.observer, _Rejecting)


def guarded(values: Any, failures: Mapping[str, Tensor], rejects: bool) -> Any:
    """`values` if none of the flags in `failures` is set. Otherwise NaN if it `rejects`, or an error with that text."""
    if not rejects:
        for message, failed in failures.items():
            check(read(~failed), message, RuntimeError)
        return values
    failed = gk.any(gk.stack(list(failures.values())))
    # A product, unlike `where`, makes the derivatives NaN too.
    return tree.map_leaves(lambda value: value * gk.where(failed, math.nan, gk.ones((), dtype=value.dtype)), values)
