"""Fourier transforms, against NumPy and PyTorch."""

import numpy as np
import pytest
from export_support import run_self_test
from numpy.testing import assert_allclose

import gradkiln as gk


def signal(*shape, is_complex=True):
    parts = np.random.default_rng(0).normal(size=(2, *shape))
    return parts[0] + 1j * parts[1] if is_complex else parts[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex64", 1e-6), ("complex128", 3e-15)])
def test_compiled_at_any_length(dtype, tolerance, threads):
    threads(3)
    rows = [signal(3, length).astype(dtype) for length in (1, 2, 3, 4, 6, 8, 16, 45, 61, 67, 128, 400, 1009, 8192)]
    found = gk.jit(lambda rows: [(gk.fft.fft(own), gk.fft.ifft(own)) for own in rows])(list(map(gk.asarray, rows)))
    for own, pair in zip(rows, found):
        for result, wanted in zip(pair, (np.fft.fft(own.astype(complex)), np.fft.ifft(own.astype(complex)))):
            assert result.dtype == dtype
            assert np.linalg.norm(result.numpy() - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("name", "fft ifft rfft irfft hfft ihfft fftn ifftn rfftn irfftn fft2 irfft2".split())  # noqa: SIM905
def test_every_form(name, norm):
    x = signal(3, 6, 5, is_complex=not name.startswith(("rfft", "ihfft")))
    many = [{}, {"s": (4, 7), "axes": (2, 0)}, {"s": (8, 2), "axes": (1, 2)}]
    for settings in many if name[-1] in "n2" else [{}, {"n": 9, "axis": 1}, {"n": 2}]:
        found = getattr(gk.fft, name)(gk.asarray(x), norm=norm, **settings)
        assert_allclose(found, getattr(np.fft, name)(x, norm=norm, **settings), atol=1e-13, strict=True)


@pytest.mark.parametrize("count", [1, 4, 7])
def test_frequencies_and_shifts(count):
    for name in ("fftfreq", "rfftfreq"):
        assert_allclose(getattr(gk.fft, name)(count, d=0.1), getattr(np.fft, name)(count, 0.1), rtol=1e-6)
    for name in ("fftshift", "ifftshift"):
        assert_allclose(getattr(gk.fft, name)(signal(count, 3)), getattr(np.fft, name)(signal(count, 3)))


def filtered(xp, x, gain):
    spectrum = xp.fft.rfft2(x, norm="ortho") * gain
    return (xp.fft.irfft2(spectrum, s=x.shape) ** 3).sum() + xp.abs(xp.fft.hfft(gain, n=7)).sum()


def test_derivatives(staged):
    torch = pytest.importorskip("torch")
    arrays = signal(5, 6, is_complex=False), signal(4)
    theirs = [torch.tensor(own, requires_grad=True) for own in arrays]
    found = staged(gk.grad(lambda *given: filtered(gk, *given), (0, 1)))(*map(gk.asarray, arrays))
    for own, wanted in zip(found, torch.autograd.grad(filtered(torch, *theirs), theirs)):
        assert_allclose(own, wanted.numpy().conj(), rtol=1e-10)


def test_second_derivatives_and_vmap():
    x = signal(2, 5, 6, is_complex=False)
    gk.check_grads(gk.vmap(lambda x: filtered(gk, x, gk.asarray(signal(4)))), (x,), order=2)


def test_the_number_of_rows_may_vary(poisoned):
    function = gk.jit(lambda x: gk.fft.rfft(x).sum(0), dynamic_axes={"x": {0: "rows"}}, max_sizes={"rows": 9})
    for x in (signal(rows, 12, is_complex=False) for rows in (5, 2, 9)):
        assert_allclose(function(gk.asarray(x)), np.fft.rfft(x).sum(0), atol=1e-12)
    assert function.compile_count == 1


def test_bad_input():
    for call, error, message in [
        (lambda: gk.fft.rfft([1j, 2]), TypeError, "needs real"),
        (lambda: gk.fft.fft([1.0], norm="none"), ValueError, "ortho"),
        (lambda: gk.fft.irfft([1.0]), ValueError, "0 points"),
        (lambda: gk.fft.fftn(gk.ones((2, 2)), s=(2,), axes=(0, 1)), ValueError, "one length for each"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("target", ["scalar", "host"])
def test_a_log_mel_front_end_exports(target, tmp_path):
    samples = signal(4000, is_complex=False).astype(np.float32)
    frames, window = np.arange(23)[:, None] * 160 + np.arange(400), np.hanning(400).astype(np.float32)
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, 42) - 1)
    bank = np.float32([np.interp(np.fft.rfftfreq(400, 1 / 16000), edges[at : at + 3], [0, 1, 0]) for at in range(40)])

    def log_mel(samples, xp=gk):
        return xp.log(abs(xp.fft.rfft(samples[frames] * window)) ** 2 @ bank.T + 1e-6)

    assert_allclose(gk.jit(log_mel)(gk.asarray(samples)), log_mel(samples, np), atol=1e-4)
    run_self_test(gk.export_c(log_mel, gk.asarray(samples), path=tmp_path, target=target, self_test=True))
