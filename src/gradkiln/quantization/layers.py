"""Finding the products with constant weights, in the form that the routines for bytes take."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import reshape
from gradkiln.core.body import reapply
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import float32
from gradkiln.core.node import Node
from gradkiln.core.shapes import Shape
from gradkiln.formats.transposed import by_phases, has_phases
from gradkiln.primitives.arrays.contraction import label_roles
from gradkiln.primitives.arrays.movement import transpose
from gradkiln.primitives.arrays.windows import Window, named
from gradkiln.primitives.quantized.grids import Bounds
from gradkiln.primitives.quantized.layers import Filters
from gradkiln.primitives.quantized.sliding import Slide
from gradkiln.quantization.chains import Affine, Chains, constant_beside, made_by, number_in

_FEWEST_WEIGHTS = 8


def unpadded(x: Node, windows: Sequence[Window], fill: float) -> tuple[Node, list[Slide]]:
    """`x` without any padding by `fill` along the windows' axes, and the windows with that padding."""
    slides = [Slide(*window[1:]) for window in windows]
    if not made_by(x, "assemble") or len(x.inputs) != 2 or number_in(x.inputs[0]) != fill:
        return x, slides
    inner, (place,) = x.inputs[1], x.params["places"]
    widths = [(start, size - start - own) for (start, _), size, own in zip(place, x.shape, inner.shape)]
    others = [pair for axis, pair in enumerate(widths) if axis not in [window.axis for window in windows]]
    if has_dims(tuple(widths)) or any(step != 1 for _, step in place) or any(map(any, others)):
        return x, slides
    return inner, [Slide(*window[1:], *widths[window.axis]) for window in windows]


