"""One record for each layer and loss: how to build it from either library's `nn`, and what to call it with."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradkiln.nn.functional import softmax

generator = np.random.default_rng(0)


def normal(*shape):
    return generator.normal(size=shape)


def uniform(*shape, low=0.05, high=0.95):
    return generator.uniform(low, high, shape)


def labels(classes, *shape):
    return generator.integers(classes, size=shape)


def distributions(*shape):
    weights = uniform(*shape)
    return weights / weights.sum(axis=1, keepdims=True)


@dataclass
class Case:
    """`build(nn, tensor)` makes the module. `call(module, *inputs)` gives a tensor or nested tuples of them."""

    name: str
    build: Callable
    inputs: tuple
    call: Callable = lambda module, *inputs: module(*inputs)
    reference: Callable | None = None  # How PyTorch's side is called, if differently.
    fixed: tuple = ()  # Positions of float inputs that have no gradient.
    training: bool = True


def layer(kind, *arguments, on, call=Case.call, reference=None, fixed=(), training=True, **keywords):
    def build(nn, tensor):
        converted = {key: tensor(value) if isinstance(value, np.ndarray) else value for key, value in keywords.items()}
        return getattr(nn, kind)(*arguments, **converted)

    inputs = on if isinstance(on, tuple) else (on,)
    settings = [
        *map(str, arguments),
        *[key if isinstance(value, np.ndarray) else f"{key}={value}" for key, value in keywords.items()],
    ]
    name = f"{kind}({','.join(settings)})-{'x'.join(map(str, inputs[0].shape))}".replace(" ", "")
    return Case(name, build, inputs, call, reference, fixed, training)


def function(name, body, *inputs):
    """A case for `body(nn.functional, *inputs)`."""

    def build(nn, tensor):
        module = nn.Module()
        module.forward = lambda *inputs: body(nn.functional, *inputs)
        return module

    return Case(name, build, inputs)


def packed(module, x, lengths, *state):
    from torch.nn.utils import rnn

    first = module.batch_first
    output, last = module(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False), *state)
    return rnn.pad_packed_sequence(output, first, total_length=x.shape[first])[0], last


def paired_state(module, x, hidden, memory):
    return module(x, (hidden, memory))


def with_lengths(module, x, lengths, *state):
    return module(x, *state, lengths=lengths)


def self_attention(module, x):
    return module(x, x, x)


def masked_attention(module, query, key, value, mask, padding):
    return module(query, key, value, attn_mask=mask, key_padding_mask=padding)


matrix = normal(3, 4) * 2
signal, image = normal(2, 4, 9), normal(2, 4, 6, 7)
sequence, lengths = normal(5, 3, 4), np.array([2, 5, 1])
future = np.triu(np.ones((5, 5), bool), 1)
padding = np.arange(5) >= lengths[:, None]
some_ignored = np.array([2, -100, 0])

DENSE = [
    layer("Linear", 4, 3, on=matrix),
    layer("Linear", 4, 2, bias=False, on=sequence),
    layer("Linear", 4, 3, on=normal(4)),
    layer("Embedding", 5, 3, on=labels(5, 2, 4)),
    layer("Embedding", 3, 2, padding_idx=-1, on=np.array([2, 0, 2, 0, 1])),
    layer("Flatten", on=sequence),
    layer("Flatten", 0, 1, on=sequence),
    layer("Unflatten", 1, (2, -1), on=matrix),
    layer("Identity", on=matrix),
    layer("Dropout", 0.5, on=matrix, training=False),
    layer("Dropout", 1.0, on=matrix),
    layer("Dropout2d", 1.0, on=image),
    *[
        layer(kind, on=matrix)
        for kind in ("Tanh", "Sigmoid", "LogSigmoid", "ReLU", "SiLU", "GELU", "PReLU", "Softplus")
    ],
    layer("LeakyReLU", 0.2, on=matrix),
    layer("ELU", 0.7, on=matrix),
    layer("GELU", approximate="tanh", on=matrix),
    layer("PReLU", 4, on=signal),
    layer("Softplus", 2, 1, on=matrix),
    layer("Threshold", 0.3, -2.0, on=matrix),
    layer("Softmax", 1, on=sequence),
    layer("LogSoftmax", -1, on=sequence),
    function("normalize", lambda F, x: (F.normalize(x), F.normalize(x, 1, 0)), matrix),
    function("one_hot", lambda F, x, y: x * F.one_hot(y, 4), matrix, labels(4, 3)),
    Case(
        "Sequential",
        lambda nn, tensor: nn.Sequential(shared := nn.Linear(4, 4), nn.ReLU(inplace=True), shared, nn.Linear(4, 1)),
        (matrix,),
    ),
]

wide = np.random.default_rng(2).normal(size=(4, 6)) * 4
ACTIVATIONS = [
    *[layer(kind, on=wide) for kind in ("ReLU6", "Hardswish", "Mish", "SELU", "Softsign", "Tanhshrink", "GLU")],
    # PyTorch's own gradient has 1/6 in float32, and no second derivative.
    layer("Hardsigmoid", on=wide, reference=lambda module, x: (x.clamp(-3, 3) + 3) / 6),
    layer("Hardtanh", -2.0, 0.5, on=wide),
    layer("Hardshrink", 1.5, on=wide),
    layer("Softshrink", on=wide),
    layer("CELU", 0.5, on=wide),
    layer("RReLU", on=wide, training=False),
    layer("Softmin", 0, on=wide),
    layer("Softmax2d", on=image),
    layer("Dropout1d", 1.0, on=signal),
    layer("Dropout3d", 1.0, on=image),
]

CONVOLUTION = [
    layer("Conv1d", 4, 3, 3, on=signal),
    layer("Conv1d", 4, 6, 2, stride=2, padding=3, dilation=2, groups=2, on=signal),
    layer("Conv1d", 4, 2, 4, padding="same", bias=False, on=signal[0]),
    layer("Conv1d", 4, 2, 3, padding=2, padding_mode="circular", on=signal),
    layer("Conv2d", 4, 3, 3, padding=1, on=image),
    layer("Conv2d", 4, 4, (2, 3), stride=(2, 1), padding=(0, 2), dilation=(1, 2), groups=4, on=image),
    layer("Conv2d", 4, 2, (2, 3), padding="same", dilation=3, groups=2, on=image[0]),
    layer("Conv2d", 4, 2, 1, padding="valid", on=image),
    layer("Conv2d", 4, 2, 3, padding=(1, 2), padding_mode="reflect", on=image),
    layer("Conv2d", 4, 2, 2, padding="same", padding_mode="replicate", on=image),
    layer("ConvTranspose1d", 4, 3, 3, on=signal),
    layer("ConvTranspose1d", 4, 6, 2, stride=3, output_padding=2, groups=2, on=signal[0]),
    layer("ConvTranspose2d", 4, 2, 3, stride=2, padding=1, output_padding=1, on=image),
    layer("ConvTranspose2d", 4, 6, (2, 3), stride=(1, 2), padding=(2, 0), dilation=2, groups=2, bias=False, on=image),
    layer("ConvTranspose2d", 4, 1, 3, 2, 1, on=image, call=lambda module, x: module(x, output_size=(12, 13))),
    function("pad", lambda F, x: (F.pad(x, (1, -2, -1, 2), value=3.0), F.pad(x, (2, -1), "reflect")), signal),
]

POOLING = [
    layer("MaxPool1d", 2, on=signal),
    layer("MaxPool1d", 3, 2, 1, 2, ceil_mode=True, on=signal[0]),
    layer("MaxPool2d", 2, on=np.round(image)),  # With ties.
    layer("MaxPool2d", (3, 2), (2, 3), 1, ceil_mode=True, on=image),
    layer("AvgPool1d", 3, 2, 1, on=signal),
    layer("AvgPool1d", 4, 3, 1, ceil_mode=True, on=signal),
    layer("AvgPool2d", 2, on=image[0]),
    layer("AvgPool2d", 3, 2, 1, ceil_mode=True, count_include_pad=False, on=image),
    layer("AvgPool2d", (2, 3), divisor_override=5, on=image),
    layer("AdaptiveAvgPool1d", 4, on=signal),
    layer("AdaptiveAvgPool1d", 11, on=signal[0]),
    layer("AdaptiveAvgPool2d", 1, on=image),
    layer("AdaptiveAvgPool2d", 3, on=image),
    layer("AdaptiveAvgPool2d", (4, None), on=image),
]

volume = np.random.default_rng(1).normal(size=(2, 2, 4, 5, 6))
VOLUMES = [
    layer("Conv3d", 2, 3, (2, 3, 2), stride=(1, 2, 1), padding=1, on=volume),
    layer("ConvTranspose3d", 2, 4, 2, stride=2, padding=(0, 1, 0), output_padding=1, groups=2, on=volume[0]),
    layer("MaxPool3d", (2, 3, 2), 2, 1, ceil_mode=True, on=np.round(volume)),
    layer("AvgPool3d", 3, 2, 1, count_include_pad=False, on=volume),
    layer("AdaptiveAvgPool3d", (2, 3, None), on=volume),
    layer("AdaptiveMaxPool1d", 4, on=signal),
    layer("AdaptiveMaxPool2d", (3, 1), on=np.round(image)),
    layer("AdaptiveMaxPool3d", (3, None, 2), on=volume[0]),
]

RESIZING = [
    layer("Upsample", scale_factor=2, mode="bilinear", on=image),
    layer("Upsample", 4, mode="linear", on=signal),
    layer("UpsamplingNearest2d", scale_factor=(3, 0.6), on=image),
    layer("UpsamplingBilinear2d", scale_factor=2, on=image),
    layer("PixelShuffle", 2, on=image),
    layer("PixelUnshuffle", 2, on=volume[..., :4, :]),
]

NORMALIZATION = [
    layer("LayerNorm", 4, on=sequence),
    layer("LayerNorm", (3, 4), eps=0.1, bias=False, on=sequence),
    layer("LayerNorm", 4, elementwise_affine=False, on=normal(4)),
    layer("RMSNorm", 4, on=sequence),
    layer("RMSNorm", (3, 4), eps=0.1, on=sequence),
    layer("GroupNorm", 2, 4, on=image),
    layer("GroupNorm", 1, 4, affine=False, on=matrix),
    layer("BatchNorm1d", 4, on=matrix),
    layer("BatchNorm1d", 4, momentum=None, on=signal),
    layer("BatchNorm1d", 4, on=signal, training=False),
    layer("BatchNorm2d", 4, momentum=0.3, on=image),
    layer("BatchNorm2d", 4, affine=False, on=image, training=False),
    layer("BatchNorm2d", 4, track_running_stats=False, on=image),
]

INSTANCES = [
    layer("BatchNorm3d", 2, on=volume),
    layer("InstanceNorm1d", 4, on=signal[0]),
    layer("InstanceNorm1d", 4, momentum=None, track_running_stats=True, on=signal),
    layer("InstanceNorm2d", 4, momentum=0.3, affine=True, track_running_stats=True, on=image),
    layer("InstanceNorm3d", 2, affine=True, track_running_stats=True, on=volume, training=False),
]

RECURRENT = [
    layer("RNNCell", 4, 2, on=matrix),
    layer("RNNCell", 4, 2, bias=False, nonlinearity="relu", on=(matrix, normal(3, 2))),
    layer("GRUCell", 4, 2, on=(matrix, normal(3, 2))),
    layer("LSTMCell", 4, 2, on=(normal(4), normal(2), normal(2)), call=paired_state),
    layer("RNN", 4, 2, 2, on=sequence),
    layer("RNN", 4, 3, nonlinearity="relu", batch_first=True, on=(sequence, normal(1, 5, 3))),
    layer("GRU", 4, 2, on=sequence),
    layer("GRU", 4, 2, bias=False, batch_first=True, on=(sequence[:, 0], normal(1, 2))),
    layer(
        "GRU", 4, 2, bidirectional=True, on=(sequence, lengths, normal(2, 3, 2)), call=with_lengths, reference=packed
    ),
    layer("LSTM", 4, 2, on=sequence),
    layer(
        "LSTM", 4, 3, 2, dropout=1.0, proj_size=2, on=(sequence, normal(2, 3, 2), normal(2, 3, 3)), call=paired_state
    ),
    layer(
        "LSTM",
        4,
        2,
        2,
        batch_first=True,
        bidirectional=True,
        on=(normal(3, 5, 4), lengths),
        call=with_lengths,
        reference=packed,
    ),
]

ATTENTION = [
    layer("MultiheadAttention", 4, 2, on=sequence, call=self_attention),
    layer("MultiheadAttention", 4, 1, bias=False, batch_first=True, on=sequence[0], call=self_attention),
    layer(
        "MultiheadAttention",
        4,
        2,
        on=(sequence, normal(5, 3, 4), normal(5, 3, 4), future, padding),
        call=masked_attention,
    ),
    layer(
        "MultiheadAttention",
        4,
        2,
        kdim=3,
        vdim=5,
        batch_first=True,
        on=(normal(2, 3, 4), normal(2, 5, 3), normal(2, 5, 5), normal(4, 3, 5)),
        call=lambda module, *inputs: module(*inputs[:3], attn_mask=inputs[3], average_attn_weights=False),
    ),
    layer("TransformerEncoderLayer", 4, 2, 6, 0.0, on=(sequence, future, padding)),
    layer(
        "TransformerEncoderLayer",
        4,
        2,
        6,
        0.0,
        "gelu",
        batch_first=True,
        norm_first=True,
        on=(normal(2, 5, 4), future),
        call=lambda module, x, mask: module(x, is_causal=True),
        reference=lambda module, x, mask: module(x, mask, is_causal=True),
    ),
    Case(
        "TransformerEncoder",
        lambda nn, tensor: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 1, 3, 0.0, bias=False), 2, nn.LayerNorm(4)
        ),
        (sequence,),
    ),
    function(
        "attention-causal",
        lambda F, *inputs: F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.3),
        normal(2, 3, 4),
        normal(1, 5, 4),
        normal(1, 5, 2),
    ),
    function(
        "attention-with-a-blind-query",
        lambda F, *inputs: F.scaled_dot_product_attention(*inputs),
        normal(2, 5, 3),
        normal(2, 5, 3),
        normal(2, 5, 3),
        future,
    ),
    function(
        "attention-grouped",
        lambda F, *inputs: F.scaled_dot_product_attention(*inputs, enable_gqa=True),
        normal(1, 4, 2, 3),
        normal(1, 2, 5, 3),
        normal(1, 2, 5, 3),
        normal(2, 5),
    ),
]

source = np.random.default_rng(3).normal(size=(3, 2, 4))
DECODERS = [
    layer(
        "TransformerDecoderLayer",
        4,
        2,
        3,
        0.0,
        "gelu",
        norm_first=True,
        on=(sequence[:, 0], source[:, 0], future, future[:, :3]),
    ),
    layer(
        "Transformer",
        4,
        2,
        1,
        1,
        3,
        0.0,
        batch_first=True,
        on=(sequence.swapaxes(0, 1), source, padding, future[:2, :2]),
        call=lambda module, x, y, hidden, mask: module(
            x, y, tgt_mask=mask, src_key_padding_mask=hidden, memory_key_padding_mask=hidden
        ),
    ),
]


def ours_or(kind, theirs, **keywords):
    """A loss that PyTorch lacks, and the one that stands in for it there."""
    return lambda nn, tensor: getattr(nn, kind if hasattr(nn, kind) else theirs)(**keywords)


LOSSES = [
    *[
        layer(kind, reduction=reduction, on=(matrix, normal(3, 4)))
        for kind, reduction in [("MSELoss", "mean"), ("MSELoss", "none"), ("L1Loss", "mean"), ("L1Loss", "sum")]
    ],
    layer("HuberLoss", delta=1.5, on=(matrix, normal(3, 4))),
    layer("SmoothL1Loss", beta=0.7, on=(matrix, normal(3, 4))),
    layer("BCELoss", weight=uniform(4), on=(uniform(3, 4), uniform(3, 4))),
    layer("BCEWithLogitsLoss", on=(matrix, uniform(3, 4))),
    layer(
        "BCEWithLogitsLoss", weight=uniform(3, 1), pos_weight=uniform(4), reduction="none", on=(matrix, uniform(3, 4))
    ),
    layer("KLDivLoss", reduction="batchmean", on=(matrix, distributions(3, 4))),
    layer("KLDivLoss", reduction="sum", on=(matrix, np.eye(3, 4)), fixed=(1,)),
    layer("KLDivLoss", reduction="none", log_target=True, on=(matrix, normal(3, 4))),
    layer("NLLLoss", on=(matrix, labels(4, 3))),
    layer("NLLLoss", weight=uniform(4), ignore_index=1, on=(signal, labels(4, 2, 9))),
    layer("CrossEntropyLoss", on=(matrix, labels(4, 3))),
    layer("CrossEntropyLoss", on=(normal(4), np.array(3))),
    layer("CrossEntropyLoss", reduction="none", label_smoothing=0.2, on=(matrix, some_ignored)),
    layer("CrossEntropyLoss", weight=uniform(4), label_smoothing=0.1, ignore_index=2, on=(image, labels(4, 2, 6, 7))),
    layer("CrossEntropyLoss", reduction="sum", on=(matrix, distributions(3, 4))),
    layer("CrossEntropyLoss", weight=uniform(4), label_smoothing=0.3, on=(signal, distributions(2, 4, 9))),
    Case(
        "ProbabilityCrossEntropyLoss",
        ours_or("ProbabilityCrossEntropyLoss", "CrossEntropyLoss", label_smoothing=0.1),
        (matrix, some_ignored),
        call=lambda module, x, target: module(softmax(x, 1), target),
        reference=lambda module, x, target: module(x, target),
    ),
    Case(
        "SignedBCELoss",
        ours_or("SignedBCELoss", "BCELoss"),
        (uniform(3, 4, low=-0.9), uniform(3, 4, low=-0.9)),
        reference=lambda module, x, target: module((1 + x) / 2, (1 + target) / 2),
    ),
]

FAMILIES = {
    "dense": DENSE,
    "convolution": CONVOLUTION,
    "pooling": POOLING,
    "activations": ACTIVATIONS,
    "instances": INSTANCES,
    "decoders": DECODERS,
    "volumes": VOLUMES,
    "resizing": RESIZING,
    "normalization": NORMALIZATION,
    "recurrent": RECURRENT,
    "attention": ATTENTION,
    "losses": LOSSES,
}
CASES = [case for family in FAMILIES.values() for case in family]

# Sizes that reach the compiler's tiles and their remainders.
LARGE = [
    layer("Linear", 67, 45, on=normal(5, 13, 67)),
    layer("Conv2d", 1, 19, 3, padding=1, on=normal(7, 1, 28, 28)),
    layer("Conv2d", 18, 34, 3, stride=(1, 2), padding=1, groups=2, on=normal(5, 18, 14, 15)),
    layer("ConvTranspose2d", 17, 20, 4, stride=2, padding=1, on=normal(3, 17, 7, 9)),
    layer("MaxPool2d", 3, 2, 1, on=np.round(normal(5, 19, 14, 15))),
    layer("BatchNorm2d", 19, on=normal(9, 19, 14, 15)),
    layer("Embedding", 70, 33, on=labels(70, 20, 13)),
    layer(
        "LSTM",
        21,
        35,
        bidirectional=True,
        on=(normal(6, 13, 21), labels(6, 13) + 1),
        call=with_lengths,
        reference=packed,
    ),
    layer("GRU", 21, 32, 2, batch_first=True, on=normal(13, 6, 21)),
    layer("TransformerEncoderLayer", 36, 3, 50, 0.0, batch_first=True, norm_first=True, on=normal(5, 19, 36)),
    layer("CrossEntropyLoss", on=(normal(301, 67), labels(67, 301))),
]
