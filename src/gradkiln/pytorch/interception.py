"""What must be seen above ATen: values that leave tensors, floats that enter them, `.grad`, and recurrent layers."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from gradkiln.core.basics import cast, reshape
from gradkiln.core.dim import UndecidableError
from gradkiln.core.dtypes import float64
from gradkiln.core.node import constant
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import DTYPES, is_ordinary
from gradkiln.pytorch.halves import HALVES
from gradkiln.pytorch.optimizers import Counters
from gradkiln.pytorch.recorder import Recorder, tensors_in
from gradkiln.pytorch.sizes import Sized, real_of, size_of, symbol_for
from gradkiln.pytorch.spellings import SPELLINGS
from gradkiln.staging.stand_ins.base import concrete, is_live, is_stand_in, mapped, parts_of, shadow, stand_in
from gradkiln.tensors.operands import Scalar
from gradkiln.tensors.tensor import wrap

LEAKS = frozenset(
    ["numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__reduce_ex__", "__deepcopy__", "apply_", "map_"]
) | {"__format__", "__float__", "__complex__", "map2_", "share_memory_"}
"""These read a tensor's memory without any operation."""
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
_READ_INTEGERS = frozenset(
    ["tensor_split", "_pad_packed_sequence", "_pack_padded_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"]
)
"""Their C++ reads the memory of integer tensors."""
_MISUSE_OUT = ("linalg_matrix_rank", "matmul")
"""Under a mode the first leaves `out` as it was, and the second changes its shape and changes it back."""
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MAKE_TENSORS = ("tensor", "as_tensor", "asarray", "new_tensor")
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge")
_TAKE_TENSORS = frozenset([*_ARITHMETIC, "rsub", "lerp", "fill", "masked_fill", "where", "clamp_min", "clamp_max"])
"""For a number they take a tensor of rank 0 too, with the same meaning."""
_ONE_OPERATION = frozenset(["add", "sub", "addcmul", "addcdiv", "clamp", "full", "full_like", "new_full"])
"""Each is the ATen operation of its name, whose rule takes run-time numbers."""
_FACTORS = ("alpha", "value")
"""For a tensor there, PyTorch would take its value."""
_OF_SHAPES = ("shape", "size", "numel", "nelement", "__len__")


