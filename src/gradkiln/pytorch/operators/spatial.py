"""Pooling with positions, patches, shuffled pixels, and sampling on a grid."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from gradkiln.core.dim import plain
from gradkiln.core.dtypes import int64
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.padding import pad
from gradkiln.primitives.arrays.windows import Window, take_windows
from gradkiln.pytorch.operators.creation import filled
from gradkiln.pytorch.operators.table import in_range, per_axis, pulled_back, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KEYS = -0.75  # PyTorch's coefficient of cubic interpolation.


def _planes(x: Tensor, rank: int) -> Tensor:
    """With its last `rank` axes as one."""
    return gk.reshape(x, (*x.shape[:-rank], math.prod(x.shape[-rank:])))


def _largest_at(x: Tensor, taps: list[Tensor]) -> Any:
    """Maxima of windows, with their positions. For each pooled axis, `taps` ends in (windows, their positions)."""
    rank, positions = len(taps), typed(0, int64)
    for axis, (own, size) in enumerate(zip(taps, x.shape[-rank:])):
        spread = [own.shape[-2 + part] if other == axis else 1 for part in (0, 1) for other in range(rank)]
        positions = positions * size + gk.reshape(own, (*own.shape[:-2], *spread))
    positions = _planes(gk.broadcast_to(positions, x.shape[:-rank] + positions.shape[-2 * rank :]), rank)
    values = gk.reshape(gk.take_along_axis(_planes(x, rank), _planes(positions, rank + 1)), positions.shape)
    best = gk.argmax(values, axis=-1, keepdims=True)
    return [gk.take_along_axis(own, best)[..., 0] for own in (values, positions)]


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(x: Tensor, counts: list[int]) -> Any:
    taps = []
    for count, size in zip(counts, x.shape[-len(counts) :]):
        bins = gk.arange(count)[:, None]
        longest = size if count == 1 else size // count + (0 if type(plain(size)) is int and size % count == 0 else 2)
        taps.append(gk.minimum(bins * size // count + gk.arange(longest), ((bins + 1) * size - 1) // count))
    return _largest_at(x, taps)


@rule("fractional_max_pool2d", "fractional_max_pool3d")
def _fractional_max_pool(x: Tensor, window: list[int], counts: list[int], samples: Tensor) -> Any:
    rank, taps = len(counts), []
    samples = samples[: x.shape[0]] if x.ndim == rank + 2 else samples[0]
    for axis, (width, count, size) in enumerate(zip(window, counts, x.shape[-rank:])):
        sample, last = samples[..., 1 - axis if rank == 2 else axis, None], typed(size - width, x.dtype)
        turns, step = gk.arange(count, dtype=x.dtype), last / max(count - 1, 1)
        starts = gk.where(turns == count - 1, last, gk.trunc((turns + sample) * step) - gk.trunc(sample * step))
        taps.append(wrap(in_range(typed(starts, int64)[..., None] + gk.arange(width), size)))
    return _largest_at(x, taps)


def _placed(rank: int, values: Tensor, positions: Tensor, shape: Any, *, accumulate: bool) -> Tensor:
    planes = _planes(filled(shape, 0, values.dtype), rank)
    rows = gk.reshape(planes, (math.prod(planes.shape[:-1]), planes.shape[-1]))
    numbers = gk.reshape(gk.arange(rows.shape[0]), (*planes.shape[:-1], 1))
    places = rows.at[numbers, wrap(in_range(_planes(positions, rank), rows.shape[1]))]
    return gk.reshape((places.add if accumulate else places.set)(_planes(values, rank)), tuple(shape))


def _back_to_positions(rank: int, gradient: Tensor, x: Tensor, *others: Any) -> Tensor:
    return _placed(rank, gradient, others[-1], x.shape, accumulate=True)


rule("adaptive_max_pool2d_backward", "fractional_max_pool2d_backward")(functools.partial(_back_to_positions, 2))
rule("adaptive_max_pool3d_backward", "fractional_max_pool3d_backward")(functools.partial(_back_to_positions, 3))


@rule("max_unpool2d", "max_unpool3d")
def _unpool(x: Tensor, positions: Tensor, sizes: list[Any], *settings: Any) -> Tensor:
    return _placed(len(sizes), x, positions, (*x.shape[: -len(sizes)], *sizes), accumulate=False)


@rule("im2col")
def _patches(x: Tensor, *settings: list[int]) -> Tensor:
    size, dilation, (above, beside), stride = (per_axis(own, 2) for own in settings)
    windows = [Window(*own) for own in zip((x.ndim - 2, x.ndim - 1), size, stride, dilation)]
    found = _planes(wrap(take_windows(read(pad(x, (beside, beside, above, above))), windows)), 2)
    found = _planes(gk.moveaxis(found, -1, -3), 2)
    return gk.reshape(found, (*x.shape[:-3], x.shape[-3] * math.prod(size), found.shape[-1]))


@rule("col2im")
def _from_patches(patches: Tensor, sizes: list[Any], *settings: list[int]) -> Tensor:
    shape = (*patches.shape[:-2], patches.shape[-2] // math.prod(per_axis(settings[0], 2)), *per_axis(sizes, 2))
    return pulled_back(lambda x: _patches(x, *settings), patches, filled(shape, 0, patches.dtype))


def _rearranged(x: Tensor, kept: int, parts: Any, order: tuple[int, ...], sizes: Any) -> Tensor:
    """The axes after the first `kept` are split into `parts`, put in another order and joined into `sizes`."""
    split = gk.reshape(x, (*x.shape[:kept], *parts))
    moved = gk.permute_dims(split, (*range(kept), *[kept + axis for axis in order]))
    return gk.reshape(moved, (*x.shape[:kept], *sizes))


@rule("pixel_shuffle")
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    channels, rows, columns = x.shape[-3] // factor**2, *x.shape[-2:]
    parts = channels, factor, factor, rows, columns
    return _rearranged(x, x.ndim - 3, parts, (0, 3, 1, 4, 2), (channels, rows * factor, columns * factor))


@rule("pixel_unshuffle")
def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    channels, rows, columns = x.shape[-3], x.shape[-2] // factor, x.shape[-1] // factor
    parts = channels, rows, factor, columns, factor
    return _rearranged(x, x.ndim - 3, parts, (0, 2, 4, 1, 3), (channels * factor**2, rows, columns))


@rule("channel_shuffle", "native_channel_shuffle")
def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return _rearranged(x, 1, (groups, x.shape[1] // groups, math.prod(x.shape[2:])), (1, 0, 2), x.shape[1:])


def _brought_inside(place: Tensor, size: Tensor, padding: int, aligns: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = (0, size - 1) if aligns else (-0.5, size)
        distance = gk.where(place < low, low - place, place - low)
        turns = gk.floor(distance / gk.maximum(span, 1))
        rest = distance - turns * span
        place = gk.where(turns % 2 == 0, rest, span - rest) + low
    # On the border itself there is no slope.
    return place if padding == _ZEROS else gk.where(place > 0, gk.where(place < size - 1, place, size - 1), 0)


def _cubic_weights(fraction: Tensor) -> list[Tensor]:
    def near(x: Tensor) -> Tensor:
        return ((_KEYS + 2) * x - (_KEYS + 3)) * x * x + 1

    def far(x: Tensor) -> Tensor:
        return (((x - 5) * x + 8) * x - 4) * _KEYS

    return [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]


def _taps(place: Tensor, size: Tensor, mode: int, padding: int, aligns: bool) -> list[tuple[Tensor, Any]]:
    """Along one axis: the positions to read, as floats, and their weights."""
    place = (place + 1) * ((size - 1) / 2) if aligns else (place + 1) * (size / 2) - 0.5
    if mode == _CUBIC:
        start = gk.floor(place)
        weights = enumerate(_cubic_weights(place - start), -1)
        return [(_brought_inside(start + offset, size, padding, aligns), weight) for offset, weight in weights]
    place = _brought_inside(place, size, padding, aligns)
    start = gk.floor(place)
    return [(gk.rint(place), 1)] if mode == _NEAREST else [(start, start + 1 - place), (start + 1, place - start)]


@rule("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool) -> Tensor:
    sizes, pixels = [typed(size, x.dtype) for size in x.shape[2:]], gk.moveaxis(x, 1, -1)
    images, total = gk.reshape(gk.arange(x.shape[0]), (x.shape[0], *[1] * len(sizes))), typed(0, x.dtype)
    taps = [_taps(grid[..., -1 - axis], size, mode, padding, aligns) for axis, size in enumerate(sizes)]
    for corner in itertools.product(*taps):
        are_inside = [(place >= 0) & (place < size) for (place, _), size in zip(corner, sizes)]
        positions = [typed(gk.where(inside, place, 0), int64) for (place, _), inside in zip(corner, are_inside)]
        values = gk.where(functools.reduce(gk.logical_and, are_inside)[..., None], pixels[images, *positions], 0)
        total = total + values * typed(math.prod(weight for _, weight in corner), x.dtype)[..., None]
    return gk.moveaxis(total, -1, 1)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(gradient: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> Any:
    return pulled_back(lambda *own: _grid_sample(*own, *settings[:-1]), gradient, x, grid)
