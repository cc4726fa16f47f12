"""Complex numbers, against NumPy for values and PyTorch for derivatives."""

import pickle

import numpy as np
import pytest
from export_support import run_self_test
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk
from gradkiln import nn, optim

torch = pytest.importorskip("torch")


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]


UNARY = "sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh abs sign"
CUTS = [complex(*pair) for size in (0.5, -0.5, 3, -3) for zero in (0.0, -0.0) for pair in ((size, zero), (zero, size))]


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex64", 3e-6), ("complex128", 1e-13)])
def test_compiled_elementwise_functions_also_on_their_branch_cuts(dtype, tolerance):
    z = np.concatenate([numbers(40), 9 * numbers(20), CUTS, [0]]).astype(dtype)
    w = numbers(len(z), seed=1).astype(dtype)

    def everything(xp, z, w):
        others = [z * w, z / w, w**z, z**w, z**5, w**-3, 2 - z * 1j, z == w, xp.angle(z), xp.round(z), xp.conj(z)]
        return [getattr(xp, name)(z) for name in UNARY.split()] + others

    with np.errstate(all="ignore"):
        expected = everything(np, z.astype(complex), w.astype(complex))
    for found, wanted in zip(gk.jit(lambda z, w: everything(gk, z, w))(gk.asarray(z), gk.asarray(w)), expected):
        assert found.dtype in (dtype, z.real.dtype, bool)
        assert_allclose(found, wanted, rtol=10 * tolerance, atol=tolerance)


def test_log1p_and_expm1_near_zero(staged):
    z = numbers(5) * 1e-12
    for function, second in ((gk.log1p, -0.5), (gk.expm1, 0.5)):
        assert_allclose(staged(function)(gk.asarray(z)), z + second * z * z, rtol=1e-15)


def loss(xp, z, x):
    w = z * x + xp.conj(z) / (2 + x * x)
    smooth = sum(getattr(xp, name)(w * 0.3) for name in UNARY.split())
    mixed = (smooth @ z.T).sum(0).cumsum(0) * xp.exp(1j * x[:3]) + xp.angle(z[:, 0]) * z.imag.prod(1)
    return xp.abs(mixed).sum() + xp.linalg.norm(z) + xp.mean(w**2).real


def test_backward_follows_pytorch_and_grad_is_its_conjugate(staged, monkeypatch):
    arrays = numbers(3, 4), numbers(4).real
    theirs = [torch.tensor(own, requires_grad=True) for own in arrays]
    monkeypatch.setattr(torch, "sign", torch.sgn)
    loss(torch, *theirs).backward()
    ours = [gk.tensor(own, requires_grad=True) for own in arrays]
    staged(lambda: loss(gk, *ours).backward())()
    slopes = staged(gk.grad(lambda z, x: loss(gk, z, x), (0, 1)))(*map(gk.asarray, arrays))
    for tensor, slope, other in zip(ours, slopes, theirs):
        assert_allclose(tensor.grad, other.grad, rtol=1e-10)
        assert_allclose(slope, other.grad.numpy().conj(), rtol=1e-10)


def test_second_derivatives_in_both_modes():
    gk.check_grads(
        lambda a, b, x: loss(gk, a + 1j * b, x), (numbers(3, 4).real, numbers(3, 4).imag, numbers(4).real), order=2
    )


def test_jacobians_and_holomorphic_functions():
    z, x = gk.asarray(numbers(3)), gk.asarray(numbers(3).real)
    assert_allclose(gk.jacrev(lambda x: gk.exp(1j * x))(x), np.diag(1j * np.exp(1j * x.numpy())))
    assert_allclose(gk.jacfwd(lambda z: abs(z) ** 2)(z), np.diag(2 * z.numpy().conj()))
    assert_allclose(gk.jacfwd(gk.sin, holomorphic=True)(z), np.diag(np.cos(z.numpy())))
    assert_allclose(gk.grad(gk.sin, holomorphic=True)(1 + 2j), np.cos(1 + 2j))
    for transform in (gk.grad, gk.jacobian):
        with pytest.raises(TypeError, match="holomorphic=True"):
            transform(lambda z: z.sum())(z)


def test_loops_branches_vmap_and_callbacks(staged):
    def run(z, steps):
        last, path = gk.scan(lambda c, step: (c * z + step, gk.cond(step.real > 0, lambda: c, lambda: 1j)), 0j, steps)
        count = gk.while_loop(lambda c: abs(c[0]) < 50, lambda c: (c[0] * (z + 4), c[1] + 1), (z, 0))[1]
        return last, path, count, gk.pure_callback(np.conj, z, z), gk.cumprod(steps)

    points, steps = numbers(9), numbers(4, seed=1)
    found = staged(gk.vmap(run, (0, None)))(gk.asarray(points), gk.asarray(steps))
    paths = np.array([[np.polyval(steps[:count], z) for count in range(4)] for z in points])
    counts = np.ceil(np.log(50 / abs(points)) / np.log(abs(points + 4)))
    expected = np.polyval(steps, points), np.where(steps.real > 0, paths, 1j), counts, points.conj()
    for own, wanted in zip(found, [*expected, np.tile(np.cumprod(steps), (9, 1))], strict=True):
        assert_allclose(own, wanted, rtol=1e-12)


def test_the_parts_are_views(staged):
    z = gk.asarray(numbers(3))

    def change():
        z.real[1:] = 0
        z.imag[0] *= 2

    staged(change)()
    expected = numbers(3)
    expected.real[1:], expected.imag[0] = 0, 2 * expected.imag[0]
    assert_array_equal(z, expected)


