"""The second cache: from what a trace computes to native code. A trace that is found here costs no compiler."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.backends.executable import Executable, contiguous
from gradkiln.backends.numpy import NumpyExecutable
from gradkiln.backends.selection import make_executable
from gradkiln.core import devices
from gradkiln.core.body import Body
from gradkiln.core.locking import holding
from gradkiln.staging.outline import Outline, Relay
from gradkiln.tensors.alarms import Alarm, ring
from gradkiln.tensors.cell import RankedLock

_KEPT_OUTLINES = 64


class Native:
    """An executable whose slots are the inputs that it needs, the `lifted` constants, and its results."""

    def __init__(self, outline: Outline, updates: Mapping[int, int], device: str, lifted: frozenset[int]) -> None:
        self.lifted, self.values = lifted, outline.values()
        self.relays = [Relay() for _ in outline.callbacks]
        body = outline.generalized(lifted, self.relays)
        self.executable = make_executable(body, updates, device) if body.nodes else NumpyExecutable(body, updates)
        self.turn = RankedLock()
        self.peers: weakref.WeakSet[Executable] | None = None  # Those that share its turn and its arena.
        self.user: Alarm | None = None  # Of the version whose state is in the slots.

    def differences(self, values: list[Hashable]) -> frozenset[int]:
        return frozenset(use for use, pair in enumerate(zip(self.values, values)) if pair[0] != pair[1])


class Use(NamedTuple):
    """How one body runs on native code."""

    native: Native
    slots: dict[int, int]  # For each input of the body that is needed.
    constants: list[np.ndarray]
    callbacks: list[Any]

    def take_over(self, user: Alarm | None) -> None:
        """Fill in what is particular to this body. The caller holds the native code's lock."""
        native, executable = self.native, self.native.executable
        previous, native.user = native.user, user
        ring([previous] if previous is not None else [])
        executable.reserve()
        if native.peers is not None:
            native.peers.add(executable)
            executable.share_arena(native.peers)
        for relay, callback in zip(native.relays, self.callbacks):
            relay.target = callback
        for slot, array in enumerate(self.constants, len(self.slots)):
            executable.point(slot, executable.contiguous(array))

    def let_go(self, user: Alarm, *, keeps_arena: bool) -> None:
        """Free what the slots hold, unless they have passed to another user."""
        native = self.native
        if native.user is user and native.turn.lock.acquire(blocking=False):
            try:
                if native.user is user:
                    native.user = None
                    native.executable.release(keeps_arena=keeps_arena)
                    for relay in native.relays:
                        relay.target = None
            finally:
                native.turn.lock.release()


class Natives:
    """The native code of one compiled function."""

    def __init__(self) -> None:
        self.compile_count = 0
        self._turn, self._peers = RankedLock(), weakref.WeakSet[Executable]()
        self._by_outline: dict[Hashable, list[Native]] = {}  # The one used last comes last.

    def find(self, body: Body, updates: Mapping[int, int], device: str) -> Use:
        """Native code for the body. Constants that differ from those of a like body become run-time inputs."""
        needed = {*body.nodes, *[body.inputs[slot] for slot in updates.values()]}
        slots = {old: new for new, old in enumerate(slot for slot, node in enumerate(body.inputs) if node in needed)}
        pruned = Body([body.inputs[slot] for slot in slots], body.outputs, body.effects)
        pruned.nodes = body.nodes
        updates = {output: slots[slot] for output, slot in updates.items()}
        outline = Outline(pruned)
        key, values = (outline.key, tuple(updates.items()), device), outline.values()
        like = self._by_outline.pop(key, [])
        try:
            native = next((own for own in like if own.differences(values) <= own.lifted), None)
            if native is None:
                lifted = like[-1].lifted | like[-1].differences(values) if like else frozenset()
                like.append(native := Native(outline, updates, device, lifted))
                self.compile_count += bool(body.nodes)
                if not native.executable.calls_host:  # Or else its callback might call another version.
                    native.turn, native.peers = self._turn, self._peers
        finally:
            self._by_outline[key] = like
        if len(self._by_outline) > _KEPT_OUTLINES:
            del self._by_outline[next(iter(self._by_outline))]
        return Use(native, slots, [outline.constants[use].value for use in sorted(native.lifted)], outline.callbacks)

    def function(self, body: Body) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        """A body as a compiled function from arrays to new arrays."""
        use = self.find(body, {}, devices.CPU)
        executable, user = use.native.executable, Alarm()
        call = executable.caller([*use.slots.values(), *range(len(executable.body.inputs), len(executable.arrays))])

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            if use.native.user is not user:
                use.take_over(user)
            results = [np.empty(*type_) for type_ in executable.result_types]
            if status := call(*[contiguous(np.asarray(arrays[slot])) for slot in use.slots], *results):
                executable.raise_failure(status)
            return results

        return lambda arrays: holding(use.native.turn.lock, run, arrays)
