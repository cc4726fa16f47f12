"""The workloads in PyTorch: its own recurrent and encoder layers, fused attention and fused optimisers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.programs import networks
from benchmarks.step import Prediction, Step
from benchmarks.workloads import Arrays, Sizes
from benchmarks.workloads.steps import ODE_START, ODE_STEP, VISCOSITY

CHANNELS_LAST = ("cnn", "mobilenet", "resnet", "unet", "resnet18")


class Parameters(nn.Module):
    def __init__(self, weights: Arrays) -> None:
        super().__init__()
        for name, value in weights.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(value)))


class Tagger(nn.Module):
    def __init__(self, layer: type[nn.RNNBase], sizes: Sizes) -> None:
        super().__init__()
        self.rnn = layer(sizes["inputs"], sizes["hidden"])
        self.head = nn.Linear(sizes["hidden"], sizes["classes"])

    def forward(self, sequence: Tensor) -> Tensor:
        return self.head(self.rnn(sequence)[0])


class GatedTagger(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden = sizes["hidden"]
        self.project = nn.Linear(sizes["inputs"], 2 * hidden)
        self.forget = nn.Linear(hidden, hidden, bias=False)
        self.candidate = nn.Linear(hidden, hidden, bias=False)
        self.head = nn.Linear(hidden, sizes["classes"])

    def forward(self, sequence: Tensor) -> Tensor:
        state, states = sequence.new_zeros(sequence.shape[1], self.head.in_features), []
        for to_forget, to_candidate in zip(*self.project(sequence).chunk(2, dim=-1)):
            forget = torch.sigmoid(to_forget + self.forget(state))
            state = torch.lerp(state, torch.tanh(to_candidate + self.candidate(forget * state)), forget)
            states.append(state)
        return self.head(torch.stack(states))


def perceptron(sizes: Sizes) -> nn.Module:
    layers = [layer for pair in pairwise(workloads.layer_widths(sizes)) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def convolutional(sizes: Sizes) -> nn.Module:
    layers: list[nn.Module] = []
    for pair in pairwise((1, sizes["first"], sizes["second"])):
        layers += [nn.Conv2d(*pair, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    head = nn.Linear(sizes["second"] * (sizes["side"] // 4) ** 2, sizes["classes"])
    return nn.Sequential(*layers, nn.Flatten(), head).to(memory_format=torch.channels_last)


def encoder(sizes: Sizes) -> nn.Module:
    shape = (sizes["heads"] * sizes["head_width"], sizes["heads"], sizes["feed_forward"])
    options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
    return nn.Sequential(*[nn.TransformerEncoderLayer(*shape, **options) for _ in range(sizes["layers"])])


def tiny_loss(model: nn.Module) -> Tensor:
    return (model.left @ model.right - 1).square().sum()


def regression_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(model(inputs), targets)


def classification_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def rating_loss(model: nn.Module, users: Tensor, items: Tensor, ratings: Tensor) -> Tensor:
    return F.mse_loss(model(users, items), ratings)


def segmentation_loss(model: nn.Module, images: Tensor, masks: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(images), masks)


def burgers_loss(model: nn.Module, points: Tensor) -> Tensor:
    points = points.detach().requires_grad_()
    u = model(points)[:, 0]
    u_t, u_x = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 1]
    return (u_t + u * u_x - VISCOSITY * u_xx).square().mean()


def functional_burgers_loss(model: nn.Module, points: Tensor) -> Tensor:
    """Slower than `burgers_loss` eagerly, but `torch.compile` refuses that one's double backward."""
    slopes_and_value = torch.func.grad_and_value(lambda point: model(point)[0])

    def residual(point: Tensor) -> Tensor:
        (slopes, u), (curvatures, _) = torch.func.jvp(slopes_and_value, (point,), (torch.tensor([0.0, 1.0]),))
        return slopes[0] + u * slopes[1] - VISCOSITY * curvatures[1]

    return torch.func.vmap(residual)(points).square().mean()


def path_loss(model: nn.Module, observed: Tensor) -> Tensor:
    growth, predation, death, conversion = model.rates
    own, mutual = torch.stack([growth, -death]), torch.stack([-predation, conversion])

    # Eager time is the number of operations, so both species advance as one vector.
    def slope(state: Tensor) -> Tensor:
        return state * torch.addcmul(own, mutual, state.flip(0))

    state, path = observed.new_tensor(ODE_START), []
    for _ in range(len(observed)):
        first = slope(state)
        second = slope(state.add(first, alpha=ODE_STEP / 2))
        third = slope(state.add(second, alpha=ODE_STEP / 2))
        fourth = slope(state.add(third, alpha=ODE_STEP))
        state = state.add((first + fourth).add(second + third, alpha=2), alpha=ODE_STEP / 6)
        path.append(state)
    return F.mse_loss(torch.stack(path), observed)


