"""Updates that cost what a batch has looked up in a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, zeros
from gradkiln.core.devices import CPU, moved
from gradkiln.core.dtypes import int64, uint64
from gradkiln.core.node import Node, constant
from gradkiln.functions.indexing import setitem
from gradkiln.optim.groups import ParamGroup
from gradkiln.optim.numbers import as_node, number_in, raised, square_root
from gradkiln.optim.optimizer import Optimizer, Params, State, zero_state
from gradkiln.primitives.arrays.cumulative import running_sum
from gradkiln.primitives.arrays.indexing import gather, scatter
from gradkiln.primitives.arrays.movement import iota
from gradkiln.primitives.arrays.ordering import argsort
from gradkiln.primitives.elementwise.arithmetic import maximum
from gradkiln.primitives.elementwise.logic import not_equal
from gradkiln.primitives.elementwise.transcendental import sqrt
from gradkiln.tensors.rows import Rows, rows_of
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import assign


def summed(rows: Rows, group: ParamGroup) -> tuple[Node, Node]:
    """The indices in order, and for each the whole slope of its row. Those that repeat then get the same update."""
    order = argsort(rows.indices)
    indices = gather(rows.indices, [order])
    is_new = not_equal(indices, gather(indices, [maximum(iota(order.shape[0]) - 1, 0)]))
    runs = [cast(running_sum(cast(is_new, uint64)), int64)]
    slopes = gather(scatter(zeros(*rows.values.type), runs, gather(rows.values, [order]), accumulate=True), runs)
    if is_new.value is not None:  # NumPy writes in place only to distinct rows.
        firsts = [constant(np.flatnonzero(np.append(True, moved(is_new.value, CPU)[1:])))]
        indices, slopes = gather(indices, firsts), gather(slopes, firsts)
    return indices, -slopes if group["maximize"] else slopes


def add_to_rows(tensor: Tensor, indices: Node, change: Any) -> Node:
    """Add `change(those rows)` to them, and give them as they are afterwards."""
    before = gather(read(tensor), [indices])
    after = before + change(before)
    setitem(tensor, wrap(indices), wrap(after))
    return after


class SparseAdam(Optimizer):
    """Adam for embedding tables. It changes only the rows that were looked up, and only their moments."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})

    def init_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        return zero_state(parameter, "exp_avg", "exp_avg_sq")

    def update(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        if (rows := rows_of(gradient)) is None:
            raise RuntimeError(
                f"SparseAdam: the gradient of a parameter of shape {parameter.shape} is dense. Use the parameter only "
                "to look rows up, leave its gradient unchanged, and clear it with zero_grad(); under jit, call "
                "zero_grad(), backward() and step() in one function. Or use Adam"
            )
        step, (first, second), dtype = number_in(state["step"]) + 1, group["betas"], gradient.dtype
        first = first if group.cycled_momentum is None else number_in(group.cycled_momentum)
        assign(state["step"], as_node(step))
        if rows.indices.shape == (0,):
            return
        indices, slopes = summed(rows, group)
        mean = add_to_rows(state["exp_avg"], indices, lambda old: (slopes - old) * as_node(1 - first, dtype))
        square = add_to_rows(state["exp_avg_sq"], indices, lambda old: (slopes * slopes - old) * (1 - second))
        size = number_in(group.rate) * square_root(1 - raised(second, step)) / (1 - raised(first, step))
        add_to_rows(parameter, indices, lambda _: mean / (sqrt(square) + group["eps"]) * -as_node(size, dtype))
