"""Which axes of the arguments get run-time sizes: those that `jit` was told of, or those that keep changing."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.core import dim
from gradkiln.core.dim import Dim
from gradkiln.core.shapes import Shape, normalize_axis
from gradkiln.staging.arguments import Arguments
from gradkiln.staging.python.authors import guest_bases
from gradkiln.staging.sizes import Sizes
from gradkiln.tensors.stateful import Stateful

_LEAST_BOUND = 16
_FIRST_SHAPES = 2
"""So many keep fixed sizes, as a full batch and a short last one."""
_FREQUENT_CALLS, _MOST_FREQUENT = 128, 24
"""After so many calls a shape, or its nearest bounds, would have repaid code of its own. So many get that."""
_WASTE, _SMALL_BOUND = 32, 64
"""A bound that is not small serves sizes down to this part of it."""
_STEPS_AHEAD = 32, 192
"""A size that grows by one each time gets room for twice as many more calls as it counts, within this range."""
_REMEMBERED = 256

Shapes = tuple[Shape, ...]


def _next_bound(size: int) -> int:
    return max(_LEAST_BOUND, 1 << (size - 1).bit_length())


def positional_names(function: Any) -> list[str]:
    called: Any = (
        getattr(function, "forward", None) if isinstance(function, Stateful) or guest_bases(type(function)) else None
    )
    try:
        parameters = inspect.signature(called or function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    return [name for name, own in parameters.items() if own.kind <= own.POSITIONAL_OR_KEYWORD]


def feed_names(function: Any, arguments: Arguments) -> list[str]:
    """The parameter's name for each run-time input, with the keys inside a nested one joined to it."""
    declared = positional_names(function)
    paths = arguments.structure.paths()
    names: list[str] = []
    for position in arguments.inputs:
        by_keyword, key, *inner = paths[position]
        name = "_".join(
            map(str, [key if by_keyword else declared[key] if key < len(declared) else f"input{key}", *inner])
        )
        while name in names:
            name += "_"
        names.append(name)
    return names


class Request:
    """What `jit` was told about the axes that vary."""

    def __init__(self, axes: Mapping[str, Mapping[int, str]], most: Mapping[str, int], caller: str = "jit") -> None:
        self.caller = caller
        is_nested = isinstance(axes, Mapping) and all(isinstance(own, Mapping) for own in axes.values())
        if not is_nested or not all(name and isinstance(name, str) for own in axes.values() for name in own.values()):
            raise TypeError(f"{caller}: got dynamic_axes={axes!r}; name each axis, as in {{'x': {{0: 'batch'}}}}")
        self.axes, self.most = {argument: dict(own) for argument, own in axes.items()}, dict(most)
        self._fixed: set[str] = set()
        names = {name for own in self.axes.values() for name in own.values()}
        for name, count in self.most.items():
            if name not in names or not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(
                    f"{caller}: got {name!r}: {count!r} in max_sizes; give each of {sorted(names)} a number"
                )

    def copy(self) -> Request:
        return Request(self.axes, self.most)

    def fix(self, sizes: Sizes, names: Iterable[str]) -> None:
        """These cannot vary after all."""
        self._fixed.update(names)

    def sizes_for(self, function: Any, arguments: Arguments) -> Sizes | None:
        """For a call whose arguments are right, or else an error."""
        inputs = dict(zip(feed_names(function, arguments), arguments.inputs.values()))
        if strangers := sorted(self.axes.keys() - {*inputs, *positional_names(function), *arguments.keywords}):
            raise ValueError(f"jit: dynamic_axes has {strangers}, but the inputs are {list(inputs)}")
        found: dict[str, tuple[int, str]] = {}
        shapes: dict[int, Shape] = {}
        for argument in filter(inputs.__contains__, self.axes):
            shape: list[Any] = list(arguments.nodes[inputs[argument]].shape)
            for axis, name in self.axes[argument].items():
                axis = normalize_axis(f"{self.caller}: dynamic_axes[{argument!r}]", axis, len(shape))
                size, first = found.setdefault(name, (shape[axis], argument))
                if size != shape[axis]:
                    raise ValueError(
                        f"{self.caller}: the size {name!r} is {size} in {first!r} but {shape[axis]} in {argument!r}"
                    )
                if size > self.most.get(name, size):
                    raise ValueError(
                        f"{self.caller}: {name!r} is {size} in {argument!r}, above {self.most[name]}; raise max_sizes"
                    )
                shape[axis] = size if name in self._fixed else Dim(name)
            shapes[inputs[argument]] = tuple(shape)
        sizes = {name: size for name, (size, _) in found.items() if name not in self._fixed}
        bounds = {name: int(self.most.get(name, _next_bound(size))) for name, size in sizes.items()}
        return Sizes(shapes, sizes, bounds) if sizes and all(sizes.values()) else None


