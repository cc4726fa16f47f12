"""Forecast a noisy series with two seasons, twelve steps ahead, and stop training when validation stops improving."""

import argparse

import numpy as np

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=60)
parser.add_argument("--plot", metavar="FILE", help="draw the learning curves (needs matplotlib)")
arguments = parser.parse_args()

PAST, FUTURE = 48, 12

time = np.arange(3000)
noise = np.random.default_rng(0).normal(0, 0.1, len(time))
series = (np.sin(2 * np.pi * time / 24) * (1 + 0.5 * np.sin(2 * np.pi * time / 67)) + noise).astype(np.float32)


def windows(stretch):
    both = np.lib.stride_tricks.sliding_window_view(stretch, PAST + FUTURE)
    return both[:, :PAST], both[:, PAST:]


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 32, batch_first=True)
        self.head = nn.Linear(32, FUTURE)

    def forward(self, past):
        _, (hidden, _) = self.lstm(past[..., None])
        return self.head(hidden[0])


# Windows overlap, so the split is by time: a random one would put the answers in the training set.
train, validation, (past, future) = map(windows, np.split(series, [1979, 2486]))

gk.random.seed(0)
model = Forecaster()
optimizer = optim.Adam(model.parameters(), lr=0.01)
history = gk.fit(
    model,
    F.mse_loss,
    optimizer,
    train,
    epochs=arguments.epochs,
    batch_size=64,
    validation=validation,
    scheduler=optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2),
    patience=8,
)
if arguments.plot:
    history.plot(arguments.plot)

with gk.no_grad():
    predicted = model(gk.tensor(past)).numpy()
print(f"test error of repeating the last season: {np.abs(past[:, -24 : -24 + FUTURE] - future).mean():.3f}")
print(f"test error of the model: {np.abs(predicted - future).mean():.3f}")
