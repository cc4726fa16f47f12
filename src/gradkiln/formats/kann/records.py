"""The plain KANN file: a magic, node records, the variables' values, the constants', and whatever follows."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

MAGIC = b"KAN\x01"
VARIABLE, CONSTANT, POOLS, SHARES_NOISE = 0x01, 0x02, 0x04, 0x10
ROLES = {"input": 0x1, "output": 0x2, "truth": 0x4, "cost": 0x8}
MOST_ELEMENTS = 2**31 - 1  # KANN counts in C ints.
MOST_NODES = 100_000

# For each operator number from 1: its name, fewest and most operands, and how many int32 its parameters are.
_OPERATORS = (
    "add 2 2 0, mul 2 2 0, cmul 2 2 0, ce_bin_neg 2 2 0, square 1 1 0, sigm 1 1 0, tanh 1 1 0, relu 1 1 0, "
    "matmul 2 2 0, avg 1 * 0, 1minus 1 1 0, select 1 * 1, ce_multi 2 3 0, softmax 1 1 0, dropout 2 2 8, conv2d 2 2 8, "
    "max2d 1 1 8, conv1d 2 2 4, max1d 1 1 4, slice 1 1 3, max 1 * 0, ce_bin 2 2 0, sub 2 2 0, sample_normal 1 1 8, "
    "reduce_sum 1 1 1, reduce_mean 1 1 1, log 1 1 0, avg1d 1 1 4, mse 2 2 0, reshape 1 1 *, concat 1 * 1, "
    "stdnorm 1 1 0, exp 1 1 0, sin 1 1 0, stack 1 * 0, reverse 1 1 1, gelu 1 1 0, attn_pool 2 2 1"
)
OPERATORS = {number: tuple(entry.split()) for number, entry in enumerate(_OPERATORS.split(", "), 1)}


@dataclass(frozen=True)
class Record:
    """One node. `kind` is feed, variable, constant or an operator's name."""

    kind: str
    label: int
    roles: int
    flag: int
    shape: tuple[int, ...] = ()  # Of a leaf.
    operands: tuple[int, ...] = ()
    state: int | None = None  # The node that takes this one's value on the next step.
    params: tuple[int, ...] = ()

    @property
    def is_pivot(self) -> bool:
        return bool(self.flag & POOLS) and len(self.operands) == 1 and self.kind in ("avg", "max", "stack", "select")

    def has_role(self, role: str) -> bool:
        return bool(self.roles & ROLES[role])


@dataclass(frozen=True)
class Layout:
    """All of a file but its values, which is kept as it was so that saving changes only those."""

    records: tuple[Record, ...]
    head: bytes
    tail: bytes
    byte_order: str

    def stored(self) -> list[int]:
        """The nodes that have values, in the file's order."""
        kinds = ("variable", "constant")
        return [number for kind in kinds for number, record in enumerate(self.records) if record.kind == kind]

    def pack(self, values: Mapping[int, np.ndarray]) -> bytes:
        parts = [values[number].astype(f"{self.byte_order}f4").tobytes() for number in self.stored()]
        return b"".join([self.head, *parts, self.tail])


class _Cursor:
    def __init__(self, content: bytes, byte_order: str) -> None:
        self.content, self.byte_order, self.offset = content, byte_order, len(MAGIC)

    def skip(self, size: int) -> int:
        if not 0 <= size <= len(self.content) - self.offset:
            raise ValueError(f"it asks for {size} bytes at offset {self.offset} of {len(self.content)}")
        self.offset += size
        return self.offset - size

    def fields(self, codes: str) -> tuple[Any, ...]:
        layout = self.byte_order + codes
        return struct.unpack_from(layout, self.content, self.skip(struct.calcsize(layout)))

    def array(self, code: str, count: int) -> np.ndarray:
        return np.frombuffer(self.content, self.byte_order + code, count, self.skip(4 * count))

    def integers(self, count: int) -> tuple[int, ...]:
        return tuple(self.array("i4", count).tolist())


def _read_record(cursor: _Cursor, number: int) -> Record:
    label, roles, flag, count = cursor.fields("iIBi")
    if count == 0:
        shape = cursor.integers(*cursor.fields("B"))
        if len(shape) > 4 or min(shape, default=1) < 1 or math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(f"{shape!s:.80} is not a shape of at most 4 axes and 2**31 - 1 elements")
        if flag & VARIABLE and flag & CONSTANT:
            raise ValueError("it is both a variable and a constant")
        kind = "variable" if flag & VARIABLE else "constant" if flag & CONSTANT else "feed"
        return Record(kind, label, roles, flag, shape)
    (operator,) = cursor.fields("H")
    if operator not in OPERATORS:
        raise ValueError(f"operator {operator} is unknown; those from 1 to {len(OPERATORS)} are read")
    name, fewest, most, parameter_count = OPERATORS[operator]
    if count < int(fewest) or (most != "*" and count > int(most)):
        raise ValueError(f"{name} cannot take {count} operands")
    operands = cursor.integers(count)
    state, size = cursor.fields("ii")
    if not (0 <= min(operands) <= max(operands) < number and -1 <= state < number):
        raise ValueError("it refers to a node that does not come before it")
    if size not in ((0, 4, 8, 12, 16) if parameter_count == "*" else (4 * int(parameter_count),)):
        raise ValueError(f"{name} cannot have {size} bytes of parameters")
    return Record(name, label, roles, flag, (), operands, None if state < 0 else state, cursor.integers(size // 4))


def parse(content: bytes) -> tuple[Layout, dict[int, np.ndarray]]:
    """The layout, and the value of each variable and constant. Raises ValueError with the reason."""
    if not content.startswith(MAGIC):
        raise ValueError("it does not start with 'KAN' and the byte 1, as the files of kann_save do")
    # Nothing marks the writer's byte order, but a plausible node count is small in only one of the two.
    little, big = (int.from_bytes(content[4:8], order) for order in ("little", "big"))
    cursor = _Cursor(content, ">" if little > len(content) > big else "<")
    (count,) = cursor.fields("i")
    if not 0 < count <= MOST_NODES:
        raise ValueError(f"it claims {count} nodes, and the limit is {MOST_NODES:,}")
    records: list[Record] = []
    for number in range(count):
        try:
            records.append(_read_record(cursor, number))
        except ValueError as error:
            raise ValueError(f"node {number}: {error}") from None
    layout = Layout(tuple(records), content[: cursor.offset], b"", cursor.byte_order)
    values = {}
    for number in layout.stored():
        shape = records[number].shape
        try:
            values[number] = cursor.array("f4", math.prod(shape)).astype(np.float32).reshape(shape)
        except ValueError as error:
            raise ValueError(f"the values of node {number} are cut short: {error}") from None
    return Layout(layout.records, layout.head, content[cursor.offset :], cursor.byte_order), values
