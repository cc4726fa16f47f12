"""Functions of one element, and operators."""

import operator

import numpy as np
from operations.records import Bad, Record, call, uniform

import gradkiln as gk

SPECIAL = np.array([0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.5, 1e-30, 200.0, -200.0, np.inf, -np.inf, np.nan])
SIGNED = np.array([-128, -7, -1, 0, 1, 2, 7, 127], np.int8)
UNSIGNED = np.array([0, 1, 2, 7, 8, 200, 255], np.uint8)
BOOLS = np.array([False, True])
MISMATCHED = call(uniform(2), uniform(3))


def pairs(values):
    return call(values[:, None], values)


def unary(name, low=-2.0, high=2.0, reference=None, more=()):
    return Record(
        name,
        getattr(gk, name),
        reference or getattr(np, name),
        [call(uniform(2, 3, low=low, high=high))],
        [Bad(call("text"), TypeError, f"{name}: got str")],
        [call(SPECIAL), call(SPECIAL.astype(np.float32)), call(uniform(0, 2)), *map(call, more)],
    )


def binary(name, *exact, low=-2.0):
    return Record(
        name,
        getattr(gk, name),
        getattr(np, name),
        [call(uniform(2, 1, low=low), uniform(3, seed=1)), call(1.5, uniform(2))],
        [Bad(MISMATCHED, ValueError, rf"{name}: shapes \(2,\) and \(3,\) do not broadcast")],
        [pairs(SPECIAL), call(uniform(3, low=low).astype(np.float32), 0.1), *map(pairs, exact)],
    )


def bitwise(name, *more):
    return Record(
        name,
        getattr(gk, name),
        getattr(np, name),
        [pairs(SIGNED)],
        [Bad(call(uniform(2), uniform(2)), TypeError, f"{name}: got float64")],
        [pairs(UNSIGNED), *map(pairs, more)],
    )


def infix(name, *samples):
    function = getattr(operator, name)
    return Record(f"operator.{name}", function, function, list(samples))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


RECORDS = [
    *[unary(name) for name in ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "exp", "exp2", "expm1")],
    *[unary(name) for name in ("cbrt", "deg2rad", "rad2deg", "rint", "isinf", "isfinite", "isposinf", "isneginf")],
    *[unary(name, 0.3) for name in ("sqrt", "log", "log1p", "log2", "log10", "reciprocal")],
    *[unary(name, -0.8, 0.8) for name in ("asin", "acos", "atanh")],
    *[unary(name, more=(SIGNED, UNSIGNED)) for name in ("abs", "negative", "positive", "sign", "square", "isnan")],
    *[unary(name, more=(SIGNED,)) for name in ("floor", "ceil", "trunc", "round", "real", "imag", "conj", "signbit")],
    unary("logical_not", more=(SIGNED, BOOLS)),
    unary("nan_to_num", more=(SIGNED,)),
    unary("acosh", 1.2, 3.0),
    unary("rsqrt", 0.3, reference=lambda x: 1 / np.sqrt(x)),
    unary("relu", reference=lambda x: np.maximum(x, 0), more=(SIGNED,)),
    unary("sigmoid", reference=sigmoid),
    unary("softplus", reference=lambda x: np.logaddexp(0, x)),
    Record("sinc", gk.sinc, np.sinc, [call(np.array([0.0, 0.1, -0.159, 0.16, 1.7]))]),
    Record("bitwise_invert", gk.bitwise_invert, np.invert, [call(SIGNED)], edges=[call(UNSIGNED), call(BOOLS)]),
    *[binary(name, SIGNED, UNSIGNED, BOOLS) for name in ("add", "multiply", "maximum", "minimum", "fmax", "fmin")],
    *[binary(name, SIGNED, UNSIGNED) for name in ("subtract", "floor_divide", "remainder", "fmod")],
    *[binary(name) for name in ("divide", "atan2", "hypot", "copysign", "nextafter", "logaddexp", "isclose")],
    *[binary(name, SIGNED, BOOLS) for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")],
    *[binary(name, BOOLS) for name in ("logical_and", "logical_or", "logical_xor")],
    *[bitwise(name, BOOLS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")],
    *[bitwise(name) for name in ("bitwise_left_shift", "bitwise_right_shift")],
    binary("pow", UNSIGNED, low=0.3),
    Record(
        "pow by a number",
        gk.pow,
        operator.pow,
        [call(uniform(3, low=0.3), exponent) for exponent in (0, 1, 2, 3.0, 4, 7, -1, -2, 0.5, 1.5)],
        [Bad(call(SIGNED, -1), ValueError, "pow: got int8 to the negative power -1")],
        [call(SPECIAL, exponent) for exponent in (0, 2, 3, -1, 0.5)] + [call(SIGNED, 3)],
    ),
    Record(
        "round to decimals",
        gk.round,
        np.round,
        [call(uniform(4), 2)],
        edges=[call(uniform(4) * 100, -1), call(np.array([14, 15, 25, -36]), -1), call(SIGNED, 2)],
    ),
    Record(
        "clip",
        gk.clip,
        np.clip,
        [call(uniform(5), -1, 1), call(uniform(2, 3), uniform(3, high=0.0), uniform(2, 1, low=0.0))],
        [Bad(call(uniform(2), uniform(3)), ValueError, "clip: shapes")],
        [
            call(SPECIAL, -1, None),
            call(SPECIAL, None, SPECIAL[:, None]),
            call(SPECIAL, 1, -1),
            call(SPECIAL, np.nan, 1),
            call(UNSIGNED, -5, 300),
        ],
    ),
    Record(
        "where",
        gk.where,
        np.where,
        [call(uniform(2, 3) > 0, uniform(3), uniform(2, 1)), call(uniform(3) > 0, 1.5, uniform(3))],
        [Bad(call(BOOLS, uniform(3), 0), ValueError, "where: shapes")],
        [call(SIGNED, SIGNED, 5)],
    ),
    Record(
        "astype",
        gk.astype,
        lambda x, dtype: x.astype(dtype),
        [call(uniform(3), np.float64)],
        [Bad(call(uniform(2), str), TypeError, "astype: ")],
        [call(uniform(5) * 9, np.int16), call(SPECIAL, bool), call(SIGNED, np.uint32), call(SPECIAL, np.float32)],
    ),
    *[
        infix(name, call(uniform(2, low=0.3), uniform(2, seed=1)), call(uniform(2), 3), call(1.5, uniform(2)))
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne")
    ],
    *[infix(name, pairs(UNSIGNED), call(3, UNSIGNED)) for name in ("and_", "or_", "xor", "lshift", "rshift")],
    *[infix(name, call(uniform(3))) for name in ("neg", "pos", "abs")],
    infix("invert", call(SIGNED)),
    infix("matmul", call(uniform(2, 3), uniform(3))),
]
