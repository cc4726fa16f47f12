"""Training steps written for PyTorch give PyTorch's results, and leave its objects as it would."""

import copy
import gc
import io
import typing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_support import assert_close, both_ways, training
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import gradkiln as gk


def perceptron(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def labelled(step, shape=(5, 4)):
    return torch.randn(shape), torch.randint(3, shape[:1])


def classification(model, x, y):
    return F.cross_entropy(model(x), y)


def squares(model, x, *_):
    return torch.utils._pytree.tree_leaves(model(x))[0].square().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def convolutional():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 3))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


def hooked():
    model = perceptron()
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    model[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0].clamp(-0.01, 0.01),))
    model[0].weight.register_hook(lambda gradient: gradient * 3)
    return model


def wrapped(wrap):
    return lambda: nn.Sequential(wrap(nn.Linear(4, 8)), nn.Tanh(), nn.Linear(8, 3))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def written_in_place(model, x, y):
    hidden = model[:2](x).clone()
    hidden[:, :2] *= 2
    hidden[1:3].t()[4].zero_()
    hidden.diagonal().add_(1)
    hidden[hidden < -0.5] = 0
    return F.cross_entropy(model[2](hidden), y)


def penalised(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return classification(model, x, y) + (slope.norm(dim=1) - 1).square().mean()


CASES = {
    "a perceptron": (perceptron, classification, labelled),
    "a convolutional network": (convolutional, classification, lambda step: labelled(step, (5, 2, 6, 6))),
    "channels last": (
        lambda: convolutional().to(memory_format=torch.channels_last),
        classification,
        lambda step: (torch.randn(5, 2, 6, 6).to(memory_format=torch.channels_last), torch.randint(3, (5,))),
    ),
    "an LSTM": (
        lambda: nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3),
        squares,
        lambda step: [torch.randn(5, 2, 4)],
    ),
    "a GRU": (lambda: nn.GRU(4, 6, batch_first=True), squares, lambda step: [torch.randn(5, 2, 4)]),
    "an RNN": (lambda: nn.RNN(4, 6, nonlinearity="relu", bias=False), squares, lambda step: [torch.randn(5, 4)]),
    "an encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0), squares, lambda step: [torch.randn(5, 2, 4)]),
    "hooks": (hooked, classification, labelled),
    "a custom function": (perceptron, lambda model, x, y: F.cross_entropy(Reversal.apply(model(x), 0.5), y), labelled),
    "weight norm": (wrapped(parametrizations.weight_norm), classification, labelled),
    "spectral norm": (wrapped(parametrizations.spectral_norm), classification, labelled),
    "spectral norm by a hook": (wrapped(nn.utils.spectral_norm), classification, labelled),
    "tied weights": (tied, classification, labelled),
    "writes through views": (perceptron, written_in_place, labelled),
    "a gradient penalty": (perceptron, penalised, labelled),
    "a gradient penalty through a GRU": (
        lambda: nn.GRU(4, 3),
        lambda model, x, y: penalised(lambda own: model(own)[0], x, y),
        labelled,
    ),
    "a checkpoint": (
        perceptron,
        lambda model, x, y: F.cross_entropy(checkpoint(model, x, use_reentrant=False), y),
        labelled,
    ),
    "NumPy batches": (
        perceptron,
        lambda model, x, y: classification(model, torch.from_numpy(x), torch.as_tensor(y)),
        lambda step: [own.numpy() for own in labelled(step)],
    ),
    "a float that changes": (
        perceptron,
        lambda model, x, y, weight: weight * classification(model, x, y),
        lambda step: (*labelled(step), 1 / (step + 1)),
    ),
    "torch.func": (
        lambda: perceptron(4, 1),
        lambda model, x, y: torch.func.vmap(torch.func.grad(lambda row: model(row)[0]))(x).square().mean(),
        labelled,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_steps_match(name):
    (step,) = both_ways(training(*CASES[name], sgd, steps=6), traces=3)
    assert step.compile_count >= 1


def test_a_recurrent_layer_is_a_loop():
    model = nn.LSTM(4, 6)
    compiled = gk.jit(lambda x: torch.autograd.grad(squares(model, x), [*model.parameters()]))
    assert len({len(compiled.graph(torch.randn(steps, 2, 4)).steps) for steps in (3, 50)}) == 1


@pytest.mark.parametrize(
    "name", ["a perceptron", "a convolutional network", "an LSTM", "an encoder", "a gradient penalty"]
)
def test_sizes_share_compilations(name):
    make_model, loss_of, make_batch = CASES[name]

    def batch(step):
        return [torch.cat([own] * 4)[: 16 - step] for own in make_batch(step)]

    (step,) = both_ways(training(make_model, loss_of, batch, sgd, steps=9), traces=4)
    assert step.compile_count <= 2


def test_a_policy_is_updated_as_in_ppo():
    def make_model():
        model = nn.ModuleDict({"mean": perceptron(4, 2), "choice": perceptron(), "value": perceptron(4, 1)})
        model.spread = nn.Parameter(torch.zeros(2))
        return model

    def loss_of(model, states, moves, choices, before, advantages, returns):
        normal = torch.distributions.Normal(model["mean"](states), model.spread.exp())
        categorical = torch.distributions.Categorical(logits=model["choice"](states))
        ratio = (normal.log_prob(moves).sum(1) + categorical.log_prob(choices) - before).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        entropy = normal.entropy().sum(1).mean() + categorical.entropy().mean()
        return F.mse_loss(model["value"](states).view(-1), returns) - gain - 0.01 * entropy

    def batch(step):
        return torch.randn(16, 4), torch.randn(16, 2), torch.randint(3, (16,)), torch.randn(16) - 4, *torch.randn(2, 16)

    both_ways(training(make_model, loss_of, batch), traces=2)


def test_a_physics_informed_loss():
    def residual(model, t, x):
        t.requires_grad_(), x.requires_grad_()
        u = model(torch.stack([t, x], 1))[:, 0]
        u_t, u_x = torch.autograd.grad(u, (t, x), torch.ones_like(u), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t + u * u_x - 0.01 * u_xx).square().mean()

    both_ways(training(lambda: perceptron(2, 1), residual, lambda step: (torch.rand(12), torch.rand(12))), traces=2)

    def on_the_same_points(stage):
        model, t, x = perceptron(2, 1), torch.rand(12), torch.rand(12)
        step = stage(lambda t, x: residual(model, t, x).backward())
        for _ in range(4):
            step(t, x)
        return t.grad, x.grad, torch.tensor(x.requires_grad), model[0].weight.grad

    both_ways(on_the_same_points, traces=2)


def steps_of(stage, model, optimizer):
    @stage
    def step(x, y):
        optimizer.zero_grad()
        (loss := classification(model, x, y)).backward()
        optimizer.step()
        return loss.item()

    return step


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_scheduler_changes_the_rate_and_the_momentum(options):
    def program(stage):
        model = perceptron()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        step, schedule = steps_of(stage, model, optimizer), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 12)
        return [(step(*labelled(number)), schedule.step())[0] for number in range(12)], dict(model.state_dict())

    both_ways(program, traces=3)


def test_what_happens_between_calls_is_seen():
    def program(stage):
        model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3))
        optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.1), []
        step, saved = steps_of(stage, model, optimizer), io.BytesIO()

        def load():
            for own, state in zip((model, optimizer), torch.load(io.BytesIO(saved.getvalue()))):
                own.load_state_dict(state)

        handles = []
        changes = [
            lambda: torch.save([model.state_dict(), optimizer.state_dict()], saved),
            model.eval,
            model.train,
            lambda: steps_of(lambda function: function, model, optimizer)(*labelled(0)),
            lambda: model[0].weight.data.mul_(2),
            lambda: setattr(model[0].weight, "data", torch.ones(3, 4).triu()),
            load,
            lambda: model[1].bias.requires_grad_(False),
            lambda: handles.append(model[0].register_forward_pre_hook(lambda module, inputs: inputs[0].flip(1))),
            lambda: handles.append(model[0].weight.register_hook(torch.neg)),
            lambda: [handle.remove() for handle in handles],
            lambda: handles.append(nn.modules.module.register_module_forward_hook(lambda *given: given[2] * 2)),
            lambda: handles[-1].remove(),
            lambda: optimizer.param_groups[0].update(weight_decay=0.5),
            lambda: setattr(model[1], "eps", 0.5),
            lambda: model.append(nn.Tanh()),
            model.share_memory,
        ]
        for change in changes:
            losses += [step(*labelled(0)) for _ in range(3)]
            change()
        return losses, step(*labelled(0)), dict(model.state_dict()), optimizer.state_dict()["state"]

    (step,) = both_ways(program, 1e-4, is_quick=False)
    assert step.trace_count < 25


