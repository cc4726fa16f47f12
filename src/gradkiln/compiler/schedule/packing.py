"""The smallest arena that a few orders of placing give, where memory matters more than the cache does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from gradkiln.compiler.ir.statements import Buffer
from gradkiln.core.memory import ALIGNMENT

Spans = Mapping[Buffer, Sequence[int]]
"""The first and the last moment of each buffer's life."""


def _size(buffer: Buffer) -> int:
    return -(-max(1, buffer.bytes) // ALIGNMENT) * ALIGNMENT


def _offsets(order: Iterable[Buffer], spans: Spans, ceiling: int = 0) -> dict[Buffer, int]:
    """First fit. What cannot start at 0 goes just under the `ceiling` if it can, so a chain takes turns at the ends."""
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        (birth, death), size, offset = spans[buffer], _size(buffer), 0
        met = [other for other in offsets if spans[other][0] <= death and birth <= spans[other][1]]
        taken = sorted((offsets[other], offsets[other] + _size(other)) for other in met)
        for start, end in taken:
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[buffer] = ceiling - size if offset and max(end for _, end in taken) <= ceiling - size else offset
    return offsets


def pack_tightly(spans: Spans, found: int) -> int:
    """Move the buffers if they fit in fewer bytes than the `found` ones that they take now. Returns the bytes."""
    by_birth = sorted(spans, key=lambda buffer: spans[buffer][0])
    births = {birth for birth, _ in spans.values()}
    least = max(
        (sum(_size(own) for own in spans if spans[own][0] <= now <= spans[own][1]) for now in births), default=0
    )
    for order, ceiling in ((by_birth, least), (sorted(by_birth, key=_size, reverse=True), 0)):
        if found > least:
            offsets = _offsets(order, spans, ceiling)
            if (total := max(offset + _size(buffer) for buffer, offset in offsets.items())) < found:
                found = total
                for buffer, offset in offsets.items():
                    buffer.offset = offset
    return found
