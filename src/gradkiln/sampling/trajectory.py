"""One transition of the No-U-Turn sampler, as loops that compile.

It follows Hoffman and Gelman, with Betancourt's choice of the next point by weight, and with tests for a turn across
the seam of two halves as well as between their ends. Momenta and forces are in coordinates where the mass is the
identity. `scale`, a vector or a matrix, takes a move there to a move of the position.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gradkiln.functions import namespace as gk
from gradkiln.functions.random import Generator
from gradkiln.tensors import tree
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.control_flow import while_loop

Density = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a position to the logarithm of the density and its gradient."""

DIVERGENCE = 1000.0
"""A step that gains this much energy has left the trajectory."""


class Point(NamedTuple):
    position: Tensor
    log_density: Tensor
    force: Tensor
    energy: Tensor


class _End(NamedTuple):
    position: Tensor
    momentum: Tensor
    force: Tensor


class _Span(NamedTuple):
    """The momenta of a run of steps."""

    total: Tensor
    first: Tensor
    last: Tensor


class Tally(NamedTuple):
    steps: Any
    acceptance: Any  # Summed over the steps.
    diverged: Any


class _Branch(NamedTuple):
    """The steps of one doubling. `waiting` has, at level k, a span of 2**k steps whose other half is being taken."""

    end: _End
    span: _Span
    waiting: _Span
    chosen: Point
    log_weight: Any
    count: Any
    turned: Any
    tally: Tally


class _Tree(NamedTuple):
    """`front` is the end that grew last, and `direction` is its direction in time."""

    front: _End
    back: _End
    direction: Any
    total: Tensor
    waiting: _Span
    chosen: Point
    log_weight: Any
    depth: Any
    turned: Any
    tally: Tally


def to_position(scale: Tensor, move: Tensor) -> Tensor:
    return scale * move if scale.ndim == 1 else scale @ move


def to_force(scale: Tensor, gradient: Tensor) -> Tensor:
    return scale * gradient if scale.ndim == 1 else gradient @ scale


def _either(condition: Tensor, first: Any, second: Any) -> Any:
    return tree.map_leaves(lambda a, b: gk.where(condition, a, b), first, second)


def _joined(earlier: _Span, later: _Span) -> tuple[_Span, Tensor]:
    """The whole span, and whether it has turned back on itself."""
    whole = _Span(earlier.total + later.total, earlier.first, later.last)
    to_seam = _Span(earlier.total + later.first, earlier.first, later.first)
    from_seam = _Span(later.total + earlier.last, earlier.last, later.last)
    first, *others = [gk.sum(span.total * end) > 0 for span in (whole, to_seam, from_seam) for end in span[1:]]
    for goes_on in others:
        first = first & goes_on
    return whole, ~first


def _absorb(waiting: _Span, momentum: Tensor, count: Tensor) -> tuple[_Span, _Span, Tensor]:
    """Join step number `count` with the spans that it completes: one for each trailing 1 among the count's bits."""

    def completes(carry: tuple[Tensor, _Span, Tensor]) -> Tensor:
        return (count >> carry[0]) & 1 == 1

    def join(carry: tuple[Tensor, _Span, Tensor]) -> tuple[Tensor, _Span, Tensor]:
        level, span, turned = carry
        span, turns = _joined(_Span(*[part[level] for part in waiting]), span)
        return level + 1, span, turned | turns

    level, span, turned = while_loop(completes, join, (0, _Span(momentum, momentum, momentum), False))
    return _Span(*[part.at[level].set(own) for part, own in zip(waiting, span)]), span, turned


def transition(
    density: Density, start: Point, scale: Tensor, step_size: Tensor, max_depth: int, random: Generator
) -> tuple[Point, Tensor, Tally]:
    """The next point, the number of doublings, and the tally of the steps."""
    momentum = random.standard_normal(start.position.shape, gk.float64)
    start = start._replace(energy=gk.sum(momentum * momentum) / 2 - start.log_density)
    zero = gk.zeros((), dtype=gk.float64)

    def leap(branch: _Branch, step: Tensor) -> _Branch:
        halfway = branch.end.momentum + step / 2 * branch.end.force
        position = branch.end.position + step * to_position(scale, halfway)
        log_density, gradient = density(position)
        force = to_force(scale, gradient)
        momentum = halfway + step / 2 * force
        energy = gk.sum(momentum * momentum) / 2 - log_density
        # NaN, from a failed solve or a gradient, and a density of either infinity are all points of no weight.
        gain = gk.where(gk.isfinite(energy), energy - start.energy, math.inf)
        log_weight = gk.logaddexp(branch.log_weight, -gain)
        is_chosen = random.random((), gk.float64) < gk.exp(-gain - log_weight)
        chosen = _either(is_chosen, Point(position, log_density, force, energy), branch.chosen)
        waiting, span, turned = _absorb(branch.waiting, momentum, branch.count)
        acceptance = branch.tally.acceptance + gk.exp(-gk.maximum(gain, 0))
        tally = Tally(branch.tally.steps + 1, acceptance, gain > DIVERGENCE)
        return _Branch(
            _End(position, momentum, force), span, waiting, chosen, log_weight, branch.count + 1, turned, tally
        )

    def double(old: _Tree) -> _Tree:
        reverses = random.random((), gk.float64) < 0.5
        front, back = _either(reverses, (old.back, old.front), (old.front, old.back))
        direction = gk.where(reverses, -old.direction, old.direction)
        before = _Span(old.total, back.momentum, front.momentum)
        new = while_loop(
            lambda branch: (branch.count >> old.depth == 0) & ~branch.turned & ~branch.tally.diverged,
            lambda branch: leap(branch, direction * step_size),
            _Branch(front, before, old.waiting, old.chosen, zero - math.inf, 0, False, old.tally),
        )
        is_whole = ~new.turned & ~new.tally.diverged
        # Favouring the new half moves further than a choice by weight alone, and is as exact.
        moves = is_whole & (random.random((), gk.float64) < gk.exp(new.log_weight - old.log_weight))
        span, turned = _joined(before, new.span)
        chosen, log_weight = _either(moves, new.chosen, old.chosen), gk.logaddexp(old.log_weight, new.log_weight)
        stops = turned | ~is_whole
        return _Tree(
            new.end, back, direction, span.total, new.waiting, chosen, log_weight, old.depth + 1, stops, new.tally
        )

    end = _End(start.position, momentum, start.force)
    waiting = _Span(*[gk.zeros((max_depth, *momentum.shape), dtype=gk.float64)] * 3)
    grown = while_loop(
        lambda own: (own.depth < max_depth) & ~own.turned,
        double,
        _Tree(end, end, zero + 1, momentum, waiting, start, zero, 0, False, Tally(0, zero, False)),
    )
    return grown.chosen, grown.depth, grown.tally
