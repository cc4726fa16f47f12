"""A model's arithmetic on shapes, worked out while tracing, also where sizes are named or vary at run time.

Such a size is a `Dim` in an array of objects. Asking whether a run-time size is below a number only halves the calls
that the code serves. Asking whether it equals one, or for its number, leaves few, so that is the last resort.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core import dim
from gradkiln.core.context import context
from gradkiln.core.dim import Dim, UndecidableError, exposed, has_dims, is_negative, never_negative, plain
from gradkiln.core.dtypes import DType, is_bool, is_float, is_half, is_signed
from gradkiln.core.node import PLACEHOLDER, Node
from gradkiln.core.traversal import ordered
from gradkiln.graph.sizes import is_same, with_shape
from gradkiln.tensors.tensor import Tensor, read, wrap

_KEEP_WHOLE_NUMBERS = ("cast", "ceil", "floor", "round", "trunc")
_DIVISIONS = ("floor_divide", "remainder")
# fmt: off
_WORK_ON_OBJECTS = (
    "add", "assemble", "cumulative_product", "cumulative_sum", "gather", "identity", "less", "less_equal", "max",
    "maximum", "min", "minimum", "multiply", "negative", "reshape", "slice", "stop_gradient", "subtract", "sum",
    "transpose", "where", *_DIVISIONS,
)
# fmt: on


def as_numbers(value: Any) -> Any:
    """A size, or nested tuples of them, as in this call. They then cannot vary."""
    if type(value) is tuple:
        return tuple(map(as_numbers, value))
    return operator.index(value) if isinstance(value, Dim) else value


def known_value(node: Node, *, keeps_sizes: bool = True) -> Any:
    """The value as Python numbers and `Dim`s, or None if it depends on data, or on what a graph is fed."""
    if node.value is not None:
        return node.value.tolist()
    steps = ordered([node])
    if any(step.primitive is PLACEHOLDER or step.dtype is None for step in steps):
        return None
    for may_pin in (False,) if context.sizes is None else (False, True):
        values: dict[Node, np.ndarray | None] = {}
        for step in steps:
            operands = [values.get(operand) for operand in step.inputs]
            try:
                values[step] = _value(step, operands, may_pin=may_pin, keeps_sizes=keeps_sizes)
            except UndecidableError:
                values[step] = None
        if (found := values[node]) is not None:
            return found.tolist()
    return None


def _value(step: Node, operands: list[Any], *, may_pin: bool, keeps_sizes: bool) -> np.ndarray | None:
    if step.value is not None:
        return step.value
    if any(operand is None for operand in operands):
        return _despite_unknowns(step, operands)
    if step.primitive.name == "size" and keeps_sizes:
        return np.array(step.params["size"], object)
    has_objects = any(operand.dtype == object for operand in operands)
    has_open_params = has_dims((step.shape, *step.params.values()))
    if has_objects and not has_open_params and (found := _on_sizes(step, operands, may_pin)) is not None:
        return found if has_dims(tuple(found.flat)) else found.astype(step.dtype)
    if (has_objects or has_open_params) and not may_pin:
        return None
    arrays = [_as_array(operand, node.dtype) for operand, node in zip(operands, step.inputs)]
    params = {name: as_numbers(value) for name, value in step.params.items()}
    return np.asarray(step.primitive.evaluate(*arrays, **params))


def _as_array(array: np.ndarray, dtype: DType) -> np.ndarray:
    return np.array(as_numbers(tuple(array.flat)), dtype).reshape(array.shape) if array.dtype == object else array


def _despite_unknowns(step: Node, operands: list[Any]) -> np.ndarray | None:
    """Rounded quotients look at the remainder, but for sizes the signs already decide."""
    name, known = step.primitive.name, [operand for operand in operands if operand is not None]
    if has_dims(step.shape):
        return None
    if name == "bitwise_and" and known and not known[0].any():
        return np.zeros(step.shape, step.dtype)
    if name == "where" and (condition := operands[0]) is not None and condition.all() == condition.any():
        chosen = operands[1 if condition.all() else 2]
        return None if chosen is None else np.broadcast_to(chosen, step.shape)
    return None


def _on_sizes(step: Node, operands: list[np.ndarray], may_pin: bool) -> np.ndarray | None:
    """The step in whole numbers and `Dim`s, or None if it needs numbers."""
    name = step.primitive.name
    if is_half(step.dtype):
        return None
    floats = [operand for operand in operands if is_float(operand.dtype)]
    if not all(np.isfinite(own).all() and (own == own.round()).all() for own in floats):
        return None
    if name == "gather":
        if any(index.dtype == object for index in operands[1:]):
            return None
    else:
        operands = [own if is_bool(own.dtype) or own.dtype == object else _each(int, own) for own in operands]
    if name in ("equal", "not_equal"):
        answers = _each(lambda first, second: _are_equal(first, second, may_pin), *operands)
        return None if None in answers.flat else answers == (name == "equal")
    if name in _DIVISIONS and any(is_negative(size - 1) if has_dims(size) else size == 0 for size in operands[1].flat):
        return None
    if name in _WORK_ON_OBJECTS:
        result = np.asarray(step.primitive.evaluate(*operands, **step.params))
    elif name == "broadcast_to" or (name in _KEEP_WHOLE_NUMBERS and not is_bool(step.dtype)):
        result = np.broadcast_to(operands[0], step.shape)
    else:
        return None
    return result if result.dtype != object or all(_is_exact(size, step.dtype) for size in result.flat) else None


def _each(function: Any, *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _are_equal(first: Any, second: Any, may_pin: bool) -> bool | None:
    difference = first - second
    if not has_dims(difference):
        return difference == 0
    if never_negative(difference - 1) or never_negative(-difference - 1):
        return False
    if type(second) is int and second < 0 and not is_negative(first):  # Exporters look for -1 in a shape.
        return False
    return exposed(difference) == 0 if may_pin else None


def _is_exact(size: Any, dtype: DType) -> bool:
    """Whether the type holds this whole number as it is."""
    if is_float(dtype):
        least, most = -(2 ** np.finfo(dtype).nmant), 2 ** np.finfo(dtype).nmant
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if has_dims(size) and context.sizes is None and not (is_float(dtype) or is_signed(dtype)):
        return False
    return not is_negative(size - least) and not is_negative(most - size)


def with_equal_sizes_merged(arguments: Sequence[Any]) -> list[Any]:
    """An operator's arguments, with one spelling for the run-time sizes that are equal in this call.

    A mask may be as long as a cache and the new tokens together, which only the call's numbers can tell.
    """
    assert context.sizes is not None
    example = context.sizes.sizes
    shapes = [read(own).shape for own in arguments if isinstance(own, Tensor)]
    listed = [size for own in arguments if isinstance(own, list) for size in own if isinstance(size, Dim)]
    spellings: dict[int, Any] = {1: 1}
    for size in sorted([*[size for shape in shapes for size in shape], *listed], key=has_dims):
        spellings.setdefault(dim.bind(size, example), size)

    def merged(value: Any) -> Any:
        if isinstance(value, Tensor):
            return wrap(with_shape(read(value), tuple(map(merged, read(value).shape))))
        if isinstance(value, list):
            return list(map(merged, value))
        if not isinstance(value, Dim):
            return value
        spelling = spellings.get(dim.bind(value, example), value)
        return spelling if is_same(value, spelling) else plain(value)

    return list(map(merged, arguments))
