"""The fused recurrent operators. After its result, each gives the next values of its variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tflite

from gradkiln.core.basics import cast, reshape
from gradkiln.core.dtypes import highest, int16, int32, int64, is_float, lowest
from gradkiln.core.node import Node, scalar
from gradkiln.formats.ports import UnsupportedError
from gradkiln.formats.tflite.file import require
from gradkiln.formats.tflite.fractions import UNIT_BITS, logistic, shifted, tanh
from gradkiln.formats.tflite.layers import filters_of, product
from gradkiln.formats.tflite.table import Call, bounded, operator
from gradkiln.functions import namespace as gk
from gradkiln.primitives.arrays.movement import move_axis, slice_axis
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.quantized.grids import Quantized, rounded
from gradkiln.primitives.quantized.layers import integer_sums
from gradkiln.primitives.quantized.rounding import Rounding, clamped, fixed_point, rescaled
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.control_flow import scan

Cell = Callable[[Node, Node, Node], tuple[Node, Node]]
"""(input, hidden state, cell state) -> the next hidden state and cell state."""

# Where an LSTM has its operands. The gates are input, forget, cell and output.
_GATES, _FROM_INPUT, _FROM_HIDDEN, _BIASES, _HIDDEN, _CELL = range(4), 1, 5, 12, 18, 19
_EXTRAS = {"peepholes": (9, 10, 11), "a projection": (16, 17), "layer normalisation": (20, 21, 22, 23)}
_GATE_BITS, _FEWEST_CELL_BITS = 12, 9
"""After the point, in an integer LSTM."""


def _saturated(x: Node, dtype: Any = int16) -> Node:
    return cast(clamped(x, lowest(dtype), highest(dtype)), int32)


def _scale(call: Call, position: int) -> float:
    scales = call.operand(position)[1].scales
    require(len(scales) == 1 and 0 < scales[0] < np.inf, f"its input {position} must have one scale")
    return float(scales[0])


def _sums(call: Call, x: Quantized, position: int) -> Node:
    return integer_sums(x.node, scalar(x.grid.zero, x.grid.dtype), filters_of(call, position, (0, 1)))


def _integer_cell(call: Call) -> Cell:
    grids = call.quantized().grid, call.quantized(_HIDDEN).grid
    bits, inner = -round(math.log2(_scale(call, _CELL))), call.options["intermediates"]
    if call.node(_CELL).dtype != int16 or len(inner) != 5 or not _FEWEST_CELL_BITS <= bits <= UNIT_BITS:
        raise UnsupportedError("only the integer form with a cell state of int16 is supported")
    require(inner[-1], "its hidden state has no scale")
    result = inner[-1]
    limit = int(min(call.options.get("cell_clip", 0) * 2**bits, highest(int16)))

    def term(x: Quantized, position: int, bias: Any = 0) -> Node:
        scaling = fixed_point(np.float32(_scale(call, position)) * np.float32(x.grid.scale) * 2**_GATE_BITS)
        return rescaled(_sums(call, x, position) + bias, scaling, Rounding.TWICE)

    def cell(x: Node, hidden: Node, memory: Node) -> tuple[Node, Node]:
        own, last = map(Quantized, (x, hidden), grids)
        firsts = [_saturated(term(own, _FROM_INPUT + gate, call.node(_BIASES + gate))) for gate in _GATES]
        enter, keep, new, leave = (
            _saturated(cast(first, int64) + term(last, _FROM_HIDDEN + gate)) for gate, first in enumerate(firsts)
        )
        kept = shifted(logistic(keep, _GATE_BITS) * cast(memory, int32), UNIT_BITS)
        memory = _saturated(kept + shifted(logistic(enter, _GATE_BITS) * tanh(new, _GATE_BITS), 2 * UNIT_BITS - bits))
        memory = clamped(memory, -limit, limit) if limit > 0 else memory
        scaling = fixed_point(np.float32(2.0 ** (-2 * UNIT_BITS) / result.scale))
        return rounded(logistic(leave, _GATE_BITS) * tanh(memory, bits), scaling, result, Rounding.TWICE).node, cast(
            memory, int16
        )

    return cell


def _float_cell(call: Call) -> Cell:
    limit = call.options.get("cell_clip", 0)

    def cell(x: Node, hidden: Node, memory: Node) -> tuple[Node, Node]:
        enter, keep, new, leave = (
            wrap(product(call, x, _FROM_INPUT + gate) + product(call, hidden, _FROM_HIDDEN + gate))
            + wrap(call.real(_BIASES + gate))
            for gate in _GATES
        )
        memory = read(gk.sigmoid(keep) * wrap(memory) + gk.sigmoid(enter) * gk.tanh(new))
        memory = clamped(memory, -limit, limit) if limit > 0 else memory
        return read(gk.sigmoid(leave) * gk.tanh(wrap(memory))), memory

    return cell


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(call: Call) -> list[Node]:
    extras = {name: any(map(call.has, positions)) for name, positions in _EXTRAS.items()} | {
        "coupled gates": not call.has(_FROM_INPUT),
        "diagonal weights": call.options.get("diagonal_recurrent_tensors"),
        "an activation other than tanh": call.options["fused_activation_function"]
        != tflite.ActivationFunctionType.TANH,
    }
    if found := [name for name, holds in extras.items() if holds]:
        raise UnsupportedError(f"an LSTM with {' and '.join(found)} is not supported")
    cell = (_float_cell if is_float(call.node().dtype) else _integer_cell)(call)
    time, stored = 0 if call.options.get("time_major") else 1, [call.node(_HIDDEN), call.node(_CELL)]
    steps = move_axis(call.node(), time, 0)

    def step(state: Sequence[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        following = list(map(wrap, cell(read(x), *map(read, state))))
        return following, following[0]

    shape = (steps.shape[1], call.node(_BIASES).shape[0])
    state, results = scan(step, [wrap(reshape(own, shape)) for own in stored], wrap(steps))
    return [move_axis(read(results), 0, time), *[reshape(read(new), old.shape) for new, old in zip(state, stored)]]


@operator("SVDF")
def _svdf(call: Call) -> list[Node]:
    """Each filter keeps its last few responses, and weighs them over time. An output adds up `rank` filters."""
    (filters, length), stored, rank = call.node(2).shape, call.node(4), call.options["rank"]
    batch, is_real = call.node().shape[0], is_float(call.node().dtype)
    if is_real:
        newest, weights = product(call, call.node(), 1), call.real(2)
    else:
        if any(call.operand(position)[1].zeros.any() for position in (2, 4)):
            raise UnsupportedError("a zero point in its state or its weights over time is not supported")
        scaling = fixed_point(np.float32(_scale(call, 0)) * np.float32(_scale(call, 1)) / np.float32(_scale(call, 4)))
        newest = _saturated(rescaled(_sums(call, call.quantized(), 1), scaling, Rounding.TWICE), stored.dtype)
        weights = cast(call.node(2), int32)
    older = slice_axis(reshape(stored, (batch, filters, length)), 2, 1, length - 1)
    state = read(gk.concat([wrap(older), wrap(cast(newest, stored.dtype))[..., None]], axis=2))
    y = reduce_sum(reshape(cast(state, weights.dtype) * weights, (batch, filters // rank, rank * length)), [2])
    y = y + call.node(3) if call.has(3) else y
    if is_real:
        return [bounded(y, call.bounds), reshape(state, stored.shape)]
    # LiteRT's integer kernel applies no activation, whatever the file names.
    scaling = fixed_point(np.float32(_scale(call, 4)) * np.float32(_scale(call, 2)) / np.float32(call.grid.scale))
    return [rounded(y, scaling, call.grid, Rounding.TWICE).node, reshape(state, stored.shape)]
