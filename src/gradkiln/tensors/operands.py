"""From what users pass (tensors, arrays, lists, numbers) to nodes of one type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradkiln.core import dtypes
from gradkiln.core.basics import cast, require_real, reshape
from gradkiln.core.context import context, pristine
from gradkiln.core.dim import Dim
from gradkiln.core.dtypes import (
    DType,
    as_stored_dtype,
    complex_of,
    default_float,
    is_bool,
    is_complex,
    is_differentiable,
    is_float,
    is_half,
    is_numeric,
)
from gradkiln.core.memory import allocate
from gradkiln.core.node import Node, RunTimeValue, constant, quietly, scalar, stop_gradient
from gradkiln.core.shapes import MAXIMUM_RANK
from gradkiln.primitives.arrays.indexing import checked_index
from gradkiln.primitives.arrays.movement import concatenate, size_value
from gradkiln.tensors.tensor import Tensor, assign_alone, read, refuse_lost_derivative, unshared, wrap


class Parameter(Tensor):
    """A tensor that a module trains. It requires a gradient unless told otherwise."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        self._scope = context.scope
        node = stored_node("Parameter", data)
        refuse_lost_derivative("Parameter", wrap(node), "nn.functional_call to give a module other weights")
        self._node = stop_gradient(unshared(data, node))
        self.requires_grad_(requires_grad)


class Scalar(Tensor):
    """A Python float that is only known at run time: a learning rate, a dropout rate or a step count.

    It is held in float64, and like a Python float it takes the type of any tensor that it meets.
    Operators between it and other numbers give another `Scalar`.
    """

    _why_traced = (
        ". It is a rate or a count that compiled code takes at run time: use gk's functions rather than math's, or "
        "read it outside and pass it in"
    )

    def __init__(self, value: float) -> None:
        self._node = scalar(value, dtypes.float64)

    def set(self, value: Any) -> None:
        """Change the value. Compiled functions that use it see this without compiling again."""
        assign_alone(self, reshape(node_of("Scalar.set", value, dtypes.float64), ()))


def _scalar_operator(name: str) -> Callable[..., Tensor]:
    def method(*values: Any) -> Tensor:
        if not all(map(is_weak, values)):
            return getattr(Tensor, name)(*values)
        result = getattr(Tensor, name)(*[wrap(node_of(name, value, dtypes.float64)) for value in values])
        if is_float(result.dtype):
            return wrap(read(result), Scalar)
        result._why_traced = Scalar._why_traced
        return result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Scalar, f"__{_name}__", _scalar_operator(f"__{_name}__"))
    setattr(Scalar, f"__r{_name}__", _scalar_operator(f"__r{_name}__"))
    setattr(Scalar, f"__i{_name}__", _scalar_operator(f"__{_name}__"))  # As with a float, `s += 1` makes a new one.
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Scalar, f"__{_name}__", _scalar_operator(f"__{_name}__"))

_WORTH_ALIGNING = 1 << 13
"""From this many bytes, a copy starts on a cache line. Compiled code reads it where it lies."""
_DOUBLES = (dtypes.float64, dtypes.complex128)
_PLAIN = {float, int, bool, complex}
_WEAK = (float, int, Scalar, Dim, complex)


def is_weak(value: Any) -> bool:
    """Whether `value` is a number with no type of its own. That includes np.float64, which is a Python float."""
    return isinstance(value, _WEAK) and type(value) is not np.complex128


def _weak_dtype(value: Any) -> DType:
    if isinstance(value, complex):
        return complex_of(default_float())
    return dtypes.bool_ if type(value) is bool else dtypes.int64 if isinstance(value, int | Dim) else default_float()


def _typed_leaves(data: Any) -> Iterator[Any]:
    """What nested lists hold besides Python's own numbers."""
    if not isinstance(data, list | tuple):
        yield data
    elif not set(map(type, data)) <= _PLAIN:
        for part in data:
            if type(part) not in _PLAIN:
                yield from _typed_leaves(part)


