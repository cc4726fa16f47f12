"""NumPy's own functions, called on tensors."""

import re
from collections import deque

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.functions import namespace

VALUES = np.random.default_rng(0).uniform(0.1, 2, (3, 3))

# Each is the name of a function in `np`, and its arguments. x is a matrix and v its first row.
CALLS = """
all(x > 1, 0); amax(x, 1); amin(x, axis=0); any(x > 1); append(x, x, axis=0); argmax(x, 1); argmin(x); argsort(v)
argwhere(x > 1); around(x, 1); array_split(x, 2, 1); astype(x, np.float64); atleast_1d(v[0]); atleast_2d(v)
average(x, 1, v); broadcast_arrays(x, v); broadcast_to(v, (2, 3)); clip(x, a_min=0.5, a_max=1); clip(x, None, 1)
column_stack([v, x]); concatenate([x, np.ones((1, 3))]); concatenate((x, x), axis=None); convolve(v, x[1], "same")
copy(x); count_nonzero(x > 1, axis=0); cov(x, rowvar=False); cross(x, v); cumprod(x, 1); cumsum(x)
cumulative_prod(v); cumulative_sum(x, axis=1, include_initial=True); diag(v, 1); diagonal(x, 1); diff(x, axis=0)
dot(x, v); einsum("ij,j", x, v); empty_like(x[:0]); expand_dims(x, 1); flip(x, 0); full_like(x, 2); hstack([v, v])
imag(x); inner(v, x); interp(v, [0, 1, 2], x[1]); isclose(x, x.T); isneginf(x); isposinf(x); kron(x, v)
linspace(v[0], v[1], 4); logspace(v[0], v[1], 3, base=2); matrix_transpose(x); max(x, 1); mean(a=x, axis=0)
median(x, 1); meshgrid(v, v[:2]); min(x, keepdims=True); moveaxis(x, source=0, destination=1); nan_to_num(x, nan=1)
nanmean(x, 0); nansum(x); ndim(x); nonzero(x > 1); ones_like(x); outer(v, x); pad(x, 1, mode="reflect")
permute_dims(x, (1, 0)); polyval(v, x); prod(x, 0); ptp(x, 1); ravel(x, order="C"); real(x); repeat(x, repeats=2)
reshape(x, -1, order="C"); roll(x, 1, 0); round(x, 2); searchsorted(np.arange(3), v=v); shape(x); sinc(x); size(x)
sort(x, 0, kind="stable"); split(x, 3); squeeze(x[:1]); stack([v, v], 1); std(x, ddof=1); sum(x, 0, out=None)
swapaxes(x, 0, 1); take(x, [2, 0], 1); take_along_axis(x, np.argsort(x), 1); tensordot(x, x, 1); tile(v, reps=2)
trace(x, 1); transpose(x); trapezoid(x, v); tril(x); triu(x, 1); unique_all(v); unique_counts(v)
unique_inverse(v); unique_values(v[:1]); unstack(x); vander(v, 4); var(x, 0, None, None, 1); vdot(x, x)
trapezoid(v, x); vstack([v, x]); where(x > 1, x, 0); zeros_like(x)
angle(x - 1j); concatenate([v, [1j]]).real; fft.fft(v).imag
block([[x, x]]); dstack(deque([x, x])); percentile(x, 30); quantile(x, [0.2, 0.7], 1); nanmedian(x, 1); nanmax(x, 0)
gradient(x, v, axis=0); select([x > 1], [x], 2); polyfit(v, x, 1); corrcoef(x); nanstd(x, 1); delete(x, 1, 0)
atleast_3d(x); bincount([0, 2, 2], v); correlate(v, v[:2], "full"); diagflat(v); digitize(v, [1]); fix(x); fliplr(x)
flatnonzero(x > 1); flipud(x); geomspace(v[0] ** 2, 9, 3); histogram(x, [0, 1, 9], weights=x); hsplit(x, 3); isin(x, v)
insert(x, 1, v, axis=1); ix_(np.argsort(v), [0]); nanmin(x); nanpercentile(x, 10); nanquantile(x, 0.3); nanvar(x)
polyder(v); polyint(v); ravel_multi_index([np.argsort(v), [0, 1, 1]], (3, 2)); rot90(x); unwrap(x * 9); vsplit(x, 3)
unravel_index(np.argmax(x), (3, 3))
linalg.cholesky(x @ x.T); linalg.cross(x, v); linalg.det(x); linalg.diagonal(x); linalg.eigh(x)[0]; linalg.eigvalsh(x)
linalg.inv(x); linalg.matmul(x, v); linalg.matrix_norm(x, ord=1); linalg.matrix_power(x, 3); linalg.norm(x, 2)
linalg.matrix_transpose(x); linalg.norm(x, axis=1); linalg.outer(v, v); linalg.pinv(x[:2]); linalg.pinv(x, 1e-9)
linalg.qr(x)[1] ** 2; linalg.slogdet(x); linalg.solve(x, v); linalg.svd(x)[1]; linalg.svdvals(x); linalg.trace(x)
linalg.tensordot(x, x, axes=1); linalg.vecdot(x, v); linalg.vector_norm(x, ord=3)
"""
HANDED_OVER = re.split(r"; |\n", CALLS.strip())
WITHOUT_A_COUNTERPART = [
    "percentile(x, 30, method='hazen')",
    "partition(v, 1)",
    "linalg.multi_dot(deque([x, x]))",
    "histogram(v, 'auto')",
    "linalg.lstsq(x, v)[0]",
    "pad(x, 1, 'mean')",
    "sum(x, where=x > 1)",
    "atleast_1d(v, v)",
    "dot(x, v, out=np.zeros(3))",
]


