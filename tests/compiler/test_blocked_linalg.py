"""Large triangular solves and Cholesky factors, as products between small blocks, and LU in panels."""

import numpy as np
import pytest
from export_support import SANITIZED, STRICT, flags_for, run, run_self_test
from schedules import program_of, statements

import gradkiln as gk
from gradkiln.compiler.ir.statements import Call, Parallel
from gradkiln.compiler.rewrites import blocked_linalg
from gradkiln.primitives.linalg.panels import lu_by_panels
from gradkiln.primitives.linalg.systems import lu
from gradkiln.tensors.tensor import read, wrap

RANDOM = np.random.default_rng(0)
SMALL_BLOCKS = {"triangle_block": 8, "triangle_work": 0}


@pytest.fixture
def small_blocks(tune):
    tune(**SMALL_BLOCKS)


def positive_definite(*stack, size):
    roots = RANDOM.normal(size=(*stack, size, size))
    return roots @ roots.mT / size + np.eye(size)


def routines(function, *arguments, **tuning):
    return len(statements(program_of(function, *arguments, **tuning), Call))


@pytest.mark.parametrize(("lower", "unit", "size"), [(True, False, 37), (False, False, 17), (False, True, 32)])
def test_a_solve_reads_one_triangle_and_a_zero_pivot_spoils_one_matrix(small_blocks, lower, unit, size):
    triangles = (np.tril if lower else np.triu)(positive_definite(3, size=size))
    sides, given = RANDOM.normal(size=(3, size, 19)), np.where(triangles == 0, np.nan, triangles)
    expected = np.linalg.solve(np.where(np.eye(size) * unit, 1, triangles), sides)
    given[1, 9, 9] = 0
    if not unit:
        expected[1] = np.nan
    function = gk.jit(lambda a, b: gk.linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit))
    np.testing.assert_allclose(function(given, sides), expected, atol=1e-12)


def test_a_matrix_that_fails_in_any_block_is_nan_throughout(small_blocks):
    matrices = positive_definite(4, size=43)
    expected = np.linalg.cholesky(matrices)
    matrices[1, 0, 0] = matrices[2, 42, 42] = -1
    expected[1:3] = np.nan
    function = gk.jit(gk.linalg.cholesky)
    np.testing.assert_allclose(function(matrices), expected, atol=1e-13)


def test_the_gradient_of_a_log_determinant_inside_a_loop(small_blocks):
    def total(matrices):
        def step(_, matrix):
            return None, 2 * gk.log(gk.linalg.diagonal(gk.linalg.cholesky(matrix))).sum()

        return gk.scan(step, None, matrices)[1].sum()

    matrices = positive_definite(2, size=20)
    np.testing.assert_allclose(gk.jit(gk.grad(total))(matrices), np.linalg.inv(matrices), atol=1e-12)


@pytest.mark.parametrize("size", [210, 520])
def test_inverses_on_both_sides_of_where_blocking_starts(size):
    matrix = positive_definite(size=size)
    np.testing.assert_allclose(gk.jit(gk.linalg.inv)(matrix), np.linalg.inv(matrix), atol=1e-12)


def factored(a):
    return list(map(wrap, lu(read(gk.asarray(a)))))


@pytest.mark.parametrize(("shape", "dtype"), [((64, 64), np.float32), ((1, 101, 101), float), ((333, 333), float)])
def test_panels_give_the_factors_of_plain_elimination(small_blocks, shape, dtype):
    function, a = gk.jit(factored), RANDOM.normal(size=shape).astype(dtype)
    for matrix in a, a * (np.arange(shape[-1]) % 31 > 0):
        for found, expected in zip(function(matrix), factored(matrix), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e4 * np.finfo(dtype).eps)
    a = np.zeros(shape, dtype)
    a[..., 40, 35] = np.nan
    factors, order, _ = function(a)
    assert np.isnan(np.linalg.diagonal(factors.numpy())).any() and sorted(order.numpy().flat) == [*range(shape[-1])]


def test_panels_without_their_routines():
    a = RANDOM.normal(size=(70, 70))
    for found, expected in zip(lu_by_panels(read(gk.asarray(a))), factored(a), strict=True):
        np.testing.assert_allclose(found.value, expected, atol=1e-12)


def test_threads_change_no_bit_of_a_large_solve(threads):
    a, b, results = RANDOM.normal(size=(515, 515)), RANDOM.normal(size=515), []
    for count in (1, 3):
        threads(count)
        results.append(gk.jit(gk.linalg.solve)(a, b).numpy())
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(a @ results[0], b, atol=1e-14 * len(a) * abs(results[0]).max())


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-DGK_NO_VECTORS"]])
def test_panels_stay_within_their_arrays(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(blocked_linalg, "_LU_BLOCKS", 1)
    a = positive_definite(size=77)
    export = gk.export_c(lambda a: gk.linalg.solve(a, a[0] + 1), a, path=tmp_path, self_test=True)
    assert "lu_strips" in export.files[0].read_text()
    run("c++", *STRICT[1:], *flags, "-x", "c++", "-fsyntax-only", export.files[0])
    run_self_test(export, "gcc", [*SANITIZED, *flags, *flags_for("host")])


class TestSchedule:
    def test_threads_share_the_strips_of_a_large_lu(self):
        program = program_of(gk.linalg.slogdet, np.empty((600, 600)), threads=4)
        shared = [call for region in statements(program, Parallel) for call in statements(program, Call, region)]
        assert "lu_strips" in {call.routine.name for call in shared}

    @pytest.mark.parametrize("size", [17, 32, 37])
    def test_a_solve_has_a_routine_for_each_block(self, size):
        operands = np.empty((3, size, size)), np.empty((3, size, 19))
        assert routines(lambda a, b: gk.linalg.solve_triangular(a, b, lower=True), *operands, **SMALL_BLOCKS) == -(
            -size // 8
        )

    def test_a_factor_is_cut_more_than_once(self):
        assert routines(gk.linalg.cholesky, np.empty((4, 43, 43)), **SMALL_BLOCKS) > 3

    def test_only_large_problems_are_blocked(self):
        assert 3 == routines(gk.linalg.inv, np.empty((210, 210))) < routines(gk.linalg.inv, np.empty((520, 520)))
