"""RNN, GRU and LSTM, each as one `scan` for a direction."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln.formats.onnx.operators import elementwise
from gradkiln.formats.onnx.operators.table import choice, operator
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.sequences import checked_lengths, masked, run_over_time, valid_steps
from gradkiln.tensors.tensor import Tensor, read, wrap

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]
Cell = Callable[[int, Tensor, State, Tensor, Sequence[Activation]], State]
"""(direction's number, projected input, state, recurrent bias, activations) -> state."""
Product = Callable[[int, Tensor], Tensor]
"""(direction's number, rows) -> the rows times that direction's weights."""

_ACTIVATIONS: dict[str, Any] = {
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "elu": elementwise.elu,
    "hardsigmoid": elementwise.hard_sigmoid,
    "leakyrelu": elementwise.leaky_relu,
    "relu": gk.relu,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * gk.tanh(beta * x),
    "sigmoid": gk.sigmoid,
    "softplus": gk.softplus,
    "softsign": lambda x: x / (1 + gk.abs(x)),
    "tanh": gk.tanh,
    "thresholdedrelu": lambda x, alpha=1.0: gk.where(x > alpha, x, 0),
}


def _activations(names: Sequence[str], **settings: Sequence[float]) -> list[Activation]:
    """Each function that takes an alpha or a beta uses up the next one."""
    unused = {name: list(values) for name, values in settings.items()}
    functions: list[Activation] = []
    for name in names:
        function = _ACTIVATIONS[choice("activations", name.lower(), _ACTIVATIONS)]
        taken = [setting for setting in inspect.signature(function).parameters if unused.get(setting)]
        functions.append(functools.partial(function, **{setting: unused[setting].pop(0) for setting in taken}))
    return functions


def _times(weight: Tensor) -> Product:
    matrices = [own.T for own in gk.unstack(weight)]
    return lambda number, rows: rows @ matrices[number]


def _run(
    cell: Cell,
    default_activations: list[str],
    x: Tensor,
    project: Product,
    width: int,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    """The outputs of all steps, and each part of the last state."""
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reversals = directions[choice("direction", direction, directions)]
    x = gk.swapaxes(x, 0, 1) if layout else x
    steps, batch = read(x).shape[:2]
    zeros = gk.zeros((len(reversals), batch, hidden_size or width), x.dtype)
    initial = [zeros if part is None else gk.swapaxes(part, 0, 1) if layout else part for part in initial]
    valid = None if lengths is None else valid_steps(checked_lengths("sequence_lens", lengths, steps, (batch,)), steps)
    count = len(default_activations)
    names = activations or default_activations * len(reversals)
    functions = _activations(names, alpha=activation_alpha, beta=activation_beta)

    def run_direction(number: int, reverse: bool) -> list[Tensor]:
        products, own_functions = (
            project(number, wrap(masked(valid, read(x)))),
            functions[number * count : (number + 1) * count],
        )
        input_bias, state_bias = gk.split(
            gk.zeros(2 * products.shape[-1], x.dtype) if bias is None else bias[number], 2
        )

        def step(state: State, projected: Tensor) -> tuple[State, Tensor]:
            state = cell(number, projected, state, state_bias, own_functions)
            return state, state[0]

        start = tuple(part[number] for part in initial)
        last, outputs = run_over_time(step, start, read(products + input_bias), valid, reverse)
        return [wrap(outputs), *last]

    outputs, *states = zip(*[run_direction(*entry) for entry in enumerate(reversals)])
    y = gk.stack(outputs, 1)
    return gk.moveaxis(y, 2, 0) if layout else y, *[gk.stack(parts, layout) for parts in states]


def _clipped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else gk.clip(x, -limit, limit)


@operator("RNN")
def simple(
    x: Tensor,
    input_weight: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    clip: float | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    recall = _times(weight)

    def cell(number: int, projected: Tensor, state: State, bias: Tensor, functions: Any) -> State:
        return (functions[0](_clipped(projected + recall(number, state[0]) + bias, clip)),)

    return _run(cell, ["tanh"], x, _times(input_weight), weight.shape[2], bias, lengths, [hidden], **settings)


@operator("GRU")
def gated(
    x: Tensor,
    input_weight: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    **settings: Any,
) -> tuple[Tensor, ...]:
    matrices = gk.unstack(weight)

    def cell(number: int, projected: Tensor, state: State, bias: Tensor, functions: Any) -> State:
        (before,), (gate, squash), weight = state, functions, matrices[number]
        gates = 2 * before.shape[1]
        recurrent = before @ weight.T + bias if linear_before_reset else before @ weight[:gates].T + bias[:gates]
        update, reset = gk.split(gate(_clipped(projected[:, :gates] + recurrent[:, :gates], clip)), 2, 1)
        if linear_before_reset:
            recalled = reset * recurrent[:, gates:]
        else:
            recalled = (reset * before) @ weight[gates:].T + bias[gates:]
        return ((1 - update) * squash(_clipped(projected[:, gates:] + recalled, clip)) + update * before,)

    return _run(
        cell, ["sigmoid", "tanh"], x, _times(input_weight), weight.shape[2], bias, lengths, [hidden], **settings
    )


@operator("LSTM")
def long_short(
    x: Tensor,
    input_weight: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    products = _times(input_weight), _times(weight)
    return long_short_with(products, weight.shape[2], x, bias, lengths, hidden, memory, peepholes, **settings)


def long_short_with(
    products: tuple[Product, Product],
    width: int,
    x: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    **settings: Any,
) -> tuple[Tensor, ...]:
    project, recall = products

    def cell(number: int, projected: Tensor, state: State, bias: Tensor, functions: Any) -> State:
        (hidden, memory), (gate, squash, emit) = state, functions
        sums = gk.split(projected + recall(number, hidden) + bias, 4, 1)  # Input, output, forget, candidate.

        def opening(which: int, seen: Tensor) -> Tensor:
            peek = sums[which] if peepholes is None else sums[which] + gk.split(peepholes[number], 3)[which] * seen
            return gate(_clipped(peek, clip))

        admitted = opening(0, memory)
        kept = 1 - admitted if input_forget else opening(2, memory)
        memory = kept * memory + admitted * squash(_clipped(sums[3], clip))
        return opening(1, memory) * emit(memory), memory

    activations = ["sigmoid", "tanh", "tanh"]
    return _run(cell, activations, x, project, width, bias, lengths, [hidden, memory], **settings)
