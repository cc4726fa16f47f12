"""NumPy's everyday functions beyond the standard."""

import numpy as np
from operations.records import Bad, Record, call, uniform

import gradkiln as gk

GAPS = np.array([[1.0, np.nan, 3, -2], [np.nan] * 4, [0.5, 4, 2, 1]])
TIMES = np.array([0.0, 0.4, 1.5, 1.9])
METHODS = ("lower", "higher", "nearest", "midpoint")


def record(name, samples, *bad, edges=(), adapt=lambda function: function, traceable=True):
    ours, theirs = adapt(getattr(gk, name)), adapt(getattr(np, name))
    return Record(name, ours, theirs, samples, list(bad), list(edges), traceable, 1e-11)


def in_the_default_type(function):
    def converted(*arguments):
        result = function(*arguments)
        return result.astype(np.float32) if isinstance(result, np.ndarray) else result

    return converted


RECORDS = [
    record(
        "block",
        [call(uniform(2, 2), uniform(2, 1), uniform(3))],
        edges=[call(uniform(3, 2, 2), np.ones((3, 2, 1), int), uniform(3, 1, 3))],
        adapt=lambda block: lambda a, b, c: block([[a, b], [c]]),
    ),
    record("dstack", [call(uniform(2), uniform(1, 2))], adapt=lambda dstack: lambda *parts: dstack(parts)),
    record("atleast_3d", [call(uniform(*shape)) for shape in [(), (2,), (2, 3), (1, 2, 2, 1)]]),
    record("hsplit", [call(uniform(4), 2), call(uniform(2, 3), [1])]),
    record("vsplit", [call(uniform(2, 3), 2)], Bad(call(uniform(2), 2), ValueError, "2 or more axes")),
    *[record(name, [call(uniform(2, 3))]) for name in ("fliplr", "flipud")],
    record("rot90", [call(uniform(2, 3))], edges=[call(uniform(2, 3, 2), k, (2, 1)) for k in (-1, 0, 1, 2)]),
    record("diagflat", [call(uniform(2, 2), -1)]),
    record("tri", [call(2, 3, -1, np.int64)]),
    record(
        "geomspace",
        [call(np.array(0.3), np.array(20.0), 4), call(np.array(-5.0), np.array(-1.0), 3, False)],
        Bad(call(-1, 1), ValueError, "one sign"),
    ),
    record("delete", [call(uniform(2, 3), [0, -1], 1), call(uniform(2, 3), slice(1, 3))]),
    record("insert", [call(uniform(2, 3), 1, uniform(2), 1), call(uniform(3), [0, 3, 3], 0.1)]),
    record(
        "select",
        [call(uniform(5), uniform(2, 1))],
        adapt=lambda select: lambda x, y: select([x > 0, x > -1], [x * x, y], 7),
    ),
    record("heaviside", [call(uniform(3), uniform(3))], edges=[call(np.array([0, np.nan, -np.inf]), 0.5)]),
    *[
        record(name, [call(3), call(3, -1, 4)], Bad(call(3, 3), ValueError, "for PyTorch's"))
        for name in ("tril_indices", "triu_indices")
    ],
    record("diag_indices", [call(2, 3)]),
    record("ix_", [call([0, 2], [1])], edges=[call([], [1])]),
    record("indices", [call((2, 3))]),
    record("flatnonzero", [call(np.eye(2, dtype=int))], traceable=False),
    record("unravel_index", [call(np.array([0, 23, 7]), (2, 3, 4))], Bad(call(6, (2, 3)), ValueError, "too large")),
    record("ravel_multi_index", [call(np.array([[0, 1], [1, 0]]), (2, 3))]),
    record(
        "digitize",
        [call(uniform(5), TIMES)],
        Bad(call(uniform(2), [0, 2, 1]), ValueError, "increase or decrease"),
        edges=[call(TIMES, bins, right) for bins in (TIMES, TIMES[::-1].copy()) for right in (False, True)],
    ),
    record(
        "isin",
        [call(np.arange(6).reshape(2, 3), np.array([4, 1, 9]))],
        edges=[call(GAPS, GAPS[0], invert=True), call(TIMES, np.zeros(0))],
    ),
    record(
        "quantile",
        [call(uniform(3, 4), np.array([0.1, 0.55]), 1), call(uniform(2, 3, 2), 0.35, (2, 0), keepdims=True)],
        Bad(call(TIMES, 50), ValueError, "from 0 to 1"),
        Bad(call(TIMES, 0.5, method="hazen"), ValueError, "method='hazen'"),
        edges=[call(GAPS, [0, 1], 1), *[call(uniform(6), [0.3, 0.5], method=method) for method in METHODS]],
    ),
    record("percentile", [call(uniform(5), [10, 100])], edges=[call(np.arange(5), 60, method="lower")]),
    record("nanquantile", [call(uniform(4), 0.4)], edges=[call(GAPS, [0.3, 1], 1)]),
    record("nanpercentile", [], edges=[call(GAPS, 30, 0)]),
    *[
        record(name, [call(uniform(2, 3), axis=1)], edges=[call(GAPS, axis=1, keepdims=True), call(GAPS)])
        for name in ("nanmax", "nanmin", "nanmedian", "nanvar", "nanstd")
    ],
    record("corrcoef", [call(uniform(2, 4), uniform(4))], edges=[call(uniform(4, 2), rowvar=False), call(TIMES)]),
    record(
        "bincount",
        [call(np.array([3, 0, 3]), minlength=5), call(np.array([1, 0, 1]), uniform(3), 2)],
        Bad(call(np.array([-1])), ValueError, "negative"),
    ),
    record(
        "histogram",
        [call(uniform(7), 3), call(uniform(2, 3), TIMES, None, True, uniform(2, 3, low=1))],
        Bad(call(GAPS), ValueError, "not finite"),
        edges=[call(GAPS, 4, (-1, 3)), call(np.ones(2), 2), call(np.arange(4), [0, 1, 3])],
    ),
    record(
        "gradient",
        [call(uniform(4), TIMES, edge_order=2), call(uniform(3, 4), 0.5, TIMES), call(uniform(2, 3), axis=-1)],
        Bad(call(np.sin), TypeError, "use gk.grad"),
        Bad(call(uniform(3), TIMES), ValueError, "3 coordinates"),
        edges=[call(GAPS, 0.1), call(uniform(3, 3), edge_order=2), call(uniform(2))],
    ),
    record(
        "correlate",
        [call(uniform(4), uniform(2))],
        edges=[call(uniform(m), uniform(n), mode) for m, n in [(5, 2), (2, 5), (3, 4)] for mode in ("same", "full")],
    ),
    record(
        "unwrap",
        [call(uniform(2, 5, low=-9, high=9), axis=0)],
        edges=[call(np.array([0, 1, 7, 2, 4]), period=4), call(np.array([0.0, 4, 12, 12 + np.pi]), 5)],
    ),
    record(
        "polyfit",
        [call(TIMES, uniform(4), 2)],
        Bad(call(TIMES, uniform(3), 1), ValueError, "for each x"),
        edges=[call(TIMES * 1e6, uniform(4, 2), 2, w=[1, 2, 3, 0.5])],
    ),
    record("polyder", [call(uniform(4), 2)], edges=[call(np.arange(3), 4)]),
    record("polyint", [call(uniform(3), 2)]),
    *[
        record(name, [call(1), call(4), call(0)], adapt=in_the_default_type)
        for name in ("hanning", "hamming", "blackman")
    ],
]
