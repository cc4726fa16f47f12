"""`gk.special` against mpmath over each function's whole range, and against SciPy at its ends."""

import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special
from functions.special_references import REFERENCES

import gradkiln as gk

ROUNDINGS = (8, 64, 512)
"""Allowed in a value, and in its first and second derivatives."""
THROUGH_A_LOGARITHM = ("erfinv", "erfcinv", "ndtri", "beta", "zeta", "gammainc", "log_gammainc", "log_beta")
"""These magnify the rounding of an exponent, as a rounding of their arguments would be."""
SAME_FORMULA = ("gammaincc", "log_gammainc", "betaincc", "log_betainc", "log_betaincc")
SLOW = (*SAME_FORMULA, "zeta of two", "y0", "k0e", "k1e")
ENDS = [-np.inf, -1e300, -3.0, -2.5, -1.0, -0.0, 0.0, 0.5, 1.0, 2.0, 1e300, np.inf, np.nan]


def slope(function, position):
    return lambda *point: gk.grad(lambda *own: function(*own).sum(), position)(*point)


def exact_derivatives(reference, point, position, reach):
    """The value and three derivatives, from differences in 90 digits."""
    with mp.workdps(90):
        point, step = [mp.mpf(float(each)) for each in point], mp.mpf(float(reach)) * 1e-18
        a, b, c, d = (
            reference(*point[:position], point[position] + k * step, *point[position + 1 :]) for k in range(-1, 3)
        )
        return [
            float(each)
            for each in (b, (c - a) / (2 * step), (a - 2 * b + c) / step**2, (d - 3 * c + 3 * b - a) / step**3)
        ]


def compare(name, count, dtype, stage, orders):
    reference, points = REFERENCES[name]
    with np.errstate(all="ignore"):
        points = [axis.astype(dtype) for axis in points(count)]
    inside = np.all([(axis != 0) & (axis != np.round(axis)) | (np.abs(axis) > 300) for axis in points], 0)
    if name == "betaln":  # A huge negative float32 is a whole number, and so a pole.
        inside &= np.all([(axis > 0) | (axis != np.round(axis)) for axis in points], 0)
    points, limits = [axis[inside] for axis in points], np.finfo(dtype)
    magnifies = name.startswith(THROUGH_A_LOGARITHM)
    reaches = np.minimum(np.abs(points, dtype=float), np.inf if magnifies else 1)
    exacts = [
        np.array([exact_derivatives(reference, each, position, own) for *each, own in zip(*points, reach)]).T
        for position, reach in enumerate(reaches)
    ]
    with np.errstate(all="ignore"):
        condition = np.nan_to_num(sum(np.abs(exact[1] / exact[0]) * reach for exact, reach in zip(exacts, reaches)))
    for position, (exact, reach) in enumerate(zip(exacts, reaches)):
        functions = [getattr(gk.special, name.split()[0])]
        while len(functions) < orders:
            functions.append(slope(functions[-1], position))
        results = stage(lambda *point, functions=functions: [each(*point) for each in functions])(
            *map(gk.tensor, points)
        )
        for order, found in enumerate(results):
            assert found.dtype == dtype
            with np.errstate(all="ignore"):
                loss = 1 + (np.abs(np.log(np.abs(exact[order]) + 1e-300)) + condition) * magnifies
                size = np.abs(exact[order]) * loss + np.abs(exact[order + 1]) * reach
                unresolved = np.abs(exact[0]) * 1e-75 / (reach * 1e-18) ** order
                allowed = ROUNDINGS[order] * limits.eps * size + unresolved + limits.tiny
                wrong = ~(np.abs(found.numpy() - exact[order]) <= allowed) & (
                    found.numpy() != exact[order].astype(dtype)
                )
            at = [each[wrong] for each in points]
            assert not wrong.any(), (
                f"order {order} by {position} at {at}: {found.numpy()[wrong]}, not {exact[order][wrong]}"
            )


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in REFERENCES],
)
def test_values_and_two_derivatives_match_mpmath(name):
    compare(name, 2 if "inc" in name else 8, np.float64, lambda function: function, 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_a_dense_sample_matches_mpmath(name, dtype):
    compare(name, 30, dtype, lambda function: function, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in REFERENCES if name not in SAME_FORMULA])
def test_compiled_code_matches_mpmath(name):
    compare(name, 8, np.float64, gk.jit, 2)


def test_an_incomplete_function_maps_and_compiles():
    a, x = np.array([0.3, 4, 50]), np.array([1.0, 60])
    found = gk.jit(gk.vmap(gk.special.gammaincc, (0, None)))(a, x)
    np.testing.assert_allclose(found, scipy.special.gammaincc(a[:, None], x), 1e-13)


