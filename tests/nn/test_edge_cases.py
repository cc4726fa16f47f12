"""Extreme values, empty and named sizes, and the messages for bad input."""

import inspect
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.core.dim import Dim
from gradkiln.nn import sharding
from gradkiln.tensors import tree
from gradkiln.transforms.tracing import trace

inf, nan = np.inf, np.nan


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def slope(function):
    return gk.grad(lambda x: function(x).sum())


LARGE = np.array([-200, 0, 200], np.float32)
KNOWN = {
    "softplus": (F.softplus, LARGE, [0, 0.6931472, 200]),
    "softplus with no threshold": (lambda x: F.softplus(x, threshold=inf), LARGE, [0, 0.6931472, 200]),
    "slope of softplus": (slope(F.softplus), LARGE, [0, 0.5, 1]),
    "curvature of softplus": (slope(slope(F.softplus)), LARGE, [0, 0.25, 0]),
    "slope of sigmoid": (slope(F.sigmoid), LARGE, [0, 0.25, 0]),
    "slope of elu": (slope(F.elu), LARGE, [0, 1, 1]),
    "slope of silu": (slope(F.silu), LARGE, [0, 0.5, 1]),
    "slope of gelu": (slope(F.gelu), LARGE, [0, 0.5, 1]),
    "slope of relu": (slope(F.relu), LARGE, [0, 0, 1]),
    "slope of l1": (slope(lambda x: F.l1_loss(x, 0 * LARGE, reduction="sum")), LARGE, [-1, 0, 1]),
    "relu of nan": (F.relu, np.array([1, nan, 3], np.float32), [1, nan, 3]),
    "threshold of nan": (lambda x: F.threshold(x, 2, 0), np.array([1, nan, 3]), [0, nan, 3]),
    "max pooling of nan": (lambda x: F.max_pool1d(x, 2), np.array([[1, nan, 3, 4]]), [[nan, 4]]),
    "a tie in max pooling": (slope(lambda x: F.max_pool1d(x, 3)), np.array([[3.0, 1, 3]]), [[1, 0, 0]]),
    "pooling at the edge": (
        slope(lambda x: F.avg_pool1d(x, 3, stride=3, ceil_mode=True)),
        np.arange(5.0)[None],
        [[1 / 3, 1 / 3, 1 / 3, 0.5, 0.5]],
    ),
    "inf in one adaptive bin": (lambda x: F.adaptive_avg_pool1d(x, 2), np.array([[inf, 1, 3]]), [[inf, 2]]),
    "softmax": (F.softmax, LARGE, [0, 0, 1]),
    "log_softmax": (F.log_softmax, LARGE, [-400, -200, 0]),
    "a masked class": (lambda x: F.cross_entropy(x, 1), np.array([-inf, 0, 0]), np.log(2)),
    "slope with a masked class": (slope(lambda x: F.cross_entropy(x, 1)), np.array([-inf, 0, 0]), [0, -0.5, 0.5]),
    "slope with all ignored": (slope(lambda x: F.cross_entropy(x, [-100])), np.zeros((1, 2)), [[0, 0]]),
    "narrow labels": (lambda y: F.nll_loss(-np.arange(300.0)[None], y), np.array([156], np.uint8), 156),
    "large logits": (lambda x: F.binary_cross_entropy_with_logits(x, [1, 1, 0]), LARGE, (400 + np.log(2)) / 3),
    "certain predictions": (
        lambda p: F.binary_cross_entropy(p, [0, 1, 0, 1], reduction="none"),
        np.array([0.0, 0, 1, 1]),
        [0, 100, 100, 0],
    ),
    "slope of certain predictions": (
        slope(lambda p: F.binary_cross_entropy(p, [0, 1, 0, 1], reduction="sum")),
        np.array([0.0, 0, 1, 1]),
        [0, -1e12, 1e12, 0],
    ),
    "an impossible class": (slope(lambda p: F.probability_cross_entropy(p, [0.0, 1])), np.array([0.0, 1]), [0, -1]),
    "a large offset": (lambda x: F.layer_norm(x, 2, eps=0), np.array([10000, 10002], np.float32), [-1, 1]),
    "repeated rows": (slope(lambda table: F.embedding([2, 0, 2, 2], table)), ones(3, 1), [[1], [0], [3]]),
    "normalising zero": (slope(lambda x: F.normalize(x, dim=0, eps=0.5)), np.zeros(2), [2, 2]),
}


