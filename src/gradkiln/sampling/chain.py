"""A chain: the compiled program that makes a batch of draws, and the Python that takes it through warm-up."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.backends.executable import contiguous
from gradkiln.backends.selection import make_executable
from gradkiln.core.body import Body
from gradkiln.core.dtypes import bool_, float64, int64, uint64
from gradkiln.functions import namespace as gk
from gradkiln.functions.random import Generator
from gradkiln.sampling import adaptation
from gradkiln.sampling.adaptation import StepSize
from gradkiln.sampling.trajectory import Density, Point, transition
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.control_flow import cond, scan
from gradkiln.transforms.tracing import Closure, trace

STATISTICS = {
    "lp": float64,
    "energy": float64,
    "acceptance_rate": float64,
    "step_size": float64,
    "tree_depth": int64,
    "n_steps": int64,
    "diverging": bool_,
}
"""Of each draw, under ArviZ's names."""

_MOST_DRAWS, _MOST_NUMBERS = 1024, 1 << 18
"""What one call makes at most."""
_SECONDS = 0.1
"""A call takes about this long, so that the progress bar moves and Ctrl-C is answered."""


class Program:
    """The graph of a batch of draws. A draw's random numbers depend on its number, not on its batch."""

    def __init__(self, density: Density, size: int, dense: bool, max_depth: int, target: float) -> None:
        self.length = length = max(1, min(_MOST_DRAWS, _MOST_NUMBERS // size))

        def batch(state: Tensor, tuner: Tensor, scale: Tensor, key: Tensor, count: Tensor, adapts: Tensor) -> Any:
            def draw(state: Tensor, tuner: Tensor, index: Tensor) -> Any:
                old = StepSize(*tuner)
                step_size = gk.exp(gk.where(adapts, old.current, old.average))
                start = Point(state[:size], state[2 * size], state[size : 2 * size], state[2 * size + 1])
                new, depth, tally = transition(density, start, scale, step_size, max_depth, Generator(key + index))
                rate = tally.acceptance / gk.astype(tally.steps, float64)
                counts = [gk.astype(each, float64) for each in (depth, tally.steps, tally.diverged)]
                row = gk.concat(
                    [new.position, new.force, gk.stack([new.log_density, new.energy, rate, step_size, *counts])]
                )
                return row, gk.where(adapts, gk.stack(adaptation.adapted(old, target - rate)), tuner)

            def step(carry: Any, index: Tensor) -> Any:
                carry = cond(index < count, draw, lambda state, tuner, index: (state, tuner), *carry, index)
                return carry, carry[0]

            (_, tuner), rows = scan(step, (state, tuner), gk.arange(length, dtype=uint64))
            return tuner, rows

        floats = [(2 * size + len(STATISTICS),), (len(StepSize._fields),), (size,) * (1 + dense)]
        traced = trace(
            "nuts", batch, [*[(shape, float64) for shape in floats], ((), uint64), ((), uint64), ((), bool_)]
        )
        closure = Closure(traced)
        self.body: Body = closure.body(traced)
        self.constants = [contiguous(np.asarray(node.value)) for node in closure.constants]


class Worker:
    """One thread's copy of the program, with its own memory."""

    def __init__(self, program: Program, report: Callable[[int], None]) -> None:
        self.program, self.report = program, report
        self.executable = make_executable(program.body, {})
        self.executable.point_all(dict(enumerate(program.constants)))
        self.results = [np.empty(*type_) for type_ in self.executable.result_types]
        self.executable.point_all(dict(enumerate(self.results, len(program.body.inputs))))

    def _draws(self, state: Any, tuner: Any, scale: Any, key: int, count: int, adapts: bool) -> tuple[Any, np.ndarray]:
        """The step size's state, and a row for each draw: position, force and statistics."""
        rows, done, batch = np.empty((count, len(state))), 0, 1
        while done < count:
            batch, started = min(batch, count - done), time.perf_counter()
            counts = [np.array(each % 2**64, uint64) for each in (key + done, batch)]
            inputs = [state, tuner, scale, *counts, np.array(adapts)]
            self.executable.point_all(dict(enumerate(map(contiguous, inputs), len(self.program.constants))))
            if status := self.executable.call():
                self.executable.raise_failure(status)
            rows[done : done + batch], done = self.results[1][:batch], done + batch
            state, tuner = rows[done - 1], self.results[0].copy()
            self.report(batch)
            growth = min(32, _SECONDS / max(time.perf_counter() - started, 1e-6))
            batch = max(1, min(self.program.length, int(batch * growth)))
        return tuner, rows

    def run(self, start: tuple[Any, ...], scale: np.ndarray, key: int, num_warmup: int, num_samples: int) -> np.ndarray:
        """The rows of one chain after warm-up, without the forces. `scale` is the identity."""
        size, (position, log_density, gradient) = len(scale), start
        forces = slice(size, 2 * size)
        state = np.concatenate([position, gradient, np.full(len(STATISTICS), log_density)])
        tuner, lengths = adaptation.restarted(0.0), adaptation.windows(num_warmup)
        for number, length in enumerate(lengths, 1):
            tuner, rows = self._draws(state, tuner, scale, key, length, True)
            state, key = rows[-1].copy(), key + length
            if number < len(lengths):
                own = rows[:, forces]
                gradients = own / scale if scale.ndim == 1 else np.linalg.solve(scale.T, own.T).T
                scale = adaptation.estimate_scale(rows[:, :size], gradients, scale)
                state[forces] = gradients[-1] * scale if scale.ndim == 1 else gradients[-1] @ scale
                tuner = adaptation.restarted(StepSize(*tuner).average)
        return np.delete(self._draws(state, tuner, scale, key, num_samples, False)[1], forces, axis=1)
