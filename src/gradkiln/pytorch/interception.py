"""What must be seen above ATen: values that leave tensors, floats that enter them, `.grad`, and recurrent layers."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gradkiln.core.dim import UndecidableError
from gradkiln.pytorch import private, sparse
from gradkiln.pytorch.arrays import DTYPES, is_ordinary
from gradkiln.pytorch.recorder import Recorder, tensors_in
from gradkiln.pytorch.sizes import Sized, size_of, symbol_for
from gradkiln.pytorch.substitutes.control import CONTROL
from gradkiln.pytorch.substitutes.spellings import SPELLINGS
from gradkiln.pytorch.values.incoming import MAKE_TENSORS, ONE_OPERATION, TAKE_TENSORS, Incoming, stem_of
from gradkiln.pytorch.values.indices import index
from gradkiln.pytorch.values.outgoing import READERS, Outgoing, calling_module
from gradkiln.staging.stand_ins.base import is_stand_in, parts_of

_HOOKS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
_READ_INTEGERS = frozenset(
    ["tensor_split", "_pad_packed_sequence", "_pack_padded_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"]
)
"""Their C++ reads the memory of integer tensors."""
_MISUSE_OUT = ("linalg_matrix_rank", "matmul")
"""Under a mode the first leaves `out` as it was, and the second changes its shape and changes it back."""
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_FACTORS = ("alpha", "value")
"""For a tensor there, PyTorch would take its value."""
_OF_SHAPES = ("shape", "size", "numel", "nelement", "__len__")


class Interception:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.ledger, self.tracer = recorder, recorder.ledger, recorder.tracer
        self.mode = private.Functions(self._handle)
        self.incoming, self.outgoing = Incoming(recorder), Outgoing(self.ledger)
        self.spent: set[Any] = set()  # The nodes of PyTorch's graph that a backward pass has freed.
        self.ran_backward = False

    def _touch_all(self, values: Any) -> None:
        for tensor in tensors_in(values):
            is_traceable = is_ordinary(tensor) and tensor.dtype in DTYPES and not private.is_all_zeros(tensor)
            if is_traceable and not private.is_functorch_tensor(tensor):
                self.ledger.touch(tensor)

    def _handle(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if not self.tracer.inputs.is_running():
            return function(*arguments, **keywords)
        name, given = getattr(function, "__name__", ""), (*arguments, *keywords.values())
        is_accessor = name in ("__get__", "__set__", "__delete__")
        if any(map(is_lazy, given)):
            return self._initialise(function, arguments, keywords)
        self.ledger.aside(self._touch_all, given)
        if private.takes_functions(function):
            return self._control(name, arguments)
        if function is private.can_be_nested:  # Whatever the answer, PyTorch nests nothing under a mode.
            return False
        if is_accessor:
            return self._access(function, name, getattr(function.__self__, "__name__", ""), arguments)
        if name in MAKE_TENSORS and (made := self.incoming.from_data(function, arguments, keywords)) is not None:
            return made
        if name in ("__getitem__", "__setitem__") and isinstance(arguments[0], torch.Tensor):
            return index(self.incoming, function, *arguments)
        if stem_of(name) in ONE_OPERATION and any(map(_is_one_float, map(keywords.get, _FACTORS))):
            keywords = {
                key: self.outgoing.read(torch.Tensor.item, "item", [own], {}) if key in _FACTORS else own
                for key, own in keywords.items()
            }
            given = *arguments, *keywords.values()
        is_python = type(function) is types.FunctionType
        if any(map(is_stand_in, parts_of(given))) and (not is_python or stem_of(name) in TAKE_TENSORS):
            return self.incoming.with_numbers(self._handle, function, arguments, keywords)
        if name in READERS:
            return self.outgoing.read(function, name, arguments, keywords)
        if name in _HOOKS and id(arguments[0]) in self.ledger.olds:
            self.ledger.note(f"calls {name} on a tensor from outside")
        elif name in _RECURRENT and not keywords and not isinstance(arguments[3], list | tuple):
            from gradkiln.pytorch.substitutes.recurrent import run_layers

            return run_layers(self.recorder, function, *arguments)
        elif name in _MISUSE_OUT and (out := keywords.get("out")) is not None:
            found = function(*arguments, **(keywords | {"out": None}))
            return (out if out.shape == found.shape else out.resize_(found.shape)).copy_(found)
        elif name in SPELLINGS and not is_python and Sized in map(type, arguments) and "out" not in keywords:
            return SPELLINGS[name](*arguments, **keywords)
        elif name == "coalesce" and calling_module() in private.OPTIMIZERS_THAT_COALESCE:
            return self.recorder.sparse.summed_in_each(arguments[0])
        elif function is torch.embedding and not keywords and _is_sparse_and_padded(*arguments):
            return sparse.embedding(*arguments[:3])
        elif name.startswith("as_strided"):
            self._check_offset(name, arguments, keywords)
        elif name in _READ_INTEGERS:
            self.ledger.aside(self.outgoing.pin_integers, given[1:], name)
        elif function in (torch.autograd.backward, torch.autograd.grad):
            return self._differentiate(function, arguments, keywords)
        result = self.mode.enter_into(function, arguments, keywords) if is_python else function(*arguments, **keywords)
        return _for_the_user(result) if name in _OF_SHAPES else result

    def _control(self, name: str, arguments: Any) -> Any:
        if name not in CONTROL:
            self.ledger.refuse(f"PyTorch's operation {name} cannot be compiled")
        with self.mode:
            return CONTROL[name](self.ledger, *arguments)

    def _initialise(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """A lazy module's parameter has no shape yet. Once it has one, nothing can take that back."""
        self.tracer.watcher.note("initialises a lazy module", "call that module once first", is_reversible=False)
        with private.unrecorded():
            return function(*arguments, **keywords)

    def _check_offset(self, name: str, arguments: Any, keywords: Any) -> None:
        """An argument may lie anywhere in its storage, and the function has it on a storage that starts with it."""
        offsets = [*arguments[4 if name.endswith("scatter") else 3 :], keywords.get("storage_offset")]
        origin = self.ledger.aside(self.ledger.touch, arguments[0] if arguments else keywords["input"]).outside
        if origin is not None and origin.path is not None and any(own is not None for own in offsets):
            self.ledger.refuse(f"{name} with a storage_offset cannot be compiled for an argument; slice or clone() it")

    def _access(self, function: Any, action: str, name: str, arguments: Any) -> Any:
        tensor = arguments[0]
        if name in ("grad", "_grad") and not private.is_functorch_tensor(tensor):
            old = self.ledger.aside(self.ledger.see_gradient, tensor)
            if old is not None and action != "__get__" and not self.ran_backward:
                old.was_cleared = True
        elif name == "data" and action == "__set__" and Sized in map(type, arguments):
            raise UndecidableError("it assigns to .data")
        elif name == private.VERSION and id(tensor) in self.ledger.olds:
            self.ledger.note("reads how often a tensor has been changed")
        result = function(*arguments)
        return _for_the_user(result) if name == "shape" else result

    def _differentiate(self, function: Any, arguments: Any, keywords: Any) -> Any:
        nodes = graph_behind(tensors_in(arguments[0]))
        if function is torch.autograd.backward:
            for node in nodes:
                if hasattr(node, "variable"):
                    self.ledger.aside(self.ledger.see_gradient, node.variable)
            for root in tensors_in(arguments[0]):
                if root.grad_fn is None:
                    self.ledger.aside(self.ledger.see_gradient, root)
        self.ran_backward = True
        is_kept = keywords.get("create_graph") if keywords.get("retain_graph") is None else keywords["retain_graph"]
        inner = [] if is_kept else [node for node in nodes if not hasattr(node, "variable")]
        handles = [node.register_prehook(lambda _, node=node: self.spent.add(node)) for node in inner]
        try:
            return self.mode.enter_into(function, arguments, keywords)
        finally:
            for handle in handles:
                handle.remove()


def graph_behind(tensors: Iterable[torch.Tensor]) -> set[Any]:
    """The nodes of PyTorch's graph that the tensors were computed through."""
    with private.without_functions():
        pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    found = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending.append(node)
    return found


def _is_sparse_and_padded(weight: torch.Tensor, indices: Any, padding_row: Any = -1, *flags: bool) -> bool:
    return flags == (False, True) and padding_row >= 0 and weight.requires_grad and torch.is_grad_enabled()


def _is_one_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.ndim or value.requires_grad) and value.is_floating_point()


def _for_the_user(value: Any) -> Any:
    if type(value) is torch.Size and any(isinstance(size, torch.SymInt) for size in value):
        return torch.Size(map(_for_the_user, value))
    return symbol_for(size_of(value)) if isinstance(value, torch.SymInt) else value
