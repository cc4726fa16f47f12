"""The one graph: eager tape, trace and symbolic graph are all made of these nodes."""

from __future__ import annotations

import contextvars
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core import devices
from gradkiln.core.context import Source, context, user_source
from gradkiln.core.dim import has_dims, plain
from gradkiln.core.dtypes import DType, is_differentiable
from gradkiln.core.primitive import ALL_OPERANDS, PRIMITIVES, Primitive
from gradkiln.core.shapes import Shape

Params = dict[str, Any]
Type = tuple[Shape, DType]

MAXIMUM_OPERATIONS = 200_000
NO_PARAMS: Params = {}
next_serial = itertools.count().__next__
_ndarray = np.ndarray

# NumPy keeps its warning mode in a context variable; running in a copy of this is far cheaper than `errstate`.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")
quietly = _quiet.copy

# glibc gives freed memory back to the system, and each eager step would fault it in again. It keeps twice as much as
# the largest block that it has seen freed, of those up to 32 MiB (see mallopt(3)). This one is never touched.
np.empty(31 << 20, np.uint8)


class Node:
    """One value of a computation. What it stands for never changes, and nothing writes to its array.

    `serial` grows with time, so sorting by it is a topological order. `tracked` has a bit for each tape that
    the node is on. `owner` is the tensor whose `.grad` receives this node's gradient. The node of a primitive
    with many results has no dtype, the results' types as its shape and a list as its value. A node with a value keeps
    its primitive but may have lost its inputs, so a pass that matches patterns must rule such nodes out.
    """

    __slots__ = ("dtype", "inputs", "owner", "params", "primitive", "serial", "shape", "source", "tracked", "value")
    __array_ufunc__ = None

    def __init__(
        self,
        primitive: Primitive,
        inputs: tuple[Node, ...],
        params: Params,
        shape: Shape,
        dtype: Any,
        value: Any,
        tracked: int,
    ) -> None:
        self.primitive = primitive
        self.inputs = inputs
        self.params = params
        self.shape = shape
        self.dtype: DType = dtype
        self.value = value
        self.tracked = tracked
        self.serial = next_serial()
        self.owner: weakref.ref[Any] | None = None
        self.source: Source | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> Type:
        return self.shape, self.dtype

    def __repr__(self) -> str:
        return f"<{self.primitive.name} {describe_type(self.shape, self.dtype)}>"

    # Arithmetic lets rules read like the mathematics. Equality stays identity, as nodes are dictionary keys.
    def __add__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["add"], self, other)

    def __sub__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["subtract"], self, other)

    def __rsub__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["subtract"], other, self)

    def __mul__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["multiply"], self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["divide"], self, other)

    def __rtruediv__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["divide"], other, self)

    def __neg__(self) -> Node:
        return apply(PRIMITIVES["negative"], (self,))

    def __lt__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["less"], self, other)

    def __le__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["less_equal"], self, other)

    def __gt__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["less"], other, self)

    def __ge__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["less_equal"], other, self)

    def __and__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["bitwise_and"], self, other)

    def __or__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["bitwise_or"], self, other)

    def __xor__(self, other: Any) -> Node:
        return elementwise(PRIMITIVES["bitwise_xor"], self, other)

    def __invert__(self) -> Node:
        return apply(PRIMITIVES["bitwise_invert"], (self,))


def describe_type(shape: Shape, dtype: DType | None) -> str:
    if dtype is None:
        return f"({', '.join(describe_type(*result) for result in shape)})"
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _leaf_rule(*operands: Any, **params: Any) -> Any:
    raise TypeError("a constant or placeholder is not computed from anything")


CONSTANT = Primitive("constant", _leaf_rule, _leaf_rule)
PLACEHOLDER = Primitive("placeholder", _leaf_rule, _leaf_rule)
RELEASED = Primitive("released", _leaf_rule, _leaf_rule)
"""What an eager node becomes when `.backward()` has let go of its inputs."""
RESULT = Primitive("result", lambda call, index: call.shape[index], lambda values, index: values[index])
"""One result of a primitive that has many. The drivers know it, so it needs no rules."""
IDENTITY = Primitive(
    "identity",
    lambda x: x.type,
    lambda x: x,
    partials=(lambda tangent, result, x: tangent,),
    linear_in=(ALL_OPERANDS,),
    batch=lambda inputs, batched, size: inputs[0],
    decompose=lambda x: x,
)
STOP_GRADIENT = Primitive(
    "stop_gradient",
    lambda x: x.type,
    lambda x: x,
    batch=lambda inputs, batched, size: stop_gradient(inputs[0]),
    decompose=lambda x: x,
)


