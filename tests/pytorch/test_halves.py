"""float16, bfloat16 and autocast."""

import math
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from export_support import Loaded
from pytorch_support import assert_close, both_ways, training
from torch import nn

import gradkiln as gk

BOTH = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def network(dtype):
    return nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3)).to(
        dtype
    )


def classifying(dtype, make_optimizer):
    def batch(number):
        return torch.randint(50, (8,)), torch.randint(3, (8,))

    return training(partial(network, dtype), lambda model, x, y: F.cross_entropy(model(x), y), batch, make_optimizer)


def test_a_network_trains():
    both_ways(classifying(torch.bfloat16, partial(torch.optim.SGD, lr=0.1)), torch.finfo(torch.bfloat16).eps, traces=2)


@BOTH
def test_weights_are_exported_in_half_the_room(tmp_path, dtype):
    model, words = network(dtype).eval(), torch.randint(50, (8,))
    summary = str(gk.export_c(model, words, path=tmp_path))
    room = int(re.search(r"constants: ([\d,]+) bytes", summary)[1].replace(",", ""))
    assert room < 2.5 * sum(own.numel() for own in model.parameters())
    found = Loaded(tmp_path).call("run", words.numpy(), shape=(8, 3))
    assert_close(torch.from_numpy(found), model(words).detach().float(), torch.finfo(dtype).eps / 10)


EXACT = {
    "each step": lambda x, y: (x * y + x) / y - x,
    "numbers": lambda x, y: (x + 0.1, x * 0.1, x / 0.3, 0.7 - x, 0.7 / x, x % 0.3, x // 0.3),
    "comparisons": lambda x, y: (x == 0.1, x > 0.1, x <= torch.tensor(0.1), torch.isin(x, 0.1), F.hardshrink(x, 0.1)),
    "quotients": lambda x, y: (torch.div(x, y, rounding_mode="trunc"), torch.div(x, 0.1, rounding_mode="trunc")),
    "other types": lambda x, y: (x + y.float(), x + torch.arange(4000, 4000 + len(x)), x * y[0].double(), x.int()),
    "truths": lambda x, y: (x * True, x == False, torch.isin(x, y, invert=True)),  # noqa: E712
    "limits": lambda x, y: (x / 0).nan_to_num(),
    "sum in the type": lambda x, y: (x.float()[:2] * 1.003).sum(dtype=x.dtype),
}


@pytest.mark.usefixtures("on_numpy")
class TestOnNumPy:
    @BOTH
    def test_rounding_is_exact(self, dtype):
        bits = (np.arange(0, 2**19, 3, dtype=np.uint32)[:, None] << 13) + np.array([0, 1, 0x1000, 0x1FFF], np.uint32)
        x = torch.cat([torch.from_numpy(bits.view(np.float32)).flatten(), torch.tensor([math.inf, -math.inf])])
        both_ways(lambda stage: stage(lambda x: x.to(dtype))(x), tolerance=0, traces=1)

    @BOTH
    @pytest.mark.parametrize("name", EXACT)
    def test_operations_round_as_pytorchs(self, name, dtype):
        def program(stage):
            x, y = torch.randn(2, 500).to(dtype)
            x[0] = 0.1
            return stage(EXACT[name])(x, y)

        both_ways(program, tolerance=0, traces=1)

    @BOTH
    def test_floats_that_change_round_as_constants_do(self, dtype):
        def program(stage):
            # From zero, so that PyTorch's fused multiply-add rounds as a product does.
            function = stage(lambda x, y, rate: (x * rate, x + rate, x / rate, x > rate, (x * 0).lerp(y, rate / 2)))
            return [function(*torch.randn(2, 64).to(dtype), rate) for rate in (0.1, 0.3, 0.7)]

        both_ways(program, tolerance=0, traces=1)

    @BOTH
    @pytest.mark.parametrize("fused", [False, True])
    def test_adam(self, dtype, fused):
        both_ways(
            classifying(dtype, partial(torch.optim.AdamW, eps=1e-3, fused=fused)), torch.finfo(dtype).eps, traces=2
        )

    @BOTH
    def test_arguments_are_written_and_sizes_vary(self, dtype):
        def program(stage):
            double = stage(lambda x: x.mul_(2).T + 1, dynamic_axes={"x": {0: "rows"}})
            return [(double(x := torch.randn(rows, 3).to(dtype)), x) for rows in (2, 5, 4)]

        both_ways(program, tolerance=0, traces=1)

    @BOTH
    def test_a_compiled_part_has_a_gradient(self, dtype):
        def program(stage):
            layer, x = nn.GRU(3, 2).to(dtype), torch.randn(4, 3, dtype=dtype, requires_grad=True)
            stage(layer)(x)[0].float().square().sum().backward()
            return x.grad, layer.weight_hh_l0.grad

        both_ways(program, torch.finfo(dtype).eps)

    @BOTH
    def test_python_gets_each_calls_values(self, dtype):
        value = gk.jit(lambda x: x.sum().item() * 2)
        assert [value(torch.tensor([x], dtype=dtype)) for x in (1.0, 2.5)] == [2, 5] and value.trace_count == 1

    @BOTH
    def test_uniform_draws_stay_below_one(self, dtype):
        draws = gk.jit(torch.rand_like)(torch.zeros(50000, dtype=dtype))
        assert draws.dtype is dtype and 0.99 < draws.max() < 1 and abs(draws.float().mean() - 0.5) < 0.01

    @BOTH
    def test_autocast_inside_a_step(self, dtype):
        def loss(model, x, y):
            with torch.autocast("cpu", dtype):
                return F.cross_entropy(model(x), y)

        def batch(number):
            return torch.randint(50, (8,)), torch.randint(3, (8,))

        program = training(partial(network, torch.float32), loss, batch, partial(torch.optim.SGD, lr=0.1))
        both_ways(program, torch.finfo(dtype).eps, traces=2)

    def test_what_pytorch_rounds_too_early_is_refused(self):
        with pytest.raises(NotImplementedError, match=r"histc.*float32"):
            gk.jit(torch.histc)(torch.randn(5).bfloat16())

    @pytest.mark.skipif(hasattr(torch, "bcomplex32"), reason="this PyTorch gives a type that it cannot multiply")
    def test_a_complex_factor_widens(self):
        both_ways(lambda stage: stage(lambda x: x * 0.1j)(torch.randn(5).bfloat16()))

    def test_autocast_around_calls(self):
        def program(stage):
            layer = nn.Linear(4, 3)
            predict, found = stage(layer), []
            for is_on in (True, False, True):
                with torch.autocast("cpu", enabled=is_on):
                    found += [layer(torch.randn(2, 4)), predict(torch.randn(2, 4)), predict(torch.randn(5, 4))]
                    (found[-1].sum() + layer(torch.randn(2, 4)).sum()).backward()
                layer.weight.data += 1
            return found, layer.weight.grad

        both_ways(program, torch.finfo(torch.bfloat16).eps)

    def test_recurrent_layers_under_autocast_are_refused(self):
        with torch.autocast("cpu"), pytest.raises(NotImplementedError, match="lstm cannot be compiled under autocast"):
            gk.jit(nn.LSTM(2, 2))(torch.randn(3, 2))
