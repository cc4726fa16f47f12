"""Reverse and forward mode, as walks over a graph that exists already."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gradkiln.core import devices
from gradkiln.core.basics import beside, broadcast_to, cast, reshape, unbroadcast, where
from gradkiln.core.context import context, setting
from gradkiln.core.dtypes import float32, is_complex, is_differentiable, is_half
from gradkiln.core.node import RELEASED, RESULT, Node, apply
from gradkiln.core.primitive import PRIMITIVES
from gradkiln.core.traversal import ordered
from gradkiln.core.walk import Walk


class Masked(NamedTuple):
    """A cotangent that is exactly zero outside `mask`, whatever `value` holds there.

    Elementwise rules work on the value and pass the mask along, so that a NaN or infinite partial of something
    that `where` did not select is dropped rather than multiplied by zero.
    """

    value: Node
    mask: Node


class Deferred(NamedTuple):
    """A cotangent that is cheaper to build together with others of its kind: `combine(node, parts)`."""

    combine: Callable[[Node, list[Any]], Node]
    part: Any


def differentiable_dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """`sources` and those of the ordered `nodes` whose derivative by them is not plainly zero."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs) and (node.dtype is None or is_differentiable(node.dtype)):
            primitive = node.primitive
            if primitive.partials is not None or primitive.vjp is not None or primitive is RESULT:
                found.add(node)
    return found


def _between(sources: Sequence[Node], outputs: Iterable[Node]) -> tuple[list[Node], set[Node]]:
    # Nothing older than every source can depend on one, so a long history behind them costs nothing.
    oldest = min((source.serial for source in sources), default=0)
    nodes = ordered(outputs, lambda node: node.serial > oldest)
    return nodes, differentiable_dependents(nodes, sources)


def vjp(outputs: Sequence[Node], cotangents: Sequence[Node | None], sources: Sequence[Node]) -> list[Node | None]:
    """The cotangent of each source, or None where it is zero. A source may be computed from another."""
    return pull_back(*_between(sources, outputs), outputs, cotangents, sources)


def masked_vjp(outputs: Sequence[Node], cotangents: Sequence[Any], sources: Sequence[Node]) -> list[Any]:
    """`vjp`, from and to cotangents that may be `Masked`."""
    return pull_back(*_between(sources, outputs), outputs, cotangents, sources, keeps_masks=True)


def pull_back(
    nodes: Sequence[Node],
    live: set[Node],
    outputs: Sequence[Node],
    cotangents: Sequence[Node | None],
    sources: Sequence[Node],
    keeps_masks: bool = False,
) -> list[Any]:
    """`vjp` along the `live` ones of the ordered `nodes`. With `keeps_masks` a result may be `Masked`."""
    pending: dict[Node, list[Any]] = {}
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent is not None and output in live:
            if devices.in_use and type(cotangent) is Node:
                cotangent = beside(cotangent, output)
            pending.setdefault(output, []).append(cotangent)
    found: dict[Node, Any] = dict.fromkeys(sources)
    walk = Walk(nodes, live, set(pending))
    with setting(origin=None, detaching=False):
        for node in reversed(nodes):
            parts = pending.pop(node, None)
            if parts is None:
                continue
            context.origin = node
            primitive = node.primitive
            if primitive.many:
                _pull_back_call(node, parts, walk, pending)
                continue
            total = parts[0] if len(parts) == 1 and type(parts[0]) is not Deferred else _accumulate(node, parts)
            if node in found:
                found[node] = total if keeps_masks else plain(total)
            if primitive is RELEASED:
                raise RuntimeError(
                    "backward: this graph was freed by an earlier backward(); pass retain_graph=True to that call, "
                    "or detach() the tensor that is carried over from it"
                )
            for position, operand in enumerate(node.inputs):
                if operand not in live:
                    continue
                part: Any
                if primitive.partials is not None:
                    part = _pull_back_elementwise(node, total, position)
                elif primitive is RESULT:
                    part = (node.params["index"], total if node.inputs[0].primitive.passes_masks else plain(total))
                elif primitive.vjp is None:
                    continue
                elif primitive.rearranges and type(total) is Masked and wants_mask(operand):
                    mask = broadcast_to(total.mask, node.shape)
                    part = Masked(primitive.vjp(node, total.value, position), primitive.vjp(node, mask, position))
                else:
                    total = plain(total)
                    part = primitive.vjp(node, total, position)
                if part is not None:
                    pending.setdefault(operand, []).append(part)
    return [found[source] for source in sources]


def plain(cotangent: Any) -> Node:
    return where(cotangent.mask, cotangent.value, 0) if type(cotangent) is Masked else cotangent


def wants_mask(node: Node) -> bool:
    while node.primitive.rearranges and node.inputs:
        node = node.inputs[0]
    if node.primitive is RESULT and node.inputs:
        return node.inputs[0].primitive.passes_masks
    return node.primitive.partials is not None


