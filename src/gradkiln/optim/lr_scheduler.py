"""Learning-rate schedules. A schedule's `step` may be called outside or inside a compiled function."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from gradkiln.core.basics import where
from gradkiln.core.node import Node
from gradkiln.functions.methods.advice import missing_in
from gradkiln.optim.numbers import as_node, cell_property, single_number
from gradkiln.optim.optimizer import Optimizer
from gradkiln.optim.scheduler import LRScheduler
from gradkiln.primitives.control.host import check
from gradkiln.primitives.elementwise.arithmetic import maximum, minimum, remainder
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.transcendental import cos
from gradkiln.tensors.operands import Scalar
from gradkiln.tensors.tensor import read
from gradkiln.tensors.writing import assign

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class _Scaling(LRScheduler):
    """A schedule that multiplies every rate by one factor at each step."""

    def _factor(self, epoch: Node) -> Node:
        raise NotImplementedError

    def _rates(self, epoch: Node, rates: list[Node]) -> list[Node]:
        factor = self._factor(epoch)
        return [rate * factor for rate in rates]


def _only_if(condition: Node, factor: float | Node) -> Node:
    return where(condition, as_node(factor), 1)


class StepLR(_Scaling):
    """Multiply the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size >= 1, "step_size", step_size, "at least 1")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Node) -> Node:
        return _only_if((epoch > 0) & equal(remainder(epoch, self.step_size), 0), self.gamma)


class MultiStepLR(_Scaling):
    """Multiply the rate by `gamma` at each of the epochs in `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(map(int, milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Node) -> Node:
        factor = as_node(1.0)
        for milestone, count in self.milestones.items():
            factor = where(equal(epoch, milestone), self.gamma**count, factor)
        return factor


class ExponentialLR(_Scaling):
    """Multiply the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Node) -> Node:
        return _only_if(epoch > 0, self.gamma)


