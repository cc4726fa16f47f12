"""Masks that pass between long float64 kernels."""

import numpy as np
import pytest
from schedules import program_of

import gradkiln as gk


def masked(x):
    """The mask outlives a sum, so it is stored. It is read in order, by position, and by a reduction."""
    inside = gk.sin(x) * gk.exp(x) * gk.log1p(x * x) + gk.tanh(x) * gk.expm1(x) > 0.1
    total = gk.sum(gk.where(inside, x, 0))
    return gk.where(inside, gk.exp(gk.cos(x - total)), total), inside[gk.argsort(x)], gk.any(inside)


def test_values(threads):
    threads(2)
    x = np.random.default_rng(0).normal(size=4001)
    inside = np.sin(x) * np.exp(x) * np.log1p(x * x) + np.tanh(x) * np.expm1(x) > 0.1
    total = x[inside].sum()
    chosen, ordered, has_any = gk.jit(masked)(x)
    np.testing.assert_allclose(chosen, np.where(inside, np.exp(np.cos(x - total)), total), 1e-11)
    assert ordered.tolist() == inside[np.argsort(x)].tolist() and has_any


class TestSchedule:
    @pytest.mark.parametrize(("dtype", "kept"), [(np.float64, np.int32), (np.float32, np.bool_)])
    def test_only_float64_work_widens_a_mask(self, dtype, kept):
        buffers = program_of(masked, np.zeros(1000, dtype)).buffers()
        types = {own.dtype for own in buffers if own.kind == "temporary" and own.size == 1000}
        assert types & {np.dtype(np.int32), np.dtype(np.bool_)} == {np.dtype(kept)}
