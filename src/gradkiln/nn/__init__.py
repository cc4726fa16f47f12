"""Layers, losses and models, with PyTorch's names, arguments and weight layouts."""

# Type checkers read __init__.pyi in place of this file.
# ruff: noqa: F401

from gradkiln.functions.methods.advice import missing_in, public_names
from gradkiln.nn import functional, init, utils
from gradkiln.nn.activations import (
    CELU,
    ELU,
    GELU,
    GLU,
    SELU,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    RReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softmax2d,
    Softmin,
    Softplus,
    Softshrink,
    Softsign,
    Tanh,
    Tanhshrink,
    Threshold,
)
from gradkiln.nn.attention import (
    MultiheadAttention,
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from gradkiln.nn.basic import Dropout, Dropout1d, Dropout2d, Dropout3d, Embedding, Flatten, Identity, Linear, Unflatten
from gradkiln.nn.cells import GRUCell, LSTMCell, RNNCell
from gradkiln.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from gradkiln.nn.convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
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
from gradkiln.nn.normalization import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)
from gradkiln.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from gradkiln.nn.recurrence import Recurrence
from gradkiln.nn.recurrent import GRU, LSTM, RNN
from gradkiln.nn.resizing import PixelShuffle, PixelUnshuffle, Upsample, UpsamplingBilinear2d, UpsamplingNearest2d
from gradkiln.nn.stateless import functional_call
from gradkiln.tensors.operands import Parameter

__all__ = public_names(globals())
__all__ += ["functional", "init", "utils"]
__getattr__ = missing_in(__name__)
