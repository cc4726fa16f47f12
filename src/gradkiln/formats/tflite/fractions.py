"""tanh and the logistic function of 16-bit fixed-point numbers, which are held as int32.

The steps round as those of LiteRT's LSTM do. More exact ones would give other bytes, and a state keeps each difference.
"""

from __future__ import annotations

import math
from typing import Any

from gradkiln.core.basics import where
from gradkiln.core.node import Node
from gradkiln.primitives.elementwise.arithmetic import absolute, minimum
from gradkiln.primitives.elementwise.logic import bitwise_right_shift, equal
from gradkiln.primitives.quantized.rounding import clamped

UNIT_BITS = 15
"""After the point, in a number between -1 and 1."""
_ONE = 2**UNIT_BITS - 1
_RECIPROCAL_BITS, _NEWTON_STEPS = 13, 3
_POWERS = range(-2, 5)
"""Of two. The exponential of a negative number beyond their sum is zero."""


def shifted(x: Node, bits: int) -> Node:
    """To the right, with ties away from zero."""
    return bitwise_right_shift(x + 2 ** (bits - 1) + bitwise_right_shift(x, 31), bits)


def _fixed(value: float, bits: int = UNIT_BITS) -> int:
    return round(value * 2**bits)


def _times(x: Node, y: Any) -> Node:
    return bitwise_right_shift(x * y + 2 ** (UNIT_BITS - 1), UNIT_BITS)


def _decay(x: Node, bits: int) -> Node:
    """exp(-|x|): a series around -1/8 for what is under a quarter, times a factor for each higher bit."""
    quarter, negative = 2 ** (bits - 2), -absolute(x)
    rest = (negative & (quarter - 1)) - quarter
    offset, middle = rest * 2 ** (UNIT_BITS - bits) + _fixed(1 / 8), _fixed(math.exp(-1 / 8))
    square = _times(offset, offset)
    higher = _times(shifted(_times(square, square), 2) + _times(square, offset), _fixed(1 / 3))
    y, whole = minimum(_times(offset + shifted(higher + square, 1), middle) + middle, _ONE), rest - negative
    for power in _POWERS:
        if bits + power < UNIT_BITS:
            y = where((whole & 2 ** (bits + power)) > 0, _times(y, _fixed(math.exp(-(2.0**power)))), y)
    return where(whole >= 2 ** (bits + _POWERS.stop), 0, y)


def _two_over_one_plus(x: Node) -> Node:
    half = bitwise_right_shift(x + 2**UNIT_BITS, 1)
    y = _times(half, _fixed(-32 / 17, _RECIPROCAL_BITS)) + _fixed(48 / 17, _RECIPROCAL_BITS)
    for _ in range(_NEWTON_STEPS):
        y = y + _times(y, 2**_RECIPROCAL_BITS - _times(half, y)) * 2 ** (UNIT_BITS - _RECIPROCAL_BITS)
    return y


def tanh(x: Node, bits: int) -> Node:
    """Of a number with so many bits after the point."""
    y = _two_over_one_plus(_decay(x, bits - 1)) * 2 ** (UNIT_BITS - _RECIPROCAL_BITS) - 2**UNIT_BITS
    return minimum(y, _ONE) * clamped(x, -1, 1)


def logistic(x: Node, bits: int) -> Node:
    y = minimum(_two_over_one_plus(_decay(x, bits)) * 2 ** (UNIT_BITS - _RECIPROCAL_BITS - 1), _ONE)
    return where(equal(x, 0), _fixed(1 / 2), where(x > 0, y, _ONE - y))
