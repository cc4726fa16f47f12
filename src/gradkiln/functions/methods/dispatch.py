"""What happens when a function of NumPy, or an operator of pandas, meets a tensor."""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from gradkiln.core.context import context
from gradkiln.core.dtypes import float32, float64, is_differentiable, is_float, is_integer
from gradkiln.functions import fourier, namespace, products
from gradkiln.functions.linalg import decompositions, elements, norms, systems
from gradkiln.tensors.operands import Scalar, is_weak, node_of
from gradkiln.tensors.tensor import Tensor, read, value_of, wrap

_LINEAR_ALGEBRA = {
    decompositions: "qr svd svdvals",
    elements: "cross diagonal outer trace",
    norms: "matrix_norm norm vector_norm",
    products: "matmul tensordot vecdot",
    systems: "det inv matrix_power slogdet solve",
}
_NOT_BY_NAME: dict[Any, Callable[..., Any] | None] = {
    **{
        getattr(np.linalg, name): getattr(home, name) for home, text in _LINEAR_ALGEBRA.items() for name in text.split()
    },
    np.linalg.matrix_transpose: namespace.matrix_transpose,
    # NumPy's defaults, and results that no one could take for PyTorch's pairs.
    np.linalg.cholesky: decompositions.cholesky_of_triangle,
    np.linalg.eigh: lambda a, UPLO="L": decompositions.eigh(a, UPLO),
    np.linalg.eigvalsh: lambda a, UPLO="L": decompositions.eigvalsh(a, UPLO),
    np.linalg.pinv: lambda a, rcond=1e-15, *, rtol=...: decompositions.pinv(a, rtol=rcond if rtol is ... else rtol),
    np.max: namespace.amax,
    np.min: namespace.amin,
    np.sort: lambda a, axis=-1, kind=None, *, stable=None: namespace.sort(a, axis=axis),
    np.median: lambda a, axis=None, *, keepdims=False: namespace.median(a, axis=axis, keepdims=keepdims),
    np.nanmedian: lambda a, axis=None, *, keepdims=False: namespace.nanmedian(a, axis=axis, keepdims=keepdims),
    # Callers expect Python's bools and NumPy's rules of promotion.
    **dict.fromkeys([np.allclose, np.array_equal, np.can_cast, np.result_type]),
}
_WRITERS = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_FAIL_IN_NUMPY = {np.linalg.cholesky, np.linalg.inv, np.linalg.matrix_power, np.linalg.solve}  # Where ours give NaN.
# Libraries call these as they would `np.asarray`, and pass the result to compiled code that takes only arrays.
_CONVERTERS = {np.atleast_1d, np.atleast_2d, np.broadcast_arrays, np.ravel}
# These read a Python integer as int64, where ours would give it the tensor's type and wrap.
_WIDENERS = {np.append, np.convolve, np.diff, np.dot, np.inner, np.kron, np.outer, np.polyval, np.vander}
_CONTAINERS = (list, tuple, deque)
_ABOVE_DATA_FRAMES = 5000


def _has_derivative(tensor: Tensor) -> bool:
    return tensor.requires_grad and not context.detaching


def _lost_derivative(name: str) -> TypeError:
    return TypeError(f"{name}: NumPy would lose this tensor's derivative; use gk's functions, or .detach() it first")


def _refused_write(name: str) -> TypeError:
    return TypeError(f"{name}: NumPy cannot write into a tensor; assign the result, or use x.at[index].add")


def operator_priority(self: Tensor) -> int:
    """pandas leaves an operator to an operand of higher priority. Its own would lose a derivative."""
    return _ABOVE_DATA_FRAMES if _has_derivative(self) else -1


def _plain(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if _has_derivative(value):
        raise _lost_derivative(name)
    return value_of(name, value)


def array_ufunc(self: Tensor, ufunc: np.ufunc, kind: str, /, *inputs: Any, **keywords: Any) -> Any:
    """A plain call goes to our function of that name, and any other to NumPy with the values."""
    own = getattr(namespace, ufunc.__name__, None) if kind == "__call__" and not keywords else None
    if own is None:
        name = ufunc.__name__ if kind == "__call__" else f"{ufunc.__name__}.{kind}"
        if any(isinstance(target, Tensor) for target in (inputs[:1] if kind == "at" else keywords.get("out", ()))):
            raise _refused_write(name)
        keywords = {key: _plain(name, value) for key, value in keywords.items()}
        return getattr(ufunc, kind)(*[_plain(name, value) for value in inputs], **keywords)
    if not all(map(is_weak, inputs)):
        return own(*inputs)
    # A run-time float stands for a Python float, of which NumPy would make a np.float64.
    result = own(*[wrap(node_of(ufunc.__name__, value, float64)) for value in inputs])
    return wrap(read(result), Scalar) if is_float(result.dtype) else result


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _CONTAINERS):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _values(value: Any) -> Any:
    if isinstance(value, _CONTAINERS):
        return (tuple if isinstance(value, tuple) else list)(map(_values, value))
    return value.numpy() if isinstance(value, Tensor) else value


