"""Reductions. `axis` is one axis, a tuple of them, or None for all."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln.core import dtypes
from gradkiln.core.basics import broadcast_to, cast, full, require_real, reshape, where
from gradkiln.core.dim import Dim
from gradkiln.core.dtypes import is_bool, is_complex, is_differentiable, is_float, is_unsigned
from gradkiln.core.node import Node
from gradkiln.core.shapes import kept_shape, normalize_axes, normalize_axis, without
from gradkiln.functions import stable
from gradkiln.functions.elementwise import isclose, truth
from gradkiln.primitives.arrays.cumulative import running_product
from gradkiln.primitives.arrays.movement import concatenate, move_axis, size_value, slice_axis, transpose
from gradkiln.primitives.arrays.reductions import Axes, reduce_max, reduce_min, reduce_sum, restore_axes
from gradkiln.primitives.complexes.parts import squared_magnitude
from gradkiln.primitives.elementwise.arithmetic import maximum
from gradkiln.primitives.elementwise.kinks import kink
from gradkiln.primitives.elementwise.logic import equal, isnan, not_equal
from gradkiln.tensors.arguments import accepts_dim, derived, pair_in_pytorch
from gradkiln.tensors.operands import inexact, node_of, promoted
from gradkiln.tensors.tensor import Tensor, read, wrap

__all__ = [
    "all", "allclose", "amax", "amin", "any", "array_equal", "average", "count_nonzero", "diff", "log_softmax",
    "logsumexp", "max", "mean", "min", "nanmean", "nansum", "prod", "softmax", "std", "sum", "trapezoid", "var",
]  # fmt: skip

Reduction = Callable[[Node, Axes], Node]


def reduced(function: str, node: Node, axis: Any, keepdims: bool, rule: Reduction) -> Tensor:
    """Apply `rule`, which takes increasing axes and drops them."""
    axes = tuple(sorted(normalize_axes(function, axis, node.ndim)))
    result = rule(node, axes)
    return derived(node, reshape(result, kept_shape(node.shape, axes)) if keepdims else result)


def _empty_dim(keywords: dict[str, Any]) -> str | None:
    if isinstance(keywords.get("dim"), tuple | list) and not keywords["dim"]:
        return "with no axes PyTorch reduces over all and NumPy over none; write axis=None for all, or axis=() for none"
    return None


def accepts_dims(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`accepts_dim` for a reduction that, in PyTorch, takes `dim=()` for every axis."""
    return accepts_dim(function, _empty_dim)


def accumulator(function: str, x: Any, dtype: Any) -> Node:
    """x in `dtype`, or else with narrow integers and bools widened so that a sum has room."""
    node = node_of(function, x)
    if dtype is not None:
        return cast(node, dtypes.as_dtype(function, dtype))
    return (
        node
        if is_differentiable(node.dtype)
        else cast(node, dtypes.uint64 if is_unsigned(node.dtype) else dtypes.int64)
    )


def _real(function: str, x: Any, dtype: Any) -> Node:
    return require_real(function, _inexact(function, x, dtype))


def _inexact(function: str, x: Any, dtype: Any) -> Node:
    if dtype is None:
        return inexact(node_of(function, x))
    if not is_differentiable(dtype := dtypes.as_dtype(function, dtype)):
        raise TypeError(f"{function}: got dtype={dtype}; compute in a float type, and convert the result with astype")
    return node_of(function, x, dtype)


def _count(node: Node, axes: Sequence[int]) -> Any:
    return math.prod([node.shape[axis] for axis in axes])


def mean_over(node: Node, axes: Sequence[int]) -> Node:
    return reduce_sum(node, axes) / size_value(_count(node, axes), node.dtype)


def _product(node: Node, axes: Axes) -> Node:
    """A tree of multiplications: unlike result / x, its derivatives are exact at zeros."""
    shape, count = without(node.shape, axes), _count(node, axes)
    if count == 0:
        return reduce_sum(node, axes) + 1
    rows = reshape(transpose(node, axes + without(tuple(range(node.ndim)), axes)), (count, *shape))
    if isinstance(count, Dim):  # A tree's depth needs the count, and a running product does not.
        factors = move_axis(concatenate([full((1, *shape), 1, node.dtype), rows], 0), 0, len(shape))
        return reshape(slice_axis(running_product(factors), len(shape), count, 1), shape)
    leftovers = []
    while count > 1:
        if count % 2:
            leftovers.append(slice_axis(rows, 0, count - 1, 1))
        count //= 2
        rows = slice_axis(rows, 0, 0, count) * slice_axis(rows, 0, count, count)
    return reshape(math.prod(leftovers, start=rows), shape)


