"""The methods of `Tensor`: NumPy's and the standard's are here, with the table of them all."""

from __future__ import annotations

import math
import sys
from typing import Any, NoReturn

from gradkiln.core.devices import as_device
from gradkiln.core.shapes import normalize_axis
from gradkiln.functions import (
    creation,
    cumulative,
    elementwise,
    indexing,
    interchange,
    joining,
    manipulation,
    products,
    reductions,
    searching,
    sorting,
    special,
)
from gradkiln.functions.dtypes import API_VERSIONS
from gradkiln.functions.methods import pytorch
from gradkiln.functions.methods.advice import explain_missing
from gradkiln.functions.methods.dispatch import array_function, array_ufunc, operator_priority
from gradkiln.functions.methods.operators import operators
from gradkiln.tensors import autograd, printing
from gradkiln.tensors.arguments import listed
from gradkiln.tensors.tensor import Tensor, device_of
from gradkiln.tensors.writing import replace_data


class Size(int):
    """The number of elements. Calling it, as PyTorch code does, explains the difference."""

    def __call__(self, *axis: Any, **keywords: Any) -> NoReturn:
        wanted = "".join(f"[{one}]" for one in (*axis, *keywords.values()))
        raise TypeError(
            f"size: x.size is the number of elements, as in NumPy; for PyTorch's call write x.shape{wanted}"
        )


class _Methods:
    """Each public name here becomes an attribute of `Tensor`."""

    @property
    def size(self: Any) -> int:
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

    @property
    def data(self: Any) -> Tensor:
        """The value with no derivative. Writing to it, as in `p.data -= step`, updates this tensor."""
        return self.detach()

    data = data.setter(replace_data)  # type: ignore[attr-defined]
    T = property(manipulation.transpose, doc="The tensor with its axes reversed.")
    mT = property(manipulation.matrix_transpose, doc="The tensor with its last two axes exchanged.")
    at = property(indexing.At, doc="`x.at[index].set(value)` and `.add(value)` give an updated copy.")
    real = property(elementwise.real)
    imag = property(elementwise.imag)

    def reshape(self: Any, *sizes: Any, shape: Any = None) -> Tensor:
        """The same elements in a new shape, given as a tuple or size by size. One size may be -1."""
        if sizes and shape is not None:
            raise TypeError(f"reshape: got both sizes {sizes} and shape={shape}; give one")
        return manipulation.reshape(self, listed(sizes) if shape is None else shape)

    def transpose(self: Any, *axes: Any) -> Tensor:
        """The tensor with all its axes in the given order, or else reversed, as in NumPy."""
        # On a matrix, (1, 0) swaps the axes under either reading.
        if len(axes) == 2 and (self.ndim != 2 or normalize_axis("transpose", axes[0], 2) == 0):
            raise TypeError(
                f"transpose: x.transpose{axes} swaps two axes in PyTorch but gives the order of all axes in NumPy; "
                f"write x.swapaxes{axes} to swap, or x.permute(...) to order"
            )
        return manipulation.transpose(self, listed(axes) if axes else None)

    def repeat(self: Any, repeats: Any, *surplus: Any, axis: int | None = None) -> Tensor:
        """NumPy's repeat: each element, or each slice along `axis`, `repeats` times in a row."""
        if surplus:
            raise TypeError(
                f"repeat: x.repeat{(repeats, *surplus)} tiles in PyTorch but repeats elements in NumPy; "
                f"write gk.tile(x, {(repeats, *surplus)}), or x.repeat(count, axis=...)"
            )
        return joining.repeat(self, repeats, axis)

    def to_device(self: Any, device: Any, /, *, stream: Any = None) -> Tensor:
        """The tensor on "cpu" or "cuda"."""
        if stream is not None:
            raise ValueError(f"to_device: got stream {stream!r}, but streams are not supported; leave it out")
        return interchange.astype(self, self.dtype, copy=False, device=as_device("to_device", device))

    def __array_namespace__(self: Any, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"__array_namespace__: got version {api_version!r}; use one of {', '.join(API_VERSIONS)}")
        return sys.modules["gradkiln"]

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return interchange.dlpack_device(self)


_SAME_NAME = {
    elementwise: "abs acos acosh angle asin asinh atan atan2 atanh ceil clip conj cos cosh exp expm1 floor "
    "floor_divide fmod "
    "isclose isfinite isinf isnan log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum "
    "nan_to_num pow reciprocal relu remainder round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc",
    reductions: "all allclose amax amin any count_nonzero log_softmax logsumexp max mean min nanmean nansum prod "
    "softmax std sum var",
    searching: "argmax argmin nonzero take",
    manipulation: "broadcast_to diagonal flatten moveaxis ravel squeeze swapaxes unflatten",
    joining: "diag roll",
    creation: "tril triu",
    products: "dot matmul outer trace",
    interchange: "astype copy",
    autograd: "backward",
    cumulative: "cumprod cumsum",
    sorting: "argsort topk",
    special: "digamma erf lgamma",
}
_SPECIAL = {
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__dlpack__": interchange.to_dlpack,
    "__array_function__": array_function,
    "__pandas_priority__": property(operator_priority),
    "__array_ufunc__": array_ufunc,
    "__repr__": printing.describe,
}


def _defined_in(holder: type) -> dict[str, Any]:
    found = {name: value for name, value in vars(holder).items() if callable(value) or type(value) is property}
    for name, value in found.items():
        if callable(value):
            value.__qualname__ = f"Tensor.{name}"  # Python puts this in its complaints about arguments.
    return found


def methods() -> dict[str, Any]:
    """All that `Tensor` is given, by name. `tools/write_stubs.py` declares the same to type checkers."""
    plain = {name: getattr(module, name) for module, names in _SAME_NAME.items() for name in names.split()}
    plain |= _defined_in(_Methods) | _defined_in(pytorch.Methods) | pytorch.ALIASES
    return plain | pytorch.in_place_forms(plain) | _SPECIAL | operators()


def attach_methods() -> None:
    for name, method in methods().items():
        setattr(Tensor, name, method)
    explain_missing(Tensor)
