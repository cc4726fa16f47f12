"""Half precision, which `torch.optim.Muon` needs. It lives inside a trace alone, as float32 that has been rounded."""

from __future__ import annotations

import math

import torch

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import DType, float32, float64
from gradkiln.core.node import Node
from gradkiln.functions import namespace as gk
from gradkiln.pytorch.arrays import dtype_of
from gradkiln.tensors.tensor import read, wrap

HALVES = (torch.bfloat16, torch.float16)
ROUND_ONCE = frozenset(["_to_copy", "addmm", "bmm", "clamp", "clone", "copy", "div", "linalg_vector_norm", "mm", "mul"])
"""PyTorch computes these in float32 and rounds the result. Others round their constants too, or each step."""
WIDEN = frozenset(["add", "sub"])
"""These are exact where the result has a wider type."""


def held_as(dtype: torch.dtype) -> DType:
    return float32 if dtype in HALVES else dtype_of(dtype)


def converted(node: Node, dtype: torch.dtype) -> Node:
    """To the type that holds this one, and to its nearest value."""
    node = cast(node, held_as(dtype))
    if dtype not in HALVES:
        return node
    x, limits = wrap(cast(node, float64)), torch.finfo(dtype)
    # Veltkamp's splitting keeps the leading digits, and sends a tie to the even one.
    stretched, least = x * (2.0**52 * limits.eps + 1), limits.smallest_normal * limits.eps
    nearest = gk.where(gk.abs(x) < limits.smallest_normal, gk.rint(x / least) * least, stretched + (x - stretched))
    return cast(read(gk.where(gk.abs(nearest) <= limits.max, nearest, x * math.inf)), float32)
