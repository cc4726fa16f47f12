"""Numbers and indices that pass between Python and PyTorch's tensors, and what a call leaves in Python's state."""

import json
import math
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_support import both_ways
from torch import nn

import gradkiln as gk


def calls(function, make_arguments=lambda number: (), count=5):
    """A program that calls `function(x, ...)` on ever new matrices."""

    def program(stage):
        staged = stage(function)
        return [(staged(x := torch.randn(6, 20), *make_arguments(number)), x) for number in range(count)]

    return program


def assert_same_python(function, count=5):
    compiled = gk.jit(function)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(count):
            assert repr(compiled(x := torch.randn(6, 20))) == repr(function(x))
    return compiled


class TestIntegers:
    def test_a_count_and_arithmetic_on_it_are_compiled_once(self):
        def function(x):
            count = (x > 0).sum().item()
            numbers = count, 1 - count * count, -count // 7, -count % 7, 100.0 * count / len(x), count > 5
            return numbers, type(count) is int, count * x.long()[0, 0], x[count % 6, 0].long(), torch.tensor([count])

        assert assert_same_python(function, 30).trace_count == 1

    @pytest.mark.parametrize(
        "use",
        [
            lambda n: ([0] * n, list(range(n)), {1: 2}.get(n), 2**n, np.zeros(n), torch.ones(5)[:n], torch.zeros(n)),
            lambda n: (n + 2**30) * 2**30 * 2**30,
            lambda n: f"{n} {n / 3:.2f}",
            lambda n: json.dumps([n, n / 2]),
            lambda n: torch.Tensor(n).zero_(),
            lambda n: torch.distributions.Normal(n, 1, validate_args=False).__dict__,
        ],
    )
    def test_one_is_an_int_to_python(self, use):
        assert_same_python(lambda x: use(x[:3, 0].argmax().item()), 8)

    def test_a_product_never_overflows(self):
        compiled = gk.jit(lambda x: x.item() * x.item())
        assert [compiled(torch.tensor(value)) for value in (3, 2**40, 4)] == [9, 2**80, 16]

    def test_numbers_in_a_new_object_are_never_stale(self):
        class Scores:
            def __init__(self, x):
                self.best, self.at = x.max().item(), x.argmax().item()

            def __repr__(self):
                return repr(vars(self))

        assert assert_same_python(Scores).trace_count == 1

    def test_pytorch_takes_over_when_python_needs_too_many(self):
        def program(stage):
            queue, position = torch.zeros(40), torch.zeros(1, dtype=torch.int64)

            @stage
            def enqueue(keys):
                start = int(position)
                queue[start : start + 2] = keys
                position[0] = start + 2

            for _ in range(20):
                enqueue(torch.randn(2))
            return queue

        with pytest.raises(UserWarning, match="ever new integers"):
            both_ways(program)
        both_ways(program, is_quick=False)


CHANGING = {
    "tensors in a list of indices": (lambda x: x[:, [x[0].argmax(), x[1].argmin()]],),
    "tensors given to new": (lambda x: x.new([x.sum(), 1.0]),),
    "an array of indices": (lambda x, at: x[at], lambda n: [np.arange(n, n + 3) % 6]),
    "a NumPy integer": (
        lambda x, at: (x[at] * at, at - x, torch.full((2,), at), x.__setitem__((..., at), torch.ones(1, 6))),
        lambda n: [np.int64(n)],
    ),
    "NumPy floats": (
        lambda x, a, b: (a * x, x.add(x, alpha=a), b - x, x.add(x, alpha=b), x.__setitem__(0, a)),
        lambda n: [np.float64(n), np.float32(n)],
    ),
    "bounds with a derivative": (
        lambda x, a: torch.autograd.grad((y := x.detach().requires_grad_()).clamp(-a, max=1).sum(), y),
        lambda n: [0.1 * n],
    ),
}


@pytest.mark.parametrize("name", CHANGING)
def test_values_that_change_share_one_trace(name):
    both_ways(calls(*CHANGING[name]), traces=1)


@pytest.mark.parametrize("make", [torch.Tensor, torch.FloatTensor])
def test_an_old_constructor_takes_an_array(make):
    both_ways(calls(lambda x, array: x + make(array), lambda n: [np.full(20, n / 2)], 3))


def test_a_row_of_state_that_is_returned_is_a_view():
    def program(stage):
        table = torch.zeros(4, 2)
        row = stage(lambda at: table[at])
        return [row(torch.tensor(at)).add_(at).clone() for at in range(4)], table

    both_ways(program, is_quick=False)


