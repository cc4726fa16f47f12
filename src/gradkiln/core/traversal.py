"""The one graph traversal. It is iterative, so depth is no limit."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter

from gradkiln.core.node import Node

_serial = attrgetter("serial")


def is_symbolic(node: Node) -> bool:
    return node.value is None


def ordered(roots: Iterable[Node], descend: Callable[[Node], object] = is_symbolic) -> list[Node]:
    """The roots and what they are computed from, oldest first, looking only behind nodes that pass `descend`."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if descend(node):
            for operand in node.inputs:
                if operand not in seen:
                    seen.add(operand)
                    stack.append(operand)
    return sorted(seen, key=_serial)


def dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """`sources` and those of the ordered `nodes` that are computed from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found
