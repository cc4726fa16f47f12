"""The workloads in JAX: one `jit` around the step, flat donated state, `lax.scan` and channels-last images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular

from benchmarks import workloads
from benchmarks.machine import available_cores
from benchmarks.programs import arrays
from benchmarks.step import Prediction, Step
from benchmarks.workloads import Arrays, Sizes
from benchmarks.workloads.steps import ODE_START, ODE_STEP, VISCOSITY

Weights = dict[str, Array]
Pair = tuple[Array, Array]

LIBRARY = arrays.Library(jnp, jax.grad, jax.vmap, lax.scan, lax.while_loop, solve_triangular)


@dataclass
class Training(Step):
    """A step that takes the state and returns the next."""

    state: Any

    def run(self, count: int) -> np.ndarray:
        function, arguments, state = self.function, self.arguments, self.state
        for _ in repeat(None, count):
            state, loss = function(state, *arguments)
        self.state = state
        return self.read(loss)


def linear(weights: Weights, prefix: str, inputs: Array) -> Array:
    return inputs @ weights[f"{prefix}weight"] + weights[f"{prefix}bias"]


def perceptron(sizes: Sizes, weights: Weights, values: Array) -> Array:
    for layer in range(sizes["depth"]):
        values = jnp.tanh(linear(weights, f"{2 * layer}.", values))
    return linear(weights, f"{2 * sizes['depth']}.", values)


def project(weight: Array, bias: Array, sequence: Array) -> Array:
    # XLA's products are faster on matrices than on batches of rows.
    return (sequence.reshape(-1, sequence.shape[-1]) @ weight + bias).reshape(*sequence.shape[:2], -1)


def tag(weights: Weights, states: Array) -> Array:
    return linear(weights, "head.", states.reshape(-1, states.shape[-1]))


def lstm(sizes: Sizes, weights: Weights, sequence: Array) -> Array:
    def advance(carry: tuple[Array, Array], projected: Array) -> tuple[tuple[Array, Array], Array]:
        state, memory = carry
        enter, forget, candidate, emit = jnp.split(projected + state @ weights["rnn.weight_hh_l0"], 4, axis=1)
        memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        state = jax.nn.sigmoid(emit) * jnp.tanh(memory)
        return (state, memory), state

    projected = project(weights["rnn.weight_ih_l0"], weights["rnn.bias_ih_l0"] + weights["rnn.bias_hh_l0"], sequence)
    zeros = jnp.zeros((sizes["batch"], sizes["hidden"]))
    return tag(weights, lax.scan(advance, (zeros, zeros), projected)[1])


def gru(sizes: Sizes, weights: Weights, sequence: Array) -> Array:
    def advance(state: Array, projected: Array) -> tuple[Array, Array]:
        given = jnp.split(projected, 3, axis=1)
        kept = jnp.split(state @ weights["rnn.weight_hh_l0"] + weights["rnn.bias_hh_l0"], 3, axis=1)
        reset, update = jax.nn.sigmoid(given[0] + kept[0]), jax.nn.sigmoid(given[1] + kept[1])
        candidate = jnp.tanh(given[2] + reset * kept[2])
        state = candidate + update * (state - candidate)
        return state, state

    projected = project(weights["rnn.weight_ih_l0"], weights["rnn.bias_ih_l0"], sequence)
    return tag(weights, lax.scan(advance, jnp.zeros((sizes["batch"], sizes["hidden"])), projected)[1])


def gated_cell(sizes: Sizes, weights: Weights, sequence: Array) -> Array:
    def advance(state: Array, projected: Array) -> tuple[Array, Array]:
        to_forget, to_candidate = jnp.split(projected, 2, axis=1)
        forget = jax.nn.sigmoid(to_forget + state @ weights["forget.weight"])
        candidate = jnp.tanh(to_candidate + (forget * state) @ weights["candidate.weight"])
        state = state + forget * (candidate - state)
        return state, state

    projected = project(weights["project.weight"], weights["project.bias"], sequence)
    return tag(weights, lax.scan(advance, jnp.zeros((sizes["batch"], sizes["hidden"])), projected)[1])


def convolutional(sizes: Sizes, weights: Weights, images: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    for prefix in ("0.", "3."):
        images = lax.conv_general_dilated(images, weights[f"{prefix}weight"], (1, 1), "SAME", dimension_numbers=layout)
        images = jax.nn.relu(images + weights[f"{prefix}bias"])
        batch, height, width, channels = images.shape
        # Three times as fast as `reduce_window`, whose gradient is slow on a CPU.
        images = images.reshape(batch, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))
    return linear(weights, "7.", images.reshape(len(images), -1))


def encoder(sizes: Sizes, weights: Weights, tokens: Array) -> Array:
    def normalise(prefix: str, values: Array) -> Array:
        centred = values - values.mean(axis=-1, keepdims=True)
        scale = lax.rsqrt(jnp.mean(centred**2, axis=-1, keepdims=True) + 1e-5)
        return centred * scale * weights[f"{prefix}weight"] + weights[f"{prefix}bias"]

    shape = tokens.shape
    tokens = tokens.reshape(-1, shape[-1])
    for layer in range(sizes["layers"]):
        packed = linear(weights, f"{layer}.self_attn.in_proj_", normalise(f"{layer}.norm1.", tokens))
        queries, keys, values = packed.reshape(*shape[:2], 3, sizes["heads"], -1).transpose(2, 0, 3, 1, 4)
        attention = jax.nn.softmax(queries @ keys.mT * sizes["head_width"] ** -0.5)
        mixed = (attention @ values).transpose(0, 2, 1, 3).reshape(tokens.shape)
        tokens += linear(weights, f"{layer}.self_attn.out_proj.", mixed)
        widened = jax.nn.relu(linear(weights, f"{layer}.linear1.", normalise(f"{layer}.norm2.", tokens)))
        tokens += linear(weights, f"{layer}.linear2.", widened)
    return tokens.reshape(shape)


def tiny_loss(sizes: Sizes, weights: Weights) -> Array:
    return jnp.sum((weights["left"] @ weights["right"] - 1) ** 2)


def regression_loss(
    model: Callable[..., Array], sizes: Sizes, weights: Weights, inputs: Array, targets: Array
) -> Array:
    return jnp.mean((model(sizes, weights, inputs) - targets) ** 2)


def classification_loss(
    model: Callable[..., Array], sizes: Sizes, weights: Weights, inputs: Array, labels: Array
) -> Array:
    logits = model(sizes, weights, inputs).reshape(labels.size, -1)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels.reshape(-1, 1), axis=1).mean()


def burgers_loss(sizes: Sizes, weights: Weights, points: Array) -> Array:
    # Forward over reverse: faster than nested `grad` and than nested `jvp`.
    value_and_slopes = jax.value_and_grad(lambda point: perceptron(sizes, weights, point)[0])

    def residual(point: Array) -> Array:
        (u, slopes), (_, curvatures) = jax.jvp(value_and_slopes, (point,), (jnp.array([0.0, 1.0]),))
        return slopes[0] + u * slopes[1] - VISCOSITY * curvatures[1]

    return jnp.mean(jax.vmap(residual)(points) ** 2)


def path_loss(sizes: Sizes, weights: Weights, observed: Array, checkpoint: bool = True) -> Array:
    growth, predation, death, conversion = weights["rates"]

    def slope(prey: Array, predators: Array) -> Pair:
        return prey * (growth - predation * predators), predators * (conversion * prey - death)

    def moved(state: Pair, time: float, speed: Pair) -> Pair:
        return state[0] + time * speed[0], state[1] + time * speed[1]

    def advance(state: Pair, _: None) -> tuple[Pair, Pair]:
        first = slope(*state)
        second = slope(*moved(state, ODE_STEP / 2, first))
        third = slope(*moved(state, ODE_STEP / 2, second))
        fourth = slope(*moved(state, ODE_STEP, third))
        state = moved(state, ODE_STEP / 6, [a + 2 * b + 2 * c + d for a, b, c, d in zip(first, second, third, fourth)])
        return state, state

    # Recomputing the step, instead of saving its intermediate values, makes the whole about thirty times as fast.
    body = jax.checkpoint(advance, prevent_cse=False) if checkpoint else advance
    _, path = lax.scan(body, ODE_START, length=len(observed))
    return jnp.mean((jnp.stack(path, axis=1) - observed) ** 2)


def distances_loss(sizes: Sizes, weights: Weights, wanted: Array) -> Array:
    squares = jnp.sum((weights["points"][:, None] - weights["points"][None]) ** 2, axis=2)
    # The offset keeps the square root's slope finite on the diagonal.
    return jnp.mean((jnp.sqrt(squares + 1e-30) - wanted) ** 2)


def mixture_loss(sizes: Sizes, weights: Weights, samples: Array) -> Array:
    scaled = (samples[:, None] - weights["means"]) * jnp.exp(-weights["log_scales"])
    joint = jax.nn.log_softmax(weights["logits"]) - weights["log_scales"].sum(1) - 0.5 * jnp.sum(scaled**2, axis=2)
    return -jax.nn.logsumexp(joint, axis=1).mean()


def polynomial_loss(sizes: Sizes, weights: Weights, positions: Array, values: Array) -> Array:
    fitted, *lower = weights["coefficients"]
    for coefficient in lower:
        fitted = fitted * positions + coefficient
    return jnp.mean((fitted - values) ** 2)


def write_row(state: Pair, row: Array) -> tuple[Pair, Array]:
    cache, position = state
    cache = cache.at[position].set(row + position)
    position = (position + 1) % len(cache)
    return (cache, position), cache[position // 2]


LOSSES: dict[str, Callable[..., Array]] = {
    "tiny": tiny_loss,
    "mlp": partial(regression_loss, perceptron),
    "pinn": burgers_loss,
    "ode": path_loss,
    "lstm": partial(classification_loss, lstm),
    "gru": partial(classification_loss, gru),
    "cell": partial(classification_loss, gated_cell),
    "mnist": partial(classification_loss, perceptron),
    "cnn": partial(classification_loss, convolutional),
    "transformer": partial(regression_loss, encoder),
    "distances": distances_loss,
    "mixture": mixture_loss,
    "polynomial": polynomial_loss,
}


def native_layout(name: str, sizes: Sizes, weights: Arrays, data: tuple[np.ndarray, ...]) -> tuple[Weights, tuple]:
    """Weights with their outputs last and images with their channels last, as JAX's users keep them."""
    if name == "cnn":
        head = weights["7.weight"].reshape(sizes["classes"], sizes["second"], -1)
        weights = weights | {"7.weight": head.transpose(0, 2, 1).reshape(len(head), -1)}
        data = (data[0].transpose(0, 2, 3, 1), data[1])
    axes = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    weights = {key: value.transpose(axes[value.ndim]) if "weight" in key else value for key, value in weights.items()}
    return jax.tree.map(lambda array: jnp.array(np.ascontiguousarray(array)), (weights, data))