@pytest.mark.parametrize("compiled", [False, True])
def test_known_values(compiled):
    def run(inputs):
        return {name: KNOWN[name][0](value) for name, value in inputs.items()}

    results = (gk.jit(run) if compiled else run)({name: row[1] for name, row in KNOWN.items()})
    for name, (_, _, expected) in KNOWN.items():
        assert_allclose(results[name], expected, 1e-6, 1e-30, err_msg=name)


def test_pooling_geometry_is_pytorch_s():
    torch = pytest.importorskip("torch")
    for length, size, stride, padding, ceil, option in itertools.product(
        range(1, 8), (1, 2, 3, 4), (1, 2, 3), (0, 1, 2), (False, True), (0, 1)
    ):
        x = np.random.default_rng(length).normal(size=(1, length))
        for name, last in (("max_pool1d", (1 + option, ceil)), ("avg_pool1d", (ceil, bool(option)))):
            try:
                expected = getattr(torch.nn.functional, name)(torch.tensor(x), size, stride, padding, *last).numpy()
            except RuntimeError:
                with pytest.raises(ValueError, match=name):
                    getattr(F, name)(x, size, stride, padding, *last)
            else:
                assert_allclose(getattr(F, name)(x, size, stride, padding, *last), expected, strict=True)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_and_cropping_together_are_pytorch_s(mode):
    torch = pytest.importorskip("torch")
    x = np.arange(20.0).reshape(1, 4, 5)
    for widths in [(-1, 2, 0, 0), (2, -2, 1, 1), (0, 3, -1, -1), (3, 0, 2, -1)]:
        assert_array_equal(F.pad(x, widths, mode), torch.nn.functional.pad(torch.tensor(x), widths, mode))


def test_arguments_and_defaults_are_pytorch_s():
    """Ours come in PyTorch's order, and a positional one never lands on an argument that we lack."""
    torch = pytest.importorskip("torch")
    compared = 0
    for module, reference in ((nn, torch.nn), (F, torch.nn.functional), (nn.init, torch.nn.init)):
        for name in sorted(set(module.__all__) & set(dir(reference)) - {"Parameter", "functional", "init", "utils"}):
            if inspect.isbuiltin(getattr(reference, name)):
                continue
            theirs = inspect.signature(getattr(reference, name)).parameters
            if any(argument.kind is argument.VAR_POSITIONAL for argument in theirs.values()):
                continue
            for position, argument in enumerate(inspect.signature(getattr(module, name)).parameters.values()):
                assert argument.kind is argument.KEYWORD_ONLY or list(theirs)[position] == argument.name, name
                default = theirs[argument.name].default
                assert argument.default == default or argument.default == getattr(default, "__name__", name), name
                compared += 1
    assert compared > 300


BATCHED = [
    (lambda: nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten()), (2, 6, 6)),
    (lambda: nn.Sequential(nn.ConvTranspose1d(2, 4, 3), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool1d(3)), (2, 6)),
    (lambda: nn.Sequential(nn.AvgPool1d(2, ceil_mode=True), nn.PReLU(2), nn.Dropout(), nn.Softmax(0)), (2, 5)),
    (lambda: nn.TransformerEncoderLayer(4, 2, 3, batch_first=True), (5, 4)),
    (lambda: nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True), (5, 4)),
    (lambda: nn.Recurrence(nn.GRUCell(4, 2), batch_first=True, pool="max", trainable_state=True), (5, 4)),
]


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(("make", "shape"), BATCHED)
@pytest.mark.parametrize("compiled", [False, True])
def test_an_empty_batch_gives_zero_gradients(make, shape, compiled):
    module = make()

    def run(x):
        output = first(module(x))
        output.sum().backward()
        return output.detach()

    output = (gk.jit(run) if compiled else run)(ones(0, *shape))
    assert output.shape == (0, *first(module(ones(2, *shape))).shape[1:])
    for parameter in module.parameters():
        assert_array_equal(parameter.grad, np.zeros(parameter.shape))


@pytest.mark.parametrize(("make", "shape"), BATCHED)
def test_the_batch_size_may_have_a_name(make, shape):
    module, batch = make(), Dim("batch")

    def run(x, labels):
        def loss(module):
            output = first(module(x))
            return F.cross_entropy(output.reshape(batch, -1), labels) + F.mse_loss(output, output * 0)

        return first(module(x)), gk.grad(loss)(module)

    output, *slopes = trace("test", run, [((batch, *shape), gk.float32), ((batch,), gk.int64)]).outputs
    assert output.shape == (batch, *first(module(ones(2, *shape))).shape[1:])
    assert [slope.shape for slope in slopes] == [leaf.shape for leaf in tree.flatten(module)[0]]


