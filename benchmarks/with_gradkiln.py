"""The workloads in gradkiln, through its public names alone."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

import gradkiln as gk
import gradkiln.nn.functional as F
from benchmarks import workloads
from benchmarks.programs import arrays, networks
from benchmarks.step import Prediction, Step
from benchmarks.workloads import Arrays, Sizes
from benchmarks.workloads.steps import ODE_START, ODE_STEP, VISCOSITY
from gradkiln import Tensor, nn, optim

Pair = tuple[Tensor, Tensor]


class Parameters(nn.Module):
    def __init__(self, weights: Arrays) -> None:
        super().__init__()
        for name, value in weights.items():
            setattr(self, name, nn.Parameter(gk.tensor(value)))


class Tagger(nn.Module):
    def __init__(self, layer: type[nn.Module], sizes: Sizes) -> None:
        super().__init__()
        self.rnn = layer(sizes["inputs"], sizes["hidden"])
        self.head = nn.Linear(sizes["hidden"], sizes["classes"])

    def forward(self, sequence: Tensor) -> Tensor:
        return self.head(self.rnn(sequence)[0])


class GatedTagger(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.hidden = hidden = sizes["hidden"]
        self.project = nn.Linear(sizes["inputs"], 2 * hidden)
        self.forget = nn.Linear(hidden, hidden, bias=False)
        self.candidate = nn.Linear(hidden, hidden, bias=False)
        self.head = nn.Linear(hidden, sizes["classes"])

    def advance(self, state: Tensor, inputs: Tensor) -> Pair:
        projected = self.project(inputs)
        forget = gk.sigmoid(projected[:, : self.hidden] + self.forget(state))
        candidate = gk.tanh(projected[:, self.hidden :] + self.candidate(forget * state))
        state = state + forget * (candidate - state)
        return state, state

    def forward(self, sequence: Tensor) -> Tensor:
        return self.head(gk.scan(self.advance, gk.zeros((sequence.shape[1], self.hidden)), sequence)[1])


def perceptron(sizes: Sizes) -> nn.Module:
    layers = [layer for pair in pairwise(workloads.layer_widths(sizes)) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def convolutional(sizes: Sizes) -> nn.Module:
    layers: list[nn.Module] = []
    for pair in pairwise((1, sizes["first"], sizes["second"])):
        layers += [nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    head = nn.Linear(sizes["second"] * (sizes["side"] // 4) ** 2, sizes["classes"])
    return nn.Sequential(*layers, nn.Flatten(), head)


def encoder(sizes: Sizes) -> nn.Module:
    shape = (sizes["heads"] * sizes["head_width"], sizes["heads"], sizes["feed_forward"])
    options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
    return nn.Sequential(*[nn.TransformerEncoderLayer(*shape, **options) for _ in range(sizes["layers"])])


def misfit(left: Tensor, right: Tensor) -> Tensor:
    return gk.sum((left @ right - 1) ** 2)


def regression_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(model(inputs), targets)


def classification_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    logits = model(inputs)
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))


def rating_loss(model: nn.Module, users: Tensor, items: Tensor, ratings: Tensor) -> Tensor:
    return F.mse_loss(model(users, items), ratings)


def segmentation_loss(model: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(images), masks)


def burgers_loss(model: nn.Module, points: Tensor) -> Tensor:
    """The points are independent, so as in PyTorch the slopes of the sum are those of each."""

    def total(points: Tensor) -> Pair:
        u = model(points)[:, 0]
        return u.sum(), u

    along_x = gk.broadcast_to(gk.tensor([0.0, 1.0]), points.shape)
    slopes, curvatures, u = gk.jvp(gk.grad(total, has_aux=True), (points,), (along_x,), has_aux=True)
    return gk.mean((slopes[:, 0] + u * slopes[:, 1] - VISCOSITY * curvatures[:, 1]) ** 2)


def path_loss(model: nn.Module, observed: Tensor) -> Tensor:
    growth, predation, death, conversion = model.rates

    def slope(prey: Tensor, predators: Tensor) -> Pair:
        return prey * (growth - predation * predators), predators * (conversion * prey - death)

    def moved(state: Pair, time: float, speed: Pair) -> Pair:
        return state[0] + time * speed[0], state[1] + time * speed[1]

    def advance(state: Pair, _: None) -> tuple[Pair, Pair]:
        first = slope(*state)
        second = slope(*moved(state, ODE_STEP / 2, first))
        third = slope(*moved(state, ODE_STEP / 2, second))
        fourth = slope(*moved(state, ODE_STEP, third))
        state = moved(state, ODE_STEP / 6, [a + 2 * b + 2 * c + d for a, b, c, d in zip(first, second, third, fourth)])
        return state, state

    start = tuple(gk.tensor(value, dtype=gk.float64) for value in ODE_START)
    _, path = gk.scan(advance, start, length=len(observed))
    return F.mse_loss(gk.stack(path, axis=1), observed)


def distances_loss(points: Tensor, wanted: Tensor) -> Tensor:
    return F.mse_loss(gk.linalg.vector_norm(points[:, None] - points[None], axis=2), wanted)


def mixture_loss(logits: Tensor, means: Tensor, log_scales: Tensor, samples: Tensor) -> Tensor:
    scaled = (samples[:, None] - means) * gk.exp(-log_scales)
    joint = F.log_softmax(logits, dim=0) - log_scales.sum(axis=1) - 0.5 * gk.sum(scaled**2, axis=2)
    return -gk.logsumexp(joint, axis=1).mean()


def polynomial_loss(coefficients: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    fitted, *lower = coefficients
    for coefficient in lower:
        fitted = fitted * positions + coefficient
    return F.mse_loss(fitted, values)


def flat_lstm_loss(flat: Tensor, sequence: Tensor, targets: Tensor) -> Tensor:
    """An LSTM whose parameters are one vector, so that forward mode can take them one at a time."""
    matrix = flat.reshape(-1, 4 * targets.shape[2])

    def advance(carry: Pair, inputs: Tensor) -> tuple[Pair, Tensor]:
        state, memory = carry
        gates = gk.concat([inputs, state], axis=1) @ matrix[:-1] + matrix[-1]
        enter, forget, candidate, emit = gk.split(gates, 4, axis=1)
        memory = gk.sigmoid(forget) * memory + gk.sigmoid(enter) * gk.tanh(candidate)
        state = gk.sigmoid(emit) * gk.tanh(memory)
        return (state, memory), state

    zeros = gk.zeros(targets.shape[1:])
    return F.mse_loss(gk.scan(advance, (zeros, zeros), sequence)[1], targets)


def chain(operations: int, values: Tensor) -> Tensor:
    """A long trace, five operations to a link, in which no two links are the same."""
    for link in range(operations // 5):
        values = gk.tanh(values * (1 + 1 / (link + 2)) + 0.1)
        values = values - values.mean()
    return values


MODELS: dict[str, Callable[[Sizes], nn.Module]] = {
    **dict.fromkeys(("predict", "mlp", "pinn", "mnist"), perceptron),
    "lstm": lambda sizes: Tagger(nn.LSTM, sizes),
    "gru": lambda sizes: Tagger(nn.GRU, sizes),
    "cell": GatedTagger,
    "cnn": convolutional,
    "transformer": encoder,
    **{name: partial(network, gk) for name, network in networks.MODELS.items()},
}
LOSSES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("mlp", "transformer"), regression_loss),
    **dict.fromkeys(("lstm", "gru", "cell", "mnist", "cnn"), classification_loss),
    **dict.fromkeys(("long_context", "gpt", "deep", "mobilenet", "resnet"), classification_loss),
    "recommender": rating_loss,
    "unet": segmentation_loss,
    "tiny": lambda model: misfit(model.left, model.right),
    "pinn": burgers_loss,
    "ode": path_loss,
}
LIBRARY = arrays.Library(gk, gk.grad, gk.vmap, gk.scan, gk.while_loop, gk.linalg.solve_triangular)
GRADIENTS = {"distances": distances_loss, "mixture": mixture_loss, "polynomial": polynomial_loss}


def build(
    name: str, sizes: Sizes, weights: Arrays, data: tuple[np.ndarray, ...], mode: str = "compiled", device: str = "cpu"
) -> Step:
    """One workload, "compiled" or "eager". `flat_lstm` also has the mode "forward", and `tiny_loop` the mode "scan"."""
    stage = (lambda function: function) if mode == "eager" else gk.jit
    arguments = tuple(gk.tensor(array, device=device) for array in data)
    if name == "product":
        return Step(stage(lambda left, right: left @ right), arguments, Tensor.numpy)
    if name == "chain":
        return Step(stage(lambda values: chain(sizes["operations"], values)), arguments, Tensor.numpy)
    if name == "flat_lstm":
        derivative = gk.jacfwd if mode == "forward" else gk.grad
        return Step(stage(derivative(flat_lstm_loss)), (gk.tensor(weights["flat"]), *arguments), Tensor.numpy)
    if name in arrays.PROGRAMS:
        return Step(stage(lambda *operands: arrays.PROGRAMS[name](LIBRARY, *operands)), arguments, Tensor.numpy)
    if name == "cache":
        return Step(stage(cache_writer(gk.tensor(weights["cache"], device=device))), arguments, Tensor.numpy)
    if name in GRADIENTS:
        return Step(
            stage(gk.grad(GRADIENTS[name], argnums=tuple(range(len(weights))))),
            (*map(gk.tensor, weights.values()), *arguments),
            lambda gradients: np.concatenate([gradient.numpy().ravel() for gradient in gradients]),
        )

    model = MODELS[name](sizes) if name in MODELS else Parameters(weights)
    model.to(device).load_state_dict(weights or workloads.initial_weights(model))
    if name in workloads.PREDICTIONS:
        model.eval()
        return WithoutGradients(stage(lambda sample: model(sample)), arguments, Tensor.numpy)
    if name == "tiny_loop":
        descend = scanned_descent if mode == "scan" else stepped_descent
        return Step(descend(model, sizes["iterations"], stage), (), lambda _: read(model.left))
    return Step(stage(training_step(name, model)), arguments, read)


def read(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def training_step(name: str, model: nn.Module) -> Callable[..., Tensor]:
    loss_of = LOSSES[name]
    kind, settings = workloads.optimiser(name)
    optimiser = getattr(optim, kind)(model.parameters(), **settings)

    def step(*batch: Tensor) -> Tensor:
        optimiser.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        optimiser.step()
        return loss

    return step


def cache_writer(cache: Tensor) -> Callable[[Tensor], Tensor]:
    """Each call writes the next row and reads an earlier one."""
    position = gk.tensor(0, device=cache.device)

    def write(row: Tensor) -> Tensor:
        cache[position] = row + position
        position[...] = (position + 1) % len(cache)
        return cache[position // 2]

    return write


def stepped_descent(model: nn.Module, iterations: int, stage: Callable) -> Callable[[], None]:
    step = stage(training_step("tiny", model))

    def descend() -> None:
        for _ in range(iterations):
            step()

    return descend


def scanned_descent(model: nn.Module, iterations: int, stage: Callable) -> Callable[[], None]:
    def advance(pair: Pair, _: None) -> tuple[Pair, None]:
        gradients = gk.grad(misfit, argnums=(0, 1))(*pair)
        return tuple(value - workloads.SGD_RATES["tiny"] * slope for value, slope in zip(pair, gradients)), None

    def descend() -> None:
        (left, right), _ = gk.scan(advance, (model.left.detach(), model.right.detach()), length=iterations)
        with gk.no_grad():
            model.left[...], model.right[...] = left, right

    return stage(descend)


class WithoutGradients(Prediction):
    def run(self, count: int) -> np.ndarray:
        with gk.no_grad():
            return super().run(count)
