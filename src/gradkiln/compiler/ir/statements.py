"""What a program is made of: kernels, products, loops and branches over buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from gradkiln.compiler.ir.counts import Count
from gradkiln.core.context import Source
from gradkiln.core.dtypes import DType
from gradkiln.core.node import Node
from gradkiln.core.primitive import Primitive, Routine


@dataclass(eq=False)
class Buffer:
    """A flat array. An "iota" has no memory: each element is its own position."""

    kind: Literal["slot", "constant", "temporary", "iota"]
    dtype: DType
    size: int
    slot: int = -1  # Of a slot: its place in the caller's table.
    value: np.ndarray = field(default_factory=lambda: np.empty(0))  # Of a constant: its elements.
    origin: Hashable = None  # Of a constant that other values may replace, and that so never becomes a literal.
    offset: int = 0  # Of a temporary: where it lies in the arena, in bytes.
    private: bool = False  # Each thread has its own, and `offset` is within that thread's part of the arena.
    is_state: bool = False  # Of a slot: it outlives the call, so it is not written while the call can still fail.
    write_once: bool = False  # Its writers touch different elements, so their order does not matter.
    alias: Access | None = None  # The place in another buffer that this one really is. Fusion resolves it.

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(eq=False)
class LoopIndex:
    """The running number of a loop's iteration or of a parallel task."""

    count: int


class Access(NamedTuple):
    """The element at offset + Σ position·stride + Σ counter·step of a buffer."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    steps: tuple[tuple[LoopIndex, int], ...] = ()


Axes = tuple[tuple[int, int], ...]
"""A (size, stride) for each."""


class Touch(NamedTuple):
    """The elements that one run of a statement reaches through an access."""

    access: Access
    axes: Axes
    is_indirect: bool = False  # The data choose some of them.


class Limit(NamedTuple):
    """A kernel may skip the points whose `position`, in an iota, is `end` or more: they change nothing that is used.

    It must skip them if the limit `is_exact`, since their terms of a total were never computed.
    """

    position: Access
    end: Count
    is_exact: bool = False

    @property
    def axis(self) -> int:
        """The one whose loop ends early."""
        return self.position.strides.index(max(self.position.strides))


@dataclass(frozen=True)
class Intrinsic:
    """Part of an elementwise primitive on floats. It stands in an expression as a primitive would."""

    name: str
    template: str
    cost: int

    @property
    def code(self) -> dict[str, str]:
        return {"f": self.template}

    def __str__(self) -> str:
        return self.name


class Check(NamedTuple):
    """How an expression can fail."""

    failure: int  # Its number in the program.
    size: int = 0  # An index must be below this.
    wraps: bool = False  # Whether a negative index counts from the end.


StoreMode = Literal["set", "add", "sum", "max", "min"]
Operation = Primitive | Intrinsic | Literal["literal", "load", "same", "product", "checked_index", "require"]


@dataclass(eq=False, slots=True)
class Expression:
    """One scalar per point of a kernel. "same" is its operand, and "product" the sum that a `Product` forms."""

    operation: Operation
    dtype: DType
    operands: tuple[Expression, ...] = ()
    access: Access | None = None  # Of a "load".
    indexed: Axes = ()  # Of a "load": the axes along which its operands move the access on.
    value: np.generic | None = None  # Of a "literal".
    check: Check | None = None  # Of a "checked_index" or a "require".
    parameter: str = ""  # Of a "literal" that its kernel's function takes as an argument: the name.

    @property
    def cost(self) -> int:
        """Roughly how many additions it is worth."""
        return 1 if isinstance(self.operation, str) else self.operation.cost


@dataclass(eq=False, slots=True)
class Store:
    """Writes a value ("set"), adds it to what is there ("add"), or reduces it ("sum", "max", "min")."""

    access: Access
    value: Expression
    mode: StoreMode = "set"
    indices: tuple[Expression, ...] = ()
    indexed: Axes = ()  # The axes along which `indices` move the access on.

    @property
    def reduces(self) -> bool:
        return self.mode in ("sum", "max", "min")


class Statement:
    source: Source | None = None

    def reads(self) -> list[Access]:
        return []

    def writes(self) -> list[Access]:
        return []

    def touches(self) -> list[Touch]:
        """One for each of `reads`, then one for each of `writes`."""
        return [Touch(access, ()) for access in self.reads() + self.writes()]

    def blocks(self) -> list[list[Statement]]:
        return []

    def rewrite_accesses(self, function: Callable[[Access], Access]) -> None:
        """Replace this statement's own accesses, not those of its blocks."""

    @property
    def fallible(self) -> bool:
        return any(statement.fallible for block in self.blocks() for statement in block)


