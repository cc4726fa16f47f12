"""Input gradients as convolutions, and normalised layers that are computed again, against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from schedules import program_of, statements

import gradkiln as gk
from gradkiln.compiler.ir.statements import Kernel
from gradkiln.nn import functional as F

torch = pytest.importorskip("torch")


def check(function, *shapes):
    """`function` takes a library's `functional` and then the arrays."""
    arrays = [np.random.default_rng(seed).normal(size=shape) for seed, shape in enumerate(shapes)]
    theirs = [torch.tensor(own, requires_grad=True) for own in arrays]
    expected = torch.autograd.grad((function(torch.nn.functional, *theirs) ** 2).sum(), theirs)
    slopes = gk.grad(lambda *given: (function(F, *given) ** 2).sum(), tuple(range(len(arrays))))
    for found, wanted in zip(gk.jit(slopes)(*map(gk.asarray, arrays)), expected):
        assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [
        ((6, 1, 3, 3), {"groups": 6, "padding": 1}),
        ((12, 1, 5, 2), {"groups": 6, "stride": (2, 3), "padding": (2, 0)}),
        ((4, 3, 3, 3), {"groups": 2, "stride": (2, 1), "dilation": (1, 2)}),
        ((6, 1, 1, 1), {"groups": 6, "stride": 2}),
    ],
)
def test_grouped_convolutions_at_any_stride(kernel, settings):
    check(lambda F, x, weight: F.conv2d(x, weight, **settings), (2, 6, 10, 9), kernel)


def block(F, x, first, weight, bias, second):
    normalised = F.batch_norm(F.conv2d(x, first), None, None, weight, bias, training=True)
    hidden = F.relu6(normalised)
    return F.group_norm(F.conv2d(hidden, second, padding=1, groups=8) + hidden, 2)[:, :3]


BLOCK = (8, 3, 1, 1), (8,), (8,), (8, 1, 3, 3)


@pytest.mark.parametrize("workers", [1, 3])
def test_what_follows_a_normalisation_is_computed_again(workers, tune, threads):
    tune(repeated_bytes=0, worth_threads=0)
    threads(workers)
    check(block, (6, 3, 9, 8), *BLOCK)


class TestSchedule:
    def test_a_strided_depthwise_gradient_scatters_nothing(self):
        slope = gk.grad(lambda x, weight: (F.conv2d(x, weight, stride=2, padding=1, groups=32) ** 2).sum())
        kernels = statements(program_of(slope, (2, 32, 16, 16), (32, 1, 3, 3)), Kernel)
        assert not any(store.mode == "add" for kernel in kernels for store in kernel.stores)

    def test_computing_again_saves_memory(self):
        slopes = gk.grad(lambda *given: (block(F, *given) ** 2).sum(), (1, 2, 3, 4))
        sizes = [program_of(slopes, (64, 3, 32, 32), *BLOCK, repeated_bytes=own).arena_bytes for own in (0, 1 << 40)]
        assert sizes[0] < 0.8 * sizes[1]