def test_zeta_at_a_negative_start():
    s, q = np.array([2.0, 3, 2.5]), np.array([-1.5, -2.25, -0.5])
    np.testing.assert_allclose(gk.special.zeta(s, q), scipy.special.zeta(s, q), 1e-14)


def test_float32_stays_float32():
    for name in ("erfcx", "gamma", "j1", "k0e", "logit", "ndtri"):
        compare(name, 4, np.float32, lambda function: function, 2)


def at_the_ends(name):
    """Limits, poles and NaN, as pairs of the arguments and SciPy's values."""
    count = len(REFERENCES[name][1](4))
    own = [-1.0, 0.0, 0.5, 1.0, 2.0, np.inf, np.nan] if count > 1 else ENDS
    points = np.array(list(itertools.product(own, repeat=count))).T
    if name in ("beta", "betaln", "zeta of two"):  # Where a pole meets another or a NaN, SciPy picks a value.
        points = points[:, (points > 0).all(0) | ((points == 0).any(0) & (points == 0.5).any(0))]
    with np.errstate(all="ignore"):
        if name.startswith(("log_gamma", "log_beta")):
            return points, np.log(getattr(scipy.special, name[4:])(*points))
        return points, getattr(scipy.special, name.split()[0])(*points)


@pytest.mark.parametrize("name", REFERENCES)
def test_the_ends_of_the_range_match_scipy(name):
    points, expected = at_the_ends(name)
    found = getattr(gk.special, name.split()[0])(*points).numpy()
    wrong = ~np.isclose(found, expected, rtol=1e-13, atol=1e-149, equal_nan=True)
    wrong &= ~(np.isinf(points).any(0) & np.isnan(expected))  # SciPy leaves some limits out.
    assert not wrong.any(), f"at {points.T[wrong].tolist()}: {found[wrong]}, not {expected[wrong]}"


def test_slopes_at_the_edge_of_the_domain():
    special, shapes = gk.special, np.array([0.5, 1, 2])
    assert slope(special.gammainc, 1)(shapes, np.zeros(3)).tolist() == [np.inf, 1, 0]
    assert slope(special.gammainc, 0)(shapes, np.zeros(3)).tolist() == [0, 0, 0]
    np.testing.assert_allclose(slope(special.betainc, 2)(shapes, np.full(3, 3.0), np.zeros(3)), [np.inf, 3, 0])
    np.testing.assert_allclose(slope(special.betaincc, 2)(np.full(3, 3.0), shapes, np.ones(3)), [-np.inf, -3, 0])
    np.testing.assert_allclose(slope(special.rgamma, 0)(np.array([0.0, -1, -4])), [1, -1, 24])
    np.testing.assert_allclose(slope(special.beta, 0)(np.array(-1.5), np.array(0.5)), -4 * np.pi / 3)
    assert slope(special.j1, 0)(0.0) == slope(special.i1e, 0)(0.0) == 0.5
    assert slope(special.entr, 0)(0.0) == np.inf
    assert [each.tolist() for each in gk.grad(special.xlogy, (0, 1))(0.0, 0.0)] == [0, 0]
    assert gk.isnan(slope(special.gammainc, 0)(-1.0, 1.0))


def test_slopes_beside_a_tiny_argument():
    """To first order in it, these are -trigamma(-3.5), and the second derivative of a E₁(2) / Γ(1 + a) + a² c."""
    np.testing.assert_allclose(slope(gk.special.beta, 0)(np.array(-3.5), 1e-20), -float(mp.psi(1, -3.5)), 1e-13)
    c = mp.quad(lambda t: mp.exp(-t) * mp.log(t) / t, [2, mp.inf])
    curvature = slope(slope(gk.special.gammaincc, 0), 0)(np.array(1e-20), 2.0)
    np.testing.assert_allclose(curvature, float(2 * (c + mp.euler * mp.e1(2))), 1e-13)


def test_the_poles_of_digamma_match_scipy():
    x = np.array([-3.0, -1, -0.0, 0])
    np.testing.assert_array_equal(gk.special.digamma(x), scipy.special.digamma(x))


def test_whole_numbers_have_exact_factorials():
    assert gk.special.gamma(np.arange(1.0, 24)).tolist() == np.cumprod([1.0, *range(1, 23)]).tolist()


def test_what_where_leaves_out_has_no_derivative(staged):
    def total(x):
        return gk.where(x > 0, gk.special.k0(x) + gk.special.ndtri(x), 0).sum()

    assert staged(gk.grad(total))(gk.tensor([-1.0, 0.5]))[0] == 0


def test_long_arrays_and_broadcasting():
    a, x = np.linspace(0.5, 9, 3)[:, None], np.linspace(0, 20, 1500)
    np.testing.assert_allclose(gk.special.gammainc(a, x), scipy.special.gammainc(a, x), 1e-13)
    assert gk.special.betainc(np.ones((0, 2)), 1, 0.5).shape == (0, 2)
