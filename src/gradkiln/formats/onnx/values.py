"""ONNX's data types and attributes as ours."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradkiln.core import dtypes
from gradkiln.core.basics import cast
from gradkiln.core.dtypes import DType, float32, is_half
from gradkiln.core.node import Node
from gradkiln.formats.onnx.external import external_array
from gradkiln.formats.ports import UnsupportedError as UnsupportedError

_CODES = {dtype: helper.np_dtype_to_tensor_dtype(dtype) for dtype in (*dtypes.ALL, dtypes.float16)}
_DTYPES: dict[int, DType] = {code: dtype for dtype, code in _CODES.items()}


def code_of(dtype: DType) -> int:
    return onnx.TensorProto.BFLOAT16 if dtype.name == "bfloat16" else _CODES[dtype]


def stored_dtype_of(code: int) -> DType:
    if code == onnx.TensorProto.BFLOAT16:
        return dtypes.bfloat16()
    if code not in _DTYPES:
        is_named = code in onnx.TensorProto.DataType.values()
        raise UnsupportedError(f"data type {onnx.TensorProto.DataType.Name(code) if is_named else code}")
    return _DTYPES[code]


def dtype_of(code: int) -> DType:
    """The type to compute in."""
    return float32 if is_half(dtype := stored_dtype_of(code)) else dtype


def widened(value: Any) -> Any:
    """A node of half floats as float32, and anything else as it is."""
    is_narrow = isinstance(value, Node) and value.dtype is not None and is_half(value.dtype)
    return cast(value, float32) if is_narrow else value


def tensor_of(array: np.ndarray, name: str) -> onnx.TensorProto:
    if array.dtype.name != "bfloat16":
        return numpy_helper.from_array(array, name)
    tensor = numpy_helper.from_array(array.view(np.uint16), name)  # Before 1.19, onnx does not know NumPy's type.
    tensor.data_type = onnx.TensorProto.BFLOAT16
    return tensor


def array_of(tensor: onnx.TensorProto, folder: Path | None) -> np.ndarray:
    dtype = stored_dtype_of(tensor.data_type)
    if tensor.data_type == onnx.TensorProto.BFLOAT16:
        bits = onnx.TensorProto()
        bits.CopyFrom(tensor)
        bits.data_type = onnx.TensorProto.UINT16
        return array_of(bits, folder).view(dtype)
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} is damaged: it has the shape {tensor.dims}; use another copy")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return np.asarray(external_array(tensor, dtype, folder), dtype)
    try:
        return np.array(numpy_helper.to_array(tensor), dtype)
    except ValueError as error:
        raise ValueError(f"the tensor {tensor.name!r} is damaged ({error}); use another copy") from None


def attribute_value(attribute: onnx.AttributeProto, folder: Path | None) -> Any:
    """A number, a string, a list of those, or an array."""
    if attribute.type == attribute.TENSOR:
        return array_of(attribute.t, folder)
    if attribute.type == attribute.STRING:
        return attribute.s.decode()
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in attribute.strings]
    return helper.get_attribute_value(attribute)


def fraction_of(number: float) -> Fraction:
    """What a float32 setting stands for, such as 1/3 or 7/10: a simple fraction that rounds to it."""
    exact = Fraction(number)
    nearby = (exact.limit_denominator(10**digits) for digits in range(np.finfo(np.float32).precision))
    return next((fraction for fraction in nearby if float(np.float32(fraction)) == number), exact)


def type_proto(shape: Sequence[Any], dtype: Any) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(code_of(dtype), [size if type(size) is int else str(size) for size in shape])
