"""An LSTM learns a text one character at a time, by truncated backpropagation, and then writes some of its own."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", metavar="FILE", type=Path, help="a UTF-8 text (default: Python's own help topics)")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--hidden", type=int, default=256)
parser.add_argument("--sample", type=int, default=400, help="characters to write")
arguments = parser.parse_args()

STREAMS, WINDOW = 32, 50

text = arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
alphabet, codes = np.unique(list(text), return_inverse=True)
training, held_out = np.split(codes, [len(codes) * 95 // 100])
windows = (len(training) // STREAMS - 1) // WINDOW
if windows < 1:
    parser.error(f"the text has {len(text)} characters; it needs at least {2 * STREAMS * WINDOW}")
# Each column is a stretch of the text. It is read window by window, with the state carried along.
columns = training[: len(training) // STREAMS * STREAMS].reshape(STREAMS, -1).T


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(alphabet), 32)
        self.lstm = nn.LSTM(32, arguments.hidden)
        self.head = nn.Linear(arguments.hidden, len(alphabet))

    def forward(self, characters, state):
        outputs, state = self.lstm(self.embedding(characters), state)
        return self.head(outputs).reshape(-1, len(alphabet)), state


def first_state(streams):
    return gk.zeros((1, streams, arguments.hidden)), gk.zeros((1, streams, arguments.hidden))


gk.random.seed(0)
model = CharacterModel()
optimizer = optim.Adam(model.parameters(), lr=8e-3)
schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs * windows, eta_min=5e-4)


@gk.jit
def step(window, state):
    optimizer.zero_grad()
    logits, (hidden, cell) = model(window[:-1], state)
    loss = F.cross_entropy(logits, window[1:].reshape(-1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    return hidden.detach(), cell.detach()


@gk.jit
def read(window, state):
    logits, state = model(window[:-1, None], state)
    return F.cross_entropy(logits, window[1:], reduction="sum"), state


@gk.jit
def write(character, state, temperature):
    logits, state = model(character.reshape(1, 1), state)
    return gk.random.choice(len(alphabet), p=F.softmax(logits[0] / temperature, dim=0)), state


@gk.no_grad()
def nats_per_character(codes):
    total, state = 0.0, first_state(1)
    for start in range(0, len(codes) - 1, 1000):
        loss, state = read(codes[start : start + 1001], state)
        total += loss.item()
    return total / (len(codes) - 1)


for epoch in range(1, arguments.epochs + 1):
    state = first_state(STREAMS)
    for index in trange(windows, desc=f"epoch {epoch}", leave=False, disable=None):
        state = step(columns[index * WINDOW : (index + 1) * WINDOW + 1], state)
    print(f"epoch {epoch}, held-out nats per character: {nats_per_character(held_out):.3f}", flush=True)

character, state = gk.tensor(codes[0]), first_state(1)
with gk.no_grad():
    for _ in range(arguments.sample):
        character, state = write(character, state, 0.7)
        print(alphabet[character.item()], end="")
print()
