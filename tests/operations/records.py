"""One record per operation, from which `test_operations.py` derives every generic test.

Each `records_*.py` file in this folder has a list named `RECORDS`.
"""

import importlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass
class Call:
    """Arguments for one call. Positional NumPy arrays are the operands: they become tensors, and float ones are
    differentiated. Everything else, and every keyword, is passed as it is."""

    arguments: tuple
    keywords: dict


def call(*arguments, **keywords):
    return Call(arguments, keywords)


@dataclass
class Bad:
    """A call that must raise `error`, with a message that the regular expression `message` finds."""

    call: Call
    error: type
    message: str


@dataclass
class Record:
    name: str
    function: Callable  # Ours. It may return a tensor, or a tuple or list of them.
    reference: Callable  # NumPy's or SciPy's, called with the same arguments.
    samples: list[Call]  # Small, float64 where float, and away from kinks: derivatives are checked here.
    bad: list[Bad] = field(default_factory=list)
    edges: list[Call] = field(default_factory=list)  # Checked for values only: NaN, ties, float32, wrapping.
    traceable: bool = True  # False where the result's size depends on the data: no vmap and no jit.
    tolerance: float = 1e-12  # Relative, for float64 values.


def uniform(*shape, low=-2.0, high=2.0, seed=0):
    """Float64 values that depend on the arguments alone."""
    generator = np.random.default_rng([seed, zlib.crc32(repr((shape, low, high)).encode())])
    return np.asarray(generator.uniform(low, high, shape))


def all_records():
    files = sorted(Path(__file__).parent.glob("records_*.py"))
    return [record for file in files for record in importlib.import_module(f"operations.{file.stem}").RECORDS]
