"""Fit the rates of the Lotka-Volterra equations to noisy counts, differentiating through the integrator."""

import numpy as np

import gradkiln as gk

TRUE_RATES = {"birth": 1.1, "predation": 0.4, "conversion": 0.1, "death": 0.4}
POPULATIONS = np.array([10.0, 5.0])
STEP, STEPS, NOISE = 0.05, 300, 0.1


def simulate(rates):
    """The prey and the predators after each step of the classical Runge-Kutta method."""

    def slope(state):
        prey, predators = state
        growth = [rates["birth"] - rates["predation"] * predators, rates["conversion"] * prey - rates["death"]]
        return state * gk.stack(growth)

    def advance(state, _):
        k1 = slope(state)
        k2 = slope(state + STEP / 2 * k1)
        k3 = slope(state + STEP / 2 * k2)
        k4 = slope(state + STEP * k3)
        state = state + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return gk.scan(advance, POPULATIONS, length=STEPS)[1]


def fit():
    observed = simulate(TRUE_RATES).numpy() + np.random.default_rng(0).normal(0, NOISE, (STEPS, 2))
    guess = {"birth": 1.0, "predation": 0.3, "conversion": 0.12, "death": 0.5}
    return gk.least_squares(lambda rates: simulate(rates) - observed, guess)


if __name__ == "__main__":
    result = fit()
    for name, true in TRUE_RATES.items():
        print(f"{name:>10} = {result.x[name]:.4f} +- {result.standard_errors[name]:.4f}  (true {true})")
