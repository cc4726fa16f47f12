"""float16 and bfloat16. Rules compute in float32, and each result is rounded, as PyTorch's kernels for the CPU do."""

from __future__ import annotations

from typing import Any

import torch

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import DType, float32, is_half
from gradkiln.core.node import Node
from gradkiln.pytorch.arrays import dtype_of
from gradkiln.pytorch.sizes import real_of
from gradkiln.staging.stand_ins.base import shadow
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, wrap

HALVES = (torch.bfloat16, torch.float16)
_KEEP_A_SECOND_NUMBER = frozenset(["mul", "div", "floor_divide"])
_CONVERT_OPERANDS = _KEEP_A_SECOND_NUMBER | {
    *("add", "sub", "rsub", "remainder", "fmod", "pow", "atan2", "hypot", "xlogy", "special_xlog1py"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isin", "bucketize", "searchsorted"),
    *("hardshrink", "softshrink", "hardshrink_backward", "softshrink_backward"),
}
NEED_FLOAT32 = frozenset(["nextafter", "histc", "grid_sampler_2d", "grid_sampler_3d", "linalg_matrix_exp"])
"""In a half type PyTorch is far from its own result in float32: it picks other bins or pixels, or overflows."""
_CONVERT_TO_DTYPE = frozenset(["sum", "nansum", "prod", "cumsum", "cumprod", "_safe_softmax"])


def computed_in(dtype: torch.dtype) -> DType:
    return float32 if dtype in HALVES else dtype_of(dtype)


def widened(node: Node) -> Node:
    return cast(node, float32) if is_half(node.dtype) else node


def rounded(value: Any, dtype: torch.dtype) -> Tensor:
    """A number or a tensor as float32, at the nearest value that the half type has."""
    return wrap(widened(cast(node_of("jit", value, float32), dtype_of(dtype))))


def _is_an_operand(value: Any) -> bool:
    return isinstance(value, torch.Tensor | int | float | complex)


def rounded_operands(stem: str, named: dict[str, Any]) -> dict[str, torch.dtype]:
    """The arguments that PyTorch converts to a half type before it computes. So `x == 0.1` can hold there."""
    if stem in _CONVERT_TO_DTYPE and named.get("dtype") in HALVES:
        return {"self": named["dtype"]}
    if stem not in _CONVERT_OPERANDS or not any(getattr(own, "dtype", None) in HALVES for own in named.values()):
        return {}
    given = {name: shadow(real_of(own)) for name, own in named.items() if name not in ("out", "sorter", "grad_input")}
    names = [name for name, own in given.items() if _is_an_operand(own)]
    first, second = (given[name] for name in names[:2])
    if (dtype := torch.result_type(first, second)) not in HALVES:
        return {}
    if stem in _KEEP_A_SECOND_NUMBER and (not isinstance(second, torch.Tensor) or not second.ndim):
        del names[1]
    names = [name for name in names if type(given[name]) is not bool]  # These are exact, and some are options.
    return {name: dtype for name in names if getattr(given[name], "dtype", None) != dtype}
