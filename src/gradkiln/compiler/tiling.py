"""Fitting a product to the registers and caches."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from gradkiln.compiler.axes import remap
from gradkiln.compiler.cost import total_cycles
from gradkiln.compiler.program import Buffer, Parallel, Product, Statement, Tiling, walk
from gradkiln.compiler.target import Target
from gradkiln.core.dtypes import DType

_BLOCK_DEPTH = 272
"""The most terms added in one pass, so that a panel stays in the first-level cache. It sets the order of the additions,
so it must not depend on the tile, which depends on the threads."""


def _step_cycles(rows: int, vectors: int) -> float:
    """Two multiply-adds and two loads issue per cycle, and each sum waits four cycles for its last term."""
    return max(rows * vectors / 2, (rows + vectors) / 2, 4.15) + 0.15


def panels(total: int, most: int) -> list[int]:
    """`total` vectors in groups of at most `most`, as even as can be, the larger last."""
    count = -(-total // most)
    return [total // count + (index >= count - total % count) for index in range(count)]


@functools.lru_cache(maxsize=4096)
def register_tile(rows: int, vectors: int, target: Target) -> tuple[float, int, int]:
    """Cycles per term for a whole result of `rows` × `vectors`, and the tile's rows and vectors that achieve them."""
    choices = []
    for width in range(min(vectors, 2), min(vectors, 4) + 1):
        count = -(-vectors // width)
        widths = {vectors // count: count - vectors % count, vectors // count + 1: vectors % count}
        for height in range(1, min(rows, 12) + 1):
            if height * width + width + 2 <= target.registers:  # The sums, a row of vectors, a scalar and one spare.
                heights = {height: rows // height, rows % height: int(rows % height > 0)}
                cycles = sum(_step_cycles(a, b) * m * n for a, m in heights.items() for b, n in widths.items())
                # Each other shape is more code to compile, and a narrow panel uses less of the cache.
                shapes = sum(map(bool, heights.values())) * sum(map(bool, widths.values()))
                straddles = count > 1 and width * target.vector_bytes % 64 > 0
                choices.append((cycles * (1 + 0.004 * shapes + 0.002 * width + 0.04 * straddles), height, width))
    return min(choices)


def is_crowded(stride: int, count: int, dtype: DType) -> bool:
    """Whether rows lie such a power of two apart that they compete for a few sets of the first-level cache."""
    apart = math.gcd(stride * dtype.itemsize, 4096)
    return stride != 0 and apart >= 256 and apart * count > 1 << 14


def vector_axis(product: Product) -> int:
    axes = [axis for axis, strides in enumerate(zip(product.left.strides, product.right.strides)) if strides == (0, 1)]
    return max(axes, key=product.sizes.__getitem__, default=-1)  # A target that does not pack may have none.


def tile_products(block: Sequence[Statement], target: Target) -> None:
    threaded = {inner for statement in walk(block) if isinstance(statement, Parallel) for inner in walk([statement])}
    costs = dict(total_cycles(block))
    products = [kernel for kernel in costs if isinstance(kernel, Product)]
    usual = sum(map(costs.__getitem__, products)) / max(len(products), 1)
    for product in products:
        _tile(product, target, product in threaded, unrolls=costs[product] > usual / 8)


def stores_directly(product: Product) -> bool:
    """Whether there is no epilogue, so that sums can go straight to their place."""
    store = product.stores[0]
    return len(product.expressions) == len(product.stores) == 1 and store.access.strides[-1] == 1


def _tile(product: Product, target: Target, threaded: bool, *, unrolls: bool) -> None:
    dtype = product.left.buffer.dtype
    lanes = target.lanes(dtype)
    columns = vector_axis(product)
    vectors = -(-product.sizes[columns] // lanes)
    others = [axis for axis in range(len(product.sizes)) if axis != columns]

    def row_cost(axis: int) -> tuple[float, int]:
        return round(register_tile(product.sizes[axis], vectors, target)[0] / product.sizes[axis] / vectors, 1), -axis

    rows = min((axis for axis in others if product.right.strides[axis] == 0), key=row_cost, default=None)
    axes = [(axis, product.sizes[axis], 1) for axis in others if axis != rows]
    remap(
        product,
        [
            *axes,
            (columns, 1, 0) if rows is None else (rows, product.sizes[rows], 1),
            (columns, product.sizes[columns], 1),
        ],
    )

    row_count, outer = product.sizes[-2], product.depth[0]
    _, height, width = register_tile(row_count, vectors, target)
    inner_length = product.length // outer.size
    passes = -(-outer.size // max(1, _BLOCK_DEPTH // inner_length))
    block_depth = -(-outer.size // passes)
    panel_terms = block_depth * inner_length
    crowded = is_crowded(product.depth[-1].right, panel_terms, dtype)
    packs = crowded and len(product.depth) == 1 and row_count >= 8 * height
    large = product.length * vectors * target.vector_bytes > 1 << 15
    most_rows = (44 if packs else 20 if passes > 1 else 8) * height if large else 4 * height
    block_rows = height * -(-row_count // (height * -(-row_count // most_rows)))
    block_vectors = min(vectors, (32 if passes > 1 else 16) // width * width)
    if stores_directly(product) and (passes == 1 or packs):
        block_vectors = vectors
    product.tiling = Tiling(height, width, block_rows, block_vectors, block_depth, packs, unrolls)
    size = scratch_sums(product, lanes) + packs * panel_terms * width * lanes
    product.scratch = Buffer("temporary", dtype, size, private=threaded) if size else None


def scratch_sums(product: Product, lanes: int) -> int:
    """How many elements of the scratch buffer hold a block of sums."""
    assert product.tiling is not None
    return 0 if stores_directly(product) else product.tiling.block_rows * scratch_stride(product, lanes)


def scratch_stride(product: Product, lanes: int) -> int:
    """The distance between rows of sums: never a large power of two."""
    assert product.tiling is not None
    vectors = product.tiling.block_vectors
    return (vectors + 2 * (vectors % 16 == 0)) * lanes
