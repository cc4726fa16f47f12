"""Derive the polynomials behind `gk.special`, and write them to `primitives/special/fits.py`.

    python tools/fit_special.py

Each is a Chebyshev series on [-1, 1], computed in 50 digits, cut where its terms fall below `TOLERANCE`, and then
written in powers. The nodes and weights of the quadrature rule are here too. Needs mpmath.
"""

import textwrap
from collections.abc import Callable
from pathlib import Path

import mpmath as mp

OUTPUT = Path(__file__).resolve().parents[1] / "src/gradkiln/primitives/special/fits.py"
POINTS = 48
TOLERANCE = 2e-18  # Well below rounding, since derivatives are those of the polynomial.
NODES = 40
CONSTANTS = {"ERFCX_CENTRE": 4, "INVERSE_SEAM": 4, "INVERSE_END": 750, "I_SEAM": 12, "K_SEAM": 1.5, "J_SEAM": 3}
mp.mp.dps = 50


def fit(function: Callable[[mp.mpf], mp.mpf]) -> list[float]:
    """Coefficients, lowest power first."""
    angles = [mp.pi * (i + mp.mpf(0.5)) / POINTS for i in range(POINTS)]
    values = [function(mp.cos(angle)) for angle in angles]
    series = [
        mp.fdot(values, [mp.cos(k * angle) for angle in angles]) * (2 if k else 1) / POINTS for k in range(POINTS)
    ]
    count = 1 + max(k for k, term in enumerate(series) if abs(term) > TOLERANCE)
    if count > POINTS - 8:
        raise RuntimeError("fit: the series converges too slowly; shorten the interval")
    basis = [[1], [0, 1]]
    while len(basis) < count:
        basis.append([2 * a - b for a, b in zip([0, *basis[-1]], [*basis[-2], 0, 0])])
    return [float(sum(series[k] * basis[k][power] for k in range(power, count))) for power in range(count)]


def between(t: mp.mpf, low: mp.mpf, high: mp.mpf) -> mp.mpf:
    return low + (high - low) * (t + 1) / 2


def erfcx(t: mp.mpf) -> mp.mpf:
    """(x + 1/2) erfcx(x), with t = (x - centre) / (x + centre)."""
    x = CONSTANTS["ERFCX_CENTRE"] * (1 + t) / (1 - t)
    return (x + 0.5) * mp.erfc(x) * mp.exp(x * x)


def inverse_near(t: mp.mpf) -> mp.mpf:
    """erfinv(x) / x, with t linear in w = -log(1 - x²)."""
    x = mp.sqrt(-mp.expm1(-between(t, 0, CONSTANTS["INVERSE_SEAM"])))
    return mp.erfinv(x) / x


def inverse_far(t: mp.mpf) -> mp.mpf:
    """erfinv(x) / √w, with w = -log(1 - x) and t linear in its power -1/4."""
    w = between(t, *[mp.root(CONSTANTS[end], -4) for end in ("INVERSE_END", "INVERSE_SEAM")]) ** -4
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) + w, mp.sqrt(w)) / mp.sqrt(w)


def bessel_i(order: int, t: mp.mpf) -> mp.mpf:
    """√x exp(-x) I(x), with t linear in 1 / x."""
    x = CONSTANTS["I_SEAM"] / between(t, 0, 1)
    return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x)


def bessel_k(order: int, t: mp.mpf) -> mp.mpf:
    """√x exp(x) K(x), with t linear in 1 / √x."""
    x = CONSTANTS["K_SEAM"] / between(t, 0, 1) ** 2
    return mp.besselk(order, x) * mp.exp(x) * mp.sqrt(x)


def hankel(order: int, t: mp.mpf) -> mp.mpc:
    """√x exp(-ix) (J(x) + i Y(x)), with t linear in 1 / x."""
    x = CONSTANTS["J_SEAM"] / between(t, 0, 1)
    return mp.hankel1(order, x) * mp.expj(-x) * mp.sqrt(x)


def zeta(s: mp.mpf) -> mp.mpf:
    """Riemann's function without its pole."""
    return (s - 1) * mp.zeta(s)


def gauss_legendre() -> tuple[list[float], list[float]]:
    """Nodes and weights on [0, 1]."""
    guesses = [-mp.cospi((i + mp.mpf(0.75)) / (NODES + 0.5)) for i in range(NODES)]
    roots = [mp.findroot(lambda x: mp.legendre(NODES, x), (guess, guess + 1e-6)) for guess in guesses]
    weights = [(1 - x * x) / (NODES * mp.legendre(NODES - 1, x)) ** 2 for x in roots]
    return [float((x + 1) / 2) for x in roots], list(map(float, weights))


def main() -> None:
    tables = {"ERFCX": fit(erfcx), "INVERSE_NEAR": fit(inverse_near), "INVERSE_FAR": fit(inverse_far)}
    for n in (0, 1):
        tables[f"I{n}"] = fit(lambda t, n=n: bessel_i(n, t))
        tables[f"K{n}"] = fit(lambda t, n=n: bessel_k(n, t))
        tables[f"H{n}_REAL"] = fit(lambda t, n=n: hankel(n, t).real)
        tables[f"H{n}_IMAGINARY"] = fit(lambda t, n=n: hankel(n, t).imag)
    tables["ZETA"] = fit(zeta)
    tables["NODES"], tables["WEIGHTS"] = gauss_legendre()
    lines = ['"""Written by tools/fit_special.py, which says what each table approximates. Do not edit."""', ""]
    lines += [*[f"{name} = {value}" for name, value in CONSTANTS.items()], "", "# fmt: off"]
    for name, table in tables.items():
        numbers = textwrap.wrap(", ".join(map(repr, table)) + ",", 116, break_on_hyphens=False)
        lines += [f"{name} = (", *[f"    {line}" for line in numbers], ")"]
        print(f"{name}: {len(table)} numbers, whose sizes sum to {sum(map(abs, table)):.2f}")
    OUTPUT.write_text("\n".join([*lines, "# fmt: on", ""]), "utf-8")


if __name__ == "__main__":
    main()
