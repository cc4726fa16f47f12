"""Each form of kernel and of launch, at sizes that take several blocks, with blocks and threads run in either order."""

import numpy as np
import pytest
from integer_layers import every_layer, examples

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim
from gradkiln.backends.cuda import executable, nvrtc, plan, products
from gradkiln.compiler.rewrites import blocked_linalg


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def agree(function, *arrays, tolerance=1e-11):
    """The compiled function, after comparing two of its calls on the device with an eager one on the CPU."""
    compiled = gk.jit(function)
    for scale in (1, 2):
        scaled = [array * scale if array.dtype.kind == "f" else array for array in arrays]
        found = compiled(*[gk.tensor(array, device="cuda") for array in scaled])
        for ours, theirs in zip(found, function(*map(gk.tensor, scaled)), strict=True):
            assert (ours.device, ours.dtype) == ("cuda", theirs.dtype)
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), tolerance, tolerance)
    return compiled


def reductions(x, whole):
    broken = gk.where(whole == 77, gk.nan, x)
    return [
        *[x.sum(axis=axis) for axis in (0, 1, 2, (0, 2), (1, 2), None)],
        *[broken.max(axis=axis) for axis in (0, 2, None)],
        *(whole.sum(), whole.min(axis=1), (whole > 995).any(axis=2), x.argmax(axis=2), gk.logsumexp(x, axis=2)),
    ]


def test_reductions(either_order):
    agree(reductions, normal(7, 37, 70), np.random.default_rng(0).integers(1000, size=(7, 37, 70)))


def test_blocks_stride_over_a_grid_that_is_too_small(monkeypatch):
    monkeypatch.setattr(plan, "MOST_BLOCKS", 2)
    agree(lambda x: [gk.tanh(x), x.sum(axis=0), x.max(axis=1), x @ x.T], normal(70, 90))


def test_long_sums_stay_accurate():
    total = gk.jit(lambda x: x.sum(axis=0))(gk.tensor(np.full((200_000, 2), 0.1, np.float32), device="cuda"))
    np.testing.assert_allclose(total.numpy(), 20_000, 1e-6)


def every_product(a, b, c, stack):
    return [gk.tanh(a @ b + 1), a @ c.T, a.T @ a, b.T @ a.T, a[::-1] @ b, stack @ stack.mT, stack @ b]


PRODUCT_OPERANDS = normal(70, 35), normal(35, 67), normal(19, 35), normal(3, 18, 35)


@pytest.mark.parametrize("enough", [1, 128], ids=["large tiles", "small tiles"])
def test_products(either_order, enough, monkeypatch):
    monkeypatch.setattr(products, "_ENOUGH_TILES", enough)
    agree(every_product, *PRODUCT_OPERANDS)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-11)])
def test_large_products_go_to_cublas(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(products, "LARGE_PRODUCT", 1)
    compiled = agree(every_product, *[array.astype(dtype) for array in PRODUCT_OPERANDS], tolerance=tolerance)
    calls = [statement for statement in compiled.program().statements if isinstance(statement, products.Gemm)]
    assert len(calls) == 6  # All but the one with a negative stride.
    assert {matrix.transposed for call in calls for matrix in call.matrices} == {False, True}
    assert "gemm:" in str(compiled.program())


def colliding(table, rows, images):
    written = gk.copy(table)
    written[rows] = gk.arange(len(rows) * 300.0, dtype=gk.float64).reshape(-1, 300)
    picked = gk.grad(lambda t: gk.sum(gk.take_along_axis(t.T, rows[None] + gk.arange(300)[:, None] % 2, axis=1) ** 2))
    pooled = gk.grad(lambda x: gk.sum(F.max_pool2d(x, 3, stride=2) ** 2) + gk.sum(F.avg_pool2d(x, 2, stride=1) ** 2))
    return [written, gk.grad(lambda t: gk.sum(t[rows] ** 2))(table), picked(table), pooled(images)]


def test_writes_that_collide_keep_their_order(either_order):
    agree(colliding, normal(6, 300), np.array([4, 0, 4, 2, 0, 4, 1]), normal(9, 31, 7, 7))


def steered(x, matrix):
    def advance(state, row):
        state = gk.cond(row.sum() > 0, lambda s: gk.tanh(s @ matrix), lambda s: s * 0.5 + row, state)
        return state, state.sum(axis=0)

    def loss(x):
        return gk.sum(gk.scan(advance, x, matrix[:5])[1] ** 2)

    count, grown = gk.while_loop(lambda c: gk.abs(c[1]).max() < 40, lambda c: (c[0] + 1, c[1] * 2), (0, x))
    return [gk.grad(loss)(x), count, grown, gk.sort(x, axis=1), gk.cumulative_sum(x, axis=1)]


@pytest.mark.parametrize("rows", [3, 300], ids=["in one block", "on the host"])
def test_loops_and_branches(either_order, rows):
    agree(steered, normal(rows, 9), normal(9, 9))


def recurrence(x, sequence):
    return gk.scan(lambda state, row: (gk.tanh(state + row), state.sum()), x, sequence)


def test_every_form_builds_for_real_devices(check_with_nvrtc, monkeypatch):
    monkeypatch.setattr(products, "_ENOUGH_TILES", 1)
    agree(lambda x, matrix: [*steered(x[:3], matrix), x @ x.T, x[x.argmax(axis=1)]], normal(130, 9), normal(9, 9))
    check_with_nvrtc()


def test_a_loop_too_long_for_a_graph_is_launched_step_by_step(monkeypatch):
    monkeypatch.setattr(executable, "LAUNCHES_PER_GRAPH", 3)
    agree(recurrence, normal(2000), normal(5, 2000))


def test_a_step_is_one_graph_and_does_not_wait(counts):
    compiled = agree(recurrence, normal(2000), normal(5, 2000))
    arguments = gk.tensor(normal(2000), device="cuda"), gk.tensor(normal(5, 2000), device="cuda")
    counts.clear()
    compiled(*arguments)
    assert counts == {"graphs": 1}


@pytest.mark.parametrize(
    ("barrier", "error"), [("", AssertionError), ("if (threadIdx.x) __syncthreads();", RuntimeError)]
)
def test_the_emulator_notices_a_missing_or_divergent_barrier(barrier, error, counts, monkeypatch):
    build = nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda source, name: build(source.replace("__syncthreads();", barrier), name))
    with pytest.raises(error, match=r"Not equal|same barrier"):
        agree(lambda a, b: [a @ b], *PRODUCT_OPERANDS[:2])


