"""A body compiled to native code."""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.backends.c.builds import build_of, kept_build, source_of
from gradkiln.backends.c.codegen.render import HOST_FAILED, INTERRUPTED, Places, host_calls
from gradkiln.backends.c.cores import usable_cores
from gradkiln.backends.c.processes import side_by_side
from gradkiln.backends.c.runtime import HostFunction, Runtime, as_builtin, get_num_threads
from gradkiln.backends.c.toolchain import Toolchain
from gradkiln.backends.executable import Caller, Executable, raise_check_failure
from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.pipeline import compile_body
from gradkiln.core.body import Body
from gradkiln.core.memory import allocate
from gradkiln.core.node import Type, quietly


@functools.lru_cache(maxsize=256)
def _array_at(address: int | None, shape: Any, dtype: Any) -> np.ndarray:
    """A view that owns nothing, and so serves again whenever native code gives the same address."""
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address or 0) if size else None)


class NativeExecutable(Executable):
    def __init__(
        self, body: Body, updates: Mapping[int, int], toolchain: Toolchain, timed: Program | None = None
    ) -> None:
        """With `timed`, that program is run on one thread and adds each statement's nanoseconds to `times`."""
        super().__init__(body, updates)
        self.toolchain, self._target = toolchain, toolchain.target(get_num_threads())
        if timed is not None:
            self.program = timed
        kept = None if timed else kept_build(body, updates, self._target, lambda: self.program)
        self._build = build = kept or build_of(self.program, timed=timed is not None)
        self.layout = layout = Places(len(self.arrays) + len(build.constants))
        self.table = (ctypes.c_void_p * layout.size)()
        # Memory that no thread touches costs nothing.
        self.runtime = Runtime(threads=max(self._target.threads, usable_cores()) if self._target.threads > 1 else 1)
        self.arena: np.ndarray | None = None
        self.reserve()

        self.failure = np.zeros(1 + len(build.failures), np.int64)
        self._error: BaseException | None = None
        self._host_calls = [] if kept else host_calls(self.program)
        if self._host_calls:
            self.calls_host = True
            self.runtime.host = HostFunction(functools.partial(NativeExecutable._call_host, weakref.proxy(self)))
        for place, array in enumerate(build.constants, len(self.arrays)):
            self.table[place] = array.ctypes.data
        self.table[layout.failure] = self.failure.ctypes.data
        self.table[layout.runtime] = ctypes.addressof(self.runtime)
        load = functools.partial((toolchain.for_scalars() if build.is_scalar else toolchain).load, *build.units)
        connect = functools.partial(self.runtime.connect, toolchain, serial=timed is not None)
        self.library = side_by_side(load, connect) if build.needs_runtime else load()
        self._build = build._replace(units=[])
        self.call = self.caller(())

    @functools.cached_property
    def program(self) -> Program:
        return compile_body(self.body, self.updates, self._target)

    @functools.cached_property
    def source(self) -> str:
        return source_of(self.program)

    def reserve(self) -> None:
        if self.arena is not None:
            return
        size = self._build.shared_bytes + self._build.private_bytes * self.runtime.threads
        try:
            self.arena = allocate((size,), np.dtype(np.uint8))
        except (MemoryError, ValueError):
            raise MemoryError(
                f"jit: the function needs {size / 2**30:.1f} GiB for its temporaries, which is not "
                "available; use a smaller batch, or gk.checkpoint"
            ) from None
        self.table[self.layout.arena] = self.arena.ctypes.data

    def share_arena(self, peers: Iterable[Executable]) -> None:
        holders = [own for own in peers if isinstance(own, NativeExecutable) and own.arena is not None]
        largest = max((own.arena for own in holders if own.arena is not None), key=len)
        for own in holders:
            own.arena, own.table[own.layout.arena] = largest, largest.ctypes.data

    def release(self, *, keeps_arena: bool) -> None:
        super().release(keeps_arena=keeps_arena)
        self.arena = self.arena if keeps_arena else None

    def caller(self, slots: Sequence[int]) -> Caller:
        return as_builtin(self.library, self.table, slots, unlocks=not self._build.is_brief)

    def point(self, slot: int, array: np.ndarray) -> None:
        super().point(slot, array)
        self.table[slot] = array.ctypes.data

    def _call_host(self, number: int, addresses: Any) -> int:
        try:
            self.is_running = True
            node = self._host_calls[number].node
            inputs = [_array_at(addresses[place], *operand.type).copy() for place, operand in enumerate(node.inputs)]
            values = quietly().run(node.primitive.evaluate, *inputs, **node.params)
            types: list[Type] = list(node.shape) if node.primitive.many else [node.type]
            for place, (type_, value) in enumerate(
                zip(types, values if node.primitive.many else [values], strict=True), len(inputs)
            ):
                _array_at(addresses[place], *type_)[...] = value
        except BaseException as error:  # It cannot pass through C, so the call ends and raises it.
            self._error = error
            return 1
        finally:
            self.is_running = False
        return 0

    def raise_failure(self, status: int) -> None:
        if status == INTERRUPTED:
            self.failure[0] = 0
            raise self.runtime.take_error()
        if status == HOST_FAILED:
            error, self._error = self._error, None
            raise error or KeyboardInterrupt
        node, value = self._build.failures[status - 1], int(self.failure[status])
        self.failure[0] = 0
        raise_check_failure(node, value)