def call(text, x):
    return eval(f"np.{text}", {"np": np, "deque": deque, "x": x, "v": x[0]})


def parts(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def total(text, x):
    return sum(((part + 1) ** 2).sum() for part in parts(call(text, x)))


def assert_same(ours, theirs):
    for own, other in zip(parts(ours), parts(theirs), strict=True):
        np.testing.assert_allclose(np.asarray(own), other, rtol=1e-10, strict=True)


@pytest.mark.parametrize("text", HANDED_OVER)
def test_values_are_numpys_and_derivatives_are_kept(text):
    result = call(text, gk.tensor(VALUES, requires_grad=True))
    assert_same(result, call(text, VALUES))
    assert all(isinstance(part, gk.Tensor | int) for part in parts(result))
    if any(getattr(part, "requires_grad", False) for part in parts(result)):
        direction, step = np.random.default_rng(1).normal(size=(3, 3)), 1e-6
        expected = (total(text, VALUES + step * direction) - total(text, VALUES - step * direction)) / (2 * step)
        found = np.vdot(gk.grad(lambda x: total(text, x))(VALUES).numpy(), direction)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)
    elif isinstance(parts(result)[0], gk.Tensor):
        assert_same(call(text, VALUES + 1e-9), call(text, VALUES))


def test_every_name_that_the_libraries_share_is_compared():
    dispatched = {name for name in vars(namespace) if type(getattr(np, name, None)) is type(np.sum)}
    compared = {getattr(np, text.partition("(")[0], None) for text in HANDED_OVER}
    left = {name for name in dispatched if getattr(np, name) not in compared}
    assert left == {"allclose", "array_equal", "can_cast", "result_type"}


def test_a_loss_written_with_numpy_trains(staged):
    p = gk.ones(2, requires_grad=True)

    def step():
        (
            p.sum() + np.dot(p, p) + np.linalg.norm(np.where(p > 0, np.stack([p, p]), 0)) + np.concatenate([p])[0]
        ).backward()

    staged(step)()
    assert p.grad.tolist() == [5, 4]


@pytest.mark.parametrize("text", WITHOUT_A_COUNTERPART)
def test_other_calls_work_on_values_but_lose_no_derivative(text):
    x = gk.tensor(VALUES, requires_grad=True)
    assert_same(call(text, x.detach()), call(text, VALUES))
    with gk.no_grad():
        assert_same(call(text, x), call(text, VALUES))
    with pytest.raises(TypeError, match=r"numpy\..*would lose this tensor's derivative"):
        call(text, x)
    with pytest.raises(TypeError, match="would lose this tensor's derivative"):
        gk.grad(lambda x: call(text, x))(VALUES)


@pytest.mark.parametrize(
    "text",
    ["allclose(x, x)", "array_equal(x, x.T)", "argpartition(v, 1)", "linalg.matrix_rank(x)", "where(x > 1, 'a', 'b')"],
)
def test_an_answer_that_has_no_derivative_is_numpys(text):
    ours, theirs = call(text, gk.tensor(VALUES, requires_grad=True)), call(text, VALUES)
    assert type(ours) is type(theirs) and np.array_equal(ours, theirs)


@pytest.mark.parametrize("text", ["median(x)", "mean(x)", "cov(v)", "linalg.norm(x)", "concatenate([v, [0.5]])"])
def test_integers_are_not_rounded_to_the_default_type(text):
    seconds = 1_700_000_000 + np.arange(9).reshape(3, 3) ** 2
    assert_same(call(text, gk.tensor(seconds)), call(text, seconds))