def test_host_calls():
    def function(x):
        return [gk.linalg.eigvalsh(x @ x.T), gk.linalg.solve(x, x + 1)]

    agree(function, normal(5, 5), tolerance=1e-9)


def test_an_lu_in_panels(monkeypatch):
    monkeypatch.setattr(blocked_linalg, "_LU_BLOCKS", 1)
    agree(lambda x: [gk.linalg.solve(x, x[0] + 1)], normal(70, 70), tolerance=1e-9)


def test_arithmetic_is_as_written():
    compiled = gk.jit(lambda a, b, tiny: (a * b - b * a, a * b - (a * b + tiny) * 1, tiny * 0.5))
    found = compiled(*[gk.tensor(value, device="cuda") for value in (0.1, 0.7, 1e-40)])
    assert [tensor.item() for tensor in found] == [0, 0, np.float32(1e-40) * np.float32(0.5)]


def test_random_numbers_are_those_of_the_cpu():
    def draw(x):
        return F.dropout(x, 0.3), gk.random.integers(0, 1000, 1500)

    streams = []
    for function, device in ((gk.jit(draw), "cuda"), (draw, "cuda"), (draw, "cpu")):
        gk.random.seed(5)
        drawn = [part.numpy() for _ in range(3) for part in function(gk.ones(1500, device=device))]
        after = gk.random.uniform(size=1500)
        assert after.device == "cpu"
        streams.append([*drawn, after.numpy()])
    np.testing.assert_array_equal(streams[0], streams[2])
    np.testing.assert_array_equal(streams[1], streams[2])


@pytest.mark.parametrize("count", [4, 1500], ids=["in one block", "in several"])
def test_a_bad_index_raises_and_changes_nothing(either_order, count):
    model = nn.Embedding(10, 3, device="cuda")
    optimiser = optim.Adam(model.parameters())

    @gk.jit
    def step(rows, labels):
        optimiser.zero_grad()
        F.cross_entropy(F.dropout(model(rows)), labels).backward()
        optimiser.step()

    def snapshot():
        tensors = [model.weight, model.weight.grad, *optimiser.state[model.weight].values()]
        return [tensor.numpy() for tensor in tensors], gk.random.get_state()

    rows, labels = np.arange(count) % 10, np.arange(count) % 3
    step(rows, labels)
    before = snapshot()
    for bad, value in ((rows, 17), (labels, 5)):
        good, bad[-1] = bad[-1], value
        with pytest.raises(IndexError) as eagerly:
            F.cross_entropy(F.embedding(rows, gk.zeros((10, 3))), labels)
        with pytest.raises(IndexError) as compiled:
            step(rows, labels)
        assert str(compiled.value) == str(eagerly.value)
        bad[-1] = good
        np.testing.assert_equal(snapshot(), before)
    step(rows, labels)
    assert optimiser.state[model.weight]["step"].item() == 2


@pytest.mark.parametrize("width", [2, 2000], ids=["in one block", "on the host"])
def test_a_failure_ends_an_endless_loop(width):
    def walk(table):
        return gk.while_loop(lambda c: c[0] >= 0, lambda c: (c[0] + 1, c[1] + table[c[0]]), (0, table[0]))

    with pytest.raises(IndexError, match="index 3 is out of range"):
        gk.jit(walk)(gk.ones((3, width), device="cuda"))


def test_integer_layers(check_with_nvrtc):
    agree(every_layer, *examples())
    check_with_nvrtc(architectures=["sm_90"])
