"""Array programs in float64, for gradkiln and JAX."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

Array = Any

NEWTON_TOLERANCE = 1e-12
VISCOSITY, TIME_STEP, TIME_STEPS = 0.01, 1e-3, 200


class Library(NamedTuple):
    """NumPy's functions, and those that the two libraries keep in different places."""

    numpy: ModuleType
    grad: Callable[..., Any]
    vmap: Callable[..., Any]
    scan: Callable[..., Any]
    while_loop: Callable[..., Any]
    solve_triangular: Callable[..., Any]


def newton(library: Library, anomalies: Array, eccentricities: Array) -> Array:
    """Kepler's equation for each orbit. Newton's method converges from π, in a number of steps that varies."""
    xp = library.numpy

    def solve(anomaly: Array, eccentricity: Array) -> Array:
        def improve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            angle, _ = carry
            change = (angle - eccentricity * xp.sin(angle) - anomaly) / (1 - eccentricity * xp.cos(angle))
            return angle - change, change

        start = xp.full_like(anomaly, xp.pi), xp.ones_like(anomaly)
        return library.while_loop(lambda carry: abs(carry[1]) > NEWTON_TOLERANCE, improve, start)[0]

    return library.vmap(solve)(anomalies, eccentricities)


def eigh(library: Library, factors: Array, targets: Array) -> Array:
    """The gradient of a misfit of matrix logarithms, which needs the eigenvectors but not their signs."""
    xp = library.numpy

    def misfit(factors: Array) -> Array:
        values, vectors = xp.linalg.eigh(factors @ factors.mT + xp.eye(factors.shape[-1], dtype=factors.dtype))
        return xp.sum(((vectors * xp.log(values)[:, None]) @ vectors.mT - targets) ** 2)

    return library.grad(misfit)(factors)


def kalman(
    library: Library, motion: Array, sensing: Array, motion_noise: Array, sensor_noise: Array, readings: Array
) -> Array:
    """The filtered means. Each covariance, the two noises too, is held as an upper triangle R that stands for RᵀR."""
    xp, (sensors, states) = library.numpy, sensing.shape
    sensor_rows = xp.concat([sensor_noise, xp.zeros_like(sensing)], axis=1)

    def advance(carry: tuple[Array, Array], reading: Array) -> tuple[tuple[Array, Array], Array]:
        mean, root = carry
        mean, root = motion @ mean, xp.linalg.qr(xp.concat([root @ motion.T, motion_noise]))[1]
        joint = xp.linalg.qr(xp.concat([sensor_rows, xp.concat([root @ sensing.T, root], axis=1)]))[1]
        surprise = library.solve_triangular(joint[:sensors, :sensors].T, reading - sensing @ mean, lower=True)
        mean = mean + surprise @ joint[:sensors, sensors:]
        return (mean, joint[sensors:, sensors:]), mean

    start = xp.zeros(states, dtype=motion.dtype), xp.eye(states, dtype=motion.dtype)
    return library.scan(advance, start, readings)[1]


def solve(library: Library, matrix: Array, side: Array) -> Array:
    return library.numpy.linalg.solve(matrix, side)


def burgers(library: Library, start: Array) -> Array:
    """Burgers' equation on a circle, by RK4 on the Fourier coefficients. Diffusion is integrated exactly."""
    xp, points = library.numpy, len(start)
    waves = xp.arange(points // 2 + 1, dtype=start.dtype)
    decay = xp.exp(-VISCOSITY * waves**2 * TIME_STEP / 2)
    advection = -0.5j * TIME_STEP * waves * (waves < points / 3)  # The highest third would alias.

    def change(spectrum: Array) -> Array:
        return advection * xp.fft.rfft(xp.fft.irfft(spectrum, points) ** 2)

    def advance(spectrum: Array, _: Array) -> tuple[Array, None]:
        first = change(spectrum)
        second = change(decay * (spectrum + first / 2))
        third = change(decay * spectrum + second / 2)
        fourth = change(decay**2 * spectrum + decay * third)
        return decay**2 * spectrum + (decay**2 * first + 2 * decay * (second + third) + fourth) / 6, None

    return xp.fft.irfft(library.scan(advance, xp.fft.rfft(start), xp.arange(TIME_STEPS))[0], points)


PROGRAMS = {"newton": newton, "eigh": eigh, "kalman": kalman, "solve": solve, "burgers": burgers}
