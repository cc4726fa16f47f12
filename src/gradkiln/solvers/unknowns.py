"""The unknowns of an equation as one vector, for solvers that are themselves traced."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.dtypes import DType, complex_of, float32, float64, is_complex, is_differentiable, is_half
from gradkiln.functions import namespace as gk
from gradkiln.primitives.complexes.parts import from_pairs, to_pairs
from gradkiln.primitives.control.host import check
from gradkiln.solvers.failures import rejecting_failures
from gradkiln.tensors import tree
from gradkiln.tensors.operands import is_weak
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.closures import Converted, body_of, call, convert
from gradkiln.transforms.differentiation import stop_gradient
from gradkiln.transforms.tracing import with_tensors

_PORTING = (
    "the function gets tensors that have no values. Return the list [a, b] in place of np.array([a, b]), fill "
    "gk.zeros_like(y) in place of np.zeros(n), and write A @ y for A.dot(y) and gk.sin for math.sin"
)


def _is_numbers(value: Any) -> bool:
    """Whether it is a list or tuple of single numbers, which stands for one array as in SciPy."""
    if type(value) not in (list, tuple) or not value:
        return False
    return all(is_weak(item) or getattr(item, "shape", None) == () or _is_numbers(item) for item in value)


def as_inexact(value: Any, dtype: DType = float64) -> Tensor:
    """`value` as real or complex floats to compute in. Python numbers and integers take the precision of `dtype`."""
    leaves = tree.flatten(value)[0]
    own = complex_of(dtype) if any(isinstance(leaf, complex) for leaf in leaves) else dtype
    tensor = gk.asarray(value, own if all(map(is_weak, leaves)) else None)
    if is_half(tensor.dtype):
        return gk.astype(tensor, float32)
    return tensor if is_differentiable(tensor.dtype) else gk.astype(tensor, dtype)


def as_floats(role: str, value: Any, dtype: DType = float64) -> Tensor:
    """The same for what must be real."""
    if is_complex((tensor := as_inexact(value, dtype)).dtype):
        raise TypeError(f"{role} is {tensor.dtype}, but must be real; take .real, .imag or abs")
    return tensor


def real_vector(array: Tensor) -> Tensor:
    """Its numbers in a row, where a complex one is its two parts."""
    return (wrap(to_pairs(read(array))) if is_complex(array.dtype) else array).reshape(-1)


def from_parts(vectors: Tensor, axis: int = 0) -> Tensor:
    """The complex numbers whose parts take turns along `axis`."""
    pairs = vectors.reshape((*vectors.shape[:axis], vectors.shape[axis] // 2, 2, *vectors.shape[axis + 1 :]))
    return wrap(from_pairs(read(gk.moveaxis(pairs, axis + 1, -1))))


def require(condition: Tensor, message: str) -> None:
    """Raise ValueError, now or when compiled code runs, unless every element of `condition` is true."""
    check(read(gk.all(condition)), message, ValueError)


def extra_arguments(name: str, args: Any) -> tuple[Any, ...]:
    """One argument needs no tuple. NumPy arrays become tensors, which a traced tensor can index."""
    extra: tuple[Any, ...] = with_tensors(name, () if args is None else args if isinstance(args, tuple) else (args,))
    return extra


def unpacked_arguments(name: str, args: Any) -> tuple[Any, ...]:
    """For the functions whose namesakes in SciPy also take a list or an array as several arguments."""
    is_several = isinstance(args, list) or (isinstance(args, Tensor | np.ndarray) and args.ndim > 0)
    return extra_arguments(name, tuple(args) if is_several else args)


def relative_tolerance(role: str, given: Any, dtype: DType) -> Tensor:
    """By default half the digits of the type."""
    given = math.sqrt(np.finfo(dtype).eps) if given is None else given
    tolerance = gk.astype(as_floats(role, given), dtype).reshape(())
    require(tolerance >= 0, f"{role} cannot be negative; it is a fraction, such as 1e-10")
    return tolerance


def norm(vectors: Tensor) -> Tensor:
    """The Euclidean length along the first axis, without overflow or underflow of the squares."""
    largest = gk.max(abs(vectors), axis=0)
    scaled = (abs(vectors) if is_complex(vectors.dtype) else vectors) / gk.where(largest > 0, largest, 1)
    return largest * gk.sqrt(gk.sum(scaled * scaled, axis=0))


def iterated(solver: Callable[..., list[Tensor]], function: Converted, *operands: Tensor) -> list[Tensor]:
    """`solver(function, *operands)`, with no derivative."""
    count = len(function.constants)

    def run(inputs: list[Tensor]) -> list[Tensor]:
        return solver(lambda x: call(function.body, *inputs[:count], x)[0], *inputs[count:])

    frozen = stop_gradient([*map(wrap, function.constants), *operands])
    return call(body_of(run, list(map(read, frozen))), *frozen)


class _NotReal(TypeError):
    """Something that is shaped like the start is complex at a `leaf` where that is real."""

    unknowns: Unknowns
    leaf: int


class Unknowns:
    """A starting value, which is a number, an array or a container of them.

    `vector` holds all its numbers, and is real. So a function of complex unknowns need not be holomorphic.
    """

    def __init__(self, name: str, role: str, start: Any) -> None:
        self.name, self.role = name, role
        leaves, self.structure = tree.flatten(start, _is_numbers)
        self._arrays = list(map(as_inexact, leaves))
        self.shapes = [array.shape for array in self._arrays]
        self.are_complex = [is_complex(array.dtype) for array in self._arrays]
        if not sum(array.size for array in self._arrays):
            raise ValueError(f"{name}: {role} holds no numbers; pass the starting value of each unknown")
        self.vector = gk.concat(list(map(real_vector, self._arrays)))

    def _make_complex(self, leaf: int) -> None:
        self.are_complex[leaf] = True
        self._arrays[leaf] = gk.astype(self._arrays[leaf], complex_of(self._arrays[leaf].dtype))
        self.vector = gk.astype(gk.concat(list(map(real_vector, self._arrays))), self.vector.dtype)

    def nested(self, vectors: Tensor, axis: int = 0) -> Any:
        """`vectors` nested like the start, with the shapes of its arrays in place of `axis`."""
        before, after, parts, offset = vectors.shape[:axis], vectors.shape[axis + 1 :], [], 0
        for shape, has_parts in zip(self.shapes, self.are_complex):
            size = math.prod(shape) * (2 if has_parts else 1)
            part = vectors[(*[slice(None)] * axis, slice(offset, offset + size))]
            part = from_parts(part, axis) if has_parts else part
            parts.append(gk.copy(part.reshape((*before, *shape, *after))))
            offset += size
        return self.structure.unflatten(parts)

    def raveled(self, value: Any, source: str = "the function", *, for_both_parts: bool = False) -> Tensor:
        """A result that must be nested and shaped like the start, as one vector.

        With `for_both_parts` it is real, and each number serves both parts of a complex unknown.
        """
        try:
            parts = self.structure.flatten_up_to(value)
        except ValueError:
            parts = [None]
        if any(part is None or isinstance(part, dict) for part in parts):
            raise TypeError(
                f"{self.name}: {source} gives {tree.flatten(value)[1]}; it must be nested as {self.role} is, "
                f"{self.structure}"
            )
        rows, names, dtype = [], tree.leaf_names(self.structure, self.role), self.vector.dtype
        for leaf, (part, shape) in enumerate(zip(parts, self.shapes)):
            array = as_floats(f"{self.name}: {source}", part, dtype) if for_both_parts else as_inexact(part, dtype)
            if array.shape != shape and not array.size == math.prod(shape) == 1:
                raise ValueError(
                    f"{self.name}: {source} gives shape {array.shape} for {names[leaf]}, which has shape "
                    f"{shape}; it must give one value for each unknown"
                )
            if self.are_complex[leaf]:
                array = gk.repeat(array, 2) if for_both_parts else gk.astype(array, complex_of(array.dtype))
            elif is_complex(array.dtype):
                error = _NotReal(f"{self.name}: {source} is complex, but {names[leaf]} is real; make that complex too")
                error.unknowns, error.leaf = self, leaf
                raise error
            rows.append(real_vector(array))
        return gk.concat(rows)

    def traced(
        self, function: Callable[..., Any], numbers: int = 0, ravel: Callable[[Any], Tensor] | None = None
    ) -> Converted:
        """`function(*numbers, x)` from vector to vector. If its result has a wider type, the unknowns take that.

        A solve inside it that fails gives NaN, which the solver around it treats as a bad trial.
        """

        def on_vector(*inputs: Tensor) -> Tensor:
            try:
                result = (ravel or self.raveled)(function(*inputs[:-1], self.nested(inputs[-1])))
            except (TypeError, ValueError) as error:  # NumPy wraps the refusal when it fills an array.
                if f"{self.name} is being traced" in f"{error} {error.__cause__}":
                    error.add_note(f"{self.name}: {_PORTING}")
                raise
            return gk.astype(result, np.promote_types(result.dtype, self.vector.dtype))

        while True:  # The type only widens, so this ends.
            shape, dtype = read(self.vector).type
            try:
                with rejecting_failures():
                    converted = convert(self.name, on_vector, [*[((), dtype)] * numbers, (shape, dtype)])
            except _NotReal as error:
                if error.unknowns is not self:  # It is that of a solve inside the function.
                    raise
                self._make_complex(error.leaf)
                continue
            if converted.body.outputs[0].dtype == dtype:
                return converted
            self.vector = gk.astype(self.vector, converted.body.outputs[0].dtype)
