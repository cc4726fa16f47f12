"""The operators on bytes, written out as a float operator between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import helper

_OPSET = 19
Rule = Callable[..., str]


class _Builder:
    """`shapes` are those of the node's inputs, with None for one that is left out."""

    def __init__(self, shapes: Sequence[Any]) -> None:
        self.shapes, self.opset = shapes, _OPSET
        self.nodes: list[onnx.NodeProto] = []

    def given(self, *positions: int) -> list[str]:
        return [f"input{at}" if at < len(self.shapes) and self.shapes[at] is not None else "" for at in positions]

    def op(self, kind: str, *inputs: str, count: int = 1, **attributes: Any) -> Any:
        outputs = [f"{kind}{len(self.nodes)}_{place}" for place in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0] if count == 1 else outputs

    def real(self, first: int, axis: int = 0) -> str:
        """From the bytes, the scale and the zero point that start at this position."""
        return self.op("DequantizeLinear", *self.given(first, first + 1, first + 2), axis=axis)

    def rounded(self, y: str, first: int, like: int = 0) -> str:
        """With no zero point, the result has the type of the input at the position `like`."""
        scale, zero = self.given(first, first + 1)
        zero = zero or self.op("CastLike", self.op("Constant", value_int=0), *self.given(like))
        return self.op("QuantizeLinear", y, scale, zero, axis=-2)

    def bias(self, position: int, scales: tuple[int, int]) -> list[str]:
        """It is int32, in units of the product of two scales."""
        (bias,) = self.given(position)
        return [self.op("DequantizeLinear", bias, self.op("Mul", *self.given(*scales)), axis=-1)] if bias else []


def _layer(builder: _Builder, build: Callable[[str], str], result: int, channels_last: int = 0) -> str:
    """An operator on the first input, whose result's scale is at the position `result`."""
    (x,), last = builder.given(0), len(builder.shapes[0]) - 1
    x = builder.op("Transpose", x, perm=[0, last, *range(1, last)]) if channels_last else x
    y = builder.rounded(build(builder.op("DequantizeLinear", x, *builder.given(1, 2))), result)
    return builder.op("Transpose", y, perm=[0, *range(2, last + 1), 1]) if channels_last else y


def _convolution(builder: _Builder, channels_last: int = 0, **layout: Any) -> str:
    def build(x: str) -> str:
        return builder.op("Conv", x, builder.real(3), *builder.bias(8, (1, 4)), **layout)

    return _layer(builder, build, 6, channels_last)


def _gemm(builder: _Builder, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> str:
    operands = builder.real(0), builder.real(3, 0 if transB else 1), *builder.bias(6, (1, 4))
    y = builder.op("Gemm", *operands, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return builder.rounded(y, 7) if any(builder.given(7)) else y


def _unary(kind: str) -> Rule:
    def define(builder: _Builder, channels_last: int = 0, **attributes: Any) -> str:
        return _layer(builder, lambda x: builder.op(kind, x, **attributes), 3, channels_last)

    return define


def _softmax(builder: _Builder, opset: int = _OPSET, axis: int = -1) -> str:
    """Its meaning changed in opset 13, which also gave the other two operators an axis."""
    builder.opset = _OPSET if opset >= 13 else 12
    y = builder.op("Softmax", builder.op("DequantizeLinear", *builder.given(0, 1, 2)), axis=axis)
    return builder.op("QuantizeLinear", y, *builder.given(3, 4))


def _concatenation(builder: _Builder, axis: int) -> str:
    return builder.rounded(builder.op("Concat", *map(builder.real, range(2, len(builder.shapes), 3)), axis=axis), 0, 2)


def _where(builder: _Builder) -> str:
    return builder.rounded(builder.op("Where", *builder.given(0), builder.real(1), builder.real(4)), 7, 1)


def _scaled_product(builder: _Builder, operands: Sequence[str], scales: Sequence[str], bias: str) -> str:
    sums = builder.op("CastLike", builder.op("MatMulInteger", *operands), scales[1])
    y = builder.op("Mul", sums, builder.op("Mul", *scales))
    return builder.op("Add", y, bias) if bias else y


def _dynamic_product(builder: _Builder) -> str:
    x, weights, weight_scale, weight_zero, bias = builder.given(0, 1, 2, 3, 4)
    x, scale, zero = builder.op("DynamicQuantizeLinear", x, count=3)
    return _scaled_product(builder, [x, weights, zero, weight_zero], [scale, weight_scale], bias)


def _product_to_floats(builder: _Builder) -> str:
    return _scaled_product(builder, builder.given(0, 1, 4, 5), builder.given(2, 3), *builder.given(6))


def _binary(kind: str) -> Rule:
    return lambda builder: builder.rounded(builder.op(kind, builder.real(0, -2), builder.real(3, -1)), 6)


def _standard(kind: str) -> Rule:
    return lambda builder, axis=1: builder.op(kind, *builder.given(0, 1, 2), axis=axis)


class Definition(NamedTuple):
    rule: Rule
    fewest_inputs: int
    attributes: str = ""


_WINDOW = "auto_pad kernel_shape pads strides"
_CONVOLUTION = f"{_WINDOW} dilations group"
_OF_ONNX_RUNTIME = {
    "DequantizeLinear": Definition(_standard("DequantizeLinear"), 2, "axis"),
    "DynamicQuantizeMatMul": Definition(_dynamic_product, 3),
    "MatMulIntegerToFloat": Definition(_product_to_floats, 4),
    "QGemm": Definition(_gemm, 6, "alpha transA transB"),
    "QLinearAdd": Definition(_binary("Add"), 7),
    "QLinearAveragePool": Definition(_unary("AveragePool"), 4, f"{_WINDOW} ceil_mode channels_last count_include_pad"),
    "QLinearConcat": Definition(_concatenation, 5, "axis"),
    "QLinearConv": Definition(_convolution, 8, f"{_CONVOLUTION} channels_last"),
    "QLinearGlobalAveragePool": Definition(_unary("GlobalAveragePool"), 5, "channels_last"),
    "QLinearLeakyRelu": Definition(_unary("LeakyRelu"), 4, "alpha"),
    "QLinearMul": Definition(_binary("Mul"), 7),
    "QLinearSigmoid": Definition(_unary("Sigmoid"), 4),
    "QLinearSoftmax": Definition(_softmax, 5, "axis opset"),
    "QLinearWhere": Definition(_where, 9),
    "QuantizeLinear": Definition(_standard("QuantizeLinear"), 2, "axis"),
}
DEFINITIONS = {
    "QLinearConv": Definition(_convolution, 8, _CONVOLUTION),
    "QLinearMatMul": Definition(_binary("MatMul"), 8),
    **{f"com.microsoft.{name}": definition for name, definition in _OF_ONNX_RUNTIME.items()},
}


def written_out(kind: str, attributes: dict[str, Any], types: Sequence[Any]) -> onnx.FunctionProto:
    """For inputs of these types, with None for one that is left out."""
    builder = _Builder([type_ and type_[0] for type_ in types])
    result = DEFINITIONS[kind].rule(builder, **attributes)
    inputs = [f"input{position}" for position in range(len(types))]
    return helper.make_function("", kind, inputs, [result], builder.nodes, [helper.make_opsetid("", builder.opset)])
