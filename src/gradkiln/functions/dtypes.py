"""Data types, and what the library can say about itself."""

from __future__ import annotations

import importlib
import math
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core import dtypes
from gradkiln.core.basics import zeros
from gradkiln.core.devices import CPU, CUDA, as_device
from gradkiln.core.dtypes import DType, as_stored_dtype, family, is_float, is_integer
from gradkiln.core.shapes import MAXIMUM_RANK, Shape
from gradkiln.tensors.alarms import announce
from gradkiln.tensors.operands import as_tensor, is_weak, promoted
from gradkiln.tensors.tensor import Tensor, wrap

__all__ = [
    "can_cast", "finfo", "get_default_dtype", "iinfo", "is_tensor", "isdtype", "ndim", "result_type",
    "set_default_dtype", "shape", "size",
]  # fmt: skip

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def get_default_dtype() -> DType:
    """The type of Python floats, and of creation functions that are given no dtype."""
    return dtypes.default_float()


def set_default_dtype(dtype: Any) -> None:
    """Make float32 or float64 the type of Python floats and of creation functions, in every thread."""
    chosen = dtypes.float64 if dtype is float else as_stored_dtype("set_default_dtype", dtype)
    if chosen not in (dtypes.float32, dtypes.float64):
        raise TypeError(f"set_default_dtype: got {chosen}; use gk.float32 or gk.float64")
    dtypes.set_default_float(chosen)
    announce(dtypes)


def _dtype_of(function: str, value: Any) -> DType:
    return as_stored_dtype(function, value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float type, or of a tensor's."""
    dtype = dtypes.part_of(_dtype_of("finfo", type))
    if not is_float(dtype):
        raise ValueError(f"finfo: got {dtype}, which is not a float type; for integers use gk.iinfo")
    info = (np if issubclass(dtype.type, np.floating) else importlib.import_module("ml_dtypes")).finfo(dtype)
    tiny = float(info.smallest_normal)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), tiny, tiny, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer type, or of a tensor's."""
    dtype = _dtype_of("iinfo", type)
    if not is_integer(dtype):
        raise ValueError(f"iinfo: got {dtype}, which is not an integer type; for floats use gk.finfo")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a type, a name such as "integral" or "real floating", or a tuple of them."""
    dtype = as_stored_dtype("isdtype", dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return dtype == as_stored_dtype("isdtype", kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: got kind {kind!r}; use a data type or one of {', '.join(map(repr, _KINDS))}")
    return family(dtype) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type that an operation on these tensors, types and Python numbers gives."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: got nothing; pass at least one tensor or data type")
    operands = [
        value if is_weak(value) else wrap(zeros((), _dtype_of("result_type", value))) for value in arrays_and_dtypes
    ]
    return promoted("result_type", *operands)[0].dtype


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether every value of the first type, or of a tensor's, is safe in the second, by NumPy's rule."""
    return bool(np.can_cast(_dtype_of("can_cast", from_), as_stored_dtype("can_cast", to)))


def shape(x: Any, /) -> Shape:
    """The sizes of the axes of x."""
    return as_tensor("shape", x).shape


def ndim(x: Any, /) -> int:
    """The number of axes of x."""
    return as_tensor("ndim", x).ndim


def size(x: Any, /) -> Any:
    """The number of elements of x."""
    return math.prod(as_tensor("size", x).shape)


def is_tensor(value: Any, /) -> bool:
    """Whether `value` is a `Tensor`."""
    return isinstance(value, Tensor)


class NamespaceInfo:
    """The array API standard's inspection calls."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAXIMUM_RANK}

    def default_device(self) -> str:
        return CPU

    def devices(self) -> list[str]:
        try:
            as_device("devices", CUDA)
        except RuntimeError:
            return [CPU]
        return [CPU, CUDA]

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        as_device("default_dtypes", device)
        whole, real = dtypes.int64, dtypes.default_float()
        return {
            "real floating": real,
            "complex floating": dtypes.complex_of(real),
            "integral": whole,
            "indexing": whole,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        as_device("dtypes", device)
        return {dtype.name: dtype for dtype in dtypes.SUPPORTED if kind is None or isdtype(dtype, kind)}


def namespace_info() -> NamespaceInfo:
    """What this library supports, in the terms of the array API standard."""
    return NamespaceInfo()
