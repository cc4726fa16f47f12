import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from schedules import program_of, statements

import gradkiln as gk
from gradkiln import nn
from gradkiln.compiler.ir.statements import Statement


class Native:
    """Control flow as the library's primitives."""

    xp = gk
    scan, cond, switch, while_loop, checkpoint = map(
        staticmethod, (gk.scan, gk.cond, gk.switch, gk.while_loop, gk.checkpoint)
    )


class Plain:
    """The same in plain Python, on NumPy."""

    xp = np

    @staticmethod
    def scan(function, carry, xs=None, length=None, reverse=False):
        order = -1 if reverse else 1
        outputs = []
        for x in [None] * length if xs is None else xs[::order]:
            carry, y = function(carry, x)
            outputs.append(y)
        return carry, np.array(outputs[::order])

    @staticmethod
    def cond(condition, if_true, if_false, *operands):
        return (if_true if condition else if_false)(*operands)

    @staticmethod
    def switch(index, functions, *operands):
        return functions[min(max(int(index), 0), len(functions) - 1)](*operands)

    @staticmethod
    def while_loop(condition, body, carry, max_steps=None):
        for _ in itertools.count() if max_steps is None else range(max_steps):
            if not condition(carry):
                break
            carry = body(carry)
        return carry

    @staticmethod
    def checkpoint(function):
        return function


def recurrence(x, flow):
    def step(h, u):
        h = flow.xp.tanh(h * x[0] + u * h[::-1])
        return h, flow.xp.exp(h[0]) * u

    last, outputs = flow.scan(step, x[1:], x * x)
    return flow.xp.sum(last**2) + flow.xp.sum(outputs * np.arange(3.0))


def backwards_with_late_carry(x, flow):
    """The derivative reaches each carry a step after the one before it, and one carry is an integer."""

    def step(carry, u):
        a, b, c, count = carry
        return (a * x[0] + u, flow.xp.sin(a), b * c, count + 1), c * x[count]

    one = np.ones(())
    (_, _, c, _), outputs = flow.scan(step, (one, one, one, 0), np.arange(3.0), reverse=True)
    return c * x[1] + outputs[0] * outputs[2]


def nested_loops(x, flow):
    def outer(carry, u):
        inner, products = flow.scan(lambda c, v: (flow.xp.sin(c * u + v), c * v), carry, x)
        return inner * carry, flow.xp.sum(products)

    last, outputs = flow.scan(outer, x[0], x)
    return last + flow.xp.sum(outputs**2)


def branch(x, flow):
    return flow.cond(x[0] > 0, lambda y: flow.xp.sqrt(y[0]) * x[1] ** 2, lambda y: flow.xp.log(-y[0]) * y[2], x)


def branches_in_a_loop(x, flow):
    def step(carry, u):
        functions = [lambda: carry * flow.xp.sqrt(-u), lambda: carry, lambda: flow.xp.exp(carry * u) * x[0]]
        return flow.switch(flow.xp.astype(flow.xp.floor(u + 1), np.int64), functions), None

    return flow.scan(step, x[2], x)[0]


def loop_in_a_branch(x, flow):
    return flow.cond(x[1] > 0, lambda: recurrence(x, flow), lambda: x[0] * x[1])


def bounded_while(x, flow, max_steps=20):
    def body(carry):
        return carry[0] * (1.3 + x[0] ** 2), flow.xp.sin(carry[1] * x[1])

    grown, other = flow.while_loop(lambda carry: carry[0] < 4, body, (x[2] ** 2 + 0.5, x[0]), max_steps)
    return grown * other


def checkpointed(x, flow):
    square = flow.checkpoint(lambda y: flow.xp.sin(y * x[0]) * y)
    return flow.scan(lambda carry, u: (square(carry + u), None), square(x[1]), x)[0]


PROGRAMS = [
    recurrence,
    backwards_with_late_carry,
    nested_loops,
    branch,
    branches_in_a_loop,
    loop_in_a_branch,
    bounded_while,
    checkpointed,
]
POINTS = np.array([[0.3, -0.7, 1.1], [-0.9, 0.6, 0.4]])


def references(program, differences):
    def value(x):
        return program(x, Plain)

    functions = value, lambda x: differences(value, x), lambda x: differences(lambda y: differences(value, y), x)
    return [np.stack([function(x) for x in POINTS]) for function in functions]


@pytest.mark.parametrize("program", PROGRAMS)
def test_derivatives_of_every_mixture_under_vmap(program, costly_stage, differences):
    def f(x):
        return program(x, Native)

    def total(points):
        return gk.sum(gk.vmap(f)(points))

    @costly_stage
    def everything(points):
        second = [gk.jacrev(gk.grad(f))(points[0]), gk.jacrev(gk.jacfwd(f))(points[1])]
        return gk.vmap(f)(points), gk.grad(total)(points), gk.vmap(gk.hessian(f))(points), gk.stack(second)

    values, gradients, hessians = references(program, differences)
    for found, expected in zip(everything(POINTS), [values, gradients, hessians, hessians]):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("program", [nested_loops, branches_in_a_loop, bounded_while, checkpointed])
