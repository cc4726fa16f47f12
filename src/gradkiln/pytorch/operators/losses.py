"""Losses. `reduction` is a number here."""

from __future__ import annotations

from typing import Any

from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.classification import nll_loss
from gradkiln.pytorch.operators.table import common, pulled_back, require, rule, typed
from gradkiln.tensors.tensor import Tensor

_NONE, _MEAN = 0, 1
_REDUCTIONS = ("none", "mean", "sum")
_LEAST_LOGARITHM, _LEAST_VARIANCE = -100, 1e-12  # PyTorch's, for probabilities of 0 and 1.


def reduced(each: Tensor, reduction: int) -> Tensor:
    return each if reduction == _NONE else gk.mean(each) if reduction == _MEAN else gk.sum(each)


def spread(gradient: Tensor, slope: Tensor, reduction: int) -> Tensor:
    """The gradient of `reduced`, times each element's slope."""
    return slope * (gradient / typed(slope.size, slope.dtype) if reduction == _MEAN else gradient)


def _difference(x: Tensor, target: Tensor) -> Tensor:
    return gk.subtract(*common(x, target, floats=True))


rule("mse_loss")(lambda x, target, reduction: reduced(gk.square(_difference(x, target)), reduction))
rule("mse_loss_backward")(
    lambda gradient, x, target, reduction: spread(gradient * 2, _difference(x, target), reduction)
)


def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Tensor:
    target = gk.reshape(target, ()) if x.ndim == 1 else target
    return nll_loss(x, target, weight, ignore_index=ignored, reduction=_REDUCTIONS[reduction])


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss_forward(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    is_counted = target != ignored
    shares = is_counted if weight is None else gk.where(is_counted, weight[gk.where(is_counted, target, 0)], 0)
    return _nll_loss(x, target, weight, reduction, ignored), gk.sum(typed(shares, x.dtype))


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(gradient: Tensor, x: Tensor, *others: Any) -> Tensor:
    return pulled_back(lambda own: _nll_loss(own, *others[:-1]), gradient, x)


@rule("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    for name, own in (("input", x), ("target", target)):
        require((own >= 0) & (own <= 1), f"binary_cross_entropy: all elements of {name} should be between 0 and 1")
    each = (target - 1) * gk.maximum(gk.log1p(-x), _LEAST_LOGARITHM) - target * gk.maximum(gk.log(x), _LEAST_LOGARITHM)
    return reduced(each if weight is None else each * weight, reduction)


@rule("binary_cross_entropy_backward")
def _binary_cross_entropy_backward(gradient: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    slope = (x - target) / gk.maximum((1 - x) * x, _LEAST_VARIANCE)
    return spread(gradient, slope if weight is None else slope * weight, reduction)


@rule("binary_cross_entropy_with_logits")
def _with_logits(x: Tensor, target: Tensor, weight: Any, positive_weight: Any, reduction: int) -> Tensor:
    surprise = gk.softplus(-x)
    each = (1 - target) * x + (surprise if positive_weight is None else surprise * ((positive_weight - 1) * target + 1))
    return reduced(each if weight is None else each * weight, reduction)


@rule("huber_loss")
def _huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    distance = gk.abs(_difference(x, target))
    return reduced(gk.where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta)), reduction)


@rule("huber_loss_backward")
def _huber_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return spread(gradient, gk.clip(_difference(x, target), -delta, delta), reduction)


@rule("smooth_l1_loss")
def _smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _huber(x, target, reduction, beta) / beta if beta else reduced(gk.abs(_difference(x, target)), reduction)


@rule("smooth_l1_loss_backward")
def _smooth_l1_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    difference = _difference(x, target)
    return spread(
        gradient,
        gk.clip(difference / beta, -1, 1) if beta else gk.where(difference <= 0, -1, gk.ones_like(x)),
        reduction,
    )