def test_types():
    single, double = gk.ones(2), gk.ones(2, gk.float64)
    assert [(own * 1j).dtype for own in (single, double, gk.arange(2))] == [gk.complex64, gk.complex128, gk.complex64]
    assert (single * 1j + double).dtype == gk.complex128 and gk.tensor([1, 2j]).dtype == gk.complex64
    assert complex(gk.tensor(1 + 2j)) == 1 + 2j and gk.var(gk.tensor([1j, -1j])).item() == 1
    assert_allclose(gk.linspace(0, 2j, 3), [0, 1j, 2j])


@pytest.mark.parametrize(
    "call",
    [
        *[gk.max, gk.sort, gk.argmin, gk.floor, gk.sigmoid, gk.softmax, gk.special.erf, gk.median, gk.relu],
        *[lambda z: z < 1, lambda z: z % 2, lambda z: gk.clip(z, 0, 1), lambda z: gk.maximum(z, 0)],
        *[lambda z: z.astype("float32"), lambda z: gk.tensor(z.numpy(), "float64"), lambda z: gk.zeros(2).copy_(z)],
        lambda z: nn.Linear(2, 2)(z),
        lambda z: gk.tensor([z.numpy()], "float32"),
    ],
)
def test_the_imaginary_part_is_never_dropped_in_silence(call):
    with pytest.raises(TypeError, match="complex"):
        call(gk.tensor([1j, 2]))


def test_linear_algebra_and_its_derivatives(staged):
    a, b = numbers(2, 3, 3), numbers(2, 3, 2, seed=1)

    def results(xp, a, b):
        linalg, positive = xp.linalg, a @ xp.conj(a.mT)
        values, vectors = linalg.eigh(positive)
        found = [linalg.solve(a, b), linalg.inv(a), linalg.det(a), *linalg.slogdet(a), linalg.cholesky(positive)]
        found += [linalg.pinv(b), linalg.svdvals(b), linalg.eigvalsh(positive), values, xp.abs(vectors)]
        return [*found, linalg.vecdot(b, b * 2j), linalg.matrix_power(a, -2), linalg.matrix_norm(a, ord=1)]

    def total(xp, a, b):
        return sum(xp.abs(own + 1).sum() for own in results(xp, a, b))

    theirs = [torch.tensor(own, requires_grad=True) for own in (a, b)]
    expected = [own.detach().resolve_conj() for own in results(torch, *theirs)]
    expected += [own.numpy().conj() for own in torch.autograd.grad(total(torch, *theirs), theirs)]
    found = staged(lambda *given: [*results(gk, *given), *gk.grad(total, (1, 2))(gk, *given)])(
        gk.asarray(a), gk.asarray(b)
    )
    for own, wanted in zip(found, expected, strict=True):
        assert_allclose(own, wanted, rtol=1e-8, atol=1e-10)


def test_qr_and_svd_have_values_but_no_derivative():
    b = gk.asarray(numbers(3, 2))
    (q, r), (u, s, vh) = gk.linalg.qr(b), gk.linalg.svd(b, full_matrices=False)
    assert_allclose(gk.stack([q @ r, u * s @ vh]), [b.numpy()] * 2)
    with pytest.raises(TypeError, match="no derivative for complex"):
        gk.grad(lambda b: abs(gk.linalg.qr(b).R).sum())(b)


@pytest.mark.parametrize(("kind", "settings"), [("Adam", {}), ("SGD", {"momentum": 0.9}), ("RMSprop", {})])
def test_optimisers(kind, settings, staged):
    def trainer(xp, package, stage):
        z = xp.tensor(numbers(4), requires_grad=True)
        optimizer = getattr(package, kind)([z], lr=0.05, **settings)

        def step():
            optimizer.zero_grad()
            (abs(z * z - 1j) ** 2).sum().backward()
            xp.nn.utils.clip_grad_norm_([z], 2.0)
            optimizer.step()

        run = stage(step)
        for _ in range(4):
            run()
        return z.detach()

    assert_allclose(trainer(gk, optim, staged), trainer(torch, torch.optim, lambda own: own), rtol=1e-9)


def test_files(tmp_path):
    saved = {"single": gk.asarray(numbers(2, 3), "complex64"), "double": gk.asarray(numbers()), "real": gk.ones(2)}
    gk.save(saved, tmp_path / "numbers")
    for loaded in (gk.load(tmp_path / "numbers"), pickle.loads(pickle.dumps(saved))):
        for name, tensor in saved.items():
            assert_array_equal(loaded[name].numpy(), tensor.numpy(), strict=True)


@pytest.mark.parametrize("weights", ["const", "file"])
def test_exported_arguments_weights_and_state(weights, tmp_path):
    matrix, total = gk.asarray(numbers(4, 4), "complex64"), gk.zeros(4, gk.complex64)

    def run(z):
        total[...] += matrix @ z
        return gk.exp(total * 0.1)

    example = gk.asarray(numbers(4), "complex64")
    run_self_test(gk.export_c(run, example, path=tmp_path, weights=weights, self_test=True))
    assert "float[4][2]" in (tmp_path / "model.h").read_text()


def test_a_numpy_scalar_has_its_own_type(staged):
    z = gk.ones(2, gk.complex64)
    assert staged(lambda c: c * z)(np.complex128(1j)).dtype == (np.complex128(1j) * z.numpy()).dtype


def test_a_graph_file_takes_complex_inputs(tmp_path):
    z = gk.asarray(numbers(5))
    gk.save_graph(lambda x: gk.fft.fft(x), tmp_path / "graph.gk", z)
    assert_allclose(gk.load_graph(tmp_path / "graph.gk")(z), np.fft.fft(z.numpy()))
