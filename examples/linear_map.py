"""Learn A and B from examples of AX + B = Y."""

import numpy as np

import gradkiln as gk

TRUE_A = np.array([[2.0, -1.0, 0.5], [0.0, 3.0, 1.0]])
TRUE_B = np.array([[1.0], [-2.0]])


def loss(parameters, x, y):
    return gk.mean((parameters["A"] @ x + parameters["B"] - y) ** 2)


def learn():
    x = np.random.default_rng(0).normal(size=(3, 100))
    start = {"A": np.zeros((2, 3)), "B": np.zeros((2, 1))}
    return gk.minimize(loss, start, args=(x, TRUE_A @ x + TRUE_B), method="adam", lr=0.05, steps=1000)


if __name__ == "__main__":
    result = learn()
    print(result.message)
    for name, value in result.x.items():
        print(f"{name} =\n{value.numpy().round(4)}")
