"""Counter-based random numbers: word n of a stream is SplitMix64's mixer applied to key + n * gamma.

Only elementwise primitives are used, so every back end gives the same stream.
"""

from __future__ import annotations

import math
import numbers
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradkiln.core import dtypes
from gradkiln.core.basics import beside, broadcast_to, cast, reshape, where
from gradkiln.core.context import context
from gradkiln.core.dim import Dim, is_negative
from gradkiln.core.dtypes import DType, as_dtype, float32, float64, int32, int64, is_float, is_integer, uint64
from gradkiln.core.locking import holding
from gradkiln.core.node import Node, RunTimeValue, scalar, stop_gradient
from gradkiln.core.shapes import Shape, as_shape, broadcast_shapes, normalize_axis
from gradkiln.functions import draws
from gradkiln.functions.draws import GAMMA
from gradkiln.functions.indexing import take_along
from gradkiln.primitives.arrays.cumulative import running_sum
from gradkiln.primitives.arrays.indexing import checked_index
from gradkiln.primitives.arrays.movement import iota, size_value, slice_axis
from gradkiln.primitives.arrays.ordering import argsort, search_sorted
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.control.host import check
from gradkiln.primitives.elementwise.arithmetic import absolute, floor, minimum
from gradkiln.primitives.elementwise.logic import bitwise_right_shift, equal
from gradkiln.primitives.elementwise.transcendental import cos, exp, log, log1p, sigmoid, sqrt
from gradkiln.primitives.elementwise.words import mix, unit_interval
from gradkiln.tensors.operands import eagerly, is_weak, node_of, promoted
from gradkiln.tensors.scope import StreamPosition, lanes
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import Tensor, read, value_of, wrap
from gradkiln.tensors.writing import assign, mutate

_LOW_HALF = 0xFFFFFFFF
_counter_locks: dict[int, threading.RLock] = {}  # By process, as a fork may copy a lock that another thread holds.


def _high_product(first: Node, second: Node) -> Node:
    """The upper 64 bits of a 128-bit product."""
    first_high, second_high = bitwise_right_shift(first, 32), bitwise_right_shift(second, 32)
    first_low, second_low = first & _LOW_HALF, second & _LOW_HALF
    middle = first_high * second_low + bitwise_right_shift(first_low * second_low, 32)
    other = first_low * second_high + (middle & _LOW_HALF)
    return first_high * second_high + bitwise_right_shift(middle, 32) + bitwise_right_shift(other, 32)


def _key_of(function: str, seed: Any) -> Node:
    if seed is None and context.scope is not None:  # A seed taken now would be the same on every compiled call.
        return default_generator._words(())
    if seed is None:
        seed = int.from_bytes(os.urandom(8))
    if isinstance(seed, numbers.Integral) and not isinstance(seed, RunTimeValue):
        if not 0 <= int(seed) < 2**64:
            raise ValueError(f"{function}: got the seed {seed}; use an integer from 0 to 2**64 - 1")
        return mix(scalar(int(seed), uint64))
    if not isinstance(seed, Tensor | np.ndarray | np.generic) or seed.shape or not is_integer(seed.dtype):
        raise TypeError(f"{function}: got the seed {seed!r:.60}; use one integer, or None for a fresh seed")
    return mix(node_of(function, seed, uint64))


def _float_type(function: str, dtype: Any, *parameters: Any) -> DType:
    """The type asked for, or else that of the parameters."""
    if dtype is None:
        return promoted(function, *parameters, floats=True)[0].dtype if parameters else dtypes.default_float()
    if not is_float(named := as_dtype(function, dtype)):
        raise TypeError(f"{function}: got dtype {named}; use float32 or float64, or draw with gk.random.integers")
    return named


def _shape_of(function: str, size: Any, *parameters: Node) -> Shape:
    shapes = [parameter.shape for parameter in parameters]
    if size is None:
        return broadcast_shapes(function, *shapes)
    shape = as_shape(function, size)
    if broadcast_shapes(function, shape, *shapes) != shape:
        raise ValueError(f"{function}: parameters of shapes {shapes} do not broadcast to size {shape}; enlarge size")
    return shape


def require(holds: Node, message: str) -> None:
    """Raise now if the parameters' values are known, and otherwise when the graph runs."""
    if holds.value is None:
        check(holds, message, ValueError)
    elif not holds.value.all():
        raise ValueError(message)