class ConstantLR(_Scaling):
    """Hold the rate at `factor` times its own for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 < factor <= 1, "factor", factor, "above 0 and at most 1")
        self._require(total_iters >= 1, "total_iters", total_iters, "at least 1")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Node) -> Node:
        return where(equal(epoch, 0), self.factor, _only_if(equal(epoch, self.total_iters), 1 / self.factor))


class LinearLR(_Scaling):
    """Warm up: go in a line from `start_factor` to `end_factor` times the rate, over `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, "start_factor", start_factor, "above 0 and at most 1")
        self._require(0 <= end_factor <= 1, "end_factor", end_factor, "between 0 and 1")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Node) -> Node:
        def height(at: Node) -> Node:
            return (self.total_iters - at) * self.start_factor + at * self.end_factor

        ramp = _only_if(epoch <= self.total_iters, height(epoch) / height(epoch - 1))
        return where(equal(epoch, 0), self.start_factor, ramp)


class CosineAnnealingLR(LRScheduler):
    """Go from the first rate down to `eta_min` along half a cosine of `T_max` epochs, and then up again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._require(T_max >= 1, "T_max", T_max, "at least 1")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _rates(self, epoch: Node, rates: list[Node]) -> list[Node]:
        # 1 + cos(2x) is written as 2 cos(x)², which loses no digits near the bottom.
        now, before = (cos(at * (math.pi / 2 / self.T_max)) for at in (epoch, epoch - 1))
        factor = (now * now) / (before * before)
        leaves_bottom = equal(remainder(epoch - 1 - self.T_max, 2 * self.T_max), 0)
        moved = []
        for rate, base in zip(rates, self.base_lrs):
            scaled = (rate - self.eta_min) * factor + self.eta_min
            risen = rate + now * now * (base - self.eta_min)
            moved.append(where(epoch > 0, where(leaves_bottom, risen, scaled), rate))
        return moved


_PEAK, _START = ("max_lr", "base_momentum"), ("initial_lr", "max_momentum")
_PHASE_KEYS = ("end_step", "start_lr", "start_momentum", "end_lr", "end_momentum")


class OneCycleLR(LRScheduler):
    """Raise the rate to `max_lr` and lower it far below its start, while the momentum does the opposite.

    It is stepped after each batch, `total_steps` or `epochs * steps_per_epoch` times (Smith and Topin, 2017).
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer, last_epoch)
        if total_steps is None and epochs is not None and steps_per_epoch is not None:
            total_steps = max(epochs, 0) * steps_per_epoch
        wanted = "a positive integer, given or as epochs times steps_per_epoch"
        self._require(isinstance(total_steps, Integral) and total_steps > 0, "total_steps", total_steps, wanted)
        self._require(0 <= pct_start <= 1, "pct_start", pct_start, "between 0 and 1")
        self._require(anneal_strategy in ("cos", "linear"), "anneal_strategy", anneal_strategy, '"cos" or "linear"')
        for name, divisor in ("div_factor", div_factor), ("final_div_factor", final_div_factor):
            self._require(divisor > 0, name, divisor, "above 0")
        self.total_steps, self.cycle_momentum = int(total_steps or 0), cycle_momentum
        if cycle_momentum:
            self.use_beta1 = "betas" in optimizer.defaults
            has_momentum = self.use_beta1 or "momentum" in optimizer.defaults
            self._require(has_momentum, "cycle_momentum", True, "False for an optimiser without momentum or betas")
        rise = float(pct_start * self.total_steps) - 1
        turns = [(rise, _PEAK), *[(2 * rise, _START)] * three_phase, (self.total_steps - 1, ("min_lr", "max_momentum"))]
        self._anneal_func_type = anneal_strategy
        self._schedule_phases: list[dict[str, Any]] = [
            dict(zip(_PHASE_KEYS, (end, *before, *after)))
            for (_, before), (end, after) in itertools.pairwise([(0.0, _START), *turns])
        ]
        peaks = self._for_each_group("max_lr", max_lr, math.inf)
        limit = 1 if cycle_momentum and self.use_beta1 else math.inf
        lows = self._for_each_group("base_momentum", base_momentum, limit)
        highs = self._for_each_group("max_momentum", max_momentum, limit)
        for group, peak, low, high in zip(optimizer.param_groups, peaks, lows, highs):
            if last_epoch == -1:
                group.update(initial_lr=peak / div_factor, max_lr=peak, min_lr=peak / div_factor / final_div_factor)
                group.update({"max_momentum": high, "base_momentum": low} if cycle_momentum else {})
            self._require("max_lr" in group, "last_epoch", last_epoch, "-1 for an optimiser that has had no cycle")
            if cycle_momentum:
                group.cycle_momentum(high)
        super().__init__(optimizer, last_epoch)

    def _for_each_group(self, name: str, given: Any, limit: float) -> list[float]:
        count = len(self.optimizer.param_groups)
        values = [float(value) for value in (given if isinstance(given, Sequence) else [given] * count)]
        self._require(len(values) == count, name, given, f"one number, or a list of {count}")
        self._require(all(0 <= value < limit for value in values), name, given, f"at least 0 and below {limit}")
        return values

    def _curves(self, epoch: Node, setting: str) -> list[Node]:
        """Each group's "lr" or "momentum"."""
        phases, groups = self._schedule_phases, self.optimizer.param_groups
        found: list[Node] = []
        starts = [0.0, *[phase["end_step"] for phase in phases]]
        for phase, start, end in reversed([*zip(phases, starts, starts[1:])]):
            done = (epoch - start) / (end - start) if end != start else as_node(1.0)
            left = (cos(done * math.pi) + 1) / 2 if self._anneal_func_type == "cos" else 1 - done
            ends = [(group[phase[f"start_{setting}"]], group[phase[f"end_{setting}"]]) for group in groups]
            own = [left * (first - last) + last for first, last in ends]
            found = [where(epoch <= end, now, later) for now, later in zip(own, found)] if found else own
        return found

    def _record(self, epoch: Node) -> None:
        if any("max_lr" not in group for group in self.optimizer.param_groups):
            raise ValueError("OneCycleLR: a group has no max_lr; make the schedule after adding all parameter groups")
        message = f"OneCycleLR: it was stepped more than total_steps={self.total_steps} times; give it more steps"
        check(epoch <= self.total_steps, message, ValueError)
        super()._record(epoch)
        for group, momentum in zip(
            self.optimizer.param_groups, self._curves(epoch, "momentum") if self.cycle_momentum else ()
        ):
            if (cell := group.cycled_momentum) is not None:
                assign(cell, where(epoch < 0, read(cell), momentum))  # In a sequence, its turn may be yet to come.

    def _rates(self, epoch: Node, rates: list[Node]) -> list[Node]:
        # Past the last step a line would go below zero, and a state dict with such a rate could not be loaded.
        return [maximum(rate, 0) for rate in self._curves(epoch, "lr")]

    def _settings(self) -> dict[str, Any]:
        shape = {"_schedule_phases": self._schedule_phases, "_anneal_func_type": self._anneal_func_type}
        return {**super()._settings(), **shape}


class LambdaLR(LRScheduler):
    """Set the rate to the first one times `lr_lambda(epoch)`; a list gives a function for each group.

    Inside a compiled function the epoch has no value yet, so there the function must use tensor operations.
    """

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[..., Any] | Sequence[Callable[..., Any]], last_epoch: int = -1
    ) -> None:
        self._attach(optimizer, last_epoch)
        count = len(optimizer.param_groups)
        self._functions = tuple(lr_lambda) if isinstance(lr_lambda, Sequence) else (lr_lambda,) * count
        self._require(len(self._functions) == count, "lr_lambda", lr_lambda, f"one function, or a list of {count}")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        factors = [single_number("LambdaLR", function(self.last_epoch)) for function in self._functions]
        return [factor * base for factor, base in zip(factors, self.base_lrs)]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "lr_lambdas": [None] * len(self._functions)}


class _Combination(LRScheduler):
    def _combine(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], last_epoch: int) -> None:
        self._attach(optimizer, last_epoch)
        self._schedulers = tuple(schedulers)
        for scheduler in schedulers:
            name = type(scheduler).__name__
            self._require(not isinstance(scheduler, ReduceLROnPlateau), "schedule", name, "one that needs no metric")
            self._require(getattr(scheduler, "optimizer", None) is optimizer, "schedule", name, "of the same optimiser")

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        super()._check_state(state)
        if (found := len(state.get("_schedulers", ()))) != len(self._schedulers):
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: got {found} schedules, but this has {len(self._schedulers)}"
            )
        for scheduler, own in zip(self._schedulers, state["_schedulers"]):
            scheduler._check_state(own)

    def _take_state(self, state: Mapping[str, Any]) -> None:
        super()._take_state(state)
        for scheduler, own in zip(self._schedulers, state["_schedulers"]):
            scheduler._take_state(own)


class SequentialLR(_Combination):
    """Follow `schedulers` in turn, such as a warm-up and then a cosine. Each starts afresh at its milestone."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        self._require(len(milestones) == len(schedulers) - 1, "milestones", milestones, "one fewer than the schedules")
        self._require(all(a <= b for a, b in itertools.pairwise([0, *milestones])), "milestones", milestones, "rising")
        self._require(last_epoch == -1, "last_epoch", last_epoch, "-1; resume with load_state_dict")
        self._combine(optimizer, schedulers, last_epoch)
        self._milestones = list(milestones)
        self._move_to(as_node(0.0), self._first_rates())

    def _first_rates(self) -> list[Node]:
        return [as_node(group["initial_lr"]) for group in self.optimizer.param_groups]

    def _record(self, epoch: Node) -> None:
        super()._record(epoch)
        for scheduler, start, end in zip(self._schedulers, [0, *self._milestones], [*self._milestones, math.inf]):
            scheduler._record(maximum(minimum(epoch, end - 1) - start, -1))

    def _rates(self, epoch: Node, rates: list[Node]) -> list[Node]:
        chosen = rates
        for scheduler, start, end in zip(self._schedulers, [0, *self._milestones], [*self._milestones, math.inf]):
            if epoch.value is None or start <= epoch.value < end:
                before = [where(equal(epoch, start), first, rate) for first, rate in zip(self._first_rates(), rates)]
                own = scheduler._rates(epoch - start, before)
                chosen = [where(epoch >= start, rate, earlier) for rate, earlier in zip(own, chosen)]
        return chosen

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_milestones": list(self._milestones)}

    def _take_state(self, state: Mapping[str, Any]) -> None:
        super()._take_state(state)
        if state.get("_milestones", self._milestones) != self._milestones:
            self._milestones = list(state["_milestones"])


class ChainedScheduler(_Combination):
    """Apply all of `schedulers` at every step, one after the other."""

    _counters = ()

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._require(len(schedulers) > 0, "schedulers", schedulers, "a list of at least one")
        self._combine(optimizer or schedulers[0].optimizer, schedulers, schedulers[0].last_epoch)
        self._last_epoch = schedulers[0]._last_epoch

    def _record(self, epoch: Node) -> None:
        for scheduler in self._schedulers:
            scheduler._record(epoch)

    def _rates(self, epoch: Node, rates: list[Node]) -> list[Node]:
        for scheduler in self._schedulers:
            rates = scheduler._rates(epoch, rates)
        return rates


class ReduceLROnPlateau(LRScheduler):
    """Multiply the rate by `factor` once a metric has failed to improve for more than `patience` epochs."""

    best = cell_property("best")
    num_bad_epochs = cell_property("num_bad_epochs", int)
    cooldown_counter = cell_property("cooldown_counter", int)
    _counters = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter")

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer, 0)
        count = len(optimizer.param_groups)
        self.min_lrs = list(min_lr) if isinstance(min_lr, Sequence) else [min_lr] * count
        self._require(len(self.min_lrs) == count, "min_lr", min_lr, f"one number, or a list of {count}")
        self._require(mode in ("min", "max"), "mode", mode, '"min" or "max"')
        self._require(threshold_mode in ("rel", "abs"), "threshold_mode", threshold_mode, '"rel" or "abs"')
        self._require(0 <= factor < 1, "factor", factor, "at least 0 and below 1")
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self._best = Scalar(math.inf if mode == "min" else -math.inf)
        self._num_bad_epochs, self._cooldown_counter = Scalar(0), Scalar(0)

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Take note of this epoch's metric, a number or a tensor of one element."""
        metric, best = single_number("ReduceLROnPlateau.step", metrics), read(self._best)
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        improved = metric < bar if self.mode == "min" else metric > bar
        cooling = read(self._cooldown_counter)
        bad_epochs = where(improved | (cooling > 0), 0, read(self._num_bad_epochs) + 1)
        due = bad_epochs > self.patience
        floors = self.min_lrs + self.min_lrs[-1:] * (len(self.optimizer.param_groups) - len(self.min_lrs))
        for group, floor in zip(self.optimizer.param_groups, floors):
            rate = read(group.rate)
            lowered = maximum(rate * self.factor, floor)
            assign(group.rate, where(due & (rate - lowered > self.eps), lowered, rate))
        assign(self._best, where(improved, metric, best))
        assign(self._num_bad_epochs, where(due, 0, bad_epochs))
        assign(self._cooldown_counter, where(due, self.cooldown, maximum(cooling - 1, 0)))
        self._record(read(self._last_epoch) + 1)


if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
