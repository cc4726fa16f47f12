"""A tiled product: blocks of results, panels of the right operand, and tiles of sums that stay in registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln.backends.c.loops import along_row, index_type, nest, positions
from gradkiln.backends.c.syntax import TYPES, Point, Pointer, affine, braces, vector_for
from gradkiln.compiler.program import Access, Product
from gradkiln.compiler.target import ALIGNMENT, Target
from gradkiln.compiler.tiling import scratch_stride, scratch_sums, stores_directly

Define = Callable[[str, str, list[str]], str]
"""(kind, parameters, body) -> the name of a function with them, which is defined only once."""

_GROUPS = (4, 5, 3, 2)
"""By how many terms a tile's loop may be unrolled, best first."""
_LONG_STEP = 16
"""With so many multiply-adds for each term, unrolling only gives the C compiler more to do."""
_TERMS_AHEAD = 8


def _is_far(access: Access) -> bool:
    return access.buffer.kind != "iota" and access.buffer.size * access.buffer.dtype.itemsize >= 1 << 15


class ProductWriter:
    def __init__(self, product: Product, pointer: Pointer, define: Define, target: Target) -> None:
        assert product.tiling is not None
        self.product, self.tiling, self.pointer, self.define = product, product.tiling, pointer, define
        self.target, dtype = target, product.left.buffer.dtype
        self.index, self.itemsize = index_type(product), dtype.itemsize
        self.rows, self.columns = product.sizes[-2:]
        self.type, (self.suffix, self.lanes) = TYPES[dtype], vector_for(self.columns, dtype, target)
        self.direct = stores_directly(product)
        self.sum_stride = product.stores[0].access.strides[-2] if self.direct else scratch_stride(product, self.lanes)
        # The epilogue's arrays that are too large for the first-level cache are fetched while the sums are formed.
        streams = dict.fromkeys(
            [load.access for load in product.loads() if load.access and not load.operands] + product.writes()
        )
        self.streams = [
            access for access in streams if access.strides[-1] == 1 and access.strides[-2] and _is_far(access)
        ][:4]
        self.blocked = self.tiling.block_depth < product.depth[0].size

    def lines(self) -> list[str]:
        tiling = self.tiling
        usual = (-(-self.columns // self.lanes) - tiling.last.vectors) // tiling.tile.vectors
        widths = [tiling.tile.vectors * self.lanes] * usual
        widths.append(self.columns - sum(widths))
        per_block = (
            len(widths)
            if tiling.block_vectors * self.lanes >= self.columns
            else tiling.block_vectors // tiling.tile.vectors
        )
        blocks = [tuple(widths[start : start + per_block]) for start in range(0, len(widths), per_block)]
        count = f"{self.rows} - row < {tiling.block_rows} ? (int)({self.rows} - row) : {tiling.block_rows}"
        body = [f"const int rows = {count if self.rows % tiling.block_rows else tiling.block_rows};"]
        body += self._runs("column", blocks, sum, self._block)
        lines = braces(f"for ({self.index} row = 0; row < {self.rows}; row += {tiling.block_rows})", body)
        return nest(self.product, range(len(self.product.sizes) - 2), lines)

    def _runs(
        self, variable: str, items: Sequence[Any], width: Callable[[Any], int], lines_for: Callable[[Any], list[str]]
    ) -> list[str]:
        """A loop for each run of equal items, with `variable` at the column where each starts."""
        lines, start = [], 0
        for item, run in itertools.groupby(items):
            end = start + width(item) * len(list(run))
            lines += braces(
                f"for ({self.index} {variable} = {start}; {variable} < {end}; {variable} += {width(item)})",
                lines_for(item),
            )
            start = end
        return lines

    def _start(self, access: Access, *terms: tuple[str, int]) -> str:
        base, offset = self.pointer(access)
        names = [*positions(self.product)[:-2], "row", "column"]
        return f"{base} + {affine(offset, [*zip(names, access.strides), *terms])}"

    def _block(self, widths: tuple[int, ...]) -> list[str]:
        product, size, step = self.product, self.product.depth[0].size, self.tiling.block_depth
        lines = self._runs("panel", widths, int, self._panel)
        if self.blocked:
            terms = f"const int terms = {size} - term < {step} ? (int)({size} - term) : {step};"
            lines = braces(f"for ({self.index} term = 0; term < {size}; term += {step})", [terms, *lines])
        if self.direct:
            return lines

        def point_at(place: str) -> Point:
            places = [*positions(product)[:-2], "(row + r)", f"(column + {place})"]
            return Point(product, self.pointer, places, f"scratch[r*{self.sum_stride} + {place}]")

        return lines + braces("for (int r = 0; r < rows; r++)", along_row(product, sum(widths), self.target, point_at))

    def _panel(self, width: int) -> list[str]:
        product, outer = self.product, self.product.depth[0]
        height, vectors = self.tiling.tile if width == self.tiling.tile.vectors * self.lanes else self.tiling.last
        term = "term" if self.blocked else ""
        left, right = (
            self._start(product.left, (term, outer.left)),
            self._start(product.right, (term, outer.right), ("panel", 1)),
        )
        sums = self._start(product.stores[0].access, ("panel", 1)) if self.direct else "scratch + panel"
        lines, right_step = [], outer.right
        if self.tiling.packs:
            packed, right_step = f"scratch + {scratch_sums(product, self.lanes)}", vectors * self.lanes
            copy = [f"gk_vector_{self.suffix} part;"]
            for offset in self._offsets(width):
                copy.append(f"GK_LOAD({self.suffix}, part, {right} + k*{outer.right} + {offset});")
                copy.append(f"GK_STORE({self.suffix}, {packed} + k*{right_step} + {offset}, part);")
            lines += braces(f"for ({self.index} k = 0; k < {'terms' if self.blocked else outer.size}; k++)", copy)
            right = packed
        more = ["terms", "term > 0"] if self.blocked else []
        starts = [(left, product.left.strides[-2]), (right, 0), (sums, self.sum_stride)]
        starts += [(self._start(access, ("panel", 1)), access.strides[-2]) for access in self.streams]
        arguments = [*[start for start, _ in starts], f"rows / {height}", *more]
        lines.append(f"{self._tile(height, width, right_step, self.tiling.unrolls)}({', '.join(arguments)});")
        if rest := self.rows % height:
            arguments = [*[f"{start} + (rows - {rest})*{stride}" for start, stride in starts], "1", *more]
            short = self._tile(rest, width, right_step, self.tiling.unrolls and 8 * rest >= self.rows)
            lines.append(f"if (rows % {height}) {short}({', '.join(arguments)});")
        return lines

    def _offsets(self, width: int) -> list[int]:
        """Where a panel's vectors start. The last of a ragged edge overlaps its neighbour, and repeats its sums."""
        return [min(offset, width - self.lanes) for offset in range(0, width, self.lanes)]

    def _over_terms(self, position: int, step: list[str], unrolled: bool) -> list[str]:
        """The loop along one summed axis. Unrolling it leaves more of the instructions for multiply-adds."""
        counter, size = f"k{position}", self.product.depth[position].size
        blocked = self.blocked and position == 0
        limit = "terms" if blocked else size
        if position == len(self.product.depth) - 1 > 0 and size <= 3:
            return braces(f"GK_UNROLL for (int {counter} = 0; {counter} < {size}; {counter}++)", step)
        common = math.gcd(size, self.tiling.block_depth) if blocked else size
        if not unrolled or size < 8:
            return braces(f"GK_ROLLED for ({self.index} {counter} = 0; {counter} < {limit}; {counter}++)", step)
        group = next((count for count in _GROUPS if common % count == 0), _GROUPS[0])
        inside = braces(
            f"GK_UNROLL for (int j = 0; j < {group}; j++)", [f"const {self.index} {counter} = first + j;", *step]
        )
        lines = braces(f"GK_ROLLED for ({self.index} first = 0; first + {group} <= {limit}; first += {group})", inside)
        if common % group:
            rest = f"{counter} = {limit} / {group} * {group}; {counter} < {limit}; {counter}++"
            lines += braces(f"GK_ROLLED for ({self.index} {rest})", step)
        return lines

    def _tile(self, height: int, width: int, right_step: int, unrolled: bool) -> str:
        """A function that forms `tiles` tiles of sums, one below the other."""
        product, offsets = self.product, self._offsets(width)
        kinds = [self.suffix] * len(offsets)
        # Some processors take two turns over a 512-bit vector, and one over the half that may do for a ragged edge.
        if self.lanes * self.itemsize == 64 and 0 < width % self.lanes <= self.lanes // 2:
            kinds[-1], offsets[-1] = f"half_{self.suffix}", width - self.lanes // 2
        row_stride, inner = product.left.strides[-2], product.depth[1:]
        cells = [(f"sum{row}_{vector}", row, vector) for row in range(height) for vector in range(len(offsets))]
        counters = [f"k{number}" for number in range(len(product.depth))]
        left_terms = list(zip(counters, [axis.left for axis in product.depth]))
        right_terms = list(zip(counters, [right_step, *[axis.right for axis in inner]]))
        step = [
            f"const {self.type} *x = left + {affine(0, left_terms)}, *y = right + {affine(0, right_terms)};",
            *[
                f"gk_vector_{kind} y{vector}; GK_LOAD({kind}, y{vector}, y + {offset}); GK_HOLD(y{vector});"
                for vector, (kind, offset) in enumerate(zip(kinds, offsets))
            ],
            *[
                f"GK_MULTIPLY_ADD({kinds[vector]}, {name}, x[{row * row_stride}], y{vector});"
                for name, row, vector in cells
            ],
        ]
        if self.tiling.prefetches:
            ahead = [(_TERMS_AHEAD * right_step + offset) * self.itemsize for offset in offsets]
            # As an integer, since it may lie past the array's end.
            step += [f"GK_PREFETCH((const void *)((uintptr_t)y + {distance}));" for distance in ahead]
        for position in reversed(range(len(counters))):
            step = self._over_terms(position, step, unrolled and position == len(inner) and len(cells) < _LONG_STEP)
        places = [
            (kinds[vector], name, f"sums + {row * self.sum_stride + offsets[vector]}") for name, row, vector in cells
        ]
        lines = [f"gk_vector_{kind} {name} = GK_ZERO;" for kind, name, _ in places] + step
        if self.blocked:
            lines += braces("if (add)", [f"GK_ADD_FROM({kind}, {name}, {place});" for kind, name, place in places])
        lines += [f"GK_STORE({kind}, {place}, {name});" for kind, name, place in places]
        parameters = [f"const {self.type} *left", f"const {self.type} *right", f"{self.type} *sums"]
        advance = [f"left += {height * row_stride}", f"sums += {height * self.sum_stride}"]
        for number, access in enumerate(self.streams):
            name, stride, line = f"ahead{number}", access.strides[-2], ALIGNMENT // access.buffer.dtype.itemsize
            parameters.append(f"const {TYPES[access.buffer.dtype]} *{name}")
            advance.append(f"{name} += {height * stride}")
            ends = [min(start + line, width) - 1 for start in range(0, width, line)]
            lines[:0] = [f"GK_PREFETCH({name} + {row * stride + end});" for row in range(height) for end in ends]
        parameters += ["int tiles", "int terms", "int add"] if self.blocked else ["int tiles"]
        body = braces("while (tiles--)", [*lines, f"if (tiles) {', '.join(advance)};"])
        return self.define("tile", ", ".join(parameters), body)
