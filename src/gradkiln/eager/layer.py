"""A layer as one node of the eager tape.

Native kernels give its value and a plain first gradient. Everything else comes from the composition that defines the
layer, which is computed again when it is needed: forward mode, a gradient that is itself recorded or mapped, and all
that `gk.debug` watches. A trace never holds such a node, so nothing that compiles or exports a graph knows of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core import derivatives
from gradkiln.core.context import context, setting
from gradkiln.core.derivatives import Masked, plain, wants_mask
from gradkiln.core.dtypes import float32, float64
from gradkiln.core.node import Node, constant, evaluated_call, fresh, quietly, result
from gradkiln.core.primitive import Primitive
from gradkiln.eager.library import Library, library_for
from gradkiln.primitives.arrays.reductions import SUM
from gradkiln.primitives.control.body_rules import pick, spread

LARGE = 1 << 15
"""The elements from which a layer is native. Programs on smaller tensors never look for a C compiler."""

Compose = Callable[..., Node]
Gradients = Sequence[np.ndarray | None]


class Layer(NamedTuple):
    compose: Compose
    """(*operands) -> the result, from other primitives."""
    backward: Callable[..., Gradients | None]
    """(cotangent, needed, *arrays) -> a gradient for each needed operand, or None to leave them to `compose`."""
    is_elementwise: bool = False


def _is_plain(nodes: Sequence[Node]) -> bool:
    """Whether these have values on the host, and nothing traces or watches what is done with them."""
    return context.effects is None and context.observer is None and all(type(own.value) is np.ndarray for own in nodes)


def kernels_for(x: Node, *others: Node, growth: float = 1) -> Library | None:
    """The library, if a layer on these operands runs on it. Its result is `growth` times as large as `x`."""
    if x.value is None or x.value.size * max(growth, 1) < LARGE or x.dtype not in (float32, float64):
        return None
    return library_for(x.dtype) if _is_plain((x, *others)) and all(math.prod(own.shape) for own in others) else None


def record(layer: Layer, operands: tuple[Node, ...], value: np.ndarray) -> Node:
    """The node of a layer whose value has been computed."""
    return result(evaluated_call(LAYER, operands, {"layer": layer}, [value]), 0)


def add_parts(parts: np.ndarray) -> np.ndarray:
    """The sum along axis 0, whose order does not depend on the threads that computed the parts."""
    return SUM.evaluate(parts, (0,))


def _recomputed(call: Node, chosen: Sequence[bool]) -> tuple[list[Node], Node]:
    """New nodes for the chosen operands, and the composition's result, which is on a tape that leads back to them."""
    tape = 2 << context.depth
    with setting(depth=context.depth + 1, recording=context.recording | tape):
        operands = [fresh(operand, tape) if flag else operand for operand, flag in zip(call.inputs, chosen)]
        return pick(operands, chosen), call.params["layer"].compose(*operands)


def _native_vjp(call: Node, cotangent: Any, needed: list[bool]) -> list[Any] | None:
    layer = call.params["layer"]
    parts = cotangent if type(cotangent) is Masked else (cotangent,)
    if not _is_plain(parts) or any(node.tracked & context.recording for node in (*parts, *call.inputs)):
        return None
    mask = None
    if type(cotangent) is Masked:
        if any(map(wants_mask, pick(call.inputs[1:], needed[1:]))):  # A computed weight is owed the mask.
            return None
        cotangent, mask = cotangent if layer.is_elementwise else (plain(cotangent), None)
    found = quietly().run(layer.backward, cotangent.value, needed, *[operand.value for operand in call.inputs])
    if found is None:
        return None
    nodes = map(constant, pick(found, needed))
    return spread([node if mask is None else Masked(node, mask) for node in nodes], needed)


def _vjp(call: Node, cotangents: list[Any], needed: list[bool]) -> list[Any]:
    if (found := _native_vjp(call, cotangents[0], needed)) is not None:
        return found
    sources, output = _recomputed(call, needed)
    return spread(derivatives.masked_vjp([output], cotangents, sources), needed)


def _jvp(call: Node, tangents: list[Node | None]) -> list[Node | None]:
    active = [tangent is not None for tangent in tangents]
    sources, output = _recomputed(call, active)
    return derivatives.jvp(sources, pick(tangents, active), [output])


def _never_applied(*operands: Any, **params: Any) -> Any:
    raise TypeError("an eager layer is recorded with its value, and is no part of any trace")


LAYER = Primitive("eager_layer", _never_applied, _never_applied, vjp=_vjp, jvp=_jvp, many=True, passes_masks=True)
