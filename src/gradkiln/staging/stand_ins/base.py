"""A stand-in does each operation twice: on this call's value, as Python would, and on a tensor of the trace.

The first decides the result's type. If the second cannot follow, the inputs are pinned to this call's values, and
from there on the stand-in is only its value.
"""

from __future__ import annotations

import contextlib
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.context import context
from gradkiln.core.dim import Dim, has_dims, plain
from gradkiln.core.dtypes import SUPPORTED, DType, int32, is_bool, is_float
from gradkiln.core.node import Node, RunTimeValue, constant, quietly
from gradkiln.primitives.arrays.movement import size_value
from gradkiln.primitives.elementwise.arithmetic import absolute
from gradkiln.staging.stand_ins.inputs import Formula, Inputs, Memory
from gradkiln.staging.stand_ins.size import Integer
from gradkiln.tensors.operands import Scalar
from gradkiln.tensors.sharing import root_of
from gradkiln.tensors.tensor import Tensor, read, wrap

_VAST = 1 << 22
"""A trace does not have NumPy broadcast smaller arrays to more elements than this."""
_REFUSALS = (ArithmeticError, AttributeError, IndexError, NotImplementedError, RuntimeError, TypeError, ValueError)


class StandIn(RunTimeValue):
    """Its fields start with an underscore, since all other attributes are those of its value."""

    __slots__ = ("_formula", "_inputs", "_memory", "_tensor", "_value")
    _formula: Formula | None  # Of a number that comes from numbers alone.
    _inputs: Inputs
    _memory: Memory
    _tensor: Tensor
    _value: Any
    _kinds: ClassVar[dict[type, type[StandIn]]] = {}

    def __init_subclass__(cls, stands_for: type | None = None) -> None:
        if stands_for is not None:
            StandIn._kinds[stands_for] = cls

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def node(self, dtype: DType | None = None) -> Node:
        node = read(self._tensor) if is_live(self) else constant(np.array(concrete(self)))
        return node if dtype is None else cast(node, dtype)


def stand_in(inputs: Inputs, value: Any, tensor: Tensor, memory: Memory, formula: Formula | None = None) -> Any:
    kind = next(base for base in (np.ndarray, np.generic, float, int) if isinstance(value, base))
    made = object.__new__(StandIn._kinds[kind])
    for name, field in zip(StandIn.__slots__, (formula, inputs, memory, tensor, value)):
        object.__setattr__(made, name, field)
    return made


def is_stand_in(value: Any) -> bool:
    return issubclass(type(value), StandIn)


def is_live(own: StandIn) -> bool:
    return own._inputs.is_running() and not own._inputs.is_pinned(own._memory)


def is_computed(own: Any) -> bool:
    return is_stand_in(own) and is_live(own) and own._inputs.is_computed(own._memory)


def concrete(own: Any) -> Any:
    """The real value, on which the trace then depends."""
    if not is_stand_in(own):
        return own
    inputs = own._inputs
    if not own._memory.is_known:
        _require_value(own)
    if inputs.is_open and not inputs.is_pinned(own._memory) and (not inputs.watcher.is_silent or is_computed(own)):
        _require_value(own)
        if own._formula is None:
            inputs.pin(own._memory.origins)
        else:
            inputs.require(own._formula, own._value)
    return own._value


def _require_value(own: StandIn) -> None:
    what = f"a {own.__class__.__name__} that compiled code takes at run time"
    if not own._memory.is_known:
        raise TypeError(f"jit: {what} has no value, as only that code computes it; use gk's functions on it")
    if own._inputs.is_strict:
        raise TypeError(
            f"Python needs the value of {what}, which a file cannot follow. Use gk's functions rather than math's or "
            "NumPy's, choose with gk.where or gk.cond, or make it a constant by closing over it or passing an int"
        )


def as_tensor(own: Any) -> Any:
    if not is_stand_in(own):
        return own
    kind: Any = Scalar if own.__class__ is float else Tensor
    return own._tensor if kind is Tensor and is_live(own) else wrap(own.node(), kind)


