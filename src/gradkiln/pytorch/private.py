"""All that the bridge uses of PyTorch's private interfaces. A new release of PyTorch should break nothing else."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_guards = torch._C._dynamo.guards
_DYNAMO = "torch._dynamo.eval_frame"

dict_version = _guards.dict_version
can_be_nested = torch._nested_tensor_from_mask_left_aligned
increment_versions = torch._C._increment_version
use_count = torch.Tensor._use_count
VERSION = "_version"
version_of = operator.attrgetter(VERSION)
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
hooks_of = operator.attrgetter(*HOOKS)
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._ops._OpNamespace, type(torch.ops))
SCRIPT_TYPES = (torch._C.ScriptModule, torch._C.ScriptMethod, torch._C.ScriptObject)
"""TorchScript keeps the attributes of these in C++, where no guard sees them."""
OPTIMIZERS_WITH_EXTREMES = ("torch.optim._adafactor", "torch.optim.asgd")
"""These take Python's `max` and `min` of numbers that come from tensors."""
OPTIMIZERS_THAT_COALESCE = ("torch.optim._functional", "torch.optim.adagrad")
HOME_OF_SPARSE_ADAM = sys.modules["torch.optim._functional"]
MAKES_SPARSE = "_sparse_coo_tensor_with_dims_and_tensors"
READ_SPARSE = ("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "detach")
"""The operations that give a sparse tensor's own parts and sizes."""


class Operations(TorchDispatchMode):
    """Hands each ATen operation, those of the backward pass too, to `handle(operation, arguments, keywords)`."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first operation would import all of Dynamo.

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        # PyTorch switches these off under a mode, and its kernels would then take `z.conj()` for `z`.
        keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with torch._C.DisableTorchFunction(), excluding(keys.Conjugate, False), excluding(keys.Negative, False):
            return self.handle(func, args, kwargs or {})


class Functions(TorchFunctionMode):
    """Hands each call of PyTorch's Python interface to `handle(function, arguments, keywords)`."""

    _innermost: Any = None

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})

    def enter_into(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """Call a function written in Python, and hear of what that calls."""
        if function is self._innermost:  # A method of `Tensor` has called the built-in one that it overrides.
            return function(*arguments, **keywords)
        outer, self._innermost = self._innermost, function
        try:
            with self:
                return redispatch_function(function, (), arguments, keywords)
        finally:
            self._innermost = outer


class unrecorded:
    """No mode hears of what happens in this block."""

    def __enter__(self) -> None:
        self._operations, self._functions = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction()
        self._operations.__enter__()
        self._functions.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._functions.__exit__(*exception)
        self._operations.__exit__(*exception)


without_functions = torch._C.DisableTorchFunction


@contextlib.contextmanager
def _export_flags() -> Iterator[None]:
    compiler = torch.compiler
    if hasattr(compiler, "_session_flags"):  # From 2.16 on, each thread has its own.
        with compiler._session_flags(compiler._IS_COMPILING, compiler._IS_EXPORTING):
            yield
        return
    before = compiler._is_compiling_flag, compiler._is_exporting_flag
    compiler._is_compiling_flag = compiler._is_exporting_flag = True
    try:
        yield
    finally:
        compiler._is_compiling_flag, compiler._is_exporting_flag = before


@contextlib.contextmanager
def as_an_export() -> Iterator[None]:
    """Libraries ask this, to leave out the shortcuts that depend on values. Optimisers would lose precision."""
    flags, thread = contextlib.ExitStack(), threading.get_ident()

    def switch(is_on: bool, *given: Any) -> None:
        if threading.get_ident() == thread:
            flags.close()
            if is_on:
                flags.enter_context(_export_flags())

    with (
        flags,
        register_optimizer_step_pre_hook(functools.partial(switch, False)),
        register_optimizer_step_post_hook(functools.partial(switch, True)),
    ):
        switch(True)
        yield


def without_dynamo() -> list[tuple[Any, str, Any]]:
    """The attributes, with their values, under which `torch.compile` and `torch.cond` call their functions plainly."""

    def call(function: Callable[..., Any], arguments: Any, keywords: Any = None) -> Any:
        return function(*arguments, **(keywords or {}))

    found: list[tuple[Any, str, Any]] = [(torch._higher_order_ops.utils, "_hop_compile_and_call", call)]
    if (dynamo := sys.modules.get(_DYNAMO)) is not None:
        found.append((dynamo, "_stance", dynamo.DynamoStance("force_eager")))
    return found


def is_part_of_dynamo(value: Any) -> bool:
    """What a function from `torch.compile` holds besides the user's function. A trace uses none of it."""
    dynamo = sys.modules.get(_DYNAMO)
    return dynamo is not None and (
        issubclass(type(value), dynamo._TorchDynamoContext | dynamo.convert_frame.CatchErrorsWrapper)
        or value is torch._C._is_tracing.__self__
    )


def hide_from_dynamo(function: Any) -> None:
    """`torch.compile` ends its graph before a call of this, and looks at nothing that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True


def takes_functions(function: Any) -> bool:
    """Whether it is the operator behind `torch.cond` or the like."""
    return isinstance(function, torch._ops.HigherOrderOperator)


def flatten(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves, and what builds the same containers around others."""
    leaves, structure = _pytree.tree_flatten(value)
    return leaves, structure.unflatten


def is_being_transformed() -> bool:
    """Whether a mode, a tracer or a transform such as `torch.func.vmap` must see each operation."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def settings_test() -> Callable[[], bool]:
    """A test that PyTorch's modes are as they are now: gradients, autocast, the default type and so on."""
    state, probe = _guards.GlobalStateGuard(), torch.empty(0)
    check, has_same_keys, count = state.check, tensors_test([probe]), torch._C._len_torch_function_stack
    modes = count()
    return lambda: check() and has_same_keys(probe) and count() == modes


def tensors_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that tensors have these classes, types, shapes, strides and flags, and that the same modes are on."""
    sizes, strides = [list(own.shape) for own in tensors], [list(own.stride()) for own in tensors]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def global_hooks() -> list[dict[Any, Any]]:
    homes = [vars(sys.modules[name]) for name in ("torch.nn.modules.module", "torch.optim.optimizer")]
    wanted = ("_global_forward", "_global_backward", "_global_optimizer")
    return [own for home in homes for name, own in home.items() if name.startswith(wanted) and name.endswith("hooks")]


def global_switches() -> list[tuple[dict[str, Any], str]]:
    caching, attention = vars(torch.nn.utils.parametrize), vars(torch.backends.mha)
    return [(caching, "_cache_enabled"), (caching, "_cache"), (attention, "_is_fastpath_enabled")]


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running needs this node of its graph."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf whose gradient `autograd.grad` gives.
        return True


def holders(tensor: torch.Tensor) -> tuple[int, int]:
    """How many refer to the tensor from C++, and how many to its memory."""
    return tensor._use_count(), torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def holders_text(tensor: str, storage: str, name: Callable[[Any], str]) -> tuple[str, str]:
    """The same as generated code. `storage` is from `storage_handle`."""
    return f"{tensor}._use_count()", f"{name(torch._C._storage_Use_Count)}({storage})"


def storage_handle(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def generator_identity(generator: torch.Generator) -> int:
    return generator._cdata


def is_functorch_tensor(tensor: torch.Tensor) -> bool:
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def with_signs(tensor: torch.Tensor, signs: tuple[bool, bool]) -> Any:
    """This very object, marked as the conjugate and as the negative of its memory, or not."""
    torch._C._set_conj(tensor, signs[0])
    torch._C._set_neg(tensor, signs[1])
    return tensor


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The very tensors that it holds, whose counts of holders include those of `detach()`."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return tensor._indices(), tensor._values()


def marks_of_sparse(tensor: torch.Tensor, parts: Sequence[torch.Tensor], storages: Sequence[int]) -> tuple[int, ...]:
    """Its version, and the counts of holders of its parts and of their storages."""
    count = torch._C._storage_Use_Count
    return tensor._version, parts[0]._use_count(), parts[1]._use_count(), count(storages[0]), count(storages[1])


def sparse_of(indices: torch.Tensor, values: torch.Tensor, shape: Any, is_coalesced: bool) -> torch.Tensor:
    """On the same memory, and unchecked."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
        make = getattr(torch.ops.aten, MAKES_SPARSE)
        return make(1, values.ndim - 1, shape, indices, values, **options, is_coalesced=is_coalesced)


def is_all_zeros(tensor: torch.Tensor) -> bool:
    """Forward-mode derivatives use zeros that have no memory."""
    return tensor._is_zerotensor()


class Argument(NamedTuple):
    name: str
    kind: str
    default: Any
    is_keyword: bool
    is_written: bool
    is_out: bool


class Schema(NamedTuple):
    name: str  # As "aten::add".
    overload: str
    arguments: list[Argument]
    gives_a_view: bool
    is_composite: bool  # PyTorch defines it by other operations, and has no kernel for it.


def schema_of(operation: Any) -> Schema | None:
    """None for `torch.cond` and the like."""
    if not isinstance(operation, torch._ops.OpOverload):
        return None
    schema = operation._schema
    arguments = [
        Argument(own.name, str(own.type), own.default_value, own.kwarg_only, own.is_write, own.is_out)
        for own in schema.arguments
    ]
    aliases = [own.alias_info for own in schema.returns if own.alias_info is not None]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    is_composite = torch._C._dispatch_has_kernel(operation.name()) and (
        has_kernel(operation.name(), "CompositeImplicitAutograd") and not has_kernel(operation.name(), "CPU")
    )
    is_composite = is_composite or hasattr(operation, "impl_aten")  # One of the `prims` that decompositions use.
    gives_a_view = any(not own.is_write for own in aliases) or torch.Tag.inplace_view in operation.tags
    return Schema(schema.name, schema.overload_name, arguments, gives_a_view, is_composite)


def call_composite(operation: Any, arguments: Any, keywords: Any) -> Any:
    if hasattr(operation, "impl_aten"):
        return operation.impl_aten(*arguments, **keywords)
    return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)


