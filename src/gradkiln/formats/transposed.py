"""A transposed convolution as ordinary ones, so that its weights can stay bytes. Images have their channels last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import reshape
from gradkiln.core.dim import has_dims
from gradkiln.core.node import Node
from gradkiln.functions import namespace as gk
from gradkiln.primitives.arrays.movement import slice_axis, transpose
from gradkiln.primitives.quantized.layers import Filters
from gradkiln.primitives.quantized.sliding import Slide
from gradkiln.tensors.tensor import read, wrap

_MOST_PHASES = 256


def has_phases(sizes: Sequence[Any], slides: Sequence[Slide]) -> bool:
    """Whether `by_phases` takes an image of these sizes."""
    return (
        not has_dims((*sizes, *map(tuple, slides)))
        and all(slide.dilation == 1 and slide.step <= slide.size and slide.before >= 0 for slide in slides)
        and math.prod(slide.step for slide in slides) <= _MOST_PHASES
    )


def by_phases(
    convolve: Callable[[Filters, list[Slide]], Node],
    filters: Filters,
    sizes: Sequence[int],
    slides: Sequence[Slide],
    lengths: Sequence[int],
) -> Node:
    """From an image of `sizes` to one of `lengths`, less what each slide has `before` it.

    The results that are a step apart meet the same taps of the filters, and so are one convolution with those.
    """
    counts, parts = [-(-length // slide.step) for length, slide in zip(lengths, slides)], []
    for phases in itertools.product(*[range(slide.before, slide.before + slide.step) for slide in slides]):
        levels, windows, starts = filters.levels, [], []
        for axis, (phase, slide, size, count) in enumerate(zip(phases, slides, sizes, counts), 1):
            skipped, first = divmod(phase, slide.step)
            taps = range(first, slide.size, slide.step)[::-1]
            levels, before = np.take(levels, taps, axis), len(taps) - 1 - skipped
            windows.append(Slide(len(taps), before=max(before, 0), after=max(count + skipped - size, 0)))
            starts.append(max(-before, 0))
        part = convolve(filters._replace(levels=levels), windows)
        for axis, (start, count) in enumerate(zip(starts, counts), 1):
            part = slice_axis(part, axis, start, count)
        parts.append(wrap(part))
    rank, (batch, *_, channels) = len(slides), parts[0].shape
    y = reshape(read(gk.stack(parts, axis=-2)), (batch, *counts, *[slide.step for slide in slides], channels))
    y = transpose(y, (0, *[axis + rank * is_phase for axis in range(1, rank + 1) for is_phase in (0, 1)], y.ndim - 1))
    y = reshape(y, (batch, *[count * slide.step for count, slide in zip(counts, slides)], channels))
    for axis, length in enumerate(lengths, 1):
        y = slice_axis(y, axis, 0, length)
    return y
