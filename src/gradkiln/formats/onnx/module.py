"""A loaded ONNX model as a module."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import DType, float32, is_float, is_half
from gradkiln.core.node import Node, constant, stop_gradient
from gradkiln.formats.onnx.file import check_text, inlined, read_model, reading
from gradkiln.formats.onnx.graph import Graph, Reader
from gradkiln.formats.onnx.halves import follow_halves, take_half_constants
from gradkiln.formats.onnx.operators.table import EXPANDED, OPERATORS
from gradkiln.formats.onnx.quantized.definitions import DEFINITIONS
from gradkiln.formats.onnx.quantized.groups import Group
from gradkiln.formats.onnx.values import UnsupportedError, stored_dtype_of, widened
from gradkiln.formats.ports import LoadedModule, Port, as_weight
from gradkiln.formats.storage import PathLike
from gradkiln.graph.naming import attach
from gradkiln.tensors.operands import Parameter, eagerly
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import assign

_MOST_NODES = 1_000_000


def _port(entry: onnx.ValueInfoProto) -> Port:
    kind = entry.type.WhichOneof("value")
    if kind != "tensor_type":
        raise UnsupportedError(f"{(kind or 'untyped').removesuffix('_type')} inputs or outputs")
    described = entry.type.tensor_type
    sizes = [
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
        for size in described.shape.dim
    ]
    shape = tuple(sizes) if described.HasField("shape") else None
    return Port(entry.name, shape, stored_dtype_of(described.elem_type))


def _as_declared(node: Node, port: Port) -> Node:
    return cast(node, port.dtype) if is_half(port.dtype) and is_float(node.dtype) else widened(node)


def _read_graph(name: str, model: onnx.ModelProto, folder: Path | None) -> tuple[Graph, dict[str, Port]]:
    check_text(model)
    plain = inlined(model)
    if len(plain.graph.node) > _MOST_NODES:
        raise ValueError(f"the model has {len(plain.graph.node):,} nodes; the limit is {_MOST_NODES:,}")
    reader = Reader(name, plain.opset_import, folder)
    graph = Graph(plain.graph, reader, initializers=model.graph.initializer)
    tables = {table for step in graph.steps if step.kind == "ai.onnx.ml.ZipMap" for table in step.outputs}
    ports = {table: Port(table, (None, None), float32) for table in tables}
    for entry in [*plain.graph.output, *plain.graph.input]:
        if entry.name not in tables:
            with reader.noting():
                ports[entry.name] = _port(entry)
    reader.finish()
    if graph.outer_names:
        raise ValueError(
            f"the model reads {sorted(graph.outer_names)} before any node makes them; "
            "it is damaged, and onnx.checker.check_model tells more"
        )
    if any(step.kind == "CastLike" for step in graph.all_steps()):
        follow_halves(graph, {name: ports[name].dtype for name in graph.inputs})
    return graph, ports


def _untie(graph: Graph) -> None:
    """PyTorch stores weights that happen to be equal once, and names the copies with Identity nodes."""
    copies = [step for step in graph.steps if step.kind == "Identity" and step.inputs[0] in graph.constants]
    graph.constants |= {step.outputs[0]: graph.constants[step.inputs[0]] for step in copies}
    graph.steps = [step for step in graph.steps if step not in copies]
    graph.arrange()


def _roles(graph: Graph) -> tuple[set[str], set[str]]:
    """The values that decide shapes, and those that are statistics or settings."""
    known: set[str] = set()
    fixed: set[str] = set()
    for step in reversed(list(graph.all_steps())):
        if step.kind not in ("Shape", "Size") and not known.isdisjoint(step.outputs):
            known.update(step.inputs[:1] if step.kind == "CastLike" else step.inputs)
        if operator := OPERATORS.get(step.kind):
            known.update(name for position, name in enumerate(step.inputs) if position in operator.known)
            fixed.update(name for position, name in enumerate(step.inputs) if position in operator.fixed)
    return known - {""}, fixed


def _settings_of_bytes(graph: Graph) -> set[str]:
    """The initializers that operators on bytes need as numbers: scales, and what is rounded before it is used."""
    names = {name for step in graph.plan if isinstance(step, Group) for name in step.settings}
    for step in reversed(list(graph.all_steps())):
        is_rounded = step.kind == "QuantizeLinear" and step.outputs[0] in names
        if is_rounded or step.kind in DEFINITIONS:
            names |= step.reads
    return names


class OnnxModule(LoadedModule):
    """An ONNX model. Call it with its inputs by position or by name; several outputs come as a tuple.

    `inputs` and `outputs` describe them. Parameters and buffers have the names of the file's initializers.
    """

    _format = "ONNX"

    def __init__(
        self, model: PathLike | onnx.ModelProto, trainable: Collection[str] | None = None, widen: bool = True
    ) -> None:
        super().__init__()
        if isinstance(model, onnx.ModelProto):
            name, folder = f"the graph {model.graph.name!r}", None
        else:
            name = os.fspath(model)
            model, folder = read_model(name), Path(name).parent.resolve()
        with reading(name):
            graph, ports = _read_graph(name, model, folder)
        self._graph = graph
        self.inputs = tuple(ports[name] for name in graph.inputs)
        self.outputs = tuple(ports[name] for name in graph.outputs)
        self._weights: dict[
            str, tuple[tuple[str, ...], DType]
        ] = {}  # Each one's attributes, and its type in arithmetic.
        self._statistics: list[str] = []  # The buffers that take the graph's last, hidden outputs.
        if model.producer_name == "pytorch":
            _untie(graph)
        with eagerly():
            self._take_weights(trainable, widen)
        graph.widen_constants()
        for step in graph.steps:
            if step.kind == "BatchNormalization" and step.attributes.get("training_mode"):
                for old, new in zip(step.inputs[3:], step.outputs[1:]):
                    if new and old in self._weights:
                        self._statistics.append(old)
                        graph.outputs.append(new)

    def _take_weights(self, trainable: Collection[str] | None, widen: bool) -> None:
        constants = self._graph.constants
        known, fixed = _roles(self._graph)
        known |= _settings_of_bytes(self._graph).difference(trainable or ())
        floats = {name: array for name, array in constants.items() if is_float(array.dtype) and name not in known}
        if trainable is not None and (strangers := sorted(set(trainable) - floats.keys())):
            raise ValueError(f"onnx.load: trainable names {strangers}, but the model's weights are {list(floats)}")
        for name, array in floats.items():
            # Exporters store the numbers of formulas, and masks, in the same way as weights.
            is_weight = array.ndim > 0 and array.size > 0 and bool(np.isfinite(array).all())
            trains = is_weight and name not in fixed if trainable is None else name in trainable
            if trains or is_weight:
                node = constant(constants.pop(name))
                self._attach(name, widened(node) if widen else node, trains)
        if not widen:  # An export would widen a constant.
            for name, array in take_half_constants(self._graph, known).items():
                self._attach(name, constant(array), False)

    def _attach(self, name: str, node: Node, trains: bool) -> None:
        dtype = float32 if is_half(node.dtype) else node.dtype
        self._weights[name] = attach(self, name, Parameter(wrap(node)) if trains else wrap(node)), dtype

    def _weight(self, name: str) -> Tensor:
        return functools.reduce(getattr, self._weights[name][0], self)  # type: ignore[return-value]

    def forward(self, /, *positional: Any, **named: Any) -> Any:
        values = self._given(positional, named)
        values |= {name: as_weight(read(self._weight(name)), dtype) for name, (_, dtype) in self._weights.items()}
        results = self._graph.run(values, self.training)
        if self.training:
            for name, node in zip(self._statistics, results[len(self.outputs) :]):
                assign(self._weight(name), stop_gradient(cast(node, self._weight(name).dtype)))
        outputs = tuple(map(wrap, map(_as_declared, results, self.outputs)))
        return outputs[0] if len(outputs) == 1 else outputs

    def operator_counts(self) -> dict[str, int]:
        """How many nodes of each operator the model has."""
        return dict(sorted(Counter(step.kind for step in self._graph.all_steps()).items()))


def load(
    path: PathLike | onnx.ModelProto, *, trainable: Collection[str] | None = None, widen: bool = True
) -> OnnxModule:
    """Read an ONNX model as a module that can be run, differentiated, trained, compiled and exported.

    Float initializers become parameters, except scalars, masks with infinities, statistics and whatever decides a
    shape. `trainable` names the parameters instead. Those in float16 and bfloat16 become float32, unless `widen` is
    false. All that is unsupported is listed in one `UnsupportedError`.
    """
    if isinstance(trainable, str):
        raise TypeError(f"onnx.load: got trainable={trainable!r}; pass a list of names")
    return OnnxModule(path, trainable, widen)


def supported_operators() -> list[str]:
    """The names of the operators that `load` knows."""
    return sorted({*OPERATORS, *EXPANDED, *DEFINITIONS})
