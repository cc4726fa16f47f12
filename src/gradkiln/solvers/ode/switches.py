"""Finding the operations at which a right-hand side can jump, however deep in loops, branches and rules they are.

Their outcomes are hashed. Where two points have the same hash, the function is continuous between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradkiln.core.body import Body, reapply, rewrite, trace_body
from gradkiln.core.dtypes import int64, is_complex, is_differentiable
from gradkiln.core.node import STOP_GRADIENT, Node, apply_many
from gradkiln.functions import namespace as gk
from gradkiln.primitives.control.branches import SWITCH
from gradkiln.primitives.control.flow import Flow, union
from gradkiln.primitives.control.loops import SCAN, WHILE
from gradkiln.tensors.tensor import Tensor, read, wrap

_MOVING, _TIMED = 1, 2
"""A value changes smoothly with y or with what is differentiated, or with the time."""
_HASHES = [((), int64)] * 2
_MIXER = 0x2545F4914F6CDD1D  # Odd, and without a pattern.

# These have a slope, and jump as well. Each entry gives what changes there.
_CUTS = {
    "remainder": gk.floor_divide,
    "copysign": lambda size, sign: gk.signbit(sign),
    "atan2": lambda y, x: gk.signbit(y) & (x < 0),
}
# For complex numbers these jump across part of an axis, where this part of the first operand changes its sign.
_BRANCH_CUTS = {
    **dict.fromkeys(("sqrt", "pow", "log", "log1p", "log2", "log10", "asin", "acos", "acosh", "atanh"), gk.imag),
    **dict.fromkeys(("atan", "asinh"), gk.real),
}
# These choose signs or an order, or run code that is not seen here.
_OPAQUE = {"diagonalize", "eigh", "lu", "lu_factors", "pure_callback", "qr", "svd"}
_USER_DEFINED = "user_"


class Switches(NamedTuple):
    hashes: Body
    """The right-hand side's inputs -> a hash of the outcomes that move, and one of those that only the time decides."""
    is_opaque: bool
    """Whether it can also make a moving jump that no outcome shows."""
    iterates: bool
    """Whether it has a loop that may end at a tolerance, and so makes many jumps of that size."""


class _Smooth(Flow):
    def leaf(self, node: Node) -> int:
        return 0

    def step(self, node: Node, flags: list[int]) -> int:
        # Operations such as `argmax` and `root` stop the gradient before they compare.
        is_smooth = node.primitive.differentiable or node.primitive is STOP_GRADIENT
        return union(flags) if is_smooth and (node.dtype is None or is_differentiable(node.dtype)) else 0

    def results(self, call: Node, flags: list[int]) -> list[int]:
        found = super().results(call, flags)
        return [own if is_differentiable(dtype) else 0 for own, (_, dtype) in zip(found, call.shape)]


def _mixed(total: Node, outcome: Tensor) -> Node:
    flat = gk.astype(outcome, int64).reshape(-1)
    weights = (gk.arange(flat.shape[0]) + 1) * _MIXER
    return read((wrap(total) + 1) * _MIXER + gk.sum(flat * ((weights ^ (weights >> 29)) * _MIXER | 1)))


class _Hasher:
    def __init__(self) -> None:
        self.can_jump = self.is_opaque = self.iterates = False

    def extended(self, body: Body, flags: Sequence[int], first_input: int, first_output: int) -> Body:
        """`body`, with the two hashes among its inputs and outputs from these positions on."""
        found = _Smooth().follow(body.nodes, dict(zip(body.inputs, flags, strict=True)))

        def function(*inputs: Node) -> list[Node]:
            end = first_input + len(_HASHES)
            hashes = list(inputs[first_input:end])

            def rule(node: Node, operands: tuple[Node, ...]) -> Any:
                given = [found[operand] for operand in node.inputs]
                if any(given) and "bodies" in node.params:
                    return self._nested(node, operands, given, found[node], hashes)
                result = reapply(node, operands)
                if any(given) and all(isinstance(own, int) for own in given):
                    self._note(node, operands, result, given, found[node], hashes)
                return result

            outputs = rewrite(body, inputs[:first_input] + inputs[end:], rule)
            return [*outputs[:first_output], *hashes, *outputs[first_output:]]

        return trace_body([*body.input_types[:first_input], *_HASHES, *body.input_types[first_input:]], function)

    def _note(
        self, node: Node, operands: Sequence[Node], result: Node, given: list[int], own: Any, hashes: list[Node]
    ) -> None:
        name, moves = node.primitive.name, bool(union(given) & _MOVING)
        self.is_opaque |= moves and (name in _OPAQUE or name.startswith(_USER_DEFINED))
        if name in _CUTS:
            outcome = _CUTS[name](*map(wrap, operands))
        elif name in _BRANCH_CUTS and is_complex(node.dtype):
            outcome = gk.signbit(_BRANCH_CUTS[name](wrap(operands[0])))
        elif not own:  # A comparison, a rounding or a choice of positions.
            outcome = wrap(result)
        else:
            return
        self.can_jump |= moves
        hashes[not moves] = _mixed(hashes[not moves], outcome)

    def _nested(
        self, node: Node, operands: Sequence[Node], given: list[int], own: list[int], hashes: list[Node]
    ) -> list[Node]:
        primitive, params, bodies = node.primitive, dict(node.params), node.params["bodies"]
        first_input, first_output = len(operands), len(own)
        if primitive is SWITCH:
            params["bodies"] = tuple(self.extended(body, given[1:], first_input - 1, first_output) for body in bodies)
        elif primitive is SCAN or primitive is WHILE:
            self.iterates |= primitive is WHILE
            start, first_output = params["constants"], params.get("carries", first_output)
            first_input = start + first_output
            flags = [*given[:start], *own[:first_output], *given[first_input:]]
            params["bodies"] = (self.extended(bodies[0], flags, first_input, first_output),)
            if primitive is SCAN:
                params["carries"] += len(_HASHES)
        else:
            *outputs, hashes[0], hashes[1] = self.extended(bodies[0], given, first_input, first_output)(
                *operands, *hashes
            )
            return outputs
        results = apply_many(primitive, [*operands[:first_input], *hashes, *operands[first_input:]], params)
        end = first_output + len(_HASHES)
        hashes[:] = results[first_output:end]
        return results[:first_output] + results[end:]


def find_switches(right_side: Body, moving: Sequence[bool]) -> Switches | None:
    """None if it cannot make a jump that moves with y or with the flagged ones of the values that it closes over."""
    hasher, count = _Hasher(), len(right_side.inputs)
    body = hasher.extended(right_side, [*(_MOVING * flag for flag in moving), _TIMED, _MOVING], count, 0)
    if not (hasher.can_jump or hasher.is_opaque):
        return None
    only_hashes = Body(body.inputs, body.outputs[: len(_HASHES)])
    zeros = [read(gk.zeros(shape, dtype=dtype)) for shape, dtype in _HASHES]
    hashes = trace_body(right_side.input_types, lambda *inputs: only_hashes(*inputs, *zeros))
    return Switches(hashes, hasher.is_opaque, hasher.iterates)
