"""All that running a compiled body needs. For a large graph it is kept on disk, which spares the passes."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradkiln.backends.c import cache
from gradkiln.backends.c.codegen.headers import header
from gradkiln.backends.c.codegen.render import Source, Table, host_calls
from gradkiln.backends.c.cores import usable_cores
from gradkiln.compiler.ir.cost import cycles, is_mostly_scalar
from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Loop, walk
from gradkiln.compiler.target import Target
from gradkiln.core.body import Body
from gradkiln.core.node import Node
from gradkiln.core.primitive import PRIMITIVES
from gradkiln.core.structure import key_of

_BRIEF_CYCLES = 100_000
"""A call this short keeps the interpreter's lock: giving it up and taking it back would be much of its time."""
_UNIT_CHARACTERS = 10_000
"""Generated C of this length is worth a compiler process of its own."""
_FEWEST_KEPT_STEPS = 400
"""The passes take about a tenth of a second for a graph of this size."""
_MOST_KEPT_BYTES = 1 << 26
_FOR_DERIVATIVES = ("rule", "runner")


class Build(NamedTuple):
    units: list[str]  # C files.
    constants: list[np.ndarray]  # In the table, they follow the slots.
    failures: list[Node]
    shared_bytes: int
    private_bytes: int
    is_scalar: bool
    is_brief: bool
    needs_runtime: bool


def _rendered(program: Program, *, timed: bool) -> tuple[Source, str]:
    source = Source(program.target)
    return source, "\n" + header("entry").replace("GK_PROGRAM", source.add(program, timed=timed))


def source_of(program: Program) -> str:
    """As one file."""
    source, entry = _rendered(program, timed=False)
    return source.text() + entry


def build_of(program: Program, *, timed: bool = False) -> Build:
    source, entry = _rendered(program, timed=timed)
    *units, last = source.units(min(usable_cores(), 1 + sum(map(len, source.parts)) // _UNIT_CHARACTERS))
    may_wait = host_calls(program) or any(isinstance(own, Loop) and own.poll_every for own in walk(program.statements))
    return Build(
        [*units, last + entry],
        [buffer.value for buffer in Table(program).constants],
        program.failures,
        program.shared_bytes,
        program.private_bytes,
        is_mostly_scalar(program),
        not may_wait and sum(map(cycles, program.statements)) < _BRIEF_CYCLES,
        any("gk_runtime" in part for part in source.parts),
    )


class _CannotBeKept(Exception):
    """The graph holds Python's own objects, or the build is too large."""


def _text_of(value: Any, bodies: dict[Body, str]) -> str:
    """The same in every process."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.dtype | np.generic):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({','.join([_text_of(part, bodies) for part in value])})"
    if not isinstance(value, Body):
        raise _CannotBeKept
    if value not in bodies:
        numbers = {node: str(number) for number, node in enumerate((*value.inputs, *value.nodes))}
        lines = [repr(value.input_types)]
        for node in value.nodes:
            if node.value is not None:
                lines.append(repr((node.shape, key_of(node.value))))
                continue
            primitive = node.primitive
            params = [own for own in node.params.items() if own[0] not in _FOR_DERIVATIVES]
            # An error names its line, and a user's operation is known by its C.
            details = node.source if primitive.fallible else primitive.code if primitive.name[:5] == "user_" else ""
            operands = ",".join([numbers[operand] for operand in node.inputs])
            lines.append(f"{numbers[node]}={primitive.name}({operands}){params and _text_of(params, bodies)}{details}")
        lines += [",".join([numbers[node] for node in part]) for part in (value.inputs, value.outputs, value.effects)]
        bodies[value] = hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).hexdigest()
    return bodies[value]


@functools.cache
def _library_version() -> str:
    """It changes with any file that has a say in the generated code."""
    root = Path(__file__).parents[2]
    files = [
        file for name in ("backends/c", "compiler", "core", "primitives") for file in (root / name).rglob("*.[hp]*")
    ]
    states = [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.suffix in (".h", ".py")
    ]
    return cache.digest(repr(sorted(states)), np.__version__)


def _write(build: Build, path: Path) -> None:
    failures = [(node.primitive.name, node.params, node.source) for node in build.failures]
    text = json.dumps(build._replace(constants=[], failures=failures)._asdict(), default=int)  # type: ignore[arg-type]
    with path.open("wb") as file:
        np.savez(file, np.frombuffer(text.encode(), np.uint8), *build.constants)


def _read(path: Path) -> Build:
    with np.load(path) as archive:
        text, *constants = archive.values()
    build = Build(**json.loads(text.tobytes()))
    failures = []
    for name, params, source in build.failures:  # type: ignore[misc]
        failures.append(node := Node(PRIMITIVES[name], (), params, (), None, None, 0))  # type: ignore[has-type]
        node.source = source and tuple(source)  # type: ignore[has-type]
    return build._replace(constants=constants, failures=failures)


def kept_build(body: Body, updates: Mapping[int, int], target: Target, program: Callable[[], Program]) -> Build | None:
    """The build for a body, from the disk if it is there. None for one that is not kept, as it calls Python."""

    def make(path: Path) -> None:
        if host_calls(program()) or sum(own.bytes for own in Table(program()).constants) > _MOST_KEPT_BYTES:
            raise _CannotBeKept
        _write(build_of(program()), path)

    if len(body.steps) < _FEWEST_KEPT_STEPS:
        return None
    try:
        key = cache.digest(
            _text_of(body, {}), repr((sorted(updates.items()), target, usable_cores())), _library_version()
        )
        return cache.fetch(f"{key}.npz", make, _read)
    except _CannotBeKept:
        return None
