"""PyTorch's modules and steps as C, and gradkiln as a back end of `torch.compile`."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from export_support import Loaded, run_self_test
from pytorch_support import assert_close
from torch import nn

import gradkiln as gk


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 3))


def step_for(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        return loss

    return step


def batch():
    return torch.randn(5, 4), torch.randint(3, (5,))


def test_a_module_is_exported_for_any_batch(tmp_path):
    model = network()
    with pytest.raises(ValueError, match="training mode"):
        gk.export_c(model, torch.randn(5, 4), path=tmp_path)
    sizes = {"dynamic_axes": {"input": {0: "rows"}}, "max_sizes": {"rows": 8}}
    run_self_test(gk.export_c(model.eval(), torch.randn(5, 4), path=tmp_path, self_test=True, **sizes))
    x, result = torch.randn(7, 4), np.zeros((7, 3), np.float32)
    assert Loaded(tmp_path).status("run", 7, x.numpy(), result) == 0
    assert_close(torch.from_numpy(result), model(x).detach())


def test_a_step_trains_in_c_and_its_state_comes_back(tmp_path):
    model = network()
    step = step_for(model, optimizer := torch.optim.AdamW(model.parameters(), 0.01))
    with pytest.raises(ValueError, match="call the function once first"):
        gk.export_c(step, *batch(), path=tmp_path)
    assert not optimizer.state and model[0].weight.grad is None and model[1].num_batches_tracked == 0
    step(*batch())
    twin, of_twin = copy.deepcopy((model, optimizer))
    export = gk.export_c(step, *batch(), path=tmp_path)
    assert_close(dict(model.state_dict()), dict(twin.state_dict()), 0)
    library, loss = Loaded(tmp_path), np.zeros((), np.float32)
    assert (
        "running_mean" in library.header
        and "exp_avg" in library.header
        and "grad" not in library.header.replace("gradkiln", "")
    )
    for _ in range(4):
        x, y = batch()
        assert library.status("run", x.numpy(), y.numpy(), loss) == 0
        assert loss == pytest.approx(step_for(twin, of_twin)(x, y).item(), 1e-4)
    export.load_state(library.state.tobytes())
    assert_close(
        [dict(model.state_dict()), optimizer.state_dict()["state"]],
        [dict(twin.state_dict()), of_twin.state_dict()["state"]],
    )


def test_exported_dropout_draws_anew_and_a_distribution_still_checks(tmp_path):
    def function(scale):
        return F.dropout(torch.distributions.Normal(0.0, scale).entropy())

    gk.export_c(function, torch.ones(64), path=tmp_path)
    library, results = Loaded(tmp_path), np.zeros((2, 64), np.float32)
    assert [library.status("run", np.ones(64, np.float32), row) for row in results] == [0, 0]
    assert (results[0] != results[1]).any() and library.status("run", -np.ones(64, np.float32), results[0]) != 0


def test_gradients_that_gather_over_calls_must_be_there(tmp_path):
    weight = torch.ones(2, requires_grad=True)

    def gather(x):
        (weight * x).sum().backward()

    with pytest.raises(ValueError, match=r"zero_grad\(\)"):
        gk.export_c(gather, torch.ones(2), path=tmp_path)
    gather(torch.ones(2))
    export, library = gk.export_c(gather, torch.ones(2), path=tmp_path), Loaded(tmp_path)
    assert [library.status("run", np.float32([1, 2])) for _ in range(2)] == [0, 0]
    export.load_state(library.state.tobytes())
    assert weight.grad.tolist() == [3, 5]


def test_torch_compile_finds_the_back_end(with_dynamo):
    model = network()
    twin = copy.deepcopy(model)
    compiled = step_for(torch.compile(model, backend="gradkiln"), torch.optim.SGD(model.parameters(), 0.1))
    eager = step_for(twin, torch.optim.SGD(twin.parameters(), 0.1))
    for rows in (5, 5, 5, 6, 7, 9):
        x, y = torch.randn(rows, 4), torch.randint(3, (rows,))
        assert_close(compiled(x, y), eager(x, y))
    assert_close(dict(model.state_dict()), dict(twin.state_dict()))


def test_sizes_that_dynamo_passes_as_integers_share_compilations(with_dynamo):
    from gradkiln.pytorch.backend import compile_graph

    graphs = []

    def function(x):
        return x.view(x.shape[0] * 2, 2).sum(1) / x.shape[0]

    compiled = torch.compile(function, backend=lambda *given: graphs.append(compile_graph(*given)) or graphs[-1])
    for rows in range(16, 4, -1):
        assert_close(compiled(x := torch.randn(rows, 4)), function(x))
    assert 1 <= graphs[-1].compiled.compile_count <= 3 and graphs[-1].compiled.trace_count <= 3


def test_libraries_are_told_of_an_export_while_it_lasts(tmp_path):
    gk.export_c(lambda x: x * (2 if torch.compiler.is_compiling() else 3), torch.ones(1), path=tmp_path)
    assert Loaded(tmp_path).call("run", np.ones(1, np.float32), shape=1) == 2 and not torch.compiler.is_compiling()
