"""The first cache: from a call's arguments and guards to a trace."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from gradkiln.backends.executable import Executable
from gradkiln.core.body import Body
from gradkiln.core.collector import collector_paused
from gradkiln.core.context import context, describe_source
from gradkiln.core.locking import holding
from gradkiln.staging.arguments import Arguments, flatten, is_opaque
from gradkiln.staging.binding import MISS, Binding
from gradkiln.staging.branches import MOST_PATHS, too_many_paths
from gradkiln.staging.guests import bridge
from gradkiln.staging.habits import Habits
from gradkiln.staging.natives import Natives
from gradkiln.staging.notices import Notices
from gradkiln.staging.outline import Outline
from gradkiln.staging.plan import Plan, write_plan
from gradkiln.staging.python.namespace import Namespace
from gradkiln.staging.sizing import History, Request
from gradkiln.staging.trace import Trace
from gradkiln.staging.tracing import trace_call, trace_for_one_call, trace_with_sizes
from gradkiln.tensors.stateful import Stateful

_KEPT_VERSIONS = 64
_ATTEMPTS = 100
"""One is enough, unless another thread changes what the function reads."""


class Summary(NamedTuple):
    """What can be asked about a version. It keeps no state alive."""

    body: Body
    executable: Executable
    example: Callable[[], tuple[Any, dict[str, Any]]]


class Version(NamedTuple):
    plan: Plan
    binding: Binding
    summary: Summary
    token: object


def _serves_nothing(positional: Any, keywords: Any, other: Any) -> Any:
    return MISS


def _drop(versions: weakref.ref[Versions], token: object, _: Any) -> None:
    if (owner := versions()) is not None:
        owner.keep([version for version in owner.kept if version.token is not token])


class Versions:
    """`first` is the plan that was used last. A call that it does not serve goes to `dispatch`."""

    def __init__(self, function: Callable[..., Any], check: bool, request: Request | None) -> None:
        self.function, self.check, self.request = function, check, request
        self.first: Plan = _serves_nothing
        self.kept: list[Version] = []
        self.latest: Summary | None = None
        self.trace_count = 0
        self.natives, self._derived = Natives(), Natives()
        self._habits = Habits()
        self._sizing = request.copy() if request else Request({}, {}) if check else History()
        self._notices = Notices(getattr(function, "__name__", "the function"), has_request=request is not None)
        self._locks: dict[int, threading.RLock] = {}  # By process: a fork may inherit one that is held.

    def keep(self, versions: list[Version]) -> None:
        self.first = versions[0].plan if versions and not self.check else _serves_nothing
        self.kept = versions

    def _promote(self, version: Version) -> None:
        self.latest = version.summary
        if version.binding.is_reusable:
            self.keep([version, *[other for other in self.kept if other is not version][: _KEPT_VERSIONS - 1]])

    def dispatch(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # Inside another trace the function is simply part of it. A transform passes a new copy of a module each time.
        if context.scope is not None or context.inlining or (context.depth and _has_modules(positional, keywords)):
            return self.function(*positional, **keywords)
        if (torch := bridge()) is not None and torch.is_being_transformed():
            return self.function(*positional, **keywords)
        refuted: list[Version] = []  # Those whose branches this call's values do not take.
        is_borderline = False
        for _ in range(_ATTEMPTS):
            for version in () if self.check or refuted else self.kept[1:]:
                if (result := version.plan(positional, keywords, None)) is not MISS:
                    self._notices.traces_in_a_row = 0
                    self._promote(version)
                    return result
            version, trace, values = self._locked(self._find, positional, keywords, refuted, is_borderline)
            result = version.plan(positional, keywords, None) if trace is None else _run_first(version, trace, values)
            if result is not MISS:
                return result
            if version.binding.branches_at:
                refuted.append(version)
                is_borderline = trace is not None
        raise RuntimeError("jit: another thread changes what the function reads, every time; pass that as an argument")

    def _locked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with collector_paused():
            return holding(self._locks.setdefault(os.getpid(), threading.RLock()), function, *arguments)

    def describe(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Version, Any]:
        """The version for these arguments and the values of its inputs, without running it or any effect."""
        version, trace, values = self._locked(self._find, positional, keywords, [], False)
        if trace is not None:
            trace.watcher.undo()
        return version, values

    def _find(
        self, positional: tuple[Any, ...], keywords: dict[str, Any], refuted: list[Version], is_borderline: bool
    ) -> tuple[Version, Trace | None, Any]:
        """A version that serves the call, its trace if it is new, and the values of its inputs.

        A call `is_borderline` if compiled code and its own trace, which round differently, disagree about a branch.
        """
        known = None
        for version in self.kept:  # Another thread may just have made it.
            if any(version is own for own in refuted):
                continue
            if (values := version.plan(positional, keywords, version.binding.serves)) is not MISS:
                known = version
                self._promote(version)
                if not self.check or version.binding.branches_at:
                    return version, None, values
                break
        if len(refuted) >= MOST_PATHS and not is_borderline:
            raise too_many_paths([version.binding.branches_at for version in refuted])
        self._habits.reconsider()
        arguments = Arguments(positional, keywords, is_opaque, real=self._habits.real)
        if is_borderline:
            reason = "branches on a value that rounding can tip", "leave a margin in that test"
            trace = trace_for_one_call(self.function, arguments, self._habits, *reason)
        else:
            trace = self._trace(arguments)
        self.trace_count += 1
        self._habits.had_effects = bool(trace.effects)
        try:
            if known is not None and trace.is_reusable:
                _compare(known.summary.body, trace.body)
            version = known if known is not None and trace.is_reusable else self._make(trace)
            if known is None:
                self._notices.after(trace, self.natives.compile_count, was_reused=self._was_reused())
        except BaseException as error:
            trace.watcher.undo()
            if not isinstance(error, MemoryError) or trace.sizes is None:
                raise
            self._sizing.fix(trace.sizes, trace.sizes.bounds)
            self._notices.of_fixed_sizes("there is no memory for larger sizes")
            return self._find(positional, keywords, refuted, is_borderline)
        self._promote(version)
        return version, trace, [*trace.arguments.nodes, *[lifted.value for lifted in trace.lifted]]

    def _trace(self, arguments: Arguments) -> Trace:
        """With as many run-time sizes as the function allows."""
        may_vary, reason = not self._habits.had_effects, ""
        while (sizes := self._sizing.sizes_for(self.function, arguments)) is not None and may_vary:
            found = trace_with_sizes(self.function, arguments, self._habits, sizes)
            if (place := sizes.example.needed_at) is not None:
                self._sizing.fix(sizes, sizes.example.needed)
                self._notices.of_fixed_sizes(f"Python takes a size as a number at {describe_source(place)}")
            elif isinstance(found, Trace):
                return found
            else:
                reason = found
                break
        trace = trace_call(self.function, arguments, self._habits)
        if reason and sizes is not None:  # Only now is it clear that the call itself was right.
            self._sizing.fix(sizes, sizes.bounds)
            self._notices.of_fixed_sizes(reason)
        return trace

    def _was_reused(self) -> bool:
        return bool(self.kept) and self.kept[0].binding.runs > 1

    def _make(self, trace: Trace) -> Version:
        token = object()
        names = Namespace(functools.partial(_drop, weakref.ref(self), token))
        names.keep(self.function)
        binding = Binding(trace, self.natives, self._derived, names)
        summary = Summary(
            trace.body, binding.executable, trace.arguments.blank(functools.partial(names.hold, is_remade=True))
        )
        plan = write_plan(trace, binding, names) if trace.is_reusable else _serves_nothing
        return Version(plan, binding, summary, token)


def _has_modules(positional: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    return any(isinstance(leaf, Stateful) for leaf in flatten((positional, keywords))[0])


def _run_first(version: Version, trace: Trace, values: list[Any]) -> Any:
    """A call that fails leaves Python's state as it was too."""
    try:
        result = version.binding.run(trace.arguments.leaves, trace.arguments.containers, values, True)
    except Exception as error:
        trace.watcher.undo(error)
        raise
    if result is MISS:
        trace.watcher.undo()
    return result


def _compare(old: Body, new: Body) -> None:
    first, second = Outline(old), Outline(new)
    if first.computes_as(second):
        return
    differing = {
        node for node, *values in zip(second.constants, first.values(), second.values()) if len(set(values)) > 1
    }
    source = next((node.source for node in new.steps if not differing.isdisjoint(node.inputs)), None)
    raise RuntimeError(
        f"jit: a value used {'in the function' if source is None else 'at ' + describe_source(source)} has changed "
        "where no guard can see it, as inside a C extension; pass it as an argument"
    )