def test_a_model_changes_its_type():
    def program(stage):
        model = perceptron()
        step = steps_of(stage, model, torch.optim.SGD(model.parameters(), lr=0.1))
        first = [step(*labelled(0)) for _ in range(3)]
        model.to(torch.float64)
        return first, [step(torch.randn(5, 4).double(), torch.randint(3, (5,))) for _ in range(3)], model[0].weight

    both_ways(program)


def test_gradients_that_are_kept_do_not_change():
    def program(stage):
        model = perceptron()
        step, kept = steps_of(stage, model, sgd(model.parameters())), []
        for number in range(9):
            step(*labelled(number))
            gradient = model[0].weight.grad
            kept += [[gradient], [gradient[0]], []][number % 3]
            del gradient
        return kept

    both_ways(program, traces=2)


def test_gradients_gather_over_calls_and_eager_passes():
    def program(stage):
        model = perceptron()
        optimizer = sgd(model.parameters())
        gather = stage(lambda x, y: classification(model, x, y).backward())
        update = stage(lambda keeps: (optimizer.step(), optimizer.zero_grad(set_to_none=not keeps))[0])
        for number in range(8):
            if number % 2:
                classification(model, *labelled(0)).backward()
            gather(*labelled(0)), gather(*labelled(0))
            update(number == 4)
        return dict(model.state_dict()), torch.tensor(model[0].weight.grad is None)

    both_ways(program, traces=3)


