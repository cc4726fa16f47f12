"""Loading a state dict: every entry is checked before any is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import can_hold
from gradkiln.core.node import Node, stop_gradient
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, refuse_lost_derivative, unshared, wrap
from gradkiln.tensors.writing import assign


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _node(name: str, value: Any) -> Node:
    if not isinstance(value, Tensor) and hasattr(value, "detach"):  # A PyTorch tensor, perhaps on a tape or a GPU.
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    function = f"load_state_dict: {name!r}"
    node = unshared(value, node_of(function, value))
    refuse_lost_derivative(function, wrap(node), "nn.functional_call to give a module other weights")
    return stop_gradient(node)


def load_state(owner: str, own: Mapping[str, Tensor], given: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    if not isinstance(given, Mapping):
        raise TypeError(f"load_state_dict: got {type(given).__name__}; pass a dict, such as other.state_dict()")
    keys = IncompatibleKeys([name for name in own if name not in given], [name for name in given if name not in own])
    problems = []
    if strict and keys.missing_keys:
        problems.append(f"missing keys {keys.missing_keys}")
    if strict and keys.unexpected_keys:
        problems.append(f"unexpected keys {keys.unexpected_keys}")
    remedy = "; strict=False skips keys that only one side has" if problems else ""
    nodes = {name: _node(name, given[name]) for name in own if name in given}
    for name, node in nodes.items():
        if node.shape != own[name].shape:
            problems.append(f"{name!r} has shape {node.shape}, but the model's has {own[name].shape}")
        elif not can_hold(own[name].dtype, node.dtype):
            problems.append(f"{name!r} has type {node.dtype}, but the model's has {own[name].dtype}")
    if problems:
        raise RuntimeError(
            f"load_state_dict: this state does not fit {owner}, so nothing was changed: {'; '.join(problems)}. "
            f"Build the model as it was when saved{remedy}"
        )
    for name, node in nodes.items():
        assign(own[name], cast(node, own[name].dtype))
    return keys
