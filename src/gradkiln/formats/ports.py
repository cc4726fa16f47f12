"""What the modules that are read from ONNX and TensorFlow Lite files share: inputs and outputs with names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import DType, float32, is_float, is_half, is_integer
from gradkiln.core.node import Node
from gradkiln.nn.module import Module
from gradkiln.primitives.control.host import check
from gradkiln.tensors.operands import node_of


class UnsupportedError(NotImplementedError):
    """A model uses something that cannot be read from its format, or written to it."""


class Port(NamedTuple):
    """An input or output. A size that may vary is its name, or None; so is the whole shape if the file omits it."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {self.dtype}[{sizes}]"


class LoadedModule(Module):
    """A model that takes its `inputs` by position or by name."""

    _format: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def _given(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Node]:
        names = [port.name for port in self.inputs]
        if len(positional) > len(names) or named.keys() != set(names[len(positional) :]):
            raise TypeError(
                f"{self._format} model: got {len(positional)} inputs by position and {sorted(named)} by name; "
                f"pass each of these once: {'; '.join(map(str, self.inputs))}"
            )
        given = dict(zip(names, positional), **named)
        return {port.name: _conforming(f"{self._format} model", port, given[port.name]) for port in self.inputs}

    def example_inputs(self, **sizes: int) -> tuple[np.ndarray, ...]:
        """Zeros for every input. A size that may vary is 1, unless it is given here under its name in the file."""
        names = {size for port in self.inputs for size in port.shape or () if isinstance(size, str)}
        if strangers := sorted(sizes.keys() - names):
            raise ValueError(f"example_inputs: got sizes for {strangers}, but the model's are named {sorted(names)}")
        examples = []
        for port in self.inputs:
            if port.shape is None:
                raise ValueError(f"example_inputs: the file gives no shape for {port.name!r}; make that input yourself")
            shape = [size if isinstance(size, int) else sizes.get(size or "", 1) for size in port.shape]
            examples.append(np.zeros(shape, port.dtype))
        return tuple(examples)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))}))"


def as_weight(node: Node, dtype: DType) -> Node:
    """In the type that the file computes in. Halves wait for their reader, so that they are not all wide at once."""
    return node if is_half(node.dtype) and dtype == float32 else cast(node, dtype)


def _conforming(model: str, port: Port, value: Any) -> Node:
    """An input in the declared type. A wrong size could pass through the model's fixed reshapes unnoticed."""
    node = node_of(f"{model}: input {port.name!r}", value)
    if is_float(node.dtype) and not is_float(port.dtype):
        raise TypeError(f"{model}: got {node.dtype} for the input {port}; convert it with astype")
    if port.shape is not None and (
        node.ndim != len(port.shape)
        or any(isinstance(wanted, int) and size != wanted for size, wanted in zip(node.shape, port.shape))
    ):
        raise ValueError(
            f"{model}: got shape {node.shape} for the input {port}; pass that shape, or export the model again "
            "with the axes that vary marked as dynamic"
        )
    converted = node_of(model, value, port.dtype)
    if is_integer(port.dtype) and not np.can_cast(node.dtype, port.dtype):
        limits, own = np.iinfo(port.dtype), np.iinfo(node.dtype)
        fits = (node >= max(limits.min, own.min)) & (node <= min(limits.max, own.max))
        check(fits, f"{model}: got values that do not fit the input {port}", ValueError)
    return converted
