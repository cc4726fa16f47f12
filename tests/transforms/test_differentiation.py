import gc
import itertools
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk
from gradkiln import nn

X = np.array([0.3, -0.7, 1.1])
A = np.array([[1.0, 0.5, -1.0], [0.2, -0.3, 0.8]])


def mapping(x, xp=gk):
    return xp.tanh(A @ x) * xp.sum(x**3) + xp.exp(x[:2] * x[2])


def by_backward(function):
    """A Jacobian from `.backward()`, row by row."""

    def jacobian(x):
        rows = []
        x = gk.asarray(x).clone().requires_grad_()
        x.retain_grad()
        y = function(x)
        for element in y.reshape(-1):
            x.grad = None
            element.backward(create_graph=True)
            rows.append(x.grad)
        return gk.stack(rows).reshape(*y.shape, *x.shape)

    return jacobian


def by_vmap_of_vjp(function):
    def jacobian(x):
        y, pullback = gk.vjp(function, x)
        return gk.vmap(pullback)(np.eye(y.size).reshape(-1, *y.shape))[0].reshape(*y.shape, *x.shape)

    return jacobian


def by_jit(function):
    return gk.jacrev(gk.jit(function))


def by_checkpoint(function):
    return gk.jacfwd(gk.checkpoint(function))


WAYS = [gk.jacfwd, gk.jacrev, by_backward, by_vmap_of_vjp, by_checkpoint]


def test_every_pair_of_modes_gives_the_second_derivative(costly_stage, differences):
    pairs = list(itertools.product(WAYS, repeat=2))
    found = costly_stage(lambda x: [outer(inner(mapping))(x) for outer, inner in pairs])(X)
    expected = differences(lambda x: differences(lambda x: mapping(x, np), x), X)
    for pair, second in zip(pairs, found):
        assert_allclose(second, expected, rtol=1e-6, atol=1e-7, err_msg=str(pair))


@pytest.mark.parametrize("outer", [gk.jacfwd, gk.jacrev, by_backward])
def test_derivatives_around_a_compiled_function(outer, differences):
    expected = differences(lambda x: differences(lambda x: mapping(x, np), x), X)
    assert_allclose(outer(by_jit(mapping))(X), expected, rtol=1e-6, atol=1e-7)


def test_fourth_derivative_in_every_mixture(stage):
    def derivatives(x):
        found = []
        for modes in itertools.product([gk.grad, gk.jacfwd], repeat=4):
            function = lambda x: x * gk.sin(x)  # noqa: E731
            for mode in modes:
                function = mode(function)
            found.append(function(x))
        return gk.stack(found)

    assert_allclose(stage(derivatives)(0.7), 0.7 * np.sin(0.7) - 4 * np.cos(0.7), rtol=1e-13)


def test_nested_arguments_and_auxiliary_results(stage):
    def f(p, scale, q):
        return scale * gk.sum(p["w"] ** 2) * q[0], {"label": p["b"] + 1}

    p = {"w": X, "b": np.float32([1, 2])}
    (value, extra), (by_p, by_q) = stage(gk.value_and_grad(f, (0, 2), has_aux=True))(p, 3, (2.0, None))
    assert_allclose(value, 6 * X @ X)
    assert_allclose(by_p["w"], 12 * X)
    assert (by_p["b"].tolist(), by_p["b"].dtype, extra["label"].tolist()) == ([0, 0], gk.float32, [2, 3])
    assert (by_q[0].item(), by_q[0].dtype, by_q[1]) == (pytest.approx(3 * X @ X), gk.float64, None)


def test_hessian_blocks_and_products(stage):
    def f(p):
        return gk.sum(p["a"] ** 2) * p["b"] ** 3

    point, direction = {"a": X, "b": np.array(2.0)}, {"a": np.ones(3), "b": np.array(1.0)}
    blocks, product = stage(lambda p, v: (gk.hessian(f)(p), gk.hvp(f, p, v)))(point, direction)
    assert_allclose(blocks["a"]["a"], 16 * np.eye(3))
    assert_allclose(blocks["a"]["b"], 24 * X)
    assert_allclose(blocks["b"]["b"], 12 * X @ X)
    assert_allclose(product["a"], 16 + 24 * X)
    assert_allclose(product["b"], 24 * X.sum() + 12 * X @ X)


