"""Minimise (x + 3)² three ways: by hand, by gradient descent in one native call, and by L-BFGS."""

import gradkiln as gk


def f(x):
    return (x + 3) ** 2


def by_hand(rate=0.1, steps=100):
    x = gk.tensor(10.0, requires_grad=True)
    for _ in range(steps):
        x.grad = None
        f(x).backward()
        with gk.no_grad():
            x -= rate * x.grad
    return x


if __name__ == "__main__":
    print(f"by hand: x = {by_hand():.4f}")
    print(f"gradient descent: x = {gk.minimize(f, 10.0, method='gd', lr=0.1, steps=100).x:.4f}")
    print(f"L-BFGS: x = {gk.minimize(f, 10.0).x:.4f}")
