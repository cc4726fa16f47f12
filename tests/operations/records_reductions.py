"""Reductions and products."""

import numpy as np
import scipy.special
from operations.records import Bad, Record, call, uniform
from operations.records_shapes import CUBE, EMPTY, MASK, MATRIX, VECTOR, same

import gradkiln as gk

WITH_NAN = np.array([[1, np.nan, 3], [3, 1, 3]], np.float32)
SMALL_INTEGERS = np.array([[100, -7, 100], [3, 0, 90]], np.int8)
NO_SUCH_AXIS = (call(MATRIX, axis=2), ValueError, "axis 2 is out of range")


def reduction(name, *edges, bad=()):
    return same(
        name,
        call(MATRIX),
        call(CUBE, axis=(2, 0), keepdims=True),
        call(uniform(5, 2), axis=0),
        bad=[NO_SUCH_AXIS, (call(MATRIX, axis=(0, -2)), ValueError, "twice"), *bad],
        edges=[call(WITH_NAN, axis=1), call(MATRIX, axis=()), call(uniform()), *edges],
    )


def with_index(name):
    def reference(x, axis):
        return getattr(np, name)(x, axis), getattr(np, f"arg{name}")(x, axis)

    function = getattr(gk, f"{name}_with_index")
    return Record(
        function.__name__, function, reference, [call(CUBE, 1), call(MATRIX, None)], edges=[call(WITH_NAN, 1)]
    )


EXACT = [call(SMALL_INTEGERS, axis=1), call(SMALL_INTEGERS.view(np.uint8)), call(MASK, axis=0)]
NO_ELEMENTS = [(call(EMPTY, axis=0), ValueError, "no elements")]