def _holds_floats(result: Any) -> bool:
    arrays = [leaf for leaf in _leaves(result) if isinstance(leaf, np.ndarray | np.generic | float)]
    return any(np.issubdtype(np.asarray(array).dtype, np.inexact) for array in arrays)


def _is_narrower_than_numpys(function: Any, result: Any) -> bool:
    """Whether `result`, computed from integers alone, may have rounded or wrapped where NumPy takes 64 bits."""
    types = [leaf.dtype for leaf in _leaves(result) if isinstance(leaf, Tensor)]
    return float32 in types or (function in _WIDENERS and any(is_integer(one) and one.itemsize < 8 for one in types))


def _counterpart(function: Any) -> Callable[..., Any] | None:
    home = {"numpy": namespace, "numpy.fft": fourier}.get(function.__module__)
    by_name = getattr(home, function.__name__, None) if home else None
    return _NOT_BY_NAME.get(function, by_name)


@functools.cache
def _signature(function: Any) -> inspect.Signature | None:
    return inspect.signature(function) if inspect.isfunction(inspect.unwrap(function)) else None


def _respelled(function: Any, arguments: Any, keywords: Any) -> tuple[Any, Any]:
    """The call without what only repeats a default, and by position where it can be, since our names differ."""
    signature = _signature(function)
    if signature is None:
        return arguments, keywords
    call = signature.bind(*arguments, **keywords)
    for name, value in list(call.arguments.items()):
        default = signature.parameters[name].default
        if type(value) is type(default) and value == default:
            del call.arguments[name]
    return call.args, call.kwargs


def array_function(self: Tensor, function: Any, types: Collection[Any], arguments: Any, keywords: Any) -> Any:
    """A call goes to our function of that name if that can take it, and otherwise to NumPy with the values."""
    numpy_method = np.ndarray.__array_function__
    if not all(issubclass(kind, Tensor) or kind.__array_function__ is numpy_method for kind in types):
        return NotImplemented
    name = f"{function.__module__}.{function.__name__}"
    if isinstance(next(iter(arguments), None) if function in _WRITERS else keywords.get("out"), Tensor):
        raise _refused_write(name)
    tensors = [self, *[leaf for leaf in _leaves([*arguments, *keywords.values()]) if isinstance(leaf, Tensor)]]
    is_traced = any(read(tensor).value is None for tensor in tensors)
    has_derivative = not is_traced and any(map(_has_derivative, tensors))
    refusal = None
    if (own := _counterpart(function)) and (is_traced or has_derivative or function not in _CONVERTERS):
        positional, named = _respelled(function, arguments, keywords)
        try:
            result = own(*positional, **named)
        except (TypeError, ValueError, OverflowError) as error:  # NumPy has more options, and more types.
            refusal = error
        else:
            if function in _FAIL_IN_NUMPY and read(result).value is not None and not namespace.isfinite(result).all():
                function(*_values(positional), **named)  # Callers catch its LinAlgError.
            has_floats = any(is_differentiable(tensor.dtype) and type(tensor) is not Scalar for tensor in tensors)
            if has_floats or not _is_narrower_than_numpys(function, result):
                return result

    # A traced tensor stays: NumPy may want only its shape, and is refused its value.
    if is_traced and isinstance(refusal, ValueError):
        raise refusal
    if not is_traced:
        arguments, keywords = _values(arguments), {key: _values(value) for key, value in keywords.items()}
    if has_derivative and (function in _WRITERS or keywords.get("out") is not None):
        raise _lost_derivative(name)
    result = numpy_method(np.empty(0), function, (np.ndarray,), tuple(arguments), keywords)
    if has_derivative and _holds_floats(result):
        raise _lost_derivative(name) from refusal
    return result
