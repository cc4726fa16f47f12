"""A whole program as C. The JIT and the export share this renderer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gradkiln.backends.c.codegen.counts import end_lines, limit_lines, variable_lines
from gradkiln.backends.c.codegen.dots import DotsWriter
from gradkiln.backends.c.codegen.headers import definitions_for, header
from gradkiln.backends.c.codegen.kernels import kernel_loops
from gradkiln.backends.c.codegen.products import ProductWriter
from gradkiln.backends.c.codegen.reductions import plain_loops
from gradkiln.backends.c.codegen.syntax import TYPES, affine, braces, literal, suffix
from gradkiln.compiler.ir.cost import needs_vectors
from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import (
    Access,
    Branch,
    Buffer,
    Call,
    Control,
    Dots,
    Kernel,
    Loop,
    LoopIndex,
    Parallel,
    Product,
    Statement,
    buffers_of,
    walk,
)
from gradkiln.compiler.target import Target
from gradkiln.core.dtypes import is_float

HOST_FAILED, INTERRUPTED = -1, -2
_INLINE_POINTS = 8
_LOCAL_ELEMENTS = 16
_NUMBER_PARAMETERS = 4
_UNROLLED_SHARE = 0.9
_STATEMENTS_PER_FUNCTION = 48


class Embedding(NamedTuple):
    """How exported code differs: it has no runtime, names its constants, and says what its statements are."""

    constant: Callable[[Buffer, str], str]  # Also given the pointer that is in the runtime's place in the table.
    caption: Callable[[Statement], list[str]]


class Places:
    """The pointers that a program's function takes: so many `arrays`, and then the four below."""

    def __init__(self, arrays: int) -> None:
        self.arena = arrays
        self.failure = self.arena + 1  # int64_t[1 + failures], all zero before the call.
        self.runtime = self.arena + 2
        self.times = self.arena + 3
        self.size = self.arena + 4


class Table(Places):
    """The arrays are the program's slots, and then its constants."""

    def __init__(self, program: Program, *, hosted: bool = True) -> None:
        self.constants = [buffer for buffer in program.buffers() if buffer.kind == "constant" and hosted]
        self.index = {buffer: position for position, buffer in enumerate(program.slots + self.constants)}
        super().__init__(len(self.index))


