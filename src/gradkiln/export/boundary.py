"""Complex numbers and half floats in C. A complex array has a last axis of two. Only weights stay half floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gradkiln.compiler.rewrites.attention import is_long_attention
from gradkiln.compiler.rewrites.native_types import has_other_types, in_native_types, native_array, original_array
from gradkiln.compiler.rewrites.simplify import decompose
from gradkiln.core.basics import cast
from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import pristine
from gradkiln.core.dtypes import DType, float32, is_complex, is_half
from gradkiln.core.node import Node
from gradkiln.export.capture import Function, Variable


def _type_in_c(variable: Variable, dtype: DType) -> DType:
    return float32 if is_half(dtype) and variable.kind != "weight" else dtype


def _converted(function: Function) -> Body:
    body = function.body

    def run(*inputs: Node) -> list[Node]:
        outputs = body(*[cast(new, old.dtype) for new, old in zip(inputs, body.inputs)])
        return [cast(node, _type_in_c(own, node.dtype)) for node, own in zip(outputs, function.outputs)]

    types = [(node.shape, _type_in_c(own, node.dtype)) for node, own in zip(body.inputs, function.inputs)]
    # Attention stays whole until the passes, as the self-test evaluates this body on NumPy.
    kept = decompose(
        trace_body(types, run), lambda node: None if is_long_attention(node, {}) else node.primitive.decompose
    )
    return in_native_types(kept)


def _putting_back(put_back: Callable[[np.ndarray], None], dtype: DType) -> Callable[[np.ndarray], None]:
    return lambda array: put_back(original_array(array, dtype) if is_complex(dtype) else array.astype(dtype))


def with_native_types(functions: Sequence[Function]) -> list[Function]:
    """The functions in the types of native code, their variables changed to match."""
    with pristine(recording=0):
        found = [replace(own, body=_converted(own)) if has_other_types(own.body) else own for own in functions]
    for variable in {variable for own in functions for variable in own.inputs + own.outputs}:
        if is_complex(dtype := variable.value.dtype) or is_half(dtype):
            variable.value = native_array(variable.value.astype(_type_in_c(variable, dtype)))
            variable.varying += (2,) * (is_complex(dtype) and bool(variable.varying))
            variable.put_back = variable.put_back and _putting_back(variable.put_back, dtype)
    return found