def _any(node: Node, axes: Axes) -> Node:
    count = _count(node, axes)
    if isinstance(count, Dim) or count == 0:  # A maximum of nothing is an error, and a sum is not.
        return reduce_sum(cast(node, dtypes.int64), axes) > 0
    return reduce_max(node, axes)


@accepts_dims
def sum(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum, blocked so that long ones stay accurate. Integers and bools are summed in 64 bits."""
    node = accumulator("sum", x, dtype)
    return reduced("sum", node, axis, keepdims, _any if is_bool(node.dtype) else reduce_sum)


@accepts_dim
def prod(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product. Its derivatives are exact where x has zeros."""
    return reduced("prod", accumulator("prod", x, dtype), axis, keepdims, _product)


@accepts_dims
def mean(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The arithmetic mean. That of no elements is NaN."""
    return reduced("mean", _inexact("mean", x, dtype), axis, keepdims, mean_over)


def _extreme(name: str, rule: Reduction, summary: str) -> Callable[..., Tensor]:
    def function(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        if isinstance(axis, Tensor):
            raise TypeError(f"{name}: got a tensor as the axis; to compare two, use gk.{name[-3:]}imum(x, y)")
        return reduced(name, node_of(name, x), axis, keepdims, rule)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{summary}, or NaN if there is one. Ties share the derivative."
    advice = f"write x.{name}(axis=...) for the values, or gk.{name}_with_index(x, axis=...) for both"
    return accepts_dims(function) if name.startswith("a") else pair_in_pytorch(function, advice)


max = _extreme("max", reduce_max, "The largest element")
min = _extreme("min", reduce_min, "The smallest element")
amax = _extreme("amax", reduce_max, "The largest element")
amin = _extreme("amin", reduce_min, "The smallest element")


def _spread(name: str, finish: Callable[[Node], Node], summary: str) -> Callable[..., Tensor]:
    def function(
        x: Any,
        /,
        axis: Any = None,
        dtype: Any = None,
        *,
        correction: float = 0.0,
        keepdims: bool = False,
        ddof: float = 0,
    ) -> Tensor:
        if isinstance(axis, bool):
            raise TypeError(f"{name}: got {axis} as the axis; for PyTorch's unbiased flag write correction={int(axis)}")
        if correction and ddof:
            raise ValueError(f"{name}: got both correction= and ddof=, which mean the same; give one")

        def rule(node: Node, axes: Axes) -> Node:
            deviations = node - restore_axes(mean_over(node, axes), node, axes)
            if finish is stable.flat_sqrt and not is_complex(node.dtype):
                deviations = kink(deviations, axes)
            freedom = maximum(size_value(_count(node, axes), dtypes.float64) - (correction or ddof), 0)
            return finish(reduce_sum(squared_magnitude(deviations), axes) / cast(freedom, dtypes.part_of(node.dtype)))

        return reduced(name, _inexact(name, x, dtype), axis, keepdims, rule)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{summary}, dividing by the number of elements less `correction` (NumPy's `ddof`)."
    reason = "PyTorch divides by n - 1 and NumPy by n; with dim= or keepdim=, say which by correction=1 or correction=0"

    def ambiguity(keywords: dict[str, Any]) -> str | None:
        is_explicit = builtins.any(keywords.get(word) is not None for word in ("correction", "ddof", "unbiased"))
        return _empty_dim(keywords) if is_explicit else reason

    return accepts_dim(function, ambiguity, unbiased="correction")


var = _spread("var", lambda variance: variance, "The variance")
std = _spread("std", stable.flat_sqrt, "The standard deviation")


@accepts_dim
def logsumexp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow. Where every element is -inf it is -inf, with derivative 0."""
    return reduced("logsumexp", _real("logsumexp", x, None), axis, keepdims, stable.logsumexp)


@accepts_dim
def softmax(x: Any, /, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`, without overflow."""
    node = _real("softmax", x, None)
    return wrap(stable.softmax(node, normalize_axis("softmax", axis, node.ndim)))


@accepts_dim
def log_softmax(x: Any, /, axis: int = -1) -> Tensor:
    """log(softmax(x)), without underflow."""
    node = _real("log_softmax", x, None)
    return wrap(stable.log_softmax(node, normalize_axis("log_softmax", axis, node.ndim)))


@accepts_dim
def any(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return reduced("any", truth(node_of("any", x)), axis, keepdims, _any)


@accepts_dim
def all(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return reduced("all", truth(node_of("all", x)), axis, keepdims, lambda node, axes: ~_any(~node, axes))


@accepts_dims
def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return reduced("count_nonzero", cast(truth(node_of("count_nonzero", x)), dtypes.int64), axis, keepdims, reduce_sum)


@accepts_dims
def nansum(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum of the elements that are not NaN."""
    node = accumulator("nansum", x, None)
    return reduced("nansum", where(isnan(node), 0, node), axis, keepdims, reduce_sum)


@accepts_dims
def nanmean(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean of the elements that are not NaN."""

    def rule(node: Node, axes: Axes) -> Node:
        present = equal(node, node)
        return reduce_sum(where(present, node, 0), axes) / reduce_sum(cast(present, node.dtype), axes)

    return reduced("nanmean", _inexact("nanmean", x, None), axis, keepdims, rule)


def average(x: Any, /, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean under `weights`, which have the shape of x or lie along the one `axis`."""
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    values, shares = promoted("average", x, weights, floats=True, or_complex=True)
    if shares.shape != values.shape:
        axes = normalize_axes("average", axis, values.ndim)
        if len(axes) != 1 or shares.shape != (values.shape[axes[0]],):
            raise ValueError(
                f"average: got weights of shape {shares.shape} for shape {values.shape} and axis {axis}; "
                "give one weight for each element, or for each position along one axis"
            )
        shares = broadcast_to(reshape(shares, shares.shape + (1,) * (values.ndim - axes[0] - 1)), values.shape)
    return reduced(
        "average", values * shares, axis, keepdims, lambda node, axes: reduce_sum(node, axes) / reduce_sum(shares, axes)
    )


def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere, as a tensor of rank 0 that `if` and `assert` accept."""
    return all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a: Any, b: Any) -> Tensor:
    """Whether the shapes and all elements are equal, as a tensor of rank 0."""
    first, second = promoted("array_equal", a, b)
    return all(wrap(equal(first, second))) if first.shape == second.shape else wrap(full((), False, dtypes.bool_))


def _neighbours(node: Node, axis: int) -> tuple[Node, Node]:
    """`node` without its first slice along `axis`, and without its last."""
    if node.shape[axis] == 0:
        return node, node
    return slice_axis(node, axis, 1, node.shape[axis] - 1), slice_axis(node, axis, 0, node.shape[axis] - 1)


@accepts_dim
def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """Differences of neighbours along `axis`, taken `n` times, after adding `prepend` and `append` at the ends."""
    if n < 0:
        raise ValueError(f"diff: got n={n}; the order cannot be negative")
    parts = promoted("diff", *[part for part in (prepend, x, append) if part is not None])
    source = parts[prepend is not None]
    axis = normalize_axis("diff", axis, source.ndim)
    edge = kept_shape(source.shape, (axis,))
    parts = [part if part.ndim else broadcast_to(part, edge) for part in parts]
    if builtins.any(kept_shape(part.shape, (axis,)) != edge for part in parts):
        raise ValueError(f"diff: shapes {[part.shape for part in parts]} must agree on every axis but {axis}")
    node = concatenate(parts, axis) if n else source
    for _ in range(n):
        later, earlier = _neighbours(node, axis)
        node = not_equal(later, earlier) if is_bool(node.dtype) else later - earlier
    return derived(source, node)


@accepts_dim
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral of the samples `y` along `axis` by the trapezoid rule, at the points `x` or spaced by `dx`."""
    heights = _inexact("trapezoid", y, None)
    axis = normalize_axis("trapezoid", axis, heights.ndim)
    if x is not None:
        points = node_of("trapezoid", x)
        if isinstance(x, list | tuple) and is_float(points.dtype):  # Read again, with all the digits that y has.
            heights, points = promoted("trapezoid", wrap(heights), x)
        along = points.shape + (1,) * (heights.ndim - axis - 1) if points.ndim == 1 else points.shape
        dx = diff(wrap(reshape(points, along)), axis=axis - heights.ndim)
    later, earlier = _neighbours(heights, axis)
    areas = read(wrap(later + earlier) * dx)  # The spacing may add leading axes.
    return wrap(reduce_sum(areas, (axis + areas.ndim - heights.ndim,)) / 2)
