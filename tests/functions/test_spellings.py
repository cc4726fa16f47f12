"""Types, PyTorch's spellings, and the calls that mean one thing in NumPy and another in PyTorch."""

import numpy as np
import pytest

import gradkiln as gk

VALUES = np.random.default_rng(0).uniform(0.1, 2, (2, 3, 4))

SHARED_WITH_PYTORCH = [
    "x.sum(dim=1, keepdim=True)",
    "x.mean(dim=(0, 2))",
    "x.amax(dim=1)",
    "x.argmin(dim=-1)",
    "x.std(dim=1, correction=1)",
    "x.logsumexp(dim=0)",
    "x.cumsum(dim=1)",
    "x.argsort(dim=1)",
    "x.softmax(dim=1)",
    "x.log_softmax(dim=-1)",
    "x.norm()",
    "x.norm(2, dim=()) + x.norm(1, [])",
    "x[0].norm(2) + x[0].norm(1) + x.norm(2, (1, 2))",
    "x.var(-1, keepdim=True, correction=1) + x.amax(2, keepdim=True)",
    "x.erf()",
    "x.view(-1, 4).t()",
    "x.permute(2, 0, 1).contiguous().flatten(1)",
    "x[0].transpose(1, 0)",
    "x.unsqueeze(dim=1).expand(-1, 5, -1, -1)",
    "x[:1].squeeze(dim=0)",
    "x.flip(dims=(1,))",
    "x.chunk(3, dim=2)[1]",
    "x.unbind(1)[2]",
    "x.repeat_interleave(2, dim=0)",
    "x.gather(2, x[:1, :2].long())",
    "x.masked_fill(x > 1, -1)",
    "x.bmm(x.mT)",
    "x.clamp(min=1).float()",
    "x.int().double()",
    "x.to(library.int16).type_as(x).to('cpu')",
    "x.clone().add_(x, alpha=2).mul_(3).clamp_(max=9).sqrt_()",
    "x.clone().addcmul_(x, x, value=0.5).addcdiv_(x, x + 1).lerp_(x, 0.25)",
    "x.clone().copy_(x[0, 0]).masked_fill_(x > 1, 0)",
    "x.clone().fill_(3) + x.clone().zero_()",
    "x.topk(2).values",
    "x.topk(2, dim=1, largest=False).indices",
    "library.topk(x, 1, 0)[1]",
    "x.new_zeros(2, 3) + x.new_ones((3,)) + x.new_full((2, 1), 0.1) + x.new_tensor([0.1])",
    "x.long().new_empty(0, 2)",
    "x.scatter(2, x.argsort(2)[:1, :, :2], -x)",
    "x.clone().scatter_(1, x[:, :1].long(), 7.0).scatter_(0, x[:1].long(), value=0.1)",
    "x.scatter_add(-1, x.long(), x * x)",
    "x.index_select(1, library.tensor([2, 2, 0])).index_select(0, library.tensor(1))",
    "x.narrow(2, -3, 2)",
    "x.unflatten(2, (-1, 2)).movedim(0, 2)",
    "x.flip(0, 2).flip((1,)).tile(2, 1)",
    "x.roll(shifts=1, dims=2)",
    "library.triu(x, diagonal=1) + x.tril(diagonal=-1) + x.clone().tril_()",
    "library.linspace(0, 1, steps=5)",
    "x.var(dim=1, unbiased=True) + x.std(1, unbiased=False)",
    "x.where(x > 1, -x).clamp_min(-0.5).clamp_max_(1.5)",
    "x.add(x, alpha=2).sub(1, alpha=3).lerp(x, 0.25).addcmul(x, x).addcdiv(x, x + 1, value=2)",
    "x[0].mv(x[0, 0]).outer(x[1, 1]).diag()",
    "x.byte()",
    "library.tensor(len(x[:0].chunk(2)) + x.nelement() + x.is_cuda)",
    "library.cat([x, x], dim=1)",
    "library.stack([x, x], dim=-1)",
]


