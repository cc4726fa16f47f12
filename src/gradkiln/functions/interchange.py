"""Tensors from data, and exchange with other libraries. Writable memory is shared only on `copy=False`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, transfer
from gradkiln.core.devices import CPU, CUDA, as_device, cupy, is_on_gpu
from gradkiln.core.dtypes import SUPPORTED, DType, as_stored_dtype, is_half
from gradkiln.core.node import constant, stop_gradient
from gradkiln.tensors.arguments import derived
from gradkiln.tensors.operands import Scalar, stored_node
from gradkiln.tensors.tensor import (
    Tensor,
    device_of,
    read,
    refuse_lost_derivative,
    unshared,
    value_of,
    wrap,
)

__all__ = ["array", "asarray", "astype", "copy", "from_dlpack", "tensor"]

_DLPACK_CPU = (1, 0)
_DLPACK_DEVICES = {_DLPACK_CPU: CPU, (2, 0): CUDA, (3, 0): CPU, (11, 0): CPU, (13, 0): CUDA}
"""By type and number. The types are CPU, CUDA, host memory pinned by CUDA or ROCm, and CUDA's managed memory."""


class CopyNeededError(BufferError, ValueError):
    """`copy=False` cannot be met. The array API standard asks for either of these errors, in different places."""


def _optional_dtype(function: str, dtype: Any) -> DType | None:
    return None if dtype is None else as_stored_dtype(function, dtype)


def _copied(function: str, data: Any, dtype: DType | None, device: Any = None) -> Tensor:
    try:
        node = stored_node(function, data, dtype)
    except OverflowError as error:
        raise OverflowError(f"{function}: {error}; choose a wider dtype") from None
    if device is not None:
        node = transfer(node, as_device(function, device))
    base = getattr(node.value, "base", None)
    if not node.tracked and type(base) is np.ndarray and 2 * node.value.nbytes <= base.nbytes:
        return wrap(constant(node.value.copy()))  # A row must not keep all the others alive.
    return derived(node, unshared(data, node))


def _stays(function: str, x: Tensor, device: Any) -> bool:
    return device is None or as_device(function, device) == device_of(x)


def _shared(function: str, data: Any, dtype: DType | None, device: Any) -> Tensor:
    if as_device(function, device) not in (None, CPU):
        raise ValueError(f"{function}: moving to {device!r} needs a copy; leave copy=False out")
    try:
        array = np.asarray(data, dtype, copy=False)
    except ValueError:
        array = None
    if array is None or not (array.dtype in SUPPORTED or is_half(array.dtype)):
        raise ValueError(f"{function}: this {type(data).__name__} cannot be used without a copy; leave copy=False out")
    return _sharing(array.view())


