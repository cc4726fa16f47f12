"""How many processor cores this process can keep busy."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_PROCESSORS = Path("/sys/devices/system/cpu")


def _control_groups() -> Iterator[Path]:
    """The folders of the Linux control groups that may limit this process's time, and of all above them."""
    groups = {}
    for line in os.fsdecode((_PROCESS / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in os.fsdecode((_PROCESS / "mountinfo").read_bytes()).splitlines():
        mount, _, system = line.partition(" - ")
        if group := groups.get(system.split()[0]):
            root, place = mount.split()[3:5]  # A container may have only its own group mounted.
            yield from (
                Path(place, own.relative_to(root)) for own in (group, *group.parents) if own.is_relative_to(root)
            )


@functools.cache
def quota() -> float:
    """The cores' worth of time that the process may use, as `docker --cpus` sets it. It is infinite if none is set."""
    limits = [math.inf]
    with contextlib.suppress(OSError):
        for group in _control_groups():
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Version 2, and version 1.
                with contextlib.suppress(OSError):
                    allowed, period = " ".join((group / name).read_text("ascii") for name in names).split()
                    if allowed.isdecimal():  # No limit is written as "max" or -1.
                        limits.append(int(allowed) / int(period))
    return min(limits)


def _allowed() -> Iterable[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def usable_cores() -> int:
    """A quota is rounded down, since threads that wait by spinning would use it up and then all be stopped."""
    return max(1, int(min(len([*_allowed()]), quota())))


@functools.cache
def _core_of(processor: int) -> str:
    """Linux lists the processors that share one core's arithmetic."""
    with contextlib.suppress(OSError):
        return (_PROCESSORS / f"cpu{processor}/topology/thread_siblings_list").read_text("ascii")
    return str(processor)


def physical_cores() -> int:
    """Of the usable ones. A second thread on a core gains nothing where the first keeps its vector units busy."""
    return min(usable_cores(), len({*map(_core_of, _allowed())}))
