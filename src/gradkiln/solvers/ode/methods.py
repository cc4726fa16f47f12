"""One step of each method. Both have order 5, an error estimate of order 4, and an interpolant of degree 4."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradkiln.functions import namespace as gk
from gradkiln.functions.linalg.systems import solve
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.differentiation import jacfwd, jvp

Field = Callable[[Tensor, Tensor], Tensor]
"""The right-hand side, of a time and a vector."""

ORDER = 5


class Step(NamedTuple):
    state: list[Tensor]
    """The solution at the step's end, and then whatever else the method carries to the next step."""
    errors: list[Tensor]
    """Estimates that must each be within the tolerance."""
    polynomial: list[Tensor]
    """For `interpolate`."""


class Method(NamedTuple):
    start: Callable[[Field, Tensor, Tensor], list[Tensor]]
    """(field, t, y) -> the state."""
    step: Callable[[Field, Tensor, Tensor, Sequence[Tensor]], Step]
    """(field, t, h, state) -> the step from t to t + h."""


def interpolate(polynomial: Sequence[Tensor], fraction: Tensor | float) -> Tensor:
    """The solution at that fraction of the step."""
    y, change, first, second, third = polynomial
    return y + fraction * (change + (1 - fraction) * (first + fraction * (second + fraction * third)))


def _combination(weights: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    first, *others = (weight * vector for weight, vector in zip(weights, vectors, strict=True) if weight)
    return sum(others, first)


# Dormand and Prince's pair. The last row gives the solution, so the last stage is the next step's first.
_EXPLICIT_TIMES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
_EXPLICIT_ROWS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_EXPLICIT_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_EXPLICIT_QUARTIC = (
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)


def _explicit_step(field: Field, t: Tensor, h: Tensor, state: Sequence[Tensor]) -> Step:
    y, *slopes = state
    for fraction, row in zip(_EXPLICIT_TIMES, _EXPLICIT_ROWS):
        change = h * _combination(row, slopes)
        reached = y + change
        slopes.append(field(t + fraction * h, reached))
    bend, quartic = h * slopes[0] - change, h * _combination(_EXPLICIT_QUARTIC, slopes)
    polynomial = [y, change, bend, change - h * slopes[-1] - bend + quartic, -quartic]
    return Step([reached, slopes[-1]], [h * _combination(_EXPLICIT_ERROR, slopes)], polynomial)


# Steinebach's Rosenbrock method Rodas5P. Each stage is one linear system, with no iteration to differentiate.
_GAMMA = 0.21193756319429014
_STIFF_TIMES = (0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664, 1, 1, 1)
_STIFF_DRIFTS = (-0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069, 0, 0, 0)
_LAST = (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256, 0.030198172008377946)
_STIFF_ROWS = (
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _LAST,
    (*_LAST, 1),
    (*_LAST, 1, 1),
)
# fmt: off
_STIFF_COUPLINGS = (
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125, -0.6610691825249471),
    (30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783, -19.097331116725623,
     -28.087943162872662),
    (37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047, -40.06618937091002,
     -54.66780262877968, -9.48861652309627),
)
_STIFF_POLYNOMIAL = (
    (25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204, 0.524948541321073,
     1.1241088310450404, 0.4272876194431874, -0.17202221070155493),
    (-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796, 20.176138334709044,
     15.98066361424651, -6.789040303419874, -6.710236069923372),
    (11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643, -52.072871366152654,
     -59.78993625266729, -0.15582684282751913, 4.883087185713722),
)
# fmt: on
_TESTED_FRACTION = 0.6  # Off the middle, where an odd error would vanish.


def _finite(derivative: Tensor) -> Tensor:
    """An infinite slope, as of sqrt(t) at 0, is left out. The error estimate then keeps that step short."""
    return gk.where(gk.isfinite(derivative), derivative, 0)


def _stiff_step(field: Field, t: Tensor, h: Tensor, state: Sequence[Tensor]) -> Step:
    (y,) = state
    slope, drift = jvp(lambda time: field(time, y), (t,), (gk.ones_like(t),))
    drift = h * _finite(drift)
    matrix = gk.eye(y.shape[0], dtype=y.dtype) - (_GAMMA * h) * _finite(jacfwd(lambda point: field(t, point))(y))
    stages = [solve(matrix, _GAMMA * h * (slope + _GAMMA * drift))]  # Compiled code factors the matrix only once.
    for fraction, weight, row, couplings in zip(_STIFF_TIMES, _STIFF_DRIFTS, _STIFF_ROWS, _STIFF_COUPLINGS):
        change = _combination(row, stages)
        slope = field(t + fraction * h, y + change)
        slope = slope + weight * drift if weight else slope
        stages.append(solve(matrix, _GAMMA * (h * slope + _combination(couplings, stages))))
    change = change + stages[-1]
    polynomial = [y, change, *[_combination(row, stages) for row in _STIFF_POLYNOMIAL]]

    # A very stiff component is exact at the ends of a step of any length, so the interpolant needs a test of its own.
    tested = gk.full_like(t, _TESTED_FRACTION)
    inside, rate = jvp(lambda own: interpolate(polynomial, own), (tested,), (gk.ones_like(t),))
    defect = solve(matrix, _GAMMA * (rate - h * field(t + tested * h, inside)))
    return Step([y + change], [stages[-1], defect], polynomial)


EXPLICIT = Method(lambda field, t, y: [y, field(t, y)], _explicit_step)
STIFF = Method(lambda field, t, y: [y], _stiff_step)
