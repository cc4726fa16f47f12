"""Resize, as a weighted sum of neighbours along one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from gradkiln.core import dtypes
from gradkiln.core.dim import has_dims, plain
from gradkiln.core.dtypes import is_float
from gradkiln.formats.onnx.operators.table import choice, operator
from gradkiln.formats.onnx.sizes import as_numbers
from gradkiln.formats.onnx.values import UnsupportedError, fraction_of
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.resampling import filter_taps
from gradkiln.tensors.tensor import Tensor

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda sources: np.ceil(sources - 0.5),
    "round_prefer_ceil": lambda sources: np.floor(sources + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_PERIODIC = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
"""With these and a scale of p / q, the source of position i + p lies q after that of i, whatever the length."""


def _sources(mode: str, length: int, size: int, scale: float, start: float, end: float) -> np.ndarray:
    """Where in the input each position of the output lies."""
    positions = np.arange(size)
    centres = (positions + 0.5) / scale - 0.5
    corners = positions * (length - 1) / max(size - 1, 1)
    middle = np.full(size, (length - 1) / 2)
    modes = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + (length - size / scale) / 2,
        "pytorch_half_pixel": centres if size > 1 else corners,
        "align_corners": corners,
        "asymmetric": positions / scale,
        "tf_half_pixel_for_nn": centres + 0.5,
        "tf_crop_and_resize": start * (length - 1) + (end - start) * (corners if size > 1 else middle),
    }
    # Rounding error must not move a source that is a whole or half number to the next element.
    return modes[choice("coordinate_transformation_mode", mode, modes)].round(9)


def _ratio(size: Any, length: Any) -> Fraction:
    size, length = plain((size, length))
    if size == length:
        return Fraction(1)
    if has_dims(length) and type(times := size // length) is int:
        return Fraction(times)
    return Fraction(*as_numbers((size, length)))


def _repeated(neighbours: np.ndarray, weights: np.ndarray, scale: Fraction, size: Any) -> tuple[Tensor, Tensor]:
    """The neighbours and weights of all positions, from those of the first period."""
    positions = gk.arange(size)
    phases, shifts = positions % scale.numerator, positions // scale.numerator * scale.denominator
    return gk.take(neighbours, phases, axis=0) + shifts[:, None], gk.take(weights, phases, axis=0)


def _targets(lengths: list[Any], scales: Any, sizes: Any, policy: str) -> tuple[list[Any], list[Fraction]]:
    """The size and the scale of each resized axis."""
    if not sizes:
        if not scales or not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"ONNX Resize: got the scales {scales}; give positive ones, or sizes")
        ratios = list(map(fraction_of, scales))
        sizes = [length * ratio.numerator // ratio.denominator for length, ratio in zip(lengths, ratios, strict=True)]
        return sizes, ratios
    ratios = [_ratio(size, length) for size, length in zip(sizes, lengths, strict=True)]
    if choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller")) == "stretch":
        return sizes, ratios
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [int(int(length) * ratio + Fraction(1, 2)) for length in lengths], [ratio] * len(lengths)


@operator("Resize", known="roi scales sizes")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # Then the scales were the second input.
        return upsample(x, roi, mode=mode)
    if choice("mode", mode, ("nearest", "linear", "cubic")) != "nearest" and not is_float(x.dtype):
        raise UnsupportedError(f"mode={mode!r} is not supported for {x.dtype}; cast the input to a float type first")
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    sizes, scales = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if not crops and sizes == [x.shape[axis] for axis in axes]:
        return x  # As in ONNX Runtime and PyTorch, though a scale may be a little above 1.
    roi = [float(fraction_of(bound)) for bound in roi] if crops else [0] * len(axes) + [1] * len(axes)
    inside = np.ones((1,) * x.ndim, dtypes.bool_)
    for axis, size, scale, start, end in zip(axes, sizes, scales, roi[: len(axes)], roi[len(axes) :], strict=True):
        length, trailing = x.shape[axis], (1,) * (x.ndim - 1 - axis)
        if (scale, start, end) == (1, 0, 1):
            continue
        repeats = has_dims(length) and coordinate_transformation_mode in _PERIODIC and not exclude_outside
        if not repeats:
            length, size = as_numbers((length, size))
        # A single position has a rule of its own.
        counts = (2 * scale.denominator, 2 * scale.numerator if size > 1 else 1) if repeats else (length, size)
        sources = _sources(coordinate_transformation_mode, *counts, float(scale), start, end)
        if crops:
            inside = inside & ((sources >= 0) & (sources <= length - 1)).reshape(size, *trailing)
        neighbours: Any
        weights: Any
        if mode == "nearest":
            nearest = _ROUNDINGS[choice("nearest_mode", nearest_mode, _ROUNDINGS)](sources)
            neighbours, weights = nearest.astype(np.int64)[:, None], np.ones((len(sources), 1), x.dtype)
        else:
            stretch = max(1 / float(scale), 1) if antialias else 1
            neighbours, weights = filter_taps(sources, cubic_coeff_a if mode == "cubic" else None, stretch)
            weights = weights * ((neighbours >= 0) & (neighbours < length)) if exclude_outside else weights
            weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype)
        if repeats:
            neighbours, weights = _repeated(neighbours, weights, scale, size)
        neighbours = neighbours.clip(0, length - 1)
        if mode == "nearest":
            x = gk.take(x, neighbours[:, 0], axis=axis)
        else:
            x = gk.sum(gk.take(x, neighbours, axis=axis) * weights.reshape(*weights.shape, *trailing), axis + 1)
    return x if inside.all() else gk.where(inside, x, np.array(extrapolation_value).astype(x.dtype))


@operator("Upsample", known="scales")
def upsample(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    if mode == "nearest" and min(scales) < 1:
        raise UnsupportedError("shrinking to the nearest element is not defined before opset 11; use a newer opset")
    settings: Any = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", "opset": 11}
    return resize(x, None, scales, mode=mode, **settings)