def test_compiled_hessians(program, differences):
    hessians = gk.jit(gk.vmap(gk.hessian(lambda x: program(x, Native))))(POINTS)
    assert_allclose(hessians, references(program, differences)[2], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("program", PROGRAMS)
def test_third_derivatives(program):
    gk.check_grads(lambda x: program(x, Native), (POINTS[1],), order=3)


@pytest.mark.parametrize("program", PROGRAMS)
def test_backward_twice(program, differences):
    x = gk.tensor(POINTS[0], requires_grad=True)
    program(x, Native).backward(create_graph=True)
    gradient, x.grad = x.grad, None
    gradient[0].backward()
    _, gradients, hessians = references(program, differences)
    assert_allclose(gradient, gradients[0], rtol=1e-6, atol=1e-8)
    assert_allclose(x.grad, hessians[0, 0], rtol=1e-5, atol=1e-7)


def test_an_unbounded_while_has_forward_mode_only(stage, differences):
    def f(x):
        return bounded_while(x, Native, None)

    found = stage(lambda points: [gk.vmap(g)(points) for g in (f, gk.jacfwd(f), gk.jacfwd(gk.jacfwd(f)))])(POINTS)
    for each, expected in zip(found, references(bounded_while, differences)):
        assert_allclose(each, expected, rtol=1e-5, atol=1e-7)
    with pytest.raises(TypeError, match="max_steps"):
        stage(gk.grad(f))(POINTS[0])


def test_degenerate_loops(stage):
    @stage
    def run(x):
        def empty(x):
            return gk.scan(lambda c, u: (c * u, c), x * x, x * np.ones(0))

        def swap(x):
            return gk.scan(lambda c, _: ((c[1], c[0]), c[0]), (x, 2 * x), length=3)

        never = gk.while_loop(lambda c: c < 0, lambda c: c - 1, x)
        capped = gk.while_loop(lambda c: c < 20, lambda c: c * 2, x, max_steps=3)
        unbatched = gk.vmap(lambda y: gk.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + y), (0, 0.0)))
        return empty(x), gk.grad(lambda x: empty(x)[0])(x), gk.jacrev(swap)(x), never, capped, unbatched(x * np.ones(2))

    (last, stack), slope, (carries, firsts), never, capped, (counts, sums) = run(np.array(3.0))
    assert (last.item(), stack.shape, slope.item(), never.item(), capped.item()) == (9, (0,), 6, 3, 24)
    assert ([each.item() for each in carries], firsts.tolist()) == ([2, 1], [1, 2, 1])
    assert (counts.tolist(), sums.tolist(), sums.dtype) == ([3, 3], [9, 9], gk.float64)


def test_python_numbers_take_the_type_of_the_other_branch(stage):
    choose = stage(lambda x: gk.cond(x > 0, lambda: (x, x, 1), lambda: (0.1, 0, 2.5)))
    assert [(each.item(), each.dtype) for each in choose(np.array(-1.0))] == [(0.1, "f8"), (0, "f8"), (2.5, "f4")]
    assert choose(np.array(1.0))[2].dtype == gk.float32


def test_a_bounded_while_stops_asking_once_it_has_ended(stage, capsys):
    def condition(count):
        gk.debug.print("{}", count)
        return count < 2

    assert stage(lambda start: gk.while_loop(condition, lambda c: c + 1, start, max_steps=9))(np.array(0)).item() == 2
    assert capsys.readouterr().out.split() == ["0", "1", "2"]


def test_fori_loop(stage):
    @stage
    def run(x, stop):
        def product(x, stop):
            return gk.fori_loop(2, stop, lambda i, c: c * (x + i), 1.0)

        return gk.grad(product)(x, 4), gk.jacfwd(product)(x, stop), product(x, 1)

    assert [each.item() for each in run(np.array(1.0), np.array(4))] == [7, 7, 1]


def test_a_branch_not_taken_neither_raises_nor_prints(stage, capsys):
    table = np.array([10.0, 20.0])

    def lookup(table, index):
        def inside():
            gk.debug.print("read {}", index)
            return table[index] ** 2

        return gk.cond(index < 2, inside, lambda: -1.0)

    @stage
    def run(table, indices):
        return gk.value_and_grad(lambda table: gk.sum(gk.vmap(lookup, (None, 0))(table, indices)))(table)

    value, gradient = run(table, np.array([1, 7, 0]))
    assert (value.item(), gradient.tolist()) == (499, [20, 40])
    assert capsys.readouterr().out == "read 1\nread 0\n"


def test_derivatives_do_not_repeat_effects(stage, capsys):
    def f(x):
        def inner(c, k):
            gk.debug.print("{}", k)
            return gk.sin(c), None

        return gk.scan(lambda c, row: (gk.scan(inner, c, row)[0] * c, None), x, np.arange(4).reshape(2, 2))[0]

    stage(lambda x: gk.grad(gk.grad(gk.checkpoint(f)))(x) + gk.jacfwd(f)(x))(0.5)
    assert capsys.readouterr().out.split() == list("01230123")