def test_a_bad_label_in_a_compiled_step_changes_nothing():
    model = nn.Sequential(nn.Embedding(4, 3), nn.BatchNorm1d(3))
    step = gk.jit(lambda rows, labels: F.cross_entropy(model(rows), labels))
    for rows, labels, message in [([0, 4], [0, 1], "embedding: index 4"), ([0, 1], [-1, 1], "cross_entropy: label -1")]:
        with pytest.raises(IndexError, match=message):
            step(np.array(rows), np.array(labels))
    assert model[1].num_batches_tracked.item() == 0 and not model[1].running_mean.numpy().any()


def test_a_target_that_broadcasts_warns_at_the_caller():
    with pytest.warns(UserWarning, match=r"mse_loss.*\(3, 2\).*\(2,\)") as caught:
        nn.MSELoss()(ones(3, 2), ones(2))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss])
def test_a_column_of_predictions_is_not_compared_with_every_target(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\).*reshape one"):
        loss(ones(3, 1), ones(3))


MISTAKES = [
    (
        lambda: nn.Linear(2, 2)(np.ones(2)),
        TypeError,
        r"linear: the input is float64.*astype\('float32'\).*to\(gk.float64\)",
    ),
    (lambda: nn.Conv1d(1, 1, 1)(ones(1, 2, dtype=np.uint8)), TypeError, r"conv1d: the input is uint8.*astype"),
    (lambda: nn.GRU(2, 2)(np.ones((1, 2))), TypeError, "GRU: the input is float64"),
    (lambda: nn.LayerNorm(2)(np.ones(2)), TypeError, "layer_norm: the input is float64"),
    (lambda: nn.Linear(2, 2)(ones(2, 3)), ValueError, r"linear.*\(2, 3\).*in_features"),
    (lambda: nn.Linear(2.5, 2), TypeError, "Linear: sizes must be integers"),
    (lambda: nn.Linear(2, 2, device="tpu"), ValueError, "Linear: got device 'tpu'"),
    (lambda: nn.Linear(2, 2).to(gk.int32), TypeError, "to: got type int32"),
    (lambda: nn.Module()(1), NotImplementedError, "forward"),
    (lambda: nn.Sequential([nn.Tanh()]), TypeError, "one by one"),
    (lambda: nn.Sequential(nn.Tanh), TypeError, r"nn.ReLU\(\)"),
    (lambda: nn.Tanh().train(ones(2)), ValueError, "gk.fit"),
    (lambda: nn.Dropout(1.5), ValueError, "Dropout: got p=1.5"),
    (lambda: nn.Softmax()(ones(1, 2, 3)), TypeError, "dim=-1"),
    (lambda: nn.Embedding(3, 2)(ones(2)), TypeError, "needs integers"),
    (lambda: nn.Embedding(3, 2)([-1]), IndexError, "embedding: index -1"),
    (lambda: nn.Embedding(3, 2, max_norm=1.0), NotImplementedError, "max_norm"),
    (lambda: nn.Conv2d(3, 4, 3)(ones(2, 8, 8, 3)), ValueError, "channels come before"),
    (lambda: nn.Conv2d(1, 1, 3)(ones(8, 8)), ValueError, r"\(batch, channels, height, width\)"),
    (lambda: nn.Conv2d(1, 1, 5)(ones(1, 4, 8)), ValueError, "conv2d.*does not fit"),
    (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "groups=2"),
    (lambda: nn.Conv1d(1, 1, 3, 2, "same"), ValueError, "stride of 1"),
    (lambda: nn.ConvTranspose1d(1, 1, 3, 2, 0, 2)(ones(1, 2)), ValueError, "output_padding"),
    (lambda: nn.MaxPool2d(2, return_indices=True), NotImplementedError, "max_with_index"),
    (lambda: F.pad(ones(2), (2, 0), "reflect"), ValueError, "pad by less"),
    (lambda: nn.BatchNorm1d(2)(ones(1, 2)), ValueError, r"eval\(\)"),
    (lambda: nn.BatchNorm2d(2)(ones(3, 2)), ValueError, r"\(batch, 2, height, width\)"),
    (lambda: nn.LayerNorm(2)(ones(2, 3)), ValueError, "normalized_shape"),
    (lambda: nn.LSTM(2, 3)(ones(4, 1, 2), ones(1, 1, 3)), TypeError, r"pair \(h, c\)"),
    (lambda: nn.GRU(2, 3)(ones(4, 5, 2), ones(5, 3)), ValueError, r"needs \(1, 5, 3\)"),
    (lambda: nn.GRU(2, 3)(ones(4, 2, 2), lengths=[5, 1]), ValueError, "lengths must lie from 0 to the input's 4"),
    (lambda: nn.GRU(2, 3)(ones(4, 2, 2), lengths=[1]), ValueError, "one for each sequence"),
    (lambda: nn.GRUCell(2, 3)(ones(4, 1, 2)), ValueError, "nn.Recurrence"),
    (lambda: nn.Recurrence(nn.Tanh()), TypeError, "initial_state"),
    (lambda: F.pool_over_time(ones(2, 1), "mean", [0]), ValueError, "from 1"),
    (lambda: nn.MultiheadAttention(5, 2), ValueError, "multiple of num_heads"),
    (lambda: nn.MultiheadAttention(2, 1)(ones(3, 2), ones(3, 2), ones(4, 2)), ValueError, "as many keys"),
    (lambda: nn.TransformerEncoderLayer(2, 1, 2)(ones(3, 2), ones(2, 3)), ValueError, r"attn_mask.*\(3, 3\)"),
    (lambda: F.scaled_dot_product_attention(*[ones(2, 2)] * 3, ones(2, 2, dtype=int)), TypeError, "pass bools"),
    (lambda: F.cross_entropy(ones(2, 3), [0, 3]), IndexError, "cross_entropy: label 3.*3 classes"),
    (lambda: F.cross_entropy(ones(2, 3), [0, 1], ignore_index=1.5), TypeError, "ignore_index=1.5"),
    (lambda: F.cross_entropy(ones(2, 3), ones(2)), TypeError, "integer class indices"),
    (lambda: F.cross_entropy(ones(2, 3), [[0], [1]]), ValueError, r"of shape \(2,\)"),
    (lambda: F.cross_entropy(ones(2, 3), [0, 1], ones(2)), ValueError, "each of 3 classes"),
    (lambda: F.binary_cross_entropy(2 * ones(2), ones(2)), ValueError, "with_logits"),
    (lambda: F.binary_cross_entropy(ones(2), -ones(2)), ValueError, "signed_binary_cross_entropy"),
    (lambda: F.binary_cross_entropy_with_logits(ones(2, 1), ones(2)), ValueError, "reshape one"),
    (lambda: F.probability_cross_entropy(-ones(2), 0), ValueError, "apply softmax"),
    (lambda: nn.L1Loss(reduction="average"), ValueError, "'mean', 'sum', 'none'"),
    (lambda: nn.init.xavier_normal_(gk.zeros(3)), ValueError, "2 axes"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_gets_a_message(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_decoders_causal_flags_stand_for_masks():
    model, x = nn.Transformer(4, 2, 1, 1, 3, 0.0), gk.random.normal(size=(3, 2, 4))
    mask = model.generate_square_subsequent_mask(3)
    flagged = model(x, x, src_is_causal=True, tgt_is_causal=True, memory_is_causal=True)
    assert_allclose(flagged.detach(), model(x, x, mask, mask, mask).detach(), atol=1e-5)


def test_instance_norm_keeps_the_statistics_of_all_ranks(monkeypatch):
    class Ranks:
        """Each call gets the sums over the calls so far."""

        earlier = (0, 0, 0)

        def add_up(self, parts, rows):
            self.earlier = [part + before for part, before in zip(parts, self.earlier)]
            return self.earlier

    x = np.random.default_rng(0).normal(size=(3, 2, 5)).astype("float32")
    whole, first, last = (nn.InstanceNorm1d(2, track_running_stats=True) for _ in range(3))
    whole(x)
    whole(x[:0])  # An empty batch changes nothing.
    monkeypatch.setattr(sharding.job, "sharding", sharding.Sharding(Ranks(), None))
    first(x[:1])
    last(x[1:])
    assert_allclose([last.running_mean, last.running_var], [whole.running_mean, whole.running_var], 1e-5)
