"""An ONNX graph as a list of steps, checked once and then run on nodes, eagerly or in a trace."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gradkiln.core.context import context
from gradkiln.core.dtypes import float32, is_half
from gradkiln.core.node import Node, constant
from gradkiln.formats.onnx import operators as _operators  # noqa: F401
from gradkiln.formats.onnx.operators.table import EXPANDED, NEWEST_OPSET, OPERATORS
from gradkiln.formats.onnx.quantized.definitions import DEFINITIONS, written_out
from gradkiln.formats.onnx.quantized.groups import grouped
from gradkiln.formats.onnx.sizes import known_value, with_equal_sizes_merged
from gradkiln.formats.onnx.values import UnsupportedError, array_of, attribute_value, dtype_of, type_proto, widened
from gradkiln.tensors.operands import eagerly
from gradkiln.tensors.tensor import Tensor, read, wrap

Value = Any
"""A node, a list of nodes for a sequence, or None for an input that is left out. Unlike tensors, nodes keep their
values inside a loop's body, so shape arithmetic folds there too."""

_SITUATION = ("input_type", "opset", "outputs", "training")
_KEEP_HALVES = ("Cast", "Gather")  # So of a table of half floats, only the rows that are read are widened.


class Reader:
    """What the graphs of one model share: its name, folder and opset, and everything unsupported that has been met."""

    def __init__(self, name: str, imports: Sequence[onnx.OperatorSetIdProto], folder: Path | None = None) -> None:
        self.name, self.folder = name, folder
        self.opset = max((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), default=1)
        self.problems: set[str] = set()

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.problems.add(str(error))

    def finish(self) -> None:
        if self.problems:
            raise UnsupportedError(
                f"this model needs what gradkiln does not support: {', '.join(sorted(self.problems))}. "
                "Export it in float32 with the operators of gradkiln.onnx.supported_operators(), or cut those parts "
                "off with onnx.utils.extract_model"
            )