def sgd(loss_of: Callable[..., Array], rate: float, weights: Any) -> tuple[Callable[..., Any], Any]:
    def step(weights: Any, *batch: Array) -> tuple[Any, Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        return jax.tree.map(lambda weight, gradient: weight - rate * gradient, weights, gradients), loss

    return step, weights


def adam(loss_of: Callable[..., Array], rate: float, weights: Any) -> tuple[Callable[..., Any], Any]:
    def step(state: Any, *batch: Array) -> tuple[Any, Array]:
        weights, means, squares, count = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        count += 1
        means = jax.tree.map(lambda mean, gradient: 0.9 * mean + 0.1 * gradient, means, gradients)
        squares = jax.tree.map(lambda square, gradient: 0.999 * square + 0.001 * gradient**2, squares, gradients)
        size, correction = rate / (1 - 0.9**count), lax.rsqrt(1 - 0.999**count)

        def update(weight: Array, mean: Array, square: Array) -> Array:
            return weight - size * mean / (jnp.sqrt(square) * correction + 1e-8)

        return (jax.tree.map(update, weights, means, squares), means, squares, count), loss

    means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    return step, (weights, means, squares, jnp.zeros(()))


def build(name: str, sizes: Sizes, weights: Arrays, data: tuple[np.ndarray, ...], mode: str = "compiled") -> Step:
    """One workload under `jax.jit`. Mode "plain" is `ode` without `jax.checkpoint`.

    Sets JAX's precision and dispatch for the whole process.
    """
    options = {"compiled": {}, "plain": {"checkpoint": False}}[mode]
    jax.config.update("jax_enable_x64", any(value.dtype == np.float64 for value in (*weights.values(), *data)))
    # Handing a call to another thread pays only if that thread has a core and the caller does not wait for it.
    jax.config.update("jax_cpu_enable_async_dispatch", len(available_cores()) > 1 and name != "predict")
    parameters, arguments = native_layout(name, sizes, weights, data)
    if name == "predict":
        # As constants, the weights cost nothing at each call.
        return Prediction(jax.jit(partial(perceptron, sizes, parameters)), arguments, np.asarray)
    if name in arrays.PROGRAMS:
        return Step(jax.jit(partial(arrays.PROGRAMS[name], LIBRARY)), arguments, np.asarray)
    if name == "cache":
        state = parameters["cache"], jnp.zeros((), jnp.int64)
        return Training(jax.jit(write_row, donate_argnums=0), arguments, np.asarray, state)

    loss_of = partial(LOSSES[name], sizes, **options)
    if name in workloads.GRADIENTS:
        return Step(
            jax.jit(jax.grad(loss_of)),
            (parameters, *arguments),
            lambda gradients: np.concatenate([np.asarray(gradients[key]).ravel() for key in weights]),
        )

    optimiser = sgd if name in workloads.SGD_RATES else adam
    rate = workloads.SGD_RATES.get(name, workloads.ADAM_RATE)
    # One vector is the fastest state, except for mnist, whose few large arrays are better updated where they lie.
    flat, unflatten = (parameters, dict) if name == "mnist" else ravel_pytree(parameters)
    step, state = optimiser(lambda flat, *batch: loss_of(unflatten(flat), *batch), rate, flat)
    return Training(jax.jit(step, donate_argnums=0), arguments, np.asarray, state)
