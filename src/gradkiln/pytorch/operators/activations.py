"""Activations, with the backward operations that PyTorch has for them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradkiln.functions import namespace as gk
from gradkiln.nn.functional import activations
from gradkiln.pytorch.operators.elementwise import scaled
from gradkiln.pytorch.operators.table import common, pulled_back, rule, typed
from gradkiln.tensors.tensor import Tensor

_SIXTH = float(np.float32(1 / 6))  # PyTorch has it in float32, whatever the type.

rule("relu")(lambda x: gk.relu(x))
rule("threshold")(lambda x, threshold, value: gk.where(x <= typed(threshold, x.dtype), typed(value, x.dtype), x))
rule("threshold_backward")(lambda gradient, x, threshold: gk.where(x <= typed(threshold, x.dtype), 0, gradient))
rule("tanh_backward")(lambda gradient, y: gradient * gk.conj(1 - y * y))
rule("sigmoid_backward")(lambda gradient, y: gradient * gk.conj(1 - y) * gk.conj(y))
rule("silu")(lambda x: activations.silu(x))
rule("silu_backward")(lambda gradient, x: pulled_back(activations.silu, gradient, x))
rule("mish")(lambda x: activations.mish(x))
rule("mish_backward")(lambda gradient, x: pulled_back(activations.mish, gradient, x))
rule("hardtanh_backward")(lambda gradient, x, low, high: gk.where((x <= low) | (x >= high), 0, gradient))
rule("leaky_relu", "_prelu_kernel")(lambda x, slope: gk.where(x > 0, x, x * slope))
rule("leaky_relu_backward")(lambda gradient, x, slope, is_result: gk.where(x > 0, gradient, gradient * slope))
rule("gelu")(lambda x, *, approximate: activations.gelu(x, approximate))
rule("softplus")(lambda x, beta, threshold: activations.softplus(x, beta, threshold))
rule("hardsigmoid")(lambda x: gk.clip(x + 3, 0, 6) / 6)
rule("hardsigmoid_backward")(lambda gradient, x: gk.where((x > -3) & (x < 3), gradient * _SIXTH, 0))
rule("hardswish")(lambda x: x * gk.clip(x + 3, 0, 6) / 6)
rule("hardshrink")(lambda x, width: gk.where(gk.abs(x) <= width, 0, x))
rule("softshrink")(lambda x, width: gk.where(gk.abs(x) <= width, 0, x - gk.sign(x) * width))
rule("hardshrink_backward", "softshrink_backward")(lambda gradient, x, width: gk.where(gk.abs(x) <= width, 0, gradient))
rule("log_sigmoid_forward")(lambda x: (-gk.softplus(-x), gk.exp(-gk.abs(x))))
rule("log_sigmoid_backward")(lambda gradient, x, saved: gradient * gk.sigmoid(-x))
rule("glu")(lambda x, dim: activations.glu(x, dim))
rule("glu_backward")(lambda gradient, x, dim: pulled_back(lambda own: activations.glu(own, dim), gradient, x))
rule("native_dropout_backward")(lambda gradient, mask, scale: gradient * typed(mask, gradient.dtype) * scale)


@rule("_prelu_kernel_backward")
def _prelu_backward(gradient: Tensor, x: Tensor, slope: Tensor) -> Any:
    return gk.where(x > 0, gradient, gradient * slope), gk.where(x > 0, 0, gradient * x)


@rule("rrelu_with_noise_backward")
def _rrelu_backward(gradient: Tensor, x: Tensor, slopes: Tensor, low: Any, high: Any, is_training: bool, _: Any) -> Any:
    return gradient * slopes if is_training else gk.where(x > 0, gradient, gradient * ((low + high) / 2))


@rule("hardswish_backward")
def _hardswish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return gk.where(x <= -3, 0, gk.where(x < 3, gradient * (x / 3 + 0.5), gradient))


@rule("gelu_backward")
def _gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    return pulled_back(lambda own: activations.gelu(own, approximate), gradient, x)


@rule("softplus_backward")
def _softplus_backward(gradient: Tensor, x: Tensor, beta: Any, threshold: Any) -> Tensor:
    return gk.where(x * beta > threshold, gradient, gradient * gk.sigmoid(x * beta))


@rule("elu")
def _elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Tensor:
    return gk.where(x <= 0, gk.expm1(scaled(x, input_scale)) * (alpha * scale), scaled(x, scale))


rule("celu")(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))


@rule("elu_backward")
def _elu_backward(gradient: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor) -> Tensor:
    slope = x + alpha * scale if is_result else gk.exp(scaled(x, input_scale)) * (alpha * scale)
    return gradient * gk.where(x <= 0, scaled(slope, input_scale), scale)


@rule("logit")
def _logit(x: Tensor, margin: float | None) -> Tensor:
    (x,) = common(x, floats=True)
    if margin is not None and margin >= 0:
        low = typed(margin, x.dtype)
        x = gk.where(x < low, low, gk.minimum(x, 1 - low))
    return gk.log(x / (1 - x))


@rule("logit_backward")
def _logit_backward(gradient: Tensor, x: Tensor, margin: float | None) -> Tensor:
    low, outside = (0, math.nan) if margin is None or margin < 0 else (typed(margin, x.dtype), 0)
    return gk.where((x < low) | (x > 1 - low), outside, gradient / (x * (1 - x)))