def _pull_back_elementwise(node: Node, cotangent: Any, position: int) -> Node | Masked | None:
    primitive, operand = node.primitive, node.inputs[position]
    assert primitive.partials is not None
    partial = primitive.partials[position]
    if partial is None:
        return None
    value, mask = cotangent if type(cotangent) is Masked else (cotangent, None)
    if mask is None or context.observer is None:
        value = partial(value, node, *node.inputs)
    else:
        with setting(selected=mask):
            value = partial(value, node, *node.inputs)
    if value.dtype != operand.dtype:
        is_widened = is_complex(value.dtype) and not is_complex(operand.dtype)
        value = cast(apply(PRIMITIVES["real"], (value,)) if is_widened else value, operand.dtype)
    if primitive.masks is not None and (selects := primitive.masks[position]) is not None:
        selected = selects(*node.inputs)
        mask = selected if mask is None else mask & selected
    if mask is None:
        return unbroadcast(value, operand.shape)
    if value.shape == operand.shape:
        return Masked(value, mask)
    total = unbroadcast(where(mask, value, 0), operand.shape)
    if not wants_mask(operand) or 0 in node.shape:
        return total
    # An element that was broadcast is selected if any of its copies is.
    rank = node.ndim
    mask = reshape(mask, (1,) * (rank - mask.ndim) + mask.shape)
    kept = tuple(1 if size == 1 else own for size, own in zip(operand.shape, mask.shape[rank - operand.ndim :]))
    return Masked(total, unbroadcast(mask, kept, "max"))


def _accumulate(node: Node, parts: list[Any]) -> Node | Masked:
    terms: list[Node] = []
    masked: dict[Node, Node] = {}
    deferred: dict[Callable[[Node, list[Any]], Node], list[Any]] = {}
    for part in parts:
        if type(part) is Masked:
            masked[part.mask] = masked[part.mask] + part.value if part.mask in masked else part.value
        elif type(part) is Deferred:
            deferred.setdefault(part.combine, []).append(part.part)
        else:
            terms.append(part)
    terms += [combine(node, collected) for combine, collected in deferred.items()]
    keeps_mask = not terms and wants_mask(node)
    if keeps_mask and len(masked) == 1:
        ((mask, value),) = masked.items()
        return Masked(value, mask)
    terms += [where(mask, value, 0) for mask, value in masked.items()]
    if len(terms) > 2 and is_half(node.dtype):  # In their own type, small terms would soon add nothing.
        terms = [cast(sum((cast(term, float32) for term in terms[1:]), cast(terms[0], float32)), node.dtype)]
    total = sum(terms[1:], terms[0])
    if not keeps_mask:
        return total
    union, *others = masked
    for mask in others:
        union = union | mask
    return Masked(total, union)


def _pull_back_call(call: Node, parts: list[tuple[int, Node]], walk: Walk, pending: dict[Node, list[Any]]) -> None:
    cotangents: list[Any] = [None] * len(call.shape)
    for index, part in parts:
        earlier = cotangents[index]
        cotangents[index] = part if earlier is None else plain(earlier) + plain(part)
    needed = [operand in walk.live for operand in call.inputs]
    if call.primitive.vjp is not None and any(needed):
        found = call.primitive.vjp(call, cotangents, needed, *[walk] * call.primitive.asks_walk)
        for operand, wanted, part in zip(call.inputs, needed, found, strict=True):
            if wanted and part is not None:
                pending.setdefault(operand, []).append(part)


def jvp(sources: Sequence[Node], tangents: Sequence[Node | None], outputs: Sequence[Node]) -> list[Node | None]:
    """The tangent of each output, or None where it is zero."""
    known: dict[Node, Any] = {source: tangent for source, tangent in zip(sources, tangents) if tangent is not None}
    nodes, live = _between(list(known), outputs)
    with setting(origin=None, detaching=False):
        for node in nodes:
            if node in known or node not in live:
                continue
            incoming = [known.get(operand) for operand in node.inputs]
            if all(tangent is None for tangent in incoming):
                continue
            context.origin = node
            primitive = node.primitive
            if primitive is RESULT:
                known[node] = known[node.inputs[0]][node.params["index"]]
            elif primitive.jvp is not None:
                known[node] = primitive.jvp(node, incoming)
            elif primitive.partials is not None:
                known[node] = _push_forward_elementwise(node, incoming)
            else:
                raise TypeError(f"{primitive.name} has no forward-mode derivative; use gk.grad, gk.vjp or gk.jacrev")
    return [known.get(output) for output in outputs]


def _push_forward_elementwise(node: Node, incoming: list[Node | None]) -> Node | None:
    terms = [
        partial(tangent, node, *node.inputs)
        for partial, tangent in zip(node.primitive.partials or (), incoming)
        if partial is not None and tangent is not None
    ]
    return broadcast_to(cast(sum(terms[1:], terms[0]), node.dtype), node.shape) if terms else None
