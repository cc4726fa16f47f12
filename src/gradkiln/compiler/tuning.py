"""The compiler's policy, in one record. Facts about the processor are in `Target`.

A field marked "Order" decides in which order terms are added, so changing it changes the last bits of results. No
such choice may depend on the number of threads. Times are in the cycles of `ir.cost`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Tuning:
    # Sums.
    unrolled_terms: int = 4  # Order. A reduction this short becomes elementwise operations.
    sum_block: tuple[int, int] = (256, 4096)  # Order. The terms added in a row, in float32 and in wider types.
    parted_elements: int = 2048  # Order. From this size, a sum over the leading axis is done in parts.
    sum_part_terms: int = 16  # Order. The fewest terms in a part of a sum.
    product_part_terms: int = 64  # Order. The same for a product.
    usual_parts: int = 32  # Order. The most parts of a short sum.
    most_parts: int = 256  # Order. The same for any sum.
    long_part_terms: int = 1024  # Order. Between those counts, a part has this many terms.

    # Products.
    narrowest_product: int = 8  # Order. One side must be this wide to be worth a register tile.
    inputs_are_known: bool = False  # Order. Any matrix may turn out to be packed while compiling.
    longest_product: int = 1 << 14  # Order. The most terms in one product.
    block_terms: tuple[int, int, int] = (272, 136, 112)  # Order. For a term that takes one, two or three cache lines.
    dot_steps: int = 512  # Order. The most terms that one lane of a dot product adds.
    dot_handicap: float = 0  # Order. Added to the cost of a dot product when it is weighed against register tiles.
    triangle_block: int = 64  # Order. The rows of the blocks that triangular solves and factors are cut into.
    triangle_work: int = 1 << 23  # Order. Size × size × right-hand sides from which that repays compiling the products.
    triangle_sides: int = 16  # Order. With fewer right-hand sides, a solve only reads its matrix.
    winograd_costs: tuple[float, float] = (16, 100)  # Order. Multiply-adds to transform a number: signal, filter.
    tile_rows: int = 12
    tile_vectors: int = 4
    tile_worth: float = 0.015  # The share of a program's time that one more tile per product must save.
    block_tiles: tuple[int, int, int, int] = (4, 16, 20, 44)  # Per block: small, large, in K blocks, packed.
    block_vectors: tuple[int, int] = (16, 32)  # The width of a block: usually, and with several K blocks.
    packing_tiles: int = 8  # A panel is worth copying if this many tiles use it.
    left_packing: tuple[int, int] = (512, 64)  # The columns and rows from which an aliasing left operand is copied.
    tile_epilogue_terms: int = 32  # From this many terms, prefetching for a tile's epilogue has time to finish.
    prefetch_streams: int = 4
    dot_tile: int = 4  # The most rows and columns in a tile of dot products.
    dot_block: tuple[int, int] = (128, 64)  # Rows and columns.
    dot_unrolling: int = 32  # From this many iterations, the loop of a tile of dot products is unrolled.

    # Layout and fusion.
    small_array: int = 128  # Below this many elements, neither a transposition nor a fusion gains much.
    patch_share: int = 8  # A write to at most one in this many elements of an array is a patch, and is done in place.
    repeated_bytes: int = 1 << 19  # From this size, cheap functions of a stored array are computed again for each user.
    repeated_cost: int = 12  # The most operations in a row that this takes.
    stencil_elements: int = 1024  # From this size, arithmetic on rolled and padded arrays is done region by region.
    fused_pieces: tuple[int, int] = (12, 16)  # An epilogue may cut a product into this many rows, or these columns.

    # The examples of a `vmap` that loop or branch.
    lane_group: int = 64  # Order. So many go through a loop together.
    fewest_lanes: int = 8  # Order.
    lane_elements: int = 16  # Order. An example with larger arrays fills vectors by itself.

    # Threads.
    worth_threads: int = 15_000  # A program's work for each thread. Whether threads pay is then timed as it runs.
    worth_dividing: int = 150_000  # A block's work where no timing decides: in a loop or branch, or on one thread.
    worth_region: int = 20_000  # The work of a parallel region.
    worth_starting: int = 1_500  # A statement with less runs before a region, as every task may need its result.
    first_axis_margin: float = 1.25  # How much longer a region must be to repay an axis that moves more data.
    enough_tasks: int = 8  # An axis that gives this many is accepted, however many threads there are.
    wanted_tasks: int = 64  # The most that a region aims for. It takes up to twice as many if they divide evenly.
    short_row_bytes: int = 256  # Cores that share rows this short prefetch each other's lines.
    replication_margin: int = 8  # A thread packs its own copy if its work is this many times the copying.
    unshared_bytes: int = 1 << 24  # Up to this much, divided arrays share no memory, which would move between cores.
    poll_cycles: int = 50_000_000  # Between a long loop's looks for Ctrl-C.

    # The time that compiling takes.
    largest_kernel: int = 120  # Operations. C compilers take more than linear time, and registers run out.
    cold_share: float = 0.002  # The share of a program's time that may be lost to kernels left unvectorised.
    stencil_limits: tuple[int, int] = (25, 1500)  # The regions of one stencil, and the cost of all their operations.
    pushed_slices: int = 9  # The most slices that one operation is repeated for.
    layout_lookahead: int = 48  # The users that are asked which layout they would like.
    fusion_candidates: tuple[int, int] = (8, 16)  # The producers and the siblings that a kernel tries to join.
    region_lookahead: int = 400  # Statements.
    arena_lookback: int = 512  # The live arrays between which a gap is looked for.
    saves_memory: bool = False  # Order. Memory comes before speed: nothing is padded, and kernels work in place.
    packed_arena: int = 0  # With at most this many temporaries, a search for the smallest arena repays its time.


TUNING = Tuning()
