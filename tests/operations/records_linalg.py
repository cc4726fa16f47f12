"""Linear algebra. Edge cases and higher derivatives are in array/test_linalg.py."""

import numpy as np
import scipy.linalg
from operations.records import Bad, Record, call, uniform

import gradkiln as gk


def regular(*shape):
    """Well conditioned, and in need of row exchanges."""
    return uniform(*shape, low=-1, high=1) + 3 * np.roll(np.eye(*shape[-2:]), 1, -1)


def positive(*shape):
    return regular(*shape) @ regular(*shape).mT


def triangular_reference(a, b, lower=False, unit_diagonal=False):
    def one(matrix, sides):
        return scipy.linalg.solve_triangular(matrix, sides, lower=lower, unit_diagonal=unit_diagonal)

    return np.vectorize(one, signature="(n,n),(n)->(n)" if b.ndim == 1 else "(n,n),(n,k)->(n,k)")(a, b)


def stacked(function, signature):
    return lambda *arrays, **keywords: np.vectorize(lambda *own: function(*own, **keywords), signature=signature)(
        *arrays
    )


def lu_reference(a):
    factors, pivots = stacked(scipy.linalg.lu_factor, "(n,n)->(n,n),(n)")(a)
    return factors, pivots.astype(np.int64)


def through(factor, solve, option):
    """A system solved by its factors, with the one keyword `option` going to whichever of the two takes it."""
    if option == "lower":
        return lambda a, b, **keywords: solve(factor(a, **keywords), b)
    return lambda a, b, **keywords: solve(factor(a), b, **keywords)


def lstsq_reference(a, b, rcond=None):
    x, _, rank, values = np.linalg.lstsq(a, b, rcond)
    return x, np.atleast_1d(np.sum((a @ x - b) ** 2, 0)), np.int64(rank), values


def symmetrized(function):
    return lambda x, UPLO=None, **keywords: function({None: (x + x.mT) / 2, "L": x, "U": x.mT}[UPLO], **keywords)


def leading_signs(vectors):
    """For each row, that of its first element with at least 0.53 of the largest magnitude."""
    signs = np.ones(vectors.shape[:-1], vectors.dtype)
    for index in np.ndindex(signs.shape):
        signs[index] = next(np.sign(x) for x in vectors[index] if abs(x) >= 0.53 * abs(vectors[index]).max())
    return signs


def with_signs(left, signs, right):
    left[..., : signs.shape[-1]] *= signs[..., None, :]
    right[..., : signs.shape[-1], :] *= signs[..., None]
    return left, right


def eigh_reference(a):
    values, vectors = np.linalg.eigh(a)
    return values, vectors * leading_signs(vectors.mT)[..., None, :]


def qr_reference(a, mode="reduced"):
    q, r = np.linalg.qr(a, mode)
    return with_signs(q, np.sign(np.linalg.diagonal(r)), r)


def svd_reference(a, full_matrices=True):
    u, values, vh = np.linalg.svd(a, full_matrices)
    u, vh = with_signs(u, leading_signs(vh[..., : values.shape[-1], :]), vh)
    return u, values, vh


def record(name, samples, *bad, reference=None, edges=()):
    reference = reference or getattr(np.linalg, name)
    return Record(f"linalg.{name}", getattr(gk.linalg, name), reference, samples, list(bad), list(edges), True, 1e-11)


def not_square(name):
    return Bad(call(uniform(2, 3)), ValueError, rf"{name}: got shape \(2, 3\); pass a square matrix")


SQUARE = [call(regular(1, 1)), call(regular(4, 4)), call(regular(2, 3, 3))]
SYMMETRIC = [call(positive(1, 1)), call(positive(4, 4)), call(positive(2, 3, 3))]
ANY_SHAPE = [call(regular(3, 3)), call(regular(2, 4, 2)), call(regular(2, 4))]
EMPTY = [call(np.zeros((0, 0))), call(np.zeros((2, 0, 0))), call(np.zeros((0, 2, 2)))]
EMPTY_SIDES = [call(np.zeros((0, 3))), call(np.zeros((3, 0)))]
DOMINANT = uniform(2, 3, 3, low=-1, high=1) + 3 * np.eye(3)
MATRIX_ORDERS = ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]

