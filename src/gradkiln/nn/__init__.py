"""Layers, losses and models, with PyTorch's names, arguments and weight layouts."""

from gradkiln.array.tensor import Parameter
from gradkiln.nn import functional, init
from gradkiln.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    PReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
    Threshold,
)
from gradkiln.nn.basic import Dropout, Dropout2d, Embedding, Flatten, Identity, Linear, Unflatten
from gradkiln.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from gradkiln.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    ProbabilityCrossEntropyLoss,
    SignedBCELoss,
    SmoothL1Loss,
)
from gradkiln.nn.module import Module
from gradkiln.nn.stateless import functional_call

__all__ = [
    "ELU",
    "GELU",
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "Embedding",
    "Flatten",
    "HuberLoss",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NLLLoss",
    "PReLU",
    "Parameter",
    "ParameterList",
    "ProbabilityCrossEntropyLoss",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SignedBCELoss",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "Threshold",
    "Unflatten",
    "functional",
    "functional_call",
    "init",
]
