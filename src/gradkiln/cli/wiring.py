"""`gradkiln export --fix` and `--state`: inputs that are constants, and results that are the next call's inputs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.core.dtypes import is_bool, is_float
from gradkiln.core.node import describe_type
from gradkiln.functions.creation import zeros
from gradkiln.tensors.stateful import Stateful

Examples = OrderedDict[str, np.ndarray]


def _fixed(text: str, examples: Examples) -> tuple[str, np.ndarray]:
    name, _, numbers = text.rpartition("=")
    if name not in examples:
        raise ValueError(f"export: got --fix {text!r}; write INPUT=VALUE for one of the inputs {list(examples)}")
    example, parts = examples[name], numbers.split(",")
    try:
        parse: Callable[[str], Any] = float if is_float(example.dtype) else int
        values = np.array(
            [["0", "1"].index(own) if is_bool(example.dtype) else parse(own) for own in parts], example.dtype
        )
        return name, np.full(example.shape, values[0]) if len(parts) == 1 else values.reshape(example.shape)
    except (OverflowError, ValueError):
        raise ValueError(
            f"export: got --fix {text!r}, but that input is {describe_type(example.shape, example.dtype)}; give one "
            "number of that type, or one for each element with commas between"
        ) from None


class _Wired(Stateful):
    """The state starts as zeros. Each part is an attribute, whose name becomes that of a member in C."""

    def __init__(
        self, function: Any, examples: Examples, fixed: Mapping[str, np.ndarray], sources: Mapping[str, str]
    ) -> None:
        self.function, self.order, self.fixed, self.sources = function, tuple(examples), fixed, sources
        for name in sources:
            setattr(self, f"next_{name}", zeros(examples[name].shape, dtype=examples[name].dtype))

    def __call__(self, *inputs: Any) -> Any:
        values = {**self.fixed, **{name: getattr(self, f"next_{name}") for name in self.sources}}
        values |= zip([name for name in self.order if name not in values], inputs)
        results = self.function(*[values[name] for name in self.order])
        for name, source in self.sources.items():
            if not isinstance(results, Mapping) or source not in results:
                known = list(results) if isinstance(results, Mapping) else []
                raise ValueError(f"export: got --state {source}={name}, but the results with names are {known}")
            given, made = (describe_type(own.shape, own.dtype) for own in (values[name], results[source]))
            if given != made:
                raise ValueError(
                    f"export: got --state {source}={name}, but that result is {made} and that input {given}; pair "
                    "others, or set the input's sizes with --size or --shape"
                )
            setattr(self, f"next_{name}", results[source])
        carried = self.sources.values()
        return OrderedDict(pair for pair in results.items() if pair[0] not in carried) if carried else results


def wired(function: Any, examples: Examples, fixes: Sequence[str], states: Sequence[str]) -> tuple[Any, Examples]:
    """The function of the inputs that remain, and those."""
    fixed, sources = dict(_fixed(text, examples) for text in fixes), {}
    for text in states:
        source, _, name = text.partition("=")
        if name not in examples or name in fixed or name in sources:
            free = [name for name in examples if name not in fixed and name not in sources]
            raise ValueError(f"export: got --state {text!r}; write OUTPUT=INPUT for one of the inputs {free}")
        sources[name] = source
    remaining = OrderedDict(pair for pair in examples.items() if pair[0] not in fixed and pair[0] not in sources)
    return _Wired(function, examples, fixed, sources), remaining
