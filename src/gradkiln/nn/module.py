"""`Module`: a tree of parameters, buffers and other modules, all kept as plain attributes."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from gradkiln.core import dtypes
from gradkiln.core.basics import cast, transfer
from gradkiln.core.context import context
from gradkiln.core.dtypes import is_float, is_half
from gradkiln.core.node import stop_gradient
from gradkiln.functions.interchange import type_and_device
from gradkiln.functions.methods.advice import explain_missing
from gradkiln.nn.arguments import float_type
from gradkiln.nn.hooks import Hook, RemovableHandle, call_with_hooks, register
from gradkiln.nn.loading import IncompatibleKeys, load_state
from gradkiln.nn.summary import summarize
from gradkiln.tensors import tree
from gradkiln.tensors.autograd import clear_gradients
from gradkiln.tensors.cell import at_one_step
from gradkiln.tensors.operands import Parameter, stored_node
from gradkiln.tensors.scope import attributes
from gradkiln.tensors.stateful import Stateful, copied_attribute
from gradkiln.tensors.tensor import Tensor, read, refuse_lost_derivative, snapshot, view_on, wrap
from gradkiln.tensors.writing import assign

# (attribute, what identifies the entry wherever it is shared, its value)
Entry = tuple[str, object, Any]


class Module(Stateful):
    """The base of every layer and model. Assign parameters and layers in `__init__`, and define `forward`."""

    training = True
    # These are replaced and never changed in place, so that a compiled function sees the change.
    _buffer_names: tuple[str, ...] = ()
    _unsaved_names: tuple[str, ...] = ()
    _module_hooks: tuple[Hook, ...] = ()
    # In a copy made for a transform: the attributes that take a parameter's place, each with a token of identity.
    _stand_ins: tuple[tuple[str, object], ...] = ()
    # In a copy made during a trace: the module that it was copied from, and the attributes as they were found there.
    _source: tuple[Module, dict[str, Any]] | None = None

    def __init__(self) -> None:
        self.training = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        tree.register(cls, _split, _join)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if self._module_hooks:
            return call_with_hooks(self, arguments, keywords)
        return self.forward(*arguments, **keywords)

    if TYPE_CHECKING:
        forward: Callable[..., Any]

        def __getattr__(self, name: str) -> Any: ...
    else:

        def forward(self, *arguments, **keywords):
            raise NotImplementedError(f"{type(self).__name__}: this module has no forward method; define one")

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not None and not isinstance(value, Parameter | Module):
            if isinstance(attributes(self).get(name), Parameter) and isinstance(getattr(self, name, None), Parameter):
                raise TypeError(
                    f"{type(self).__name__}.{name}: a parameter cannot be replaced by {type(value).__name__}, which "
                    f"would not be trained; assign nn.Parameter(value), or keep the parameter and set {name}.data"
                )
            if name in attributes(self).get("_buffer_names", ()):
                _check_buffer(f"{type(self).__name__}.{name}", value)
        elif value is not None and name in attributes(self).get("_buffer_names", ()):
            delattr(self, name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self._buffer_names:
            self._buffer_names = tuple(other for other in self._buffer_names if other != name)

    def _check_name(self, function: str, name: str, replaceable: bool) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"{function}: got the name {name!r}; use a string that is not empty and has no dot")
        if hasattr(self, name) and not replaceable:
            raise KeyError(f"{function}: {type(self).__name__} already has an attribute {name!r}; use another name")

    def _is_free_for(self, name: str, kind: type) -> bool:
        return not hasattr(type(self), str(name)) and isinstance(getattr(self, str(name), None), kind | None)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """The same as assigning the attribute."""
        self._check_name("register_parameter", name, self._is_free_for(name, Parameter))
        if not isinstance(param, Parameter | None):
            raise TypeError(f"register_parameter: got {type(param).__name__} for {name!r}; pass nn.Parameter(value)")
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that is not trained. It is converted by `to`, and saved if it is `persistent`."""
        self._check_name("register_buffer", name, name in self._buffer_names)
        if tensor is not None:
            _check_buffer(f"register_buffer({name!r})", tensor)
        setattr(self, name, tensor)
        self._buffer_names = tuple(dict.fromkeys((*self._buffer_names, name)))
        unsaved = tuple(other for other in self._unsaved_names if other != name)
        self._unsaved_names = unsaved if persistent else (*unsaved, name)

    def add_module(self, name: str, module: Module | None) -> None:
        """The same as assigning the attribute."""
        self._check_name("add_module", name, self._is_free_for(name, Module))
        if not isinstance(module, Module | None):
            raise TypeError(
                f"{type(self).__name__}: entry {name!r} is {module!r:.60}, which is not a module; pass layers one by "
                "one, each made by calling its class, as in nn.ReLU()"
            )
        setattr(self, name, module)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return other arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and returns None or both.
        """
        return register(self, Hook("before forward", hook, bool(with_kwargs)), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return another output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. With `always_call` it runs after an error too.
        """
        return register(self, Hook("after forward", hook, bool(with_kwargs), always_call), prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)` with the gradients of the results. It may return a tuple of others."""
        return register(self, Hook("before backward", hook), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` once the positional arguments have their gradients.

        It may return a tuple to take the place of `grad_input`.
        """
        return register(self, Hook("after backward", hook), prepend)

    def _own_parameters(self) -> list[Entry]:
        tokens = dict(self._stand_ins)
        return [
            (name, tokens[name], getattr(self, name)) if name in tokens else (name, id(value), value)
            for name, value in vars(self).items()
            if name in tokens or isinstance(value, Parameter)
        ]

    def _own_buffers(self) -> list[Entry]:
        found = [(name, getattr(self, name)) for name in self._buffer_names]
        return [(name, id(value), value) for name, value in found if value is not None]

    def _own_state(self) -> list[Entry]:
        return self._own_parameters() + [entry for entry in self._own_buffers() if entry[0] not in self._unsaved_names]

    def _own_modules(self) -> list[tuple[str, Module]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Module)]

    def _entries(
        self, own: Callable[[Module], list[Entry]], prefix: str = "", recurse: bool = True, distinct: bool = True
    ) -> Iterator[Entry]:
        seen = set()
        for path, module in (
            self.named_modules(prefix=prefix, remove_duplicate=distinct) if recurse else [(prefix, self)]
        ):
            for name, identity, value in own(module):
                if not distinct or identity not in seen:
                    seen.add(identity)
                    yield _joined(path, name), identity, value

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first, each with its dotted name."""
        seen: set[int] = set()
        pending: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while pending:
            path, module, above = pending.pop()
            if id(module) not in (seen if remove_duplicate else above):
                seen.add(id(module))
                yield path, module
                children = reversed(module._own_modules())
                pending += [(_joined(path, name), child, (*above, id(module))) for name, child in children]

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, each once."""
        distinct: dict[int, tuple[str, Module]] = {}
        for name, child in self._own_modules():
            distinct.setdefault(id(child), (name, child))
        return iter(distinct.values())

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its dotted name. A shared one comes once."""
        entries = self._entries(Module._own_parameters, prefix, recurse, remove_duplicate)
        return ((name, value) for name, _, value in entries if value is not None)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (value for _, value in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        entries = self._entries(Module._own_buffers, prefix, recurse, remove_duplicate)
        return ((name, value) for name, _, value in entries)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (value for _, value in self.named_buffers(recurse=recurse))

    def _find(self, function: str, target: str, named: Iterable[tuple[str, Any]]) -> Any:
        found = dict(named)
        if target not in found:
            raise AttributeError(f"{function}: {type(self).__name__} has no {target!r}; it has {list(found)}")
        return found[target]

    def get_submodule(self, target: str) -> Module:
        return self._find("get_submodule", target, self.named_modules(remove_duplicate=False))

    def get_parameter(self, target: str) -> Parameter:
        return self._find("get_parameter", target, self.named_parameters(remove_duplicate=False))

    def get_buffer(self, target: str) -> Tensor:
        return self._find("get_buffer", target, self.named_buffers(remove_duplicate=False))

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> OrderedDict[str, Tensor]:
        """Snapshots of the parameters and buffers by name, or with `keep_vars` those tensors themselves."""
        entries = self._entries(Module._own_state, distinct=False)
        tensors = OrderedDict((prefix + name, value) for name, _, value in entries if value is not None)
        if keep_vars:
            return tensors
        nodes = at_one_step(tensors.values(), lambda: [stored_node("state_dict", value) for value in tensors.values()])
        return OrderedDict((name, snapshot(tensors[name], stop_gradient(node))) for name, node in zip(tensors, nodes))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy in tensors, NumPy arrays or PyTorch tensors. If any does not fit, nothing changes.

        Without `strict`, missing and unexpected keys are returned instead of being an error.
        """
        return load_state(type(self).__name__, self.state_dict(keep_vars=True), state_dict, strict)

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode, which dropout and batch normalisation look at."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: got {mode!r:.60}, but this only sets the mode; pass True or False, or use gk.fit")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def to(self, *targets: Any, dtype: Any = None, device: Any = None) -> Self:
        """Move parameters, gradients and buffers to `device`, and floats to `dtype`. They stay the same objects."""
        dtype, device = type_and_device(targets, dtype, device)
        dtype = dtype if dtype is None or is_half(dtype) else float_type("to", dtype)
        for tensor in [*self.parameters(), *self.buffers()]:
            wanted = dtype if dtype is not None and is_float(tensor.dtype) else tensor.dtype
            place = device if context.scope is None and device != tensor.device else None
            if place is None and wanted == tensor.dtype:
                continue
            refuse_lost_derivative("to", tensor, "a module that was converted beforehand")
            gradient = tensor.grad
            assign(tensor, stop_gradient(cast(read(tensor), wanted)), place)
            if place is not None:
                tensor._grad_cell = None  # It would keep compiled steps on the old device.
            tensor.grad = None if gradient is None else wrap(transfer(cast(read(gradient), wanted), place))
        return self

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def half(self) -> Self:
        """Store the weights in float16. The module still computes, and gives its results, in float32."""
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16())

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def summary(self) -> str:
        """A table of the modules with their parameters' shapes and counts, and the totals. Print it."""
        return summarize(self)

    def extra_repr(self) -> str:
        """What `repr` shows of this module's own settings."""
        return ""

    def __repr__(self) -> str:
        settings = self.extra_repr()
        children = [f"({name}): {child!r}" for name, child in self._own_modules()]
        if not children:
            return f"{type(self).__name__}({settings})"
        lines = "\n".join([settings, *children] if settings else children)
        return f"{type(self).__name__}(\n{textwrap.indent(lines, '  ')}\n)"


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _check_buffer(function: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: got {type(value).__name__} for a buffer; pass a tensor, such as gk.tensor(data)")


def _lasting_attribute(module: Module, name: str) -> Any:
    """A copy that a compiled function returns holds that trace's stand-ins for buffers; give the real ones instead."""
    value = copied_attribute(module, name)
    if context.scope is not None or module._source is None or not isinstance(value, Tensor | tuple):
        return value
    source, found = module._source
    return _lasting_attribute(source, name) if found.get(name) is value and name in vars(source) else value


def copy_with(root: Module, replacements: Mapping[str, Any]) -> Module:
    """A shallow copy of the tree, with the named parameters and buffers replaced wherever they are shared."""
    substitutes: dict[object, tuple[object, Any]] = {}
    for own in (Module._own_parameters, Module._own_buffers):
        for name, identity, _ in root._entries(own, distinct=False):
            if name in replacements:
                substitutes[identity] = object(), replacements[name]
    originals = list(root.modules())
    copies = {id(module): Stateful.__new__(module.__class__) for module in originals}
    for module in originals:
        # Each attribute is fetched by name, so that a trace watches it on the original.
        fields = attributes(copies[id(module)])
        for name in vars(module):
            value = _lasting_attribute(module, name)
            fields[name] = copies[id(value)] if isinstance(value, Module) else value
        fields["_source"] = None if context.scope is None else (module, dict(fields))
        tokens = dict(module._stand_ins)
        for name, identity, _ in module._own_parameters():
            if identity in substitutes:
                tokens[name], fields[name] = substitutes[identity]
        for name, identity, _ in module._own_buffers():
            if identity in substitutes:
                fields[name] = substitutes[identity][1]
        for name, value in fields.items():  # A view, such as a tied transpose, follows its base.
            view = value._view if type(value) is Tensor else None
            base = None if view is None else substitutes.get(id(view.root), (None, None))[1]
            if view is not None and isinstance(base, Tensor) and base.shape == view.family.shape:
                fields[name] = view_on(base, base.shape, view.lens, view.is_detached)
        fields["_stand_ins"] = tuple(tokens.items())
    return copies[id(root)]


class _Outline:
    """What a transform keeps of a module while it works on the parameters. Like ones have the same names."""

    def __init__(self, module: Module, names: tuple[str, ...]) -> None:
        self.module = module
        self.names = names

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Outline) and self.names == other.names

    def __hash__(self) -> int:
        return hash(self.names)

    def __repr__(self) -> str:
        return ", ".join(self.names)


def _split(module: Module) -> tuple[list[Any], _Outline, tuple[str, ...]]:
    entries = list(module._entries(Module._own_parameters))
    names = tuple(name for name, _, _ in entries)
    return [value for _, _, value in entries], _Outline(module, names), names


def _join(outline: _Outline, leaves: Iterable[Any]) -> Module:
    return copy_with(outline.module, dict(zip(outline.names, leaves)))


tree.register(Module, _split, _join)
explain_missing(Module)