def parts_of(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict):
        for part in value.values() if type(value) is dict else value:
            yield from parts_of(part)
    else:
        yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: mapped(function, part) for key, part in value.items()}
    return type(value)(mapped(function, part) for part in value) if type(value) in (tuple, list) else function(value)


def shadow(value: Any) -> Any:
    """This call's value, which the trace must not come to depend on."""
    if type(value) is slice:
        return slice(*[shadow(own) if type(own) is Integer else own for own in (value.start, value.stop, value.step)])
    return value._value if is_stand_in(value) else value.bind(context.sizes.sizes) if type(value) is Integer else value


def is_traced(value: Any) -> bool:
    return not is_stand_in(value) and isinstance(value, Tensor | Dim) and type(value) is not Integer


def formula_of(function: Callable[..., Any], operands: Any) -> Formula | None:
    """If all operands are numbers that Python can get again from the inputs."""
    owns = [operand for operand in operands if is_stand_in(operand)]
    if any(own._formula is None or own._inputs is not owns[0]._inputs for own in owns):
        return None
    if not all(isinstance(own, float | int | np.generic | None) and type(own) is not Integer for own in operands):
        return None
    return owns[0]._inputs.formula(function, *[own._formula if is_stand_in(own) else own for own in operands])


def tried(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` on this call's values. If it raises, the trace may go on in a way that holds for these alone."""
    try:
        return quietly().run(function, *mapped(shadow, operands))
    except Exception:
        with contextlib.suppress(TypeError):
            mapped(concrete, operands)
        mapped(_fix_size, operands)
        raise


def observed(function: Callable[..., Any], *operands: Any) -> Any:
    """A plain result, such as a bool. The trace holds for all inputs that give the same."""
    owns = [operand for operand in operands if is_stand_in(operand)]
    inputs = owns[0]._inputs
    if any(map(is_computed, owns)) and (function is bool or function in COMPARISONS) and context.scope is inputs.scope:
        condition = as_tensor(*operands) if function is bool else function(*map(as_tensor, operands))
        return inputs.scope.branches.decide(read(condition), bool(tried(function, *operands)))
    if all(map(is_live, owns)) and not inputs.is_strict and (formula := formula_of(function, operands)):
        result = tried(function, *operands)
        if not inputs.watcher.is_silent:
            inputs.require(formula, result)
        return result
    return function(*map(concrete, operands))


def followed(python: Callable[..., Any], graph: Callable[..., Any] | None, *operands: Any) -> Any:
    """`python(*operands)`, as a stand-in if `graph(that result, *operands)` gives a tensor of the same type."""
    owns = [part for part in parts_of(operands) if is_stand_in(part)]
    live = [own for own in owns if is_live(own)]
    if not live:
        return python(*mapped(concrete, operands))
    if has_dims([own._tensor.shape for own in live]) and graph is None:
        _require_value(live[0])
    if graph is not None and _is_vast(operands, live) and (unknown := _followed_blindly(python, graph, operands)):
        return unknown[0]
    result, refusal = tried(python, *operands), None
    try:
        if graph is not None:
            return _paired(result, graph(result, *operands), live, formula_of(python, operands), owns)
    except _REFUSALS as error:
        refusal = error
    try:
        for own in owns:
            concrete(own)
        mapped(_fix_size, operands)
    except TypeError as error:
        raise (refusal or error) from None
    return result


def _fix_size(value: Any) -> Any:
    return int(value) if type(value) is Integer else value


def _is_vast(operands: Any, live: list[StandIn]) -> bool:
    """Whether NumPy would need far more memory than the inputs take. Compiled code may need none."""
    shapes = [shadow(own).shape for own in operands if isinstance(own, np.ndarray)]
    if any(np.size(own._value) > _VAST and not own._memory.is_known for own in live):
        return True
    try:
        count = math.prod(np.broadcast_shapes(*shapes))
    except (TypeError, ValueError):
        return False
    return count > _VAST and count > max(map(math.prod, shapes))


def _followed_blindly(python: Callable[..., Any], graph: Callable[..., Any], operands: Any) -> list[Any]:
    """The result without a value, in a list that is empty if one element of each operand does not give its type."""

    def corner(value: Any) -> Any:
        return shadow(value)[(slice(1),) * value.ndim + (...,)] if isinstance(value, np.ndarray) else shadow(value)

    try:
        with warnings.catch_warnings(action="ignore"):
            sample = quietly().run(python, *(small := mapped(corner, operands)))
        arrays = [part for part in parts_of(small) if isinstance(part, np.ndarray)]
        if not isinstance(sample, np.ndarray | np.generic) or any(np.may_share_memory(sample, own) for own in arrays):
            return []
        tensor = graph(sample, *operands)
    except _REFUSALS:
        return []
    owns = [part for part in parts_of(operands) if is_stand_in(part)]
    return [without_value(owns[0], wrap(read(tensor)))] if tensor.dtype == sample.dtype else []


def without_value(source: StandIn, tensor: Tensor) -> Any:
    """The stand-in for a NumPy value that only compiled code computes."""
    if has_dims(tensor.shape):
        return tensor
    zeros = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
    return stand_in(source._inputs, zeros if zeros.ndim else zeros[()], tensor, Memory(frozenset(), is_known=False))


def _paired(result: Any, tensor: Any, live: list[StandIn], formula: Formula | None, owns: list[StandIn]) -> Any:
    if isinstance(result, tuple | list):
        parts = [_paired(*pair, live, None, owns) for pair in zip(result, tensor, strict=True)]
        return list(parts) if isinstance(result, list) else tuple.__new__(type(result), parts)
    if not isinstance(tensor, Tensor) or not isinstance(result, np.ndarray | np.generic | float):
        raise TypeError(f"NumPy gives {type(result).__name__} here, which compiled code cannot follow")
    node, array = read(tensor), np.asarray(result)
    sizes_agree = node.ndim == array.ndim and (has_dims(node.shape) or node.shape == array.shape)
    if not sizes_agree or node.dtype != array.dtype:
        raise TypeError(f"NumPy gives {array.dtype}{list(array.shape)} here, which compiled code cannot follow")
    memory = Memory(
        frozenset().union(*[own._memory.origins for own in live]), all(own._memory.is_known for own in live)
    )
    for own in owns if isinstance(result, np.ndarray) else ():
        if result is own._value:
            return own
        if isinstance(own._value, np.ndarray) and np.may_share_memory(result, own._value):
            if not is_live(own) or root_of(tensor) is not root_of(own._tensor):
                raise TypeError("NumPy gives a view here, which compiled code cannot follow")
            own._memory.origins, own._memory.is_known = memory.origins, memory.is_known
            return stand_in(own._inputs, result, tensor, own._memory)
    # Tensors count as lying row by row, and which reshapes copy must be the same for both.
    result = result.copy() if isinstance(result, np.ndarray) and not result.flags.c_contiguous else result
    return stand_in(live[0]._inputs, result, wrap(node), memory, None if array is result else formula)


def by_ufunc(ufunc: np.ufunc) -> Callable[..., Any]:
    """For `followed`: the ufunc on tensors of the types that NumPy computes it in."""

    def graph(result: Any, *operands: Any) -> Any:
        values: list[Any] = [np.asarray(own) if type(own) in (tuple, list, bool) else own for own in operands]
        kinds = [own.__class__ if own.__class__ in (int, float) else own.dtype for own in values]
        loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
        if not all(dtype in SUPPORTED for dtype in loop):
            raise TypeError(f"NumPy computes {ufunc.__name__} in {loop[0]} here, which tensors do not have")
        return ufunc(*map(wrap, map(_node_as, values, loop)))

    return graph


def _node_as(value: Any, dtype: DType) -> Node:
    if type(value) is Integer and dtype.itemsize >= int32.itemsize:  # NumPy refuses a number that does not fit.
        return size_value(plain(value), dtype)
    return value.node(dtype) if is_stand_in(value) else constant(np.array(value, dtype))


def by_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `followed`: a function of NumPy on tensors, which are converted first where NumPy would convert."""

    def graph(result: Any, arguments: Any, keywords: Any) -> Any:
        def call(convert: Callable[[Any], Any]) -> Any:
            return function(*mapped(convert, arguments), **mapped(convert, keywords))

        def converted(value: Any) -> Any:
            if (
                not hasattr(value, "dtype")
                or isinstance(value, type)
                or (is_bool(value.dtype) and function is np.where)
            ):
                return as_tensor(value)
            return wrap(value.node(wanted) if is_stand_in(value) else constant(np.array(value, wanted)))

        wanted = getattr(result, "dtype", None)
        dtypes = {part.dtype for part in parts_of((arguments, keywords)) if isinstance(part, np.ndarray | np.generic)}
        if wanted is not None and not is_float(wanted) and len(dtypes) > 1 and any(map(is_float, dtypes)):
            raise TypeError(f"NumPy and tensors may compare {sorted(map(str, dtypes))} differently; convert them")
        if wanted is not None and is_float(wanted) and function in _ON_FLOATS:
            return call(converted)
        tensor = call(as_tensor)
        return call(converted) if wanted is not None and getattr(tensor, "dtype", wanted) != wanted else tensor

    return graph


def binary(function: Callable[[Any, Any], Any], ufunc: np.ufunc, first: Any, second: Any) -> Any:
    """An operator, of whose operands at least one is a stand-in."""
    if is_traced(first) or is_traced(second):
        return function(as_tensor(first), as_tensor(second))
    if type(first) is Node or type(second) is Node:
        return NotImplemented
    if not isinstance(first, np.ndarray) and hasattr(type(second), "__torch_dispatch__"):
        return NotImplemented
    operands = first, second
    if not all(isinstance(own, float | int | np.generic | np.ndarray | tuple | list) for own in operands):
        return function(concrete(first), concrete(second))
    own = first if is_stand_in(first) else second
    is_python = all(own.__class__ in (float, int, bool) for own in operands)
    if is_python and function in COMPARISONS:
        # Python's bools have no stand-in, and a file no conditions.
        has_conditions = not own._inputs.is_strict or any(map(is_computed, operands))
        return observed(function, *operands) if has_conditions else function(*map(as_tensor, operands))
    if not is_python:
        return followed(function, by_ufunc(ufunc), *operands)
    if not any(map(is_computed, operands)) or context.scope is not own._inputs.scope:
        return _on_floats(function, ufunc, first, second)
    # An optimiser works out the same numbers for each parameter. The operands are kept, so their `id` stays theirs.
    known, key = own._inputs.results, (function, *[id(part) if is_stand_in(part) else repr(part) for part in operands])
    if key not in known:
        known[key] = _on_floats(function, ufunc, first, second), operands
    return known[key][0]


def _on_floats(function: Callable[[Any, Any], Any], ufunc: np.ufunc, first: Any, second: Any) -> Any:
    result = followed(function, by_ufunc(ufunc), first, second)
    may_fail = function is operator.pow or (function in _DIVISIONS and is_stand_in(second))
    # Python raises, or gives a complex number, where compiled code would not.
    if may_fail and is_stand_in(result) and not result._inputs.is_strict:
        if is_computed(result) and math.isfinite(result._value) and context.scope is result._inputs.scope:
            result._inputs.scope.branches.decide(absolute(result.node()) < math.inf, True)
        else:
            observed(type, result)
    return result


COMPARISONS = {
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
}
_ON_FLOATS = (np.average, np.linalg.norm, np.mean, np.std, np.var, np.where)
"""These convert integers first."""
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
