"""What all optimisers share: parameter groups, state, and the walk over parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradkiln.core.basics import cast, zeros
from gradkiln.core.context import context
from gradkiln.core.dtypes import float32, float64, is_complex, is_half
from gradkiln.core.node import Node, stop_gradient
from gradkiln.optim.groups import ENGINE_SETTINGS, ParamGroup, checked_setting, listed_parameters
from gradkiln.primitives.complexes.parts import from_pairs, to_pairs
from gradkiln.tensors.alarms import WatchedDict, WatchedList
from gradkiln.tensors.autograd import clear_gradients, enable_grad, no_grad
from gradkiln.tensors.cell import at_one_step
from gradkiln.tensors.operands import Scalar, eagerly, node_of
from gradkiln.tensors.rows import Rows, row_gradient, rows_of
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import Tensor, read, refuse_lost_derivative, unshared, wrap
from gradkiln.tensors.writing import assign

State = dict[str, Any]
Params = Iterable[Any]


class _States(WatchedDict):
    def __missing__(self, parameter: Tensor) -> State:
        return self.setdefault(parameter, WatchedDict())


class Optimizer(Stateful):
    """The base class. A subclass supplies `init_state` and `update`, each for one parameter.

    `params` holds tensors, (name, tensor) pairs, or dicts of "params" and the settings that differ from `defaults`.
    """

    _saves_step = True  # False where PyTorch's state has no count; then only "stepped yet or not" is stored.
    _saves_first_state = False  # True where PyTorch has state for a parameter before its first step.

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        name = type(self).__name__
        if context.scope is not None and context.scope.name == "jit":
            raise RuntimeError(f"{name}: cannot be made inside a compiled function; make it outside")
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(f"{name}: got a {type(params).__name__}; pass model.parameters(), or a list of tensors")
        entries = list(params)
        if not entries:
            raise ValueError(f"{name}: got no parameters; pass model.parameters(), which can be iterated only once")
        self.defaults = {key: checked_setting(name, key, value) for key, value in defaults.items()}
        self.state: dict[Tensor, State] = _States()
        self.param_groups: list[ParamGroup] = WatchedList()
        if not isinstance(entries[0], Mapping):
            entries = [{"params": params if isinstance(params, set) else entries}]
        for entry in entries:
            self.add_param_group(entry)

    def init_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        """The tensors that `update` keeps for this parameter, by name, as they are before the first step."""
        return {}

    def update(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        """Change `parameter` and the tensors of `state` in place. Runs under `no_grad`."""
        raise NotImplementedError(f"{type(self).__name__}: a subclass of Optimizer must define update or step")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure`, if given, runs first, and its result is returned."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        for group in self.param_groups if context.depth else ():
            for gradient in [parameter.grad for parameter in group["params"] if parameter.grad is not None]:
                refuse_lost_derivative("step", gradient, "an update of your own, as in p - rate * g")
        with no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    gradient = parameter.grad
                    if gradient is not None:
                        is_plain = gradient.dtype in (float32, float64)
                        update = self.update if is_plain else self._update_in_real_floats
                        update(parameter, gradient, self.state[parameter], group)
        return loss

    def _update_in_real_floats(self, parameter: Tensor, gradient: Tensor, state: State, group: ParamGroup) -> None:
        """A complex number is updated as two real ones, as in PyTorch, and a half float as float32."""
        dtype = parameter.dtype

        def is_like(value: Any) -> bool:
            return isinstance(value, Tensor) and value.dtype == dtype

        def in_floats(node: Node) -> Node:
            return to_pairs(node) if is_complex(dtype) else cast(node, float32)

        def converted(tensor: Tensor) -> Tensor:
            if (rows := rows_of(tensor)) is None:
                return wrap(in_floats(read(tensor)))
            values = in_floats(rows.values)
            return row_gradient(Rows(rows.indices, values, (rows.shape[0], *values.shape[1:])), context.scope)

        own, value = (
            {name: converted(entry) if is_like(entry) else entry for name, entry in state.items()},
            converted(parameter),
        )
        self.update(value, converted(gradient), own, group)
        for name, entry in own.items():
            if name not in state:
                state[name] = entry
        for tensor, new in [
            (parameter, value),
            *[(entry, own[name]) for name, entry in state.items() if is_like(entry)],
        ]:
            assign(tensor, from_pairs(read(new)) if is_complex(dtype) else cast(read(new), dtype))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients: set them to None, or else to zeros."""
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    @property
    def lr(self) -> Any:
        """The first group's learning rate. Assigning to it sets every group's."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, rate: Any) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Train more parameters, given as a dict of "params" and any settings of their own."""
        name = type(self).__name__
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f'{name}: got {param_group!r:.60} as a group; pass a dict such as {{"params": [...]}}')
        settings = {**param_group, **listed_parameters(name, param_group["params"])}
        settings |= {key: value for key, value in self.defaults.items() if key not in settings}
        parameters = [parameter for group in (*self.param_groups, settings) for parameter in group["params"]]
        if len(set(parameters)) != len(parameters):
            raise ValueError(f"{name}: a parameter is given twice, and would be updated twice; list each once")
        group = ParamGroup(name, settings)
        self.state.update({parameter: self._first_state(parameter, group) for parameter in group["params"]})
        self.param_groups.append(group)

    def _first_state(self, parameter: Tensor, group: Mapping[str, Any]) -> State:
        with eagerly():
            return WatchedDict(self.init_state(parameter, group))

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in PyTorch's layout: "state" by parameter number, and "param_groups"."""
        tensors = [value for own in list(self.state.values()) for value in own.values()]
        return at_one_step([*tensors, *[group.rate for group in self.param_groups]], self._state_dict)

    def _state_dict(self) -> dict[str, Any]:
        state, groups, count = {}, [], 0
        for group in self.param_groups:
            numbers = list(range(count, count + len(group["params"])))
            count += len(numbers)
            groups.append({**{key: group[key] for key in group if key != "params"}, "params": numbers})
            for number, parameter in zip(numbers, group["params"]):
                own = self.state[parameter]
                if own and (self._saves_first_state or float(own.get("step", 1))):
                    state[number] = {key: _snapshot(own[key]) for key in own if key != "step" or self._saves_step}
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take settings and state from a `state_dict`, ours or PyTorch's. One that does not fit changes nothing."""
        function = f"{type(self).__name__}.load_state_dict"
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError(
                f'{function}: got no "state" and "param_groups"; pass what an optimiser\'s state_dict gave'
            )
        found = [len(group["params"]) for group in state_dict["param_groups"]]
        own = [len(group["params"]) for group in self.param_groups]
        if found != own:
            raise ValueError(f"{function}: got groups of {found} parameters, but this optimiser's have {own}")
        settings, states = [], {}
        for group, saved in zip(self.param_groups, state_dict["param_groups"]):
            settings.append(self._read_settings(function, saved))
            for parameter, number in zip(group["params"], saved["params"]):
                first = self._first_state(parameter, {**group, **settings[-1]})
                given = state_dict["state"].get(number, {})
                states[parameter] = self._read_state(f"{function}: state[{number}]", first, given)
        for group, loaded in zip(self.param_groups, settings):
            group.update(loaded)
        for parameter, state in states.items():
            _take_over(self.state[parameter], state)
            for value in self.state[parameter].values():
                if isinstance(value, Tensor) and value.shape and value.device != parameter.device:
                    assign(value, read(value), parameter.device)

    def _read_settings(self, function: str, saved: Mapping[str, Any]) -> dict[str, Any]:
        missing = [key for key in self.defaults if key not in saved and not isinstance(self.defaults[key], bool | None)]
        if missing:
            raise ValueError(f"{function}: a group lacks {missing}; it was saved by another kind of optimiser")
        skipped = ("params", *ENGINE_SETTINGS)
        return {key: checked_setting(function, key, value) for key, value in saved.items() if key not in skipped}

    def _read_state(self, place: str, first: State, given: Mapping[str, Any]) -> State:
        given = {key: value for key, value in given.items() if value is not None}
        if given and not self._saves_step:
            given["step"] = 1
        if given and (missing := [key for key in first if key not in given]):
            raise ValueError(f"{place} lacks {missing}; it was saved by another kind of optimiser")
        state = dict(first)
        for key, value in given.items():
            if isinstance(first.get(key), Tensor):
                node = stop_gradient(unshared(value, node_of(f"{place}[{key!r}]", value, first[key].dtype)))
                if node.shape != first[key].shape:
                    raise ValueError(f"{place}[{key!r}] has shape {node.shape}, but it must have {first[key].shape}")
                state[key] = wrap(node, type(first[key]))
            else:
                state[key] = wrap(stop_gradient(node_of(place, value))) if hasattr(value, "shape") else value
        return state

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            settings = ", ".join(f"{key}={group[key]}" for key in group if key not in ("params", *ENGINE_SETTINGS))
            lines.append(f"  group {number}: {len(group['params'])} parameters, {settings}")
        return "\n".join([*lines, ")"])


def _snapshot(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _take_over(state: State, loaded: State) -> None:
    """The tensors of `state` get new values and are not replaced, which spares compiled steps a new trace."""
    for key, tensor in list(state.items()):
        if not isinstance(tensor, Tensor):
            del state[key]
        else:
            assign(tensor, read(loaded[key]) if key in loaded else zeros(tensor.shape, tensor.dtype))
    for key, value in loaded.items():
        state.setdefault(key, value)


def zero_state(parameter: Tensor, *moments: str) -> State:
    """A step count and the named moments, all zero."""
    described: Node | Tensor = parameter._node or parameter  # It may belong to a trace that has been stepped out of.
    dtype = float32 if is_half(described.dtype) else described.dtype
    return {"step": Scalar(0.0), **{name: wrap(zeros(described.shape, dtype)) for name in moments}}
