"""Calls back into Python, and run-time assertions."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from gradkiln.core.dtypes import bool_
from gradkiln.core.node import Node, Type, apply_many
from gradkiln.core.primitive import Primitive


def _no_derivative(node: Node, *_: Any) -> NoReturn:
    raise TypeError(
        f"{node.primitive.name}: a call back into Python has no derivative; give it one with gk.custom_jvp or "
        "gk.custom_vjp, or pass its arguments through gk.stop_gradient"
    )


def _define_callback(name: str, *, effectful: bool) -> Primitive:
    return Primitive(
        name,
        lambda *inputs, function, types: types,
        lambda *arrays, function, types: function(arrays, types),
        vjp=_no_derivative,
        jvp=_no_derivative,
        many=True,
        effectful=effectful,
        fallible=True,
    )


PURE_CALLBACK = _define_callback("pure_callback", effectful=False)
IO_CALLBACK = _define_callback("io_callback", effectful=True)


class OtherPath(Exception):
    """A call's values choose another branch than its trace took. `jit` catches it, and takes that branch."""


# A graph file names the exception, so only these can be raised.
_RAISED = (AssertionError, FloatingPointError, IndexError, OtherPath, RuntimeError, ValueError, ZeroDivisionError)
ERRORS: dict[str, type[Exception]] = {error.__name__: error for error in _RAISED}


def check(condition: Node, message: str, error: type[Exception] = AssertionError) -> None:
    """Raise `error(message)`, now or when the graph runs, unless every element of `condition` is true."""
    apply_many(CHECK, (condition,), {"message": message, "error": error.__name__})


def _infer_check(condition: Node, message: str, error: str) -> list[Type]:
    if condition.dtype != bool_:
        raise TypeError(f"check: got a condition of type {condition.dtype}; compare it to get bools, as in x > 0")
    if error not in ERRORS:
        raise ValueError(f"check: compiled code cannot raise {error}; choose one of {', '.join(ERRORS)}")
    return []


def _evaluate_check(condition: np.ndarray, message: str, error: str) -> list[np.ndarray]:
    if not np.all(condition):
        raise ERRORS[error](message)
    return []


CHECK: Primitive = Primitive(
    "check",
    _infer_check,
    _evaluate_check,
    batch=lambda inputs, batched, size, **params: (apply_many(CHECK, inputs, params), []),
    many=True,
    effectful=True,
    fallible=True,
)
