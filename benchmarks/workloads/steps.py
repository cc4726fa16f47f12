"""Sizes, initial weights and data of the small steps and their relatives.

Weights have the names and layouts of a PyTorch `state_dict`. Sequences are time-first, except the transformer's.
"""

from itertools import pairwise

import numpy as np

from benchmarks.workloads.workload import Arrays, Generator, Made, Sizes, Workload

VISCOSITY = 0.01
ODE_STEP = 0.01
ODE_START = (10.0, 5.0)


def _normal(random: Generator, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, dtype=np.float32)


def _uniform(random: Generator, fan_in: int, *shape: int) -> np.ndarray:
    return (random.uniform(-1, 1, shape) / np.sqrt(fan_in)).astype(np.float32)


def _layer(random: Generator, prefix: str, outputs: int, *inputs: int) -> Arrays:
    fan_in = int(np.prod(inputs))
    return {
        f"{prefix}weight": _uniform(random, fan_in, outputs, *inputs),
        f"{prefix}bias": _uniform(random, fan_in, outputs),
    }


def layer_widths(sizes: Sizes) -> list[int]:
    """The widths of a tanh network, from its input to its output."""
    return [sizes["inputs"], *[sizes["hidden"]] * sizes["depth"], sizes["outputs"]]


def _perceptron(random: Generator, sizes: Sizes) -> Arrays:
    weights: Arrays = {}
    for position, (inputs, outputs) in enumerate(pairwise(layer_widths(sizes))):
        weights |= _layer(random, f"{2 * position}.", outputs, inputs)
    return weights


def _forward_products(sizes: Sizes) -> int:
    return sizes["batch"] * sum(inputs * outputs for inputs, outputs in pairwise(layer_widths(sizes)))


def _training_products(sizes: Sizes) -> int:
    # Three products a layer, but the data needs no gradient.
    return 3 * _forward_products(sizes) - sizes["batch"] * sizes["inputs"] * sizes["hidden"]


def _tiny(random: Generator, sizes: Sizes) -> Made:
    width = sizes["width"]
    return {name: _uniform(random, width, width, width) for name in ("left", "right")}, ()


def _predict(random: Generator, sizes: Sizes) -> Made:
    return _perceptron(random, sizes), (_normal(random, sizes["batch"], sizes["inputs"]),)


def _mlp(random: Generator, sizes: Sizes) -> Made:
    weights, inputs = _predict(random, sizes)
    return weights, (*inputs, _normal(random, sizes["batch"], sizes["outputs"]))


def _mnist(random: Generator, sizes: Sizes) -> Made:
    weights, inputs = _predict(random, sizes)
    return weights, (*inputs, random.integers(sizes["outputs"], size=sizes["batch"]))


def _pinn(random: Generator, sizes: Sizes) -> Made:
    # At PyTorch's default scale the network is almost linear, and a wrong second derivative would pass the check.
    weights = {name: 3 * value for name, value in _perceptron(random, sizes).items()}
    return weights, (random.uniform((0, -1), (1, 1), (sizes["batch"], 2)).astype(np.float32),)


def _ode(random: Generator, sizes: Sizes) -> Made:
    growth, predation, death, conversion = true_rates = np.array([1.1, 0.4, 0.4, 0.1])

    def slope(state: np.ndarray) -> np.ndarray:
        return state * np.array([growth - predation * state[1], conversion * state[0] - death])

    state, path = np.array(ODE_START), np.empty((sizes["steps"], 2))
    for row in path:
        first = slope(state)
        second = slope(state + ODE_STEP / 2 * first)
        third = slope(state + ODE_STEP / 2 * second)
        fourth = slope(state + ODE_STEP * third)
        row[:] = state = state + ODE_STEP / 6 * (first + 2 * second + 2 * third + fourth)
    return {"rates": true_rates * random.uniform(0.8, 1.2, 4)}, (path,)


