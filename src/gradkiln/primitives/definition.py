"""Shorthand for defining elementwise and linear primitives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import or_zeros, reshape
from gradkiln.core.batching import with_batch
from gradkiln.core.context import pristine
from gradkiln.core.dtypes import DType, family, is_differentiable
from gradkiln.core.node import Node, Type, apply, apply_many, constant, elementwise
from gradkiln.core.primitive import ALL_OPERANDS, PRIMITIVES, Primitive, Rule
from gradkiln.core.shapes import broadcast_shapes

_KIND_NAMES = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "floating-point", "c": "complex"}
ON_COMPLEX = frozenset(
    [
        *["add", "subtract", "negative", "multiply", "divide", "pow", "sqrt", "equal", "not_equal", "where", "cast"],
        *["exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan"],
        *["sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "real", "imag"],
    ]
)
"""These take complex operands too. Their partials hold as they are, since a cotangent is not conjugated."""


class Elementwise(Primitive):
    """A primitive that broadcasts its operands and can be called on nodes and Python numbers."""

    __slots__ = ()

    def __call__(self, *operands: Any) -> Node:
        return elementwise(self, *operands) if len(operands) == 2 else apply(self, operands)


def align_batches(inputs: Sequence[Node], batched: Sequence[bool]) -> tuple[Node, ...]:
    """Pad the batched operands' ranks so that broadcasting leaves axis 0 alone."""
    rank = max([len(node.shape) + (not flag) for node, flag in zip(inputs, batched)])
    return tuple(
        [
            reshape(node, node.shape[:1] + (1,) * missing + node.shape[1:])
            if flag and (missing := rank - len(node.shape))
            else node
            for node, flag in zip(inputs, batched)
        ]
    )


def define_elementwise(
    name: str,
    evaluate: Rule,
    code: str | Mapping[str, str],
    *partials: Rule | None,
    result: DType | Callable[..., DType] | None = None,
    **fields: Any,
) -> Elementwise:
    """Define an operation on operands of one type. A plain string as `code` is for floats alone."""
    expressions = {"f": code} if isinstance(code, str) else code
    kinds = "".join(expressions) + "c" * (name in ON_COMPLEX)

    def infer(*inputs: Node, **params: Any) -> Type:
        dtype = inputs[-1].dtype
        if family(dtype) not in kinds:
            accepted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
            raise TypeError(f"{name}: got {dtype}, but it needs {accepted} operands; convert them with astype")
        if len(inputs) > 1 and inputs[-2].dtype != dtype:
            raise TypeError(f"{name}: operands of types {', '.join(str(node.dtype) for node in inputs)} must agree")
        shape = broadcast_shapes(name, *[operand.shape for operand in inputs])
        return shape, dtype if result is None else result(**params) if callable(result) else result

    def batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, **params: Any) -> Node:
        return apply(primitive, align_batches(inputs, batched), params)

    fields.setdefault("fills", isinstance(evaluate, np.ufunc))
    fields.setdefault("partials", partials or None)
    primitive = Elementwise(name, infer, evaluate, batch=batch, code=expressions, **fields)
    return primitive


def linear_jvp(node: Node, tangents: Sequence[Node | None]) -> Node:
    """The forward rule of a primitive that is linear in its float operands together."""
    operands = tuple(
        or_zeros(tangent, *operand.type) if is_differentiable(operand.dtype) else operand
        for operand, tangent in zip(node.inputs, tangents)
    )
    return apply(node.primitive, operands, node.params)


def define_linear(name: str, infer: Rule, evaluate: Rule, transpose: Rule, batch: Rule, **fields: Any) -> Primitive:
    """Define a linear operation by its transpose: (node, cotangent, position) -> that operand's cotangent."""
    fields.setdefault("linear_in", (ALL_OPERANDS,))
    return Primitive(name, infer, evaluate, vjp=transpose, jvp=linear_jvp, batch=batch, **fields)


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes behind a new leading one."""
    return tuple(axis + 1 for axis in axes)


def define_composite(name: str, infer: Rule, compose: Rule, **fields: Any) -> Primitive:
    """Define an operation that is computed from other primitives, but has derivative rules of its own."""

    def evaluate(*arrays: Any, **params: Any) -> Any:
        with pristine():  # The steps are neither traced nor watched: some overflow where they are not selected.
            return compose(*map(constant, arrays), **params).value

    return Primitive(name, infer, evaluate, decompose=compose, **fields)


def batch_all(name: str) -> Rule:
    """The batching rule of a primitive whose operands all have the same leading axes, of any number."""

    def batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, **params: Any) -> Any:
        primitive = PRIMITIVES[name]
        operands = tuple(with_batch(node, flag, size) for node, flag in zip(inputs, batched))
        if not primitive.many:
            return apply(primitive, operands, params)
        results = apply_many(primitive, operands, params)
        return results, [True] * len(results)

    return batch
