"""The one native library of eager kernels for each type. It takes sizes at run time, so no shape compiles anything."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.dtypes import DType

_HEADERS = ("common", "activations", "normalization", "sampling", "convolution")
_TASKS_PER_THREAD = 8
"""Enough for a thread that is ahead to take work from one that is behind."""
_SHARED_ELEMENTS = 1 << 19
"""A pass over fewer stays on one thread. It is brief, and our workers would then spin on the cores that BLAS needs."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _LARGEST_HEAP_BLOCK = 256 << 20, 32 << 20
_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)


class Library:
    """The kernels of backends/c/include/eager/, on the threads of compiled code."""

    def __init__(self, toolchain: Any, dtype: DType) -> None:
        from gradkiln.backends.c.codegen.headers import definitions_for, header
        from gradkiln.backends.c.codegen.syntax import TYPES, suffix
        from gradkiln.backends.c.processes import side_by_side
        from gradkiln.backends.c.runtime import Runtime, get_num_threads

        code = "\n".join(header(f"eager/{name}") for name in _HEADERS).replace("TYPE", suffix(dtype))
        settings = (
            f"#define GK_VECTOR_BYTES {toolchain.vector_bytes}\n#define GK_REGISTERS {toolchain.registers}\n"
            f"typedef {TYPES[dtype]} real;"
        )
        source = "\n".join([header("prelude"), settings, header("vectors"), definitions_for(code), code])
        runtime = Runtime()
        self._library = side_by_side(lambda: toolchain.load(source), lambda: runtime.connect(toolchain))
        self._parallel = ctypes.cast(runtime.parallel or 0, _Parallel)
        self.threads = get_num_threads
        _keep_freed_memory()

    def run(self, kernel: str, items: int, frame: Sequence[Any], threads: int = 0) -> None:
        """Compute every item. `frame` has the fields of the kernel's struct: arrays without gaps, numbers or None.

        By default the size of the first array decides the number of threads.
        """
        threads = threads or (self.threads() if frame[0].size >= _SHARED_ELEMENTS else 1)
        tasks = min(items, threads * _TASKS_PER_THREAD)
        fields = [own.ctypes.data if isinstance(own, np.ndarray) else own or 0 for own in frame]
        address = ctypes.c_ssize_t.from_buffer(getattr(self._library, kernel)).value
        job = (ctypes.c_ssize_t * (3 + len(fields)))(address, items, tasks, *fields)
        self._parallel(self._library.run_task, job, tasks, threads)


def _keep_freed_memory() -> None:
    """glibc gives a step's memory back to the system, and the next spends a third of its time on page faults."""
    is_chosen = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("TRIM", "MMAP")
    )
    if platform.libc_ver()[0] == "glibc" and not is_chosen:
        mallopt = ctypes.CDLL(None).mallopt
        # Setting either limit stops glibc from raising the other by itself (see mallopt(3)).
        if mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK):
            mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


@functools.cache
def library_for(dtype: DType) -> Library | None:
    """None without a C compiler that works. The answer stands for the whole process, so no run changes kernels."""
    # The compiler is imported here, so that programs with only small tensors do not wait for it.
    from gradkiln.backends.c import toolchain

    try:
        found = toolchain.find_toolchain()
        return None if found is None else Library(found, dtype)
    except (toolchain.CompilerError, OSError, ValueError):  # Eager code needs no compiler. `jit` says what is wrong.
        return None
