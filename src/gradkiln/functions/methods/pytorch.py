"""PyTorch's methods of `Tensor` that NumPy does not have, and that therefore mean only one thing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradkiln.core import dtypes
from gradkiln.core.devices import CPU, CUDA
from gradkiln.core.dim import is_negative
from gradkiln.core.dtypes import is_bool, is_float, is_integer
from gradkiln.core.node import stop_gradient
from gradkiln.core.shapes import normalize_axis
from gradkiln.functions import (
    creation,
    elementwise,
    indexing,
    interchange,
    joining,
    manipulation,
    products,
    random,
    searching,
)
from gradkiln.functions.linalg.norms import vector_norm
from gradkiln.functions.methods.operators import COMPARISONS, store
from gradkiln.primitives.arrays.movement import iota_along
from gradkiln.tensors.arguments import listed
from gradkiln.tensors.operands import as_tensor, promoted
from gradkiln.tensors.tensor import Tensor, read, rebind, wrap


def _operand(function: str, x: Tensor, value: Any) -> Any:
    """`value`, ready for arithmetic before it meets x. As a list it would be repeated by `*`."""
    return wrap(promoted(function, x, value)[1]) if isinstance(value, list | tuple) else value


def _places(function: str, x: Tensor, dim: int, index: Any) -> tuple[Tensor, ...]:
    """The index of x that is `index` along `dim`, and each element's own position along the other axes."""
    index, axis = as_tensor(function, index), normalize_axis(function, dim, x.ndim)
    if not is_integer(index.dtype):
        raise TypeError(f"{function}: got an index of type {index.dtype}; convert it with .long()")
    spare = [size - used for along, (size, used) in enumerate(zip(x.shape, index.shape)) if along != axis]
    if index.ndim != x.ndim or any(map(is_negative, spare)):
        raise ValueError(
            f"{function}: an index of shape {index.shape} must have as many axes as x, {x.shape}, and be no longer "
            f"on any but axis {axis}"
        )
    return tuple(index if along == axis else wrap(iota_along(index.shape, along)) for along in range(x.ndim))


def _scattered(function: str, x: Tensor, dim: int, index: Any, source: Any) -> tuple[indexing.At, Any]:
    """Where to write, and as much of `source` as the index covers."""
    places = _places(function, x, dim, index)
    source, shape = _operand(function, x, source), places[dim].shape
    if getattr(source, "ndim", 0):
        if source.ndim != len(shape) or any(is_negative(size - used) for size, used in zip(source.shape, shape)):
            raise ValueError(f"{function}: a source of shape {source.shape} must cover the index, of shape {shape}")
        source = source[tuple(map(slice, shape))]
    return x.at[places], source


def _like(x: Tensor, dtype: Any, device: Any, requires_grad: bool) -> dict[str, Any]:
    return {"dtype": x.dtype if dtype is None else dtype, "device": device or x.device, "requires_grad": requires_grad}


