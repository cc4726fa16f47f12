"""Layers and losses as plain functions, with PyTorch's names and arguments."""

from gradkiln.nn.functional.activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    logsigmoid,
    prelu,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
    threshold,
)
from gradkiln.nn.functional.classification import cross_entropy, nll_loss, probability_cross_entropy
from gradkiln.nn.functional.dense import embedding, linear, one_hot
from gradkiln.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    signed_binary_cross_entropy,
    smooth_l1_loss,
)
from gradkiln.nn.functional.noise import dropout, dropout2d, sample_normal

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "dropout2d",
    "elu",
    "embedding",
    "gelu",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "prelu",
    "probability_cross_entropy",
    "relu",
    "sample_normal",
    "sigmoid",
    "signed_binary_cross_entropy",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "tanh",
    "threshold",
]
