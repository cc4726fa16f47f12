"""Layers and losses as plain functions, with PyTorch's names and arguments."""

# Type checkers read __init__.pyi in place of this file.
# ruff: noqa: F401

from gradkiln.functions.methods.advice import missing_in, public_names
from gradkiln.nn.functional.activations import (
    celu,
    elu,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    rrelu,
    selu,
    sigmoid,
    silu,
    softmax,
    softmin,
    softplus,
    softshrink,
    softsign,
    tanh,
    tanhshrink,
    threshold,
)
from gradkiln.nn.functional.attention import scaled_dot_product_attention
from gradkiln.nn.functional.classification import cross_entropy, nll_loss, probability_cross_entropy
from gradkiln.nn.functional.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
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
from gradkiln.nn.functional.noise import dropout, dropout1d, dropout2d, dropout3d, sample_normal
from gradkiln.nn.functional.normalization import batch_norm, group_norm, instance_norm, layer_norm, normalize, rms_norm
from gradkiln.nn.functional.padding import pad
from gradkiln.nn.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from gradkiln.nn.functional.resizing import interpolate, pixel_shuffle, pixel_unshuffle
from gradkiln.nn.functional.sequences import pool_over_time

__all__ = public_names(globals())
__getattr__ = missing_in(__name__)
