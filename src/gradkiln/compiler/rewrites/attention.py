"""Choosing between attention in blocks and the plain products, which fuse with their neighbours."""

from __future__ import annotations

from collections.abc import Mapping

from gradkiln.core import dim
from gradkiln.core.node import Node
from gradkiln.core.primitive import Primitive, Rule
from gradkiln.primitives.attention.blocks import LANES, attention_in_blocks, attention_vjp_in_blocks
from gradkiln.primitives.attention.whole import ATTENTION, ATTENTION_VJP, LONG_ATTENTION

_IN_BLOCKS: dict[Primitive, tuple[Rule, int]] = {
    ATTENTION: (attention_in_blocks, 0),
    ATTENTION_VJP: (attention_vjp_in_blocks, 4),
}


def is_long_attention(node: Node, bounds: Mapping[str, int]) -> bool:
    if node.primitive not in _IN_BLOCKS:
        return False
    first = _IN_BLOCKS[node.primitive][1]
    queries, values = (dim.bind(node.inputs[place].shape, bounds) for place in (first, first + 2))
    return 0 not in queries + values and queries[-2] >= LANES and values[-2] >= LONG_ATTENTION


def definition_for_the_cpu(node: Node) -> Rule | None:
    return _IN_BLOCKS[node.primitive][0] if is_long_attention(node, {}) else node.primitive.decompose
