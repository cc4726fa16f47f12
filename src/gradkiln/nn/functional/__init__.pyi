# Written by tools/write_stubs.py. Do not edit.
# mypy: disable-error-code="override"

from gradkiln.nn.functional.pooling import adaptive_avg_pool1d as adaptive_avg_pool1d
from gradkiln.nn.functional.pooling import adaptive_avg_pool2d as adaptive_avg_pool2d
from gradkiln.nn.functional.pooling import adaptive_avg_pool3d as adaptive_avg_pool3d
from gradkiln.nn.functional.pooling import adaptive_max_pool1d as adaptive_max_pool1d
from gradkiln.nn.functional.pooling import adaptive_max_pool2d as adaptive_max_pool2d
from gradkiln.nn.functional.pooling import adaptive_max_pool3d as adaptive_max_pool3d
from gradkiln.nn.functional.pooling import avg_pool1d as avg_pool1d
from gradkiln.nn.functional.pooling import avg_pool2d as avg_pool2d
from gradkiln.nn.functional.pooling import avg_pool3d as avg_pool3d
from gradkiln.nn.functional.normalization import batch_norm as batch_norm
from gradkiln.nn.functional.losses import binary_cross_entropy as binary_cross_entropy
from gradkiln.nn.functional.losses import binary_cross_entropy_with_logits as binary_cross_entropy_with_logits
from gradkiln.nn.functional.activations import celu as celu
from gradkiln.nn.functional.convolution import conv1d as conv1d
from gradkiln.nn.functional.convolution import conv2d as conv2d
from gradkiln.nn.functional.convolution import conv3d as conv3d
from gradkiln.nn.functional.convolution import conv_transpose1d as conv_transpose1d
from gradkiln.nn.functional.convolution import conv_transpose2d as conv_transpose2d
from gradkiln.nn.functional.convolution import conv_transpose3d as conv_transpose3d
from gradkiln.nn.functional.classification import cross_entropy as cross_entropy
from gradkiln.nn.functional.noise import dropout as dropout
from gradkiln.nn.functional.noise import dropout1d as dropout1d
from gradkiln.nn.functional.noise import dropout2d as dropout2d
from gradkiln.nn.functional.noise import dropout3d as dropout3d
from gradkiln.nn.functional.activations import elu as elu
from gradkiln.nn.functional.dense import embedding as embedding
from gradkiln.nn.functional.activations import gelu as gelu
from gradkiln.nn.functional.activations import glu as glu
from gradkiln.nn.functional.normalization import group_norm as group_norm
from gradkiln.nn.functional.activations import hardshrink as hardshrink
from gradkiln.nn.functional.activations import hardsigmoid as hardsigmoid
from gradkiln.nn.functional.activations import hardswish as hardswish
from gradkiln.nn.functional.activations import hardtanh as hardtanh
from gradkiln.nn.functional.losses import huber_loss as huber_loss
from gradkiln.nn.functional.normalization import instance_norm as instance_norm
from gradkiln.nn.functional.resizing import interpolate as interpolate
from gradkiln.nn.functional.losses import kl_div as kl_div
from gradkiln.nn.functional.losses import l1_loss as l1_loss
from gradkiln.nn.functional.normalization import layer_norm as layer_norm
from gradkiln.nn.functional.activations import leaky_relu as leaky_relu
from gradkiln.nn.functional.dense import linear as linear
from gradkiln.nn.functional.activations import log_softmax as log_softmax
from gradkiln.nn.functional.activations import logsigmoid as logsigmoid
from gradkiln.nn.functional.pooling import max_pool1d as max_pool1d
from gradkiln.nn.functional.pooling import max_pool2d as max_pool2d
from gradkiln.nn.functional.pooling import max_pool3d as max_pool3d
from gradkiln.nn.functional.activations import mish as mish
from gradkiln.nn.functional.losses import mse_loss as mse_loss
from gradkiln.nn.functional.classification import nll_loss as nll_loss
from gradkiln.nn.functional.normalization import normalize as normalize
from gradkiln.nn.functional.dense import one_hot as one_hot
from gradkiln.nn.functional.padding import pad as pad
from gradkiln.nn.functional.resizing import pixel_shuffle as pixel_shuffle
from gradkiln.nn.functional.resizing import pixel_unshuffle as pixel_unshuffle
from gradkiln.nn.functional.sequences import pool_over_time as pool_over_time
from gradkiln.nn.functional.activations import prelu as prelu
from gradkiln.nn.functional.classification import probability_cross_entropy as probability_cross_entropy
from gradkiln.nn.functional.activations import relu as relu
from gradkiln.nn.functional.activations import relu6 as relu6
from gradkiln.nn.functional.normalization import rms_norm as rms_norm
from gradkiln.nn.functional.activations import rrelu as rrelu
from gradkiln.nn.functional.noise import sample_normal as sample_normal
from gradkiln.nn.functional.attention import scaled_dot_product_attention as scaled_dot_product_attention
from gradkiln.nn.functional.activations import selu as selu
from gradkiln.nn.functional.activations import sigmoid as sigmoid
from gradkiln.nn.functional.losses import signed_binary_cross_entropy as signed_binary_cross_entropy
from gradkiln.nn.functional.activations import silu as silu
from gradkiln.nn.functional.losses import smooth_l1_loss as smooth_l1_loss
from gradkiln.nn.functional.activations import softmax as softmax
from gradkiln.nn.functional.activations import softmin as softmin
from gradkiln.nn.functional.activations import softplus as softplus
from gradkiln.nn.functional.activations import softshrink as softshrink
from gradkiln.nn.functional.activations import softsign as softsign
from gradkiln.nn.functional.activations import tanh as tanh
from gradkiln.nn.functional.activations import tanhshrink as tanhshrink
from gradkiln.nn.functional.activations import threshold as threshold

__all__ = [
    'adaptive_avg_pool1d',
    'adaptive_avg_pool2d',
    'adaptive_avg_pool3d',
    'adaptive_max_pool1d',
    'adaptive_max_pool2d',
    'adaptive_max_pool3d',
    'avg_pool1d',
    'avg_pool2d',
    'avg_pool3d',
    'batch_norm',
    'binary_cross_entropy',
    'binary_cross_entropy_with_logits',
    'celu',
    'conv1d',
    'conv2d',
    'conv3d',
    'conv_transpose1d',
    'conv_transpose2d',
    'conv_transpose3d',
    'cross_entropy',
    'dropout',
    'dropout1d',
    'dropout2d',
    'dropout3d',
    'elu',
    'embedding',
    'gelu',
    'glu',
    'group_norm',
    'hardshrink',
    'hardsigmoid',
    'hardswish',
    'hardtanh',
    'huber_loss',
    'instance_norm',
    'interpolate',
    'kl_div',
    'l1_loss',
    'layer_norm',
    'leaky_relu',
    'linear',
    'log_softmax',
    'logsigmoid',
    'max_pool1d',
    'max_pool2d',
    'max_pool3d',
    'mish',
    'mse_loss',
    'nll_loss',
    'normalize',
    'one_hot',
    'pad',
    'pixel_shuffle',
    'pixel_unshuffle',
    'pool_over_time',
    'prelu',
    'probability_cross_entropy',
    'relu',
    'relu6',
    'rms_norm',
    'rrelu',
    'sample_normal',
    'scaled_dot_product_attention',
    'selu',
    'sigmoid',
    'signed_binary_cross_entropy',
    'silu',
    'smooth_l1_loss',
    'softmax',
    'softmin',
    'softplus',
    'softshrink',
    'softsign',
    'tanh',
    'tanhshrink',
    'threshold',
]
