"""Functions that run before and after a module's call, and when a gradient passes through it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self

from gradkiln.core.basics import beside, zeros
from gradkiln.core.body import trace_body
from gradkiln.core.context import context
from gradkiln.core.dtypes import is_differentiable
from gradkiln.core.node import Node, apply_many, evaluated_call, results
from gradkiln.primitives.control.body_rules import pick, spread
from gradkiln.primitives.control.custom import CUSTOM, Derivatives
from gradkiln.tensors.operands import Scalar, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap

Moment = Literal["before forward", "after forward", "before backward", "after backward"]
Gradients = tuple[Tensor | None, ...]


class Hook(NamedTuple):
    moment: Moment
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


class RemovableHandle:
    """What registering a hook returns. `remove()`, or the end of a `with` block, takes the hook off again."""

    def __init__(self, module: Any, hook: Hook) -> None:
        self.__setstate__((module, hook))

    # A copy of a module that keeps its handles gets handles of its own.
    def __getstate__(self) -> tuple[Any, Hook]:
        return self._module(), self._hook

    def __setstate__(self, state: tuple[Any, Hook]) -> None:
        module, self._hook = state
        self._module: Callable[[], Any] = type(None) if module is None else weakref.ref(module)

    def remove(self) -> None:
        """Doing this twice is harmless."""
        if (module := self._module()) is not None:
            module._module_hooks = tuple(hook for hook in module._module_hooks if hook is not self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register(module: Any, hook: Hook, prepend: bool) -> RemovableHandle:
    if not callable(hook.function):
        raise TypeError(f"{type(module).__name__}: got {hook.function!r:.60} as a hook; pass a function")
    module._module_hooks = (hook, *module._module_hooks) if prepend else (*module._module_hooks, hook)
    return RemovableHandle(module, hook)


class _Mark:
    """The derivative rule of an identity that shows its cotangents to `visit`, which may replace them."""

    has_reverse = True

    def __init__(self, name: str, visit: Callable[[Gradients], Gradients], marked: list[bool]) -> None:
        self.name, self.visit, self.marked = name, visit, marked
        self.scope = None if context.scope is None else weakref.ref(context.scope)

    def jvp(self, inputs: Sequence[Node], outputs: Sequence[Node], tangents: Derivatives) -> Derivatives:
        return tangents

    def vjp(
        self, inputs: Sequence[Node], outputs: Sequence[Node], cotangents: Derivatives, needed: list[bool]
    ) -> Derivatives:
        # The derivative of a finished trace is built once and run many times, so hooks would miss those runs.
        if self.scope is not None and not ((scope := self.scope()) is not None and scope.is_open):
            raise RuntimeError(
                f"{self.name}: its backward hooks cannot run, as it was called inside jit, vmap, a loop or a "
                "checkpoint and is differentiated outside; take the gradient inside, or use gk.custom_vjp"
            )
        given = [wrap(node) if node is not None and wanted else None for node, wanted in zip(cotangents, needed)]
        changed = pick(self.visit(tuple(spread(given, self.marked))), self.marked)
        found: Derivatives = []
        for gradient, source, wanted in zip(changed, inputs, needed):
            node = node_of(self.name, gradient, source.dtype) if gradient is not None and wanted else None
            if node is not None and node.shape != source.shape:
                raise ValueError(f"{self.name}: a backward hook gave shape {node.shape}; it must keep {source.shape}")
            found.append(node)
        return found


def _may_have_gradient(value: Any) -> bool:
    if not isinstance(value, Tensor) or isinstance(value, Scalar) or not is_differentiable(value.dtype):
        return False
    return (node := read(value)).value is None or bool(node.tracked & context.recording)


def _marked(name: str, values: tuple[Any, ...], visit: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """`values`, with new tensors whose gradients go through `visit` together."""
    flags = list(map(_may_have_gradient, values))
    nodes, rule = list(map(read, pick(values, flags))), _Mark(name, visit, flags)
    if not nodes:
        return values
    if all(node.value is not None for node in nodes):
        marks = results(evaluated_call(CUSTOM, tuple(nodes), {"rule": rule}, [node.value for node in nodes]))
    else:
        body = trace_body([node.type for node in nodes], lambda *operands: operands)
        marks = apply_many(CUSTOM, nodes, {"bodies": (body,), "rule": rule})
    return tuple(value if mark is None else wrap(mark) for value, mark in zip(values, spread(marks, flags)))


class _BackwardHooks:
    """The backward hooks of one call. The gradients of its results come first, and wait for those of its arguments."""

    def __init__(self, module: Any, hooks: Sequence[Hook], arguments: tuple[Any, ...]) -> None:
        self.module, self.hooks, self.name = module, hooks, type(module).__name__
        self.waiting: Gradients | None = None
        self.arguments = [read(value) if isinstance(value, Tensor) else None for value in arguments]
        self.reaches_arguments = any(
            read(value).tracked & context.recording for value in arguments if _may_have_gradient(value)
        )

    def _through(self, moment: Moment, gradients: Gradients, *others: Gradients) -> Gradients:
        for hook in self.hooks:
            changed = hook.function(self.module, gradients, *others) if hook.moment == moment else None
            if changed is not None and (not isinstance(changed, tuple | list) or len(changed) != len(gradients)):
                raise TypeError(
                    f"{self.name}: a backward hook must return None or a tuple of {len(gradients)} gradients"
                )
            gradients = gradients if changed is None else tuple(changed)
        return gradients

    def _at_results(self, gradients: Gradients) -> Gradients:
        self.waiting = gradients = self._through("before backward", gradients)
        if not self.reaches_arguments:
            self.waiting = None
            self._through("after backward", (None,) * len(self.arguments), gradients)
        return gradients

    def _at_arguments(self, gradients: Gradients) -> Gradients:
        waiting, self.waiting = self.waiting, None
        if waiting is None:
            return gradients
        filled = [  # As in PyTorch, every tensor then has one.
            wrap(beside(zeros(*node.type), node)) if gradient is None and node is not None else gradient
            for gradient, node in zip(gradients, self.arguments)
        ]
        return self._through("after backward", tuple(filled), waiting)

    def forward(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        """The arguments as `forward` got them, and its result."""
        marked = _marked(self.name, arguments, self._at_arguments)
        copies = [(copy, read(copy)) for copy, original in zip(marked, arguments) if copy is not original]
        result = self.module.forward(*marked, **keywords)
        if any(read(copy) is not node for copy, node in copies):
            raise RuntimeError(
                f"{self.name}: a module with backward hooks cannot change its arguments in place; use inplace=False"
            )
        return marked, result

    def finish(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            return _marked(self.name, (result,), self._at_results)[0]
        if not isinstance(result, tuple):
            raise TypeError(
                f"{self.name}: backward hooks need a tensor or a tuple, but it returned {type(result).__name__}; "
                "put them on a module inside it"
            )
        return getattr(type(result), "_make", type(result))(_marked(self.name, result, self._at_results))


def _before_forward(
    module: Any, hook: Hook, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    changed = hook.function(module, arguments, keywords) if hook.with_kwargs else hook.function(module, arguments)
    if changed is None:
        return arguments, keywords
    if not hook.with_kwargs:
        return changed if isinstance(changed, tuple) else (changed,), keywords
    if not isinstance(changed, tuple) or len(changed) != 2:
        raise TypeError(f"{type(module).__name__}: a pre-hook with with_kwargs=True must return None or (args, kwargs)")
    return changed


def _after_forward(module: Any, hook: Hook, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> Any:
    changed = hook.function(module, arguments, *[keywords] * hook.with_kwargs, result)
    return result if changed is None else changed


def call_with_hooks(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """`module.forward` with its hooks around it."""
    called: list[Hook] = []
    result = backward = None
    try:
        # The hooks are fetched anew at each moment, since one hook may add or remove another.
        for hook in module._module_hooks:
            if hook.moment == "before forward":
                arguments, keywords = _before_forward(module, hook, arguments, keywords)
        backward_hooks = [hook for hook in module._module_hooks if hook.moment.endswith("backward")]
        if backward_hooks and not context.detaching:
            backward = _BackwardHooks(module, backward_hooks, arguments)
            arguments, result = backward.forward(arguments, keywords)
        else:
            result = module.forward(*arguments, **keywords)
        for hook in module._module_hooks:
            if hook.moment == "after forward":
                called.append(hook)
                result = _after_forward(module, hook, arguments, keywords, result)
    except Exception:
        for hook in module._module_hooks:
            if hook.always_call and not any(hook is other for other in called):
                with suppress(Exception):  # The first error is the one to report.
                    result = _after_forward(module, hook, arguments, keywords, result)
        raise
    return result if backward is None else backward.finish(result)