def _is_typed_complex(leaf: Any) -> bool:
    return getattr(getattr(leaf, "dtype", None), "kind", "") == "c"


def array_from(function: str, data: Any, dtype: DType | None = None) -> np.ndarray:
    """A private copy of `data`. Arrays keep their type, while Python floats take the default one."""
    if hasattr(data, "mask") and np.ma.is_masked(data):
        raise TypeError(f"{function}: a tensor has no mask; leave the masked elements out, or pass array.filled(value)")
    if dtype is not None and not is_complex(dtype) and any(map(_is_typed_complex, _typed_leaves(data))):
        return cast(constant(array_from(function, data)), dtype).value  # NumPy would drop the imaginary part.
    try:
        convert: Any = np.array if dtype is not None or not hasattr(data, "__dlpack__") else _copy
        array = quietly().run(convert, data, dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{function}: cannot make a tensor from this {type(data).__name__}: {error}") from None
    if not is_numeric(array.dtype) or data is None:
        raise TypeError(f"{function}: got {type(data).__name__} {data!r:.60}; pass a tensor, a NumPy array or numbers")
    if array.ndim > MAXIMUM_RANK:
        raise ValueError(f"{function}: got {array.ndim} axes; the limit is {MAXIMUM_RANK}")
    if dtype is None and array.dtype in _DOUBLES and not _holds_float64(data):
        default = complex_of(default_float()) if is_complex(array.dtype) else default_float()
        return quietly().run(array.astype, default, copy=False)
    return array if array.dtype in dtypes.SUPPORTED else array.astype(as_stored_dtype(function, array.dtype))


def _holds_float64(data: Any) -> bool:
    """Whether `data`, of which NumPy makes float64, has that type from anything but Python's own numbers."""
    if not isinstance(data, list | tuple):
        return type(data) not in _PLAIN
    return any(np.asarray(leaf).dtype in _DOUBLES for leaf in _typed_leaves(data))


def _copy(data: Any, dtype: None) -> np.ndarray:
    array = np.asarray(data)  # Not every library's `__array__` takes `copy`.
    if array.nbytes < _WORTH_ALIGNING or not array.flags.c_contiguous or array.dtype not in dtypes.SUPPORTED:
        return array.copy(order="K")
    aligned = allocate(array.shape, array.dtype)
    aligned[...] = array
    return aligned


def _examples(data: Any) -> Any:
    """`data` with zeros of the same kind for each run-time value."""
    if isinstance(data, list | tuple):
        return list(map(_examples, data))
    if not isinstance(data, RunTimeValue):
        return data
    own: Any = data
    return np.zeros(own.shape, own.dtype) if isinstance(own, np.ndarray) else own.__class__(0)


def adopted(data: Any) -> Tensor | None:
    """In a trace, the tensor that stands for one of PyTorch's."""
    return None if context.scope is None else context.scope.adopt_guest(data)


def node_of(function: str, data: Any, dtype: DType | None = None) -> Node:
    """The node for anything that may stand for a tensor, converted to `dtype` if one is given.

    Otherwise a half float is read as float32, so that no arithmetic is done in it.
    """
    if dtype is not None:
        return stored_node(function, data, dtype)
    node = read(data) if type(data) is Tensor else stored_node(function, data)
    return cast(node, dtypes.float32) if node.dtype.itemsize == 2 and is_half(node.dtype) else node


def stored_node(function: str, data: Any, dtype: DType | None = None) -> Node:
    """`node_of` for a function that only moves elements, and so keeps any type."""
    if isinstance(data, Tensor):
        if dtype is None:
            return cast(read(data), default_float()) if type(data) is Scalar else read(data)
        return cast(read(data), dtype)
    if isinstance(data, RunTimeValue):
        return data.node(default_float() if dtype is None and data.__class__ is float else dtype)
    if isinstance(data, Dim):
        return _size_node(function, data, dtype or dtypes.int64)
    if (own := adopted(data)) is not None:
        return stored_node(function, own, dtype)
    if isinstance(data, list | tuple) and any(
        isinstance(leaf, Tensor | Dim | RunTimeValue) or adopted(leaf) is not None for leaf in _typed_leaves(data)
    ):
        if dtype is None and all(
            isinstance(leaf, RunTimeValue | np.ndarray | np.generic) for leaf in _typed_leaves(data)
        ):
            dtype = array_from(function, _examples(data)).dtype
        parts = promoted(function, *data) if dtype is None else [node_of(function, part, dtype) for part in data]
        if any(part.shape != parts[0].shape for part in parts):
            raise ValueError(f"{function}: a list of shapes {[part.shape for part in parts]} is ragged; pad it first")
        return concatenate([reshape(part, (1, *part.shape)) for part in parts], 0)
    return constant(array_from(function, data, dtype))


def as_tensor(function: str, data: Any) -> Tensor:
    """`data` itself if it is a tensor with a type of its own, and otherwise a new tensor."""
    return data if isinstance(data, Tensor) and type(data) is not Scalar else wrap(stored_node(function, data))


def floating(node: Node) -> Node:
    """Integers and bools as the default float type. Complex numbers are refused."""
    return node if is_float(node.dtype) else cast(node, default_float())


def inexact(node: Node) -> Node:
    """The same for a function that takes complex numbers too."""
    return node if is_differentiable(node.dtype) else cast(node, default_float())


def _with_weak(dtype: DType | None, own: DType) -> DType:
    """A Python number changes the type only if it is of a higher kind, and keeps a float's precision."""
    if dtype is None or (is_bool(dtype) and not is_bool(own)):
        return own
    if is_differentiable(dtype):
        return complex_of(dtype) if is_complex(own) else dtype
    return own if is_differentiable(own) else dtype


def promoted(function: str, *values: Any, floats: bool = False, or_complex: bool = False) -> list[Node]:
    """The values as nodes of their common type, which `floats` makes a real float type, `or_complex` one."""
    nodes: list[Any] = [None if is_weak(value) else node_of(function, value) for value in values]
    dtype = None
    for node in nodes:
        if node is not None and node.dtype is not dtype:
            dtype = node.dtype if dtype is None else dtypes.promote(dtype, node.dtype)
    for value, node in zip(values, nodes):
        if node is None and (dtype is None or not is_float(dtype) or isinstance(value, complex)):
            dtype = _with_weak(dtype, _weak_dtype(value))
    assert dtype is not None
    if floats and not is_float(dtype):
        if is_complex(dtype) and not or_complex:
            require_real(function, scalar(0, dtype))
        dtype = dtype if is_complex(dtype) else default_float()
    for position, node in enumerate(nodes):
        value = values[position]
        if node is None:
            nodes[position] = _weak_node(function, value, dtype)
        elif node.dtype is not dtype:  # A list is read again, so that its floats lose no digits to the default type.
            nodes[position] = node_of(function, value, dtype) if isinstance(value, list | tuple) else cast(node, dtype)
    return nodes


def _size_node(function: str, size: Dim, dtype: DType) -> Node:
    """A graph has no example to ask whether the size fits a narrow integer type, so it checks when it runs."""
    if context.sizes is not None or not dtypes.is_integer(dtype) or dtype.itemsize == dtypes.int64.itemsize:
        return size_value(size, dtype)
    least, most = int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))
    message = f"{function}: the size {size} does not fit in {dtype}; convert the tensor to a wider type"
    above = checked_index(size_value(size - least, dtypes.int64), most - least + 1, message, wrap=False)
    return cast(above + least, dtype)


def _weak_node(function: str, value: Any, dtype: DType) -> Node:
    if isinstance(value, Scalar | Dim):
        return node_of(function, value, dtype)
    try:
        return scalar(value, dtype)
    except OverflowError:
        raise OverflowError(
            f"{function}: {value} does not fit in {dtype}; convert the tensor to a wider type"
        ) from None


def eagerly() -> Any:
    """A context manager that steps out of any trace, as making a layer's first weights must."""
    return pristine()
