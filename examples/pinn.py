"""A physics-informed network solves the heat equation u_t = 0.1 u_xx on the unit square, from the equation alone.

With u(0, x) = sin(pi x) and u = 0 at both ends, the exact solution is exp(-0.1 pi^2 t) sin(pi x).
"""

import argparse
import math

import gradkiln as gk
from gradkiln import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
arguments = parser.parse_args()

DIFFUSIVITY = 0.1

gk.random.seed(0)
network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = optim.Adam(network.parameters(), lr=0.01)
schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)


def u(t, x):
    """Meets the initial and boundary conditions whatever the network gives."""
    return gk.sin(math.pi * x) + t * x * (1 - x) * network(gk.stack([t, x]))[0]


def residual(t, x):
    u_t = gk.grad(u, argnums=0)
    u_xx = gk.grad(gk.grad(u, argnums=1), argnums=1)
    return u_t(t, x) - DIFFUSIVITY * u_xx(t, x)


@gk.jit
def step():
    t, x = gk.random.uniform(size=(2, 256))  # New points at every call.
    optimizer.zero_grad()
    loss = gk.mean(gk.vmap(residual)(t, x) ** 2)
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss


for count in range(1, arguments.steps + 1):
    loss = step()
    if count % 500 == 0:
        print(f"step {count}: mean square residual {loss.item():.2e}")

t, x = gk.random.uniform(size=(2, 2000))
exact = gk.exp(-DIFFUSIVITY * math.pi**2 * t) * gk.sin(math.pi * x)
print(f"largest error: {gk.max(gk.abs(gk.vmap(u)(t, x) - exact)).item():.5f}")
