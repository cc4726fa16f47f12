"""The backward pass of a compiled call whose results are part of a larger PyTorch program.

PyTorch's own backward pass is recorded with the trace, from cotangents that are placeholders. It is compiled when it is
first needed, and computes again what it needs of the forward pass.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import unserializable_hook

from gradkiln.core.basics import zeros
from gradkiln.core.body import Body, reapply, rewrite, trace_body
from gradkiln.core.context import setting
from gradkiln.core.node import Node, placeholder
from gradkiln.core.traversal import dependents
from gradkiln.primitives.control.calls import Engine, Runner
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import DTYPES, array_of, from_array
from gradkiln.pytorch.interception import graph_behind
from gradkiln.pytorch.ledger import Ledger
from gradkiln.pytorch.outside import Old
from gradkiln.pytorch.sizes import real_of
from gradkiln.staging.python.watcher import watch
from gradkiln.staging.sized_runners import Runners
from gradkiln.staging.sizes import Sizes

_INNER_GRADIENT = (
    "jit: the gradient of a result is asked for, and other results of the same compiled call were computed from it. "
    "Compile the parts before and after it apart, or call autograd.grad inside the compiled function"
)


@contextlib.contextmanager
def _without_hooks(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Those of the sources run in the caller's backward pass."""
    hooks = [own for own in (private.hooks_of(tensor)[0] for tensor in tensors) if own]
    saved = [dict(own) for own in hooks]
    for own in hooks:
        own.clear()
    try:
        yield
    finally:
        for own, entries in zip(hooks, saved):
            own.update(entries)


class Recording:
    """`body` goes from the `cotangents` and the trace's inputs to the gradients of the `sources`.

    `followers` has, for each result that others are computed from, the positions of those. A sparse gradient is two
    outputs, its indices and its rows. `tables` has the shape of each such gradient, and None for the others.
    """

    def __init__(self, ledger: Ledger, results: list[torch.Tensor]) -> None:
        with private.unrecorded():
            olds = [old for old in dict.fromkeys(ledger.olds.values()) if old.requires_grad and old.is_used]
            ends = [old.tensor if old.leaf is None else old.leaf for old in olds]
            self.cotangents = [placeholder(*ledger.node_of(own).type) for own in results]
            behind = [graph_behind([own]) - {own.grad_fn} for own in results] if len(results) > 1 else []
            later = [[at for at, nodes in enumerate(behind) if own.grad_fn in nodes] for own in results]
            self.followers = {at: positions for at, positions in enumerate(later) if positions}
        effects: list[Node] = []
        with setting(effects=effects):
            with private.unrecorded():
                seeds = [torch.ones(real_of(own).shape, dtype=own.dtype) for own in results]
                seeds = list(map(ledger.adopt, seeds, self.cotangents))
            with _without_hooks(ends):
                found = torch.autograd.grad(results, ends, seeds, allow_unused=True) if ends else ()
            with private.unrecorded():
                self.sources: list[Old] = [old for old, own in zip(olds, found) if own is not None]
                gradients = [own for own in found if own is not None]
                self.tables = [own.shape if own.is_sparse else None for own in gradients]
                parts = [private.sparse_parts(own) if own.is_sparse else [own] for own in gradients]
                self.body = Body([], [ledger.node_of(part) for own in parts for part in own], effects)


def _with_zeros(body: Body, absent: Sequence[bool]) -> Body:
    """For a backward pass without some cotangents, which come last. Zeros times an infinite slope must not be NaN."""
    cotangents = body.inputs[len(body.inputs) - len(absent) :]
    missing = dependents(body.nodes, [node for node, flag in zip(cotangents, absent) if flag])
    missing -= dependents(body.nodes, [node for node, flag in zip(cotangents, absent) if not flag])

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        return zeros(*node.type) if node in missing and node.dtype is not None else reapply(node, inputs)

    return trace_body(body.input_types, lambda *inputs: rewrite(body, inputs, rule))


