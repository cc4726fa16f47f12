"""Fourier transforms and mel filters. A complex number is a last axis of two, and a real one a last axis of one."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradkiln.core.dim import is_negative
from gradkiln.core.shapes import normalize_axis
from gradkiln.formats.onnx.operators.table import operator, single
from gradkiln.formats.onnx.sizes import as_numbers
from gradkiln.formats.onnx.values import dtype_of
from gradkiln.functions import fourier
from gradkiln.primitives.arrays.windows import Window, take_windows
from gradkiln.primitives.complexes.parts import from_pairs, to_pairs
from gradkiln.tensors.tensor import Tensor, read, wrap

_MEL_CORNER_HERTZ = 700


def _numbers(name: str, x: Tensor) -> Tensor:
    if x.ndim < 2 or as_numbers(x.shape[-1]) not in (1, 2):
        raise ValueError(f"{name}: got shape {x.shape}; the last axis must hold a real part, or two parts")
    return x[..., 0] if x.shape[-1] == 1 else wrap(from_pairs(read(x)))


def _spectrum(z: Tensor, length: int, axis: int, onesided: int) -> Tensor:
    found = fourier.fft(z, length, axis)
    return found[(*[slice(None)] * axis, slice(length // 2 + 1))] if onesided else found


def _in_parts(z: Tensor) -> Tensor:
    return wrap(to_pairs(read(z)))


@operator("DFT", known="dft_length axis")
def transform(
    x: Tensor, dft_length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    z = _numbers("DFT", x)
    axis = normalize_axis("DFT", (1 if opset < 20 else -2) if axis is None else single(axis), x.ndim)
    if axis == z.ndim:
        raise ValueError("DFT: got the last axis, which holds the parts of each number; transform another")
    own = 2 * (z.shape[axis] - 1) if inverse and onesided else z.shape[axis]
    length = as_numbers(own if dft_length is None else single(dft_length))
    if inverse and onesided:
        return fourier.irfft(z, length, axis)[..., None]
    return _in_parts(fourier.ifft(z, length, axis) if inverse else _spectrum(z, length, axis, onesided))


@operator("STFT", known="frame_step frame_length", fixed="window")
def short_time_transform(
    x: Tensor, frame_step: Any, window: Tensor | None = None, frame_length: Any = None, *, onesided: int = 1
) -> Tensor:
    z = x if x.ndim == 2 else _numbers("STFT", x)  # PyTorch leaves out the last axis of a real signal.
    own = z.shape[-1] if window is None else window.shape[0]
    step, length = as_numbers((single(frame_step), own if frame_length is None else single(frame_length)))
    if z.ndim != 2 or min(step, length) < 1 or is_negative(z.shape[1] - length):
        raise ValueError(
            f"STFT: got shape {x.shape} for frames of {length} that are {step} apart; pass a batch of signals that "
            "hold at least one frame"
        )
    if window is not None and window.shape != (length,):
        raise ValueError(f"STFT: got a window of shape {window.shape} for frames of {length}; pad it to that length")
    frames = wrap(take_windows(read(z), [Window(1, length, step)]))
    return _in_parts(_spectrum(frames if window is None else frames * window, length, 2, onesided))


@operator("MelWeightMatrix", known="bands dft_length sample_rate lower_edge upper_edge")
def mel_filters(
    bands: Any, dft_length: Any, sample_rate: Any, lower_edge: Any, upper_edge: Any, *, output_datatype: int = 1
) -> np.ndarray:
    """Triangles whose corners are whole bins. As the standard has it, the last stops short of the upper edge."""
    bands, length, rate, *edges = as_numbers(
        tuple(map(single, (bands, dft_length, sample_rate, lower_edge, upper_edge)))
    )
    if min(bands, length, rate) < 1 or not 0 <= edges[0] <= edges[1] <= rate / 2:
        raise ValueError(
            f"MelWeightMatrix: got {bands} bands of {length} points from {edges[0]} to {edges[1]} Hz at a rate of "
            f"{rate}; give positive counts, and edges from 0 to half the rate"
        )
    low, high = np.log1p(np.divide(edges, _MEL_CORNER_HERTZ))
    mels = np.linspace(low, high, bands + 2, endpoint=False)
    corners = (length + 1) * (_MEL_CORNER_HERTZ * np.expm1(mels)) // rate
    offsets, widths = np.arange(length // 2 + 1)[:, None] - corners[1:-1], np.maximum(np.diff(corners), 1)
    heights = 1 - np.where(offsets < 0, -offsets / widths[:-1], offsets / widths[1:])
    return np.maximum(heights, 0).astype(dtype_of(output_datatype))
