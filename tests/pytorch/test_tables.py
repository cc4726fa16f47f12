"""PyTorch's own tables through `gk.jit`: a sample here, and all of them with `make test-pytorch`.

Each sample runs with two sets of values. Many run on NumPy, which needs no compiler, and a few of each as native code.
"""

import random

import pytest
import pytorch_tables as tables
import torch
from pytorch_tables import AGREES, REFUSED, WRONG

from gradkiln.backends import selection
from gradkiln.backends.c import toolchain

LEAST_AGREEING = 450
NUMPY_SAMPLES, NATIVE_SAMPLES = 24, 2
CANNOT_AGREE = {"LBFGS", "SparseAdam"}  # One searches along a line in Python, and the other's sample calls to_sparse().


def on_numpy_alone(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "find_toolchain", lambda: None)
        patch.setattr(selection, "_warn_once", lambda: None)
        return function(*arguments)


def operator_verdict(name, dtype, most, most_native=0):
    samples = tables.operator_cases(name, dtype, most)
    verdict = on_numpy_alone(tables.verdict_on, [case for cases in samples for case in cases])
    if not most_native or verdict is None or verdict.outcome != AGREES:
        return verdict
    plain = [cases[0] for cases in samples]
    full = [case for case in plain if all(own.numel() > 1 for own in case.calls[0][:1])]
    return tables.verdict_on([tables.together(tables.chosen(full or plain, most_native))])


def on_both(verdict_on, name, most):
    verdict = on_numpy_alone(verdict_on, name, most)
    return verdict_on(name, 1) if verdict is not None and verdict.outcome == AGREES else verdict


def verdicts(names, verdict_on, *arguments):
    return {name: verdict for name in names if (verdict := verdict_on(name, *arguments)) is not None}


def some(names, count):
    return random.Random(0).sample(sorted(names), count)


@pytest.mark.parametrize(
    ("dtype", "count"), [(torch.float32, 70), (torch.int64, 30), (torch.bool, 20), (torch.complex64, 40)], ids=str
)
def test_some_operators(dtype, count):
    found = verdicts(some(tables.operators(), count), operator_verdict, dtype, 2)
    counts = tables.report("Operators", found)
    assert counts[WRONG] == 0
    assert counts[AGREES] >= 3 * counts[REFUSED]


def test_some_modules(on_numpy):
    counts = tables.report("Modules", verdicts(some(tables.modules(), 12), tables.module_verdict, 2))
    assert counts[WRONG] == 0
    assert counts[AGREES] >= 10


def test_each_optimizer_in_each_form(on_numpy):
    found = verdicts(sorted(tables.optimizers().keys() - CANNOT_AGREE), tables.optimizer_verdict, 1)
    assert tables.report("Optimisers", found) == {AGREES: len(found)}


@pytest.mark.tables
def test_all_operators():
    found = verdicts(tables.operators(), operator_verdict, torch.float32, NUMPY_SAMPLES, NATIVE_SAMPLES)
    drawing = {name: found.pop(name) for name in list(found) if not tables.is_deterministic(name)}
    counts = tables.report("Deterministic float32 operators", found)
    assert tables.report("Operators that can draw, where they do not", drawing)[WRONG] == 0
    assert counts[WRONG] == 0
    assert counts[AGREES] >= LEAST_AGREEING


@pytest.mark.tables
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.int64, torch.uint8, torch.bool, torch.complex64, torch.bfloat16], ids=str
)
def test_all_operators_in_other_types(dtype):
    # In float64 PyTorch's Bessel functions differ from SciPy's in the seventh digit, so they are no reference.
    names = [own for own in tables.operators() if dtype is not torch.float64 or not own.startswith("special.bessel_")]
    assert tables.report(f"Operators in {dtype}", verdicts(names, operator_verdict, dtype, 4))[WRONG] == 0


@pytest.mark.tables
def test_all_modules():
    found = verdicts(tables.modules(), lambda name: on_both(tables.module_verdict, name, NUMPY_SAMPLES))
    assert tables.report("Modules", found)[WRONG] == 0


@pytest.mark.tables
def test_all_optimizers():
    found = verdicts(tables.optimizers(), lambda name: on_both(tables.optimizer_verdict, name, NUMPY_SAMPLES))
    assert tables.report("Optimisers", found)[WRONG] == 0
    assert {name for name, verdict in found.items() if verdict.outcome != AGREES} == CANNOT_AGREE
