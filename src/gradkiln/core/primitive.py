"""The record that defines an operation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Rule = Callable[..., Any]

PRIMITIVES: dict[str, Primitive] = {}

# For `Primitive.linear_in`.
ALL_OPERANDS, FIRST_OPERAND, SECOND_OPERAND = slice(None), slice(1), slice(1, 2)


class Routine(NamedTuple):
    """Hand-written C that takes contiguous inputs and outputs, then `items` and `integers`.

    Its items, such as rows or matrices, are independent, so threads may take some each.
    """

    name: str
    items: int
    integers: tuple[int, ...]
    steps: tuple[int, ...] = ()  # From one item to the next in each array. By default, an equal part of it.
    cycles: float = 0  # For one item, roughly. By default, in proportion to its results.
    grain: int = 1  # Shares of a multiple of this many items give the same bits as the whole.
    workspace: int = 0  # Doubles for each item, in whole grains. They are passed after the outputs.
    optional: tuple[int, ...] = ()  # Results that it can leave out. One more integer then says if any of them is used.
    is_inline: bool = False  # It is compiled anew for each set of `integers`, which are then constants.
    has_table: bool = False  # The `integers` are many, and are passed as one array of int32.
    prefers_host: bool = False  # `evaluate` is faster, so the routine serves only where there is no Python.

    @property
    def workspace_size(self) -> int:
        return -(-self.items // self.grain) * self.grain * self.workspace


@dataclass(eq=False, repr=False, slots=True)
class Primitive:
    """Everything that the library knows about one operation. Rules are written on nodes.

    A primitive with `many` results has a list wherever another has one type, array, node or (co)tangent.
    A derivative of None is zero. A primitive with no derivative rule has a derivative of zero.
    """

    name: str
    infer: Rule
    """(*inputs, **params) -> (shape, dtype). Raises the user's error for bad operands."""
    evaluate: Rule
    """(*arrays, **params) -> array. Never writes to its operands, and may return a view of one."""
    prepare: Rule | None = None
    """(node) -> `evaluate` as a function of the arrays alone, for a loop that calls it often."""

    vjp: Rule | None = None
    """(node, cotangent, position) -> that input's cotangent. With `many`: (node, cotangents, needed) -> one each."""
    jvp: Rule | None = None
    """(node, tangents) -> tangent."""
    partials: tuple[Rule | None, ...] | None = None
    """Elementwise, per operand: (tangent, result, *inputs) -> tangent times the partial. Serves both modes."""
    masks: tuple[Rule | None, ...] | None = None
    """Elementwise, per operand: (*inputs) -> where that operand is selected at all."""
    linear_in: tuple[slice, ...] = ()
    """Groups of operands. The result is linear in each group while all other operands are fixed."""
    batch: Rule | None = None
    """(inputs, batched, size, **params) -> node, batched on axis 0 as the flagged inputs are. None loops.
    With `many`: -> (nodes, which of them are batched)."""

    code: Mapping[str, str] | None = None
    """Elementwise: a C expression in {0}, {1}... for each group of operand kinds, as in {"f": ..., "iu": ...}.
    {t} is f32, i64 and so on; {T} the C type; {U} an unsigned type at least as wide; {f} libm's suffix."""
    cost: int = 1
    """Elementwise: roughly how many additions one element is worth."""
    decompose: Rule | None = None
    """(*inputs, **params) -> the same result from other primitives, which is what gets compiled."""
    routine: Rule | None = None
    """(*inputs, **params) -> the `Routine` that computes it.
    With neither code, decomposition nor routine, compiled code calls `evaluate` on the host."""

    many: bool = False
    fills: bool = False
    """What a loop calls makes a new array or fills `out=`, as a ufunc does. If elementwise, that may be an operand."""
    rearranges: bool = False
    """Linear, and each element of the one input appears exactly once in the result."""
    asks_walk: bool = False
    """With `many`: `vjp` takes the `Walk` as well, to see which parts of the results are used."""
    passes_masks: bool = False
    """With `many`: `vjp` takes and gives `Masked` cotangents too."""
    effectful: bool = False
    """Runs in program order even if no result is used."""
    fallible: bool = False
    """May raise because of its operands' values."""

    def __post_init__(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise ValueError(f"an operation named {self.name!r} exists already; choose another name")

    @property
    def differentiable(self) -> bool:
        return self.vjp is not None or self.partials is not None

    def __repr__(self) -> str:
        return self.name
