"""New tensors, copies, and tensors joined or rearranged."""

from __future__ import annotations

import functools
import math
from typing import Any

from gradkiln.core.basics import broadcast_to
from gradkiln.core.dim import UndecidableError, has_dims, plain
from gradkiln.core.dtypes import DType, complex128, float64, int64, is_complex, is_float
from gradkiln.core.node import constant
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.padding import pad
from gradkiln.primitives.arrays.movement import concatenate, flip, iota
from gradkiln.pytorch.arrays import array_of
from gradkiln.pytorch.operators import views
from gradkiln.pytorch.operators.table import (
    RULES,
    Real,
    axes_of,
    common,
    common_type,
    composition,
    default_float,
    pulled_back,
    rule,
    typed,
)
from gradkiln.tensors import lenses
from gradkiln.tensors.tensor import Tensor, read, wrap


def filled(shape: Any, value: Any, dtype: DType | None) -> Tensor:
    return wrap(broadcast_to(read(typed(value, dtype or common_type(value))), plain(tuple(shape))))


def _add_fillers() -> None:
    for name, value in {"empty": 0, "zeros": 0, "ones": 1}.items():
        rule(name)(lambda size, *, dtype, value=value: filled(size, value, dtype or default_float()))
        rule(f"{name}_like")(lambda x, *, dtype, value=value: filled(x.shape, value, dtype or x.dtype))
        rule(f"new_{name}")(lambda x, size, *, dtype, value=value: filled(size, value, dtype or x.dtype))


_add_fillers()
RULES["_efficientzerotensor"] = RULES["zeros"]
rule("empty_strided", "empty_permuted")(lambda size, strides, *, dtype: filled(size, 0, dtype or default_float()))
rule("new_empty_strided")(lambda x, size, strides, *, dtype: filled(size, 0, dtype or x.dtype))
rule("full")(lambda size, value, *, dtype: filled(size, value, dtype))
rule("full_like", "fill")(lambda x, value, *, dtype=None: filled(x.shape, value, dtype or x.dtype))
rule("new_full")(lambda x, size, value, *, dtype: filled(size, value, dtype or x.dtype))
rule("zero")(lambda x: filled(x.shape, 0, x.dtype))
rule("scalar_tensor")(lambda value, *, dtype: typed(value, dtype or default_float()))
rule("clone", "_to_copy", "lift_fresh_copy", "_local_scalar_dense")(lambda x, *, dtype=None: x)
composition("resize_as_")(lambda x, other, order: x.resize_(other.shape, memory_format=order))
rule("copy")(lambda x, source: filled(x.shape, source, x.dtype))
rule("eye")(lambda rows, columns=None, *, dtype: gk.eye(rows, columns, dtype=dtype or default_float()))


@rule("_new_zeros_with_same_feature_meta")
def _zero_tangent(x: Tensor, primal: Tensor, *, self_num_batch_dims: int) -> Tensor:
    return filled(x.shape[:self_num_batch_dims] + primal.shape, 0, primal.dtype)


@rule("arange")
def _arange(*bounds: Any, dtype: DType | None, real: Real) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_whole = all(isinstance(own, int) for own in (start, end, step))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    if not is_whole and dtype is not None and not is_float(dtype):
        start, step, count = int(start), int(step), len(real.results)
    if not has_dims((count, start, step)):
        return gk.arange(count, dtype=int64 if is_whole else float64) * step + start
    return wrap(iota(plain(count))) * step + start


@rule("bartlett_window", "blackman_window", "hamming_window", "kaiser_window", "fft_fftfreq", "fft_rfftfreq")
def _table(length: Any, *options: Any, dtype: DType | None, real: Real) -> Tensor:
    """No tensor goes into it, so PyTorch's own values are a constant."""
    if has_dims((length,)):
        raise UndecidableError("it makes a window or frequencies of that length")
    return wrap(constant(array_of(real.results).copy()))


