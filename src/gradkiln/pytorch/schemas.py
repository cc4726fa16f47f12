"""What the recorder needs to know of an ATen operation: its arguments, what it writes, and its rule."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from gradkiln.pytorch import private
from gradkiln.pytorch.halves import rounded, rounded_operands
from gradkiln.pytorch.operators.table import COMPOSITIONS, FOR_COMPLEX, RULES, VIEW_RULES, Rule

_OF_STORAGE = frozenset(["layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "implicit"])
"""Arguments that rules do not get: the real result shows whether they can be met."""
_PASSIVE = (
    "profiler::",
    "prim::",
    "aten::sym_",
    "aten::is_pinned",
    "aten::is_same_size",
    "aten::is_coalesced",
    "aten::_has_same_storage_numel",
)
_ALSO_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


class Operation:
    def __init__(self, overload: Any, schema: private.Schema) -> None:
        library, _, self.name = schema.name.partition("::")
        self.title, self.arguments = str(overload), schema.arguments
        self.is_passive = schema.name.startswith(_PASSIVE)
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.gives_a_view = schema.gives_a_view or self.name in _ALSO_VIEWS
        self.written = tuple(own.name for own in schema.arguments if own.is_written)
        prefix = "" if library == "aten" else f"{library}."
        pure = _pure_form(overload, schema) if self.written else overload
        pure_schema = (pure is not None and private.schema_of(pure)) or schema
        self._pure_arguments = pure_schema.arguments
        self._taken = [own for own in self.arguments if not own.is_out and own.name not in _OF_STORAGE]
        types = [own for own in pure_schema.arguments if own.name == "dtype"]
        self._is_typed_by_out = bool(types) and all(own.name != "dtype" for own in self.arguments)
        self._taken += types if self._is_typed_by_out else []
        self.stem = stem = prefix + _stem(self.name).removeprefix("_foreach_")
        keys = [f"{prefix}{self.name}.{schema.overload or 'default'}"]
        if pure is not None and not self.name.startswith("_foreach"):
            keys.append(f"{stem}.{pure_schema.overload or 'default'}")
        self.rule: Rule | None = next((RULES[key] for key in [*keys, prefix + self.name, stem] if key in RULES), None)
        self.takes_complex = self.rule is None or stem in FOR_COMPLEX
        # An overload that PyTorch defines by others may mean something else, as `max(x, y)` does beside `max(x)`.
        self.is_composite = schema.is_composite and not self.name.startswith("_foreach")
        self.view_rule = next((VIEW_RULES[key] for key in [*keys, stem] if key in VIEW_RULES), None)
        if self.name == "view" and schema.overload == "dtype":
            self.view_rule = VIEW_RULES["alias"]
        self.outs = tuple(own.name for own in schema.arguments if own.is_out)
        self.composition = None if self.outs else COMPOSITIONS.get(prefix + self.name)
        self.decomposition = None if pure is None else private.decomposition_of(pure)
        if self.decomposition is None and pure is not overload:
            self.decomposition = pure

    def bind(self, arguments: Any, keywords: Any) -> dict[str, Any]:
        """All arguments by name, in order."""
        given = dict(zip((own.name for own in self.arguments), arguments)) | keywords
        named = {own.name: given.get(own.name, own.default) for own in self.arguments}
        if self._is_typed_by_out:
            named["dtype"] = named[self.written[0]].dtype
        return named

    def call(self, named: dict[str, Any], convert: Callable[[Any], Any], extras: dict[str, Any]) -> Any:
        assert self.rule is not None
        taken = self._taken
        values = {own.name: convert(_as_meant(own, named[own.name])) for own in taken}
        for name, dtype in rounded_operands(self.stem, named).items():
            values[name] = rounded(values[name], dtype)
        positional = [values[own.name] for own in taken if not own.is_keyword]
        return self.rule.function(
            *positional, **{own.name: values[own.name] for own in taken if own.is_keyword}, **extras
        )

    def decompose(self, named: dict[str, Any]) -> Any:
        assert self.decomposition is not None
        taken = [own for own in self._pure_arguments if own.name in named]
        keywords = {own.name: named[own.name] for own in taken if own.is_keyword and named[own.name] is not own.default}
        return self.decomposition(*[_as_meant(own, named[own.name]) for own in taken if not own.is_keyword], **keywords)


def _as_meant(argument: private.Argument, value: Any) -> Any:
    """A schema gives a default type as its number."""
    return torch.int64 if argument.name == "dtype" and type(value) is int else value


def _stem(name: str) -> str:
    if name.startswith("__i"):
        return f"__{name[3:]}"
    return name if name.endswith("__") else name.removesuffix("_")


def _pure_form(overload: Any, schema: private.Schema) -> Any:
    """Of an operation that works in place or fills `out=`: the one that gives a new tensor instead."""
    packet = getattr(getattr(torch.ops, overload.namespace), _stem(overload.overloadpacket.__name__), None)

    def signature(own: private.Schema) -> list[Any]:
        return [(part.name, part.kind) for part in own.arguments if not part.is_out and part.name not in _OF_STORAGE]

    for other in [getattr(packet, name) for name in packet.overloads()] if packet is not None else ():
        found = private.schema_of(other)
        assert found is not None
        if not any(own.is_written for own in found.arguments):
            extra = [part for part in signature(found) if part not in signature(schema)]
            if [part for part in signature(found) if part not in extra] == signature(schema) and [
                name for name, _ in extra
            ] in ([], ["dtype"]):
                return other
    return None


@functools.cache
def describe(overload: Any) -> Operation | None:
    importlib.import_module("gradkiln.pytorch.operators.everything")  # Only a function that uses PyTorch needs them.
    schema = private.schema_of(overload)
    return None if schema is None else Operation(overload, schema)
