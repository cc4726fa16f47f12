"""Sorting, running sums and special functions."""

import numpy as np
from operations.records import Bad, Record, call, uniform
from scipy import special

import gradkiln as gk

TIES = np.array([[2, np.nan, -0.0, 2, 0, np.nan, -np.inf], [1, 1, 1, np.inf, 1, 0, 1]])
SMALL_INTEGERS = uniform(3, 37, low=-128, high=128).astype(np.int8)


def argsort(x, axis=-1, descending=False):
    """Python's sort is stable in both directions."""

    def order(row):
        keys = [(value != value, 0 if value != value else value) for value in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)

    if axis is None:
        return argsort(x.ravel(), 0, descending)
    return np.apply_along_axis(order, axis, x) if x.size else np.zeros(x.shape, np.int64)


def sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


SORT_SAMPLES = [call(uniform(7)), call(uniform(2, 5, 3), axis=1, descending=True), call(uniform(2, 3), axis=None)]
SORT_EDGES = [
    *[
        call(x, descending=descending)
        for x in (TIES, SMALL_INTEGERS, SMALL_INTEGERS > 0)
        for descending in (False, True)
    ],
    call(np.array([2**64 - 1, 0, 2**63], np.uint64)),
    call(np.zeros((2, 0)), descending=True),
    call(np.zeros((0, 2))),
]
WITH_ZEROS = np.array([[5.0, 0, 3, 2], [0, 2, 0, 4]])
RUNNING_SAMPLES = [call(uniform(5)), call(WITH_ZEROS, axis=1), call(uniform(3, 1, 2), axis=0)]
RUNNING_EDGES = [
    call(TIES, axis=1),
    call(SMALL_INTEGERS, axis=1),
    call(SMALL_INTEGERS, axis=1, dtype=np.int8),
    call(SMALL_INTEGERS > 0, axis=0),
    call(np.zeros((2, 0)), axis=1),
    call(np.array(2.0)),
]
UNIQUE_SAMPLES = [call(SMALL_INTEGERS), call(uniform(2, 3))]
UNIQUE_EDGES = [call(np.array([2, np.nan, 2, np.nan, 1])), call(np.array(True)), call(np.zeros((0, 2)))]

RECORDS = [
    Record(
        "sort",
        gk.sort,
        sort,
        SORT_SAMPLES,
        [Bad(call(uniform(3), dim=0), TypeError, "gk.argsort"), Bad(call(uniform()), ValueError, "sort: axis -1")],
        SORT_EDGES,
    ),
    Record(
        "topk",
        gk.topk,
        lambda x, k, axis=-1, largest=True: [order(x, axis, largest).take(range(k), axis) for order in (sort, argsort)],
        [call(uniform(7), 3), call(uniform(2, 5, 3), 2, axis=1, largest=False)],
        [Bad(call(uniform(3), 4), ValueError, "topk: got k=4")],
        [call(TIES, 4), call(SMALL_INTEGERS, 0)],
    ),
    Record("argsort", gk.argsort, argsort, SORT_SAMPLES, edges=SORT_EDGES),
    Record(
        "searchsorted",
        gk.searchsorted,
        np.searchsorted,
        [call(np.sort(uniform(length)), uniform(2, 9)) for length in (0, 1, 4, 7)],
        [
            Bad(call(uniform(2, 2), uniform(2)), ValueError, "pass a vector"),
            Bad(call(uniform(2), uniform(2), side="up"), ValueError, "side='up'"),
        ],
        [
            call(np.sort(TIES[0]), TIES),
            call(TIES[0], TIES, side="right", sorter=np.argsort(TIES[0])),
        ],
    ),
    *[
        Record(name, getattr(gk, name), reference, UNIQUE_SAMPLES, edges=UNIQUE_EDGES, traceable=False)
        for name, reference in {
            "unique_all": np.unique_all,
            "unique_counts": lambda x: np.unique_all(x)[::3],
            "unique_inverse": lambda x: np.unique_all(x)[::2],
            "unique_values": lambda x: np.unique_all(x).values,
        }.items()
    ],
    *[
        Record(
            name,
            getattr(gk, name),
            getattr(np, name),
            [*RUNNING_SAMPLES, call(uniform(3, 2), axis=0, include_initial=True)],
            [Bad(call(uniform(2, 2)), ValueError, f"{name}: .* no axis")],
            RUNNING_EDGES,
        )
        for name in ("cumulative_sum", "cumulative_prod")
    ],
    *[
        Record(name, getattr(gk, name), getattr(np, name), [call(uniform(2, 3)), call(uniform(2, 3), 0)])
        for name in ("cumsum", "cumprod")
    ],
    Record(
        "erf",
        gk.erf,
        special.erf,
        [call(uniform(3, 4))],
        edges=[call(np.array([0, 1e-300, 1, 5.9, 7, -np.inf, np.nan])), call(uniform(9).astype(np.float32))],
    ),
    Record(
        "lgamma",
        gk.lgamma,
        special.gammaln,
        [call(np.array([0.2, 0.5, 1.3, 2.5, 9.7, 10, 31, -0.3, -0.5, -1.6, -12.4]))],
        edges=[call(np.array([0, 1, 2, -1, -3, 1e-300, 1e300, np.inf, np.nan]))],
    ),
    Record("digamma", gk.digamma, special.digamma, [call(np.array([0.2, 1, 7.5, 300, -0.3, -2.5]))]),
]
