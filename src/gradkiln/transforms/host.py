"""Calling Python, printing and asserting from code that may be compiled."""

from __future__ import annotations

import builtins
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkiln.core.context import pristine
from gradkiln.core.dim import Dim
from gradkiln.core.dtypes import as_stored_dtype
from gradkiln.core.node import Node, RunTimeValue, Type, apply_many, describe_type
from gradkiln.core.primitive import Primitive
from gradkiln.core.shapes import Shape, as_shape
from gradkiln.primitives.control import host
from gradkiln.tensors import tree
from gradkiln.tensors.operands import Scalar, stored_node
from gradkiln.tensors.tensor import Tensor, read, wrap


@dataclass(frozen=True)
class ShapeDtypeStruct:
    """The shape and type of a callback's result. A tensor or array like that result serves as well."""

    shape: Shape
    dtype: Any


def read_only(array: Any) -> np.ndarray:
    """A view through which users' code cannot change an operand."""
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view


def _operand(name: str, value: Any) -> Node:
    if isinstance(value, RunTimeValue):
        return value.node()
    return read(value) if type(value) is Scalar else stored_node(name, value)


def _maker(leaf: Any) -> Callable[[np.ndarray], Any]:
    return leaf.__class__ if isinstance(leaf, float | np.generic) else np.array


def _call_host(
    name: str, primitive: Primitive, function: Callable[..., Any], declared: Any, arguments: Any, keywords: Any
) -> Any:
    if not callable(function):
        raise TypeError(f"{name}: got {type(function).__name__} as its first argument; pass a function")
    leaves, structure = tree.flatten((arguments, keywords))
    is_operand = [isinstance(leaf, Tensor | np.ndarray | Dim | RunTimeValue) for leaf in leaves]
    operands = [_operand(name, leaf) for leaf, flag in zip(leaves, is_operand) if flag]
    # In an operand's place: what makes its value from an array. A callee may keep it, and compiled code reuses memory.
    fixed = [_maker(leaf) if flag else leaf for leaf, flag in zip(leaves, is_operand)]
    templates, result_structure = tree.flatten(declared)
    if not all(hasattr(template, "shape") and hasattr(template, "dtype") for template in templates):
        raise TypeError(
            f"{name}: got {declared!r:.80} as the result's description; pass gk.ShapeDtypeStruct(shape, dtype), "
            "or a tensor like the result"
        )
    names = tree.leaf_names(result_structure, "result")

    def run(arrays: Sequence[np.ndarray], types: Sequence[Type]) -> list[np.ndarray]:
        given = iter(arrays)
        positional, named = structure.unflatten(
            own(next(given)) if flag else own for own, flag in zip(fixed, is_operand)
        )
        with pristine():
            returned = function(*positional, **named)
            try:
                values = result_structure.flatten_up_to(returned) if names else []
            except ValueError as error:
                raise TypeError(f"{name}: the function's result is not nested as declared: {error}") from None
            return [_conform(name, *each) for each in zip(names, values, types)]

    types = tuple((as_shape(name, template.shape), as_stored_dtype(name, template.dtype)) for template in templates)
    return result_structure.unflatten(map(wrap, apply_many(primitive, operands, {"function": run, "types": types})))


def _conform(name: str, leaf: str, value: Any, declared: Type) -> np.ndarray:
    array, (shape, dtype) = np.asarray(value), declared
    if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(
            f"{name}: the function returned {describe_type(array.shape, array.dtype)} as {leaf}, which was declared "
            f"as {describe_type(shape, dtype)}; make them agree"
        )
    return array.astype(dtype, order="C")


def pure_callback(function: Callable[..., Any], result_shape_dtypes: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a Python function of NumPy arrays, also from compiled code.

    `result_shape_dtypes` is nested like the result, with a `ShapeDtypeStruct` or an example for each array.
    The call may be left out or repeated, so it must have no side effect. Under `vmap` it runs once per example.
    It has no derivative until `custom_jvp` or `custom_vjp` gives it one.
    """
    return _call_host("pure_callback", host.PURE_CALLBACK, function, result_shape_dtypes, arguments, keywords)


def io_callback(function: Callable[..., Any], result_shape_dtypes: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """`pure_callback` for a function with side effects: it runs in program order, whether or not its result is used."""
    return _call_host("io_callback", host.IO_CALLBACK, function, result_shape_dtypes, arguments, keywords)


def callback(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
    """Call `function` with NumPy copies of the arguments each time this point is reached. Its result is dropped."""
    _call_host("debug.callback", host.IO_CALLBACK, function, None, arguments, keywords)


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec and isinstance(value, np.ndarray) and value.ndim:
            return np.array2string(value, formatter={"all": lambda element: format(element, format_spec)})
        return format(value, format_spec) if format_spec else str(value)


def print(template: str, /, *arguments: Any, **keywords: Any) -> None:
    """Print `template.format(*arguments, **keywords)` each time this point is reached, also in compiled code.

    A format such as `{:.3f}` applies to each element of an array.
    """
    if not isinstance(template, str):
        raise TypeError(
            f"debug.print: got {type(template).__name__}; start with a format, as in debug.print('{{}}', x)"
        )
    if "tensor(<traced " in template:
        raise ValueError("debug.print: an f-string is filled in only once; write debug.print('x = {}', x) instead")
    if (arguments or keywords) and all(field is None for _, field, _, _ in string.Formatter().parse(template)):
        raise ValueError(f"debug.print: {template!r} has no place for the values; put a {{}} in it for each")

    def show(*values: Any, **named: Any) -> None:
        builtins.print(_Formatter().vformat(template, values, named), flush=True)

    _call_host("debug.print", host.IO_CALLBACK, show, None, arguments, keywords)


def check(condition: Any, message: str = "check failed", error: type[Exception] = AssertionError) -> None:
    """Raise `error(message)` unless every element of `condition` is true. This is native code when compiled.

    `error` is AssertionError, FloatingPointError, IndexError, RuntimeError, ValueError or ZeroDivisionError.
    """
    if not isinstance(message, str):
        raise TypeError(f"debug.check: got {type(message).__name__} as the message; pass a string")
    if error not in host.ERRORS.values():
        raise ValueError(f"debug.check: compiled code cannot raise {error!r}; choose one of {', '.join(host.ERRORS)}")
    host.check(stored_node("debug.check", condition), message, error)
