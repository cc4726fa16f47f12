"""Finding the named sizes from feeds, and rebuilding nodes with them.

A feed's size is a number, a name of the graph that is being built, or a run-time size of `jit`. Whatever is checked
for a number is asked about a run-time size, so that compiled code serves no call that would have raised.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.core import dim
from gradkiln.core.body import Body, reapply
from gradkiln.core.context import context, setting
from gradkiln.core.dim import Dim, exposed, is_negative, plain, size_name
from gradkiln.core.dtypes import DType, is_bool, is_differentiable, is_integer
from gradkiln.core.node import PLACEHOLDER, Node, Params, describe_type, placeholder
from gradkiln.core.primitive import Primitive
from gradkiln.core.shapes import MAXIMUM_ELEMENTS, MAXIMUM_RANK, Shape
from gradkiln.primitives.arrays.movement import ASSEMBLE, Piece, are_disjoint, span, take_slice, whole

_PAIRED_PIECES = 512


class MissingSizeError(LookupError):
    """A named size, the only argument, that no feed gives."""


def named_size(function: str, size: Any, default: str) -> Any:
    """A `Dim` for None or a string, and any other size as it is."""
    if isinstance(size, str) and not (size.isidentifier() and size.isascii()):
        raise ValueError(f"{function}: got {size!r:.60} as the name of a size; use letters, digits and underscores")
    return Dim(size or default) if size is None or isinstance(size, str) else size


class Sizes(dict[str, Any]):
    """Sizes by name. With `partial`, a name that is not here stays a name."""

    def __init__(self, known: Mapping[str, Any], *, partial: bool = False) -> None:
        super().__init__(known)
        self.partial = partial

    def __missing__(self, name: str) -> Dim:
        if self.partial:
            return Dim(name)
        raise MissingSizeError(name)


def _feed_for(node: Node) -> str:
    return f"the feed for {node.params['name']!r}" if "name" in node.params else f"the feed for {node!r}"


def is_same(first: Any, second: Any) -> bool:
    """Whether two sizes are equal: in this call if they are run-time sizes, and otherwise whatever is fed."""
    difference = plain(first) - plain(second)
    return difference == 0 if context.sizes is None else 0 <= difference <= 0


def has_shape(node: Node, shape: Shape) -> bool:
    return node.ndim == len(shape) and all(map(is_same, node.shape, shape))


def with_shape(node: Node, shape: Shape) -> Node:
    """A node that `has_shape`, with its sizes written that way. Shape rules compare sizes as they are written."""
    return take_slice(node, whole(node.ndim), shape)


def fit_feeds(function: str, feeds: Mapping[Node, Node]) -> tuple[dict[Node, Node], dict[str, Any]]:
    """The feeds in the shapes of their nodes, and the sizes under which those are the same."""
    sizes: dict[str, Any] = {}
    givers: dict[str, Node] = {}
    for node, feed in feeds.items():
        for declared, given in zip(node.shape, feed.shape) if feed.ndim == node.ndim else ():
            name = size_name(declared)
            if name is not None and givers.setdefault(name, node) and not is_same(sizes.setdefault(name, given), given):
                raise ValueError(
                    f"{function}: the size {name!r} is {sizes[name]} in {_feed_for(givers[name])} but "
                    f"{given} in {_feed_for(node)}; make them agree, or declare them under different names"
                )
    fitted = {}
    for node, feed in feeds.items():
        expected = dim.bind(node.shape, Sizes(sizes, partial=True))
        # A name that no feed gives must not be taken for a run-time size of that name.
        is_open = context.sizes is not None and any(dim.names_in(size) - sizes.keys() for size in node.shape)
        if is_open or not has_shape(feed, expected):
            raise ValueError(f"{function}: {_feed_for(node)} has shape {feed.shape}, but it needs {node.shape}")
        fitted[node] = with_shape(feed, expected)
    return fitted, sizes


def check_kind(function: str, node: Node, given: DType, role: str = "") -> None:
    """Feeds are converted to the declared type, but never from floats to integers or from numbers to bools."""
    is_number = is_bool(given) or is_integer(given) or is_differentiable(given)
    if not is_number or not (
        np.can_cast(given, node.dtype, "same_kind") or (is_integer(given) and is_integer(node.dtype))
    ):
        raise TypeError(f"{function}: {role or _feed_for(node)} has type {given}, but it needs {node.dtype}")


def fed_array(function: str, node: Node, value: Any, role: str = "") -> np.ndarray:
    """`value` as an array of the node's type."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{function}: {role or _feed_for(node)} is not an array: {error}") from None
    if array.dtype == node.dtype:
        return array
    check_kind(function, node, array.dtype, role)
    converted = array.astype(node.dtype)
    if is_integer(node.dtype) and not np.array_equal(converted, array):
        raise ValueError(f"{function}: {role or _feed_for(node)} has values that do not fit in {node.dtype}")
    return converted


