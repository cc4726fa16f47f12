"""The services that compiled programs get from this process: threads, signals and a clock."""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Sequence
from typing import Any

from gradkiln.backends.c.codegen.headers import header
from gradkiln.backends.c.cores import physical_cores
from gradkiln.backends.c.toolchain import Toolchain
from gradkiln.backends.executable import NOT_CONTIGUOUS, Caller

_MOST_THREADS = 256
_METH_FASTCALL = 0x80
_NAME = b"compiled"
_PYTHON = ("PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals", "PyErr_Fetch", "PyErr_NormalizeException")
HostFunction = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))

_threads: int | None = None


def _checked(name: str, count: Any) -> int:
    if not str(count).isdecimal() or not 1 <= int(count) <= _MOST_THREADS:
        raise ValueError(f"{name}: got {count!r}; give a whole number of threads from 1 to {_MOST_THREADS}")
    return int(count)


def get_num_threads() -> int:
    """The threads that compiled functions may use: $GRADKILN_THREADS, or one for each physical core that it may use."""
    if _threads is not None:
        return _threads
    if chosen := os.environ.get("GRADKILN_THREADS"):
        return _checked("GRADKILN_THREADS", chosen)
    return min(_MOST_THREADS, physical_cores())


def set_num_threads(count: int) -> None:
    """Set the threads of compiled functions, also of those that are compiled already. Results do not depend on it."""
    global _threads
    _threads = _checked("set_num_threads", operator.index(count))
    _tell_the_pool()


def _tell_the_pool() -> None:
    for library in _loaded:
        ctypes.c_int.in_dll(library, "gk_threads").value = get_num_threads()


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _lend_python(library: ctypes.CDLL, names: Sequence[str]) -> None:
    """Fill in the library's `gk_python` with these functions of the interpreter."""
    addresses: list[Any] = [_address(getattr(ctypes.pythonapi, name)) for name in names]
    (ctypes.c_void_p * len(names)).in_dll(library, "gk_python")[:] = addresses


class _MethodDefinition(ctypes.Structure):
    """`PyMethodDef`, of Python's stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def as_builtin(library: ctypes.CDLL, table: ctypes.Array[Any], slots: Sequence[int], *, unlocks: bool) -> Caller:
    """The library's program on `table`, as a built-in function of the arrays for `slots`.

    It checks neither their number nor their types. If it `unlocks`, other Python threads run meanwhile.
    """
    _lend_python(library, ("PyLong_AsVoidPtr", "PyLong_FromLong", "PyEval_SaveThread", "PyEval_RestoreThread"))
    fields = [ctypes.addressof(table), object.__basicsize__, unlocks, NOT_CONTIGUOUS, *slots]  # `gk_caller` of entry.h.
    caller = (ctypes.c_ssize_t * len(fields))(*fields)
    # As bytes: the function reads it while being freed, and the collector may by then have emptied a ctypes object.
    definition = bytes(_MethodDefinition(_NAME, _address(library.gk_builtin), _METH_FASTCALL, None))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.py_object)
    # In the place of its module, the function holds what it points into.
    kept = definition, library, table, caller
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(definition, ctypes.addressof(caller), kept)


def services_source() -> str:
    return "\n".join(
        ["#define _GNU_SOURCE", "#include <stdint.h>", *map(header, ("runtime", "pool", "adaptive_threading"))]
    )


_loaded: list[ctypes.CDLL] = []


def _services(toolchain: Toolchain) -> ctypes.CDLL:
    """One pool serves the process, whichever compiler built it."""
    if not _loaded:
        # Never unloaded, since its threads never end.
        library = toolchain.build(services_source(), use=lambda path: ctypes.CDLL(str(path)))
        _lend_python(library, _PYTHON)
        _loaded.append(library)
    _tell_the_pool()
    return _loaded[0]


class Runtime(ctypes.Structure):
    """`gk_runtime` of runtime.h."""

    _fields_ = (
        ("parallel", ctypes.c_void_p),
        ("adapt", ctypes.c_void_p),
        ("poll", ctypes.c_void_p),
        ("clock", ctypes.c_void_p),
        ("host", HostFunction),
        ("threads", ctypes.c_int),
        ("error", ctypes.c_void_p * 3),
        ("timings", ctypes.c_int64 * 8),
    )

    def connect(self, toolchain: Toolchain, *, serial: bool = False) -> None:
        library = _services(toolchain)
        self.parallel = _address(library.gk_serial if serial else library.gk_parallel)
        self.adapt, self.poll, self.clock = map(_address, (library.gk_adapt, library.gk_poll, library.gk_clock))

    def take_error(self) -> BaseException:
        """What a signal handler raised during a poll."""
        error = ctypes.cast(self.error[1], ctypes.py_object).value
        for address in filter(None, self.error):
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
        return error