RECORDS = [
    *[
        reduction(name, *EXACT, call(EMPTY, axis=0))
        for name in ("sum", "prod", "any", "all", "count_nonzero", "nansum")
    ],
    *[reduction(name, *EXACT, call(EMPTY, axis=1), bad=NO_ELEMENTS) for name in ("max", "min")],
    *[reduction(name, call(EMPTY, axis=0)) for name in ("mean", "nanmean")],
    *[reduction(name, call(MATRIX, axis=1, ddof=1), call(MATRIX, correction=2.5)) for name in ("var", "std")],
    *[
        Record(name, getattr(gk, name), getattr(scipy.special, name), [call(MATRIX, 0)], edges=[call(MATRIX * 1e4, 1)])
        for name in ("softmax", "log_softmax")
    ],
    same("ptp", call(MATRIX, 1)),
    same("median", call(MATRIX), call(CUBE, 1, keepdims=True), edges=[call(WITH_NAN, 1), call(EMPTY, 0)]),
    same(
        "cov",
        call(MATRIX),
        call(MATRIX, uniform(2), rowvar=False, ddof=0),
        call(VECTOR, bias=True),
        bad=[(call(CUBE), ValueError, "vectors or matrices")],
    ),
    same("polyval", call(VECTOR, MATRIX), call([0.1, 0, 0.3], VECTOR), bad=[(call(MATRIX, 1), ValueError, "vector")]),
    same("vander", call(VECTOR, 3), call(uniform(2), increasing=True), edges=[call(VECTOR, 0)]),
    Record(
        "interp",
        lambda x, steps, values, **ends: gk.interp(x, gk.cumsum(steps) - 1, values, **ends),
        lambda x, steps, values, **ends: np.interp(x, np.cumsum(steps) - 1, values, **ends),
        [
            call(uniform(6), uniform(4, low=0.3, high=0.8), VECTOR),
            call(MATRIX, uniform(1), uniform(1), left=5, right=7),
        ],
        [Bad(call(VECTOR, VECTOR, uniform(3)), ValueError, "interp: .*one value for each point")],
        [call(np.array([-1, 0, 1, 2, np.inf, np.nan]), np.array([1.0, 0, 1, 0]), VECTOR)],
    ),
    same(
        "convolve",
        *[call(uniform(5), VECTOR, mode) for mode in ("full", "same", "valid")],
        call(uniform(3), VECTOR, "same"),
        bad=[(call(VECTOR, VECTOR, "wrap"), ValueError, "use 'full'")],
    ),
    same("amax", call(MATRIX, 0)),
    same("amin", call(MATRIX, 0)),
    *[
        same(
            name,
            call(MATRIX),
            call(CUBE, axis=1, keepdims=True),
            bad=[NO_SUCH_AXIS, *NO_ELEMENTS],
            edges=[call(WITH_NAN, axis=1), call(uniform()), *EXACT],
        )
        for name in ("argmax", "argmin")
    ],
    with_index("max"),
    with_index("min"),
    Record(
        "logsumexp",
        gk.logsumexp,
        scipy.special.logsumexp,
        [call(MATRIX), call(CUBE, axis=(0, 2), keepdims=True)],
        edges=[call(np.array([[-np.inf, -np.inf], [np.inf, 1], [1e4, 1e4], [-np.inf, 2], [np.nan, 0]]), axis=1)],
    ),
    same(
        "average",
        call(MATRIX, 0, uniform(2, low=0.5)),
        call(MATRIX, None, uniform(2, 3, low=0.5)),
        bad=[(call(MATRIX, 0, uniform(3)), ValueError, "one weight")],
    ),
    same("allclose", call(MATRIX, MATRIX + 1), edges=[call(MATRIX, MATRIX + 1e-9), call(WITH_NAN, WITH_NAN)]),
    same("array_equal", call(MASK, MASK), call(MATRIX, VECTOR)),
    same(
        "diff",
        call(VECTOR, 2),
        call(MATRIX, 1, 0, uniform(), uniform(1, 3)),
        bad=[(call(VECTOR, -1), ValueError, "negative")],
        edges=[call(MASK), call(VECTOR, 6)],
    ),
    same("trapezoid", call(MATRIX, uniform(2), axis=0), call(VECTOR, dx=0.1)),
    same(
        "matmul",
        call(MATRIX, uniform(3, 2)),
        call(VECTOR, VECTOR + 1),
        call(uniform(3), CUBE),
        call(uniform(2, 1, 1, 2), uniform(3, 2, 2)),
        bad=[
            (call(MATRIX, MATRIX), ValueError, "do not line up"),
            (call(MATRIX, uniform(1)), ValueError, "do not line up"),
            (call(CUBE, uniform(3, 2, 1)), ValueError, "do not broadcast"),
            (call(MATRIX, 2.0), ValueError, r"use \*"),
        ],
        edges=[call(EMPTY.T, EMPTY), call(SMALL_INTEGERS, SMALL_INTEGERS.T), call(MASK.T, MASK)],
    ),
    same(
        "vecdot",
        call(MATRIX, uniform(3)),
        call(CUBE, uniform(3, 1), axis=-2),
        bad=[(call(MATRIX, VECTOR), ValueError, "equal")],
    ),
    same(
        "tensordot",
        call(CUBE, uniform(3, 2, 1)),
        call(CUBE, MATRIX, axes=([1, 0], [1, 0])),
        call(VECTOR, uniform(2), axes=0),
        bad=[(call(MATRIX, MATRIX, axes=1), ValueError, "do not line up")],
    ),
    same("dot", call(MATRIX, CUBE), call(VECTOR, VECTOR), call(VECTOR, uniform())),
    same("inner", call(MATRIX, uniform(1, 3))),
    same("vdot", call(MATRIX, uniform(6))),
    same("outer", call(uniform(2), uniform(3))),
    same("kron", call(MATRIX, uniform(2))),
    same("trace", call(MATRIX, 1), call(CUBE, 0, 0, 2), edges=[call(SMALL_INTEGERS)]),
    same(
        "einsum",
        call("ij,kj", MATRIX, uniform(1, 3)),
        call("iji->j", CUBE),
        call("...j,...j->...", uniform(2, 1, 2), uniform(3, 2)),
        call("ij, jk, kl -> li", MATRIX, uniform(3, 2), uniform(2, 1)),
        call("i,i,ij->", uniform(2), uniform(1), MATRIX),
        bad=[
            (call("ij,jk", MATRIX, MATRIX), ValueError, "'j' has sizes 3 and 2"),
            (call("i", MATRIX), ValueError, "does not fit"),
            (call("ij->k", MATRIX), ValueError, "only the operands' letters"),
            (call("ij,j", MATRIX), ValueError, "2 terms for 1"),
            (call("i1", MATRIX), ValueError, "cannot read"),
            (call("ii", MATRIX), ValueError, "different sizes"),
        ],
        edges=[call("ij,kj->i", MASK, MASK), call("ba", SMALL_INTEGERS)],
    ),
]
