"""Nested tensors as one vector."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from gradkiln.core.basics import cast, reshape, zeros
from gradkiln.core.dtypes import float32, is_complex
from gradkiln.primitives.arrays.movement import concatenate, slice_axis
from gradkiln.primitives.complexes.parts import real
from gradkiln.tensors import tree
from gradkiln.tensors.arguments import derived
from gradkiln.tensors.operands import node_of, promoted, stored_node
from gradkiln.tensors.tensor import Tensor, wrap


def ravel_pytree(pytree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """All the numbers of a tensor, container or module as one vector, and the function that nests such a vector again.

    The vector has the leaves' common type. If that is not their own, that function converts each back.
    """
    leaves, structure = tree.flatten(pytree)
    nodes = promoted("ravel_pytree", *leaves) if leaves else []
    types = [stored_node("ravel_pytree", leaf).type for leaf in leaves]
    is_mixed = any(dtype != nodes[0].dtype for _, dtype in types)
    sizes = [math.prod(shape) for shape, _ in types]
    *starts, total = itertools.accumulate(sizes, initial=0)

    def unravel(vector: Any) -> Any:
        whole = node_of("ravel_pytree", vector)
        if whole.shape != (total,):
            raise ValueError(f"ravel_pytree: got shape {whole.shape} to unravel; pass a vector of shape ({total},)")
        parts = []
        for start, size, (shape, dtype) in zip(starts, sizes, types):
            part = reshape(slice_axis(whole, 0, start, size), shape)
            if is_mixed:
                part = cast(real(part) if is_complex(nodes[0].dtype) and not is_complex(dtype) else part, dtype)
            parts.append(part)
        return structure.unflatten(derived(whole, part) for part in parts)

    if not nodes:
        return wrap(zeros((0,), float32)), unravel
    return derived(nodes[0], concatenate([reshape(node, (size,)) for node, size in zip(nodes, sizes)], 0)), unravel