@pytest.mark.parametrize("expression", SHARED_WITH_PYTORCH)
def test_pytorch_spelling_gives_pytorchs_result(expression):
    torch = pytest.importorskip("torch")
    ours, theirs = (eval(expression, {"x": library.tensor(VALUES), "library": library}) for library in (gk, torch))
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("expression", "translation"),
    [
        ("x.size(0)", r"x.shape\[0\]"),
        ("x.size()", "x.shape"),
        ("x.transpose(0, 1)", r"x.swapaxes\(0, 1\)"),
        ("x[0].transpose(0, 1)", r"x.swapaxes\(0, 1\)"),
        ("x.max(dim=1)", "max_with_index"),
        ("gk.min(x, dim=1)", "min_with_index"),
        ("x.max(1, keepdim=True)", "max_with_index"),
        ("gk.min(x, axis=1, keepdim=True)", "min_with_index"),
        ("x.max(1)[0]", r"x.max\(axis=...\).*max_with_index"),
        ("x[0].max(1)[1]", "max_with_index"),
        ("x[0, 0].max(0)[1]", "max_with_index"),
        ("gk.min(x, -1)[-1]", "min_with_index"),
        ("[k for _, k in [gk.max(x, 1)]]", "max_with_index"),
        ("[k for _, k in [x.min(0)]]", "min_with_index"),
        ("gk.jit(lambda x: x.max(1)[1])(x)", "max_with_index"),
        ("gk.sort(x[0, 0])[1]", r"gk.sort\(x, axis=-1\).*gk.argsort"),
        ("gk.sort(x, 1, descending=True)[0]", "gk.argsort"),
        ("[k for _, k in [gk.sort(x)]]", "gk.argsort"),
        ("gk.sort(x, dim=1)", "gk.argsort"),
        ("gk.median(x, 1)[0]", "lower middle"),
        ("gk.median(x, dim=1)", "lower middle"),
        ("x.var(-1, keepdim=True)", "correction=1"),
        ("gk.std(x, axis=0, keepdim=False)", "correction=1"),
        ("x.std(True)", "correction=1"),
        ("gk.var(x, False)", "correction=0"),
        ("x.std(dim=1, correction=None)", "correction=1"),
        *[(f"x.{name}(dim=())", "axis=None for all") for name in ["sum", "mean", "amax", "nansum", "nanmean"]],
        ("gk.count_nonzero(x, dim=[])", "axis=None for all"),
        ("x.var(dim=(), correction=1)", "axis=None for all"),
        ("gk.linalg.vector_norm(x, dim=())", "axis=None for all"),
        ("gk.logspace(0, 3, 4, 2)", "base="),
        ("x.std(dim=1)", "correction=1"),
        ("x.repeat(2, 1, 1)", "gk.tile"),
        ("gk.max(x, gk.tensor(0))", r"gk.maximum\(x, y\)"),
        ("x.masked_fill(x, 0)", "compare it"),
        ("x.to(gk.int8, dtype=gk.int16)", "at most one"),
        ("x.to('cpu', non_blocking=True)", r"Tensor.to\(\)"),
        ("gk.split(x, 2, dim=0)", "number_of_sections"),
        ("x.view(gk.int64)", "astype"),
        ("x.sum(axis=0, dim=0)", "give one"),
        ("x.sum(out=x)", "out= is not supported"),
    ],
)
def test_an_ambiguous_call_gives_the_translation(expression, translation):
    with pytest.raises(TypeError, match=translation):
        eval(expression, {"x": gk.tensor(VALUES), "gk": gk})


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("x.split", "gk.split"),
        ("x.sort", "gk.sort"),
        ("x.max(1).indices", "max_with_index"),
        ("gk.norm", r"x.norm\(p, dim\)"),
        ("x.median", "mean of the middle two"),
        ("x.unsqueeze_", r"x = x.unsqueeze\(0\)"),
        ("gk.gather", "a method"),
        ("gk.random.randn", "gk.random.normal"),
        ("gk.linalg.matrix_exp", "expm"),
        ("gk.nn.Tanh().register_backward_hook", "register_full_backward_hook"),
        ("gk.nn.ZeroPad2d", "functional.pad"),
        ("gk.optim.LBFGS", "gk.minimize"),
        ("gk.optim.lr_scheduler.CyclicLR", "LambdaLR"),
        ("gk.nn.Linnear", "'gradkiln.nn' has no attribute 'Linnear'$"),
    ],
)
def test_a_missing_name_gives_advice(expression, advice):
    with pytest.raises(AttributeError, match=advice):
        eval(expression, {"x": gk.tensor(VALUES), "gk": gk})


