"""A perceptron with one hidden layer learns XOR, through a hand-written compiled step."""

import argparse

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
arguments = parser.parse_args()

inputs = gk.tensor([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
targets = gk.tensor([[0.0], [1.0], [1.0], [0.0]])

gk.random.seed(0)
model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = optim.Adam(model.parameters(), lr=0.05)


@gk.jit
def step():
    optimizer.zero_grad()
    loss = F.binary_cross_entropy_with_logits(model(inputs), targets)
    loss.backward()
    optimizer.step()


for _ in range(arguments.steps):
    step()

for (left, right), (probability,) in zip(inputs.tolist(), gk.sigmoid(model(inputs)).tolist()):
    print(f"{left:.0f} xor {right:.0f} = {probability:.3f}")
