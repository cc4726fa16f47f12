import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradkiln as gk

X = np.array([0.3, -0.7, 1.1])


def on_host(function, x):
    return gk.pure_callback(function, x, x)


# Their bodies have no derivative, so any that appears comes from the rules, which call each other.
@gk.custom_jvp
def sine(x):
    return on_host(np.sin, x)


@gk.custom_vjp
def cosine(x):
    return on_host(np.cos, x)


sine.defjvp(lambda primals, tangents: (sine(*primals), cosine(*primals) * tangents[0]))
cosine.defvjp(lambda x: (cosine(x), x), lambda x, g: (-sine(x) * g,))


@pytest.mark.parametrize(("function", "reference"), [(sine, np.sin), (cosine, np.cos)])
def test_one_rule_serves_both_modes_and_all_orders(function, reference, stage):
    def looped(x):
        return gk.scan(lambda _, element: (None, function(element)), None, x)[1]

    @stage
    def run(x):
        found = []
        for f in (function, gk.vmap(function), looped):
            first = gk.grad(lambda x, f=f: gk.sum(f(x)))
            found.append([f(x), first(x), *(gk.sum(mode(first)(x), axis=0) for mode in (gk.jacrev, gk.jacfwd))])
        third = gk.vmap(gk.jacfwd(gk.grad(gk.jacfwd(function))))(x)
        return found, third

    found, third = run(X)
    for each in found:
        assert_allclose(each, [reference(X + order * np.pi / 2) for order in (0, 1, 2, 2)])
    assert_allclose(third, reference(X + 3 * np.pi / 2))


def test_rules_hold_around_a_compiled_function():
    x = gk.tensor(X, requires_grad=True)
    gk.jit(lambda x: gk.sum(sine(x) + cosine(x)))(x).backward()
    assert_allclose(x.grad, np.cos(X) - np.sin(X))


def test_a_copy_is_the_function_itself():
    assert copy.deepcopy([sine])[0] is sine


def test_eagerly_a_function_may_use_numpy_and_if():
    calls = []

    @gk.custom_vjp
    def exponential(x):
        calls.append(1)
        return np.exp(x.numpy()) if x > 0 else np.exp(np.asarray(x))

    def forward(x):
        y = exponential(x)
        return y, y

    exponential.defvjp(forward, lambda y, g: (g * y if y > 0 else None,))
    assert gk.grad(exponential)(1.0).item() == pytest.approx(np.e)
    assert len(calls) == 1
    gk.check_grads(exponential, (1.0,), order=3)
    assert gk.hessian(exponential)(1.0).item() == pytest.approx(np.e)


def test_a_backward_rule_in_numpy_refuses_forward_mode():
    double = gk.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g.numpy(),))
    assert gk.grad(double)(1.0).item() == 2
    with pytest.raises(TypeError, match="no value"):
        gk.jvp(double, (1.0,), (1.0,))


def test_clipping_a_gradient_for_each_example(stage):
    @gk.custom_vjp
    def clip_gradient(x, limit=1.0):
        return x

    clip_gradient.defvjp(lambda x, limit: (x, limit), lambda limit, g: (gk.clip(g, -limit, limit), None))

    def loss(w, scales):
        shared = gk.vmap(lambda scale: clip_gradient(w, limit=scale * 0 + 2) * scale)(scales)
        return gk.sum(shared) + 5 * clip_gradient(w)

    assert stage(gk.grad(loss))(1.0, np.array([0.5, 3, 4])).item() == 0.5 + 2 + 2 + 1


def test_nested_arguments_fixed_arguments_and_integer_results(stage):
    def power(exponent, p):
        return {"y": p["a"] ** exponent * p["b"], "positive": p["a"] > 0}

    forward, reverse = gk.custom_jvp(power, nondiff_argnums=(0,)), gk.custom_vjp(power, nondiff_argnums=(0,))

    @forward.defjvp
    def _(exponent, primals, tangents):
        return forward(exponent, *primals), {"y": 10 * exponent * tangents[0]["a"], "positive": None}

    reverse.defvjp(lambda n, p: (power(n, p), ()), lambda n, _, g: ({"a": 10 * n * g["y"], "b": None},))

    @stage
    def run(p):
        return [m(lambda p, f=f: f(3, p)["y"])(p) for f in (forward, reverse) for m in (gk.jacfwd, gk.jacrev)]

    for found in run({"a": np.array(2.0), "b": np.array(5.0)}):
        assert (found["a"].item(), found["b"].item()) == (30, 0)


def test_defjvps(stage):
    product = gk.custom_jvp(lambda x, y, z: x * y * z)
    product.defjvps(lambda t, result, x, y, z: t * result / x, None, lambda t, result, x, y, z: t * x * y)
    assert [each.item() for each in stage(gk.grad(product, (0, 1, 2)))(2.0, 3.0, 5.0)] == [15, 0, 6]


