"""Sampling a density with the No-U-Turn sampler, on several threads."""

from __future__ import annotations

import numbers
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from gradkiln.backends.c.runtime import get_num_threads
from gradkiln.core.context import warn
from gradkiln.core.dtypes import uint64
from gradkiln.functions import random
from gradkiln.sampling.chain import STATISTICS, Program, Worker
from gradkiln.sampling.target import Target
from gradkiln.tensors import tree
from gradkiln.tensors.autograd import no_grad

_DEEPEST = 30
_MOSTLY = 0.5
_PATIENCE = 0.05
"""In seconds. Chains that end this soon are not worth another thread's copy of the program."""


@dataclass(frozen=True)
class Chains:
    """The draws of `nuts` after warm-up. Every array has the axes of the chain and the draw first."""

    samples: Any = field(repr=False)
    """Tensors, nested as the starting point was."""
    sample_stats: dict[str, np.ndarray] = field(repr=False)
    """Under ArviZ's names: diverging, lp, energy, acceptance_rate, step_size, tree_depth and n_steps."""
    divergences: int
    """How many draws ended in a divergence or a failed solve."""

    def to_arviz(self) -> Any:
        """ArviZ's own container, with `posterior` and `sample_stats`. A nested variable is named like `a.b`."""
        try:
            import arviz
        except ImportError as error:
            raise ImportError("to_arviz: this needs the arviz package; install it with pip install arviz") from error
        leaves, structure = tree.flatten(self.samples)
        paths = [path if path and isinstance(path[0], str) else ("x", *path) for path in structure.paths()]
        posterior = {".".join(map(str, path)): leaf.numpy() for path, leaf in zip(paths, leaves)}
        groups: dict[str, Any] = {"posterior": posterior, "sample_stats": self.sample_stats}
        return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)


def _check_count(name: str, value: Any, least: int, most: float = np.inf) -> None:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        wanted = f"of {least} or more" if most == np.inf else f"from {least} to {most}"
        raise ValueError(f"nuts: got {name}={value!r:.60}; pass a whole number {wanted}")


def _on_threads(program: Program, run: Callable[[Worker, int], np.ndarray], keys: list[int], bar: Any) -> np.ndarray:
    stopping, lock = threading.Event(), threading.Lock()

    def report(count: int) -> None:
        if stopping.is_set():
            raise CancelledError
        with lock:
            bar.update(count)

    count = min(len(keys), get_num_threads())
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    idle.put(Worker(program, report))

    def chain(key: int) -> np.ndarray:
        worker = idle.get()
        try:
            return run(worker, key)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count, "nuts") as pool:
        try:
            futures = [pool.submit(chain, key) for key in keys]
            for workers in range(2, count + 2):
                done, pending = wait(futures, _PATIENCE if workers <= count else None, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if len(pending) >= workers:
                    idle.put(Worker(program, report))
        finally:  # After an error or Ctrl-C, the others stop at the end of their batch.
            stopping.set()
    return np.stack([future.result() for future in futures])


def nuts(
    log_density: Callable[..., Any],
    x0: Any,
    *,
    num_warmup: int = 1000,
    num_samples: int = 1000,
    num_chains: int = 4,
    args: Any = (),
    bounds: Any = None,
    dense_mass: bool = False,
    target_accept_prob: float = 0.8,
    max_tree_depth: int = 10,
    seed: Any = None,
    progress: bool = True,
) -> Chains:
    """Draw from the density whose logarithm is `log_density(x, *args)`, up to a constant. `x` is nested like `x0`.

    Each chain starts at `x0`, adapts its step size and mass for `num_warmup` draws, and then keeps `num_samples`.
    `bounds` is `(lower, upper)`, each None, a number or nested like `x0`. `dense_mass` adapts to correlations as well
    as scales. A `target_accept_prob` nearer to 1 takes smaller steps, of which a draw has under 2**`max_tree_depth`.
    Without a `seed`, the random numbers come from `gk.random`'s default generator.
    """
    _check_count("num_warmup", num_warmup, 0)
    _check_count("num_samples", num_samples, 1)
    _check_count("num_chains", num_chains, 1)
    _check_count("max_tree_depth", max_tree_depth, 1, _DEEPEST)
    if not 0 < target_accept_prob < 1:
        raise ValueError(f"nuts: got target_accept_prob={target_accept_prob!r}; pass a number between 0 and 1")
    with no_grad():  # Nothing differentiates the draws by what the density closes over.
        target = Target(log_density, x0, args, bounds)
        start, size = target.start(), target.first.size
        program = Program(target, size, bool(dense_mass), int(max_tree_depth), float(target_accept_prob))
    generator = random.default_generator if seed is None else random.default_rng(seed)
    keys = generator.integers(2**63, size=num_chains, dtype=uint64).tolist()

    def run(worker: Worker, key: int) -> np.ndarray:
        return worker.run(start, np.eye(size) if dense_mass else np.ones(size), key, num_warmup, num_samples)

    pause = 0.1 if sys.stderr.isatty() else 10  # A log keeps every redrawn bar.
    with tqdm(
        total=num_chains * (num_warmup + num_samples), unit="draw", mininterval=pause, disable=not progress
    ) as bar:
        rows = _on_threads(program, run, keys, bar)
    statistics = {name: rows[..., size + place].astype(dtype) for place, (name, dtype) in enumerate(STATISTICS.items())}
    if divergences := int(statistics["diverging"].sum()):
        warn(
            f"nuts: {divergences} of {num_chains * num_samples} draws ended in a divergence, so the samples may be "
            "biased; raise target_accept_prob, give bounds, or reparameterise the model",
            RuntimeWarning,
        )
    if np.mean(statistics["n_steps"] == 2**max_tree_depth - 1) > _MOSTLY:
        warn(
            f"nuts: most draws stopped at max_tree_depth={max_tree_depth}, so the chains may barely move; check that "
            "every variable has a proper prior, use float64, or try dense_mass=True or a greater depth",
            RuntimeWarning,
        )
    return Chains(target.unpack(rows[..., :size]), statistics, divergences)