def test_two_networks_take_turns():
    def program(stage):
        maker, judge = perceptron(4, 4), perceptron(4, 1)
        average = copy.deepcopy(maker)
        of_maker, of_judge = torch.optim.Adam(maker.parameters()), torch.optim.RMSprop(judge.parameters())

        @stage
        def step(noise, real):
            of_judge.zero_grad()
            (F.softplus(judge(maker(noise).detach())) + F.softplus(-judge(real))).mean().backward()
            of_judge.step()
            judge.requires_grad_(False)
            of_maker.zero_grad()
            (loss := F.softplus(-judge(maker(noise))).mean()).backward()
            of_maker.step()
            judge.requires_grad_(True)
            for slow, fast in zip(average.parameters(), maker.parameters()):
                slow.data.lerp_(fast.data, 0.1)
            return loss.detach()

        return [step(*torch.randn(2, 5, 4)) for _ in range(5)], dict(average.state_dict())

    both_ways(program, traces=2)


def test_a_step_may_set_the_mode_and_carry_state():
    def program(stage):
        model = nn.ModuleDict({"cell": nn.LSTM(4, 3), "norm": nn.BatchNorm1d(3)})
        model.state, seen = (torch.zeros(1, 3), torch.zeros(1, 3)), {}
        model["norm"].register_forward_hook(lambda module, inputs, output: seen.update(output=output.detach()))
        optimizer = sgd(model.parameters())

        @stage
        def step(x):
            model.train()
            outputs, state = model["cell"](x, model.state)
            model.state = tuple(part.detach() for part in state)
            model["norm"](outputs).pow(3).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        found = []
        for _ in range(8):
            step(torch.randn(5, 4))
            found += [model.state, seen["output"], torch.tensor(model["norm"].training)]
            model.eval()
        return found

    both_ways(program, 1e-4, traces=4)


def test_an_update_by_hand():
    def program(stage):
        weight = torch.randn(4, 3, requires_grad=True)

        @stage
        def step(x, y, rate):
            F.cross_entropy(x @ weight, y).backward()
            with torch.no_grad():
                weight.sub_(weight.grad, alpha=rate)
            weight.data -= rate * weight.grad
            weight.data = weight.data * 0.99
            weight.grad.zero_()

        before = []
        for number in range(8):
            before += [weight.detach()] * (number == 5)
            step(*labelled(0), 0.1 / (number + 1))
        return weight, before

    gc.disable()  # What a trace leaves behind must not count as holding the weight.
    try:
        both_ways(program, traces=4)
    finally:
        gc.enable()


