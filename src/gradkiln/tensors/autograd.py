"""`.backward()`, and turning the recording of derivatives off and on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Self, overload

from gradkiln.core.basics import full, or_zeros
from gradkiln.core.context import AUTOGRAD, context, setting
from gradkiln.core.derivatives import pull_back
from gradkiln.core.dtypes import is_complex
from gradkiln.core.node import PLACEHOLDER, RELEASED, Node, stop_gradient
from gradkiln.core.traversal import ordered
from gradkiln.primitives.complexes.parts import conjugate
from gradkiln.tensors.modes import Function, Mode
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.rows import Rows, lookups, row_gradient, rows_of
from gradkiln.tensors.tensor import Tensor, is_leaf, read, refuse_lost_derivative, wrap
from gradkiln.tensors.writing import set_gradient

# Their derivatives use no values, so like PyTorch we let later graphs pass through them again.
_REUSABLE = {
    "identity",
    "add",
    "subtract",
    "negative",
    "cast",
    "reshape",
    "transpose",
    "slice",
    "broadcast_to",
    "assemble",
    "sum",
}


class _Recording(Mode):
    _enabled: bool

    @overload
    def __new__(cls) -> Self: ...
    @overload
    def __new__(cls, function: Function) -> Function: ...  # type: ignore[misc]
    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        mode = super().__new__(cls)
        return mode if function is None else mode(function)

    def _switch_on(self) -> None:
        context.recording = (2 << context.depth) - 1 if self._enabled else 0
        context.detaching = not self._enabled


class no_grad(_Recording):
    """Results computed inside have no derivative, and parameters may be changed in place."""

    _enabled = False


class enable_grad(_Recording):
    """Record derivatives again, inside `no_grad`."""

    _enabled = True


def is_grad_enabled() -> bool:
    """False under `no_grad`."""
    return not context.detaching


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    for tensor in tensors:
        if set_to_none:
            tensor.grad = None
        elif tensor.grad is not None:
            set_gradient(tensor, full(tensor.shape, 0, tensor.dtype))


def _is_behind(node: Node) -> bool:
    return bool(node.tracked & AUTOGRAD) and not (node.owner is not None and is_leaf(node))


def backward(
    tensor: Tensor, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    """Add this tensor's derivative to `.grad` of every tensor behind it that requires one.

    `gradient` seeds a result of more than one element. The graph is freed afterwards unless `retain_graph` is set.
    With `create_graph` the gradients can be differentiated themselves.
    """
    root = read(tensor)
    if not root.tracked & AUTOGRAD:
        raise RuntimeError(
            "backward: this tensor does not depend on any that requires a gradient; make the inputs with "
            "requires_grad=True, and compute it outside no_grad and without .detach(), .numpy() or .item(). "
            "If a compiled function returned it, that may have called backward() already"
        )
    if gradient is None and any(size != 1 for size in root.shape):
        raise RuntimeError(f"backward: got a tensor of shape {root.shape}; reduce it to one number, or pass gradient=")
    if gradient is None and is_complex(root.dtype):
        raise RuntimeError(
            f"backward: got {root.dtype}; make a real loss of it, as with abs or .real, or pass gradient="
        )
    seed = full(root.shape, 1, root.dtype) if gradient is None else node_of("backward", gradient, root.dtype)
    if seed.shape != root.shape:
        raise ValueError(f"backward: gradient has shape {seed.shape}, but it must have the tensor's, {root.shape}")
    for node in () if create_graph else (root, seed):
        refuse_lost_derivative("backward", wrap(node), "create_graph=True, or gk.grad in place of backward")

    nodes = [node for node in ordered([root], _is_behind) if node.tracked & AUTOGRAD]
    owned = [node for node in nodes if node.owner is not None]
    if root.value is None and any(node.primitive is PLACEHOLDER and node.owner is None for node in nodes):
        raise RuntimeError(
            "backward: the gradient would have to leave the traced function, through a tensor that was computed "
            "outside it; compute that tensor inside, or detach() it"
        )
    tables = {} if create_graph else lookups(nodes)
    sources = [own for node in owned for own in tables.get(node, [node])]
    with setting(recording=(2 << context.depth) - 1 if create_graph else 0, detaching=False):
        found = dict(zip(sources, pull_back(nodes, set(nodes).difference(tables), [root], [conjugate(seed)], sources)))
        # PyTorch's gradient is the direction of steepest ascent, which is the conjugate of the cotangent.
        found = {node: own and conjugate(own) for node, own in found.items()}
        for node in owned:
            owner = None if node.owner is None else node.owner()
            if owner is None or not owner.requires_grad or (owner.shape, owner.dtype) != node.type:
                continue
            if node in tables:
                _add_rows(owner, [(own.inputs[1], or_zeros(found[own], *own.type)) for own in tables[node]])
                continue
            total = or_zeros(found[node], *node.type)
            total = total if owner.grad is None else read(owner.grad) + total
            set_gradient(owner, total if create_graph else stop_gradient(total))
    if not (create_graph if retain_graph is None else retain_graph):
        _release(nodes)


def _add_rows(table: Tensor, parts: list[tuple[Node, Node]]) -> None:
    before, shape = table.grad, read(table).shape
    rows = rows_of(before)
    if before is None or rows is not None:
        table.grad = row_gradient(Rows.of(shape, parts if rows is None else [rows[:2], *parts]), context.scope)
    else:
        set_gradient(table, stop_gradient(read(before) + Rows.of(shape, parts).dense()))


def _release(nodes: list[Node]) -> None:
    for node in nodes:
        if node.value is None:
            node.tracked |= FREED if _is_behind(node) else 0
        elif node.tracked == AUTOGRAD and _is_behind(node) and node.primitive.name not in _REUSABLE:
            node.primitive, node.inputs = RELEASED, ()


FREED = 1 << 62
"""Marks, among its tapes, a traced node that `.backward()` would have freed. `jit` keeps no derivative for it."""
