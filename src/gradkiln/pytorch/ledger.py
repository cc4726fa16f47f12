"""Which node each PyTorch tensor of a trace stands for."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from gradkiln.core import dim
from gradkiln.core.basics import broadcast_to, cast, zeros
from gradkiln.core.context import context
from gradkiln.core.dim import UndecidableError, has_dims
from gradkiln.core.dtypes import DType, is_bool, is_complex
from gradkiln.core.node import IDENTITY, Node, apply_symbolic, constant
from gradkiln.primitives.complexes import parts
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import (
    DTYPES,
    array_of,
    dtype_of,
    from_array,
    geometry_of,
    is_dense,
    is_ordinary,
    on_another_storage,
    storage_array,
)
from gradkiln.pytorch.memory import Memory, View
from gradkiln.pytorch.outside import Old, Path, gradient_memory, passed_memory, state_memory
from gradkiln.pytorch.sizes import Sized, real_of, sized
from gradkiln.staging.habits import Unrepeatable
from gradkiln.staging.trace import Lifted
from gradkiln.tensors.tensor import Tensor, read, wrap

if TYPE_CHECKING:
    from gradkiln.staging.tracer import Tracer

_OUTSIDE = "do that outside"
_PLAIN = (torch.Tensor, torch.nn.Parameter, Sized)


def can_be_an_input(tensor: Any) -> bool:
    """Whether any other tensor of its shape and type could take its place."""
    return type(tensor) is torch.Tensor and is_ordinary(tensor) and tensor.dtype in DTYPES and not vars(tensor)


def _converted(node: Node, dtype: DType) -> Node:
    """PyTorch drops an imaginary part."""
    return cast(node if is_complex(dtype) or is_bool(dtype) else parts.real(node), dtype)


def _signed(node: Node, tensor: torch.Tensor) -> Node:
    """From what its memory holds to what the tensor stands for, and back."""
    node = parts.conjugate(node) if tensor.is_conj() else node
    return -node if tensor.is_neg() else node


class NeedsTheWholeTrace(BaseException):
    """Ends the trial of a body of `torch.cond` or `torch.while_loop`. Users' code must not catch it."""


