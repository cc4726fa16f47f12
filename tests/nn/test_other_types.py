"""Layers and optimisers on half-size floats and complex numbers."""

import copy

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "make",
    [lambda: nn.GRU(3, 2), lambda: nn.LSTM(3, 2), lambda: nn.Recurrence(nn.GRUCell(3, 2), 2, trainable_state=True)],
)
def test_recurrent_layers_compute_in_float32(make, dtype):
    layer, x = make().to(dtype), gk.random.normal(size=(2, 2, 3))
    np.testing.assert_array_equal(layer(x)[0].detach(), copy.deepcopy(layer).float()(x)[0].detach())


def test_a_recurrent_weights_gradient_is_summed_in_float32():
    layer = nn.RNN(1, 2).bfloat16()
    reference = copy.deepcopy(layer).float()
    for own in (layer, reference):
        own(gk.ones((1000, 1, 1)))[0].sum().backward()
    np.testing.assert_allclose(layer.weight_hh_l0.grad.float(), reference.weight_hh_l0.grad, rtol=2**-8)


def test_half_size_weights_can_be_drawn_again():
    layer = nn.Linear(100, 4).half()
    layer.reset_parameters()
    assert layer.weight.dtype == gk.float16 and 0.05 < abs(layer.weight).max() < 0.101


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_sparse_adam_moves_only_the_rows_that_were_read(dtype, is_compiled):
    table = nn.Parameter(gk.ones((3, 2), dtype))
    optimizer = optim.SparseAdam([table], lr=0.25)

    def step(indices):
        optimizer.zero_grad()
        F.embedding(indices, table).real.sum().backward()
        optimizer.step()

    (gk.jit(step) if is_compiled else step)(np.array([2, 0, 2]))
    np.testing.assert_allclose(table[:, 0].tolist(), [0.75, 1, 0.75], rtol=1e-6)


def test_adagrad_starts_both_parts_from_its_accumulator():
    z = nn.Parameter(gk.zeros(1, gk.complex128))
    z.grad = gk.asarray(np.array([3 + 3j]))
    optim.Adagrad([z], lr=1, initial_accumulator_value=16).step()
    np.testing.assert_allclose(z.item(), -0.6 - 0.6j)


@pytest.mark.parametrize(
    "call",
    [
        *[F.relu, F.relu6, F.hardtanh, F.tanh, F.gelu, nn.Linear(2, 2), nn.Threshold(0, 0)],
        *[nn.MaxPool1d(2), nn.AdaptiveMaxPool1d(1), lambda z: F.pool_over_time(z, "max")],
    ],
)
def test_complex_input_is_refused(call):
    with pytest.raises(TypeError, match="needs real numbers"):
        call(gk.tensor([[[1j, 2]]]))
