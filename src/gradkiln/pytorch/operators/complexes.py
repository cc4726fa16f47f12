"""Complex numbers and Fourier transforms."""

from __future__ import annotations

from typing import Any

from gradkiln.core.dim import plain
from gradkiln.functions import fourier
from gradkiln.functions import namespace as gk
from gradkiln.primitives.complexes.parts import conjugate, join
from gradkiln.pytorch.operators.table import FOR_COMPLEX, rule
from gradkiln.tensors.tensor import Tensor, read, wrap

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
