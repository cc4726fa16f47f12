"""Comparing PyTorch code under `gk.jit` with the same code in PyTorch alone."""

import warnings

import torch

import gradkiln as gk


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=10 * tolerance, atol=tolerance, equal_nan=True)


def both_ways(program, tolerance=1e-5, traces=None, is_quick=True):
    """Run `program(stage)` with no stage and with `gk.jit`, from the same seed, and compare what it returns.

    If it `is_quick`, a notice that a function is slow counts as a failure. Gives the compiled functions.
    """
    compiled = []

    def stage(function=None, **options):
        if function is None:
            return lambda function: stage(function, **options)
        compiled.append(gk.jit(function, **options))
        return compiled[-1]

    torch.manual_seed(0)
    expected = program(lambda function=None, **options: function or (lambda function: function))
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if is_quick else "ignore", "jit: ")
        found = program(stage)
    assert_close(found, expected, tolerance)
    if traces is not None:
        assert max(function.trace_count for function in compiled) <= traces
    return compiled


def training(make_model, loss_of, make_batch, make_optimizer=torch.optim.AdamW, steps=5):
    """A program for `both_ways`, which gives the losses, the model's state and the gradients."""

    def program(stage):
        model = make_model()
        optimizer = make_optimizer(model.parameters())

        @stage
        def step(*batch):
            optimizer.zero_grad()
            loss = loss_of(model, *batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss

        losses = [step(*make_batch(number)).detach() for number in range(steps)]
        return losses, dict(model.state_dict()), [own.grad for own in model.parameters() if own.grad is not None]

    return program
