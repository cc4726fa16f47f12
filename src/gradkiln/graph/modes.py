"""Refusing to write out a prediction from a model that was left in training mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln.nn.module import Module
from gradkiln.staging.outline import Outline
from gradkiln.staging.trace import Trace
from gradkiln.tensors.tensor import is_leaf


def _computation(trace: Trace) -> Any:
    used, outline = set(trace.body.nodes), Outline(trace.body)
    return outline.key, outline.values(), [id(state.tensor) for state in trace.state if state.input in used]


def _updates_parameters(trace: Trace) -> bool:
    return trace.notes.updates_parameters or any(own.final is not None and is_leaf(own.input) for own in trace.state)


def check_mode(caller: str, trace: Trace, trace_again: Callable[[], Trace], others: Sequence[Trace] = ()) -> None:
    """Raise if the function finds a module in training mode, and would compute something else after `eval()`.

    Training mode is meant if the function sets it, updates parameters, or leaves gradients for `others` that do.
    """
    modules = [
        owner for owner, name, value in trace.attributes if isinstance(owner, Module) and name == "training" and value
    ]
    modules += trace.notes.in_training
    accumulates = (any(trace.gradients_after.values()) or trace.notes.left_behind) and any(
        map(_updates_parameters, others)
    )
    if not modules or accumulates or _updates_parameters(trace):
        return
    cause = None
    try:
        for module in modules:
            module.training = False
        if _computation(trace_again()) == _computation(trace):
            return
    except Exception as error:  # A function that runs only in training mode depends on it too.
        cause = error
    finally:
        for module in modules:
            module.training = True
    kinds = ", ".join(dict.fromkeys(type(module).__name__ for module in modules))
    raise ValueError(
        f"{caller}: the model is in training mode ({kinds}), so dropout, batch statistics and the like would stay on. "
        "Call model.eval() first; or if that is meant, ask for it in the function: lambda x: model.train()(x)"
    ) from cause
