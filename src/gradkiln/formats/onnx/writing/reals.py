"""A body in the types that ONNX's runtimes compute in, with no half floats and no complex numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradkiln.compiler.rewrites.native_types import has_other_types, in_native_types
from gradkiln.compiler.rewrites.simplify import decompose
from gradkiln.core import dtypes
from gradkiln.core.basics import cast
from gradkiln.core.body import Body, map_bodies, reapply, rewrite, trace_body
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import float32, is_half
from gradkiln.core.node import Node
from gradkiln.formats.onnx.values import code_of, widened
from gradkiln.formats.onnx.writing.writer import RULES, Writer, rule
from gradkiln.primitives.complexes.fourier import FOURIER
from gradkiln.primitives.elementwise.halves import NARROW, WIDEN


def _without_halves(body: Body) -> Body:
    """Each is the float32 of the same value. A conversion to one rounds, and widens again at once."""

    def replace(node: Node, inputs: tuple[Node, ...]) -> Node:
        inputs = tuple(map(widened, inputs))
        if node.primitive.name == "cast" and is_half(node.dtype):
            return WIDEN[node.dtype.name](NARROW[node.dtype.name](*inputs))
        if node.primitive.name == "cast":
            return cast(inputs[0], node.dtype)
        return reapply(node, inputs, map_bodies(node.params, _without_halves))

    types = [(shape, float32 if is_half(dtype) else dtype) for shape, dtype in body.input_types]
    return trace_body(types, lambda *inputs: list(map(widened, rewrite(body, inputs, replace))))


def _definition(node: Node) -> Any:
    if node.primitive is FOURIER and has_dims(node.shape[-1]):
        raise ValueError(f"onnx.save: a Fourier transform has the length {node.shape[-1]}; give it a fixed one")
    return None if node.primitive.name in RULES and node.primitive.name != "call" else node.primitive.decompose


def in_real_types(body: Body) -> Body:
    """Half inputs and outputs become float32, and complex ones get a last axis of two."""
    body = _without_halves(body) if has_other_types(body) else body
    return in_native_types(decompose(body, _definition)) if has_other_types(body) else body


@rule("to_float16", "to_bfloat16")
def _narrow(writer: Writer, node: Node, x: Node) -> str:
    dtype = dtypes.as_stored_dtype("onnx.save", node.primitive.name.removeprefix("to_"))
    return writer.op("Cast", x, to=code_of(dtype))


@rule("from_float16", "from_bfloat16")
def _widen(writer: Writer, node: Node, x: Node) -> str:
    return writer.op("Cast", x, to=code_of(float32))


@rule("fft_of_parts")
def _transform(writer: Writer, node: Node, x: Node, y: Node, roots: Node) -> list[str]:
    """DFT takes a batch axis before the one that it transforms."""
    pairs = writer.op("Concat", *[writer.op("Unsqueeze", part, [0, -1]) for part in (x, y)], axis=-1)
    found = writer.op("Squeeze", writer.op("DFT", pairs, axis=x.ndim), [0])
    return [writer.op("Gather", found, np.int64(place), axis=-1) for place in range(2)] * 2
