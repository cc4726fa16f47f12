"""Discrete Fourier transforms of any length. `norm` says which direction divides by the length; "ortho" shares it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln.core.basics import cast, transfer, where
from gradkiln.core.devices import as_device
from gradkiln.core.dim import is_negative
from gradkiln.core.dtypes import as_dtype, complex_of, default_float, float64, int64, is_complex, is_float
from gradkiln.core.node import Node, scalar
from gradkiln.core.shapes import as_shape, normalize_axes, normalize_axis
from gradkiln.primitives.arrays.movement import concatenate, iota, move_axis, pad, size_value, slice_axis
from gradkiln.primitives.complexes.fourier import fourier
from gradkiln.primitives.complexes.parts import conjugate, imag, join, real
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.transcendental import sqrt
from gradkiln.tensors.arguments import accepts_dim, also_spelled, derived
from gradkiln.tensors.operands import inexact, node_of
from gradkiln.tensors.tensor import Tensor, wrap

_NORMS = (None, "backward", "ortho", "forward")
Step = Callable[[Node, Any, Any], Node]
"""(rows, length, norm) -> transformed rows."""


def _resized(x: Node, length: Any) -> Node:
    """Rows cut short, or filled with zeros."""
    if is_negative(missing := length - x.shape[-1]):
        return slice_axis(x, x.ndim - 1, 0, length)
    return pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)], scalar(0, x.dtype))


def _scaled(x: Node, length: Any, norm: Any, *, is_inverse: bool) -> Node:
    if norm != "ortho" and (norm == "forward") == is_inverse:
        return x
    count, part = size_value(length, float64), real(x)
    factor = cast(1 / (sqrt(count) if norm == "ortho" else count), part.dtype)
    return join(part * factor, imag(x) * factor) if is_complex(x.dtype) else x * factor


def _transformed(x: Node, length: Any, *, is_inverse: bool) -> Node:
    return fourier(_resized(cast(x, complex_of(x.dtype)), length), inverse=is_inverse)


def _forward(x: Node, length: Any, norm: Any) -> Node:
    return _scaled(_transformed(x, length, is_inverse=False), length, norm, is_inverse=False)


def _inverse(x: Node, length: Any, norm: Any) -> Node:
    return _scaled(_transformed(x, length, is_inverse=True), length, norm, is_inverse=True)


def _of_real(x: Node, length: Any, norm: Any) -> Node:
    return _scaled(_resized(_transformed(x, length, is_inverse=False), length // 2 + 1), length, norm, is_inverse=False)


def _to_real(x: Node, length: Any, norm: Any) -> Node:
    """A term with a mirror image counts twice. The two without one have no imaginary part."""
    x, steps = _resized(x, length // 2 + 1), iota(length // 2 + 1)
    is_alone = equal(steps, 0) | equal(steps * 2, size_value(length, int64))
    first, second = real(x), imag(x)
    weighted = join(where(is_alone, first, first * 2), where(is_alone, 0, second * 2))
    return _scaled(real(_transformed(weighted, length, is_inverse=True)), length, norm, is_inverse=True)


def _opposite(norm: Any) -> str:
    return {"forward": "backward", "ortho": "ortho"}.get(norm, "forward")


def _of_hermitian(x: Node, length: Any, norm: Any) -> Node:
    return _to_real(conjugate(x), length, _opposite(norm))


def _to_hermitian(x: Node, length: Any, norm: Any) -> Node:
    return conjugate(_of_real(x, length, _opposite(norm)))


def _along(name: str, step: Step, x: Node, length: Any, axis: int, norm: Any) -> Node:
    if norm not in _NORMS:
        raise ValueError(f'{name}: got norm={norm!r}; use "backward", "ortho" or "forward"')
    if step in (_of_real, _to_hermitian) and is_complex(x.dtype):
        raise TypeError(f"{name}: got {x.dtype}, but it needs real numbers; use fft, or take .real")
    own = 2 * (x.shape[axis] - 1) if step in (_to_real, _of_hermitian) else x.shape[axis]
    (length,) = (own,) if length is None else as_shape(name, (length,))
    if is_negative(length - 1):
        raise ValueError(f"{name}: axis {axis} of shape {x.shape} would give {length} points; it needs at least one")
    return move_axis(step(move_axis(x, axis, x.ndim - 1), length, norm), x.ndim - 1, axis)


def _named(function: Callable[..., Tensor], name: str, summary: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


def _one_axis(name: str, step: Step, summary: str) -> Callable[..., Tensor]:
    def function(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
        node = inexact(node_of(name, x))
        return wrap(_along(name, step, node, n, normalize_axis(name, axis, node.ndim), norm))

    return accepts_dim(_named(function, name, summary))


def _many_axes(name: str, step: Step, last: Step, usual: Sequence[int] | None, summary: str) -> Callable[..., Tensor]:
    def function(
        x: Any, /, s: Sequence[int] | None = None, axes: Sequence[int] | None = usual, norm: str | None = "backward"
    ) -> Tensor:
        source = node = inexact(node_of(name, x))
        chosen = normalize_axes(name, axes if axes is not None or s is None else range(-len(s), 0), node.ndim)
        if s is not None and len(s) != len(chosen):
            raise ValueError(f"{name}: got s={s} for the axes {chosen}; give one length for each")
        lengths = [None] * len(chosen) if s is None else [node.shape[at] if n == -1 else n for n, at in zip(s, chosen)]
        steps = list(zip([step] * (len(chosen) - 1) + [last], lengths, chosen))
        for own, length, axis in steps if last is _to_real else steps[::-1]:
            node = _along(name, own, node, length, axis, norm)
        return derived(source, node)

    return also_spelled(dim="axes")(_named(function, name, summary))


fft = _one_axis("fft", _forward, "The transform along `axis`, which is first cut short or filled with zeros to `n`.")
ifft = _one_axis("ifft", _inverse, "The inverse of `fft`.")
rfft = _one_axis("rfft", _of_real, "`fft` of real numbers, without the negative frequencies: n // 2 + 1 terms.")
irfft = _one_axis("irfft", _to_real, "The inverse of `rfft`, of length `n`. An odd length has to be given.")
hfft = _one_axis("hfft", _of_hermitian, "The real transform of a Hermitian signal, from its first half.")
ihfft = _one_axis("ihfft", _to_hermitian, "The inverse of `hfft`.")
fftn = _many_axes("fftn", _forward, _forward, None, "`fft` along each of `axes`, with the lengths `s`.")
ifftn = _many_axes("ifftn", _inverse, _inverse, None, "The inverse of `fftn`.")
rfftn = _many_axes("rfftn", _forward, _of_real, None, "`rfft` along the last of `axes`, and `fft` along the others.")
irfftn = _many_axes("irfftn", _inverse, _to_real, None, "The inverse of `rfftn`.")
fft2 = _many_axes("fft2", _forward, _forward, (-2, -1), "`fftn` of the last two axes.")
ifft2 = _many_axes("ifft2", _inverse, _inverse, (-2, -1), "`ifftn` of the last two axes.")
rfft2 = _many_axes("rfft2", _forward, _of_real, (-2, -1), "`rfftn` of the last two axes.")
irfft2 = _many_axes("irfft2", _inverse, _to_real, (-2, -1), "`irfftn` of the last two axes.")


def _frequencies(name: str, steps: Node, length: Any, spacing: Any, dtype: Any, device: Any) -> Tensor:
    dtype = default_float() if dtype is None else as_dtype(name, dtype)
    if not is_float(dtype) or is_negative(length - 1):
        raise ValueError(f"{name}: got n={length} and dtype={dtype}; it needs a positive length and a real float type")
    values = cast(steps, float64) / (node_of(name, spacing, float64) * size_value(length, float64))
    return wrap(transfer(cast(values, dtype), as_device(name, device)))


def fftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart."""
    (n,) = as_shape("fftfreq", (n,))
    steps, count = iota(n), size_value(n, int64)
    return _frequencies("fftfreq", where(steps * 2 < count, steps, steps - count), n, d, dtype, device)


def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each term of `rfft`."""
    (n,) = as_shape("rfftfreq", (n,))
    return _frequencies("rfftfreq", iota(n // 2 + 1), n, d, dtype, device)


def _shift(name: str, extra: int, summary: str) -> Callable[..., Tensor]:
    def function(x: Any, /, axes: Any = None) -> Tensor:
        source = node = node_of(name, x)
        for axis in normalize_axes(name, axes, node.ndim):
            size = node.shape[axis]
            first = (size + extra) // 2
            node = concatenate([slice_axis(node, axis, first, size - first), slice_axis(node, axis, 0, first)], axis)
        return derived(source, node)

    return also_spelled(dim="axes")(_named(function, name, summary))


fftshift = _shift("fftshift", 1, "Move the term of frequency zero to the middle of `axes`, by default of all.")
ifftshift = _shift("ifftshift", 0, "The inverse of `fftshift`.")
