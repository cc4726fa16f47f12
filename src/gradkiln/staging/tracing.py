"""Tracing a function, as often as it takes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from gradkiln.core import devices
from gradkiln.core.context import describe_source
from gradkiln.core.dim import UndecidableError
from gradkiln.staging.aliasing import Writes
from gradkiln.staging.arguments import Arguments
from gradkiln.staging.branches import GoesOn, make_an_error
from gradkiln.staging.habits import Habits, Unrepeatable
from gradkiln.staging.outline import Outline
from gradkiln.staging.sizes import Sizes
from gradkiln.staging.trace import Trace
from gradkiln.staging.tracer import Tracer
from gradkiln.tensors.tensor import Tensor


def trace_for_a_file(
    caller: str, function: Callable[..., Any], arguments: Arguments, changing: Iterable[Tensor] = ()
) -> Trace:
    """Trace a function that must do nothing but compute, apart from set-up that changes no result.

    Views of the `changing` tensors are computed from those.
    """
    first = trace_call(function, arguments, None, changing)
    if not first.effects:
        return first
    effect = first.effects[0]
    if all(own.is_reversible for own in first.effects) and not first.escapes:
        try:
            second = trace_call(function, arguments, None, changing)
        except BaseException:
            first.watcher.undo()
            raise
        if not second.effects and Outline(first.body).computes_as(Outline(second.body)):
            return second
        second.watcher.undo()
    first.watcher.undo()
    raise ValueError(
        f"{caller}: the function {effect.action} at {describe_source(effect.source)}, which only Python can do; "
        f"{effect.remedy}. If that is set-up, call the function once first"
    )


def trace_call(
    function: Callable[..., Any],
    arguments: Arguments,
    habits: Habits | None,
    known: Iterable[Tensor] = (),
    sizes: Sizes | None = None,
) -> Trace:
    """Trace `function`, changing no tensor. What it does to Python's state stays, until the watcher undoes it."""
    pinned: dict[int, Any] = {id(tensor): tensor for tensor in known}
    while True:
        tracer = Tracer(arguments, habits, frozenset(own for own in pinned.values() if isinstance(own, Tensor)), sizes)
        try:
            trace = tracer.run(function)
        except Unrepeatable as error:
            assert habits is not None
            return trace_for_one_call(function, arguments, habits, *error.args)
        except TypeError:
            if (
                habits is None
                or habits.needs_real_values
                or not (tracer.watcher.has_stand_ins and tracer.is_reversible)
            ):
                raise
            trace = None
        if trace is None:
            return _with_real_values(function, arguments, habits)
        tensors = [state.tensor for state in trace.state]
        found = [*Writes(trace).aliased(tensors, arguments.leaves), *tracer.misrepresented]
        shared = {id(own): own for own in found if id(own) not in pinned}
        # Python has seen the memory of these arrays, so from now on it gets the caller's own.
        needed = tracer.pinned_arrays if habits is not None else set()
        if habits is not None and isinstance(habits.real, set):
            habits.real |= needed
        if not shared and not (needed and tracer.is_reversible):
            for number, guard in enumerate(trace.guards if habits is None and tracer.is_reversible else ()):
                make_an_error(guard, _error_of(Tracer(arguments, None, tracer.pinned, sizes, number), function))
            return trace
        trace.watcher.undo()
        if not tracer.is_reversible:
            raise RuntimeError(
                "jit: the function changes something that it also reaches in another way, and it "
                f"{trace.effects[-1].action}; reach that in one way only, or move the other part outside"
            )
        # What is written, and reached in two ways, must be the same object in both. Each is pinned once.
        pinned = pinned | shared
        arguments = arguments.anew(pinned, () if habits is None else habits.real)


def _error_of(tracer: Tracer, function: Callable[..., Any]) -> Exception | None:
    """What the function itself raises."""
    try:
        tracer.run(function).watcher.undo()
    except GoesOn:
        return None
    except Exception as error:
        return None if tracer.was_refused else error
    return None


def trace_for_one_call(
    function: Callable[..., Any], arguments: Arguments, habits: Habits, action: str, remedy: str
) -> Trace:
    habits.sure_effect = action, remedy
    try:
        return trace_call(function, arguments, habits)
    finally:
        habits.sure_effect = None


def trace_with_sizes(function: Callable[..., Any], arguments: Arguments, habits: Habits, sizes: Sizes) -> Trace | str:
    """A trace in which the sizes vary. Or else, with nothing changed, the reason; none if only these sizes are odd."""
    tracer = Tracer(arguments, habits, frozenset(), sizes)
    try:
        if devices.in_use:
            raise UndecidableError("it may run on a GPU")
        trace = tracer.run(function)
        tensors = [state.tensor for state in trace.state]
        if Writes(trace).aliased(tensors, arguments.leaves) or tracer.misrepresented or tracer.inputs.pinned_slots():
            raise UndecidableError("it needs an argument itself, and not only its values")
        trace.padded = sizes.padded(trace.body)
    except Exception as error:
        tracer.watcher.undo()
        return "" if tracer.watcher.effects else str(error)
    return "" if trace.padded is None else trace


def _with_real_values(function: Callable[..., Any], arguments: Arguments, habits: Any) -> Trace:
    """Code written in C may refuse a stand-in. If it was not that, this raises what eager code would."""
    before = habits.real
    habits.needs_real_values, habits.real = True, range(sys.maxsize)
    try:
        return trace_call(function, arguments.anew((), habits.real), habits)
    except BaseException:
        habits.needs_real_values, habits.real = False, before
        raise
