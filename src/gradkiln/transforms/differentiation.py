"""Derivatives of functions. Each records one call on a tape of its own, and walks that graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.core import derivatives
from gradkiln.core.basics import cast, full, or_zeros, reshape
from gradkiln.core.context import context, setting
from gradkiln.core.dtypes import DType, complex128, float64, is_complex, is_differentiable
from gradkiln.core.node import Node, constant, describe_type, fresh
from gradkiln.core.node import stop_gradient as stop_node
from gradkiln.primitives.arrays.movement import iota, move_axis
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.tensors import tree
from gradkiln.tensors.operands import is_weak, stored_node
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.tracing import with_tensors
from gradkiln.transforms.vectorizing import vmap

Function = Callable[..., Any]
Positions = int | Sequence[int]


def _number_type(leaf: Any) -> DType | None:
    if not is_weak(leaf) or isinstance(leaf, int):
        return None
    return complex128 if isinstance(leaf, complex) else float64


class _Recording:
    """One call of a function, with the nodes that went in and came out."""

    def __init__(self, name: str, function: Function, primal: Any, has_aux: bool) -> None:
        self.name = name
        leaves, self.input_structure = tree.flatten(primal)
        nodes = [stored_node(name, leaf, _number_type(leaf)) for leaf in leaves]
        for position, node in enumerate(nodes):
            if not is_differentiable(node.dtype):
                raise TypeError(
                    f"{name}: {tree.leaf_names(self.input_structure, 'argument')[position]} has type {node.dtype}, "
                    "which has no derivative; pass floats (2.0, not 2), or leave it out of argnums"
                )
        depth = context.depth + 1
        self.sources = [fresh(node, 1 << depth) for node in nodes]
        with setting(depth=depth, recording=context.recording | 1 << depth, detaching=False):
            result = function(self.input_structure.unflatten(map(wrap, self.sources)))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"{name}: with has_aux=True the function must return a pair, not {type(result).__name__}"
                )
            result, extra = result if has_aux else (result, None)
            leaves, self.output_structure = tree.flatten(result)
            self.outputs = [stored_node(f"{name}: the function's result", leaf) for leaf in leaves]
        self.extra = (
            tree.map_leaves(lambda leaf: _leave(read(leaf)) if isinstance(leaf, Tensor) else leaf, extra)
            if has_aux
            else None
        )

    @property
    def value(self) -> Any:
        return self.output_structure.unflatten(map(_leave, self.outputs))

    def pull(self, seeds: Sequence[Node | None]) -> Any:
        found = derivatives.vjp(self.outputs, seeds, self.sources)
        return self.input_structure.unflatten(
            _leave(or_zeros(part, *node.type)) for part, node in zip(found, self.sources)
        )

    def push(self, seeds: Sequence[Node | None]) -> Any:
        found = derivatives.jvp(self.sources, seeds, self.outputs)
        return self.output_structure.unflatten(
            _leave(or_zeros(part, *node.type)) for part, node in zip(found, self.outputs)
        )

    def seeds(self, role: str, given: Any, structure: Any, nodes: Sequence[Node]) -> list[Node | None]:
        """A user's tangents or cotangents, checked against the nodes that they belong to."""
        leaves, own = tree.flatten(given)
        if own != structure:
            raise TypeError(f"{self.name}: the {role} has the structure {own}, but it must have {structure}")
        seeds = [stored_node(self.name, leaf, node.dtype) for leaf, node in zip(leaves, nodes)]
        for name, seed, node in zip(tree.leaf_names(structure, role), seeds, nodes):
            if seed.shape != node.shape:
                raise ValueError(f"{self.name}: {name} has shape {seed.shape}, but it must have shape {node.shape}")
        return [stop_node(seed) if context.detaching else seed for seed in seeds]


def _leave(node: Node) -> Tensor:
    """A result keeps its graph only if a tape outside the transform needs it."""
    if context.detaching or (node.value is not None and not node.tracked & context.recording):
        node = stop_node(node)
    return wrap(node)


