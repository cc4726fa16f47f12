"""Choosing a back end for a body."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gradkiln.backends.executable import Executable, contiguous
from gradkiln.backends.numpy import NumpyExecutable
from gradkiln.core.body import Body


def make_executable(body: Body, updates: Mapping[int, int]) -> Executable:
    return NumpyExecutable(body, updates)


def compile_function(body: Body) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """A body as a compiled function from arrays to new arrays."""
    import threading

    executable = make_executable(body, {})
    lock = threading.Lock()

    def function(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = [np.empty(*type_) for type_ in executable.result_types]
        with lock:
            for slot, array in enumerate([*map(contiguous, map(np.asarray, arrays)), *results]):
                executable.point(slot, array)
            if status := executable.call():
                executable.raise_failure(status)
        return results

    return function
