import copy

import numpy as np
import pytest

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn.utils import clip_grad_norm_, clip_grad_value_

torch = pytest.importorskip("torch")

CASES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.2, "betas": (0.0, 0.9)}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.5, "centered": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "eps": 1e-2, "weight_decay": 0.1, "maximize": True}),
    ("RAdam", {"weight_decay": 0.1}),
    ("RAdam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"betas": (0.9, 0.6), "maximize": True}),
]
START = [np.random.default_rng(0).normal(size=shape) for shape in [(3, 2), (), (2,)]]


class Problem:
    """Three parameters in two groups, in either library. The last has a gradient only on request."""

    def __init__(self, library, name, settings, dtype="float64"):
        self.parameters = [library.tensor(value.astype(dtype), requires_grad=True) for value in START]
        groups = [{"params": self.parameters[:1]}, {"params": self.parameters[1:], "lr": 0.03}]
        self.optimizer = getattr(library.optim, name)(groups, **settings)

    def step(self, use_last=True):
        matrix, number, vector = self.parameters
        self.optimizer.zero_grad()
        loss = ((matrix * number - 1) ** 2).sum()
        (loss + (vector * vector * matrix).sum() if use_last else loss).backward()
        self.optimizer.step()

    def values(self):
        return np.concatenate([parameter.detach().numpy().ravel() for parameter in self.parameters])


def converted(state, convert):
    if isinstance(state, dict):
        return {key: converted(value, convert) for key, value in state.items()}
    return convert(np.array(state.numpy())) if hasattr(state, "numpy") else state


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 2e-5)])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_ten_steps_match_torch(name, settings, dtype, tolerance):
    ours, theirs = Problem(gk, name, settings, dtype), Problem(torch, name, settings, dtype)
    for step in range(10):
        for problem in (ours, theirs):
            problem.step(use_last=step % 3 != 0)
        np.testing.assert_allclose(ours.values(), theirs.values(), rtol=tolerance, atol=tolerance)
    assert ours.values().dtype == dtype


def test_ten_compiled_steps_match_torch_while_the_rate_changes():
    ours, theirs = ([Problem(library, *case) for case in CASES] for library in (gk, torch))
    step = gk.jit(lambda: [problem.step() for problem in ours])
    for _ in range(10):
        step()
        for own, other in zip(ours, theirs):
            other.step()
            np.testing.assert_allclose(own.values(), other.values(), rtol=1e-11)
            own.optimizer.param_groups[1]["lr"] *= 0.9
            other.optimizer.param_groups[1]["lr"] *= 0.9
    assert step.compile_count == 1


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_state_dict_has_torchs_layout_and_moves_either_way(name, settings):
    ours, theirs = Problem(gk, name, settings), Problem(torch, name, settings)
    for _ in range(3):
        ours.step(use_last=False)
        theirs.step(use_last=False)
    own, other = ours.optimizer.state_dict(), theirs.optimizer.state_dict()
    assert own["param_groups"] == other["param_groups"]
    assert {key: set(entry) for key, entry in own["state"].items()} == {
        key: set(entry) for key, entry in other["state"].items()
    }
    ours.optimizer = getattr(optim, name)([{"params": ours.parameters[:1]}, {"params": ours.parameters[1:]}])
    ours.optimizer.load_state_dict(converted(other, np.asarray))
    theirs.optimizer.load_state_dict(converted(own, torch.from_numpy))
    reference = Problem(torch, name, settings)
    for step in range(6):
        for problem in (reference,) if step < 3 else (reference, ours, theirs):
            problem.step(use_last=step >= 3)
    np.testing.assert_allclose(ours.values(), reference.values(), rtol=1e-11)
    np.testing.assert_allclose(theirs.values(), reference.values(), rtol=1e-11)


def unit_slope(kind=optim.SGD, **settings):
    weight = gk.tensor(0.0, dtype=gk.float64, requires_grad=True)
    optimizer = kind([weight], **settings)

    def step():
        optimizer.zero_grad()
        (weight * 1).backward()
        optimizer.step()

    return weight, optimizer, step


def test_the_learning_rate_is_not_frozen():
    weight, optimizer, step = unit_slope(lr=1.0)
    step = gk.jit(step)
    for rate in (0.5, 0.5, 0.5, 0.125):
        optimizer.lr = rate
        step()
    assert (weight.item(), step.compile_count) == (-1.625, 1)
    assert type(optimizer.lr) is float and optimizer.param_groups[0]["lr"] == 0.125


def test_other_settings_new_groups_and_loaded_state_reach_a_compiled_step():
    def run(stage):
        weight, optimizer, step = unit_slope(lr=0.5)
        step, extra = stage(step), gk.tensor(8.0, dtype=gk.float64, requires_grad=True)
        step()
        optimizer.param_groups[0]["momentum"] = 0.5
        step()
        saved = optimizer.state_dict()
        step()
        optimizer.load_state_dict(saved)
        step()
        extra.grad = gk.ones_like(extra)
        optimizer.add_param_group({"params": [extra]})
        step()
        return weight.item(), extra.grad

    # The momentum buffer is 1, 1.5, back to 1 and so 1.5 again, then 1.75.
    assert run(gk.jit) == run(lambda step: step) == (-0.5 * (1 + 1 + 1.5 + 1.5 + 1.75), None)


