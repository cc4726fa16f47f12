"""Running sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gradkiln.array.operands import node_of
from gradkiln.array.tensor import Tensor, wrap
from gradkiln.core.basics import cast, full, reshape
from gradkiln.core.dtypes import DType, as_dtype, int64, uint64
from gradkiln.core.node import Node
from gradkiln.core.shapes import normalize_axis
from gradkiln.primitives.cumulative import running_product, running_sum
from gradkiln.primitives.movement import concatenate, move_axis

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum"]


def sum_dtype(function: str, own: DType, wanted: Any) -> DType:
    if wanted is not None:
        return as_dtype(function, wanted)
    return own if own.kind == "f" else uint64 if own.kind == "u" else int64


def _running(
    function: str, accumulate: Callable[[Node], Node], x: Node, axis: Any, dtype: Any, initial: int | None
) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ValueError(f"{function}: got shape {x.shape} and no axis; name one, or flatten the tensor first")
    x = cast(x if x.shape else reshape(x, (1,)), sum_dtype(function, x.dtype, dtype))
    axis = normalize_axis(function, 0 if axis is None else axis, x.ndim)
    result = accumulate(move_axis(x, axis, x.ndim - 1))
    if initial is not None:
        result = concatenate([full((*result.shape[:-1], 1), initial, x.dtype), result], x.ndim - 1)
    return wrap(move_axis(result, x.ndim - 1, axis))


def cumulative_sum(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """Running sums along `axis`, which a vector may leave out. `include_initial` puts 0 in front."""
    node = node_of("cumulative_sum", x)
    return _running("cumulative_sum", running_sum, node, axis, dtype, 0 if include_initial else None)


def cumulative_prod(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """Running products along `axis`, which a vector may leave out. `include_initial` puts 1 in front."""
    node = node_of("cumulative_prod", x)
    return _running("cumulative_prod", running_product, node, axis, dtype, 1 if include_initial else None)


def _numpy_style(function: str, accumulate: Callable[[Node], Node], x: Any, axis: Any, dtype: Any) -> Tensor:
    node = node_of(function, x)
    node = reshape(node, (math.prod(node.shape),)) if axis is None else node
    return _running(function, accumulate, node, axis, dtype, None)


def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running sums along `axis`, or of the flattened tensor."""
    return _numpy_style("cumsum", running_sum, x, axis, dtype)


def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running products along `axis`, or of the flattened tensor."""
    return _numpy_style("cumprod", running_product, x, axis, dtype)
