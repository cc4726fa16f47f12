"""Deciding which values of a graph are held as bytes, and building the graph that does so."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.compiler.rewrites.loop_motion import inline_constants
from gradkiln.core.basics import cast, reshape
from gradkiln.core.body import Body, cut, map_bodies, reapply, trace_body
from gradkiln.core.context import setting
from gradkiln.core.dtypes import float32, float64, int8, int32
from gradkiln.core.node import Node, constant, scalar
from gradkiln.core.traversal import ordered
from gradkiln.export.layers import layer_at
from gradkiln.primitives.arrays.indexing import gather
from gradkiln.primitives.elementwise.arithmetic import maximum, minimum
from gradkiln.primitives.quantized.grids import Grid, Quantized, quantized
from gradkiln.primitives.quantized.layers import Filters, convolved, integer_sums, mixed, repays_bytes
from gradkiln.quantization.chains import Chains, made_by
from gradkiln.quantization.layers import Layer, layer_of
from gradkiln.quantization.links import ROUNDING, Link, link_from

_LARGEST_LEVEL, _LARGEST_BIAS = 127, 2**30
_SHORTEST_ROW = 8
"""Of a table. Each row has a float32 scale, so shorter ones would save little."""


class Table(NamedTuple):
    """An embedding: rows of a constant."""

    end: Node


class Rounded(NamedTuple):
    """What was done to one layer or table. Inside a loop or a branch there is no `before` and `after`."""

    name: str
    weights: int
    weight_error: float
    before: Node | None
    after: Node | None


class Ledger:
    """The layers that have been met, by name."""

    def __init__(self, excluded: Collection[str]) -> None:
        self.excluded, self.unmatched = excluded, set(excluded)
        self.counts: Counter[str] = Counter()
        self.rounded: list[Rounded] = []

    def name(self, node: Node) -> str | None:
        """None if the layer stays as it is."""
        source = node.source and f"{os.path.basename(node.source[0])}:{node.source[1]}"
        stem = layer_at(node.source) or source or node.primitive.name
        self.counts[stem] += 1
        name = stem if self.counts[stem] == 1 else f"{stem} #{self.counts[stem]}"
        matches = {
            own for own in self.excluded if name == own or (name.startswith((f"{own}.", f"{own} ")) and own != stem)
        }
        self.unmatched -= matches
        return None if matches else name


def _rounded_rows(name: str, weights: np.ndarray, least_scales: Any = 0) -> tuple[Filters, float]:
    """Each row as int8 with a scale of its own, and the relative error."""
    rows = weights.reshape(len(weights), -1)
    if not np.isfinite(rows).all():
        raise ValueError(f"quantize: the weights of {name!r} are not all finite; mend them, or name it in exclude")
    scales = np.maximum(np.abs(rows).max(1) / _LARGEST_LEVEL, least_scales).astype(float32)
    scales = np.maximum(scales, np.finfo(float32).tiny)
    levels = np.clip(np.rint(rows / scales[:, None]), -_LARGEST_LEVEL, _LARGEST_LEVEL)
    error, whole = (np.square(own, dtype=float64).sum() for own in (levels * scales[:, None] - rows, rows))
    return Filters(levels.astype(int8).reshape(weights.shape), scales, np.zeros(1, int32)), float(
        np.sqrt(error / (whole or 1))
    )


def _sources(unit: Any) -> Sequence[Node]:
    if isinstance(unit, Layer):
        return [unit.source]
    return unit.sources if isinstance(unit, Link) else (unit.end if isinstance(unit, Table) else unit).inputs


def _between(first: Node, last: Node) -> list[Node]:
    return [node for node in ordered([last], lambda node: node.serial > first.serial) if node.serial >= first.serial]


class Conversion:
    """The weights become bytes; if it `rounds_values`, what they meet; if it `has_byte_ports`, inputs and results."""

    def __init__(
        self, body: Body, ledger: Ledger, *, rounds_values: bool = False, has_byte_ports: bool = False
    ) -> None:
        self.body, self.ledger = inline_constants(body), ledger
        self.rounds_values, self.has_byte_ports = rounds_values, has_byte_ports
        self.names: dict[Node, str] = {}
        self.units = self._needed(self._found())
        ports = [node for node in (*self.body.inputs, *self.body.outputs) if node.dtype == float32]
        self.ports = set(ports if has_byte_ports else ())
        self.held = self._held() if rounds_values else set()

    def _found(self) -> dict[Node, Any]:
        """Layers, tables and links, each under its last node."""
        chains, found, claimed = Chains(self.body), {}, set[Node]()
        for node in self.body.steps:
            unit: Any = None
            if made_by(node, "contract"):
                unit = layer_of(node, chains)
                unit = unit if unit and (self.rounds_values or repays_bytes(unit.weights.shape, unit.groups)) else None
            elif made_by(node, "gather") and len(node.inputs) == 2 and node.dtype == float32:
                table = node.inputs[0]
                unit = (
                    Table(node)
                    if table.value is not None and table.ndim == 2 and table.shape[1] >= _SHORTEST_ROW
                    else None
                )
            if unit is not None:
                if (name := self.ledger.name(node)) is None:
                    continue
                self.names[unit.end] = name
            elif self.rounds_values and node not in claimed:
                unit = link_from(node, chains)
            if unit is not None:
                found[unit.end] = unit
                claimed.update(_between(node, unit.end))
        return found

    def _needed(self, found: Mapping[Node, Any]) -> dict[Node, Any]:
        """What the results need, in order. A step that is part of nothing stands for itself."""
        needed, units = {*self.body.outputs, *self.body.effects}, {}
        for node in reversed(self.body.steps):
            if node in needed:
                units[node] = found.get(node, node)
                needed.update(_sources(units[node]))
        return dict(reversed(units.items()))

    def _held(self) -> set[Node]:
        """The values that exist as bytes alone: made from bytes, and read as nothing else. The set only shrinks."""
        inputs = self.ports.intersection(self.body.inputs)
        held = inputs | {end for end, unit in self.units.items() if isinstance(unit, Layer | Link)}
        held -= set(self.body.outputs) - self.ports
        rounded = {unit.source for unit in self.units.values() if isinstance(unit, Layer)}
        while True:
            count = len(held)
            for end, unit in [*self.units.items(), *reversed(self.units.items())]:
                floats = {own for own in _sources(unit) if own.dtype == float32}
                if isinstance(unit, Link) and (held.isdisjoint(floats) or not floats - held <= rounded):
                    held.discard(end)
                if not isinstance(unit, Layer) and end not in held:
                    held -= floats - inputs
            if len(held) == count:
                return held

    @property
    def measured(self) -> list[Node]:
        """The values whose ranges are needed."""
        on_bytes = {end: unit for end, unit in self.units.items() if end in self.held or isinstance(unit, Layer)}
        nodes = [*self.ports, *self.held, *[own for unit in on_bytes.values() for own in _sources(unit)]]
        inherited = {end for end in self.held if getattr(self.units.get(end), "keeps_grid", False)}
        return sorted({own for own in nodes if own.dtype == float32} - inherited, key=lambda own: own.serial)

    def built(self, grids: Mapping[Node, Grid]) -> tuple[Body, list[Grid | None]]:
        """The new graph, and the grid of each input and then of each result that is now held as bytes."""
        types = [(own.shape, int8 if own in self.ports else own.dtype) for own in self.body.inputs]
        builder = _Builder(self, grids)
        body = trace_body(types, builder.run)
        ports = (*self.body.inputs, *self.body.outputs)
        return body, [builder.bytes[own].grid if own in self.ports else None for own in ports]


class _Builder:
    def __init__(self, conversion: Conversion, grids: Mapping[Node, Grid]) -> None:
        self.conversion, self.ledger, self.grids = conversion, conversion.ledger, grids
        self.values: dict[Node, Node] = {}
        self.bytes: dict[Node, Quantized] = {}

    def real(self, node: Node) -> Node:
        return self.values.get(node) or (self.bytes[node].real() if node in self.bytes else node)

    def quantized(self, node: Node) -> Quantized:
        if node not in self.bytes:
            self.bytes[node] = quantized(self.real(node), self.grids[node], ROUNDING)
        return self.bytes[node]

    def run(self, *inputs: Node) -> list[Node]:
        body, ports = self.conversion.body, self.conversion.ports
        for old, new in zip(body.inputs, inputs):
            self._keep(old, Quantized(new, self.grids[old]) if old in ports else new)
        for end, unit in self.conversion.units.items():
            with setting(origin=unit.product if isinstance(unit, Layer) else end):
                self._keep(end, self._made(end, unit))
        return [self.quantized(own).node if own in ports else self.real(own) for own in body.outputs]

    def _keep(self, node: Node, value: Any) -> None:
        (self.bytes if isinstance(value, Quantized) else self.values)[node] = value

    def _made(self, end: Node, unit: Any) -> Node | Quantized:
        if isinstance(unit, Layer | Table):
            name = self.conversion.names[end]
            result, filters, error = self._layer(name, unit) if isinstance(unit, Layer) else self._rows(name, end)
            after = result.real() if isinstance(result, Quantized) else result
            self.ledger.rounded.append(Rounded(name, filters.levels.size, error, end, after))
            return result
        if not isinstance(unit, Link):
            return reapply(end, tuple(map(self.real, end.inputs)), map_bodies(end.params, self._inner))
        if end not in self.conversion.held:
            sources = [own for own in dict.fromkeys(unit.sources) if own.value is None]
            return cut(sources, [end])(*map(self.real, sources))[0]
        operands: Any = [self.quantized(own) if own.dtype == float32 else self.real(own) for own in unit.sources]
        return unit.on_bytes(operands[0].grid if unit.keeps_grid else self.grids[end], *operands)

    def _inner(self, body: Body) -> Body:
        """A loop's values have other ranges at each step, so they stay floats."""
        rounded, first = self.ledger.rounded, len(self.ledger.rounded)
        body = Conversion(body, self.ledger).built({})[0]
        rounded[first:] = [own._replace(before=None, after=None) for own in rounded[first:]]
        return body

    def _rows(self, name: str, node: Node) -> tuple[Node, Filters, float]:
        filters, error = _rounded_rows(name, node.inputs[0].value)
        index = self.real(node.inputs[1])
        levels, scales = (gather(constant(own), [index]) for own in filters[:2])
        return cast(levels, float32) * reshape(scales, (*index.shape, 1)), filters, error

    def _layer(self, name: str, layer: Layer) -> tuple[Node | Quantized, Filters, float]:
        if not self.conversion.rounds_values:
            filters, error = _rounded_rows(name, layer.weights)
            real = layer.arranged(self.real(layer.source))
            y = layer.slid(lambda own, slides: mixed(real, own, slides, layer.groups), filters)
        else:
            x = self.quantized(layer.source)
            x = x._replace(node=layer.arranged(x.node))
            # A filter that is nearly zero gets a coarser scale, in whose units its bias still fits.
            filters, error = _rounded_rows(name, layer.weights, np.abs(layer.bias) / x.grid.scale / _LARGEST_BIAS)
            units = x.grid.scale * filters.scales.astype(float64)
            if layer.end in self.conversion.held:
                bias, grid = np.rint(layer.bias / units).astype(int32), self.grids[layer.end]
                settings = layer.groups, grid, ROUNDING, layer.bounds
                levels = layer.slid(lambda own, slides: convolved(x, own, bias, slides, *settings).node, filters)
                return Quantized(layer.restored(levels), grid), filters, error
            zero = scalar(x.grid.zero, int8)
            sums = layer.slid(lambda own, slides: integer_sums(x.node, zero, own, slides, layer.groups), filters)
            y = cast(sums, float32) * constant(units.astype(float32))
        y = y + constant(layer.bias.astype(float32)) if layer.bias.any() else y
        for bound, hold in zip(layer.bounds, (maximum, minimum)):
            y = hold(y, bound) if np.isfinite(bound) else y
        return layer.restored(y), filters, error
