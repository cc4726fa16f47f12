# Written by tools/write_stubs.py. Do not edit.
# mypy: disable-error-code="override"

from gradkiln import data as data
from gradkiln import debug as debug
from gradkiln import distributed as distributed
from gradkiln import distributions as distributions
from gradkiln import fft as fft
from gradkiln import graph as graph
from gradkiln import integrate as integrate
from gradkiln import kann as kann
from gradkiln import linalg as linalg
from gradkiln import mcmc as mcmc
from gradkiln import nn as nn
from gradkiln import onnx as onnx
from gradkiln import optim as optim
from gradkiln import random as random
from gradkiln import special as special
from gradkiln import tflite as tflite
from gradkiln.backends.c.runtime import get_num_threads
from gradkiln.backends.c.runtime import set_num_threads
from gradkiln.export.api import export_c
from gradkiln.formats.checkpoints import load
from gradkiln.formats.checkpoints import save
from gradkiln.formats.graph_file.file import load_graph
from gradkiln.formats.graph_file.file import save_graph
from gradkiln.functions.creation import arange
from gradkiln.functions.creation import eye
from gradkiln.functions.creation import fromfunction
from gradkiln.functions.creation import full
from gradkiln.functions.creation import full_like
from gradkiln.functions.creation import identity
from gradkiln.functions.creation import meshgrid
from gradkiln.functions.cumulative import cumulative_prod
from gradkiln.functions.cumulative import cumulative_sum
from gradkiln.functions.dtypes import can_cast
from gradkiln.functions.dtypes import finfo
from gradkiln.functions.dtypes import get_default_dtype
from gradkiln.functions.dtypes import iinfo
from gradkiln.functions.dtypes import is_tensor
from gradkiln.functions.dtypes import isdtype
from gradkiln.functions.dtypes import namespace_info as __array_namespace_info__
from gradkiln.functions.dtypes import ndim
from gradkiln.functions.dtypes import result_type
from gradkiln.functions.dtypes import set_default_dtype
from gradkiln.functions.dtypes import shape
from gradkiln.functions.dtypes import size
from gradkiln.functions.einsum import einsum
from gradkiln.functions.elementwise import angle
from gradkiln.functions.elementwise import conj
from gradkiln.functions.elementwise import conj as conjugate
from gradkiln.functions.elementwise import imag
from gradkiln.functions.elementwise import isclose
from gradkiln.functions.elementwise import nan_to_num
from gradkiln.functions.elementwise import nextafter
from gradkiln.functions.elementwise import pow
from gradkiln.functions.elementwise import pow as power
from gradkiln.functions.elementwise import real
from gradkiln.functions.everyday.arranging import atleast_3d
from gradkiln.functions.everyday.arranging import block
from gradkiln.functions.everyday.arranging import delete
from gradkiln.functions.everyday.arranging import diagflat
from gradkiln.functions.everyday.arranging import dstack
from gradkiln.functions.everyday.arranging import fliplr
from gradkiln.functions.everyday.arranging import flipud
from gradkiln.functions.everyday.arranging import geomspace
from gradkiln.functions.everyday.arranging import heaviside
from gradkiln.functions.everyday.arranging import hsplit
from gradkiln.functions.everyday.arranging import insert
from gradkiln.functions.everyday.arranging import rot90
from gradkiln.functions.everyday.arranging import select
from gradkiln.functions.everyday.arranging import tri
from gradkiln.functions.everyday.arranging import vsplit
from gradkiln.functions.everyday.positions import diag_indices
from gradkiln.functions.everyday.positions import digitize
from gradkiln.functions.everyday.positions import flatnonzero
from gradkiln.functions.everyday.positions import indices
from gradkiln.functions.everyday.positions import isin
from gradkiln.functions.everyday.positions import ix_
from gradkiln.functions.everyday.positions import ravel_multi_index
from gradkiln.functions.everyday.positions import tril_indices
from gradkiln.functions.everyday.positions import triu_indices
from gradkiln.functions.everyday.positions import unravel_index
from gradkiln.functions.everyday.signals import blackman
from gradkiln.functions.everyday.signals import correlate
from gradkiln.functions.everyday.signals import gradient
from gradkiln.functions.everyday.signals import hamming
from gradkiln.functions.everyday.signals import hanning
from gradkiln.functions.everyday.signals import polyder
from gradkiln.functions.everyday.signals import polyfit
from gradkiln.functions.everyday.signals import polyint
from gradkiln.functions.everyday.signals import unwrap
from gradkiln.functions.everyday.statistics import bincount
from gradkiln.functions.everyday.statistics import corrcoef
from gradkiln.functions.everyday.statistics import histogram
from gradkiln.functions.everyday.statistics import nanmax
from gradkiln.functions.everyday.statistics import nanmin
from gradkiln.functions.everyday.statistics import nanpercentile
from gradkiln.functions.everyday.statistics import nanstd
from gradkiln.functions.everyday.statistics import nanvar
from gradkiln.functions.everyday.statistics import percentile
from gradkiln.functions.interchange import array
from gradkiln.functions.interchange import asarray
from gradkiln.functions.interchange import asarray as as_tensor
from gradkiln.functions.interchange import asarray as from_numpy
from gradkiln.functions.interchange import astype
from gradkiln.functions.interchange import copy
from gradkiln.functions.interchange import from_dlpack
from gradkiln.functions.interchange import tensor
from gradkiln.functions.joining import append
from gradkiln.functions.joining import array_split
from gradkiln.functions.joining import column_stack
from gradkiln.functions.joining import diag
from gradkiln.functions.joining import hstack
from gradkiln.functions.joining import tile
from gradkiln.functions.joining import vstack
from gradkiln.functions.manipulation import atleast_1d
from gradkiln.functions.manipulation import atleast_2d
from gradkiln.functions.manipulation import broadcast_arrays
from gradkiln.functions.manipulation import broadcast_shapes
from gradkiln.functions.manipulation import broadcast_to
from gradkiln.functions.manipulation import diagonal
from gradkiln.functions.manipulation import flatten
from gradkiln.functions.manipulation import matrix_transpose
from gradkiln.functions.manipulation import moveaxis
from gradkiln.functions.manipulation import permute_dims
from gradkiln.functions.manipulation import permute_dims as permute
from gradkiln.functions.manipulation import ravel
from gradkiln.functions.manipulation import reshape
from gradkiln.functions.manipulation import swapaxes
from gradkiln.functions.manipulation import transpose
from gradkiln.functions.numerics import convolve
from gradkiln.functions.numerics import cov
from gradkiln.functions.numerics import interp
from gradkiln.functions.numerics import polyval
from gradkiln.functions.numerics import ptp
from gradkiln.functions.numerics import vander
from gradkiln.functions.padding import pad
from gradkiln.functions.products import dot
from gradkiln.functions.products import inner
from gradkiln.functions.products import kron
from gradkiln.functions.products import matmul
from gradkiln.functions.products import outer
from gradkiln.functions.products import tensordot
from gradkiln.functions.products import trace
from gradkiln.functions.products import vdot
from gradkiln.functions.random import multinomial
from gradkiln.functions.reductions import allclose
from gradkiln.functions.reductions import array_equal
from gradkiln.functions.reductions import average
from gradkiln.functions.searching import Extremes
from gradkiln.functions.searching import argwhere
from gradkiln.functions.searching import nonzero
from gradkiln.functions.searching import where
from gradkiln.functions.sorting import searchsorted
from gradkiln.functions.sorting import unique_all
from gradkiln.functions.sorting import unique_counts
from gradkiln.functions.sorting import unique_inverse
from gradkiln.functions.sorting import unique_values
from gradkiln.functions.special import digamma
from gradkiln.functions.special import erf
from gradkiln.functions.special import lgamma
from gradkiln.quantization.api import quantize
from gradkiln.solvers.failures import rejecting_failures
from gradkiln.solvers.implicit.fixed_points import fixed_point
from gradkiln.solvers.implicit.roots import root
from gradkiln.solvers.least_squares import least_squares
from gradkiln.solvers.minimize import maximize
from gradkiln.solvers.minimize import minimize
from gradkiln.staging.function import Compiled
from gradkiln.staging.function import jit
from gradkiln.tensors.autograd import enable_grad
from gradkiln.tensors.autograd import is_grad_enabled
from gradkiln.tensors.autograd import no_grad
from gradkiln.tensors.tensor import Tensor
from gradkiln.training.fit import fit
from gradkiln.training.history import Callback
from gradkiln.training.history import History
from gradkiln.transforms.checks.gradients import check_grads
from gradkiln.transforms.control_flow import checkpoint
from gradkiln.transforms.control_flow import cond
from gradkiln.transforms.control_flow import fori_loop
from gradkiln.transforms.control_flow import scan
from gradkiln.transforms.control_flow import switch
from gradkiln.transforms.control_flow import while_loop
from gradkiln.transforms.custom.derivatives import custom_jvp
from gradkiln.transforms.custom.derivatives import custom_vjp
from gradkiln.transforms.custom.elementwise import define_elementwise
from gradkiln.transforms.custom.implicit import custom_linear_solve
from gradkiln.transforms.custom.implicit import custom_root
from gradkiln.transforms.differentiation import grad
from gradkiln.transforms.differentiation import hessian
from gradkiln.transforms.differentiation import hvp
from gradkiln.transforms.differentiation import jacfwd
from gradkiln.transforms.differentiation import jacobian
from gradkiln.transforms.differentiation import jacrev
from gradkiln.transforms.differentiation import jvp
from gradkiln.transforms.differentiation import linearize
from gradkiln.transforms.differentiation import stop_gradient
from gradkiln.transforms.differentiation import value_and_grad
from gradkiln.transforms.differentiation import vjp
from gradkiln.transforms.host import ShapeDtypeStruct
from gradkiln.transforms.host import io_callback
from gradkiln.transforms.host import pure_callback
from gradkiln.transforms.raveling import ravel_pytree
from gradkiln.transforms.vectorizing import vmap
from typing import Any
import builtins
import numpy as np

