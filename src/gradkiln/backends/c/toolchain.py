"""Finding a C compiler, and building libraries with it."""

from __future__ import annotations

import _ctypes
import contextlib
import copy
import ctypes
import errno
import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradkiln.backends.c import cache, processes
from gradkiln.compiler.target import Target

_WINDOWS = sys.platform == "win32"
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_COMMON = [
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-DGK_FLAGS_GIVEN",
    # The newest compilers refuse these three, so all do.
    "-Werror=implicit-function-declaration",
    "-Werror=incompatible-pointer-types",
    "-Werror=int-conversion",
]
# Kernels gain nothing from most of GCC's -O2 or from two passes of -O1, and with them it takes far longer.
# The last three passes would turn selections into branches, and so stop loops from vectorising.
_GCC = [
    "-pipe",
    "-O1",
    "-fno-tree-bit-ccp",
    "-fno-tree-dominator-opts",
    "-fexpensive-optimizations",
    "-fpeel-loops",
    "--param=max-completely-peel-times=8",
    "-fvect-cost-model=dynamic",
    "-fno-thread-jumps",
    "-fno-tree-pre",
    "-fno-tree-sink",
]
_WHOLE_VECTORS = ["-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"]
"""For some processors GCC halves each access that it cannot prove aligned. Nearly all of ours are."""
_NARROWER = "-mprefer-vector-width=256"
"""A few 512-bit instructions lower some processors' clock for all that follows."""
_UNTUNED = "-mtune=generic"
"""Tuned for one processor, GCC spills floats to integer registers in the middle of a chain of operations."""


class CompilerError(RuntimeError):
    """The C compiler failed, or did not finish."""


def _time_limit() -> float:
    chosen = os.environ.get("GRADKILN_COMPILE_TIMEOUT") or "600"
    with contextlib.suppress(ValueError):
        if float(chosen) > 0:
            return float(chosen)
    raise ValueError(f"GRADKILN_COMPILE_TIMEOUT: got {chosen!r}; give a positive number of seconds")


def _unload(handle: int) -> None:
    getattr(_ctypes, "FreeLibrary" if _WINDOWS else "dlclose")(handle)


