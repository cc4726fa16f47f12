"""The operations that only a symbolic graph has. A run resolves them, so the compiler never meets one.

A graph's placeholders carry a parameter too: `name` if they are fed, or `variable`, a position in the graph's list.
"""

from __future__ import annotations

from typing import Any, NoReturn

from gradkiln.core.dtypes import DType, bool_
from gradkiln.core.node import PLACEHOLDER, Node, apply_symbolic
from gradkiln.core.primitive import Primitive
from gradkiln.core.shapes import Shape


def _never(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("this operation belongs to a symbolic graph; run it with a graph.Session")


def _same(change: Node, *_: Node) -> Node:
    return change


def _not_unrolled(*_: Any) -> NoReturn:
    raise TypeError("over_time: a derivative through one step is not that of the sequence; unroll the graph first")


AFTER = Primitive("after", lambda first, value: value.type, _never, partials=(None, _same))
"""`value`, once `first` has been evaluated."""
ASSIGN = Primitive("assign", lambda value, variable: value.type, _never)
"""`value`, which the variable takes when the run ends."""
WRITE = Primitive("write", lambda before, value, variable: value.type, _never)
"""An in-place change, which reads made later in the block see if the run includes it."""
CASE = Primitive("case", lambda selector, case, count: ((), bool_), _never)
"""Whether a switch's variable chooses this one of `count` cases."""
STATE = Primitive("state", lambda initial: initial.type, _never, partials=(_same,))
OVER_TIME = Primitive(
    "over_time", lambda x, steps: ((steps, *x.shape), x.dtype), _never, vjp=_not_unrolled, jvp=_not_unrolled
)

MARKS = (AFTER, ASSIGN, WRITE, CASE, STATE, OVER_TIME)


def after(first: Node, value: Node) -> Node:
    return apply_symbolic(AFTER, (first, value))


def feed(name: str, shape: Shape, dtype: DType) -> Node:
    return Node(PLACEHOLDER, (), {"name": name}, shape, dtype, None, 0)


def is_feed(node: Node) -> bool:
    return node.primitive is PLACEHOLDER and "name" in node.params


def is_read(node: Node) -> bool:
    return node.primitive is PLACEHOLDER and "variable" in node.params
