"""Integer layers of awkward sizes, which between them take every path of the routines."""

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import float32
from gradkiln.core.node import constant
from gradkiln.primitives.quantized.grids import Grid, Quantized
from gradkiln.primitives.quantized.layers import Filters, convolved, integer_sums, mixed
from gradkiln.primitives.quantized.pooling import integer_pool
from gradkiln.primitives.quantized.rounding import Rounding
from gradkiln.primitives.quantized.sliding import Slide
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import wrap

SQUARE = (Slide(3, 1, 1, 1, 1), Slide(3, 1, 1, 1, 1))
UNEVEN = (Slide(2, 2, 3, 4, 0), Slide(3, 1, 2, 0, 7))
LAYERS = [  # The input's shape, the filters, the windows, the groups and a typical factor.
    ((7, 5), 83, (), 1, 2**-8),
    ((1, 2101), 21, (), 1, 2**-13),
    ((3, 3), 5, (), 1, 0.75),
    ((2, 5, 4, 3), 18, SQUARE, 1, 2**-9),
    ((1, 3, 3, 250), 3, SQUARE, 1, 2**-12),
    ((2, 6, 5, 6), 10, UNEVEN, 2, 2**-8),
    ((2, 6, 5, 70), 70, UNEVEN, 70, 2**-6),
    ((2, 9, 4), 8, (Slide(3, 2, 1, 1, 0),), 4, 2**-7),
]


def random_bytes(shape, dtype):
    return np.random.default_rng(shape).integers(256, size=shape).astype(np.uint8).view(dtype)


def operands(number):
    """Some factors are powers of two, so that there are ties."""
    shape, count, slides, groups, factor = LAYERS[number]
    levels = random_bytes((count, *[slide.size for slide in slides], shape[-1] // groups), np.int8)
    scales = factor * np.resize([1, 0.77, 2, 1.3], 1 if number == 1 else count)
    x = random_bytes(shape, np.uint8 if number % 3 == 2 else np.int8)
    if number in (0, 5):  # Weights of seven bits have a path of their own.
        levels //= 2
    if factor > 0.5:
        x, levels = x % 8, levels // 32
    return (
        x,
        Filters(levels, scales, np.zeros(1, int)),
        random_bytes((count,), np.int8).astype(np.int32),
        slides,
        groups,
    )


def examples():
    return [operands(number)[0] for number in range(len(LAYERS))]


def every_layer(*inputs):
    results = []
    for number, given in enumerate(inputs):
        x, (_, filters, bias, slides, groups) = node_of("test", given), operands(number)
        for rounding in (Rounding.TWICE, Rounding.AWAY, Rounding.EVEN):
            bounds = (-20, 90) if rounding == Rounding.AWAY else (-np.inf, np.inf)
            grid = Grid(1.0, 5, x.dtype)
            results.append(convolved(Quantized(x, grid), filters, bias, slides, groups, grid, rounding, bounds).node)
        results.append(integer_sums(x, constant(np.array(5, x.dtype)), filters, slides, groups))
        results.append(mixed(cast(x, float32), filters, slides, groups))
        results += [integer_pool(x, slides, is_mean=is_mean) for is_mean in (False, True) if slides]
    return list(map(wrap, results))
