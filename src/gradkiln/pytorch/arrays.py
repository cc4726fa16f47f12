"""PyTorch's types and memory, as NumPy's."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

import numpy as np
import torch

from gradkiln.core.dtypes import SUPPORTED, DType, bfloat16, float16, is_bfloat16, uint16
from gradkiln.core.node import constant
from gradkiln.core.shapes import Shape
from gradkiln.pytorch import private
from gradkiln.tensors.tensor import Tensor

DTYPES = {getattr(torch, dtype.name): dtype for dtype in (*SUPPORTED, float16)}
with contextlib.suppress(ImportError):
    DTYPES[torch.bfloat16] = bfloat16()
TORCH_DTYPES = {dtype: own for own, dtype in DTYPES.items()}
NO_SIGNS = False, False
_from_numpy = torch.from_numpy  # A trace puts another in its place.

Geometry = tuple[Shape, tuple[int, ...], int]
"""A shape, strides and an offset in a storage, in elements."""


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        remedy = "install ml_dtypes" if dtype is torch.bfloat16 else "use a wider type, such as float32 or complex64"
        raise NotImplementedError(f"jit: {dtype} cannot be compiled; {remedy}")
    return DTYPES[dtype]


def is_ordinary(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """The same memory, without the signs that PyTorch applies as it reads."""
    dtype, bare = dtype_of(tensor.dtype), private.with_signs(tensor.detach(), NO_SIGNS)
    return bare.view(torch.uint16).numpy().view(dtype) if tensor.dtype is torch.bfloat16 else bare.numpy()


def from_array(array: np.ndarray) -> torch.Tensor:
    """The inverse. PyTorch does not know NumPy's bfloat16."""
    if not is_bfloat16(array.dtype):
        return _from_numpy(array)
    return _from_numpy(array.view(uint16)).view(torch.bfloat16)


def signs_of(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Whether it stands for the conjugate of its memory, and whether for the negative."""
    return tensor.is_conj(), tensor.is_neg()


def on_another_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements in the same memory."""
    return private.with_signs(from_array(array_of(tensor)), signs_of(tensor))


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def in_pairs(geometry: Geometry) -> Geometry:
    """Of complex numbers: that of their parts."""
    shape, strides, offset = geometry
    return (*shape, 2), (*[2 * stride for stride in strides], 1), 2 * offset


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
