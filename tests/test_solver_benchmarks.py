"""The libraries that the benchmarks of equations and of sampling compare solve the same problems."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def output_of(*arguments):
    """In a process of its own, since the peers change JAX's settings."""
    return subprocess.check_output([sys.executable, *arguments], cwd=Path(__file__).parents[1], text=True)


def test_diffrax_reaches_our_gradients():
    pytest.importorskip("diffrax")
    table = output_of("-m", "benchmarks.equations", "--cpu-time")  # It fails unless both reach the reference.
    assert table.count("neural ODE of width 128") == 2 and "Robertson" in table


@pytest.mark.parametrize("library", ["gradkiln", "NumPyro"])
def test_both_samplers_mix(library):
    pytest.importorskip("arviz")
    pytest.importorskip(library.lower())
    calls = json.loads(output_of("-m", "benchmarks.sampling", "--only", library, "--draws", "500"))
    assert min(effective for _, effective in calls) > 300