@dataclass(eq=False)
class Kernel(Statement):
    """Evaluates its expressions, in order, at every point of `sizes`, and stores some. The last axis is innermost.

    Points are independent, apart from reductions over the `reduced` axes, unless the kernel is `ordered`.
    """

    sizes: tuple[int, ...]
    reduced: tuple[bool, ...]
    expressions: list[Expression]
    stores: list[Store]
    ordered: bool = False
    source: Source | None = None
    is_cold: bool = False  # Too small a part of the program to be worth compiling for vectors.
    limits: tuple[Limit, ...] = ()
    is_lazy: bool = False  # It could run much earlier, but its result would then take up memory for longer.

    def counts(self) -> list[Count]:
        return [limit.end for limit in self.limits]

    def _limit_reads(self) -> list[Access]:
        still = (0,) * len(self.sizes)
        variables = [variable.access._replace(strides=still) for count in self.counts() for variable in count.variables]
        return [limit.position for limit in self.limits] + variables

    def loads(self) -> list[Expression]:
        return [expression for expression in self.expressions if expression.access is not None]

    def direct_loads(self) -> list[Access]:
        """The loads whose place depends on no data."""
        return [item.access for item in self.expressions if item.access is not None and not item.operands]

    def reads(self) -> list[Access]:
        loaded = [expression.access for expression in self.expressions if expression.access is not None]
        return loaded + [store.access for store in self.stores if store.mode == "add"] + self._limit_reads()

    def writes(self) -> list[Access]:
        return [store.access for store in self.stores]

    def touches(self) -> list[Touch]:
        parts = [(item.access, item.indexed) for item in self.expressions if item.access is not None]
        parts += [(store.access, store.indexed) for store in self.stores if store.mode == "add"]
        parts += [(access, ()) for access in self._limit_reads()]
        parts += [(store.access, store.indexed) for store in self.stores]
        return [Touch(access, (*zip(self.sizes, access.strides), *indexed), bool(indexed)) for access, indexed in parts]

    def rewrite_accesses(self, function: Callable[[Access], Access]) -> None:
        for item in self.expressions:
            item.access = item.access and function(item.access)
        for store in self.stores:
            store.access = function(store.access)
        self.limits = tuple(limit._replace(position=function(limit.position)) for limit in self.limits)

    @property
    def fallible(self) -> bool:
        return any(expression.check is not None for expression in self.expressions)

    @property
    def points(self) -> int:
        return math.prod(self.sizes)

    def copy(self) -> Kernel:
        twins: dict[Expression, Expression] = {}
        for old in self.expressions:
            operands = tuple(map(twins.__getitem__, old.operands))
            twins[old] = Expression(old.operation, old.dtype, operands, old.access, old.indexed, old.value, old.check)
        stores = [
            replace(store, value=twins[store.value], indices=tuple(map(twins.__getitem__, store.indices)))
            for store in self.stores
        ]
        return replace(self, expressions=list(twins.values()), stores=stores)


class ReductionAxis(NamedTuple):
    """An axis that a product sums over."""

    size: int
    left: int
    right: int


