"""Functions that bring their own derivative, with JAX's interface."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from gradkiln.core.basics import zeros
from gradkiln.core.context import context
from gradkiln.core.dtypes import bool_
from gradkiln.core.node import Node, apply_many, evaluated_call, fresh, placeholder, results, stop_gradient
from gradkiln.core.traversal import ordered
from gradkiln.primitives.control.custom import CUSTOM
from gradkiln.tensors import tree
from gradkiln.tensors.operands import stored_node
from gradkiln.tensors.scope import Scope, lanes
from gradkiln.tensors.tensor import Tensor, read
from gradkiln.transforms.custom.rules import Arguments, ForwardRule, Function, ReverseRule, UserRule
from gradkiln.transforms.tracing import Closure, rebuild, trace


class _Running(threading.local):
    """The functions whose rules are being run ahead of need. A rule may call its function, which must not recur."""

    keys: tuple[Any, ...] = ()


_running = _Running()


class _Custom:
    _rule_type: type[UserRule]
    _definer: str

    def __init__(self, function: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._fixed = tuple(nondiff_argnums)
        self._rules: tuple[Function, ...] = ()
        # By its code, since a rule may make a new closure for each order of derivative.
        self._key = getattr(function, "__code__", type(function))

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._function)

    def __reduce__(self) -> str:
        """Like any function, it is pickled by name and never copied."""
        return str(getattr(self, "__qualname__", self._name))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._rules:
            raise TypeError(
                f"{self._name}: it has no derivative rule yet; give it one with {self._name}.{self._definer}"
            )
        if keywords or getattr(self._function, "__defaults__", None):
            bound = self._signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{self._name}: its rule gets arguments by position; make {', '.join(bound.kwargs)} so")
            arguments = bound.args
        if any(not 0 <= position < len(arguments) for position in self._fixed):
            raise TypeError(f"{self._name}: nondiff_argnums={self._fixed} does not fit {len(arguments)} argument(s)")
        split = Arguments(arguments, self._fixed)
        operands = [stored_node(self._name, array) for array in split.arrays]
        split.arrays = []
        if all(operand.value is not None for operand in operands):
            rule = self._rule_type(self._name, split, self._rules)
            outputs = self._evaluate(rule, operands)
            if outputs is not None:
                return rebuild(rule.structure, outputs)
        return self._stage(self._rule_type(self._name, split, self._rules), operands)

    @contextmanager
    def _ahead_of_need(self) -> Iterator[None]:
        outer = _running.keys
        _running.keys = (*outer, self._key)
        try:
            yield
        finally:
            _running.keys = outer

    def _run(self, rule: UserRule, inputs: list[Node]) -> Any:
        return self._function(*rule.arguments.complete(inputs))

    def _evaluate(self, rule: UserRule, operands: list[Node]) -> list[Node] | None:
        """Run on values, so that the function may use NumPy and `if`. None if it turns out to need a trace."""
        start = placeholder((), bool_).serial
        inputs = [fresh(operand, 0) for operand in operands]
        with Scope(self._name) if context.scope is not None else nullcontext() as scope:
            leaves, rule.structure = tree.flatten(self._run(rule, inputs))
            outputs = [stored_node(f"{self._name}: its result", leaf) for leaf in leaves]
        if any(node.value is None for node in outputs) or (scope and (scope.captured or scope.effects)):
            return None
        own = set(inputs)
        # What is on a tape, was not made here and is no argument has come in through the function's closure.
        behind = ordered(outputs, lambda node: node.serial > start and node not in own)
        hidden = [
            node
            for node in behind
            if node.tracked & context.recording and node not in own and (node.serial < start or not node.inputs)
        ]
        rule.closed_over = [None] * len(hidden)
        values = [node.value for node in outputs]
        return results(evaluated_call(CUSTOM, (*hidden, *operands), {"rule": rule}, values))

    def _stage(self, rule: UserRule, operands: list[Node]) -> Any:
        types = [operand.type for operand in operands]

        def function(*inputs: Tensor) -> Any:
            return self._function(*rule.arguments.complete(list(map(read, inputs))))

        def rehearse(*inputs: Tensor) -> None:
            # If the rule fails, it does so again when a derivative is wanted.
            with self._ahead_of_need(), suppress(Exception):
                rule.rehearse(list(map(read, inputs)), [zeros(*output.type) for output in traced.outputs])

        traced = trace(self._name, function, types)
        rule.structure = traced.structure
        # The rule runs for real only when it is needed, but what it closes over has to become an input now.
        closure = Closure(traced) if self._key in _running.keys else Closure(traced, trace(self._name, rehearse, types))
        rule.closed_over = [*closure.unchanged, *[None] * len(closure.borrowed), *closure.changed]
        rule.body, rule.lane_count = closure.body(traced), len(lanes())
        outputs = apply_many(
            CUSTOM, closure.constants + closure.state + operands, {"bodies": (rule.body,), "rule": rule}
        )
        state = len(closure.state)  # The rule gives it no derivative.
        return rebuild(traced.structure, closure.finish([*map(stop_gradient, outputs[:state]), *outputs[state:]]))


class custom_jvp(_Custom):
    """A decorator for a function whose derivative is given in forward mode, by `defjvp` or `defjvps`.

    Reverse mode is the transpose of that rule, and higher orders differentiate it. The arguments at
    `nondiff_argnums` may be anything, have no derivative, and come first in the call of the rule.
    """

    _rule_type = ForwardRule
    _definer = "defjvp"

    def defjvp(self, rule: Function) -> Function:
        """Set `rule(primals, tangents) -> (result, tangent)`, which must be linear in the tangents."""
        self._rules = (rule,)
        return rule

    def defjvps(self, *rules: Function | None) -> None:
        """Set one `rule(tangent, result, *primals)` for each argument, or None if its derivative is zero."""
        if self._fixed:
            raise TypeError(f"{self._name}: defjvps cannot be used with nondiff_argnums; use defjvp")

        def combined(primals: Any, tangents: Any) -> Any:
            if len(rules) != len(primals):
                raise TypeError(f"{self._name}: defjvps got {len(rules)} rule(s); give one for each of {len(primals)}")
            result = self(*primals)
            terms = [rule(tangent, result, *primals) for rule, tangent in zip(rules, tangents) if rule is not None]
            return result, tree.map_leaves(lambda first, *others: sum(others, first), *terms) if terms else None

        self.defjvp(combined)


class custom_vjp(_Custom):
    """A decorator for a function whose derivative is given in reverse mode, by `defvjp`.

    Forward mode is the transpose of that rule, and higher orders differentiate it. The arguments at
    `nondiff_argnums` may be anything, have no derivative, and come first in the call of the backward rule.
    """

    _rule_type = ReverseRule
    _definer = "defvjp"

    def defvjp(self, forward: Function, backward: Function) -> None:
        """Set `forward(*arguments) -> (result, residuals)` and `backward(residuals, cotangent)`.

        `backward` returns a tuple with a cotangent, or None for zero, for each argument.
        """
        self._rules = (forward, backward)

    def _run(self, rule: UserRule, inputs: list[Node]) -> Any:
        if self._key in _running.keys or not any(node.tracked for node in inputs):
            return super()._run(rule, inputs)
        assert isinstance(rule, ReverseRule)
        with self._ahead_of_need():
            result, rule.saved = rule.forward(inputs)
        return result