__all__ = [
    'Callback',
    'Compiled',
    'History',
    'ShapeDtypeStruct',
    'Tensor',
    '__array_api_version__',
    '__array_namespace_info__',
    'abs',
    'absolute',
    'acos',
    'acosh',
    'add',
    'all',
    'allclose',
    'amax',
    'amin',
    'angle',
    'any',
    'append',
    'arange',
    'arccos',
    'arccosh',
    'arcsin',
    'arcsinh',
    'arctan',
    'arctan2',
    'arctanh',
    'argmax',
    'argmin',
    'argsort',
    'argwhere',
    'around',
    'array',
    'array_equal',
    'array_split',
    'as_tensor',
    'asarray',
    'asin',
    'asinh',
    'astype',
    'atan',
    'atan2',
    'atanh',
    'atleast_1d',
    'atleast_2d',
    'atleast_3d',
    'average',
    'bincount',
    'bitwise_and',
    'bitwise_invert',
    'bitwise_left_shift',
    'bitwise_or',
    'bitwise_right_shift',
    'bitwise_xor',
    'blackman',
    'block',
    'bool',
    'bool_',
    'broadcast_arrays',
    'broadcast_shapes',
    'broadcast_to',
    'can_cast',
    'cat',
    'cbrt',
    'ceil',
    'check_grads',
    'checkpoint',
    'clamp',
    'clip',
    'column_stack',
    'complex128',
    'complex64',
    'concat',
    'concatenate',
    'cond',
    'conj',
    'conjugate',
    'convolve',
    'copy',
    'copysign',
    'corrcoef',
    'correlate',
    'cos',
    'cosh',
    'count_nonzero',
    'cov',
    'cross',
    'cumprod',
    'cumsum',
    'cumulative_prod',
    'cumulative_sum',
    'custom_jvp',
    'custom_linear_solve',
    'custom_root',
    'custom_vjp',
    'data',
    'debug',
    'define_elementwise',
    'deg2rad',
    'degrees',
    'delete',
    'diag',
    'diag_indices',
    'diagflat',
    'diagonal',
    'diff',
    'digamma',
    'digitize',
    'distributed',
    'distributions',
    'divide',
    'dot',
    'dstack',
    'e',
    'einsum',
    'empty',
    'empty_like',
    'enable_grad',
    'equal',
    'erf',
    'euler_gamma',
    'exp',
    'exp2',
    'expand_dims',
    'expm1',
    'export_c',
    'eye',
    'fft',
    'finfo',
    'fit',
    'fix',
    'fixed_point',
    'flatnonzero',
    'flatten',
    'flip',
    'fliplr',
    'flipud',
    'float16',
    'float32',
    'float64',
    'floor',
    'floor_divide',
    'fmax',
    'fmin',
    'fmod',
    'fori_loop',
    'from_dlpack',
    'from_numpy',
    'fromfunction',
    'full',
    'full_like',
    'geomspace',
    'get_default_dtype',
    'get_num_threads',
    'grad',
    'gradient',
    'graph',
    'greater',
    'greater_equal',
    'hamming',
    'hanning',
    'heaviside',
    'hessian',
    'histogram',
    'hsplit',
    'hstack',
    'hvp',
    'hypot',
    'identity',
    'iinfo',
    'imag',
    'indices',
    'inf',
    'inner',
    'insert',
    'int16',
    'int32',
    'int64',
    'int8',
    'integrate',
    'interp',
    'invert',
    'io_callback',
    'is_grad_enabled',
    'is_tensor',
    'isclose',
    'isdtype',
    'isfinite',
    'isin',
    'isinf',
    'isnan',
    'isneginf',
    'isposinf',
    'ix_',
    'jacfwd',
    'jacobian',
    'jacrev',
    'jit',
    'jvp',
    'kann',
    'kron',
    'least_squares',
    'left_shift',
    'less',
    'less_equal',
    'lgamma',
    'linalg',
    'linearize',
    'linspace',
    'load',
    'load_graph',
    'log',
    'log10',
    'log1p',
    'log2',
    'log_softmax',
    'logaddexp',
    'logical_and',
    'logical_not',
    'logical_or',
    'logical_xor',
    'logspace',
    'logsumexp',
    'matmul',
    'matrix_transpose',
    'max',
    'max_with_index',
    'maximize',
    'maximum',
    'mcmc',
    'mean',
    'median',
    'meshgrid',
    'min',
    'min_with_index',
    'minimize',
    'minimum',
    'mod',
    'moveaxis',
    'multinomial',
    'multiply',
    'nan',
    'nan_to_num',
    'nanmax',
    'nanmean',
    'nanmedian',
    'nanmin',
    'nanpercentile',
    'nanquantile',
    'nanstd',
    'nansum',
    'nanvar',
    'ndim',
    'negative',
    'newaxis',
    'nextafter',
    'nn',
    'no_grad',
    'nonzero',
    'not_equal',
    'ones',
    'ones_like',
    'optim',
    'outer',
    'pad',
    'percentile',
    'permute',
    'permute_dims',
    'pi',
    'polyder',
    'polyfit',
    'polyint',
    'polyval',
    'positive',
    'pow',
    'power',
    'prod',
    'ptp',
    'pure_callback',
    'quantile',
    'quantize',
    'rad2deg',
    'radians',
    'random',
    'ravel',
    'ravel_multi_index',
    'ravel_pytree',
    'real',
    'reciprocal',
    'rejecting_failures',
    'relu',
    'remainder',
    'repeat',
    'reshape',
    'result_type',
    'right_shift',
    'rint',
    'roll',
    'root',
    'rot90',
    'round',
    'rsqrt',
    'save',
    'save_graph',
    'scan',
    'searchsorted',
    'select',
    'set_default_dtype',
    'set_num_threads',
    'shape',
    'sigmoid',
    'sign',
    'signbit',
    'sin',
    'sinc',
    'sinh',
    'size',
    'softmax',
    'softplus',
    'sort',
    'special',
    'split',
    'sqrt',
    'square',
    'squeeze',
    'stack',
    'std',
    'stop_gradient',
    'subtract',
    'sum',
    'swapaxes',
    'switch',
    'take',
    'take_along_axis',
    'tan',
    'tanh',
    'tensor',
    'tensordot',
    'tile',
    'topk',
    'trace',
    'transpose',
    'trapezoid',
    'tri',
    'tril',
    'tril_indices',
    'triu',
    'triu_indices',
    'true_divide',
    'trunc',
    'uint16',
    'uint32',
    'uint64',
    'uint8',
    'unique_all',
    'unique_counts',
    'unique_inverse',
    'unique_values',
    'unravel_index',
    'unsqueeze',
    'unstack',
    'unwrap',
    'value_and_grad',
    'vander',
    'var',
    'vdot',
    'vecdot',
    'vjp',
    'vmap',
    'vsplit',
    'vstack',
    'where',
    'while_loop',
    'zeros',
    'zeros_like',
]
__version__: str
__array_api_version__: str
def abs(x: Any, /) -> Tensor:
    'The absolute value. Its slope at 0 is 0.'
