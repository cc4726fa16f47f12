"""Arguments, results, branches and errors of compiled functions on PyTorch's tensors."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_support import assert_close, both_ways
from subprocesses import run
from torch import nn

import gradkiln as gk


def repeated(function, make_arguments, count=4):
    def program(stage):
        staged, found = stage(function), []
        for number in range(count):
            arguments = make_arguments(number)
            found.append((staged(*arguments), arguments))
        return found

    return program


def matrix(number):
    return [torch.randn(3, 4)]


FUNCTIONS = {
    "slices of one batch": (
        lambda x, y: x[:, 1:] * y[:, :-1],
        lambda n: [(own := torch.randn(3, 6))[:, :-1], own[:, 1:]],
    ),
    "the same tensor twice, or not": (
        lambda x, y: x - 2 * y,
        lambda n: [torch.randn(3)] * 2 if n % 2 == 0 else torch.randn(2, 3).unbind(),
    ),
    "a write to an argument": (lambda x: x[1].mul_(2).sum(), matrix),
    "a write to a transposed argument": (lambda x: x.add_(1).sum(0), lambda n: [torch.randn(3, 4).t()]),
    "a reshape that copies": (
        lambda x: x.reshape(-1).zero_(),
        lambda n: [torch.randn(4, 4).t() if n % 2 else torch.randn(4, 4)],
    ),
    "an index in a tensor": (
        lambda x, at: x[at] + x[..., at].sum() + x[1, at],
        lambda n: [torch.randn(4, 4), torch.tensor(n)],
    ),
    "a write at an index in a tensor": (
        lambda x, at: x.__setitem__(at, 1.5) or x * 2,
        lambda n: [torch.randn(4, 4), torch.tensor(n)],
    ),
    "a tensor of tensors": (lambda x: torch.tensor([x.sum(), 1.0, x.max().item()]), matrix),
    "numbers": (lambda x: (x.sum().item() * 2, x.shape, x.dtype == torch.float32, x / x.norm().item()), matrix),
    "floats that change": (
        lambda x, a: (
            a - x,
            x**a,
            a / x,
            x.clamp(max=a),
            x.add(x, alpha=a),
            torch.full((2,), a),
            x.sum() * a,
            x.long() * a,
        ),
        lambda n: [torch.rand(3) + 1, 1.5 + n],
    ),
    "an array made inside": (lambda x: x + torch.from_numpy(np.arange(4.0)), matrix),
    "named results": (lambda x: x.max(1), matrix),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    both_ways(repeated(*FUNCTIONS[name]), traces=2)


def test_results_share_memory_and_lie_as_in_pytorch():
    state = torch.zeros(2, 3)

    def function(x):
        y = x.t() * 2
        return x, x[1], state, state[0], y, y[0]

    compiled = gk.jit(function)
    for _ in range(3):
        x = torch.ones(3, 3, 4)[1]
        given, row, kept, first, y, part = compiled(x)
        assert given is x and kept is state and y.stride() == function(x)[4].stride()
        row.zero_(), first.add_(1), part.zero_()
        assert x.sum() == 8 and y.sum() == 18
    assert state.sum() == 9 and compiled.trace_count == 1


def test_an_argument_that_is_also_written_state():
    def program(stage):
        state = torch.ones(4)
        step = stage(lambda x: (state.mul_(2), x + 1)[1])
        return [step(own) for own in (torch.ones(2), torch.ones(2), state[1:3], state[:2], torch.ones(2))]

    both_ways(program, is_quick=False)


def test_a_global_that_is_rebound_becomes_an_input():
    def program(stage):
        batch = None
        step, found = stage(lambda: batch.sum()), []
        for _ in range(6):
            batch = torch.randn(3)
            found.append(step())
        return found

    both_ways(program, traces=2)


def test_a_graph_from_before_the_call_notices_the_write():
    weight = torch.ones(3, requires_grad=True)
    step = gk.jit(torch.no_grad()(lambda: weight.mul_(2).sum()))
    step(), step()
    loss = (weight * weight).sum()
    step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_our_layers_take_pytorchs_batches():
    model = gk.nn.Linear(4, 3)
    compiled = gk.jit(lambda x, y: gk.nn.functional.cross_entropy(model(x.view(-1, 4).float()), y))
    for _ in range(3):
        x, y = torch.randn(5, 2, 2).double(), torch.randint(3, (5,))
        assert compiled(x, y).item() == pytest.approx(compiled.function(x, y).item(), 1e-5)
    assert compiled.trace_count == 1


class TestEffects:
    @pytest.mark.parametrize(
        "use",
        [
            lambda loss, log: log.append(loss.item()),
            lambda loss, log: log.append(loss.detach()),
            lambda loss, log: log.append(math.exp(loss.item())),
            lambda loss, log: log.append(loss.detach().numpy().sum()),
        ],
    )
    def test_they_happen_on_each_call_and_the_function_says_so(self, use):
        def program(stage):
            model, log = nn.Linear(2, 1), []
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            step = stage(lambda x: (loss := model(x).sum(), loss.backward(), optimizer.step(), use(loss, log))[0])
            return [step(torch.randn(3, 2)).detach() for _ in range(4)], log

        with pytest.raises(UserWarning, match="Python runs again"):
            both_ways(program)
        both_ways(program, is_quick=False)

    @pytest.mark.parametrize(
        "read", [float, torch.Tensor.tolist, str, lambda x: f"{x:.3f}", lambda x: np.asarray(x) + 1]
    )
    def test_a_value_that_python_takes_is_never_stale(self, read):
        compiled = gk.jit(lambda x: read(x.sum()))
        with warnings.catch_warnings(action="ignore"):
            assert [compiled(torch.ones(2) * n) for n in range(3)] == [read(torch.tensor(2.0 * n)) for n in range(3)]


class TestBranches:
    def test_each_path_is_traced_once_and_a_wrong_one_changes_nothing(self):
        def program(stage):
            count = torch.zeros(())
            step = stage(lambda x: (count.add_(1), x * count if x.sum() > 0 else x - count)[1])
            return [step(torch.ones(2) * sign) for sign in (1, 1, -1, 1, -1, -1, 1)], count

        both_ways(program, traces=2)

    def test_a_distribution_checks_its_arguments(self):
        compiled = gk.jit(lambda scale: torch.distributions.Normal(0.0, scale).log_prob(torch.ones(2)))
        compiled(torch.ones(2)), compiled(torch.ones(2))
        with pytest.raises(ValueError, match="Expected parameter scale"):
            compiled(torch.tensor([1.0, -1.0]))

    def test_a_shape_may_depend_on_values_a_few_times(self):
        both_ways(repeated(lambda x: x[x > 0].sum(), lambda n: [torch.randn(3)], 12), traces=4)
        compiled = gk.jit(lambda x: x[x > 0].sum())
        message = r"16 different paths.*test_calls\.py.*where or cond.*while_loop"
        with pytest.raises(RuntimeError, match=message), warnings.catch_warnings(action="ignore"):
            [compiled(torch.arange(20) - count) for count in range(20)]


class TestErrors:
    def test_an_unknown_operation_is_named(self):
        with pytest.raises(NotImplementedError, match=r"aten\.histogram") as caught:
            gk.jit(lambda x: torch.histogram(x, 3))(torch.ones(3))
        assert any("torch.histogram" in str(entry.statement) for entry in caught.traceback)

    @pytest.mark.parametrize("calls_before", [0, 1, 3])
    def test_a_call_that_fails_changes_nothing(self, calls_before):
        model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())

        @gk.jit
        def step(x, y):
            optimizer.zero_grad()
            (logits := model(x)).sum().backward(retain_graph=True)
            optimizer.step()
            return F.cross_entropy(logits.detach(), y)

        def state():
            moments = [own for each in optimizer.state.values() for own in each.values()]
            gradients = [own.grad for own in model.parameters() if own.grad is not None]
            return [own.clone() for own in (*model.state_dict().values(), *moments, *gradients, torch.get_rng_state())]

        x = torch.randn(2, 4)
        for _ in range(calls_before):
            step(x, torch.tensor([0, 1]))
        before = state()
        with pytest.raises(IndexError):
            step(x, torch.tensor([0, 3]))
        assert_close(state(), before, 0)


class TestInsideAnEagerProgram:
    def test_a_compiled_module_is_the_module(self):
        model = nn.Sequential(nn.Linear(4, 3), nn.Dropout())
        compiled = gk.jit(model).eval()
        with torch.inference_mode():
            for _ in range(3):
                assert_close(compiled(x := torch.randn(2, 4)), model(x))
        assert compiled.trace_count == 1 and isinstance(compiled, nn.Module) and not model.training
        assert list(nn.Sequential(compiled).state_dict()) == ["0.0.weight", "0.0.bias"]

    @pytest.mark.parametrize("varies", [False, True])
    def test_backward_passes_through(self, varies):
        def program(stage):
            inner = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
            inner[0].weight.register_hook(lambda gradient: gradient * 2)
            model = nn.Sequential(nn.Linear(4, 4), compiled := stage(inner), nn.Linear(4, 4))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for number in range(7):
                optimizer.zero_grad()
                compiled(compiled(model(torch.randn(16 - number * varies, 4)))).pow(3).mean().backward()
                optimizer.step()
            return dict(model.state_dict())

        (compiled,) = both_ways(program, 1e-4, traces=3)
        assert compiled.compile_count == 1 + 2 * varies

    def test_a_result_that_is_not_used_gives_no_gradient(self):
        def program(stage):
            first, second = torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)
            both = stage(lambda x: (first * x, (first * second).sqrt()))
            for _ in range(2):
                both(torch.randn(2))[0].sum().backward()
            return first.grad, torch.tensor(second.grad is None)

        both_ways(program, traces=1)

    def test_a_hook_with_effects_sees_only_real_gradients(self):
        def program(stage):
            weight, log = torch.ones(2, requires_grad=True), []

            @stage
            def forward(x):
                (y := weight * x).register_hook(lambda gradient: log.append(gradient.clone()))
                return y * 2

            for _ in range(3):
                forward(torch.randn(2, requires_grad=True) * 2).square().sum().backward()
            return log, weight.grad

        both_ways(program, is_quick=False)

    def test_a_backward_hook_that_stores_a_tensor(self):
        def program(stage):
            model, kept, found = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), {}, []
            model[1].register_full_backward_hook(lambda _, inputs, outputs: kept.update(gradient=inputs[0]))
            compiled = stage(model)
            for _ in range(4):
                compiled(torch.randn(2)).square().sum().backward()
                found.append(kept["gradient"])
            return found

        both_ways(program, is_quick=False)

    @pytest.mark.parametrize(
        "ask",
        [
            lambda hidden, loss: (hidden.retain_grad(), loss.backward()),
            lambda hidden, loss: (hidden.register_hook(lambda gradient: None), loss.backward()),
            lambda hidden, loss: torch.autograd.grad(loss, hidden),
        ],
    )
    def test_the_gradient_of_a_result_that_another_comes_from_is_refused(self, ask):
        weight = torch.ones(2, requires_grad=True)
        compiled = gk.jit(lambda x: (hidden := weight * x, hidden.square().sum()))
        hidden, loss = compiled(torch.ones(2))
        with pytest.raises(NotImplementedError, match="other results of the same compiled call"):
            ask(hidden, loss + hidden.sum())
        hidden, loss = compiled(torch.ones(2))
        assert torch.autograd.grad(loss + hidden.sum(), weight)[0].tolist() == [3, 3]

    def test_what_cannot_be_right_raises(self):
        compiled = gk.jit(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
        x = torch.ones(2, requires_grad=True)
        with pytest.raises(NotImplementedError, match="differentiated twice"):
            torch.autograd.grad(compiled(x).sum(), x, create_graph=True)
        y = compiled(x)
        nn.init.zeros_(compiled[0].weight)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()

    def test_a_transform_of_pytorchs_sees_inside(self):
        compiled = gk.jit(lambda x: x.sin().sum())
        compiled(x := torch.randn(3)), compiled(x)
        assert_close(torch.func.grad(compiled)(x), x.cos())


def test_pytorch_is_never_imported_for_others(tmp_path):
    run(tmp_path, "import sys, gradkiln as gk; gk.jit(gk.sin)(gk.ones(2)); assert 'torch' not in sys.modules")