class Step:
    """One node of the file."""

    def __init__(self, proto: onnx.NodeProto, reader: Reader) -> None:
        self.kind = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        self.name = proto.name or next(filter(None, proto.output), "")
        self.layer_name = self.name if proto.op_type in self.name else f"{self.name} {proto.op_type}"  # In an export.
        self.inputs, self.outputs = _trimmed(proto.input), _trimmed(proto.output)
        self.model, self.opset = reader.name, reader.opset
        self.graphs = {entry.name: Graph(entry.g, reader) for entry in proto.attribute if entry.type == entry.GRAPH}
        self.reads = {*self.inputs, *[name for graph in self.graphs.values() for name in graph.outer_names]} - {""}
        self.attributes: dict[str, Any] = {}
        self._proto = proto if self.kind in EXPANDED or self.kind in DEFINITIONS else None
        self._expansions: dict[Any, Graph] = {}
        with reader.noting():
            plain = [entry for entry in proto.attribute if entry.name not in self.graphs]
            self.attributes = {entry.name: attribute_value(entry, reader.folder) for entry in plain}
            self._check(proto)

    @property
    def is_half_constant(self) -> bool:
        return self.kind == "Constant" and "value" in self.attributes and is_half(self.attributes["value"].dtype)

    def _check(self, proto: onnx.NodeProto) -> None:
        if self.kind not in OPERATORS and self._proto is None:
            raise UnsupportedError(self.kind)
        if self.kind == proto.op_type:
            if not onnx.defs.has(self.kind, self.opset):
                raise UnsupportedError(f"{self.kind} in opset {self.opset}")
            schema = onnx.defs.get_schema(self.kind, self.opset)
            if schema.since_version > NEWEST_OPSET or self.opset > onnx.defs.onnx_opset_version():
                raise UnsupportedError(f"opset {self.opset}")
            if foreign := sorted(self.attributes.keys() - schema.attributes.keys()):
                raise UnsupportedError(f"{self.kind} with {' and '.join(foreign)}")
            _check_form(proto, schema)
        if definition := DEFINITIONS.get(self.kind):
            if foreign := sorted(self.attributes.keys() - definition.attributes.split()):
                raise UnsupportedError(f"{self.kind} with {' and '.join(foreign)}")
            if len(self.inputs) < definition.fewest_inputs or len(self.outputs) != 1:
                raise ValueError(f"the {self.kind} node {self.name!r} lacks inputs or its output; use another copy")
        if self.kind == "Cast":
            dtype_of(self.attributes.get("to", 0))
        if self.kind in OPERATORS:
            signature = OPERATORS[self.kind].signature
            situation = dict.fromkeys(signature.parameters.keys() & _SITUATION)
            try:
                signature.bind(*self.inputs, **self.attributes, **self.graphs, **situation)
            except TypeError as error:
                raise UnsupportedError(f"{self.kind} in this form ({error})") from None

    def __call__(self, values: Mapping[str, Value], training: bool) -> list[Value]:
        operands = [values[name] if name else None for name in self.inputs]
        operands = operands if self.kind in _KEEP_HALVES else list(map(widened, operands))
        try:
            if self._proto is not None:
                expansion = self._expansion(operands)
                return expansion.run(dict(zip(expansion.inputs, operands)), training)
            # Constants are computed outside the trace, in which even a range of numbers would have no value.
            folds = context.effects is not None and OPERATORS[self.kind].foldable and all(map(_is_constant, operands))
            with eagerly() if folds else contextlib.nullcontext():
                return self._apply(operands, values, training)
        except UnsupportedError as error:
            raise UnsupportedError(f"ONNX {self.kind} node {self.name!r}: {error}") from None
        except Exception as error:
            place = f"the ONNX {self.kind} node {self.name!r} of {self.model}, whose inputs are {operands}"
            if type(error) in (AttributeError, KeyError, TypeError):  # The model's inputs have been checked.
                raise ValueError(f"{place}, cannot run: {error}. onnx.checker.check_model may find damage") from error
            error.add_note(f"in {place}")
            raise

    def _apply(self, operands: list[Value], values: Mapping[str, Value], training: bool) -> list[Value]:
        operator = OPERATORS[self.kind]
        arguments = list(map(_as_tensors, operands))
        for position, role in operator.known.items():
            if position < len(operands) and operands[position] is not None:
                arguments[position] = known_value(operands[position])
                if arguments[position] is None:
                    raise UnsupportedError(
                        f"its {role} depends on the values of the model's inputs, so it cannot be compiled; run the "
                        "model without jit, or close over that input as a NumPy array"
                    )
        input_type = getattr(operands[0], "dtype", None) if operands else None
        situation = dict(zip(_SITUATION, (input_type, self.opset, len(self.outputs), training)))
        keywords = {name: value for name, value in situation.items() if name in operator.signature.parameters}
        keywords |= {name: functools.partial(graph.call, values, training) for name, graph in self.graphs.items()}
        try:
            result = operator.function(*arguments, **self.attributes, **keywords)
        except ValueError:
            if context.sizes is None or not operator.foldable:
                raise
            result = operator.function(*with_equal_sizes_merged(arguments), **self.attributes, **keywords)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) < len(self.outputs):
            raise TypeError(f"it names {len(self.outputs)} outputs and makes {len(results)}")
        return list(map(_as_nodes, results))

    def _expansion(self, operands: list[Value]) -> Graph:
        """The definition of this operator, which is the standard's own if it has one, for inputs of these types."""
        key = tuple(operand and operand.type for operand in operands)
        if key not in self._expansions:
            assert self._proto is not None
            if self.kind in DEFINITIONS:
                function = written_out(self.kind, self.attributes, key)
            else:
                function = _definition(self._proto, self.opset, key)
            if not function.node:
                raise UnsupportedError("the standard does not define it for these shapes, or while their sizes vary")
            wanted = [formal for formal, actual in zip(function.output, self.outputs) if actual]
            reader = Reader(self.model, function.opset_import)
            graph = Graph(helper.make_graph(function.node, self.kind, [], []), reader, wanted)
            reader.finish()
            graph.inputs = list(function.input)
            graph.widen_constants()
            for part in [*graph.steps, *graph.plan]:
                part.layer_name = self.layer_name
            graph.outputs = [formal if actual else "" for formal, actual in zip(function.output, self.outputs)]
            self._expansions[key] = graph
        return self._expansions[key]


def _check_form(node: onnx.NodeProto, schema: Any) -> None:
    """Damage that would otherwise show only when the node runs."""
    described = f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"
    for entry in node.attribute:
        if entry.name in schema.attributes and entry.type != int(schema.attributes[entry.name].type):
            raise ValueError(f"{described} is damaged: its {entry.name} has the wrong type; use another copy")
    for role, names, least, most in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            raise ValueError(f"{described} is damaged: it has {len(names)} {role}; use another copy")


def _definition(node: onnx.NodeProto, opset: int, types: Sequence[Any]) -> onnx.FunctionProto:
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        described = [onnx.TypeProto() if type_ is None else type_proto(*type_) for type_ in types]
        serialized = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [type_.SerializeToString() for type_ in described]
        )
    else:
        serialized = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(serialized)
    defaults = {name: entry.default_value for name, entry in schema.attributes.items() if entry.default_value.type}
    _fill_attributes(function.node, defaults | {entry.name: entry for entry in node.attribute})
    return function


