"""A body as CUDA C and a plan of launches. Nothing here needs a GPU.

Every kernel takes `control`, an array of 64-bit words on the device: the failure record, and then the address of each
slot, of each constant and of the arena. Its other arguments are integers, so a captured graph stays valid when a slot
is given another array. After a failure every kernel returns at once, which leaves the state unwritten.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gradkiln.backends.c.codegen.headers import definitions_for
from gradkiln.backends.c.codegen.syntax import TYPES, affine, braces, suffix
from gradkiln.backends.cuda.kernels import MOST_BLOCKS, THREADS, Code, each_thread, kernel_code
from gradkiln.backends.cuda.products import SHARED_WORDS, Gemm, product_code
from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Access, Branch, Call, Kernel, Loop, LoopIndex, Product, Statement
from gradkiln.compiler.target import Target
from gradkiln.compiler.tuning import Tuning

TARGET = Target(vector_bytes=4, is_gpu=True, tuning=Tuning(winograd_costs=(math.inf, math.inf)))
_LIGHT_POINTS = 4 * THREADS
_LIGHT_MULTIPLY_ADDS = 64 * THREADS
_STATEMENTS_PER_KERNEL = 48


class Integer(NamedTuple):
    """constant + Σ counter·step, over the loops that the host runs."""

    constant: int
    steps: tuple[tuple[LoopIndex, int], ...] = ()

    def at(self, counters: Mapping[LoopIndex, int]) -> int:
        return self.constant + sum(counters[counter] * step for counter, step in self.steps)


class Launch(NamedTuple):
    name: str
    blocks: int
    arguments: tuple[Integer, ...]


class Repeat(NamedTuple):
    """A `Loop` that the host runs."""

    counter: LoopIndex
    selector: Access | None
    body: list[Any]


class Choose(NamedTuple):
    """A `Branch` that the host takes."""

    selector: Access
    bodies: list[list[Any]]


Step = Launch | Repeat | Choose | Gemm | Call


def _is_light(statement: Statement) -> bool:
    """Whether one block does it in about the time that a launch would take; for a loop, each statement of it."""
    if isinstance(statement, Kernel):
        length = statement.length if isinstance(statement, Product) else 1
        return statement.points <= _LIGHT_POINTS and statement.points * length <= _LIGHT_MULTIPLY_ADDS
    if isinstance(statement, Call):
        return statement.routine is not None and statement.routine.items <= THREADS
    return isinstance(statement, Loop | Branch) and all(all(map(_is_light, block)) for block in statement.blocks())


class Plan:
    """`source` defines the kernels that `steps` launch."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.constants = [buffer for buffer in program.buffers() if buffer.kind == "constant"]
        self.first_slot = 1 + len(program.failures)
        self.entries = {buffer: word for word, buffer in enumerate(program.slots + self.constants, self.first_slot)}
        self.arena = self.first_slot + len(self.entries)
        self._functions: dict[tuple[str, str, str], str] = {}
        self._parts: list[str] = []
        self._counters: dict[LoopIndex, str] = {}  # Those that the kernel being written has variables for.
        self.steps = self._steps(program.statements, ())
        self.kernel_names = [name for key, name in self._functions.items() if key[0] == "GK_KERNEL"]
        code = "\n".join(self._parts)
        prelude = (Path(__file__).parent / "include" / "prelude.h").read_text(encoding="utf-8")
        sizes = f"#define GK_THREADS {THREADS}\n#define GK_SHARED_WORDS {SHARED_WORDS}"
        self.source = "\n".join([sizes, prelude, definitions_for(code), code])

    def place(self, access: Access) -> tuple[int, Integer]:
        """The word of `control` that points to the access's buffer, and its first element's distance from there."""
        buffer = access.buffer
        if buffer.kind == "temporary":
            return self.arena, Integer(buffer.offset // buffer.dtype.itemsize + access.offset, access.steps)
        return self.entries.get(buffer, 0), Integer(access.offset, access.steps)

    def _define(self, qualifier: str, parameters: Sequence[str], lines: list[str]) -> str:
        key = qualifier, ", ".join(["int64_t *control", *parameters]), "\n".join(lines)
        if key not in self._functions:
            name = self._functions[key] = f"{qualifier.lower()}{len(self._functions)}"
            self._parts.append("\n".join(braces(f"{qualifier} void {name}({key[1]})", lines)) + "\n")
        return self._functions[key]

    def _launch(self, lines: list[str], blocks: int, arguments: Mapping[str, Integer]) -> Launch:
        guard = ["if (gk_failed(control)) return;"] if self.program.failures else []
        name = self._define("GK_KERNEL", [f"int64_t {name}" for name in arguments], guard + lines)
        return Launch(name, max(1, min(blocks, MOST_BLOCKS)), tuple(arguments.values()))

    def _steps(self, block: Sequence[Statement], outer: tuple[LoopIndex, ...]) -> list[Step]:
        steps: list[Step] = []
        for light, group in itertools.groupby(block, _is_light):
            run = list(group)
            if light:
                size = _STATEMENTS_PER_KERNEL
                steps += [self._one_block(run[start : start + size], outer) for start in range(0, len(run), size)]
            else:
                steps += [step for statement in run for step in self._heavy(statement, outer)]
        return steps

    def _heavy(self, statement: Statement, outer: tuple[LoopIndex, ...]) -> list[Step]:
        if isinstance(statement, Loop):
            body = self._steps(statement.body, outer if statement.selector else (*outer, statement.counter))
            return [Repeat(statement.counter, statement.selector, body)]
        if isinstance(statement, Branch):
            bodies = [self._steps(body, outer) for body in statement.bodies]
            return bodies[0] if statement.selector is None else [Choose(statement.selector, bodies)]
        if isinstance(statement, Gemm) or (isinstance(statement, Call) and statement.routine is None):
            return [statement]
        name, accesses, blocks = self._function(statement)
        arguments: dict[str, Integer] = {}
        pointers = []
        for number, access in enumerate(accesses):
            word, distance = self.place(access)
            arguments |= {f"word{number}": Integer(word), f"distance{number}": distance}
            pointers.append(_pointer(access, f"word{number}", f"distance{number}"))
        return [self._launch([f"{name}({', '.join(['control', *pointers])});"], blocks, arguments)]

    def _one_block(self, statements: Sequence[Statement], outer: tuple[LoopIndex, ...]) -> Launch:
        """Small statements, and loops and branches of them, share one launch, with a barrier after each."""
        self._counters = {counter: f"step{number}" for number, counter in enumerate(outer)}
        arguments = {name: Integer(0, ((counter, 1),)) for counter, name in self._counters.items()}
        return self._launch(self._inline(statements), 1, arguments)

    def _address(self, access: Access) -> str:
        word, (constant, steps) = self.place(access)
        return _pointer(access, str(word), affine(constant, [(self._counters[own], step) for own, step in steps]))

    def _inline(self, statements: Sequence[Statement]) -> list[str]:
        lines = []
        for statement in statements:
            if isinstance(statement, Loop):
                name = self._counters[statement.counter] = f"step{len(self._counters)}"
                body = self._inline(statement.body)
                del self._counters[statement.counter]
                test = f"{name} < {statement.counter.count}"
                if statement.selector is not None:  # The barrier keeps the body from changing it under a slow thread.
                    test = f"__syncthreads_or(*{self._address(statement.selector)})"
                lines += braces(f"for (int64_t {name} = 0; {test}; {name}++)", body)
            elif isinstance(statement, Branch):
                for number, body in enumerate(map(self._inline, statement.bodies)):
                    test = ""
                    if statement.selector is not None and number < len(statement.bodies) - 1:
                        test = f"if (__syncthreads_or(*{self._address(statement.selector)} <= {number}))"
                    lines += braces(f"{'else ' if number else ''}{test}".strip(), body)
            else:
                name, accesses, _ = self._function(statement)
                lines += [f"{name}({', '.join(['control', *map(self._address, accesses)])});", "__syncthreads();"]
                lines += ["if (gk_failed(control)) return;"] * statement.fallible
        return lines

    def _function(self, statement: Statement) -> tuple[str, list[Access], int]:
        """A device function, what its pointers stand for, and how many blocks it can use."""
        if isinstance(statement, Call):
            accesses, code = statement.inputs + statement.outputs, _routine_code(statement)
        else:
            assert isinstance(statement, Kernel)
            origins: dict[Any, tuple[str, Access]] = {}
            for access in statement.writes() + statement.reads():
                origins.setdefault((access.buffer, access.steps), (f"p{len(origins)}", access))

            def pointer(access: Access) -> tuple[str, int]:
                name, origin = origins[access.buffer, access.steps]
                return name, access.offset - origin.offset

            accesses = [origin for _, origin in origins.values()]
            code = product_code(statement, pointer) if type(statement) is Product else kernel_code(statement, pointer)
        parameters = [
            f"{TYPES[access.buffer.dtype]} {'' if access.buffer.kind == 'iota' else '*'}p{number}"
            for number, access in enumerate(accesses)
        ]
        return self._define("GK_FUNCTION", parameters, code.lines), accesses, code.blocks


def _pointer(access: Access, word: str, distance: str) -> str:
    """The address of the access's first element, or for an iota its first value."""
    if access.buffer.kind == "iota":
        return f"({distance})"
    return f"(({TYPES[access.buffer.dtype]} *)control[{word}] + {distance})"


def _routine_code(call: Call) -> Code:
    """Each of a routine's items gets a thread."""
    routine = call.routine
    assert routine is not None
    pointers = [f"p{number} + item * {step}" for number, step in enumerate(routine.steps)]
    arguments = ", ".join([*pointers, "1", *[str(int(value)) for value in routine.integers]])
    return each_thread(
        "int64_t", routine.items, [f"gk_{routine.name}_{suffix(call.node.inputs[0].dtype)}({arguments});"]
    )