@pytest.mark.parametrize(
    "expression",
    [
        "x.max(axis=1)[1]",
        "x.max(1, keepdims=True)[0]",
        "x.max((1, 2))[1]",
        "x.max(0)[2]",
        "x.sum(axis=())",
        "x.max(1)[:1]",
        "x.min(1)[0, 1]",
        "(x.max(1) + 0)[0]",
        "list(x.max(1))",
        "[c for a, b, c in [x.max(0)]]",
        "[b for a, b in [x.max(axis=1)]]",
        "library.amax(x, 1)[1]",
        "library.stack(x.max(1))",
        "library.sort(x, axis=-1)[1]",
        "library.sort(x[0, 0])[-1]",
        "list(reversed(library.sort(x[0, 0])))",
        "library.median(x, axis=1)[0]",
        "np.max(x, 1)[1] + np.min(x, 1)[0] + np.sort(x)[1] + np.median(x, 1)[0]",
    ],
)
def test_what_only_numpy_can_mean_stays_numpys(expression):
    ours = eval(expression, {"x": gk.tensor(VALUES), "library": gk, "np": np})
    theirs = eval(expression, {"x": VALUES, "library": np, "np": np})
    np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-12, strict=True)


def test_advice_hides_no_attribute_of_a_module():
    model = gk.nn.Module()
    model.add_module("compile", gk.nn.Linear(1, 1))
    assert list(model.state_dict()) == ["compile.weight", "compile.bias"] and model.compile.in_features == 1


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("x[:1].gather(2, x.long())", ValueError),
        ("x.scatter(2, x.long(), x[:1])", ValueError),
        ("x.narrow(1, 2, 2)", IndexError),
        ("x.unflatten(2, (3, 1))", ValueError),
        ("x.topk(5)", ValueError),
    ],
)
def test_what_pytorch_refuses_is_refused(expression, error):
    with pytest.raises(error, match=r"gather|scatter|narrow|unflatten|topk"):
        eval(expression, {"x": gk.tensor(VALUES)})


def test_drawing_in_place():
    weight = gk.nn.Parameter(gk.zeros(10_000, gk.float64))
    assert weight.data.normal_(3, 2).dtype == gk.float64
    np.testing.assert_allclose([weight.mean().item(), weight.std().item()], [3, 2], atol=0.08)
    with gk.no_grad():
        weight.uniform_(-1, 0)
    assert -1 <= weight.min() < -0.99 < -0.01 < weight.max() < 0 and weight.is_leaf and weight.requires_grad
    assert gk.zeros(10_000).bernoulli_(0.2).mean().item() == pytest.approx(0.2, abs=0.02)
    with pytest.raises(RuntimeError, match="no_grad"):
        weight.normal_()


def test_lists_lose_no_digits_to_the_default_type():
    x, tenths = gk.zeros(2, gk.float64), [0.1, 0.1]
    results = x + tenths, gk.where(x > 0, x, tenths), gk.stack([x, tenths])[1]
    assert [result.tolist() for result in results] == [tenths] * 3
    assert gk.tensor([tenths, np.array(tenths)]).tolist() == [tenths] * 2
    assert x.add(tenths, alpha=1).tolist() == x.scatter(0, [0, 1], tenths).tolist() == tenths
    assert gk.trapezoid(x + 1, [0, 0.1]).item() == gk.trapezoid([1, 1], np.array([0, 0.1])).item() == 0.1
    assert x.clone().add_([1, 2], alpha=2).tolist() == [2, 4]


@pytest.mark.parametrize(
    "expression",
    [
        "np.sum(x, axis=1)",
        "np.mean(x)",
        "np.std(x, ddof=1)",
        "np.max(x, 0)",
        "np.argmax(x, axis=1)",
        "np.all(x)",
        "np.clip(x, 0.5, 1)",
        "np.round(x, 1)",
        "np.reshape(x, (6, 4))",
        "np.transpose(x)",
        "np.cumsum(x)",
        "np.take(x, [1], 0)",
        "np.ones(4) - x",
        "np.ones(4) < x",
        "np.isfinite(x)",
        "np.logaddexp2(x, 1)",
        "np.add.reduce(x)",
        "np.add(x, 1, out=np.zeros(x.shape))",
        "np.float32(2) * x",
        "[1, 2, 3, 4] @ x.mT",
        "divmod(x, 0.3)[1]",
        "x.size",
        "x[0, 0, 0] in x",
    ],
)
def test_numpy_code_takes_tensors(expression):
    ours, theirs = (eval(expression, {"x": x, "np": np}) for x in (gk.tensor(VALUES), VALUES))
    np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("gk.tensor([1.0])", "float32"),
        ("gk.tensor([1])", "int64"),
        ("gk.tensor(np.ones(1))", "float64"),
        ("gk.tensor([np.float32(1), 2.0])", "float32"),
        ("gk.tensor([1.0, np.float64(2)])", "float64"),
        ("gk.linspace(0, 1, 3)", "float32"),
        ("gk.arange(3.0)", "float32"),
        ("gk.fromfunction(lambda i: i, (2,))", "float32"),
        ("gk.ones(1, gk.int8) + 1", "int8"),
        ("gk.ones(1, gk.int8) + 1.5", "float32"),
        ("gk.ones(1, gk.int64) * gk.ones(1)", "float32"),
        ("gk.ones(1, gk.int8) + gk.ones(1, gk.uint8)", "int16"),
        ("gk.ones(1) + gk.ones(1, gk.float64)", "float64"),
        ("np.float64(2) * gk.ones(1)", "float32"),
        ("gk.arange(3) / 2", "float32"),
        ("gk.arange(3).mean()", "float32"),
        ("gk.ones(1, gk.bool) + 1", "int64"),
    ],
)
def test_result_types(expression, dtype):
    assert eval(expression, {"gk": gk, "np": np}).dtype == dtype