def constant(array: np.ndarray) -> Node:
    """A node that takes over `array`; nobody may write to it afterwards."""
    return Node(CONSTANT, (), NO_PARAMS, array.shape, array.dtype, array, 0)


@functools.cache
def _small_whole(value: int, dtype: DType) -> np.ndarray:
    """Derivative rules ask for 0, 1 and 2 all the time."""
    array = np.array(value, dtype)
    array.setflags(write=False)
    return array


class RunTimeValue:
    """In a trace, a float or a NumPy value that compiled code takes anew on each call."""

    __slots__ = ()

    def node(self, dtype: DType | None = None) -> Node:
        raise NotImplementedError


def scalar(value: Any, dtype: DType) -> Node:
    if type(value) is not int and isinstance(value, RunTimeValue):
        return value.node(dtype)
    array = (
        _small_whole(value, dtype) if type(value) is int and -3 < value < 3 else quietly().run(np.array, value, dtype)
    )
    return Node(CONSTANT, (), NO_PARAMS, (), dtype, array, 0)


def placeholder(shape: Shape, dtype: DType, tracked: int = 0) -> Node:
    return Node(PLACEHOLDER, (), NO_PARAMS, plain(shape), dtype, None, tracked)


def stop_gradient(node: Node) -> Node:
    if node.value is not None:
        return constant(node.value) if node.tracked else node
    if not is_differentiable(node.dtype) or (node.primitive is STOP_GRADIENT and not node.tracked):
        return node
    return Node(STOP_GRADIENT, (node,), NO_PARAMS, node.shape, node.dtype, None, 0)


def fresh(node: Node, tapes: int) -> Node:
    """A new node with the same value, put on `tapes` as well: derivatives by it ignore other uses of `node`."""
    if context.detaching:
        node = stop_gradient(node)
    tracked = node.tracked & context.recording
    inputs = (node,) if tracked or node.value is None else ()
    return Node(
        IDENTITY if inputs else CONSTANT, inputs, NO_PARAMS, node.shape, node.dtype, node.value, tracked | tapes
    )


def apply(primitive: Primitive, inputs: tuple[Node, ...], params: Params = NO_PARAMS) -> Node:
    """Evaluate now if every input has a value, keeping the inputs only if a derivative may need them."""
    tracked = 0
    arrays = []
    for operand in inputs:
        array = operand.value
        if array is None:
            return apply_symbolic(primitive, inputs, params)
        arrays.append(array)
        tracked |= operand.tracked
    try:
        if devices.in_use and any(map(devices.is_on_gpu, arrays)):
            value = devices.evaluate(primitive, inputs, params)
        else:
            value = quietly().run(primitive.evaluate, *arrays, **params)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        return _failed(primitive, inputs, params, error)
    if type(value) is not _ndarray:
        value = value if devices.in_use and devices.is_on_gpu(value) else np.asarray(value)
    dtype = value.dtype
    if tracked and is_differentiable(dtype) and (tracked := tracked & context.recording):
        node = Node(primitive, inputs, params, value.shape, dtype, value, tracked)
    else:
        node = Node(primitive, (), params, value.shape, dtype, value, 0)
    if context.observer is not None:
        _observe(node, inputs)
    return node


def _failed(primitive: Primitive, inputs: tuple[Node, ...], params: Params, error: Exception) -> Node:
    """Shape rules run only now, off the fast path: their messages are better than NumPy's."""
    try:
        primitive.infer(*inputs, **params)
    except Exception as explained:
        raise explained from None
    if primitive.fallible and context.effects is not None:
        return apply_symbolic(primitive, inputs, params)  # This may be a branch that is never taken.
    raise error


