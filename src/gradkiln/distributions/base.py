"""What all distributions share: parameters, shapes, and the checks of both parameters and values."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from gradkiln.core.shapes import Shape, as_shape, broadcast_shapes
from gradkiln.functions import namespace as gk
from gradkiln.functions.random import require
from gradkiln.solvers.failures import is_rejecting
from gradkiln.tensors.operands import as_tensor, is_weak, promoted
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.differentiation import stop_gradient


class Domain(NamedTuple):
    """The values that a parameter or a draw may take. `holds` is false for NaN."""

    text: str
    holds: Callable[[Tensor], Tensor]


REAL = Domain("a number", lambda x: x == x)
POSITIVE = Domain("positive", lambda x: x > 0)
NOT_NEGATIVE = Domain("0 or more", lambda x: x >= 0)
PROBABILITY = Domain("from 0 to 1", lambda x: (x >= 0) & (x <= 1))
COUNT = Domain("a whole number, 0 or more", lambda x: (x >= 0) & (x == gk.floor(x)) & (x < math.inf))


def floats(function: str, *values: Any) -> list[Tensor]:
    return [wrap(node) for node in promoted(function, *values, floats=True)]


def in_float64(formula: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """The result has the type of the operands."""
    return gk.astype(formula(*[gk.astype(operand, gk.float64) for operand in operands]), operands[0].dtype)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else is_weak(value)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def parameter(name: str) -> Any:
    """An attribute that holds a parameter, broadcast to the batch."""
    return property(lambda self: self._spread(self._named()[name], self._ranks.get(name, 0)))


class Distribution:
    """A batch of distributions of one family. A draw has the shape `sample_shape + batch_shape + event_shape`.

    Bad parameters and values outside the support raise ValueError. With `validate_args=False`, and at the trial points
    of `minimize` and `nuts`, they give a `log_prob` of NaN and of -inf.
    """

    has_rsample = False
    """Whether draws can be differentiated by the parameters."""

    _domains: ClassVar[Mapping[str, Domain]] = {}
    _ranks: ClassVar[Mapping[str, int]] = {}
    """How many of a parameter's last axes belong to one distribution, if any do."""
    _support: ClassVar[Domain] = REAL
    _cancels: ClassVar[bool] = False
    """Whether its logarithms are differences of terms that grow with a parameter, which float32 would not survive."""

    def __init__(self, batch_shape: Any = (), event_shape: Any = (), validate_args: bool | None = None) -> None:
        self.batch_shape: Shape = as_shape(self._name, batch_shape)
        self.event_shape: Shape = as_shape(self._name, event_shape)
        self._validates = validate_args is None or bool(validate_args)
        self._given: dict[str, Any] = {}

    def _take(self, validate_args: bool | None, **given: Any) -> None:
        """Python's numbers stay as they are, so that beside a float64 value they lose no digits."""
        Distribution.__init__(self, validate_args=validate_args)
        for name, value in given.items():
            self._given[name] = _frozen(value) if _is_plain(value) else as_tensor(f"{self._name}: {name}", value)
        batches = []
        for name, value in self._named().items():
            rank = self._ranks.get(name, 0)
            if value.ndim < rank:
                raise ValueError(f"{self._name}: {name} has shape {value.shape}; it needs {rank} or more axes")
            batches.append(value.shape[: value.ndim - rank])
        self.batch_shape = broadcast_shapes(self._name, *batches)
        if self._checks:
            for text, holds in self._conditions(self._named()).items():
                require(read(holds), f"{self._name}: {text}")

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _checks(self) -> bool:
        return self._validates and not is_rejecting()

    def _named(self) -> dict[str, Tensor]:
        return dict(zip(self._given, self._parameters()))

    def _parameters(self, *others: Any) -> list[Tensor]:
        """`others` and then the parameters, all of one float type."""
        return floats(self._name, *others, *self._given.values())

    def _conditions(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the parameters must meet, each in words and for every distribution of the batch."""
        domains = {name: self._domains.get(name, REAL) for name in named}
        return {f"{name} must be {domain.text}": domain.holds(named[name]) for name, domain in domains.items()}

    def _spread(self, x: Any, rank: int = 0) -> Tensor:
        shape = self.batch_shape + x.shape[x.ndim - rank :]
        return x if x.shape == shape else gk.broadcast_to(x, shape)

    def _inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return self._support.holds(x)

    def _at(self, method: str, value: Any) -> tuple[list[Tensor], Shape]:
        """The value with the parameters, and the shape of one number for each of its events."""
        x, *parameters = self._parameters(value)
        start = x.ndim - len(self.event_shape)
        if start < 0 or x.shape[start:] != self.event_shape:
            raise ValueError(f"{self._name}.{method}: got shape {x.shape}; it must end in {self.event_shape}")
        return [x, *parameters], broadcast_shapes(f"{self._name}.{method}", x.shape[:start], self.batch_shape)

    def _finished(self, result: Tensor, parameters: list[Tensor], shape: Shape) -> Tensor:
        for holds in self._conditions(dict(zip(self._given, parameters))).values():
            result = gk.where(holds, result, math.nan)
        return result if result.shape == shape else gk.broadcast_to(result, shape)

    def _missing(self, method: str, advice: str = "") -> NotImplementedError:
        return NotImplementedError(f"{self._name} has no {method}{advice}")

    def log_prob(self, value: Any) -> Tensor:
        """The logarithm of the density, or of the probability, at `value`."""
        operands, shape = self._at("log_prob", value)
        inside = self._inside(*operands)
        if self._checks:
            message = f"the value must be {self._support.text}; for -inf elsewhere, pass validate_args=False"
            require(read(inside), f"{self._name}.log_prob: {message}")
        is_nan = gk.any(gk.isnan(operands[0]), tuple(range(-len(self.event_shape), 0)))
        result = gk.where(is_nan, math.nan, gk.where(inside, self._formula("log_prob")(*operands), -math.inf))
        return self._finished(result, operands[1:], shape)

    def _formula(self, name: str) -> Callable[..., Tensor]:
        """A subclass gives `_name`, a function of the parameters, after the value if there is one."""
        found = getattr(self, f"_{name}", None)
        if found is None:
            raise self._missing(name)
        return functools.partial(in_float64, found) if self._cancels and name in ("log_prob", "entropy") else found

    def cdf(self, value: Any) -> Tensor:
        """The probability of a draw up to `value`."""
        operands, shape = self._at("cdf", value)
        return self._finished(self._formula("cdf")(*operands), operands[1:], shape)

    def icdf(self, value: Any) -> Tensor:
        """The inverse of `cdf`. It is NaN outside [0, 1]."""
        operands, shape = self._at("icdf", value)
        result = gk.where(PROBABILITY.holds(operands[0]), self._formula("icdf")(*operands), math.nan)
        return self._finished(result, operands[1:], shape)

    def _drawn(self, method: str, sample_shape: Any) -> Tensor:
        shape = as_shape(f"{self._name}.{method}", sample_shape) + self.batch_shape + self.event_shape
        return self._formula("draw")(shape, *self._parameters())

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draws from `gk.random`'s default generator, which can be differentiated by the parameters."""
        if not self.has_rsample:
            raise self._missing("rsample", ": its draws have no derivative; use sample, and differentiate log_prob")
        return self._drawn("rsample", sample_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draws from `gk.random`'s default generator, with no derivative."""
        return stop_gradient(self.rsample(sample_shape) if self.has_rsample else self._drawn("sample", sample_shape))

    def entropy(self) -> Tensor:
        """The mean of `-log_prob`."""
        parameters = self._parameters()
        return self._finished(self._formula("entropy")(*parameters), parameters, self.batch_shape)

    @property
    def mean(self) -> Tensor:
        return self._spread(self._formula("mean")(*self._parameters()), len(self.event_shape))

    @property
    def variance(self) -> Tensor:
        return self._spread(self._formula("variance")(*self._parameters()), len(self.event_shape))

    @property
    def stddev(self) -> Tensor:
        return gk.sqrt(self.variance)

    def expand(self, batch_shape: Any) -> Self:
        """The same distributions, repeated to a larger batch."""
        wider, shape = copy.copy(self), as_shape(f"{self._name}.expand", batch_shape)
        if broadcast_shapes(f"{self._name}.expand", self.batch_shape, shape) != shape:
            raise ValueError(f"{self._name}.expand: a batch of shape {self.batch_shape} does not broadcast to {shape}")
        wider.batch_shape = shape
        return wider

    def __repr__(self) -> str:
        return f"{self._name}(batch_shape={self.batch_shape}, event_shape={self.event_shape})"


class Independent(Distribution):
    """`base_distribution` with the last `reinterpreted_batch_ndims` axes of its batch as part of one event."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(batch):
            raise ValueError(f"Independent: cannot take {count} axes from a batch of shape {batch}; take fewer")
        super().__init__(batch[: len(batch) - count], batch[len(batch) - count :] + base_distribution.event_shape)
        self.base_dist, self.reinterpreted_batch_ndims = copy.copy(base_distribution), count
        self.has_rsample = base_distribution.has_rsample
        if validate_args is not None:
            self.base_dist._validates = bool(validate_args)

    def _summed(self, x: Tensor) -> Tensor:
        return gk.sum(x, tuple(range(-self.reinterpreted_batch_ndims, 0)))

    def log_prob(self, value: Any) -> Tensor:
        return self._summed(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self._summed(self.base_dist.entropy())

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def expand(self, batch_shape: Any) -> Self:
        wider = super().expand(batch_shape)
        wider.base_dist = self.base_dist.expand(wider.batch_shape + self.event_shape[: self.reinterpreted_batch_ndims])
        return wider
