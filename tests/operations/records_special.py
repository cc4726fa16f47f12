"""`gk.special`. functions/test_special.py has the whole ranges, and the functions that are slow to compile."""

import numpy as np
import scipy.special
from operations.records import Bad, Record, call, uniform

import gradkiln as gk

ANY, UNIT, POSITIVE = np.array([-2.3, 0.3, 1.2, 13.1]), np.array([0.02, 0.4, 0.8]), np.array([0.7, 2.2, 14.0])
ZEROS = [call(np.array([0.0, 0, 0, 2]), np.array([0.0, -1, np.nan, 0]))]


def record(name, samples, *bad, edges=()):
    reference = getattr(scipy.special, name)
    return Record(f"special.{name}", getattr(gk.special, name), reference, samples, list(bad), list(edges))


RECORDS = [
    *[record(name, [call(ANY / 2)]) for name in ("erfc", "erfcx", "ndtr", "log_ndtr", "gamma", "log_expit")],
    *[record(name, [call(ANY)]) for name in ("j0", "j1", "i0", "i1", "i0e", "i1e")],
    *[record(name, [call(UNIT)]) for name in ("erfinv", "erfcinv", "ndtri", "logit")],
    *[record(name, [call(POSITIVE)]) for name in ("y0", "y1", "k0", "k1", "k0e", "k1e", "entr")],
    record("rel_entr", [call(POSITIVE, uniform(2, 1, low=1, high=3))]),
    *[record(name, [call(uniform(2, 3)), call(uniform(2, 3), axis=0)]) for name in ("softmax", "log_softmax")],
    *[record(name, [call(ANY, POSITIVE[:, None])], edges=ZEROS) for name in ("xlogy", "xlog1py")],
    record("gammasgn", [call(ANY)], edges=[call(np.array([-1.0, -0.0, 0, np.nan, np.inf]))]),
    record("multigammaln", [call(POSITIVE + 1, 3)], Bad(call(POSITIVE, 0), ValueError, "d=0")),
    record(
        "polygamma",
        [call(2, POSITIVE)],
        Bad(call(POSITIVE, 1), ValueError, "pass a Python integer"),
        edges=[call(0, ANY), call(25, POSITIVE * 3)],
    ),
]
