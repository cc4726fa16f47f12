"""The C file: the renderer's kernels, the constants, and a public wrapper around each program."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from gradkiln.backends.c.codegen.headers import header
from gradkiln.backends.c.codegen.syntax import braces, indent
from gradkiln.core.body import Body
from gradkiln.core.dtypes import float64, is_differentiable
from gradkiln.core.memory import ALIGNMENT
from gradkiln.core.node import bodies_of
from gradkiln.export.capture import Variable
from gradkiln.export.header import by_value, errors, init_prototype, leading_parameters, prototype
from gradkiln.export.library import Compiled, Entry, Library
from gradkiln.export.size_text import box, size_check, true_bytes
from gradkiln.export.state_layout import WORD
from gradkiln.export.text import array_definition, comment, handwritten, string
from gradkiln.export.weights import MAGIC, WEIGHTS_VERSION, sample_step

_FOREIGN_CALL = re.compile(r"\b(?!gk_|GK_|__|(?:for|if|return|sizeof|_Generic)\b)([A-Za-z_]\w*)\s*\(")


def _checks(library: Library, structures: dict[str, str], arrays: Sequence[tuple[Variable, str, str]]) -> list[str]:
    """Each of the `arrays` comes with its name and its bytes."""
    rows = []
    for name, kind in structures.items():
        alignment = "offsetof(gk_state_alignment, state)" if name == "state" else "GK_WORD_ALIGNMENT"
        rows.append(f"{{{name}, sizeof *{name}, {alignment}, {int(not kind.startswith('const '))}}},")
    for variable, name, size in arrays:
        value = variable.value
        alignment = "GK_WORD_ALIGNMENT" if value.itemsize == WORD else str(value.itemsize)
        rows += [f"{{{name}, {size}, {alignment}, {int(variable.kind != 'input')}}},"] * (value.size > 0)
    lines = [
        "const gk_argument arguments[] = {",
        *indent(rows),
        "};",
        f"int status = gk_check_call(arguments, {len(rows)});",
        "if (status) return status;",
    ]
    if library.separate_weights:
        is_init = "workspace" not in structures
        lines.append(f"if ((status = gk_check_weights(weights, {int(is_init)}))) return status;")
    return lines


def _address(library: Library, entry: Entry, variable: Variable) -> str:
    if variable.kind == "state":
        return f"&state->{library.members[variable]}" if variable.value.size else "0"
    if variable in entry.copies:
        return f"(workspace->bytes + {entry.copies[variable]})"
    return f"{'&' * by_value(variable)}{entry.parameters[variable]}"


def _copying(library: Library, entry: Entry) -> tuple[list[str], list[str]]:
    """What fills the padded arrays before the kernels run, and what empties them if those succeed."""
    before, after = [], []
    for number, variable in enumerate(entry.copies):
        dense, padded = entry.parameters[variable], _address(library, entry, variable)
        axes = f"gk_axes{number}, sizeof gk_axes{number} / sizeof(gk_axis)"
        before.append(f"const gk_axis gk_axes{number}[] = {{{box(entry, variable)}}};")
        before += [f"gk_copy_box({padded}, {dense}, 1, {axes});"] * (variable.kind != "output")
        after += [f"if (!status) gk_copy_box({dense}, {padded}, 0, {axes});"] * (variable.kind != "input")
    return before, after


def _wrapper(library: Library, entry: Entry, compiled: Compiled) -> list[str]:
    table, failures = compiled.table, len(compiled.program.failures)
    arrays = [(own, name, true_bytes(entry, own)) for own, name in entry.parameters.items() if not by_value(own)]
    before, after = _copying(library, entry)
    pointers = {slot: _address(library, entry, variable) for slot, variable in enumerate(entry.slots)}
    pointers |= {table.runtime: "weights"} if library.separate_weights else {}
    pointers[table.failure] = f"(workspace->bytes + {WORD * table.size})"
    arena = f"(workspace->bytes + {compiled.arena_start})"
    to_line = f"(0 - (uintptr_t){arena}) % {ALIGNMENT}"
    pointers[table.arena] = f"({arena} + {to_line})" if compiled.program.arena_bytes else arena
    lines = [
        *size_check(entry, library.prefix),
        *_checks(library, leading_parameters(library, entry), arrays),
        *before,
        "void **table = (void **)(void *)workspace;",
        *[f"table[{slot}] = (void *){pointer};" for slot, pointer in sorted(pointers.items())],
        *[f"*(int64_t *)table[{table.failure}] = 0;"] * (failures > 0),
    ]
    code = f"status ? status + {entry.first_failure} : 0" if failures and entry.first_failure else "status"
    lines += [
        "const gk_mode mode = gk_keep_subnormals();",
        f"status = {compiled.rendered}(table);",
        "gk_restore_mode(mode);",
        *after,
        f"return {code};",
    ]
    return [*braces(prototype(library, entry), lines), ""]


def _state(library: Library) -> list[str]:
    prefix = library.prefix
    structures = {"weights": "const "} if library.separate_weights else {}
    lines = [*_checks(library, structures | {"state": ""}, []), "memset(state, 0, sizeof *state);"]
    for variable, member in library.members.items():
        if variable in library.constant_of:
            lines.append(f"memcpy(&state->{member}, {library.address(variable, 'weights')}, sizeof state->{member});")
    return [
        f"typedef char gk_state_has_no_gaps[sizeof({prefix}_state) == {prefix.upper()}_STATE_BYTES ? 1 : -1];",
        f"typedef struct {{ char before; {prefix}_state state; }} gk_state_alignment;",
        "",
        *array_definition(f"{prefix}_state_header", np.frombuffer(library.state_header(), np.uint8), "const"),
        "",
        *braces(init_prototype(library), [*lines, "return 0;"]),
        "",
    ]


def _weights(library: Library) -> list[str]:
    head = (MAGIC, WEIGHTS_VERSION, library.stamp, library.weights_bytes)
    return [
        f"#define GK_WEIGHTS_HEAD {', '.join(f'{word:#x}ull' for word in head)}",
        f"#define GK_SAMPLE_STEP {sample_step(library.weights_bytes)}",
        handwritten("weights.h", library.prefix),
    ]


def _declaration_checks(library: Library) -> list[str]:
    """A user's expression may call a function that <math.h> lacks. Many compilers would take it to return an int."""
    lines: list[str] = []
    for name in dict.fromkeys(_FOREIGN_CALL.findall("".join(library.sources[0].parts))):
        check = f"typedef char gk_math_h_declares_{name}[sizeof &{name}];"
        lines += [f"#if !defined({name}) && !defined(__cplusplus)", check, "#endif"]
    return [*lines, ""]


