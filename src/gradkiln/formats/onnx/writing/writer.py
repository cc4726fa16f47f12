"""Walking a body and collecting ONNX nodes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import describe_source, setting
from gradkiln.core.dim import Dim, has_dims, never_negative
from gradkiln.core.dtypes import DType, bool_, int64
from gradkiln.core.node import Node, Type
from gradkiln.formats.onnx.values import UnsupportedError, code_of, type_proto

OPSET = 18

Rule = Callable[..., Any]
"""(writer, node, *the node's inputs, **its parameters) -> the name of its value, or a list of them."""
Function = TypeVar("Function", bound=Rule)

RULES: dict[str, Rule] = {"result": lambda writer, node, call, index: writer.names[call][index]}


def rule(*primitives: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return enter


def made_by(node: Node, primitive: str) -> bool:
    return node.value is None and node.primitive.name == primitive


class Model:
    """What all graphs of a file share. Constants and sizes live in the outermost, which the others can see."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.reserved = set(reserved)
        self.nodes: list[onnx.NodeProto] = []
        self.axes: dict[str, tuple[str, int]] = {}  # For each named size, an input and its axis that has it.
        self.problems: dict[str, str] = {}  # What cannot be written, and the first line that needs it.
        self._failures: list[str] = []
        self._counter = itertools.count()
        self._shared: dict[Any, str] = {}

    def fresh(self, stem: str) -> str:
        return next(name for number in self._counter if (name := f"{stem}_{number}") not in self.reserved)

    def outermost(self) -> Writer:
        return Writer(self, self.nodes, self._failures)

    def shared(self, key: Any, make: Callable[[Writer], str]) -> str:
        if key not in self._shared:
            self._shared[key] = make(self.outermost())
        return self._shared[key]


class Writer:
    """Adds nodes to one graph. Wherever it takes a value, that is a name, a node already walked, or an array."""

    def __init__(self, model: Model, nodes: list[onnx.NodeProto], failures: list[str]) -> None:
        self.model = model
        self.nodes = nodes
        self.names: dict[Node, Any] = {}
        self.failures = failures  # Scalars that count the assertions that have failed in this graph.

    def name(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.names[value] if value.value is None else self.name(value.value)
        return value if isinstance(value, str) else self._constant(np.asarray(value))

    def _constant(self, array: np.ndarray) -> str:
        compact = array[(*[slice(None) if stride else slice(1) for stride in array.strides], ...)]
        if compact.shape != array.shape and array.size:
            return self.op("Expand", compact, self.sizes(array.shape))
        # A Constant node, unlike an initializer, is not taken for a weight when the file is loaded.
        return self.model.shared(
            (array.dtype, array.shape, array.tobytes()),
            lambda outermost: outermost.op("Constant", value=numpy_helper.from_array(array)),
        )

    def many(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        names = list(map(self.name, inputs))
        outputs = [self.model.fresh(kind.lower()) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, names, outputs, outputs[0], **attributes))
        return outputs

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.many(kind, 1, *inputs, **attributes)[0]

    def cast(self, value: Any, source: DType, target: DType) -> str:
        return self.name(value) if source == target else self.op("Cast", value, to=code_of(target))

    def in_type(self, wide: DType, node: Node, inputs: Sequence[Node], build: Callable[..., str]) -> str:
        """`build` on the inputs converted to `wide`, with its result in the type of `node`."""
        return self.cast(build(*[self.cast(operand, operand.dtype, wide) for operand in inputs]), wide, node.dtype)

    def size(self, size: Any) -> str:
        """A size, named or not, as an int64 scalar."""
        if not isinstance(size, Dim):
            return self.name(np.int64(size))
        return self.model.shared(repr(size), lambda outermost: outermost._polynomial(size))

    def _polynomial(self, size: Dim) -> str:
        def factor(part: Any) -> str:
            if isinstance(part, str):
                source, axis = self.model.axes[part]
                return self.op("Gather", self.op("Shape", source), np.int64(axis))
            numerator, denominator = map(self.size, part)  # Div truncates, so it gets an exact multiple.
            return self.op("Div", self.op("Sub", numerator, self.op("Mod", numerator, denominator)), denominator)

        def term(factors: tuple[Any, ...], count: int) -> str:
            parts = [*map(factor, factors), *([] if count == 1 and factors else [self.size(count)])]
            return functools.reduce(functools.partial(self.op, "Mul"), parts)

        return functools.reduce(functools.partial(self.op, "Add"), itertools.starmap(term, size.terms.items()))

    def sizes(self, sizes: Iterable[Any]) -> str:
        """Sizes as an int64 vector."""
        sizes = tuple(sizes)
        if not has_dims(sizes):
            return self.name(np.array(sizes, int64))
        parts = [self.op("Unsqueeze", self.size(size), [0]) if has_dims(size) else [size] for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def empty(self, shape: Sequence[Any], dtype: DType) -> str:
        return self.op("ConstantOfShape", self.sizes(shape), value=numpy_helper.from_array(np.zeros(1, dtype)))

    def reshape(self, value: Any, source: Sequence[Any], target: Sequence[Any]) -> str:
        if tuple(source) == tuple(target):
            return self.name(value)
        if 0 in target or sum(map(has_dims, target)) > 1:
            return self.op("Reshape", value, self.sizes(target), allowzero=1)
        return self.op("Reshape", value, self.sizes(-1 if has_dims(size) else size for size in target))

    def transpose(self, value: Any, order: Sequence[int]) -> str:
        return self.name(value) if list(order) == sorted(order) else self.op("Transpose", value, perm=list(order))

    def require_not_negative(self, size: Any) -> None:
        """Make the model fail on inputs for which `size` is negative."""

        def count(outermost: Writer) -> str:
            failed = outermost.op("Less", outermost.size(size), np.int64(0))
            outermost.failures.append(outermost.cast(failed, bool_, int64))
            return failed

        if not never_negative(size):
            self.model.shared(("negative", repr(size)), count)

    def failure_count(self) -> str:
        return functools.reduce(functools.partial(self.op, "Add"), self.failures) if self.failures else self.size(0)

    def inline(self, body: Body, inputs: Sequence[Any]) -> list[str]:
        """Write `body` into this graph, and give the names of its outputs."""
        inner = Writer(self.model, self.nodes, self.failures)
        inner.names.update(zip(body.inputs, map(self.name, inputs), strict=True))
        for node in body.steps:
            try:
                with setting(origin=node):
                    inner.names[node] = inner._write(node)
            except UnsupportedError as error:  # The walk goes on, so that one message can name everything.
                self.model.problems.setdefault(str(error), describe_source(node.source))
                inner.names[node] = [""] * len(node.shape) if node.dtype is None else ""
        return list(map(inner.name, body.outputs))

    def _write(self, node: Node) -> Any:
        primitive = node.primitive
        if node.dtype is not None and 0 in node.shape:  # Runtimes stumble over empty operands.
            return self.empty(*node.type)
        if primitive.name in RULES:
            return RULES[primitive.name](self, node, *node.inputs, **node.params)
        if primitive.decompose is None:
            raise UnsupportedError(primitive.name)
        return self.compose(functools.partial(primitive.decompose, **node.params), *node.inputs)

    def compose(self, function: Callable[..., Any], *inputs: Node) -> Any:
        """Write what `function` makes of the nodes, which is one node or a list of them."""
        returned: list[Any] = []

        def call(*operands: Node) -> list[Node]:
            returned.append(function(*operands))
            return [returned[0]] if isinstance(returned[0], Node) else list(returned[0])

        names = self.inline(trace_body([operand.type for operand in inputs], call), inputs)
        return names[0] if isinstance(returned[0], Node) else names

    def subgraph(
        self, inputs: Sequence[Type], outputs: Sequence[Type], build: Callable[..., Sequence[str]]
    ) -> onnx.GraphProto:
        """The graph that `build(its writer, *its inputs' names)` writes."""
        inner = Writer(self.model, [], [])
        names = [self.model.fresh("argument") for _ in inputs]
        results = [inner.op("Identity", name) for name in build(inner, *names)]
        return helper.make_graph(
            needed_nodes(inner.nodes, results)[0],
            self.model.fresh("body"),
            described(names, inputs),
            described(results, outputs),
        )


def described(names: Sequence[str], types: Sequence[Type]) -> list[onnx.ValueInfoProto]:
    return [helper.make_value_info(name, type_proto(*type_)) for name, type_ in zip(names, types, strict=True)]


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs need, and every name that those read. A recognised pattern leaves others behind."""
    kept, names = [], set(outputs)
    for node in reversed(nodes):
        if not names.isdisjoint(node.output):
            kept.append(node)
            names.update(node.input)
            for attribute in node.attribute:
                names |= needed_nodes(attribute.g.node, [entry.name for entry in attribute.g.output])[1]
    return kept[::-1], names
