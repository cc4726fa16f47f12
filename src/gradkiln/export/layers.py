"""Which layer each statement of a program belongs to, and the memory that each layer takes."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Buffer, Statement, buffers_of, walk
from gradkiln.core.context import Source, context, setting
from gradkiln.core.node import Node
from gradkiln.export.text import comment

_MOST_ROWS, _LONGEST_NAME = 40, 60
_NO_LAYER = "(outside the layers)"


class _InLayer(tuple[str, int]):
    """A source line that knows its layer. Every pass hands sources on as they are."""

    layer: str


def _callers() -> Iterator[Any]:
    """The objects that are being called, from the innermost outwards."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in ("forward", "__call__"):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def naming_layers() -> setting:
    """Nodes made in this block note the innermost module, ours or PyTorch's, or the operator of a loaded file."""
    paths: dict[int, tuple[Any, str]] = {}

    def name(callers: Sequence[Any]) -> str | None:
        for caller in callers:
            if type(caller).__module__.startswith("gradkiln.formats.") and hasattr(caller, "layer_name"):
                return caller.layer_name
        modules = [caller for caller in callers if hasattr(type(caller), "named_modules")]
        for outer in reversed(modules):
            if id(outer) not in paths:
                paths.update({id(part): (part, path) for path, part in outer.named_modules() if id(part) not in paths})
        return f"{paths[id(modules[0])][1]} {type(modules[0]).__name__}".strip() if modules else None

    def observe(node: Node, inputs: tuple[Node, ...]) -> None:
        is_new = node.value is None and not isinstance(context.origin, Node)  # A rewritten node has its layer already.
        if is_new and node.source and (layer := name(list(_callers()))):
            node.source = source = _InLayer(node.source)
            source.layer = layer

    return setting(observer=context.observer or observe)


def layer_at(source: Source | None) -> str | None:
    return source.layer if isinstance(source, _InLayer) else None


def layer_of(statement: Statement) -> str | None:
    """Kernels of several layers may be fused. They then count as one of those layers'."""
    name = next(filter(None, (layer_at(inner.source) for inner in walk([statement]))), None)
    return name if name is None or len(name) <= _LONGEST_NAME else f"{name[:28]}...{name[31 - _LONGEST_NAME :]}"


def caption(statement: Statement) -> list[str]:
    """With no parentheses, as whatever comes before one is taken for a function that the C calls."""
    name = None if statement.blocks() else layer_of(statement)
    return comment(name.replace("(", "[").replace(")", "]")) if name else []


class Layer(NamedTuple):
    """`flash_bytes` are the constants that it is the first to read, and `ram_bytes` the most that are live in it."""

    name: str
    flash_bytes: int
    ram_bytes: int


def _live_bytes(used: Sequence[Sequence[Buffer]]) -> list[int]:
    first = {buffer: place for place, buffers in reversed(list(enumerate(used))) for buffer in buffers}
    last = {buffer: place for place, buffers in enumerate(used) for buffer in buffers}
    changes = [0] * (len(used) + 1)
    for buffer in first:
        if buffer.kind == "temporary":
            changes[first[buffer]] += buffer.bytes
            changes[last[buffer] + 1] -= buffer.bytes
    return list(itertools.accumulate(changes))


def layers_of(programs: Sequence[Program], constant_of: Mapping[object, int]) -> list[Layer]:
    layers: dict[str, Layer] = {}
    counted: set[int] = set()
    for program in programs:
        used = [[buffer for inner in walk([own]) for buffer in buffers_of(inner)] for own in program.statements]
        for statement, buffers, live in zip(program.statements, used, _live_bytes(used)):
            sizes = {constant_of[buffer]: buffer.bytes for buffer in buffers if buffer.kind == "constant"}
            name = layer_of(statement) or _NO_LAYER
            _, flash, ram = layers.get(name, Layer(name, 0, 0))
            flash += sum(size for number, size in sizes.items() if number not in counted)
            layers[name] = Layer(name, flash, max(ram, live))
            counted.update(sizes)
    return list(layers.values())


def table_of(layers: Sequence[Layer]) -> list[str]:
    """Of a deep model, the layers that take most."""
    if len(layers) < 2:
        return []
    largest = {
        *sorted(layers, key=lambda own: -own.flash_bytes)[:_MOST_ROWS],
        max(layers, key=lambda own: own.ram_bytes),
    }
    rows, rest = [own for own in layers if own in largest], [own for own in layers if own not in largest]
    if rest:
        flash, ram = sum(own.flash_bytes for own in rest), max(own.ram_bytes for own in rest)
        rows.append(Layer(f"{len(rest)} more", flash, ram))
    names = [own.name if own.name.isprintable() else repr(own.name) for own in rows]
    width = max(map(len, ["layer", *names]))
    lines = [f"{name:{width}}  {own.flash_bytes:>11,}  {own.ram_bytes:>11,}" for name, own in zip(names, rows)]
    return [f"{'layer':{width}}  {'flash':>11}  {'RAM':>11}", *lines]