def test_a_learning_rate_from_numpy():
    def program(stage):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        step = stage(lambda x: (optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()))
        for rate in np.linspace(0.01, 0.1, 6):
            optimizer.param_groups[0]["lr"] = rate
            step(torch.randn(3, 2))
        return dict(model.state_dict())

    both_ways(program, traces=3)


@pytest.mark.parametrize("name", ["isfinite", "isnan", "isinf"])
def test_a_check_of_the_loss_is_a_branch(name):
    original = getattr(math, name)

    check = gk.jit(lambda x: (getattr(math, name)(x.item()), getattr(math, name)(x), getattr(math, name)(1)))
    for value in (1.0, math.nan, 2.0, -math.inf, math.inf, math.nan, 3.0):
        assert check(torch.tensor(value)) == (original(value), original(value), original(1))
    assert check.trace_count == 2 and getattr(math, name) is original


class TestAssignments:
    @pytest.mark.parametrize("has_effects", [False, True])
    def test_floats_from_tensors(self, has_effects):
        def program(stage):
            total, meter, sums, found = 0.0, types.SimpleNamespace(last=1.0), {"loss": 0.0}, []

            @stage
            def step(x):
                nonlocal total
                scaled = x * meter.last
                total += x.sum().item()
                sums["loss"] += total
                meter.last = x.max().item()
                return scaled * (float(x[0]) if has_effects else 1)

            for number in range(9):
                found.append((step(torch.randn(3)), total, meter.last, sums["loss"]))
                assert type(total) is type(meter.last) is type(sums["loss"]) is float
                total = 0.0 if number == 5 else total
            return found

        both_ways(program, traces=9 if has_effects else 2, is_quick=not has_effects)

    def test_a_call_that_fails_assigns_nothing(self):
        meter = types.SimpleNamespace(total=0.0)

        @gk.jit
        def step(x, at):
            meter.total += x.sum().item()
            return x[at]

        for expected in range(4):
            with pytest.raises(IndexError):
                step(torch.ones(1), torch.tensor([5]))
            assert type(meter.total) is float and meter.total == expected
            step(torch.ones(1), torch.tensor([0]))

    @pytest.mark.parametrize("make", [list, lambda values: dict(zip("ab", values))])
    def test_tensors_in_a_container(self, make):
        def program(stage):
            averages = make([torch.zeros(3), torch.zeros(3)])

            @stage
            def update(x):
                for key in range(2) if isinstance(averages, list) else averages:
                    x = averages[key] = 0.9 * averages[key] + x

            return [(update(torch.randn(3)), averages.copy()) for _ in range(6)]

        both_ways(program, traces=2)


class TestWhatCompiledCodeWouldLose:
    class Image(torch.Tensor):
        pass

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: nn.Parameter(x * 2),
            lambda x: (x * 2).as_subclass(TestWhatCompiledCodeWouldLose.Image),
            lambda x: (y := x * 2, setattr(y, "tag", 1))[0],
            lambda x: (setattr(x, "tag", 1), x)[1],
        ],
    )
    def test_classes_and_attributes(self, function):
        compiled, expected = gk.jit(function), function(torch.ones(2))
        for _ in range(2):
            found = compiled(torch.ones(2))
            assert type(found) is type(expected) and vars(found) == vars(expected)

    def test_a_retained_gradient(self):
        def program(stage):
            model = nn.Linear(2, 2)
            hidden = stage(lambda x: (y := model(x), y.retain_grad(), y.square().sum().backward())[0])
            return [hidden(torch.randn(2)).grad for _ in range(3)]

        both_ways(program, is_quick=False)

    def test_a_count_of_changes(self):
        def program(stage):
            state = torch.ones(2)
            read = stage(lambda: torch.tensor(state._version))
            return [(read(), state.add_(1).clone()) for _ in range(3)]

        both_ways(program, is_quick=False)

    @pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_the_mode_of_a_torchscript_module(self):
        def program(stage):
            model = torch.jit.script(nn.BatchNorm1d(2))
            predict = stage(lambda x: model(x).detach())
            return [(predict(torch.randn(3, 2)), model.train(number < 2))[0] for number in range(5)]

        both_ways(program, is_quick=False)

    def test_a_replaced_function_of_pytorchs(self, monkeypatch):
        predict, x = gk.jit(nn.ReLU()), -torch.ones(2)
        assert predict(x).sum() == predict(x).sum() == 0
        monkeypatch.setattr(F, "relu", lambda x, inplace: x)
        assert predict(x).sum() == -2


def test_a_lazy_module_is_initialised_in_the_first_call():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).eval()
    compiled = gk.jit(model)
    for _ in range(4):
        torch.testing.assert_close(compiled(x := torch.randn(2, 4)), model(x))
    assert compiled.trace_count == 2
