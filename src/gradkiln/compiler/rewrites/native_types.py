"""Reducing a graph to the types of native code. A complex value becomes its two parts, and a half float its bits.

The inputs and outputs keep their bytes: complex ones get a last axis of two.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradkiln.compiler.rewrites.complex_formulas import FORMULAS
from gradkiln.compiler.rewrites.simplify import decompose
from gradkiln.core.basics import broadcast_to, cast, zeros
from gradkiln.core.body import Body, reapply, rewrite, trace_body
from gradkiln.core.dtypes import DType, float32, is_bool, is_complex, is_half, part_of, uint16
from gradkiln.core.node import Node, Type, apply_many, bodies_of, constant
from gradkiln.core.primitive import Primitive
from gradkiln.primitives.complexes.fourier import FOURIER, as_convolution, fourier_of_parts, has_small_factors
from gradkiln.primitives.complexes.parts import stacked, unstacked
from gradkiln.primitives.elementwise.halves import NARROW, WIDEN

Parts = tuple[Node, ...]
"""Two for a complex value, and otherwise one."""

_MOVES = ("assemble", "broadcast_to", "gather", "reshape", "slice", "transpose", "where", "windows")
_LINEAR = (*_MOVES, "add", "cumulative_sum", "negative", "overlap_add", "scatter", "subtract", "sum")


def _is_foreign(dtype: DType | None) -> bool:
    return dtype is not None and (is_complex(dtype) or is_half(dtype))


def has_other_types(body: Body) -> bool:
    return any(_is_foreign(node.dtype) for node in (*body.inputs, *body.nodes)) or any(
        has_other_types(inner) for node in body.steps for inner in bodies_of(node)
    )


def native_type(shape: Any, dtype: DType) -> Type:
    return ((*shape, 2), part_of(dtype)) if is_complex(dtype) else (shape, uint16 if is_half(dtype) else dtype)


def native_array(array: np.ndarray) -> np.ndarray:
    if is_complex(array.dtype):
        return np.stack([array.real, array.imag], -1)
    return array.view(uint16) if is_half(array.dtype) else array


def original_array(array: np.ndarray, dtype: DType) -> np.ndarray:
    return np.ascontiguousarray(array).view(dtype)[..., 0] if is_complex(dtype) else array.view(dtype)


def _count(dtypes: Iterable[DType]) -> int:
    return sum(1 + is_complex(dtype) for dtype in dtypes)


def _grouped(nodes: Iterable[Node], dtypes: Iterable[DType]) -> list[Parts]:
    remaining: Iterator[Node] = iter(nodes)
    return [tuple(next(remaining) for _ in range(1 + is_complex(dtype))) for dtype in dtypes]


def _parts(value: Any) -> Parts:
    """Of what stands for a node: its parts, or a constant as it was."""
    if isinstance(value, tuple):
        return value
    if is_complex(value.dtype):
        return constant(value.value.real), constant(value.value.imag)
    return (constant(native_array(value.value)),) if is_half(value.dtype) else (value,)


def _packed(parts: Parts) -> Node:
    return stacked(*parts) if len(parts) == 2 else parts[0]


def _unpacked(node: Node, dtype: DType) -> Parts:
    return tuple(unstacked(node)) if is_complex(dtype) else (node,)


@functools.cache
def _on_the_host(primitive: Primitive) -> Primitive:
    """The same operation on the arrays as native code holds them."""

    def infer(*_: Node, given: Any, found: Sequence[Type], **params: Any) -> list[Type]:
        return [native_type(*own) for own in found]

    def evaluate(*arrays: np.ndarray, given: Sequence[DType], found: Any, **params: Any) -> list[np.ndarray]:
        values = primitive.evaluate(*map(original_array, arrays, given), **params)
        return [native_array(np.asarray(own)) for own in (values if primitive.many else [values])]

    name = f"{primitive.name} of complex or half numbers"
    return Primitive(name, infer, evaluate, many=True, effectful=primitive.effectful, fallible=primitive.fallible)


def _cast(parts: Parts, source: DType, dtype: DType) -> Parts:
    if is_half(source) or is_half(dtype):  # The other type is float32.
        return ((WIDEN[source.name] if is_half(source) else NARROW[dtype.name])(parts[0]),)
    if is_bool(dtype):
        return (cast(parts[0], dtype) | cast(parts[1], dtype),)
    first, *second = (cast(own, part_of(dtype)) for own in parts)
    return first, second[0] if second else zeros(*first.type)


def _complex(node: Node, operands: list[Parts]) -> Parts | None:
    name = node.primitive.name

    def on(*places: int) -> Node:
        """The operation on these parts of the operands, the last place serving for all the rest."""
        chosen = [*places, *places[-1:] * len(operands)]
        return reapply(node, tuple(own[place % len(own)] for own, place in zip(operands, chosen)))

    if name in _LINEAR:
        return on(0), on(1)
    if name in ("equal", "not_equal"):
        return (on(0) & on(1) if name == "equal" else on(0) | on(1),)
    if name == "contract":
        return on(0, 0) - on(1, 1), on(0, 1) + on(1, 0)
    if name in ("real", "imag"):
        return (operands[0][name == "imag"],)
    if node.primitive is FOURIER:
        order = -1 if node.params["inverse"] else 1
        return tuple(fourier_of_parts(*operands[0][::order])[::order])
    flat = [part for own in operands for part in own]
    found = flat if name == "complex" else FORMULAS[name](*flat) if name in FORMULAS else None
    return found and tuple(broadcast_to(own, node.shape) for own in found)  # type: ignore[return-value]


def _half(node: Node, operands: list[Parts]) -> Parts:
    """Arithmetic comes from derivatives, which add up cotangents."""
    inputs = [own for (own,) in operands]
    if node.primitive.name in _MOVES or node.params.get("accumulate") is False:
        return (reapply(node, tuple(inputs)),)
    wide = [WIDEN[old.dtype.name](new) if is_half(old.dtype) else new for old, new in zip(node.inputs, inputs)]
    found = reapply(node, tuple(wide))
    return _cast((found,), float32, node.dtype) if is_half(node.dtype) else (found,)


def _with_bodies(node: Node, operands: list[Parts]) -> list[Parts]:
    params, dtypes = dict(node.params), [own.dtype for own in node.inputs]
    params["bodies"] = tuple(map(_in_parts, bodies_of(node)))
    if "carries" in params:
        params["carries"] = _count(dtypes[params["constants"] :][: params["carries"]])
    if "constants" in params:
        params["constants"] = _count(dtypes[: params["constants"]])
    found = apply_many(node.primitive, [part for own in operands for part in own], params)
    return _grouped(found, [dtype for _, dtype in node.shape])


def _rule(node: Node, inputs: tuple[Any, ...]) -> Any:
    primitive, operands = node.primitive, list(map(_parts, inputs))
    types = node.shape if primitive.many else (node.type,)
    dtypes = [own.dtype for own in node.inputs] + [dtype for _, dtype in types]
    if bodies_of(node):
        return _with_bodies(node, operands)
    if not any(map(_is_foreign, dtypes)):
        plain = tuple(own for (own,) in operands)
        return (
            [(own,) for own in apply_many(primitive, plain, node.params)] if primitive.many else (reapply(node, plain),)
        )
    if primitive.name == "cast":
        return _cast(operands[0], *dtypes)
    found = None if primitive.many else (_complex if any(map(is_complex, dtypes)) else _half)(node, operands)
    if found is not None:
        return found
    params = {**node.params, "given": tuple(dtypes[: len(inputs)]), "found": types}
    results = apply_many(_on_the_host(primitive), list(map(_packed, operands)), params)
    unpacked = [_unpacked(own, dtype) for own, (_, dtype) in zip(results, types)]
    return unpacked if primitive.many else unpacked[0]


def _in_parts(body: Body) -> Body:
    """An inner body, which takes and gives each part on its own."""
    if not has_other_types(body):
        return body

    def run(*inputs: Node) -> list[Node]:
        outputs = rewrite(body, _grouped(inputs, [own.dtype for own in body.inputs]), _rule)
        return [part for own in outputs for part in _parts(own)]

    types = [(own.shape, native_type(*own.type)[1]) for own in body.inputs for _ in range(1 + is_complex(own.dtype))]
    return trace_body(types, run)


def _definition(node: Node) -> Any:
    return as_convolution if node.primitive is FOURIER and not has_small_factors(node.shape[-1]) else None


def in_native_types(body: Body) -> Body:
    """Of a body that has been decomposed."""
    if not has_other_types(body):
        return body
    body = decompose(body, _definition)

    def run(*inputs: Node) -> list[Node]:
        outputs = rewrite(body, [_unpacked(new, old.dtype) for new, old in zip(inputs, body.inputs)], _rule)
        return [_packed(_parts(own)) for own in outputs]

    return trace_body([native_type(*own.type) for own in body.inputs], run)