class Source:
    """One C file: any number of programs, and the functions that they share."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[tuple[str, str, str], str] = {}
        self.parts: list[str] = []

    def define(self, kind: str, parameters: str, body: list[str], result: str = "void") -> str:
        key = result, parameters, "\n".join(body)
        if key not in self.functions:
            name = self.functions[key] = f"gk_{kind}{len(self.functions)}"
            self.parts.append("\n".join(braces(f"GK_FUNCTION {result} {name}({parameters or 'void'})", body)) + "\n")
        return self.functions[key]

    def add(self, program: Program, *, embedding: Embedding | None = None, timed: bool = False) -> str:
        """Define `int name(void *const *table)`, which returns 0 or a failure's number, and give its name.

        With an `embedding` it uses no runtime: it must have one thread and no host calls, and ignores signals.
        """
        return _ProgramWriter(self, program, embedding, timed).entry()

    def units(self, count: int) -> list[str]:
        """The same functions as `count` files of about equal size, for compiling side by side."""
        if count == 1:
            return [self.text()]
        linked = '__attribute__((noinline, visibility("hidden")))'
        parts = [part.replace("GK_FUNCTION", linked, 1) for part in self.parts]
        shares = [[part[: part.index(" {")] + ";" for part in parts] for _ in range(count)]
        sizes = [0] * count
        for part in sorted(parts, key=_effort, reverse=True):
            lightest = sizes.index(min(sizes))
            shares[lightest].append(part)
            sizes[lightest] += _effort(part)
        return [self._file(share) for share in shares]

    def text(self) -> str:
        return self._file(self.parts)

    def _file(self, functions: Sequence[str]) -> str:
        code = "\n".join(functions)
        code = definitions_for(code) + "\n" + code
        parts = [header("prelude")]
        if "gk_vector_" in code or "GK_SHUFFLES" in code:
            parts += [f"#define GK_VECTOR_BYTES {self.target.vector_bytes}"]
            parts += [f"#define GK_REGISTERS {self.target.registers}", header("vectors")]
        return "\n".join([*parts, *([header("runtime")] if "gk_runtime" in code else []), code])


def _effort(function: str) -> int:
    """The C compiler's time, in characters. Fitted to GCC's: each math routine is inlined and vectorised."""
    return len(function) + 1500 * len(re.findall(r"gk_\w+_f\d\d\(", function)) + 200 * function.count("for (")


def timed_statements(program: Program) -> list[Statement]:
    """The statements that a timed program has an entry in `times` for. A loop of scalars is timed as a whole."""

    def visit(block: Sequence[Statement]) -> Iterable[Statement]:
        for statement in block:
            if not statement.blocks() or (isinstance(statement, Loop) and all(map(_is_small, walk(statement.body)))):
                yield statement
            else:
                for inner in statement.blocks():
                    yield from visit(inner)

    return list(visit(program.statements))


def _is_small(statement: Statement) -> bool:
    if type(statement) is not Kernel or statement.points > _INLINE_POINTS or statement.limits:
        return False
    return not any(statement.reduced) and not needs_vectors(statement)


def adapts_threads(program: Program) -> bool:
    """Where the data decide which tasks run, the times of a few calls say nothing about the rest."""
    parts = list(walk(program.statements))
    steered = [part for part in parts if isinstance(part, Control) and part.selector is not None]
    shares_tasks = program.target.threads > 1 and any(isinstance(part, Parallel) for part in parts)
    has_limits = any(isinstance(part, Kernel) and part.limits for part in parts)
    return shares_tasks and not has_limits and not any(isinstance(part, Parallel) for part in walk(steered))


class _ProgramWriter:
    def __init__(self, source: Source, program: Program, embedding: Embedding | None, timed: bool) -> None:
        self.source, self.program, self.embedding, self.hosted = source, program, embedding, embedding is None
        self.table = Table(program, hosted=self.hosted)
        self.timed = {statement: number for number, statement in enumerate(timed_statements(program))} if timed else {}
        self.host_calls = {call: number for number, call in enumerate(host_calls(program))}
        self.uses = Counter(buffer for statement in walk(program.statements) for buffer in buffers_of(statement))
        self.failure = f"((int64_t *)table[{self.table.failure}])"
        self.runtime = f"((gk_runtime *)table[{self.table.runtime}])"
        self.counters: dict[LoopIndex, str] = {}  # Those in scope.
        self.locals: dict[Buffer, str] = {}
        self.in_loop = False
        self.in_task = False
        # An unrolled loop of a few numbers would spend its time in calls. An export keeps them, for its size.
        least = max(_STATEMENTS_PER_FUNCTION, _UNROLLED_SHARE * len(program.statements))
        self.is_unrolled = self.hosted and sum(map(_is_small, program.statements)) > least

    def entry(self) -> str:
        statements, size = self.program.statements, _STATEMENTS_PER_FUNCTION
        parts = [
            self.source.define(
                "program",
                "void *const *table",
                [*self._prologue(), *self.block(statements[start : start + size]), "return 0;"],
                "int",
            )
            for start in range(0, max(len(statements), 1), size)
        ]
        adapts = not self.timed and adapts_threads(self.program)
        if len(parts) == 1 and not adapts:
            return parts[0]
        calls = [f"if ((status = {part}(table))) return status;" for part in parts]
        if adapts:
            calls.insert(0, f"const int64_t start = {self.runtime}->clock();")
            calls.append(f"{self.runtime}->adapt({self.runtime}, {self.runtime}->clock() - start);")
        return self.source.define("program", "void *const *table", ["int status;", *calls, "return 0;"], "int")

    def _prologue(self) -> list[str]:
        return [f"char *const arena = (char *)table[{self.table.arena}];", "(void)arena;"]

    def _memory(self, buffer: Buffer) -> str:
        kind = TYPES[buffer.dtype]
        if buffer.kind == "temporary":
            kind = kind if self.hosted else f"gk_any_{kind}"  # An export cannot count on -fno-strict-aliasing.
            return f"(({kind} *)(void *)({'own' if buffer.private else 'arena'} + {buffer.offset}))"
        if buffer.kind == "constant" and self.embedding:
            return f"(({kind} *)(void *){self.embedding.constant(buffer, f'table[{self.table.runtime}]')})"
        return f"(({kind} *)table[{self.table.index[buffer]}])"

    def _position(self, access: Access) -> str:
        return affine(access.offset, [(self.counters[counter], step) for counter, step in access.steps])

    def address(self, access: Access) -> str:
        """A pointer to the access's first element, or for an iota its first value."""
        position = self._position(access)
        if access.buffer.kind == "iota":
            return f"({position})"
        base = self.locals.get(access.buffer) or self._memory(access.buffer)
        return base if position == "0" else f"({base} + {position})"

    def _fail(self, condition: str, status: Any) -> str:
        return f"if ({condition}) return{'' if self.in_task else f' {status}'};"

    def block(self, statements: Sequence[Statement]) -> list[str]:
        lines = []
        for statement in statements:
            own = self._statement(statement)
            if statement in self.timed:
                clock = f"((int64_t *)table[{self.table.times}])[{self.timed[statement]}]"
                own = [f"{clock} -= {self.runtime}->clock();", *own, f"{clock} += {self.runtime}->clock();"]
            lines += self.embedding.caption(statement) + own if self.embedding else own
            if isinstance(statement, Kernel | Parallel) and statement.fallible:
                lines.append(self._fail(f"{self.failure}[0]", f"(int){self.failure}[0]"))
        return lines

    def _statement(self, statement: Statement) -> list[str]:
        if isinstance(statement, Kernel):
            is_inline = (self.in_loop or self.is_unrolled) and _is_small(statement)
            return self._inline(statement) if is_inline else self._kernel(statement)
        if isinstance(statement, Call):
            return self._call(statement)
        if isinstance(statement, Loop):
            return self._loop(statement) if self.in_loop else self._outermost_loop(statement)
        if isinstance(statement, Branch):
            return self._branch(statement)
        assert isinstance(statement, Parallel)
        return self._parallel(statement)

    def _inline(self, kernel: Kernel) -> list[str]:
        loops = plain_loops(kernel, lambda access: (self.address(access), 0), "GK_UNROLL ")
        return braces("", [f"int64_t *const failure = {self.failure};"] * kernel.fallible + loops)

    def _kernel(self, kernel: Kernel) -> list[str]:
        """A call. The function is passed its pointers and numbers, so kernels which differ in nothing else share it."""
        origins: dict[Any, Access] = {}
        for access in kernel.writes() + kernel.reads():
            origins.setdefault((access.buffer, access.steps), access)
        names = {key: f"p{number}" for number, key in enumerate(origins)}
        written = {access.buffer for access in kernel.writes()}

        def pointer(access: Access) -> tuple[str, int]:
            key = access.buffer, access.steps
            return names[key], access.offset - origins[key].offset

        def parameter(buffer: Buffer, name: str) -> str:
            if buffer.kind == "iota":
                return f"{TYPES[buffer.dtype]} {name}"
            return f"{'' if buffer in written else 'const '}{TYPES[buffer.dtype]} *GK_RESTRICT {name}"

        parameters = [parameter(key[0], name) for key, name in names.items()]
        arguments = [self.address(access) for access in origins.values()]
        kernel = kernel.copy()
        numbers = [
            item
            for item in kernel.expressions
            if item.operation == "literal" and is_float(item.dtype) and item.value not in (0, 1)
        ]
        for place, number in enumerate(numbers if kernel.points > 1 and len(numbers) <= _NUMBER_PARAMETERS else []):
            parameters.append(f"{TYPES[number.dtype]} c{place}")
            arguments.append(literal(number.value, number.dtype))
            number.parameter = f"c{place}"
        if kernel.fallible:
            parameters.append("int64_t *failure")
            arguments.append(self.failure)
        if isinstance(kernel, Product):
            if kernel.scratch is not None:
                parameters.append(f"{TYPES[kernel.scratch.dtype]} *GK_RESTRICT scratch")
                arguments.append(self._memory(kernel.scratch))
            others = pointer, self.source.define, self.program.target
            body = (DotsWriter(kernel, *others) if isinstance(kernel, Dots) else ProductWriter(kernel, *others)).lines()
        else:
            body = kernel_loops(kernel, pointer, self.program.target)
        body = limit_lines(kernel, pointer) + body
        name = self.source.define("product" if isinstance(kernel, Product) else "kernel", ", ".join(parameters), body)
        return [f"{name}({', '.join(arguments)});"]

    def _call(self, call: Call) -> list[str]:
        pointers = [self.address(access) for access in call.inputs + call.outputs]
        if call.routine is not None:
            name = f"gk_{call.routine.name}_{suffix(call.inputs[0].buffer.dtype)}"
            integers = [str(int(value)) for value in call.routine.integers]
            if call.routine.has_table:
                table = f"static const int32_t integers[] = {{{', '.join(integers)}}};"
                return braces("", [table, f"{name}({', '.join(pointers)}, {call.routine.items}, integers);"])
            if call.routine.is_inline:
                name, integers = self._specialized(call, name, integers), []
            return [f"{name}({', '.join([*pointers, str(int(call.routine.items)), *integers])});"]
        arrays = f"void *arrays[] = {{{', '.join([*pointers, '0'])}}};"
        return braces("", [arrays, self._fail(f"{self.runtime}->host({self.host_calls[call]}, arrays)", HOST_FAILED)])

    def _specialized(self, call: Call, routine: str, integers: list[str]) -> str:
        """A function of the call's arrays and its count of items, in which the routine's integers are constants."""
        types = [f"const {TYPES[access.buffer.dtype]}" for access in call.inputs]
        types += [TYPES[access.buffer.dtype] for access in call.outputs]
        names = [f"p{place}" for place in range(len(types))]
        parameters = [f"{type_} *GK_RESTRICT {name}" for type_, name in zip(types, names)]
        body = [f"{routine}({', '.join([*names, 'items', *integers])});"]
        return self.source.define("routine", ", ".join([*parameters, "int64_t items"]), body)

    def _outermost_loop(self, loop: Loop) -> list[str]:
        """Arrays of a few elements that only inlined kernels touch become variables, and so live in registers."""
        inside = Counter(buffer for statement in walk([loop]) for buffer in buffers_of(statement))
        addressed = {
            buffer
            for inner in walk([loop])
            if not inner.blocks() and not _is_small(inner)
            for buffer in buffers_of(inner)
        }
        addressed |= {
            buffer
            for inner in walk([loop])
            if isinstance(inner, Parallel)
            for part in walk([inner])
            for buffer in buffers_of(part)
        }
        small = [
            buffer
            for buffer in inside
            if buffer.kind == "temporary" and 0 < buffer.size <= _LOCAL_ELEMENTS and buffer not in addressed
        ]
        # Another task may own part of a buffer that this one would copy back whole.
        self.locals = {
            buffer: f"local{number}" for number, buffer in enumerate(small) if buffer.private or not self.in_task
        }
        written = {access.buffer for inner in walk([loop]) for access in inner.writes()}
        lines, after = [], []
        for buffer, name in self.locals.items():
            lines.append(f"{TYPES[buffer.dtype]} {name}[{buffer.size}] = {{0}};")
            if inside[buffer] < self.uses[buffer]:
                each = f"GK_UNROLL for (int i = 0; i < {buffer.size}; i++)"
                lines.append(f"{each} {name}[i] = {self._memory(buffer)}[i];")
                after += [f"{each} {self._memory(buffer)}[i] = {name}[i];"] if buffer in written else []
        self.in_loop = True
        lines += self._loop(loop) + after
        self.in_loop, self.locals = False, {}
        return braces("", lines)

    def _loop(self, loop: Loop) -> list[str]:
        name = self.counters[loop.counter] = f"step{len(self.counters)}"
        body = self.block(loop.body)
        del self.counters[loop.counter]
        if loop.poll_every and self.hosted:
            due = f"({name} & {loop.poll_every - 1}) == {loop.poll_every - 1}"
            poll = f"{self.runtime}->poll({self.runtime}->error)"
            body += (
                braces(f"if ({due})", self._poll_in_a_task())
                if self.in_task
                else [self._fail(f"{due} && {poll}", INTERRUPTED)]
            )
        if loop.count is not None and loop.idling is not None:
            size, lines = loop.counter.count, variable_lines([loop.count], lambda access: f"*{self.address(access)}")
            start, end = (f"{size} - steps", size) if loop.idling.is_reversed else (0, "steps")
            lines += end_lines("steps", loop.count, size)
            return braces("", lines + braces(f"for (int64_t {name} = {start}; {name} < {end}; {name}++)", body))
        condition = f"{name} < {loop.counter.count}" if loop.selector is None else f"*{self.address(loop.selector)}"
        return braces(
            f"for (int64_t {name} = 0; {condition}; {name}++)",
            body if loop.selector is None else [f"(void){name};", *body],
        )

    def _poll_in_a_task(self) -> list[str]:
        """Only the caller's thread can look for Ctrl-C. The others learn of it as of any failure."""
        flag, poll = f"*(volatile int64_t *){self.failure}", f"{self.runtime}->poll({self.runtime}->error)"
        return [f"if (!thread && !{flag} && {poll}) {flag} = {INTERRUPTED};", f"if ({flag}) return;"]

    def _branch(self, branch: Branch) -> list[str]:
        lines = []
        for number, body in enumerate(branch.bodies):
            last = branch.selector is None or number == len(branch.bodies) - 1
            test = "" if last or branch.selector is None else f"if (*{self.address(branch.selector)} <= {number})"
            lines += braces(f"{'else ' if number else ''}{test}".strip(), self.block(body))
        return lines

    def _parallel(self, parallel: Parallel) -> list[str]:
        program, outer = self.program, list(self.counters.values())
        saved = self.in_loop, self.locals
        self.in_loop, self.locals, self.in_task = False, {}, True
        self.counters[parallel.counter] = "task"
        work = self.block(parallel.body)
        if parallel.rest:
            work = braces(f"if (task < {parallel.counter.count})", work) + braces("else", self.block(parallel.rest))
        if parallel.setup:
            work = braces("if (is_first)", self.block(parallel.setup)) + work
        if any(isinstance(part, Loop) and part.poll_every for part in walk([parallel])):
            work = [
                *braces("if (task < 0)", self._poll_in_a_task()),
                f"if (task < 0 || {self.failure}[0] < 0) return;",
                *work,
            ]
        elif program.target.threads > 1:
            work = ["if (task < 0) return;", *work]
        del self.counters[parallel.counter]
        (self.in_loop, self.locals), self.in_task = saved, False
        # Inside loops, the frame is the table and their counters. Otherwise a thread is spared fetching it.
        opening = [
            f"void *const *table = (void *const *){'((const intptr_t *)frame)[0]' if outer else 'frame'};",
            *[
                f"const int64_t {name} = ((const intptr_t *)frame)[{place}]; (void){name};"
                for place, name in enumerate(outer, 1)
            ],
            *self._prologue(),
            f"char *const own = arena + {program.shared_bytes} + (int64_t)thread * {program.private_bytes};",
            "(void)own, (void)task, (void)is_first;",
        ]
        task = self.source.define("task", "const void *frame, int64_t task, int thread, int is_first", opening + work)
        count, threads = parallel.counter.count + bool(parallel.rest), program.target.threads
        values = ", ".join(f"(intptr_t){name}" for name in ["table", *outer])
        frame = f"const intptr_t frame[] = {{{values}}};" if outer else "const void *frame = table;"
        if threads == 1:
            return braces("", [frame, f"for (int64_t task = 0; task < {count}; task++) {task}(frame, task, 0, !task);"])
        return braces("", [frame, f"{self.runtime}->parallel({task}, frame, {count}, {self.runtime}->threads);"])


def host_calls(program: Program) -> list[Call]:
    return [
        statement for statement in walk(program.statements) if isinstance(statement, Call) and statement.routine is None
    ]
