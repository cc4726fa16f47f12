"""Convolution and pooling that skip their padding. The compiler makes this operation where memory is short."""

from __future__ import annotations

from typing import Any, NamedTuple

from gradkiln.core.primitive import Primitive
from gradkiln.primitives.arrays.windows import Window

SPATIAL_AXES = 3
Axis = int | None


class Form(NamedTuple):
    """Which axes of the input, the kernel and the result go together."""

    loops: tuple[tuple[Axis, Axis, Axis], ...]  # The batch, the groups, the output channels and the input channels.
    slides: tuple[tuple[Window, int, Axis, int], ...]  # Each with its padding before, and its kernel and result axes.
    is_maximum: bool


def _evaluate(*_: Any, **params: Any) -> Any:
    raise NotImplementedError("direct_windows exists only in compiled code")


DIRECT_WINDOWS = Primitive("direct_windows", lambda x, *kernel, shape, form: (shape, x.dtype), _evaluate)
