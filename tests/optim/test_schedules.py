import numpy as np
import pytest

import gradkiln as gk
from gradkiln.optim import lr_scheduler

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")  # PyTorch's, as no optimiser steps here.


def halving(schedules, optimizer):
    class Halving(schedules.LRScheduler):
        def get_lr(self):
            return [base * 0.5**self.last_epoch for base in self.base_lrs]

    return Halving(optimizer)


SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi_step": lambda s, o: s.MultiStepLR(o, [2, 5, 5, 9]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "constant": lambda s, o: s.ConstantLR(o),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.8, 6),
    "linear_to_zero": lambda s, o: s.LinearLR(o, 1.0, 0.0, 4),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 4, 0.001),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda epoch: 1 / (1 + epoch), lambda epoch: 0.9**epoch]),
    "warm_up": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, 6), s.StepLR(o, 2)], [3, 8]
    ),
    "chained": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 3), s.ExponentialLR(o, 0.9)]),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=1, min_lr=[0.03, 0]),
    "plateau_max": lambda s, o: s.ReduceLROnPlateau(o, "max", patience=0, threshold=0.5, threshold_mode="abs"),
    "one_cycle": lambda s, o: s.OneCycleLR(o, [0.5, 1.0], epochs=3, steps_per_epoch=5),
    "three_phases": lambda s, o: s.OneCycleLR(
        o, 1.0, 15, anneal_strategy="linear", cycle_momentum=False, three_phase=True, final_div_factor=10
    ),
    "two_cycles": lambda s, o: s.SequentialLR(o, [s.OneCycleLR(o, 1.0, 6), s.OneCycleLR(o, 1.0, 10)], [6]),
    "subclass": halving,
}
METRICS = [5, 4, 4, 4.5, 3.9999, 6, 6.2, 3, float("nan"), 3, 3, 3, 3, 7]


def made(library, name):
    groups = [{"params": [library.zeros(1).requires_grad_()], "lr": rate} for rate in (0.1, 2.0)]
    return SCHEDULES[name](library.optim.lr_scheduler, library.optim.SGD(groups))


def advance(schedule, metric):
    schedule.step(*[metric] * hasattr(schedule, "patience"))


def rates(schedule):
    return [group["lr"] for group in schedule.optimizer.param_groups]


@pytest.mark.parametrize("name", SCHEDULES)
def test_matches_torch_also_after_a_rate_is_set_by_hand(name):
    ours, theirs = made(gk, name), made(torch, name)
    for epoch, metric in enumerate(METRICS):
        np.testing.assert_allclose(ours.get_last_lr(), rates(theirs), rtol=1e-12, atol=1e-15)
        for schedule in (ours, theirs):
            if epoch == 6:
                schedule.optimizer.param_groups[0]["lr"] = 0.07
            advance(schedule, metric)


def test_all_step_inside_one_compiled_function():
    ours, theirs = ([made(library, name) for name in SCHEDULES] for library in (gk, torch))
    step = gk.jit(lambda metric: [advance(schedule, metric) for schedule in ours])
    for metric in METRICS:
        step(float(metric))
        for own, other in zip(ours, theirs):
            advance(other, metric)
            np.testing.assert_allclose(rates(own), rates(other), rtol=1e-12, atol=1e-15)
    assert step.compile_count == 1 and ours[0].last_epoch == len(METRICS)


@pytest.mark.parametrize("source", [gk, torch], ids=["ours", "torch"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_resumes_from_a_state_dict(name, source):
    first, resumed = made(source, name), made(gk, name)
    for metric in METRICS[:4]:
        advance(first, metric)
    resumed.load_state_dict(first.state_dict())
    for metric in METRICS[4:]:
        advance(first, metric)
        advance(resumed, metric)
        np.testing.assert_allclose(rates(resumed), rates(first), rtol=0 if source is gk else 1e-12, atol=1e-15)


def test_a_schedule_outside_does_not_recompile_the_step():
    weight = gk.zeros(()).requires_grad_()
    optimizer = gk.optim.SGD([weight], lr=1.0)
    step = gk.jit(lambda: (optimizer.zero_grad(), (weight * 1).backward(), optimizer.step()))
    step()
    schedule = lr_scheduler.LambdaLR(optimizer, lambda epoch: min(1, (epoch + 1) / 4))
    for _ in range(5):
        step()
        schedule.step()
    assert (weight.item(), step.compile_count) == (-4.5, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s, o: s.StepLR(o, 0), "step_size=0"),
        (lambda s, o: s.StepLR("adam", 1), "pass an optimiser"),
        (lambda s, o: s.StepLR(o, 1, last_epoch=3), "load_state_dict"),
        (lambda s, o: s.OneCycleLR(o, 1.0, epochs=3), "steps_per_epoch"),
        (lambda s, o: s.OneCycleLR(o, [1.0, 2.0], 5), "list of 1"),
        (lambda s, o: s.OneCycleLR(o, 1.0, 5, last_epoch=2), "last_epoch=2"),
        (lambda s, o: s.OneCycleLR(gk.optim.Adagrad(o.param_groups[0]["params"]), 1.0, 5), "cycle_momentum"),
        (lambda s, o: s.LinearLR(o, 0), "start_factor=0"),
        (lambda s, o: s.ReduceLROnPlateau(o, "least"), "mode='least'"),
        (lambda s, o: s.ReduceLROnPlateau(o).step(gk.ones(3)), "one number"),
        (lambda s, o: s.SequentialLR(o, [s.StepLR(o, 1)], [2]), "milestones"),
        (lambda s, o: s.ChainedScheduler([s.ReduceLROnPlateau(o)]), "needs no metric"),
        (lambda s, o: s.StepLR(o, 1).load_state_dict(s.LinearLR(o).state_dict()), "step_size"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(lr_scheduler, gk.optim.SGD([gk.zeros(1).requires_grad_()]))
