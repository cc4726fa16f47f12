"""One step of an RNN, a GRU and an LSTM. The layers in `recurrent` run these same steps over time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradkiln.core.basics import zeros
from gradkiln.core.dtypes import is_half
from gradkiln.core.node import Node
from gradkiln.core.shapes import Shape
from gradkiln.nn import init
from gradkiln.nn.arguments import check_choice, weight_for, whole_number
from gradkiln.nn.functional.dense import project
from gradkiln.nn.layer import Layer
from gradkiln.primitives.arrays.movement import concatenate, slice_axis
from gradkiln.primitives.elementwise.arithmetic import relu
from gradkiln.primitives.elementwise.transcendental import sigmoid, tanh
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, read, wrap

_NONLINEARITIES = {"tanh": tanh, "relu": relu}


class Weights(NamedTuple):
    """Those of one layer in one direction, in PyTorch's order. Each stacks its gates along axis 0."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


def _split(x: Node, count: int) -> list[Node]:
    width = x.shape[-1] // count
    return [slice_axis(x, x.ndim - 1, position * width, width) for position in range(count)]


class Gated(Layer):
    """What a cell and a layer of one kind share. A state is a list of nodes here, with the output first."""

    _gates = 1

    def __init__(self, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        super().__init__()
        self.input_size = whole_number(type(self).__name__, "input_size", input_size, 0)
        self.hidden_size = whole_number(type(self).__name__, "hidden_size", hidden_size)
        self.bias, self.proj_size = bias, whole_number(type(self).__name__, "proj_size", proj_size, 0)

    def _state_sizes(self) -> tuple[int, ...]:
        """The width of each part of the state."""
        return (self.hidden_size,)

    def _make_weights(self, suffix: str, inputs: int, device: Any, dtype: Any) -> None:
        rows, outputs = self._gates * self.hidden_size, self._state_sizes()[0]
        bias = (rows,) if self.bias else None
        shapes = [(rows, inputs), (rows, outputs), bias, bias, (outputs, self.hidden_size) if self.proj_size else None]
        for name, shape in zip(Weights._fields, shapes):
            setattr(self, name + suffix, None if shape is None else self._parameter(shape, device, dtype))

    def _weights(self, suffix: str) -> Weights:
        """Half-size floats are widened here, so that their gradients are summed over the steps in float32."""
        weights = [getattr(self, name + suffix) for name in Weights._fields]
        return Weights(*[own.float() if own is not None and is_half(own.dtype) else own for own in weights])

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def _start(self, given: Any, x: Node, leading: Shape) -> list[Node]:
        """The state that the caller gave, or zeros."""
        name, shapes = type(self).__name__, [(*leading, width) for width in self._state_sizes()]
        if given is None:
            return [zeros(shape, x.dtype) for shape in shapes]
        if len(shapes) == 2 and not (isinstance(given, tuple | list) and len(given) == 2):
            raise TypeError(f"{name}: got {type(given).__name__} as the state; pass a pair (h, c) of shapes {shapes}")
        parts = given if len(shapes) == 2 else [given]
        return [weight_for(name, "the state", part, x, shape) for part, shape in zip(parts, shapes)]

    def _hand_out(self, state: Sequence[Node]) -> Any:
        return wrap(state[0]) if len(state) == 1 else tuple(map(wrap, state))

    def _joining_bias(self, bias_hh: Node) -> Node:
        """As much of the recurrent bias as can be added to the input's, once for all steps."""
        return bias_hh

    def _drive(self, x: Node, weights: Weights) -> Node:
        """What the input contributes to the gates."""
        bias = None
        if weights.bias_ih is not None and weights.bias_hh is not None:
            bias = wrap(read(weights.bias_ih) + self._joining_bias(read(weights.bias_hh)))
        return project(type(self).__name__, x, weights.weight_ih, bias)

    def _feedback(self, hidden: Node, weights: Weights) -> Node:
        return project(type(self).__name__, hidden, weights.weight_hh)

    def _step(self, drive: Node, state: Sequence[Node], weights: Weights) -> list[Node]:
        raise NotImplementedError


class PlainStep(Gated):
    def _choose(self, nonlinearity: str) -> None:
        check_choice(type(self).__name__, "nonlinearity", nonlinearity, _NONLINEARITIES)
        self.nonlinearity = nonlinearity

    def _step(self, drive: Node, state: Sequence[Node], weights: Weights) -> list[Node]:
        return [_NONLINEARITIES[self.nonlinearity](drive + self._feedback(state[0], weights))]


class GRUStep(Gated):
    _gates = 3

    def _joining_bias(self, bias_hh: Node) -> Node:
        width = self.hidden_size  # The reset gate scales the candidate's share, so that stays in the step.
        return concatenate([slice_axis(bias_hh, 0, 0, 2 * width), zeros((width,), bias_hh.dtype)], 0)

    def _step(self, drive: Node, state: Sequence[Node], weights: Weights) -> list[Node]:
        (hidden,) = state
        reset, update, candidate = _split(drive, 3)
        fed_reset, fed_update, fed_candidate = _split(self._feedback(hidden, weights), 3)
        if weights.bias_hh is not None:
            fed_candidate = fed_candidate + _split(read(weights.bias_hh), 3)[2]
        candidate = tanh(candidate + sigmoid(reset + fed_reset) * fed_candidate)
        return [candidate + sigmoid(update + fed_update) * (hidden - candidate)]


class LSTMStep(Gated):
    _gates = 4

    def _state_sizes(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, drive: Node, state: Sequence[Node], weights: Weights) -> list[Node]:
        hidden, memory = state
        admit, keep, candidate, show = _split(drive + self._feedback(hidden, weights), 4)
        memory = sigmoid(keep) * memory + sigmoid(admit) * tanh(candidate)
        hidden = sigmoid(show) * tanh(memory)
        return [hidden if weights.weight_hr is None else project("LSTM", hidden, weights.weight_hr), memory]


class _Cell(Gated):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._make_weights("", input_size, device, dtype)
        self._initialize()

    def forward(self, input: Any, hx: Any = None) -> Any:
        """The next state, from an input (batch, input_size) or (input_size,) and the state, which starts at zero."""
        x, weights = node_of(type(self).__name__, input), self._weights("")
        if x.ndim not in (1, 2):
            raise ValueError(
                f"{type(self).__name__}: got shape {x.shape}; pass one step, (batch, {self.input_size}), "
                "or run the cell over time with nn.Recurrence"
            )
        drive = self._drive(x, weights)
        return self._hand_out(self._step(drive, self._start(hx, x, x.shape[:-1]), weights))


class RNNCell(_Cell, PlainStep):
    """h' = tanh(W x + U h + b), or relu."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._choose(nonlinearity)


class GRUCell(_Cell, GRUStep):
    """One step of a gated recurrent unit."""


class LSTMCell(_Cell, LSTMStep):
    """One step of a long short-term memory. The state is a pair (h, c)."""