def _without_groups(x: Node, axis: int) -> Node | None:
    """What `x` is a reshape of, if that has one axis for this one and the next."""
    merged = (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    return x.inputs[0] if made_by(x, "reshape") and x.inputs[0].shape == merged else None


def _image(x: Node, labels: tuple[int, ...], grouping: list[int]) -> tuple[Node, list[Window], list[Any]] | None:
    """If `x` is windows: what they slide over, they, and the labels of each axis of that and then of each window."""
    axis = labels.index(grouping[0]) if len(grouping) == 1 else len(labels)
    merged = [*[(own,) for own in labels[:axis]], labels[axis : axis + 2], *[(own,) for own in labels[axis + 2 :]]]
    if not made_by(x, "windows"):
        whole = _without_groups(x, axis) if grouping else None
        return (
            (whole.inputs[0], named(whole.params["windows"]), merged) if whole and made_by(whole, "windows") else None
        )
    windows, image = named(x.params["windows"]), x.inputs[0]
    if all(window.axis > axis + 1 for window in windows) and (whole := _without_groups(image, axis)):
        return whole, [window._replace(axis=window.axis - 1) for window in windows], merged
    return image, windows, [(own,) for own in labels]


class Layer(NamedTuple):
    """A product and all that is folded into it. The `weights` are (filters, *window, channels of a group)."""

    product: Node
    source: Node
    order: list[int]  # Of the source's axes, with the channels last;
    channel_axes: int  # and how many those are.
    slides: list[Slide]
    groups: int
    weights: np.ndarray
    bias: np.ndarray
    bounds: Bounds
    result_order: list[int]  # From the routine's result, with the filters' axes apart, to that of the product.
    moves: list[Node]  # The reshapes and transposes from there to the end.
    end: Node
    is_transposed: bool = False  # The `product` is then the cropped result.

    def slid(self, convolve: Callable[[Filters, list[Slide]], Node], filters: Filters) -> Node:
        if not self.is_transposed:
            return convolve(filters, self.slides)
        return by_phases(convolve, filters, self.source.shape[2:], self.slides, self.product.shape[2:])

    def arranged(self, x: Node) -> Node:
        x, lead = transpose(x, self.order), len(self.order) - self.channel_axes
        return reshape(x, (*x.shape[:lead], math.prod(x.shape[lead:])))

    def restored(self, y: Node) -> Node:
        shape = tuple(self.product.shape[self.result_order.index(axis)] for axis in range(self.product.ndim))
        y = transpose(reshape(y, shape), self.result_order)
        for move in self.moves:
            y = reapply(move, (y,))
        return y


def _run_after(move: Node, run: list[int] | None) -> list[int] | None:
    """The axes that count the filters, after a reshape or a transpose; None once they cannot be told."""
    if run is None or move.primitive.name == "transpose":
        return run and [move.params["order"].index(axis) for axis in run]
    old = move.inputs[0].shape
    if not run or run != list(range(run[0], run[-1] + 1)):
        return None
    before, through = math.prod(old[: run[0]]), math.prod(old[: run[-1] + 1])
    totals = [math.prod(move.shape[:axis]) for axis in range(move.ndim + 1)]
    return list(range(totals.index(before), totals.index(through))) if before in totals and through in totals else None


def _by_filter(array: np.ndarray, shape: Shape, run: list[int] | None) -> np.ndarray | None:
    """A constant that is broadcast to `shape`, if it varies from filter to filter alone."""
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    if array.size == 1:
        return array.ravel()
    if not run or any(size != 1 for axis, size in enumerate(array.shape) if axis not in run):
        return None
    whole = np.broadcast_to(array, [size if axis in run else 1 for axis, size in enumerate(shape)])
    return np.moveaxis(whole, run, range(len(run))).ravel()


def _folded(chains: Chains, x: Node, run: list[int] | None) -> tuple[Node, Affine, list[Node]]:
    """Biases and normalisation by fixed statistics, wherever reshapes leave the filters' axes alone."""
    affine, moves = Affine(), []
    while node := chains.following(x):
        if made_by(node, "reshape", "transpose"):
            run = _run_after(node, run)
            moves.append(node)
        else:
            operand = constant_beside(node, x)
            operand = None if operand is None else _by_filter(operand, x.shape, run)
            if operand is None or (found := affine.then(node, x, operand)) is None:
                break
            affine = found
        x = node
    return x, affine, moves


def _transposed(product: Node, chains: Chains) -> Layer | None:
    """A product whose patches are overlapped and then cropped, with the channels first and in one group."""
    (x, kernel), (own, theirs, result), y = product.inputs, product.params["labels"], chains.following(product)
    if y is None or not made_by(y, "overlap_add") or kernel.value is None or x.ndim != kernel.ndim or x.ndim < 3:
        return None
    windows, starts = named(y.params["windows"]), [0] * y.ndim
    is_plain = own[1] == theirs[0] and tuple(result) == (own[0], theirs[1], *own[2:], *theirs[2:])
    if not is_plain or [window.axis for window in windows] != list(range(2, x.ndim)):
        return None
    crop = chains.following(y)
    place = crop.params["place"] if crop is not None and made_by(crop, "slice") else ()
    if crop is not None and {step for _, step in place} == {1} and crop.shape[:2] == y.shape[:2]:
        y, starts = crop, [start for start, _ in place]
    slides = [Slide(*window[1:], starts[window.axis]) for window in windows]
    if not has_phases(x.shape[2:], slides):
        return None
    end, affine, moves = _folded(chains, y, [1])
    end, bounds = chains.clamp(end)
    weights = (np.moveaxis(kernel.value, 0, -1).T * np.float32(affine.factor)).T
    bias, order = np.broadcast_to(affine.offset, len(weights)), [0, *range(2, x.ndim), 1]
    return Layer(y, x, order, 1, slides, 1, weights, bias, bounds, np.argsort(order).tolist(), moves, end, True)


def layer_of(product: Node, chains: Chains) -> Layer | None:
    sides = [side for side in (0, 1) if product.inputs[side].value is not None]
    if product.dtype != float32 or not sides or product.inputs[sides[0]].value.size < _FEWEST_WEIGHTS:
        return None
    if transposed := _transposed(product, chains):
        return transposed
    (side,), labels = sides, product.params["labels"]
    source, array, own, theirs = product.inputs[1 - side], product.inputs[side].value, labels[1 - side], labels[side]
    grouping, rows, filters, summed = label_roles((own, theirs, labels[2]))
    if not summed:
        return None
    axes: list[Any] = [(label,) for label in own]
    slides: list[Slide] = []
    offsets: list[int] = []
    if image := _image(source, own, grouping):
        inner, windows, parts = image
        positions, taps = [parts[window.axis][0] for window in windows], [part[0] for part in parts[inner.ndim :]]
        is_split = all(len(part) == 1 or part[1] in summed for part in parts)
        if is_split and {*positions} <= {*rows} and {*taps} <= {*summed} and not has_dims(tuple(windows)):
            (source, slides), axes, offsets = unpadded(inner, windows, 0), parts[: inner.ndim], taps
            rows = [label for label in rows if label not in positions] + positions
    firsts, paired = [part[0] for part in axes], [part[1] for part in axes if len(part) == 2]
    channels = paired + [label for label in summed if label not in offsets + paired]
    order = [firsts.index(label) for label in rows + grouping + channels if label in firsts]
    sizes, natural = dict(zip(theirs, array.shape)), rows + grouping + filters
    count = math.prod(sizes[label] for label in grouping + filters)
    weights = array.transpose([theirs.index(label) for label in grouping + filters + offsets + channels])
    weights = weights.reshape(count, *[slide.size for slide in slides], -1)

    end, affine, moves = _folded(chains, product, [labels[2].index(label) for label in grouping + filters])
    end, bounds = chains.clamp(end)
    return Layer(
        product,
        source,
        order,
        len(order) - len(rows),
        slides,
        math.prod(sizes[label] for label in grouping),
        (weights.T * np.float32(affine.factor)).T,
        np.broadcast_to(affine.offset, count),
        bounds,
        [natural.index(label) for label in labels[2]],
        moves,
        end,
    )
