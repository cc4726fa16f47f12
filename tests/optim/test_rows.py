"""Gradients of tables as rows, against PyTorch's sparse ones."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from schedules import statements

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.compiler.ir.statements import Kernel

torch = pytest.importorskip("torch")
TABLE = np.random.default_rng(0).normal(size=(300, 3))
BATCHES = np.random.default_rng(1).integers(9, size=(5, 2, 6)) * 30


def loss_of(table, batch):
    """Some rows repeat, and some that are looked up get a gradient of zero."""
    return (table(batch[0]) * table(batch[1])).sum(1).clip(0, None).sum()


def made(kind, **settings):
    ours = nn.Embedding.from_pretrained(gk.tensor(TABLE), freeze=False)
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False, sparse=True)
    pairs = (ours, optim), (theirs, torch.optim)
    return [(table, getattr(module, kind)(table.parameters(), lr=0.1, **settings)) for table, module in pairs]


def step(table, optimizer, batch, *, updates=True):
    optimizer.zero_grad()
    loss_of(table, batch).backward()
    if updates:
        optimizer.step()


@pytest.mark.parametrize(("kind", "settings"), [("SGD", {}), ("SGD", {"maximize": True}), ("SparseAdam", {})])
@pytest.mark.parametrize("updates_inside", [True, False])
def test_steps_and_gradients(kind, settings, updates_inside, staged):
    (ours, optimizer), theirs = made(kind, **settings)
    run, kept = staged(lambda batch: step(ours, optimizer, batch, updates=updates_inside)), []
    for number, batch in enumerate([*BATCHES, *BATCHES]):
        run(gk.asarray(batch))
        updates_inside or optimizer.step()
        step(*theirs, torch.tensor(batch))
        if number % 4 == 3:  # These are first looked at after later steps.
            kept.append((ours.weight.grad, theirs[0].weight.grad.to_dense()))
    for found, expected in [*kept, (ours.weight.detach(), theirs[0].weight.detach())]:
        assert_allclose(found, expected, rtol=1e-10, atol=1e-12)


def test_another_compiled_function_reads_and_adds_to_the_gradient():
    (ours, optimizer), theirs = made("SGD")
    first = gk.jit(lambda batch: step(ours, optimizer, batch, updates=False))
    more, update = gk.jit(lambda batch: loss_of(ours, batch).backward()), gk.jit(optimizer.step)
    for number, batch in enumerate([*BATCHES, *BATCHES]):
        first(gk.asarray(batch))
        step(*theirs, torch.tensor(batch), updates=False)
        if number == 7:
            more(gk.asarray(BATCHES[0]))
            loss_of(theirs[0], torch.tensor(BATCHES[0])).backward()
        update()
        theirs[1].step()
    assert_allclose(ours.weight.detach(), theirs[0].weight.detach(), rtol=1e-10)


def test_a_gradient_that_is_written_to_is_dense(staged):
    def halved(table, optimizer, batch):
        step(table, optimizer, batch, updates=False)
        table.weight.grad[1] = 2
        optimizer.step()

    ours, batch = made("SGD")[0], gk.asarray(BATCHES[0])
    staged(halved)(*ours, batch)
    assert_allclose(ours[0].weight.detach()[1], TABLE[1] - 0.2)
    with pytest.raises(RuntimeError, match=r"SparseAdam.*is dense"):
        staged(halved)(*made("SparseAdam")[0], batch)


def test_it_is_an_ordinary_tensor():
    table = gk.tensor(TABLE, requires_grad=True)
    for _ in range(2):
        table[gk.asarray([2, -1, 2])].sum().backward()
    expected = np.zeros_like(TABLE)
    expected[[2, -1]] = [[4], [2]]
    for found in (
        table.grad,
        copy.deepcopy(table.grad),
        pickle.loads(pickle.dumps(table.grad)),
        gk.jit(abs)(table.grad),
    ):
        assert_array_equal(found, expected)
    assert repr(table.grad) == repr(gk.tensor(expected))


def test_run_time_sizes(poisoned):
    (ours, optimizer), theirs = made("SparseAdam")
    run = gk.jit(lambda batch: step(ours, optimizer, batch), dynamic_axes={"batch": {1: "n"}}, max_sizes={"n": 8})
    for batch, count in zip(BATCHES + 1, [5, 2, 6, 3]):
        run(gk.asarray(batch[:, :count]))
        step(*theirs, torch.tensor(batch[:, :count]))
    assert_allclose(ours.weight.detach(), theirs[0].weight.detach(), rtol=1e-10)


@pytest.mark.parametrize("kind", ["SGD", "SparseAdam"])
def test_no_kernel_visits_the_whole_table(kind):
    ours = made(kind)[0]
    run = gk.jit(lambda batch: step(*ours, batch))
    assert max(kernel.points for kernel in statements(run.program(gk.asarray(BATCHES[0])), Kernel)) < len(TABLE)
