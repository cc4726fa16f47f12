"""The routines for `eigh`, `qr` and `svd`: as accurate as LAPACK, and with the signs and order of eager code."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from export_support import SANITIZED, STRICT, flags_for, run, run_self_test
from schedules import AVX2, program_of, statements

import gradkiln as gk
from gradkiln import linalg
from gradkiln.compiler.ir.statements import Call, Parallel
from gradkiln.primitives.linalg import routines


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def hard_matrices(height, width, dtype):
    """Graded, of short rank, with repeated values, huge, tiny, and with exact zeros."""
    count, a, limits = min(height, width), normal(height, width), np.finfo(dtype)
    left, right = (np.linalg.qr(normal(size, count + 1)[:, :count])[0] for size in (height, width))
    grades = np.geomspace(1, limits.eps**2, count)
    spectra = [grades, np.ones(count), np.arange(count) // 2, np.arange(count) == 0, 1 + 1e3 * limits.eps * grades]
    found = [(left * spectrum) @ other.T for spectrum in spectra for other in [right, left][: 1 + (height == width)]]
    for smallest in limits.eps**2, limits.tiny * 1e6:
        down, across = np.geomspace(1, smallest, height)[:, None], np.geomspace(1, smallest, width)
        found += [a * down, a * across, a * across[::-1], a * np.sqrt(down) * np.sqrt(across)]
    found += [a * (limits.max / 1e3), a * (limits.tiny * 1e6), a * np.sqrt(limits.max), a * np.sqrt(limits.tiny)]
    found += [a * 0, a * 0 + 1, np.triu(a), a * (a > 0.7), np.sign(a) * (abs(a) > 1), a * (np.arange(width) % 2)]
    found += [np.eye(height, width), np.eye(height, width, 1), -np.eye(height, width)[::-1], a]
    return np.array(found, dtype)


def assert_near(found, expected, a, roundings):
    """To so many roundings of the largest element in each matrix of `a`."""
    errors = abs(found - expected).reshape(len(a), -1).max(1)
    assert np.all(errors <= abs(a).max((1, 2)).astype(float) * (roundings * float(np.finfo(a.dtype).eps)))


def assert_orthonormal(columns, roundings):
    wide = columns.astype(float)
    np.testing.assert_allclose(
        wide.mT @ wide - np.eye(wide.shape[-1]), 0, atol=roundings * np.finfo(columns.dtype).eps, equal_nan=False
    )


def compiled(function, a, *, singly):
    """Its results on a stack, whose matrices are factored one at a time or side by side."""
    function = gk.jit(function)
    if singly:
        return [np.array(each) for each in zip(*[[own.numpy() for own in function(matrix)] for matrix in a])]
    return [own.numpy() for own in function(a)]


@pytest.fixture
def always_native(monkeypatch):
    for limits in routines._MOST_REFLECTING, routines._MOST_ROTATED:
        monkeypatch.setitem(limits, 1, 1 << 60)


@pytest.mark.parametrize(
    ("size", "dtype", "singly"), [(2, float, False), (4, np.float32, False), (7, float, False), (45, float, True)]
)
def test_eigh_of_hard_matrices(size, dtype, singly, always_native):
    a = hard_matrices(size, size, dtype)
    a = np.tril(a) + np.tril(a, -1).mT
    values, vectors, alone = compiled(lambda a: [*linalg.eigh(a), linalg.eigvalsh(a, "L")], a, singly=singly)
    assert values.dtype == vectors.dtype == dtype and np.all(np.diff(values) >= 0)
    np.testing.assert_array_equal(alone, values)
    assert_near(values, np.linalg.eigvalsh(a), a, 8 + 4 * size)
    assert_near((vectors.astype(float) * values[:, None]) @ vectors.mT, a, a, 8 + size)
    assert_orthonormal(vectors, 8 + size / 4)


@pytest.mark.parametrize(
    ("height", "width", "dtype", "full", "singly"),
    [
        (3, 3, float, True, False),
        (6, 4, np.float32, True, False),
        (3, 8, float, False, False),
        (5, 1, float, True, True),
        (40, 40, float, False, True),
        (300, 5, float, False, True),
    ],
)
def test_svd_and_qr_of_hard_matrices(height, width, dtype, full, singly, always_native):
    def factor(a):
        return [*linalg.svd(a, full), *linalg.qr(a, "complete" if full else "reduced")]

    a, count = hard_matrices(height, width, dtype), min(height, width)
    u, values, vh, q, r = compiled(factor, a, singly=singly)
    roundings = 12 + max(height, width)
    assert np.all(np.diff(values) <= 0) and np.all(values >= 0)
    assert_near(values, np.linalg.svdvals(a), a, 4 * roundings)
    assert_near((u[..., :count].astype(float) * values[:, None]) @ vh[:, :count], a, a, roundings)
    assert np.array_equal(r, np.triu(r)) and np.all(np.linalg.diagonal(r) >= 0)
    for column in range(width):  # Each is as accurate as its own size allows.
        own = a[..., column, None]
        assert_near(q.astype(float) @ r[..., column, None], own, np.maximum(abs(own), np.finfo(dtype).tiny), roundings)
    for basis in u, vh.mT, q:
        assert_orthonormal(basis, roundings)


def test_small_eigenvalues_of_a_graded_matrix_keep_their_digits():
    scales = np.geomspace(1, 1e-40, 5)
    core = np.eye(5) + 0.2
    values = gk.jit(linalg.eigvalsh)(core * scales * scales[:, None]).numpy()
    np.testing.assert_allclose(values[::-1], (np.diag(np.linalg.cholesky(core)) * scales) ** 2, rtol=1e-14)


def every_factor(a):
    return [*linalg.eigh(a @ a.mT), *linalg.svd(a), *linalg.qr(a, "complete"), linalg.pinv(a)]


@pytest.mark.parametrize("shape", [(37, 4, 4), (2, 5, 6), (3, 3, 7, 6), (1, 1)])
def test_compiled_factors_are_the_eager_ones(shape):
    a = normal(*shape)
    for found, expected in zip(gk.jit(every_factor)(a), every_factor(gk.asarray(a)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)


def test_rounding_decides_no_sign_in_matrices_of_small_integers():
    a = np.array(list(itertools.product([-1.0, 0, 1], repeat=9))).reshape(-1, 3, 3)
    values, eigenvalues = np.linalg.svdvals(a), np.linalg.eigvalsh(a + a.mT)
    a = a[(values[:, -1] > 0.01) & (np.diff(values).max(1) < -0.01) & (np.diff(eigenvalues).min(1) > 0.01)]

    def factor(a):
        return [*linalg.eigh(a), *linalg.svd(a), *linalg.qr(a)]

    for found, expected in zip(gk.jit(factor)(a), factor(a), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_equal_values_of_diagonal_matrices_keep_one_order():
    a = np.array(list(itertools.product([-1.0, 1, 2], repeat=4)))[:, None] * np.eye(4)

    def factor(a):
        return [*linalg.eigh(a), *linalg.svd(a), *linalg.qr(a)]

    for found, expected in zip(gk.jit(factor)(a), factor(a), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_matrix_that_is_not_finite_spoils_only_itself():
    function, a, bad = gk.jit(every_factor), normal(37, 4, 4), [0, 17, 18, 36]
    clean = [own.numpy().copy() for own in function(a)]
    a[bad, [0, 3, 0, 2], [0, 0, 3, 2]] = np.nan, np.inf, -np.inf, np.nan
    for found, expected in zip(function(a), clean, strict=True):
        expected[bad] = np.nan
        np.testing.assert_array_equal(found, expected)


def test_empty_shapes():
    stacks = [np.zeros(shape) for shape in [(0, 0), (3, 0), (0, 3), (0, 2, 2), (7, 2, 0)]]
    for a, factors in zip(stacks, gk.jit(lambda stacks: list(map(every_factor, stacks)))(stacks)):
        for found, expected in zip(factors, every_factor(gk.asarray(a)), strict=True):
            np.testing.assert_array_equal(found.numpy(), expected.numpy(), strict=True)


def test_a_stack_of_run_time_size():
    def factor(a):
        return [*linalg.eigh(a), *linalg.svd(a), *linalg.qr(a), *linalg.lu_factor(a)]

    function = gk.jit(factor, dynamic_axes={"a": {0: "count"}})
    for count in (20, 17, 19):
        a = normal(count, 3, 3)
        for found, expected in zip(function(a), factor(a), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-10)
    assert function.compile_count == 1


def test_threads_change_no_bit(threads):
    a, results = normal(1001, 3, 3), []
    for count in (1, 3):
        threads(count)
        results.append(gk.jit(every_factor)(a))
    for alone, together in zip(*results, strict=True):
        np.testing.assert_array_equal(together, alone)


def from_singular_values(a):
    return *linalg.lstsq(a, a[:, 0] + 1), linalg.matrix_norm(a, ord="nuc"), linalg.matrix_norm(a, ord=2)


def test_exports_at_sizes_that_jit_leaves_to_lapack(tmp_path):
    functions = {
        "large": (every_factor, normal(30, 70)),
        "stack": (every_factor, normal(19, 3, 3).astype(np.float32)),
        "derived": (from_singular_values, normal(9, 4)),
    }
    export = gk.export_c(functions, path=tmp_path, self_test=True, target="scalar")
    run("c++", *STRICT[1:], "-x", "c++", "-fsyntax-only", export.files[0])
    run_self_test(export, "gcc", [*SANITIZED, "-O0", *flags_for("scalar")])


class TestSchedule:
    def test_only_large_matrices_go_to_lapack_and_only_with_python(self):
        def on_host(size, target=AVX2):
            calls = statements(program_of(every_factor, (size, size), target=target), Call)
            return [call.routine is None for call in calls]

        assert not any(on_host(8)) and all(on_host(100)) and not any(on_host(100, replace(AVX2, has_python=False)))

    @pytest.mark.parametrize("function", [linalg.eigvalsh, linalg.svdvals, lambda a: linalg.qr(a).R])
    def test_unused_vectors_are_left_out(self, function):
        (call,) = statements(program_of(function, (5, 5)), Call)
        assert call.routine.integers[-1] == 0

    def test_threads_share_a_stack(self):
        regions = statements(program_of(every_factor, (1001, 4, 4), threads=3), Parallel)
        assert {own.body[0].routine.name for own in regions if isinstance(own.body[0], Call)} == {"eigh", "qr", "svd"}
