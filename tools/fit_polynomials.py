"""Derive the polynomial coefficients of the C math routines and write them into their headers.

    python tools/fit_polynomials.py [HEADER ...]      # for example tanh_f32; every header by default

Each polynomial minimises the largest weighted error on its interval (Remez exchange on a grid, in 50 digits). The
weight turns an error of the polynomial into the relative error of the routine. Coefficients are rounded one at a time,
lowest power first, and the rest refitted, so that later ones make up for the rounding of earlier ones.

A header holds a polynomial as `static const float p[] = {...};`, lowest power first. Only that array is rewritten, so a
change of degree also needs a change to the evaluation below it. Needs mpmath.
"""

import re
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import mpmath as mp
import numpy as np

HEADERS = Path(__file__).resolve().parents[1] / "src/gradkiln/backends/c/include/math"
GRID_POINTS = 600
mp.mp.dps = 50


@dataclass(frozen=True)
class Fit:
    header: str
    variable: str
    degree: int
    interval: tuple[float, float]
    target: Callable[[mp.mpf], mp.mpf]
    weight: Callable[[mp.mpf], mp.mpf]
    leading: tuple[int, ...] = ()  # exact coefficients of the lowest powers


def remez(points: list, targets: list, weights: list, powers: range) -> list:
    """Coefficients of `powers` that minimise the largest weighted distance from `targets`."""
    # Dividing by the lowest power leaves an ordinary polynomial, whose best error alternates in sign.
    targets = [target / x ** powers[0] for x, target in zip(points, targets)]
    weights = [abs(weight * x ** powers[0]) for x, weight in zip(points, weights)]
    count = len(powers)
    reference = [(2 * i + 1) * len(points) // (2 * count + 2) for i in range(count + 1)]
    for _ in range(100):
        rows = [[points[i] ** k for k in range(count)] + [(-1) ** j / weights[i]] for j, i in enumerate(reference)]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([targets[i] for i in reference]))
        errors = [w * (mp.polyval(coefficients[::-1], x) - t) for x, t, w in zip(points, targets, weights)]
        sizes = [abs(error) for error in errors]
        if max(sizes) <= abs(level) * 1.001:
            return coefficients
        large = [i for i, size in enumerate(sizes) if size >= abs(level) * (1 - 1e-12)]
        runs = groupby(large, key=[error > 0 for error in errors].__getitem__)
        reference = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(reference) > count + 1:
            reference.pop(0 if sizes[reference[0]] < sizes[reference[-1]] else -1)
    raise RuntimeError("remez: the exchange did not converge; lower the degree or raise the precision")


def solve(fit: Fit) -> tuple[list, float]:
    """The rounded coefficients, lowest power first, and their largest weighted error."""
    scalar = np.float32 if fit.header.endswith("f32") else np.float64
    low, high = map(mp.mpf, fit.interval)
    points = [low + (high - low) * (1 - mp.cospi((i + 0.5) / GRID_POINTS)) / 2 for i in range(GRID_POINTS)]
    weights = [fit.weight(x) for x in points]
    residuals = [fit.target(x) for x in points]
    coefficients = []
    for power in range(fit.degree + 1):
        if power < len(fit.leading):
            exact = fit.leading[power]
        else:
            exact = remez(points, residuals, weights, range(power, fit.degree + 1))[0]
        coefficients.append(scalar(float(exact)))
        residuals = [rest - float(coefficients[-1]) * x**power for x, rest in zip(points, residuals)]
    return coefficients, float(max(abs(weight * rest) for weight, rest in zip(weights, residuals)))


def with_coefficients(text: str, fit: Fit, coefficients: list) -> str:
    """The header's text with the array `fit.variable` replaced."""
    array = re.search(rf"(  static const (float|double) {fit.variable}\[\] = ){{[^}}]*}};", text)
    if array is None:
        raise ValueError(f"with_coefficients: {fit.header}.h has no array {fit.variable}[]; declare one")
    suffix = "f" if array[2] == "float" else ""
    literals = ", ".join(str(coefficient) + suffix for coefficient in coefficients)
    lines = textwrap.fill(f"{array[1]}{{{literals}}};", 120, subsequent_indent=" " * 6, break_on_hyphens=False)
    return text.replace(array[0], lines)


