"""Each pass does what it is there for, and leaves the results as NumPy or the eager run has them."""

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim
from gradkiln.compiler.program import Kernel, Loop, Parallel, Product, walk


@pytest.fixture
def threads():
    before = gk.get_num_threads()
    yield gk.set_num_threads
    gk.set_num_threads(before)


def statements(function, kind, within=None):
    blocks = function.program().statements if within is None else [within]
    return [statement for statement in walk(blocks) if isinstance(statement, kind)]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def test_a_chain_of_elementwise_operations_is_one_kernel_with_no_temporaries():
    function = gk.jit(lambda x, y: gk.tanh(x * y + 1) * gk.exp(-x))
    x, y = normal(33, 7), normal(7)
    np.testing.assert_allclose(function(x, y).numpy(), np.tanh(x * y + 1) * np.exp(-x), rtol=1e-5, atol=1e-6)
    assert len(statements(function, Kernel)) == 1
    assert function.arena_size() == 0


def test_bias_activation_and_update_are_done_as_a_product_is_stored():
    layer = nn.Linear(48, 32)
    optimiser = optim.SGD(layer.parameters(), lr=0.5)

    @gk.jit
    def step(x):
        optimiser.zero_grad()
        gk.sum(gk.tanh(layer(x))).backward()
        optimiser.step()

    x, weight, bias = normal(20, 48), layer.weight.numpy(), layer.bias.numpy()
    step(x)
    expected = weight - 0.5 * (1 - np.tanh(x @ weight.T + bias) ** 2).T @ x
    np.testing.assert_allclose(layer.weight.numpy(), expected, atol=1e-5)
    forward, backward = statements(step, Product)
    assert "tanh" in [str(expression.operation) for expression in forward.expressions]
    assert any(store.access.buffer.is_state for store in backward.stores)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_ragged_narrow_deep_and_crowded_shapes(dtype, threads):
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
        assert np.all(np.abs(first.numpy() - exact) <= bound)
        assert np.all(np.abs(second.numpy() - 1 - exact) <= bound)


def test_a_recurrence_runs_twice_and_keeps_one_product_in_each_loop(threads):
    threads(1)

    def loss(inner, outer, xs):
        return gk.sum(gk.scan(lambda h, x: (gk.tanh(h @ inner + x @ outer),) * 2, gk.zeros((8, 16)), xs)[1] ** 2)

    arguments = normal(16, 16) / 4, normal(12, 16) / 4, normal(9, 8, 12)
    function = gk.jit(gk.value_and_grad(loss, argnums=(0, 1)))
    for found, expected in zip(function(*arguments)[1], gk.grad(loss, argnums=(0, 1))(*arguments)):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)
    assert [len(statements(function, Product, loop)) for loop in statements(function, Loop)] == [1, 1]


def test_a_convolution_and_its_gradients_never_store_their_windows(threads):
    threads(1)
    images, weight = normal(4, 16, 12, 12), normal(16, 16, 3, 3) / 12
    gradient = gk.grad(lambda x, w: gk.sum(F.conv2d(x, w, padding=1) ** 2), argnums=(0, 1))
    function = gk.jit(gradient)
    for found, expected in zip(function(images, weight), gradient(images, weight)):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-3)
    assert len(statements(function, Product)) == 3
    assert function.arena_size() < 9 * images.nbytes


def test_temporaries_share_the_arena_and_checkpoints_shrink_it(threads):
    threads(1)

    def block(x, weight):
        for _ in range(6):
            x = gk.tanh(x @ weight)
        return x

    def network(stage):
        def loss(x, weight):
            for _ in range(6):
                x = stage(block)(x, weight)
            return gk.sum(x)

        return loss

    x, weight = normal(64, 16), normal(16, 16) / 4
    forward, saving, recomputing = (
        gk.jit(network(lambda f: f)),
        *(gk.jit(gk.grad(network(stage))) for stage in (lambda f: f, gk.checkpoint)),
    )
    np.testing.assert_allclose(recomputing(x, weight).numpy(), saving(x, weight).numpy(), rtol=1e-4, atol=1e-6)
    assert forward.arena_size(x, weight) < 4 * x.nbytes
    assert recomputing.arena_size() < 0.6 * saving.arena_size()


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
        assert statements(function, Parallel)
    for eager, first, second in zip(expected, *runs):
        np.testing.assert_allclose(first, eager.numpy(), rtol=1e-3, atol=2e-6)
        np.testing.assert_array_equal(first, second)


def test_the_profile_counts_arithmetic_names_lines_and_leaves_state_alone():
    total = gk.zeros((24, 16))

    @gk.jit
    def accumulate(left, right):
        total.add_(left @ right)

    profile = accumulate.profile(normal(24, 40), normal(40, 16))
    (kernel,) = profile.kernels
    assert kernel.flops == 24 * 16 * (2 * 40 + 1)
    assert kernel.source[0] == __file__
    assert "product add" in str(profile)
    assert not total.numpy().any()


def test_a_copy_that_joined_an_unused_product_is_still_a_copy():
    def in_branch(state, weights):
        return gk.cond(state[0, 0] < 100, lambda: ((state @ weights + state).T, state), lambda: (state.T, -state))[1]

    def in_loop(state, weights):
        def step(carry):
            return carry[0] + 1, carry[1][::-1] * 2, carry[1] @ weights + carry[1], carry[1]

        return gk.while_loop(lambda carry: carry[0] < 3, step, (0, state, state, state))[3]

    state, weights = normal(32, 32), normal(32, 32, seed=1)
    np.testing.assert_array_equal(gk.jit(in_branch)(state, weights), state)
    np.testing.assert_array_equal(gk.jit(in_loop)(state, weights), 4 * state)


@pytest.mark.parametrize("batch", [64, 640])
def test_a_count_of_labels_does_not_part_the_forward_from_the_backward_pass(batch, threads):
    threads(2)
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(1024, 10))
    step = gk.jit(lambda images, labels: F.cross_entropy(model(images), labels).backward())
    activation_bytes = batch * 16 * 10 * 10 * 4
    assert step.arena_size(normal(batch, 1, 12, 12), np.zeros(batch, np.int64)) < activation_bytes + (1 << 21)


def test_a_long_loop_with_nothing_left_to_do():
    function = gk.jit(lambda x: gk.fori_loop(0, 200_000, lambda i, pair: (pair[0], pair[1] * 2), (x[0, 0], x))[0])
    assert function(np.full((400, 400), 3, np.float32)).item() == 3


def test_a_loop_that_adds_up_a_product_of_constants():
    def advance(total, _):
        return total + gk.ones((4, 3)) @ gk.full((3, 4), 2.0), None

    function = gk.jit(lambda x: gk.scan(advance, x, length=5)[0])
    np.testing.assert_array_equal(function(np.ones((4, 4), np.float32)), np.full((4, 4), 31))