def _recurrent(gates: int) -> Workload:
    def make(random: Generator, sizes: Sizes) -> Made:
        steps, batch, inputs, hidden = (sizes[key] for key in ("steps", "batch", "inputs", "hidden"))
        shapes = {"weight_ih": (inputs,), "weight_hh": (hidden,), "bias_ih": (), "bias_hh": ()}
        weights = {f"rnn.{name}_l0": _uniform(random, hidden, gates * hidden, *rest) for name, rest in shapes.items()}
        weights |= _layer(random, "head.", sizes["classes"], hidden)
        return weights, (_normal(random, steps, batch, inputs), random.integers(sizes["classes"], size=(steps, batch)))

    def products(sizes: Sizes) -> int:
        per_unit = gates * (2 * sizes["inputs"] + 3 * sizes["hidden"]) + 3 * sizes["classes"]
        return sizes["steps"] * sizes["batch"] * sizes["hidden"] * per_unit

    return Workload(make, _RECURRENT_SIZES, _RECURRENT_ODD, products)


def _cell(random: Generator, sizes: Sizes) -> Made:
    """A minimal gated unit, which no library has as a layer."""
    hidden = sizes["hidden"]
    weights = _layer(random, "project.", 2 * hidden, sizes["inputs"]) | _layer(
        random, "head.", sizes["classes"], hidden
    )
    weights |= {f"{name}.weight": _uniform(random, hidden, hidden, hidden) for name in ("forget", "candidate")}
    return weights, _recurrent(2).make(random, sizes)[1]