def apply_symbolic(primitive: Primitive, inputs: tuple[Node, ...], params: Params = NO_PARAMS) -> Node:
    """A node without a value, whether or not its inputs have one."""
    context.room -= 1
    if context.room < 0:
        raise ValueError(
            f"jit: the function has more than {MAXIMUM_OPERATIONS:,} operations, which is the limit. A Python loop is "
            "unrolled when it is traced: write it with gk.scan, gk.fori_loop or gk.vmap"
        )
    if context.detaching:
        inputs = tuple(map(stop_gradient, inputs))
    if params and any(map(has_dims, params.values())):
        params = {name: plain(value) for name, value in params.items()}
    inferred = primitive.infer(*inputs, **params)
    shape, dtype = (tuple(inferred), None) if primitive.many else inferred
    tracked = 0
    if dtype is None or is_differentiable(dtype):
        for operand in inputs:
            tracked |= operand.tracked
    node = Node(primitive, inputs, params, shape, dtype, None, tracked & context.recording)
    _observe(node, inputs)
    return node


def _observe(node: Node, inputs: tuple[Node, ...]) -> None:
    origin = context.origin
    node.source = user_source() if origin is None else origin.source
    if context.observer is not None:
        context.observer(node, inputs)


def apply_many(primitive: Primitive, inputs: Sequence[Node], params: Params = NO_PARAMS) -> list[Node]:
    """`apply` for a primitive with many results. In a trace it is never evaluated, as it may loop or print."""
    return results(apply_call(primitive, tuple(inputs), params))


def apply_call(primitive: Primitive, inputs: tuple[Node, ...], params: Params) -> Node:
    """The one node that stands for all the results of `apply_many`."""
    if context.effects is not None or any(operand.value is None for operand in inputs):
        call = apply_symbolic(primitive, inputs, params)
        effects = context.waiting_effects if context.effects is None else context.effects
        if effects is not None and has_effects(call):
            effects.append(call)
        return call
    primitive.infer(*inputs, **params)
    arrays = [operand.value for operand in inputs]
    if devices.in_use and any(map(devices.is_on_gpu, arrays)):
        values = devices.evaluate(primitive, inputs, params)
    else:
        values = [np.asarray(value) for value in quietly().run(primitive.evaluate, *arrays, **params)]
    call = evaluated_call(primitive, inputs, params, values)
    if context.observer is not None:
        _observe(call, inputs)
    return call


def evaluated_call(primitive: Primitive, inputs: tuple[Node, ...], params: Params, values: list[np.ndarray]) -> Node:
    tracked = 0
    for operand in inputs:
        tracked |= operand.tracked & context.recording
    types = tuple((value.shape, value.dtype) for value in values)
    return Node(primitive, inputs if tracked else (), params, types, None, values, tracked)


def results(call: Node) -> list[Node]:
    return [result(call, index) for index in range(len(call.shape))]


def result(call: Node, index: int) -> Node:
    shape, dtype = call.shape[index]
    tracked = call.tracked & context.recording if is_differentiable(dtype) else 0
    if call.value is not None and not tracked:
        return constant(call.value[index])
    value = None if call.value is None else call.value[index]
    node = Node(RESULT, (call,), {"index": index}, shape, dtype, value, tracked)
    node.source = call.source
    return node


def bodies_of(node: Node) -> list[Any]:
    """The graphs among a node's parameters. They all sit in one tuple named `bodies`."""
    return list(node.params.get("bodies", ()))


def has_effects(node: Node) -> bool:
    return node.primitive.effectful or any(body.effects for body in bodies_of(node))


def elementwise(primitive: Primitive, first: Any, second: Any) -> Node:
    """A binary operation in which one operand may be a Python number."""
    if type(second) is not Node:
        second = scalar(second, first.dtype)
    elif type(first) is not Node:
        first = scalar(first, second.dtype)
    left, right = first.value, second.value
    if type(left) is _ndarray is type(right) and context.observer is None:
        # Most eager operations come this way, and `apply` in its generality takes a third longer.
        try:
            value = quietly().run(primitive.evaluate, left, right)
        except (ArithmeticError, TypeError, ValueError) as error:
            return _failed(primitive, (first, second), NO_PARAMS, error)
        if type(value) is not _ndarray:
            value = np.asarray(value)
        dtype, tracked = value.dtype, first.tracked | second.tracked
        if tracked and (tracked := tracked & context.recording) and is_differentiable(dtype):
            return Node(primitive, (first, second), NO_PARAMS, value.shape, dtype, value, tracked)
        return Node(primitive, (), NO_PARAMS, value.shape, dtype, value, 0)
    return apply(primitive, (first, second))


def made_by(node: Node, primitive: Primitive) -> bool:
    """Whether it is a step of that primitive which has no value yet, so that a rewrite may look through it."""
    return node.value is None and node.primitive is primitive
