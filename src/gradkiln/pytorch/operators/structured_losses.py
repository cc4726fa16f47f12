"""Margin losses, and connectionist temporal classification."""

from __future__ import annotations

import math
from typing import Any

from gradkiln.core.dtypes import int64
from gradkiln.functions import namespace as gk
from gradkiln.pytorch.operators.creation import filled
from gradkiln.pytorch.operators.losses import reduced, spread
from gradkiln.pytorch.operators.table import flat, in_range, pulled_back, require, rule, typed
from gradkiln.tensors.tensor import Tensor, wrap
from gradkiln.transforms.control_flow import scan

rule("soft_margin_loss")(lambda x, target, reduction: reduced(gk.softplus(-x * target), reduction))


@rule("soft_margin_loss_backward")
def _soft_margin_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return spread(gradient, -target * gk.sigmoid(-x * target), reduction)


def _hinge(x: Tensor, counts: Tensor) -> Tensor:
    return gk.where(counts & (x > 0), x, 0)


@rule("multi_margin_loss")
def _multi_margin(x: Tensor, target: Tensor, power: Any, margin: Any, weight: Any, reduction: int) -> Tensor:
    scores = gk.atleast_2d(x)
    labels = wrap(in_range(flat(target), scores.shape[1]))[:, None]
    each = _hinge(margin - gk.take_along_axis(scores, labels) + scores, gk.arange(scores.shape[1]) != labels)
    each = each if power == 1 else each * each
    each = gk.mean(each if weight is None else each * flat(weight)[labels], axis=1)
    return reduced(gk.reshape(each, target.shape), reduction)


@rule("multi_margin_loss_backward")
def _multi_margin_backward(gradient: Tensor, x: Tensor, *others: Any) -> Tensor:
    return pulled_back(lambda own: gk.reshape(_multi_margin(own, *others), gradient.shape), gradient, x)


@rule("multilabel_margin_loss_forward")
def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> Any:
    """A row's labels end at its first -1."""
    scores, labels = gk.atleast_2d(x), gk.atleast_2d(target)
    require((labels >= -1) & (labels < scores.shape[1]), "multilabel_margin_loss: a target is out of range")
    counts, labels = gk.cumsum(typed(labels < 0, int64), axis=1) == 0, gk.maximum(labels, 0)
    is_target = gk.any(counts[..., None] & (labels[..., None] == gk.arange(scores.shape[1])), axis=1)
    gaps = 1 - gk.take_along_axis(scores, labels)[..., None] + scores[:, None]
    each = gk.mean(gk.sum(_hinge(gaps, counts[..., None] & ~is_target[:, None]), axis=1), axis=1)
    return reduced(gk.reshape(each, x.shape[:-1]), reduction), gk.reshape(is_target, target.shape)


@rule("multilabel_margin_loss_backward")
def _multilabel_margin_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, _: Tensor) -> Tensor:
    return pulled_back(lambda own: _multilabel_margin(own, target, reduction)[0], gradient, x)


def _lengths(given: Any) -> Tensor:
    return gk.stack([typed(own, int64) for own in given]) if isinstance(given, list) else typed(flat(given), int64)


def _label_rows(targets: Tensor, lengths: Tensor, steps: int, blank: int) -> Tensor:
    """A row for each sequence, filled up with blanks. More labels than steps could not be emitted."""
    fits = (lengths if targets.ndim == 2 else gk.sum(lengths)) <= targets.shape[-1]
    require((lengths >= 0) & fits, "ctc_loss: target_lengths do not fit the targets")
    if targets.ndim == 1:
        positions = (gk.cumsum(lengths) - lengths)[:, None] + gk.arange(steps)
        targets = gk.pad(targets, (0, 1))[gk.minimum(positions, targets.shape[0])]
    return gk.where(gk.arange(targets.shape[1]) < lengths[:, None], typed(targets, int64), blank)


def _ctc(log_chances: Tensor, targets: Tensor, durations: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The states are the labels, with a blank before, between and after them."""
    steps, batch, classes = log_chances.shape
    require((durations >= 0) & (durations <= steps), "ctc_loss: input_lengths do not fit the input")
    labels = wrap(in_range(_label_rows(targets, lengths, steps, blank), classes))
    numbers = gk.arange(2 * labels.shape[1] + 1)
    states = gk.where(numbers % 2 == 1, gk.pad(labels, [(0, 0), (0, 1)])[:, numbers // 2], blank)

    def moved(x: Tensor, places: int, filler: Any) -> Tensor:
        return gk.concat([filled([batch, places], filler, x.dtype), x], axis=1)[:, :-places]

    may_skip = states != moved(states, 2, blank)

    def step(before: Tensor, item: Any) -> Any:
        ways = before, moved(before, 1, -math.inf), gk.where(may_skip, moved(before, 2, -math.inf), -math.inf)
        after = gk.logsumexp(gk.stack(ways), axis=0) + gk.take_along_axis(item[1], states)
        return gk.where(item[0] < durations[:, None], after, before), None

    start = gk.where(numbers == 0, filled(states.shape, 0, log_chances.dtype), -math.inf)
    last = scan(step, start, (gk.arange(steps), log_chances))[0]
    is_final = (numbers == 2 * lengths[:, None]) | (numbers == 2 * lengths[:, None] - 1)
    return -gk.logsumexp(gk.where(is_final, last, -math.inf), axis=1)


@rule("_ctc_loss")
def _ctc_loss(log_chances: Tensor, targets: Tensor, durations: Any, lengths: Any, blank: int, _: bool) -> Any:
    """Only our backward rule gets the second result, and it does without."""
    return _ctc(log_chances, targets, _lengths(durations), _lengths(lengths), blank), None


@rule("_ctc_loss_backward")
def _ctc_loss_backward(gradient: Tensor, log_chances: Tensor, targets: Tensor, *others: Any) -> Tensor:
    """PyTorch adds the chances themselves, which the derivative of `log_softmax` takes away again."""
    (durations, lengths), (losses, _, blank, zero_infinity) = map(_lengths, others[:2]), others[2:]
    found = pulled_back(lambda own: _ctc(own, targets, durations, lengths, blank), gradient, log_chances)
    found = found + gk.exp(log_chances) * gradient[:, None]
    found = gk.where(gk.isposinf(losses)[:, None], 0 if zero_infinity else math.nan, found)
    return gk.where((gk.arange(found.shape[0])[:, None] < durations)[..., None], found, 0)
