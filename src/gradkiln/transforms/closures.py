"""Functions on tensors as bodies, for operations whose derivative rules must reach what a function closes over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import setting
from gradkiln.core.node import Node, Type
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.tracing import Closure, trace


@dataclass(frozen=True)
class Converted:
    """A user's function. Its body takes the `constants`, which it closed over, and then its own arguments."""

    body: Body
    constants: list[Node]
    structure: Any

    def __call__(self, *arguments: Tensor) -> Any:
        return self.structure.unflatten(call(self.body, *map(wrap, self.constants), *arguments))


def convert(name: str, function: Callable[..., Any], types: Iterable[Type]) -> Converted:
    """Trace `function` once, on tensors of the given types."""
    traced = trace(name, function, types)
    closure = Closure(traced)
    if closure.changed:
        raise TypeError(
            f"{name}: the function draws random numbers or changes a tensor from outside, but it must give the same "
            "result whenever it is called; draw before the call, and put modules in .eval() mode"
        )
    return Converted(closure.body(traced), closure.constants, traced.structure)


def call(body: Body, *operands: Tensor) -> list[Tensor]:
    return list(map(wrap, body(*map(read, operands))))


def body_of(function: Callable[[list[Tensor]], Iterable[Tensor]], operands: Sequence[Node]) -> Body:
    """The body of one of our own functions, which closes over no tensor.

    No observer sees it: a solver's trial steps overflow by design, and a user's function has been seen already.
    """
    with setting(observer=None):
        types = [operand.type for operand in operands]
        return trace_body(types, lambda *inputs: list(map(read, function(list(map(wrap, inputs))))))
