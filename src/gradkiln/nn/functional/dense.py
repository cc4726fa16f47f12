"""Dense products and table look-ups."""

from __future__ import annotations

from typing import Any

from gradkiln.core.basics import cast, reshape, where
from gradkiln.core.dtypes import int64, is_integer
from gradkiln.core.node import Node, stop_gradient
from gradkiln.nn.arguments import refuse, weight_for, whole_number
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.indexing import checked_index, gather
from gradkiln.primitives.arrays.movement import iota, size_value
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.tensors.operands import as_tensor, node_of, stored_node
from gradkiln.tensors.tensor import Tensor, value_of, wrap


def project(function: str, x: Node, weight: Any, bias: Any = None) -> Node:
    """x @ weight.T + bias, with errors that name `function`."""
    matrix = weight_for(function, "the weight", weight, x)
    if len(matrix.shape) != 2 or x.shape[-1:] != matrix.shape[1:]:
        raise ValueError(
            f"{function}: got an input of shape {x.shape} and a weight of shape {matrix.shape}; the input's last axis "
            "must have the size in_features of a weight (out_features, in_features). Reshape it or resize the layer"
        )
    leading = tuple(range(len(x.shape) - 1))
    product = contract(x, matrix, (*leading, "in"), ("out", "in"), (*leading, "out"))
    return product if bias is None else product + weight_for(function, "the bias", bias, x, matrix.shape[:1])


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """input @ weight.T + bias, for an input (..., in_features) and a weight (out_features, in_features)."""
    return wrap(project("linear", node_of("linear", input), weight, bias))


def integer_input(function: str, value: Any, name: str) -> Node:
    node = node_of(function, value)
    if not is_integer(node.dtype):
        raise TypeError(f"{function}: got {node.dtype} {name}, but it needs integers; convert with .astype('int64')")
    return node


def padding_row(function: str, padding_idx: int, rows: int) -> int:
    if whole_number(function, "padding_idx", padding_idx, -rows) >= rows:
        raise ValueError(f"{function}: got padding_idx={padding_idx}; use one below the number of rows, {rows}")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that the integers `input` name. Row `padding_idx` gets no gradient."""
    refuse("embedding", "leave it out", max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq)
    table = stored_node("embedding", weight)  # Of half-size floats, only the rows are widened.
    if table.ndim != 2:
        raise ValueError(f"embedding: the weight has shape {table.shape}; pass (num_embeddings, embedding_dim)")
    message = "embedding: index {value} is out of range for {size} rows; indices run from 0 to num_embeddings - 1"
    index = checked_index(integer_input("embedding", input, "indices"), table.shape[0], message, wrap=False)
    rows = node_of("embedding", wrap(gather(table, [index])))
    if padding_idx is not None:
        padding = equal(index, size_value(padding_row("embedding", padding_idx, table.shape[0]), index.dtype))
        rows = where(reshape(padding, (*index.shape, 1)), stop_gradient(rows), rows)
    return wrap(rows)


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """int64 rows of zeros with a 1 at each label. By default there is one class more than the highest label."""
    labels = integer_input("one_hot", tensor, "labels")
    if num_classes == -1:
        num_classes = int(value_of("one_hot without num_classes", as_tensor("one_hot", tensor)).max(initial=0)) + 1
    message = "one_hot: label {value} is out of range for {size} classes; labels run from 0 to num_classes - 1"
    labels = checked_index(labels, whole_number("one_hot", "num_classes", num_classes), message, wrap=False)
    return wrap(cast(equal(reshape(labels, (*labels.shape, 1)), iota(num_classes)), int64))
