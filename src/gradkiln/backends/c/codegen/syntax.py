"""C for types, numbers and scalar expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradkiln.compiler.ir.statements import Access, Axes, Expression, Kernel, Store
from gradkiln.compiler.target import Target
from gradkiln.core import dtypes
from gradkiln.core.dtypes import DType, family, is_bool, is_float, is_integer, is_unsigned
from gradkiln.primitives.elementwise.logic import CAST

TYPES: dict[DType, str] = {dtype: f"{dtype.name}_t" for dtype in dtypes.ALL}
TYPES.update({dtypes.bool_: "uint8_t", dtypes.float32: "float", dtypes.float64: "double"})

Pointer = Callable[[Access], tuple[str, int]]
"""How a kernel reaches an access's buffer: a pointer (or for an iota a number), and the offset still to add."""


def suffix(dtype: DType) -> str:
    return f"{family(dtype)}{8 * dtype.itemsize}"


def vector_for(count: int, dtype: DType, target: Target) -> tuple[str, int]:
    """The suffix and the lanes of the vector type for rows of `count` elements."""
    fitted = target.fitted(count, dtype)
    return "half_" * (fitted != target) + suffix(dtype), fitted.lanes(dtype)


def value_type(dtype: DType) -> str:
    """A bool in a variable is an int, which compilers turn into a mask more readily than a byte."""
    return "int" if is_bool(dtype) else TYPES[dtype]


def literal(value: Any, dtype: DType) -> str:
    if is_float(dtype):
        if not math.isfinite(value):
            return f"{'-' if np.signbit(value) else ''}({TYPES[dtype]}){'NAN' if math.isnan(value) else 'INFINITY'}"
        return f"{dtype.type(value)!s}{'f' if dtype == dtypes.float32 else ''}"
    if int(value) == -(2**63):
        return "INT64_MIN"
    return f"{int(value)}{'u' if is_unsigned(dtype) else ''}{'ll' if dtype.itemsize == 8 else ''}"