def test_the_default_float_type_can_change(staged):
    function = staged(lambda: (gk.tensor([0.1]), gk.zeros(1), gk.sqrt(2), gk.arange(2) / 3))
    assert {result.dtype for result in function()} == {gk.float32}
    gk.set_default_dtype(gk.float64)
    try:
        assert {result.dtype for result in function()} == {gk.float64}
    finally:
        gk.set_default_dtype(gk.float32)
    with pytest.raises(TypeError, match="set_default_dtype: got int32"):
        gk.set_default_dtype(gk.int32)


def test_numpy_ufuncs_keep_derivatives_or_refuse(staged):
    slope = staged(lambda x, rate: gk.grad(lambda x: np.sum(np.sqrt(rate) * np.arctan(x)))(x))(gk.ones(1), 4.0)
    assert (slope.tolist(), slope.dtype) == ([1], gk.float32)
    with pytest.raises(TypeError, match="logaddexp2: NumPy would lose this tensor's derivative"):
        staged(gk.grad(lambda x: np.logaddexp2(x, 1)))(gk.ones(()))
    weight = gk.ones(1, requires_grad=True)
    assert np.clip(weight, 0, 2).requires_grad
    with gk.no_grad():
        assert np.logaddexp2(weight, 1).tolist() == [2]
    with pytest.raises(TypeError, match="cannot write into a tensor"):
        np.add.at(gk.ones(2), [0], 1)


def test_run_time_floats_behave_as_python_floats(staged):
    def scaled(x, rate):
        original = rate
        rate *= 3
        rate -= np.float64(0.5) * original
        return x * rate + original

    result = staged(scaled)(gk.ones(1), 2.0)
    assert (result.tolist(), result.dtype) == ([7], gk.float32)


def test_a_refused_write_in_place_changes_nothing():
    x = gk.tensor([1, 2], gk.int8)
    with pytest.raises(TypeError, match="/=: a result of float32 does not fit in int8"):
        x /= 2
    with pytest.raises(ValueError, match=r"\+=: a result of shape \(2, 2\)"):
        x += gk.ones((2, 1), gk.int8)
    with pytest.raises(OverflowError, match="300 does not fit in int8"):
        x[0] = 300
    with pytest.raises(TypeError, match=r"at\.add: cannot add float32"):
        x.at[0].add(0.5)
    assert (x.tolist(), x.dtype) == ([1, 2], gk.int8)


def test_operators_leave_other_objects_to_python():
    x = gk.ones(2)
    assert (x == None) is False  # noqa: E711
    assert {x: 1}[x] == 1
    with pytest.raises(TypeError, match="unsupported operand"):
        x - "text"


def test_the_namespace_describes_itself():
    x = gk.ones(2)
    assert x.__array_namespace__(api_version="2024.12") is gk
    information = gk.__array_namespace_info__()
    assert information.devices() == [x.device] == ["cpu"]
    assert list(information.dtypes(kind="real floating")) == ["float32", "float64"]
    assert (gk.finfo(x).eps, gk.iinfo(gk.int8).min) == (2**-23, -128)
    assert gk.result_type(gk.int64, x, 1.0) == gk.float32
    assert gk.can_cast(gk.int8, gk.int16) and not gk.can_cast(gk.int8, gk.uint8)
    with pytest.raises(ValueError, match="use one of"):
        x.__array_namespace__(api_version="1999.01")
