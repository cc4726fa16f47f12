"""The few operations that the drivers themselves need. Their primitives are found by name."""

from __future__ import annotations

from typing import Any

from gradkiln.core.context import context
from gradkiln.core.devices import CUDA, device_of, is_on_gpu
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import DType, float32, is_bool, is_complex, is_half
from gradkiln.core.node import Node, apply, apply_symbolic, scalar
from gradkiln.core.primitive import PRIMITIVES
from gradkiln.core.shapes import Shape


def reshape(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else apply(PRIMITIVES["reshape"], (x,), {"shape": shape})


def broadcast_to(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    return (apply_symbolic if has_dims(shape) else apply)(PRIMITIVES["broadcast_to"], (x,), {"shape": shape})


def full(shape: Shape, value: Any, dtype: DType) -> Node:
    """Takes the memory of one element, whatever the shape."""
    return broadcast_to(scalar(value, dtype), shape)


def zeros(shape: Shape, dtype: DType) -> Node:
    return full(shape, 0, dtype)


def or_zeros(derivative: Node | None, shape: Shape, dtype: DType) -> Node:
    return zeros(shape, dtype) if derivative is None else derivative


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if is_complex(x.dtype) and not (is_complex(dtype) or is_bool(dtype)):
        raise TypeError(f"got {x.dtype} where {dtype} is needed, and would lose the imaginary part; take .real or abs")
    if (is_half(x.dtype) or is_half(dtype)) and float32 not in (x.dtype, dtype):
        x = cast(x, float32)
    return apply(PRIMITIVES["cast"], (x,), {"dtype": dtype})


def require_real(function: str, x: Node) -> Node:
    if is_complex(x.dtype):
        raise TypeError(f"{function}: got {x.dtype}, but it needs real numbers; take .real, .imag or abs first")
    return x


def transfer(x: Node, device: str | None) -> Node:
    """`x` on a device. A trace runs wherever its inputs are, so nothing moves inside one."""
    if device is None or x.value is None or context.effects is not None or device_of(x.value) == device:
        return x
    return apply(PRIMITIVES["transfer"], (x,), {"device": device})


def beside(x: Node, *others: Node) -> Node:
    """`x`, which was made without knowing a device, on the GPU if one of the values that it will meet is there."""
    return transfer(x, CUDA) if any(is_on_gpu(other.value) for other in others) else x


def where(condition: Node, chosen: Any, otherwise: Any) -> Node:
    """Either choice may be a Python number."""
    if type(chosen) is not Node:
        chosen = scalar(chosen, otherwise.dtype)
    elif type(otherwise) is not Node:
        otherwise = scalar(otherwise, chosen.dtype)
    return apply(PRIMITIVES["where"], (condition, chosen, otherwise))


def unbroadcast(x: Node, shape: Shape, reduction: str = "sum") -> Node:
    """Reduce `x` over the axes along which something of `shape` was broadcast to it."""
    if x.shape == shape:
        return x
    extra = len(x.shape) - len(shape)
    axes = tuple(
        [axis for axis, size in enumerate(x.shape) if size != 1 and (axis < extra or shape[axis - extra] == 1)]
    )
    return reshape(apply(PRIMITIVES[reduction], (x,), {"axes": axes}) if axes else x, shape)
