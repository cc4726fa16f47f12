"""A GRU learns to add binary numbers bit by bit, and then adds numbers four times as long as any it has seen."""

import argparse

import numpy as np

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

random = np.random.default_rng(0)


def sums(count, width):
    """The bits of pairs of numbers and of their sums, lowest first."""
    left, right = random.integers(2 ** (width - 1), size=(2, count))
    bits = (np.stack([left, right, left + right], axis=1)[:, None] >> np.arange(width)[:, None]) & 1
    return bits[..., :2].astype(np.float32), bits[..., 2].astype(np.float32)


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, pairs):
        return self.head(self.gru(pairs)[0])[..., 0]


gk.random.seed(0)
model = Adder()
optimizer = optim.Adam(model.parameters(), lr=0.02)
loss = F.binary_cross_entropy_with_logits
gk.fit(model, loss, optimizer, sums(2048, 10), epochs=arguments.epochs, metrics="binary_accuracy")

pairs, totals = sums(1000, 40)
with gk.no_grad():
    right = gk.all((model(pairs) > 0) == (totals > 0), axis=1)
print(f"share of 40-bit sums that are exactly right: {right.numpy().mean():.3f}")
