"""A C program that checks an export against values which NumPy computed from the traced graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradkiln.backends.c.codegen.syntax import TYPES, braces, literal
from gradkiln.core import dim
from gradkiln.core.body import Body
from gradkiln.core.dtypes import is_float
from gradkiln.core.node import Node, bodies_of
from gradkiln.export.capture import Function, Variable, padded_shape
from gradkiln.export.header import by_value, leading_parameters
from gradkiln.export.library import Entry, Library
from gradkiln.export.limits import Limits, resized
from gradkiln.export.text import array_definition, comment, handwritten, string

Values = dict[Variable, np.ndarray]

_STATE_SAMPLES = 64
# By bytes in a float: the margin, as a part of the largest value.
_TOLERANCES = {4: 2e-4, 8: 1e-9}
# The least difference can tip a conversion to a half float, by its last place.
_LAST_PLACES = {"to_float16": 2**-10, "to_bfloat16": 2**-7}
# Adam turns a gradient that is only rounding noise into a full step, so trained state agrees less well.
_AFTER_AN_UPDATE = 50


class Recording(NamedTuple):
    """One call: the number of the function, what it gave, and whether earlier calls had changed the state."""

    function: int
    sized: Values  # The run-time sizes, and the arguments that have them.
    outputs: Values
    follows_update: bool


def _trial_sizes(limits: Limits | None) -> list[dict[str, int]]:
    """Those besides the example's. The least come last, as statistics of so few values magnify rounding."""
    if limits is None:
        return []
    middle = limits.lowered({name: (limits.least[name] + most) // 2 for name, most in limits.most.items()})
    ends = [limits.most, limits.lowered(limits.least)]
    trials = [ends[0], *[middle] * (limits.example in ends), ends[1]]
    return [sizes for place, sizes in enumerate(trials) if sizes not in (limits.example, *trials[:place])]


def _call(function: Function, current: Values, sizes: dict[str, int]) -> tuple[Values, Values]:
    """The inputs that depend on the sizes, and the outputs."""
    sized = {own: np.array(sizes[own.name], np.int64) for own in function.inputs if own.kind == "size"}
    sized |= {own: resized(current[own], dim.bind(own.varying, sizes)) for own in function.inputs if own.varying}
    padded = {own: resized(array, padded_shape(own, function.limits)) for own, array in sized.items() if own.varying}
    results = function.body.evaluate([padded.get(own, sized.get(own, current[own])) for own in function.inputs])
    return sized, {
        own: resized(value, dim.bind(own.varying, sizes)) if own.varying else value
        for own, value in zip(function.outputs, results)
    }


def record(functions: Sequence[Function], inputs: Values) -> list[Recording]:
    """Call each function in turn on its example; twice over if there is state, so that every update shows.

    Then come other run-time sizes, for which the examples are cut short or repeated.
    """
    current, rounds = dict(inputs), 2 if any(function.writes_state for function in functions) else 1
    recordings, updated = [], False
    examples = [(number, own.limits.example if own.limits else {}) for number, own in enumerate(functions)]
    others = [(number, sizes) for number, own in enumerate(functions) for sizes in _trial_sizes(own.limits)]
    for number, sizes in examples * rounds + others:
        function = functions[number]
        try:
            sized, outputs = _call(function, current, sizes)
        except Exception as error:
            if (number, sizes) in others:  # The example's indices, say, need not be valid at other sizes.
                continue
            error.add_note(f"export_c: the self-test runs {function.name!r} on its example arguments; pass valid ones")
            raise
        recordings.append(Recording(number, sized, outputs, updated))
        current |= {variable: value for variable, value in outputs.items() if variable.kind == "state"}
        updated |= function.writes_state
    return recordings


def _largest(arrays: Sequence[np.ndarray]) -> float:
    return max((float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in arrays), default=0.0)


def _all_steps(body: Body) -> list[Node]:
    return [*body.steps, *[own for step in body.steps for inner in bodies_of(step) for own in _all_steps(inner)]]


class _Writer:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.definitions: list[str] = []
        self.names: dict[object, str] = {}
        self.float_types: set[str] = set()
        steps = [step for entry in library.entries for step in _all_steps(entry.function.body)]
        self.rounding = max((_LAST_PLACES.get(step.primitive.name, 0.0) for step in steps), default=0.0)
        # A float64 result may come from float32 arithmetic, also by way of another function's state.
        self.is_mixed = any(step.dtype is not None and step.dtype == np.float32 for step in steps)

    def _recorded(self, array: np.ndarray) -> str:
        key = array.dtype, array.tobytes()
        if key not in self.names:
            self.names[key] = f"gk_recorded{len(self.names)}"
            self.definitions += array_definition(self.names[key], array)
        return self.names[key]

    def _room(self, entry: Entry, variable: Variable) -> str:
        if variable not in self.names:
            self.names[variable] = name = f"gk_found{len(self.names)}"
            count = max(1, entry.largest_count(variable))
            self.definitions.append(f"static {TYPES[variable.value.dtype]} {name}[{count}];")
        return self.names[variable]

    def _differs(self, found: str, step: int, expected: np.ndarray, scale: float, slack: int) -> str:
        """A C condition. Integers must be equal, and are never sampled."""
        recorded, dtype = self._recorded(expected), expected.dtype
        if not is_float(dtype):
            return f"memcmp({found}, {recorded}, sizeof {recorded})"
        self.float_types.add(TYPES[dtype])
        share = slack * _TOLERANCES[4 if self.is_mixed else dtype.itemsize] + self.rounding
        margin = literal(share * (scale + 0.01), dtype)
        return f"gk_{TYPES[dtype]}s_differ({found}, {step}, {recorded}, {expected.size}, {margin})"

    def call(self, entry: Entry, recording: Recording, number: int) -> list[str]:
        library, lines = self.library, []
        arguments = [name if name == "weights" else f"&gk_{name}" for name in leading_parameters(library, entry)]
        for variable in entry.parameters:
            value = recording.sized.get(variable, variable.value).astype(variable.value.dtype, copy=False)
            if by_value(variable):
                arguments.append(literal(value[()], value.dtype))
                continue
            arguments.append(self._recorded(value) if variable.kind == "input" else self._room(entry, variable))
            if variable.kind == "changed":
                recorded = self._recorded(value)
                whole = recorded if variable.varying else arguments[-1]
                lines.append(f"memcpy({arguments[-1]}, {recorded}, sizeof {whole});")
        lines.append(
            f"if ((status = {entry.symbol}({', '.join(arguments)}))) return {library.prefix}_error_message(status);"
        )

        outputs = {own: value.astype(own.value.dtype) for own, value in recording.outputs.items() if value.size}
        floats = [value for own, value in outputs.items() if own.kind == "state" and is_float(value.dtype)]
        state_scale = _largest([value for value in floats if value.ndim])
        for variable, value in outputs.items():
            if variable.kind == "state":
                step = (value.size // _STATE_SAMPLES) | 1 if is_float(value.dtype) else 1
                found = f"{'&' * (value.ndim == 0)}gk_state.{library.members[variable]}"
                scale = state_scale if value.ndim else _largest([value])
                differs = self._differs(found, step, value.reshape(-1)[::step], scale, _AFTER_AN_UPDATE)
            else:
                slack = _AFTER_AN_UPDATE if recording.follows_update else 1
                differs = self._differs(self._room(entry, variable), 1, value, _largest([value]), slack)
            lines.append(
                f"if ({differs}) return {string(f'{variable.name} differs after call {number}, of {entry.symbol}')};"
            )
        return lines


def self_test_text(library: Library, recordings: Sequence[Recording]) -> str:
    prefix, writer = library.prefix, _Writer(library)
    body = ["int status;"]
    if library.separate_weights:
        checked = f"{prefix}_check_weights(weights, sizeof *weights)"
        body.append(f"if ((status = {checked})) return {prefix}_error_message(status);")
    if library.state:
        arguments = f"{'weights, ' * library.separate_weights}&gk_state"
        body.append(f"if ((status = {prefix}_init({arguments}))) return {prefix}_error_message(status);")
    for number, recording in enumerate(recordings, 1):
        body += writer.call(library.entries[recording.function], recording, number)
    signature = (
        f"const char *{prefix}_self_test({f'const {prefix}_weights *weights' if library.separate_weights else 'void'})"
    )
    return "\n".join(
        [
            *comment(
                f"Checks {prefix}.c against values recorded in Python: cc {prefix}_self_test.c {prefix}.c -lm",
                f"To call it from a program of your own, define {prefix.upper()}_NO_MAIN.",
            ),
            f'#include "{prefix}.h"',
            "",
            "#include <math.h>",
            "#include <string.h>",
            "",
            handwritten("self_test.h", prefix),
            *[f"GK_FLOAT_COMPARISON(gk_{kind}s_differ, {kind})" for kind in sorted(writer.float_types)],
            "",
            f"static {prefix}_workspace gk_workspace;",
            *[f"static {prefix}_state gk_state;"] * bool(library.state),
            *writer.definitions,
            "",
            *comment("NULL if all is well, and otherwise what went wrong."),
            f'#ifdef __cplusplus\nextern "C"\n#endif\n{signature};',
            *braces(signature, [*body, "return NULL;"]),
            "",
            handwritten("self_test_main.h", prefix),
        ]
    )
