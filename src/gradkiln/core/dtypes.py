"""The data types, which are NumPy's own objects, and how they combine."""

from __future__ import annotations

from typing import Any

import numpy as np

DType = np.dtype[Any]

bool_ = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")

ALL: tuple[DType, ...] = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64)
"""The types that native code computes in. The compiler reduces the others to these."""
SUPPORTED: dict[DType, DType] = {dtype: dtype for dtype in (*ALL, complex64, complex128)}
"""The types of arithmetic. float16 and bfloat16 only store numbers, which are read as float32."""

_default_float: DType = float32


def default_float() -> DType:
    return _default_float


def set_default_float(dtype: DType) -> None:
    global _default_float
    _default_float = dtype


def bfloat16() -> DType:
    try:
        import ml_dtypes
    except ImportError:
        raise ImportError("bfloat16 needs the package ml_dtypes; install gradkiln's extra `bfloat16`") from None
    return np.dtype(ml_dtypes.bfloat16)


def as_stored_dtype(function: str, dtype: Any) -> DType:
    """The type that `dtype` names; Python's `float` and `complex` mean the default ones."""
    if dtype is float or dtype is complex:
        return _default_float if dtype is float else complex_of(_default_float)
    try:
        named = bfloat16() if type(dtype) is str and dtype == "bfloat16" else np.dtype(dtype)
    except TypeError:
        raise TypeError(f"{function}: {dtype!r} is not a data type; use one such as gk.float32 or gk.int64") from None
    named = named if named.isnative else named.newbyteorder("=")
    if named in SUPPORTED or is_half(named):
        return SUPPORTED.get(named, named)
    raise TypeError(f"{function}: type {named} is not supported; convert to bool, an integer type, float32 or float64")


def as_dtype(function: str, dtype: Any) -> DType:
    """The same for a type to compute in."""
    if is_half(named := as_stored_dtype(function, dtype)):
        raise TypeError(f"{function}: {named} only stores numbers; compute in float32, and convert with astype or .to")
    return named


def is_bfloat16(dtype: DType) -> bool:
    """NumPy knows it only as two bytes, and lends no buffer of it."""
    return dtype.kind == "V" and is_half(dtype)


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and (dtype.kind == "f" or dtype.type.__name__ == "bfloat16")


def is_float(dtype: DType) -> bool:
    """Whether it is a real floating-point type."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_differentiable(dtype: DType) -> bool:
    """Whether values of this type can have a derivative."""
    return dtype.kind in "fc" or (dtype.kind == "V" and is_half(dtype))


def complex_of(dtype: DType) -> DType:
    """The complex type with the precision of a float type."""
    return complex128 if dtype in (float64, complex128) else complex64


def part_of(dtype: DType) -> DType:
    """The type of a complex type's two parts. Any other type is its own."""
    return (float64 if dtype == complex128 else float32) if is_complex(dtype) else dtype


def is_bool(dtype: DType) -> bool:
    return dtype.kind == "b"


def is_signed(dtype: DType) -> bool:
    return dtype.kind == "i"


def is_unsigned(dtype: DType) -> bool:
    return dtype.kind == "u"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_numeric(dtype: DType) -> bool:
    """Whether a NumPy type holds numbers or bools, rather than text, records or objects."""
    return dtype.kind not in "OUSV" or is_half(dtype)


def family(dtype: DType) -> str:
    """The type's key in tables such as a primitive's C templates: "b", "i", "u", "f" or "c"."""
    return "f" if dtype.kind == "V" else dtype.kind


def promote(first: DType, second: DType) -> DType:
    """NumPy's promotion, except that an integer with a float or a complex type gives that type."""
    if is_differentiable(first) != is_differentiable(second):
        return first if is_differentiable(first) else second
    return np.promote_types(first, second)


def can_hold(dtype: DType, given: DType) -> bool:
    """Whether numbers of the `given` type keep their fractions and their imaginary parts in `dtype`."""
    return is_complex(dtype) if is_complex(given) else is_differentiable(dtype) or not is_differentiable(given)


def lowest(dtype: DType) -> Any:
    return -np.inf if is_float(dtype) else False if is_bool(dtype) else np.iinfo(dtype).min


def highest(dtype: DType) -> Any:
    return np.inf if is_float(dtype) else True if is_bool(dtype) else np.iinfo(dtype).max
