"""Choosing a back end for a body."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.backends.executable import Executable, contiguous
from gradkiln.backends.numpy import NumpyExecutable
from gradkiln.core import devices
from gradkiln.core.body import Body
from gradkiln.core.context import warn
from gradkiln.core.locking import holding


def _evaluate_on_gpu(*operation: Any) -> Any:
    from gradkiln.backends.cuda.eager import evaluate

    return evaluate(*operation)


devices.evaluate = _evaluate_on_gpu


def make_executable(body: Body, updates: Mapping[int, int], device: str = devices.CPU) -> Executable:
    if device == devices.CUDA:
        from gradkiln.backends.cuda.executable import CudaExecutable

        return CudaExecutable(body, updates)
    # The compiler is imported here, so that programs which never compile do not wait for it.
    from gradkiln.backends.c.executable import NativeExecutable
    from gradkiln.backends.c.toolchain import find_toolchain

    toolchain = find_toolchain()
    if toolchain is not None:
        return NativeExecutable(body, updates, toolchain)
    _warn_once()
    return NumpyExecutable(body, updates)


@functools.cache
def _warn_once() -> None:
    warn(
        "jit: no C compiler was found, so compiled functions run on NumPy, which is far slower. Install gcc or clang, "
        "or run: pip install ziglang",
        RuntimeWarning,
    )


def compile_function(body: Body, lock: threading.RLock) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """A body as a compiled function from arrays to new arrays. Its calls take turns on `lock`."""
    executable = make_executable(body, {})
    call = executable.caller(range(len(executable.arrays)))

    def function(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = [np.empty(*type_) for type_ in executable.result_types]
        if status := call(*map(contiguous, map(np.asarray, arrays)), *results):
            executable.raise_failure(status)
        return results

    return lambda arrays: holding(lock, function, arrays)
