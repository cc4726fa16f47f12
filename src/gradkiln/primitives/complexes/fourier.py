"""The discrete Fourier transform along the last axis, and its form on real and imaginary parts for native code."""

from __future__ import annotations

import math

import numpy as np

from gradkiln.core.dtypes import is_complex
from gradkiln.core.node import Node, Type, apply, apply_many, constant, scalar
from gradkiln.core.primitive import Primitive, Routine
from gradkiln.primitives.arrays.movement import pad, slice_axis
from gradkiln.primitives.definition import batch_all, define_linear

_LARGEST_RADIX = 61
"""A pass costs each point as many terms as its radix. Beyond this, two longer transforms are quicker."""
_CYCLES_FOR_A_POINT_AND_A_BIT = 0.7


def fourier(z: Node, *, inverse: bool) -> Node:
    """Neither direction divides by the length. Both matrices are symmetric, so each is its own transpose."""
    return apply(FOURIER, (z,), {"inverse": inverse})


def _infer(z: Node, inverse: bool) -> Type:
    if not is_complex(z.dtype) or not z.ndim or z.shape[-1] == 0:
        raise ValueError(f"fft: got {z}, but it needs rows of complex numbers")
    return z.type


def _evaluate(z: np.ndarray, inverse: bool) -> np.ndarray:
    return np.fft.ifft(z, norm="forward") if inverse else np.fft.fft(z)


def has_small_factors(length: int) -> bool:
    for radix in range(2, _LARGEST_RADIX + 1):
        while length % radix == 0:
            length //= radix
    return length == 1


def as_convolution(z: Node, inverse: bool) -> Node:
    """Bluestein's form, for a length with a large prime factor: 2jk is j² + k² - (k - j)²."""
    length = z.shape[-1]
    longer, steps = 1 << (2 * length - 2).bit_length(), np.arange(length)
    chirp = np.exp((1j if inverse else -1j) * np.pi * (steps * steps % (2 * length)) / length)
    kernel = np.zeros(longer, complex)
    kernel[steps] = kernel[-steps] = chirp.conj()
    factors, spectrum = (constant(own.astype(z.dtype)) for own in (chirp, np.fft.fft(kernel) / longer))
    padded = pad(z * factors, [(0, 0)] * (z.ndim - 1) + [(0, longer - length)], scalar(0, z.dtype))
    return slice_axis(fourier(fourier(padded, inverse=False) * spectrum, inverse=True), z.ndim - 1, 0, length) * factors


FOURIER = define_linear(
    "fft", _infer, _evaluate, lambda node, cotangent, position: fourier(cotangent, **node.params), batch_all("fft")
)


def fourier_of_parts(x: Node, y: Node) -> list[Node]:
    """The forward transform of x + iy. Exchanging the parts before and after it gives the inverse."""
    length = x.shape[-1]
    steps = np.arange(length // 4 if length % 4 == 0 else 0)
    powers = np.concatenate([np.arange(length), 2 * steps, 3 * steps])  # As `fft.h` reads them.
    roots = np.exp(-2j * np.pi * powers / length)
    roots = np.where(4 * powers % length == 0, np.round(roots), roots)
    return apply_many(_OF_PARTS, [x, y, constant(np.stack([roots.real, roots.imag]).astype(x.dtype))])[:2]


def _evaluate_parts(x: np.ndarray, y: np.ndarray, roots: np.ndarray) -> list[np.ndarray]:
    found = np.fft.fft(x + 1j * y)
    return [found.real, found.imag] * 2


def _routine(x: Node, y: Node, roots: Node) -> Routine:
    length = x.shape[-1]
    cycles = length * math.log2(2 * length) * _CYCLES_FOR_A_POINT_AND_A_BIT
    return Routine("fft", math.prod(x.shape[:-1]), (length,), (length, length, 0, *[length] * 4), cycles)


# The last two results are the routine's workspace.
_OF_PARTS = Primitive("fft_of_parts", lambda x, y, roots: [x.type] * 4, _evaluate_parts, routine=_routine, many=True)