class Tile(NamedTuple):
    """The sums that registers hold at once."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class Tiling:
    """How a product is cut up: into panels one tile wide, and blocks of results that are finished at a time."""

    tile: Tile
    last: Tile  # That of the last panel, which takes the odd vectors.
    block_rows: int
    block_vectors: int
    block_depth: int  # Along the outermost summed axis.
    by_tile: bool  # Whether the epilogue follows each tile instead of each block.
    packs: bool  # Whether each panel of the right operand is copied before use.
    prefetches: bool  # Whether a panel leaves the first-level cache between tiles, and each vector is a line to await.
    unrolls: bool  # Whether it takes enough of the program's time to be worth longer code.


@dataclass(eq=False, kw_only=True)
class Product(Kernel):
    """A kernel whose "product" expression is Σ left·right over `depth`; its other expressions are the epilogue.

    Once tiled, the last axis has stride 1 in `right` and 0 in `left`, and the one before it has stride 0 in `right`.
    """

    left: Access
    right: Access
    depth: tuple[ReductionAxis, ...]
    block_terms: int  # The most terms that are added before their sum joins the total.
    tiling: Tiling | DotTiling | None = None
    scratch: Buffer | None = None  # Holds a block of sums, then a packed panel.
    term_counts: tuple[Count | None, ...] = ()  # If any: for each summed axis, where it must end.

    def counts(self) -> list[Count]:
        return [*super().counts(), *filter(None, self.term_counts)]

    def reads(self) -> list[Access]:
        return [self.left, self.right, *super().reads()]

    def touches(self) -> list[Touch]:
        left = (*zip(self.sizes, self.left.strides), *[(axis.size, axis.left) for axis in self.depth])
        right = (*zip(self.sizes, self.right.strides), *[(axis.size, axis.right) for axis in self.depth])
        return [Touch(self.left, left), Touch(self.right, right), *super().touches()]

    def rewrite_accesses(self, function: Callable[[Access], Access]) -> None:
        self.left, self.right = function(self.left), function(self.right)
        super().rewrite_accesses(function)

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.depth)


class DotTiling(NamedTuple):
    """The sums that registers hold at once, and those that are finished at a time."""

    height: int
    width: int
    block_rows: int
    block_columns: int
    prefetches: bool  # Whether the right operand is too large to be found in the cache.
    unrolled: int  # The vectors of terms that one iteration of a tile's loop takes.

    @property
    def stride(self) -> int:
        """Between the rows of a block in the scratch buffer. Before each is room for a tile that has moved back."""
        return -(-(self.block_columns + self.width) // 16) * 16

    @property
    def margin(self) -> int:
        """The same room before the first row."""
        return self.height * self.stride


@dataclass(eq=False)
class Dots(Product):
    """A product with one summed axis, which has stride 1 in both operands and fills its vectors.

    Once tiled, the last axis has stride 0 in `left`, and the one before it has stride 0 in `right`.
    """


@dataclass(eq=False)
class Call(Statement):
    """The primitive of `node` on contiguous arrays: a native routine, or without one a call back to Python."""

    node: Node
    inputs: list[Access]
    outputs: list[Access]
    routine: Routine | None

    def __post_init__(self) -> None:
        self.source = self.node.source

    def reads(self) -> list[Access]:
        return self.inputs

    def writes(self) -> list[Access]:
        return self.outputs

    def touches(self) -> list[Touch]:
        node, routine = self.node, self.routine
        types = [operand.type for operand in node.inputs] + (list(node.shape) if node.primitive.many else [node.type])
        sizes = [math.prod(shape) for shape, _ in types]
        axes: list[Axes] = [((size, 1),) for size in sizes]
        if routine is not None and node.primitive.routine is not None:  # A task has only some of the items.
            items = node.primitive.routine(*node.inputs, **node.params).items
            for place, (size, step) in enumerate(zip(sizes, routine.steps)):
                if period := items * step:
                    axes[place] = (size // period, period), (routine.items * step, 1)
            axes += [((routine.workspace_size, 1),)] * bool(routine.workspace)
        return list(map(Touch, self.inputs + self.outputs, axes))

    def rewrite_accesses(self, function: Callable[[Access], Access]) -> None:
        self.inputs, self.outputs = list(map(function, self.inputs)), list(map(function, self.outputs))

    @property
    def fallible(self) -> bool:
        return self.routine is None


@dataclass(eq=False)
class Control(Statement):
    """A statement that a scalar in memory may steer."""

    selector: Access | None

    def reads(self) -> list[Access]:
        return [] if self.selector is None else [self.selector]

    def rewrite_accesses(self, function: Callable[[Access], Access]) -> None:
        self.selector = self.selector and function(self.selector)


class Idling(NamedTuple):
    """An iteration whose flag is false changes no carry and cannot fail. It writes zeros to the `blank` stacks."""

    flags: Access
    is_reversed: bool
    stacks: tuple[Buffer, ...]
    blank: tuple[Buffer, ...]


@dataclass(eq=False)
class Loop(Control):
    """Runs `body` for each value of `counter`, upwards; or with a `selector`, for as long as that is true."""

    counter: LoopIndex
    body: list[Statement]
    poll_every: int = 0  # If not zero, looks for Ctrl-C after this many iterations, a power of two.
    source: Source | None = None
    idling: Idling | None = None
    is_independent: bool = False  # No iteration needs another, so they may run in any order.
    count: Count | None = None  # Only so many iterations are needed: the first, or the last if it `is_reversed`.

    def reads(self) -> list[Access]:
        return super().reads() + [variable.access for variable in (self.count.variables if self.count else ())]

    def blocks(self) -> list[list[Statement]]:
        return [self.body]

    @property
    def fallible(self) -> bool:
        return self.poll_every > 0 or super().fallible


@dataclass(eq=False)
class Branch(Control):
    """Runs the body that the selector, clamped, picks. Without a selector there is just one."""

    bodies: list[list[Statement]]
    source: Source | None = None

    def blocks(self) -> list[list[Statement]]:
        return self.bodies


@dataclass(eq=False)
class Parallel(Statement):
    """Runs `body` once for each value of `counter`, in any order or at once, and `rest` as one more such task."""

    counter: LoopIndex
    body: list[Statement]
    rest: list[Statement]
    setup: list[Statement] = field(default_factory=list)  # What each thread runs before its first task.

    def blocks(self) -> list[list[Statement]]:
        return [self.body, self.rest, self.setup]


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    for statement in block:
        yield statement
        for inner in statement.blocks():
            yield from walk(inner)


def buffers_of(statement: Statement) -> list[Buffer]:
    """The buffers that a statement itself touches."""
    buffers = [access.buffer for access in statement.reads() + statement.writes()]
    return [*buffers, statement.scratch] if isinstance(statement, Product) and statement.scratch else buffers


def all_buffers(block: Sequence[Statement]) -> list[Buffer]:
    return list(dict.fromkeys(buffer for statement in walk(block) for buffer in buffers_of(statement)))


def all_blocks(block: list[Statement]) -> list[list[Statement]]:
    """The block, and every one inside it."""
    return [block, *[inner for statement in walk(block) for inner in statement.blocks()]]


def resolved(access: Access) -> Access:
    """The same elements, in the buffer that really holds them."""
    while (alias := access.buffer.alias) is not None:
        access = Access(alias.buffer, access.offset + alias.offset, access.strides, alias.steps + access.steps)
    return access
