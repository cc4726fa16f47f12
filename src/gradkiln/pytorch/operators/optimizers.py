"""The updates of `torch.optim` with `fused=True`, and those of `torch.amp.GradScaler`."""

from __future__ import annotations

from typing import Any

from gradkiln.core.dtypes import float64
from gradkiln.functions import namespace as gk
from gradkiln.pytorch.operators.elementwise import lerp
from gradkiln.pytorch.operators.table import rule, typed
from gradkiln.tensors.tensor import Tensor, read
from gradkiln.tensors.writing import assign


def _is_on(setting: Any) -> bool:
    return isinstance(setting, Tensor) or setting != 0


class _Update:
    """What the three share: scaled gradients, and a step that is skipped when one of them was not finite."""

    def __init__(self, *, lr: Any, maximize: bool, grad_scale: Any, found_inf: Any, weight_decay: Any) -> None:
        self.rate, self.decay = gk.reshape(typed(lr, float64), ()), weight_decay
        self._maximize, self._scale, self._skipped = maximize, grad_scale, found_inf

    def keep(self, tensor: Tensor, value: Tensor) -> Tensor:
        assign(
            tensor,
            read(value if self._skipped is None else gk.where(gk.reshape(self._skipped, ()) == 1, tensor, value)),
        )
        return value

    def slope(self, parameter: Tensor, gradient: Tensor, *, decays: bool = True) -> Tensor:
        if self._scale is not None:
            gradient = self.keep(gradient, gradient / typed(gk.reshape(self._scale, ()), gradient.dtype))
        gradient = -gradient if self._maximize else gradient
        return gradient + parameter * self.decay if decays and _is_on(self.decay) else gradient


def _adam(is_decoupled: bool) -> Any:
    def update(*lists: list[Tensor], beta1: Any, beta2: Any, eps: Any, amsgrad: bool, **options: Any) -> None:
        parameters, gradients, means, squares, largest, steps = lists
        own = _Update(**options)
        for number, (parameter, gradient, mean, square) in enumerate(zip(parameters, gradients, means, squares)):
            dtype, step = parameter.dtype, typed(steps[number], float64)
            slope, value = own.slope(parameter, gradient, decays=not is_decoupled), parameter
            if is_decoupled and _is_on(own.decay):
                value = value * typed(1 - own.rate * own.decay, dtype)
            mean = own.keep(mean, lerp(mean, slope, 1 - beta1))
            square = own.keep(square, square * beta2 + slope * (1 - beta2) * slope)
            square = own.keep(largest[number], gk.maximum(largest[number], square)) if amsgrad else square
            size, correction = own.rate / (1 - beta1**step), gk.sqrt(1 - beta2**step)
            own.keep(parameter, value - mean * typed(size, dtype) / (gk.sqrt(square) / typed(correction, dtype) + eps))

    return update


_OF_ADAM = ("self", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
rule("_fused_adam_", writes=_OF_ADAM)(_adam(is_decoupled=False))
rule("_fused_adamw_", writes=_OF_ADAM)(_adam(is_decoupled=True))


@rule("_fused_sgd_", writes=("self", "grads", "momentum_buffer_list"))
def _sgd(
    *lists: list[Tensor], momentum: Any, dampening: Any, nesterov: bool, is_first_step: bool, **options: Any
) -> None:
    parameters, gradients, buffers = lists
    own = _Update(**options)
    for number, (parameter, gradient) in enumerate(zip(parameters, gradients)):
        direction = slope = own.slope(parameter, gradient)
        if buffers:
            direction = own.keep(
                buffers[number], slope if is_first_step else buffers[number] * momentum + slope * (1 - dampening)
            )
            direction = slope + direction * momentum if nesterov else direction
        own.keep(parameter, parameter - direction * typed(own.rate, parameter.dtype))


@rule("_fused_adagrad_", writes=("self", "grads", "state_sums"))
def _adagrad(*lists: list[Tensor], lr_decay: Any, eps: Any, **options: Any) -> None:
    own = _Update(**options)
    for parameter, gradient, total, step in zip(*lists):
        slope, rate = own.slope(parameter, gradient), own.rate / (1 + (typed(step, float64) - 1) * lr_decay)
        total = own.keep(total, total + slope * slope)
        own.keep(parameter, parameter - slope * typed(rate, parameter.dtype) / (gk.sqrt(total) + eps))


@rule("_amp_foreach_non_finite_check_and_unscale_", writes=("self", "found_inf"))
def _unscale(gradients: list[Tensor], found: Tensor, factor: Tensor) -> None:
    for gradient in gradients:
        assign(found, read(gk.where(gk.all(gk.isfinite(gradient)), found, 1.0)))
        assign(gradient, read(gradient * typed(gk.reshape(factor, ()), gradient.dtype)))


@rule("_amp_update_scale_", writes=("self", "growth_tracker"))
def _update_scale(scale: Tensor, count: Tensor, found: Tensor, growth: Any, backoff: Any, interval: int) -> Tensor:
    has_failed = gk.reshape(found, ()) != 0
    is_due = gk.reshape(count, ()) + 1 == interval
    grown, shrunk = [typed(typed(scale, float64) * factor, scale.dtype) for factor in (growth, backoff)]
    assign(scale, read(gk.where(has_failed, shrunk, gk.where(is_due & gk.isfinite(grown), grown, scale))))
    assign(count, read(gk.where(has_failed | is_due, 0, count + 1)))
    return scale