def check_shape(operation: str, shape: Shape, dtype: DType) -> None:
    known = [size for size in shape if not isinstance(size, Dim)]
    if len(shape) > MAXIMUM_RANK or any(map(is_negative, shape)) or math.prod(filter(None, known)) > MAXIMUM_ELEMENTS:
        raise ValueError(
            f"{operation}: the result would be {describe_type(shape, dtype):.200}; sizes cannot be negative, and the "
            f"limits are {MAXIMUM_RANK} axes and 2**40 elements"
        )


def check_operation(primitive: Primitive, inputs: Sequence[Node], params: Params) -> None:
    """The shape rule, and what compiled code takes for granted beyond it."""
    inferred = primitive.infer(*inputs, **params)
    for type_ in inferred if primitive.many else [inferred]:
        check_shape(primitive.name, *type_)
    if primitive is ASSEMBLE and (
        context.sizes is not None or not dim.has_dims((params["places"], *[node.shape for node in inputs]))
    ):
        pieces = [Piece(*pair) for pair in zip(inputs[1:], params["places"]) if 0 not in pair[0].shape]
        pairs = itertools.combinations(pieces, 2)
        if not are_disjoint(pieces) and not (len(pieces) <= _PAIRED_PIECES and all(map(_are_apart, pairs))):
            raise ValueError(f"assemble: parts at {params['places']!s:.200} overlap")


def _are_apart(pair: tuple[Piece, Piece]) -> bool:
    spans = ([span(piece, axis) for piece in pair] for axis in range(pair[0].value.ndim))
    return are_disjoint(pair) or any(first[1] <= second[0] or second[1] <= first[0] for first, second in spans)


class Binder:
    """Applies nodes' operations again with sizes put in. Bodies that shared nodes still do, for the compiler."""

    def __init__(self, sizes: Sizes) -> None:
        # As users see them, run-time sizes refuse to divide by zero.
        self._sizes = Sizes({name: exposed(size) for name, size in sizes.items()}, partial=sizes.partial)
        self._inner: dict[Node, Node] = {}

    def bind(self, value: Any) -> Any:
        """A size, or nested tuples of them."""
        return plain(dim.bind(value, self._sizes))

    def apply(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        params = {name: self.bind(value) for name, value in node.params.items() if name != "runner"}
        if "bodies" in params:
            params["bodies"] = tuple(map(self._body, params["bodies"]))
        check_operation(node.primitive, inputs, params)
        with setting(origin=node, observer=None):
            return reapply(node, inputs, params)

    def _body(self, body: Body) -> Body:
        bound = self._inner
        with setting(effects=[], detaching=False):
            for node in (*body.inputs, *body.nodes):
                if node in bound:
                    continue
                if node.value is not None:
                    bound[node] = node
                elif node.primitive is PLACEHOLDER:
                    bound[node] = placeholder(self.bind(node.shape), node.dtype)
                    check_shape("a loop or branch", *bound[node].type)
                else:
                    bound[node] = self.apply(node, tuple(bound[operand] for operand in node.inputs))
        return Body(*([bound[node] for node in group] for group in (body.inputs, body.outputs, body.effects)))