def _maker(create: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: Tensor, *sizes: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
        return create(listed(sizes), **_like(self, dtype, device, requires_grad))

    method.__doc__ = f"`gk.{create.__name__}` with this tensor's type and device."
    return method


def _conversion(dtype: Any) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return interchange.astype(self, dtype, copy=False)

    method.__doc__ = f"The tensor as {dtype}."
    return method


class Methods:
    """Each name here becomes an attribute of `Tensor`."""

    @property
    def is_cuda(self: Any) -> bool:
        return self.device == CUDA

    def numel(self: Any) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def dim(self: Any) -> int:
        """The number of axes."""
        return self.ndim

    def is_floating_point(self: Any) -> bool:
        return is_float(self.dtype)

    def view(self: Any, *sizes: Any) -> Tensor:
        """`reshape`, which here is never a copy."""
        if not sizes or isinstance(sizes[0], type | np.dtype):
            raise TypeError("view: takes a shape; to convert the type use astype, and for a copy use clone")
        return manipulation.reshape(self, listed(sizes), copy=False)

    def view_as(self: Any, other: Tensor) -> Tensor:
        """`reshape` to the shape of `other`."""
        return manipulation.reshape(self, other.shape)

    def permute(self: Any, *axes: Any) -> Tensor:
        """The tensor with its axes in the given order."""
        return manipulation.permute_dims(self, listed(axes))

    def t(self: Any) -> Tensor:
        """The transpose of a matrix."""
        if self.ndim > 2:
            raise ValueError(f"t: got shape {self.shape}, which is not a matrix; use x.mT or x.permute(...)")
        return self.T

    def expand(self: Any, *sizes: Any) -> Tensor:
        """`broadcast_to`, where -1 keeps an axis as it is."""
        wanted = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        own = (-1,) * (len(wanted) - self.ndim) + self.shape
        return manipulation.broadcast_to(self, [kept if size == -1 else size for size, kept in zip(wanted, own)])

    def expand_as(self: Any, other: Tensor) -> Tensor:
        """`broadcast_to` the shape of `other`."""
        return manipulation.broadcast_to(self, other.shape)

    def norm(self: Any, p: float | str = "fro", dim: Any = None, keepdim: bool = False) -> Tensor:
        """PyTorch's p-norm of the elements along `dim`, or of all. For matrix norms see `gk.linalg.matrix_norm`."""
        axis = (dim or None) if isinstance(dim, tuple | list) else dim
        return vector_norm(self, axis=axis, keepdims=keepdim, ord=2 if p == "fro" else p)

    def chunk(self: Any, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """At most `chunks` sections of one size, with a shorter last one, as in PyTorch."""
        if chunks < 1:
            raise ValueError(f"chunk: got {chunks} chunks; ask for at least 1")
        size = self.shape[normalize_axis("chunk", dim, self.ndim)]
        length = -(-size // chunks)
        return tuple(joining.split(self, list(range(length, size, length)) if size else chunks, dim))

    def gather(self: Any, dim: int, index: Any) -> Tensor:
        """PyTorch's `take_along_axis`, in which `index` may be shorter than the tensor on other axes."""
        return self[_places("gather", self, dim, index)]

    def scatter(self: Any, dim: int, index: Any, src: Any = None, *, value: Any = None) -> Tensor:
        """The tensor with `src`, or the number `value`, at the places that `gather` would read."""
        if (src is None) == (value is None):
            raise TypeError("scatter: give either src or value")
        places, source = _scattered("scatter", self, dim, index, value if src is None else src)
        return places.set(source)

    def scatter_add(self: Any, dim: int, index: Any, src: Any) -> Tensor:
        """The tensor with `src` added at the places that `gather` would read. Repeated places all count."""
        places, source = _scattered("scatter_add", self, dim, index, src)
        return places.add(source)

    def index_select(self: Any, dim: int, index: Any) -> Tensor:
        """The slices along `dim` at a vector of positions."""
        return searching.take(self, manipulation.atleast_1d(index), dim)

    def narrow(self: Any, dim: int, start: int, length: int) -> Tensor:
        """A view of `length` slices along `dim`, from `start` on."""
        axis = normalize_axis("narrow", dim, self.ndim)
        first = start + self.shape[axis] if is_negative(start) else start
        if any(map(is_negative, (first, length, self.shape[axis] - first - length))):
            raise IndexError(
                f"narrow: axis {axis} of shape {self.shape} has no {length} slices from {start}; take fewer"
            )
        return self[(slice(None),) * axis + (slice(first, first + length),)]

    def flip(self: Any, *axes: Any, **keywords: Any) -> Tensor:
        """A copy of `gk.flip`, with the axes given as a tuple or one by one."""
        return interchange.copy(manipulation.flip(self, *([listed(axes)] if axes else []), **keywords))

    def tile(self: Any, *repetitions: Any) -> Tensor:
        """`gk.tile`, with the counts given as a tuple or one by one."""
        return joining.tile(self, listed(repetitions))

    def masked_fill(self: Any, mask: Any, value: Any) -> Tensor:
        """The tensor with `value` where the bool `mask` holds."""
        mask = as_tensor("masked_fill", mask)
        if not is_bool(mask.dtype):
            raise TypeError(f"masked_fill: got a mask of type {mask.dtype}; compare it to get bools, as in mask == 0")
        return searching.where(mask, wrap(indexing.converted("masked_fill", value, self.dtype)), self)

    def to(self: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Tensor:
        """The tensor in another type or on another device ("cpu" or "cuda"), or like another tensor."""
        dtype, device = interchange.type_and_device(targets, dtype, device)
        return interchange.astype(self, self.dtype if dtype is None else dtype, copy=False, device=device)

    def type_as(self: Any, other: Tensor) -> Tensor:
        """The tensor in the type of `other`."""
        return interchange.astype(self, other.dtype, copy=False)

    def cpu(self: Any) -> Tensor:
        """The tensor on the CPU."""
        return self.to(device=CPU)

    def cuda(self: Any) -> Tensor:
        """The tensor on the GPU."""
        return self.to(device=CUDA)

    def contiguous(self: Any) -> Tensor:
        """The tensor itself, or a copy if it is a view with gaps or in another order. No operation needs this."""
        return self if manipulation.is_contiguous(self) else interchange.copy(self)

    def copy_(self: Any, source: Any) -> Tensor:
        """Write `source`, broadcast and converted, into this tensor."""
        return indexing.write("copy_", self, ..., source)

    def fill_(self: Any, value: Any) -> Tensor:
        """Set every element to `value`."""
        return indexing.write("fill_", self, ..., value)

    def zero_(self: Any) -> Tensor:
        """Set every element to zero."""
        return indexing.write("zero_", self, ..., 0)

    def uniform_(self: Any, a: Any = 0.0, b: Any = 1.0, /, *, generator: Any = None) -> Tensor:
        """Fill with numbers drawn uniformly from [a, b)."""
        return store("uniform_", self, (generator or random).uniform(a, b, self.shape, self.dtype))

    def normal_(self: Any, mean: Any = 0.0, std: Any = 1.0, *, generator: Any = None) -> Tensor:
        """Fill with numbers drawn from a normal distribution."""
        return store("normal_", self, (generator or random).normal(mean, std, self.shape, self.dtype))

    def bernoulli_(self: Any, p: Any = 0.5, *, generator: Any = None) -> Tensor:
        """Fill with 1 at probability `p`, and otherwise 0."""
        return store("bernoulli_", self, (generator or random).bernoulli(p, self.shape))

    def detach_(self: Any) -> Tensor:
        """Cut this tensor off from its history."""
        if self._view is not None:
            self._view.is_detached, self._node = True, None
        else:
            rebind(self, stop_gradient(read(self)))
        return self

    def add(self: Any, other: Any, *, alpha: Any = None) -> Tensor:
        """self + alpha * other."""
        return self + (other if alpha is None else _operand("add", self, other) * alpha)

    def sub(self: Any, other: Any, *, alpha: Any = None) -> Tensor:
        """self - alpha * other."""
        return self - (other if alpha is None else _operand("sub", self, other) * alpha)

    def addcmul(self: Any, first: Any, second: Any, /, *, value: Any = 1) -> Tensor:
        """self + value * first * second."""
        return self + value * _operand("addcmul", self, first) * second

    def addcdiv(self: Any, first: Any, second: Any, /, *, value: Any = 1) -> Tensor:
        """self + value * first / second."""
        return self + value * _operand("addcdiv", self, first) / second

    def lerp(self: Any, end: Any, weight: Any) -> Tensor:
        """The point the fraction `weight` of the way to `end`."""
        return self + weight * (end - self)

    def clamp_min(self: Any, min: Any) -> Tensor:
        """`clip` from below."""
        return elementwise.clip(self, min)

    def clamp_max(self: Any, max: Any) -> Tensor:
        """`clip` from above."""
        return elementwise.clip(self, None, max)

    def where(self: Any, condition: Any, other: Any) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
        return searching.where(condition, self, other)

    def new_full(
        self: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
    ) -> Tensor:
        """`gk.full` with this tensor's type and device."""
        return creation.full(size, fill_value, **_like(self, dtype, device, requires_grad))

    def new_tensor(
        self: Any, data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
    ) -> Tensor:
        """`gk.tensor` with this tensor's type and device."""
        return interchange.tensor(data, **_like(self, dtype, device, requires_grad))

    new_zeros, new_ones, new_empty = map(_maker, (creation.zeros, creation.ones, creation.empty))


ALIASES: dict[str, Callable[..., Any]] = {
    "mul": elementwise.multiply,
    "div": elementwise.divide,
    "neg": elementwise.negative,
    **COMPARISONS,
    "clamp": elementwise.clip,
    "clone": interchange.copy,
    "mm": products.matmul,
    "mv": products.matmul,
    "bmm": products.matmul,
    "movedim": manipulation.moveaxis,
    "unsqueeze": manipulation.expand_dims,
    "unbind": joining.unstack,
    "multinomial": random.multinomial,
    "repeat_interleave": joining.repeat,
    "reshape_as": Methods.view_as,
    "nelement": Methods.numel,
    "float": _conversion(dtypes.float32),
    "double": _conversion(dtypes.float64),
    "half": _conversion(dtypes.float16),
    "bfloat16": _conversion("bfloat16"),
    "byte": _conversion(dtypes.uint8),
    "short": _conversion(dtypes.int16),
    "int": _conversion(dtypes.int32),
    "long": _conversion(dtypes.int64),
    "bool": _conversion(dtypes.bool_),
}
_IN_PLACE = (
    "abs add addcdiv addcmul ceil clamp clamp_max clamp_min clip cos div exp floor lerp log masked_fill mul neg pow "
    "reciprocal relu round rsqrt scatter scatter_add sigmoid sign sin sqrt square sub tanh tril triu"
)


def _in_place(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)  # For its signature.
    def method(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return store(name, self, function(self, *arguments, **keywords))

    method.__name__, method.__doc__ = name, f"`{name[:-1]}`, in place."
    return method


def in_place_forms(methods: Mapping[str, Any]) -> dict[str, Callable[..., Tensor]]:
    return {f"{name}_": _in_place(f"{name}_", methods[name]) for name in _IN_PLACE.split()}
