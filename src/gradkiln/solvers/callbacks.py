"""Showing each step of a minimisation to the user's callback."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from gradkiln.core.context import context, setting
from gradkiln.solvers.landscape import Array

Report = Callable[[Array, float], None]
"""Takes the free numbers and the value after a step."""


class Progress(NamedTuple):
    """What a callback gets if its parameter is named `intermediate_result`, as in SciPy."""

    x: Any
    fun: float
    nit: int


class Stopped(Exception):
    """The callback has raised StopIteration, which SciPy would take as the end of only one of its runs."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress


def reporter(name: str, callback: Callable[..., Any], nested: Callable[[Array], Any], sign: int) -> Report:
    if not callable(callback):
        raise TypeError(f"{name}: got callback={callback!r:.40}; pass a function that takes the parameters")
    try:
        wants_result = list(inspect.signature(callback).parameters) == ["intermediate_result"]
    except ValueError:  # Some built-in functions have no signature.
        wants_result = False
    count, observer = 0, context.observer

    def report(x: Array, value: float) -> None:
        nonlocal count
        count += 1
        progress = Progress(nested(x), sign * value, count)
        try:
            with setting(observer=observer):  # A solve that fails in the callback is no trial point.
                _ = callback(intermediate_result=progress) if wants_result else callback(progress.x)
        except StopIteration:
            raise Stopped(progress._replace(fun=value)) from None

    return report
