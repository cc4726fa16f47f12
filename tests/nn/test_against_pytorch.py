"""Every record of the table, with the same weights in both libraries."""

import functools

import numpy as np
import pytest
from nn.layer_table import CASES, FAMILIES, LARGE

import gradkiln as gk
from gradkiln import nn

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=", "ignore:enable_nested_tensor", "ignore:Using backward")
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
STEPS, RATE = 10, 0.002


def flat(result):
    return [leaf for part in result for leaf in flat(part)] if isinstance(result, tuple | list) else [result]


def array(value):
    return np.array(value.detach().numpy())


def assert_close(actual, expected, name, tolerance=1e-9):
    assert len(actual) == len(expected), name
    for position, (ours, theirs) in enumerate(zip(actual, expected)):
        assert ours.shape == theirs.shape, (name, position)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, False, err_msg=f"{name}, value {position}")


class Side:
    """One library's module for a case, with weights that depend on the case alone. Float inputs are trained too."""

    def __init__(self, case, library, dtype="float64"):
        self.case, self.library = case, library
        self.call = case.reference if library is torch and case.reference else case.call
        self.module = case.build(library.nn, library.tensor).to(getattr(library, dtype)).train(case.training)
        draws = np.random.default_rng(1)
        state = {
            name: draws.uniform(0.2 if name.endswith("running_var") else -0.8, 0.8, tuple(value.shape))
            for name, value in self.module.state_dict().items()
            if value.ndim and not type(self.module).__name__.endswith("Loss")
        }
        self.module.load_state_dict({name: torch.tensor(value) for name, value in state.items()}, strict=False)
        self.moving = [at for at, value in enumerate(case.inputs) if value.dtype.kind == "f" and at not in case.fixed]
        self.inputs = [
            library.tensor(value.astype(dtype) if value.dtype.kind == "f" else value, requires_grad=at in self.moving)
            for at, value in enumerate(case.inputs)
        ]
        self.trained = [*self.module.parameters(), *[self.inputs[at] for at in self.moving]]

    def loss(self, outputs):
        return sum(self.library.sin(output + 0.3).sum() for output in outputs)

    def step(self):
        """The outputs and gradients, after which the weights have moved."""
        outputs = [output * 1 for output in flat(self.call(self.module, *self.inputs))]
        self.loss(outputs).backward()
        gradients = [tensor.grad for tensor in self.trained]
        with self.library.no_grad():
            for tensor in self.trained:
                tensor -= RATE * tensor.grad
                tensor.grad = None
        return [output.detach() for output in outputs] + gradients

    def state(self):
        return [array(value) for value in self.module.state_dict().values()]


@functools.cache
def reference_run(position):
    side = Side(CASES[position], torch)
    return [[array(value) for value in side.step()] for _ in range(STEPS)], side.state()


def expected(case):
    return reference_run(next(at for at, other in enumerate(CASES) if other is case))


def test_the_table_has_every_layer_and_loss():
    used = {type(module).__name__ for case in CASES for module in case.build(nn, gk.tensor).modules()}
    elsewhere = {"ModuleDict", "Parameter", "ParameterList", "Recurrence"}
    assert {name for name in nn.__all__ if name[0].isupper()} == used | elsewhere


@every_case
def test_names_and_layouts_of_weights(case):
    ours, theirs = case.build(nn, gk.tensor), case.build(torch.nn, torch.tensor)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict({name: torch.tensor(array(value)) for name, value in ours.state_dict().items()})


@every_case
def test_outputs_and_gradients_over_ten_steps(case):
    side, (history, state) = Side(case, gk), expected(case)
    for values in history:
        assert_close([array(value) for value in side.step()], values, case.name)
    assert_close(side.state(), state, case.name)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_ten_compiled_steps(family, dtype):
    sides = [Side(case, gk, dtype) for case in FAMILIES[family]]
    step = gk.jit(lambda: [side.step() for side in sides])
    tolerance = {"float32": 2e-4, "float64": 1e-9}[dtype]
    for number in range(STEPS):
        for side, values in zip(sides, step()):
            assert {value.dtype.name for value in values} == {dtype}
            assert_close([array(value) for value in values], expected(side.case)[0][number], side.case.name, tolerance)
    for side in sides:
        assert_close(side.state(), expected(side.case)[1], side.case.name, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("case", LARGE, ids=lambda case: case.name)
def test_a_compiled_step_of_a_wide_layer(case):
    values = gk.jit(Side(case, gk).step)()
    assert_close([*map(array, values)], [*map(array, Side(case, torch).step())], case.name)


def as_function(side):
    """The loss by (module, moving inputs), for the transforms."""

    def loss(module, moving):
        given = dict(zip(side.moving, moving))
        return side.loss(flat(side.call(module, *[given.get(at, value) for at, value in enumerate(side.inputs)])))

    return loss, [side.inputs[at].detach() for at in side.moving]


def updates_statistics(case):
    module = case.build(nn, gk.tensor)
    return case.training and getattr(module, "track_running_stats", False)


@pytest.mark.parametrize("case", [case for case in CASES if not updates_statistics(case)], ids=lambda case: case.name)
def test_vmap_equals_a_loop(case):
    side = Side(case, gk)
    loss, moving = as_function(side)
    names = [name for name, _ in side.module.named_parameters()]

    def one(weights, moving):
        return gk.value_and_grad(
            lambda weights, moving: loss(
                lambda *inputs, **keywords: nn.functional_call(
                    side.module, dict(zip(names, weights)), inputs, keywords
                ),
                moving,
            ),
            argnums=(0, 1),
        )(weights, moving)

    weights = [parameter.detach() for parameter in side.module.parameters()]
    scales = (1.0, 0.5)
    singles = [flat(one([w * scale for w in weights], [x * scale for x in moving])) for scale in scales]
    stacked = [[gk.stack([value * scale for scale in scales]) for value in group] for group in (weights, moving)]
    together = flat(gk.vmap(one)(*stacked))
    assert_close(
        [array(value) for value in together], [np.stack([*map(array, pair)]) for pair in zip(*singles)], case.name
    )


@every_case
def test_second_derivatives(case):
    def curvature(side):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # Its fused kernel has only a first.
            side.loss(flat(side.call(side.module, *side.inputs))).backward(create_graph=True)
        size = sum((tensor.grad * tensor.grad).sum() for tensor in side.trained)
        for tensor in side.trained:
            tensor.grad = None
        size.backward()
        return [np.zeros(tensor.shape) if tensor.grad is None else array(tensor.grad) for tensor in side.trained]

    wanted = curvature(Side(case, torch))
    assert_close(curvature(Side(case, gk)), wanted, case.name, 1e-8)

    side = Side(case, gk)
    loss, moving = as_function(side)
    gradient = gk.grad(loss, argnums=(0, 1))
    module, inputs = gk.jvp(gradient, (side.module, moving), gradient(side.module, moving))[1]
    assert_close([2 * array(value) for value in [*module.parameters(), *inputs]], wanted, case.name, 1e-8)


@pytest.mark.parametrize("name", ["relu6", "hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "selu"])
def test_activations_at_their_corners(name):
    def values_and_slopes(library):
        x = library.tensor([-3, -1, -0.5, 0, 0.5, 1, 3, 6, 1e30, np.nan], requires_grad=True)
        y = getattr(library.nn.functional, name)(x)
        y.sum().backward()
        return array(y), array(x.grad)[:-1]

    for ours, theirs in zip(values_and_slopes(gk), values_and_slopes(torch)):
        np.testing.assert_allclose(ours, theirs, 1e-6)
