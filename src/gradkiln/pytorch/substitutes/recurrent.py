"""PyTorch's recurrent layers as loops. ATen would show them one step at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradkiln.nn.cells import GRUStep, LSTMStep, PlainStep, Weights
from gradkiln.nn.functional.sequences import run_over_time
from gradkiln.pytorch import private
from gradkiln.pytorch.halves import widened
from gradkiln.pytorch.recorder import Recorder
from gradkiln.pytorch.sizes import real_of
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.differentiation import vjp


class _Whole(torch.autograd.Function):
    """One operation that PyTorch computes with `theirs` and the trace with `ours`. So are all its derivatives."""

    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, theirs: Callable[..., Any], ours: Callable[..., Any], *tensors: Any
    ) -> Any:
        ctx.parts = recorder, theirs, ours
        ctx.save_for_backward(*tensors)
        with private.unrecorded():
            found = [own.detach().clone() for own in theirs(*real_of(tensors))]
            if not vars(recorder):  # The caller's backward pass, after a trace with effects.
                return tuple(found)
            return recorder.tracer.watcher.unwatched(_adopted, recorder, found, ours, tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        recorder, theirs, ours = ctx.parts
        count, needed = len(ctx.saved_tensors), ctx.needs_input_grad[3:]
        pullbacks = [
            functools.partial(own, function, count) for own, function in ((_their_vjp, theirs), (_our_vjp, ours))
        ]
        found = _Whole.apply(recorder, *pullbacks, *ctx.saved_tensors, *cotangents)
        return None, None, None, *[own if is_needed else None for own, is_needed in zip(found, needed)]


def _adopted(recorder: Recorder, found: list[Any], ours: Callable[..., Any], tensors: Any) -> Any:
    values = ours(*[wrap(widened(recorder.ledger.node_of(own))) for own in tensors])
    return tuple(recorder.ledger.adopt(real, read(value)) for real, value in zip(found, values, strict=True))


def _their_vjp(function: Callable[..., Any], count: int, *tensors: Any) -> Any:
    is_outermost = not torch.is_grad_enabled()
    with torch.enable_grad():
        primals = [own.detach().requires_grad_() if is_outermost else own.view_as(own) for own in tensors[:count]]
        pairs = [pair for pair in zip(function(*primals), tensors[count:]) if pair[0].requires_grad]
        outputs, cotangents = zip(*pairs)
        return torch.autograd.grad(outputs, primals, cotangents, create_graph=not is_outermost, materialize_grads=True)


def _our_vjp(function: Callable[..., Any], count: int, *tensors: Tensor) -> Any:
    return vjp(lambda *primals: tuple(function(*primals)), *tensors[:count])[1](tensors[count:])


def _our_layer(name: str, has_biases: bool, reverse: bool, states: int, x: Tensor, *others: Tensor) -> list[Tensor]:
    start, weights = others[:states], list(others[states:])
    if not has_biases:
        weights[2:2] = [None, None]  # type: ignore[list-item]
    named, width = Weights(*(weights + [None])[:5]), start[-1].shape[-1]  # type: ignore[arg-type]
    cell = {"lstm": LSTMStep, "gru": GRUStep}.get(name, PlainStep)(x.shape[-1], width, has_biases)
    cell.nonlinearity = name.removeprefix("rnn_")

    def step(state: list[Tensor], drive: Tensor) -> tuple[list[Tensor], Tensor]:
        state = [*map(wrap, cell._step(read(drive), [*map(read, state)], named))]
        return state, state[0]

    last, outputs = run_over_time(step, list(start), cell._drive(read(x), named), None, reverse)
    return [wrap(outputs), *last]


def _their_layer(function: Any, has_biases: bool, reverse: bool, states: int, x: Any, *others: Any) -> list[Any]:
    start, weights = [own[None] for own in others[:states]], others[states:]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # Its kernels have no second derivative.
        settings = has_biases, 1, 0.0, True, False, False
        outputs, *last = function(x.flip(0) if reverse else x, start if states > 1 else start[0], weights, *settings)
    return [outputs.flip(0) if reverse else outputs, *[own[0] for own in last]]


def run_layers(recorder: Recorder, function: Any, x: Any, start: Any, weights: Any, *settings: Any) -> Any:
    """With the arguments of `torch.lstm` and its relatives."""
    has_biases, layers, dropout, is_training, is_bidirectional, batch_first = settings
    if x.is_complex() or torch.is_autocast_enabled("cpu"):
        kind, remedy = ("for complex numbers", "use cells") if x.is_complex() else ("under autocast", "switch that off")
        recorder.ledger.refuse(f"{function.__name__} cannot be compiled {kind}; {remedy} for this layer")
    starts = list(start) if isinstance(start, list | tuple) else [start]
    x = x.transpose(0, 1) if batch_first else x
    finals: list[list[torch.Tensor]] = []
    each = len(weights) // (layers * (1 + is_bidirectional))
    for layer in range(layers):
        x = torch.dropout(x, float(dropout), is_training) if layer else x
        outputs = []
        for reverse in (False, True)[: 1 + is_bidirectional]:
            number, shared = len(finals), (has_biases, reverse, len(starts))
            theirs = functools.partial(_their_layer, function, *shared)
            ours = functools.partial(_our_layer, function.__name__, *shared)
            own = weights[number * each : (number + 1) * each]
            output, *last = _Whole.apply(recorder, theirs, ours, x, *[part[number] for part in starts], *own)
            outputs.append(output)
            finals.append(last)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))
