"""Telling that two graphs compute the same, by value numbering."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gradkiln.core.dtypes import is_complex
from gradkiln.core.node import Node, has_effects

Table = dict[Hashable, int]
"""The number of each distinct computation."""


class Structure:
    """A large key whose hash is taken once."""

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._hash == other._hash and self.parts == other.parts


def _unbroadcast(array: np.ndarray) -> np.ndarray:
    return array[(*[slice(None) if stride else slice(1) for stride in array.strides], ...)]


def uniform_value(array: np.ndarray) -> Any:
    """The one value that all elements have, bit for bit, or None."""
    if array.size == 0:
        return None
    array = _unbroadcast(array)
    if array.size > 1:
        for part in (array.real, array.imag) if is_complex(array.dtype) else (array,):
            bits = part.view(f"u{part.itemsize}")
            if bits.flat[0] != bits.flat[-1] or bits.min() != bits.max():
                return None
    return array.flat[0]


def identity_of(node: Node) -> Any:
    """The node, or for a constant that has one value throughout, something equal for all such."""
    value = None if node.value is None else uniform_value(node.value)
    return node if value is None else (node.shape, node.dtype, value.tobytes())


def key_of(value: Any) -> Any:
    """Something hashable that is equal for equal parameters or constants."""
    if type(value) is int or type(value) is str:
        return value
    if isinstance(value, tuple | list | dict):
        return tuple(map(key_of, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        own = _unbroadcast(value) if value.shape else value
        return own.shape, own.dtype, hashlib.blake2b(own.tobytes()).digest() if value.shape else own.tobytes()
    if isinstance(value, float | np.generic):  # As text, -0 differs from 0 and NaN equals itself.
        return type(value), repr(value)
    if not isinstance(value, Hashable):
        return object()  # Equal to nothing.
    return type(value), getattr(value, "structure", value)


def value_numbers(inputs: Sequence[Node], nodes: Sequence[Node], table: Table) -> dict[Node, int]:
    """Number the ordered `nodes`. In graphs that share `table`, equal numbers mean equal values for equal inputs."""
    numbers = {node: table.setdefault((place, node.type), len(table)) for place, node in enumerate(inputs)}
    effects = itertools.count()
    for node in nodes:
        key: Hashable
        if node in numbers:
            continue
        if node.value is not None:
            key = node.type, key_of(node.value)
        else:
            # Two effects stay two, and an error names its own line.
            role = next(effects) if has_effects(node) else None, node.source if node.primitive.fallible else None
            params = [(name, key_of(value)) for name, value in node.params.items()]
            key = node.primitive, role, *[numbers[operand] for operand in node.inputs], *params
        numbers[node] = table.setdefault(key, len(table))
    return numbers