def test_gradients_accumulate_over_compiled_calls():
    rows = np.random.default_rng(1).normal(size=(2, 3, 4))

    def run(library, stage):
        weight = library.tensor(np.ones(4), requires_grad=True)
        optimizer = library.optim.Adam([weight], lr=0.1)
        accumulate = stage(lambda row: ((weight * row).sum() ** 2).backward())
        update = stage(lambda: (optimizer.step(), optimizer.zero_grad()))
        for batch in rows:
            for row in batch:
                accumulate(library.tensor(row))
            update()
        return weight.detach().numpy()

    np.testing.assert_allclose(run(gk, gk.jit), run(torch, lambda function: function), rtol=1e-12)


@pytest.mark.parametrize("stage", [gk.jit, lambda function: function], ids=["compiled", "eager"])
def test_moments_never_become_subnormal_but_keep_nan(stage):
    kinds = [(optim.SGD, {"momentum": 0.5}), (optim.Adam, {"betas": (0.5, 0.5)}), (optim.RMSprop, {"alpha": 0.5})]
    weight = gk.zeros(4).requires_grad_()
    optimizers = [kind([weight], **settings) for kind, settings in kinds]
    step = stage(lambda: [optimizer.step() for optimizer in optimizers])
    weight.grad = gk.tensor([1e-36, -1e-36, 1e-18, np.nan])
    for _ in range(12):
        step()
        weight.grad = gk.zeros(4)
        for optimizer in optimizers:
            for name, moment in optimizer.state[weight].items():
                if name != "step":
                    sizes = np.abs(moment.numpy())
                    assert np.isnan(sizes[3]) and not ((sizes > 0) & (sizes < np.finfo("float32").tiny)).any()