class Ledger:
    """Its methods run unrecorded. `olds` has the tensors that are older than the trace, by `id`."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.watcher = tracer, tracer.watcher
        self.olds: dict[int, Old] = {}
        self.outer_memories: list[Memory] = []
        self.has_recorded = self.has_noted = False
        self.is_on_trial = False  # In a body that Python can also run as a part of the whole trace.
        self.crossings: list[tuple[Node, np.ndarray]] = []
        self.handles: list[Any] = []  # Of our hooks on the caller's graph.
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()  # By storage.
        self._new: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def aside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Do our own work, which neither the trace nor the watcher must hear of."""
        with private.unrecorded():
            return self.watcher.unwatched(function, *arguments)

    def refuse(self, message: str) -> NoReturn:
        error = NotImplementedError(f"jit: {message}")
        self.tracer.scope.note_refusal(error)
        raise error

    def refuse_in_a_body(self, action: str, remedy: str) -> NoReturn:
        if self.is_on_trial:
            raise NeedsTheWholeTrace
        self.refuse(f"{action} in a loop or a branch of ours; {remedy}")

    def note(self, action: str, remedy: str = _OUTSIDE) -> None:
        """The trace serves its own call alone, so what PyTorch has computed stands."""
        self.has_noted = True
        if not any(effect.action == action for effect in self.watcher.effects):
            self.watcher.note(action, remedy)

    def _add_outer(self, tensor: torch.Tensor, memory: Memory) -> Memory:
        self.outer_memories.append(memory)
        self._memories[tensor.untyped_storage()] = memory
        return memory

    def known_memory(self, tensor: torch.Tensor) -> Memory | None:
        return self._memories.get(tensor.untyped_storage()) if is_ordinary(tensor) else None

    def _require_ordinary(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in _PLAIN and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            self.refuse(f"a {type(tensor).__name__} cannot be compiled; use plain tensors")
        if not is_ordinary(tensor):
            if tensor.is_sparse:
                self.refuse("a sparse tensor can be compiled only as the .grad of an embedding; use to_dense()")
            kind = f"tensor on {tensor.device}" if not tensor.is_cpu else "sparse, nested or quantised tensor"
            self.refuse(f"PyTorch's {kind} cannot be compiled; use dense tensors on the CPU")

    def touch(self, tensor: torch.Tensor, *, may_be_a_copy: bool = False) -> Memory:
        """Take note of a tensor that the function uses. PyTorch's C++ `may_be_a_copy` of an object that is known."""
        if (old := self.olds.get(id(tensor))) is not None and not old.is_used:
            self._start_using(old)
        if type(tensor) is Sized:
            return tensor.view_.memory
        self._require_ordinary(tensor)
        memory = self._memories.get(tensor.untyped_storage())
        if memory is None:
            memory = self._add_outer(tensor, state_memory(tensor))
        elif (
            memory.outside is None
            or old is not None
            or self._new.get(id(tensor)) is tensor
            or (may_be_a_copy and id(tensor) not in self.watcher.reach.seen)
        ):
            return memory
        if old is None:
            self._start_using(self.olds.setdefault(id(tensor), Old(tensor, memory)))
        return memory

    def _start_using(self, old: Old) -> None:
        old.is_used = True
        if old.requires_grad and old.grad_fn is None:
            self.watcher.silently(self.watcher.reach.visit, private.hooks_of(old.tensor), "a hook")
        elif old.grad_fn is not None and old.leaf is None:
            action = "differentiates through a graph that was made outside it"
            self.handles.append(old.grad_fn.register_prehook(lambda _: self.note(action, "detach() that tensor")))

    def pass_in(self, tensor: torch.Tensor, value: Tensor, path: Path) -> Any:
        """Make the tensor a run-time input. Gives what the function must get for it."""
        if (old := self.olds.get(id(tensor))) is not None:
            old.twins.append(path)
            return old.given
        old = Old(tensor, passed_memory(tensor.detach(), value, path), path)
        habits, varies = self.tracer.habits, has_dims(value.shape)
        # A derivative of the results must end here, though the caller's graph may lead on to the same parameters.
        is_cut = old.grad_fn is not None and path.position is not None and not (habits and habits.sure_effect)
        if varies or is_cut:
            real = on_another_storage(tensor)
            old.leaf = old.given = sized(real, View(old.memory, None, ()), read(value).shape) if varies else real
            old.leaf.requires_grad_(old.requires_grad)
            self.watcher.must_undo = True
        else:
            real = old.take_own_storage().detach()
        old.memory.outside.tensor, old.memory.geometry = real, geometry_of(real)
        self._add_outer(real, old.memory)
        self.olds[id(tensor)] = self.olds[id(old.given)] = old
        return old.given

    def pass_in_from(self, tensor: torch.Tensor, **way: Any) -> None:
        array = array_of(tensor)
        slot, value = self.tracer.add_input(Lifted(None, None, array), array.shape, array.dtype)
        self.pass_in(tensor, value, Path(slot, **way))

    def see_gradient(self, tensor: torch.Tensor) -> Old | None:
        """Before `.grad` is read, set or added to."""
        self.touch(tensor)
        old = self.olds.get(id(tensor))
        if old is None or old.has_seen_gradient:
            return old
        if old.grad_fn is not None:
            self.note("uses .grad of a tensor that was computed outside it")
            return None
        old.gradient = gradient = old.tensor.grad
        if gradient is None or not is_ordinary(gradient) or gradient.untyped_storage() in self._memories:
            old.gradient_is_shared = gradient is not None
        elif old.path is not None:
            if old.leaf is not None:
                raise UndecidableError("it adds to the gradient of an argument")
            self.pass_in_from(gradient, gradient_of=old.path)
        elif (memory := gradient_memory(old)) is not None:
            self._add_outer(gradient, memory)
            self._new[id(gradient)] = gradient
        else:
            old.gradient_is_shared = True
        return old

    def view_of(self, tensor: torch.Tensor) -> View:
        memory = self.touch(tensor, may_be_a_copy=True)
        if type(tensor) is Sized:
            return tensor.view_
        if tensor.dtype.to_real() != memory.dtype.to_real():
            self.refuse(f"{memory.dtype} memory is viewed as {tensor.dtype}, which cannot be compiled")
        self._see_direct_writes(tensor, memory)
        if memory.borrowed is not None and (array := memory.borrowed[0]).tobytes() != memory.borrowed[1]:
            memory.value, memory.borrowed = wrap(constant(array.copy())), (array, array.tobytes())
        if memory.source is not None and memory.source[0].value is not memory.source[1]:
            raise Unrepeatable("changes a tensor after indexing it with another", "clone() what it takes")
        if memory.lender is not None and memory.lender[0].node() is not memory.lender[1]:
            raise TypeError("jit: the function changes an array that a tensor shares")
        return memory.view_at(tensor)

    def node_of(self, tensor: torch.Tensor) -> Node:
        if private.is_all_zeros(tensor):
            return zeros(tuple(tensor.shape), dtype_of(tensor.dtype))
        view = self.view_of(tensor)
        if view.memory.withheld_by is not None:
            self.refuse(f"this result of {view.memory.withheld_by} is for its backward pass, and cannot be compiled")
        return _signed(view.read(), tensor)

    def before_writing(self, tensor: torch.Tensor) -> None:
        memory = self.touch(tensor, may_be_a_copy=True)
        self._see_direct_writes(tensor, memory)
        memory.is_blank = False
        if context.scope is not (memory.value._scope or self.tracer.scope):
            self.refuse_in_a_body("a PyTorch tensor from outside is changed", "use our tensors there")
        if memory.source is not None:
            raise Unrepeatable("changes what it took from a tensor by indexing it with another", "assign to x[i]")
        if memory.lender is not None:  # The next trace gets the array itself.
            raise TypeError("jit: the function changes an array that a tensor shares")
        if memory.borrowed is not None:
            self.note("writes to a NumPy array through a tensor", "use a copy")
        if memory.outside is not None:
            if self.watcher.forbids_effects:
                self.note("changes a tensor in its backward pass")
            memory.outside.save()

    def write(self, tensor: torch.Tensor, node: Node) -> None:
        view = self.view_of(tensor)
        shape = view.read().shape if type(tensor) is Sized else tuple(tensor.shape)
        view.write(broadcast_to(_signed(_converted(node, dtype_of(tensor.dtype)), tensor), shape))

    def adopt(self, real: torch.Tensor, node: Node) -> torch.Tensor:
        """Have a tensor with new memory stand for the node. Gives what PyTorch must get for it."""
        self._require_ordinary(real)
        self.has_recorded = True
        geometry, node = geometry_of(real), _signed(_converted(node, dtype_of(real.dtype)), real)
        if (dim.bind(node.shape, context.sizes.sizes) if context.sizes else node.shape) != geometry[0]:
            raise RuntimeError(f"jit: PyTorch gives shape {geometry[0]} here, but its translation {node.shape}")
        memory = Memory(wrap(node), geometry, real.dtype)
        if not is_dense(*geometry[:2]) and real.numel() and not has_dims(node.shape):
            count = real.untyped_storage().nbytes() // real.itemsize
            memory = Memory(wrap(zeros((count,), node.dtype)), ((count,), (1,), 0), real.dtype)
            memory.view_at(real).write(node)
        self._memories[real.untyped_storage()] = memory
        is_sized = has_dims(node.shape) and not private.is_all_zeros(real)
        return sized(real, View(memory, None, ()), node.shape) if is_sized else real

    def adopt_constant(self, real: torch.Tensor) -> None:
        """A tensor that PyTorch has made from Python's data, without any operation."""
        if real.untyped_storage() in self._memories:
            return
        is_borrowed = not real.untyped_storage().resizable()
        array = array_of(real if is_borrowed else real.clone())
        self.adopt(real, constant(array.copy()))
        if is_borrowed:
            self._memories[real.untyped_storage()].borrowed = array, array.tobytes()

    def leave_blank(self, tensor: torch.Tensor) -> None:
        """PyTorch's C++ makes a tensor of a list of numbers by writing them into an empty one, without an operation."""
        if type(tensor) is not Sized and tensor.is_contiguous() and tensor.dtype in DTYPES:
            self.touch(tensor.zero_()).is_blank = True

    def _see_direct_writes(self, tensor: torch.Tensor, memory: Memory) -> None:
        if memory.is_blank and type(tensor) is not Sized:
            array = storage_array(tensor.untyped_storage(), memory.geometry[0], DTYPES[memory.dtype])
            if array.any():
                memory.value, memory.is_blank = wrap(constant(array.copy())), False

    def adopt_view(self, real: torch.Tensor, view: View, *, is_sized: bool) -> torch.Tensor:
        if is_sized:
            return sized(real, view, view.read().shape)
        view.memory.remember(real, view)
        if view.memory.outside is not None and id(real) not in self.olds:
            self._new[id(real)] = real
        return real

    def made(self, array: np.ndarray, node: Node) -> torch.Tensor:
        """A new tensor with this call's elements."""
        return self.adopt(from_array(np.array(array, node.dtype)).clone(), node)

    def value_of(self, tensor: torch.Tensor) -> np.ndarray:
        """A copy of this call's elements."""
        return array_of(real_of(tensor).detach().clone())

    def crossing(self, tensor: torch.Tensor) -> Node:
        """Its node, for our own operations. If PyTorch's results stand, the node takes this call's value."""
        node = apply_symbolic(IDENTITY, (self.node_of(tensor),))
        self.crossings.append((node, array := self.value_of(tensor)))
        self.tracer.branches.known[node] = constant(array)
        return node

    def undo(self) -> None:
        for memory in self.outer_memories:
            memory.outside.restore()
        for old in self.olds.values():
            old.restore()

    def release(self) -> None:
        """Take our marks off the caller's tensors."""
        for handle in self.handles:
            handle.remove()
        for old in self.olds.values():
            old.give_back_storage()
