"""Dropout, and sampling that gradients pass through."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gradkiln.core.basics import beside, broadcast_to, cast, reshape, where
from gradkiln.core.dtypes import float32, float64, uint64
from gradkiln.core.node import Node, RunTimeValue
from gradkiln.core.shapes import Shape, broadcast_shapes
from gradkiln.functions import random
from gradkiln.nn.arguments import SPATIAL_AXES, check_fraction, deliver, float_input, require_within
from gradkiln.primitives.arrays.movement import concatenate, iota, size_value
from gradkiln.primitives.attention.whole import DROPOUT_BITS
from gradkiln.primitives.elementwise.arithmetic import ceil
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.tensors.operands import Scalar, as_tensor, node_of, promoted
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import assign

_mask_source: ContextVar[random.Generator] = ContextVar("mask_source", default=random.default_generator)


@contextmanager
def masks_from(generator: random.Generator) -> Iterator[None]:
    """Have dropout, and nothing else, draw from `generator`."""
    token = _mask_source.set(generator)
    try:
        yield
    finally:
        _mask_source.reset(token)


def drops(rate: Any, training: bool) -> bool:
    return training and (isinstance(rate, Tensor | RunTimeValue) or rate != 0)


def _drawn(rate: Any, draw: Callable[[random.Generator, Node], Node]) -> tuple[Node, Node]:
    """What `draw` makes of the generator and the chance to be kept, and the float64 factor for what is kept."""
    chance = 1 - node_of("dropout", rate, float64)
    if chance.value is None:
        require_within("dropout", "rate", chance, 0, 1, "pass a probability")
    generator = _mask_source.get()
    before = read(generator.counter)
    found = draw(generator, chance)
    # A plain 0.0 draws nothing, so neither may one that is known only at run time.
    if isinstance(rate, Scalar | RunTimeValue):
        assign(generator.counter, where(equal(node_of("dropout", rate, float64), 0), before, read(generator.counter)))
    return found, where(chance > 0, 1 / chance, 0)


def keep_mask(shape: Shape, rate: Any) -> tuple[Node, Node]:
    """Which elements dropout keeps, and the factor for them."""
    return _drawn(rate, lambda generator, chance: read(generator.bernoulli(wrap(chance, Scalar), shape)))


def attention_noise(shape: Shape, rate: Any) -> tuple[Node, Node]:
    """The same for weights of attention, as the three numbers from which each row of the mask follows."""

    def draw(generator: random.Generator, chance: Node) -> Node:
        *rows, count = shape
        first, step = generator._reserve(math.prod(shape))
        firsts = reshape(iota(math.prod(rows), uint64), (*rows, 1)) * (step * size_value(count, uint64)) + first
        bound = cast(ceil(cast(chance, float32) * 2.0**DROPOUT_BITS), uint64)
        return concatenate([broadcast_to(own, firsts.shape) for own in (firsts, step, bound)], len(rows))

    return _drawn(rate, draw)


def apply_mask(x: Node, kept: Node, factor: Node) -> Node:
    # A product and not a choice: like PyTorch's dropout, this hides no NaN.
    return x * where(kept, cast(factor, x.dtype), 0)


def drop(x: Node, rate: Any, training: bool) -> Node:
    return apply_mask(x, *keep_mask(x.shape, rate)) if drops(rate, training) else x


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While `training`, zero each element with probability `p` and scale the others by 1 / (1 - p)."""
    check_fraction("dropout", "p", p)
    if not drops(p, training):
        return as_tensor("dropout", input)
    return deliver("dropout", input, drop(float_input("dropout", input), p, True), inplace)


def _drop_channels(rank: int, input: Any, p: float, training: bool, inplace: bool) -> Tensor:
    function = f"dropout{rank}d"
    check_fraction(function, "p", p)
    x = float_input(function, input)
    # Given three axes, PyTorch's dropout2d takes the first for a batch, and warns that this will change.
    if x.ndim - rank not in ((2,) if rank == 2 else (1, 2)):
        raise ValueError(
            f"{function}: got shape {x.shape}; pass (batch, channels, {SPATIAL_AXES[rank]}), or use dropout"
        )
    if not drops(p, training):
        return as_tensor(function, input)
    return deliver(function, input, apply_mask(x, *keep_mask(x.shape[:-rank] + (1,) * rank, p)), inplace)


def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an input (batch, channels, length)."""
    return _drop_channels(1, input, p, training, inplace)


def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an input (batch, channels, height, width)."""
    return _drop_channels(2, input, p, training, inplace)


def dropout3d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an input (batch, channels, depth, height, width)."""
    return _drop_channels(3, input, p, training, inplace)


def sample_normal(mean: Any, std: Any, generator: Any = None) -> Tensor:
    """mean + std · noise: a normal sample that can be differentiated by both (the reparameterisation trick)."""
    centre, spread = promoted("sample_normal", mean, std, floats=True)
    shape = broadcast_shapes("sample_normal", centre.shape, spread.shape)
    noise = (random if generator is None else generator).normal(0.0, 1.0, shape, dtype=centre.dtype)
    return wrap(centre + spread * beside(read(noise), centre, spread))
