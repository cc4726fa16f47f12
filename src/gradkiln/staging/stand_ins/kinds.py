"""The operators, methods and attributes of the stand-ins for a float, a NumPy scalar and a NumPy array."""

from __future__ import annotations

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradkiln.core.context import is_library_file
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import float64, is_float
from gradkiln.staging.stand_ins.base import (
    COMPARISONS,
    StandIn,
    as_tensor,
    binary,
    by_function,
    by_ufunc,
    concrete,
    followed,
    is_live,
    is_stand_in,
    is_traced,
    mapped,
    observed,
    parts_of,
    shadow,
    stand_in,
    tried,
    without_value,
)
from gradkiln.staging.stand_ins.inputs import Inputs, Memory
from gradkiln.tensors.arguments import listed
from gradkiln.tensors.tensor import Tensor

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_OF_THE_TYPE = ("dtype", "itemsize", "ndim", "device", "__array_namespace__", "__array_priority__")
_OF_THE_SHAPE = ("shape", "size", "nbytes")
_WITHOUT_VALUES = (np.can_cast, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type)
_RAISE_IN_NUMPY = (np.linalg.cholesky, np.linalg.inv, np.linalg.matrix_power, np.linalg.solve)  # Ours give NaN.
_METHODS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in [
            "all",
            "any",
            "argmax",
            "argmin",
            "argsort",
            "clip",
            "copy",
            "cumprod",
            "cumsum",
            "diagonal",
            "dot",
            "max",
            "mean",
            "min",
            "prod",
            "ravel",
            "repeat",
            "round",
            "squeeze",
            "std",
            "sum",
            "swapaxes",
            "take",
            "trace",
            "var",
        ]
    },
    "astype": lambda tensor, dtype, copy=True: tensor.astype(np.dtype(dtype)),
    "flatten": lambda tensor: tensor.reshape(-1),
    "item": lambda tensor: tensor.reshape(()).astype(float64),
    "reshape": lambda tensor, *sizes: tensor.reshape(*sizes),
    "transpose": lambda tensor, *axes: np.transpose(tensor, listed(axes) if axes else None),
}