class Derivative:
    """Each of `inputs` is the index of a result that keeps it, or the array of state that the call only reads."""

    def __init__(self, body: Body, inputs: list[Any], sizes: Sizes | None, recording: Recording) -> None:
        self.followers, self._tables = recording.followers, recording.tables
        self._body, self._inputs, self._sizes = body, inputs, sizes
        self._runner: Any = None
        reached = [dependents(body.nodes, [node]) for node in body.inputs[len(inputs) :]]
        self._reaches = [[output in nodes for nodes in reached] for output in body.outputs]

    def gather(self, results: list[Any]) -> list[np.ndarray]:
        return [results[own]._node.value if type(own) is int else own for own in self._inputs]

    def run(
        self, engine: Engine, arrays: list[np.ndarray], cotangents: list[Any], absent: list[bool], sizes: Any
    ) -> Any:
        if self._runner is None:
            runner = Runner(self._body, engine, watch)
            self._runner = runner if self._sizes is None else Runners(runner, self._sizes)
        runner = self._runner if self._sizes is None else self._runner.at(sizes)
        found = runner.derive(_with_zeros, absent)([*arrays, *cotangents])
        is_reached = [any(own and not flag for own, flag in zip(row, absent)) for row in self._reaches]
        outputs, gradients = zip(map(from_array, found), is_reached), []
        for shape in self._tables:
            gradient, flag = next(outputs)
            if shape is not None:
                rows, flag = next(outputs)
                gradient = private.sparse_of(gradient, rows, shape, is_coalesced=False)
            gradients.append(gradient if flag else None)
        return gradients


class _InnerResult:
    """A result that others were computed from. Their share of its gradient never leaves compiled code."""

    def __init__(self, tensor: torch.Tensor) -> None:
        sources = [node for node, _ in tensor.grad_fn.next_functions if node is not None]

        @unserializable_hook
        def refuse_to_end_here(gradient: Any) -> None:
            if not any(map(private.will_run, sources)):  # As in `autograd.grad(loss, tensor)`.
                raise NotImplementedError(_INNER_GRADIENT)

        tensor.register_hook(refuse_to_end_here)
        self._tensor, self._hooks = weakref.ref(tensor), private.hooks_of(tensor)[0]

    def is_observed(self) -> bool:
        tensor = self._tensor()
        return len(self._hooks) > 1 or (tensor is not None and tensor.retains_grad)


def with_graph(parts: Any, results: list[torch.Tensor], state: list[torch.Tensor], sources: Any) -> Any:
    """The results, as PyTorch's functions of the sources. `parts` starts with the `Derivative`."""
    with torch.enable_grad():
        made = CompiledCall.apply(parts, results, state, *sources)
    made[0].grad_fn.inner_results = [(_InnerResult(made[at]), later) for at, later in parts[0].followers.items()]
    return made


class CompiledCall(torch.autograd.Function):
    """Its inputs are the sources. The `state` is saved so that PyTorch notices a change before the backward pass."""

    @staticmethod
    def forward(ctx: Any, parts: Any, results: list[torch.Tensor], state: list[torch.Tensor], *sources: Any) -> Any:
        ctx.parts, ctx.blanks = parts, [(tuple(own.shape), DTYPES[own.dtype]) for own in results]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*state)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "jit: a compiled call on PyTorch's tensors cannot be differentiated twice from outside; move the "
                "call of autograd.grad(create_graph=True) or backward() into the compiled function"
            )
        _ = ctx.saved_tensors
        derivative, engine, arrays, sizes = ctx.parts
        for inner, followers in ctx.inner_results:
            if inner.is_observed() and any(cotangents[at] is not None for at in followers):
                raise NotImplementedError(_INNER_GRADIENT)
        given = [
            np.zeros(*blank) if own is None else array_of(own.resolve_conj().resolve_neg())
            for own, blank in zip(cotangents, ctx.blanks)
        ]
        return None, None, None, *derivative.run(engine, arrays, given, [own is None for own in cotangents], sizes)
