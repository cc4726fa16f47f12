"""How a rule is declared, and what many rules need.

A rule takes an operation's arguments in the order of its schema, with all defaults filled in and without those about
storage, such as `device`. Tensors come as ours, types as NumPy's, and a float that changes from call to call as a
`Scalar`. PyTorch has checked the arguments already, but not the values of later calls. Each result is converted to
the type that PyTorch gave it. None stands for a result that PyTorch leaves empty, or that only a backward operation
needs: its rule gets None too, and any other use is refused.

A rule may ask for more by its keywords: `generator`, which is one of ours; `count`, a `Count`; and `real`, a `Real`.

Half floats come as float32. Only the rules named in `FOR_COMPLEX` get complex numbers.

One rule also serves the forms that work in place, fill `out=` or start with `_foreach_`. An operation without a rule
goes through PyTorch's own decomposition, if it has one.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from gradkiln.core import dtypes
from gradkiln.core.basics import reshape
from gradkiln.core.dim import plain
from gradkiln.core.dtypes import DType, complex_of, is_bool, is_complex, is_differentiable, is_float
from gradkiln.core.node import Node, quietly
from gradkiln.primitives.arrays.indexing import checked_index
from gradkiln.primitives.complexes.parts import real
from gradkiln.primitives.control.host import check
from gradkiln.pytorch.arrays import DTYPES, TORCH_DTYPES
from gradkiln.pytorch.halves import computed_in
from gradkiln.tensors.operands import Scalar, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.differentiation import vjp

Function = TypeVar("Function", bound=Callable[..., Any])


Count = Callable[[Tensor], int]
"""For a length that depends on values: this call's sum of bools or integers. Later calls check that theirs is equal."""
_EXTRAS = frozenset(["generator", "count", "real"])


class Real(NamedTuple):
    """PyTorch's own tensors in this call. A rule may go by their layouts, but by no value that could change."""

    arguments: dict[str, Any]
    results: Any


class Rule(NamedTuple):
    function: Callable[..., Any]
    writes: tuple[str, ...]  # The arguments that it assigns to itself.
    extras: frozenset[str]


RULES: dict[str, Rule] = {}
VIEW_RULES: dict[str, Callable[..., Any]] = {}
"""Each takes a shape and the other arguments, and gives the steps to the view, or a list of those for several."""
COMPOSITIONS: dict[str, Callable[..., Any]] = {}
"""Each is written in PyTorch's own operations, and runs in the place of the one that it is named for."""
FOR_COMPLEX: set[str] = set()


def rule(*names: str, writes: Sequence[str] = ()) -> Callable[[Function], Function]:
    """A name is as "add" for all overloads, or as "max.dim" or "max.default" for one."""

    def register(function: Function) -> Function:
        extras = _EXTRAS.intersection(inspect.signature(function).parameters)
        RULES.update(dict.fromkeys(names, Rule(function, tuple(writes), extras)))
        return function

    return register


def view_rule(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        VIEW_RULES.update(dict.fromkeys(names, function))
        return function

    return register


def composition(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        COMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def is_number(value: Any) -> bool:
    return not isinstance(value, Tensor) or type(value) is Scalar


def default_float() -> DType:
    return computed_in(torch.get_default_dtype())


def _is_complex(value: Any) -> bool:
    return is_complex(value.dtype) if isinstance(value, Tensor) else isinstance(value, complex)


def typed(value: Any, dtype: DType) -> Tensor:
    """A tensor or a number in this type. As in PyTorch, an integer that does not fit wraps round."""
    if not is_complex(dtype) and not is_bool(dtype) and _is_complex(value):
        value = value.real if is_number(value) else wrap(real(read(value)))
    if type(value) is int and not is_differentiable(dtype):
        return wrap(node_of("jit", quietly().run(dtypes.int64.type(value).astype, dtype)))
    return wrap(node_of("jit", value, dtype))


def _kind(dtype: DType) -> int:
    return 3 if is_complex(dtype) else 2 if is_float(dtype) else int(not is_bool(dtype))


def _promoted(first: DType, second: DType) -> DType:
    return first if first == second else DTYPES[torch.promote_types(TORCH_DTYPES[first], TORCH_DTYPES[second])]


def _type_of_number(number: Any) -> DType:
    if isinstance(number, complex):
        return complex_of(default_float())
    return (
        dtypes.bool_
        if type(number) is bool
        else default_float()
        if isinstance(number, float | Scalar)
        else dtypes.int64
    )


def common_type(*values: Any) -> DType:
    """PyTorch's: tensors of rank 0, and after them numbers, count only if they are of a higher kind."""
    found: DType | None = None
    tensors = [own for own in values if not is_number(own)]
    numbers = [_type_of_number(own) for own in values if is_number(own) and own is not None]
    for group in ([own.dtype for own in tensors if own.ndim], [own.dtype for own in tensors if not own.ndim], numbers):
        if group and (found is None or max(map(_kind, group)) > _kind(found)):
            found = complex_of(found) if found is not None and is_float(found) else functools.reduce(_promoted, group)
    assert found is not None
    return found


def common(*values: Any, floats: bool = False) -> list[Any]:
    """The values as tensors of one type, which `floats` makes a float or complex type. None stays."""
    dtype = common_type(*values)
    dtype = default_float() if floats and not is_differentiable(dtype) else dtype
    return [None if own is None else typed(own, dtype) for own in values]


def promoting(function: Callable[..., Tensor], *, floats: bool) -> Callable[..., Tensor]:
    return lambda *operands: function(*common(*operands, floats=floats))


def flat(x: Tensor) -> Tensor:
    return wrap(reshape(read(x), (math.prod(plain(x.shape)),)))


def is_empty(x: Tensor) -> bool:
    """Without asking anything of a run-time size."""
    return 0 in plain(x.shape)


def axis_of(dim: int, rank: int) -> int:
    """A tensor of rank 0 counts as having one axis."""
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Those of a reduction. No axes mean all."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted({dim % rank for dim in dims})) if dims and rank else tuple(range(rank))


def per_axis(values: Sequence[int], rank: int) -> list[int]:
    """One number stands for all axes."""
    return list(values) * rank if len(values) == 1 else list(values)


def in_range(index: Tensor, size: Any, *, may_be_negative: bool = False) -> Node:
    """Positions that compiled code checks."""
    return checked_index(read(index), size, wrap=may_be_negative)


def require(holds: Tensor, message: str) -> None:
    """Have compiled code raise where PyTorch would."""
    if read(holds).value is None:
        check(read(holds), message, RuntimeError)


def pulled_back(function: Callable[..., Tensor], cotangent: Tensor, *primals: Tensor) -> Any:
    """For a backward operation: the gradients by our own derivative, so that both compile to the same kernels."""
    found = vjp(function, *primals)[1](cotangent)
    return found[0] if len(primals) == 1 else list(found)