def test_implicit_derivative_of_a_fixed_point(stage):
    @gk.custom_vjp
    def root(a):
        return gk.while_loop(lambda x: abs(x * x - a) > 1e-14, lambda x: (x + a / x) / 2, a)

    def backward(x, g):  # A loop that is linear in g, and converges to g / 2x.
        return (gk.scan(lambda u, _: (u + 0.3 * (g - 2 * x * u), None), 0 * g, length=40)[0],)

    root.defvjp(lambda a: (root(a),) * 2, backward)
    a = np.array([2.0, 3.0])
    found = stage(lambda a: [gk.vmap(f)(a) for f in (gk.grad(root), gk.jacfwd(root), gk.hessian(root))])(a)
    assert_allclose(found, [0.5 * a**-0.5, 0.5 * a**-0.5, -0.25 * a**-1.5])


def test_a_rule_sees_changes_to_a_tensor_it_closes_over(stage):
    strength = gk.tensor(2.0, dtype=gk.float64)
    reverse = gk.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (reverse(x), None), lambda _, g: (-strength * g,))
    slope = stage(gk.grad(lambda x: gk.scan(lambda c, _: (reverse(c), None), x, length=3)[0] + reverse(x)))
    assert slope(1.0).item() == -8 - 2
    strength += 1
    assert slope(1.0).item() == -27 - 3


def test_a_rule_draws_the_numbers_that_the_function_drew(stage):
    noisy = gk.custom_vjp(lambda x: x * gk.random.uniform(size=x.shape))

    def forward(x):
        noise = gk.random.uniform(size=x.shape)
        return x * noise, noise

    noisy.defvjp(forward, lambda noise, g: (g * noise,))
    value, slope = stage(gk.value_and_grad(lambda x: gk.sum(noisy(x))))(np.ones(3))
    assert value.item() == pytest.approx(slope.sum().item())


def test_a_derivative_by_a_closure_is_refused(stage):
    def f(w):
        scaled = gk.custom_jvp(lambda x: x * w)
        scaled.defjvps(lambda t, result, x: t * w)
        return scaled(np.array(2.0))

    assert stage(f)(np.array(3.0)).item() == 6
    with pytest.raises(TypeError, match="closes over"):
        stage(gk.grad(f))(3.0)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda _, g: g, "tuple of 1"),
        (lambda _, g: (g[:2],), r"cotangent\[0\] the shape \(2,\)"),
        (lambda _, g: ([g, g],), "nested as"),
    ],
)
def test_a_wrong_answer_from_a_rule_is_explained(backward, message, stage):
    f = gk.custom_vjp(lambda x: x)
    with pytest.raises(TypeError, match="defvjp"):
        f(X)
    f.defvjp(lambda x: (x, None), backward)
    with pytest.raises((TypeError, ValueError), match=message):
        stage(gk.grad(lambda x: gk.sum(f(x))))(X)


@pytest.mark.parametrize("c", ["log{f}({0} + {1} * {1})", None])
def test_a_new_elementwise_primitive(c, stage):
    f = gk.define_elementwise(
        "log_of_sum",
        lambda x, y: np.log(x + y * y),
        c,
        [lambda x, y: gk.exp(-f(x, y)), lambda x, y: 2 * y / (x + y * y)],
    )
    x = np.array([[1.0], [2.0]])

    @stage
    def run(x, y):
        masked = gk.grad(lambda x: gk.sum(gk.where(x > 1, f(x - 2, 1), 0)))(x)
        return f(x, y), f(y.astype(gk.float32), 2), gk.vmap(gk.grad(gk.grad(f)), (None, 0))(x[0, 0], y), masked

    value, single, second, masked = run(x, X)
    assert_allclose(value, np.log(x + X * X))
    assert single.dtype == gk.float32
    assert_allclose(single, np.log(X + 4), rtol=1e-6)
    assert_allclose(second, -1 / (1 + X * X) ** 2)
    assert masked.tolist() == [[0], [1]]
    gk.check_grads(f, (x, X), order=2)


def test_redefining_a_primitive_leaves_the_earlier_one_alone(stage):
    first = gk.define_elementwise("exp", lambda x: 2 * x, "2 * {0}", lambda x: 2)
    second = gk.define_elementwise("exp", lambda x: 3 * x, "3 * {0}", lambda x: 3)
    value, slope = stage(gk.value_and_grad(lambda x: 10 * first(x) + second(x) + 100 * gk.exp(x - 1)))(1.0)
    assert (value.item(), slope.item()) == (123, 123)


@pytest.mark.parametrize(("c", "quoted"), [("no_such_sine({0})", "no_such_sine"), ("{0} + * 2", r"\+ \* 2")])
def test_a_faulty_c_expression_is_explained(c, quoted):
    with pytest.raises(RuntimeError, match=f"(?s)define_elementwise.*{quoted}"):
        gk.jit(gk.define_elementwise("faulty", np.sin, c, gk.cos))(X)


def test_mistakes_in_a_primitive_are_explained():
    with pytest.raises(ValueError, match=r"uses \{1\}"):
        gk.define_elementwise("f", np.add, "{0} + {1}", lambda x: 1)
    with pytest.raises(ValueError, match="letters"):
        gk.define_elementwise("f */", np.sin, None, gk.cos)
    with pytest.raises(ValueError, match="keep the shape"):
        gk.define_elementwise("f", np.sum, None, gk.cos)(X)
    outside = gk.tensor(2.0)
    with pytest.raises(TypeError, match="make that an operand"):
        gk.grad(gk.define_elementwise("f", np.sin, None, lambda x: outside * x))(1.0)
