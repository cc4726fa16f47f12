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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gradkiln.backends.c import cache, processes
from gradkiln.compiler.target import Target

_WINDOWS = sys.platform == "win32"
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_SHOWN_CHARACTERS = 3000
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
_INEXACT = re.compile(
    r"""-Ofast|-f(fast-math|unsafe-math-optimizations|associative-math|reciprocal-math|finite-math-only|approx-func
    |no-signed-zeros|no-honor-\w+|single-precision-constant|fp-contract=(on|fast.*)|fp-model=(fast|aggressive))
    |-m(daz-ftz|pc32|pc64)""",
    re.VERBOSE,
)
"""Flags that change results. A library linked with some of them changes NumPy's as well, once it is loaded."""
_FEWER_SHUFFLES = "-fdisable-tree-forwprop4"
"""That pass shuffles eight doubles in orders such as 1 1 5 5 4 5 6 7, for which GCC 12 picks a wrong instruction."""
_TRIAL = "#include <math.h>\ndouble gk_trial(double x) { return sin(x); }\n"


class CompilerError(RuntimeError):
    """The C compiler failed, or did not finish. `details` is what it said, or why it could not say anything."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details or message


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
        if inexact := next(filter(_INEXACT.fullmatch, command[1:] + extra), None):
            raise ValueError(
                f"jit: {'GRADKILN_CFLAGS' if inexact in extra else 'CC'} has {inexact}, which lets the compiler change "
                "arithmetic, so that functions such as exp give wrong results; remove it"
            )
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
        if "__FAST_MATH__" in macros:  # As from a script that wraps the compiler.
            raise CompilerError(f"jit: {shlex.join(command)} adds -ffast-math, which gives wrong results; change CC")
        self.version = defined.partition('__VERSION__ "')[2].partition('"')[0]
        self.vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
        self.registers = 32 if macros & {"__AVX512F__", "__aarch64__"} else 16
        flags += [f"-mprefer-vector-width={8 * self.vector_bytes}"] if "__AVX__" in macros else []
        for_scalars = [_NARROWER] * ("__AVX512F__" in macros)
        if "__clang__" not in macros:
            flags += _GCC + _WHOLE_VECTORS * ("__AVX__" in macros) + [_FEWER_SHUFFLES] * ("__AVX512F__" in macros)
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
            raise CompilerError(
                f"jit: {name} cannot be run ({error}); set CC to a working gcc or clang", str(error)
            ) from None
        if status and any(text in errors for text in ("No space left", "NoSpaceLeft", "quota exceeded", "DiskQuota")):
            raise OSError(errno.ENOSPC, f"jit: no space left to compile in {place}; free some, or set GRADKILN_CACHE")
        errors = errors[:_SHOWN_CHARACTERS]
        if status and re.search(r"^unit\d+\.c:\d+:\d+: error", errors, re.MULTILINE):
            raise CompilerError(
                f"jit: {name} refused the generated C. If the function uses gk.define_elementwise, correct that C "
                f"expression, which may call only <math.h>; otherwise check CC and GRADKILN_CFLAGS. It said:\n"
                f"{errors}",
                errors,
            )
        if status or ("-o" in arguments and not (place / arguments[arguments.index("-o") + 1]).is_file()):
            raise CompilerError(
                f"jit: {name} failed (status {status}); set CC to a working gcc or clang, and check GRADKILN_CFLAGS. "
                f"It said:\n{errors}",
                errors or f"status {status}",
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
    """$CC, else the first that works of the system's compilers and ziglang's. $GRADKILN_CFLAGS adds flags."""
    return _find(*(os.environ.get(name, "") for name in ("CC", "GRADKILN_CFLAGS", "PATH")))


def _words(variable: str, text: str) -> list[str]:
    try:
        words = shlex.split(text, posix=not _WINDOWS)
    except ValueError as error:
        raise ValueError(f"{variable}: got {text!r} ({error}); quote it as in a shell") from None
    return [word.strip('"') for word in words] if _WINDOWS else words


def _installed() -> Iterator[list[str]]:
    for program in filter(None, map(shutil.which, ("cc", "gcc", "clang"))):
        yield [os.path.abspath(program)]
    package = importlib.util.find_spec("ziglang")
    if zig := package and package.origin and shutil.which("zig", path=os.path.dirname(package.origin)):
        yield [zig, "cc"]


@functools.cache
def _find(named: str, flags: str, path: str) -> Toolchain | None:
    # No warning is ever shown, so all that -w could silence is the error for an undeclared function.
    extra = [word for word in _words("GRADKILN_CFLAGS", flags) if word != "-w"]
    if named.strip():
        program, *arguments = [named] if os.path.isfile(named) else _words("CC", named)
        if (found := shutil.which(program)) is None:
            raise CompilerError(f"jit: CC is {named!r}, which is not a program; correct it, or unset it")
        return Toolchain([os.path.abspath(found), *arguments], extra)
    failures = []
    for command in _installed():
        try:
            toolchain = Toolchain(command, extra)
            toolchain.build(_TRIAL)  # One that preprocesses may still lack headers, an assembler or a linker.
        except CompilerError as error:
            failures.append(f"{shlex.join(command)}: {error.details.strip()}")
        else:
            return toolchain
    if failures:
        remedy = "check GRADKILN_CFLAGS" if extra else "repair one, set CC to another, or run: pip install ziglang"
        raise CompilerError("\n".join([f"jit: no C compiler here works; {remedy}. They said:", *failures]))
    return None
