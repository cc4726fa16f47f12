"""Compiled functions, and where everything that they use lies in memory."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradkiln.backends.c.codegen.render import Embedding, Source, Table, host_calls
from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Buffer
from gradkiln.compiler.lowering.rules import lower
from gradkiln.compiler.pipeline import optimize, scheduled
from gradkiln.core.context import describe_source
from gradkiln.core.dtypes import family, is_bool
from gradkiln.core.memory import ALIGNMENT
from gradkiln.core.node import Node
from gradkiln.export.capture import Function, Variable, padded_shape
from gradkiln.export.layers import caption
from gradkiln.export.state_layout import WORD, layouts, size_of
from gradkiln.export.targets import Variant
from gradkiln.export.text import Names
from gradkiln.export.weights import HEAD_BYTES, TAIL_BYTES

STATE_VERSION_KEY, STATE_VERSION = "gradkiln.state_version", 1

_OWN_SYMBOLS = ("init", "state", "state_header", "weights", "check_weights", "workspace", "error_message", "self_test")
_OWN_PARAMETERS = ("state", "weights", "workspace", "table", "arguments", "status", "mode")


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Compiled:
    """A function's program for one variant."""

    def __init__(self, program: Program, source: Source, embedding: Embedding) -> None:
        self.program, self.table = program, Table(program, hosted=False)
        self.rendered = source.add(program, embedding=embedding)

    @property
    def arena_start(self) -> int:
        """The workspace holds the table of pointers, the failure records, and from the next cache line the arena."""
        return WORD * (self.table.size + 1 + len(self.program.failures))

    @property
    def workspace_bytes(self) -> int:
        arena = self.program.arena_bytes
        return self.arena_start + (ALIGNMENT + _round_up(arena, WORD) if arena else 0)


class Entry:
    """One public C function."""

    def __init__(self, function: Function, symbol: str, first_failure: int) -> None:
        self.function, self.symbol, self.first_failure = function, symbol, first_failure
        self.slots = [own for own in function.inputs if own.kind != "weight"]
        self.slots += [own for own in function.outputs if own.kind == "output"]
        self.compiled: list[Compiled] = []  # For each variant.
        names = Names(_OWN_PARAMETERS)
        self.parameters = {
            own: names.new(own.name, "input" if own.kind == "changed" else own.kind) for own in function.parameters
        }
        self.sizes = {own.name: name for own, name in self.parameters.items() if own.kind == "size"}

    def largest_count(self, variable: Variable) -> int:
        return math.prod(padded_shape(variable, self.function.limits))

    def _layout(self) -> tuple[list[Variable], list[int]]:
        varying = [own for own in self.parameters if own.varying and own.value.size]
        sizes = [_round_up(self.largest_count(own) * own.value.itemsize, ALIGNMENT) for own in varying]
        start = max(compiled.workspace_bytes for compiled in self.compiled)
        return varying, list(itertools.accumulate(sizes, initial=_round_up(start, ALIGNMENT) if sizes else start))

    @property
    def copies(self) -> dict[Variable, int]:
        """Where the padded copy of each array with run-time sizes starts in the workspace: after all the rest."""
        return dict(zip(*self._layout()))

    @property
    def workspace_bytes(self) -> int:
        return self._layout()[1][-1]


def _programs(function: Function, variants: Sequence[Variant]) -> Iterator[Program]:
    """All are lowered for the widest variant, so that they want the same layouts and share one copy of the weights."""
    inputs, body = function.inputs, optimize(function.body, variants[0].tuning)
    updates = {place: inputs.index(own) for place, own in enumerate(function.outputs) if own.kind != "output"}
    weights = [
        Buffer("constant", own.value.dtype, own.value.size, value=own.value.ravel(), origin=own)
        for own in inputs
        if own.kind == "weight"
    ]
    for variant in variants:
        program = lower(body, updates, replace(variants[0].target, has_python=False), weights)
        if calls := host_calls(program):
            places = dict.fromkeys(f"{call.node.primitive.name} at {describe_source(call.source)}" for call in calls)
            raise ValueError(
                f"export_c: {function.name!r} needs Python for {'; '.join(places)}. Prints, callbacks and PyTorch's "
                "eigh, svd and qr have no C form; remove them, or compute them outside the function"
            )
        yield scheduled(replace(program, target=variant.target))


