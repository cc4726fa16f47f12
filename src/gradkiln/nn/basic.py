"""Dense layers, embeddings, dropout and changes of shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from gradkiln.core.basics import where
from gradkiln.core.node import stop_gradient
from gradkiln.core.shapes import as_shape
from gradkiln.functions.manipulation import flatten, unflatten
from gradkiln.nn import functional, init
from gradkiln.nn.arguments import float_input, refuse
from gradkiln.nn.functional.dense import padding_row
from gradkiln.nn.layer import Layer, OptionalParameter, Rate
from gradkiln.primitives.arrays.movement import iota_along
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.tensors.operands import Parameter, eagerly
from gradkiln.tensors.tensor import Tensor, read, refuse_lost_derivative
from gradkiln.tensors.writing import assign


def reset_by_fan_in(weight: Tensor, bias: Tensor | None) -> None:
    """PyTorch's start for dense and convolutional layers: uniform within 1 / sqrt(fan_in)."""
    fan_in = math.prod(weight.shape[1:])
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    for tensor in [weight] if bias is None else [weight, bias]:
        init.uniform_(tensor, -bound, bound)


class Linear(Layer):
    """input @ weight.T + bias, along the last axis."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = self._parameter((out_features, in_features), device, dtype)
        self.bias: OptionalParameter = self._parameter(out_features, device, dtype) if bias else None
        self._initialize()

    def reset_parameters(self) -> None:
        reset_by_fan_in(self.weight, self.bias)

    def forward(self, input: Any) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class Embedding(Layer):
    """A table with one trained row for each integer. Row `padding_idx` starts at zero and gets no gradient.

    The gradient is kept as the rows that were looked up and reads as a dense tensor, whatever `sparse` says.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        *,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        refuse("Embedding", "leave it out", max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = self._parameter((num_embeddings, embedding_dim), device, dtype)
        self.padding_idx = None if padding_idx is None else padding_row("Embedding", padding_idx, num_embeddings)
        self._initialize()

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None) -> Self:
        """A layer with these rows, which are trained further only without `freeze`."""
        if isinstance(embeddings, Tensor):
            refuse_lost_derivative("Embedding.from_pretrained", embeddings, "F.embedding")
        with eagerly():
            table = float_input("Embedding.from_pretrained", embeddings, "embeddings")
            if table.ndim != 2:
                raise ValueError(f"Embedding.from_pretrained: got shape {table.shape}; pass one row for each index")
            layer = cls(table.shape[0], table.shape[1], padding_idx, dtype=table.dtype)
            layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer

    def reset_parameters(self) -> None:
        rows = stop_gradient(read(init.normal_(self.weight)))
        if self.padding_idx is not None:
            assign(self.weight, where(equal(iota_along(rows.shape, 0), self.padding_idx), 0, rows))

    def forward(self, input: Any) -> Tensor:
        return functional.embedding(input, self.weight, self.padding_idx)


class Dropout(Layer):
    """In training mode, zero each element with probability `p` and scale the others by 1 / (1 - p)."""

    p = Rate()

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = p, inplace

    def forward(self, input: Any) -> Tensor:
        return functional.dropout(input, self._p, self.training, self.inplace)


class Dropout1d(Dropout):
    """`Dropout` of whole channels of an input (batch, channels, length)."""

    def forward(self, input: Any) -> Tensor:
        return functional.dropout1d(input, self._p, self.training, self.inplace)


class Dropout2d(Dropout):
    """`Dropout` of whole channels of an input (batch, channels, height, width)."""

    def forward(self, input: Any) -> Tensor:
        return functional.dropout2d(input, self._p, self.training, self.inplace)


class Dropout3d(Dropout):
    """`Dropout` of whole channels of an input (batch, channels, depth, height, width)."""

    def forward(self, input: Any) -> Tensor:
        return functional.dropout3d(input, self._p, self.training, self.inplace)


class Identity(Layer):
    """Gives its input back. It takes any arguments, so that it can stand in for any layer's class."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Layer):
    """Join the axes from `start_dim` to `end_dim` into one. By default that is all but the batch axis."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Any) -> Tensor:
        return flatten(input, self.start_dim, self.end_dim)


class Unflatten(Layer):
    """Split axis `dim` into the sizes `unflattened_size`, of which one may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, as_shape("Unflatten", unflattened_size, allow_unknown=True)

    def forward(self, input: Any) -> Tensor:
        return unflatten(input, self.dim, self.unflattened_size)
