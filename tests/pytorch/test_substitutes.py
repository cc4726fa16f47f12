"""What PyTorch does with its compiler or with nested tensors has the same meaning under `jit`."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_support import assert_close, both_ways, training
from torch import nn

import gradkiln as gk

pytestmark = pytest.mark.usefixtures("on_numpy", "with_dynamo")


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


COMPILED = {
    "a module": lambda model: torch.compile(model, backend="eager"),
    "a whole graph": lambda model: torch.compile(model, backend="eager", fullgraph=True),
    "in place": compiled_in_place,
    "by us": lambda model: torch.compile(model, backend="gradkiln"),
}


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.factor = nn.Linear(4, 6), nn.Linear(6, 3), 1

    def forward(self, x):
        return self.second(self.first(x).tanh()) * self.factor


class TestTorchCompileInside:
    @pytest.mark.parametrize("name", COMPILED)
    def test_a_model(self, name):
        wraps = iter([lambda model: model, COMPILED[name]])  # The reference needs no Dynamo.
        program = training(
            lambda: next(wraps)(Perceptron()),
            lambda model, x, y: F.cross_entropy(model(x), y),
            lambda step: (torch.randn(5, 4), torch.randint(3, (5,))),
        )
        both_ways(lambda stage: [*(found := program(stage))[::2], [*found[1].values()]], traces=2)

    def test_changes_behind_it_are_seen_and_it_compiles_afterwards(self):
        model, x, graphs = Perceptron(), torch.randn(5, 4), []
        inner = torch.compile(lambda x: model(x), backend=lambda graph, _: graphs.append(graph) or graph)
        outer = gk.jit(torch.no_grad()(lambda x: inner(x)))
        for model.factor in (1, 1, 2):
            assert_close(outer(x), model(x))
        assert outer.trace_count == 2 and not graphs
        assert_close(inner(x), model(x))
        assert len(graphs) == 1


def test_torch_compile_leaves_a_compiled_function_to_us():
    model, x = Perceptron(), torch.randn(5, 4)
    inner = gk.jit(lambda x: model(x))
    outer = torch.compile(lambda x: inner(x * 2) + 1, backend="eager")
    for _ in range(2):
        assert_close(outer(x), model(x * 2) + 1)
    assert inner.trace_count == 1


def padding(lengths, gap):
    mask = torch.arange(6) >= torch.tensor(lengths)[:, None]
    mask[0, 1] |= gap
    return mask


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
class TestPaddedEncoder:
    def encoder(self, **options):
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        return nn.TransformerEncoder(layer, 2, **options).eval()

    @pytest.mark.parametrize("options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}], ids=str)
    @pytest.mark.parametrize("has_norm", [False, True])
    @pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
    def test_padded_positions_are_as_in_pytorch(self, options, has_norm, mode):
        def program(stage):
            encoder = self.encoder(norm=nn.LayerNorm(8) if has_norm else None, **options)
            if has_norm:
                nn.init.normal_(encoder.norm.bias)
            predict = stage(lambda x, mask: encoder(x, src_key_padding_mask=mask))
            masks = [padding([6, 3], False), padding([4, 5], False), padding([5, 2], True), padding([6, 6], False)]
            with mode():
                return [predict(torch.randn(2, 6, 8), mask) for mask in masks]

        both_ways(program, traces=1)

    def test_the_module_itself_has_a_backward_pass_and_follows_the_switch(self):
        forward = nn.TransformerEncoder.forward

        def program(stage):
            encoder, x, mask = stage(self.encoder()), torch.randn(2, 6, 8), padding([6, 3], False)
            encoder(x, src_key_padding_mask=mask)[..., 0].sum().backward()
            found = [own.grad for own in encoder.parameters()]
            for is_enabled in (False, True):
                torch.backends.mha.set_fastpath_enabled(is_enabled)
                with torch.no_grad():
                    found.append(encoder(x, src_key_padding_mask=mask))
            return found

        both_ways(program, traces=3)
        assert nn.TransformerEncoder.forward is forward


def plain_cond(condition, if_true, if_false, operands=()):
    return (if_true if condition else if_false)(*operands)


def plain_loop(condition, body, carried):
    while condition(*carried):
        carried = body(*carried)
    return carried


def controlled(function, inputs, **expected):
    """`function(cond, while_loop, weight, x)` with PyTorch's two under `jit`, and with Python's own without."""
    forms = iter([(plain_cond, plain_loop), (torch.cond, torch.while_loop)])

    def program(stage):
        form, weight = next(forms), torch.full((3,), 1.5, requires_grad=True)
        call = stage(lambda x: function(*form, weight, x))
        return [call(x) for x in inputs]

    return both_ways(program, **expected)


def doubled(cond, loop, weight, x):
    def step(count, x):
        return count + 1, cond(count % 2 == 0, lambda: x * weight, lambda: x * 2 + x.sign())

    return loop(lambda count, x: x.abs().sum() < 1e6, step, (torch.tensor(0), x))


class TestControlFlow:
    def test_a_loop_of_any_length_is_one_path(self):
        inputs = [torch.randn(3) * 3.0**power for power in range(20)]
        controlled(torch.no_grad()(doubled), inputs + inputs[::-1], traces=1)
        controlled(torch.no_grad()(doubled), inputs[::-1], traces=1)

    def test_many_branches_are_one_path(self):
        def function(cond, loop, weight, x):
            return [cond(own > 0, lambda x: {"y": x.sin()}, lambda x: {"y": x + 1}, (x,))["y"] * 2 for own in x]

        controlled(function, torch.randn(30, 6), traces=1)

    def test_sizes_share_a_trace(self):
        controlled(torch.no_grad()(doubled), [torch.randn(rows, 3) for rows in range(2, 30)], traces=8)

    def test_only_the_chosen_branch_can_fail(self):
        def function(cond, loop, weight, at):
            return cond(at.max() < 3, lambda: torch.arange(3.0)[at], lambda: -at.float())

        for rows in ([[0, 1], [7, 1], [2, 2]], [[7, 1], [0, 1], [2, 9]]):
            controlled(function, torch.tensor(rows), traces=2)

    def test_gradients_pass_through(self):
        def function(cond, loop, weight, x):
            (y,) = loop(lambda x: x.abs().sum() < 3, lambda x: (x * weight,), (x,))
            return torch.autograd.grad(cond(x.sum() > 0, lambda: y * weight, lambda: y + weight).sum(), weight)

        controlled(function, [torch.full((3,), own) for own in (0.5, -0.5, 2.0, 0.51, 0.3)], traces=4)

    def test_an_integer_that_a_branch_needs_is_followed(self):
        def function(cond, loop, weight, x):
            count = (x > 0).sum().item()
            return cond(x[0] > -9, lambda: x + sum(range(count)), lambda: x - 1)

        controlled(function, torch.tensor([[1.0, 1, 1], [1, 1, -1], [1, -1, -1], [1, 1, 1]]), traces=3)

    def test_a_body_that_reads_values_runs_in_pytorch(self):
        def function(cond, loop, weight, x):
            at = (x > 99).long()
            return loop(lambda x: x.sum() < 9, lambda x: (x[at] * 0 + float(x[0]) + 1,), (x,))

        controlled(function, torch.rand(4, 3), is_quick=False)

    def test_each_step_draws_anew(self):
        def step(count, total, last):
            return count + 1, total + (last == (drawn := torch.rand(()))), drawn

        repeats = gk.jit(lambda zero: torch.while_loop(lambda count, *_: count < 4, step, (zero, zero + 0, zero + 0)))
        assert [repeats(torch.zeros(()))[1] for _ in range(3)] == [0, 0, 0]

    def test_pytorchs_draws_in_our_loop_are_refused(self):
        function = gk.jit(lambda x: gk.scan(lambda total, _: (total + x * torch.rand(()), None), gk.zeros(3), length=2))
        with pytest.raises(NotImplementedError, match="draws random numbers in a loop"):
            function(torch.ones(3))
