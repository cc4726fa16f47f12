"""Other spellings of functions whose C++ takes sizes as plain numbers, so that they work on run-time sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradkiln.core.dim import UndecidableError


def _resized(name: str, x: torch.Tensor, sizes: Any, *settings: Any) -> torch.Tensor:
    """`settings` end with the factors, of which there are none if there are `sizes`."""
    *others, factors = settings
    if sizes is None:
        pairs = zip(x.shape[2:], factors, strict=True)
        sizes = [size * int(factor) if factor == int(factor) else int(size * factor) for size, factor in pairs]
    return getattr(torch.ops.aten, name).default(x, list(sizes), *others, *(factors or ()))


def _taken_along(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    if dim is None:
        return input.reshape(-1).gather(0, indices.reshape(-1))
    indices = indices % input.shape[dim]

    def stretched(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        pairs = enumerate(zip(x.shape, other.shape, strict=True))
        return x.expand([theirs if axis != dim % x.ndim and own == 1 else own for axis, (own, theirs) in pairs])

    return stretched(input, indices).gather(dim, stretched(indices, input))


def _short_time(x: torch.Tensor, length: int, hop: Any, width: Any, window: Any, *settings: Any) -> torch.Tensor:
    """The C++ half of `torch.stft`, which gets a signal that has been padded."""
    is_normalized, is_one_sided, is_complex, is_aligned = settings
    width = length if width is None else width
    if window is None or window.shape != (width,) or width > length or x.ndim > 2 or is_aligned or not is_complex:
        raise UndecidableError("it calls stft without a window, or with rare options")
    window = torch.constant_pad_nd(window, [(length - width) // 2, (length - width + 1) // 2])
    frames = x.unfold(-1, length, length // 4 if hop is None else hop) * window
    is_one_sided = not frames.is_complex() if is_one_sided is None else is_one_sided
    return (torch.fft.rfft if is_one_sided else torch.fft.fft)(frames, norm="ortho" if is_normalized else None).mT


_RESIZINGS = (
    *[f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)],
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
SPELLINGS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: functools.partial(_resized, name) for name in _RESIZINGS},
    "stft": _short_time,
    "take_along_dim": _taken_along,
}