def test_backward_through_a_transform(stage):
    w = gk.tensor(X, requires_grad=True)

    @stage
    def step(points):
        slopes = gk.vmap(gk.grad(lambda t: gk.sum(gk.sin(w * t))))(points)
        gk.sum(slopes).backward()

    step(np.array([0.5, 2.0]))
    assert_allclose(w.grad, sum(np.cos(X * t) - X * t * np.sin(X * t) for t in (0.5, 2.0)))


def test_stop_gradient_and_no_grad(stage):
    def f(x):
        with gk.no_grad():
            frozen = x * x
        return x * gk.stop_gradient({"x": x})["x"] * frozen

    def derivatives(x):
        return gk.grad(f)(x), gk.jacfwd(f)(x), gk.grad(gk.grad(f))(x), gk.grad(lambda x: gk.vmap(f)(x[None])[0])(x)

    assert [each.item() for each in stage(derivatives)(np.array(2.0))] == [8, 8, 0, 8]


def test_a_pullback_used_in_a_loop_can_be_differentiated(stage):
    def f(x):
        pullback = gk.vjp(gk.sin, x)[1]
        return gk.scan(lambda carry, _: (pullback(carry)[0], None), 1.0, length=3)[0]

    assert_allclose(stage(gk.grad(f))(0.4), -3 * np.cos(0.4) ** 2 * np.sin(0.4))


def test_per_example_gradients_of_a_module(stage):
    torch = pytest.importorskip("torch")
    reference = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    model.load_state_dict({name: value.numpy() for name, value in reference.state_dict().items()})
    inputs = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)

    @stage
    def both_ways(inputs):
        of_module = gk.vmap(gk.grad(lambda m, x: gk.sum(m(x) ** 2)), in_axes=(None, 0))(model, inputs)
        of_dict = gk.vmap(gk.grad(lambda p, x: gk.sum(nn.functional_call(model, p, (x,)) ** 2)), in_axes=(None, 0))
        return dict(of_module.named_parameters()), of_dict(dict(model.named_parameters()), inputs)

    for found in both_ways(inputs):
        for index, x in enumerate(inputs):
            reference.zero_grad()
            (reference(torch.tensor(x)) ** 2).sum().backward()
            for name, parameter in reference.named_parameters():
                assert_allclose(found[name][index], parameter.grad.numpy(), rtol=1e-4, atol=1e-6)


INF = np.inf

