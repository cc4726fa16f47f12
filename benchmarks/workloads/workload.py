"""What describes a workload."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

Sizes = dict[str, int]
Arrays = dict[str, np.ndarray]
Generator = np.random.Generator
Made = tuple[Arrays, tuple[np.ndarray, ...]]


@dataclass(frozen=True)
class Workload:
    make: Callable[[Generator, Sizes], Made]
    sizes: Sizes
    # The widths and the batch, made odd. These are also the sizes that are halved and doubled.
    odd: Sizes
    # Multiply-adds in the matrix products and convolutions of one call; zero where they are not counted.
    multiply_adds: Callable[[Sizes], int] = lambda sizes: 0
    # Sizes that are made odd too, but neither halved nor doubled.
    also_odd: Sizes = field(default_factory=dict)
