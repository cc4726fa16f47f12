"""Changes of resolution: interpolation, and moving channels into space and back."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import reshape
from gradkiln.core.dim import Dim, has_dims, is_negative, plain
from gradkiln.core.node import Node
from gradkiln.nn.arguments import check_choice, float_input, whole_number
from gradkiln.nn.functional.pooling import adaptive_average_pool
from gradkiln.nn.functional.resampling import Taps, filter_taps, resample, stencil
from gradkiln.primitives.arrays.movement import transpose
from gradkiln.tensors.arguments import derived
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, wrap

_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # Where in an output's cell its source is looked for.
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
MODES = (*_NEAREST, *_RANKS, "area")
_CUBIC, _ANTIALIASED_CUBIC = -0.75, -0.5  # Keys' coefficient, as OpenCV and Pillow have it.


def _taps(mode: str, length: int, size: int, factor: float | None, align_corners: bool, antialias: bool) -> Taps:
    positions, step = np.arange(size), length / size if factor is None else 1 / factor
    if mode in _NEAREST:
        # PyTorch finds the sources in float32, and its rounding decides between two elements.
        sources = ((positions + _NEAREST[mode]) * float(np.float32(step))).astype(np.float32)
        return Taps(np.floor(sources).astype(np.int64)[:, None])
    if align_corners:
        step = (length - 1) / (size - 1) if size > 1 else 0.0
    centres, cubic = (positions + 0.5) * step - 0.5, mode == "bicubic"
    if not antialias:
        return Taps(*filter_taps(positions * step if align_corners else centres, _CUBIC if cubic else None, 1))
    neighbours, weights = filter_taps(centres, _ANTIALIASED_CUBIC if cubic else None, max(step, 1))
    weights = weights * ((neighbours >= 0) & (neighbours < length))
    return Taps(neighbours, weights / weights.sum(1, keepdims=True))


def _ignores_factor(mode: str, rank: int, length: int, size: int, antialias: bool) -> bool:
    """Whether PyTorch goes by the two sizes alone, though the factor is a little more than their ratio."""
    if mode in _NEAREST:
        return mode == "nearest" and rank == 2 and size in (length, 2 * length)
    return size == length and (antialias or mode != "bicubic")


def _period(length: Any, size: Any, factor: float | None) -> tuple[int, int] | None:
    """(inputs, outputs) of a pattern that repeats whatever the length is: one of the two is 1."""
    if factor is not None and factor < 1:
        return (int(1 / factor), 1) if factor.as_integer_ratio()[0] == 1 else None
    times = size // length
    return (1, times) if type(times) is int and size == times * length and factor in (None, times) else None


def _resized_axis(
    x: Node, axis: int, size: Any, factor: float | None, mode: str, align_corners: bool, antialias: bool
) -> Node:
    length = x.shape[axis]
    if size == length and factor in (None, 1):
        return x
    if has_dims(length) and not (align_corners or antialias) and (period := _period(length, size, factor)):
        neighbours, weights = _taps(mode, *period, None, False, False)
        taps = Taps(neighbours[None], None if weights is None else weights[None])
        return stencil(x, axis, length // period[0], period[0], taps)
    length, size = operator.index(length), operator.index(size)
    factor = None if _ignores_factor(mode, x.ndim - 2, length, size, antialias) else factor
    return resample(x, axis, _taps(mode, length, size, factor, align_corners, antialias))


def _for_each_axis(name: str, value: Any, x: Node) -> Sequence[Any]:
    values = value if isinstance(value, tuple | list) else [value] * (x.ndim - 2)
    if len(values) != x.ndim - 2:
        raise ValueError(
            f"interpolate: got {name}={value!r} for shape {x.shape}; give one number, or one for each of the "
            f"{x.ndim - 2} axes after the batch and the channels"
        )
    return values


def _scaled(length: Any, factor: float) -> Any:
    if not 0 < factor < math.inf:
        raise ValueError(f"interpolate: got scale_factor={factor}; use a positive number")
    numerator, denominator = factor.as_integer_ratio()
    if has_dims(length) and 1 in (numerator, denominator):
        return length * numerator // denominator
    return math.floor(operator.index(length) * factor)


def _check_mode(x: Node, mode: str, align_corners: bool | None, antialias: bool) -> None:
    check_choice("interpolate", "mode", mode, MODES)
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"interpolate: got shape {x.shape}; pass (batch, channels, ...) with 1 to 3 more axes")
    if mode in _RANKS and x.ndim != _RANKS[mode] + 2:
        fitting = " or ".join(repr(name) for name, rank in _RANKS.items() if rank == x.ndim - 2)
        raise ValueError(
            f"interpolate: mode={mode!r} takes {_RANKS[mode] + 2} axes, but got shape {x.shape}; use {fitting}"
        )
    if align_corners is not None and mode not in _RANKS:
        raise ValueError(f"interpolate: align_corners means nothing with mode={mode!r}; leave it out")
    if antialias and _RANKS.get(mode) != 2:
        raise ValueError(f"interpolate: got antialias=True with mode={mode!r}; use 'bilinear' or 'bicubic'")


def interpolate(
    input: Any,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the 1 to 3 last axes of (batch, channels, ...) to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear" or "area".
    """
    source = x = node_of("interpolate", input)
    _check_mode(x, mode, align_corners, antialias)
    if mode not in _NEAREST:
        float_input("interpolate", wrap(x))
    if (size is None) == (scale_factor is None):
        raise ValueError(f"interpolate: got size={size!r} and scale_factor={scale_factor!r}; give exactly one")
    factors: list[Any] = [None] * (x.ndim - 2)
    if size is None:
        given = [float(factor) for factor in _for_each_axis("scale_factor", scale_factor, x)]
        sizes = [_scaled(length, factor) for length, factor in zip(x.shape[2:], given)]
        factors = factors if recompute_scale_factor else given
    elif recompute_scale_factor:
        raise ValueError("interpolate: recompute_scale_factor means nothing with a size; leave it out")
    else:
        sizes = [
            plain(count) if isinstance(count, Dim) else whole_number("interpolate", "size", count)
            for count in _for_each_axis("size", size, x)
        ]
    if any(is_negative(count - 1) for count in (*x.shape[2:], *sizes)):
        raise ValueError(f"interpolate: cannot resize shape {x.shape} to {tuple(sizes)}; no resized axis may be empty")
    if mode == "area":
        return adaptive_average_pool(x.ndim - 2, wrap(x), sizes)
    return derived(source, resized_to(x, sizes, factors, mode, bool(align_corners), antialias))


