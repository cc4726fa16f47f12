"""What to say when someone asks `gradkiln` for a name that another library has."""

from __future__ import annotations

_INSTEAD = {
    "fft complex64 complex128": "complex numbers and FFT are out of scope; use NumPy's or SciPy's",
    "float16 bfloat16 half": "there is no half precision; use gk.float32",
    "float": "use gk.float32",
    "double": "use gk.float64",
    "long": "use gk.int64",
    "ndarray Array": "use gk.Tensor",
    "FloatTensor DoubleTensor LongTensor": "use gk.tensor(data, dtype=...)",
    "manual_seed": "use gk.random.seed(n)",
    "randn randn_like normal": "use gk.random.normal(size=shape)",
    "rand rand_like": "use gk.random.random(size=shape)",
    "randint": "use gk.random.integers(low, high, size=shape)",
    "randperm": "use gk.random.permutation(n)",
    "multinomial": "use gk.random.choice(n, p=probabilities)",
    "compile": "put @gk.jit on the whole training step",
    "inference_mode": "use gk.no_grad()",
    "autograd func": "use gk.grad, gk.vjp, gk.jacobian and gk.custom_vjp",
    "lax numpy": "those functions are in gk itself, as gk.scan and gk.sum are",
    "tree tree_map tree_util": "use the optree package for nested containers",
    "cuda": 'test `"cuda" in gk.__array_namespace_info__().devices()`, and move tensors with .to("cuda")',
    "device": 'a device is the string "cpu" or "cuda"',
    "utils": "there is no data loader; slice arrays, or use gk.fit",
    "norm": "use gk.linalg.norm",
    "mm bmm": "use gk.matmul, or @",
}


def missing_name(name: str) -> AttributeError:
    advice = [text for spellings, text in _INSTEAD.items() if name in spellings.split()]
    return AttributeError(": ".join([f"module 'gradkiln' has no attribute {name!r}", *advice]))