class Library:
    """What the header and the C file describe. With `separate_weights`, the constants lie in a file of their own."""

    def __init__(
        self,
        prefix: str,
        functions: Sequence[Function],
        state: Sequence[Variable],
        variants: Sequence[Variant],
        separate_weights: bool,
    ) -> None:
        self.prefix, self.variants, self.separate_weights = prefix, variants, separate_weights
        self.sources, symbols = [Source(variant.target) for variant in variants], Names(_OWN_SYMBOLS)
        self.entries: list[Entry] = []
        self.failures: list[Node] = []
        self.constants: list[np.ndarray] = []
        self.constant_of: dict[object, int] = {}
        self.offsets = [HEAD_BYTES]  # In the weights file: of each constant, and of their end.
        self._numbers: dict[Hashable, int] = {}
        for function in functions:
            entry = Entry(function, f"{prefix}_{symbols.new(function.name, 'function')}", len(self.failures))
            for program, source in zip(_programs(function, variants), self.sources):
                for buffer in program.buffers():
                    if buffer.kind == "constant":
                        buffer.value = self._store(buffer, buffer.value, buffer.origin)
                entry.compiled.append(Compiled(program, source, Embedding(self.address, caption)))
            self.entries.append(entry)
            self.failures += entry.compiled[0].program.failures
        self.workspace_bytes = max(entry.workspace_bytes for entry in self.entries)
        self.state_layouts, names = layouts(state), Names()
        self.state = self.state_layouts[0]
        self.members = {own: names.new(own.name, "layer") for own in self.state}
        self.state_bytes = size_of(self.state)
        for own in self.state:  # Zeros need no room, but in a file they keep the place of what training makes of them.
            if separate_weights or own.value.tobytes().strip(b"\0"):
                self._store(own, own.value, own if separate_weights else None)
        self.weights_bytes = self.offsets[-1] + TAIL_BYTES

    @property
    def has_sizes(self) -> bool:
        return any(entry.sizes for entry in self.entries)

    def _store(self, holder: object, array: np.ndarray, origin: Hashable) -> np.ndarray:
        """The one copy of an array. Weights that may be replaced are the same only if their `origin` is."""
        key = (array.dtype, hashlib.sha256(array.tobytes()).digest()) if origin is None else origin
        self.constant_of[holder] = number = self._numbers.setdefault(key, len(self._numbers))
        if number == len(self.constants):
            self.constants.append(array)
            self.offsets.append(self.offsets[-1] + _round_up(array.nbytes, ALIGNMENT))
        return self.constants[number]

    def address(self, holder: object, weights: str) -> str:
        """A constant in C, given a pointer to the weights file's content."""
        number = self.constant_of[holder]
        return (
            f"((const char *){weights} + {self.offsets[number]})" if self.separate_weights else f"gk_constant{number}"
        )

    @functools.cached_property
    def stamp(self) -> int:
        """Tells whether a weights file belongs to this code. The weights' own values do not enter."""
        types = [(array.dtype.str, array.size) for array in self.constants]
        starts = [(own.name, self.constant_of.get(own)) for own in self.state]
        layout = repr((types, starts, list(self.constant_of.values()), self.sources[0].parts))
        return int.from_bytes(hashlib.sha256(layout.encode()).digest()[:WORD], "little")

    def state_header(self) -> bytes:
        """What goes in front of the state's bytes to make them a safetensors file."""
        entries: dict[str, Any] = {"__metadata__": {STATE_VERSION_KEY: str(STATE_VERSION)}}
        start = 0
        for own in self.state:
            dtype, end = own.value.dtype, start + own.value.nbytes
            kind = "BOOL" if is_bool(dtype) else f"{family(dtype).upper()}{8 * dtype.itemsize}"
            entries[own.name] = {"dtype": kind, "shape": own.value.shape, "data_offsets": (start, end)}
            start = end
        text = json.dumps(entries, separators=(",", ":")).encode()
        text = text.ljust(_round_up(len(text), WORD))
        return len(text).to_bytes(8, "little") + text

    def failure_messages(self) -> list[str]:
        """What each positive error code means. Source files are named without their folders."""
        messages = []
        for node in self.failures:
            message = node.params["message"].replace(" {value}", "").replace("{size}", str(node.params.get("size")))
            where = "" if node.source is None else f" ({os.path.basename(node.source[0])}:{node.source[1]})"
            messages.append(message + where)
        return messages
