"""Module hooks, against PyTorch's and across compiled calls."""

import copy
import pickle
import weakref

import numpy as np
import pytest

import gradkiln as gk
from gradkiln import nn

ROWS = np.linspace(-1, 2, 6).reshape(2, 3)
eager_and_compiled = pytest.mark.parametrize("stage", [lambda function: function, gk.jit], ids=["eager", "compiled"])


def dense(library=gk):
    layer = library.nn.Linear(3, 3).double()
    layer.load_state_dict({"weight": library.tensor(np.eye(3) + 0.5), "bias": library.tensor(np.arange(3.0))})
    return layer


def doubled(module, arguments, output):
    return output * 2


def hooked_step(library):
    """A step through hooks of every kind, which gives all that they saw."""

    class Pair(library.nn.Module):
        def forward(self, x, number, fixed, *, scale=1.0):
            return library.sin(x) * scale * fixed, number, x * x

    layer, pair, seen = dense(library), Pair(), {}
    layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    layer.register_forward_pre_hook(lambda module, args: (args[0] * 3,), prepend=True)
    layer.register_forward_hook(lambda module, args, output: output + args[0] * module.bias)
    layer.register_forward_hook(doubled, prepend=True)
    layer.register_full_backward_pre_hook(lambda module, outputs: (outputs[0] + 1,))
    layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * outputs[0],))
    layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] - 2,), prepend=True)
    pair.register_forward_pre_hook(lambda module, args, kwargs: (args, {"scale": 5.0}), with_kwargs=True)
    pair.register_forward_hook(lambda module, args, kwargs, out: (out[0] + kwargs["scale"], *out[1:]), with_kwargs=True)
    pair.register_full_backward_hook(lambda module, inputs, outputs: seen.update(gradients=(*inputs, *outputs)))

    def step(x):
        x = x.clone().requires_grad_()
        layer.zero_grad()
        output = pair(layer(layer(x) / 10), 7, x.detach())[0]
        (output * output).sum().backward()
        return output.detach(), x.grad, layer.weight.grad, *seen["gradients"]

    return step


@eager_and_compiled
def test_every_kind_matches_pytorch(stage):
    torch = pytest.importorskip("torch")
    ours, theirs = stage(hooked_step(gk)), hooked_step(torch)
    for rows in ROWS, ROWS / 2:
        for actual, expected in zip(ours(gk.tensor(rows)), theirs(torch.tensor(rows)), strict=True):
            assert (actual is None) == (expected is None)
            if expected is not None:
                np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-10)


@pytest.mark.parametrize("compile_", [gk.jit, lambda model: gk.jit(lambda x: model(x))], ids=["module", "function"])
def test_compiled_code_notices_a_hook_come_and_go(compile_):
    model = nn.Sequential(nn.Identity(), nn.Flatten(0))
    compiled, x, settings = compile_(model), gk.ones(1), {"shift": 10}
    assert compiled(x).item() == compiled(x).item() == 1
    with model.register_forward_hook(doubled):
        assert compiled(x).item() == 2
        handle = model[0].register_forward_pre_hook(lambda module, args: args[0] + settings["shift"])
        assert compiled(x).item() == 22
        traces = compiled.trace_count
        assert compiled(x).item() == 22 and compiled.trace_count == traces
        settings["shift"] = 20
        assert compiled(x).item() == 42
    assert compiled(x).item() == 21
    handle.remove()
    handle.remove()
    assert compiled(x).item() == 1


@pytest.mark.filterwarnings("ignore:jit. <lambda> changes")
@eager_and_compiled
def test_hooks_keep_what_they_see_on_every_call(stage):
    layer, features, slopes = dense(), {}, []
    layer.register_forward_hook(lambda module, args, output: features.update(last=output.detach()))
    step = stage(lambda x: (layer(x) ** 2 / 2).sum().backward())
    step(gk.tensor(ROWS))
    layer.register_full_backward_hook(lambda module, inputs, outputs: slopes.append((inputs, outputs[0])))
    for scale in 1, 2, 3:
        step(gk.tensor(ROWS * scale))
        expected = ROWS * scale @ (np.eye(3) + 0.5) + np.arange(3)
        assert len(slopes) == scale and slopes[-1][0] == (None,)
        np.testing.assert_allclose([features["last"].numpy(), slopes[-1][1].numpy()], [expected] * 2)


@eager_and_compiled
def test_a_hook_may_last_for_one_call(stage):
    layer = nn.Identity()

    def function(x):
        with layer.register_forward_hook(doubled):
            x = layer(x)
        return layer(x)

    function = stage(function)
    assert [function(gk.ones(())).item() for _ in range(3)] == [2] * 3 and layer(1) == 1


def test_always_call():
    layer, calls = dense(), []
    layer.register_forward_hook(lambda *given: calls.append("plain"))
    layer.register_forward_hook(lambda module, args, output: calls.append(output), always_call=True)
    with pytest.raises(ValueError, match="linear"):
        layer(ROWS.T)
    assert calls == [None]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_hooks_and_handles_of_its_own(duplicate):
    layer = nn.Identity()
    layer.handle = layer.register_forward_hook(doubled)
    twin = duplicate(layer)
    assert twin(1) == 2
    twin.handle.remove()
    assert (twin(1), layer(1)) == (1, 2)
    handle, reference = layer.handle, weakref.ref(layer)
    del layer
    assert reference() is None
    handle.remove()


def test_hooks_under_transforms():
    layer, x = nn.Identity(), gk.ones(3)
    layer.register_forward_hook(doubled)
    layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] + outputs[0],))
    slope = gk.grad(lambda x: layer(x).sum())
    for function in slope, gk.jit(slope), gk.vmap(slope):
        assert function(x).tolist() == [3] * 3
    assert gk.vmap(layer)(x).tolist() == gk.jvp(layer, (x,), (x,))[1].tolist() == [2] * 3


@pytest.mark.parametrize(
    "transform", [gk.jit, gk.vmap, gk.checkpoint, lambda f: lambda x: gk.scan(lambda c, row: (c, f(row)), 0.0, x)[1]]
)
def test_backward_hooks_are_never_skipped_in_silence(transform):
    layer, x = nn.Tanh(), gk.ones(3).requires_grad_()
    layer.register_full_backward_hook(lambda *given: None)
    y = transform(layer)(x)
    with pytest.raises(RuntimeError, match="Tanh: its backward hooks cannot run"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda layer: layer.register_forward_hook(None), "pass a function"),
        (lambda layer: layer.register_forward_pre_hook(lambda *given: 1, with_kwargs=True), "args, kwargs"),
        (lambda layer: layer.register_full_backward_hook(lambda module, inputs, outputs: inputs[0]), "tuple of 1"),
        (lambda layer: layer.register_full_backward_pre_hook(lambda *given: (gk.ones(2),)), "must keep"),
        (lambda layer: (layer.register_full_backward_hook(print), setattr(layer, "inplace", True)), "inplace=False"),
    ],
)
def test_misuse(register, message):
    layer = nn.ReLU()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        register(layer)
        layer(gk.ones(3).requires_grad_() * 1).sum().backward()
