"""A model's graph with its weights as constants, and the calibration batches as inputs for it."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.compiler.rewrites.simplify import decompose
from gradkiln.core import dim
from gradkiln.core.body import Body, bind_sizes, trace_body
from gradkiln.core.context import pristine
from gradkiln.core.devices import CPU, moved
from gradkiln.core.dim import Dim, size_name
from gradkiln.core.dtypes import int64
from gradkiln.core.node import Node, bodies_of, constant, describe_type
from gradkiln.export.layers import naming_layers
from gradkiln.export.limits import sides
from gradkiln.export.sized_tracing import arguments_at, trace_with_request
from gradkiln.formats.ports import LoadedModule
from gradkiln.graph.capture import plain_call
from gradkiln.graph.function import Function
from gradkiln.graph.modes import check_mode
from gradkiln.primitives.arrays.movement import size_value
from gradkiln.primitives.control.host import check
from gradkiln.staging.arguments import Arguments, flatten
from gradkiln.staging.sizing import Request, feed_names, positional_names
from gradkiln.staging.trace import Trace
from gradkiln.staging.tracing import trace_for_a_file
from gradkiln.tensors.tensor import value_of

Axes = Mapping[str, Mapping[int, str]]
_ON_BYTES = ("integer_convolution", "mixed_convolution")


def _arguments(batch: Any) -> Arguments:
    if isinstance(batch, Mapping):
        return Arguments((), dict(batch))
    return Arguments(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})


def _is_pytorchs(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _for_pytorch(batch: Any) -> Any:
    leaves, structure = flatten(batch)
    convert = sys.modules["torch"].from_numpy
    return structure.unflatten([convert(np.array(own)) if isinstance(own, np.ndarray) else own for own in leaves])


def _has_bytes(body: Body) -> bool:
    return any(node.primitive.name in _ON_BYTES or any(map(_has_bytes, bodies_of(node))) for node in body.steps)


def _holds_from_one(condition: Dim) -> bool:
    """Whether it is met by all sizes that are at least 1."""
    return dim.never_negative(dim.bind(condition, {name: Dim(name) + 1 for name in dim.names_in(condition)}))


class Traced:
    """`body` takes the arrays of a batch, whose `names` these are, and gives the leaves of the model's `result`."""

    def __init__(self, model: Any, batches: Iterable[Any], axes: Axes | None) -> None:
        if not callable(model):
            raise TypeError(f"quantize: got a {type(model).__name__} as the model; pass a module or a function")
        given = [batches] if hasattr(batches, "shape") or isinstance(batches, Mapping) else list(batches)
        if not given:
            raise ValueError("quantize: there are no calibration batches; pass a few that are like the real inputs")
        given = [_for_pytorch(batch) for batch in given] if _is_pytorchs(model) else given
        self.function, first = plain_call(model, (None,), {})[0], _arguments(given[0])
        self.names = feed_names(self.function, first)
        declared = list(positional_names(self.function))
        if isinstance(model, LoadedModule | Function):
            declared = [port.name for port in model.inputs]
            self.names = self.names if first.keywords or len(declared) != len(self.names) else declared
        places = {name: place for place, name in enumerate(declared if first.keywords else ())}
        self.order = sorted(self.names, key=lambda name: places.get(name, len(places)))  # In which the model has them.
        self.batches = [self._arrays(first, _arguments(batch), number) for number, batch in enumerate(given)]
        with naming_layers():
            counts = [sum(array.size for array in batch) for batch in self.batches]
            trace = self._fixed(given[counts.index(max(counts))])
            trace = self._sized(trace, axes)
        self.result = trace.returned
        self.body = self._closed(trace)

    def _arrays(self, first: Arguments, arguments: Arguments, number: int) -> list[np.ndarray]:
        forms = [[(node.ndim, node.dtype) for node in own.nodes] for own in (first, arguments)]
        if (
            arguments.structure != first.structure
            or forms[0] != forms[1]
            or any(0 in own.shape for own in arguments.nodes)
        ):
            found, wanted = ([describe_type(*node.type) for node in own.nodes] for own in (arguments, first))
            raise ValueError(
                f"quantize: batch {number} has {found} and the first {wanted}; make all alike and none empty"
            )
        return [moved(node.value, CPU) for node in arguments.nodes]

    def _fixed(self, batch: Any) -> Trace:
        def traced() -> Trace:
            return trace_for_a_file("quantize", self.function, _arguments(batch))

        try:
            trace = traced()
        except TypeError as error:
            error.add_note(
                "quantize: a batch is the model's input, or a tuple or dict of its arguments, with no labels"
            )
            raise
        check_mode("quantize", trace, traced)
        if trace.updates or trace.stores or trace.argument_writes:
            raise ValueError("quantize: the model changes its state or an argument; pass the state in and return it")
        if _has_bytes(trace.body):
            raise ValueError("quantize: the model has int8 layers already; pass the float model")
        return trace

    def _sized(self, trace: Trace, given: Axes | None) -> Trace:
        """Axes that differ between the batches must vary. Unless told otherwise, a first axis does if it can."""
        needed: dict[str, dict[int, str]] = {name: dict((given or {}).get(name, {})) for name in self.names}
        if strangers := sorted((given or {}).keys() - needed.keys()):
            raise ValueError(f"quantize: dynamic_axes has {strangers}, but the inputs are {self.names}")
        hoped: dict[str, dict[int, str]] = {name: {} for name in self.names}
        labels: dict[tuple[Any, ...], str] = {}
        for slot, name in enumerate(self.names):
            for axis, sizes in enumerate(zip(*[batch[slot].shape for batch in self.batches])):
                is_named = axis in needed[name] or axis - self.batches[0][slot].ndim in needed[name]
                is_batch = not axis and sizes == tuple(len(batch[0]) for batch in self.batches if batch[0].ndim)
                if not is_named and (is_batch or len(set(sizes)) > 1):
                    label = "batch" if is_batch else labels.setdefault(sizes, f"size{len(labels)}")
                    (needed if len(set(sizes)) > 1 else hoped)[name][axis] = label
        slots = feed_names(self.function, trace.arguments)
        for axes in [{name: hoped[name] | needed[name] for name in self.names}] * (given is None) + [needed]:
            if not any(axes.values()):
                break
            request = Request({slot: axes[name] for slot, name in zip(slots, self.names)}, {}, "quantize")
            try:
                return self._beyond_one(trace_with_request(self.function, trace.arguments, request, ()), request)
            except ValueError as error:
                if axes is needed:
                    problem = str(error).replace("export_c", "quantize").replace("the C", "the result")
                    raise ValueError(f"{problem}, and pass batches of one shape") from error.__cause__
        return trace

    def _beyond_one(self, trace: Trace, request: Request) -> Trace:
        """A trace of PyTorch at a size of 1 holds for that size alone, but one at 2 may serve all."""
        example = trace.sizes.example  # type: ignore[union-attr]
        ones = [name for name in example.sizes if 1 - Dim(name) in example.conditions]
        if ones:
            arguments = Arguments(*arguments_at(trace, {**example.sizes, **dict.fromkeys(ones, 2)}))
            with contextlib.suppress(ValueError):
                wider = trace_with_request(self.function, arguments, request, ())
                if all(self._is_right_for_one(wider, name) for name in ones):
                    return wider
        return trace

    def _is_right_for_one(self, trace: Trace, name: str) -> bool:
        """PyTorch asks whether a size is 1 only to choose strides. If the model itself does, its results tell."""
        arguments = Arguments(*arguments_at(trace, {**trace.sizes.example.sizes, name: 1}))  # type: ignore[union-attr]
        arrays = [moved(node.value, CPU) for node in arguments.nodes]
        try:
            own = trace_for_a_file("quantize", self.function, arguments)
            found, expected = (next(evaluated(_with_weights(each), [arrays])) for each in (trace, own))
            return all(
                a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-6) for a, b in zip(found, expected, strict=True)
            )
        except Exception:
            return False

    def _closed(self, trace: Trace) -> Body:
        conditions = set(trace.sizes.example.conditions if trace.sizes else ())
        for name in trace.sizes.example.sizes if trace.sizes else ():
            if Dim(name) - 2 in conditions and self._is_right_for_one(trace, name):
                conditions.remove(Dim(name) - 2)
        return _with_weights(trace, sorted(itertools.filterfalse(_holds_from_one, conditions), key=repr))


