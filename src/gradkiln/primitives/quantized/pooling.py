"""The largest or the mean of the bytes in each window, with no padded or widened copy."""

from __future__ import annotations

import math

import numpy as np

from gradkiln.core.context import pristine
from gradkiln.core.dtypes import int32, lowest
from gradkiln.core.node import Node, Type, apply, constant
from gradkiln.core.primitive import Primitive, Routine
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.quantized.sliding import Slides, geometry, padded_windows, plain, slid_shape

_MOST_TAPS = 2**23
"""The sum of so many bytes fits 32 bits."""


def _infer(x: Node, slides: Slides, is_mean: bool) -> Type:
    if math.prod(slide[0] for slide in slides) > _MOST_TAPS:
        raise ValueError(f"integer_pool: the windows {slides} have more than {_MOST_TAPS:,} elements; use smaller ones")
    return (*slid_shape("integer_pool", x, slides), x.shape[-1]), x.dtype


def _evaluate(x: np.ndarray, slides: Slides, is_mean: bool) -> np.ndarray:
    offsets = tuple(range(-len(slides), 0))
    with pristine():
        if not is_mean:
            return padded_windows(constant(x), slides, lowest(x.dtype)).value.max(offsets)
        sums = padded_windows(constant(x), slides, 0).value.sum(offsets, int32)
        inside = np.ones((*x.shape[x.ndim - 1 - len(slides) : -1], 1), int32)
        taps = np.maximum(padded_windows(constant(inside), slides, 0).value.sum(offsets), 1)
    return (np.sign(sums) * ((np.abs(sums) + taps // 2) // taps)).astype(x.dtype)


def _routine(x: Node, slides: Slides, is_mean: bool) -> Routine:
    images, _, integers = geometry(x, slides)
    return Routine("integer_pool", images, (*integers, is_mean))


INTEGER_POOL = Primitive("integer_pool", _infer, _evaluate, batch=batch_all("integer_pool"), routine=_routine)


def integer_pool(x: Node, slides: Slides, *, is_mean: bool) -> Node:
    """Padding does not count. A mean's ties go away from zero."""
    return apply(INTEGER_POOL, (x,), {"slides": plain(slides), "is_mean": is_mean})
