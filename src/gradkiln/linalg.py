"""Differentiable linear algebra on stacks of matrices: the array API standard's extension, and a little more."""

from typing import TYPE_CHECKING

from gradkiln.array.advice import missing_in
from gradkiln.array.linalg.decompositions import cholesky, eigh, eigvalsh, matrix_rank, pinv, qr, svd, svdvals
from gradkiln.array.linalg.elements import cross, diagonal, outer, trace
from gradkiln.array.linalg.norms import matrix_norm, norm, vector_norm
from gradkiln.array.linalg.systems import det, inv, matrix_power, slogdet, solve, solve_triangular
from gradkiln.array.manipulation import matrix_transpose
from gradkiln.array.products import matmul, tensordot, vecdot

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
