"""`torch.cond` and `torch.while_loop`, as our branch and loop. Where those cannot serve, Python's do, with guards."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradkiln.pytorch import private
from gradkiln.pytorch.ledger import Ledger, NeedsTheWholeTrace
from gradkiln.pytorch.sizes import real_of
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms import control_flow
from gradkiln.transforms.tracing import trace

Function = Callable[..., Any]


def _ours(ledger: Ledger, tensors: Sequence[Any]) -> list[Tensor]:
    """PyTorch's backward pass could not enter our branch or loop."""
    if not all(
        isinstance(own, torch.Tensor) and not (own.requires_grad and torch.is_grad_enabled()) for own in tensors
    ):
        raise NeedsTheWholeTrace
    return [wrap(ledger.aside(ledger.node_of, own)) for own in tensors]


def _theirs(ledger: Ledger, examples: Sequence[torch.Tensor], values: Sequence[Tensor]) -> list[torch.Tensor]:
    """New tensors with the elements of the examples."""

    def made(example: torch.Tensor, value: Tensor) -> torch.Tensor:
        return ledger.adopt(real_of(example).detach().clone(), read(value))

    return [ledger.aside(made, *pair) for pair in zip(examples, values, strict=True)]


def _holds_now(condition: Any) -> bool:
    with private.unrecorded():
        return bool(real_of(condition))


def _on_trial(ledger: Ledger, function: Function, *arguments: Any) -> Any:
    """The body of our branch or loop. It has one path, no draws, and nothing that Python must do."""
    guards, was_on_trial = ledger.tracer.branches.guards, ledger.is_on_trial
    count, ledger.is_on_trial = len(guards), True
    try:
        found = function(*arguments)
        if len(guards) > count or ledger.watcher.effects:
            raise NeedsTheWholeTrace
        return found
    finally:
        ledger.is_on_trial = was_on_trial
        del guards[count:]


def _our_branch(ledger: Ledger, condition: torch.Tensor, functions: Sequence[Function], operands: Any) -> Any:
    results: dict[bool, Any] = {}
    taken = _holds_now(condition)

    def branch(side: bool) -> list[Tensor]:
        try:
            results[side] = private.flatten(_on_trial(ledger, functions[side], *operands))
        except (RuntimeError, ValueError, IndexError):
            if side is taken:
                raise
            raise NeedsTheWholeTrace from None  # This call's values are not meant for that branch.
        return _ours(ledger, results[side][0])

    chooser = wrap(ledger.aside(ledger.node_of, condition)) != 0
    try:
        values = control_flow.cond(chooser, functools.partial(branch, True), functools.partial(branch, False))
    except TypeError:
        if len(results) < len(functions):
            raise
        raise NeedsTheWholeTrace from None  # Their results differ in shape.
    leaves, rebuild = results[taken]
    return rebuild(_theirs(ledger, leaves, values))


def cond(ledger: Ledger, condition: Any, if_true: Function, if_false: Function, operands: Any) -> Any:
    if isinstance(condition, torch.Tensor):
        with contextlib.suppress(NeedsTheWholeTrace):
            return _our_branch(ledger, condition, (if_false, if_true), operands)
    return if_true(*operands) if condition else if_false(*operands)


def _our_loop(ledger: Ledger, condition: Function, body: Function, start: Sequence[Any]) -> Any:
    carried = start

    def run_in_pytorch() -> None:
        nonlocal carried
        if not _holds_now(condition(*carried)):
            try:
                _ours(ledger, body(*carried))
            except (RuntimeError, ValueError, IndexError):
                raise NeedsTheWholeTrace from None  # This call's values are not meant for the body.
        while _holds_now(condition(*carried)):
            _ours(ledger, carried := body(*carried))

    def test(values: list[Tensor]) -> Tensor:
        return _ours(ledger, [_on_trial(ledger, condition, *_theirs(ledger, start, values))])[0]

    def step(values: list[Tensor]) -> list[Tensor]:
        return _ours(ledger, _on_trial(ledger, body, *_theirs(ledger, start, values)))

    values = _ours(ledger, start)
    trace("while_loop", functools.partial(_on_trial, ledger, run_in_pytorch), [])  # Only its real results are kept.
    return tuple(_theirs(ledger, carried, control_flow.while_loop(test, step, values)))


def while_loop(ledger: Ledger, condition: Function, body: Function, carried: Any, others: Any) -> Any:
    with contextlib.suppress(NeedsTheWholeTrace):
        return _our_loop(ledger, lambda *own: condition(*own, *others), lambda *own: body(*own, *others), carried)
    while condition(*carried, *others):
        carried = body(*carried, *others)
    return tuple(carried)


CONTROL: dict[str, Function] = {"cond": cond, "while_loop": while_loop}
