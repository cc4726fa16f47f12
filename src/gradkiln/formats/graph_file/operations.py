"""The operations that a graph file may hold, and all that is demanded of their operands and parameters.

Shape rules trust the library to call them sensibly. A file is not trusted, so whatever they skip is checked here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln.core import dtypes
from gradkiln.core.dim import Dim, from_terms, size_name
from gradkiln.core.dtypes import is_bool, is_float
from gradkiln.core.node import Node
from gradkiln.core.shapes import MAXIMUM_ELEMENTS, MAXIMUM_RANK, Shape
from gradkiln.graph.marks import is_read
from gradkiln.primitives.special.definition import OPERAND_COUNTS

Reader = Callable[[Any], Any]
"""Turns a JSON value into a parameter, or raises ValueError."""

_DTYPES = {dtype.name: dtype for dtype in (*dtypes.SUPPORTED, dtypes.float16)}
_MOST_TERMS = 4096


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def integer(low: int, high: int) -> Reader:
    def reader(value: Any) -> int:
        require(type(value) is int and low <= value <= high, f"{value!r:.40} is not an integer from {low} to {high}")
        return value

    return reader


def flag(value: Any) -> bool:
    require(type(value) is bool, f"{value!r:.40} is not true or false")
    return value


def text(value: Any) -> str:
    require(type(value) is str, f"{value!r:.40} is not text")
    return value.encode().decode()  # JSON can spell half a character, which cannot be printed.


def dtype(value: Any) -> dtypes.DType:
    if value == "bfloat16":
        return dtypes.bfloat16()
    require(text(value) in _DTYPES, f"{value!r:.40} is not a data type")
    return _DTYPES[value]


def sequence(reader: Reader, longest: float = math.inf) -> Reader:
    def read_all(value: Any) -> tuple[Any, ...]:
        require(type(value) is list and len(value) <= longest, f"{value!r:.40} is not a list, or is too long")
        return tuple(map(reader, value))

    return read_all


def record(*readers: Reader) -> Reader:
    def read_each(value: Any) -> tuple[Any, ...]:
        require(type(value) is list and len(value) == len(readers), f"{value!r:.40} is not a list of {len(readers)}")
        return tuple(reader(entry) for reader, entry in zip(readers, value))

    return read_each


_number = integer(-MAXIMUM_ELEMENTS, MAXIMUM_ELEMENTS)
count = integer(0, MAXIMUM_ELEMENTS)


def size(value: Any, depth: int = 0) -> Any:
    """An integer, or {"terms": [[coefficient, [name or [numerator, denominator], ...]], ...]}."""
    if type(value) is not dict:
        return _number(value)
    require(value.keys() == {"terms"} and depth < 16, "a named size is malformed")

    def factor(entry: Any) -> Any:
        if type(entry) is str:
            require(entry.isidentifier() and entry.isascii(), f"{entry!r:.40} is not the name of a size")
            return entry
        quotient = record(*[lambda part: size(part, depth + 1)] * 2)(entry)
        require(quotient[1] != 0, "a size is divided by zero")
        return quotient

    terms = sequence(record(_number, sequence(factor, 8)), 64)(value["terms"])
    return from_terms({tuple(sorted(factors, key=repr)): coefficient for coefficient, factors in terms})


def check_terms(shape: Shape) -> Shape:
    """Counting a shape's elements multiplies its polynomials out."""
    require(
        math.prod(len(each.terms) for each in shape if isinstance(each, Dim)) <= _MOST_TERMS, "a shape is too involved"
    )
    return shape


def shape(value: Any) -> Shape:
    return check_terms(sequence(size, MAXIMUM_RANK)(value))


_axes = sequence(integer(0, 3 * MAXIMUM_RANK), MAXIMUM_RANK)
_place = sequence(record(size, _number), MAXIMUM_RANK)
_windows = sequence(record(count, count, count, count), MAXIMUM_RANK)
_slides = sequence(record(*[count] * 5), MAXIMUM_RANK)
_word = integer(-(2**31), 2**31 - 1)


class Operation(NamedTuple):
    fewest: int
    most: float
    params: Mapping[str, Reader] = {}
    accepts: Callable[..., object] = lambda *inputs, **params: True
    bodies: float = 0
    """How many bodies it may have. If any, it has at least one."""