# Each is a function, a point, and its gradient there.
EDGES = {
    "power at zero": (lambda x: gk.sum(np.array([5.0, 7, 3]) * x ** np.arange(3.0)), 0.0, 7),
    "power at zero, twice": (gk.grad(lambda x: gk.sum(np.array([5.0, 7, 3]) * x ** np.arange(3.0))), 0.0, 6),
    "unselected NaN": (lambda x: gk.sum(gk.where(x > 0, gk.sqrt(x), 0)), [-1.0, 4], [0, 0.25]),
    "unselected chain": (lambda x: gk.sum(gk.where(x > 0, gk.log(x) * gk.sqrt(x) / x, x)), [-1.0, 0, 1], [1, 1, 1]),
    "unselected, twice": (gk.grad(lambda x: gk.where(x > 0, gk.sqrt(x), x * x)), -1.0, 2),
    "unselected, thrice": (gk.grad(gk.grad(lambda x: gk.where(x > 0, gk.log(x) / x, x**3))), 0.0, 6),
    "unselected, both modes": (gk.jacfwd(lambda x: gk.where(x > 0, gk.sqrt(x), x * x)), -1.0, 2),
    "unselected under vmap": (
        lambda x: gk.sum(gk.vmap(lambda x: gk.where(x > 0, gk.sqrt(x), 0))(x)),
        [-1.0, 4],
        [0, 0.25],
    ),
    "unselected in a loop": (
        lambda x: gk.scan(lambda total, x: (total + gk.where(x > 0, gk.sqrt(x), 0), None), 0.0, x)[0],
        [-1.0, 4],
        [0, 0.25],
    ),
    "norm at zero": (lambda x: gk.linalg.vector_norm(x), [0.0, 0], [0, 0]),
    "squared norm at zero": (lambda x: gk.linalg.vector_norm(x) ** 2, [0.0, 0], [0, 0]),
    "product with a zero": (lambda x: gk.prod(x), [5.0, 0, 3], [0, 15, 0]),
    "product with a zero, twice": (lambda x: gk.grad(gk.prod)(x), [5.0, 0, 3], [[0, 3, 0], [3, 0, 5], [0, 5, 0]]),
    "tie": (lambda x: gk.max(x), [3.0, 1, 3], [0.5, 0, 0.5]),
    "relu's kink": (lambda x: nn.functional.relu(x), 0.0, 0),
    "abs's kink": (abs, 0.0, 0),
    "infinite log-probabilities": (
        lambda t: gk.logsumexp(gk.stack([gk.logsumexp(np.array([-INF, -INF]) + t), t])),
        0.5,
        1,
    ),
    "softplus": (lambda x: gk.sum(gk.softplus(x)), np.float32([-200, 0, 200]), [0, 0.5, 1]),
    "sigmoid": (lambda x: gk.sum(gk.sigmoid(x)), np.float32([-200, 0, 200]), [0, 0.25, 0]),
    "singular matrix": (lambda x: gk.linalg.det(x), [[1.0, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "repeated indices": (lambda x: gk.sum(x[[2, 0, 2, 2]] * np.arange(1.0, 5)), [1.0, 1, 1], [2, 0, 8]),
    "empty axis": (lambda b: gk.sum(np.ones((3, 0)) + b), np.ones((3, 1)), np.zeros((3, 1))),
    "nested derivatives": (lambda x: x * gk.grad(lambda y: x + y)(x), 2.0, 1),
}


@pytest.mark.parametrize("mode", [gk.jacrev, gk.jacfwd])
def test_edge_cases(stage, mode):
    points = {name: np.asarray(point) for name, (_, point, _) in EDGES.items()}
    found = stage(lambda points: {name: mode(EDGES[name][0])(point) for name, point in points.items()})(points)
    wrong = {name: found[name] for name in EDGES if not np.allclose(found[name], EDGES[name][2], 1e-12, 1e-14)}
    assert not wrong


def test_a_deep_graph_needs_no_recursion():
    def chain(x):
        for _ in range(20_000):
            x = x * 1.0001
        return x

    assert gk.grad(chain)(1.0).item() == pytest.approx(7.3883172795149, rel=1e-12)
    assert gk.jvp(chain, (1.0,), (1.0,))[1].item() == pytest.approx(7.3883172795149, rel=1e-12)


def test_a_graph_kept_for_second_derivatives_is_freed():
    x = gk.tensor(X, requires_grad=True)
    gk.sum(gk.sin(x)).backward(create_graph=True)
    storage = weakref.ref(x.numpy().base)
    del x
    gc.collect()
    assert storage() is None


def test_a_pullback_keeps_the_values_it_saw():
    buffer, weights = X.copy(), gk.tensor(X)
    pullback = gk.vjp(lambda x: x * x * weights, buffer)[1]
    buffer[:] = 0
    weights += 5
    assert_array_equal(pullback(np.ones(3))[0], 2 * X * X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gk.grad(gk.sin)(2), "grad: .*pass floats"),
        (lambda: gk.grad(gk.sin)(X), "grad: .*one float of shape"),
        (lambda: gk.grad(gk.sin, 1)(2.0), "argnums=1"),
        (lambda: gk.grad(gk.sin, has_aux=True)(2.0), "must return a pair"),
        (lambda: gk.jvp(gk.sin, X, X), "must be tuples"),
        (lambda: gk.jvp(gk.sin, (X,), (X[:2],)), r"tangent\[0\] has shape \(2,\)"),
        (lambda: gk.vjp(gk.sin, X)[1]((X,)), "structure"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