def relative(header: str, variable: str, degree: int, interval: tuple, target: Callable, leading: tuple = (1,)) -> Fit:
    return Fit(header, variable, degree, interval, target, lambda x: 1 / target(x), leading)


def over_root(function: Callable) -> Callable:
    """An odd function f(x) as f(x) / x, in terms of z = x * x."""
    return lambda z: function(mp.sqrt(z)) / mp.sqrt(z)


def expm1_fit(header: str, degree: int) -> Fit:
    """expm1(r) = r + r^2 p(r)."""
    return Fit(header, "p", degree, REDUCED, lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r))


def log_fit(header: str, degree: int) -> Fit:
    """2 atanh(s) = 2 s + s z p(z), with z = s^2 and |s| <= 3 - 2 sqrt(2)."""
    return Fit(header, "p", degree, (0, 0.1716**2), lambda z: 2 * (over_root(mp.atanh)(z) - 1) / z, lambda z: z / 2)


def erf_fits(header: str, degrees: tuple[int, int], limit: float, power: int, floor: float) -> list[Fit]:
    """erf(a) = a + a p(a^2) up to 1, and 1 - q(a - 1)^power from there to `limit`."""
    ratio = over_root(mp.erf)

    def root(t: mp.mpf) -> mp.mpf:
        return mp.root(mp.erfc(1 + t), power)

    # The weight is a first-order estimate, too small where the tail is no larger than the error: hence the floor.
    def weight(t: mp.mpf) -> mp.mpf:
        return power * max(mp.erfc(1 + t), floor) / root(t) / mp.erf(1 + t)

    return [
        Fit(header, "p", degrees[0], (0, 1), lambda z: ratio(z) - 1, lambda z: 1 / ratio(z)),
        Fit(header, "q", degrees[1], (0, limit - 1), root, weight),
    ]


REDUCED = (-0.3466, 0.3466)  # half of log(2), and a margin for rounding in the argument reduction

FITS = [
    expm1_fit("expm1_reduced_f32", 4),
    expm1_fit("expm1_reduced_f64", 9),
    relative("sigmoid_f32", "p", 5, REDUCED, lambda r: mp.exp(-r)),
    relative("tanh_f32", "p", 2, (0, 0.1733**2), over_root(mp.tanh)),
    relative("tanh_f64", "p", 6, (0, 0.1733**2), over_root(mp.tanh)),
    log_fit("log_reduced_f32", 2),
    log_fit("log_reduced_f64", 6),
    *erf_fits("erf_f32", (5, 8), limit=4, power=4, floor=1e-7),
    *erf_fits("erf_f64", (11, 17), limit=6, power=8, floor=2e-16),
    Fit("sine_wave_f32", "p", 3, (0, 1), lambda z: (over_root(mp.sin)(z) - 1) / z, lambda z: z / over_root(mp.sin)(z)),
    relative("sine_wave_f32", "q", 4, (0, 1), lambda z: mp.cos(mp.sqrt(z))),
]


def main(headers: list[str]) -> None:
    known = sorted({fit.header for fit in FITS})
    if unknown := sorted(set(headers) - set(known)):
        sys.exit(f"fit_polynomials: no polynomial in {', '.join(unknown)}; choose from {', '.join(known)}")
    for fit in FITS:
        if fit.header in (headers or known):
            coefficients, error = solve(fit)
            path = HEADERS / f"{fit.header}.h"
            path.write_text(with_coefficients(path.read_text(), fit, coefficients))
            print(f"{fit.header} {fit.variable}: degree {fit.degree}, relative error {error:.2e}")


if __name__ == "__main__":
    main(sys.argv[1:])
