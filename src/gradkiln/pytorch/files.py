"""What an export must know of a trace on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradkiln.pytorch.gradients import cell_of
from gradkiln.pytorch.ledger import Ledger
from gradkiln.staging.guests import FileNotes


def as_plain_containers(result: Any) -> Any:
    """Libraries give their results in classes of their own, which a file has no use for."""
    if isinstance(result, Mapping):
        return {key: as_plain_containers(value) for key, value in result.items()}
    return type(result)(map(as_plain_containers, result)) if type(result) in (list, tuple) else result


def _names_by_identity(ledger: Ledger) -> dict[int, str]:
    """Those of the largest module are the keys of its `state_dict`."""
    seen, variables = ledger.watcher.reach.seen.values(), ledger.tracer.trace.variables
    labels = {id(value): name for name, value in variables}
    names: dict[int, str] = {}
    modules = [own for own in seen if issubclass(type(own), torch.nn.Module)]
    modules.sort(key=lambda module: (-len([*module.parameters()]), -len([*module.modules()])))
    for place, module in enumerate(modules):
        prefix = labels.get(id(module), "model") if place else ""
        for name, tensor in (*module.named_parameters(prefix), *module.named_buffers(prefix)):
            names.setdefault(id(tensor), name)
    names = labels | names
    for optimizer in [own for own in seen if isinstance(own, torch.optim.Optimizer)]:
        for parameter, state in optimizer.state.items():
            stem = f"{labels.get(id(optimizer), 'optimizer')}.{names.get(id(parameter), 'tensor')}"
            names |= {id(value): f"{stem}.{key}" for key, value in state.items()}
    return names


def complete(notes: FileNotes, ledger: Ledger) -> None:
    names, seen = _names_by_identity(ledger), ledger.watcher.reach.seen.values()
    for old in ledger.olds.values():
        if old.path is None:
            notes.names.setdefault(old.memory.outside.state, name := names.get(id(old.tensor), "tensor"))
            notes.updates_parameters |= old.requires_grad and old.memory.is_written
            if old.has_seen_gradient:
                notes.names[cell_of(old.tensor).state] = f"{name}.grad"
    notes.in_training = [own for own in seen if issubclass(type(own), torch.nn.Module) and own.training]
