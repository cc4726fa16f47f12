"""The table of operators.

An operator's function takes its inputs by position and its attributes by name, so an attribute that a later
opset turned into an input is one parameter. It may also ask for the `opset`, the number of `outputs`, the first
input's `input_type`, and whether the module is `training`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from gradkiln.formats.onnx.values import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

NEWEST_OPSET = 29
"""A definition that changed after this opset may mean something else, so it is refused."""


class Operator(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    known: dict[int, str]  # Inputs that decide shapes. They arrive as Python numbers and lists.
    fixed: frozenset[int]  # Inputs that are statistics or settings, and so are not trained.
    foldable: bool  # Whether constant inputs give a constant result.


OPERATORS: dict[str, Operator] = {}

EXPANDED = frozenset(
    {
        "AffineGrid",
        "Attention",
        "BlackmanWindow",
        "CausalConvWithState",
        "Celu",
        "CenterCropPad",
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "HardSwish",
        "MeanVarianceNormalization",
        "Mish",
        "NegativeLogLikelihoodLoss",
        "RMSNormalization",
        "RotaryEmbedding",
        "Shrink",
        "SoftmaxCrossEntropyLoss",
        "Softsign",
        "SwiGLU",
        "Swish",
        "ThresholdedRelu",
    }
)
"""Operators that run as the standard defines them, in terms of others."""


def operator(name: str, *, known: str = "", fixed: str = "", foldable: bool = True) -> Callable[[Function], Function]:
    """Enter a function in the table. `known` and `fixed` name its parameters, with spaces between."""

    def enter(function: Function) -> Function:
        signature = inspect.signature(function)
        position = list(signature.parameters).index
        OPERATORS[name] = Operator(
            function,
            signature,
            {position(parameter): parameter for parameter in known.split()},
            frozenset(map(position, fixed.split())),
            foldable,
        )
        return function

    return enter


def choice(attribute: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise UnsupportedError(f"{attribute}={value!r} is not supported; the choices are {', '.join(choices)}")
    return value


def single(value: Any) -> Any:
    """A known scalar, which exporters also write as a list of one."""
    while isinstance(value, list):
        (value,) = value
    return value
