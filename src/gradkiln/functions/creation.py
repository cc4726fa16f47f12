"""New tensors. Without `dtype=`, floats take the default float type and integers are int64."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core import basics
from gradkiln.core.basics import beside, broadcast_to, cast, reshape, transfer, where
from gradkiln.core.devices import as_device, device_of
from gradkiln.core.dim import Dim, is_negative
from gradkiln.core.dtypes import (
    DType,
    as_dtype,
    as_stored_dtype,
    complex128,
    default_float,
    float64,
    int64,
    is_complex,
    is_differentiable,
)
from gradkiln.core.node import Node, constant, stop_gradient
from gradkiln.core.shapes import as_shape, broadcast_shapes
from gradkiln.functions.indexing import converted
from gradkiln.primitives.arrays.movement import iota, iota_along, size_value
from gradkiln.primitives.elementwise.arithmetic import floor, maximum
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.transcendental import power
from gradkiln.tensors.arguments import also_spelled, derived
from gradkiln.tensors.operands import node_of, promoted, stored_node
from gradkiln.tensors.sharing import distinct
from gradkiln.tensors.tensor import Tensor, wrap

__all__ = [
    "arange", "empty", "empty_like", "eye", "fromfunction", "full", "full_like", "identity", "linspace", "logspace",
    "meshgrid", "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def _dtype(function: str, dtype: Any, default: DType) -> DType:
    return default if dtype is None else as_stored_dtype(function, dtype)


def _made(function: str, node: Node, device: Any, requires_grad: bool) -> Tensor:
    if device is not None:
        node = transfer(node, as_device(function, device))
    return wrap(node).requires_grad_() if requires_grad else wrap(node)


def _filled(function: str, shape: Any, value: Any, dtype: DType, device: Any, requires_grad: bool) -> Tensor:
    shape = as_shape(function, shape)
    fill = converted(function, value, dtype)
    if broadcast_shapes(function, fill.shape, shape) != shape:
        raise ValueError(f"{function}: a fill value of shape {fill.shape} does not broadcast to {shape}")
    return _made(function, distinct(fill, broadcast_to(fill, shape)), device, requires_grad)


def _constant_maker(name: str, value: int, summary: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def of_shape(shape: Any, dtype: Any = None, *, device: Any = None, requires_grad: bool = False) -> Tensor:
        if isinstance(dtype, int):
            raise TypeError(f"{name}: got the sizes one by one; pass them as a tuple, as in {name}(({shape}, {dtype}))")
        dtype = _dtype(name, dtype, default_float())
        return _made(name, basics.full(as_shape(name, shape), value, dtype), device, requires_grad)

    def like(x: Any, /, dtype: Any = None, *, device: Any = None, requires_grad: bool = False) -> Tensor:
        node = stored_node(like.__name__, x)
        filled = basics.full(node.shape, value, _dtype(like.__name__, dtype, node.dtype))
        return _made(like.__name__, filled, device or device_of(node.value), requires_grad)

    of_shape.__name__ = of_shape.__qualname__ = name
    like.__name__ = like.__qualname__ = f"{name}_like"
    of_shape.__doc__, like.__doc__ = f"{summary}.", f"{summary}, with the shape and type of x."
    return of_shape, like


zeros, zeros_like = _constant_maker("zeros", 0, "A tensor of zeros")
ones, ones_like = _constant_maker("ones", 1, "A tensor of ones")
empty, empty_like = _constant_maker("empty", 0, "A tensor to be filled, holding zeros until then")


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A tensor with `fill_value`, which may be a tensor, in every place."""
    natural = stored_node("full", fill_value).dtype if dtype is None else dtype
    return _filled("full", shape, fill_value, _dtype("full", dtype, natural), device, requires_grad)


