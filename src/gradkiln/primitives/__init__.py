"""The operations that everything else is composed from, one folder to a family.

Importing this package registers them all, which the drivers in `core` rely on.
"""

# ruff: noqa: F401
from gradkiln.primitives.arrays import (
    contraction,
    cumulative,
    indexing,
    moments,
    movement,
    ordering,
    reductions,
    transfer,
    windows,
)
from gradkiln.primitives.attention import whole
from gradkiln.primitives.complexes import factors, fourier, parts
from gradkiln.primitives.control import branches, calls, custom, host, loops
from gradkiln.primitives.elementwise import arithmetic, logic, special, transcendental
from gradkiln.primitives.linalg import (
    determinants,
    exponential,
    factorizations,
    panels,
    pivoted,
    pseudoinverse,
    systems,
)
from gradkiln.primitives.quantized import convolution, mixed, pooling
from gradkiln.primitives.special import bessel, errors, gamma, incomplete
