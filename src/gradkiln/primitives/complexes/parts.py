"""Taking complex numbers apart and putting them together, and what follows from that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, reshape, where, zeros
from gradkiln.core.dtypes import DType, complex_of, is_complex, part_of
from gradkiln.core.node import Node, Type, apply, scalar
from gradkiln.core.primitive import ALL_OPERANDS
from gradkiln.primitives.arrays.movement import concatenate, slice_axis
from gradkiln.primitives.definition import Elementwise, define_elementwise, linear_jvp
from gradkiln.primitives.elementwise.arithmetic import absolute
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.transcendental import hypot


def _typed(primitive: Elementwise, dtype_of: Callable[[DType], DType]) -> Elementwise:
    infer = primitive.infer

    def typed(*inputs: Node) -> Type:
        shape, dtype = infer(*inputs)
        return shape, dtype_of(dtype)

    primitive.infer = typed
    return primitive


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Arithmetic would turn an infinite part into NaN."""
    found = np.empty_like(first, complex_of(first.dtype), shape=np.broadcast_shapes(first.shape, second.shape))
    found.real, found.imag = first, second
    return found


_LINEAR: dict[str, Any] = {"linear_in": (ALL_OPERANDS,), "jvp": linear_jvp}
# None of these reaches C: the compiler keeps the parts apart.
_REAL = _typed(define_elementwise("real", np.real, {"": ""}, lambda own, _, z: cast(own, z.dtype), **_LINEAR), part_of)
_IMAG = _typed(
    define_elementwise("imag", np.imag, {"": ""}, lambda own, *_: join(scalar(0, own.dtype), -own), **_LINEAR), part_of
)
join: Elementwise = _typed(
    define_elementwise("complex", _joined, "", lambda own, *_: real(own), lambda own, *_: -imag(own), **_LINEAR),
    complex_of,
)


def real(z: Node) -> Node:
    return apply(_REAL, (z,)) if is_complex(z.dtype) else z


def imag(z: Node) -> Node:
    return apply(_IMAG, (z,)) if is_complex(z.dtype) else zeros(*z.type)


def conjugate(z: Node) -> Node:
    return join(real(z), -imag(z)) if is_complex(z.dtype) else z


def magnitude(z: Node) -> Node:
    return hypot(real(z), imag(z)) if is_complex(z.dtype) else absolute(z)


def squared_magnitude(z: Node) -> Node:
    """Smooth at zero, unlike the square of `magnitude`."""
    x, y = real(z), imag(z)
    return x * x + y * y if is_complex(z.dtype) else z * z


def direction(z: Node) -> Node:
    """z / |z|, and zero at zero."""
    size = where(is_zero := equal(z, 0), 1, magnitude(z))
    return where(is_zero, 0, join(real(z) / size, imag(z) / size))


def to_pairs(z: Node) -> Node:
    """The two parts along a new last axis, as they lie in memory."""
    return stacked(real(z), imag(z))


def from_pairs(x: Node) -> Node:
    return join(*unstacked(x))


def stacked(first: Node, second: Node) -> Node:
    return concatenate([reshape(own, (*own.shape, 1)) for own in (first, second)], first.ndim)


def unstacked(x: Node) -> list[Node]:
    return [reshape(slice_axis(x, x.ndim - 1, place, 1), x.shape[:-1]) for place in range(2)]
