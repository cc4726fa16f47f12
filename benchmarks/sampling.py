"""NUTS on eight schools, against NumPyro. Run `python -m benchmarks.sampling` on an otherwise idle machine.

Both take four chains with 1,000 draws of warm-up, in float64 on the same density, and may use every core. Effective
samples are ArviZ's bulk estimate for the worst variable.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import report

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
CHAINS, WARMUP, REPEATS = 4, 1000, 3
START = {"mean": 0.0, "log_spread": 0.0, "offsets": np.zeros(8)}

Sampler = Callable[[int], dict[str, Any]]


def log_density(xp: Any, p: dict[str, Any]) -> Any:
    spread = xp.exp(p["log_spread"])
    prior = -((p["mean"] / 5) ** 2) / 2 - xp.log1p((spread / 5) ** 2) + p["log_spread"] - xp.sum(p["offsets"] ** 2) / 2
    return prior - xp.sum(((EFFECTS - p["mean"] - spread * p["offsets"]) / ERRORS) ** 2) / 2


def with_gradkiln(draws: int) -> Sampler:
    import gradkiln as gk

    options = {"num_warmup": WARMUP, "num_samples": draws, "num_chains": CHAINS, "progress": False}
    return lambda seed: gk.mcmc.nuts(lambda p: log_density(gk, p), START, seed=seed, **options).samples


def with_numpyro(draws: int) -> Sampler:
    import jax
    import numpyro
    from numpyro.infer import MCMC, NUTS

    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    kernel = NUTS(potential_fn=lambda p: -log_density(jax.numpy, p))
    runner = MCMC(kernel, num_warmup=WARMUP, num_samples=draws, num_chains=CHAINS, progress_bar=False)
    starts = {name: np.stack([value] * CHAINS) for name, value in START.items()}

    def run(seed: int) -> dict[str, Any]:
        runner.run(jax.random.key(seed), init_params=starts)
        return runner.get_samples(group_by_chain=True)

    return run


LIBRARIES = {"gradkiln": with_gradkiln, "NumPyro": with_numpyro}


def measure(library: str, draws: int) -> list[tuple[float, float]]:
    """Seconds and effective samples of each call. The first compiles from nothing."""
    import arviz

    sampler, found = LIBRARIES[library](draws), []
    for seed in range(1 + REPEATS):
        started = time.perf_counter()
        samples = {name: np.asarray(value) for name, value in sampler(seed).items()}
        seconds = time.perf_counter() - started
        found.append((seconds, min(float(arviz.ess(each)) for value in samples.values() for each in columns(value))))
    return found


def columns(samples: np.ndarray) -> np.ndarray:
    return np.moveaxis(samples.reshape(*samples.shape[:2], -1), 2, 0)


def rows_for(draws: int) -> list[dict[str, str]]:
    """Each library in a process of its own, with an empty cache."""
    rates = {}
    for library in LIBRARIES:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "benchmarks.sampling", "--only", library, "--draws", str(draws)]
            output = subprocess.check_output(command, env=os.environ | {"GRADKILN_CACHE": cache}, text=True)
        first, *later = [effective / seconds for seconds, effective in json.loads(output)]
        rates[library] = {"first": first, "later": float(np.median(later))}
    return [
        {
            "draws a chain": f"{draws:,}",
            "call": call,
            **{f"{library}, effective samples a second": f"{own[call]:,.0f}" for library, own in rates.items()},
            "ratio": f"{rates['gradkiln'][call] / rates['NumPyro'][call]:.1f}×",
        }
        for call in ("first", "later")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, nargs="+", default=[1000, 100_000], help="the draws that a chain keeps")
    parser.add_argument("--only", choices=LIBRARIES, help="time one library in this process, and print JSON")
    options = parser.parse_args()
    if options.only:
        warnings.simplefilter("ignore")  # Both find a few divergences in a long run.
        print(json.dumps(measure(options.only, options.draws[0])))
    else:
        print(report.table("NUTS on eight schools.", [row for draws in options.draws for row in rows_for(draws)]))


if __name__ == "__main__":
    main()
