"""What each library's `build` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np


@dataclass
class Step:
    """A function, its arguments in the library's own array type, and how to turn its result into a NumPy array."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    read: Callable[[Any], np.ndarray]

    def run(self, count: int) -> np.ndarray:
        """Call the function `count` times and read the last result, which waits for any work still queued."""
        function, arguments = self.function, self.arguments
        for _ in repeat(None, count):
            result = function(*arguments)
        return self.read(result)


class Prediction(Step):
    """A step whose every result is read."""

    def run(self, count: int) -> np.ndarray:
        function, arguments, read = self.function, self.arguments, self.read
        for _ in repeat(None, count):
            result = read(function(*arguments))
        return result
