"""`quantize`, and the module that it returns."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.body import Body
from gradkiln.core.context import describe_source, pristine
from gradkiln.core.dtypes import float32, float64, int8
from gradkiln.core.node import Node, constant
from gradkiln.formats.ports import LoadedModule
from gradkiln.graph import marks
from gradkiln.graph.function import Function
from gradkiln.graph.graph import Graph
from gradkiln.graph.naming import result_names
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_min
from gradkiln.primitives.quantized.grids import Grid, quantized
from gradkiln.quantization.batches import Axes, Traced, evaluated
from gradkiln.quantization.conversion import Conversion, Ledger
from gradkiln.quantization.links import ROUNDING
from gradkiln.staging.templates import Call
from gradkiln.tensors.operands import eagerly

_REPORTED_BATCHES = 4


class LayerError(NamedTuple):
    """Errors are root mean squares relative to the float model's values. The output's includes earlier layers'."""

    name: str
    weights: int
    weight_error: float
    output_error: float | None


class Report(list[LayerError]):
    def __repr__(self) -> str:
        names = [own.name if own.name.isprintable() else repr(own.name) for own in self]
        width = max(map(len, ["layer", *names]))
        lines = [f"{'layer':{width}}  {'weights':>11}  weight error  output error"]
        for name, own in zip(names, self):
            output = "" if own.output_error is None else f"{own.output_error:.2%}"
            lines.append(f"{name:{width}}  {own.weights:>11,}  {own.weight_error:>12.2%}  {output:>12}".rstrip())
        return "\n".join(lines)


class QuantizedModule(Function):
    """What `quantize` returns. `report` has each layer's error, and prints as a table.

    `quantization` has (scale, zero point) for each int8 input and result: its byte q stands for (q - zero) * scale.
    """

    report: Report
    quantization: dict[str, tuple[float, int]]


def _grid(low: float, high: float) -> Grid:
    """Zero is always a level, as padding and ReLU need it exactly."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = float(max(np.float32((high - low) / 255 or 1), np.finfo(float32).tiny))
    return Grid(scale, round(-low / scale) - 128, int8)


def _calibrated(conversion: Conversion, batches: Sequence[Any]) -> dict[Node, Grid]:
    nodes, body = conversion.measured, conversion.body
    ends = [extreme(node, range(node.ndim)) for node in nodes for extreme in (reduce_min, reduce_max)]
    found = np.array(list(evaluated(Body(body.inputs, ends, body.effects), batches))).reshape(len(batches), -1, 2)
    if len(faults := np.argwhere(~np.isfinite(found))):
        number, place, _ = faults[0]
        what = (
            "an input" if nodes[place] in body.inputs else f"the value made at {describe_source(nodes[place].source)}"
        )
        raise ValueError(f"quantize: in batch {number}, {what} is not finite, so it has no range; leave that batch out")
    return dict(zip(nodes, map(_grid, found[..., 0].min(0).tolist(), found[..., 1].max(0).tolist())))


def _report(conversion: Conversion, body: Body, grids: Sequence[Grid | None], batches: Sequence[Any]) -> Report:
    rounded = conversion.ledger.rounded
    outer = [own for own in rounded if own.before is not None]
    as_given = [
        [quantized(constant(own), grid, ROUNDING).node.value if grid else own for own, grid in zip(batch, grids)]
        for batch in batches
    ]
    befores = evaluated(Body(conversion.body.inputs, [own.before for own in outer]), batches)  # type: ignore[misc]
    afters = evaluated(Body(body.inputs, [own.after for own in outer]), as_given)  # type: ignore[misc]
    squares = np.zeros((len(outer), 2))
    for pair in zip(befores, afters):
        for totals, before, after in zip(squares, *pair):
            totals += [np.square(own, dtype=float64).sum() for own in (after - before, before)]
    errors = {own.name: float(np.sqrt(error / (whole or 1))) for own, (error, whole) in zip(outer, squares)}
    return Report(LayerError(own.name, own.weights, own.weight_error, errors.get(own.name)) for own in rounded)


def _module(traced: Traced, body: Body) -> QuantizedModule:
    with Graph() as graph:
        feeds = [marks.feed(name, *type_) for name, type_ in zip(traced.names, body.input_types)]
        for name, feed in zip(traced.names, feeds):
            graph.names[name], graph.leaves[feed] = feed, None
        results = body(*feeds)
        effects, graph.effects[:] = list(graph.effects), []
    outputs = traced.result.fill(Call([graph.adopt(node) for node in results]))
    return QuantizedModule(graph, traced.order, outputs, effects)


def quantize(
    model: Any,
    calibration_batches: Iterable[Any] | None = None,
    *,
    weights_only: bool = False,
    exclude: Collection[str] = (),
    int8_io: bool = False,
    dynamic_axes: Axes | None = None,
) -> QuantizedModule:
    """A copy of a trained model with int8 weights and int8 values between its layers. Its `report` has the errors.

    A batch is the model's input, or a tuple or dict of its arguments. With `weights_only` the values stay floats,
    and one batch of zeros is enough to give the shapes; a loaded model needs none. Layers named in `exclude` stay as
    they are. With `int8_io` the result takes and gives int8 in the place of float32.
    """
    if isinstance(exclude, str):
        raise TypeError(f"quantize: got exclude={exclude!r}; pass a list of names")
    if weights_only and int8_io:
        raise ValueError("quantize: int8_io needs the values' ranges; leave weights_only out")
    if calibration_batches is None:
        if not weights_only or not isinstance(model, LoadedModule | Function):
            raise TypeError(
                "quantize: pass some batches like the real inputs. With weights_only=True, one of zeros will do"
            )
        calibration_batches = [model.example_inputs()]
        named = {
            own.name: {at: str(size) for at, size in enumerate(own.shape or ()) if size and type(size) is not int}
            for own in model.inputs
        }
        dynamic_axes = named if dynamic_axes is None and any(named.values()) else dynamic_axes
    with eagerly():
        traced, ledger = Traced(model, calibration_batches, dynamic_axes), Ledger(exclude)
        with pristine(recording=0):
            conversion = Conversion(traced.body, ledger, rounds_values=not weights_only, has_byte_ports=int8_io)
            body, grids = conversion.built({} if weights_only else _calibrated(conversion, traced.batches))
            if ledger.unmatched:
                raise ValueError(
                    f"quantize: exclude has {sorted(ledger.unmatched)}, but the layers are {list(ledger.counts)}"
                )
            if not ledger.rounded:
                raise ValueError("quantize: found no float32 convolution, product or table with constant weights")
            report = _report(conversion, body, grids, traced.batches[:_REPORTED_BATCHES])
        module = _module(traced, body)
    names, leaves = dict(enumerate(traced.names)), result_names(traced.result.structure)
    names |= {len(traced.names) + index: leaves[position] for position, index in traced.result.results.items()}
    module.report = report
    module.quantization = {name: (grid.scale, grid.zero) for place, name in names.items() if (grid := grids[place])}
    return module