class TestRandomNumbers:
    def run(self, step, model, start):
        model.load_state_dict(start)
        torch.manual_seed(5)
        return [step(torch.ones(64, 4), torch.zeros(64, dtype=torch.int64)) for _ in range(4)], torch.rand(1).item()

    def test_a_seed_repeats_a_run(self):
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        start, step = copy.deepcopy(model.state_dict()), steps_of(gk.jit, model, torch.optim.SGD(model.parameters(), 0))
        first = self.run(step, model, start)
        assert first == self.run(step, model, start) and len(set(first[0])) == 4 and step.trace_count <= 2

    def test_a_checkpoint_draws_the_same_again(self):
        def gradient(x):
            y = checkpoint(F.dropout, x, 0.5, use_reentrant=False)
            return y.detach(), torch.autograd.grad(y.sum(), x)[0]

        compiled = gk.jit(gradient)
        for _ in range(3):
            assert_close(*compiled(torch.ones(100, requires_grad=True)))
        assert compiled.trace_count == 1

    def test_a_branch_on_a_draw_is_fair(self):
        compiled = gk.jit(lambda x: x + 1 if torch.rand(()) < 0.25 else x + 0)
        torch.manual_seed(0)
        assert np.mean([compiled(torch.zeros(())).item() for _ in range(2000)]) == pytest.approx(0.25, abs=0.04)
        assert compiled.trace_count == 2

    def test_a_generator_of_the_users(self):
        generator = torch.Generator()
        compiled = gk.jit(lambda: torch.randn(3, generator=generator))
        runs = [(generator.manual_seed(1), compiled(), torch.rand(1), compiled())[1::2] for _ in range(2)]
        assert_close(*runs, 0)
        assert not runs[0][0].equal(runs[0][1]) and compiled.trace_count == 1

    def test_seeding_inside_happens_on_each_call(self):
        compiled = gk.jit(lambda: (torch.manual_seed(0), torch.randn(3))[1])
        torch.manual_seed(0)
        assert_close(compiled(), compiled(), 0)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_grows_and_skips_an_overflow(fused, on_numpy):
    def program(stage):
        model, scaler = perceptron(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)

        @stage
        def step(x, factor):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()

        scales = []
        for number in range(10):
            step(torch.randn(5, 4), 1e38 if number in (4, 7) else 1.0)
            scales.append(scaler.get_scale())
        return scales, dict(model.state_dict())

    both_ways(program, is_quick=False)


def test_the_operators_of_a_gradient_scaler_are_compiled(on_numpy):
    def program(stage):
        scale, count = torch.tensor(2.0**126), torch.zeros((), dtype=torch.int32)

        @stage
        def step(gradient):
            found, gradient = torch.zeros(()), gradient.clone()
            torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, torch.tensor(0.25))
            torch._amp_update_scale_(scale, count, found, 2.0, 0.5, 2)
            return gradient, found, scale.clone(), count.clone()

        return [step(torch.tensor([1.0, own])) for own in (1, 2, 3, 4, 5, torch.inf, 6, torch.nan, 7, 8)]

    both_ways(program, traces=1)


def test_a_model_may_keep_the_handle_of_a_hook(on_numpy):
    def make():
        model = perceptron()
        model.handle = model[0].register_forward_hook(lambda module, inputs, output: Reversal.apply(output, 0.5))
        return model

    both_ways(training(make, classification, labelled), traces=2)


def test_a_model_of_many_modules_that_spells_a_type_is_compiled(on_numpy):
    """Neither the empty dicts of the modules nor the types in `typing`'s caches count as too much to guard."""
    spelled = [typing.Sequence[typing.Literal[number]] for number in range(100)]  # noqa: F841

    def program(stage):
        model = nn.Sequential(nn.Linear(4, 4), *[nn.Identity() for _ in range(1500)])
        predict = stage(lambda x: typing.cast(typing.Sequence[torch.Tensor], model(x).detach()))
        return [predict(torch.randn(4)) for _ in range(3)]

    both_ways(program, traces=1)