def full_like(
    x: Any, /, fill_value: Any, dtype: Any = None, *, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """`full` with the shape and type of x."""
    node = stored_node("full_like", x)
    device = device or device_of(node.value)
    return _filled("full_like", node.shape, fill_value, _dtype("full_like", dtype, node.dtype), device, requires_grad)


def _known(value: Any) -> Any:
    if isinstance(value, Dim):
        return value
    try:
        return value.item() if hasattr(value, "item") else value + 0
    except TypeError:
        raise TypeError(
            f"arange: got {value!r}, but the bounds decide the size and must be numbers that are known when tracing; "
            "for a range that moves, use start + gk.arange(size)"
        ) from None


def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """start, start + step, ... up to but not including `stop`. With one argument, from 0 up to that."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = map(_known, bounds)
    if step == 0:
        raise ValueError("arange: the step cannot be 0; leave it out for a step of 1")
    whole = all(isinstance(value, int | Dim) for value in (start, stop, step))
    dtype = _dtype("arange", dtype, int64 if whole else default_float())
    if whole and all(isinstance(value, Dim) or abs(value) < 2**62 for value in (start, stop, step)):
        count = (stop - start + step - (1 if step > 0 else -1)) // step
        node = iota(0 if is_negative(count) else count)
        node = node if step == 1 else node * step
        return _made(
            "arange", cast(node if start == 0 else node + size_value(start, int64), dtype), device, requires_grad
        )
    if not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"arange: got start {start}, stop {stop} and step {step}; all must be finite")
    if whole and not is_differentiable(dtype):
        return _made("arange", constant(np.array(range(start, stop, step), dtype)), device, requires_grad)
    node = constant(np.arange(start, stop, step, dtype=float64))
    # Terms that are zero, and carry the derivatives by the start and the step. The stop only decides the size.
    for bound, slope in ((bounds[0], 1), (bounds[2], np.arange(node.shape[0]))):
        if isinstance(bound, Tensor) and bound.requires_grad:
            given = reshape(node_of("arange", bound, float64), ())
            node = node + (given - stop_gradient(given)) * node_of("arange", slope, float64)
    return _made("arange", cast(node, dtype), device, requires_grad)


def _spaced(function: str, start: Any, stop: Any, num: int, endpoint: bool) -> tuple[Node, DType]:
    """Evenly spaced values in float64, and the type that they would naturally have."""
    if endpoint not in (True, False):
        raise TypeError(f"{function}: got endpoint={endpoint!r}; pass a bool, and for PyTorch's base write base=...")
    (count,) = as_shape(function, num)
    natural = promoted(function, start, stop, floats=True, or_complex=True)[0].dtype
    wide = complex128 if is_complex(natural) else float64
    first, last = node_of(function, start, wide), node_of(function, stop, wide)
    span = last - first
    positions = beside(iota_along((count, *span.shape), 0), span)
    intervals = size_value(count - bool(endpoint), int64)
    values = cast(positions, wide) * (span / cast(maximum(intervals, 1), wide)) + first
    # The ends are exact, and a lone value is the start.
    return where(equal(positions, 0), first, where(equal(positions, intervals), last, values)), natural


@also_spelled(steps="num")
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, which may be tensors."""
    values, natural = _spaced("linspace", start, stop, num, endpoint)
    dtype = _dtype("linspace", dtype, natural)
    return _made(
        "linspace",
        cast(values if is_differentiable(dtype) or is_complex(values.dtype) else floor(values), dtype),
        device,
        requires_grad,
    )


@also_spelled(steps="num")
def logspace(
    start: Any, stop: Any, /, num: int = 50, endpoint: bool = True, base: float = 10.0, *, dtype: Any = None
) -> Tensor:
    """`base` to the powers `linspace(start, stop, num)`."""
    values, natural = _spaced("logspace", start, stop, num, endpoint)
    return wrap(cast(power(node_of("logspace", base, values.dtype), values), _dtype("logspace", dtype, natural)))


def diagonal_offsets(rows: Any, columns: Any) -> Node:
    """For each element of a matrix, the diagonal that it lies on."""
    return iota(columns) - iota_along((rows, columns), 0)


def _offset(k: int) -> int:
    return max(-(2**62), min(operator.index(k), 2**62))


def eye(
    n_rows: Any,
    n_cols: Any = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """A matrix with ones on diagonal `k` and zeros elsewhere."""
    shape = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    dtype = _dtype("eye", dtype, default_float())
    return _made("eye", cast(equal(diagonal_offsets(*shape), _offset(k)), dtype), device, requires_grad)


def identity(n: Any, dtype: Any = None) -> Tensor:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


def _triangle(function: str, x: Any, keeps: Callable[[Node], Node]) -> Tensor:
    node = node_of(function, x)
    if node.ndim < 2:
        raise ValueError(f"{function}: got shape {node.shape}; it needs a matrix, or a stack of them")
    return wrap(where(keeps(diagonal_offsets(*node.shape[-2:])), node, 0))


@also_spelled(diagonal="k")
def tril(x: Any, /, k: int = 0) -> Tensor:
    """x with zeros above diagonal `k` of its last two axes."""
    return _triangle("tril", x, lambda offsets: offsets <= _offset(k))


@also_spelled(diagonal="k")
def triu(x: Any, /, k: int = 0) -> Tensor:
    """x with zeros below diagonal `k` of its last two axes."""
    return _triangle("triu", x, lambda offsets: offsets >= _offset(k))


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Tensor]:
    """Coordinate grids from coordinate vectors. With "xy" the first two axes are swapped, as for plotting."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: got indexing={indexing!r}; use 'xy' or 'ij'")
    nodes = [node_of("meshgrid", array) for array in arrays]
    axes = list(range(len(nodes)))
    if indexing == "xy" and len(nodes) > 1:
        axes[:2] = 1, 0
    shape = tuple(math.prod(nodes[axis].shape) for axis in axes)
    return [
        derived(node, broadcast_to(reshape(node, (shape[axis],) + (1,) * (len(shape) - axis - 1)), shape))
        for node, axis in zip(nodes, axes)
    ]


def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: Any = float, **keywords: Any) -> Tensor:
    """`function(i, j, ...)`, called once on tensors of `dtype` that hold each element's coordinates."""
    shape, dtype = as_shape("fromfunction", shape), as_dtype("fromfunction", dtype)
    coordinates = [wrap(broadcast_to(cast(iota_along(shape, axis), dtype), shape)) for axis in range(len(shape))]
    node = node_of("fromfunction", function(*coordinates, **keywords))
    return derived(node, node if node.shape else broadcast_to(node, shape))
