"""From a counter to random words, and from those to floats."""

from __future__ import annotations

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import DType, float32, int32, int64
from gradkiln.core.node import Node
from gradkiln.primitives.elementwise.logic import bitwise_right_shift


def mix(word: Node) -> Node:
    word = (word ^ bitwise_right_shift(word, 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ bitwise_right_shift(word, 27)) * 0x94D049BB133111EB
    return word ^ bitwise_right_shift(word, 31)


def unit_interval(word: Node, dtype: DType) -> Node:
    """The word's top bits as a float in [0, 1). Vector units convert signed integers best."""
    bits, integer = (24, int32) if dtype == float32 else (53, int64)
    return cast(cast(bitwise_right_shift(word, 64 - bits), integer), dtype) * 2.0**-bits
