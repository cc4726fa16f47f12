"""`torch.compile(model, backend="gradkiln")`, which finds this through an entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradkiln.pytorch import private
from gradkiln.staging.function import jit


def compile_graph(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo passes each size that varies as an integer too. Taken from its tensor, it stays a run-time size."""
    inputs = private.symbolic_inputs(module)
    axes = {
        str(size): (position, axis)
        for position, own in enumerate(inputs)
        if isinstance(own, torch.Tensor)
        for axis, size in enumerate(own.shape)
    }
    sizes = {at: axes[str(own)] for at, own in enumerate(inputs) if isinstance(own, torch.SymInt) and str(own) in axes}
    sources = tuple(sizes.get(position) for position in range(len(inputs)))
    forward = private.function_of(module)

    @jit
    def graph(*arguments: Any) -> Any:
        return forward(*[own if at is None else arguments[at[0]].shape[at[1]] for own, at in zip(arguments, sources)])

    def call(*arguments: Any) -> Any:
        return graph(*[own if at is None else None for own, at in zip(arguments, sources)])

    call.compiled = graph  # type: ignore[attr-defined]
    return call
