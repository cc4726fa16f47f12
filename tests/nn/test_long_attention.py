"""Attention in blocks, against PyTorch and against the plain products."""

import numpy as np
import pytest
from export_support import run_self_test
from numpy.testing import assert_allclose
from schedules import program_of

import gradkiln as gk
from gradkiln import nn
from gradkiln.nn import functional as F
from gradkiln.nn.functional import attention

torch = pytest.importorskip("torch")
RANDOM = np.random.default_rng(0)
QUERIES, KEYS = 70, 203
PADDING = np.arange(KEYS) < np.reshape([KEYS, 40], (2, 1, 1, 1))
BAND = abs(np.arange(QUERIES)[:, None] * 2 - np.arange(KEYS)) < 9
BAND[5] = False
MASKS = {
    "none": None,
    "padding": PADDING,
    "band": BAND,
    "added": np.where(RANDOM.random((3, QUERIES, KEYS)) < 0.2, -np.inf, RANDOM.normal(size=(3, QUERIES, KEYS))),
    "lowest": np.where(BAND, 0, np.finfo(np.float32).min),
}


def operands(dtype=np.float64, leading=(2, 3), queries=QUERIES, keys=KEYS):
    shapes = [(queries, 7), (keys, 7), (keys, 18), (queries, 18)]
    return [np.random.default_rng(seed).normal(size=leading + own).astype(dtype) for seed, own in enumerate(shapes)]


def with_gradients(q, k, v, cotangent, *others, **settings):
    result, pull = gk.vjp(lambda *given: F.scaled_dot_product_attention(*given, *others, **settings), q, k, v)
    return result, *pull(cotangent)


def in_pytorch(arrays, mask=None, **settings):
    *inputs, cotangent = [torch.tensor(own, dtype=torch.float64, requires_grad=True) for own in arrays]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        mask = None if mask is None else torch.tensor(mask)
        result = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, **settings)
    return [own.detach().numpy() for own in (result, *torch.autograd.grad(result, inputs, cotangent))]


def agree(found, expected, tolerance=1e-11):
    for own, wanted in zip(found, expected, strict=True):
        assert_allclose(np.asarray(own), np.asarray(wanted), rtol=tolerance, atol=tolerance)


def plainly(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "LONG_ATTENTION", 10**9)
        return function(*arguments)


@pytest.mark.parametrize("name", MASKS)
def test_masks(name, staged):
    arrays, mask = operands(), MASKS[name]
    found = staged(with_gradients)(*map(gk.asarray, arrays), None if mask is None else gk.asarray(mask))
    agree(found, in_pytorch(arrays, mask))


def test_one_long_causal_sequence_gives_the_same_bits_on_any_threads(threads):
    arrays, found = operands(np.float32, (), 777, 777), []
    for count in (1, 5):
        threads(count)
        found.append(gk.jit(with_gradients)(*map(gk.asarray, arrays), is_causal=True))
    for own in (found[0], with_gradients(*map(gk.asarray, arrays), is_causal=True)):
        agree(own, in_pytorch(arrays, is_causal=True), 1e-5)
    agree(*found, tolerance=0)


def test_dropout_draws_what_the_plain_products_draw(staged):
    def dropped(*tensors):
        return *with_gradients(*tensors, dropout_p=0.3, is_causal=True), gk.random.uniform()

    tensors = list(map(gk.asarray, operands()))
    expected = plainly(dropped, *tensors)
    gk.random.seed(0)
    agree(staged(dropped)(*tensors), expected)


def test_a_hidden_nan_spreads_as_in_the_plain_products(staged):
    arrays = operands()
    arrays[2][0, 0, -1, 0] = arrays[1][1, 1, -1, 0] = np.nan
    tensors = [*map(gk.asarray, arrays), None, 0.0, True]
    agree(staged(with_gradients)(*tensors), plainly(with_gradients, *tensors))


def test_higher_derivatives_a_mask_with_a_gradient_and_vmap(staged):
    def derivatives(q, k, v, cotangent, bias):
        def loss(q, bias):
            return (F.scaled_dot_product_attention(q, k, v, bias, is_causal=True) ** 2 * cotangent).sum()

        slope = gk.grad(loss)
        second = gk.grad(lambda q: (slope(q, bias) ** 2).sum())(q), gk.jvp(lambda q: slope(q, bias), (q,), (q,))[1]
        return *second, gk.grad(loss, 1)(q, bias), gk.vmap(slope, (0, None))(gk.stack([q, -q]), bias)

    tensors = [*map(gk.asarray, operands(leading=())), gk.asarray(RANDOM.normal(size=KEYS))]
    agree(staged(derivatives)(*tensors), plainly(derivatives, *tensors), 1e-9)


def test_run_time_sizes(poisoned):
    axes = {name: {0: "batch", 1: "length"} for name in ("q", "k", "v", "cotangent")}
    function = gk.jit(
        lambda q, k, v, cotangent: with_gradients(q, k, v, cotangent, is_causal=True),
        dynamic_axes=axes,
        max_sizes={"batch": 3, "length": 256},
    )
    for batch, length in [(2, 250), (3, 33), (2, 256)]:
        arrays = operands(leading=(batch,), queries=length, keys=length)
        agree(function(*map(gk.asarray, arrays)), in_pytorch(arrays, is_causal=True))
    assert function.compile_count == 1


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_layer_that_gives_no_weights(batch_first):
    layer = nn.MultiheadAttention(12, 3, batch_first=batch_first, dtype="float64")
    x = gk.asarray(RANDOM.normal(size=(2, KEYS, 12) if batch_first else (KEYS, 2, 12)))
    masks = {"key_padding_mask": gk.asarray(~PADDING[:, 0, 0]), "is_causal": True}
    agree([layer(x, x, x, need_weights=False, **masks)[0].detach()], [layer(x, x, x, **masks)[0].detach()])


def test_exported(tmp_path):
    def causal(q, k, v, cotangent):
        return with_gradients(q, k, v, cotangent, is_causal=True)

    tensors = map(gk.asarray, operands(np.float32, (2,)))
    run_self_test(gk.export_c(causal, *tensors, path=tmp_path, self_test=True), flags=["-O1"])


class TestSchedule:
    def test_memory_grows_linearly(self):
        def arena(length):
            shapes = [(8, length, 64)] * 4
            return program_of(lambda *given: with_gradients(*given, is_causal=True), *shapes).arena_bytes

        assert arena(4096) < 2.1 * arena(2048) < 150e6
