"""Sizes, data and weights of the networks in `programs/networks.py`."""

import math
import zlib
from typing import Any

import numpy as np

from benchmarks.workloads.workload import Arrays, Generator, Made, Sizes, Workload


def initial_weights(model: Any) -> Arrays:
    """A `state_dict` for a model of either library. Each entry depends on its name and shape alone."""

    def drawn(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("num_batches_tracked"):
            return np.zeros(shape, np.int64)
        noise = 2 * np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) - 1
        if len(shape) > 1:
            # This keeps the variance from layer to layer, so that the result depends on the first as on the last.
            return noise * math.sqrt(3 / math.prod(shape[1:]))
        return 0.1 * noise + name.endswith(("weight", "running_var"))

    return {name: drawn(name, tuple(value.shape)) for name, value in model.state_dict().items()}


def _text(random: Generator, sizes: Sizes) -> Made:
    tokens = random.integers(sizes["vocabulary"], size=(sizes["batch"], sizes["steps"] + 1))
    return {}, (tokens[:, :-1].copy(), tokens[:, 1:].copy())


def _sentence(random: Generator, sizes: Sizes) -> Made:
    return {}, _text(random, sizes)[1][:1]


def _ratings(random: Generator, sizes: Sizes) -> Made:
    users, items = random.integers(sizes["rows"], size=(2, sizes["batch"]))
    return {}, (users, items, random.standard_normal(sizes["batch"], np.float32))


def _images(random: Generator, sizes: Sizes) -> Made:
    return {}, (random.standard_normal((sizes["batch"], sizes["channels"], sizes["side"], sizes["side"]), np.float32),)


def _labelled_images(random: Generator, sizes: Sizes) -> Made:
    return {}, (*_images(random, sizes)[1], random.integers(sizes["classes"], size=sizes["batch"]))


def _masked_images(random: Generator, sizes: Sizes) -> Made:
    (images,) = _images(random, sizes)[1]
    return {}, (images, (images > 0.5).astype(np.float32))


def _language_model(sizes: Sizes, odd: Sizes, **also_odd: int) -> Workload:
    def products(sizes: Sizes) -> int:
        width = sizes["heads"] * sizes["head_width"]
        # Causal attention needs half of each of its two products.
        per_token = width * (sizes["layers"] * (12 * width + sizes["steps"]) + sizes["vocabulary"])
        return 3 * sizes["batch"] * sizes["steps"] * per_token

    return Workload(_text, {"vocabulary": 256} | sizes, odd, products, also_odd)


WORKLOADS = {
    "long_context": _language_model(
        {"layers": 2, "heads": 3, "head_width": 32, "steps": 3072, "batch": 1}, {"head_width": 29, "steps": 3001}
    ),
    "recommender": Workload(
        _ratings, {"rows": 200_000, "width": 16, "batch": 256}, {"rows": 199_999, "width": 17, "batch": 251}
    ),
    "mobilenet": Workload(
        _labelled_images,
        {"channels": 3, "side": 64, "width": 8, "classes": 10, "batch": 32},
        {"width": 7, "batch": 29},
        also_odd={"side": 61},
    ),
    "resnet": Workload(
        _labelled_images,
        {"channels": 3, "side": 32, "width": 16, "classes": 10, "batch": 64},
        {"width": 15, "batch": 61},
        also_odd={"side": 31},
    ),
    "unet": Workload(
        _masked_images,
        {"channels": 1, "side": 96, "width": 16, "batch": 4},
        {"width": 15, "batch": 3},
        also_odd={"side": 93},
    ),
    "gpt": _language_model(
        {"layers": 6, "heads": 3, "head_width": 32, "steps": 128, "batch": 8}, {"head_width": 29, "batch": 7}, steps=125
    ),
    "deep": _language_model(
        {"layers": 32, "heads": 3, "head_width": 16, "steps": 16, "batch": 4}, {"head_width": 15, "batch": 3}, steps=17
    ),
    "resnet18": Workload(
        _images,
        {"channels": 3, "side": 224, "width": 64, "classes": 1000, "batch": 1},
        {"width": 61},
        also_odd={"side": 221},
    ),
    "minilm": Workload(
        _sentence,
        {"vocabulary": 30_522, "layers": 6, "heads": 12, "head_width": 32, "steps": 128, "batch": 1},
        {"head_width": 29, "steps": 125},
    ),
}
