"""Weights that lie in a file of their own, which a retrained model's file can replace.

The compiler must not shape the code by their values, as it would for a constant that is all zeros or has one element.
So they stay inputs through every pass on the graph, and only lowering learns that they are known, and packs them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from gradkiln.core.body import Body, cut
from gradkiln.core.context import pristine
from gradkiln.core.memory import ALIGNMENT
from gradkiln.core.node import Node
from gradkiln.export.capture import Function, Variable
from gradkiln.primitives.elementwise.halves import WIDEN

WEIGHTS_VERSION = 1
MAGIC = int.from_bytes(b"gradkiln", "little")

HEAD_BYTES = ALIGNMENT
"""Eight words: the magic, the version, the code's stamp, the size, two sums of all the rest and two of samples."""
TAIL_BYTES = 8
"""The stamp again, so that a file which was cut short always differs in the first of the samples."""

_SAMPLES = 128
"""About so many words are summed by each call, which has no time for them all."""
_SUMMED_AT_ONCE = 1 << 20


def _known_nodes(function: Function, recipes: dict[Hashable, int]) -> dict[Node, Hashable]:
    """The nodes that the weights alone decide, each with a key: its weight, or its number among the `recipes`."""
    inputs = zip(function.body.inputs, function.inputs)
    keys: dict[Node, Hashable] = {node: variable for node, variable in inputs if variable.kind == "weight"}

    def key(node: Node) -> Hashable:
        return keys[node] if node.value is None else (node.type, hashlib.sha256(node.value.tobytes()).digest())

    for node in function.body.steps:
        primitive = node.primitive
        if (
            not (
                primitive.many or primitive.fallible or primitive.name == "broadcast_to" or primitive in WIDEN.values()
            )
            and any(operand in keys for operand in node.inputs)
            and all(operand in keys or operand.value is not None for operand in node.inputs)
        ):
            recipe = (primitive, repr(node.params), *map(key, node.inputs))
            keys[node] = recipes.setdefault(recipe, len(recipes))
    return keys


def with_weights_folded(functions: Sequence[Function]) -> list[Function]:
    """Compute now what the weights alone decide. Those values become each function's last inputs, in their place."""
    folded: dict[Hashable, Variable] = {}
    recipes: dict[Hashable, int] = {}
    results = []
    for function in functions:
        body, keys = function.body, _known_nodes(function, recipes)
        used = [operand for node in body.steps if node not in keys for operand in node.inputs] + list(body.outputs)
        wanted = [node for node in dict.fromkeys(used) if node in keys]
        weights = {node: own.value for node, own in zip(body.inputs, function.inputs) if node in keys}
        others = {node: own for node, own in zip(body.inputs, function.inputs) if node not in keys}
        values = Body(weights, wanted).evaluate(weights.values())
        variables = [folded.setdefault(keys[node], Variable("", "weight", own)) for node, own in zip(wanted, values)]
        with pristine(recording=0):
            body = cut([*others, *wanted], body.outputs, body.effects)
        results.append(replace(function, body=body, inputs=[*others.values(), *variables]))
    return results


def sample_step(file_bytes: int) -> int:
    """How many 32-bit words apart the samples lie. It is odd, so that they do not all fall in the gaps of rows."""
    return (file_bytes - HEAD_BYTES) // 4 // _SAMPLES | 1


def _sums(words: np.ndarray) -> list[int]:
    """Fletcher's, modulo 2**64: that of the words, and that of its running values, which depends on their order."""
    low = high = 0
    for start in range(0, len(words), _SUMMED_AT_ONCE):
        running = np.cumsum(words[start : start + _SUMMED_AT_ONCE], dtype=np.uint64)
        high += low * len(running) + int(running.sum())
        low += int(running[-1])
    return [low % 2**64, high % 2**64]


def weights_file(stamp: int, arrays: Sequence[np.ndarray]) -> bytes:
    """Each array starts on a cache line. Everything is little-endian, and the sums run from the end to the head."""
    parts = [np.asarray(array, array.dtype.newbyteorder("<")).tobytes() for array in arrays]
    content = b"".join(
        [*[part + bytes(-len(part) % ALIGNMENT) for part in parts], stamp.to_bytes(TAIL_BYTES, "little")]
    )
    size, words = HEAD_BYTES + len(content), np.frombuffer(content, "<u4")[::-1]
    head = [MAGIC, WEIGHTS_VERSION, stamp, size, *_sums(words), *_sums(words[:: sample_step(size)])]
    return np.array(head, "<u8").tobytes() + content