def _cnn(random: Generator, sizes: Sizes) -> Made:
    batch, side, first, second = (sizes[key] for key in ("batch", "side", "first", "second"))
    weights = _layer(random, "0.", first, 1, 3, 3) | _layer(random, "3.", second, first, 3, 3)
    weights |= _layer(random, "7.", sizes["classes"], second * (side // 4) ** 2)
    return weights, (_normal(random, batch, 1, side, side), random.integers(sizes["classes"], size=batch))


def _cnn_products(sizes: Sizes) -> int:
    side, first, second = sizes["side"], sizes["first"], sizes["second"]
    convolutions = 9 * (2 * side**2 * first + 3 * (side // 2) ** 2 * first * second)
    return sizes["batch"] * (convolutions + 3 * (side // 4) ** 2 * second * sizes["classes"])


def _transformer(random: Generator, sizes: Sizes) -> Made:
    width = sizes["heads"] * sizes["head_width"]
    weights: Arrays = {}
    for layer in range(sizes["layers"]):
        weights |= _layer(random, f"{layer}.self_attn.in_proj_", 3 * width, width)
        weights |= _layer(random, f"{layer}.self_attn.out_proj.", width, width)
        weights |= _layer(random, f"{layer}.linear1.", sizes["feed_forward"], width)
        weights |= _layer(random, f"{layer}.linear2.", width, sizes["feed_forward"])
        for norm in ("norm1", "norm2"):
            weights[f"{layer}.{norm}.weight"] = np.ones(width, np.float32)
            weights[f"{layer}.{norm}.bias"] = np.zeros(width, np.float32)
    shape = (sizes["batch"], sizes["steps"], width)
    return weights, (_normal(random, *shape), _normal(random, *shape))


def _transformer_products(sizes: Sizes) -> int:
    width = sizes["heads"] * sizes["head_width"]
    per_token = width * (4 * width + 2 * sizes["feed_forward"] + 2 * sizes["steps"])
    return 3 * sizes["layers"] * sizes["batch"] * sizes["steps"] * per_token


def _distances(random: Generator, sizes: Sizes) -> Made:
    """Multidimensional scaling: move points until their pairwise distances are the wanted ones."""
    points, hidden = random.standard_normal((2, sizes["points"], sizes["dimensions"]))
    return {"points": points}, (np.linalg.norm(hidden[:, None] - hidden[None], axis=-1),)


def _mixture(random: Generator, sizes: Sizes) -> Made:
    """The likelihood of Gaussians with diagonal covariances."""
    shape = (sizes["components"], sizes["dimensions"])
    weights = {
        "logits": random.standard_normal(sizes["components"]),
        "means": random.standard_normal(shape),
        "log_scales": 0.1 * random.standard_normal(shape),
    }
    return weights, (random.standard_normal((sizes["points"], sizes["dimensions"])),)


def _polynomial(random: Generator, sizes: Sizes) -> Made:
    positions = random.uniform(-1, 1, sizes["points"])
    return {"coefficients": random.standard_normal(sizes["degree"] + 1)}, (positions, np.sin(3 * positions))


def _product(random: Generator, sizes: Sizes) -> Made:
    return {}, tuple(random.standard_normal((2, sizes["side"], sizes["side"]), dtype=f"float{sizes['bits']}"))


def _chain(random: Generator, sizes: Sizes) -> Made:
    return {}, (_normal(random, sizes["width"]),)


def _flat_lstm(random: Generator, sizes: Sizes) -> Made:
    hidden, leading = sizes["hidden"], (sizes["steps"], sizes["batch"])
    weights = {"flat": _uniform(random, hidden, (sizes["inputs"] + hidden + 1) * 4 * hidden)}
    return weights, (_normal(random, *leading, sizes["inputs"]), _normal(random, *leading, hidden))


_MLP_SIZES = {"inputs": 32, "hidden": 64, "depth": 2, "outputs": 1, "batch": 32}
_RECURRENT_SIZES = {"inputs": 32, "hidden": 64, "classes": 32, "steps": 50, "batch": 16}
_RECURRENT_ODD = {"inputs": 37, "hidden": 50, "classes": 29, "batch": 13}

WORKLOADS = {
    "tiny": Workload(_tiny, {"width": 2}, {"width": 3}, lambda sizes: 3 * sizes["width"] ** 3),
    "predict": Workload(_predict, _MLP_SIZES | {"batch": 1}, {"inputs": 37, "hidden": 50}, _forward_products),
    "mlp": Workload(_mlp, _MLP_SIZES, {"inputs": 29, "hidden": 50, "batch": 37}, _training_products),
    "pinn": Workload(
        _pinn,
        {"inputs": 2, "hidden": 32, "depth": 3, "outputs": 1, "batch": 256},
        {"hidden": 37, "batch": 251},
        # The value and three derivatives pass through each layer.
        lambda sizes: 4 * _training_products(sizes),
    ),
    "ode": Workload(_ode, {"steps": 1000}, {"steps": 997}),
    "lstm": _recurrent(4),
    "gru": _recurrent(3),
    "mnist": Workload(
        _mnist,
        {"inputs": 784, "hidden": 512, "depth": 1, "outputs": 10, "batch": 100},
        {"inputs": 783, "hidden": 501, "batch": 97},
        _training_products,
    ),
    "cnn": Workload(
        _cnn,
        {"side": 28, "first": 16, "second": 32, "classes": 10, "batch": 64},
        {"first": 13, "second": 37, "batch": 50},
        _cnn_products,
    ),
    "transformer": Workload(
        _transformer,
        {"layers": 2, "heads": 4, "head_width": 16, "feed_forward": 256, "steps": 32, "batch": 16},
        {"head_width": 13, "feed_forward": 201, "batch": 15},
        _transformer_products,
    ),
    "cell": Workload(_cell, _RECURRENT_SIZES, _RECURRENT_ODD, _recurrent(2).multiply_adds),
    "distances": Workload(_distances, {"points": 300, "dimensions": 3}, {}),
    "mixture": Workload(_mixture, {"points": 2000, "components": 8, "dimensions": 5}, {}),
    "polynomial": Workload(_polynomial, {"points": 10_000, "degree": 12}, {}),
    "product": Workload(_product, {"side": 1024, "bits": 32}, {}, lambda sizes: sizes["side"] ** 3),
    "chain": Workload(_chain, {"operations": 1000, "width": 64}, {}),
    "flat_lstm": Workload(_flat_lstm, {"inputs": 4, "hidden": 4, "steps": 20, "batch": 4}, {}),
    "tiny_loop": Workload(_tiny, {"width": 2, "iterations": 1000}, {}),
}
