"""How the native `eigh`, `qr` and `svd` are called, and from what sizes LAPACK is faster."""

from __future__ import annotations

from gradkiln.core.node import Node
from gradkiln.core.primitive import Routine
from gradkiln.primitives.linalg.matrices import stack_size

_LANES = 16
"""The matrices that are factored side by side. It is two or more vectors, so that one works while another waits."""
_FEWEST_FOR_LANES = 6
_LARGEST_GROUP = 1 << 17
"""In doubles. A workspace for all lanes that is larger leaves the second-level cache."""
_SWEEPS = 6
_MOST_REFLECTING = {1: 1 << 18, _LANES: 1 << 19}
"""For each number of lanes, the multiply-adds of one matrix's reflections beyond which LAPACK is faster."""
_MOST_ROTATED = {1: 20, _LANES: 24}
"""The same for the rows of a matrix that is diagonalised."""


def _routine(
    name: str,
    a: Node,
    integers: tuple[int, ...],
    workspace: int,
    optional: tuple[int, ...],
    reflecting: int,
    rotated: int,
) -> Routine:
    count = stack_size(a)
    # A larger matrix fills vectors better by itself, so more of the lanes must be in use.
    is_long = count >= min(max(_FEWEST_FOR_LANES, min(a.shape[-2:]) // 2), _LANES)
    lanes = _LANES if is_long and workspace * _LANES <= _LARGEST_GROUP else 1
    return Routine(
        name,
        count,
        (*integers, lanes),
        cycles=10 * workspace + (reflecting + 4 * _SWEEPS * rotated**3) / lanes**0.5,
        grain=lanes,
        workspace=max(workspace, 1),
        optional=optional,
        is_inline=True,
        prefers_host=reflecting > _MOST_REFLECTING[lanes] or rotated > _MOST_ROTATED[lanes],
    )


def eigh(a: Node) -> Routine:
    size = a.shape[-1]
    return _routine("eigh", a, (size,), 2 * size * size + 4 * size, (1,), 0, size)


def qr(a: Node, complete: bool) -> Routine:
    height, width = a.shape[-2:]
    steps = min(height, width)
    inner = height if complete else steps
    workspace = height * (width + inner) + 2 * steps
    return _routine("qr", a, (height, width, inner), workspace, (0,), height * steps * (width + inner), 0)


def svd(a: Node, full: bool) -> Routine:
    short, long = sorted(a.shape[-2:])
    inner = long if full else short
    workspace = long * (short + inner) + 2 * short * short + 6 * short
    reflecting = long * short * (short + 2 * inner) * (long > short)
    return _routine("svd", a, (*a.shape[-2:], inner), workspace, (0, 2), reflecting, short)
