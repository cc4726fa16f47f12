"""float16 and bfloat16. An operator reads them as float32 and gives float32, so only a cast and an output round."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from gradkiln.core.dtypes import DType, is_half
from gradkiln.formats.onnx.graph import Graph, Step
from gradkiln.formats.onnx.values import code_of, stored_dtype_of

Halves = dict[str, DType | None]
"""The half type that the file gives each value. For any other it is None, or missing."""

_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype", "stash_type")


def _half(dtype: DType | None) -> DType | None:
    return dtype if dtype is not None and is_half(dtype) else None


def _result_half(step: Step, position: int, given: list[DType | None]) -> DType | None:
    """By the standard's constraints: a result has the type of an input, or one that an attribute names."""
    if not onnx.defs.has(step.kind, step.opset):
        return None
    schema: Any = onnx.defs.get_schema(step.kind, step.opset)
    result = schema.outputs[min(position, len(schema.outputs) - 1)]
    for formal, dtype in zip(schema.inputs, given):
        if formal.type_str == result.type_str:
            return dtype
    if not any("float16" in name for name in result.types):
        return None
    if "value" in step.attributes:
        return _half(step.attributes["value"].dtype)
    for name in _TYPE_ATTRIBUTES:
        if name in schema.attributes and (code := step.attributes.get(name, schema.attributes[name].default_value.i)):
            return _half(stored_dtype_of(code))
    return next(iter(given[step.kind == "DequantizeLinear" :]), None)


def follow_halves(graph: Graph, types: Mapping[str, DType | None]) -> Halves:
    """From the types of what the graph is given. Each CastLike is told of a half type, which it could not see."""
    halves = {name: _half(dtype) for name, dtype in types.items()}
    halves |= {name: _half(array.dtype) for name, array in graph.constants.items()}
    for step in graph.steps:
        given = list(map(halves.get, step.inputs))
        if step.kind == "CastLike" and given[1] is not None:
            step.attributes["to"] = code_of(given[1])
        for inner in step.graphs.values():
            found = follow_halves(inner, halves | dict(zip(inner.inputs, given)))
            halves.update(zip(step.outputs, map(found.get, inner.outputs[step.kind == "Loop" :])))
        if not step.graphs:
            halves |= {name: _result_half(step, position, given) for position, name in enumerate(step.outputs) if name}
    return halves


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for step in graph.all_steps():
        yield from step.graphs.values()


def take_half_constants(graph: Graph, kept: set[str]) -> dict[str, np.ndarray]:
    """Remove the arrays of half floats from Constant nodes and all graphs, apart from `kept`, to be fed by name."""
    graphs, taken = list(_graphs(graph)), {}
    counts = Counter(name for own in graphs for name in (*own.constants, *own.inputs))
    counts.update(name for step in graph.all_steps() for name in step.outputs)
    for own in graphs:
        arrays = own.constants | {
            step.outputs[0]: step.attributes["value"] for step in own.steps if step.is_half_constant
        }
        for name, array in arrays.items():
            if is_half(array.dtype) and array.size > 1 and name not in kept and counts[name] == 1:
                taken[name] = array
                own.constants.pop(name, None)
        own.arrange(without=taken.keys())
    return taken