def _variants(library: Library) -> list[str]:
    """The kernels and the public functions of each variant, of which the preprocessor keeps one."""
    sections: dict[str, list[str]] = {}  # From the code, which several variants may share, to their macros.
    for number, (variant, source) in enumerate(zip(library.variants, library.sources)):
        wrappers = [line for entry in library.entries for line in _wrapper(library, entry, entry.compiled[number])]
        code = "\n".join([source.text().removeprefix(header("prelude")), *wrappers])
        sections.setdefault(code, []).extend(variant.macros)
    if len(sections) == 1:
        return list(sections)
    lines: list[str] = []
    for code, macros in sections.items():
        condition = " || ".join(f"defined({macro})" for macro in macros)
        lines += [f"#if {condition}" if not lines else f"#elif {condition}", code]
    return [*lines[:-2], "#else", lines[-1], "#endif", ""]


def _error_messages(library: Library) -> list[str]:
    messages = {0: "no error", **{-code: text for code, text in enumerate(errors(library).values(), 1)}}
    messages |= dict(enumerate(library.failure_messages(), 1))
    cases = [f"case {code}: return {string(text)};" for code, text in messages.items()]
    body = braces("switch (code)", [*cases, 'default: return "unknown error code";'])
    return braces(f"const char *{library.prefix}_error_message(int code)", body)


def _has_floats(body: Body) -> bool:
    return any(
        (node.dtype is not None and is_differentiable(node.dtype)) or any(map(_has_floats, bodies_of(node)))
        for node in body.nodes
    )


def _has_arrays_of_doubles(library: Library) -> bool:
    programs = [compiled.program for entry in library.entries for compiled in entry.compiled]
    return any(buffer.dtype == float64 and buffer.size > 1 for program in programs for buffer in program.buffers())


def implementation_text(library: Library, title: str) -> str:
    prefix = library.prefix
    lines = [
        *comment(f"{title}, exported by gradkiln. {prefix}.h says how to call it."),
        "#ifndef _DEFAULT_SOURCE",
        "#define _DEFAULT_SOURCE /* Under -std=c99, <math.h> would hide functions such as j0. */",
        "#endif",
        f'#include "{prefix}.h"',
        "",
        handwritten("diagnostics.h", prefix),
        handwritten("arithmetic.h", prefix),
        *[handwritten("doubles.h", prefix)] * _has_arrays_of_doubles(library),
        header("prelude"),
        *_declaration_checks(library),
    ]
    for number, array in enumerate([] if library.separate_weights else library.constants):
        aligned = f"{prefix.upper()}_ALIGNED " * (array.nbytes >= 4 * ALIGNMENT)
        lines += [
            *array_definition(f"gk_constant{number}", array, f"{prefix.upper()}_WEIGHTS_SECTION {aligned}static const"),
            "",
        ]
    lines += [
        *["#define GK_INTEGERS_ONLY"] * (not any(_has_floats(entry.function.body) for entry in library.entries)),
        handwritten("arguments.h", prefix),
        handwritten("subnormals.h", prefix),
        *[handwritten("sizes.h", prefix)] * library.has_sizes,
        *(_weights(library) if library.separate_weights else []),
        *(_state(library) if library.state else []),
        *_variants(library),
    ]
    return "\n".join([*lines, *_error_messages(library), ""])
