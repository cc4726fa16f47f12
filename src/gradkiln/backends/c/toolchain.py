"""Finding a C compiler, and building libraries with it."""

from __future__ import annotations

import ctypes
import errno
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gradkiln.backends.c import cache
from gradkiln.compiler.target import Target

_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_COMMON = [
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-DGK_FLAGS_GIVEN",
]
# Passes that only take time on kernels, or that turn selections into branches and so stop loops from vectorising.
_GCC = [
    "-pipe",
    "-fno-tree-loop-distribute-patterns",
    "-fno-schedule-insns2",
    "-fno-ipa-cp",
    "-fno-thread-jumps",
    "-fno-tree-pre",
    "-fno-tree-sink",
    "-fno-ipa-icf",
    "-fvect-cost-model=dynamic",
]


class CompilerError(RuntimeError):
    """The C compiler failed, or did not finish."""


def side_by_side(first: Callable[[], Any], *others: Callable[[], Any]) -> Any:
    """Call them all at once, and give the first one's result."""
    with ThreadPoolExecutor(max(len(others), 1)) as threads:
        started = [threads.submit(function) for function in others]
        result = first()
        for future in started:
            future.result()
    return result


def _processor() -> str:
    """Tells apart the processors that may share a home folder."""
    if sys.platform != "linux":
        return f"{platform.machine()} {platform.node()}"
    with open("/proc/cpuinfo", encoding="utf-8") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())


class Toolchain:
    def __init__(self, command: list[str], extra: list[str]) -> None:
        self.command = command
        native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
        chosen = any(flag.startswith(("-march=", "-mcpu=")) for flag in command + extra)
        flags = _COMMON + ([] if chosen else [native])
        status = os.stat(command[0])
        self._identity = cache.digest(*command, *flags, *extra, str((status.st_size, status.st_mtime_ns)), _processor())

        def probe(path: Path) -> None:
            path.with_name("empty.c").write_text("")
            path.write_text(self._run([*flags, *extra, "-dM", "-E", "empty.c"], path.parent), encoding="utf-8")

        macros = set(cache.fetch(f"{self._identity}.macros", probe).read_text(encoding="utf-8").split())
        self.vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
        self.registers = 32 if macros & {"__AVX512F__", "__aarch64__"} else 16
        flags += [f"-mprefer-vector-width={8 * self.vector_bytes}"] if "__AVX__" in macros else []
        self.flags = flags + ([] if "__clang__" in macros else _GCC) + extra

    def target(self, threads: int) -> Target:
        return Target(self.vector_bytes, self.registers, threads)

    def _run(self, arguments: list[str], place: Path) -> str:
        name = shlex.join(self.command)
        limit = float(os.environ.get("GRADKILN_COMPILE_TIMEOUT", "600"))
        try:
            done = subprocess.run(
                self.command + arguments,
                cwd=place,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=limit,
            )
        except subprocess.TimeoutExpired:
            raise CompilerError(
                f"jit: {name} did not finish in {limit:g} s; use gk.scan for long loops, "
                "or raise GRADKILN_COMPILE_TIMEOUT"
            ) from None
        if done.returncode and os.strerror(errno.ENOSPC) in done.stderr:
            raise OSError(errno.ENOSPC, f"jit: no space left to compile in {place}; free some, or set GRADKILN_CACHE")
        if done.returncode:
            raise CompilerError(f"jit: {name} failed; set CC to a working gcc or clang. It said:\n{done.stderr[:3000]}")
        return done.stdout

    def build(self, *sources: str) -> Path:
        """The shared library made of these C files, from the cache if it is there."""

        def make(path: Path) -> None:
            flags, libraries = (
                (self.flags, []) if sys.platform == "win32" else ([*self.flags, "-fPIC", "-pthread"], ["-lm"])
            )
            files = [f"unit{number}.c" for number in range(len(sources))]
            for name, source in zip(files, sources):
                path.with_name(name).write_text(source, encoding="utf-8")
            if len(files) > 1:
                side_by_side(
                    *[
                        functools.partial(self._run, [*flags, "-c", name, "-o", f"{name}.o"], path.parent)
                        for name in files
                    ]
                )
                files = [f"{name}.o" for name in files]
            self._run([*flags, "-shared", "-o", path.name, *files, *libraries], path.parent)

        return cache.fetch(cache.digest(self._identity, *self.flags, *sources) + _SUFFIX, make)

    def load(self, *sources: str, keep_gil: bool = False) -> ctypes.CDLL:
        return (ctypes.PyDLL if keep_gil else ctypes.CDLL)(str(self.build(*sources)))


def find_toolchain() -> Toolchain | None:
    """$CC, else the system's compiler, else the ziglang package's. $GRADKILN_CFLAGS adds flags."""
    return _find(*(os.environ.get(name, "") for name in ("CC", "GRADKILN_CFLAGS", "PATH")))


@functools.cache
def _find(named: str, flags: str, path: str) -> Toolchain | None:
    posix = sys.platform != "win32"
    extra = shlex.split(flags, posix=posix)
    if named.strip():
        program, *arguments = [named] if os.path.isfile(named) else shlex.split(named, posix=posix)
        if (found := shutil.which(program)) is None:
            raise CompilerError(f"jit: CC is {named!r}, which is not a program; correct it, or unset it")
        return Toolchain([os.path.abspath(found), *arguments], extra)
    if system := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return Toolchain([os.path.abspath(system)], extra)
    package = importlib.util.find_spec("ziglang")
    zig = package and package.origin and shutil.which("zig", path=os.path.dirname(package.origin))
    return Toolchain([zig, "cc"], extra) if zig else None
