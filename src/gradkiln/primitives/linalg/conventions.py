"""LAPACK's factorisations, with the signs and the order that the native routines give too.

LAPACK's own signs follow from its algorithm, and often from rounding. These depend only on the factors:

- The diagonal of R is not negative.
- An eigenvector's, or a right singular vector's, leading element is positive. That is the first that is nearly as large
  as any. Vectors whose values are exactly equal are in the order of their leading elements' positions.
- The columns that complete a basis are those of the matrix's Householder reflections.
"""

from __future__ import annotations

import numpy as np

_LEADING_SHARE = 0.53
"""Of a vector's largest magnitude, as in `arrange.h`. Simple ratios such as 1 and 1/2 are common between elements, and
at those rounding would decide."""
_SMALL = 32
"""A larger matrix that is nearly square keeps LAPACK's completion, as the reflections would add a third to its time.
Compiled code leaves such a matrix to LAPACK too."""


def _arrangement(keys: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The sign of each row of `vectors`, and the rows' order if their sorted `keys` leave that open."""
    flat = vectors.reshape(-1, vectors.shape[-1]) if vectors.ndim > 2 else vectors
    sizes = np.abs(flat)
    leads = (sizes >= sizes.max(1, keepdims=True) * _LEADING_SHARE).argmax(1)
    signs = np.sign(flat[np.arange(len(flat)), leads]).reshape(keys.shape)
    has_ties = np.count_nonzero(keys[..., 1:] == keys[..., :-1])
    return signs, np.lexsort((leads.reshape(keys.shape), keys)) if has_ties else None


def _arrange(vectors: np.ndarray, signs: np.ndarray, order: np.ndarray | None) -> None:
    vectors *= signs[..., None]
    vectors += 0.0  # No zero is left negative.
    if order is not None:
        vectors[...] = np.take_along_axis(vectors, order[..., None], -2)


def eigh(a: np.ndarray) -> list[np.ndarray]:
    values, vectors = np.linalg.eigh(a)
    if a.size:
        _arrange(vectors.mT, *_arrangement(values, vectors.mT))
    return [values, vectors]


def qr(a: np.ndarray, complete: bool) -> list[np.ndarray]:
    q, r = np.linalg.qr(a, "complete" if complete else "reduced")
    signs, count = np.copysign(1, r.diagonal(0, -2, -1) + 0.0), min(a.shape[-2:])
    _arrange(q.mT[..., :count, :], signs, None)
    _arrange(r[..., :count, :], signs, None)
    return [q, r]


def _completed_svd(a: np.ndarray) -> list[np.ndarray]:
    """Of a matrix that is not square."""
    if a.shape[-2] < a.shape[-1]:
        left, values, right = _completed_svd(a.mT)
        return [right.mT, values, left.mT]
    basis, upper = np.linalg.qr(a.astype(np.float64, copy=False), "complete")
    count = a.shape[-1]
    # A column whose length overflows must not reach LAPACK as an infinity.
    overflows = ~np.isfinite(upper).all((-2, -1))
    upper[overflows] = 0
    left, values, right = np.linalg.svd(upper[..., :count, :])
    basis[..., :count] = basis[..., :count] @ left
    basis[overflows] = values[overflows] = right[overflows] = np.nan
    return [factor.astype(a.dtype, copy=False) for factor in (basis, values, right)]


def svd(a: np.ndarray, full: bool) -> list[np.ndarray]:
    if not a.size:
        return list(np.linalg.svd(a, full))
    count, longer = sorted(a.shape[-2:])
    completes = full and longer > count and (count <= _SMALL or longer >= 2 * count)
    left, values, right = _completed_svd(a) if completes else np.linalg.svd(a, full)
    arrangement = _arrangement(-values, right[..., :count, :])
    _arrange(left.mT[..., :count, :], *arrangement)
    _arrange(right[..., :count, :], *arrangement)
    return [left, values, right]