def _with_weights(trace: Trace, conditions: Sequence[Dim] = ()) -> Body:
    """None of the `conditions` may be negative."""
    weights = [constant(value_of("quantize", state.tensor)) for state in trace.state]

    def call(*inputs: Node) -> list[Node]:
        for condition in conditions:
            message = "the quantised model needs {} >= {}, as in its calibration; quantize it for these sizes"
            check(size_value(condition, int64) >= 0, message.format(*sides(condition)), ValueError)
        return trace.body(*inputs, *weights)

    with pristine(recording=0):
        return decompose(trace_body(trace.body.input_types[: trace.argument_count], call))


def evaluated(body: Body, batches: Iterable[Sequence[np.ndarray]]) -> Iterator[list[np.ndarray]]:
    bound: dict[Any, Body] = {}
    for batch in batches:
        pairs = [pair for node, array in zip(body.inputs, batch) for pair in zip(node.shape, array.shape)]
        sizes = {name: given for size, given in pairs if (name := size_name(size))}
        if any(dim.bind(size, sizes) != given for size, given in pairs):
            raise ValueError(
                f"quantize: a batch has the shapes {[own.shape for own in batch]}, where sizes of one name differ"
            )
        if (key := tuple(sizes.items())) not in bound:
            bound[key] = bind_sizes(body, sizes)
        yield bound[key].evaluate(batch)
