"""Activations in one pass over memory, forwards and backwards."""

from __future__ import annotations

import math

import numpy as np

from gradkiln.core.node import Node
from gradkiln.eager.layer import Compose, Gradients, Layer, kernels_for, record

_CHUNK = 1 << 14
"""The elements that a thread takes at a time."""


def _laid_out_like(model: np.ndarray, array: np.ndarray) -> np.ndarray:
    if array.strides == model.strides and array.flags.aligned:
        return array
    copy = np.empty_like(model)
    copy[...] = array
    return copy


def activate(kernel: str, compose: Compose, x: Node) -> Node:
    """`compose(x)`, for which activations.h has this kernel."""
    if (library := kernels_for(x)) is None:
        return compose(x)

    def run(name: str, *arrays: np.ndarray) -> np.ndarray:
        found = np.empty_like(arrays[0])  # Its axes are in the input's order, so that nothing has to be transposed.
        operands = [_laid_out_like(found, array) for array in arrays]
        library.run(name, math.ceil(found.size / _CHUNK), (found, operands[0], operands[-1], found.size, _CHUNK))
        return found

    def backward(cotangent: np.ndarray, needed: list[bool], values: np.ndarray) -> Gradients:
        return [run(f"{kernel}_backward", values, cotangent)]

    return record(Layer(compose, backward, is_elementwise=True), (x,), run(kernel, x.value))
