"""The memory through which compiled code reads and updates a tensor."""

from __future__ import annotations

import itertools
import os
import threading
import weakref

import numpy as np

_ticks = itertools.count(1)

EPOCH = [0]
"""Changes whenever Python changes something that a compiled function may rely on, which then checks again."""


def advance_epoch() -> None:
    EPOCH[0] = next(_ticks)


class Turn:
    """The lock on which calls that share a cell or an arena take turns. Several are taken in order of `rank`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.rank = next(_ticks)
        _turns.add(self)


_turns: weakref.WeakSet[Turn] = weakref.WeakSet()
_held_over_fork: list[Turn] = []


def _take_all_turns() -> None:
    # A child would otherwise inherit half an update, and a lock held by a thread that it does not have.
    turns = sorted(_turns, key=lambda turn: turn.rank)
    for turn in turns:
        turn.lock.acquire()
    _held_over_fork.extend(turns)


def _release_all_turns() -> None:
    turns, _held_over_fork[:] = list(_held_over_fork), []
    for turn in turns:
        turn.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all_turns, after_in_parent=_release_all_turns, after_in_child=_release_all_turns)


class Cell:
    """Exists once a compiled function uses a tensor.

    `storage` exists once one writes to it. It keeps its address, so pointer tables stay valid, and is never handed
    out: Python gets a copy, made when it first asks. `current` says whether it holds the tensor's value.
    """

    __slots__ = ("current", "requires_grad", "storage", "turn")

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.storage: np.ndarray | None = None
        self.current = False
        self.requires_grad = False
