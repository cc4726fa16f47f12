"""Fetching what a long loop's next step needs from memory, while this step's products do their arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradkiln.compiler.cost import cycles
from gradkiln.compiler.program import Access, Errands, Kernel, Loop, Product, Program, walk
from gradkiln.compiler.target import Target

_CACHED_BYTES = 1 << 21
"""A loop that goes through no more than this finds most of it in a cache."""
_SHORTEST_BYTES = 256
_BYTES_PER_CYCLE = 4
"""What memory delivers to one core. Asking for more would hold the product up."""
_MOST_SPANS = 12
_MOST_TURNS = 64


class _Span(NamedTuple):
    start: Access
    size: int  # In bytes.


def fetch_ahead(program: Program) -> None:
    for loop in walk(program.statements):
        if isinstance(loop, Loop):
            _share_out(loop, program.target)


def _share_out(loop: Loop, target: Target) -> None:
    products = [part for part in loop.body if isinstance(part, Product) and part.tiling and len(part.depth) == 1]
    spans = sorted(_next_spans(loop), key=lambda span: -span.size) if products else []
    if loop.counter.count * sum(span.size for span in spans) <= _CACHED_BYTES:
        return
    room = {product: _BYTES_PER_CYCLE * cycles(product) for product in products}
    shares: dict[Product, list[_Span]] = {}
    for span in spans:
        product = max(room, key=room.__getitem__)
        if span.size <= room[product] and len(shares.setdefault(product, [])) < _MOST_SPANS:
            shares[product].append(span)
            room[product] -= span.size
    for product, share in shares.items():
        product.errands = _errands(product, share, target)


def _next_spans(loop: Loop) -> Iterator[_Span]:
    """The unbroken parts of arrays that the next step goes through, other than as the operands of products."""
    touched: dict[object, list[tuple[Access, Kernel]]] = {}
    for kernel in loop.body:
        if isinstance(kernel, Kernel):
            stored = [store.access for store in kernel.stores if not store.indices]
            for access in dict.fromkeys(kernel.direct_loads() + stored):
                touched.setdefault((access.buffer, access.steps), []).append((access, kernel))
    for uses in touched.values():
        buffer, _, _, steps = uses[0][0]
        step = dict(steps).get(loop.counter)
        if not step or buffer.kind == "iota":
            continue
        ends = [
            access.offset + sum(extreme((size - 1) * stride, 0) for size, stride in zip(kernel.sizes, access.strides))
            for access, kernel in uses
            for extreme in (min, max)
        ]
        length = max(ends) - min(ends) + 1
        is_unbroken = length <= min(2 * abs(step), sum(kernel.points for _, kernel in uses))
        if is_unbroken and length * buffer.dtype.itemsize >= _SHORTEST_BYTES:
            yield _Span(Access(buffer, min(ends) + step, (), steps), length * buffer.dtype.itemsize)


def _errands(product: Product, spans: list[_Span], target: Target) -> Errands:
    """Cut the spans into pieces of one size, as small as the product's tiles can get through."""
    assert product.tiling is not None
    (height, vectors), dtype = product.tiling.tile, product.left.buffer.dtype
    results = height * vectors * target.fitted(product.sizes[-1], dtype).lanes(dtype)
    passes = -(-product.length // product.tiling.block_depth)
    tiles = min(max(product.points // results, 1) * passes, _MOST_TURNS)
    at_once, size = -(-2 * len(spans) // tiles), _SHORTEST_BYTES
    while sum(-(-span.size // size) for span in spans) > tiles * at_once:
        size *= 2
    pieces = [
        start._replace(offset=start.offset + skipped // start.buffer.dtype.itemsize)
        for start, length in spans
        for skipped in range(0, length, size)
    ]
    return Errands((*pieces, *[pieces[-1]] * (-len(pieces) % at_once)), size, at_once)