def test_a_subclass_supplies_two_methods():
    class Adagrad(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def init_state(self, parameter, group):
            return {"sum": gk.zeros_like(parameter)}

        def update(self, parameter, gradient, state, group):
            state["sum"] += gradient**2
            parameter -= group["lr"] * gradient / gk.sqrt(state["sum"])

    weight, optimizer, step = unit_slope(Adagrad, lr=1.0)
    step = gk.jit(step)
    for rate in (1.0, 1.0, 0.5):
        optimizer.lr = rate
        step()
    assert weight.item() == pytest.approx(-(1 + 2**-0.5 + 0.5 * 3**-0.5), rel=1e-14) and step.compile_count == 1


def test_closure_zeroing_and_copies():
    weight, optimizer, _ = unit_slope(optim.Adam, lr=0.5)
    with gk.no_grad():
        assert optimizer.step(lambda: (weight * 3).backward() or 7) == 7
    optimizer.zero_grad(set_to_none=False)
    assert weight.grad.item() == 0
    twin, twin_optimizer = copy.deepcopy((weight, optimizer))
    twin.grad = gk.ones_like(twin)
    twin_optimizer.lr = 0.25
    twin_optimizer.step()
    assert weight.item() == pytest.approx(-0.5) and twin.item() < -0.7 and optimizer.lr == 0.5
    optimizer.state_dict()["state"][0]["exp_avg"].zero_()
    assert optimizer.state[weight]["exp_avg"].item() == 0


def test_state_follows_a_change_of_type():
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(model.parameters())
    model.to(gk.float64)
    model(gk.ones((1, 2), dtype=gk.float64)).sum().backward()
    optimizer.step()
    assert model.weight.dtype == optimizer.state[model.weight]["exp_avg"].dtype == gk.float64


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: optim.SGD([]), "no parameters"),
        (lambda p: optim.SGD(p), "got a Tensor"),
        (lambda p: optim.SGD(nn.Linear(1, 1)), "got a Linear"),
        (lambda p: optim.SGD({p}), "set of parameters"),
        (lambda p: optim.SGD([p, p]), "given twice"),
        (lambda p: optim.SGD([p * 2]), "computed from others"),
        (lambda p: optim.SGD([np.ones(2)]), "not ndarray"),
        (lambda p: optim.SGD([p], lr=-1), "lr=-1"),
        (lambda p: optim.SGD([p], lr="1e-3"), "pass a number"),
        (lambda p: optim.SGD([p], nesterov=True), "nesterov needs"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), "betas"),
        (lambda p: optim.Adam([{"params": [p], "eps": -1}]), "eps=-1"),
        (lambda p: optim.Adam([p], fused=True), "gk.jit"),
        (lambda p: optim.RMSprop([p], differentiable=True), "gk.grad"),
        (lambda p: setattr(optim.Adam([p]), "lr", float("nan")), "lr=nan"),
        (lambda p: clip_grad_norm_([p], -1), "negative"),
        (lambda p: clip_grad_norm_(nn.Linear(1, 1), 1), "got a Linear"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(gk.ones(2).requires_grad_())


def test_a_state_that_does_not_fit_changes_nothing():
    problem, other = Problem(gk, "Adam", {}), Problem(gk, "Adam", {"lr": 0.7})
    sgd = Problem(gk, "SGD", {})
    problem.step()
    other.step(), other.step()
    before, misshapen = str(problem.optimizer.state_dict()), other.optimizer.state_dict()
    misshapen["state"][2]["exp_avg_sq"] = np.zeros(5)
    for state, message in [
        (misshapen, r"state\[2\]\['exp_avg_sq'\] has shape \(5,\)"),
        (sgd.optimizer.state_dict(), "another kind of optimiser"),
        (optim.Adam(other.parameters).state_dict(), r"groups of \[3\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            problem.optimizer.load_state_dict(state)
        assert str(problem.optimizer.state_dict()) == before


def test_clipping_matches_torch_eagerly_and_compiled():
    def clipped(library):
        found = []
        for function, *arguments in [
            *[("clip_grad_norm_", limit, order) for limit in (0.5, 100.0) for order in (2, 1, 3, "inf")],
            ("clip_grad_value_", 0.3),
        ]:
            parameters = [library.tensor(value, requires_grad=True) for value in START]
            ((parameters[0] ** 2).sum() + parameters[1]).backward()
            norm = getattr(library.nn.utils, function)(parameters, *arguments)
            assert parameters[2].grad is None
            found += [parameters[0].grad, parameters[1].grad] + ([] if norm is None else [norm])
        return found

    for ours in (clipped(gk), gk.jit(lambda: clipped(gk))()):
        for own, other in zip(ours, clipped(torch), strict=True):
            np.testing.assert_allclose(own.numpy(), other.numpy(), rtol=1e-13)


def test_clipping_a_gradient_that_is_not_finite():
    weight = gk.ones(2).requires_grad_()
    weight.grad = gk.tensor([np.inf, -3.0])
    with pytest.raises(RuntimeError, match="norm is inf"):
        clip_grad_norm_(weight, 1.0, error_if_nonfinite=True)
    clip_grad_value_(weight, 2)
    assert weight.grad.tolist() == [2, -2]


def test_adagrad_starts_again_from_its_first_sum():
    weight, optimizer, step = unit_slope(optim.Adagrad, lr=1.0, initial_accumulator_value=3, eps=0)
    for _ in range(2):
        step()
        optimizer.state.clear()
    assert weight.item() == -1


class Cycled(Problem):
    def __init__(self, library, name, settings):
        super().__init__(library, name, settings)
        low = [0.0, 0.5]  # The first group has no momentum on the third step.
        self.schedule = library.optim.lr_scheduler.OneCycleLR(self.optimizer, [0.02, 0.01], 10, base_momentum=low)


CYCLED = [("SGD", {"dampening": 0.3}), ("SGD", {"momentum": 0.5, "nesterov": True})]
CYCLED += [(name, {}) for name in ("AdamW", "RMSprop", "RAdam")]


@pytest.mark.parametrize("place", ["eager", "outside", "inside"])
def test_one_cycle_moves_the_momentum_without_a_new_trace(place):
    ours, theirs = ([Cycled(library, *case) for case in CYCLED] for library in (gk, torch))

    def step():
        for problem in ours:
            problem.step()
            if place == "inside":
                problem.schedule.step()

    compiled = gk.jit(step)
    for number in range(10):
        (step if place == "eager" else compiled)()
        for own, other in zip(ours, theirs):
            if place != "inside":
                own.schedule.step()
            other.step()
            other.schedule.step()
            np.testing.assert_allclose(own.values(), other.values(), rtol=1e-11)
            for group, wanted in zip(*(each.optimizer.state_dict()["param_groups"] for each in (own, other))):
                assert group == {key: pytest.approx(value) for key, value in wanted.items()}
        if number == 1:
            traces = compiled.trace_count
    assert compiled.trace_count == traces <= 2 and compiled.compile_count <= 1
    before = ours[0].values()
    with pytest.raises(ValueError, match="total_steps=10"):
        compiled() if place == "inside" else ours[0].schedule.step()
    assert ours[0].schedule.last_epoch == 10 and (ours[0].values() == before).all()


@pytest.mark.parametrize(("name", "settings"), CYCLED)
def test_one_cycle_resumes(name, settings):
    first, resumed = Cycled(gk, name, settings), Cycled(gk, name, settings)
    for number in range(6):
        if number == 4:
            resumed.schedule.load_state_dict(first.schedule.state_dict())
            resumed.optimizer.load_state_dict(first.optimizer.state_dict())
            for parameter, source in zip(resumed.parameters, first.parameters):
                parameter.data = source.detach().clone()
        for problem in (first, resumed) if number >= 4 else (first,):
            problem.step()
            problem.schedule.step()
    assert resumed.values().tolist() == first.values().tolist()
