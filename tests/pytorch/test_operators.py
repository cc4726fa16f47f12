"""What PyTorch's tables do not try: bad values in a later call, and run-time sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_support import both_ways
from torch import nn, tensor

import gradkiln as gk

pytestmark = pytest.mark.usefixtures("on_numpy")

ROWS = torch.arange(12.0).reshape(4, 3).sin()
STEPS = ROWS[:, None].log_softmax(-1)


# Each takes a vector of two integers, and PyTorch raises at the value given.
INDEXED = {
    "index": (lambda i: ROWS[i], 4),
    "index_put": (lambda i: ROWS.index_put((i,), tensor(1.0)), -5),
    "index_select": (lambda i: ROWS.index_select(0, i), -1),
    "index_add": (lambda i: ROWS.index_add(0, i, ROWS[:2]), -1),
    "index_copy": (lambda i: ROWS.index_copy(0, i, ROWS[:2]), -1),
    "index_fill": (lambda i: ROWS.index_fill(0, i, 1), 4),
    "index_reduce": (lambda i: ROWS.index_reduce(0, i, ROWS[:2], "amax"), -1),
    "gather": (lambda i: ROWS.gather(1, i[None]), -1),
    "scatter": (lambda i: ROWS.scatter(1, i[None], 1.0), -1),
    "scatter_add": (lambda i: ROWS.scatter_add(1, i[None], ROWS), 3),
    "scatter_reduce": (lambda i: ROWS.scatter_reduce(1, i[None], ROWS, "prod"), 3),
    "take": (lambda i: ROWS.take(i), 12),
    "put": (lambda i: ROWS.put(i, ROWS[0, :2]), -13),
    "embedding": (lambda i: F.embedding(i, ROWS), -1),
    "embedding_bag": (lambda i: F.embedding_bag(i[None], ROWS), -1),
    "embedding_bag's offsets": (lambda i: F.embedding_bag(tensor([1, 2, 3]), ROWS, i), 4),
    "one_hot": (lambda i: F.one_hot(i, 3), 3),
    "one_hot of a negative": (lambda i: F.one_hot(i, 3), -1),
    "cross_entropy": (lambda i: F.cross_entropy(ROWS[:2], i), -1),
    "cross_entropy with weights": (lambda i: F.cross_entropy(ROWS[:2], i, ROWS[0].abs(), label_smoothing=0.1), 3),
    "multi_margin_loss": (lambda i: F.multi_margin_loss(ROWS[:2], i), -1),
    "multilabel_margin_loss": (lambda i: F.multilabel_margin_loss(ROWS[0, :2], i), 2),
    "ctc_loss's lengths": (lambda i: F.ctc_loss(STEPS, tensor([[1, 2]]), tensor([4]), i[1:]), 3),
    "max_unpool": (lambda i: F.max_unpool1d(ROWS[None, :1, :2], i[None, None], 2), 4),
    "bincount": (lambda i: i.bincount(minlength=3), -1),
    "repeat_interleave": (lambda i: ROWS[:2].repeat_interleave(i, dim=0, output_size=1), 2),
    "searchsorted's sorter": (lambda i: torch.searchsorted(ROWS[0, :2], ROWS[1], sorter=i), 2),
    "integer division": (lambda i: 5 // i[1], 0),
}


def assert_a_later_call_raises(function, good, bad):
    with pytest.raises((IndexError, RuntimeError)):
        function(bad)
    compiled = gk.jit(function)
    torch.testing.assert_close(compiled(good), function(good))
    with pytest.raises((IndexError, RuntimeError)):
        compiled(bad)
    torch.testing.assert_close(compiled(good), function(good))
    assert compiled.trace_count <= 2


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_integer_raises(name):
    function, bad = INDEXED[name]
    assert_a_later_call_raises(function, tensor([0, 1]), tensor([0, bad]))


@pytest.mark.parametrize(
    "function",
    [torch.linalg.cholesky, torch.linalg.inv, torch.linalg.lu_factor, lambda a: torch.linalg.solve(a, a[0])],
)
def test_a_singular_matrix_raises(function):
    assert_a_later_call_raises(function, tensor([[2.0, 1], [1, 2]]), tensor([[1.0, 2], [2, 4]]))


def test_failures_are_reported_by_their_rows():
    def program(stage):
        report = stage(lambda a: (torch.linalg.cholesky_ex(a).info, torch.linalg.inv_ex(a).info))
        return [report(torch.diag_embed(1 - scale * torch.eye(6)[:, :5])) for scale in (0, 1, 2)]

    both_ways(program, traces=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 3), (8, 5), (5, 8)])
def test_factors_keep_pytorchs_signs(shape, dtype):
    def factor(a):
        square, linalg = a[:, : min(shape), : min(shape)], torch.linalg
        eigen = [*linalg.eigh(square), *linalg.eigh(square, "U")]
        return [*eigen, *linalg.svd(a), *linalg.svd(a, False), *linalg.qr(a, "complete"), linalg.qr(a, "r").R]

    compiled, generator = gk.jit(factor), torch.Generator().manual_seed(0)
    for _ in range(2):
        a = torch.randn(20, *shape, dtype=dtype, generator=generator)
        torch.testing.assert_close(compiled(a), factor(a), rtol=0, atol=0)
    assert compiled.trace_count == 1


@pytest.mark.parametrize("function", [torch.linalg.eigh, torch.linalg.svd, torch.linalg.svdvals, torch.linalg.pinv])
def test_a_matrix_of_nan_raises(function):
    assert_a_later_call_raises(function, ROWS.T @ ROWS + torch.eye(3), torch.full((3, 3), math.nan))


def with_gradients(function):
    def run(x):
        x = x.detach().requires_grad_()
        y = function(x)
        return y.detach(), torch.autograd.grad(y.sin().sum(), x)

    return run


def grid_of(x):
    return x[:, :2].permute(0, 2, 3, 1) * 0.6


# Each takes a batch of images with four channels.
OF_IMAGES = {
    "activations": lambda x: F.glu(F.mish(x) + F.hardswish(x) + F.logsigmoid(x) + F.celu(x) + F.softshrink(x), 1),
    "prelu": lambda x: F.prelu(x, ROWS[:, 0]),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, size=(5, 9), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic", align_corners=True),
    "pixels": lambda x: F.channel_shuffle(F.pixel_unshuffle(F.pixel_shuffle(x, 2) * 2, 2), 2),
    "patches": lambda x: F.fold(F.unfold(x, 3, padding=1, stride=2) ** 2, (4, 6), 3, padding=1, stride=2),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, (3, 4)),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "grid_sample": lambda x: F.grid_sample(x, grid_of(x), align_corners=False, padding_mode="reflection"),
    "take_along_dim": lambda x: x.take_along_dim(x[:, :1].argsort(-1) - 6, -1),
    "running": lambda x: x.cummax(0).values + x.logcumsumexp(0) + x.median(0).values,
    "scatter_reduce": lambda x: x[:, 0].scatter_reduce(1, (x[:, 1] > 0).long(), x[:, 2], "amax"),
    "cdist": lambda x: torch.cdist(x[:, 0], x[:, 1], p=1.5),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.exp()),
    "bilinear form": lambda x: F.bilinear(x[:, :, 0, 0], x[:, 0, 0, :3], ROWS[None]),
    "margins": lambda x: (
        F.multi_margin_loss(x[:, 0, 0], x[:, 1, 0].argmax(1)) + F.soft_margin_loss(x, x.detach().sign())
    ),
}


@pytest.mark.parametrize("name", OF_IMAGES)
def test_batch_sizes_share_a_trace(name):
    def program(stage):
        function = stage(with_gradients(OF_IMAGES[name]), dynamic_axes={"x": {0: "batch"}})
        return [function(torch.randn(size, 4, 4, 6)) for size in (3, 5, 2)]

    both_ways(program, traces=1)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_any_length_share_a_trace(mode):
    def program(stage):
        bags = nn.EmbeddingBag(7, 3, mode=mode, padding_idx=2)

        @stage(dynamic_axes={"words": {0: "words"}, "starts": {0: "bags"}})
        def step(words, starts):
            found = bags(words, starts)
            return found.detach(), torch.autograd.grad(found.sin().sum(), bags.weight)

        return [step(torch.randint(7, (9 + extra,)), tensor([0, 3, 3, 7, 9][: 3 + extra])) for extra in range(3)]

    both_ways(program, traces=1)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_loss_with_lengths_that_change(zero_infinity):
    def program(stage):
        @stage
        def step(x, labels, durations, lengths):
            def loss(x):
                return F.ctc_loss(x.log_softmax(-1), labels, durations, lengths, zero_infinity=zero_infinity)

            return with_gradients(loss)(x)

        sizes = [([6, 5], [3, 1]), ([4, 6], [0, 2]), ([2, 6], [3, 3])]  # The last cannot be emitted.
        return [step(torch.randn(6, 2, 4), torch.randint(1, 4, (2, 3)), *map(tensor, own)) for own in sizes]

    both_ways(program, traces=1)


def test_numbers_that_pytorch_writes_into_an_empty_tensor_are_seen():
    def program(stage):
        loss = stage(lambda x: F.ctc_loss(x.log_softmax(-1), tensor([1, 2, 3]), (5, 4), (2, 1)))
        return [loss(torch.randn(5, 2, 4)) for _ in range(2)]

    both_ways(program, traces=1)


def test_packed_sequences():
    def program(stage):
        layer = nn.GRU(3, 2, bidirectional=True)

        def run(x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            padded, found = nn.utils.rnn.pad_packed_sequence(layer(packed)[0])
            return padded / found[:, None]

        step = stage(lambda x, lengths: with_gradients(lambda x: run(x, lengths))(x))
        return [step(torch.randn(4, 3, 3), tensor(lengths)) for lengths in ([2, 4, 1], [2, 4, 1], [3, 1, 2])]

    both_ways(program, traces=2)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "orthogonal"])
def test_parametrizations(name):
    def program(stage):
        layer = getattr(nn.utils.parametrizations, name)(nn.Linear(3, 5))
        step = stage(lambda x: torch.autograd.grad(layer(x).sin().sum(), list(layer.parameters())))
        return [step(torch.randn(2, 3)) for _ in range(3)]

    both_ways(program, traces=1)


def curved(x):
    return (x.sin() * x.sum()).softmax(0)


@pytest.mark.parametrize(
    "derivative",
    [
        lambda x: torch.func.jvp(curved, (x,), (x,)),
        torch.func.hessian(curved),
        lambda x: torch.autograd.functional.jacobian(curved, x, vectorize=True),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_and_batched_derivatives(derivative):
    def program(stage):
        function = stage(derivative)
        return [function(torch.randn(3)) for _ in range(2)]

    both_ways(program, traces=1)


def test_groups_of_any_size_share_a_trace():
    def program(stage):
        experts = torch.randn(2, 4, 12, requires_grad=True)

        @stage
        def step(x, ends):
            y = F.grouped_mm(x, experts, offs=ends)
            return y.detach(), torch.autograd.grad(y.sin().sum(), (x, experts))

        return [step(torch.randn(8, 4, requires_grad=True), tensor([end, 8]).int()) for end in (4, 0, 8)]

    both_ways(program, traces=1)


def test_overloads_keep_their_meaning_in_inference_mode():
    def program(stage):
        with torch.inference_mode():
            return stage(lambda x: (torch.max(x, -x), torch.var(x, False), torch.where(x > 0)))(ROWS)

    both_ways(program, traces=1)


def test_distinct_values_follow_each_call():
    def program(stage):
        distinct = stage(lambda x: (x.unique(return_inverse=True, return_counts=True), x.bincount()))
        return [distinct(tensor(x)) for x in ([3, 1, 1, 0], [0, 3, 2, 2], [5, 5, 5, 1])]

    both_ways(program, traces=2)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.to(torch.float8_e5m2).float(), "float8_e5m2"),
        (lambda x: x.view(torch.int32) + 1, "viewed as torch.int32"),
        (with_gradients(lambda x: F.embedding(tensor([1]), x, sparse=True)), "sparse"),
        (with_gradients(lambda x: F.embedding_bag(tensor([[1]]), x, sparse=True)), "sparse"),
        (lambda x: torch.embedding_bag(x, tensor([1, 2]), tensor([0]), mode=1)[2], "_embedding_bag"),
    ],
)
def test_refusals_name_their_cause(function, name):
    with pytest.raises(NotImplementedError, match=name):
        gk.jit(function)(ROWS)


def test_an_offset_into_an_arguments_storage_is_refused():
    with pytest.raises(NotImplementedError, match="storage_offset"):
        gk.jit(lambda x: x.as_strided((2,), (1,), 3))(torch.arange(9.0)[2:])