def _record(
    name: str, function: Function, argnums: Positions, has_aux: bool, arguments: Any, keywords: Any
) -> _Recording:
    """Record `function` as one of the arguments at `argnums` alone."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if any(not -len(arguments) <= position < len(arguments) for position in positions):
        raise TypeError(f"{name}: argnums={argnums} needs more than the {len(arguments)} positional arguments given")
    positions = [position % len(arguments) for position in positions]
    if len(set(positions)) != len(positions):
        raise ValueError(f"{name}: argnums={argnums} names one argument twice; give each once")

    def restricted(primal: Any) -> Any:
        chosen = dict(zip(positions, [primal] if isinstance(argnums, int) else primal))
        merged = [
            chosen[place] if place in chosen else with_tensors(name, value) for place, value in enumerate(arguments)
        ]
        return function(*merged, **(keywords and with_tensors(name, keywords)))

    primal = arguments[argnums] if isinstance(argnums, int) else tuple(arguments[position] for position in positions)
    return _Recording(name, restricted, primal, has_aux)


def _has_complex(nodes: Sequence[Node]) -> bool:
    return any(is_complex(node.dtype) for node in nodes)


def _require_holomorphic(recording: _Recording, holomorphic: bool) -> None:
    if not holomorphic:
        raise TypeError(
            f"{recording.name}: the result is complex, and has one derivative only if the function is holomorphic; "
            "then pass holomorphic=True. Otherwise differentiate .real and .imag, or use gk.jvp or gk.vjp"
        )
    if not all(is_complex(node.dtype) for node in (*recording.sources, *recording.outputs)):
        raise TypeError(f"{recording.name}: holomorphic=True needs complex arguments and results; convert with astype")


def _value_and_grad(
    name: str, function: Function, argnums: Positions, has_aux: bool, arguments: Any, keywords: Any, holomorphic: bool
) -> Any:
    recording = _record(name, function, argnums, has_aux, arguments, keywords)
    outputs = recording.outputs
    if holomorphic or _has_complex(outputs):
        _require_holomorphic(recording, holomorphic)
    if (
        not recording.output_structure.is_leaf()
        or len(outputs) != 1
        or outputs[0].shape
        or not is_differentiable(outputs[0].dtype)
    ):
        raise TypeError(
            f"{name}: the function must return one float of shape (), but it returned "
            f"{describe_type(tuple(node.type for node in outputs), None)}; sum it, use gk.jacobian, "
            "or pass has_aux=True"
        )
    return recording, recording.pull([full((), 1, outputs[0].dtype)])


def value_and_grad(
    function: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Like `grad`, but the new function returns (value, gradient), or ((value, aux), gradient)."""

    @functools.wraps(function)
    def differentiated(*arguments: Any, **keywords: Any) -> Any:
        recording, gradient = _value_and_grad(
            "value_and_grad", function, argnums, has_aux, arguments, keywords, holomorphic
        )
        return ((recording.value, recording.extra) if has_aux else recording.value), gradient

    return differentiated


