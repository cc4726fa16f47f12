"""The MNIST step through a session against the same step under `jit`: python -m benchmarks.session"""

import argparse
import copy
import statistics
import time

import numpy as np

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import graph, nn, optim

RATE = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=21, help="the two take turns, and the medians are compared")
    parser.add_argument("--steps", type=int, default=100, help="in each round")
    arguments = parser.parse_args()

    generator = np.random.default_rng(0)
    images = generator.standard_normal((arguments.batch_size, 784), np.float32)
    labels = generator.integers(0, 10, arguments.batch_size)
    gk.random.seed(0)
    model = nn.Sequential(nn.Linear(784, 512), nn.Tanh(), nn.Linear(512, 10))
    twin = copy.deepcopy(model)
    optimizer = optim.SGD(model.parameters(), lr=RATE)

    @gk.jit
    def step(images, labels):
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()  # Like the session, keep no gradients.
        return loss

    with graph.Graph() as network:
        x, y = graph.placeholder("images", (None, 784)), graph.placeholder("labels", (None,), gk.int64)
        loss = F.cross_entropy(twin(x), y)
        slopes = graph.gradients(loss, network.parameters)
        train = graph.group([graph.assign(w, w - RATE * slope) for w, slope in zip(network.parameters, slopes)])
    session = graph.Session(network)

    steps = {
        "jit": lambda: step(images, labels),
        "session": lambda: session.run([loss, train], {x: images, y: labels})[0],
    }
    for _ in range(5):
        np.testing.assert_allclose(*[run().item() for run in steps.values()], rtol=1e-4)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(arguments.rounds):
        for name, run in steps.items():
            start = time.perf_counter()
            for _ in range(arguments.steps):
                run()
            seconds[name].append((time.perf_counter() - start) / arguments.steps)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:8}{median * 1e6:9.1f} µs a step")
    print(f"session / jit: {medians['session'] / medians['jit']:.3f} on {gk.get_num_threads()} thread(s)")


if __name__ == "__main__":
    main()