def decomposition_of(operation: Any) -> Callable[..., Any] | None:
    return decomposition_table.get(operation)


def symbolic_inputs(module: Any) -> list[Any]:
    """Of a graph from Dynamo: tensors and integers whose sizes may be symbols."""
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def function_of(module: Any) -> Callable[..., Any]:
    """A graph from Dynamo as a function, without all that Dynamo has noted on it."""
    bare = torch.nn.Module()
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            setattr(bare, name := node.target.partition(".")[0], getattr(module, name))
    code = module.graph.python_code("self")
    exec(code.src, namespace := code.globals | {"__name__": "torch.fx"})
    return types.MethodType(namespace["forward"], bare)


class Wrapper(torch.Tensor):
    """A tensor without memory, whose sizes may be symbols."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def make(cls, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device="cpu")

    @classmethod
    def __torch_dispatch__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError("a tensor made inside jit is used outside it, where it has no value; return it instead")


class Symbol:
    """What a `torch.SymInt` or `torch.SymBool` holds. PyTorch calls these methods, from C++ and from Python.

    `value` is a size, or a function that gives a bool. `hint` is what that is for this call. Nothing is asked of a
    size until PyTorch needs the answer, since each question narrows the calls that the trace serves.
    """

    constant = None

    def __init__(self, value: Any, hint: Any, is_certain: Callable[[Callable[[], bool]], bool]) -> None:
        self.value, self.hint, self._is_certain = value, hint, is_certain

    def _like(self, value: Any, hint: Any) -> Symbol:
        return Symbol(value, hint, self._is_certain)

    def is_int(self) -> bool:
        return not callable(self.value)

    def is_bool(self) -> bool:
        return callable(self.value)

    def is_float(self) -> bool:
        return False

    is_nested_int = is_constant = is_float

    def has_hint(self) -> bool:
        return True

    is_symbolic = has_hint

    def wrap_int(self, number: int) -> Symbol:
        return self._like(number, number)

    def wrap_bool(self, truth: bool) -> Symbol:
        return self._like(lambda: truth, truth)

    def clone(self) -> Symbol:
        return self

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def guard_int(self, *place: Any) -> int:
        return operator.index(self.value)

    def guard_bool(self, *place: Any) -> bool:
        return self.value()

    int_ = guard_int
    bool_ = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = guard_bool

    def statically_known_true(self, *place: Any) -> bool:
        return self.hint and self._is_certain(self.value)

    def neg(self) -> Symbol:
        return self._like(-self.value, -self.hint)

    def sym_not(self) -> Symbol:
        return self._like(lambda: not self.value(), not self.hint)

    def sym_and(self, other: Symbol) -> Symbol:
        deciding = [own for own in (self, other) if not own.hint][:1] or [self, other]
        return self._like(lambda: all(own.value() for own in deciding), self.hint and other.hint)

    def sym_or(self, other: Symbol) -> Symbol:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    def sym_max(self, other: Symbol) -> Symbol:
        return self if self.value >= other.value else other

    def sym_min(self, other: Symbol) -> Symbol:
        return self if self.value <= other.value else other

    def _of_layout(self, question: Callable[[Any], bool], sizes: list[Symbol], strides: list[Symbol]) -> Symbol:
        """A layout decides only between a view and a copy, so this call's answer serves for all."""
        with unrecorded():
            like = torch.empty_strided([own.hint for own in sizes], [own.hint for own in strides], device="meta")
            return self.wrap_bool(question(like))

    def str(self) -> Any:
        return f"{self.hint}"

    __repr__ = _graph_repr = str


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Symbol, Symbol], Symbol]:
    return lambda self, other: self._like(function(self.value, other.value), function(self.hint, other.hint))


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[Symbol, Symbol], Symbol]:
    def holds(left: Any, right: Any, hint: bool) -> bool:
        if function not in (operator.eq, operator.ne):
            return function(left - right, 0)
        return hint if (left - right >= 0 and left - right <= 0) == (hint == (function is operator.eq)) else not hint

    def method(self: Symbol, other: Symbol) -> Symbol:
        hint = function(self.hint, other.hint)
        return self._like(lambda: holds(self.value, other.value, hint), hint)

    return method


