"""Special functions, factors and draws leave Python as the other operations do."""

import numpy as np
from export_support import run_self_test

import gradkiln as gk

MATRIX = np.array([[0.3, 0.9], [0.7, 0.2]], np.float32)


def model(a):
    solved = gk.linalg.lu_solve(gk.linalg.lu_factor(a), gk.special.gammaincc(2.5, a[0] * 9))
    return gk.linalg.expm(a * 9) @ solved + gk.special.ndtri(a[1])


def test_they_export_to_c(tmp_path):
    run_self_test(gk.export_c(lambda a: model(a) + gk.random.poisson(a[1] * 30), MATRIX, path=tmp_path, self_test=True))


def test_they_and_their_derivatives_go_through_a_graph_file(tmp_path):
    def slope(a):
        return gk.grad(lambda a: model(a).sum() + gk.random.default_rng(0).gamma(a[0, 0]))(a)

    gk.save_graph(slope, tmp_path / "slope.graph", gk.tensor(MATRIX))
    np.testing.assert_allclose(gk.load_graph(tmp_path / "slope.graph")(gk.tensor(MATRIX)), slope(MATRIX), 1e-5)
