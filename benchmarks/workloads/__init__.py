"""Sizes, initial weights, data and optimiser of every workload, in NumPy, shared by all libraries."""

from typing import NamedTuple

import numpy as np

from benchmarks.workloads import arrays, networks, steps
from benchmarks.workloads.networks import initial_weights as initial_weights
from benchmarks.workloads.steps import layer_widths as layer_widths
from benchmarks.workloads.workload import Arrays, Sizes

STEPS = ("tiny", "predict", "mlp", "pinn", "ode", "lstm", "gru", "mnist", "cnn", "transformer")
GRADIENTS = ("distances", "mixture", "polynomial")
NETWORKS = tuple(networks.WORKLOADS)
ARRAYS = tuple(arrays.WORKLOADS)
PREDICTIONS = ("predict", "resnet18", "minilm")
WORKLOADS = steps.WORKLOADS | networks.WORKLOADS | arrays.WORKLOADS

ADAM_RATE = 1e-3
SGD_RATES = {"tiny": 0.01, "mnist": 0.02, "recommender": 2.0}
# Adam moves a weight by the whole rate even where its gradient is only rounding error, and each unit that this
# pushes across a ReLU's kink adds more. With the usual settings, PyTorch's own losses for the BatchNorm networks
# differ by 1e-3 between one thread and two after ten steps.
DAMPED_ADAM = {"lr": 1e-4, "eps": 1e-3}


class Problem(NamedTuple):
    """The first four arguments of each library's `build`. A network has no `weights` here: see `initial_weights`."""

    name: str
    sizes: Sizes
    weights: Arrays
    data: tuple[np.ndarray, ...]


def problem(name: str, **changed_sizes: int) -> Problem:
    """The named workload, the same in every process."""
    workload = WORKLOADS[name]
    sizes = workload.sizes | changed_sizes
    return Problem(name, sizes, *workload.make(np.random.default_rng(0), sizes))


def optimiser(name: str) -> tuple[str, dict[str, float]]:
    """The name of the workload's class in `optim`, and its settings."""
    if name in SGD_RATES:
        return "SGD", {"lr": SGD_RATES[name]}
    if name in ("mobilenet", "resnet", "unet"):
        return "Adam", DAMPED_ADAM
    return "AdamW" if name == "gpt" else "Adam", {"lr": ADAM_RATE}


def variants(name: str) -> dict[str, Sizes]:
    """The workload's widths and batch halved, doubled and made odd."""
    workload = WORKLOADS[name]
    return {
        "halved": {key: workload.sizes[key] // 2 for key in workload.odd},
        "doubled": {key: workload.sizes[key] * 2 for key in workload.odd},
        "odd": workload.odd | workload.also_odd,
    }
