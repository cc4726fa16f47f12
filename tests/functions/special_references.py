"""Each special function in mpmath, with points that cover its whole range."""

import itertools

import mpmath as mp
import numpy as np


def spread(count, low, high):
    """Irregular points, even on a logarithmic axis."""
    steps = (np.arange(count) + np.random.default_rng(count).random(count)) / count
    return np.exp(np.log(low) + steps * (np.log(high) - np.log(low)))


def positive(count, largest, middle=30):
    return np.concatenate(
        [spread(count // 4, 1e-30, 0.05), spread(count, 0.05, middle), spread(count // 2, middle, largest)]
    )


def signed(count, largest, middle=30):
    points = positive(count, largest, middle)
    return np.concatenate([points, -points[::2]])


def probabilities(count):
    return np.concatenate([spread(count // 2, 1e-100, 1e-9), spread(count, 1e-9, 0.5), 1 - spread(count, 1e-15, 0.5)])


def erfcinv(p):
    if p > 1e-9:
        return mp.erfinv(1 - p)
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / p), mp.sqrt(-mp.log(p)) - 0.1)


def erfcx(x):
    return mp.erfc(x) * mp.exp(x * x)


def continued_fraction(term):
    """1 / (1 + term(1) / (1 + term(2) / ...)), by Lentz's method."""
    value, upper, lower = mp.mpf(1), mp.mpf(1), mp.mpf(0)
    for n in itertools.count(1):
        own = term(n)
        upper, lower = 1 + own / upper, 1 / (1 + own * lower)
        value *= upper * lower
        if n % 2 and abs(upper * lower - 1) < mp.eps * 1e6:
            return 1 / value


def gamma_tails(a, x):
    """mpmath's own gives up on large arguments."""
    density = mp.exp(a * mp.log(x) - x - mp.loggamma(a))
    if x < a + 30:
        lower = (
            density / a * continued_fraction(lambda n: (-(a + n // 2) if n % 2 else n // 2) * x / (a + n - 1) / (a + n))
        )
        return lower, 1 - lower
    upper = (
        density / (x - a + 1) * continued_fraction(lambda n: n * (a - n) / (x - a + 2 * n - 1) / (x - a + 2 * n + 1))
    )
    return 1 - upper, upper


def beta_tails(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return beta_tails(b, a, 1 - x)[::-1]

    def term(n):
        m = n // 2
        return (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / (a + n - 1) / (a + n)

    lower = mp.exp(a * mp.log(x) + b * mp.log1p(-x)) / (a * mp.beta(a, b)) * continued_fraction(term)
    return lower, 1 - lower


def log_of(tails, side):
    def logarithm(*arguments):
        both = tails(*arguments)
        return mp.log(both[side]) if both[side] < 0.5 else mp.log1p(-both[1 - side])

    return logarithm


def gamma_points(count):
    random = np.random.default_rng(count)
    a = np.concatenate([spread(count // 2, 1e-12, 0.1), spread(count, 0.1, 30), spread(count // 2, 30, 1e7)])
    near = np.abs(a + np.sqrt(a + 1) * random.normal(size=a.size) * 2)
    return np.tile(a, 2), np.concatenate([near, (a + 1) * np.exp(random.normal(size=a.size) * 3)])


def beta_points(count):
    random = np.random.default_rng(count)
    a = np.concatenate([spread(count // 2, 1e-12, 0.1), spread(count * 2, 0.1, 30), spread(count, 30, 1e7)])
    b = random.permutation(a)
    width = np.sqrt(1 / (a + 1) + 1 / (b + 1)) * random.choice([1, 3, 10], a.size)
    return a, b, 1 / (1 + (b + 1) / (a + 1) * np.exp(np.clip(width * random.normal(size=a.size), -15, 15)))


def pairs(first, second):
    return first, np.random.default_rng(0).choice(second, len(first))


def bessel(function, order, scale=0):
    return lambda x: function(order, x) * mp.exp(scale * abs(x))


def second_kind(order, x):
    """mpmath's own is slow at whole orders."""
    if x > 150:
        return mp.besselk(order, x)
    digits = mp.mp.dps
    with mp.workdps(2 * digits + int(x)):
        near = order + mp.mpf(10) ** -digits
        return mp.pi / 2 * (mp.besseli(-near, x) - mp.besseli(near, x)) / mp.sinpi(near)


REFERENCES = {
    "erfc": (mp.erfc, lambda n: [signed(n, 27, 6)]),
    "erfcx": (erfcx, lambda n: [np.concatenate([positive(n, 1e12), -positive(n, 26, 6)])]),
    "ndtr": (mp.ncdf, lambda n: [signed(n, 38, 8)]),
    "log_ndtr": (lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)), lambda n: [signed(n, 1e12)]),
    "erfinv": (mp.erfinv, lambda n: [np.concatenate([probabilities(n), -probabilities(n // 2)])]),
    "erfcinv": (erfcinv, lambda n: [probabilities(n) * 2]),
    "ndtri": (lambda p: -mp.sqrt(2) * erfcinv(2 * p), lambda n: [probabilities(n)]),
    "gamma": (mp.gamma, lambda n: [signed(n, 171)]),
    "rgamma": (mp.rgamma, lambda n: [signed(n, 170)]),
    "betaln": (lambda a, b: mp.log(abs(mp.beta(a, b))), lambda n: pairs(signed(n, 1e14), signed(n, 1e14))),
    "beta": (mp.beta, lambda n: pairs(signed(n, 100), signed(n, 100))),
    "zeta": (mp.zeta, lambda n: [signed(n, 250)]),
    "zeta of two": (mp.zeta, lambda n: pairs(1 + spread(2 * n, 1e-6, 40), spread(n, 1e-4, 1e4))),
    "entr": (lambda x: -x * mp.log(x), lambda n: [positive(n, 1e30)]),
    "rel_entr": (lambda x, y: x * mp.log(x / y), lambda n: pairs(positive(n, 1e30), positive(n, 1e30))),
    "logit": (lambda p: mp.log(p / (1 - p)), lambda n: [probabilities(n)]),
    "log_expit": (lambda x: -mp.log1p(mp.exp(-x)), lambda n: [signed(n, 1e3)]),
    "gammainc": (lambda *point: gamma_tails(*point)[0], gamma_points),
    "gammaincc": (lambda *point: gamma_tails(*point)[1], gamma_points),
    "log_gammainc": (log_of(gamma_tails, 0), gamma_points),
    "log_gammaincc": (log_of(gamma_tails, 1), gamma_points),
    "betainc": (lambda *point: beta_tails(*point)[0], beta_points),
    "betaincc": (lambda *point: beta_tails(*point)[1], beta_points),
    "log_betainc": (log_of(beta_tails, 0), beta_points),
    "log_betaincc": (log_of(beta_tails, 1), beta_points),
}
for n in (0, 1):
    REFERENCES[f"j{n}"] = bessel(mp.besselj, n), lambda n: [signed(n, 1e15)]
    REFERENCES[f"y{n}"] = bessel(mp.bessely, n), lambda n: [positive(n, 1e15)]
    REFERENCES[f"i{n}"] = bessel(mp.besseli, n), lambda n: [signed(n, 713)]
    REFERENCES[f"i{n}e"] = bessel(mp.besseli, n, -1), lambda n: [signed(n, 1e15)]
    REFERENCES[f"k{n}"] = bessel(second_kind, n), lambda n: [positive(n, 700)]
    REFERENCES[f"k{n}e"] = bessel(second_kind, n, 1), lambda n: [positive(n, 1e15)]
