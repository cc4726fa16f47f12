"""`if tensor:` in a trace. It follows this call's value, and compiled code checks that later calls go the same way."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradkiln.core import dim
from gradkiln.core.basics import cast, reshape
from gradkiln.core.body import Body, bind_sizes, map_bodies, reapply, rewrite, trace_body
from gradkiln.core.context import Source, context, describe_source, pristine, user_source
from gradkiln.core.devices import CPU, moved
from gradkiln.core.dtypes import bool_
from gradkiln.core.node import PLACEHOLDER, Node, apply_call, bodies_of, constant
from gradkiln.core.traversal import ordered
from gradkiln.primitives.arrays.contraction import CONTRACT
from gradkiln.primitives.arrays.reductions import reduce_min
from gradkiln.primitives.control.host import CHECK, ERRORS, OtherPath, check

MOST_PATHS = 16
"""Each path has code of its own, and a call may have to try them all."""
_GUARD = {"message": "the values choose another path", "error": OtherPath.__name__}
_LONGEST_MESSAGE = 200
_REMEDY = "Choose with where or cond, and loop with while_loop"


class GoesOn(BaseException):
    """Ends a trace of the other path, which has come to a further branch without raising."""


class Branches:
    """`value_of` gives this call's value of a placeholder. The decision numbered `flipped` goes the other way."""

    def __init__(self, value_of: Callable[[Node], Any], *, is_for_a_file: bool, flipped: int | None = None) -> None:
        self.guards: list[Node] = []
        self.known: dict[Node, Node] = {}  # This call's values, as far as they have been needed.
        self._value_of, self._is_for_a_file, self._flipped = value_of, is_for_a_file, flipped

    def decide(self, condition: Node, answer: bool | None = None) -> bool | None:
        """Whether the one element is true. None if finding that out would have an effect."""
        if answer is None:
            if (value := self.evaluate(condition)) is None:
                return None
            answer = bool(value.item())
        if self._flipped is not None and len(self.guards) > self._flipped:
            raise GoesOn
        answer ^= len(self.guards) == self._flipped
        holds = cast(reshape(condition, ()), bool_)
        self.guards.append(apply_call(CHECK, (holds if answer else ~holds,), _GUARD))
        return answer

    def pin(self, holds: Node, what: str) -> None:
        """Go on with this call's value of a number. `holds` says where a later call's is the same."""
        if self._flipped is not None and len(self.guards) > self._flipped:
            return
        if self._is_for_a_file:
            raise ValueError(
                f"{what} at {describe_source(user_source())} depends on a tensor's values, and a file has one path "
                f"for all of them. {_REMEDY}"
            )
        self.decide(reduce_min(holds, range(holds.ndim)), True)

    def assume(self, holds: Node, message: str) -> None:
        """Something that is true now and nearly always. A file reports it as an error if it is not."""
        if self._is_for_a_file:
            check(holds, message, ValueError)
        else:
            self.decide(holds, True)

    def close(self) -> None:
        del self.known, self._value_of

    def evaluate(self, wanted: Node) -> np.ndarray | None:
        known, sizes = self.known, {} if context.sizes is None else context.sizes.sizes
        nodes = ordered([wanted], lambda node: node.value is None and node not in known)
        with pristine(recording=0):
            for node in nodes:
                if node in known:
                    continue
                if node.value is not None or node.primitive is PLACEHOLDER:
                    known[node] = constant(np.asarray(self._value_of(node)) if node.value is None else node.value)
                    continue
                params = map_bodies(_bound(node.params, sizes), Body.pure)
                if node.primitive.effectful or any(map(_acts_outside, params.get("bodies", ()))):
                    return None
                known[node] = reapply(node, tuple(known[operand] for operand in node.inputs), params)
        return moved(known[wanted].value, CPU)


def _bound(params: dict[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    if not sizes:
        return params
    params = {name: dim.bind(value, sizes) for name, value in params.items()}
    return map_bodies(params, lambda body: bind_sizes(body, sizes))


def _is_visible(node: Node) -> bool:
    """Whether doing it twice would show."""
    return (node.primitive.effectful and node.primitive is not CHECK) or any(map(_acts_outside, bodies_of(node)))


def _acts_outside(body: Body) -> bool:
    return any(map(_is_visible, body.steps))


def is_guard(node: Node) -> bool:
    return node.primitive is CHECK and node.params["error"] == _GUARD["error"]


def with_guards_in_order(body: Body) -> Body:
    """The body with its guards before all that would show, and merged where nothing slow or fallible parts them."""
    guards = [node for node in body.effects if is_guard(node)]
    come_late = any(node.serial < guards[-1].serial and _is_visible(node) for node in body.effects if guards)
    if len(guards) < 2 and not come_late:
        return body
    pending: list[Node] = []

    def flush() -> None:
        if pending:
            apply_call(CHECK, (functools.reduce(operator.and_, pending),), _GUARD)
            pending.clear()

    def rule(node: Node, inputs: tuple[Node, ...], is_trial: bool) -> Any:
        if is_guard(node):
            pending.extend(inputs if is_trial or not come_late else ())
            return []
        if node.primitive.fallible or node.primitive.many or node.primitive is CONTRACT:
            flush()
        return reapply(node, inputs, map_bodies(node.params, Body.pure) if is_trial else None)

    def run(*inputs: Node) -> list[Node]:
        if come_late:
            rewrite(Body(body.inputs, [], guards), inputs, functools.partial(rule, is_trial=True))
        outputs = rewrite(body, inputs, functools.partial(rule, is_trial=False))
        flush()
        return outputs

    with pristine(recording=0):
        return trace_body(body.input_types, run)


def make_an_error(guard: Node, error: BaseException | None) -> None:
    """For a file: have the guard fail with the error of the other path, which must have raised one."""
    place = describe_source(guard.source)
    if error is None:
        raise ValueError(
            f"the branch at {place} depends on a tensor's values, and a file has one path for all of them. {_REMEDY}. "
            "Only a branch whose other path raises an error can stay"
        )
    name, text = type(error).__name__, str(error).partition("\n")[0][:_LONGEST_MESSAGE]
    guard.params = {"message": text or name, "error": name if name in ERRORS else RuntimeError.__name__}


def too_many_paths(sources: list[list[Source | None]]) -> RuntimeError:
    """`sources` has the lines of each path's guards."""
    lines = list(dict.fromkeys(describe_source(source) for own in sources for source in own))
    return RuntimeError(
        f"jit: the values of tensors have led the function along {MOST_PATHS} different paths, which is the limit. It "
        f"branches, or takes a size or an integer from them, at {', '.join(lines[-3:])}. {_REMEDY}"
    )
