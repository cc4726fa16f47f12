"""Running a traced body on NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradkiln.backends.executable import Executable
from gradkiln.core.body import Body


class NumpyExecutable(Executable):
    calls_host = True

    def __init__(self, body: Body, updates: Mapping[int, int]) -> None:
        super().__init__(body, updates)
        self.call = self._interpret

    def _interpret(self) -> int:
        arrays: list[Any] = self.arrays
        count = len(self.body.inputs)
        # An output may be a view of an input that is about to be overwritten.
        outputs = [output.copy() for output in self.body.evaluate(arrays[:count])]
        results = iter(arrays[count:])
        for position, output in enumerate(outputs):
            (arrays[self.updates[position]] if position in self.updates else next(results))[...] = output
        return 0

    def raise_failure(self, status: int) -> None:
        raise AssertionError("NumPy raises its errors itself")
