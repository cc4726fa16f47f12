"""Running any cell over time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.basics import broadcast_to, cast
from gradkiln.core.dtypes import is_float
from gradkiln.core.node import Node
from gradkiln.functions import random
from gradkiln.nn.arguments import check_choice, float_type, whole_number
from gradkiln.nn.cells import Gated
from gradkiln.nn.functional.noise import drop, masks_from
from gradkiln.nn.functional.sequences import (
    POOLS,
    checked_lengths,
    masked,
    pool_over_time,
    run_over_time,
    swap_time,
    valid_steps,
)
from gradkiln.nn.layer import Layer, Rate
from gradkiln.primitives.arrays.movement import flip
from gradkiln.tensors import tree
from gradkiln.tensors.operands import Parameter, eagerly, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap


class Recurrence(Layer):
    """Run `state = cell(input, state)` over time, as one `scan`. The state is a tensor or a tuple of them.

    A step's output is the state, or its first part; with `separate_output` the cell returns (output, state).
    `initial_state` is one example's: a width (for zeros), a tensor, or a tuple of those. The built-in cells need
    none. `trainable_state` makes it parameters. `pool` is "stack", "mean", "max" or "last".
    `dropout` acts on the input. With `shared_dropout` it, and every dropout inside the cell, keeps one mask for all
    the steps of a call.
    """

    dropout = Rate()

    def __init__(
        self,
        cell: Callable[..., Any],
        initial_state: Any = None,
        *,
        trainable_state: bool = False,
        separate_output: bool = False,
        pool: str = "stack",
        dropout: float = 0.0,
        shared_dropout: bool = False,
        batch_first: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__()
        check_choice("Recurrence", "pool", pool, POOLS)
        self.cell, self.trainable_state, self.separate_output = cell, trainable_state, separate_output
        self.pool, self.batch_first, self.reverse = pool, batch_first, reverse
        self.dropout, self.shared_dropout = dropout, shared_dropout
        if initial_state is None:
            if not isinstance(cell, Gated):
                raise TypeError(
                    f"Recurrence: the size of {type(cell).__name__}'s state is not known; pass it as initial_state, "
                    "as in Recurrence(cell, 64) or Recurrence(cell, (64, 64))"
                )
            sizes = cell._state_sizes()
            initial_state = sizes if len(sizes) > 1 else sizes[0]
        self._is_tuple = isinstance(initial_state, tuple)
        parts = initial_state if self._is_tuple else (initial_state,)
        self._state_names = (
            tuple(f"initial_state_{at}" for at in range(len(parts))) if self._is_tuple else ("initial_state",)
        )
        dtype = float_type("Recurrence", next((parameter.dtype for parameter in self.parameters()), None))
        for name, part in zip(self._state_names, parts):
            is_width = isinstance(part, int | np.integer)
            values = np.zeros(whole_number("Recurrence", "initial_state", part), dtype) if is_width else part
            with eagerly():
                tensor = Parameter(values, requires_grad=trainable_state)
                fixed = wrap(read(tensor))
            if trainable_state:
                setattr(self, name, tensor)
            else:
                self.register_buffer(name, fixed, persistent=False)

    def _start(self, x: Node) -> Any:
        parts = [node_of("Recurrence", getattr(self, name)) for name in self._state_names]
        if is_float(x.dtype) and not self.trainable_state:  # A cell that is a plain function does not tell its type.
            parts = [cast(part, x.dtype) if is_float(part.dtype) else part for part in parts]
        state = tuple(wrap(broadcast_to(part, (x.shape[1], *part.shape))) for part in parts)
        return state if self._is_tuple else state[0]

    def forward(self, input: Any, state: Any = None, lengths: Any = None) -> tuple[Tensor, Any]:
        """The pooled outputs and the final state, for an input (time, batch, ...) or with `batch_first` the reverse.

        Pass that state to the next call to go on from it. With `lengths`, each sequence stops at its own end.
        """
        x = node_of("Recurrence", input)
        if x.ndim < 2:
            order = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(f"Recurrence: got shape {x.shape}; pass ({order}, ...)")
        x = swap_time(x, self.batch_first)
        steps = x.shape[0]
        valid = (
            None if lengths is None else valid_steps(checked_lengths("Recurrence", lengths, steps, x.shape[1:2]), steps)
        )
        shares = self.shared_dropout and any(module.training for module in self.modules())
        seed = random.integers(2**63 - 1) if shares else None

        def step(before: Any, current: Tensor) -> tuple[Any, Tensor]:
            with contextlib.nullcontext() if seed is None else masks_from(random.Generator(seed)):
                result = self.cell(wrap(drop(read(current), self._dropout, self.training)), before)
            if not self.separate_output:
                return result, tree.flatten(result)[0][0]
            if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[0], Tensor):
                raise TypeError("Recurrence: with separate_output the cell must return (one output tensor, state)")
            return result[1], result[0]

        start = (
            self._start(x) if state is None else tree.map_leaves(lambda part: wrap(node_of("Recurrence", part)), state)
        )
        last, outputs = run_over_time(step, start, masked(valid, x), valid, self.reverse)
        if self.pool == "stack":
            return wrap(swap_time(outputs, self.batch_first)), last
        if self.pool == "last" and self.reverse:  # Backwards, every sequence ends at its first step.
            return pool_over_time(wrap(flip(outputs, (0,))), "last"), last
        return pool_over_time(wrap(outputs), self.pool, lengths), last
