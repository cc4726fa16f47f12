"""Random numbers. They are ours, from a seed that each call takes from PyTorch's generator."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gradkiln.core.context import pristine
from gradkiln.core.node import constant
from gradkiln.functions import random
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import sharing
from gradkiln.tensors.tensor import Tensor, wrap

_LARGEST_SEED = 2**62


def _tokens(generator: torch.Generator, count: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator)


class Stream:
    """The draws of one trace from one generator.

    Each moves the generator on by one token. A token that comes again, as when a checkpoint has put the state back
    to repeat its dropout, gives the same numbers again.
    """

    def __init__(self, generator: torch.Generator, *, is_for_a_file: bool) -> None:
        self.generator, self.start = generator, generator.get_state()
        self.numbers: dict[int, int] = {}  # Of the draws, by their tokens.
        self.was_saved = False
        self.seed = np.zeros((), np.int64)
        self._is_for_a_file = is_for_a_file
        self._traced: Tensor | None = None

    def draw(self) -> tuple[random.Generator, random.Generator]:
        """The generator of the next draw, for the trace and with this call's value."""
        token = int(_tokens(self.generator, 1))
        if self._traced is None:
            self.seed[()] = token
            self._traced = random.integers(_LARGEST_SEED) if self._is_for_a_file else sharing(self.seed)
        number = self.numbers.setdefault(token, len(self.numbers))
        with pristine():
            known = random.Generator(wrap(constant(self.seed.copy())) + number)
        return random.Generator(self._traced + number), known

    def is_repeatable(self) -> bool:
        """Whether the trace did to the generator just what a compiled call will."""
        again = torch.Generator().set_state(self.start)
        are_same = _tokens(again, len(self.numbers)).tolist() == [*self.numbers]
        return are_same and again.get_state().equal(self.generator.get_state())


class Streams:
    def __init__(self, *, is_for_a_file: bool) -> None:
        self.all: dict[int, Stream] = {}
        self._is_for_a_file = is_for_a_file

    def of(self, generator: torch.Generator | None) -> Stream:
        generator = generator or torch.default_generator
        if (key := private.generator_identity(generator)) not in self.all:
            self.all[key] = Stream(generator, is_for_a_file=self._is_for_a_file)
        return self.all[key]

    def rewind(self) -> None:
        for stream in self.all.values():
            stream.generator.set_state(stream.start)


class Seeding:
    """What a compiled call does in the place of a stream's draws."""

    def __init__(self, stream: Stream) -> None:
        self.generator, self._seed = stream.generator, stream.seed
        self._tokens = _tokens(torch.Generator(), len(stream.numbers))
        self._array = self._tokens.numpy()

    def draw(self) -> Any:
        """Gives the state to go back to if the call fails."""
        before = self.generator.get_state()
        self._tokens.random_(generator=self.generator)
        self._seed[()] = self._array[0]
        return before