def _layout_question(question: Callable[[Any], bool]) -> Callable[..., Symbol]:
    return lambda self, sizes, strides: self._of_layout(question, sizes, strides)


def _add_methods() -> None:
    for name in ("add", "sub", "mul", "floordiv", "mod"):
        setattr(Symbol, name, _arithmetic(getattr(operator, name)))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Symbol, name, _comparison(getattr(operator, name)))
    for name, same in {"int_floordiv": "floordiv", "and_": "sym_and", "or_": "sym_or"}.items():
        setattr(Symbol, name, getattr(Symbol, same))
    questions: dict[str, Callable[[Any], bool]] = {
        "is_contiguous": torch.Tensor.is_contiguous,
        "is_non_overlapping_and_dense": torch.ops.aten.is_non_overlapping_and_dense,
    }
    for rank, order in {"2d": torch.channels_last, "3d": torch.channels_last_3d}.items():
        questions[f"is_channels_last_contiguous_{rank}"] = lambda x, order=order: x.is_contiguous(memory_format=order)  # type: ignore[misc]
        questions[f"is_channels_last_strides_{rank}"] = lambda x, order=order: torch.ops.aten.is_strides_like_format(
            x, order
        )  # type: ignore[misc]
    for name, question in questions.items():
        setattr(Symbol, name, _layout_question(question))


_add_methods()