def distances_loss(model: nn.Module, wanted: Tensor) -> Tensor:
    return F.mse_loss(torch.cdist(model.points, model.points), wanted)


def mixture_loss(model: nn.Module, samples: Tensor) -> Tensor:
    scaled = (samples[:, None] - model.means) * torch.exp(-model.log_scales)
    joint = model.logits.log_softmax(0) - model.log_scales.sum(1) - 0.5 * scaled.square().sum(2)
    return -joint.logsumexp(1).mean()


def polynomial_loss(model: nn.Module, positions: Tensor, values: Tensor) -> Tensor:
    fitted, *lower = model.coefficients
    for coefficient in lower:
        fitted = torch.addcmul(coefficient, fitted, positions)
    return F.mse_loss(fitted, values)


MODELS: dict[str, Callable[[Sizes], nn.Module]] = {
    **dict.fromkeys(("predict", "mlp", "pinn", "mnist"), perceptron),
    "lstm": lambda sizes: Tagger(nn.LSTM, sizes),
    "gru": lambda sizes: Tagger(nn.GRU, sizes),
    "cell": GatedTagger,
    "cnn": convolutional,
    "transformer": encoder,
    **{name: partial(network, torch) for name, network in networks.MODELS.items()},
    "recommender": partial(networks.recommender, torch, sparse=True),
}
LOSSES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("mlp", "transformer"), regression_loss),
    **dict.fromkeys(("lstm", "gru", "cell", "mnist", "cnn"), classification_loss),
    **dict.fromkeys(("long_context", "gpt", "deep", "mobilenet", "resnet"), classification_loss),
    "recommender": rating_loss,
    "unet": segmentation_loss,
    "tiny": tiny_loss,
    "pinn": burgers_loss,
    "ode": path_loss,
    "distances": distances_loss,
    "mixture": mixture_loss,
    "polynomial": polynomial_loss,
}


def loaded(name: str, sizes: Sizes, weights: Arrays) -> nn.Module:
    model = MODELS[name](sizes) if name in MODELS else Parameters(weights)
    weights = weights or workloads.initial_weights(model)
    model.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    return model


def build(name: str, sizes: Sizes, weights: Arrays, data: tuple[np.ndarray, ...], mode: str = "eager") -> Step:
    """One workload.

    In mode "compiled" the model and the loss go through `torch.compile`. Mode "gradkiln" is the whole eager step,
    unchanged, under `gk.jit`.
    """
    if mode == "gradkiln":
        import gradkiln as gk

        step = build(name, sizes, weights, data)
        return replace(step, function=gk.jit(step.function))

    stage = {"eager": lambda function: function, "compiled": torch.compile}[mode]
    model = loaded(name, sizes, weights)
    arguments = tuple(torch.tensor(array) for array in data)
    if name in CHANNELS_LAST:
        model.to(memory_format=torch.channels_last)
        arguments = (arguments[0].to(memory_format=torch.channels_last), *arguments[1:])

    if name in workloads.PREDICTIONS:
        return InferenceMode(stage(model.eval()), arguments, Tensor.numpy)

    loss_of = stage(functional_burgers_loss if (name, mode) == ("pinn", "compiled") else LOSSES[name])
    parameters = list(model.parameters())
    if name in workloads.GRADIENTS:
        return Step(
            lambda *batch: torch.autograd.grad(loss_of(model, *batch), parameters),
            arguments,
            lambda gradients: np.concatenate([gradient.numpy().ravel() for gradient in gradients]),
        )

    kind, settings = workloads.optimiser(name)
    # The fused optimisers take no sparse gradients.
    optimiser = getattr(torch.optim, kind)(parameters, **settings, fused=name != "recommender")

    def step(*batch: Tensor) -> Tensor:
        optimiser.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        optimiser.step()
        return loss

    return Step(step, arguments, lambda loss: loss.detach().numpy())


class InferenceMode(Prediction):
    def run(self, count: int) -> np.ndarray:
        with torch.inference_mode():
            return super().run(count)
