"""Large eager layers run on native kernels, and must agree with the compositions that define them."""

import concurrent.futures
import functools
import math
import os

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln.backends.c import toolchain
from gradkiln.eager import convolution, layer, library


def convolved(**options):
    return lambda x, weight: (F.conv1d if weight.ndim == 3 else F.conv2d)(x, weight, **options)


def batch_norm(x, *parameters):
    return F.batch_norm(x, None, None, *parameters, training=True)


IMAGES = (3, 6, 9, 11)
LAYERS = {
    "relu": (F.relu, IMAGES),
    "gelu": (F.gelu, IMAGES),
    "gelu_tanh": (functools.partial(F.gelu, approximate="tanh"), IMAGES),
    "silu": (F.silu, IMAGES),
    "layer_norm": (lambda x, *rest: F.layer_norm(x, 37, *rest), (70, 37), (37,), (37,)),
    "layer_norm_of_planes": (lambda x: F.layer_norm(x, (9, 11)), IMAGES),
    "rms_norm": (lambda x, weight: F.rms_norm(x, 1100, weight), (3, 1100), (1100,)),
    "group_norm": (lambda x, *rest: F.group_norm(x, 2, *rest), IMAGES, (6,), (6,)),
    "instance_norm": (lambda x, weight: F.instance_norm(x, weight=weight), IMAGES, (6,)),
    "batch_norm": (batch_norm, IMAGES, (6,), (6,)),
    "conv": (convolved(padding=1), IMAGES, (10, 6, 3, 3)),
    "conv_strided": (convolved(padding=(1, 2), stride=2), IMAGES, (5, 6, 3, 4)),
    "conv_of_many_terms": (convolved(padding="same"), (70, 6, 5), (17, 70, 2, 4)),
    "conv_of_many_bands": (convolved(padding=1), (5, 2, 30, 31), (3, 2, 3, 3)),
    "conv_of_long_rows": (convolved(dilation=2), (2, 2, 4500), (3, 2, 4)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGES),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2, 1, dilation=(1, 2, 3)), IMAGES),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGES),
    "bicubic": (lambda x: F.interpolate(x, (4, 17), mode="bicubic", antialias=True), IMAGES),
    "nearest": (lambda x: F.interpolate(x, (13, 5)), IMAGES),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Layers of any size are native. The list has the name of each kernel that has run."""
    library.library_for.cache_clear()  # Another test may have hidden the compiler.
    if toolchain.find_toolchain() is None:
        pytest.skip("no C compiler")
    names, run = [], library.Library.run
    monkeypatch.setattr(layer, "LARGE", 1)
    monkeypatch.setattr(library.Library, "run", lambda self, name, *rest: (names.append(name), run(self, name, *rest)))
    yield names
    library.library_for.cache_clear()


def drawn(*shapes, dtype=np.float64, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def value_and_gradients(function, arrays):
    operands = [gk.tensor(array, requires_grad=True) for array in arrays]
    value = function(*operands)
    value.backward(gk.tensor(drawn(value.shape, dtype=arrays[0].dtype, seed=1)[0]))
    return [value.detach(), *[operand.grad for operand in operands]]


def assert_agrees(compute, tolerance=1e-11):
    """`compute()` gives the same tensors with the kernels as without."""
    found = compute()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer, "LARGE", math.inf)
        wanted = compute()
    for own, other in zip(found, wanted, strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        scale = np.abs(other.numpy()[np.isfinite(other.numpy())]).max(initial=0)
        np.testing.assert_allclose(own.numpy(), other.numpy(), rtol=0, atol=tolerance * scale)


@each_layer
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (np.float64, 1e-13)])
def test_value_and_gradients(name, dtype, tolerance, kernels):
    function, *shapes = LAYERS[name]
    assert_agrees(lambda: value_and_gradients(function, drawn(*shapes, dtype=dtype)), tolerance)
    both = len(kernels)
    function(*map(gk.tensor, drawn(*shapes, dtype=dtype)))
    assert 0 < 2 * (len(kernels) - both) <= both  # Each direction was native.


@each_layer
def test_operands_and_cotangents_of_any_layout(name):
    function, *shapes = LAYERS[name]

    def loss(*operands):
        return function(*[operand.T[::-1] for operand in operands]).sum(axis=-1).square().sum()

    arrays = drawn(*[shape[::-1] for shape in shapes])
    assert_agrees(lambda: value_and_gradients(loss, arrays))


@each_layer
def test_derivatives_of_other_modes_and_orders(name):
    function, *shapes = LAYERS[name]
    operands = tuple(map(gk.tensor, drawn(*shapes)))
    tangents, everything = tuple(map(gk.cos, operands)), tuple(range(len(operands)))
    gradient = gk.grad(lambda *given: gk.sin(function(*given)).sum(), everything)

    def compute():
        value, pullback = gk.vjp(function, *operands)
        leaves = [operand.detach().requires_grad_() for operand in operands]
        gk.sin(function(*leaves)).sum().backward(create_graph=True)
        first, leaves[0].grad = leaves[0].grad, None
        first.square().sum().backward()
        return [
            gk.jvp(function, operands, tangents)[1],
            *gk.jvp(gradient, operands, tangents)[1],
            *gk.grad(lambda *given: gradient(*given)[0].square().sum(), everything)(*operands),
            *gk.grad(lambda *given: gk.jvp(function, given, tangents)[1].square().sum(), everything)(*operands),
            *gk.vmap(pullback)(gk.stack([value, gk.cos(value)])),
            gk.grad(lambda cotangent: pullback(cotangent)[0].square().sum())(gk.cos(value)),
            leaves[0].grad.detach(),
        ]

    assert_agrees(compute, 1e-9)


@each_layer
@pytest.mark.parametrize("wild", [np.nan, np.inf])
def test_nan_and_infinity_reach_no_further(name, wild):
    function, *shapes = LAYERS[name]
    for position in range(min(len(shapes), 2)):
        arrays = drawn(*shapes)
        arrays[position].flat[shapes[position][-1] - 1] = wild
        found = value_and_gradients(function, arrays)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(layer, "LARGE", math.inf)
            wanted = value_and_gradients(function, arrays)
        for own, other in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(np.isfinite(own.numpy()), np.isfinite(other.numpy()))


@each_layer
def test_the_bits_do_not_depend_on_threads(name, threads, monkeypatch):
    monkeypatch.setattr(library, "_SHARED_ELEMENTS", 0)
    function, *shapes = LAYERS[name]

    def bits(_=None):
        return [own.numpy().tobytes() for own in value_and_gradients(function, drawn(*shapes, dtype=np.float32))]

    threads(1)
    alone = bits()
    threads(3)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert [bits(), *pool.map(bits, range(2))] == [alone] * 3


def network(F, x, weight, scale):
    y = F.gelu(F.group_norm(F.conv2d(x, weight, padding=1), 2, scale))
    y = F.relu(F.batch_norm(F.conv2d(y, weight, stride=2, padding=1), None, None, scale, training=True))
    return F.silu(F.layer_norm(F.interpolate(F.max_pool2d(y, 2), scale_factor=2, mode="bilinear"), (8,), scale))


NETWORK = (3, 8, 16, 16), (8, 8, 3, 3), (8,)


def test_a_network_against_pytorch(kernels):
    torch = pytest.importorskip("torch")
    found = value_and_gradients(functools.partial(network, F), drawn(*NETWORK))
    operands = [torch.tensor(array, requires_grad=True) for array in drawn(*NETWORK)]
    value = network(torch.nn.functional, *operands)
    value.backward(torch.tensor(drawn(value.shape, seed=1)[0]))
    for own, other in zip(found, [value.detach(), *[operand.grad for operand in operands]], strict=True):
        np.testing.assert_allclose(own.numpy(), other.numpy(), rtol=0, atol=1e-11)
    assert kernels.count("convolve_for_weights") == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_gets_the_same_bits(threads):
    def bits():
        return [own.numpy().tobytes() for own in value_and_gradients(functools.partial(network, F), drawn(*NETWORK))]

    threads(3)
    wanted = bits()
    if not (child := os.fork()):
        try:
            os._exit(bits() != wanted)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "shapes", [(IMAGES, (65, 6, 1, 1)), ((2, 2, 7, 7), (256, 2, 3, 3)), ((2, 2, 9000), (3, 2, 3))], ids=str
)
def test_blas_keeps_the_convolutions_at_which_it_is_quicker(shapes, kernels):
    convolved(padding="same")(*map(gk.tensor, drawn(*shapes)))
    assert kernels == []


def test_convolutions_of_random_geometry(monkeypatch, kernels):
    monkeypatch.setattr(convolution, "_suits", lambda *axes: True)
    random = np.random.default_rng(1)
    for _ in range(150):
        size, stride, dilation, padding = (random.integers(low, 5, 2) for low in (1, 1, 1, 0))
        lengths = np.maximum((size - 1) * dilation + 1 - 2 * padding, 1) + random.integers(0, 9, 2)
        batch, inputs, outputs = random.integers(1, 11, 3)
        function = convolved(stride=stride.tolist(), dilation=dilation.tolist(), padding=padding.tolist())
        arrays = drawn((batch, inputs, *lengths), (outputs, inputs, *size))
        assert_agrees(functools.partial(value_and_gradients, function, arrays))
    assert kernels.count("convolve_for_weights") == 150


@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors(flags, monkeypatch):
    if toolchain.find_toolchain().vector_bytes < 32:
        pytest.skip("this processor has no narrower vectors")
    monkeypatch.setenv("GRADKILN_CFLAGS", flags)
    for function, *shapes in LAYERS.values():
        assert_agrees(functools.partial(value_and_gradients, function, drawn(*shapes, dtype=np.float32)), 5e-6)


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_what_where_did_not_select_adds_zero_through_an_activation(name):
    gradient = gk.grad(lambda x: gk.where(x > 0, LAYERS[name][0](gk.sqrt(x)), 0).sum())(gk.tensor([-1.0, 4.0]))
    assert gradient[0] == 0 < gradient[1]


def test_what_where_did_not_select_adds_zero_to_the_weights_of_a_norm():
    x, weight = drawn((4, 16), (16,))
    x[1], kept = np.nan, gk.tensor([[True], [False], [True], [True]])
    found = gk.grad(lambda weight: gk.where(kept, F.layer_norm(gk.tensor(x), 16, weight), 0).sum())(gk.tensor(weight))
    np.testing.assert_allclose(found.numpy(), F.layer_norm(gk.tensor(x[[0, 2, 3]]), 16).sum(axis=0).numpy())

    def rooted(weight):
        return gk.where(weight > 0, F.layer_norm(gk.tensor(x[2:]), 16, gk.sqrt(weight)), 0).sum()

    assert (gk.grad(rooted)(gk.tensor(weight)).numpy()[weight < 0] == 0).all()


def test_the_first_of_equal_maxima_takes_the_gradient():
    gradient = gk.grad(lambda x: F.max_pool1d(x, 2).sum())(gk.tensor([[1, 1, np.nan, np.nan, -np.inf, -np.inf, 0, 2]]))
    assert gradient.tolist() == [[1, 0, 1, 0, 1, 0, 0, 1]]


def test_a_norm_of_many_values_with_a_large_offset():
    (x,) = drawn((2, 1, 500_000), dtype=np.float32)
    x += 1000
    wanted = (x - x.mean(dtype=np.float64)) / x.std(dtype=np.float64)
    np.testing.assert_allclose(batch_norm(gk.tensor(x)).numpy(), wanted, atol=2e-4)


@pytest.mark.parametrize("kind", [gk.nn.BatchNorm2d, gk.nn.InstanceNorm2d])
def test_running_statistics(kind):
    def compute():
        norm = kind(6, track_running_stats=True).to(gk.float64)
        norm(gk.tensor(drawn(IMAGES)[0]))
        return norm.running_mean, norm.running_var

    assert_agrees(compute)


def test_a_later_write_changes_no_gradient():
    def overwriting(x, weight):
        x = x * 1
        y = F.conv2d(x, weight)
        x[0] = 0
        y[1] *= 2
        return F.relu(y, inplace=True)

    assert_agrees(lambda: value_and_gradients(overwriting, drawn(IMAGES, (4, 6, 2, 2))))


def test_traces_and_small_tensors_use_no_kernel(kernels, monkeypatch, on_numpy):
    x = gk.tensor(drawn(IMAGES)[0])
    gk.vmap(F.gelu)(x)
    gk.jit(lambda: F.gelu(gk.ones(9)) + F.gelu(x).sum())()
    monkeypatch.setattr(layer, "LARGE", x.size + 1)
    F.gelu(x)
    assert library.library_for.cache_info().misses == 0


def test_check_numerics_sees_inside_a_layer(kernels):
    with pytest.raises(FloatingPointError, match="standardize"), gk.debug.check_numerics():
        F.layer_norm(gk.ones((4, 16)), 16, eps=-1.0)
    assert kernels == []


@pytest.mark.parametrize("compiler", ["false", "no-such-program"])
def test_layers_work_without_a_compiler(compiler, kernels, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    function, *shapes = LAYERS["conv"]
    assert_agrees(lambda: value_and_gradients(function, drawn(*shapes)), 0)
    assert kernels == []
