"""The data types, which are NumPy's own objects, and how they combine."""

from __future__ import annotations

from typing import Any

import numpy as np

DType = np.dtype[Any]

bool_ = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float32, float64 = np.dtype("float32"), np.dtype("float64")

ALL: tuple[DType, ...] = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64)
SUPPORTED: dict[DType, DType] = {dtype: dtype for dtype in ALL}

_default_float: DType = float32


def default_float() -> DType:
    return _default_float


def set_default_float(dtype: DType) -> None:
    global _default_float
    _default_float = dtype


def as_dtype(function: str, dtype: Any) -> DType:
    """The supported type that `dtype` names; Python's `float` means the default one."""
    if dtype is float:
        return _default_float
    try:
        named = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise TypeError(f"{function}: {dtype!r} is not a data type; use one such as gk.float32 or gk.int64") from None
    if named in SUPPORTED:
        return SUPPORTED[named]
    if named.kind == "c":
        raise TypeError(f"{function}: got {named}, but complex numbers are not supported; keep the two parts apart")
    raise TypeError(f"{function}: type {named} is not supported; convert to bool, an integer type, float32 or float64")


def promote(first: DType, second: DType) -> DType:
    """NumPy's promotion, except that an integer with a float gives the float's own type."""
    if (first.kind == "f") != (second.kind == "f"):
        return first if first.kind == "f" else second
    return np.promote_types(first, second)


def lowest(dtype: DType) -> Any:
    return -np.inf if dtype.kind == "f" else False if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: DType) -> Any:
    return np.inf if dtype.kind == "f" else True if dtype.kind == "b" else np.iinfo(dtype).max
