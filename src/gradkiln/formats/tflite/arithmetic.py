"""Elementwise operators and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, where
from gradkiln.core.dtypes import is_float
from gradkiln.core.node import Node
from gradkiln.formats.ports import UnsupportedError
from gradkiln.formats.tflite.table import Call, bounded, on_bytes, operator
from gradkiln.functions import namespace as gk
from gradkiln.nn import functional
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_min, reduce_sum, restore_axes
from gradkiln.primitives.quantized import grids
from gradkiln.primitives.quantized.grids import Quantized
from gradkiln.primitives.quantized.rounding import Rounding, fixed_point
from gradkiln.tensors.tensor import Tensor, read, wrap

_UNARY: dict[str, Callable[..., Tensor]] = {
    **{name.upper(): getattr(gk, name) for name in ("abs", "ceil", "cos", "exp", "floor", "log", "round", "sin")},
    **{name.upper(): getattr(gk, name) for name in ("sqrt", "square", "tanh")},
    "ELU": functional.elu,
    "GELU": lambda x, approximate=False: functional.gelu(x, approximate="tanh" if approximate else "none"),
    "HARD_SWISH": functional.hardswish,
    "LEAKY_RELU": lambda x, alpha: gk.where(x > 0, x, x * alpha),
    "LOGISTIC": functional.sigmoid,
    "NEG": gk.negative,
    "RSQRT": lambda x: 1 / gk.sqrt(x),
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "ADD": gk.add,
    "SUB": gk.subtract,
    "MUL": gk.multiply,
    "DIV": lambda x, y: x / y if is_float(x.dtype) else gk.sign(x) * gk.sign(y) * (abs(x) // abs(y)),
    "MAXIMUM": gk.maximum,
    "MINIMUM": gk.minimum,
    "SQUARED_DIFFERENCE": lambda x, y: gk.square(x - y),
    "PRELU": lambda x, slope: gk.where(x >= 0, x, x * slope),
}
_CLIPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def _enter_unary(name: str, function: Callable[..., Tensor]) -> None:
    def real(call: Call, x: Node) -> Node:
        return read(function(wrap(x), **call.options))

    operator(name)(lambda call: real(call, call.real()))
    on_bytes(name)(
        lambda call: grids.looked_up(call.quantized(), functools.partial(real, call), call.grid, Rounding.AWAY)
    )


def _enter_binary(name: str, function: Callable[..., Tensor]) -> None:
    operator(name)(lambda call: bounded(read(function(wrap(call.real()), wrap(call.real(1)))), call.bounds))


def _enter_clip(name: str, bounds: grids.Bounds) -> None:
    operator(name)(lambda call: bounded(call.real(), bounds))
    on_bytes(name)(lambda call: grids.regridded(call.quantized(), call.grid, Rounding.TWICE, bounds))


for _name in _UNARY:
    _enter_unary(_name, _UNARY[_name])
for _name in _BINARY:
    _enter_binary(_name, _BINARY[_name])
for _name in _CLIPS:
    _enter_clip(_name, _CLIPS[_name])


def _pair(call: Call) -> Any:
    return call.quantized(), call.quantized(1), call.grid, Rounding.TWICE, call.bounds


def _extreme_bytes(function: Callable[..., Tensor], call: Call) -> Quantized:
    x, y = (grids.regridded(call.quantized(place), call.grid, Rounding.TWICE).node for place in (0, 1))
    return Quantized(read(function(wrap(x), wrap(y))), call.grid)


on_bytes("ADD")(lambda call: grids.added(*_pair(call)))
on_bytes("SUB")(lambda call: grids.added(*_pair(call), sign=-1))  # type: ignore[misc]
on_bytes("MUL")(lambda call: grids.multiplied(*_pair(call)))
on_bytes("MAXIMUM")(functools.partial(_extreme_bytes, gk.maximum))
on_bytes("MINIMUM")(functools.partial(_extreme_bytes, gk.minimum))
on_bytes("QUANTIZE")(lambda call: grids.regridded(call.quantized(), call.grid, Rounding.TWICE))
operator("QUANTIZE DEQUANTIZE")(lambda call: call.real())
operator("CAST")(lambda call: cast(call.node(), call.outputs[0].dtype))
operator("LOG_SOFTMAX")(lambda call: read(functional.log_softmax(wrap(call.real()), -1)))
operator("SOFTMAX")(lambda call: read(functional.softmax(wrap(call.real() * call.options["beta"]), -1)))


@on_bytes("PRELU")
def _leak_bytes(call: Call) -> Quantized:
    x = call.quantized()
    kept = grids.regridded(x, call.grid, Rounding.TWICE).node
    leaked = grids.multiplied(x, call.quantized(1), call.grid, Rounding.TWICE).node
    return Quantized(where(x.node >= x.grid.zero, kept, leaked), call.grid)


@on_bytes("SOFTMAX")
def _softmax_bytes(call: Call) -> Quantized:
    if not 0 <= call.options["beta"] < np.inf:
        raise UnsupportedError(f"beta={call.options['beta']} is not supported")
    return grids.softmax(call.quantized(), call.node().ndim - 1, call.grid, call.options["beta"])


@operator("L2_NORMALIZATION")
def _normalize(call: Call) -> Node:
    return read(functional.normalize(wrap(call.real()), dim=-1, eps=1e-6))


def _axes(call: Call) -> tuple[int, ...]:
    return tuple(sorted(set(call.axes(1, call.node().ndim))))


def _kept(call: Call, y: Node) -> Node:
    return restore_axes(y, call.node(), _axes(call)) if call.options.get("keep_dims") else y


def _enter_extreme(name: str, reduce: Callable[..., Node], position: Callable[..., Tensor]) -> None:
    def on_levels(call: Call) -> Quantized:
        found = Quantized(_kept(call, reduce(call.node(), _axes(call))), call.quantized().grid)
        return grids.regridded(found, call.grid, Rounding.TWICE)

    operator(f"REDUCE_{name}", known=(1,))(lambda call: _kept(call, reduce(call.real(), _axes(call))))
    on_bytes(f"REDUCE_{name}")(on_levels)
    operator(f"ARG_{name}", known=(1,))(
        lambda call: cast(read(position(wrap(call.node()), axis=_axes(call)[0])), call.outputs[0].dtype)
    )


_enter_extreme("MAX", reduce_max, gk.argmax)
_enter_extreme("MIN", reduce_min, gk.argmin)
operator("SUM", known=(1,))(lambda call: _kept(call, reduce_sum(call.real(), _axes(call))))
operator("MEAN", known=(1,))(lambda call: _kept(call, read(gk.mean(wrap(call.real()), axis=_axes(call)))))


@on_bytes("SUM")
def _sum_bytes(call: Call) -> Quantized:
    x = call.quantized()
    sums = _kept(call, reduce_sum(x.steps(), _axes(call)))
    return grids.rounded(sums, fixed_point(x.grid.scale / call.grid.scale), call.grid, Rounding.TWICE)


@on_bytes("MEAN")
def _mean_bytes(call: Call) -> Quantized:
    return Quantized(
        _kept(call, grids.averaged(call.quantized(), _axes(call), call.grid, Rounding.TWICE).node), call.grid
    )