@rule("linspace")
def _linspace(start: Any, end: Any, steps: Any, *, dtype: DType | None) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    dtype = dtype or (own if is_complex(own := common_type(start, end)) else default_float())
    start, end = (typed(typed(own, dtype), complex128 if is_complex(dtype) else float64) for own in (start, end))
    turns, last = gk.arange(steps, dtype=float64), typed(steps - 1, float64)
    step = (end - start) / gk.maximum(last, 1)
    return gk.where(turns < gk.maximum((last + 1) // 2, 1), start + step * turns, end - step * (last - turns))


@rule("logspace")
def _logspace(start: Any, end: Any, steps: Any, base: float, *, dtype: DType | None) -> Tensor:
    wide = complex128 if is_complex(common_type(start, end)) or (dtype is not None and is_complex(dtype)) else float64
    return gk.pow(typed(base, wide), _linspace(start, end, steps, dtype=wide))


@rule("cat")
def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    # An empty vector may stand beside tensors of any rank.
    parts = [own for own in common(*tensors) if plain(own.shape) != (0,)] or tensors[:1]
    return wrap(concatenate([*map(read, parts)], dim % parts[0].ndim))


rule("stack")(lambda tensors, dim: gk.stack(common(*tensors), axis=dim))
rule("flip")(lambda x, dims: wrap(flip(read(x), axes_of(dims, x.ndim))) if dims else x)
rule("repeat")(lambda x, repeats: gk.tile(x, tuple(repeats)))
rule("tril")(lambda x, diagonal: gk.tril(x, k=diagonal))
rule("triu")(lambda x, diagonal: gk.triu(x, k=diagonal))


@rule("roll")
def _roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    return x if not x.ndim else gk.roll(x, tuple(shifts), axis=tuple(dims)) if dims else gk.roll(x, shifts[0])


@rule("constant_pad_nd")
def _constant_pad(x: Tensor, widths: list[Any], value: Any) -> Tensor:
    filler: Any = typed(value, x.dtype)
    return pad(x, widths, value=filler)


def _pad_backward(mode: str, gradient: Tensor, x: Tensor, widths: list[Any]) -> Tensor:
    return pulled_back(lambda own: pad(own, widths, mode), gradient, x)


def _add_paddings() -> None:
    for name, mode in {"reflection": "reflect", "replication": "replicate"}.items():
        names = [f"{name}_pad{rank}d" for rank in (1, 2, 3)]
        rule(*names)(functools.partial(pad, mode=mode))
        rule(*[f"{forward}_backward" for forward in names])(functools.partial(_pad_backward, mode))


_add_paddings()


def _add_views() -> None:
    """A view's backward operation and its scatter both put a part into a whole."""
    for name, steps in {"slice": views.sliced, "select": views.selected, "diagonal": views.diagonal}.items():

        def scattered(x: Tensor, part: Tensor, *others: Any, steps: Any = steps) -> Tensor:
            return wrap(lenses.put(steps(plain(x.shape), *others), read(x), read(typed(part, x.dtype))))

        def backward(gradient: Tensor, shape: list[Any], *others: Any, steps: Any = steps) -> Tensor:
            whole = filled(shape, 0, gradient.dtype)
            return pulled_back(lambda x: wrap(lenses.get(steps(plain(x.shape), *others), read(x))), gradient, whole)

        rule(f"{name}_scatter")(scattered)
        rule(f"{name}_backward")(backward)


_add_views()


@rule("diag_embed")
def _diagonal_matrices(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    size = x.shape[-1] + abs(offset)
    rows = pad(x, (max(-offset, 0), max(offset, 0)))[..., None]
    matrices = gk.where(gk.arange(size)[:, None] + offset == gk.arange(size), rows, typed(0, x.dtype))
    return gk.moveaxis(matrices, (-2, -1), (first, second))


@rule("unfold_backward")
def _unfold_backward(gradient: Tensor, shape: list[Any], *others: Any) -> Tensor:
    steps = views.unfolded(plain(tuple(shape)), *others)
    return pulled_back(lambda x: wrap(lenses.get(steps, read(x))), gradient, filled(shape, 0, gradient.dtype))
