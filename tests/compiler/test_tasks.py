"""Dividing a program among threads."""

import functools

import numpy as np
import pytest
from schedules import program_of, statements

import gradkiln as gk
from gradkiln import nn
from gradkiln.compiler.ir.statements import Loop, Parallel, Product


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(13, 40), nn.Linear(40, 9)

    def forward(self, x):
        return self.head(self.layer(x)[0])


MODELS = {
    "perceptron": (lambda: nn.Sequential(nn.Linear(300, 201), nn.Tanh(), nn.Linear(201, 10)), (37, 300)),
    "convolution": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 17, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(17, 8, 3), nn.Flatten()
        ),
        (22, 3, 14, 14),
    ),
    "lstm": (lambda: Recurrent(nn.LSTM), (11, 24, 13)),
    "gru": (lambda: Recurrent(nn.GRU), (11, 19, 13)),
    "attention": (lambda: nn.TransformerEncoderLayer(24, 2, 50, 0.0, batch_first=True), (12, 16, 24)),
}


@pytest.mark.parametrize("name", MODELS)
def test_dividing_a_step_into_tasks_changes_no_bit(name, threads):
    make, shape = MODELS[name]
    gk.random.seed(0)
    model, x = make(), normal(*shape)

    def gradients():
        model.zero_grad()
        gk.mean((model(gk.asarray(x)) - 1) ** 2).backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    runs = []
    for count in (2, 5):
        threads(count)
        function = gk.jit(gradients)
        runs.append([gradient.numpy() for gradient in function()])
        assert statements(function.program(), Parallel), "the step is too small to test tasks"
    for eager, first, second in zip(expected, *runs):
        np.testing.assert_allclose(first, eager.numpy(), rtol=1e-3, atol=2e-6)
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_ragged_narrow_deep_and_cache_aliasing_shapes(dtype, threads):
    threads(3)
    shapes = [
        (1, 9, 5),
        (2, 8, 3),
        (7, 17, 33),
        (13, 10, 600),
        (65, 130, 3),
        (97, 51, 290),
        (128, 512, 512),
        (5, 9, 17000),
    ]
    pairs = [(normal(rows, depth, dtype=dtype), normal(depth, columns, dtype=dtype)) for rows, columns, depth in shapes]
    flipped = [(left.T.copy(), right.T.copy()) for left, right in pairs]
    plain, transposed = gk.jit(lambda a, b: ([x @ y for x, y in a], [x.T @ y.T + 1 for x, y in b]))(pairs, flipped)
    for (left, right), first, second in zip(pairs, plain, transposed):
        exact = (
            left.astype(np.longdouble) @ right.astype(np.longdouble) if left.size < 2000 else left.astype(float) @ right
        )
        bound = 8 * np.finfo(dtype).eps * (1 + np.abs(left) @ np.abs(right))
        assert np.all(np.abs(first - exact) <= bound)
        assert np.all(np.abs(second - 1 - exact) <= bound)


def recurrence(weight, xs):
    return gk.scan(lambda h, x: (gk.tanh(h @ weight + x),) * 2, gk.zeros(xs.shape[1:]), xs)[1].sum(axis=2)


def mixture(x, centres):
    return gk.logsumexp(-((x[:, None] - centres) ** 2).sum(axis=2), axis=1)


def layers(xp, x, weight):
    return xp.tanh(xp.tanh(x @ weight.T) @ weight) @ weight.T


@pytest.mark.parametrize("steps", [16, 200])
def test_tasks_that_hold_a_loop(steps, threads):
    threads(2)
    arguments = normal(32, 32) / 8, normal(steps, 256, 32)
    np.testing.assert_allclose(gk.jit(recurrence)(*arguments), recurrence(*map(gk.tensor, arguments)), atol=1e-4)


def test_tasks_that_hold_several_reductions(threads):
    threads(2)
    x, centres = normal(4000, 6), normal(10, 6)
    expected = np.log(np.exp(-((x[:, None] - centres) ** 2).sum(axis=2, dtype=np.float64)).sum(axis=1))
    np.testing.assert_allclose(gk.jit(mixture)(x, centres).numpy(), expected, rtol=1e-5, atol=1e-5)


def test_tasks_that_share_their_threads_copy_of_an_operand(threads):
    threads(2)
    function, x, weight = gk.jit(functools.partial(layers, gk)), normal(8192, 32), normal(48, 32) / 6
    for _ in range(3):
        np.testing.assert_allclose(function(x, weight).numpy(), layers(np, x, weight), atol=1e-5)


class TestSchedule:
    def test_a_task_of_a_recurrence_counts_all_its_steps_against_the_cache(self):
        def tasks(steps):
            program = program_of(recurrence, (32, 32), (steps, 256, 32), threads=2)
            return max(region.counter.count for region in statements(program, Parallel))

        assert tasks(200) > tasks(16)

    def test_a_weights_gradient_is_summed_in_the_tasks_of_its_loop(self):
        gradient = gk.grad(lambda weight, xs: recurrence(weight, xs).sum())
        program = program_of(gradient, (32, 32), (50, 32, 32), threads=2)
        (region,) = (region for region in statements(program, Parallel) if statements(program, Loop, region))
        assert statements(program, Product, region) == statements(program, Product)

    def test_tasks_take_the_axis_that_carries_them_through_the_most_work(self):
        assert len(statements(program_of(mixture, (4000, 6), (10, 6), threads=2), Parallel)) == 1

    def test_a_thread_packs_a_small_operand_once_for_all_its_tasks(self):
        program = program_of(functools.partial(layers, gk), (8192, 32), (48, 32), threads=2)
        (region,) = statements(program, Parallel)
        assert region.counter.count > program.target.threads
        assert {access.buffer.private for copy in region.setup for access in copy.writes()} == {True}


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_a_small_batch_is_divided_along_another_axis(batch, threads):
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(2, 32), nn.Conv2d(32, 32, 3, padding=1))
    x, runs = gk.asarray(normal(batch, 16, 32, 32)), []
    for count in (1, 16):
        threads(count)
        function = gk.jit(gk.grad(lambda x: gk.sum(model(x) ** 2)))
        with gk.no_grad():
            runs.append(function(x).numpy())
    program = function.program()
    regions = [region for region in statements(program, Parallel) if statements(program, Product, region)]
    assert len(regions) >= 4 and min(region.counter.count + bool(region.rest) for region in regions) >= 8
    np.testing.assert_array_equal(*runs)


def test_an_odd_number_of_columns_is_divided(threads, vector_target):
    def normalised(weights, x):
        y = weights @ x
        return y / gk.sum(y * y, axis=0)

    arguments, runs = (gk.asarray(normal(96, 400)), gk.asarray(normal(400, 125))), []
    for count in (1, 2):
        threads(count)
        runs.append((function := gk.jit(normalised))(*arguments).numpy())
    program = function.program()
    assert any(statements(program, Product, region) for region in statements(program, Parallel))
    np.testing.assert_array_equal(*runs)