@pytest.mark.parametrize(
    "text",
    [
        "dot(x, 2)",
        "dot(x, [30, 59, 11])",
        "outer(v, 2)",
        "kron(v, 300)",
        "polyval(v, 2)",
        "vander(v)",
        "diff(v, prepend=0)",
        "append(v, -1)",
        "searchsorted(v[::-1], 300)",
    ],
)
def test_narrow_integers_wrap_only_where_numpys_do(text):
    pixels = np.arange(250, 70, -20, dtype=np.uint8).reshape(3, 3)
    assert_same(call(text, gk.tensor(pixels)), call(text, pixels))


@pytest.mark.parametrize("text", ["atleast_1d(v)", "atleast_2d(v)", "ravel(x)", "broadcast_arrays(x, v)[1]"])
def test_a_conversion_gives_an_array_when_nothing_is_lost(text):
    result = call(text, gk.tensor(VALUES))
    assert type(result) is np.ndarray and not result.flags.writeable
    assert_same(result, call(text, VALUES))
    assert_same(gk.jit(lambda x: call(text, x))(gk.tensor(VALUES)), result)


def test_scipys_solvers_take_our_derivatives():
    optimize = pytest.importorskip("scipy.optimize")

    def residuals(x):
        return gk.asarray(x) ** 3 - np.array([1.0, 8.0])

    start, value_and_grad = np.array([0.8, 1.7]), gk.value_and_grad(lambda x: residuals(x).square().sum())
    found = [optimize.minimize(value_and_grad, start, jac=True, method=name) for name in ("L-BFGS-B", "SLSQP")]
    found += [optimize.least_squares(residuals, start, gk.jacobian(residuals), method=name) for name in ("trf", "lm")]
    np.testing.assert_allclose([result.x for result in found], [[1, 2]] * 4, rtol=1e-3)


def test_numpy_writes_neither_into_a_tensor_nor_a_derivative_into_an_array():
    x, array = gk.ones(2, requires_grad=True), np.zeros(2)
    for write in (lambda: np.copyto(x, array), lambda: np.put(x, 0, 1), lambda: np.cumsum(array, out=x)):
        with pytest.raises(TypeError, match="cannot write into a tensor"):
            write()
    with pytest.raises(TypeError, match="would lose"):
        np.copyto(array, x)
    assert not array.any()
    np.copyto(array, x.detach())
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize("text", ["cholesky(x)", "inv(x)", "solve(x, v)", "matrix_power(x, -1)"])
def test_a_singular_matrix_raises_numpys_error(text):
    with pytest.raises(np.linalg.LinAlgError):
        call(f"linalg.{text}", gk.ones((2, 2), requires_grad=True))


def test_a_traced_tensor_gives_its_shape_but_no_value():
    x = gk.ones((2, 3))
    assert gk.jit(lambda x: x * np.size(x, 1) + np.iscomplexobj(x))(x).tolist() == [[3] * 3] * 2
    with pytest.raises(TypeError, match="has no value"):
        gk.grad(gk.jit(lambda x: np.partition(x, 1).sum()))(x)
    with pytest.raises(ValueError, match="shape"):
        gk.vmap(lambda row: np.stack([row, row[1:]]))(x)


def test_another_kind_of_array_keeps_its_turn():
    class Other:
        def __array_function__(self, function, types, arguments, keywords):
            return "other"

    assert np.concatenate([gk.ones(1), Other()]) == "other"


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_convolution_multiplies_nothing_beyond_the_ends(mode):
    random = np.random.default_rng(0)
    for lengths in [(6, 4), (3, 5), (4, 4), (3, 2), (3, 1)]:
        compiled = gk.jit(lambda a, v: gk.convolve(a, v, mode))
        for _ in range(20):
            pair = [random.choice([1, -2, 3, 0.5, 0, np.inf, -np.inf, np.nan], length) for length in lengths]
            for function in [compiled] * (lengths == (6, 4)) + [compiled.__wrapped__]:
                np.testing.assert_array_equal(function(*pair), np.convolve(*pair, mode))


def test_an_interpolation_beside_an_infinite_point():
    knots, values = np.arange(7.0), np.array([0, -np.inf, 2, np.inf, np.inf, -np.inf, np.nan])
    x = np.append(np.arange(-1, 7.5, 0.5), np.nan)
    np.testing.assert_array_equal(gk.interp(x, knots, values), np.interp(x, knots, values))


@pytest.mark.parametrize("upper", [False, True])
def test_numpys_cholesky_reads_one_triangle(upper):
    matrix = np.array([[4.0, 0.5], [1, 3]])
    assert_same(np.linalg.cholesky(gk.tensor(matrix), upper=upper), np.linalg.cholesky(matrix, upper=upper))
