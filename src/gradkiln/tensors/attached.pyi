# Written by tools/write_stubs.py. Do not edit.
# mypy: disable-error-code="override"

from collections.abc import Collection
from gradkiln.functions.indexing import At
from gradkiln.functions.random import Generator
from gradkiln.functions.searching import Extremes
from gradkiln.tensors.tensor import Tensor
from typing import Any
from typing import Self
import builtins
import numpy as np

class Attached:
    @property
    def T(self) -> Tensor:
        'The tensor with its axes reversed.'
    def __abs__(self, /) -> Tensor:
        'The absolute value. Its slope at 0 is 0.'
    def __add__(self, other: Any, /) -> Tensor: ...
    def __and__(self, other: Any, /) -> Tensor: ...
    def __array_function__(self, function: Any, types: Collection[Any], arguments: Any, keywords: Any) -> Any:
        'A call goes to our function of that name if that can take it, and otherwise to NumPy with the values.'
    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...
    def __array_ufunc__(self, ufunc: np.ufunc, kind: str, /, *inputs: Any, **keywords: Any) -> Any:
        'A plain call goes to our function of that name, and any other to NumPy with the values.'
    def __contains__(self, value: Any, /) -> builtins.bool: ...
    def __divmod__(self, other: Any, /) -> tuple[Tensor, Tensor]: ...
    def __dlpack__(self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: builtins.bool | None = None) -> Any:
        'A DLPack capsule. It holds a copy, as not every library honours the read-only flag that `copy=False` sets.'
    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]: ...
    def __eq__(self, other: Any, /) -> Tensor: ...
    def __floordiv__(self, other: Any, /) -> Tensor: ...
    def __ge__(self, other: Any, /) -> Tensor: ...
    def __getitem__(self, index: Any) -> Tensor: ...
    def __gt__(self, other: Any, /) -> Tensor: ...
    def __iadd__(self, other: Any, /) -> Self: ...
    def __iand__(self, other: Any, /) -> Self: ...
    def __ifloordiv__(self, other: Any, /) -> Self: ...
    def __ilshift__(self, other: Any, /) -> Self: ...
    def __imatmul__(self, other: Any, /) -> Self: ...
    def __imod__(self, other: Any, /) -> Self: ...
    def __imul__(self, other: Any, /) -> Self: ...
    def __invert__(self, /) -> Tensor:
        '~x, for integers and bools.'
    def __ior__(self, other: Any, /) -> Self: ...
    def __ipow__(self, other: Any, /) -> Self: ...
    def __irshift__(self, other: Any, /) -> Self: ...
    def __isub__(self, other: Any, /) -> Self: ...
    def __itruediv__(self, other: Any, /) -> Self: ...
    def __ixor__(self, other: Any, /) -> Self: ...
    def __le__(self, other: Any, /) -> Tensor: ...
    def __lshift__(self, other: Any, /) -> Tensor: ...
    def __lt__(self, other: Any, /) -> Tensor: ...
    def __matmul__(self, other: Any, /) -> Tensor: ...
    def __mod__(self, other: Any, /) -> Tensor: ...
    def __mul__(self, other: Any, /) -> Tensor: ...
    def __ne__(self, other: Any, /) -> Tensor: ...
    def __neg__(self, /) -> Tensor:
        '-x.'
    def __or__(self, other: Any, /) -> Tensor: ...
    @property
    def __pandas_priority__(self) -> builtins.int:
        'pandas leaves an operator to an operand of higher priority. Its own would lose a derivative.'
    def __pos__(self, /) -> Tensor:
        '+x.'
    def __pow__(self, other: Any, /) -> Tensor: ...
    def __radd__(self, other: Any, /) -> Tensor: ...
    def __rand__(self, other: Any, /) -> Tensor: ...
    def __rdivmod__(self, other: Any, /) -> tuple[Tensor, Tensor]: ...
    def __repr__(self) -> str: ...
    def __rfloordiv__(self, other: Any, /) -> Tensor: ...
    def __rlshift__(self, other: Any, /) -> Tensor: ...
    def __rmatmul__(self, other: Any, /) -> Tensor: ...
    def __rmod__(self, other: Any, /) -> Tensor: ...
    def __rmul__(self, other: Any, /) -> Tensor: ...
    def __ror__(self, other: Any, /) -> Tensor: ...
    def __round__(self, /, decimals: builtins.int = 0) -> Tensor:
        'Round to `decimals` places, with halves going to the even digit.'
    def __rpow__(self, other: Any, /) -> Tensor: ...
    def __rrshift__(self, other: Any, /) -> Tensor: ...
    def __rshift__(self, other: Any, /) -> Tensor: ...
    def __rsub__(self, other: Any, /) -> Tensor: ...
    def __rtruediv__(self, other: Any, /) -> Tensor: ...
    def __rxor__(self, other: Any, /) -> Tensor: ...
    def __setitem__(self, index: Any, value: Any) -> None: ...
    def __sub__(self, other: Any, /) -> Tensor: ...
    def __truediv__(self, other: Any, /) -> Tensor: ...
    def __xor__(self, other: Any, /) -> Tensor: ...
    def abs(self, /) -> Tensor:
        'The absolute value. Its slope at 0 is 0.'
    def abs_(self, /) -> Self:
        '`abs`, in place.'
    def acos(self, /) -> Tensor:
        'The inverse cosine. Integers become the default float type.'
    def acosh(self, /) -> Tensor:
        'The inverse hyperbolic cosine. Integers become the default float type.'
    def add(self, other: Any, *, alpha: Any = None) -> Tensor:
        'self + alpha * other.'
    def add_(self, other: Any, *, alpha: Any = None) -> Self:
        '`add`, in place.'
    def addcdiv(self, first: Any, second: Any, /, *, value: Any = 1) -> Tensor:
        'self + value * first / second.'
    def addcdiv_(self, first: Any, second: Any, /, *, value: Any = 1) -> Self:
        '`addcdiv`, in place.'
    def addcmul(self, first: Any, second: Any, /, *, value: Any = 1) -> Tensor:
        'self + value * first * second.'
    def addcmul_(self, first: Any, second: Any, /, *, value: Any = 1) -> Self:
        '`addcmul`, in place.'
    def all(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'Whether no element is zero.'
    def allclose(self, b: Any, rtol: builtins.float = ..., atol: builtins.float = ..., equal_nan: builtins.bool = False) -> Tensor:
        'Whether `isclose` holds everywhere, as a tensor of rank 0 that `if` and `assert` accept.'
    def amax(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The largest element, or NaN if there is one. Ties share the derivative.'
    def amin(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The smallest element, or NaN if there is one. Ties share the derivative.'
    def angle(self, /, deg: builtins.bool = False) -> Tensor:
        'The angle of a complex number from the positive real axis, in radians or with `deg` in degrees.'
    def any(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'Whether some element is not zero.'
    def argmax(self, /, axis: builtins.int | None = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The position of the first largest element, or of the first NaN. Without `axis`, in flattened x.'
    def argmin(self, /, axis: builtins.int | None = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The position of the first smallest element, or of the first NaN. Without `axis`, in flattened x.'
    def argsort(self, /, axis: builtins.int | None = -1, *, descending: builtins.bool = False, stable: builtins.bool = True, dim: Any = ..., dims: Any = ...) -> Tensor:
        'The positions that would sort `x` along `axis`, or flattened if it is None. The sort is always stable.'
    def asin(self, /) -> Tensor:
        'The inverse sine. Integers become the default float type.'
    def asinh(self, /) -> Tensor:
        'The inverse hyperbolic sine. Integers become the default float type.'
    def astype(self, dtype: Any, /, *, copy: builtins.bool = True, device: Any = None) -> Tensor:
        'x converted to `dtype`. With `copy=False`, a tensor that has that type is returned itself.'
    @property
    def at(self) -> At:
        '`x.at[index].set(value)` and `.add(value)` give an updated copy.'
    def atan(self, /) -> Tensor:
        'The inverse tangent. Integers become the default float type.'
    def atan2(self, x2: Any, /) -> Tensor:
        'The angle of the point (x2, x1).'
    def atanh(self, /) -> Tensor:
        'The inverse hyperbolic tangent. Integers become the default float type.'
    def backward(self, gradient: Any = None, retain_graph: builtins.bool | None = None, create_graph: builtins.bool = False) -> None:
        "Add this tensor's derivative to `.grad` of every tensor behind it that requires one."
    def bernoulli_(self, p: Any = ..., *, generator: Any = None) -> Self:
        'Fill with 1 at probability `p`, and otherwise 0.'
    def bfloat16(self) -> Tensor:
        'The tensor as bfloat16.'
    def bmm(self, x2: Any, /) -> Tensor:
        'x1 @ x2. Leading axes broadcast, and a vector counts as a row on the left and a column on the right.'
    def bool(self) -> Tensor:
        'The tensor as bool.'
    def broadcast_to(self, /, shape: Any) -> Tensor:
        'x repeated along new leading axes and along those of size 1.'
    def byte(self) -> Tensor:
        'The tensor as uint8.'
    def ceil(self, /) -> Tensor:
        'The smallest whole number that is not below x.'
    def ceil_(self, /) -> Self:
        '`ceil`, in place.'
    def chunk(self, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        'At most `chunks` sections of one size, with a shorter last one, as in PyTorch.'
    def clamp(self, /, min: Any = None, max: Any = None) -> Tensor:
        'Limit x to [min, max]; either may be None. On a bound the derivative goes to x, as in PyTorch.'
    def clamp_(self, /, min: Any = None, max: Any = None) -> Self:
        '`clamp`, in place.'
    def clamp_max(self, max: Any) -> Tensor:
        '`clip` from above.'
    def clamp_max_(self, max: Any) -> Self:
        '`clamp_max`, in place.'
    def clamp_min(self, min: Any) -> Tensor:
        '`clip` from below.'
    def clamp_min_(self, min: Any) -> Self:
        '`clamp_min`, in place.'
    def clip(self, /, min: Any = None, max: Any = None) -> Tensor:
        'Limit x to [min, max]; either may be None. On a bound the derivative goes to x, as in PyTorch.'
    def clip_(self, /, min: Any = None, max: Any = None) -> Self:
        '`clip`, in place.'
    def clone(self, /) -> Tensor:
        'A tensor with the same value and derivative that can be written to on its own.'
    def conj(self, /) -> Tensor:
        'The complex conjugate. That of a real tensor is a view of it.'
    def contiguous(self) -> Tensor:
        'The tensor itself, or a copy if it is a view with gaps or in another order. No operation needs this.'
    def copy(self, /) -> Tensor:
        'A tensor with the same value and derivative that can be written to on its own.'
    def copy_(self, source: Any) -> Self:
        'Write `source`, broadcast and converted, into this tensor.'
    def cos(self, /) -> Tensor:
        'The cosine of x radians. Integers become the default float type.'
    def cos_(self, /) -> Self:
        '`cos`, in place.'
    def cosh(self, /) -> Tensor:
        'The hyperbolic cosine. Integers become the default float type.'
    def count_nonzero(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'How many elements are not zero.'
    def cpu(self) -> Tensor:
        'The tensor on the CPU.'
    def cuda(self) -> Tensor:
        'The tensor on the GPU.'
    def cumprod(self, /, axis: builtins.int | None = None, dtype: Any = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
        'Running products along `axis`, or of the flattened tensor.'
    def cumsum(self, /, axis: builtins.int | None = None, dtype: Any = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
        'Running sums along `axis`, or of the flattened tensor.'
    @property
    def data(self) -> Tensor:
        'The value with no derivative. Writing to it, as in `p.data -= step`, updates this tensor.'
    @data.setter
    def data(self, value: Tensor) -> None: ...
    def detach_(self) -> Self:
        'Cut this tensor off from its history.'
    @property
    def device(self) -> str: ...
    def diag(self, /, k: builtins.int = 0) -> Tensor:
        'Diagonal `k` of a matrix, or the matrix that has a vector on that diagonal.'
    def diagonal(self, /, offset: builtins.int = 0, axis1: builtins.int = 0, axis2: builtins.int = 1) -> Tensor:
        'A diagonal of two axes, which becomes the last axis.'
    def digamma(self, /) -> Tensor:
        'The derivative of `lgamma`.'
    def dim(self) -> builtins.int:
        'The number of axes.'
    def div(self, x2: Any, /) -> Tensor:
        'x1 / x2, always a float.'
    def div_(self, x2: Any, /) -> Self:
        '`div`, in place.'
    def dot(self, b: Any, /) -> Tensor:
        "NumPy's dot: sum products over the last axis of a and the second to last, or only, axis of b."
    def double(self) -> Tensor:
        'The tensor as float64.'
    def eq(self, x2: Any, /) -> Tensor:
        'x1 == x2.'
    def erf(self, /) -> Tensor:
        'The error function.'
    def exp(self, /) -> Tensor:
        'e to the power x. Integers become the default float type.'
    def exp_(self, /) -> Self:
        '`exp`, in place.'
    def expand(self, *sizes: Any) -> Tensor:
        '`broadcast_to`, where -1 keeps an axis as it is.'
    def expand_as(self, other: Tensor) -> Tensor:
        '`broadcast_to` the shape of `other`.'
    def expm1(self, /) -> Tensor:
        'exp(x) - 1, accurate near 0. Integers become the default float type.'
    def fill_(self, value: Any) -> Self:
        'Set every element to `value`.'
    def flatten(self, /, start_dim: builtins.int = 0, end_dim: builtins.int = -1) -> Tensor:
        "x with the axes from `start_dim` to `end_dim` merged into one. By default it is NumPy's copy of all."
    def flip(self, *axes: Any, **keywords: Any) -> Tensor:
        'A copy of `gk.flip`, with the axes given as a tuple or one by one.'
    def float(self) -> Tensor:
        'The tensor as float32.'
    def floor(self, /) -> Tensor:
        'The largest whole number that is not above x.'
    def floor_(self, /) -> Self:
        '`floor`, in place.'
    def floor_divide(self, x2: Any, /) -> Tensor:
        'x1 // x2. Integer division by 0 gives 0.'
    def fmod(self, x2: Any, /) -> Tensor:
        'The remainder of x1 / x2, with the sign of x1.'
    def gather(self, dim: builtins.int, index: Any) -> Tensor:
        "PyTorch's `take_along_axis`, in which `index` may be shorter than the tensor on other axes."
    def ge(self, x2: Any, /) -> Tensor:
        'x1 >= x2.'
    def gt(self, x2: Any, /) -> Tensor:
        'x1 > x2.'
    def half(self) -> Tensor:
        'The tensor as float16.'
    @property
    def imag(self) -> Tensor:
        'The imaginary part, as a view. That of a real tensor is new zeros.'
    def index_select(self, dim: builtins.int, index: Any) -> Tensor:
        'The slices along `dim` at a vector of positions.'
    def int(self) -> Tensor:
        'The tensor as int32.'
    @property
    def is_cuda(self) -> builtins.bool: ...
    def is_floating_point(self) -> builtins.bool: ...
    def isclose(self, b: Any, rtol: builtins.float = ..., atol: builtins.float = ..., equal_nan: builtins.bool = False) -> Tensor:
        'Whether abs(a - b) <= atol + rtol * abs(b). An infinity is close to itself alone.'
    def isfinite(self, /) -> Tensor:
        'Whether x is neither infinite nor NaN. Integers become the default float type.'
    def isinf(self, /) -> Tensor:
        'Whether x is infinite. Integers become the default float type.'
    def isnan(self, /) -> Tensor:
        'Whether x is NaN.'
    @property
    def itemsize(self) -> builtins.int: ...
    def le(self, x2: Any, /) -> Tensor:
        'x1 <= x2.'
    def lerp(self, end: Any, weight: Any) -> Tensor:
        'The point the fraction `weight` of the way to `end`.'
    def lerp_(self, end: Any, weight: Any) -> Self:
        '`lerp`, in place.'
    def lgamma(self, /) -> Tensor:
        'log|Γ(x)|, which is infinite at 0 and the negative integers.'
    def log(self, /) -> Tensor:
        'The natural logarithm. Integers become the default float type.'
    def log10(self, /) -> Tensor:
        'The logarithm to base 10. Integers become the default float type.'
    def log1p(self, /) -> Tensor:
        'log(1 + x), accurate near 0. Integers become the default float type.'
    def log2(self, /) -> Tensor:
        'The logarithm to base 2. Integers become the default float type.'
    def log_(self, /) -> Self:
        '`log`, in place.'
    def log_softmax(self, /, axis: builtins.int = -1, *, dim: Any = ..., dims: Any = ...) -> Tensor:
        'log(softmax(x)), without underflow.'
    def logical_and(self, x2: Any, /) -> Tensor:
        'Whether both are not zero.'
    def logical_not(self, /) -> Tensor:
        'Whether x is zero.'
    def logical_or(self, x2: Any, /) -> Tensor:
        'Whether either is not zero.'
    def logical_xor(self, x2: Any, /) -> Tensor:
        'Whether exactly one is not zero.'
    def logsumexp(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'log(sum(exp(x))), without overflow. Where every element is -inf it is -inf, with derivative 0.'
    def long(self) -> Tensor:
        'The tensor as int64.'
    def lt(self, x2: Any, /) -> Tensor:
        'x1 < x2.'
    @property
    def mT(self) -> Tensor:
        'The tensor with its last two axes exchanged.'
    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        'The tensor with `value` where the bool `mask` holds.'
    def masked_fill_(self, mask: Any, value: Any) -> Self:
        '`masked_fill`, in place.'
    def matmul(self, x2: Any, /) -> Tensor:
        'x1 @ x2. Leading axes broadcast, and a vector counts as a row on the left and a column on the right.'
    def max(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The largest element, or NaN if there is one. Ties share the derivative.'
    def maximum(self, x2: Any, /) -> Tensor:
        'The larger one, or NaN. A tie splits the derivative.'
    def mean(self, /, axis: Any = None, dtype: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The arithmetic mean. That of no elements is NaN.'
    def min(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The smallest element, or NaN if there is one. Ties share the derivative.'
    def minimum(self, x2: Any, /) -> Tensor:
        'The smaller one, or NaN. A tie splits the derivative.'
    def mm(self, x2: Any, /) -> Tensor:
        'x1 @ x2. Leading axes broadcast, and a vector counts as a row on the left and a column on the right.'
    def moveaxis(self, source: Any, destination: Any, /) -> Tensor:
        'x with the axes `source` at the positions `destination`, and the others in their order.'
    def movedim(self, source: Any, destination: Any, /) -> Tensor:
        'x with the axes `source` at the positions `destination`, and the others in their order.'
    def mul(self, x2: Any, /) -> Tensor:
        'x1 * x2.'
    def mul_(self, x2: Any, /) -> Self:
        '`mul`, in place.'
    def multinomial(self, num_samples: builtins.int, replacement: builtins.bool = False, *, generator: Generator | None = None) -> Tensor:
        "`num_samples` positions from each row of weights, which need not sum to 1. This is PyTorch's function."
    def mv(self, x2: Any, /) -> Tensor:
        'x1 @ x2. Leading axes broadcast, and a vector counts as a row on the left and a column on the right.'
    def nan_to_num(self, /, *, nan: Any = ..., posinf: Any = None, neginf: Any = None) -> Tensor:
        'Replace NaN and the infinities; the latter by the largest finite numbers unless told otherwise.'
    def nanmean(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The mean of the elements that are not NaN.'
    def nansum(self, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The sum of the elements that are not NaN.'
    def narrow(self, dim: builtins.int, start: builtins.int, length: builtins.int) -> Tensor:
        'A view of `length` slices along `dim`, from `start` on.'
    @property
    def nbytes(self) -> builtins.int: ...
    def ne(self, x2: Any, /) -> Tensor:
        'x1 != x2.'
    def neg(self, /) -> Tensor:
        '-x.'
    def neg_(self, /) -> Self:
        '`neg`, in place.'
    def nelement(self) -> builtins.int:
        'The number of elements.'
    def new_empty(self, *sizes: Any, dtype: Any = None, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
        "`gk.empty` with this tensor's type and device."
    def new_full(self, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
        "`gk.full` with this tensor's type and device."
    def new_ones(self, *sizes: Any, dtype: Any = None, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
        "`gk.ones` with this tensor's type and device."
    def new_tensor(self, data: Any, *, dtype: Any = None, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
        "`gk.tensor` with this tensor's type and device."
    def new_zeros(self, *sizes: Any, dtype: Any = None, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
        "`gk.zeros` with this tensor's type and device."
    def nonzero(self, /) -> tuple[Tensor, ...]:
        'For each axis, the positions of the elements that are not zero. It cannot be traced.'
    def norm(self, p: builtins.float | str = 'fro', dim: Any = None, keepdim: builtins.bool = False) -> Tensor:
        "PyTorch's p-norm of the elements along `dim`, or of all. For matrix norms see `gk.linalg.matrix_norm`."
    def normal_(self, mean: Any = ..., std: Any = ..., *, generator: Any = None) -> Self:
        'Fill with numbers drawn from a normal distribution.'
    def numel(self) -> builtins.int:
        'The number of elements.'
    def outer(self, b: Any, /) -> Tensor:
        'The matrix of all products of an element of a with one of b.'
    def permute(self, *axes: Any) -> Tensor:
        'The tensor with its axes in the given order.'
    def pow(self, x2: Any, /) -> Tensor:
        'x1 ** x2. An exponent that is a small whole Python number, or 0.5, costs only products or a square root.'
    def pow_(self, x2: Any, /) -> Self:
        '`pow`, in place.'
    def prod(self, /, axis: Any = None, dtype: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The product. Its derivatives are exact where x has zeros.'
    def ravel(self, /) -> Tensor:
        'x as a vector.'
    @property
    def real(self) -> Tensor:
        'The real part, as a view.'
    def reciprocal(self, /) -> Tensor:
        '1 / x. Integers become the default float type.'
    def reciprocal_(self, /) -> Self:
        '`reciprocal`, in place.'
    def relu(self, /) -> Tensor:
        'max(x, 0). Its slope at 0 is 0.'
    def relu_(self, /) -> Self:
        '`relu`, in place.'
    def remainder(self, x2: Any, /) -> Tensor:
        'x1 % x2, with the sign of x2.'
    def repeat(self, repeats: Any, *surplus: Any, axis: builtins.int | None = None) -> Tensor:
        "NumPy's repeat: each element, or each slice along `axis`, `repeats` times in a row."
    def repeat_interleave(self, repeats: Any, /, axis: builtins.int | None = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
        'Each element, or each slice along `axis`, `repeats` times in a row: one count, or a count for each.'
    def reshape(self, *sizes: Any, shape: Any = None) -> Tensor:
        'The same elements in a new shape, given as a tuple or size by size. One size may be -1.'
    def reshape_as(self, other: Tensor) -> Tensor:
        '`reshape` to the shape of `other`.'
    def roll(self, /, shift: Any = ..., axis: Any = None, *, dim: Any = ..., dims: Any = ..., shifts: Any = ...) -> Tensor:
        'x moved `shift` places along `axis`, with what falls off one end coming in at the other.'
    def round(self, /, decimals: builtins.int = 0) -> Tensor:
        'Round to `decimals` places, with halves going to the even digit.'
    def round_(self, /, decimals: builtins.int = 0) -> Self:
        '`round`, in place.'
    def rsqrt(self, /) -> Tensor:
        '1 / sqrt(x). Integers become the default float type.'
    def rsqrt_(self, /) -> Self:
        '`rsqrt`, in place.'
    def scatter(self, dim: builtins.int, index: Any, src: Any = None, *, value: Any = None) -> Tensor:
        'The tensor with `src`, or the number `value`, at the places that `gather` would read.'
    def scatter_(self, dim: builtins.int, index: Any, src: Any = None, *, value: Any = None) -> Self:
        '`scatter`, in place.'
    def scatter_add(self, dim: builtins.int, index: Any, src: Any) -> Tensor:
        'The tensor with `src` added at the places that `gather` would read. Repeated places all count.'
    def scatter_add_(self, dim: builtins.int, index: Any, src: Any) -> Self:
        '`scatter_add`, in place.'
    def short(self) -> Tensor:
        'The tensor as int16.'
    def sigmoid(self, /) -> Tensor:
        '1 / (1 + exp(-x)), without overflow. Integers become the default float type.'
    def sigmoid_(self, /) -> Self:
        '`sigmoid`, in place.'
    def sign(self, /) -> Tensor:
        '-1, 0 or 1, and NaN for NaN. For a complex number it is x / abs(x).'
    def sign_(self, /) -> Self:
        '`sign`, in place.'
    def sin(self, /) -> Tensor:
        'The sine of x radians. Integers become the default float type.'
    def sin_(self, /) -> Self:
        '`sin`, in place.'
    def sinh(self, /) -> Tensor:
        'The hyperbolic sine. Integers become the default float type.'
    @property
    def size(self) -> builtins.int:
        'The number of elements.'
    def softmax(self, /, axis: builtins.int = -1, *, dim: Any = ..., dims: Any = ...) -> Tensor:
        'exp(x), scaled to sum to 1 along `axis`, without overflow.'
    def sqrt(self, /) -> Tensor:
        'The square root. Integers become the default float type.'
    def sqrt_(self, /) -> Self:
        '`sqrt`, in place.'
    def square(self, /) -> Tensor:
        'x * x.'
    def square_(self, /) -> Self:
        '`square`, in place.'
    def squeeze(self, /, axis: Any = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
        'x without the given axes, which must have size 1, or else without all axes of size 1.'
    def std(self, /, axis: Any = None, dtype: Any = None, *, correction: builtins.float = ..., keepdims: builtins.bool = False, ddof: builtins.float = 0, dim: Any = ..., dims: Any = ..., keepdim: Any = ..., unbiased: Any = ...) -> Tensor:
        "The standard deviation, dividing by the number of elements less `correction` (NumPy's `ddof`)."
    def sub(self, other: Any, *, alpha: Any = None) -> Tensor:
        'self - alpha * other.'
    def sub_(self, other: Any, *, alpha: Any = None) -> Self:
        '`sub`, in place.'
    def sum(self, /, axis: Any = None, dtype: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
        'The sum, blocked so that long ones stay accurate. Integers and bools are summed in 64 bits.'
    def swapaxes(self, /, axis1: builtins.int, axis2: builtins.int) -> Tensor:
        'x with two axes exchanged.'
    def t(self) -> Tensor:
        'The transpose of a matrix.'
    def take(self, indices: Any, /, axis: builtins.int | None = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
        'The slices of x at `indices` along `axis`, or the elements of flattened x.'
    def tan(self, /) -> Tensor:
        'The tangent of x radians. Integers become the default float type.'
    def tanh(self, /) -> Tensor:
        'The hyperbolic tangent. Integers become the default float type.'
    def tanh_(self, /) -> Self:
        '`tanh`, in place.'
    def tile(self, *repetitions: Any) -> Tensor:
        '`gk.tile`, with the counts given as a tuple or one by one.'
    def to(self, *targets: Any, dtype: Any = None, device: Any = None) -> Tensor:
        'The tensor in another type or on another device ("cpu" or "cuda"), or like another tensor.'
    def to_device(self, device: Any, /, *, stream: Any = None) -> Tensor:
        'The tensor on "cpu" or "cuda".'
    def topk(self, /, k: builtins.int, axis: builtins.int = -1, largest: builtins.bool = True, sorted: builtins.bool = True, *, dim: Any = ..., dims: Any = ...) -> Extremes:
        'The `k` largest or smallest values along `axis`, and their positions. They are in order, whatever `sorted` is.'
    def trace(self, /, offset: builtins.int = 0, axis1: builtins.int = 0, axis2: builtins.int = 1, dtype: Any = None) -> Tensor:
        'The sum along a diagonal of two axes.'
    def transpose(self, *axes: Any) -> Tensor:
        'The tensor with all its axes in the given order, or else reversed, as in NumPy.'
    def tril(self, /, k: builtins.int = 0, *, diagonal: Any = ...) -> Tensor:
        'x with zeros above diagonal `k` of its last two axes.'
    def tril_(self, /, k: builtins.int = 0, *, diagonal: Any = ...) -> Self:
        '`tril`, in place.'
    def triu(self, /, k: builtins.int = 0, *, diagonal: Any = ...) -> Tensor:
        'x with zeros below diagonal `k` of its last two axes.'
    def triu_(self, /, k: builtins.int = 0, *, diagonal: Any = ...) -> Self:
        '`triu`, in place.'
    def trunc(self, /) -> Tensor:
        'x rounded towards zero.'
    def type_as(self, other: Tensor) -> Tensor:
        'The tensor in the type of `other`.'
    def unbind(self, /, axis: builtins.int = 0, *, dim: Any = ..., dims: Any = ...) -> tuple[Tensor, ...]:
        'The slices of x along an axis.'
    def unflatten(self, /, dim: builtins.int, sizes: Any) -> Tensor:
        'x with axis `dim` split into `sizes`, of which one may be -1.'
    def uniform_(self, a: Any = ..., b: Any = ..., /, *, generator: Any = None) -> Self:
        'Fill with numbers drawn uniformly from [a, b).'
    def unsqueeze(self, /, axis: Any = 0, *, dim: Any = ..., dims: Any = ...) -> Tensor:
        'x with a new axis of size 1 at each of the positions `axis` of the result.'
    def var(self, /, axis: Any = None, dtype: Any = None, *, correction: builtins.float = ..., keepdims: builtins.bool = False, ddof: builtins.float = 0, dim: Any = ..., dims: Any = ..., keepdim: Any = ..., unbiased: Any = ...) -> Tensor:
        "The variance, dividing by the number of elements less `correction` (NumPy's `ddof`)."
    def view(self, *sizes: Any) -> Tensor:
        '`reshape`, which here is never a copy.'
    def view_as(self, other: Tensor) -> Tensor:
        '`reshape` to the shape of `other`.'
    def where(self, condition: Any, other: Any) -> Tensor:
        'This tensor where `condition` holds, and `other` elsewhere.'
    def zero_(self) -> Self:
        'Set every element to zero.'
