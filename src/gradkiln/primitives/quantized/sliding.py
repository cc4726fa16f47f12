"""Windows that slide over images of bytes with their channels last, as the integer routines take them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import DType, int8, uint8
from gradkiln.core.node import Node, scalar
from gradkiln.core.shapes import Shape
from gradkiln.primitives.arrays.movement import pad
from gradkiln.primitives.arrays.windows import Window, take_windows, windowed_shape

BYTES = (int8, uint8)
MOST_AXES = 2
MOST_ELEMENTS = 2**30
"""Of one padded image or one layer's weights. The routines count them in 32 bits."""


class Slide(NamedTuple):
    """A window along one spatial axis, and that axis's padding."""

    size: int
    step: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


Slides = Sequence[Sequence[int]]
"""For the axes just before the channels. Any axes before those are a batch."""


def plain(slides: Slides) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(int, Slide(*slide))) for slide in slides)


def windows_of(rank: int, slides: Slides) -> list[Window]:
    return [Window(axis, *slide[:3]) for axis, slide in enumerate(slides, rank - 1 - len(slides))]


def widths_of(rank: int, slides: Slides) -> list[Any]:
    return [*[(0, 0)] * (rank - 1 - len(slides)), *[tuple(slide[3:]) for slide in slides], (0, 0)]


def needed(slides: Slides) -> Slides:
    """No slides if each window is one position. Those are then a batch, and threads can share one image."""
    return () if all(tuple(slide[:2]) == (1, 1) and not any(slide[3:]) for slide in slides) else slides


def slid_shape(function: str, x: Node, slides: Slides, dtypes: Sequence[DType] = BYTES) -> Shape:
    """The shape of the result without its channels, if the routines can take these operands."""
    if (
        x.dtype not in dtypes
        or not len(slides) < x.ndim
        or len(slides) > MOST_AXES
        or min(map(min, slides), default=0) < 0
    ):
        raise ValueError(f"{function}: got {x} and the windows {slides}; pass {dtypes[0]} with the channels last")
    padded = tuple(size + sum(pair) for size, pair in zip(x.shape, widths_of(x.ndim, slides)))
    image = padded[x.ndim - 1 - len(slides) :]
    if not has_dims(image):
        reach = math.prod(max(size, *slide[1:3]) for size, slide in zip(image, slides)) * image[-1]
        if not 0 < reach <= MOST_ELEMENTS or 0 in x.shape[x.ndim - len(image) :]:
            raise ValueError(f"{function}: a padded image of shape {image} must have from 1 to 2**30 elements")
    return windowed_shape(padded, windows_of(x.ndim, slides))[: x.ndim - 1]


def padded_windows(x: Node, slides: Slides, fill: Any) -> Node:
    """`x` by position and channel, with one more axis at the end for each window."""
    if not slides:
        return x
    fill = fill if isinstance(fill, Node) else scalar(fill, x.dtype)
    return take_windows(pad(x, widths_of(x.ndim, slides), fill), windows_of(x.ndim, slides))


def geometry(x: Node, slides: Slides) -> tuple[int, int, tuple[int, ...]]:
    """How many images there are, how many windows each has, and the integers that every sliding routine takes first."""
    first, ones = x.ndim - 1 - len(slides), (1,) * (MOST_AXES - len(slides))
    results = slid_shape("geometry", x, slides, [x.dtype])[first:]
    sizes, steps, dilations, befores, _ = zip(*[Slide(1)] * len(ones), *slides)
    integers = (*ones, *x.shape[first:], *ones, *results, *sizes, *steps, *dilations, *befores)
    return math.prod(x.shape[:first]), math.prod(results), integers
