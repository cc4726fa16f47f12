"""A compiled function inside another, under a transform, and under `.backward()`."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln import nn

X = np.array([0.3, -1.2])


def test_derivatives_through_native_code():
    cube = gk.jit(lambda x: (x**3).sum())
    np.testing.assert_allclose(gk.grad(cube)(X), 3 * X**2)
    np.testing.assert_allclose(gk.jvp(cube, (X,), (np.ones(2),))[1], 3 * (X**2).sum())
    np.testing.assert_allclose(gk.hessian(cube)(X), np.diag(6 * X))
    x = gk.tensor(X, requires_grad=True)
    cube(x).backward(create_graph=True)
    slope, x.grad = x.grad, None
    slope.sum().backward()
    np.testing.assert_allclose(x.grad, 6 * X)


@pytest.mark.usefixtures("on_numpy")
class TestNesting:
    def test_inside_jit_vmap_and_scan(self):
        calls = gk.zeros((), dtype=gk.int64)
        square = gk.jit(lambda x, scale: scale * x * x)
        counted = gk.jit(lambda x: (calls.add_(1), square(x, 2.0))[1])
        np.testing.assert_allclose(gk.jit(lambda x: counted(counted(x)))(X), 8 * X**4)
        np.testing.assert_allclose(gk.vmap(gk.grad(square), (0, None))(X, 3.0), 6 * X)
        np.testing.assert_allclose(gk.scan(lambda carry, x: (carry, counted(x)), 0.0, X)[1], 2 * X**2)
        assert calls.item() == 4

    def test_nested_derivatives_are_not_confused(self):
        inner = gk.jit(lambda x, y: x + y)
        assert gk.grad(lambda x: x * gk.grad(lambda y: inner(x, y))(x))(2.0).item() == 1
        assert gk.grad(lambda x: x * gk.grad(gk.jit(lambda y: x * y))(x))(2.0).item() == 4

    def test_a_closed_over_value_under_grad(self):
        held = nn.Module()
        compiled = gk.jit(lambda y: held.value * y**2)

        def outer(x):
            held.value = x * x
            return compiled(x)

        assert [gk.grad(outer)(x).item() for x in (1.0, 2.0)] == [4, 32]

    def test_a_module_under_grad(self):
        model = nn.Linear(2, 1).double()
        found = gk.grad(gk.jit(lambda own, x: own(x).sum()))(model, X)
        np.testing.assert_allclose(found.weight, [X])

    def test_backward_sees_the_values_and_random_numbers_of_its_call(self):
        weight = gk.tensor(np.full(50, 2.0), requires_grad=True)
        compiled = gk.jit(lambda: nn.functional.dropout(weight**2, 0.5))
        first = compiled()
        weight.data += 1
        compiled()
        first.sum().backward()
        assert 0 < np.count_nonzero(first.numpy()) < 50
        assert weight.grad.tolist() == first.tolist()  # w**2 and 2 * w agree at 2.

    def test_backward_sees_what_another_function_wrote(self):
        weight = gk.tensor(1.0, requires_grad=True)
        square, bump = gk.jit(lambda: weight**2), gk.jit(lambda: weight.data.add_(1))
        for expected in (2, 8, 14):
            weight.grad = None
            results = [square() for _ in range(4)]
            bump(), bump(), bump()
            later = square()
            (results[-1] + later).backward()
            assert weight.grad.item() == 2 * expected + 6

    def test_no_grad_around_the_call(self):
        weight = gk.ones(1, requires_grad=True)
        compiled = gk.jit(lambda: weight * 2)
        for _ in range(3):
            with gk.no_grad():
                assert not compiled().requires_grad
                assert not compiled().requires_grad
            assert compiled().requires_grad

    def test_backward_repeats_no_effect(self, capsys):
        calls = gk.zeros(())

        @gk.jit
        def noisy(x):
            gk.debug.print("called")
            calls.add_(1)
            return (x * calls).sum()

        np.testing.assert_allclose([gk.grad(noisy)(X), gk.grad(noisy)(X)], [[1, 1], [2, 2]])
        assert capsys.readouterr().out == "called\n" * 2

    def test_a_decorated_method_serves_each_instance(self):
        class Scale(nn.Module):
            def __init__(self, factor):
                super().__init__()
                self.factor = gk.tensor(factor)

            @gk.jit
            def forward(self, x):
                return x * self.factor

        two, three = Scale(2.0), Scale(3.0)
        assert [module(1.0).item() for module in (two, two, three, three, two)] == [2, 2, 3, 3, 2]