def _sharing(array: Any) -> Tensor:
    tensor = wrap(constant(array))
    tensor._foreign = True
    if not array.flags.c_contiguous:
        tensor._layout = array.shape, tuple(stride // array.itemsize for stride in array.strides)
    return tensor


def tensor(data: Any, dtype: Any = None, *, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A new tensor with a copy of `data` and no history. Arrays keep their type; Python floats take the default."""
    copied = _copied("tensor", data, _optional_dtype("tensor", dtype), device)
    refuse_lost_derivative("tensor", copied, "gk.array or gk.stack")
    result = wrap(stop_gradient(read(copied)))
    return result.requires_grad_() if requires_grad else result


def asarray(obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """`obj` as a tensor, keeping derivatives. Another library's array is copied, unless `copy=False` shares it."""
    dtype = _optional_dtype("asarray", dtype)
    if isinstance(obj, Tensor) and type(obj) is not Scalar:
        if not copy and (dtype is None or dtype == obj.dtype) and _stays("asarray", obj, device):
            return obj
        if copy is False:
            raise ValueError(f"asarray: converting {obj.dtype} to {dtype or device} needs a copy; leave copy=False out")
    return (_shared if copy is False else _copied)("asarray", obj, dtype, device)


def array(obj: Any, /, dtype: Any = None, *, copy: bool | None = True, device: Any = None) -> Tensor:
    """A new tensor from data or from nested lists of tensors, keeping derivatives."""
    if not copy:
        return asarray(obj, dtype, device=device, copy=copy)
    return _copied("array", obj, _optional_dtype("array", dtype), device)


def copy(x: Any, /) -> Tensor:
    """A tensor with the same value and derivative that can be written to on its own."""
    return _copied("copy", x, None)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """x converted to `dtype`. With `copy=False`, a tensor that has that type is returned itself."""
    dtype = as_stored_dtype("astype", dtype)
    if isinstance(x, Tensor) and (copy or type(x) is Scalar or x.dtype != dtype or not _stays("astype", x, device)):
        return _copied("astype", x, dtype, device)
    if isinstance(x, Tensor):
        return x
    return wrap(transfer(cast(stored_node("astype", x), dtype), as_device("astype", device)))


def type_and_device(targets: tuple[Any, ...], dtype: Any, device: Any) -> tuple[DType | None, str | None]:
    """What the arguments of `.to` ask for. Each of `targets` is a type, a device, or a tensor to be like."""
    types, places = ([] if given is None else [given] for given in (dtype, device))
    for target in targets:
        if isinstance(target, Tensor):
            types.append(target.dtype)
            places.append(device_of(target))
        else:
            (places if isinstance(target, str) and target not in (*np.sctypeDict, "bfloat16") else types).append(target)
    if len(types) > 1 or len(places) > 1:
        raise TypeError(f"to: got the types {types} and the devices {places}; give at most one of each")
    return _optional_dtype("to", types[0] if types else None), as_device("to", places[0] if places else None)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor from any library's array, on its device unless told. It is a copy, unless `copy=False` shares it."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__ method; use gk.asarray")
    place = x.__dlpack_device__()
    source = _DLPACK_DEVICES.get((place[0], place[1] or 0))
    target = as_device("from_dlpack", source if device is None else device)
    if target is None:
        raise BufferError(f"from_dlpack: cannot use the DLPack device {place}; pass device='cpu' to copy the array")
    if copy is False and source != target:
        raise CopyNeededError(f"from_dlpack: moving this array to {target!r} needs a copy; leave copy=False out")
    if isinstance(x, Tensor):
        return x if copy is False else tensor(x, device=device)
    if source == target == CUDA:
        array = _imported(cupy().from_dlpack, x, copy)
    else:
        array = _imported(np.from_dlpack, x, copy) if source == CPU else np.from_dlpack(x, device="cpu")
    if copy is False:
        if not (array.dtype in SUPPORTED or is_half(array.dtype)):
            raise CopyNeededError(f"from_dlpack: {array.dtype} cannot be used without a copy; leave copy=False out")
        return _sharing(array)
    if is_on_gpu(array):
        own = array.astype(as_stored_dtype("from_dlpack", array.dtype), order="C")
        cupy().cuda.get_current_stream().synchronize()  # The producer may write again at once, on another stream.
        return wrap(constant(own))
    return _copied("from_dlpack", array, None, target)


def _imported(consume: Callable[..., Any], x: Any, copy: bool | None) -> Any:
    """The producer's own memory if it can share that. With `copy=False` it must."""
    if copy is False:
        with contextlib.suppress(TypeError):  # A producer from before 2023 takes no `copy`, and never makes one.
            return consume(x, copy=False)
    return consume(x)


def dlpack_device(x: Tensor, /) -> tuple[int, int]:
    """DLPack's type and number of the device."""
    return _DLPACK_CPU if device_of(x) == CPU else read(x).value.__dlpack_device__()


def to_dlpack(
    x: Tensor, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    """A DLPack capsule. It holds a copy, as not every library honours the read-only flag that `copy=False` sets."""
    refuse_lost_derivative("__dlpack__", x, "gk's functions")
    own = dlpack_device(x)
    place = own if dl_device is None else tuple(dl_device)
    if place not in (own, _DLPACK_CPU):
        raise BufferError(f"__dlpack__: cannot export to the DLPack device {place}; move the tensor with .to first")
    if place != own and copy is False:
        raise CopyNeededError("__dlpack__: moving to the CPU needs a copy; leave copy=False out")
    if place != _DLPACK_CPU:
        array = read(x).value
        # CuPy takes no `copy=True` within a device, and it makes the consumer's stream wait for ours.
        return (array if copy is False else array.copy(order="C")).__dlpack__(stream=stream, max_version=max_version)
    value = value_of("__dlpack__", x)
    exported = x.numpy() if copy is False else np.array(value, order="C")
    return exported.__dlpack__(stream=stream, max_version=max_version, copy=copy)
