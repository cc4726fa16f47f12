"""The large matrix product, by NumPy's BLAS."""

import numpy as np

from benchmarks.step import Step
from benchmarks.workloads import Arrays, Sizes


def build(name: str, sizes: Sizes, weights: Arrays, data: tuple[np.ndarray, ...], mode: str = "eager") -> Step:
    """The one workload that needs no derivative."""
    return Step({"product": np.matmul}[name], data, np.asarray)
