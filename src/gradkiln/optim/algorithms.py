"""The optimisers. Each update is elementwise, so a compiled step can fuse it into one kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, full, where, zeros
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import DType, float32, float64, is_complex
from gradkiln.core.formula import formula
from gradkiln.core.node import Node, scalar
from gradkiln.optim.groups import ParamGroup
from gradkiln.optim.numbers import Number, as_node, number_in, raised, square_root
from gradkiln.optim.optimizer import Optimizer, Params, State, zero_state
from gradkiln.optim.rows import add_to_rows, summed
from gradkiln.primitives.elementwise.arithmetic import absolute, maximum
from gradkiln.primitives.elementwise.transcendental import sqrt
from gradkiln.tensors.operands import Scalar, eagerly
from gradkiln.tensors.rows import Rows, rows_of
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import assign

_SMALLEST_NORMAL = {dtype: scalar(np.finfo(dtype).smallest_normal, dtype) for dtype in (float32, float64)}
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_TABLE_ROWS_FOR_A_LOOKUP = 8  # In a smaller table, updating every row is as quick as sorting the lookups.
_FEWEST_SAMPLES = 5  # RAdam uses the variance only when it rests on more than this.


def _count_step(state: State) -> Number:
    if "step" not in state:
        state["step"] = Scalar(0.0)
    step = number_in(state["step"]) + 1
    assign(state["step"], as_node(step))
    return step


def _moment(state: State, name: str, value: Node) -> Node:
    """A setting or the parameter's type may have changed since the state was made; then it is made to fit."""
    tensor = state.get(name)
    if tensor is None or (node := read(tensor)).dtype != value.dtype:
        with eagerly():
            state[name] = wrap(zeros(*value.type) if tensor is None else cast(read(tensor), value.dtype))
        node = read(state[name])
    return node


def _flushed(moment: Node, *, signed: bool = True) -> Node:
    """A moment that decays would become subnormal, which processors handle many times slower."""
    size = absolute(moment) if signed else moment
    return where(size < _SMALLEST_NORMAL[moment.dtype], as_node(0.0, moment.dtype), moment)


def _keep(state: State, name: str, moment: Node, *, signed: bool = True) -> Node:
    moment = _flushed(moment, signed=signed)
    assign(state[name], moment)
    return moment


def _average(state: State, name: str, sample: Node, decay: Number, *, signed: bool = True) -> Node:
    kept, added = as_node(decay, sample.dtype), as_node(1 - decay, sample.dtype)
    return _keep(state, name, _moment(state, name, sample) * kept + sample * added, signed=signed)


def _slope(value: Node, gradient: Tensor, group: ParamGroup, weight_decay: float) -> Node:
    slope = -read(gradient) if group["maximize"] else read(gradient)
    return slope + value * weight_decay if weight_decay else slope


def _betas(group: ParamGroup) -> tuple[Number, float]:
    first, second = group["betas"]
    return first if group.cycled_momentum is None else number_in(group.cycled_momentum), second


def _momentum(group: ParamGroup, dtype: DType) -> Number | None:
    """None if there is none. One that a schedule cycles is a node, as it may be zero on some steps alone."""
    return group["momentum"] or None if group.cycled_momentum is None else cast(read(group.cycled_momentum), dtype)


def _pushed(state: State, push: Node, momentum: Number) -> Node:
    """The momentum buffer after this push. A step without momentum leaves the stored one as it is."""
    before = _moment(state, "momentum_buffer", push)
    if not isinstance(momentum, Node):
        return _keep(state, "momentum_buffer", before * momentum + push)
    after = _keep(state, "momentum_buffer", where(momentum > 0, before * momentum + push, before))
    return where(momentum > 0, after, push)


