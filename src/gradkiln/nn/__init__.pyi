# Written by tools/write_stubs.py. Do not edit.
# mypy: disable-error-code="override"

from gradkiln.nn.pooling import AdaptiveAvgPool1d as AdaptiveAvgPool1d
from gradkiln.nn.pooling import AdaptiveAvgPool2d as AdaptiveAvgPool2d
from gradkiln.nn.pooling import AdaptiveAvgPool3d as AdaptiveAvgPool3d
from gradkiln.nn.pooling import AdaptiveMaxPool1d as AdaptiveMaxPool1d
from gradkiln.nn.pooling import AdaptiveMaxPool2d as AdaptiveMaxPool2d
from gradkiln.nn.pooling import AdaptiveMaxPool3d as AdaptiveMaxPool3d
from gradkiln.nn.pooling import AvgPool1d as AvgPool1d
from gradkiln.nn.pooling import AvgPool2d as AvgPool2d
from gradkiln.nn.pooling import AvgPool3d as AvgPool3d
from gradkiln.nn.losses import BCELoss as BCELoss
from gradkiln.nn.losses import BCEWithLogitsLoss as BCEWithLogitsLoss
from gradkiln.nn.normalization import BatchNorm1d as BatchNorm1d
from gradkiln.nn.normalization import BatchNorm2d as BatchNorm2d
from gradkiln.nn.normalization import BatchNorm3d as BatchNorm3d
from gradkiln.nn.activations import CELU as CELU
from gradkiln.nn.convolution import Conv1d as Conv1d
from gradkiln.nn.convolution import Conv2d as Conv2d
from gradkiln.nn.convolution import Conv3d as Conv3d
from gradkiln.nn.convolution import ConvTranspose1d as ConvTranspose1d
from gradkiln.nn.convolution import ConvTranspose2d as ConvTranspose2d
from gradkiln.nn.convolution import ConvTranspose3d as ConvTranspose3d
from gradkiln.nn.losses import CrossEntropyLoss as CrossEntropyLoss
from gradkiln.nn.basic import Dropout as Dropout
from gradkiln.nn.basic import Dropout1d as Dropout1d
from gradkiln.nn.basic import Dropout2d as Dropout2d
from gradkiln.nn.basic import Dropout3d as Dropout3d
from gradkiln.nn.activations import ELU as ELU
from gradkiln.nn.basic import Embedding as Embedding
from gradkiln.nn.basic import Flatten as Flatten
from gradkiln.nn.activations import GELU as GELU
from gradkiln.nn.activations import GLU as GLU
from gradkiln.nn.recurrent import GRU as GRU
from gradkiln.nn.cells import GRUCell as GRUCell
from gradkiln.nn.normalization import GroupNorm as GroupNorm
from gradkiln.nn.activations import Hardshrink as Hardshrink
from gradkiln.nn.activations import Hardsigmoid as Hardsigmoid
from gradkiln.nn.activations import Hardswish as Hardswish
from gradkiln.nn.activations import Hardtanh as Hardtanh
from gradkiln.nn.losses import HuberLoss as HuberLoss
from gradkiln.nn.basic import Identity as Identity
from gradkiln.nn.normalization import InstanceNorm1d as InstanceNorm1d
from gradkiln.nn.normalization import InstanceNorm2d as InstanceNorm2d
from gradkiln.nn.normalization import InstanceNorm3d as InstanceNorm3d
from gradkiln.nn.losses import KLDivLoss as KLDivLoss
from gradkiln.nn.losses import L1Loss as L1Loss
from gradkiln.nn.recurrent import LSTM as LSTM
from gradkiln.nn.cells import LSTMCell as LSTMCell
from gradkiln.nn.normalization import LayerNorm as LayerNorm
from gradkiln.nn.activations import LeakyReLU as LeakyReLU
from gradkiln.nn.basic import Linear as Linear
from gradkiln.nn.activations import LogSigmoid as LogSigmoid
from gradkiln.nn.activations import LogSoftmax as LogSoftmax
from gradkiln.nn.losses import MSELoss as MSELoss
from gradkiln.nn.pooling import MaxPool1d as MaxPool1d
from gradkiln.nn.pooling import MaxPool2d as MaxPool2d
from gradkiln.nn.pooling import MaxPool3d as MaxPool3d
from gradkiln.nn.activations import Mish as Mish
from gradkiln.nn.module import Module as Module
from gradkiln.nn.containers import ModuleDict as ModuleDict
from gradkiln.nn.containers import ModuleList as ModuleList
from gradkiln.nn.attention import MultiheadAttention as MultiheadAttention
from gradkiln.nn.losses import NLLLoss as NLLLoss
from gradkiln.nn.activations import PReLU as PReLU
from gradkiln.tensors.operands import Parameter as Parameter
from gradkiln.nn.containers import ParameterList as ParameterList
from gradkiln.nn.resizing import PixelShuffle as PixelShuffle
from gradkiln.nn.resizing import PixelUnshuffle as PixelUnshuffle
from gradkiln.nn.losses import ProbabilityCrossEntropyLoss as ProbabilityCrossEntropyLoss
from gradkiln.nn.normalization import RMSNorm as RMSNorm
from gradkiln.nn.recurrent import RNN as RNN
from gradkiln.nn.cells import RNNCell as RNNCell
from gradkiln.nn.activations import RReLU as RReLU
from gradkiln.nn.activations import ReLU as ReLU
from gradkiln.nn.activations import ReLU6 as ReLU6
from gradkiln.nn.recurrence import Recurrence as Recurrence
from gradkiln.nn.activations import SELU as SELU
from gradkiln.nn.containers import Sequential as Sequential
from gradkiln.nn.activations import SiLU as SiLU
from gradkiln.nn.activations import Sigmoid as Sigmoid
from gradkiln.nn.losses import SignedBCELoss as SignedBCELoss
from gradkiln.nn.losses import SmoothL1Loss as SmoothL1Loss
from gradkiln.nn.activations import Softmax as Softmax
from gradkiln.nn.activations import Softmax2d as Softmax2d
from gradkiln.nn.activations import Softmin as Softmin
from gradkiln.nn.activations import Softplus as Softplus
from gradkiln.nn.activations import Softshrink as Softshrink
from gradkiln.nn.activations import Softsign as Softsign
from gradkiln.nn.activations import Tanh as Tanh
from gradkiln.nn.activations import Tanhshrink as Tanhshrink
from gradkiln.nn.activations import Threshold as Threshold
from gradkiln.nn.attention import Transformer as Transformer
from gradkiln.nn.attention import TransformerDecoder as TransformerDecoder
from gradkiln.nn.attention import TransformerDecoderLayer as TransformerDecoderLayer
from gradkiln.nn.attention import TransformerEncoder as TransformerEncoder
from gradkiln.nn.attention import TransformerEncoderLayer as TransformerEncoderLayer
from gradkiln.nn.basic import Unflatten as Unflatten
from gradkiln.nn.resizing import Upsample as Upsample
from gradkiln.nn.resizing import UpsamplingBilinear2d as UpsamplingBilinear2d
from gradkiln.nn.resizing import UpsamplingNearest2d as UpsamplingNearest2d
from gradkiln.nn import functional as functional
from gradkiln.nn.stateless import functional_call as functional_call
from gradkiln.nn import init as init
from gradkiln.nn import utils as utils