def test_a_loop_reads_and_trains_a_module(stage):
    cell = nn.Linear(2, 2)
    inputs = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)
    h = gk.zeros(2)
    for u in inputs:
        h = gk.tanh(cell(h) + u)
    h.sum().backward()
    expected = cell.weight.grad
    cell.zero_grad()
    stage(lambda xs: gk.scan(lambda h, u: (gk.tanh(cell(h) + u), None), gk.zeros(2), xs)[0].sum().backward())(inputs)
    assert_allclose(cell.weight.grad, expected, rtol=1e-4, atol=1e-6)


def test_random_numbers_in_a_loop_are_those_of_a_python_loop(stage):
    gk.random.seed(1)
    draws = [gk.random.uniform().item() for _ in range(4)]
    gk.random.seed(1)

    def product(x):
        return gk.scan(gk.checkpoint(lambda c, _: (c * gk.random.uniform(), None)), x, length=3)[0]

    assert_allclose(stage(gk.value_and_grad(product))(1.0), np.prod(draws[:3]), rtol=1e-6)
    assert gk.random.uniform().item() == draws[3]


def test_the_program_does_not_grow_with_the_trip_count():
    """A bound costs one level of loops for each factor of 32."""

    def length(steps, bound):
        def f(x):
            y = gk.scan(lambda c, _: (gk.sin(c) * x, None), x, length=steps)[0]
            return gk.while_loop(lambda c: c < 1, lambda c: c + x * x, y, max_steps=bound)

        return len(statements(program_of(gk.grad(f), ()), Statement))

    assert length(100_000, 1000) < 1.1 * length(100, 100)
    assert length(100, 100_000) < 3 * length(100, 100)


def test_vmap_axes(stage):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(3.0)

    @stage
    def run(a, b):
        nested = gk.vmap(lambda p: {"sum": p["a"] + p["b"], "same": b}, ({"a": 1, "b": 0},), {"sum": -1, "same": None})
        outer = gk.vmap(gk.vmap(lambda x, y: x * y, (None, 0)), (0, None))(b, a[1])
        empty = gk.vmap(gk.sum)(a[:0])
        return nested({"a": a, "b": b}), outer, gk.vmap(lambda x, y: x - y)(b, y=a[1]), empty

    nested, outer, keyword, empty = run(a, b)
    assert_array_equal(nested["sum"], a + b)
    assert_array_equal(nested["same"], b)
    assert_array_equal(outer, np.outer(b, a[1]))
    assert (keyword.tolist(), empty.shape) == ([-3, -3, -3], (0,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gk.scan(lambda c, x: (c + x, None), 0.0, np.ones((2, 3))), r"carry goes in as .*\[\] but .*\[3\]"),
        (lambda: gk.fori_loop(0, 2, lambda i, c: c[None], 0.0), "fori_loop: carry goes in as"),
        (lambda: gk.fori_loop(0, gk.tensor(2), lambda i, c: (c[0][None], i), (0.0, 0)), r"fori_loop: carry\[0\] goes"),
        (
            lambda: gk.fori_loop(0, gk.tensor(2), lambda i, c: [c], 0.0),
            r"fori_loop: .* as PyTreeSpec\(\*.* as .*\[\*\]",
        ),
        (lambda: gk.scan(lambda c, x: c, 0.0, length=2), "must return .carry, output."),
        (lambda: gk.scan(lambda c, x: (c, x), 0.0, np.ones(3), length=2), "length=2"),
        (lambda: gk.scan(lambda c, x: (c if x > 0 else -c, x), 0.0, np.ones(3)), "gk.cond"),
        (lambda: gk.while_loop(lambda c: c > 0, lambda c: c - 1, np.ones(2)), "one bool"),
        (lambda: gk.vmap(lambda x: gk.cond(x > 0, lambda: x, lambda: x[None]))(np.ones(2)), "one shape and type"),
        (lambda: gk.vmap(gk.add)(np.ones(2), np.ones(3)), r"sizes \[2, 3\]"),
        (lambda: gk.vmap(gk.sin, out_axes=None)(np.ones(2)), "out_axes is None"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("stage", [lambda function: function, gk.jit])
def test_what_where_leaves_out_of_a_step_stays_out_of_second_derivatives(stage):
    def total(values):
        return gk.scan(lambda sum_, x: (sum_ + gk.where(x > 1, gk.exp(gk.sqrt(x - 1)), 0), None), 0.0, values)[0]

    found = stage(gk.grad(lambda values: gk.grad(total)(values).sum()))(np.array([0.5, 1.5]))
    root = np.sqrt(0.5)
    np.testing.assert_allclose(found, [0, np.exp(root) * (root - 1) / (4 * root**3)], 1e-12)
