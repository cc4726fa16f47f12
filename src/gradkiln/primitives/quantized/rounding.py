"""Multiplying integers by a real number, with integers alone."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import int32, int64
from gradkiln.core.node import Node, constant
from gradkiln.primitives.elementwise.arithmetic import maximum, minimum
from gradkiln.primitives.elementwise.logic import bitwise_right_shift

MULTIPLIER_BITS, LONGEST_SHIFT = 31, 62


class Rounding(IntEnum):
    """One step of difference grows from layer to layer, so each format's own rule is kept."""

    NEVER = 0  # The int32 sums are the result.
    TWICE = 1  # LiteRT's convolutions: to 31 bits fewer with ties upwards, and then with ties away from zero.
    AWAY = 2  # LiteRT's dense layers.
    EVEN = 3  # ONNX.


def fixed_point(factors: Any) -> np.ndarray:
    """Multipliers, and under them shifts, such that each factor is about multiplier / 2**shift."""
    fractions, exponents = np.frexp(np.asarray(factors, np.float64))
    multipliers = np.floor(fractions * 2.0**MULTIPLIER_BITS + 0.5)
    carries = np.abs(multipliers) == 2.0**MULTIPLIER_BITS
    multipliers, shifts = np.where(carries, multipliers / 2, multipliers), MULTIPLIER_BITS - exponents - carries
    # A factor beyond the range of shifts makes every sum zero, or takes every other one out of a byte's range.
    multipliers = np.where(shifts > LONGEST_SHIFT, 0, multipliers)
    return np.stack([multipliers, np.clip(shifts, 1, LONGEST_SHIFT)]).astype(int32)


def rescaled(sums: Node, scaling: np.ndarray, rounding: int) -> Node:
    """int32 `sums` times the factors that `fixed_point` describes, as int64. integer_finish.h does the same."""
    multipliers, shifts = scaling.astype(int64)
    is_long = (shifts > MULTIPLIER_BITS) & (rounding == Rounding.TWICE)
    first = MULTIPLIER_BITS * is_long

    def known(array: Any) -> Node:
        return constant(np.asarray(array, int64))

    value = cast(sums, int64) * known(multipliers)
    if is_long.any():
        value = bitwise_right_shift(value + known(is_long * 2 ** (MULTIPLIER_BITS - 1)), known(first))
    if rounding == Rounding.EVEN:
        tie_goes_down = ~bitwise_right_shift(value, known(shifts)) & 1
    else:
        tie_goes_down = bitwise_right_shift(value, 63) & known(is_long | (rounding == Rounding.AWAY))
    return bitwise_right_shift(bitwise_right_shift(value - tie_goes_down, known(shifts - first - 1)) + 1, 1)


def clamped(x: Node, low: Any, high: Any) -> Node:
    return minimum(maximum(x, low), high)
