"""Normalisation. A variance is taken after subtracting the mean, so a large offset costs no precision."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradkiln.core.basics import full, reshape, where
from gradkiln.core.dim import is_negative
from gradkiln.core.node import Node, scalar, stop_gradient
from gradkiln.core.shapes import Shape, as_shape, kept_shape, normalize_axes
from gradkiln.eager import normalization as eager
from gradkiln.eager.layer import kernels_for
from gradkiln.functions.linalg.norms import flat_norm
from gradkiln.functions.reductions import mean_over
from gradkiln.nn import sharding
from gradkiln.nn.arguments import along, float_input, number, weight_for, whole_number
from gradkiln.primitives.arrays import moments
from gradkiln.primitives.arrays.movement import size_value
from gradkiln.primitives.arrays.reductions import reduce_sum, restore_axes
from gradkiln.primitives.control.host import check
from gradkiln.primitives.elementwise.transcendental import sqrt
from gradkiln.tensors.autograd import no_grad
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import mutate

Axes = tuple[int, ...]
Standardized = tuple[Node, Node, Node]
"""A result, and the means and biased variances that it used, in any shape."""

_MORE_VALUES = "use a larger batch, drop a last batch of one, or call model.eval() to predict"


def _moments_of_shards(x: Node, axes: Axes, collectives: sharding.Collectives) -> tuple[Node, Node, Node, Node]:
    """`x` less the mean of the whole batch of which it is a shard; that mean; its variance; and its count."""
    own_count = size_value(math.prod(x.shape[axis] for axis in axes), x.dtype)
    total, count = collectives.add_up([reduce_sum(x, axes), own_count], x.shape[0])
    count = stop_gradient(count)
    check(
        count > 1, f"batch_norm: all ranks together have no more than one value a channel; {_MORE_VALUES}", ValueError
    )
    mean = restore_axes(total / count, x, axes)
    centred = x - mean
    (squares,) = collectives.add_up([reduce_sum(centred * centred, axes)], x.shape[0])
    return centred, mean, restore_axes(squares / count, x, axes), count


def _scaled(function: str, centred: Node, variance: Node, eps: Any) -> Node:
    return centred * (1 / sqrt(variance + number(function, eps, centred.dtype)))


def _standardized(function: str, axes: Axes, eps: Any, x: Node) -> Standardized:
    scaled, mean, variance = moments.standardize(x, node_of(function, eps, x.dtype), axes)
    return scaled, mean, variance


def _affine(function: str, x: Node, weight: Any, bias: Any, shape: Shape, axis: int) -> Node:
    """Scale and shift by tensors of `shape`, which lies in `x` from `axis` on."""
    spread = shape + (1,) * (x.ndim - axis - len(shape))
    if weight is not None:
        x = x * reshape(weight_for(function, "the weight", weight, x, shape), spread)
    return x if bias is None else x + reshape(weight_for(function, "the bias", bias, x, shape), spread)


def _normalized(
    function: str,
    x: Node,
    standardize: Callable[[Node], Standardized],
    plan: Callable[[], eager.Plan],
    weight: Any,
    bias: Any,
    shape: Shape,
    axis: int,
    eps: Any,
) -> Standardized:
    """`standardize` and then `_affine`. For a large input with a value that is one operation, which follows `plan`."""
    if kernels_for(x) and isinstance(eps, int | float) and (planned := plan()).is_worthwhile:
        operands = (
            x,
            *[
                full(shape, neutral, x.dtype) if given is None else weight_for(function, name, given, x, shape)
                for name, given, neutral in (("the weight", weight, 1), ("the bias", bias, 0))
            ],
        )

        def compose(x: Node, weight: Node, bias: Node) -> Node:
            return _affine(function, standardize(x)[0], wrap(weight), wrap(bias), shape, axis)

        if library := kernels_for(*operands):
            return eager.normalize(library, planned, compose, operands, eps)
    scaled, mean, variance = standardize(x)
    return _affine(function, scaled, weight, bias, shape, axis), mean, variance


def _last_axes(function: str, x: Node, normalized_shape: Any) -> tuple[Shape, Axes]:
    shape = as_shape(function, normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{function}: got shape {x.shape}; its last axes must be normalized_shape={shape}")
    return shape, tuple(range(x.ndim - len(shape), x.ndim))


def _with_channels(function: str, input: Any) -> Node:
    x = float_input(function, input)
    if x.ndim < 2:
        raise ValueError(f"{function}: got shape {x.shape}; pass (batch, channels, ...)")
    return x


def layer_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Bring the last axes, of `normalized_shape`, to mean 0 and variance 1; then scale and shift."""
    x = float_input("layer_norm", input)
    shape, axes = _last_axes("layer_norm", x, normalized_shape)
    standardize = partial(_standardized, "layer_norm", axes, eps)
    plan = partial(eager.over_rows, x.shape, axes[0], centres=True)
    return wrap(_normalized("layer_norm", x, standardize, plan, weight, bias, shape, axes[0], eps)[0])


