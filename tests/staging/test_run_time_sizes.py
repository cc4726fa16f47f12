"""One compilation for all sizes up to a bound. The padding holds NaN or wild integers throughout."""

import math
import os

import numpy as np
import pytest
from sized_programs import KEEP_THE_SHAPE, composition, with_gradient

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

pytestmark = [pytest.mark.filterwarnings("error:jit"), pytest.mark.usefixtures("poisoned")]

FIRST, LAST = map(int, os.environ.get("GRADKILN_RANDOM_SIZES", "0:50").split(":"))
PER_TEST, NATIVE_EVERY = 25, 5
AXES, MOST = {"x": {0: "batch", 1: "time"}}, {"batch": 5, "time": 12}
SHAPES = [(3, 7), (5, 12), (2, 4), (4, 9)]


def data(*shape):
    return gk.tensor(np.random.default_rng(shape).normal(size=shape))


def compare(function, shapes=SHAPES, most=MOST):
    compiled = gk.jit(function, dynamic_axes=AXES, max_sizes=most)
    for shape in shapes:
        found, expected = [(gk.random.seed(1), own(data(*shape, 4)))[1] for own in (compiled, function)]
        for one, other in zip(found, expected, strict=True):
            assert type(one) is type(other)
            np.testing.assert_allclose(np.asarray(one), np.asarray(other), 1e-8, 1e-10, strict=True)
    return compiled


@pytest.mark.parametrize("number", range(len(KEEP_THE_SHAPE)))
def test_an_operation_and_its_gradient(number):
    assert compare(with_gradient(KEEP_THE_SHAPE[number])).compile_count == 1


def check(seed):
    generator = np.random.default_rng(seed)
    batch, time = generator.choice([2, 5, 8, 33]), generator.choice([6, 12, 32, 70, 100])
    shapes = [(generator.integers(1, batch + 1), generator.integers(4, time + 1)) for _ in range(2)]
    most = {"batch": batch, "time": time}
    function = with_gradient(composition(seed))
    assert compare(function, [(batch, time), *shapes] if seed % 3 == 0 else shapes, most).compile_count == 1


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("first", range(FIRST, LAST, PER_TEST))
def test_random_compositions(first):
    for seed in range(first, min(first + PER_TEST, LAST)):
        check(seed)


@pytest.mark.parametrize("seed", range(FIRST, LAST, NATIVE_EVERY))
def test_random_compositions_in_native_code(seed, threads, tune):
    if seed // NATIVE_EVERY % 2:  # These are divided into tasks, however small they are.
        tune(worth_threads=0, worth_dividing=0, worth_region=0, worth_starting=0)
        threads(2 + seed // NATIVE_EVERY // 2 % 2)
    check(seed)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4), nn.LSTM(4, 4, batch_first=True, bidirectional=True)
        self.encoder, self.head = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.Linear(8, 9)

    def forward(self, tokens):
        return self.head(self.encoder(self.rnn(self.embed(tokens))[0]))


def test_a_training_step_on_numpy_batches():
    def losses(stage):
        gk.random.seed(0)
        model = Tagger().double()
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        @stage
        def step(x):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x[:, :-1]).reshape(-1, 9), x[:, 1:].reshape(-1))
            loss.backward()
            optimizer.step()
            return loss

        return [step(np.random.default_rng(shape).integers(9, size=shape)).item() for shape in [*SHAPES, (1, 2)]], step

    found, step = losses(gk.jit(dynamic_axes=AXES, max_sizes=MOST))
    assert found == pytest.approx(losses(lambda function: function)[0], 1e-9)
    assert (step.trace_count, step.compile_count) == (1, 1)


@pytest.mark.usefixtures("on_numpy")
class TestPython:
    def test_a_question_about_a_size_is_a_guard(self):
        def function(x):
            batch, time, _ = x.shape
            return 2 * x[:, -8:] if time > 5 else -x, time * batch, isinstance(time, int), x[:1].squeeze(), x[:, 1:]

        # One for each of three ranges of time: up to 5, up to the slice's 8, and beyond.
        assert compare(function, [*SHAPES, (5, 3), (2, 11), (3, 6)]).compile_count == 3

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: [sum(x[:, time] for time in range(x.shape[1]))],
            lambda x: [x / math.sqrt(x.shape[1]), x * (1 / x.shape[0]), 0.5 * x.shape[1], len(f"{x.shape[1]}")],
        ],
    )
    def test_a_size_that_is_taken_as_a_number(self, function):
        with pytest.warns(UserWarning, match="Python takes a size as a number at .*test_run_time_sizes.py"):
            compare(function)

    def test_an_operation_that_needs_fixed_sizes_is_named(self):
        with pytest.warns(UserWarning, match="compiled for each size.*svd at .*test_run_time_sizes.py"):
            compare(lambda x: [gk.linalg.svdvals(x)])

    def test_a_varying_number_of_matrices(self):
        def function(x):
            square = x[:, :4] @ x[:, :4].mT + gk.eye(4)
            factors = gk.linalg.eigvalsh(square), gk.linalg.svdvals(square), abs(gk.linalg.qr(square)[1])
            return *factors, gk.linalg.solve(square, x.mT), gk.linalg.cholesky(square), gk.linalg.det(square)

        assert compare(function).compile_count == 1

    def test_empty_and_odd_sizes(self):
        compare(lambda x: [x[:, 2:].sum(), x[:, :3] * 1], [(3, 7), (0, 4), (2, 2), (1, 1), (2, 3)])

    def test_an_index_is_checked_against_the_true_size(self):
        pick = gk.jit(lambda x, at: x[:, at], dynamic_axes=AXES, max_sizes=MOST)
        assert pick(data(2, 7), gk.tensor(-7)).tolist() == data(2, 7)[:, 0].tolist()
        for at in (7, -8):
            with pytest.raises(IndexError, match="size time"):
                pick(data(2, 7), gk.tensor(at))

    def test_bounds_grow_without_max_sizes(self):
        grow = gk.jit(lambda x: gk.concat([x, x.sum(keepdims=True) % 7]), dynamic_axes={"x": {0: "length"}})
        x, expected = gk.ones(1), [1]
        for _ in range(100):
            x, expected = grow(x), [*expected, sum(expected) % 7]
        assert (x.tolist(), grow.compile_count) == (expected, 4)

    def test_a_derivative_after_the_call(self):
        function = gk.jit(lambda x: (x**2).mean(), dynamic_axes=AXES, max_sizes=MOST)
        for shape in SHAPES:
            np.testing.assert_allclose(gk.grad(function)(data(*shape)), 2 * data(*shape) / math.prod(shape))

    def test_mistakes(self):
        add = gk.jit(lambda x, y: x + y, dynamic_axes={"x": {0: "n"}, "y": {0: "n"}}, max_sizes={"n": 4})
        add(data(2), data(2))
        for x, y, message in ((5, 5, "above 4"), (2, 3, "is 2 in 'x' but 3 in 'y'")):
            with pytest.raises(ValueError, match=message):
                add(data(x), data(y))
        with pytest.raises(ValueError, match=r"has \['z'\]"):
            gk.jit(lambda x: x, dynamic_axes={"z": {0: "n"}})(data(2))
        with pytest.raises(ValueError, match="max_sizes"):
            gk.jit(abs, dynamic_axes={"x": {0: "n"}}, max_sizes={"m": 4})
        with pytest.raises(TypeError, match="name each axis"):
            gk.jit(abs, dynamic_axes={"x": [0]})
