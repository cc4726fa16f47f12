"""Times several libraries on one workload: a process each, on one core and on all, in interleaved bursts."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine, workloads

Record = dict[str, Any]

# Results are compared after each of these runs of calls, ten in all. The first two runs hold all compiling: `gk.jit`
# leaves the first call of a step with a PyTorch optimiser to PyTorch.
CHECKED_CALLS = (1, 2, 7)
CHECKED_STEPS = sum(CHECKED_CALLS)
# A step that takes longer than this is timed in a few bursts only.
LONG_STEP_SECONDS, FEW_BURSTS = 1.0, 3
# Relative to the largest element of the result. Ten steps in float32 drift apart by about 5e-6.
TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
THREAD_VARIABLES = ("GRADKILN_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Contestant:
    """A library in one of the modes of its `build`."""

    label: str
    library: str
    mode: str
    # Whether it keeps compiled code on disk, so that a warm start differs from a cold one.
    caches: bool = True
    # Whether it may refuse a workload, or run out of time, without failing the benchmark.
    may_refuse: bool = False
    # Sizes of its own, where one library is raced against itself.
    sizes: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Effort:
    """How long to measure."""

    rounds: int = 30
    burst_seconds: float = 0.02
    warm_start: bool = True
    timeout_seconds: float = 300.0


class WorkerError(Exception):
    """A worker ended or ran out of time."""


class Worker:
    """A worker process and its children. They are stopped between requests, since idle thread pools spin."""

    def __init__(self, contestant: Contestant, name: str, sizes: workloads.Sizes, cores: list[int], cache: Path):
        environment = dict.fromkeys(THREAD_VARIABLES, str(len(cores))) | {
            "GRADKILN_CACHE": str(cache),
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            "JAX_COMPILATION_CACHE_DIR": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_PLATFORMS": "cpu",
            # Left alone, glibc returns large blocks to the system at every step, which nearly doubles PyTorch's cnn.
            "MALLOC_MMAP_THRESHOLD_": str(2**25),
            "MALLOC_TRIM_THRESHOLD_": str(2**30),
        }
        if len(cores) == 1:
            environment["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
        cache.mkdir(exist_ok=True)
        sizes = sizes | dict(contestant.sizes)
        job = {"library": contestant.library, "mode": contestant.mode, "name": name, "sizes": sizes, "cores": cores}
        self.cores = len(cores)
        self.log = cache.with_suffix(f".{self.cores}.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", json.dumps(job)],
                cwd=Path(__file__).parents[1],
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                process_group=0,
            )
        self.built: Record = {}
        self.checked: list[Record] = []
        self.bursts: list[Record] = []

    def signal(self, number: int) -> None:
        if self.process.returncode is None:
            os.killpg(self.process.pid, number)

    def answer(self, timeout: float) -> Record:
        if not select.select([self.process.stdout], [], [], timeout)[0]:
            raise WorkerError(f"timed out after {timeout:.0f} s")
        line = self.process.stdout.readline()
        if not line:
            raise WorkerError(f"ended with status {self.process.wait()}\n{self.log.read_text().strip()}")
        self.signal(signal.SIGSTOP)
        return json.loads(line)

    def run(self, untimed: int, timed: int, timeout: float) -> Record:
        self.signal(signal.SIGCONT)
        # If it has died, `answer` says why.
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"[{untimed}, {timed}]\n".encode())
        return self.answer(timeout)

    def burst(self, effort: Effort) -> None:
        seconds = min(answer["seconds"] for answer in self.checked + self.bursts)
        if len(self.bursts) < FEW_BURSTS or seconds < LONG_STEP_SECONDS:
            count = max(1, round(effort.burst_seconds / seconds))
            # The untimed calls wake the threads and refill the caches.
            self.bursts.append(self.run((count + 5) // 8, count, effort.timeout_seconds))

    def best_seconds(self) -> float:
        return min(burst["seconds"] for burst in self.bursts)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.signal(signal.SIGKILL)
        self.process.__exit__(None, None, None)


def compare(name: str, sizes: workloads.Sizes, contestants: Sequence[Contestant], effort: Effort) -> Record:
    """Each contestant's better time, first step and memory on one workload, and whether their results agree."""
    everywhere, timeout = machine.available_cores(), effort.timeout_seconds
    failures: dict[str, Record] = {}
    teams: dict[Contestant, list[Worker]] = {}
    warm_starts: dict[Contestant, Worker] = {}

    @contextmanager
    def attempt(contestant: Contestant) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            failures[contestant.label] = {"failure": str(error), "tolerated": contestant.may_refuse}
            for worker in teams.pop(contestant):
                worker.signal(signal.SIGKILL)

    with tempfile.TemporaryDirectory(prefix="gradkiln-benchmark-") as folder, ExitStack() as running:
        # All import and build at once; nothing is timed until all have stopped.
        for position, contestant in enumerate(contestants):
            cache = Path(folder, str(position))
            choices = [everywhere, everywhere[-1:]][: len(everywhere)]
            teams[contestant] = [running.enter_context(Worker(contestant, name, sizes, on, cache)) for on in choices]
        for contestant, team in list(teams.items()):
            with attempt(contestant):
                for worker in team:
                    worker.built = worker.answer(timeout)

        for contestant, team in list(teams.items()):
            with attempt(contestant):
                for worker in team:
                    worker.checked = [worker.run(0, count, timeout) for count in CHECKED_CALLS]
                if contestant.caches and effort.warm_start:
                    cache = Path(folder, str(contestants.index(contestant)))
                    with Worker(contestant, name, sizes, everywhere, cache) as worker:
                        worker.answer(timeout)
                        worker.checked = [worker.run(0, 1, timeout)]
                    warm_starts[contestant] = worker

        for _ in range(effort.rounds):
            for contestant, team in list(teams.items()):
                with attempt(contestant):
                    for worker in team:
                        worker.burst(effort)

    workload = workloads.WORKLOADS[name]
    results = {contestant.label: summary(team, warm_starts.get(contestant)) for contestant, team in teams.items()}
    return {
        "name": name,
        "sizes": workload.sizes | sizes,
        "flops": 2 * workload.multiply_adds(workload.sizes | sizes),
        "results": results | failures,
        **agreement([worker for contestant, team in teams.items() if not contestant.sizes for worker in team]),
    }


