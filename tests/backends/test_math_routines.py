"""The C math routines, compiled on their own and compared with references of higher precision."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import gradkiln
from gradkiln.backends.c.codegen.headers import definitions_for

HEADERS = Path(gradkiln.__file__).parent / "backends/c/include/math"
COMPILER = shlex.split(os.environ.get("CC", "cc"))
STRICT = ["-Wall", "-Wextra", "-Wdouble-promotion", "-pedantic", "-Werror"]
OPTIMISE = ["-O2", "-ftree-vectorize", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
TYPES = {"f32": ("float", np.float32, np.float64), "f64": ("double", np.float64, np.longdouble)}
BLOCK = 64

pytestmark = pytest.mark.skipif(shutil.which(COMPILER[0]) is None, reason="needs a C compiler")


def erf(x):
    """SciPy has no long double erf: sum 2 / sqrt(pi) exp(-x^2) (x + 2 x^3 / 3 + ...), whose terms share one sign."""
    if x.dtype == np.float64:
        return special.erf(x)
    x = np.clip(x, -7, 7)
    ratio = 2 * x * x
    total = np.ones_like(x)
    for odd in range(301, 1, -2):
        total = 1 + total * ratio / odd
    return x * total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# The reference, and the largest error allowed in units in the last place.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (sigmoid, 4),
    "erf": (erf, 2.5),
    "sin": (np.sin, 2.5),
    "cos": (np.cos, 2.5),
    "tan": (np.tan, 4.5),
    "log2": (np.log2, 2.5),
    "log10": (np.log10, 2.5),
    "sinh": (np.sinh, 3),
    "cosh": (np.cosh, 3),
    "asinh": (np.arcsinh, 3),
    "acosh": (np.arccosh, 3),
    "atanh": (np.arctanh, 3),
    "atan": (np.arctan, 2.5),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 3),
    "near_tan": (lambda x: np.tan(np.where(abs(x) <= 1e6, x, np.nan)), 4),
    "near_sin": (lambda x: np.sin(np.where(abs(x) <= 1e6, x, np.nan)), 2),
    "near_cos": (lambda x: np.cos(np.where(abs(x) <= 1e6, x, np.nan)), 2),
}
ROUTINES = [
    f"{name}_{suffix}"
    for name in FUNCTIONS
    for suffix in TYPES
    if "GK_INLINE" in definitions_for(f"gk_{name}_{suffix}(")
]


def source():
    """Every routine after the helpers that it names, and one plain loop for each."""
    loops = ""
    for routine in ROUTINES:
        scalar = TYPES[routine[-3:]][0]
        loops += (
            f"void map_{routine}({scalar} *__restrict y, const {scalar} *__restrict x, long blocks) {{\n"
            f"  for (long i = 0; i < blocks * {BLOCK}; i++) y[i] = gk_{routine}(x[i]);\n}}\n"
        )
    for suffix, (scalar, *_) in TYPES.items():
        loops += (
            f"void map_near_pow_{suffix}({scalar} *__restrict y, const {scalar} *__restrict x, long blocks) {{\n"
            f"  for (long i = 0; i < blocks * {BLOCK}; i++) y[i] = gk_near_pow_{suffix}(y[i], x[i]);\n}}\n"
        )
    for half in ("float16", "bfloat16"):
        loops += (
            f"void map_{half}(float *__restrict y, const float *__restrict x, long blocks) {{\n"
            f"  for (long i = 0; i < blocks * {BLOCK}; i++) y[i] = gk_from_{half}(gk_to_{half}(x[i]));\n}}\n"
        )
    definitions = definitions_for(loops)
    stems = [path.stem for path in HEADERS.glob("*.h") if not path.stem.endswith(("_i64", "_u64"))]
    assert all(f"gk_{stem}(" in definitions for stem in stems)
    includes = "#include <math.h>\n#include <stdint.h>\n#include <string.h>\n"
    return includes + "#define GK_INLINE static inline __attribute__((always_inline))\n" + definitions + loops


def compile_source(*flags):
    result = subprocess.run([*COMPILER, *STRICT, *flags], input=source(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module", params=[[NATIVE], []], ids=["native", "baseline"])
def run(request, tmp_path_factory):
    """Applies a routine to an array. Baseline x86-64 has no fused multiply-add."""
    path = tmp_path_factory.mktemp("math") / "routines.so"
    compile_source("-std=c99", *OPTIMISE, *request.param, "-shared", "-fPIC", "-o", path, "-xc", "-", "-lm")
    library = ctypes.CDLL(str(path))

    def apply(routine, values):
        x = np.asarray(values, TYPES[routine[-3:]][1])
        padded = np.pad(x, (0, -x.size % BLOCK))
        y = np.empty_like(padded)
        library[f"map_{routine}"](y.ctypes, padded.ctypes, ctypes.c_long(y.size // BLOCK))
        return y[: x.size]

    return apply


def neighbours(centres, dtype, reach):
    bits = np.asarray(centres, dtype).view(f"i{np.dtype(dtype).itemsize}")
    return (bits[:, None] + np.arange(-reach, reach + 1, dtype=bits.dtype)).view(dtype).ravel()


def arguments(dtype):
    """Random bit patterns, dense sweeps, and the surroundings of every place where a routine changes course."""
    generator = np.random.default_rng(0)
    info = np.finfo(dtype)
    count = 40_000 if dtype == np.float32 else 6_000
    lowest = np.log(float(info.smallest_subnormal))
    edges = [0, info.tiny, np.inf, 1e-17, 1e-8, 0.5**0.5, 2**0.5, 1 - 0.5**0.5, 2**0.5 - 1, 1, 4, 6, 10, 20, 40, 1e30]
    edges += [np.log(info.max), np.log(info.tiny), lowest, lowest - np.log(2), *(np.arange(1, 12) * np.log(2) / 4)]
    edges += [2**0.5 + 1, 2, 88, 709, 1e18, np.log(info.max) + np.log(2), np.sin(np.pi / 8), np.cos(np.pi / 8)]
    edges += [16.758503, 16.7658558]  # negated, the worst float32 arguments of sigmoid found: 3.54 and 3.44 ulp
    parts = [
        np.frombuffer(generator.bytes(count * info.bits // 8), dtype),
        *(generator.uniform(0, top, count).astype(dtype) for top in (1.5, 8, 45, -2 * lowest)),
        np.ldexp(generator.uniform(1, 2, count), generator.integers(-60, 60, count)).astype(dtype),
        neighbours(edges, dtype, 20),
        neighbours(np.arange(1, 500) * np.pi / 2, dtype, 1),
        neighbours(np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp)), dtype, 1),
    ]
    return np.concatenate(parts + [-part for part in parts])


def assert_accurate(run, routine, x):
    reference, bound = FUNCTIONS[routine[:-4]]
    _, dtype, wide = TYPES[routine[-3:]]
    info = np.finfo(dtype)
    if np.finfo(wide).nmant <= info.nmant:
        pytest.skip("needs a long double wider than double")
    y = run(routine, x)
    with np.errstate(all="ignore"):
        exact = reference(x.astype(wide))
        rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(y[~finite], rounded[~finite])
    x, y, exact = x[finite], y[finite], exact[finite]
    np.testing.assert_array_equal(np.signbit(y), np.signbit(exact))
    exponent = np.frexp(np.maximum(np.abs(exact), info.tiny))[1]
    error = np.ldexp(np.abs(y - exact), info.nmant + 1 - exponent)
    assert error.max() <= bound, f"{error.max():.2f} ulp at {x[error.argmax()]!r}"


@pytest.mark.parametrize("routine", ROUTINES)
def test_accuracy_over_the_whole_range(run, routine):
    assert_accurate(run, routine, arguments(TYPES[routine[-3:]][1]))


@pytest.mark.parametrize("routine", ["sin_f32", "cos_f32"])
def test_arguments_closest_to_a_multiple_of_half_pi(run, routine):
    closest = np.float32([16367173 * 2.0**72, 10741887 * 2.0**11, 16573937 * 2.0**-16])
    assert np.abs(np.cos(closest.astype(np.float64))).max() < 1e-8
    assert_accurate(run, routine, np.concatenate([closest, 2 * closest, -closest]))


@pytest.mark.parametrize("routine", ["near_sin_f64", "near_cos_f64"])
def test_the_neighbours_of_every_multiple_of_half_pi_within_reach(run, routine):
    assert_accurate(run, routine, neighbours(np.arange(1, 636_630) * 2 * np.arctan(np.longdouble(1)), np.float64, 1))


@pytest.mark.parametrize("suffix", TYPES)
def test_exact_values(run, suffix):
    inf, nan = np.inf, np.nan
    cases = {
        "exp": [(0, 1), (-0.0, 1), (-1e4, 0), (-1e30, 0), (-inf, 0), (1e4, inf), (inf, inf)],
        "expm1": [(0, 0), (-0.0, -0.0), (-50, -1), (-inf, -1), (inf, inf)],
        "log": [(1, 0), (0, -inf), (-0.0, -inf), (-1, nan), (-inf, nan), (inf, inf)],
        "log1p": [(0, 0), (-0.0, -0.0), (-1, -inf), (-2, nan), (-inf, nan), (inf, inf)],
        "tanh": [(0, 0), (-0.0, -0.0), (20, 1), (-20, -1), (inf, 1), (-inf, -1)],
        "sigmoid": [(0, 0.5), (200, 1), (-200 if suffix == "f32" else -800, 0), (inf, 1), (-inf, 0)],
        "sinh": [(0, 0), (-0.0, -0.0), (1e4, inf), (-inf, -inf)],
        "cosh": [(0, 1), (1e-20, 1), (-1e4, inf), (inf, inf)],
        "acosh": [(1, 0), (0.5, nan), (-5, nan), (-1e30, nan), (inf, inf)],
        "atanh": [(-0.0, -0.0), (1, inf), (-1, -inf), (2, nan), (inf, nan)],
        "acos": [(1, 0), (-1, TYPES[suffix][1](np.pi)), (0, TYPES[suffix][1](np.pi / 2)), (2, nan), (-inf, nan)],
        "asin": [(-0.0, -0.0), (1, TYPES[suffix][1](np.pi / 2)), (2, nan), (inf, nan)],
        "erf": [(0, 0), (-0.0, -0.0), (6, 1), (-6, -1), (inf, 1), (-inf, -1)],
    }
    if suffix == "f32":
        cases |= {"sin": [(0, 0), (-0.0, -0.0), (np.pi / 2, 1), (inf, nan)], "cos": [(0, 1), (np.pi, -1), (-inf, nan)]}
    for name, pairs in cases.items():
        x, expected = zip(*pairs, (nan, nan), (-nan, nan))
        # Text tells -0 from 0, and takes all NaNs for equal.
        assert str(run(f"{name}_{suffix}", x).tolist()) == str(list(map(float, expected))), name


@pytest.mark.parametrize(
    "routine", [name for name in ROUTINES if name[:-4] in ("tanh", "sigmoid", "erf", "sin", "cos")]
)
def test_never_beyond_one(run, routine):
    assert np.abs(run(routine, np.linspace(-45, 45, 1_000_001))).max() == 1


@pytest.mark.parametrize("routine", [name for name in ROUTINES if name[:-4] in ("tanh", "erf", "sin", "near_sin")])
def test_exactly_odd(run, routine):
    x = np.linspace(0, 25, 100_001)
    np.testing.assert_array_equal(run(routine, -x), -run(routine, x))


@pytest.mark.parametrize("suffix", TYPES)
def test_whole_powers_have_whole_logarithms(run, suffix):
    info = np.finfo(TYPES[suffix][1])
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(run(f"log2_{suffix}", np.ldexp(1.0, exponents)), exponents)
    exponents = range(int(np.log10(info.tiny)), int(np.log10(info.max)) + 1)
    np.testing.assert_array_equal(run(f"log10_{suffix}", [float(f"1e{each}") for each in exponents]), exponents)


def test_compiles_as_cpp():
    compile_source("-std=c++11", NATIVE, "-fsyntax-only", "-xc++", "-")


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="reads x86-64 ELF assembly")
def test_every_routine_vectorises_with_avx2():
    assembly = compile_source("-std=c99", *OPTIMISE, "-march=haswell", "-S", "-o", "-", "-xc", "-").stdout
    for routine in [*ROUTINES, "near_pow_f32", "near_pow_f64"]:
        body = re.search(rf"^map_{routine}:(.*?)\.size", assembly, re.DOTALL | re.MULTILINE)[1]
        assert re.search(r"vfn?madd\d+p[sd].*ymm", body), routine
        assert "call" not in body, routine


@pytest.mark.parametrize("suffix", TYPES)
@pytest.mark.parametrize(("name", "bound"), [("hypot", 1), ("atan2", 2.5)])
def test_two_sides_over_the_whole_range(suffix, name, bound):
    _, dtype, wide = TYPES[suffix]
    info, generator = np.finfo(dtype), np.random.default_rng(0)
    exponents = generator.integers(info.minexp - info.nmant, info.maxexp, 20_000)
    special = np.reshape(np.meshgrid(*[[0, -0.0, 3, -4, info.max, info.tiny, np.inf, -np.inf, np.nan]] * 2), (2, -1))
    sides = np.ldexp(generator.uniform(-1, 1, (2, 20_000)), [exponents, exponents - generator.integers(0, 30, 20_000)])
    x, y = np.concatenate([sides, sides[::-1], special], axis=1).astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(wide), y.astype(wide)).astype(dtype)
    found = gradkiln.jit(getattr(gradkiln, name))(x, y).numpy()
    np.testing.assert_allclose(found, expected, rtol=bound * info.eps, atol=info.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(found[found == found]), np.signbit(expected[expected == expected]))


@pytest.mark.parametrize("suffix", TYPES)
def test_powers_over_the_whole_range(suffix):
    _, dtype, wide = TYPES[suffix]
    info, generator, count = np.finfo(dtype), np.random.default_rng(0), 20_000
    if np.finfo(wide).nmant <= info.nmant:
        pytest.skip("needs a long double wider than double")
    bases = [np.exp(generator.uniform(-spread, spread, count)) for spread in (1e-5, 0.4, 3, np.log(info.max))]
    sizes = generator.choice([0.002, 1.1], 4 * count) * generator.uniform(-1, 1, 4 * count) * np.log(info.max)
    x = np.concatenate(bases)
    y = sizes / np.log(x)
    values = [
        0,
        -0.0,
        1,
        -1,
        2,
        -2,
        3,
        -3,
        0.5,
        -2.5,
        2.0**51 + 1,
        1e30,
        info.max,
        info.tiny / 4,
        np.inf,
        -np.inf,
        np.nan,
    ]
    x, y = np.concatenate([[x, y], [-x, y.round()], np.reshape(np.meshgrid(values, values), (2, -1))], 1).astype(dtype)
    found = gradkiln.jit(gradkiln.pow)(x, y).numpy()
    with np.errstate(all="ignore"):
        exact = x.astype(wide) ** y.astype(wide)
        rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    found, exact = found[finite], exact[finite]
    np.testing.assert_array_equal(np.signbit(found), np.signbit(exact))
    assert np.ldexp(np.abs(found - exact), info.nmant + 1 - np.frexp(np.maximum(abs(exact), info.tiny))[1]).max() < 1


@pytest.mark.parametrize("suffix", TYPES)
def test_powers_that_fit_are_exact(suffix):
    dtype = TYPES[suffix][1]
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    whole = [(x, y, x**y) for x in range(-3000, 3000) for y in range(54) if abs(x**y) <= limit]
    roots = [(x * x, y / 2, x**y) for x, y, _ in whole if x > 0]
    twos = [(2, y, 2.0**y) for y in range(-126, 128)]
    x, y, expected = np.array(whole + roots + twos, dtype).T
    np.testing.assert_array_equal(gradkiln.jit(gradkiln.pow)(x, y), expected)
