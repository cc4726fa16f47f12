"""Gradients of differential equations beside diffrax. Run `python -m benchmarks.equations` on an idle machine.

Each library gets the loosest tolerance at which its gradient is within the case's accuracy of a tight reference. Both
are compiled, and keep their default limits on steps.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import report

TOLERANCES = [10 ** (-exponent / 2) for exponent in range(2, 23)]
ROUNDS, BURST_SECONDS = 15, 0.03
WIDTH = 128


class Case(NamedTuple):
    field: Callable[..., Any]
    """(array module, y, parameters) -> the slope."""
    y0: np.ndarray
    parameters: list[np.ndarray]
    times: np.ndarray
    weights: np.ndarray
    """Of the squares of the solution, in the loss."""
    is_stiff: bool
    absolute: float
    """atol over rtol."""
    accuracy: float
    """Of the gradient, as a fraction of its norm."""


def robertson(xp: Any, y: Any, parameters: Any) -> Any:
    k = parameters[0]
    slow, medium, fast = 0.04 * k[0] * y[0], 1e4 * k[2] * y[1] * y[2], 3e7 * k[1] * y[1] ** 2
    return xp.stack([medium - slow, slow - medium - fast, fast])


def perceptron(xp: Any, y: Any, parameters: Any) -> Any:
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2]):
        y = xp.tanh(y @ weight + bias)
    return y @ parameters[-2] + parameters[-1]


def neural(batch: int) -> Case:
    random, sizes, parameters = np.random.default_rng(0), [16, WIDTH, WIDTH, 16], []
    for inputs, outputs in itertools.pairwise(sizes):
        parameters += [random.normal(0, 1.5 / inputs**0.5, (inputs, outputs)), random.normal(0, 0.1, outputs)]
    y0, times = random.normal(size=(batch, 16)), np.linspace(0.2, 2, 10)
    single = [array.astype(np.float32) for array in (y0, times, np.ones(16), *parameters)]
    return Case(perceptron, single[0], single[3:], single[1], single[2], False, 1, 1e-3)


CASES = {
    "Robertson, stiff": lambda: Case(
        robertson, np.array([1.0, 0, 0]), [np.ones(3)], np.logspace(-2, 5, 20), np.array([1, 1e9, 1]), True, 1e-4, 1e-6
    ),
    f"neural ODE of width {WIDTH}, batch 1": lambda: neural(1),
    f"neural ODE of width {WIDTH}, batch 64": lambda: neural(64),
}


def with_gradkiln(case: Case) -> Callable[[float], Callable[[], Any]]:
    import gradkiln as gk

    def loss(parameters: Any, rtol: Any) -> Any:
        y = gk.integrate.solve_ivp(
            lambda t, y: case.field(gk, y, parameters),
            (0, case.times[-1]),
            case.y0,
            "stiff" if case.is_stiff else "RK45",
            case.times,
            rtol=rtol,
            atol=rtol * case.absolute,
        ).y
        return gk.sum(case.weights[:, None] * y**2)

    gradient, parameters = gk.jit(gk.grad(loss)), list(map(gk.tensor, case.parameters))
    return lambda rtol: functools.partial(gradient, parameters, gk.tensor(np.array(rtol, case.y0.dtype)))


def with_diffrax(case: Case) -> Callable[[float], Callable[[], Any]]:
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", case.y0.dtype == np.float64)

    def loss(parameters: Any, rtol: Any) -> Any:
        ys = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: case.field(jnp, y, args)),
            diffrax.Kvaerno5() if case.is_stiff else diffrax.Tsit5(),
            0,
            case.times[-1],
            None,
            jnp.asarray(case.y0),
            parameters,
            saveat=diffrax.SaveAt(ts=jnp.asarray(case.times)),
            stepsize_controller=diffrax.PIDController(rtol, rtol * case.absolute),
        ).ys
        return jnp.sum(case.weights * ys**2)

    gradient, parameters = jax.jit(jax.grad(loss)), list(map(jnp.asarray, case.parameters))

    def at(rtol: float) -> Callable[[], Any]:
        tolerance = jnp.asarray(rtol, case.y0.dtype)
        return lambda: jax.block_until_ready(gradient(parameters, tolerance))

    return at


def flat(gradient: Any) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.float64).ravel() for part in gradient])


def best_seconds(calls: dict[str, Callable[[], Any]], clock: Callable[[], float]) -> dict[str, float]:
    """In interleaved bursts."""
    best = dict.fromkeys(calls, np.inf)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start, count = clock(), 0
            while not count or clock() - start < BURST_SECONDS:
                call()
                count += 1
            best[name] = min(best[name], (clock() - start) / count)
    return best


def row(name: str, case: Case, clock: Callable[[], float]) -> dict[str, str]:
    """The reference is ours in float64, so diffrax's reaching it is also a test of agreement."""
    double = case._replace(y0=case.y0.astype(float), parameters=[own.astype(float) for own in case.parameters])
    reference = flat(with_gradkiln(double)(TOLERANCES[-1])())
    calls, errors = {}, {}
    for library, build in (("gradkiln", with_gradkiln), ("diffrax", with_diffrax)):
        at = build(case)
        for rtol in TOLERANCES:
            calls[library] = at(rtol)
            error = np.linalg.norm(flat(calls[library]()) - reference) / np.linalg.norm(reference)
            if error <= case.accuracy:
                errors[f"{library}'s rtol, error"] = f"{rtol:.0e}, {error:.0e}"
                break
        else:
            raise SystemExit(f"{name}: {library} does not come within {case.accuracy} of the reference")
    seconds = best_seconds(calls, clock)
    times = {library: f"{1000 * own:.3f}" for library, own in seconds.items()}
    return {"case": name, **times, "ratio": f"{seconds['diffrax'] / seconds['gradkiln']:.1f}×", **errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a rough figure when busy")
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    print(report.table("Milliseconds for a gradient", [row(name, make(), clock) for name, make in CASES.items()]))


if __name__ == "__main__":
    main()