def grad(function: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """The gradient of a scalar function by the arguments at `argnums`, each a tensor, container or module.

    With `has_aux`, the function returns (value, aux) and the new one (gradient, aux). By a complex argument x + iy
    the gradient is df/dx - i df/dy, as in JAX, so a descent goes along its conjugate.
    """

    @functools.wraps(function)
    def differentiated(*arguments: Any, **keywords: Any) -> Any:
        recording, gradient = _value_and_grad("grad", function, argnums, has_aux, arguments, keywords, holomorphic)
        return (gradient, recording.extra) if has_aux else gradient

    return differentiated


def vjp(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """(function(*primals), pullback[, aux]). `pullback(cotangent)` gives a tuple with a cotangent for each primal."""
    recording = _Recording("vjp", lambda primal: function(*primal), primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        return recording.pull(recording.seeds("cotangent", cotangent, recording.output_structure, recording.outputs))

    return (recording.value, pullback, recording.extra) if has_aux else (recording.value, pullback)


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """(function(*primals), its derivative in the direction of `tangents`[, aux])."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            "jvp: primals and tangents must be tuples with one entry for each argument, such as (x,) and (v,)"
        )
    recording = _Recording("jvp", lambda primal: function(*primal), tuple(primals), has_aux)
    tangent = recording.push(recording.seeds("tangent", tuple(tangents), recording.input_structure, recording.sources))
    return (recording.value, tangent, recording.extra) if has_aux else (recording.value, tangent)


def linearize(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """(function(*primals), pushforward[, aux]). `pushforward(*tangents)` is `jvp` without calling `function` again."""
    recording = _Recording("linearize", lambda primal: function(*primal), primals, has_aux)

    def pushforward(*tangents: Any) -> Any:
        return recording.push(recording.seeds("tangent", tangents, recording.input_structure, recording.sources))

    return (recording.value, pushforward, recording.extra) if has_aux else (recording.value, pushforward)


def hvp(function: Function, primal: Any, tangent: Any) -> Any:
    """The Hessian of a scalar function at `primal`, times `tangent`, without forming the Hessian."""
    return jvp(grad(function), (primal,), (tangent,))[1]


def _sweep(walk: Callable[[list[Node | None]], Any], nodes: Sequence[Node], position: int) -> list[Node]:
    """Walk the graph once for every element of one node, all at once. Axis 0 of each result counts them."""
    shape, dtype = nodes[position].type
    count = math.prod(shape)
    if context.effects is None:
        identity = constant(np.eye(count, dtype=dtype))
    else:
        identity = cast(equal(reshape(iota(count), (count, 1)), iota(count)), dtype)

    def one(seed: Tensor) -> list[Tensor]:
        return tree.flatten(walk([read(seed) if place == position else None for place in range(len(nodes))]))[0]

    return [read(block) for block in vmap(one)(wrap(reshape(identity, (count, *shape))))]


def _jacobian(
    name: str, function: Function, argnums: Positions, has_aux: bool, forward: bool | None, holomorphic: bool = False
) -> Function:
    @functools.wraps(function)
    def differentiated(*arguments: Any, **keywords: Any) -> Any:
        recording = _record(name, function, argnums, has_aux, arguments, keywords)
        sources, outputs = recording.sources, recording.outputs
        inward, outward = (sum(math.prod(node.shape) for node in nodes) for nodes in (sources, outputs))
        is_forward = forward or (forward is None and isinstance(inward + outward, int) and inward < outward)
        if holomorphic or (_has_complex(sources) and _has_complex(outputs)):
            _require_holomorphic(recording, holomorphic)
        elif _has_complex([*sources, *outputs]):  # Only a sweep over the real side gives both parts.
            is_forward = _has_complex(outputs)
        if is_forward:
            columns = [_sweep(recording.push, sources, position) for position in range(len(sources))]
            rows = [
                [move_axis(column[row], 0, column[row].ndim - 1) for column in columns] for row in range(len(outputs))
            ]
        else:
            rows = [_sweep(recording.pull, outputs, position) for position in range(len(outputs))]
        result = recording.output_structure.unflatten(
            recording.input_structure.unflatten(
                wrap(reshape(block, output.shape + source.shape)) for block, source in zip(row, sources)
            )
            for row, output in zip(rows, outputs)
        )
        return (result, recording.extra) if has_aux else result

    return differentiated


def jacfwd(function: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """The Jacobian by forward mode, of shape (*output shape, *input shape). Best for few inputs."""
    return _jacobian("jacfwd", function, argnums, has_aux, True, holomorphic)


def jacrev(function: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """The Jacobian by reverse mode, of shape (*output shape, *input shape). Best for few outputs."""
    return _jacobian("jacrev", function, argnums, has_aux, False, holomorphic)


def jacobian(function: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """The Jacobian, by forward mode if there are fewer inputs than outputs and otherwise by reverse mode."""
    return _jacobian("jacobian", function, argnums, has_aux, None, holomorphic)


def hessian(function: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """The second derivatives, by forward mode over reverse mode."""
    return _jacobian("hessian", _jacobian("hessian", function, argnums, has_aux, False), argnums, has_aux, True)


def stop_gradient(value: Any) -> Any:
    """The same tensors, with a derivative of zero."""
    return tree.map_leaves(lambda leaf: wrap(stop_node(stored_node("stop_gradient", leaf))), value)