def absolute(x: Any, /) -> Tensor:
    'The absolute value. Its slope at 0 is 0.'
def acos(x: Any, /) -> Tensor:
    'The inverse cosine. Integers become the default float type.'
def acosh(x: Any, /) -> Tensor:
    'The inverse hyperbolic cosine. Integers become the default float type.'
def add(x1: Any, x2: Any, /) -> Tensor:
    'x1 + x2.'
def all(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'Whether no element is zero.'
def amax(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The largest element, or NaN if there is one. Ties share the derivative.'
def amin(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The smallest element, or NaN if there is one. Ties share the derivative.'
def any(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'Whether some element is not zero.'
def arccos(x: Any, /) -> Tensor:
    'The inverse cosine. Integers become the default float type.'
def arccosh(x: Any, /) -> Tensor:
    'The inverse hyperbolic cosine. Integers become the default float type.'
def arcsin(x: Any, /) -> Tensor:
    'The inverse sine. Integers become the default float type.'
def arcsinh(x: Any, /) -> Tensor:
    'The inverse hyperbolic sine. Integers become the default float type.'
def arctan(x: Any, /) -> Tensor:
    'The inverse tangent. Integers become the default float type.'
def arctan2(x1: Any, x2: Any, /) -> Tensor:
    'The angle of the point (x2, x1).'
def arctanh(x: Any, /) -> Tensor:
    'The inverse hyperbolic tangent. Integers become the default float type.'
def argmax(x: Any, /, axis: int | None = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The position of the first largest element, or of the first NaN. Without `axis`, in flattened x.'
def argmin(x: Any, /, axis: int | None = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The position of the first smallest element, or of the first NaN. Without `axis`, in flattened x.'
def argsort(x: Any, /, axis: int | None = -1, *, descending: builtins.bool = False, stable: builtins.bool = True, dim: Any = ..., dims: Any = ...) -> Tensor:
    'The positions that would sort `x` along `axis`, or flattened if it is None. The sort is always stable.'
def around(x: Any, /, decimals: int = 0) -> Tensor:
    'Round to `decimals` places, with halves going to the even digit.'
def asin(x: Any, /) -> Tensor:
    'The inverse sine. Integers become the default float type.'
def asinh(x: Any, /) -> Tensor:
    'The inverse hyperbolic sine. Integers become the default float type.'
def atan(x: Any, /) -> Tensor:
    'The inverse tangent. Integers become the default float type.'
def atan2(x1: Any, x2: Any, /) -> Tensor:
    'The angle of the point (x2, x1).'
def atanh(x: Any, /) -> Tensor:
    'The inverse hyperbolic tangent. Integers become the default float type.'
def bitwise_and(x1: Any, x2: Any, /) -> Tensor:
    'x1 & x2, for integers and bools.'
def bitwise_invert(x: Any, /) -> Tensor:
    '~x, for integers and bools.'
def bitwise_left_shift(x1: Any, x2: Any, /) -> Tensor:
    'x1 << x2, for integers.'
def bitwise_or(x1: Any, x2: Any, /) -> Tensor:
    'x1 | x2, for integers and bools.'
def bitwise_right_shift(x1: Any, x2: Any, /) -> Tensor:
    'x1 >> x2, for integers.'
def bitwise_xor(x1: Any, x2: Any, /) -> Tensor:
    'x1 ^ x2, for integers and bools.'
bool: np.dtype[Any]
bool_: np.dtype[Any]
def cat(arrays: Any, /, axis: int | None = 0, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Join tensors along an axis that they have, or flattened if `axis` is None.'
def cbrt(x: Any, /) -> Tensor:
    'The real cube root. Integers become the default float type.'
def ceil(x: Any, /) -> Tensor:
    'The smallest whole number that is not below x.'
def clamp(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    'Limit x to [min, max]; either may be None. On a bound the derivative goes to x, as in PyTorch.'
def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    'Limit x to [min, max]; either may be None. On a bound the derivative goes to x, as in PyTorch.'
complex128: np.dtype[Any]
complex64: np.dtype[Any]
def concat(arrays: Any, /, axis: int | None = 0, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Join tensors along an axis that they have, or flattened if `axis` is None.'
def concatenate(arrays: Any, /, axis: int | None = 0, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Join tensors along an axis that they have, or flattened if `axis` is None.'
def copysign(x1: Any, x2: Any, /) -> Tensor:
    'The size of x1 with the sign of x2.'
def cos(x: Any, /) -> Tensor:
    'The cosine of x radians. Integers become the default float type.'
def cosh(x: Any, /) -> Tensor:
    'The hyperbolic cosine. Integers become the default float type.'
def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'How many elements are not zero.'
def cross(x1: Any, x2: Any, /, *, axis: int = -1, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Cross products of the vectors of 3 elements along `axis`. The other axes broadcast.'
def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Running products along `axis`, or of the flattened tensor.'
def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Running sums along `axis`, or of the flattened tensor.'
def deg2rad(x: Any, /) -> Tensor:
    'Degrees as radians. Integers become the default float type.'
def degrees(x: Any, /) -> Tensor:
    'Radians as degrees. Integers become the default float type.'
def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Differences of neighbours along `axis`, taken `n` times, after adding `prepend` and `append` at the ends.'
def divide(x1: Any, x2: Any, /) -> Tensor:
    'x1 / x2, always a float.'
e: float
def empty(shape: Any, dtype: Any = None, *, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
    'A tensor to be filled, holding zeros until then.'
def empty_like(x: Any, /, dtype: Any = None, *, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
    'A tensor to be filled, holding zeros until then, with the shape and type of x.'
def equal(x1: Any, x2: Any, /) -> Tensor:
    'x1 == x2.'
euler_gamma: float
def exp(x: Any, /) -> Tensor:
    'e to the power x. Integers become the default float type.'
def exp2(x: Any, /) -> Tensor:
    '2 to the power x. Integers become the default float type.'
def expand_dims(x: Any, /, axis: Any = 0, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'x with a new axis of size 1 at each of the positions `axis` of the result.'
def expm1(x: Any, /) -> Tensor:
    'exp(x) - 1, accurate near 0. Integers become the default float type.'
def fix(x: Any, /) -> Tensor:
    'x rounded towards zero.'
def flip(x: Any, /, axis: Any = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'x in reverse order along the given axes, or else all.'
float16: np.dtype[Any]
float32: np.dtype[Any]
float64: np.dtype[Any]
def floor(x: Any, /) -> Tensor:
    'The largest whole number that is not above x.'
def floor_divide(x1: Any, x2: Any, /) -> Tensor:
    'x1 // x2. Integer division by 0 gives 0.'
def fmax(x1: Any, x2: Any, /) -> Tensor:
    'The larger one, ignoring NaN.'
def fmin(x1: Any, x2: Any, /) -> Tensor:
    'The smaller one, ignoring NaN.'
def fmod(x1: Any, x2: Any, /) -> Tensor:
    'The remainder of x1 / x2, with the sign of x1.'
def greater(x1: Any, x2: Any, /) -> Tensor:
    'x1 > x2.'
def greater_equal(x1: Any, x2: Any, /) -> Tensor:
    'x1 >= x2.'
def hypot(x1: Any, x2: Any, /) -> Tensor:
    'sqrt(x1**2 + x2**2), without overflow.'
inf: float
int16: np.dtype[Any]
int32: np.dtype[Any]
int64: np.dtype[Any]
int8: np.dtype[Any]
def invert(x: Any, /) -> Tensor:
    '~x, for integers and bools.'
def isfinite(x: Any, /) -> Tensor:
    'Whether x is neither infinite nor NaN. Integers become the default float type.'
def isinf(x: Any, /) -> Tensor:
    'Whether x is infinite. Integers become the default float type.'
def isnan(x: Any, /) -> Tensor:
    'Whether x is NaN.'
def isneginf(x: Any, /) -> Tensor:
    'Whether x is -inf. Integers become the default float type.'
def isposinf(x: Any, /) -> Tensor:
    'Whether x is +inf. Integers become the default float type.'
def left_shift(x1: Any, x2: Any, /) -> Tensor:
    'x1 << x2, for integers.'
def less(x1: Any, x2: Any, /) -> Tensor:
    'x1 < x2.'
def less_equal(x1: Any, x2: Any, /) -> Tensor:
    'x1 <= x2.'
def linspace(start: Any, stop: Any, /, num: int = 50, endpoint: builtins.bool = True, *, dtype: Any = None, device: Any = None, requires_grad: builtins.bool = False, steps: Any = ...) -> Tensor:
    '`num` evenly spaced values from `start` to `stop`, which may be tensors.'
def log(x: Any, /) -> Tensor:
    'The natural logarithm. Integers become the default float type.'
def log10(x: Any, /) -> Tensor:
    'The logarithm to base 10. Integers become the default float type.'
def log1p(x: Any, /) -> Tensor:
    'log(1 + x), accurate near 0. Integers become the default float type.'
def log2(x: Any, /) -> Tensor:
    'The logarithm to base 2. Integers become the default float type.'
def log_softmax(x: Any, /, axis: int = -1, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'log(softmax(x)), without underflow.'
def logaddexp(x1: Any, x2: Any, /) -> Tensor:
    'log(exp(x1) + exp(x2)), without overflow.'
def logical_and(x1: Any, x2: Any, /) -> Tensor:
    'Whether both are not zero.'
def logical_not(x: Any, /) -> Tensor:
    'Whether x is zero.'
def logical_or(x1: Any, x2: Any, /) -> Tensor:
    'Whether either is not zero.'
def logical_xor(x1: Any, x2: Any, /) -> Tensor:
    'Whether exactly one is not zero.'
def logspace(start: Any, stop: Any, /, num: int = 50, endpoint: builtins.bool = True, base: float = ..., *, dtype: Any = None, steps: Any = ...) -> Tensor:
    '`base` to the powers `linspace(start, stop, num)`.'
def logsumexp(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'log(sum(exp(x))), without overflow. Where every element is -inf it is -inf, with derivative 0.'
def max(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The largest element, or NaN if there is one. Ties share the derivative.'
def max_with_index(x: Any, /, axis: int | None = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Extremes:
    'The largest values and their first positions, which alone receive the derivative.'
def maximum(x1: Any, x2: Any, /) -> Tensor:
    'The larger one, or NaN. A tie splits the derivative.'
def mean(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The arithmetic mean. That of no elements is NaN.'
def median(x: Any, /, axis: int | None = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The middle value along one axis or of all elements, or the mean of the middle two. NaN if there is one.'
def min(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The smallest element, or NaN if there is one. Ties share the derivative.'
def min_with_index(x: Any, /, axis: int | None = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Extremes:
    'The smallest values and their first positions, which alone receive the derivative.'
def minimum(x1: Any, x2: Any, /) -> Tensor:
    'The smaller one, or NaN. A tie splits the derivative.'
def mod(x1: Any, x2: Any, /) -> Tensor:
    'x1 % x2, with the sign of x2.'
def multiply(x1: Any, x2: Any, /) -> Tensor:
    'x1 * x2.'
nan: float
def nanmean(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The mean of the elements that are not NaN.'
def nanmedian(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    '`median` of the elements that are not NaN.'
def nanquantile(x: Any, /, q: Any, axis: Any = None, *, method: str = 'linear', keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    '`quantile` of the elements that are not NaN.'
def nansum(x: Any, /, axis: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The sum of the elements that are not NaN.'
def negative(x: Any, /) -> Tensor:
    '-x.'
newaxis: None
def not_equal(x1: Any, x2: Any, /) -> Tensor:
    'x1 != x2.'
def ones(shape: Any, dtype: Any = None, *, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
    'A tensor of ones.'
def ones_like(x: Any, /, dtype: Any = None, *, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
    'A tensor of ones, with the shape and type of x.'
pi: float
def positive(x: Any, /) -> Tensor:
    '+x.'
def prod(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The product. Its derivatives are exact where x has zeros.'
def quantile(x: Any, /, q: Any, axis: Any = None, *, method: str = 'linear', keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The values below which shares `q` of the elements lie. The axes of `q` come first.'
def rad2deg(x: Any, /) -> Tensor:
    'Radians as degrees. Integers become the default float type.'
def radians(x: Any, /) -> Tensor:
    'Degrees as radians. Integers become the default float type.'
def reciprocal(x: Any, /) -> Tensor:
    '1 / x. Integers become the default float type.'
def relu(x: Any, /) -> Tensor:
    'max(x, 0). Its slope at 0 is 0.'
def remainder(x1: Any, x2: Any, /) -> Tensor:
    'x1 % x2, with the sign of x2.'
def repeat(x: Any, repeats: Any, /, axis: int | None = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Each element, or each slice along `axis`, `repeats` times in a row: one count, or a count for each.'
def right_shift(x1: Any, x2: Any, /) -> Tensor:
    'x1 >> x2, for integers.'
def rint(x: Any, /) -> Tensor:
    'The nearest whole number, with halves going to the even one. Integers become the default float type.'
def roll(x: Any, /, shift: Any = ..., axis: Any = None, *, dim: Any = ..., dims: Any = ..., shifts: Any = ...) -> Tensor:
    'x moved `shift` places along `axis`, with what falls off one end coming in at the other.'
def round(x: Any, /, decimals: int = 0) -> Tensor:
    'Round to `decimals` places, with halves going to the even digit.'
def rsqrt(x: Any, /) -> Tensor:
    '1 / sqrt(x). Integers become the default float type.'
def sigmoid(x: Any, /) -> Tensor:
    '1 / (1 + exp(-x)), without overflow. Integers become the default float type.'
def sign(x: Any, /) -> Tensor:
    '-1, 0 or 1, and NaN for NaN. For a complex number it is x / abs(x).'
def signbit(x: Any, /) -> Tensor:
    'Whether the sign bit is set, as it is for -0.0. Integers become the default float type.'
def sin(x: Any, /) -> Tensor:
    'The sine of x radians. Integers become the default float type.'
def sinc(x: Any, /) -> Tensor:
    'sin(pi x) / (pi x), and 1 at 0. Integers become the default float type.'
def sinh(x: Any, /) -> Tensor:
    'The hyperbolic sine. Integers become the default float type.'
def softmax(x: Any, /, axis: int = -1, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'exp(x), scaled to sum to 1 along `axis`, without overflow.'
def softplus(x: Any, /) -> Tensor:
    'log(1 + exp(x)), without overflow. Integers become the default float type.'
def sort(x: Any, /, axis: int | None = -1, *, descending: builtins.bool = False, stable: builtins.bool = True, dim: Any = ..., dims: Any = ...) -> Tensor:
    'The values in order along `axis`, or flattened if it is None. The sort is always stable.'
def split(x: Any, /, indices_or_sections: Any, axis: int = 0, *, dim: Any = ..., dims: Any = ...) -> list[Tensor]:
    'Cut x into so many equal sections, or at the given positions, as NumPy does.'
def sqrt(x: Any, /) -> Tensor:
    'The square root. Integers become the default float type.'
def square(x: Any, /) -> Tensor:
    'x * x.'
def squeeze(x: Any, /, axis: Any = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'x without the given axes, which must have size 1, or else without all axes of size 1.'
def stack(arrays: Any, /, axis: int = 0, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Join tensors of one shape along a new axis.'
def std(x: Any, /, axis: Any = None, dtype: Any = None, *, correction: float = ..., keepdims: builtins.bool = False, ddof: float = 0, dim: Any = ..., dims: Any = ..., keepdim: Any = ..., unbiased: Any = ...) -> Tensor:
    "The standard deviation, dividing by the number of elements less `correction` (NumPy's `ddof`)."
def subtract(x1: Any, x2: Any, /) -> Tensor:
    'x1 - x2.'
def sum(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: builtins.bool = False, dim: Any = ..., dims: Any = ..., keepdim: Any = ...) -> Tensor:
    'The sum, blocked so that long ones stay accurate. Integers and bools are summed in 64 bits.'
def take(x: Any, indices: Any, /, axis: int | None = None, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'The slices of x at `indices` along `axis`, or the elements of flattened x.'
def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'For each position of `indices`, the element of x that it names along `axis`. The other axes broadcast.'
def tan(x: Any, /) -> Tensor:
    'The tangent of x radians. Integers become the default float type.'
def tanh(x: Any, /) -> Tensor:
    'The hyperbolic tangent. Integers become the default float type.'
def topk(x: Any, /, k: int, axis: int = -1, largest: builtins.bool = True, sorted: builtins.bool = True, *, dim: Any = ..., dims: Any = ...) -> Extremes:
    'The `k` largest or smallest values along `axis`, and their positions. They are in order, whatever `sorted` is.'
def trapezoid(y: Any, x: Any = None, dx: Any = ..., axis: int = -1, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'The integral of the samples `y` along `axis` by the trapezoid rule, at the points `x` or spaced by `dx`.'
def tril(x: Any, /, k: int = 0, *, diagonal: Any = ...) -> Tensor:
    'x with zeros above diagonal `k` of its last two axes.'
def triu(x: Any, /, k: int = 0, *, diagonal: Any = ...) -> Tensor:
    'x with zeros below diagonal `k` of its last two axes.'
def true_divide(x1: Any, x2: Any, /) -> Tensor:
    'x1 / x2, always a float.'
def trunc(x: Any, /) -> Tensor:
    'x rounded towards zero.'
uint16: np.dtype[Any]
uint32: np.dtype[Any]
uint64: np.dtype[Any]
uint8: np.dtype[Any]
def unsqueeze(x: Any, /, axis: Any = 0, *, dim: Any = ..., dims: Any = ...) -> Tensor:
    'x with a new axis of size 1 at each of the positions `axis` of the result.'
def unstack(x: Any, /, axis: int = 0, *, dim: Any = ..., dims: Any = ...) -> tuple[Tensor, ...]:
    'The slices of x along an axis.'
def var(x: Any, /, axis: Any = None, dtype: Any = None, *, correction: float = ..., keepdims: builtins.bool = False, ddof: float = 0, dim: Any = ..., dims: Any = ..., keepdim: Any = ..., unbiased: Any = ...) -> Tensor:
    "The variance, dividing by the number of elements less `correction` (NumPy's `ddof`)."
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, dim: Any = ..., dims: Any = ...) -> Tensor:
    'Dot products of the vectors along `axis`. The other axes broadcast.'
def zeros(shape: Any, dtype: Any = None, *, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
    'A tensor of zeros.'
def zeros_like(x: Any, /, dtype: Any = None, *, device: Any = None, requires_grad: builtins.bool = False) -> Tensor:
    'A tensor of zeros, with the shape and type of x.'
