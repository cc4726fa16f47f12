"""Complex numbers and Fourier transforms."""

from __future__ import annotations

from typing import Any

from gradkiln.core.dim import plain
from gradkiln.core.dtypes import int64
from gradkiln.functions import fourier
from gradkiln.functions import namespace as gk
from gradkiln.functions.linalg.systems import solve_triangular
from gradkiln.primitives.complexes.parts import conjugate, join
from gradkiln.primitives.linalg.pivoted import order_of
from gradkiln.pytorch.operators.table import FOR_COMPLEX, in_range, is_empty, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.control_flow import scan

FOR_COMPLEX.update(
    # New tensors and copies.
    ["empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "full_like", "empty_strided", "eye"],
    ["new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided", "empty_permuted", "scalar_tensor"],
    ["_efficientzerotensor", "_new_zeros_with_same_feature_meta", "fill", "zero", "linspace", "logspace"],
    ["_local_scalar_dense"],
    ["clone", "copy", "_to_copy", "lift_fresh_copy", "rand", "rand_like", "randn", "randn_like", "uniform", "normal"],
    # What moves elements.
    ["cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "constant_pad_nd", "unfold_backward"],
    [f"{view}_{use}" for view in ("slice", "select", "diagonal") for use in ("scatter", "backward")],
    [
        f"{mode}_pad{rank}d{use}"
        for mode in ("reflection", "replication")
        for rank in "123"
        for use in ("", "_backward")
    ],
    ["index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put", "index_select", "index_add"],
    ["index_copy", "index_fill", "gather", "scatter", "scatter_add", "take", "put", "where", "masked_fill"],
    ["masked_select", "masked_scatter", "masked_scatter_backward", "nonzero", "nonzero_static"],
    ["_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"],
    ["im2col", "col2im", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"],
    # Elementwise.
    ["complex", "polar", "_conj_physical", "conj_physical", "abs", "angle", "sgn", "neg", "reciprocal"],
    ["add", "sub", "rsub", "mul", "div", "pow", "addcmul", "addcdiv", "lerp", "sqrt", "rsqrt", "sigmoid", "sinc"],
    ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh_backward", "sigmoid_backward"],
    [f"{inverse}{name}{kind}" for inverse in ("", "a") for name in ("sin", "cos", "tan") for kind in ("", "h")],
    ["eq", "ne", "equal", "allclose", "isnan", "isinf", "logical_and", "logical_or", "logical_xor", "logical_not"],
    ["nan_to_num", "_assert_async", "_assert_tensor_metadata"],
    # Reductions and products.
    ["sum", "nansum", "mean", "prod", "cumsum", "cumprod", "trace", "all", "any", "count_nonzero"],
    ["var", "std", "var_mean", "std_mean", "linalg_vector_norm", "norm"],
    ["mm", "bmm", "mv", "dot", "vdot", "addmm", "baddbmm", "addmv", "addbmm", "linalg_cross"],
    ["linalg_solve_triangular", "linalg_matrix_exp", "linalg_cholesky_ex", "cholesky", "linalg_inv_ex"],
    ["linalg_lu_factor_ex", "linalg_lu", "lu_unpack", "linalg_lu_solve", "_linalg_det", "_linalg_slogdet"],
    ["linalg_pinv"],
    ["_linalg_solve_ex", "_linalg_eigh", "_linalg_svd", "linalg_qr", "_fft_c2c", "_fft_r2c", "_fft_c2r"],
)

_FORWARD, _INVERSE = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")
"""NumPy's `norm` for each of PyTorch's: dividing by nothing, by the root of the length, and by the length."""

rule("complex")(lambda x, y: wrap(join(*map(read, gk.broadcast_arrays(x, y)))))
rule("polar")(lambda size, angle: wrap(join(read(size * gk.cos(angle)), read(size * gk.sin(angle)))))
rule("_conj_physical", "conj_physical")(lambda x: wrap(conjugate(read(x))))


@rule("_fft_c2c")
def _transform(x: Tensor, dims: list[int], normalization: int, is_forward: bool) -> Tensor:
    if is_forward:
        return fourier.fftn(x, axes=dims, norm=_FORWARD[normalization])
    return fourier.ifftn(x, axes=dims, norm=_INVERSE[normalization])


@rule("_fft_r2c")
def _of_real(x: Tensor, dims: list[int], normalization: int, is_one_sided: bool) -> Tensor:
    return (fourier.rfftn if is_one_sided else fourier.fftn)(x, axes=dims, norm=_FORWARD[normalization])


@rule("_fft_c2r")
def _to_real(x: Tensor, dims: list[int], normalization: int, length: Any) -> Tensor:
    lengths = [*[x.shape[dim] for dim in dims[:-1]], plain(length)]
    return fourier.irfftn(x, lengths, dims, _INVERSE[normalization])


# LU factors, with LAPACK's pivots. Determinants and the derivative of `solve` need them.


def _eliminate(a: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
    """Clear one column below the diagonal, and keep the factors there."""
    rows, column = gk.arange(a.shape[-1]), gk.take(a, at, axis=-1)
    largest = gk.argmax(gk.where(rows >= at, abs(column.real) + abs(column.imag), -1), axis=-1)
    order = gk.where(rows == at, largest[..., None], gk.where(rows == largest[..., None], at, rows))
    a = gk.take_along_axis(a, order[..., None], axis=-2)
    row = gk.take(a, at, axis=-2)
    pivot = gk.take(row, at, axis=-1)[..., None]
    factors = (gk.take(a, at, axis=-1) / gk.where(pivot == 0, 1, pivot))[..., None]
    below = gk.where(rows == at, factors, a - factors * row[..., None, :])
    return gk.where((rows[:, None] > at) & (rows >= at), below, a), largest


def lu_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """As `gk.linalg.lu_factor`."""
    if is_empty(a):
        return a, gk.zeros(a.shape[:-1], dtype=int64)
    lu, pivots = scan(_eliminate, a, gk.arange(a.shape[-1]))
    return lu, gk.moveaxis(pivots, 0, -1)


def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, adjoint: bool) -> Tensor:
    """The solution of a x = b, or of aᴴ x = b."""
    batch = gk.broadcast_shapes(lu.shape[:-2], b.shape[:-2])
    order = wrap(order_of(in_range(typed(pivots, int64), lu.shape[-1])))
    order, b = gk.broadcast_to(order, batch + order.shape[-1:]), gk.broadcast_to(b, batch + b.shape[-2:])
    if not adjoint:
        b = gk.take_along_axis(b, order[..., None], axis=-2)
        return solve_triangular(lu, solve_triangular(lu, b, lower=True, unit_diagonal=True), lower=False)
    lu = gk.conj(lu.mT)
    x = solve_triangular(lu, solve_triangular(lu, b, lower=True), lower=False, unit_diagonal=True)
    return gk.take_along_axis(x, gk.argsort(order, axis=-1)[..., None], axis=-2)
