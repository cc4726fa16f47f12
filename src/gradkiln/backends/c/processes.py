"""Running compilers, several at once, so that none outlives a failure, a time limit or Ctrl-C."""

from __future__ import annotations

import contextlib
import contextvars
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.1

_failures: contextvars.ContextVar[tuple[list[BaseException], ...]] = contextvars.ContextVar("failures", default=())
"""What has gone wrong so far in each `side_by_side` around this point."""


class _Abandoned(Exception):
    """Work beside this has failed, and its error is the one to report."""


def side_by_side(first: Callable[[], Any], *others: Callable[[], Any]) -> Any:
    """Call them all at once, and give the first one's result. When one fails, the processes of the rest are ended."""
    failures: list[BaseException] = []

    def attempt(function: Callable[[], Any]) -> Any:
        _failures.set((*_failures.get(), failures))
        try:
            return function()
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=contextvars.copy_context().run, args=(attempt, other)) for other in others]
    try:
        for thread in threads:
            thread.start()
        result = contextvars.copy_context().run(attempt, first)
        for thread in threads:
            thread.join()
    except BaseException as error:
        failures.append(error)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if failures:
        raise failures[0]
    return result


def _end_with_children(process: subprocess.Popen[str]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    else:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(command: list[str], place: Path, variables: Mapping[str, str], seconds: float) -> tuple[int, str, str]:
    """The status, output and error output of a command run in `place`. Raises TimeoutError after `seconds`."""
    deadline = time.monotonic() + seconds
    with subprocess.Popen(
        command,
        cwd=place,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        process_group=None if sys.platform == "win32" else 0,  # A driver such as gcc leaves the work to its children.
    ) as process:
        try:
            while time.monotonic() < deadline:
                if any(_failures.get()):
                    raise _Abandoned
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(timeout=_POLL_SECONDS)
                    return process.returncode, output, errors
            raise TimeoutError
        except BaseException:
            _end_with_children(process)
            raise