def affine(offset: int, terms: Iterable[tuple[str, int]]) -> str:
    """offset + Σ name·factor"""
    parts = [name if factor == 1 else f"{name}*{factor}" for name, factor in terms if factor and name]
    return " + ".join(parts + ([str(offset)] if offset or not parts else []))


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def braces(opening: str, lines: Iterable[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *indent(lines), "}"]


def _convert(operand: str, source: DType, dtype: DType) -> str:
    if is_bool(dtype):
        return f"{operand} != 0"
    if not is_float(source) or is_float(dtype):
        return operand
    # C leaves a float that does not fit undefined. This gives what NumPy does on x86-64.
    wide = dtypes.int32 if dtype.itemsize < 4 or dtype == dtypes.int32 else dtypes.int64
    limit = literal(2.0 ** (8 * wide.itemsize - 1), source)
    signed = f"({operand} >= -{limit} && {operand} < {limit} ? ({TYPES[wide]}){operand} : {wide.name.upper()}_MIN)"
    if dtype == dtypes.uint64:
        return f"{operand} >= {limit} ? ({operand} < 2 * {limit} ? (uint64_t){operand} : 0) : (uint64_t){signed}"
    return signed


def _operation(expression: Expression, operands: Sequence[str]) -> str:
    dtype = expression.operands[-1].dtype
    if expression.operation is CAST:
        return _convert(operands[0], dtype, expression.dtype)
    assert not isinstance(expression.operation, str) and expression.operation.code is not None
    template = next(code for kinds, code in expression.operation.code.items() if family(dtype) in kinds)
    unsigned = "uint64_t" if dtype.itemsize == 8 else "uint32_t"
    return template.format(
        *operands, t=suffix(dtype), T=TYPES[dtype], U=unsigned, f="f" if dtype == dtypes.float32 else ""
    )


def combine(mode: str, total: str, value: str, dtype: DType) -> str:
    """A reduction's step."""
    if mode in ("sum", "add"):
        if is_integer(dtype):
            unsigned = "uint64_t" if dtype.itemsize == 8 else "uint32_t"
            return f"({TYPES[dtype]})(({unsigned}){total} + ({unsigned}){value})"
        return f"{total} {'|' if is_bool(dtype) else '+'} {value}"
    wins = f"{value} {'>' if mode == 'max' else '<'} {total}"
    return f"({f'({wins}) | ({value} != {value})' if is_float(dtype) else wins}) ? {value} : {total}"


def neutral(mode: str, dtype: DType) -> str:
    return literal({"sum": 0, "max": dtypes.lowest(dtype), "min": dtypes.highest(dtype)}[mode], dtype)


def _fail(number: int) -> str:
    """Of the failures in one kernel, the earliest in the program is reported: the others may be its consequences."""
    return f"failure[0] = failure[0] && failure[0] < {number} ? failure[0] : {number}"


def _gathers_by_a_comparison(kernel: Kernel) -> bool:
    """Where GCC 12 vectorises such a gather, it takes true for -1 and reads before the table."""
    compared: set[Expression] = set()
    for expression in kernel.expressions:
        if not compared.isdisjoint(expression.operands):
            if expression.access is not None and expression.access.strides[-1:] != (1,):
                return True
            compared.add(expression)
        elif is_bool(expression.dtype):
            compared.add(expression)
    return False


class Point:
    """The statements for one point of a kernel, whose position along each axis is a C expression.

    A failure sets `failure[0]` to its number and `failure[number]` to the offending value.
    """

    def __init__(self, kernel: Kernel, pointer: Pointer, positions: Sequence[str], product: str = "") -> None:
        self.kernel, self.pointer, self.positions, self.product = kernel, pointer, positions, product
        self.names = {expression: f"v{number}" for number, expression in enumerate(kernel.expressions)}

    def element(self, access: Access, indices: Sequence[Expression] = (), indexed: Axes = ()) -> str:
        base, offset = self.pointer(access)
        moves = [(self.names[index], stride) for index, (_, stride) in zip(indices, indexed)]
        position = affine(offset, [*zip(self.positions, access.strides), *moves])
        return f"{base} + {position}" if access.buffer.kind == "iota" else f"{base}[{position}]"

    def _definition(self, expression: Expression) -> list[str]:
        name, kind = self.names[expression], value_type(expression.dtype)
        operands = [self.names[operand] for operand in expression.operands]
        if expression.check is not None:
            number, size, wrap = expression.check
            if expression.operation == "require":
                return [f"if (!{operands[0]}) {_fail(number)};"]
            return [
                f"int64_t {name} = {operands[0]}{f' < 0 ? {operands[0]} + {size} : {operands[0]}' if wrap else ''};",
                f"if ({name} < 0 || {name} >= {size}) {_fail(number)}, failure[{number}] = {operands[0]}, {name} = 0;",
            ]
        if expression.operation == "literal":
            value = expression.parameter or literal(expression.value, expression.dtype)
        elif expression.access is not None:
            value = self.element(expression.access, expression.operands, expression.indexed)
        else:
            value = self.product if expression.operation == "product" else _operation(expression, operands)
        exact = is_float(expression.dtype) and expression.operation is not CAST
        return [f"const {kind} {name} = {value if exact else f'({kind})({value})'};"]

    def stored(self, store: Store) -> str:
        """What a store that is not a reduction leaves in its place."""
        place, value = self.element(store.access, store.indices, store.indexed), self.names[store.value]
        return value if store.mode == "set" else combine("add", place, value, store.value.dtype)

    def lines(self, without: Sequence[Store] = ()) -> list[str]:
        """The expressions, and the stores that are not reductions."""
        lines = ["GK_IN_ORDER;"] * _gathers_by_a_comparison(self.kernel)
        lines += [line for expression in self.kernel.expressions for line in self._definition(expression)]
        return lines + [
            f"{self.element(store.access, store.indices, store.indexed)} = {self.stored(store)};"
            for store in self.kernel.stores
            if not store.reduces and store not in without
        ]