def _processor() -> str:
    """Tells apart the processors that may share a home folder."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo", encoding="utf-8") as lines:
        return next(line for line in lines if line.startswith(("flags", "Features")))
    return f"{platform.machine()} {platform.node()}"


class Toolchain:
    def __init__(self, command: list[str], extra: list[str]) -> None:
        self.command = command
        native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
        chosen = any(flag.startswith(("-march=", "-mcpu=")) for flag in command + extra)
        flags = _COMMON + ([] if chosen else [native])
        flags += ["-DGK_UNINSTRUMENTED"] * all(flag.startswith(("-m", "-O")) for flag in command[1:] + extra)
        status = os.stat(command[0])
        self._identity = cache.digest(*command, *flags, *extra, str((status.st_size, status.st_mtime_ns)), _processor())

        def probe(path: Path) -> None:
            path.with_name("empty.c").write_text("")
            path.write_text(self._run([*flags, *extra, "-dM", "-E", "empty.c"], path.parent), encoding="utf-8")

        defined = cache.fetch(f"{self._identity}.macros", probe, lambda path: path.read_text("utf-8"))
        macros = set(defined.split())
        self.version = defined.partition('__VERSION__ "')[2].partition('"')[0]
        self.vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
        self.registers = 32 if macros & {"__AVX512F__", "__aarch64__"} else 16
        flags += [f"-mprefer-vector-width={8 * self.vector_bytes}"] if "__AVX__" in macros else []
        for_scalars = [_NARROWER] * ("__AVX512F__" in macros)
        if "__clang__" not in macros:
            flags += _GCC + _WHOLE_VECTORS * ("__AVX__" in macros)
            for_scalars += [_UNTUNED] * ("__AVX__" in macros)
        self.flags, self._scalar_flags = flags + extra, flags + for_scalars + extra

    def for_scalars(self) -> Toolchain:
        """The same compiler, set for a program that has little use for vectors."""
        twin = copy.copy(self)
        twin.flags = self._scalar_flags
        return twin

    def target(self, threads: int) -> Target:
        return Target(self.vector_bytes, self.registers, threads)

    def _run(self, arguments: list[str], place: Path) -> str:
        name, limit = shlex.join(self.command), _time_limit()
        # Its own temporary files go with `place`, and its messages are in the language that is searched below.
        variables = {"TMPDIR": str(place), "ZIG_LOCAL_CACHE_DIR": str(place), "LC_ALL": "C"}
        try:
            status, output, errors = processes.run(self.command + arguments, place, variables, limit)
        except TimeoutError:
            raise CompilerError(
                f"jit: {name} did not finish in {limit:g} s; use gk.scan for long loops, "
                "or raise GRADKILN_COMPILE_TIMEOUT"
            ) from None
        except OSError as error:
            raise CompilerError(f"jit: {name} cannot be run ({error}); set CC to a working gcc or clang") from None
        if status and any(text in errors for text in ("No space left", "NoSpaceLeft", "quota exceeded", "DiskQuota")):
            raise OSError(errno.ENOSPC, f"jit: no space left to compile in {place}; free some, or set GRADKILN_CACHE")
        if status and re.search(r"^unit\d+\.c:\d+:\d+: error", errors, re.MULTILINE):
            raise CompilerError(
                f"jit: {name} refused the generated C. If the function uses gk.define_elementwise, correct that C "
                f"expression, which may call only <math.h>; otherwise check CC and GRADKILN_CFLAGS. It said:\n"
                f"{errors[:3000]}"
            )
        if status or ("-o" in arguments and not (place / arguments[arguments.index("-o") + 1]).is_file()):
            raise CompilerError(
                f"jit: {name} failed (status {status}); set CC to a working gcc or clang, and check GRADKILN_CFLAGS. "
                f"It said:\n{errors[:3000]}"
            )
        return output

    def build(self, *sources: str, use: Callable[[Path], Any] = Path) -> Any:
        """`use(path)` of the shared library made of these C files, from the cache if it is there."""

        def make(path: Path) -> None:
            flags, libraries = (self.flags, []) if _WINDOWS else ([*self.flags, "-fPIC", "-pthread"], ["-lm"])
            files = [f"unit{number}.c" for number in range(len(sources))]
            for name, source in zip(files, sources):
                path.with_name(name).write_text(source, encoding="utf-8")
            if len(files) > 1:
                processes.side_by_side(
                    *[
                        functools.partial(self._run, [*flags, "-c", name, "-o", f"{name}.o"], path.parent)
                        for name in files
                    ]
                )
                files = [f"{name}.o" for name in files]
            self._run([*flags, "-shared", "-o", path.name, *files, *libraries], path.parent)

        return cache.fetch(cache.digest(self._identity, *self.flags, *sources) + _SUFFIX, make, use)

    def load(self, *sources: str) -> ctypes.CDLL:
        """The library, which stays loaded for as long as it or one of its functions is referred to."""
        library = self.build(*sources, use=lambda path: ctypes.CDLL(str(path)))
        # A process can map only so many files.
        weakref.finalize(library, _unload, library._handle).atexit = False
        return library


def find_toolchain() -> Toolchain | None:
    """$CC, else the system's compiler, else the ziglang package's. $GRADKILN_CFLAGS adds flags."""
    return _find(*(os.environ.get(name, "") for name in ("CC", "GRADKILN_CFLAGS", "PATH")))


def _words(variable: str, text: str) -> list[str]:
    try:
        words = shlex.split(text, posix=not _WINDOWS)
    except ValueError as error:
        raise ValueError(f"{variable}: got {text!r} ({error}); quote it as in a shell") from None
    return [word.strip('"') for word in words] if _WINDOWS else words


@functools.cache
def _find(named: str, flags: str, path: str) -> Toolchain | None:
    extra = _words("GRADKILN_CFLAGS", flags)
    if named.strip():
        program, *arguments = [named] if os.path.isfile(named) else _words("CC", named)
        if (found := shutil.which(program)) is None:
            raise CompilerError(f"jit: CC is {named!r}, which is not a program; correct it, or unset it")
        return Toolchain([os.path.abspath(found), *arguments], extra)
    if system := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return Toolchain([os.path.abspath(system)], extra)
    package = importlib.util.find_spec("ziglang")
    zig = package and package.origin and shutil.which("zig", path=os.path.dirname(package.origin))
    return Toolchain([zig, "cc"], extra) if zig else None
