"""A loaded TensorFlow Lite model as a module."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.context import context, pristine
from gradkiln.core.dtypes import float16, is_float
from gradkiln.core.node import Node, constant, describe_type, placeholder, stop_gradient
from gradkiln.formats.ports import LoadedModule, Port, UnsupportedError, as_weight
from gradkiln.formats.storage import PathLike, read_file
from gradkiln.formats.tflite import arithmetic, layers, movement, recurrent  # noqa: F401
from gradkiln.formats.tflite.file import Model, Slot, Step, read_model, require
from gradkiln.formats.tflite.table import ON_BYTES, ON_REALS, Call
from gradkiln.formats.tflite.variables import Variable, without_writes
from gradkiln.graph.naming import attach
from gradkiln.primitives.quantized.grids import quantized
from gradkiln.primitives.quantized.rounding import Rounding
from gradkiln.tensors.operands import Parameter, eagerly
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import assign

_LARGEST_FILE = 2 << 30
_SHAPE_ELEMENTS = 64
"""Loading computes a result only if it is so small that it may be a shape."""


def _results(step: Step, slots: Mapping[int, Slot], nodes: list[Node | None]) -> list[Node]:
    call = Call(nodes, [slots.get(index) for index in step.inputs], [slots[own] for own in step.outputs], step.options)
    if step.kind in ON_BYTES and call.operand(0)[1].grid and call.outputs[0].grid:
        return [ON_BYTES[step.kind](call).node]
    found = ON_REALS[step.kind].function(call)
    results = [read(own) if isinstance(own, Tensor) else own for own in (found if isinstance(found, list) else [found])]
    return [
        quantized(node, slot.grid, Rounding.AWAY).node if slot.grid and is_float(node.dtype) else node
        for node, slot in zip(results, call.outputs, strict=True)
    ]


def _check_step(step: Step, slots: Mapping[int, Slot], values: dict[int, Node]) -> None:
    """Run it on shapes alone, so that a damaged one computes nothing, and compare with what the file declares."""
    require(all(index in values or index == -1 for index in step.inputs), "it reads a tensor that nothing has made")
    nodes, known = [values.get(index) for index in step.inputs], ON_REALS[step.kind].known
    blanks = [node if place in known else node and placeholder(*node.type) for place, node in enumerate(nodes)]
    results = _results(step, slots, blanks)
    for node, slot in zip(results, map(slots.__getitem__, step.outputs), strict=True):
        declared = describe_type(slot.shape, slot.dtype)
        require(node.type == (slot.shape, slot.dtype), f"it gives {describe_type(*node.type)} for {declared}")
    if all(node is None or (node.value is not None and math.prod(node.shape) <= _SHAPE_ELEMENTS) for node in nodes):
        is_shape = all(math.prod(node.shape) <= _SHAPE_ELEMENTS for node in results) and not step.kind.endswith("2D")
        with pristine():
            results = _results(step, slots, nodes) if is_shape else results
    for index, node in zip(step.outputs, results):
        require(values.setdefault(index, node) is node, "its result has a value already")


def _check(model: Model, variables: Sequence[Variable]) -> None:
    slots = model.slots
    values = {index: constant(slot.value) for index, slot in slots.items() if slot.value is not None}
    given = [*model.inputs.values(), *[own.first for own in variables]]
    values |= {index: placeholder(slots[index].shape, slots[index].dtype) for index in given}
    for number, step in enumerate(model.steps):
        place = f"operator {number}, a {step.kind}"
        try:
            with pristine(effects=[], recording=0), np.errstate(all="ignore"):
                _check_step(step, slots, values)
        except UnsupportedError as error:
            raise UnsupportedError(f"{place}: {error}") from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{place}, cannot run: {error}") from None
    require(all(index in values for index in _wanted(model, variables)), "nothing makes one of its outputs")


def _wanted(model: Model, variables: Sequence[Variable]) -> list[int]:
    return [*model.outputs.values(), *[own.last for own in variables]]


def _with_padding_folded(model: Model, wanted: Sequence[int]) -> list[_Layer]:
    """A convolution pads by itself, with no copy. Keras writes a PAD before each one that has a stride."""
    pads = {step.outputs[0]: step for step in model.steps if step.kind == "PAD"}
    steps, needed = [], set(wanted)
    for number, step in reversed(list(enumerate(model.steps))):
        if step.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") and step.inputs[0] in pads:
            source, widths = (model.slots[index] for index in pads[step.inputs[0]].inputs[:2])
            if (
                widths.value is not None
                and not widths.value[::3].any()
                and source.grid == model.slots[step.inputs[0]].grid
            ):
                options = step.options | {"more_padding": widths.value[1:3].tolist()}
                step = step._replace(inputs=(pads[step.inputs[0]].inputs[0], *step.inputs[1:]), options=options)
        if not needed.isdisjoint(step.outputs):
            steps.append(_Layer(step, number))
            needed.update(step.inputs)
    return steps[::-1]


def _port(name: str, slot: Slot) -> Port:
    names = ["batch", *[None] * len(slot.shape)]
    return Port(
        name, tuple(own if varies else size for size, varies, own in zip(slot.shape, slot.varies, names)), slot.dtype
    )


class TfliteModule(LoadedModule):
    """A TensorFlow Lite model. Call it with its inputs by position or by name; several outputs come as a tuple.

    `inputs` and `outputs` describe them. `quantization` has (scale, zero point) under the name of each that is
    quantised: its byte q stands for (q - zero point) * scale. Float weights are parameters, and variables are buffers.
    """

    _format = "TensorFlow Lite"

    def __init__(self, path: PathLike, widen: bool = True) -> None:
        super().__init__()
        name = os.fspath(path)
        content = read_file("tflite.load", name, _LARGEST_FILE)
        if content[4:8] != b"TFL3":
            raise ValueError(f"tflite.load: {name} is not a TensorFlow Lite model; pass a .tflite file")
        try:
            model, variables = without_writes(read_model(content, ON_REALS.__contains__))
            _check(model, variables)
        except UnsupportedError as error:
            raise UnsupportedError(f"tflite.load: {name}: {error}") from None
        except ValueError as error:
            raise ValueError(f"tflite.load: {name} is damaged or cut short ({error}); use another copy") from None
        self._counts = dict(sorted(Counter(step.kind for step in model.steps).items()))
        self._program = _Program(model, variables)
        self.inputs, self.outputs = (
            tuple(_port(name, model.slots[index]) for name, index in ports.items())
            for ports in (model.inputs, model.outputs)
        )
        grids = {name: model.slots[index].grid for name, index in (model.inputs | model.outputs).items()}
        self.quantization = {name: (grid.scale, grid.zero) for name, grid in grids.items() if grid}
        self._weights: dict[int, tuple[str, ...]] = {}
        with eagerly():
            for index, slot in model.slots.items():
                if slot.value is not None and is_float(slot.dtype) and slot.value.size > 1:
                    array = slot.value.astype(float16) if slot.is_half and not widen else slot.value
                    self._weights[index] = attach(self, slot.name, Parameter(wrap(constant(array))))
                    model.slots[index] = slot._replace(value=None)
            for number, variable in enumerate(variables):
                start = wrap(constant(variable.start.copy()))
                self._weights[variable.first] = attach(self, f"variables.{number}", start)

    def _tensor(self, index: int) -> Tensor:
        return functools.reduce(getattr, self._weights[index], self)  # type: ignore[return-value]

    def reset_state(self) -> None:
        """Start a new sequence: the variables of a streaming or recurrent model get their first values again."""
        for variable in self._program.variables:
            tensor = self._tensor(variable.first)
            assign(tensor, constant(variable.start.astype(tensor.dtype)))

    def forward(self, /, *positional: Any, **named: Any) -> Any:
        model = self._program.model
        values = {index: as_weight(read(self._tensor(index)), model.slots[index].dtype) for index in self._weights}
        values |= {model.inputs[name]: node for name, node in self._given(positional, named).items()}
        results, count = self._program.run(values), len(model.outputs)
        for variable, node in zip(self._program.variables, results[count:]):
            tensor = self._tensor(variable.first)
            assign(tensor, stop_gradient(cast(node, tensor.dtype)))
        outputs = tuple(map(wrap, results[:count]))
        return outputs[0] if len(outputs) == 1 else outputs

    def operator_counts(self) -> dict[str, int]:
        """How many of each operator the model has."""
        return dict(self._counts)


class _Layer(NamedTuple):
    step: Step
    number: int

    @property
    def layer_name(self) -> str:
        """What an export calls it."""
        return f"{self.number} {self.step.kind}"

    def __call__(self, slots: Mapping[int, Slot], values: Mapping[int, Node]) -> list[Node]:
        nodes = [values.get(index) and cast(values[index], slots[index].dtype) for index in self.step.inputs]
        is_constant = all(own is None or (own.value is not None and not own.tracked) for own in nodes)
        # Shapes are computed outside the trace, where they have values.
        with eagerly() if is_constant and context.effects is not None else contextlib.nullcontext():
            return _results(self.step, slots, nodes)


class _Program:
    """It gives the model's outputs, and then the next values of its variables."""

    def __init__(self, model: Model, variables: Sequence[Variable]) -> None:
        self.model, self.variables, self.wanted = model, variables, _wanted(model, variables)
        self.layers = _with_padding_folded(model, self.wanted)

    def run(self, given: Mapping[int, Node]) -> list[Node]:
        slots = self.model.slots
        values = {index: constant(slot.value) for index, slot in slots.items() if slot.value is not None} | dict(given)
        for layer in self.layers:
            values.update(zip(layer.step.outputs, layer(slots, values)))
        return [cast(values[index], slots[index].dtype) for index in self.wanted]


def load(path: PathLike, *, widen: bool = True) -> TfliteModule:
    """Read a float32 or int8 `.tflite` file as a module that can be run, compiled and exported.

    It takes and gives the file's own types. Weights in float16 become float32, unless `widen` is false. All that is
    unsupported is listed in one `UnsupportedError`.
    """
    return TfliteModule(path, widen)


def supported_operators() -> list[str]:
    """The names of the operators that `load` knows."""
    return sorted(ON_REALS)
