"""Gradient clipping. Both forms work inside a compiled step, between `backward()` and the optimiser's `step()`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

from gradkiln.core.basics import cast, require_real
from gradkiln.core.dtypes import default_float, float32, float64, is_complex, is_half
from gradkiln.core.node import Node, scalar
from gradkiln.nn import sharding
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_sum
from gradkiln.primitives.complexes.parts import magnitude
from gradkiln.primitives.elementwise.arithmetic import absolute, maximum, minimum
from gradkiln.primitives.elementwise.transcendental import power, sqrt
from gradkiln.tensors.autograd import no_grad
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, read, refuse_lost_derivative, wrap
from gradkiln.tensors.writing import set_gradient


def _gradients(function: str, parameters: Tensor | Iterable[Tensor], limit: Any, foreach: Any) -> dict[Tensor, Node]:
    if foreach:
        raise ValueError(f"{function}: foreach=True is not supported; drop it, and put @gk.jit on the training step")
    if isinstance(limit, int | float) and not limit >= 0:
        raise ValueError(f"{function}: got the limit {limit}; it must not be negative")
    listed = [parameters] if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable) else [*parameters]
    if odd := [entry for entry in listed if not isinstance(entry, Tensor)]:
        raise TypeError(f"{function}: got a {type(odd[0]).__name__}; pass model.parameters(), or a list of tensors")
    gradients = {parameter: read(gradient) for parameter in listed if (gradient := parameter.grad) is not None}
    for value in [limit, *map(wrap, gradients.values())]:
        if isinstance(value, Tensor):
            refuse_lost_derivative(function, value, "gk.clip or gk.minimum on the gradients")
    if (collectives := sharding.for_gradients(list(gradients))) is not None:
        collectives.require_averaged(function, list(gradients.values()))
    return gradients


def _total_norm(gradients: list[Node], order: float) -> Node:
    gradients = [magnitude(own) if is_complex(own.dtype) else own for own in gradients]
    dtype = float64 if any(gradient.dtype == float64 for gradient in gradients) else float32
    nodes = [cast(gradient, dtype) for gradient in gradients if 0 not in gradient.shape]
    if not nodes:
        return scalar(0, dtype if gradients else default_float())
    if order == math.inf:
        return functools.reduce(maximum, [reduce_max(absolute(node), range(node.ndim)) for node in nodes])
    powers = [node * node if order == 2 else power(absolute(node), order) for node in nodes]
    total = functools.reduce(operator.add, [reduce_sum(node, range(node.ndim)) for node in powers])
    return sqrt(total) if order == 2 else power(total, 1 / order)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: Any,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their norm, taken as one vector, is at most `max_norm`. Returns the norm before.

    `error_if_nonfinite` needs the norm's value, so it is for eager code.
    """
    if not float(norm_type) > 0:
        raise ValueError(f"clip_grad_norm_: got norm_type={norm_type}; it must be above 0, or inf")
    gradients = _gradients("clip_grad_norm_", parameters, max_norm, foreach)
    with no_grad():
        norm = _total_norm(list(gradients.values()), float(norm_type))
        if error_if_nonfinite and not math.isfinite(wrap(norm)):
            raise RuntimeError(
                f"clip_grad_norm_: the gradients' norm is {float(wrap(norm))}, so they cannot be clipped; "
                "skip this step, or lower the learning rate"
            )
        scale = minimum(node_of("clip_grad_norm_", max_norm, norm.dtype) / (norm + 1e-6), 1)
        for parameter, gradient in gradients.items():
            wide = float32 if is_half(gradient.dtype) else gradient.dtype
            set_gradient(parameter, cast(cast(gradient, wide) * cast(scale, wide), gradient.dtype))
    return wrap(norm)


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: Any, foreach: bool | None = None) -> None:
    """Bring every element of the gradients into [-clip_value, clip_value]."""
    gradients = _gradients("clip_grad_value_", parameters, clip_value, foreach)
    with no_grad():
        for parameter, gradient in gradients.items():
            limit = node_of("clip_grad_value_", clip_value, require_real("clip_grad_value_", gradient).dtype)
            set_gradient(parameter, maximum(minimum(gradient, limit), -limit))
