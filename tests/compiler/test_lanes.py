"""Examples of a `vmap` that loop or branch, in vectors and on threads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from schedules import program_of, statements

import gradkiln as gk
from gradkiln.compiler.ir.statements import Kernel, Loop, Parallel


def collatz(start):
    def step(carry):
        number, count = carry
        return gk.cond(number % 2 == 0, lambda: number // 2, lambda: 3 * number + 1), count + 1

    return gk.while_loop(lambda carry: carry[0] != 1, step, (start, 0))[1]


def collatz_in_python(number):
    return 0 if number == 1 else 1 + collatz_in_python(3 * number + 1 if number % 2 else number // 2)


def root(a, max_steps=None):
    return gk.while_loop(lambda x: abs(x * x - a) > 1e-12 * a, lambda x: (x + a / x) / 2, a, max_steps=max_steps)


@pytest.mark.parametrize(("count", "workers"), [(3, 1), (70, 1), (5000, 7)])
def test_each_example_takes_its_own_steps(count, workers, threads):
    threads(workers)
    found = gk.jit(gk.vmap(collatz))(gk.arange(1, count + 1))
    assert_array_equal(found, [collatz_in_python(number) for number in range(1, count + 1)])


def test_derivatives_of_examples_that_end_at_different_steps():
    values = np.geomspace(1.5, 1e6, 100)
    found = gk.jit(gk.vmap(gk.grad(lambda a: root(a, 100))))(gk.asarray(values))
    assert_allclose(found, 0.5 / np.sqrt(values), rtol=1e-9)


def test_an_example_that_has_ended_cannot_fail():
    table = gk.asarray([1, 2, 3, 99])
    follow = gk.jit(gk.vmap(lambda start: gk.while_loop(lambda at: at < 4, lambda at: table[at], start)))
    assert_array_equal(follow(gk.arange(40) % 5), np.where(np.arange(40) % 5 == 4, 4, 99))


@pytest.mark.parametrize("bound", [40, 1025, 40_000])
def test_a_bound_is_exact_and_changes_no_derivative(bound):
    def power(x, steps):
        return gk.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] * x), (0, x**0), max_steps=bound)[1]

    slope, x = gk.jit(gk.grad(power)), gk.asarray(np.float64(1.0001))
    for steps in (0, 1, 33, bound):
        assert_allclose(slope(x, gk.asarray(steps)), steps * 1.0001 ** (steps - 1), rtol=1e-10)
    with pytest.raises(RuntimeError, match="max_steps"):
        slope(x, gk.asarray(bound + 1))


class TestSchedule:
    def test_small_examples_share_vectors_and_threads(self):
        program = program_of(gk.vmap(root), np.ones(50_000), threads=4)
        (region,) = [own for own in statements(program, Parallel) if statements(program, Loop, own)]
        assert max(kernel.points for kernel in statements(program, Kernel, region)) >= 32

    def test_a_derivative_stores_little_for_a_generous_bound(self):
        assert program_of(gk.grad(lambda a: root(a, 1_000_000)), np.ones(())).arena_bytes < 20_000
