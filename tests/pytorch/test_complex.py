"""Complex numbers and Fourier transforms: what PyTorch's tables do not try."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from export_support import Loaded
from pytorch_support import assert_close, both_ways, training
from torch import nn

import gradkiln as gk

draw = partial(torch.randn, dtype=torch.complex64)


class FourierLayer(nn.Module):
    """Mixes the channels of the lowest frequencies of an image."""

    def __init__(self):
        super().__init__()
        self.weight, self.beside = nn.Parameter(draw(2, 2, 3, 3) / 4), nn.Conv2d(2, 2, 1, bias=False)

    def forward(self, x):
        spectrum = torch.fft.rfft2(x)
        mixed = torch.zeros_like(spectrum)
        mixed[..., :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :3, :3], self.weight)
        return F.gelu(torch.fft.irfft2(mixed, s=x.shape[-2:]) + self.beside(x))


def fourier_training(make_optimizer):
    def batch(number):
        return torch.randn(2, 2, 8, 6), torch.randn(2, 2, 8, 6)

    return training(FourierLayer, lambda model, x, y: F.mse_loss(model(x), y), batch, make_optimizer, steps=4)


def test_a_fourier_layer_trains():
    both_ways(fourier_training(partial(torch.optim.Adam, lr=0.01, eps=1e-4)), traces=2)


def test_a_log_mel_front_end_is_exported(tmp_path):
    window, bank = torch.hann_window(40), torch.rand(6, 21)

    def log_mel(samples):
        return (bank @ torch.stft(samples, 40, 16, window=window, return_complex=True).abs() ** 2).clamp(1e-10).log10()

    gk.export_c(log_mel, torch.zeros(160), path=tmp_path)
    samples = torch.randn(160)
    assert_close(torch.from_numpy(Loaded(tmp_path).call("run", samples.numpy(), shape=(6, 11))), log_mel(samples))


def test_complex_arguments_and_weights_are_exported_as_pairs(tmp_path):
    layer, z = nn.Linear(3, 2, dtype=torch.complex64).eval(), draw(4, 3)
    gk.export_c(layer, z.conj(), path=tmp_path)
    found = Loaded(tmp_path).call("run", torch.view_as_real(z).numpy(), shape=(4, 2, 2))
    assert_close(torch.view_as_complex(torch.from_numpy(found)), layer(z).detach())


def written_through(view):
    def function(z):
        z = z.clone()
        view(z).mul_(3).add_(1)
        return z

    return function


def with_gradient(function):
    def run(z):
        y = function(z := z.detach().requires_grad_())
        return y.detach(), torch.autograd.grad((y + 1).abs().sum(), z)

    return run


def there_and_back(z):
    options = {"n_fft": 4, "hop_length": 1, "window": torch.hamming_window(4)}
    return torch.istft(torch.stft(z.imag, return_complex=True, **options) * z[:, :1, None], **options)


OF_ROWS = {
    "conjugate": lambda z: z.conj() * z.roll(1, 1) + z.mH.T,
    "negative part": lambda z: z.conj().imag.exp(),
    "product": lambda z: z @ z[:1].mH,
    "write to a conjugate": written_through(torch.conj),
    "write to a part": written_through(torch.imag),
    "write to a negative part": written_through(lambda z: z.conj().imag),
    "write to pairs": written_through(lambda z: torch.view_as_real(z)[:, 1:]),
    "numbers": lambda z: (z.real + 1j * z.imag.exp()) / (2 - 1j) + torch.fft.fftfreq(6, 0.1) * 2j,
    "polar": lambda z: torch.polar(z.real, z.imag) * z.angle() + torch.complex(z.imag, z.abs()),
    "transforms": lambda z: torch.fft.hfft(torch.fft.ifft(z, 7, norm="ortho")),
    "there and back": there_and_back,
}
NEED_FIXED_SIZES = ("there and back", "write to a conjugate", "write to a negative part")  # PyTorch's C++ reads them.


@pytest.mark.usefixtures("on_numpy")
class TestOnNumPy:
    @pytest.mark.parametrize("name", OF_ROWS)
    def test_values_and_gradients(self, name):
        def program(stage):
            function = stage(with_gradient(OF_ROWS[name]))
            return [function(draw(3, 6)) for _ in range(2)]

        both_ways(program, traces=1)

    @pytest.mark.parametrize("name", [own for own in OF_ROWS if own not in NEED_FIXED_SIZES])
    def test_batch_sizes_share_a_trace(self, name):
        def program(stage):
            function = stage(OF_ROWS[name], dynamic_axes={"z": {0: "batch"}})
            return [function(draw(rows, 6)) for rows in (3, 5)]

        both_ways(program, traces=1)

    @pytest.mark.parametrize(
        ("width", "options"),
        [(8, {}), (5, {"hop_length": 3, "normalized": True, "center": False}), (8, {"onesided": False})],
    )
    def test_signals_of_similar_lengths_share_a_trace(self, width, options):
        def spectrum(z):
            return torch.stft(
                z, 8, win_length=width, window=torch.blackman_window(width), return_complex=True, **options
            )

        def program(stage):
            function = stage(with_gradient(spectrum), dynamic_axes={"z": {0: "batch", 1: "time"}})
            return [function(torch.randn(shape)) for shape in ((2, 30), (3, 27), (5, 24))]

        both_ways(program, traces=1)

    @pytest.mark.parametrize(
        "optimizer",
        [partial(torch.optim.SGD, lr=0.1, momentum=0.9), partial(torch.optim.AdamW, foreach=True), torch.optim.RMSprop],
    )
    def test_optimizers(self, optimizer):
        def loss(model, z):
            return model(z).abs().square().mean()

        model = partial(nn.Linear, 3, 2, dtype=torch.complex64)
        both_ways(training(model, loss, lambda number: [draw(4, 3)], optimizer), traces=2)

    def test_rotary_embeddings(self):
        turns = torch.polar(torch.ones(5, 2), torch.outer(torch.arange(5.0), torch.tensor([1, 0.1])))

        def rotated(x):
            return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * turns).flatten(-2)

        def loss(model, x):
            queries, keys = model(x).chunk(2, -1)
            return F.scaled_dot_product_attention(rotated(queries), rotated(keys), x, is_causal=True).square().mean()

        model, optimizer = partial(nn.Linear, 4, 8), partial(torch.optim.SGD, lr=0.1)
        both_ways(training(model, loss, lambda number: [torch.randn(2, 5, 4)], optimizer), traces=2)

    def test_arguments_keep_their_signs(self):
        def program(stage):
            @stage
            def shift(z):
                z += 1
                return z * 1j

            tensors = [draw(3) for _ in range(6)]
            views = [lambda z: z, torch.conj, lambda z: z.conj().imag] * 2
            return [shift(view(z)) for view, z in zip(views, tensors)], tensors

        both_ways(program, traces=3)

    def test_results_are_views_as_in_pytorch(self):
        def program(stage):
            views = stage(
                lambda z, x: (z.imag, z.conj(), z.conj().imag, torch.view_as_complex(x), (w := z * 2), w.real)
            )
            found = []
            for at in range(2):
                found += [z := draw(5), x := torch.randn(4, 2), *views(z[at:][:3], x[at:][:2])]
                z *= 2j
                x += 1
                found[-2] += 1
            return found

        both_ways(program, traces=1)

    def test_state_is_reached_in_both_types(self):
        def program(stage):
            z = draw(4)
            parts, mirrored = torch.view_as_real(z), z.conj()

            @stage
            def step(x):
                parts[1:].mul_(x)
                return mirrored.add_(1j) * z.view(torch.float32)[2]

            return [step(torch.randn(2)) for _ in range(3)], z

        both_ways(program, traces=1)

    def test_a_compiled_part_has_pytorchs_gradient(self):
        def program(stage):
            layer, z = nn.Linear(3, 2, dtype=torch.complex64), draw(4, 3, requires_grad=True)
            (stage(layer)(z).conj() * draw(4, 2)).real.sum().backward()
            return z.grad, layer.weight.grad

        both_ways(program)

    def test_python_gets_each_calls_values(self):
        def program(stage):
            values = stage(lambda z: (z[0].item(), z.tolist(), complex(z[1])))
            return [values(draw(2)) for _ in range(3)]

        both_ways(program, is_quick=False)

    def test_a_float_that_changes_is_an_input(self):
        def program(stage):
            scale = stage(lambda z, factor: z * factor)
            return [scale(draw(2), factor) for factor in (0.5, 1.5, 2.5)]

        both_ways(program, traces=1)

    def test_draws_have_pytorchs_moments(self):
        normal, uniform = gk.jit(lambda z: (torch.randn_like(z), torch.rand_like(z)))(draw(20000))
        assert np.allclose(torch.view_as_real(normal).T.cov(), np.eye(2) / 2, atol=0.03)
        assert np.allclose(torch.view_as_real(uniform).T.cov(), np.eye(2) / 12, atol=0.005)
        assert abs(normal.mean()) < 0.03 and abs(uniform.mean() - (0.5 + 0.5j)) < 0.02

    @pytest.mark.parametrize(
        "function",
        [lambda z: torch.linalg.solve(z, z[0].exp(), left=False), torch.det, lambda z: torch.linalg.lu(z[:, 1:])[2]],
    )
    def test_factors(self, function):
        def program(stage):
            compiled = stage(with_gradient(function))
            return [compiled(draw(2, 4, 4)) for _ in range(2)]

        both_ways(program, traces=1)

    def test_an_argument_that_becomes_a_lazy_conjugate(self):
        def program(stage):
            solve = stage(lambda a, b, out: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b, left=False, out=out))
            outs = [draw(2, 3) for _ in range(3)]
            return [solve(draw(3, 3), draw(2, 3), out).clone() for out in outs], outs

        both_ways(program, is_quick=False)

    def test_what_has_no_rule_for_them_is_refused(self):
        with pytest.raises(NotImplementedError, match=r"linalg_lstsq.*complex"):
            gk.jit(torch.linalg.lstsq)(draw(2, 2), draw(2, 2))
