"""Native code under threads, failures and large sizes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def dense():
    return nn.Sequential(nn.Linear(300, 256), nn.Tanh(), nn.Dropout(0.1), nn.Linear(256, 10)), random(100, 300)


def small():
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)), random(48, 32)


def ragged():
    return nn.Sequential(nn.Linear(37, 150), nn.Tanh(), nn.Linear(150, 50), nn.Linear(50, 10)), random(251, 37)


def convolutional():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 121, 10)
    return nn.Sequential(*layers), random(33, 3, 24, 24)


def recurrent():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(50, 48), nn.LSTM(48, 96, batch_first=True)

        def forward(self, tokens):
            return self.lstm(self.embedding(tokens))[0].mean(axis=1)

    return Reader(), np.random.default_rng(0).integers(50, size=(37, 20))


def attention():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(31 * 64, 10)), random(13, 31, 64)


def trained(make):
    gk.random.seed(0)
    model, x = make()
    optimizer = optim.Adam(model.parameters())

    @gk.jit
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(x, np.arange(len(x)) % 10) for _ in range(3)]
    return step, [*losses, *model.state_dict().values(), *(own.grad for own in model.parameters())]


def reduced(_):
    @gk.jit
    def function(x, index):
        totals = gk.zeros((7, x.shape[1])).at[index].add(x)
        return x.sum(), x.sum(axis=0), gk.exp(x).mean(axis=1), x.var(), x[:, :3].T @ x[:, :5], totals, x.argmax(axis=0)

    return function, function(random(5003, 131), np.arange(5003) % 7)


def with_joined_axes(_):
    """Its last sum has axes that tasks take apart while they look for the best one."""

    @gk.jit
    def function(row, rows, weight):
        means = (rows * gk.tanh(row) + 1).mean(axis=(2, 3), keepdims=True)
        return [(gk.einsum("ijkl,zj->izkl", means, weight) * gk.tanh(row) + 1).mean(axis=0)]

    return function, function(random(1, 2, 64, 4), random(200, 2, 64, 4), random(2, 2))


@pytest.mark.parametrize(
    ("run", "make"),
    [
        (trained, dense),
        (trained, small),
        (trained, ragged),
        (reduced, None),
        (with_joined_axes, None),
        *(pytest.param(trained, make, marks=pytest.mark.slow) for make in (convolutional, recurrent, attention)),
    ],
)
def test_the_same_bits_for_any_number_of_threads(run, make, threads):
    found = {}
    for count in (1, 2, 3, 8):
        threads(count)
        function, results = run(make)
        assert count == 1 or "parallel" in str(function.program())
        found[count] = [np.asarray(result).tobytes() for result in results]
    for count in (2, 3, 8):
        assert [first == second for first, second in zip(found[1], found[count])] == [True] * len(found[1])


def test_a_bad_index_in_a_threaded_kernel_changes_nothing(threads):
    threads(3)
    total, table = gk.zeros(400_000), np.float32([10, 20, 30])

    @gk.jit
    def gather(table, index):
        total.add_(1)
        return gk.tanh(gk.exp(table[index] / 100))

    good = np.zeros(400_000, np.int64)
    assert "parallel" in str(gather.program(table, good))
    for place, value in ((0, 3), (-1, -4), (200_000, 2**62), (slice(None), -(2**63))):
        bad = good.copy()
        bad[place] = value
        gather(table, good), gather(table, good)
        with pytest.raises(IndexError, match=f"index {value} is out of range") as caught:
            gather(table, bad)
        assert "test_native.py" in caught.value.__notes__[0]
    assert set(total.tolist()) == {8}


def test_a_late_failure_leaves_earlier_updates_unmade():
    model = nn.Linear(3, 2)
    optimizer = optim.Adam(model.parameters())

    @gk.jit
    def two_steps(x, labels):
        for own in labels:
            optimizer.zero_grad()
            F.cross_entropy(F.dropout(model(x)), own).backward()
            optimizer.step()

    def state():
        moments = [value for own in optimizer.state_dict()["state"].values() for value in own.values()]
        return [own.tolist() for own in (*model.parameters(), model.bias.grad, *moments)]

    two_steps(random(2, 3), np.array([[0, 1], [1, 0]]))
    before = state()
    gk.random.seed(4)
    with pytest.raises(IndexError, match="label 2"):
        two_steps(random(2, 3), np.array([[0, 1], [1, 2]]))
    assert state() == before
    assert gk.random.uniform().item() == gk.random.Generator(4).uniform().item()


@pytest.mark.parametrize("size", [3, 20_000])
def test_results_are_separate_and_arguments_may_lie_anyhow(size):
    compiled, x = gk.jit(lambda x: 10 * x), np.arange(2.0 * size)
    unaligned = np.ndarray(size, float, bytearray(8 * size + 1), 1)
    unaligned[:] = 5
    given = [x[:size], x[size:], x[::2], x[::-2], np.broadcast_to(7.0, size), unaligned, x[:size].astype(">f8")]
    given += [gk.tensor(x)[::2], gk.tensor(x)[1::2], x[:size]]
    for result, argument in zip([compiled(own) for own in given], given):
        np.testing.assert_array_equal(result, 10 * np.asarray(argument))
    assert compiled.compile_count == 1
    tiny = float("1e-300")
    assert tiny * 1e-10 > 0  # No flush-to-zero mode is left behind.


def test_eight_python_threads_on_two_functions_that_share_state(threads):
    threads(2)
    total, weight = gk.zeros(50_000, dtype=gk.float64), random(128, 128) / 10

    @gk.jit
    def add(x, amount):
        total.add_(amount)
        return gk.tanh(x @ weight)

    spread = gk.jit(lambda: total.max() - total.min())
    barrier = threading.Barrier(8)

    def work(number):
        x = random(120, 128) + number
        barrier.wait()
        for turn in range(40):
            np.testing.assert_allclose(add(x, float(number)), np.tanh(x @ weight), atol=1e-4)
            assert (spread().item() if turn % 4 else np.ptp(total.numpy())) == 0

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert set(total.tolist()) == {40 * sum(range(8))}
    assert (add.compile_count, spread.compile_count) == (1, 1)


def test_tracing_and_no_grad_belong_to_one_thread():
    model, tracing, done = nn.Linear(1, 1), threading.Event(), threading.Event()

    @gk.jit
    @gk.no_grad()
    def paused(x):
        result = model(x)
        tracing.set()
        assert done.wait(120)
        return result

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(paused, np.float32([2]))
        assert tracing.wait(120)
        try:
            model.weight.data, model.bias.data = gk.tensor([[3.0]]), gk.tensor([1.0])
            eager = model(np.float32([2]))
            compiled = gk.jit(lambda x: 10 * x)(np.ones(3))
        finally:
            done.set()
    assert (eager.item(), eager.requires_grad, result.result().item(), compiled[0].item()) == (7, True, 7, 10)


def test_a_callback_cannot_enter_its_own_function():
    def again(x):
        return compiled(np.array(x - 1)).numpy() if x > 0 else x

    compiled = gk.jit(lambda x: gk.pure_callback(again, x, x) + 1)
    assert [compiled(np.zeros(())).item() for _ in range(3)] == [1, 1, 1]
    with pytest.raises(RuntimeError, match="called the compiled function that it belongs to"):
        compiled(np.ones(()))
    assert compiled(np.zeros(())).item() == 1


def test_inspection():
    weight = gk.ones((64, 64))
    compiled, x = gk.jit(lambda x: gk.tanh(x @ weight.add_(1)) @ x), random(64, 64)
    assert "tanh" in str(compiled.graph(x))
    assert "tanh" in str(compiled.program())
    assert "gk_tanh_f32" in compiled.source()
    assert 64 * 64 * 4 <= compiled.arena_size() <= 5 * 64 * 64 * 4
    assert sum(kernel.flops for kernel in compiled.profile(x).kernels) >= 4 * 64**3
    assert (compiled.compile_count, weight[0, 0].item()) == (1, 1)


def test_an_arena_or_result_too_large_for_memory():
    calls, x = gk.zeros(()), np.ones(20_000_000, np.float32)

    def square(x):
        calls.add_(1)
        return gk.tanh(x[:, None] * x)

    with pytest.raises(MemoryError, match="GiB for its temporaries"):
        gk.jit(lambda x: gk.sort(square(x), axis=-1)[0])(x)
    with pytest.raises(MemoryError):
        gk.jit(square)(x)
    assert calls.item() == 0


@pytest.mark.slow
def test_more_than_two_to_the_31_elements(threads):
    threads(2)
    size = 2**31 + 2**16
    x = np.zeros(size, np.int8)  # Pages that are only read take no memory.
    x[[5, 2**31 + 7, -1]] = 1, 3, 2

    @gk.jit
    def look(x, index):
        rows = x.reshape(-1, 2**16)
        return x.sum(), x.argmax(), x[index], x[::-1][0], rows.max(axis=1)[-2:], rows.sum(axis=0)[:8]

    found = [own.tolist() for own in look(x, np.array([2**31 + 7, -1]))]
    assert found == [6, 2**31 + 7, [3, 2], 2, [0, 3], [0, 0, 0, 0, 0, 1, 0, 3]]
    assert gk.jit(lambda x: x + 1)(x)[[0, 2**31 + 7, -1]].tolist() == [1, 4, 3]
    for count in (1, 2):
        threads(count)
        assert gk.jit(lambda x: x.reshape(-1, 2**16)[:, 7] + 1)(x)[-2:].tolist() == [1, 4]


def test_the_profile_counts_arithmetic_names_lines_and_leaves_state_alone():
    total = gk.zeros((24, 16))

    @gk.jit
    def accumulate(left, right):
        total.add_(left @ right)

    profile = accumulate.profile(random(24, 40), random(40, 16))
    (kernel,) = profile.kernels
    assert kernel.flops == 24 * 16 * (2 * 40 + 1)
    assert kernel.source[0] == __file__
    assert "product add" in str(profile)
    assert not total.numpy().any()


def test_an_unrolled_loop_of_a_few_numbers_and_a_bad_index_in_it():
    def orbit(x, index):
        for _ in range(80):
            x = x + 0.01 * x[::-1] * (1 - x[index])
        return x

    start, compiled = np.array([0.5, 0.25]), gk.jit(orbit)
    np.testing.assert_allclose(compiled(gk.asarray(start), gk.asarray(1)), orbit(start, 1), rtol=1e-12)
    with pytest.raises(IndexError):
        compiled(gk.asarray(start), gk.asarray(2))
