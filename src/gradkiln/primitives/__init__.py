"""The operations that everything else is composed from, one file to a family.

Importing this package registers them all, which the drivers in `core` rely on.
"""

from gradkiln.primitives import (
    arithmetic,
    branches,
    calls,
    contraction,
    custom,
    cumulative,
    host,
    indexing,
    logic,
    loops,
    movement,
    ordering,
    reductions,
    transcendental,
    windows,
)

__all__ = [
    "arithmetic",
    "branches",
    "calls",
    "contraction",
    "custom",
    "cumulative",
    "host",
    "indexing",
    "logic",
    "loops",
    "movement",
    "ordering",
    "reductions",
    "transcendental",
    "windows",
]
