"""Holding a lock in such a way that Ctrl-C cannot leave it held."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def holding(lock: threading.RLock, function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)` under `lock`. Python 3.14's `with` can be interrupted between acquiring and its block."""
    try:
        lock.acquire()
        return function(*arguments)
    finally:
        try:  # noqa: SIM105 (entering `suppress` could be interrupted too)
            lock.release()
        except RuntimeError:  # The interrupt came before the lock was taken.
            pass