def rms_norm(input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    """Bring the last axes to a mean square of 1, then scale. `eps` defaults to the type's machine epsilon."""
    x = float_input("rms_norm", input)
    shape, axes = _last_axes("rms_norm", x, normalized_shape)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps

    def standardize(x: Node) -> Standardized:
        squares = restore_axes(mean_over(x * x, axes), x, axes)
        return _scaled("rms_norm", x, squares, eps), scalar(0, x.dtype), squares

    plan = partial(eager.over_rows, x.shape, axes[0], centres=False)
    return wrap(_normalized("rms_norm", x, standardize, plan, weight, None, shape, axes[0], eps)[0])


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Bring each group of each example's channels to mean 0 and variance 1; then scale and shift each channel."""
    x = _with_channels("group_norm", input)
    if x.shape[1] % whole_number("group_norm", "num_groups", num_groups):
        raise ValueError(f"group_norm: got shape {x.shape}; axis 1 must be a multiple of num_groups={num_groups}")

    def standardize(x: Node) -> Standardized:
        groups = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
        scaled, mean, variance = _standardized("group_norm", tuple(range(2, groups.ndim)), eps, groups)
        return reshape(scaled, x.shape), mean, variance

    plan = partial(eager.over_groups, x.shape, num_groups)
    return wrap(_normalized("group_norm", x, standardize, plan, weight, bias, x.shape[1:2], 1, eps)[0])


def batch_norm(
    input: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel (axis 1) by the running statistics.

    While `training` it uses those of the batch instead, and moves the running ones towards them by `momentum`.
    """
    return normalize_batch(input, running_mean, running_var, weight, bias, training, momentum, eps, across_ranks=True)


def normalize_batch(
    input: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: Any,
    eps: float,
    *,
    across_ranks: bool,
) -> Tensor:
    """`batch_norm`. Without `across_ranks` the input is the whole batch, also in data-parallel training."""
    x = _with_channels("batch_norm", input)
    channels, axes = x.shape[1:2], (0, *range(2, x.ndim))
    given = {"running_mean": running_mean, "running_var": running_var}
    running = [weight_for("batch_norm", name, kept, x, channels) for name, kept in given.items() if kept is not None]
    if len(running) != 2 and (running or not training):
        raise ValueError("batch_norm: give both running_mean and running_var, or with training=True neither")
    if not training:
        mean, variance = (along(statistic, 1, x.ndim) for statistic in running)
        return wrap(_affine("batch_norm", _scaled("batch_norm", x - mean, variance, eps), weight, bias, channels, 1))
    count = math.prod(x.shape[axis] for axis in axes)
    operands = [x, *(read(tensor) for tensor in (weight, bias) if isinstance(tensor, Tensor))]
    collectives = sharding.for_statistics(operands) if across_ranks else None
    if collectives is not None:
        centred, mean, variance, size = _moments_of_shards(x, axes, collectives)
        result = _affine("batch_norm", _scaled("batch_norm", centred, variance, eps), weight, bias, channels, 1)
    elif count != 0 and is_negative(count - 2):  # A run-time size is asked too, which `==` would not do.
        raise ValueError(
            f"batch_norm: got shape {x.shape}, but training needs more than one value a channel; {_MORE_VALUES}"
        )
    else:
        standardize, plan = partial(_standardized, "batch_norm", axes, eps), partial(eager.over_batch, x.shape)
        result, mean, variance = _normalized("batch_norm", x, standardize, plan, weight, bias, channels, 1, eps)
        size = size_value(count, x.dtype)
    if running and (count != 0 or collectives is not None):
        if not all(isinstance(kept, Tensor) for kept in given.values()):
            raise TypeError("batch_norm: training updates running_mean and running_var in place; pass tensors")
        with no_grad():
            rate = node_of("batch_norm", momentum, x.dtype)
            for kept, old, new in zip(given.values(), running, [mean, variance * (size / (size - 1))]):
                assert kept is not None
                mutate("batch_norm", kept, stop_gradient(old * (1 - rate) + reshape(new, channels) * rate))
    return wrap(result)


def instance_norm(
    input: Any,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Bring each channel (axis 1) of each example to mean 0 and variance 1; then scale and shift each channel.

    Running statistics move towards the batch's mean of those. Without `use_input_stats` they are used instead.
    """
    x = _with_channels("instance_norm", input)
    channels, axes = x.shape[1:2], tuple(range(2, x.ndim))
    given = {"running_mean": running_mean, "running_var": running_var}
    running = [weight_for("instance_norm", name, kept, x, channels) for name, kept in given.items() if kept is not None]
    if len(running) != 2 and (running or not use_input_stats):
        raise ValueError("instance_norm: give both running_mean and running_var, or with use_input_stats=True neither")
    if not use_input_stats:
        return batch_norm(wrap(x), running_mean, running_var, weight, bias, eps=eps)
    if is_negative((count := math.prod(x.shape[2:])) - 2):
        raise ValueError(f"instance_norm: got shape {x.shape}; each channel of an example needs more than one value")
    standardize = partial(_standardized, "instance_norm", axes, eps)
    plan = partial(eager.over_groups, x.shape, x.shape[1])
    result, mean, variance = _normalized("instance_norm", x, standardize, plan, weight, bias, channels, 1, eps)
    if running:
        if not isinstance(running_mean, Tensor) or not isinstance(running_var, Tensor):
            raise TypeError("instance_norm: running_mean and running_var are updated in place; pass tensors")
        collectives = sharding.for_statistics([result])
        with no_grad():
            rate, size = node_of("instance_norm", momentum, x.dtype), size_value(count, x.dtype)
            mean, variance = (reshape(each, kept_shape(x.shape, axes)) for each in (mean, variance))
            sums = [stop_gradient(reduce_sum(each, (0, *axes))) for each in (mean, variance * (size / (size - 1)))]
            sums.append(size_value(x.shape[0], x.dtype))
            *totals, examples = sums if collectives is None else collectives.add_up(sums, x.shape[0])
            for kept, old, total in zip((running_mean, running_var), running, totals):
                moved = where(examples > 0, old * (1 - rate) + total / examples * rate, old)
                mutate("instance_norm", kept, stop_gradient(moved))
    return wrap(result)


def normalize(input: Any, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the `p`-norm along `dim`, or by `eps` where that is larger."""
    x = float_input("normalize", input)
    axes = tuple(sorted(normalize_axes("normalize", dim, x.ndim)))
    norm = restore_axes(flat_norm("normalize", x, axes, p), x, axes)
    floor = number("normalize", eps, x.dtype)
    return wrap(x / where(norm < floor, floor, norm))