def _checked(result: Node, holds: Node, message: str) -> Node:
    """An integer `result` that compiled code refuses to give where `holds` is false."""
    if holds.value is not None:
        return result
    return result + cast(checked_index(cast(~holds, int64), 1, message), result.dtype)


class Generator(Stateful):
    """A stream of random numbers. Under `jit`, `scan` and `vmap`, every call, step and example gets new ones.

    `seed` is an integer, an integer tensor of rank 0, or None for one from the operating system.
    """

    def __init__(self, seed: Any = None) -> None:
        self.key = wrap(_key_of("Generator", seed))
        self.counter = wrap(scalar(0, uint64), StreamPosition)
        self._private_lanes = len(lanes())  # Made inside `vmap`, it belongs to one example.

    def seed(self, seed: Any = None) -> None:
        """Start the stream of `seed` from its beginning. Compiled functions see this without compiling again."""
        assign(self.key, _key_of("seed", seed))
        assign(self.counter, scalar(0, uint64))

    def get_state(self) -> dict[str, np.ndarray]:
        """The key and the counter, as uint64 arrays of rank 0."""
        return {name: value_of("get_state", getattr(self, name)).copy() for name in ("key", "counter")}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continue from what `get_state` gave."""
        if not isinstance(state, Mapping) or set(state) != {"key", "counter"}:
            raise ValueError(f"set_state: got {state!r:.80}; pass the dict of 'key' and 'counter' from get_state()")
        key, counter = (
            node_of("set_state", state[name], uint64 if type(state[name]) is int else None)
            for name in ("key", "counter")
        )
        if key.type != ((), uint64) or counter.type != ((), uint64):
            raise ValueError(f"set_state: got {key} and {counter}; both must be uint64 of rank 0, as get_state() gives")
        assign(self.key, key)
        assign(self.counter, counter)

    def _advance(self, count: Node) -> Node:
        start = read(self.counter)
        assign(self.counter, start + count)
        return start

    def _reserve(self, count: Any) -> tuple[Node, Node]:
        """The first of so many words of the stream before it is mixed, and the step from each to the next.

        The examples of a `vmap` take turns, word by word, and so share none even if some draw more than others.
        """
        offset, stride = scalar(0, uint64), 1
        for lane, size in lanes()[self._private_lanes :]:
            offset = offset + cast(read(lane), uint64) * size_value(stride, uint64)
            stride = stride * size
        lock = _counter_locks.setdefault(os.getpid(), threading.RLock())
        start = holding(lock, self._advance, size_value(count * stride, uint64))
        return read(self.key) + (start + (offset + 1)) * GAMMA, size_value(stride, uint64) * GAMMA

    def _words(self, shape: Shape) -> Node:
        first, step = self._reserve(count := math.prod(shape))
        return mix(reshape(iota(count, uint64), shape) * step + first)

    def _uniform(self, shape: Shape, dtype: DType) -> Node:
        return unit_interval(self._words(shape), dtype)

    def _normal(self, shape: Shape, dtype: DType) -> Node:
        """Box and Muller's transform. One word has enough bits for both numbers of a float32."""
        if dtype == float32:
            word = self._words(shape)
            radial = (cast(cast(bitwise_right_shift(word, 33), int32), dtype) + 0.5) * 2.0**-31
            turn = cast(cast(word & 0xFFFFFF, int32), dtype) * 2.0**-24
        else:
            radial, turn = 1 - self._uniform(shape, dtype), self._uniform(shape, dtype)
        return sqrt(log(radial) * -2) * cos(turn * math.tau)

    def _below(self, shape: Shape, span: Node) -> Node:
        """uint64 in [0, span), where 0 stands for 2**64. With 128 bits to scale, no value is measurably favoured."""
        upper, lower = self._words(shape), self._words(shape)
        carried = _high_product(lower, span)
        scaled = _high_product(upper, span) + cast(upper * span + carried < carried, uint64)
        return where(equal(span, 0), upper, scaled)

    def random(self, size: Any = None, dtype: Any = None) -> Tensor:
        """Floats in [0, 1)."""
        return wrap(self._uniform(_shape_of("random", size), _float_type("random", dtype)))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = None) -> Tensor:
        """Floats between `low` and `high`, differentiable in both."""
        dtype = _float_type("uniform", dtype, low, high)
        low, high = node_of("uniform", low, dtype), node_of("uniform", high, dtype)
        shape = _shape_of("uniform", size, low, high)
        require(~(high < low), "uniform: high is below low; swap them")
        return wrap(low + (high - low) * beside(self._uniform(shape, dtype), low, high))

    def standard_normal(self, size: Any = None, dtype: Any = None) -> Tensor:
        """Normal numbers of mean 0 and standard deviation 1."""
        return wrap(self._normal(_shape_of("standard_normal", size), _float_type("standard_normal", dtype)))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = None) -> Tensor:
        """Normal numbers of mean `loc` and standard deviation `scale`, differentiable in both."""
        dtype = _float_type("normal", dtype, loc, scale)
        loc, scale = node_of("normal", loc, dtype), node_of("normal", scale, dtype)
        shape = _shape_of("normal", size, loc, scale)
        require(~(scale < 0), "normal: scale is negative; pass a standard deviation of 0 or more")
        return wrap(loc + scale * beside(self._normal(shape, dtype), loc, scale))

    def exponential(self, scale: Any = 1.0, size: Any = None, dtype: Any = None) -> Tensor:
        """Exponential numbers of mean `scale`, differentiable in it."""
        scale = node_of("exponential", scale, _float_type("exponential", dtype, scale))
        shape = _shape_of("exponential", size, scale)
        require(~(scale < 0), "exponential: scale is negative; pass a mean of 0 or more")
        return wrap(scale * -log1p(-beside(self._uniform(shape, scale.dtype), scale)))

    def _keyed(self, sampler: Callable[..., Node], shape: Shape, *parameters: Node) -> Node:
        """One of the samplers in `draws`."""
        wide = [broadcast_to(cast(parameter, float64), shape) for parameter in parameters]
        return sampler(beside(self._words(shape), *parameters), *wide)

    def _log_gamma(self, concentration: Tensor, shape: Shape) -> Tensor:
        return wrap(self._keyed(draws.log_gamma, shape, read(concentration)))

    def _beta(self, a: Tensor, b: Tensor, shape: Shape) -> Tensor:
        first, second = (read(self._log_gamma(each, shape)) for each in (a, b))
        return wrap(cast(sigmoid(first - second), a.dtype))

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None, dtype: Any = None) -> Tensor:
        """Gamma numbers of mean `shape * scale`, differentiable in both."""
        dtype = _float_type("gamma", dtype, shape, scale)
        shape, scale = node_of("gamma", shape, dtype), node_of("gamma", scale, dtype)
        require((shape > 0) & (scale >= 0), "gamma: shape must be positive, and scale 0 or more")
        logarithm = self._keyed(draws.log_gamma, _shape_of("gamma", size, shape, scale), shape)
        return wrap(cast(exp(logarithm), dtype) * scale)

    def beta(self, a: Any, b: Any, size: Any = None, dtype: Any = None) -> Tensor:
        """Beta numbers of mean `a / (a + b)`, differentiable in both."""
        dtype = _float_type("beta", dtype, a, b)
        a, b = node_of("beta", a, dtype), node_of("beta", b, dtype)
        require((a > 0) & (b > 0), "beta: a and b must be positive")
        return self._beta(wrap(a), wrap(b), _shape_of("beta", size, a, b))

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Tensor:
        """Counts of independent events, of which `lam` are expected."""
        lam = stop_gradient(node_of("poisson", lam, float64))
        require((lam >= 0) & (lam <= draws.LARGEST_COUNT), "poisson: lam must be from 0 to 2**52")
        return wrap(cast(self._keyed(draws.poisson, _shape_of("poisson", size, lam), lam), int64))

    def binomial(self, n: Any, p: Any, size: Any = None) -> Tensor:
        """Counts of successes in `n` trials, each with probability `p`."""
        n, p = (stop_gradient(node_of("binomial", each, float64)) for each in (n, p))
        is_count = (n >= 0) & (n <= draws.LARGEST_COUNT) & equal(n, floor(n))
        require(is_count & (p >= 0) & (p <= 1), "binomial: n must be a whole number from 0 to 2**52, and p in [0, 1]")
        return wrap(cast(self._keyed(draws.binomial, _shape_of("binomial", size, n, p), n, p), int64))

    def bernoulli(self, p: Any = 0.5, size: Any = None) -> Tensor:
        """A bool mask, true with probability `p`: to 24 bits, or to 53 if `p` is a float64 tensor."""
        p = node_of("bernoulli", p, float32 if is_weak(p) else _float_type("bernoulli", None, p))
        shape = _shape_of("bernoulli", size, p)
        require((p >= 0) & (p <= 1), "bernoulli: p is outside [0, 1]; pass a probability")
        return wrap(beside(self._uniform(shape, p.dtype), p) < p)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = int64, endpoint: bool = False
    ) -> Tensor:
        """Integers in [low, high), or in [0, low) without `high`. `endpoint` includes the upper bound."""
        dtype = int64 if dtype is None else as_dtype("integers", dtype)
        if is_float(dtype):
            raise TypeError(f"integers: got dtype {dtype}; use an integer type, or draw with gk.random.uniform")
        if high is None:
            low, high = 0, low
        message = "integers: the range from low to high is empty or does not fit in the type; change the bounds"
        (first, first_fits), (last, last_fits) = _bound(low, 0, dtype), _bound(high, int(not endpoint), dtype)
        shape = _shape_of("integers", size, first, last)
        holds = first_fits & last_fits & (first <= last)
        if 0 not in shape and holds.value is not None:
            require(holds, f"{message} (got {low!r:.40} and {high!r:.40} for {dtype})")
        first, last = cast(first, uint64), cast(last, uint64)
        return wrap(cast(_checked(first + self._below(shape, last - first + 1), holds, message), dtype))

    def permutation(self, x: Any, axis: int = 0) -> Tensor:
        """The integers below `x` in random order, or a copy of the tensor `x` shuffled along `axis`."""
        population, length = _population("permutation", x, axis)
        return wrap(_pick(population, argsort(self._words((length,))), axis))

    def shuffle(self, x: Tensor, axis: int = 0) -> None:
        """Shuffle a tensor in place along `axis`."""
        if not isinstance(x, Tensor) or not x.shape:
            raise TypeError(f"shuffle: got {x!r:.60}; pass a tensor with an axis, or use gk.random.permutation")
        mutate("shuffle", x, read(self.permutation(x, axis)))

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0) -> Tensor:
        """Samples of the integers below `a`, or of the tensor `a` along `axis`, with probabilities `p`."""
        population, length = _population("choice", a, axis)
        shape = _shape_of("choice", size)
        count = math.prod(shape)
        if (length == 0 and count != 0) or (not replace and is_negative(length - count)):
            raise ValueError(f"choice: cannot take {count} from {length} with replace={replace}; take fewer")
        if p is not None:
            chosen = self._weighted(node_of("choice", p), length, shape, replace)
        elif replace:
            chosen = checked_index(cast(self._below(shape, size_value(length, uint64)), int64), length)
        else:
            chosen = reshape(slice_axis(argsort(self._words((length,))), 0, 0, count), shape)
        return wrap(_pick(population, chosen, axis))

    def _weighted(self, p: Node, length: Any, shape: Shape, replace: bool) -> Node:
        if p.shape != (length,):
            raise ValueError(f"choice: p has shape {p.shape}; give one probability for each of the {length} items")
        count = math.prod(shape)
        p = cast(stop_gradient(p), float64)
        message = "choice: p must be non-negative and sum to 1, with enough entries above 0 for replace=False"
        holds = equal(reduce_sum(cast(p < 0, int64), [0]), 0) & (absolute(reduce_sum(p, [0]) - 1) < 1e-3)
        if not replace:
            holds = holds & (reduce_sum(cast(p > 0, int64), [0]) >= size_value(count, int64))
        if holds.value is not None:
            require(holds, message)
        return _checked(reshape(self._draws(p, count, replace), shape), holds, message)

    def _draws(self, weights: Node, count: Any, replace: bool) -> Node:
        """`count` positions in each row of float64 `weights`, with chances in proportion to those."""
        last, length = weights.ndim - 1, weights.shape[-1]
        if not replace:  # A race of exponential clocks with these rates finishes in the order of successive draws.
            times = -log1p(-beside(self._uniform(weights.shape, float64), weights)) / absolute(weights)
            return slice_axis(argsort(times), last, 0, count)
        totals = running_sum(weights)
        totals = totals / slice_axis(totals, last, length - 1, 1)
        points = beside(self._uniform((*weights.shape[:-1], count), float64), weights)
        return minimum(search_sorted(totals, points, right=True), size_value(length - 1, int64))