class _Common(StandIn):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        value = self._value
        if not hasattr(value, name) or name in ("__array_interface__", "__array_struct__"):
            # A function that is only ever compiled may treat its arguments as tensors.
            if name.startswith("_") or not is_live(self) or _may_be_probing(self, name):
                raise AttributeError(f"{type(value).__name__!r} object has no attribute {name!r}")
            return getattr(as_tensor(self), name)
        if name in _OF_THE_TYPE or name in _OF_THE_SHAPE:
            is_varying = name in _OF_THE_SHAPE and is_live(self) and has_dims(self._tensor.shape)
            return getattr(self._tensor if is_varying else value, name)
        if callable(getattr(value, name)):
            return functools.partial(_call_method, self, name)
        get = operator.attrgetter(name)
        return followed(get, (lambda _, own: get(as_tensor(own))) if name in ("T", "mT", "real") else None, self)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(concrete(self) if hasattr(self._value, name) else as_tensor(self), name, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(concrete(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, kind: str, /, *operands: Any, **keywords: Any) -> Any:
        method = getattr(ufunc, kind)
        if any(map(is_traced, operands)):
            return method(*map(as_tensor, operands), **mapped(concrete, keywords))
        if kind == "__call__" and not keywords:
            return followed(ufunc, by_ufunc(ufunc), *operands)
        return method(*map(concrete, operands), **mapped(concrete, keywords))

    def __array_function__(self, function: Any, kinds: Any, arguments: Any, keywords: Any) -> Any:
        if function in _WITHOUT_VALUES:
            return function(*mapped(shadow, arguments), **keywords)
        if function in (np.shape, np.size) or any(map(is_traced, parts_of((arguments, keywords)))):
            return function(*mapped(as_tensor, arguments), **mapped(as_tensor, keywords))
        if not any(part is self for part in parts_of((arguments, keywords))):  # It is in some other container.
            return function._implementation(*arguments, **keywords)
        graph = None if function in _RAISE_IN_NUMPY else by_function(function)
        return followed(lambda given, named: function(*given, **named), graph, arguments, keywords)

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """With this, PyTorch takes a stand-in for any argument. A trace that follows PyTorch sees the call first."""
        return function(*mapped(concrete, arguments), **mapped(concrete, keywords or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        value = concrete(self)
        return (float, (value,)) if type(value) is float else value.__reduce_ex__(protocol)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy() if isinstance(self, np.ndarray) else self

    __deepcopy__ = __copy__

    def __format__(self, specification: str) -> str:
        return format(_shown(self), specification)

    def __repr__(self) -> str:
        return repr(_shown(self))

    def __str__(self) -> str:
        return str(_shown(self))

    def __divmod__(self, other: Any) -> Any:
        return binary(operator.floordiv, np.floor_divide, self, other), binary(operator.mod, np.remainder, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return binary(operator.floordiv, np.floor_divide, other, self), binary(operator.mod, np.remainder, other, self)


def _may_be_probing(own: StandIn, name: str) -> bool:
    names = own._inputs.watcher.reach.names
    return name in names.probed or name not in names.attributes


def _shown(own: StandIn) -> Any:
    """One without a value shows as its tensor."""
    has_value = own._memory.is_known and not own._inputs.is_strict
    return concrete(own) if has_value else own._tensor


def _call_method(own: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    if name == "fill":
        return own.__setitem__(..., *arguments)
    if name == "is_integer":
        return observed(float.is_integer, own)

    def python(given: Any, named: Any) -> Any:
        return getattr(given[0], name)(*given[1:], **named)

    is_followed = name in _METHODS and (name != "item" or is_float(own.dtype))
    graph = by_function(_METHODS[name]) if is_followed else None
    if is_live(own) and hasattr(Tensor, name):
        has_tensors = any(map(is_traced, parts_of((arguments, keywords))))
        if has_tensors or {"dim", "keepdim"} & keywords.keys() or (name == "view" and _is_a_shape(arguments)):
            return python(mapped(as_tensor, (own, *arguments)), mapped(as_tensor, keywords))
    return followed(python, graph, (own, *arguments), keywords)


def _is_a_shape(arguments: tuple[Any, ...]) -> bool:
    return bool(arguments) and all(isinstance(part, int) for part in parts_of(arguments))


class Number(_Common):
    __slots__ = ()

    def __hash__(self) -> int:
        return hash(concrete(self))

    def __round__(self, *digits: Any) -> Any:
        return observed(round, self, *digits)


class _Float(Number, stands_for=float):
    __slots__ = ()


class _Scalar(Number, stands_for=np.generic):
    __slots__ = ()

    def __index__(self) -> int:
        return observed(operator.index, self)


class _Array(_Common, stands_for=np.ndarray):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __index__(self) -> int:
        operator.index(self._value)
        return operator.index(concrete(self))

    def __len__(self) -> int:
        # NumPy's `shuffle` asks for this first. It would then swap views of the rows, and lose some.
        if is_live(self) and not self._inputs.is_strict and _is_shuffling(sys._getframe(1)):
            raise TypeError("jit: NumPy can shuffle only a real array")
        return len(self._tensor if is_live(self) and self._value.ndim else self._value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __getitem__(self, index: Any) -> Any:
        if _has_traced_parts(index):
            return without_value(self, as_tensor(self)[index])
        return followed(operator.getitem, lambda _, own, index: as_tensor(own)[index], self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not is_live(self):
            concrete(self)[mapped(concrete, index)] = mapped(concrete, value)
            return
        live = [part for part in parts_of((index, value)) if is_stand_in(part) and is_live(part)]
        memory = self._memory
        if _has_traced_parts(index) or any(map(is_traced, parts_of(value))):
            self._tensor[index] = value
            memory.is_known = False
            return
        if memory.is_known:
            tried(operator.setitem, self, index, value)
        try:
            self._tensor[index] = value
        except (IndexError, TypeError, ValueError):
            for own in (self, *live):
                concrete(own)
        else:
            memory.origins = memory.origins.union(*[own._memory.origins for own in live])
            memory.is_known &= all(own._memory.is_known for own in live)


def _is_shuffling(frame: types.FrameType) -> bool:
    return "shuffle" in frame.f_code.co_names and not is_library_file(frame.f_code.co_filename)


def _has_traced_parts(index: Any) -> bool:
    bounds = [(part.start, part.stop, part.step) if type(part) is slice else part for part in parts_of(index)]
    return any(map(is_traced, parts_of(bounds)))


def _augmented(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        function, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
        result = binary(function, _ARITHMETIC[name], self, other) if is_live(self) else None
        if result is not None and result.ndim == self.ndim and np.can_cast(result.dtype, self.dtype, "same_kind"):
            self[...] = result
        else:
            in_place(concrete(self), concrete(other))
        return self

    return method


def _add_operators() -> None:
    def forward(function: Any, ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
        return lambda self, other: binary(function, ufunc, self, other)

    def reflected(function: Any, ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
        return lambda self, other: binary(function, ufunc, other, self)

    def unary(function: Any, ufunc: np.ufunc) -> Callable[[Any], Any]:
        return lambda self: followed(function, by_ufunc(ufunc), self)

    for name, ufunc in _ARITHMETIC.items():
        setattr(_Common, f"__{name}__", forward(getattr(operator, f"__{name}__"), ufunc))
        setattr(_Common, f"__r{name}__", reflected(getattr(operator, f"__{name}__"), ufunc))
        setattr(_Array, f"__i{name}__", _augmented(name))
    for function, ufunc in COMPARISONS.items():
        setattr(_Common, f"__{function.__name__}__", forward(function, ufunc))
    for name, ufunc in _UNARY.items():
        setattr(_Common, f"__{name}__", unary(getattr(operator, name), ufunc))
    for convert in (bool, int, float, complex, math.floor, math.ceil, math.trunc):
        setattr(_Common, f"__{convert.__name__}__", functools.partialmethod(_converted, convert))


def _converted(own: StandIn, convert: Callable[[Any], Any]) -> Any:
    return observed(convert, own)


_add_operators()


def for_input(inputs: Inputs, slot: int, value: Any, tensor: Tensor) -> Any:
    """The stand-in for a float, a NumPy scalar or a NumPy array, which is `tensor` in the trace."""
    origin, is_array = inputs.add(slot, value), isinstance(value, np.ndarray)
    own = np.array(value, order="C") if is_array else value  # The caller's array changes only if the call succeeds.
    return stand_in(inputs, own, tensor, Memory(frozenset([origin])), None if is_array else origin)
