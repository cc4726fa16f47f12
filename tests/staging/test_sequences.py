"""Random sequences of calls and changes of state give the same values eagerly and compiled."""

import random

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:jit. .* has been compiled")

OFFSET = 0.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.norm = nn.BatchNorm1d(4)
        self.activation = nn.Tanh()
        self.dropout = nn.Dropout(0.25)
        self.last = nn.Linear(4, 2)
        self.gain = 1.0
        self.hidden = None
        self.register_buffer("calls", gk.zeros(()))

    def forward(self, x):
        features = self.dropout(self.activation(self.norm(self.first(x)))) * self.gain + OFFSET
        if self.hidden is not None:
            features = features + self.hidden[0] - self.hidden[1] / 2
        self.hidden = features.mean(axis=0).detach() / 2, features.max(axis=0).detach() / 2
        self.calls += 1
        return self.last(features)


def play(seed, length, compile_):
    """What a user would see, as (action, value) pairs. Tensors are read only at the end, so they must not change."""
    global OFFSET
    OFFSET = 0.0
    choices, numbers = random.Random(seed), np.random.default_rng(seed)
    gk.random.seed(seed)
    model = Net().double()
    if seed % 3 == 0:  # Leaves nothing that keeps a call off the quickest path.
        model = nn.Sequential()
        model.first, model.activation, model.dropout = nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.25)
        model.last = nn.Linear(4, 2)
        model.double()
    make = choices.choice([lambda own: optim.SGD(own, lr=0.1, momentum=0.5), lambda own: optim.Adam(own, eps=1e-3)])
    optimizer = make(model.parameters())
    weight, total = 1.0, gk.zeros(2, dtype=gk.float64)
    saved = [(model.state_dict(), optimizer.state_dict())]

    def array(*shape):
        return numbers.normal(size=shape)

    def batch():
        size = choices.choice([4, 4, 4, 5])
        x = array(size, 3)
        return choices.choice([x, x, gk.tensor(x), np.asfortranarray(x)]), numbers.integers(2, size=size)

    def parameter():
        return choices.choice(list(model.parameters()))

    @compile_
    def accumulate(x, labels):
        loss = F.cross_entropy(model(x), labels) * weight
        loss.backward()
        return loss

    @compile_
    def step(x, labels):
        optimizer.zero_grad()
        loss = accumulate(x, labels)
        optimizer.step()
        return loss

    @compile_
    def update():
        nn.utils.clip_grad_value_(model.parameters(), 0.3)
        optimizer.step()

    @compile_
    def step_then_clear(x, labels):
        model.train()
        loss = accumulate(x, labels)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return {"loss": loss, "bias": model.last.bias + 0}

    @compile_
    @gk.no_grad()
    def predict(x):
        return model(x)

    forward = compile_(lambda x: model(x))
    clear = compile_(lambda: optimizer.zero_grad())

    @compile_
    def add_into(target, other, scale):
        target += other * scale
        total[0] += target[1]
        return other + total

    @compile_
    def decay(own, rate):
        own.data *= 1 - rate

    def bad_label():
        x, labels = batch()
        labels[-1] = 2
        if compile_ is gk.jit:  # Eager code would have changed the running statistics by then.
            with pytest.raises(IndexError, match="label 2"):
                choices_for_failure.choice([step, accumulate, step_then_clear])(x, labels)

    def bad_shape():
        if compile_ is gk.jit:
            with pytest.raises(ValueError, match="cross_entropy"):
                step(np.ones((4, 3)), np.zeros(7, np.int64))

    def backward_outside():
        x = gk.tensor(array(4, 3), requires_grad=True)
        result = forward(x)
        (result**2).sum().backward()
        return result, x.grad

    def edit_gradient():
        own, way = parameter(), choices.randrange(4)
        if way == 0:
            own.grad = gk.tensor(array(*own.shape))
        elif way == 1:
            own.grad = None
        elif own.grad is not None and way == 2:
            own.grad *= 0.5
        elif own.grad is not None:
            own.grad.data[0] = 0.25

    def edit_parameter():
        own = parameter()
        if choices.random() < 0.5:
            own.data -= 0.01
        else:
            with gk.no_grad():
                own[0] = 0.1

    def load():
        weights, moments = choices.choice(saved)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    def replace_layer():
        nonlocal optimizer
        model.last = nn.Linear(4, 2).double()
        optimizer = make(model.parameters())

    def rebind():
        global OFFSET
        nonlocal weight, total
        way = choices.randrange(3)
        if way == 0:
            OFFSET = choices.choice([0.0, 0.5])
        elif way == 1:
            weight = choices.choice([1.0, 2.0])
        else:
            total = gk.tensor(array(2))

    def write_argument():
        target = choices.choice([gk.tensor(array(2)), array(2), total])
        other = choices.choice([gk.tensor(array(2)), total])
        if isinstance(target, np.ndarray):
            other = array(2)
        elif choices.random() < 0.3:
            other = target
        return add_into(target, other, choices.random() / 4), target + 0, total + 0

    def set_hidden():
        model.hidden = choices.choice([None, (gk.tensor(array(4)), gk.tensor(array(4)))])

    choices_for_failure = random.Random(seed)
    actions = {
        "step": lambda: step(*batch()),
        "steps": lambda: [step(array(4, 3), np.arange(4) % 2) for _ in range(4)],
        "accumulate": lambda: [accumulate(*batch()) for _ in range(choices.randint(1, 3))],
        "update": update,
        "step, then clear": lambda: [step_then_clear(*batch()) for _ in range(3)],
        "predict": lambda: [predict(array(4, 3)) for _ in range(3)],
        "forward": lambda: forward(batch()[0]),
        "backward outside": backward_outside,
        "eager step": lambda: (F.cross_entropy(model(array(4, 3)), np.arange(4) % 2).backward(), optimizer.step()),
        "clear inside": clear,
        "clear outside": lambda: optimizer.zero_grad(choices.random() < 0.5),
        "read gradient": lambda: None if (own := parameter().grad) is None else own.detach(),
        "edit gradient": edit_gradient,
        "read parameter": lambda: choices.choice([gk.Tensor.detach, gk.Tensor.numpy, lambda own: own[0]])(parameter()),
        "edit parameter": edit_parameter,
        "decay": lambda: decay(parameter(), choices.random() / 10),
        "save": lambda: saved.append((model.state_dict(), optimizer.state_dict())),
        "load": load,
        "mode": lambda: model.train(choices.random() < 0.6).training,
        "rate": lambda: setattr(optimizer, "lr", choices.random() / 10),
        "dropout": lambda: setattr(model.dropout, "p", choices.choice([0.0, 0.1, 0.5])),
        "gain": lambda: setattr(model, "gain", choices.choice([1.0, 0.5])),
        "activation": lambda: setattr(model, "activation", choices.choice([nn.Tanh, nn.Sigmoid])()),
        "replace layer": replace_layer,
        "hidden": set_hidden,
        "rebind": rebind,
        "freeze": lambda: model.first.requires_grad_(choices.random() < 0.5).training,
        "draw": lambda: gk.random.normal(size=2),
        "seed": lambda: gk.random.seed(choices.randrange(9)),
        "write argument": write_argument,
        "bad label": bad_label,
        "bad shape": bad_shape,
    }
    # Few kinds in one run make each pair of them meet often.
    names = ["step", "steps", *choices.sample(sorted(actions), 9)]
    seen = [(name, actions[name]()) for name in choices.choices(names, k=length)]
    gradients = [own.grad for own in model.parameters()]
    return [*seen, ("end", (saved, model.state_dict(), optimizer.state_dict(), gradients, total, model.training))]


def assert_same(found, expected, place):
    if isinstance(expected, dict):
        assert list(found) == list(expected), place
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected), place
        for position, pair in enumerate(zip(found, expected)):
            assert_same(*pair, f"{place}[{position}]")
    elif expected is None or found is None:
        assert found is expected, place
    else:
        np.testing.assert_allclose(np.array(found), np.array(expected), rtol=1e-8, atol=1e-10, err_msg=place)


def compare(seed, length):
    expected = play(seed, length, lambda function: function)
    for number, ((name, found), (_, value)) in enumerate(zip(play(seed, length, gk.jit), expected, strict=True)):
        assert_same(found, value, f"{name} after {[name for name, _ in expected[:number]]}")


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 400))])
def test_sequences(seed, on_numpy):
    compare(seed, 30)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))])
def test_native_sequences(seed):
    compare(seed, 20)