def _bound(value: Any, less: int, dtype: DType) -> tuple[Node, Node]:
    """`value - less` in `dtype`, and whether it fits."""
    lowest, highest = int(dtypes.lowest(dtype)) + less, int(dtypes.highest(dtype)) + less
    if isinstance(value, numbers.Integral) and not isinstance(value, RunTimeValue):
        fits = lowest <= int(value) <= highest
        return scalar(int(value) - less if fits else 0, dtype), scalar(fits, dtypes.bool_)
    node = node_of("integers", value)
    if not is_integer(node.dtype):
        raise TypeError(f"integers: got a bound of type {node.dtype}; pass integers, or draw with gk.random.uniform")
    limits = np.iinfo(node.dtype)
    inside = (node >= max(lowest, limits.min)) & (node <= min(highest, limits.max))
    return cast(cast(node, uint64) - less, dtype), inside


def _population(function: str, source: Any, axis: int) -> tuple[Node | None, Any]:
    """What to draw from, or None for a range, and how many items it has."""
    if not isinstance(source, numbers.Integral | Dim):
        node = node_of(function, source)
        if node.shape or not is_integer(node.dtype):
            return node, node.shape[normalize_axis(function, axis, node.ndim)]
    normalize_axis(function, axis, 1)
    return None, as_shape(function, source)[0]


