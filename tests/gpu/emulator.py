"""Runs generated CUDA C on the CPU: see emulator.c."""

import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path

from gradkiln.backends.c import cache

FOLDER = Path(__file__).parent
backwards = False
"""The order of blocks and threads. Results must not depend on it."""


def _build(source, *flags):
    def make(path):
        command = [*os.environ.get("CC", "cc").split(), "-shared", "-fPIC", "-ffp-contract=off", *flags]
        built = subprocess.run(
            [*command, "-x", "c", "-", "-o", path, "-lm"], input=source, text=True, capture_output=True
        )
        assert built.returncode == 0, built.stderr

    return cache.fetch(f"{cache.digest(source, *flags)}.so", make, str)


@functools.cache
def _runtime():
    return ctypes.CDLL(_build((FOLDER / "emulator.c").read_text(), "-O1"), ctypes.RTLD_GLOBAL)


def build(source):
    """A library in which each kernel has an entry that takes its arguments as one array."""
    lines = [(FOLDER / "emulator.h").read_text(), source]
    for name, parameters in re.findall(r"^GK_KERNEL void (\w+)\((.*)\)", source, re.MULTILINE):
        count = parameters.count(",") + 1
        arguments = ", ".join(f"values[{position}]" for position in range(count))
        lines.append(f"void run_{name}(const int64_t *values) {{ {name}((int64_t *){arguments}); }}")
        lines.append(f"const int count_{name} = {count};")
    lines.append("void *const shared = gk_shared; const size_t shared_bytes = sizeof gk_shared;")
    return _build("\n".join(lines), "-O0")  # Barriers are told apart by address, so none may be merged or copied.


class Module:
    def __init__(self, path):
        _runtime()
        self.library = ctypes.CDLL(path)

    def launch(self, name, blocks, threads, values):
        assert 0 < blocks < 2**31 and 0 < threads <= 1024
        assert len(values) == ctypes.c_int.in_dll(self.library, f"count_{name}").value
        diverged = _runtime().launch(
            self.library[f"run_{name}"],
            (ctypes.c_int64 * len(values))(*values),
            blocks,
            threads,
            backwards,
            ctypes.c_void_p.in_dll(self.library, "shared"),
            ctypes.c_size_t.in_dll(self.library, "shared_bytes"),
        )
        if diverged:
            raise RuntimeError(f"the threads of {name} did not all meet at the same barrier")