def _are_few(rows: Rows) -> bool:
    count = rows.indices.shape[0]
    return not has_dims((count, rows.shape)) and 0 < count * _TABLE_ROWS_FOR_A_LOOKUP <= rows.shape[0]


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum (plain or Nesterov's) and weight decay."""

    _saves_step = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(f"SGD: nesterov needs momentum > 0 and dampening = 0, but got {momentum} and {dampening}")
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        switches = {"nesterov": nesterov, "maximize": maximize}
        engine = {"foreach": foreach, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**settings, **switches, **engine})

    def init_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        return zero_state(parameter, "momentum_buffer") if group["momentum"] else {}

    def update(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        is_plain = group.cycled_momentum is None and not (group["momentum"] or group["weight_decay"])
        if is_plain and (rows := rows_of(gradient)) is not None and _are_few(rows):
            indices, slopes = summed(rows, group)
            add_to_rows(parameter, indices, lambda _: -(slopes * as_node(number_in(group.rate), slopes.dtype)))
            return
        value = read(parameter)
        direction = slope = _slope(value, gradient, group, group["weight_decay"])
        if (momentum := _momentum(group, value.dtype)) is not None:
            step, push = _count_step(state), slope
            if dampening := group["dampening"]:  # The first gradient is not dampened, nor one without momentum.
                is_whole = (as_node(step) <= 1) | (as_node(momentum) <= 0)
                push = slope * where(is_whole, scalar(1, value.dtype), 1 - dampening)
            direction = _pushed(state, push, momentum)
            if group["nesterov"]:
                direction = slope + direction * momentum
        assign(parameter, value - direction * as_node(number_in(group.rate), value.dtype))


def _corrections(step: Any, rate: Any, first_beta: Any, second_beta: Any, epsilon: Any) -> list[Any]:
    """The next count, and Adam's epsilon and rate with both bias corrections in them, which spares two divisions."""
    step = step + 1
    root = square_root(1 - raised(second_beta, step))
    return [step, root * epsilon, rate * root / (1 - raised(first_beta, step))]


_traced_corrections = formula(_corrections)


@formula
def _adam_step(value: Node, slope: Node, mean: Node, square: Node, *others: Node) -> list[Node]:
    """The new value and moments. AMSGrad has a third moment, the largest square so far."""
    *largest, mean_kept, mean_added, square_kept, square_added, epsilon, size = others
    mean = _flushed(mean * mean_kept + slope * mean_added)
    square = _flushed(square * square_kept + slope * slope * square_added, signed=False)
    moments = [mean, square, *[maximum(before, square) for before in largest]]
    return [value - mean / (sqrt(moments[-1]) + epsilon) * size, *moments]


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). Weight decay is added to the gradient, unless it is decoupled as in `AdamW`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        engine = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**settings, **switches, **engine})

    def init_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        return zero_state(parameter, *_ADAM_MOMENTS[: 2 + bool(group["amsgrad"])])

    def update(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        value, rate, decay = read(parameter), number_in(group.rate), group["weight_decay"]
        if decay and group["decoupled_weight_decay"]:
            value, decay = value * as_node(1 - rate * decay, value.dtype), 0
        slope = _slope(value, gradient, group, decay)
        first_beta, second_beta = _betas(group)
        if "step" not in state:
            state["step"] = Scalar(0.0)
        given = number_in(state["step"]), rate, first_beta, second_beta, group["eps"]
        is_traced = any(isinstance(own, Node) for own in given)
        step, *corrected = _traced_corrections(*map(as_node, given)) if is_traced else _corrections(*given)
        assign(state["step"], as_node(step))
        numbers = first_beta, 1 - first_beta, second_beta, 1 - second_beta, *corrected
        names = _ADAM_MOMENTS[: 2 + bool(group["amsgrad"])]
        value, *moments = _adam_step(value, slope, *[_moment(state, name, value) for name in names], *numbers)
        for name, moment in zip(names, moments):
            assign(state[name], moment)
        assign(parameter, value)


class AdamW(Adam):
    """Adam with weight decay that shrinks the parameter directly (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def _read_settings(self, function: str, saved: Mapping[str, Any]) -> dict[str, Any]:
        return {**super()._read_settings(function, saved), "decoupled_weight_decay": True}


class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square, or of its running variance if `centered`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        switches = {"centered": centered, "maximize": maximize}
        engine = {"capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        super().__init__(params, {**settings, **switches, **engine})

    def init_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        wanted = {"square_avg": True, "momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return zero_state(parameter, *[name for name in wanted if wanted[name]])

    def update(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        value = read(parameter)
        slope = _slope(value, gradient, group, group["weight_decay"])
        _count_step(state)
        spread = _average(state, "square_avg", slope * slope, group["alpha"], signed=False)
        if group["centered"]:
            mean = _average(state, "grad_avg", slope, group["alpha"])
            spread = spread - mean * mean
        direction = slope / (sqrt(spread) + group["eps"])
        if (momentum := _momentum(group, value.dtype)) is not None:
            direction = _pushed(state, direction, momentum)
        assign(parameter, value - direction * as_node(number_in(group.rate), value.dtype))


class Adagrad(Optimizer):
    """Divides each gradient by the root of the sum of its squares so far (Duchi, Hazan and Singer, 2011)."""

    _saves_first_state = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        settings = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        engine = {"foreach": foreach, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**settings, "initial_accumulator_value": initial_accumulator_value, **engine})

    def init_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        state = zero_state(parameter, "sum")
        shape, dtype, start = state["sum"].shape, state["sum"].dtype, group["initial_accumulator_value"]
        return {**state, "sum": wrap(full(shape, complex(start, start) if is_complex(dtype) else start, dtype))}

    def update(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        if not state:  # It has been cleared, and the sum does not start from zero.
            state.update(self._first_state(parameter, group))
        value = read(parameter)
        slope = _slope(value, gradient, group, group["weight_decay"])
        rate = number_in(group.rate) / (1 + (_count_step(state) - 1) * group["lr_decay"])
        total = _moment(state, "sum", value) + slope * slope
        assign(state["sum"], total)
        assign(parameter, value - slope / (sqrt(total) + group["eps"]) * as_node(rate, value.dtype))


class Adadelta(Optimizer):
    """Scales each gradient by the size of recent steps over that of recent gradients (Zeiler, 2012)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        engine = {"capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        super().__init__(params, {**settings, **engine})

    def init_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        return zero_state(parameter, "square_avg", "acc_delta")

    def update(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        value, decay, epsilon = read(parameter), group["rho"], group["eps"]
        slope = _slope(value, gradient, group, group["weight_decay"])
        _count_step(state)
        spread = _average(state, "square_avg", slope * slope, decay, signed=False)
        direction = sqrt(_moment(state, "acc_delta", value) + epsilon) / sqrt(spread + epsilon) * slope
        _average(state, "acc_delta", direction * direction, decay, signed=False)
        assign(parameter, value - direction * as_node(number_in(group.rate), value.dtype))


class RAdam(Optimizer):
    """Adam that starts as plain momentum, and then scales its steps by how well the variance is known (Liu, 2020)."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        engine = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, {**settings, **switches, **engine})

    def init_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        return zero_state(parameter, "exp_avg", "exp_avg_sq")

    def update(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        value, rate, decay = read(parameter), number_in(group.rate), group["weight_decay"]
        if decay and group["decoupled_weight_decay"]:
            value, decay = value * as_node(1 - rate * decay, value.dtype), 0
        slope, (first_beta, second_beta) = _slope(value, gradient, group, decay), _betas(group)
        step = _count_step(state)
        mean = _average(state, "exp_avg", slope, first_beta)
        square = _average(state, "exp_avg_sq", slope * slope, second_beta, signed=False)
        # How many samples a plain average as good as `square` would have: in the end, and now.
        faded, most = raised(second_beta, step), 2 / (1 - second_beta) - 1
        samples = as_node(most - 2 * step * faded / (1 - faded))
        ratio = (samples - 4) * (samples - 2) * most / (samples * ((most - 4) * (most - 2)))
        trusted = mean / (sqrt(square) + group["eps"]) * cast(sqrt(ratio * (1 - faded)), value.dtype)
        direction = where(samples > _FEWEST_SAMPLES, trusted, mean)
        assign(parameter, value - direction * as_node(rate / (1 - raised(first_beta, step)), value.dtype))
