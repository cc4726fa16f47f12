"""PyTorch's types and memory, as NumPy's."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from gradkiln.core.dtypes import SUPPORTED, DType
from gradkiln.core.node import constant
from gradkiln.core.shapes import Shape
from gradkiln.tensors.tensor import Tensor

DTYPES = {getattr(torch, dtype.name): dtype for dtype in SUPPORTED}
TORCH_DTYPES = {dtype: own for own, dtype in DTYPES.items()}

Geometry = tuple[Shape, tuple[int, ...], int]
"""A shape, strides and an offset in a storage, in elements."""


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise NotImplementedError(f"jit: {dtype} cannot be compiled; use float32, float64, integers or bools")
    return DTYPES[dtype]


def is_ordinary(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """The same memory."""
    dtype_of(tensor.dtype)
    return tensor.detach().resolve_conj().resolve_neg().numpy()


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def memory_order(strides: tuple[int, ...]) -> tuple[int, ...]:
    """The axes, outermost first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def is_dense(shape: Shape, strides: tuple[int, ...]) -> bool:
    """Whether the elements fill a stretch of memory, in some order of the axes."""
    expected = 1
    for axis in reversed(memory_order(strides)):
        if shape[axis] != 1 and strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True


def fills_its_storage(tensor: torch.Tensor) -> bool:
    return is_dense(tuple(tensor.shape), tensor.stride()) and tensor.nbytes == tensor.untyped_storage().nbytes()


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The first address of its elements, and the one after the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.itemsize


def storage_array(storage: Any, shape: Shape, dtype: DType) -> np.ndarray:
    """An array on the start of a storage, which it keeps alive. `.numpy()` would forbid resizing that."""
    if not storage.nbytes():
        return np.empty(shape, dtype)
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.storage = storage
    return np.ndarray(shape, dtype, memory)


def sharing(array: np.ndarray) -> Tensor:
    """State for compiled code, which reads and writes this very memory. It belongs to no trace."""
    tensor = object.__new__(Tensor)
    tensor._node, tensor._foreign = constant(array), True
    return tensor