__all__ = [
    'AdaptiveAvgPool1d',
    'AdaptiveAvgPool2d',
    'AdaptiveAvgPool3d',
    'AdaptiveMaxPool1d',
    'AdaptiveMaxPool2d',
    'AdaptiveMaxPool3d',
    'AvgPool1d',
    'AvgPool2d',
    'AvgPool3d',
    'BCELoss',
    'BCEWithLogitsLoss',
    'BatchNorm1d',
    'BatchNorm2d',
    'BatchNorm3d',
    'CELU',
    'Conv1d',
    'Conv2d',
    'Conv3d',
    'ConvTranspose1d',
    'ConvTranspose2d',
    'ConvTranspose3d',
    'CrossEntropyLoss',
    'Dropout',
    'Dropout1d',
    'Dropout2d',
    'Dropout3d',
    'ELU',
    'Embedding',
    'Flatten',
    'GELU',
    'GLU',
    'GRU',
    'GRUCell',
    'GroupNorm',
    'Hardshrink',
    'Hardsigmoid',
    'Hardswish',
    'Hardtanh',
    'HuberLoss',
    'Identity',
    'InstanceNorm1d',
    'InstanceNorm2d',
    'InstanceNorm3d',
    'KLDivLoss',
    'L1Loss',
    'LSTM',
    'LSTMCell',
    'LayerNorm',
    'LeakyReLU',
    'Linear',
    'LogSigmoid',
    'LogSoftmax',
    'MSELoss',
    'MaxPool1d',
    'MaxPool2d',
    'MaxPool3d',
    'Mish',
    'Module',
    'ModuleDict',
    'ModuleList',
    'MultiheadAttention',
    'NLLLoss',
    'PReLU',
    'Parameter',
    'ParameterList',
    'PixelShuffle',
    'PixelUnshuffle',
    'ProbabilityCrossEntropyLoss',
    'RMSNorm',
    'RNN',
    'RNNCell',
    'RReLU',
    'ReLU',
    'ReLU6',
    'Recurrence',
    'SELU',
    'Sequential',
    'SiLU',
    'Sigmoid',
    'SignedBCELoss',
    'SmoothL1Loss',
    'Softmax',
    'Softmax2d',
    'Softmin',
    'Softplus',
    'Softshrink',
    'Softsign',
    'Tanh',
    'Tanhshrink',
    'Threshold',
    'Transformer',
    'TransformerDecoder',
    'TransformerDecoderLayer',
    'TransformerEncoder',
    'TransformerEncoderLayer',
    'Unflatten',
    'Upsample',
    'UpsamplingBilinear2d',
    'UpsamplingNearest2d',
    'functional',
    'functional_call',
    'init',
    'utils',
]