def _matrices(*nodes: Node) -> bool:
    first = nodes[0]
    return all(
        node.ndim >= 2 and node.dtype == first.dtype and is_float(node.dtype) and node.shape[:-1] == first.shape[:-1]
        for node in nodes
    )


def _tall_or_wide(a: Node, **_: bool) -> bool:
    return _matrices(a)


def _square(a: Node, *sides: Node, **_: bool) -> bool:
    return _matrices(a, *sides) and a.shape[-1] == a.shape[-2]


def _complex_matrices(a: Node, **_: bool) -> bool:
    return a.ndim >= 2 and dtypes.is_complex(a.dtype)


def _complex_square(a: Node) -> bool:
    return _complex_matrices(a) and a.shape[-1] == a.shape[-2]


def _rows(x: Node, *others: Node) -> bool:
    kind_fits = dtypes.is_differentiable(x.dtype) or (x.dtype == dtypes.uint64 and not others)
    return x.ndim > 0 and 0 not in x.shape and kind_fits and all(other.type == x.type for other in others)


def _floats(x: Node, **_: int) -> bool:
    return is_float(x.dtype)


def _few_derivatives(*operands: Node, orders: Sequence[int]) -> bool:
    """Each further one multiplies the size of a special function's formula."""
    return len(orders) == len(operands) and sum(orders) <= 4


def _mark(x: Node, *others: Node, axes: Sequence[int], **_: bool) -> bool:
    are_axes = list(axes) == sorted(set(axes) & set(range(x.ndim)))
    return are_axes and is_float(x.dtype) and all(other.type == x.type for other in others)


def _scan(*operands: Node, bodies: Sequence[Any], length: Any, constants: int, carries: int, reverse: bool) -> bool:
    counted = constants + carries <= len(operands) and carries <= len(bodies[0].outputs)
    return counted and (isinstance(length, Dim) or length >= 0)


def _same_variable(before: Node, value: Node, variable: int) -> bool:
    return is_read(before) and before.params["variable"] == variable and before.type == value.type


_UNARY = (
    "abs acos acosh asin asinh atan atanh bitwise_invert ceil cos cosh erf exp expm1 floor identity log log10 log1p "
    "log2 negative relu round sigmoid sign signbit sin sinh sqrt state stop_gradient tan tanh trunc real imag"
)
_BINARY = (
    "add after atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide "
    "divide_by_gap equal floor_divide hypot less less_equal maximum minimum multiply nextafter not_equal pow remainder "
    "subtract complex"
)
_ANY = math.inf

OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(_UNARY.split(), Operation(1, 1)),
    **dict.fromkeys(_BINARY.split(), Operation(2, 2)),
    "where": Operation(3, 3, {}, lambda condition, *choices: condition.dtype == dtypes.bool_),
    "cast": Operation(1, 1, {"dtype": dtype}),
    "lgamma": Operation(1, 1, {}, _floats),
    "polygamma": Operation(1, 1, {"order": integer(0, 32)}, _floats),
    **{
        name: Operation(operands, operands, {"orders": sequence(count, operands)}, _few_derivatives)
        for name, operands in OPERAND_COUNTS.items()
    },
    "gamma_log_draw": Operation(2, 2, {}, lambda a, log_x: _floats(a) and a.type == log_x.type),
    "forward_only": Operation(1, 1, {}, _floats),
    "kink": Operation(1, 1, {"axes": _axes}, _mark),
    "across_kink": Operation(2, 3, {"axes": _axes, "forward": flag}, _mark),
    "reshape": Operation(1, 1, {"shape": shape}),
    "broadcast_to": Operation(1, 1, {"shape": shape}),
    "transpose": Operation(1, 1, {"order": _axes}),
    "slice": Operation(1, 1, {"place": _place, "shape": shape}),
    "assemble": Operation(2, _ANY, {"places": sequence(_place)}),
    "iota": Operation(0, 0, {"size": size, "dtype": dtype}, lambda size, dtype: not is_bool(dtype)),
    "size": Operation(0, 0, {"size": size}),
    "windows": Operation(1, 1, {"windows": _windows}),
    "overlap_add": Operation(1, 1, {"windows": _windows, "shape": shape}),
    "contract": Operation(2, 2, {"labels": record(_axes, _axes, _axes)}),
    "integer_convolution": Operation(
        3,
        3,
        {
            "slides": _slides,
            "groups": integer(1, MAXIMUM_ELEMENTS),
            "zero": _word,
            "scaling": sequence(_word),
            "output": record(*[_word] * 4),
            "dtype": dtype,
        },
    ),
    "mixed_convolution": Operation(2, 2, {"slides": _slides, "groups": integer(1, MAXIMUM_ELEMENTS)}),
    "integer_pool": Operation(1, 1, {"slides": _slides, "is_mean": flag}),
    "attention": Operation(3, 6),
    "attention_vjp": Operation(7, 10),
    "standardize": Operation(2, 2, {"axes": _axes}, lambda x, epsilon, axes: _floats(x)),
    "sum": Operation(1, 1, {"axes": _axes}),
    **dict.fromkeys(["max", "min"], Operation(1, 1, {"axes": _axes, "first": flag})),
    "checked_index": Operation(1, 1, {"size": size, "wrap": flag, "message": text}),
    "gather": Operation(2, MAXIMUM_RANK + 1),
    "scatter": Operation(3, MAXIMUM_RANK + 2, {"accumulate": flag}),
    "argsort": Operation(1, 1, {}, lambda x: x.ndim > 0),
    **dict.fromkeys(["cumulative_sum", "cumulative_product"], Operation(1, 1, {}, _rows)),
    "linear_recurrence": Operation(2, 2, {}, _rows),
    **dict.fromkeys(["lu", "cholesky", "slogdet", "det", "diagonalize", "eigh"], Operation(1, 1, {}, _square)),
    "solve_triangular": Operation(2, 2, {"lower": flag, "unit": flag}, _square),
    "solve": Operation(2, 2, {"transpose": flag}, _square),
    "cofactors": Operation(1, 5, {}, lambda a, *others: _square(a) and all(each.type == a.type for each in others)),
    "expm": Operation(1, 6, {}, lambda a, *others: _square(a) and all(each.type == a.type for each in others)),
    "lu_factors": Operation(2, 2, {}, lambda a, factors: _square(a) and factors.type == a.type),
    "pivots": Operation(1, 1, {"inverse": flag}, lambda x, inverse: x.ndim > 0 and x.dtype == dtypes.int64),
    "qr": Operation(1, 1, {"complete": flag}, _tall_or_wide),
    "svd": Operation(1, 1, {"full": flag}, _tall_or_wide),
    "pinv": Operation(2, 2, {}, lambda a, tolerance: _matrices(a) and tolerance.type == (a.shape[:-2], a.dtype)),
    "fft": Operation(1, 1, {"inverse": flag}),
    **dict.fromkeys(["complex_eigh", "complex_slogdet"], Operation(1, 1, {}, _complex_square)),
    "complex_qr": Operation(1, 1, {"complete": flag}, _complex_matrices),
    "complex_svd": Operation(1, 1, {"full": flag}, _complex_matrices),
    "check": Operation(1, 1, {"message": text, "error": text}),
    "result": Operation(1, 1, {"index": count}, lambda call, index: call.dtype is None and index < len(call.shape)),
    "scan": Operation(0, _ANY, {"length": size, "reverse": flag, "constants": count, "carries": count}, _scan, 1),
    "while": Operation(1, _ANY, {"constants": count}, lambda *inputs, bodies, constants: constants < len(inputs), 1),
    "switch": Operation(1, _ANY, bodies=_ANY),
    **dict.fromkeys(["call", "custom"], Operation(0, _ANY, bodies=1)),
    "assign": Operation(1, 1, {"variable": count}),
    "write": Operation(2, 2, {"variable": count}, _same_variable),
    "case": Operation(
        1,
        1,
        {"case": count, "count": count},
        lambda selector, case, count: is_read(selector) and not selector.shape and not is_float(selector.dtype),
    ),
    "over_time": Operation(1, 1, {"steps": size}, lambda x, steps: size_name(steps)),
}
