"""A long loop's products prefetch the next step's rows, which changes no result."""

import numpy as np
import pytest
from export_support import SANITIZED, STRICT, run, run_self_test

import gradkiln as gk
from gradkiln.compiler import fetching
from gradkiln.compiler.program import Loop, Product, walk


def recurrence(weight, drives, reverse=False):
    def step(state, drive):
        state = gk.tanh(state @ weight + drive)
        return state, state

    return gk.scan(step, gk.zeros_like(drives[0]), drives, reverse=reverse)[1]


def operands(steps, rows, width):
    generator = np.random.default_rng(width)
    weight = generator.normal(size=(width, width)) / (2 * width**0.5)
    return weight.astype(np.float32), generator.normal(size=(steps, rows, width)).astype(np.float32)


def fetchers(program):
    loops = [statement for statement in walk(program.statements) if isinstance(statement, Loop)]
    return [(loop, part) for loop in loops for part in loop.body if isinstance(part, Product) and part.errands]


@pytest.fixture
def one_thread():
    before = gk.get_num_threads()
    gk.set_num_threads(1)
    yield
    gk.set_num_threads(before)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rows, width", [(4, 128), (7, 75), (5, 300)])
def test_a_long_loop_fetches_all_of_the_next_step(rows, width, reverse, one_thread):
    weight, drives = operands(600, rows, width)
    function = gk.jit(lambda weight, drives: recurrence(weight, drives, reverse))
    state, expected = np.zeros((rows, width)), np.empty(drives.shape)
    for step in range(600)[:: -1 if reverse else 1]:
        expected[step] = state = np.tanh(state @ weight + drives[step])
    np.testing.assert_allclose(function(weight, drives).numpy(), expected, atol=1e-5)

    ((_, product),) = fetchers(function.program())
    starts = [start.offset for start in product.errands.starts if start.buffer.slot == 1]
    fetched = {start + element for start in starts for element in range(product.errands.size // 4)}
    second = 598 if reverse else 1
    assert fetched >= set(range(second * rows * width, (second + 1) * rows * width))


def test_a_loop_that_fits_the_cache_fetches_nothing():
    assert not fetchers(gk.jit(recurrence).program(*operands(20, 8, 64)))


def test_fetching_past_the_last_step_is_defined_in_c_and_cpp(tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "_CACHED_BYTES", 0)
    gradient = gk.grad(lambda weight, drives: gk.sum(recurrence(weight, drives) ** 2), argnums=(0, 1))
    export = gk.export_c({"gradient": (gradient, *operands(4, 7, 75))}, path=tmp_path, self_test=True)
    assert "errands" in export.files[0].read_text()
    run("c++", *STRICT[1:], "-x", "c++", "-fsyntax-only", export.files[0])
    run_self_test(export, "gcc", SANITIZED)
