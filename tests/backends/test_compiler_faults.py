"""Programs that some C compiler has got wrong."""

import numpy as np
from export_support import run_self_test

import gradkiln as gk

FLIP, LOWER = np.array([[0, 1], [1, 0.0]]), np.array([[0, 1], [0, 0.0]])


def slope(library, v):
    pairs = v.reshape(4, 2)
    r = (pairs[:, 0] + 0j).reshape(2, 2)
    r.imag[...] = pairs[:, 1].reshape(2, 2)
    d = (r - r @ FLIP) + 0.1 * (LOWER @ r @ LOWER.T - (LOWER.T @ LOWER @ r + r @ LOWER.T @ LOWER))
    return library.stack([d.real, d.imag], axis=-1).reshape(-1)


def step(library, v):
    first = slope(library, v)
    return v + 0.1 * (first + 0 + slope(library, v + 0.0 + 0.2 * first))


def test_shuffles_of_eight_doubles(tmp_path):
    """GCC 12 with AVX-512."""

    def two_steps(v):
        return gk.fori_loop(0, 2, lambda _, v: step(gk, v), v)

    start = np.arange(8.0)
    np.testing.assert_allclose(gk.jit(two_steps)(gk.asarray(start)), step(np, step(np, start)), rtol=1e-12)
    export = gk.export_c(two_steps, gk.asarray(start), path=tmp_path, self_test=True)
    run_self_test(export, flags=("-O2", "-march=native"))
