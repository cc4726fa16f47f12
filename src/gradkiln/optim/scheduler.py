"""What all schedules share: the count of epochs, setting the rates, and state dicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradkiln.core.node import Node
from gradkiln.optim.groups import checked_setting
from gradkiln.optim.numbers import cell_property, single_number
from gradkiln.optim.optimizer import Optimizer
from gradkiln.tensors.operands import Scalar
from gradkiln.tensors.scope import attributes
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import read
from gradkiln.tensors.writing import assign


class LRScheduler(Stateful):
    """The base class. A subclass supplies `get_lr`, and may read `last_epoch` and `base_lrs` in it.

    As in PyTorch, most schedules scale the rate that they find, so they combine with each other and with a rate
    that is set by hand.
    """

    last_epoch = cell_property("last_epoch", int)
    _counters: tuple[str, ...] = ("last_epoch",)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer, last_epoch)
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise ValueError(
                f"{type(self).__name__}: got last_epoch={last_epoch} for an optimiser that has had no schedule; "
                "to resume, make the schedule as at first and call its load_state_dict"
            )
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.step()

    def _attach(self, optimizer: Optimizer, last_epoch: int) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: got {type(optimizer).__name__}; pass an optimiser")
        self.optimizer = optimizer
        self._last_epoch = Scalar(last_epoch)

    def _require(self, holds: bool, name: str, value: Any, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: got {name}={value!r}; it must be {wanted}")

    def step(self) -> None:
        """Move on by one epoch, or by whatever unit the schedule was written in."""
        self._move_to(read(self._last_epoch) + 1, [read(group.rate) for group in self.optimizer.param_groups])

    def _move_to(self, epoch: Node, rates: list[Node]) -> None:
        self._record(epoch)
        rates = self._rates(epoch, rates)
        if len(rates) != len(self.optimizer.param_groups):
            raise ValueError(
                f"{type(self).__name__}: has {len(rates)} rates for {len(self.optimizer.param_groups)} groups; "
                "make the schedule after adding all parameter groups"
            )
        for group, rate in zip(self.optimizer.param_groups, rates):
            assign(group.rate, rate)

    def _record(self, epoch: Node) -> None:
        assign(self._last_epoch, epoch)

    def _rates(self, epoch: Node, rates: list[Node]) -> list[Node]:
        """Each group's rate at `epoch`, given its rate before."""
        return [single_number(type(self).__name__, rate) for rate in self.get_lr()]

    def get_lr(self) -> Sequence[Any]:
        """The rate of each group at `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__}: define get_lr in a subclass; get_last_lr reads the rates")

    def get_last_lr(self) -> list[Any]:
        """The rate that each group has now."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _settings(self) -> dict[str, Any]:
        own = attributes(self).items()
        return {name: value for name, value in own if name != "optimizer" and not name.startswith("_")}

    def state_dict(self) -> dict[str, Any]:
        """The settings, the place in the schedule and the present rates, under PyTorch's names."""
        counters = {name: getattr(self, name) for name in self._counters}
        return {**self._settings(), **counters, "_step_count": self.last_epoch + 1, "_last_lr": self.get_last_lr()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a saved place. This sets the rates too, so it may come before or after the optimiser's."""
        self._check_state(state_dict)
        self._take_state(state_dict)
        for group, rate in zip(self.optimizer.param_groups, state_dict["_last_lr"]):
            group["lr"] = rate

    def _check_state(self, state: Mapping[str, Any]) -> None:
        function = f"{type(self).__name__}.load_state_dict"
        if missing := [name for name in (*self._settings(), *self._counters, "_last_lr") if name not in state]:
            raise ValueError(f"{function}: the state lacks {missing}; it was saved by another kind of schedule")
        if (found := len(state["_last_lr"])) != (own := len(self.optimizer.param_groups)):
            raise ValueError(f"{function}: got rates for {found} groups, but the optimiser has {own}")
        for rate in state["_last_lr"]:
            checked_setting(function, "lr", rate)
        for name in self._counters:
            single_number(f"{function}: {name}", state[name])

    def _take_state(self, state: Mapping[str, Any]) -> None:
        for name, value in self._settings().items():
            if state[name] != value:  # An equal list is left in place, so that nothing compiles again.
                setattr(self, name, state[name])
        for name in self._counters:
            setattr(self, name, state[name])
