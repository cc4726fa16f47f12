import dataclasses
import os
import signal
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends import selection
from gradkiln.backends.c import runtime, toolchain
from gradkiln.backends.c.executable import NativeExecutable
from gradkiln.backends.c.toolchain import Toolchain
from gradkiln.compiler import pipeline
from gradkiln.compiler.target import Target
from gradkiln.compiler.tuning import Tuning
from gradkiln.core.dtypes import highest, is_differentiable
from gradkiln.staging import padding
from gradkiln.staging.stand_ins.inputs import elements
from gradkiln.staging.tracer import Tracer

# Tests never touch the user's cache; workers of one run inherit the folder and share what is built.
if "GRADKILN_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="gradkiln-tests-")
    os.environ["GRADKILN_TEST_CACHE"] = _cache.name
os.environ["GRADKILN_CACHE"] = os.environ["GRADKILN_TEST_CACHE"]
pipeline.verifies_each_pass = True
gk.random.seed(0)  # For what is drawn while tests are collected.


@pytest.fixture(scope="session")
def reference_data():
    """The folder of outside data sets: $GRADKILN_REFERENCE_DATA, or shared/data beside the checkout."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("GRADKILN_REFERENCE_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no reference data in {folder}; set GRADKILN_REFERENCE_DATA")
    return folder


@pytest.fixture(autouse=True)
def seeded():
    """A test's random weights do not depend on chance, or on the tests that its process ran before."""
    gk.random.seed(0)


@pytest.fixture(params=["eager", "compiled"])
def staged(request):
    """Wraps a function, so that one test runs it as it is and under `jit`."""
    return gk.jit if request.param == "compiled" else lambda function: function


@pytest.fixture
def threads(monkeypatch):
    """`gk.set_num_threads`, for the rest of the test. Until it is called, the count is the default."""
    monkeypatch.setattr(runtime, "_threads", None)
    return gk.set_num_threads


@pytest.fixture(params=[Target(16, 16), Target(32, 16), Target(64, 32)], ids=lambda target: target.vector_bytes)
def vector_target(request, monkeypatch):
    """Each width of vector in turn, whichever this processor has. `jit` compiles for it."""
    monkeypatch.setattr(Toolchain, "target", lambda self, threads: dataclasses.replace(request.param, threads=threads))
    return request.param


@pytest.fixture
def tune(monkeypatch):
    """A function that changes fields of the compiler's tuning for the rest of the test."""

    def change(**fields):
        target, tuning = Toolchain.target, Tuning(**fields)
        monkeypatch.setattr(Toolchain, "target", lambda *given: dataclasses.replace(target(*given), tuning=tuning))

    return change


@pytest.fixture(autouse=True)
def arrays_reach_compiled_code(request, monkeypatch):
    """An array that a trace pins is computed by NumPy, and a test would compare NumPy with itself."""

    def refusing(self, function):
        trace = run(self, function)
        if any(formula.function is elements for formula in trace.conditions):
            pytest.fail("a trace needed the values of a NumPy argument; pass tensors")
        return trace

    run = Tracer.run
    if request.path.parent.name != "staging" and request.path.name != "test_docs.py":
        monkeypatch.setattr(Tracer, "run", refusing)


@pytest.fixture
def with_dynamo(monkeypatch):
    """`torch.compile` switches off the checks of PyTorch's distributions for good, and other tests need them."""
    distribution = pytest.importorskip("torch").distributions.Distribution
    monkeypatch.setattr(distribution, "_validate_args", distribution._validate_args)


@pytest.fixture
def on_numpy(monkeypatch):
    """Compiled functions run on NumPy. What they do with state is the same, and no compiler is waited for."""
    monkeypatch.setattr(toolchain, "find_toolchain", lambda: None)
    monkeypatch.setattr(selection, "_warn_once", lambda: None)


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A job that a shell starts in the background ignores Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def poisoned(monkeypatch):
    """Before each call with run-time sizes, padding and temporaries get NaN or wild integers."""
    enter, reserve, arenas = padding.Padding.enter, NativeExecutable.reserve, weakref.WeakSet()

    def poisoning(self, *arrays):
        for array in self.inputs.values():
            array[...] = np.nan if is_differentiable(array.dtype) else highest(array.dtype)
        for executable in [own for own in arenas if own.arena is not None]:
            executable.arena[...] = 0xFF
        return enter(self, *arrays)

    monkeypatch.setattr(padding.Padding, "enter", poisoning)
    monkeypatch.setattr(NativeExecutable, "reserve", lambda self: (arenas.add(self), reserve(self)))
