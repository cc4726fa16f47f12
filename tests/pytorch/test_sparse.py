"""Embeddings with sparse gradients, and the optimisers that take those."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytorch_support import assert_close, both_ways
from torch import nn, optim

import gradkiln as gk

pytestmark = pytest.mark.usefixtures("on_numpy")

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1),
    "SGD upwards": partial(optim.SGD, lr=0.1, maximize=True),
    "SparseAdam": partial(optim.SparseAdam, lr=0.1),
    "Adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1),
}


def step_of(table, optimizer, loss_of=lambda table, words: table(words).sin().sum()):
    def step(words):
        optimizer.zero_grad()
        loss = loss_of(table, words)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def training(make_table, make_optimizer, *loss_of, batch=lambda number: torch.randint(12, (3, 3))):
    def program(stage):
        table = make_table()
        optimizer = make_optimizer(table.parameters())
        step, found = stage(step_of(table, optimizer, *loss_of)), []
        for number in range(8):
            found += [step(batch(number)), table.weight.grad.is_sparse, table.weight.grad.to_dense()]
            optimizer.param_groups[0]["lr"] *= 0.9
        return found, table.weight, optimizer.state_dict()["state"]

    return program


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name, padding):
    both_ways(training(lambda: nn.Embedding(12, 4, padding, sparse=True), OPTIMIZERS[name]), traces=3)


def test_a_batch_of_padding_alone_moves_nothing():
    def batch(number):
        return torch.randint(12, (5,)) * (number % 3 != 2)

    both_ways(training(lambda: nn.Embedding(12, 4, 0, sparse=True), optim.SparseAdam, batch=batch), traces=4)


def test_a_table_that_is_looked_up_twice():
    def loss_of(table, words):
        (table(words[0]) ** 2).sum().backward()
        return (table(words[1]) * table(words[2])).sum()

    both_ways(training(lambda: nn.Embedding(12, 4, sparse=True), OPTIMIZERS["SparseAdam"], loss_of), traces=3)


def test_a_table_that_is_also_a_matrix():
    def loss_of(table, words):
        return (table(words) @ table.weight.T).sin().mean()

    both_ways(training(lambda: nn.Embedding(12, 4, sparse=True), OPTIMIZERS["SGD"], loss_of), traces=3)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags(mode):
    both_ways(training(lambda: nn.EmbeddingBag(12, 4, mode=mode, sparse=True), OPTIMIZERS["SparseAdam"]), traces=3)


def test_batches_of_other_sizes():
    def batch(number):
        return torch.randint(12, (2 + number % 4,))

    both_ways(training(lambda: nn.Embedding(12, 4, sparse=True), OPTIMIZERS["SGD"], batch=batch), is_quick=False)


@pytest.mark.parametrize("keep", [lambda own: own, torch.detach, torch.Tensor._values, torch.Tensor._indices])
def test_a_gradient_that_is_kept_does_not_change(keep):
    def program(stage):
        table = nn.Embedding(12, 4, sparse=True)
        step, kept = stage(step_of(table, optim.SGD(table.parameters()))), []
        for _ in range(4):
            step(torch.randint(12, (5,)))
            kept.append(keep(table.weight.grad))
        return [own.to_dense() for own in kept]

    both_ways(program, traces=2)


@pytest.mark.parametrize("change", [torch.Tensor.zero_, lambda own: own.add_(own.clone()), lambda own: own.mul_(2)])
def test_a_gradient_may_be_changed_between_calls(change):
    def program(stage):
        table = nn.Embedding(12, 4, sparse=True)
        step, found = stage(step_of(table, optim.SGD(table.parameters()))), []
        for _ in range(4):
            step(torch.randint(12, (5,)))
            found.append(table.weight.grad.to_dense())
            change(table.weight.grad)
        return found

    both_ways(program, traces=2)


def test_the_count_of_steps_stays_pythons():
    def program(stage):
        table = nn.Embedding(12, 4, sparse=True)
        optimizer = optim.SparseAdam(table.parameters(), lr=0.1)
        eager = step_of(table, optimizer)
        step, state = stage(eager), optimizer.state
        for number in range(9):
            (eager if number == 4 else step)(torch.randint(12, (5,)))
            assert type(state[table.weight]["step"]) is int
            if number == 6:
                state[table.weight]["step"] = 100
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step(torch.randint(12, (5,)))
        return table.weight, optimizer.state[table.weight]

    both_ways(program, traces=4)


def test_a_step_may_read_the_count():
    def program(stage):
        table = nn.Embedding(12, 4, sparse=True)
        optimizer = optim.SparseAdam(table.parameters(), lr=0.1)
        eager = step_of(table, optimizer)
        step = stage(lambda words: eager(words) * [1, 2, 3][optimizer.state[table.weight]["step"] % 3])
        return [step(torch.randint(12, (5,))) for _ in range(6)]

    both_ways(program)


def test_coalescing():
    def program(stage):
        weight = torch.randn(6, 2, requires_grad=True)

        @stage
        def rows(words):
            (gradient,) = torch.autograd.grad(F.embedding(words, weight, sparse=True).sin().sum(), weight)
            gradient = (gradient * 2).coalesce()
            return gradient.indices(), gradient.values(), gradient.to_dense()

        return [rows(torch.tensor(words)) for words in ([3, 1, 3], [2, 2, 0], [5, 4, 0])]

    both_ways(program, traces=2)


def test_a_gradient_from_an_earlier_call_is_refused():
    table = nn.Embedding(12, 4, sparse=True)
    gather = gk.jit(lambda words: table(words).sum().backward())
    gather(torch.tensor([1, 1]))
    with pytest.raises(NotImplementedError, match="zero_grad"):
        gather(torch.tensor([2, 3]))
    assert_close(table.weight.grad.to_dense()[:4, 0], torch.tensor([0.0, 2, 0, 0]))


def test_momentum_is_refused():
    table = nn.Embedding(12, 4, sparse=True)
    step = gk.jit(step_of(table, optim.SGD(table.parameters(), momentum=0.9)))
    with pytest.raises(NotImplementedError, match="sparse"):
        [step(torch.tensor([1, 2])) for _ in range(2)]


def test_a_compiled_part_has_a_sparse_gradient():
    def program(stage):
        model = nn.Sequential(nn.Embedding(12, 4, 0, sparse=True), nn.Linear(4, 2))
        optimizer = optim.SparseAdam(model[0].parameters(), lr=0.1)
        step = step_of(stage(model), optimizer)
        return [step(torch.randint(12, (2 + number // 2,))) for number in range(8)], model[0].weight, model[1].bias.grad

    both_ways(program)
