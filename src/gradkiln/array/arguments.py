"""What the namespace's functions share: PyTorch's spellings, and results that equal their input."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from gradkiln.array.tensor import Tensor, view_of, wrap
from gradkiln.core.node import IDENTITY, Node, apply

Result = TypeVar("Result")

_SPELLINGS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}


def accepts_dim(
    function: Callable[..., Result], ambiguity: Callable[[dict[str, Any]], str | None] | None = None
) -> Callable[..., Result]:
    """Let `function` take PyTorch's `dim=` and `keepdim=`, unless `ambiguity(keywords)` gives a reason not to."""
    name = function.__name__

    @functools.wraps(function)
    def respelled(*arguments: Any, **keywords: Any) -> Result:
        if keywords:
            if ambiguity is not None and "dim" in keywords and (reason := ambiguity(keywords)):
                raise TypeError(f"{name}: {reason}")
            if keywords.pop("out", None) is not None:  # `np.sum(tensor)` calls the method with out=None.
                raise TypeError(f"{name}: out= is not supported; assign the result, as in out[...] = {name}(x)")
            for theirs in _SPELLINGS.keys() & keywords.keys():
                if _SPELLINGS[theirs] in keywords:
                    raise TypeError(f"{name}: got both {theirs}= and {_SPELLINGS[theirs]}=; give one")
                keywords[_SPELLINGS[theirs]] = keywords.pop(theirs)
        return function(*arguments, **keywords)

    return respelled


def distinct(source: Node, node: Node) -> Node:
    """`node`, which is never `source` itself where that would give two tensors one place on a tape."""
    if node is source and node.dtype.kind == "f" and (node.tracked or node.value is None):
        return apply(IDENTITY, (node,))
    return node


def derived(source: Node, node: Node) -> Tensor:
    """A new tensor for `node`, computed from `source` by steps that may all have been skipped."""
    return wrap(distinct(source, node))


def viewed(x: Any, source: Node, node: Node) -> Tensor:
    """`derived` for a view of `x`, whose node is `source`."""
    return view_of(x, distinct(source, node))
