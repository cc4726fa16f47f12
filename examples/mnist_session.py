"""A 784-512-10 tanh network learns MNIST as a symbolic graph: placeholders, gradients, assign and a session."""

import argparse

import numpy as np

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import graph

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", metavar="DIR", help="folder of the four IDX files (default: the built-in sample)")
parser.add_argument("--epochs", type=int, default=30)
arguments = parser.parse_args()

digits = gk.data.mnist(arguments.data) if arguments.data else gk.data.mnist_sample()
train, test = digits.standardized((784,))

gk.random.seed(0)
with graph.Graph() as network:
    images = graph.placeholder("images", (None, 784))
    labels = graph.placeholder("labels", (None,), gk.int64)
    rate = graph.placeholder("rate")
    w1 = graph.variable("w1", gk.random.normal(0, 0.01, (784, 512)))
    b1 = graph.variable("b1", gk.zeros(512))
    w2 = graph.variable("w2", gk.random.normal(0, 0.01, (512, 10)))
    b2 = graph.variable("b2", gk.zeros(10))

    logits = gk.tanh(images @ w1 + b1) @ w2 + b2
    loss = F.cross_entropy(logits, labels)
    accuracy = (logits.argmax(axis=1) == labels).astype(gk.float32).mean()
    slopes = graph.gradients(loss, network.parameters)
    step = graph.group([graph.assign(w, w - rate * slope) for w, slope in zip(network.parameters, slopes)])

session = graph.Session(network)
shuffler = np.random.default_rng(0)
for epoch in range(1, arguments.epochs + 1):
    order, losses = shuffler.permutation(len(train.labels)), []
    for start in range(0, len(order), 100):
        rows = order[start : start + 100]
        value, _ = session.run([loss, step], {images: train.images[rows], labels: train.labels[rows], rate: 0.02})
        losses.append(value.item())
    print(f"epoch {epoch}: loss {np.mean(losses):.4f}")

print(f"test accuracy: {session.run(accuracy, {images: test.images, labels: test.labels}).item():.4f}")
