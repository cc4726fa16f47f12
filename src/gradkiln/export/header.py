"""The header: everything that a C programmer needs to know about an export."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.backends.c.codegen.syntax import TYPES
from gradkiln.core.dtypes import is_bool
from gradkiln.export.capture import Variable
from gradkiln.export.library import Entry, Library
from gradkiln.export.size_text import conditions, describe_varying
from gradkiln.export.state_layout import WORD
from gradkiln.export.text import comment, describe
from gradkiln.export.weights import WEIGHTS_VERSION

_ERRORS = {
    "ERROR_NULL": "a pointer is NULL",
    "ERROR_ALIGNMENT": "a pointer is not aligned for its type",
    "ERROR_OVERLAP": "memory that the function writes overlaps another argument",
    "ERROR_WEIGHTS": "the weights come from another export, or have another byte order",
    "ERROR_WEIGHTS_VERSION": "the weights file has another format version; export the code and the weights together",
    "ERROR_WEIGHTS_SIZE": "the weights file has the wrong size: it was cut short, or comes from another export",
    "ERROR_WEIGHTS_DAMAGED": "the weights are damaged or incomplete: their sum is wrong",
    "ERROR_ARITHMETIC": "the compiler's flags or the rounding mode changed the arithmetic; use no fast-math options",
}
"""The codes from -1 downwards."""
_SIZE_ERROR = {"ERROR_SIZE": "a size is outside its range, or does not meet the function's conditions"}
_ABOUT_SIZES = (
    "An array whose shape names a size has just the elements for the size that is passed, with no gaps. In a shape, "
    "a // b is the quotient rounded down. A call with sizes that it does not serve touches no memory."
)

_ROLES = {"size": "size", "input": "in", "changed": "in and out", "output": "out"}


def errors(library: Library) -> dict[str, str]:
    return _ERRORS | _SIZE_ERROR if library.has_sizes else _ERRORS


def by_value(variable: Variable) -> bool:
    return variable.kind in ("size", "input") and variable.value.ndim == 0


def leading_parameters(library: Library, entry: Entry) -> dict[str, str]:
    """The structures that a function takes before its own arguments: name -> type."""
    prefix, function = library.prefix, entry.function
    found = {"weights": f"const {prefix}_weights"} if library.separate_weights else {}
    if function.reads_state and library.state:
        found["state"] = f"{'' if function.writes_state else 'const '}{prefix}_state"
    return found | {"workspace": f"{prefix}_workspace"}


def prototype(library: Library, entry: Entry) -> str:
    parameters = [f"{kind} *{name}" for name, kind in leading_parameters(library, entry).items()]
    for variable, name in entry.parameters.items():
        kind = TYPES[variable.value.dtype]
        parameters.append(
            f"{kind} {name}" if by_value(variable) else f"{'const ' * (variable.kind == 'input')}{kind} *{name}"
        )
    line = f"int {entry.symbol}({', '.join(parameters)})"
    return line if len(line) < 118 else f"int {entry.symbol}(\n    " + ",\n    ".join(parameters) + ")"


def init_prototype(library: Library) -> str:
    weights = f"const {library.prefix}_weights *weights, " * library.separate_weights
    return f"int {library.prefix}_init({weights}{library.prefix}_state *state)"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def _opaque(name: str, size: str) -> str:
    return f"typedef union {{ unsigned char bytes[{size}]; uint64_t alignment; }} {name};"


def _state(library: Library) -> list[str]:
    prefix, upper = library.prefix, library.prefix.upper()
    members = []
    for variable, name in library.members.items():
        value = variable.value
        declaration = f"  {TYPES[value.dtype]} {name}{f'[{value.size}]' if value.ndim else ''};"
        members.append(f"{declaration} {' '.join(comment(f'{variable.name}: {describe(value)}'))}")
    return [
        *comment("What the functions keep from call to call. It holds no pointers, so it may be copied or stored."),
        f"#define {upper}_STATE_BYTES {library.state_bytes}",
        f"#define {upper}_STATE_ALIGNMENT {WORD}",
        "typedef struct {",
        *members,
        f"}} {prefix}_state;",
        "",
        *comment("Give the state the values that it had in Python. Call this first."),
        f"{init_prototype(library)};",
        "",
        *comment("These bytes, followed by those of a little-endian state, are a safetensors file that Python loads."),
        f"#define {upper}_STATE_HEADER_BYTES {len(library.state_header())}",
        f"extern const uint8_t {prefix}_state_header[{upper}_STATE_HEADER_BYTES];",
        "",
    ]


def _weights(library: Library) -> list[str]:
    upper = library.prefix.upper()
    return [
        *comment(f"The whole content of {library.prefix}.weights, read or mapped into memory. It is never written."),
        f"#define {upper}_WEIGHTS_VERSION {WEIGHTS_VERSION}",
        f"#define {upper}_WEIGHTS_BYTES {library.weights_bytes}",
        f"#define {upper}_WEIGHTS_ALIGNMENT {WORD}",
        _opaque(f"{library.prefix}_weights", f"{upper}_WEIGHTS_BYTES"),
        "",
        *comment(
            "Call this once after loading, with the number of bytes that were read. It checks the size, the version "
            "and a sum of every byte. The other calls have time to sum only samples from all over the file."
        ),
        f"int {library.prefix}_check_weights(const {library.prefix}_weights *weights, size_t bytes);",
        "",
    ]


def _section(upper: str) -> list[str]:
    return [
        *comment('It stands before each constant array. Define it as __attribute__((section(".name"))) to move them.'),
        f"#ifndef {upper}_WEIGHTS_SECTION",
        f"#define {upper}_WEIGHTS_SECTION",
        "#endif",
        "",
    ]


def _function(library: Library, entry: Entry, macros: set[str]) -> list[str]:
    function = entry.function
    rows, sizes = [], []

    def define(name: str, value: int | str) -> None:
        macro = f"{entry.symbol}_{name}".upper()
        while macro in macros:  # As for the argument b_c of a, and the argument c of a_b.
            macro += "_"
        macros.add(macro)
        sizes.append(f"#define {macro} {value}")

    if "state" in leading_parameters(library, entry):
        rows.append(["state", "in and out" if function.writes_state else "in", "", ""])
    for variable, name in entry.parameters.items():
        notes = [f"Python's {variable.name}"] * (variable.name.replace(".", "_") != name)
        notes += ["each 0 or 1"] * (is_bool(variable.value.dtype))
        if variable.kind == "size" and function.limits is not None:
            least, most = function.limits.least[variable.name], function.limits.most[variable.name]
            notes.append(f"from {least} to {most}")
            define(f"min_{name}", least)
            define(f"max_{name}", most)
        elif variable.value.ndim:
            define(f"{name}_max_count" if variable.varying else f"{name}_count", entry.largest_count(variable))
        if variable.quantization is not None:
            notes.append("q stands for (q - ZERO_POINT) * SCALE")
            define(f"{name}_scale", f"{variable.quantization[0]:.8e}f")
            define(f"{name}_zero_point", f"({variable.quantization[1]})")
        kind = describe_varying(entry, variable) if variable.varying else describe(variable.value)
        rows.append([name, _ROLES[variable.kind], kind, "; ".join(notes)])
    fixed = [f"Fixed at export: {', '.join(function.fixed)}."] if function.fixed else []
    if needed := conditions(entry, is_code=False):
        fixed += ["The sizes must also meet these conditions:", *[f"  {condition}" for condition in needed]]
    needs = f"It uses {entry.workspace_bytes} bytes of the workspace."
    return [*comment(f"{function.name}. {needs}", *_table(rows), *fixed), f"{prototype(library, entry)};", *sizes, ""]


def header_text(library: Library, title: str) -> str:
    prefix, upper, widest = library.prefix, library.prefix.upper(), library.variants[0].name
    lines = [
        *comment(
            f"{title}, exported by gradkiln. Build {prefix}.c as C99 or later, without -ffast-math, and link with -lm.",
            "",
            "Arrays are dense and in row-major order. Nothing is allocated and nothing global is written, so threads "
            "may call at once if each has its own workspace and they do not share a state that one of them writes.",
            *["", _ABOUT_SIZES] * library.has_sizes,
        ),
        f"#ifndef {upper}_EXPORT_H",
        f"#define {upper}_EXPORT_H",
        "",
        "#include <stddef.h>",
        "#include <stdint.h>",
        "",
        *comment(
            f"The target is {widest}. The compiler's flags choose the first of these forms of the loops that fits:",
            *_table([(variant.name, variant.when) for variant in library.variants]),
        ),
        f'#define {upper}_TARGET "{widest}"',
        "",
        "#ifdef __cplusplus",
        'extern "C" {',
        "#endif",
        "",
        *comment(
            "Every function returns one of these, or the positive number of a check that failed, such as an index "
            "out of range. After an error the state is as it was, and the outputs hold nothing of use."
        ),
        f"#define {upper}_OK 0",
        *[
            f"#define {upper}_{name} ({-code}) /* {text} */"
            for code, (name, text) in enumerate(errors(library).items(), 1)
        ],
        f"const char *{prefix}_error_message(int code);",
        "",
        *comment("Optional, in front of a variable: large arrays are read faster if they start on a cache line."),
        "#if defined(__GNUC__)",
        f"#define {upper}_ALIGNED __attribute__((aligned(64)))",
        "#else",
        f"#define {upper}_ALIGNED",
        "#endif",
        "",
        *([] if library.separate_weights else _section(upper)),
        *comment("Scratch memory for any one call. It needs no initialising and keeps nothing between calls."),
        f"#define {upper}_WORKSPACE_BYTES {library.workspace_bytes}",
        f"#define {upper}_WORKSPACE_ALIGNMENT {WORD}",
        _opaque(f"{prefix}_workspace", f"{upper}_WORKSPACE_BYTES"),
        "",
        *(_weights(library) if library.separate_weights else []),
        *(_state(library) if library.state else []),
    ]
    macros: set[str] = set()
    for entry in library.entries:
        lines += _function(library, entry, macros)
    return "\n".join([*lines, "#ifdef __cplusplus", "}", "#endif", "", "#endif", ""])