RECORDS = [
    record(
        "solve",
        [
            call(regular(4, 4), uniform(4)),
            call(regular(2, 3, 3), uniform(3)),
            call(regular(3, 3), uniform(2, 3, 4)),
            call(regular(2, 1, 3, 3), uniform(2, 3, 1)),
        ],
        Bad(call(regular(2, 3, 3), uniform(2, 3)), ValueError, r"b\[\.\.\., None\]"),
        edges=[call(np.zeros((0, 0)), np.zeros(0)), call(regular(2, 2), np.zeros((2, 0)))],
    ),
    record(
        "solve_triangular",
        [
            call(DOMINANT, uniform(3, 2)),
            call(DOMINANT[0], uniform(3), lower=True),
            call(DOMINANT, uniform(3), unit_diagonal=True),
            call(DOMINANT[1], uniform(2, 3, 2), lower=True, unit_diagonal=True),
        ],
        reference=triangular_reference,
    ),
    record("lu_factor", [*SQUARE, call(uniform(6, 6))], not_square("lu_factor"), reference=lu_reference),
    Record(
        "linalg.lu_solve",
        through(gk.linalg.lu_factor, gk.linalg.lu_solve, "trans"),
        lambda a, b, trans=0: np.linalg.solve(a.mT if trans else a, b),
        [
            call(regular(4, 4), uniform(4)),
            call(regular(2, 1, 3, 3), uniform(2, 3, 1), trans=1),
            call(regular(3, 3), uniform(2, 3, 2)),
        ],
        [Bad(call(regular(2, 2), uniform(2), trans=3), ValueError, "trans=3")],
        [call(np.zeros((0, 0)), np.zeros(0))],
    ),
    Record(
        "linalg.cho_solve",
        through(gk.linalg.cho_factor, gk.linalg.cho_solve, "lower"),
        through(scipy.linalg.cho_factor, scipy.linalg.cho_solve, "lower"),
        [call(positive(3, 3), uniform(3)), call(positive(3, 3), uniform(3, 2), lower=True)],
    ),
    record(
        "expm",
        [call(uniform(3, 3, low=-1, high=1)), call(np.stack([np.zeros((2, 2)), [[-1.0, 9], [-9, 0]]]))],
        not_square("expm"),
        reference=scipy.linalg.expm,
        edges=[call(np.zeros((0, 0))), call(np.array([[1, 1e9], [0, -1]])), call(np.array([[0, 1e30], [0, 0]]))],
    ),
    record(
        "lstsq",
        [call(regular(4, 2), uniform(4)), call(regular(2, 3), uniform(2, 2))],
        Bad(call(regular(4, 2), uniform(2)), ValueError, r"vector \(4,\)"),
        reference=lstsq_reference,
        edges=[call(np.ones((3, 2)), uniform(3)), call(np.diag([4.0, 1]), uniform(2), rcond=0.5)],
    ),
    record(
        "block_diag",
        [call(uniform(2, 3), uniform(2), uniform()), call(uniform(2, 1, 2), uniform(2, 2))],
        reference=scipy.linalg.block_diag,
        edges=[call(np.ones((2, 0), int), np.ones((1, 1), int))],
    ),
    record("inv", SQUARE, not_square("inv"), edges=EMPTY),
    record("det", SQUARE, not_square("det"), edges=[*EMPTY, call(np.diag([1e200, -1e200, 1e-300]))]),
    record("slogdet", SQUARE, not_square("slogdet"), edges=[*EMPTY, call(np.ones((2, 2)))]),
    record(
        "matrix_power",
        [call(regular(2, 3, 3) / 3, n) for n in (-3, 0, 1, 6)],
        Bad(call(regular(2, 2), 0.5), TypeError, "exponent 0.5"),
        edges=[call(np.array([[1, 1], [1, 0]]), 90)],
    ),
    record(
        "cholesky",
        [*SYMMETRIC, call(positive(3, 3), upper=True)],
        not_square("cholesky"),
        reference=symmetrized(np.linalg.cholesky),
        edges=EMPTY,
    ),
    *[
        record(
            name,
            [*SYMMETRIC, call(uniform(3, 3), UPLO="L"), call(uniform(3, 3), UPLO="U")],
            not_square(name),
            Bad(call(positive(2, 2), UPLO="X"), ValueError, "UPLO='X'"),
            reference=symmetrized(reference),
            edges=EMPTY,
        )
        for name, reference in [("eigh", eigh_reference), ("eigvalsh", np.linalg.eigvalsh)]
    ],
    record(
        "qr",
        ANY_SHAPE,
        Bad(call(regular(2, 2), mode="r"), ValueError, "mode='r'"),
        reference=qr_reference,
        edges=[*EMPTY, *EMPTY_SIDES, call(regular(4, 2), mode="complete")],
    ),
    record(
        "svd",
        [call(*sample.arguments, full_matrices=False) for sample in ANY_SHAPE],
        Bad(call(uniform(3)), ValueError, "pass a matrix"),
        reference=svd_reference,
        edges=[*EMPTY, *EMPTY_SIDES, *ANY_SHAPE],
    ),
    record("svdvals", ANY_SHAPE, edges=EMPTY),
    record(
        "pinv",
        [*ANY_SHAPE, call(np.eye(3))],
        edges=[*EMPTY, *EMPTY_SIDES, call(np.ones((2, 3))), call(np.diag([4.0, 1]), rtol=0.5)],
    ),
    record("matrix_rank", ANY_SHAPE, edges=[call(np.ones((2, 3, 4))), call(np.diag([4.0, 1]), rtol=0.5)]),
    record(
        "vector_norm",
        [
            call(uniform(2, 3)),
            call(uniform(2, 3, 2), axis=(2, 0), keepdims=True),
            *[call(uniform(2, 3), axis=1, ord=order) for order in (0, 1, 3, 0.5, -1, np.inf, -np.inf)],
        ],
        Bad(call(uniform(3), ord="fro"), ValueError, "ord='fro'"),
        edges=[call(np.array([0.0, 2]), ord=order) for order in (0, 0.5, -2)] + [call(np.zeros(0))],
    ),
    record(
        "matrix_norm",
        [call(uniform(2, 3, 4), ord=order, keepdims=order == 1) for order in MATRIX_ORDERS],
        Bad(call(uniform(2, 2), ord=3), ValueError, "ord=3"),
    ),
    record(
        "norm",
        [call(uniform(2, 3, 2)), call(uniform(3), 1), call(uniform(2, 3), 2), call(uniform(2, 3, 4), 1, (2, 0), True)],
        Bad(call(uniform(2, 2, 2), 1), ValueError, "over 3 axes"),
    ),
    record(
        "cross",
        [call(uniform(3), uniform(2, 3)), call(uniform(3, 2), uniform(2, 3, 1), axis=-2)],
        Bad(call(uniform(2), uniform(2)), ValueError, "size 3"),
    ),
    record("outer", [call(uniform(2), uniform(3))], Bad(call(uniform(2, 2), uniform(2)), ValueError, "two vectors")),
    *[record(name, [call(uniform(2, 3, 4), offset=offset) for offset in (-1, 2)]) for name in ("diagonal", "trace")],
]
