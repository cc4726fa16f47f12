"""What a model keeps from call to call. Each write to a variable becomes a tensor of its own."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from gradkiln.formats.ports import UnsupportedError
from gradkiln.formats.tflite.file import RECURRENT, Model, Step, require
from gradkiln.formats.tflite.table import operator

operator("ASSIGN_VARIABLE CALL_ONCE VAR_HANDLE")(lambda call: [])
operator("READ_VARIABLE")(lambda call: call.node())


class Variable(NamedTuple):
    """The slots that hold it as a call begins and as it ends, and its value before the first call."""

    first: int
    last: int
    start: np.ndarray


def _handles(model: Model) -> dict[int, Any]:
    return {
        step.outputs[0]: (step.options.get("container") or b"", step.options.get("shared_name") or b"")
        for step in model.steps
        if step.kind == "VAR_HANDLE"
    }


def _named(step: Step, handles: dict[int, Any]) -> Any:
    count = 1 + (step.kind == "ASSIGN_VARIABLE")
    require(len(step.inputs) == count and step.inputs[0] in handles, f"a {step.kind} has no variable")
    require(-1 not in step.inputs, f"a {step.kind} has no value")
    return handles[step.inputs[0]]


def _starts(setup: Model | None) -> dict[Any, np.ndarray]:
    """What the graph that runs once gives each variable."""
    if setup is None:
        return {}
    handles, starts = _handles(setup), {}
    for step in setup.steps:
        if step.kind != "VAR_HANDLE":
            name = _named(step, handles) if step.kind == "ASSIGN_VARIABLE" else None
            if name is None or (value := setup.slots[step.inputs[1]].value) is None:
                raise UnsupportedError("the first values of its variables are computed; only constants are supported")
            starts[name] = value
    return starts


def without_writes(model: Model) -> tuple[Model, list[Variable]]:
    """A variable is a resource, known by its name, or a tensor that a recurrent operator changes in place."""
    slots, handles, starts = dict(model.slots), _handles(model), _starts(model.setup)
    unused, steps = itertools.count(-2, -1), []

    def slot_like(index: int, **changes: Any) -> int:
        slots[new := next(unused)] = slots[index]._replace(value=None, **changes)
        return new

    firsts: dict[Any, int] = {}
    for index, slot in model.slots.items():
        if slot.is_variable:
            firsts[index], starts[index] = slot_like(index), np.broadcast_to(slot.zero, slot.shape)
    lasts = dict(firsts)
    for step in model.steps:
        inputs, outputs = tuple(lasts.get(index, index) for index in step.inputs), step.outputs
        if step.kind == "READ_VARIABLE":
            if (name := _named(step, handles)) not in lasts:
                require(name in starts, "it reads a variable that has no value")
                firsts[name] = lasts[name] = slot_like(outputs[0], name=name[1].decode() or "variable")
            inputs = (lasts[name],)
        elif step.kind == "ASSIGN_VARIABLE":
            lasts[_named(step, handles)] = inputs[1]
        elif step.kind in RECURRENT:
            written = [index for index in step.inputs if index in firsts]
            lasts |= {index: slot_like(index) for index in written}
            outputs = (*outputs, *map(lasts.__getitem__, written))
        is_done = step.kind in ("ASSIGN_VARIABLE", "VAR_HANDLE")
        steps.append(Step(step.kind, (), (), {}) if is_done else step._replace(inputs=inputs, outputs=outputs))
    variables = [Variable(first, lasts[name], starts[name]) for name, first in firsts.items()]
    for first, last, start in variables:
        types = {(own.shape, own.dtype) for own in (slots[first], slots[last], start)}
        require(len(types) == 1, f"the variable {slots[first].name!r:.80} changes its shape or type")
    return model._replace(slots=slots, steps=steps), variables
