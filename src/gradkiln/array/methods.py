"""The methods of `Tensor`: NumPy's, and PyTorch's where they can mean only one thing. Importing this attaches them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gradkiln.array import (
    autograd,
    creation,
    cumulative,
    elementwise,
    indexing,
    interchange,
    joining,
    manipulation,
    products,
    searching,
    sorting,
    special,
    statistics,
)
from gradkiln.array.inspection import API_VERSIONS
from gradkiln.array.linalg.norms import vector_norm
from gradkiln.array.operands import as_tensor
from gradkiln.array.operators import operators, store
from gradkiln.array.tensor import Tensor, device_of
from gradkiln.core import dtypes
from gradkiln.core.devices import CPU, CUDA, as_device
from gradkiln.core.shapes import normalize_axis


class Size(int):
    """The number of elements. Calling it, as PyTorch code does, explains the difference."""

    def __call__(self, *axis: Any, **keywords: Any) -> NoReturn:
        wanted = "".join(f"[{one}]" for one in (*axis, *keywords.values()))
        raise TypeError(
            f"size: x.size is the number of elements, as in NumPy; for PyTorch's call write x.shape{wanted}"
        )


def _sizes(arguments: tuple[Any, ...]) -> Any:
    """Sizes or axes given one by one, or as one sequence."""
    return arguments[0] if len(arguments) == 1 else arguments


class _Methods:
    """Each public name here becomes an attribute of `Tensor`."""

    @property
    def size(self: Any) -> Any:
        """The number of elements."""
        count = math.prod(self.shape)
        return Size(count) if type(count) is int else count

    @property
    def device(self: Any) -> str:
        return device_of(self)

    @property
    def itemsize(self: Any) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self: Any) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    T = property(manipulation.transpose, doc="The tensor with its axes reversed.")
    mT = property(manipulation.matrix_transpose, doc="The tensor with its last two axes exchanged.")
    at = property(indexing.At, doc="`x.at[index].set(value)` and `.add(value)` give an updated copy.")
    real = property(elementwise.real)
    imag = property(elementwise.imag)

    def numel(self: Any) -> Any:
        """The number of elements."""
        return math.prod(self.shape)

    def dim(self: Any) -> int:
        """The number of axes."""
        return self.ndim

    def is_floating_point(self: Any) -> bool:
        return self.dtype.kind == "f"

    def reshape(self: Any, *sizes: Any, shape: Any = None) -> Tensor:
        """The same elements in a new shape, given as a tuple or size by size. One size may be -1."""
        if sizes and shape is not None:
            raise TypeError(f"reshape: got both sizes {sizes} and shape={shape}; give one")
        return manipulation.reshape(self, _sizes(sizes) if shape is None else shape)

    def view(self: Any, *sizes: Any) -> Tensor:
        """PyTorch's name for `reshape`."""
        if not sizes or isinstance(sizes[0], type | np.dtype):
            raise TypeError("view: takes a shape; to convert the type use astype, and for a copy use clone")
        return manipulation.reshape(self, _sizes(sizes))

    def view_as(self: Any, other: Tensor) -> Tensor:
        """`reshape` to the shape of `other`."""
        return manipulation.reshape(self, other.shape)

    def permute(self: Any, *axes: Any) -> Tensor:
        """The tensor with its axes in the given order."""
        return manipulation.permute_dims(self, _sizes(axes))

    def transpose(self: Any, *axes: Any) -> Tensor:
        """The tensor with all its axes in the given order, or else reversed, as in NumPy."""
        # On a matrix, (1, 0) swaps the axes under either reading.
        if len(axes) == 2 and (self.ndim != 2 or normalize_axis("transpose", axes[0], 2) == 0):
            raise TypeError(
                f"transpose: x.transpose{axes} swaps two axes in PyTorch but gives the order of all axes in NumPy; "
                f"write x.swapaxes{axes} to swap, or x.permute(...) to order"
            )
        return manipulation.transpose(self, _sizes(axes) if axes else None)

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

    def repeat(self: Any, repeats: Any, *surplus: Any, axis: int | None = None) -> Tensor:
        """NumPy's repeat: each element, or each slice along `axis`, `repeats` times in a row."""
        if surplus:
            raise TypeError(
                f"repeat: x.repeat{(repeats, *surplus)} tiles in PyTorch but repeats elements in NumPy; "
                f"write gk.tile(x, {(repeats, *surplus)}), or x.repeat(count, axis=...)"
            )
        return joining.repeat(self, repeats, axis)

    def split(self: Any, *arguments: Any, **keywords: Any) -> NoReturn:
        """Refused, as NumPy and PyTorch read the argument differently. Use `gk.split`."""
        raise TypeError(f"split: {joining.SPLIT_AMBIGUITY}")

    def sort(self: Any, *arguments: Any, **keywords: Any) -> NoReturn:
        """Refused, as NumPy and PyTorch mean different things by it. Use `gk.sort`."""
        raise TypeError(f"sort: NumPy's x.sort() works in place, while {sorting.SORT_AMBIGUITY}")

    def norm(self: Any, p: float | str = "fro", dim: Any = None, keepdim: bool = False) -> Tensor:
        """PyTorch's p-norm of the elements along `dim`, or of all. For matrix norms see `gk.linalg.matrix_norm`."""
        return vector_norm(self, axis=dim, keepdims=keepdim, ord=2 if p == "fro" else p)

    def chunk(self: Any, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """At most `chunks` sections of one size, with a shorter last one, as in PyTorch."""
        if chunks < 1:
            raise ValueError(f"chunk: got {chunks} chunks; ask for at least 1")
        size = self.shape[normalize_axis("chunk", dim, self.ndim)]
        length = max(-(-size // chunks), 1)
        return tuple(joining.split(self, list(range(length, size, length)), dim))

    def gather(self: Any, dim: int, index: Any) -> Tensor:
        """PyTorch's `take_along_axis`, in which `index` may be shorter than the tensor on other axes."""
        index, axis = as_tensor("gather", index), normalize_axis("gather", dim, self.ndim)
        if index.ndim != self.ndim:
            raise ValueError(f"gather: an index of shape {index.shape} must have as many axes as x, {self.shape}")
        corner = tuple(slice(None if along == axis else size) for along, size in enumerate(index.shape))
        return searching.take_along_axis(self[corner], index, axis)

    def masked_fill(self: Any, mask: Any, value: Any) -> Tensor:
        """The tensor with `value` where `mask` holds."""
        return searching.where(mask, interchange.asarray(value, self.dtype), self)

    def to(self: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Tensor:
        """The tensor in another type or on another device ("cpu" or "cuda"), or like another tensor."""
        for target in targets:
            if isinstance(target, str) and not hasattr(dtypes, target) and target != "bool":
                device = target
            else:
                dtype, device = (target.dtype, target.device) if isinstance(target, Tensor) else (target, device)
        device = as_device("to", device)
        return interchange.astype(self, self.dtype if dtype is None else dtype, copy=False, device=device)

    def type_as(self: Any, other: Tensor) -> Tensor:
        """The tensor in the type of `other`."""
        return interchange.astype(self, other.dtype, copy=False)

    def to_device(self: Any, device: Any, /, *, stream: Any = None) -> Tensor:
        """The tensor on "cpu" or "cuda"."""
        if stream is not None:
            raise ValueError(f"to_device: got stream {stream!r}, but streams are not supported; leave it out")
        return self.to(device=as_device("to_device", device))

    def cpu(self: Any) -> Tensor:
        """The tensor on the CPU."""
        return self.to(device=CPU)

    def cuda(self: Any) -> Tensor:
        """The tensor on the GPU."""
        return self.to(device=CUDA)

    def contiguous(self: Any) -> Tensor:
        """The tensor itself: no operation depends on how it lies in memory."""
        return self

    def copy_(self: Any, source: Any) -> Tensor:
        """Write `source`, broadcast and converted, into this tensor."""
        return indexing.write("copy_", self, ..., source)

    def fill_(self: Any, value: Any) -> Tensor:
        """Set every element to `value`."""
        return indexing.write("fill_", self, ..., value)

    def zero_(self: Any) -> Tensor:
        """Set every element to zero."""
        return indexing.write("zero_", self, ..., 0)

    def add_(self: Any, other: Any, *, alpha: Any = None) -> Tensor:
        """Add `other`, times `alpha`, in place."""
        return store("add_", self, self + (other if alpha is None else other * alpha))

    def sub_(self: Any, other: Any, *, alpha: Any = None) -> Tensor:
        """Subtract `other`, times `alpha`, in place."""
        return store("sub_", self, self - (other if alpha is None else other * alpha))

    def addcmul_(self: Any, first: Any, second: Any, *, value: Any = 1) -> Tensor:
        """Add value * first * second in place."""
        return store("addcmul_", self, self + value * first * second)

    def addcdiv_(self: Any, first: Any, second: Any, *, value: Any = 1) -> Tensor:
        """Add value * first / second in place."""
        return store("addcdiv_", self, self + value * first / second)

    def lerp_(self: Any, end: Any, weight: Any) -> Tensor:
        """Move the fraction `weight` of the way to `end`, in place."""
        return store("lerp_", self, self + weight * (end - self))

    def __array_namespace__(self: Any, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"__array_namespace__: got version {api_version!r}; use one of {', '.join(API_VERSIONS)}")
        return sys.modules["gradkiln"]

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return interchange.DLPACK_CPU


def _in_place(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return store(name, self, function(self, *arguments, **keywords))

    method.__name__, method.__doc__ = name, f"`{name[:-1]}`, in place."
    return method


def _conversion(dtype: dtypes.DType) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return interchange.astype(self, dtype, copy=False)

    method.__doc__ = f"The tensor as {dtype}."
    return method


_SAME_NAME = {
    elementwise: "abs acos acosh asin asinh atan atanh ceil clip conj cos cosh exp expm1 floor isfinite isinf isnan "
    "log log10 log1p log2 logical_and logical_not logical_or maximum minimum nan_to_num pow reciprocal relu round "
    "rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc",
    statistics: "all amax amin any log_softmax logsumexp max mean min prod softmax std sum var",
    searching: "argmax argmin nonzero take",
    manipulation: "broadcast_to diagonal flatten flip moveaxis ravel squeeze swapaxes",
    joining: "roll tile",
    creation: "tril triu",
    products: "dot matmul trace",
    interchange: "astype copy",
    autograd: "backward",
    cumulative: "cumprod cumsum",
    sorting: "argsort",
    special: "digamma erf lgamma",
}
_OTHER_NAME: dict[str, Callable[..., Any]] = {
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__dlpack__": interchange.to_dlpack,
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "div": elementwise.divide,
    "neg": elementwise.negative,
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
    "clamp": elementwise.clip,
    "clone": interchange.copy,
    "mm": products.matmul,
    "bmm": products.matmul,
    "unsqueeze": manipulation.expand_dims,
    "unbind": joining.unstack,
    "repeat_interleave": joining.repeat,
    "reshape_as": _Methods.view_as,
    "float": _conversion(dtypes.float32),
    "double": _conversion(dtypes.float64),
    "int": _conversion(dtypes.int32),
    "long": _conversion(dtypes.int64),
    "bool": _conversion(dtypes.bool_),
}
_IN_PLACE = "abs ceil clamp clip div exp floor log masked_fill mul neg pow reciprocal relu round sigmoid sqrt tanh"


def _attach() -> None:
    methods = {name: getattr(module, name) for module, names in _SAME_NAME.items() for name in names.split()}
    methods |= {name: value for name, value in vars(_Methods).items() if callable(value) or type(value) is property}
    methods |= _OTHER_NAME | operators()
    methods |= {f"{name}_": _in_place(f"{name}_", methods[name]) for name in _IN_PLACE.split()}
    for name, method in methods.items():
        setattr(Tensor, name, method)


_attach()
