"""`if tensor:` under `jit` follows each call's value."""

import numpy as np
import pytest
from export_support import Loaded

import gradkiln as gk
from gradkiln import nn, optim


def signs(*values):
    return [gk.full((3,), float(value)) for value in values]


def test_each_path_is_traced_once():
    def function(x):
        return x * 2 if x.sum() > 0 else x - 1 if x.max() < -1 else x + 5

    compiled = gk.jit(function)
    for x in signs(1, -1, -2, 1, 3, -3, 0, 2):
        np.testing.assert_array_equal(compiled(x), function(x))
    assert compiled.trace_count == 3


def test_a_path_that_is_given_up_has_changed_nothing():
    def run(stage):
        gk.random.seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3))
        optimizer = optim.Adam(model.parameters(), lr=0.1)

        @stage
        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().sum()).backward()
            if gk.isfinite(loss):
                optimizer.step()

        for x in signs(1, 2, "nan", 3, "inf", 1):
            step(x)
        return model[0].weight.numpy()

    np.testing.assert_allclose(run(gk.jit), run(lambda function: function), 1e-5)


def test_a_guard_comes_before_what_it_protects():
    compiled = gk.jit(lambda x, at: x[at] if at < 3 else x[0] * 0)
    assert [compiled(gk.arange(1, 4), gk.tensor(at)).item() for at in (1, 2, 7, 0, 9)] == [2, 3, 0, 1, 0]


def test_a_callback_before_a_branch_runs_once():
    log = []

    @gk.jit
    def function(x):
        gk.debug.callback(lambda total: log.append(float(total)), x.sum())
        return x + 1 if x.sum() > 0 else x

    for x in signs(1, -1, 2, -2):
        function(x)
    assert log == [3, -3, 6, -6]


def test_a_branch_on_a_callback_with_effects_is_refused():
    with pytest.raises(TypeError, match="no value while jit"):
        gk.jit(lambda x: x if gk.io_callback(np.sum, gk.ShapeDtypeStruct((), x.dtype), x) else -x)(gk.ones(2))


def test_under_a_derivative_and_with_run_time_sizes():
    def function(x):
        return gk.grad(lambda own: own.square().sum() if own.mean() > 0 else own.sum())(x)

    compiled = gk.jit(function, dynamic_axes={"x": {0: "n"}})
    for length, value in [(3, 1), (5, -1), (7, 2), (4, -3)]:
        np.testing.assert_array_equal(compiled(x := gk.full((length,), float(value))), function(x))
    assert compiled.trace_count == 2


def test_a_value_that_rounding_tips_still_gets_an_answer():
    x = gk.tensor(np.random.default_rng(0).normal(size=(40, 500)).astype(np.float32))
    totals = gk.jit(lambda row: gk.exp(row).sum())
    row = next(row for row in x if totals(row).item() != gk.exp(row).sum().item())
    compiled = gk.jit(lambda row, total: row[0] + 1 if gk.exp(row).sum() == total else row[0] - 1)
    assert abs(compiled(row, gk.exp(row).sum()).item() - row[0].item()) == pytest.approx(1, 1e-5)


@pytest.mark.usefixtures("on_numpy")
def test_too_many_paths_are_refused():
    @gk.jit
    def halvings(x):
        while x > 1:
            x = x / 2
        return x

    with (
        pytest.raises(RuntimeError, match=r"16 different paths.*test_branches.*where or cond.*while_loop"),
        pytest.warns(),
    ):
        [halvings(gk.tensor(2.0**power)) for power in range(17)]
    assert halvings(gk.tensor(6.0)).item() == 0.75


def test_an_export_keeps_only_a_branch_whose_other_path_raises(tmp_path):
    def checked(x):
        if (x < 0).any():
            raise ValueError("no negative numbers")
        return gk.sqrt(x)

    gk.export_c(checked, gk.ones(3), path=tmp_path)
    library, result = Loaded(tmp_path), np.zeros(3, np.float32)
    assert library.status("run", np.float32([1, 4, 9]), result) == 0 and result.tolist() == [1, 2, 3]
    assert (
        library.status("run", np.float32([1, -4, 9]), result) != 0
        and "no negative numbers" in (tmp_path / "model.c").read_text()
    )
    for function in (lambda x: x if x.sum() > 0 else -x, lambda x: x if x.sum() > 0 or x.max() > 0 else 1 / 0):
        with pytest.raises(ValueError, match=r"test_branches.*one path"):
            gk.export_c(function, gk.ones(3), path=tmp_path)
