"""Comparisons, bit operations, selection and conversion."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradkiln.core.basics import broadcast_to, where
from gradkiln.core.dtypes import bool_, is_complex
from gradkiln.core.node import Node, scalar
from gradkiln.core.primitive import ALL_OPERANDS
from gradkiln.primitives.definition import define_elementwise

_MANY = 1 << 13

equal = define_elementwise("equal", np.equal, {"biuf": "{0} == {1}"}, result=bool_)
not_equal = define_elementwise("not_equal", np.not_equal, {"biuf": "{0} != {1}"}, result=bool_)
less = define_elementwise("less", np.less, {"biuf": "{0} < {1}"}, result=bool_)
less_equal = define_elementwise("less_equal", np.less_equal, {"biuf": "{0} <= {1}"}, result=bool_)
signbit = define_elementwise("signbit", np.signbit, "copysign{f}(1, {0}) < 0", result=bool_)

bitwise_and = define_elementwise("bitwise_and", np.bitwise_and, {"biu": "{0} & {1}"})
bitwise_or = define_elementwise("bitwise_or", np.bitwise_or, {"biu": "{0} | {1}"})
bitwise_xor = define_elementwise("bitwise_xor", np.bitwise_xor, {"biu": "{0} ^ {1}"})
bitwise_invert = define_elementwise("bitwise_invert", np.invert, {"b": "{0} ^ 1", "iu": "~{0}"})
# C leaves a shift by the width or more undefined; NumPy shifts every bit out.
bitwise_left_shift = define_elementwise(
    "bitwise_left_shift", np.left_shift, {"iu": "({U}){1} < 8 * sizeof({T}) ? ({U}){0} << {1} : 0"}
)
bitwise_right_shift = define_elementwise(
    "bitwise_right_shift",
    np.right_shift,
    {
        "i": "{0} >> (({U}){1} < 8 * sizeof({T}) ? ({U}){1} : 8 * sizeof({T}) - 1)",
        "u": "{1} < 8 * sizeof({T}) ? {0} >> {1} : 0",
    },
)


def isnan(x: Node) -> Node:
    return not_equal(x, x)


def _laid_out_like(model: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Where operands disagree about the order of their axes, NumPy falls back on C's, and walks across them all."""
    if array.ndim != model.ndim or model.flags.c_contiguous or not array.flags.c_contiguous:
        return array
    copy = np.empty_like(model, array.dtype, shape=array.shape)
    copy[...] = array
    return copy


def _select(condition: np.ndarray, chosen: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """NumPy's `where` branches on each element, and mispredicts. Arithmetic on the bits is exact, and vectorises."""
    if condition.dtype != bool_ or chosen.dtype != otherwise.dtype:
        return np.where(condition, chosen, otherwise)
    if not chosen.ndim and condition.shape == otherwise.shape and not np.count_nonzero(condition):
        return otherwise.copy("K")  # A guard that nothing trips.
    if condition.size < _MANY or is_complex(chosen.dtype):
        return np.where(condition, chosen, otherwise)
    first, second = (_laid_out_like(condition, choice.view(f"u{chosen.itemsize}")) for choice in (chosen, otherwise))
    if not second.ndim and not second:
        return (first * condition).view(chosen.dtype)
    if not first.ndim and not first:
        return (second * ~condition).view(chosen.dtype)
    return ((first ^ second) * condition ^ second).view(chosen.dtype)


def _where_jvp(node: Node, tangents: Sequence[Node | None]) -> Node:
    chosen, otherwise = (scalar(0, node.dtype) if tangent is None else tangent for tangent in tangents[1:])
    return broadcast_to(where(node.inputs[0], chosen, otherwise), node.shape)


WHERE = define_elementwise(
    "where",
    _select,
    {"biuf": "{0} ? {1} : {2}"},
    None,
    lambda tangent, *_: tangent,
    lambda tangent, *_: tangent,
    masks=(None, lambda condition, *_: condition, lambda condition, *_: ~condition),
    jvp=_where_jvp,
    linear_in=(slice(1, None),),
)

# The drivers convert every derivative to the type it must have, and renderers know their language's conversions.
CAST = define_elementwise(
    "cast",
    lambda x, dtype: x.astype(dtype),
    {"biuf": "{0}"},
    lambda tangent, result, x: tangent,
    result=lambda dtype: dtype,
    linear_in=(ALL_OPERANDS,),
)


def is_known_nonzero(x: Node) -> bool:
    """Whether `x` has a value on the host with no zero in it, so that eager code can skip a special case."""
    return isinstance(x.value, np.ndarray | np.generic) and np.count_nonzero(x.value) == x.value.size