class History:
    """The shapes that a function has been called with, for each list of ranks and types."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, dict[Shapes, None]] = collections.defaultdict(dict)
        self._own: set[Shapes] = set()  # Those that get code for themselves.
        self._tight: set[Shapes] = set()  # Shapes at bounds that get code although larger ones have some.
        self._calls: collections.Counter[tuple[Shapes, bool]] = collections.Counter()
        self._fixed: set[tuple[int, int]] = set()  # Each an input and its axis.

    def fix(self, sizes: Sizes, names: Iterable[str]) -> None:
        """These cannot vary after all."""
        chosen = set(names)
        for slot, shape in sizes.shapes.items():
            self._fixed |= {(slot, axis) for axis, size in enumerate(shape) if chosen & dim.names_in(size)}

    def sizes_for(self, function: Any, arguments: Arguments) -> Sizes | None:
        now = tuple(node.shape for node in arguments.nodes)
        seen = self._seen[tuple((node.ndim, node.dtype) for node in arguments.nodes)]
        seen[now] = None
        if len(seen) <= _FIRST_SHAPES:
            self._own.add(now)
        if len(seen) > _REMEMBERED:
            del seen[next(iter(seen))]
        if now in self._own:
            return None
        shapes: list[list[Any]] = list(map(list, now))
        labels = dict(zip(arguments.inputs.values(), feed_names(function, arguments)))
        sizes, bounds = {}, {}
        pasts: dict[Dim, list[int]] = {}
        for (slot, axis), *others in self._groups(list(seen), now):
            name, size = f"{labels.get(slot, f'input{slot}')}.shape[{axis}]", now[slot][axis]
            if size < 2:  # With one row or none the best code is another, and so is the meaning of some operations.
                continue
            past = [own[slot][axis] for own in seen]
            if (first := _as_multiple(past, pasts)) is None:
                sizes[name], bounds[name], first = size, _bound_for(size, past), Dim(name)
                pasts[first] = past
            for other, along in [(slot, axis), *others]:
                shapes[other][along] = first + (now[other][along] - size)
        named = tuple(map(tuple, shapes))
        varying = {slot: shape for slot, shape in enumerate(named) if dim.has_dims(shape)}
        if dim.bind(named, _nearest(sizes)) in self._tight:
            bounds = _nearest(sizes)
        admits = functools.partial(self._admits, named, bounds)
        return Sizes(varying, sizes, bounds, admits) if sizes else None

    def _groups(self, seen: list[Shapes], now: Shapes) -> Iterable[list[tuple[int, int]]]:
        """The axes that have changed. Those that always did so by the same amount are a group, smallest first."""
        groups = collections.defaultdict(list)
        axes = [(size, slot, axis) for slot, shape in enumerate(now) for axis, size in enumerate(shape)]
        for size, slot, axis in sorted(axes):
            changes = tuple(own[slot][axis] - size for own in seen)
            if any(changes) and (slot, axis) not in self._fixed:
                groups[changes].append((slot, axis))
        return groups.values()

    def _admits(self, named: Shapes, bounds: dict[str, int], sizes: dict[str, int]) -> Callable[[], bool]:
        """A test for each call with these sizes, of whether the version with these bounds should serve it."""
        shapes, nearest = dim.bind(named, sizes), _nearest(sizes)
        is_near = all(_is_near(sizes[name], bound) for name, bound in bounds.items())
        tight = None if nearest == bounds else dim.bind(named, nearest)

        def admits() -> bool:
            if not is_near or shapes in self._own or tight in self._tight:
                return False
            if tight is not None:
                self._count(tight, self._tight)
            self._count(shapes, self._own)
            return True

        return admits

    def _count(self, shapes: Shapes, frequent: set[Shapes]) -> None:
        if len(self._calls) > _REMEMBERED * _MOST_FREQUENT:
            self._calls.clear()
        self._calls[key := (shapes, frequent is self._own)] += 1
        if self._calls[key] >= _FREQUENT_CALLS and len(frequent) < _MOST_FREQUENT:
            frequent.add(shapes)


def _as_multiple(past: list[int], pasts: dict[Dim, list[int]]) -> Dim | None:
    """As the length of flattened labels is of a sequence's."""
    for size, other in pasts.items():
        factor = max(past) // max(other)
        if past == [factor * own for own in other]:
            return size * factor
    return None


def _nearest(sizes: dict[str, int]) -> dict[str, int]:
    return {name: _next_bound(size) for name, size in sizes.items()}


def _is_near(size: int, bound: int) -> bool:
    return size > 1 and (bound <= _SMALL_BOUND or bound <= _WASTE * size)


def _bound_for(size: int, seen: Sequence[int]) -> int:
    """It covers the sizes seen so far, as far as it can without much waste for this one."""
    steps = [after - before for before, after in itertools.pairwise(seen)]
    ahead = [size + int(np.clip(2 * size, *_STEPS_AHEAD))] * (steps[0] == 1 and min(steps) > 0)
    return max(bound for bound in map(_next_bound, [*seen, *ahead]) if _is_near(size, bound))
