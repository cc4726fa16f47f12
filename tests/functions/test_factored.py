"""LU and Cholesky factors that are kept, and the matrix exponential."""

import mpmath
import numpy as np
import pytest
import scipy.linalg

import gradkiln as gk

RANDOM = np.random.default_rng(0)


def test_factors_pass_to_and_from_scipy(staged):
    a, b = RANDOM.normal(size=(30, 30)), RANDOM.normal(size=30)
    theirs = scipy.linalg.lu_factor(a)
    ours, x = staged(lambda a, theirs: (gk.linalg.lu_factor(a), gk.linalg.lu_solve(theirs, b)))(a, theirs)
    assert ours.piv.tolist() == theirs[1].tolist()
    np.testing.assert_allclose(ours.lu.numpy(), theirs[0], atol=1e-12)
    np.testing.assert_allclose(a @ x.numpy(), b, atol=1e-11)


def test_bad_factors_are_explained(staged):
    with pytest.raises(IndexError, match="piv holds 2, but there are 2 rows"):
        staged(gk.linalg.lu_solve)((gk.eye(2), gk.tensor([1, 2])), gk.ones(2))
    with pytest.raises(TypeError, match=r"cho_solve: got a Tensor .* \(factor, lower\)"):
        gk.linalg.cho_solve(gk.eye(2), gk.ones(2))


def test_a_singular_matrix_has_factors_but_no_solution(staged):
    x = staged(lambda a: gk.linalg.lu_solve(gk.linalg.lu_factor(a), gk.ones(2)))(gk.ones((2, 2)))
    assert gk.isnan(x).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_expm_matches_mpmath_at_every_scale(staged, dtype):
    scales = np.array([1e-9, 0.3, 2, 20, 300])
    base = RANDOM.normal(size=(4, 4))
    stack = ((base - base.T - np.eye(4) / 100) * scales[:, None, None]).astype(dtype)
    found = staged(gk.linalg.expm)(gk.tensor(stack)).numpy()
    for matrix, own, scale in zip(stack, found, scales):
        with mpmath.workdps(30):
            exact = np.array(mpmath.expm(mpmath.matrix(matrix.tolist())).tolist(), float)
        assert np.abs(own - exact).max() < 8 * np.finfo(dtype).eps * max(scale, 1)


def test_expm_of_a_bad_matrix_spares_the_others(staged):
    stack = gk.tensor([[[np.inf, 0], [0, 1]], [[np.nan, 0], [0, 1]], [[0, 0], [0, 0]]])
    found = staged(gk.linalg.expm)(stack)
    assert gk.isnan(found[:2]).all() and found[2].tolist() == [[1, 0], [0, 1]]


def test_expm_has_scipys_derivative_along_a_huge_direction(staged):
    a, direction = RANDOM.normal(size=(3, 3)) * 4, RANDOM.normal(size=(3, 3)) * 1e40
    found = staged(lambda a, direction: gk.jvp(gk.linalg.expm, (a,), (direction,))[1])(gk.tensor(a), direction)
    np.testing.assert_allclose(found.numpy(), scipy.linalg.expm_frechet(a, direction)[1], 1e-12)


def test_expm_of_a_stack_whose_size_varies():
    compiled = gk.jit(lambda a: gk.linalg.expm(a), dynamic_axes={"a": {0: "count"}})
    for count in (3, 4):
        a = RANDOM.normal(size=(count, 2, 2)) * 5
        np.testing.assert_allclose(compiled(gk.tensor(a)).numpy(), scipy.linalg.expm(a), 1e-11)
    assert compiled.compile_count == 1


def test_expm_has_a_compiled_derivative_at_a_constant_matrix():
    found = gk.jit(lambda direction: gk.jvp(gk.linalg.expm, (gk.zeros((2, 2)),), (direction,))[1])(gk.ones((2, 2)))
    assert found.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("lower", [False, True])
def test_complex_systems(lower):
    generator = np.random.default_rng(0)
    root, b = generator.normal(size=(2, 3, 3)) + 1j * generator.normal(size=(2, 3, 3))
    a = root @ root.conj().T

    def solved(a, b):
        return gk.linalg.cho_solve(gk.linalg.cho_factor(a, lower), b), gk.linalg.lu_solve(
            gk.linalg.lu_factor(a.real), b
        )

    for found, matrix in zip((gk.jit(solved) if lower else solved)(gk.asarray(a), b), (a, a.real)):
        np.testing.assert_allclose(found, np.linalg.solve(matrix, b))
