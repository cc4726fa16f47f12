"""What the current thread is doing: recording derivatives, tracing, or neither."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

AUTOGRAD = 1
"""The tape of `.backward()`. Each running transform takes the next free bit for its own tape."""

Source = tuple[str, int]


class Context(threading.local):
    """Nodes and scopes are built on this module, so the fields that hold them are untyped."""

    def __init__(self) -> None:
        self.recording = AUTOGRAD  # The tapes that new nodes join.
        self.depth = 0  # How many derivative transforms are running.
        self.detaching = False  # Under `no_grad`, which a graph without values has to spell out.
        self.effects: list[Any] | None = None  # The ordered root nodes of the graph being traced, if any.
        self.waiting_effects: list[Any] | None = None  # Outside a trace, those whose operands have no value yet.
        self.room = sys.maxsize  # How many more nodes the graph being traced may have.
        self.scope: Any = None  # The innermost `tensors.scope.Scope`.
        self.sizes: Any = None  # Under `jit` with run-time sizes: the `dim.Example` that answers questions about them.
        self.origin: Any = None  # The node that a rule is rewriting; new nodes take its source line.
        self.observer: Callable[[Any, tuple[Any, ...]], None] | None = None  # Sees each new node and its inputs.
        self.inlining = False  # Compiled functions run as plain Python, so that the observer sees inside them.
        self.showing_means = False  # A checkpoint leaves its last arithmetic, on single numbers, to its caller.
        self.selected: Any = None  # For the observer: where the cotangent being computed counts.


context = Context()


class setting:
    """Change fields of the context for the length of a `with` block."""

    __slots__ = ("changes", "previous")

    def __init__(self, **changes: Any) -> None:
        self.changes = changes

    def __enter__(self) -> None:
        fields = context.__dict__
        self.previous = {name: fields[name] for name in self.changes}
        fields.update(self.changes)

    def __exit__(self, *exception: object) -> None:
        context.__dict__.update(self.previous)


def pristine(**changes: Any) -> setting:
    """A context in which no trace, transform or mode of the caller is in force."""
    return setting(**{**vars(Context()), **changes})


_libraries: tuple[str, ...] = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)


def count_as_library(folder: str) -> None:
    """Have messages look past another package too, for the user's line."""
    global _libraries
    _libraries += (folder + os.sep,)


def is_library_file(filename: str) -> bool:
    return filename.startswith(_libraries)


def user_source() -> Source | None:
    """The file and line of the innermost caller outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_libraries):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Give a warning at the user's line."""
    frame: FrameType | None = sys._getframe(1)
    level = 2
    while frame is not None and frame.f_code.co_filename.startswith(_libraries):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, level)


def describe_source(source: Source | None) -> str:
    return "an unknown line" if source is None else f"{source[0]}:{source[1]}"
