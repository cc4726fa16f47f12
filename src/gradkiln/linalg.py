"""Differentiable linear algebra on stacks of matrices: the array API standard's extension, and a little more."""

from gradkiln.array.linalg.decompositions import cholesky, eigh, eigvalsh, matrix_rank, pinv, qr, svd, svdvals
from gradkiln.array.linalg.elements import cross, diagonal, outer, trace
from gradkiln.array.linalg.norms import matrix_norm, norm, vector_norm
from gradkiln.array.linalg.systems import det, inv, matrix_power, slogdet, solve, solve_triangular

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "trace",
    "vector_norm",
]
