"""Differentiable linear algebra on stacks of matrices: the array API standard's extension, and a little more."""

from typing import TYPE_CHECKING

from gradkiln.functions.linalg.decompositions import (
    cholesky,
    eigh,
    eigvalsh,
    lstsq,
    matrix_rank,
    pinv,
    qr,
    svd,
    svdvals,
)
from gradkiln.functions.linalg.elements import block_diag, cross, diagonal, outer, trace
from gradkiln.functions.linalg.factored import cho_factor, cho_solve, lu_factor, lu_solve
from gradkiln.functions.linalg.norms import matrix_norm, norm, vector_norm
from gradkiln.functions.linalg.systems import det, expm, inv, matrix_power, slogdet, solve, solve_triangular
from gradkiln.functions.manipulation import matrix_transpose
from gradkiln.functions.methods.advice import missing_in
from gradkiln.functions.products import matmul, tensordot, vecdot
from gradkiln.solvers.implicit.krylov import cg, gmres

__all__ = [
    "block_diag",
    "cg",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "expm",
    "gmres",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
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