def _pick(population: Node | None, positions: Node, axis: int) -> Node:
    return positions if population is None else take_along(population, axis % population.ndim, positions)


def default_rng(seed: Any = None) -> Generator:
    """A new generator, or `seed` itself if it is one."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def multinomial(
    input: Any, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """`num_samples` positions from each row of weights, which need not sum to 1. This is PyTorch's function."""
    weights = stop_gradient(node_of("multinomial", input))
    if not is_float(weights.dtype):
        raise TypeError(f"multinomial: got {weights.dtype} weights; convert them with .astype('float32')")
    if not isinstance(generator, Generator | None):
        raise TypeError(f"multinomial: got a {type(generator).__name__} as generator; pass gk.random.default_rng(seed)")
    if weights.ndim not in (1, 2) or is_negative(weights.shape[-1] - 1):
        raise ValueError(f"multinomial: got shape {weights.shape}; pass a vector of weights, or one in each row")
    (count,), last = as_shape("multinomial", (num_samples,)), weights.ndim - 1
    if is_negative(count - 1) or (not replacement and is_negative(weights.shape[-1] - count)):
        raise ValueError(
            f"multinomial: cannot take {count} from {weights.shape[-1]} with replacement={replacement}; take at least "
            "one, and without replacement no more than there are"
        )
    weights = cast(weights, float64)
    totals = reduce_sum(where(weights < 0, math.nan, weights), [last])
    require((totals > 0) & (totals < math.inf), "multinomial: weights must be finite, not negative and not all zero")
    replacement = replacement or count == 1  # That spares sorting.
    if not replacement:
        enough = reduce_sum(cast(weights > 0, int64), [last]) >= size_value(count, int64)
        require(
            enough, "multinomial: a row has fewer weights above 0 than num_samples; take fewer, or with replacement"
        )
        weights = weights / reshape(totals, (*totals.shape, 1))  # Tiny weights would make every time infinite.
    return wrap((generator or default_generator)._draws(weights, count, replacement))


with eagerly():
    default_generator = Generator()

seed = default_generator.seed
get_state = default_generator.get_state
set_state = default_generator.set_state
random = default_generator.random
uniform = default_generator.uniform
standard_normal = default_generator.standard_normal
normal = default_generator.normal
exponential = default_generator.exponential
gamma = default_generator.gamma
beta = default_generator.beta
poisson = default_generator.poisson
binomial = default_generator.binomial
bernoulli = default_generator.bernoulli
integers = default_generator.integers
permutation = default_generator.permutation
shuffle = default_generator.shuffle
choice = default_generator.choice
