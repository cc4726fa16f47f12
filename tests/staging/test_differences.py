"""Every way in which a compiled function differs from the eager one, in the order of docs/eager-and-compiled.md."""

import ctypes
import math

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

pytestmark = pytest.mark.usefixtures("on_numpy")

ONE = gk.ones(())


def test_memory_inside_a_c_extension_goes_unseen_and_check_finds_it():
    number = ctypes.c_double(2)

    def scaled(x):
        return x * number.value

    compiled, checked = gk.jit(scaled), gk.jit(scaled, check=True)
    assert compiled(ONE).item() == checked(ONE).item() == checked(ONE).item() == 2
    number.value = 3
    assert compiled(ONE).item() == 2
    with pytest.raises(RuntimeError, match=r"test_differences.py:\d+ has changed where no guard can see it"):
        checked(ONE)


def test_print_happens_once(capsys):
    compiled = gk.jit(lambda x: print(x))
    compiled(ONE), compiled(ONE)
    assert capsys.readouterr().out == "tensor(<traced float32[]>)\n"


def test_check_accepts_an_honest_training_step():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 2))
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.StepLR(optimizer, 2)

    @gk.jit(check=True)
    def step(x, labels, weight):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels) * weight
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss, np.arange(2), "done"

    for number in range(4):
        model.train(number < 3)
        step(np.eye(3, dtype=np.float32), np.array([0, 1, 0]), number / 2)
    assert step.compile_count == 2
    assert optimizer.lr == pytest.approx(1e-5)


def test_a_failing_call_undoes_what_came_before_it():
    calls = gk.zeros(())

    def pick(x, index):
        calls.add_(1)
        return x[index]

    for function, expected in ((gk.jit(pick), 0), (pick, 1)):
        with pytest.raises(IndexError):
            function(gk.ones(2), np.array(2))
        assert calls.item() == expected


def test_an_index_whose_result_is_unused_is_not_checked():
    assert gk.jit(lambda x, index: (x[index], x.sum())[1])(gk.ones(2), np.array(5)).item() == 2


def test_an_error_in_the_values_cannot_be_caught_inside():
    def guarded(x, index):
        try:
            return x[index]
        except IndexError:
            return x[0]

    assert guarded(gk.ones(2), np.array(2)).item() == 1
    with pytest.raises(IndexError):
        gk.jit(guarded)(gk.ones(2), np.array(2))


def two_results():
    hidden = LINEAR.bias * 2
    return hidden, hidden * 3


def writes_a_tensor_in(array):
    array[:] = LINEAR.bias.detach()
    return math.sqrt(array[0])


class Lazy(nn.Module):
    def forward(self, x):
        self.weight = nn.Parameter(gk.ones(3))


def jit(function, *arguments):
    return lambda: gk.jit(function)(*arguments)


X, LABELS, LINEAR = gk.ones((2, 3)), gk.tensor([0, 1]), nn.Linear(3, 2)

MISTAKES = {
    "if, for each example": (jit(gk.vmap(lambda x: x if x.sum() > 0 else -x), X), TypeError, "gk.where or gk.cond"),
    "item": (jit(lambda x: x.sum().item(), X), TypeError, "Return it and read it outside"),
    "format": (jit(lambda x: f"{x.sum():.3f}", X), TypeError, "gk.debug.print"),
    "indexing an array": (jit(lambda index: np.ones(3)[index], LABELS), TypeError, r"gk.tensor\(array\)\[i\]"),
    "a mask": (jit(lambda x: x[x > 0], X), TypeError, "gk.where"),
    "a moving slice": (jit(lambda x, at: x[at : at + 1], X, gk.tensor(0)), TypeError, "gk.arange"),
    "size": (jit(lambda x: x.size(0), X), TypeError, r"x.shape\[0\]"),
    "float64 data": (jit(LINEAR, X.double()), TypeError, r"astype\('float32'\)"),
    "transposed data": (jit(LINEAR, X.T), ValueError, "in_features"),
    "a label too large": (jit(F.cross_entropy, X, LABELS + 2), IndexError, "labels run from 0"),
    "float labels": (jit(F.cross_entropy, X, LABELS / 1), TypeError, "integer class indices"),
    "an update without no_grad": (jit(lambda: LINEAR.bias.sub_(1)), RuntimeError, "no_grad"),
    "backward of a vector": (jit(lambda x: LINEAR(x).backward(), X), RuntimeError, "reduce it"),
    "backward inside and again outside": (
        lambda: gk.jit(lambda x: [loss := (LINEAR(x) ** 2).sum(), loss.backward()][0])(X).backward(),
        RuntimeError,
        r"called backward\(\) already",
    ),
    "backward into a tensor computed outside": (
        lambda: gk.jit(lambda y: y.sum().backward())(LINEAR(X)),
        RuntimeError,
        "compute that tensor inside",
    ),
    "an optimiser made inside": (jit(lambda: optim.Adam(LINEAR.parameters())), RuntimeError, "make it outside"),
    "a parameter made inside": (jit(Lazy(), X), RuntimeError, "make it in __init__"),
    "state that changes shape": (jit(lambda: setattr(LINEAR.bias, "data", gk.ones(5))), TypeError, "before the call"),
    "retain_grad in the middle": (lambda: gk.jit(two_results)()[0].retain_grad(), RuntimeError, "split the function"),
    "a new leaf with its graph": (
        jit(lambda: [leaf := gk.ones(2, requires_grad=True), leaf * LINEAR.bias]),
        RuntimeError,
        "make that tensor outside",
    ),
    "a layer made after a draw": (jit(lambda: (gk.random.random(), nn.Linear(1, 1))), RuntimeError, "make it outside"),
    "an array that holds a traced tensor": (jit(writes_a_tensor_in, np.ones(2)), TypeError, "has no value"),
    "a pair of PyTorch's": (lambda: gk.jit(lambda x: x.max(1))(X)[1], TypeError, "PyTorch"),
    "JAX's options": (lambda: gk.jit(abs, static_argnums=0), TypeError, "always static"),
    "compiling a result": (lambda: gk.jit(LINEAR(X)), TypeError, "pass a function or a module"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_says_what_to_do(name):
    mistake, kind, advice = MISTAKES[name]
    with pytest.raises(kind, match=advice):
        mistake()
