"""What the arguments, results and state of a traced function are called: in exported C, graph files and ONNX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradkiln.functions.random import Generator
from gradkiln.nn.module import Module
from gradkiln.optim.lr_scheduler import LRScheduler
from gradkiln.optim.optimizer import Optimizer
from gradkiln.staging.arguments import flatten, is_opaque_in_a_file
from gradkiln.staging.sizing import positional_names
from gradkiln.staging.trace import Trace
from gradkiln.tensors.operands import Parameter
from gradkiln.tensors.scope import attributes
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import Tensor

_DEEPEST = 32


def _dotted(root: str, path: Sequence[Any]) -> str:
    return ".".join(map(str, [root, *path] if root else path))


def argument_names(function: Callable[..., Any], examples: tuple[Any, ...]) -> list[str]:
    """A name for each leaf of the arguments. A dict that goes to `*arguments` has its keys alone."""
    roots = positional_names(function)
    names = []
    for position, example in enumerate(examples):
        unnamed = "" if isinstance(example, dict) else "input" if len(examples) == 1 else f"input{position}"
        root = roots[position] if position < len(roots) else unnamed
        names += [_dotted(root, path) for path in flatten(example, is_opaque_in_a_file)[1].paths()]
    return names


def result_names(structure: Any) -> list[str]:
    """A name for each leaf of what a function returns."""
    names = []
    for accessor in structure.accessors():
        path = [getattr(entry, "field", entry.entry) for entry in accessor]  # A named tuple's entries have fields.
        names.append(_dotted("" if path and isinstance(path[0], str) else "output", path))
    return names


def _roots(functions: Sequence[Any], traces: Sequence[Trace]) -> Iterator[tuple[str, Any]]:
    """The objects from which state is reached, those with a variable's name first."""
    for trace in traces:
        yield from trace.variables
    for function in functions:
        parts = [function.func, *function.args] if isinstance(function, functools.partial) else [function]
        yield from (("model", getattr(part, "__self__", part)) for part in parts)
    for trace in traces:
        owners = [entry[0] for entry in (*trace.attributes, *trace.stores)] + [state.owner for state in trace.state]
        for owner in owners:
            kinds = {Generator: "random", Optimizer: "optimizer", LRScheduler: "schedule", Module: "model"}
            yield next((name for kind, name in kinds.items() if isinstance(owner, kind)), "object"), owner


class StateNames:
    """Names for tensors and their owners. Those of the largest module are the keys of its `state_dict`."""

    def __init__(self, functions: Sequence[Any], traces: Sequence[Trace]) -> None:
        self._names = {id(tensor): name for trace in traces[::-1] for tensor, name in trace.notes.names.items()}
        self.settings: set[Tensor] = set()
        """Learning rates and random keys: no step writes them, but a C program may want to."""
        used = {id(state.tensor) for trace in traces for state in trace.state}
        roots = list({id(value): (name, value) for name, value in reversed(list(_roots(functions, traces)))}.values())
        roots.reverse()

        def rank(module: Module) -> tuple[int, int]:
            return -sum(id(own) in used for own in module.parameters()), -len(list(module.modules()))

        modules = sorted((root for root in roots if isinstance(root[1], Module)), key=lambda root: rank(root[1]))
        for place, (name, module) in enumerate(modules):
            for path, part in module.named_modules(prefix=name if place else ""):
                self._add_object(path, part)
        for name, value in roots:
            if isinstance(value, Tensor):
                self._names.setdefault(id(value), name)
            elif type(value) in (list, tuple, dict):
                for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
                    if id(entry) in used:
                        self._names.setdefault(id(entry), _dotted(name, [key]))
        for name, value in sorted(roots, key=lambda root: not isinstance(root[1], Optimizer)):
            if isinstance(value, Optimizer):
                self._add_optimizer(name, value)
            if isinstance(value, Generator):
                self.settings.add(value.key)
            if isinstance(value, Stateful):
                self._add_object(name, value)

    def _add_object(self, name: str, owner: Any) -> None:
        name = self._names.setdefault(id(owner), name)
        for attribute, value in attributes(owner).items():
            if isinstance(value, Tensor):
                self._names.setdefault(id(value), _dotted(name, [attribute]))

    def _add_optimizer(self, name: str, optimizer: Optimizer) -> None:
        for number, group in enumerate(optimizer.param_groups):
            suffix = number if len(optimizer.param_groups) > 1 else ""
            self._names[id(group.rate)] = f"{name}.lr{suffix}"
            self.settings.add(group.rate)
            if group.cycled_momentum is not None:
                self._names[id(group.cycled_momentum)] = f"{name}.momentum{suffix}"
                self.settings.add(group.cycled_momentum)
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                self._names.setdefault(id(value), _dotted(name, [self.of(parameter), key]))

    def of(self, tensor: Tensor, default: str = "tensor") -> str:
        return self._names.get(id(tensor), default)

    def of_attribute(self, owner: Any, name: str, index: int | None) -> str:
        return _dotted(self._names.get(id(owner), ""), [name] if index is None else [name, index])


def attach(module: Module, name: str, tensor: Tensor) -> tuple[str, ...]:
    """Put `a.b.weight` where a module's own would be, and give that path. A part that is taken gets an underscore."""
    # The name comes from a file: it must not nest without end, or spell a special method.
    path = [part.replace(".", "_") or "_" for part in name.split(".", _DEEPEST)]
    owner = module
    for depth, part in enumerate(path):
        is_last = depth == len(path) - 1
        part = part.lstrip("_") or "_" if part.startswith("__") else part
        while hasattr(type(owner), part) or (
            part in vars(owner) and (is_last or type(vars(owner)[part]) is not Module)
        ):
            part += "_"
        path[depth] = part
        if not is_last:
            if part not in vars(owner):
                owner.add_module(part, Module())
            owner = getattr(owner, part)
    (owner.register_parameter if isinstance(tensor, Parameter) else owner.register_buffer)(path[-1], tensor)  # type: ignore[arg-type]
    return tuple(path)
