"""What is kept on disk for a large graph spares the passes, and serves no other graph."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk
from gradkiln.backends.c import builds, executable


@pytest.fixture
def passes(monkeypatch):
    """Each run of the passes, now that every graph is large enough to be kept."""
    runs, compile_body = [], executable.compile_body
    monkeypatch.setattr(builds, "_FEWEST_KEPT_STEPS", 0)
    monkeypatch.setattr(executable, "compile_body", lambda *given: runs.append(given) or compile_body(*given))
    return runs


def test_a_second_compilation_runs_no_pass_and_raises_the_same_errors(passes):
    def look_up(table, index):
        return gk.tanh(table)[index] * gk.asarray([3.0, 5.0])

    table = gk.asarray([0.25, 0.5, 1.0])
    for _ in range(2):
        function = gk.jit(look_up)
        assert_allclose(function(table, gk.asarray([2, 0])), np.tanh([1.0, 0.25]) * [3, 5], rtol=1e-6)
        with pytest.raises(IndexError, match="7") as raised:
            function(table, gk.asarray([7, 0]))
        assert "test_builds.py" in raised.value.__notes__[0]
    assert len(passes) == 1


def test_graphs_that_differ_in_a_constant_or_a_parameter_are_kept_apart(passes):
    x = np.arange(4.0).reshape(2, 2)
    for last, axis in [(2.0, 0), (3.0, 0), (3.0, 1)]:
        found = gk.jit(lambda x, last=last, axis=axis: (x * gk.asarray([1.0, last])).sum(axis))(gk.asarray(x))
        assert_array_equal(found, (x * [1, last]).sum(axis))


def test_the_thread_count_changes_without_compiling_again(threads):
    threads(3)
    function, x = gk.jit(lambda x: gk.tanh(x @ x).sum(0)), gk.random.normal(size=(300, 300))
    first = function(x).numpy()
    for count in (1, 2, 19):
        threads(count)
        assert_array_equal(function(x), first)
    assert function.compile_count == 1


@pytest.mark.parametrize("size", [16, 200])
def test_an_index_made_from_a_comparison(size):
    """GCC 12 gets this wrong in vectors."""
    table, x = np.float32([-1, 0, 1]), np.random.default_rng(0).normal(size=size).astype(np.float32)

    def look_up(table, x):
        picked = table[(x > 0).astype("int64")]
        return picked, gk.sum(table[(x < 0).astype("int32") + 1]), gk.searchsorted(table, x)

    expected = table[(x > 0).astype(int)], (x < 0).sum(), np.searchsorted(table, x)
    for position, wanted in enumerate(expected):
        alone = gk.jit(lambda *given, position=position: look_up(*given)[position])
        assert_array_equal(alone(gk.asarray(table), gk.asarray(x)), wanted)
