"""Every record against its reference, finite differences, a loop, and its own eager result."""

import warnings

import numpy as np
import pytest
from operations.records import all_records, uniform

import gradkiln as gk

RECORDS = all_records()
TRACEABLE = [record for record in RECORDS if record.traceable]
COMPILED_GROUPS = 12
STEP = 1e-5


def each(records):
    return pytest.mark.parametrize("record", records, ids=lambda record: record.name)


def operands(sample):
    return [argument for argument in sample.arguments if isinstance(argument, np.ndarray)]


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def run(record, sample, tensors):
    """Our function's results, with `tensors` in place of the sample's arrays."""
    remaining = iter(tensors)
    arguments = [next(remaining) if isinstance(value, np.ndarray) else value for value in sample.arguments]
    return listed(record.function(*arguments, **sample.keywords))


def eager(record, sample):
    return run(record, sample, map(gk.tensor, operands(sample)))


def assert_same(found, expected, tolerance, label):
    assert len(found) == len(expected), label
    for ours, theirs in zip(found, map(np.asarray, expected)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours.numpy(), theirs, err_msg=label)
            continue
        relative = max(tolerance, 16 * np.finfo(theirs.dtype).eps)
        absolute = relative * 1e-2  # Room for cancellation in results near zero.
        np.testing.assert_allclose(ours.numpy(), theirs, relative, absolute, err_msg=label)


class Floats:
    """A sample as a function from its float operands to one vector of all its float results."""

    def __init__(self, record, sample):
        self.record, self.sample = record, sample
        self.point = tuple(array for array in operands(sample) if array.dtype.kind == "f")
        self.exists = bool(self.point) and any(result.dtype.kind == "f" for result in eager(record, sample))

    def __call__(self, *floats):
        remaining = iter(floats)
        tensors = [gk.asarray(next(remaining) if array.dtype.kind == "f" else array) for array in operands(self.sample)]
        results = run(self.record, self.sample, tensors)
        return gk.concat([result for result in results if result.dtype.kind == "f"], axis=None)


def differentiable(record):
    return [function for function in (Floats(record, sample) for sample in record.samples) if function.exists]


def directions(point, seed):
    return tuple(uniform(*x.shape, low=0.3, high=1.0, seed=seed + position) for position, x in enumerate(point))


def forward(function, seed):
    return lambda *point: gk.jvp(function, point, directions(point, seed))[1]


def reverse(function, seed):
    def pulled_back(*point):
        value, pull_back = gk.vjp(function, *point)
        return gk.concat(pull_back(*directions([value], seed)), axis=None)

    return pulled_back


def check_derivatives(function, point, order, label):
    """Both modes against a central difference along one direction, then the same for each mode's result."""
    tangents = directions(point, 10 * order)
    above, below = (function(*[np.asarray(x + step * t) for x, t in zip(point, tangents)]) for step in (STEP, -STEP))
    difference = (above.numpy() - below.numpy()) / (2 * STEP)
    pushed, pulled = forward(function, 10 * order), reverse(function, 10 * order + 5)
    np.testing.assert_allclose(pushed(*point).numpy(), difference, 1e-5, 1e-7, err_msg=f"forward of {label}")
    (weights,) = directions([difference], 10 * order + 5)
    along = pulled(*point).numpy() @ np.concatenate(tangents, axis=None)
    np.testing.assert_allclose(along, weights @ difference, 1e-5, 1e-7, err_msg=f"reverse of {label}")
    if order > 1:
        check_derivatives(pushed, point, order - 1, f"forward of {label}")
        check_derivatives(pulled, point, order - 1, f"reverse of {label}")


@each(RECORDS)
def test_values_match_the_reference(record):
    for sample in record.samples + record.edges:
        with warnings.catch_warnings(action="ignore"):
            expected = listed(record.reference(*sample.arguments, **sample.keywords))
        with warnings.catch_warnings(action="error"):
            found = eager(record, sample)
        assert_same(found, expected, record.tolerance, str(sample))


@each([record for record in RECORDS if record.bad])
def test_bad_input_is_explained(record):
    for bad in record.bad:
        with pytest.raises(bad.error, match=bad.message):
            eager(record, bad.call)


@each([record for record in RECORDS if differentiable(record)])
def test_two_derivatives_in_both_modes_match_finite_differences(record):
    for function in differentiable(record):
        check_derivatives(function, function.point, 2, str(function.sample))


@each([record for record in TRACEABLE if any(map(operands, record.samples))])
def test_vmap_matches_a_loop(record):
    for sample in record.samples:
        arrays = operands(sample)
        # Scaling keeps a float operand inside its function's domain, and symmetric if it was.
        batches = [np.stack([x, x * 0.97 if x.dtype.kind == "f" else np.flip(x)]) for x in arrays]
        everything = tuple(range(len(arrays)))
        for mapped in {everything, *[(position,) for position in everything]} - {()}:
            rows = [[batches[i][row] if i in mapped else arrays[i] for i in everything] for row in range(2)]
            expected = [np.stack(parts) for parts in zip(*[run(record, sample, map(gk.tensor, row)) for row in rows])]
            function = gk.vmap(
                lambda *tensors, sample=sample: run(record, sample, tensors),
                in_axes=tuple(0 if i in mapped else None for i in everything),
            )
            found = function(*[gk.tensor(batches[i] if i in mapped else arrays[i]) for i in everything])
            assert_same(found, expected, record.tolerance, f"{sample} mapped over {mapped}")


def compare_compiled(cases):
    """One compilation for all `cases`, each a label, a function, its arrays and a tolerance."""
    inputs = [[gk.tensor(array) for array in arrays] for _, _, arrays, _ in cases]

    def everything(inputs):
        return [listed(function(*tensors)) for (_, function, _, _), tensors in zip(cases, inputs)]

    for (label, _, _, tolerance), found, expected in zip(cases, gk.jit(everything)(inputs), everything(inputs)):
        assert_same(found, expected, tolerance, label)


@pytest.mark.parametrize("group", range(COMPILED_GROUPS))
def test_compiled_values_match_eager(group):
    compare_compiled(
        [
            (
                f"{record.name}: {sample}",
                lambda *tensors, record=record, sample=sample: run(record, sample, tensors),
                operands(sample),
                record.tolerance,
            )
            for record in TRACEABLE[group::COMPILED_GROUPS]
            for sample in record.samples + record.edges
        ]
    )


@pytest.mark.parametrize("group", range(COMPILED_GROUPS))
def test_compiled_gradients_match_eager(group):
    compare_compiled(
        [
            (f"{record.name}: {function.sample}", reverse(function, 0), function.point, record.tolerance)
            for record in TRACEABLE[group::COMPILED_GROUPS]
            for function in differentiable(record)
        ]
    )