def _fill_attributes(nodes: Sequence[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for entry in list(node.attribute):
            if entry.ref_attr_name in given:
                name = entry.name
                entry.CopyFrom(given[entry.ref_attr_name])
                entry.name = name
            elif entry.ref_attr_name:
                node.attribute.remove(entry)
            else:
                _fill_attributes(entry.g.node, given)


class Graph:
    """`outputs` and `initializers` take the place of the message's own."""

    def __init__(
        self,
        proto: onnx.GraphProto,
        reader: Reader,
        outputs: Sequence[str] | None = None,
        initializers: Sequence[onnx.TensorProto] = (),
    ) -> None:
        self.constants: dict[str, np.ndarray] = {}
        for tensor in initializers or proto.initializer:
            with reader.noting():
                self.constants[tensor.name] = array_of(tensor, reader.folder)
        if proto.sparse_initializer:
            reader.problems.add("sparse initializers")
        stored = {tensor.name for tensor in proto.initializer}
        self.inputs = [entry.name for entry in proto.input if entry.name not in stored]
        self.outputs = [entry.name for entry in proto.output] if outputs is None else list(outputs)
        defined = {*stored, *self.inputs}
        self.steps = _in_order([Step(node, reader) for node in proto.node], defined)
        self.outer_names: set[str] = set()  # What it reads without defining it first.
        for step in self.steps:
            self.outer_names |= step.reads - defined
            defined.update(step.outputs)
        self.outer_names |= set(self.outputs) - defined
        self.arrange()

    def arrange(self, without: Collection[str] = ()) -> None:
        """Work out from the steps what runs, if the values `without` are given."""
        steps = [step for step in self.steps if not any(name in without for name in step.outputs)]
        self.plan = grouped(steps, self.outputs)
        self._last_reader = {name: step for step in self.plan for name in step.reads}

    def widen_constants(self) -> None:
        """Those of half floats: once, rather than at each use."""
        self.constants |= {name: own.astype(float32) for name, own in self.constants.items() if is_half(own.dtype)}
        for step in self.steps:
            if step.is_half_constant:
                step.attributes["value"] = step.attributes["value"].astype(float32)
            for graph in step.graphs.values():
                graph.widen_constants()

    def all_steps(self) -> Iterator[Step]:
        """Those of inner graphs too, each before the step that holds it."""
        for step in self.steps:
            for graph in step.graphs.values():
                yield from graph.all_steps()
            yield step

    def run(self, given: Mapping[str, Value], training: bool, outer: Any = None) -> list[Value]:
        own = {name: constant(array) for name, array in self.constants.items()} | dict(given)
        values = own if outer is None else ChainMap(own, outer)
        for step in self.plan:
            results = step(values, training)
            for name in step.reads:
                if self._last_reader[name] is step and name not in self.outputs:
                    own.pop(name, None)
            own.update(zip(step.outputs, results))
        return [values[name] if name else None for name in self.outputs]

    def call(self, outer: Mapping[str, Value], training: bool, *inputs: Any) -> list[Any]:
        """Run on tensors, as the body of a loop or a branch."""
        given = dict(zip(self.inputs, map(_as_nodes, inputs), strict=True))
        return [_as_tensors(widened(value)) for value in self.run(given, training, outer)]


def _in_order(steps: list[Step], given: Collection[str]) -> list[Step]:
    """Each after what it reads. The standard asks that of a file, but ONNX Runtime's float16 converter ignores it."""
    makers = {name: step for step in reversed(steps) for name in step.outputs if name not in given}
    done: dict[Step, None] = {}
    met: set[Step] = set()
    pending = steps[::-1]
    while pending:
        if (step := pending[-1]) in met:
            done.setdefault(pending.pop())
        else:
            met.add(step)
            pending += [makers[name] for name in sorted(step.reads) if name in makers and makers[name] not in met]
    return list(done)


def _trimmed(names: Sequence[str]) -> list[str]:
    """Without the optional ones that are left out at the end."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _is_constant(value: Value) -> bool:
    return value is None or (type(value) is Node and value.value is not None and not value.tracked)


def _as_tensors(value: Value) -> Any:
    return list(map(wrap, value)) if isinstance(value, list) else value and wrap(value)


def _as_nodes(result: Any) -> Value:
    if isinstance(result, list):
        return list(map(read, result))
    return read(result) if isinstance(result, Tensor) else constant(result)