class Interception:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.ledger, self.tracer = recorder, recorder.ledger, recorder.tracer
        self.mode = private.Functions(self._handle)
        self.counters = Counters(self.tracer)
        self.spent: set[Any] = set()  # The nodes of PyTorch's graph that a backward pass has freed.
        self.ran_backward = False

    def _aside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with private.unrecorded():
            return self.tracer.watcher.unwatched(function, *arguments)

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
        self._aside(self._touch_all, given)
        if is_accessor:
            return self._access(function, name, getattr(function.__self__, "__name__", ""), arguments)
        if name in _MAKE_TENSORS and (made := self._from_data(function, arguments, keywords)) is not None:
            return made
        if _stem(name) in _ONE_OPERATION and any(map(_is_one_float, map(keywords.get, _FACTORS))):
            keywords = {
                key: self._read(torch.Tensor.item, "item", [own], {}) if key in _FACTORS else own
                for key, own in keywords.items()
            }
            given = *arguments, *keywords.values()
        is_python = type(function) is types.FunctionType
        if any(map(is_stand_in, parts_of(given))) and (not is_python or _stem(name) in _TAKE_TENSORS):
            return self._with_numbers(function, name, arguments, keywords)
        if name in LEAKS or name in ("item", "__int__", "__index__", "__bool__"):
            return self._read(function, name, arguments, keywords)
        if name in _HOOKS and id(arguments[0]) in self.ledger.olds:
            self.ledger.note(f"calls {name} on a tensor from outside")
        elif name in ("__getitem__", "__setitem__") and any(map(_is_one_integer, parts_of(arguments[1]))):
            return self._index(function, *arguments)
        elif name in _RECURRENT and not keywords and not isinstance(arguments[3], list | tuple):
            from gradkiln.pytorch.recurrent import run_layers

            return run_layers(self.recorder, function, *arguments)
        elif name in _MISUSE_OUT and (out := keywords.get("out")) is not None:
            found = function(*arguments, **(keywords | {"out": None}))
            return (out if out.shape == found.shape else out.resize_(found.shape)).copy_(found)
        elif name in SPELLINGS and Sized in map(type, arguments) and "out" not in keywords:
            return SPELLINGS[name](*arguments, **keywords)
        elif name.startswith("as_strided"):
            self._check_offset(name, arguments, keywords)
        elif name in _READ_INTEGERS:
            self._aside(self._pin_integers, given[1:], name)
        elif function in (torch.autograd.backward, torch.autograd.grad):
            return self._differentiate(function, arguments, keywords)
        result = self.mode.enter_into(function, arguments, keywords) if is_python else function(*arguments, **keywords)
        return _for_the_user(result) if name in _OF_SHAPES else result

    def _check_offset(self, name: str, arguments: Any, keywords: Any) -> None:
        """An argument may lie anywhere in its storage, and the function has it on a storage that starts with it."""
        offsets = [*arguments[4 if name.endswith("scatter") else 3 :], keywords.get("storage_offset")]
        origin = self._aside(self.ledger.touch, arguments[0] if arguments else keywords["input"]).outside
        if origin is not None and origin.path is not None and any(own is not None for own in offsets):
            self.ledger.refuse(f"{name} with a storage_offset cannot be compiled for an argument; slice or clone() it")

    def _access(self, function: Any, action: str, name: str, arguments: Any) -> Any:
        tensor = arguments[0]
        if name in ("grad", "_grad") and not private.is_functorch_tensor(tensor):
            old = self._aside(self.ledger.see_gradient, tensor)
            if old is not None and action != "__get__" and not self.ran_backward:
                old.was_cleared = True
        elif name == "data" and action == "__set__" and Sized in map(type, arguments):
            raise UndecidableError("it assigns to .data")
        result = function(*arguments)
        return _for_the_user(result) if name == "shape" else result

    def _read(self, function: Any, name: str, arguments: Any, keywords: Any) -> Any:
        """A value goes from a tensor to Python."""
        tensor = arguments[0]
        if tensor.dtype in HALVES:
            self.ledger.note(f"needs the value of a tensor of {tensor.dtype} in Python", "convert it with float()")
        if private.is_functorch_tensor(tensor) or tensor.dtype not in DTYPES:
            return function(*arguments, **keywords)
        with private.unrecorded():
            value = function(*real_of(arguments), **keywords)
            node = self.tracer.watcher.unwatched(self.ledger.node_of, tensor)
        if node.value is not None and name not in ("numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_"):
            return value
        if isinstance(value, bool):
            return self.tracer.branches.decide(node, value)
        if name == "item" and isinstance(value, float):
            inputs, node = self.tracer.inputs, self._aside(self.ledger.crossing, tensor)
            number = wrap(cast(reshape(node, ()), float64), Scalar)
            return self.counters.shared(stand_in(inputs, value, number, inputs.add_computed()))
        if name in ("item", "__int__", "__index__", "tolist") and not tensor.is_floating_point():
            self._aside(self._pin_integers, [tensor], "an integer")
        else:
            self.ledger.note("needs a tensor's value in Python", "return the tensor and read it outside")
            if name in ("numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_"):  # They may write to it.
                self._aside(self.ledger.before_writing, tensor)
        return value

    def _pin_integers(self, values: Any, what: str) -> None:
        for tensor in tensors_in(values):
            if not tensor.is_floating_point() and (node := self.ledger.node_of(tensor)).value is None:
                self.tracer.branches.pin(equal(node, constant(self.ledger.value_of(tensor))), what)

    def _tensor_for(self, own: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """For a stand-in, in NumPy's type or this one."""
        node = own.node() if dtype is None else own.node(DTYPES[dtype])
        if not own._memory.is_known:
            concrete(own)
        return self._aside(self.ledger.made, np.asarray(shadow(own)), node)

    def _from_data(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """`torch.tensor` and its relatives read nested lists without any operation."""
        at = int(function.__name__ == "new_tensor")
        data = arguments[at] if len(arguments) > at else keywords.get("data", keywords.get("obj"))
        parts = [*parts_of(data)]
        if isinstance(data, torch.Tensor) or not any(
            isinstance(own, torch.Tensor | torch.SymInt) or is_stand_in(own) for own in parts
        ):
            return None
        others = {name: own for name, own in keywords.items() if name not in ("data", "obj")}
        with private.unrecorded():
            like = function(*real_of(arguments[:at]), mapped(shadow, real_of(data)), *arguments[at + 1 :], **others)
            is_shared = isinstance(data, np.ndarray) and np.may_share_memory(like.detach().numpy(), shadow(data))
        if is_shared:
            return self.from_numpy(data)

        def joined(part: Any) -> torch.Tensor:
            if isinstance(part, list | tuple):
                return torch.stack([*map(joined, part)])
            if is_stand_in(part):
                return self._tensor_for(part, like.dtype)
            if isinstance(part, torch.Tensor):
                return part.detach().to(like.dtype).reshape(())
            return (
                torch.scalar_tensor(part, dtype=like.dtype)
                if isinstance(part, int)
                else torch.tensor(part, dtype=like.dtype)
            )

        return joined(data).requires_grad_(like.requires_grad)

    def from_numpy(self, array: Any) -> torch.Tensor:
        """A tensor on a stand-in's memory. Neither may change afterwards, as the two are not tied."""
        if not is_live(array):
            return torch.as_tensor(concrete(array))
        tensor = self._tensor_for(array)
        self._aside(self.ledger.touch, tensor).lender = array, array.node()
        return tensor

    def _with_numbers(self, function: Any, name: str, arguments: Any, keywords: Any) -> Any:
        stem, tensors = _stem(name), [*tensors_in((*arguments, *keywords.values()))]
        if (
            stem in _TAKE_TENSORS
            and tensors
            and any(map(_is_float, arguments))
            and len(arguments) <= 2 + (stem not in _ARITHMETIC)
        ):
            with private.unrecorded():
                dtype = functools.reduce(torch.promote_types, [torch.result_type(own, 1.0) for own in real_of(tensors)])
                is_same_type = all(own.dtype in (dtype, torch.bool) for own in tensors) or stem in _ARITHMETIC
            if is_same_type and dtype in DTYPES:
                arguments = tuple(self._tensor_for(own, dtype) if _is_float(own) else own for own in arguments)
        is_recorded = torch.is_grad_enabled() and any(own.requires_grad for own in tensors)
        is_one = stem in _ONE_OPERATION or name.startswith(("_foreach_", "_fused_"))
        if not is_one or (is_recorded and not stem.endswith(("full", "full_like"))):
            return self._handle(function, mapped(concrete, arguments), mapped(concrete, keywords))
        self.recorder.substitutes = name, arguments, keywords
        try:
            return function(*mapped(_plain_number, arguments), **mapped(_plain_number, keywords))
        finally:
            if self.recorder.substitutes is not None:
                self.recorder.substitutes = None
                mapped(concrete, (arguments, keywords))

    def _index(self, function: Any, tensor: torch.Tensor, index: Any, *value: Any) -> Any:
        """PyTorch takes the value of an integer tensor of rank 0 and makes a view. This gathers a copy."""
        parts = index if type(index) is tuple else (index,)
        positions = [at for at, part in enumerate(parts) if isinstance(part, torch.Tensor | list | np.ndarray | bool)]
        before = parts[: positions[0]] if positions else ()
        habits = self.tracer.habits
        if (
            len(positions) != 1
            or not _is_one_integer(parts[positions[0]])
            or (habits is not None and habits.sure_effect)
        ):
            return function(tensor, index, *value)
        at = positions[0]
        wider = (*before, parts[at].reshape(1), *parts[at + 1 :])
        kept = [part for part in (parts[at + 1 :] if Ellipsis in before else before) if not isinstance(part, int)]
        axis = -1 - len(kept) if Ellipsis in before else len(kept)
        if value:
            part = tensor[wider].squeeze(axis)
            given = value[0] if isinstance(value[0], torch.Tensor) else torch.full_like(part, value[0])
            return function(tensor, wider, given.to(part.dtype).expand(part.shape).unsqueeze(axis))
        result = function(tensor, wider).squeeze(axis)
        source = self._aside(self.ledger.touch, tensor)
        self._aside(self.ledger.touch, result).source = source, source.value
        return result

    def _differentiate(self, function: Any, arguments: Any, keywords: Any) -> Any:
        nodes = graph_behind(tensors_in(arguments[0]))
        if function is torch.autograd.backward:
            for node in nodes:
                if hasattr(node, "variable"):
                    self._aside(self.ledger.see_gradient, node.variable)
            for root in tensors_in(arguments[0]):
                if root.grad_fn is None:
                    self._aside(self.ledger.see_gradient, root)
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


def _stem(name: str) -> str:
    """As "mul" for `mul_`, `__rmul__` and `__imul__`."""
    stem = name.strip("_")
    return stem[1:] if name.startswith(("__r", "__i")) and stem[1:] in _ARITHMETIC else stem


def _is_float(value: Any) -> bool:
    return is_stand_in(value) and is_live(value) and isinstance(value, float)


def _plain_number(value: Any) -> Any:
    return float(shadow(value)) if _is_float(value) else concrete(value)


def _is_one_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.ndim or value.requires_grad) and value.is_floating_point()


def _is_one_integer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim and value.dtype in (torch.int32, torch.int64)


def _for_the_user(value: Any) -> Any:
    if type(value) is torch.Size and any(isinstance(size, torch.SymInt) for size in value):
        return torch.Size(map(_for_the_user, value))
    return symbol_for(size_of(value)) if isinstance(value, torch.SymInt) else value