def summary(team: list[Worker], warm_start: Worker | None) -> Record:
    best = min(team, key=Worker.best_seconds)
    return {
        "seconds": best.best_seconds(),
        "cores": best.cores,
        "bursts_by_cores": {worker.cores: [burst["seconds"] for burst in worker.bursts] for worker in team},
        # Only the team's first worker met an empty cache.
        "cold_seconds": team[0].checked[0]["seconds"],
        "three_calls_seconds": sum(calls * run["seconds"] for calls, run in zip(CHECKED_CALLS[:2], team[0].checked)),
        "warm_seconds": warm_start and warm_start.checked[0]["seconds"],
        "imported_bytes": team[0].built["imported_bytes"],
        "peak_bytes": max(worker.bursts[-1]["peak_bytes"] for worker in team),
        "dtype": best.checked[-1]["dtype"],
        "checked_results": {worker.cores: worker.checked[-1]["result"][0] for worker in team},
    }


def agreement(workers: list[Worker]) -> Record:
    """Compares the results of the first, third and tenth steps. A NaN, or another type or size, disagrees."""
    if not workers:
        return {"agree": True, "difference": 0.0}
    kinds = {(answer["dtype"], len(answer["result"])) for worker in workers for answer in worker.checked}
    if len(kinds) > 1:
        return {"agree": False, "difference": float("inf")}
    results = np.array([[answer["result"] for answer in worker.checked] for worker in workers])
    difference = float(np.max(np.ptp(results, axis=0).max(axis=1) / np.abs(results).max(axis=(0, 2))))
    return {"agree": difference <= TOLERANCES[kinds.pop()[0]], "difference": difference}
