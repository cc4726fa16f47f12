"""Checking the matrices that users pass."""

from __future__ import annotations

from typing import Any

from gradkiln.core.basics import require_real
from gradkiln.core.node import Node
from gradkiln.tensors.operands import inexact, node_of


def check_matrices(function: str, x: Node, *, square: bool = False) -> Node:
    if x.ndim < 2 or (square and x.shape[-2] != x.shape[-1]):
        wanted = "a square matrix, or a stack (..., n, n)" if square else "a matrix, or a stack (..., m, n)"
        raise ValueError(f"{function}: got shape {x.shape}; pass {wanted}")
    return x


def inexact_matrices(function: str, data: Any, *, square: bool = False) -> Node:
    return inexact(check_matrices(function, node_of(function, data), square=square))


def float_matrices(function: str, data: Any, *, square: bool = False) -> Node:
    return require_real(function, inexact_matrices(function, data, square=square))
