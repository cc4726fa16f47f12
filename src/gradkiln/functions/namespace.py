"""Every array function and constant of `gradkiln`: the array API standard, then NumPy's and PyTorch's other names."""

# ruff: noqa: F401, F403, F405

from math import e, inf, nan, pi

from gradkiln.core.dtypes import (
    bool_,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from gradkiln.functions.creation import *
from gradkiln.functions.cumulative import *
from gradkiln.functions.dtypes import *
from gradkiln.functions.einsum import einsum
from gradkiln.functions.elementwise import *
from gradkiln.functions.everyday.arranging import *
from gradkiln.functions.everyday.positions import *
from gradkiln.functions.everyday.signals import *
from gradkiln.functions.everyday.statistics import *
from gradkiln.functions.interchange import *
from gradkiln.functions.joining import *
from gradkiln.functions.linalg.elements import cross
from gradkiln.functions.manipulation import *
from gradkiln.functions.numerics import *
from gradkiln.functions.padding import pad
from gradkiln.functions.products import *
from gradkiln.functions.reductions import *
from gradkiln.functions.searching import *
from gradkiln.functions.sorting import *
from gradkiln.functions.special import *

bool = bool_
newaxis = None
euler_gamma = 0.5772156649015329

# NumPy's names.
absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
around = round
concatenate = concat
conjugate = conj
degrees = rad2deg
fix = trunc
invert = bitwise_invert
left_shift = bitwise_left_shift
mod = remainder
power = pow
radians = deg2rad
right_shift = bitwise_right_shift
true_divide = divide

# PyTorch's names.
as_tensor = asarray
cat = concat
clamp = clip
from_numpy = asarray
permute = permute_dims
unsqueeze = expand_dims
