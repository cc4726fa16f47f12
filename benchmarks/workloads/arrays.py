"""Sizes and data of the float64 programs in `programs/arrays.py`, and of the write to one row of a cache."""

import numpy as np

from benchmarks.workloads.workload import Generator, Made, Sizes, Workload


def _orbits(random: Generator, sizes: Sizes) -> Made:
    return {}, (random.uniform(0, 2 * np.pi, sizes["starts"]), random.uniform(0, 0.95, sizes["starts"]))


def _small_matrices(random: Generator, sizes: Sizes) -> Made:
    return {}, tuple(random.standard_normal((2, sizes["matrices"], sizes["side"], sizes["side"])))


def _tracking(random: Generator, sizes: Sizes) -> Made:
    states, sensors = sizes["states"], sizes["sensors"]
    motion = 0.95 * np.linalg.qr(random.standard_normal((states, states)))[0]
    sensing, readings = random.standard_normal((sensors, states)), random.standard_normal((sizes["steps"], sensors))
    return {}, (motion, sensing, 0.3 * np.eye(states), 0.5 * np.eye(sensors), readings)


def _system(random: Generator, sizes: Sizes) -> Made:
    return {}, (random.standard_normal((sizes["rows"], sizes["rows"])), random.standard_normal(sizes["rows"]))


def _wave(random: Generator, sizes: Sizes) -> Made:
    return {}, (np.sin(np.linspace(0, 2 * np.pi, sizes["points"], endpoint=False)),)


def _cache(random: Generator, sizes: Sizes) -> Made:
    return {"cache": random.standard_normal((sizes["rows"], sizes["width"]))}, (random.standard_normal(sizes["width"]),)


WORKLOADS = {
    "newton": Workload(_orbits, {"starts": 50_000}, {"starts": 49_999}),
    "eigh": Workload(_small_matrices, {"matrices": 5000, "side": 4}, {"matrices": 4999, "side": 5}),
    "kalman": Workload(
        _tracking, {"states": 4, "sensors": 2, "steps": 1000}, {"states": 5, "sensors": 3, "steps": 997}
    ),
    "solve": Workload(_system, {"rows": 1200}, {"rows": 1201}, lambda sizes: sizes["rows"] ** 3 // 3),
    "burgers": Workload(_wave, {"points": 2048}, {"points": 2025}),
    "cache": Workload(_cache, {"rows": 4096, "width": 256}, {"rows": 4099, "width": 251}),
}
