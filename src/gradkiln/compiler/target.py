"""What the compiler needs to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradkiln.compiler.tuning import TUNING, Tuning
from gradkiln.core.dtypes import DType


@dataclass(frozen=True)
class Target:
    vector_bytes: int = 16
    registers: int = 16
    threads: int = 1
    is_gpu: bool = False  # It reads any strides, and shares out a kernel's points itself.
    has_python: bool = True  # Exported code cannot call back.
    tuning: Tuning = TUNING
    # These are typical of today's cores, not measured, so that one kind of processor gives one program.
    line_bytes: int = 64
    page_bytes: int = 4096  # Also the distance at which lines share a set of the first-level cache.
    first_cache_bytes: int = 1 << 15
    second_cache_bytes: int = 1 << 19
    ports: int = 2  # The multiply-adds, and the loads, that issue in a cycle.
    latency: float = 4.15  # The cycles for which a sum waits for its last term.

    @property
    def loads_whole_lines(self) -> bool:
        return self.vector_bytes == self.line_bytes

    @property
    def spare_registers(self) -> int:
        """Those left for a tile beside one operand. Narrow vectors may lack a multiply-add, and need one more."""
        return self.registers - 1 - (self.vector_bytes < 32)

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // dtype.itemsize)

    def fitted(self, count: int, dtype: DType) -> Target:
        """The target for rows of `count` elements: the widest vectors have a half, for rows that do not fill them."""
        return replace(self, vector_bytes=32) if self.loads_whole_lines and count < self.lanes(dtype) else self
