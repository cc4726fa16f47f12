"""The operations that everything else is composed from, one file to a family.

Importing this package registers them all, which the drivers in `core` rely on.
"""

from gradkiln.primitives import (
    arithmetic,
    branches,
    calls,
    contraction,
    cumulative,
    custom,
    determinants,
    factorizations,
    host,
    indexing,
    linear_algebra,
    logic,
    loops,
    movement,
    ordering,
    reductions,
    special,
    transcendental,
    transfer,
    windows,
)

__all__ = [
    "arithmetic",
    "branches",
    "calls",
    "contraction",
    "cumulative",
    "custom",
    "determinants",
    "factorizations",
    "host",
    "indexing",
    "linear_algebra",
    "logic",
    "loops",
    "movement",
    "ordering",
    "reductions",
    "special",
    "transcendental",
    "transfer",
    "windows",
]