def resized_to(x: Node, sizes: Sequence[Any], factors: Sequence[Any], mode: str, aligns: bool, antialias: bool) -> Node:
    """A factor that is not None gives the spacing of the samples, in the place of the ratio of the sizes."""
    # The last axis is the costliest to resample, so it comes first, while an enlarged array is still small.
    for axis in reversed(range(2, x.ndim)):
        x = _resized_axis(x, axis, sizes[axis - 2], factors[axis - 2], mode, aligns, antialias)
    return x


def _image(function: str, input: Any) -> Node:
    x = node_of(function, input)
    if x.ndim < 3:
        raise ValueError(f"{function}: got shape {x.shape}; pass (..., channels, height, width)")
    return x


def _rearranged(x: Node, split: tuple[Any, ...], order: tuple[int, ...], joined: tuple[Any, ...]) -> Tensor:
    leading = x.shape[:-3]
    axes = [*range(len(leading)), *[len(leading) + axis for axis in order]]
    return derived(x, reshape(transpose(reshape(x, leading + split), axes), leading + joined))


def pixel_shuffle(input: Any, upscale_factor: int) -> Tensor:
    """(..., channels * r * r, height, width) as (..., channels, height * r, width * r), for a factor r."""
    x, factor = _image("pixel_shuffle", input), whole_number("pixel_shuffle", "upscale_factor", upscale_factor)
    channels, height, width = x.shape[-3:]
    if channels % factor**2:
        raise ValueError(f"pixel_shuffle: got shape {x.shape}; the channels must be a multiple of {factor**2}")
    fewer = channels // factor**2
    split = fewer, factor, factor, height, width
    return _rearranged(x, split, (0, 3, 1, 4, 2), (fewer, height * factor, width * factor))


def pixel_unshuffle(input: Any, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    x, factor = _image("pixel_unshuffle", input), whole_number("pixel_unshuffle", "downscale_factor", downscale_factor)
    channels, height, width = x.shape[-3:]
    if height % factor or width % factor:
        raise ValueError(f"pixel_unshuffle: got shape {x.shape}; the height and width must be multiples of {factor}")
    rows, columns = height // factor, width // factor
    split = channels, rows, factor, columns, factor
    return _rearranged(x, split, (0, 2, 4, 1, 3), (channels * factor**2, rows, columns))
