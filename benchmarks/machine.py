"""Facts about the machine and this process. Imports no numerical library, so a worker can pin itself first."""

import os
import platform
import re
import resource
import shlex
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any


def available_cores() -> list[int]:
    """The cores this process may use. macOS has no affinity; thread settings alone confine a library there."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def peak_memory() -> int:
    """The most bytes this process has had resident."""
    if platform.system() == "Linux":
        # There, `getrusage` never reports less than the parent held when it started this process.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_flops(cores: list[int]) -> float:
    """Float32 FLOP/s of a multiply-add loop on each of these cores at once."""
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_name("peak.c")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, "-O3", native, "-ffp-contract=fast", source, "-o", program], check=True)
        copies = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in cores]
        if hasattr(os, "sched_setaffinity"):  # Or two copies may share a core for as long as they last.
            for copy, core in zip(copies, cores, strict=True):
                os.sched_setaffinity(copy.pid, {core})
        return sum(float(copy.communicate()[0]) for copy in copies)


def describe() -> dict[str, Any]:
    """The processor, its measured peak, and the versions of the libraries compared."""
    information = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", information.read_text()) if information.exists() else []
    cores = available_cores()
    return {
        "processor": names[0] if names else platform.machine(),
        "cores": len(cores),
        "peak_flops": peak_flops(cores),
        "peak_flops_one_core": peak_flops(cores[:1]),
        "versions": {"python": platform.python_version()}
        | {
            name: package.version
            for name in ("gradkiln", "numpy", "torch", "jax", "onnxruntime")
            for package in metadata.distributions(name=name)
        },
    }
