"""What to say when someone asks for a name that another library has. Each key lists names that share an answer."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

_TOP_LEVEL = {
    "complex polar view_as_complex": "write x + 1j * y, or size * gk.exp(1j * angle)",
    "view_as_real": "use gk.stack([z.real, z.imag], axis=-1)",
    "cfloat": "use gk.complex64",
    "cdouble": "use gk.complex128",
    "iscomplexobj is_complex": 'use gk.isdtype(x.dtype, "complex floating")',
    "half": "use gk.float16",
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
    "compile": "put @gk.jit on the whole training step",
    "inference_mode": "use gk.no_grad()",
    "autograd func": "use gk.grad, gk.vjp, gk.jacobian and gk.custom_vjp",
    "lax numpy": "those functions are in gk itself, as gk.scan and gk.sum are",
    "tree tree_map tree_util": "use the optree package for nested containers",
    "cuda": 'test `"cuda" in gk.__array_namespace_info__().devices()`, and move tensors with .to("cuda")',
    "device": 'a device is the string "cpu" or "cuda"',
    "utils": "there is no data loader; slice arrays, or use gk.fit",
    "norm": "use the method, x.norm(p, dim), which like PyTorch's takes a matrix as one long vector",
    "mm mv bmm": "use gk.matmul, or @",
    "bernoulli": "use gk.random.bernoulli(p)",
    "set_grad_enabled": "use gk.no_grad() or gk.enable_grad()",
    "unique": "use gk.unique_values or gk.unique_counts",
    "inverse det": "see gk.linalg",
    "chunk gather index_select masked_fill narrow numel repeat_interleave scatter scatter_add unbind unflatten lerp "
    "clone eq ne lt le gt ge mul div sub neg": "it is a method of tensors",
}
_TENSOR = {
    "split": "PyTorch's takes the sections' sizes and NumPy's their number or boundaries; write "
    "gk.split(x, number_of_sections, axis=) or gk.split(x, [boundary, ...], axis=)",
    "sort": "NumPy's works in place and PyTorch's also gives positions; write gk.sort(x, axis=-1) and gk.argsort(x)",
    "median": "use gk.median(x), which takes the mean of the middle two where PyTorch takes the lower",
    "equal": "use gk.array_equal(x, y) for one answer, or x == y for each element",
    "values indices": "x.max(1) gives values alone, as in NumPy; for both use gk.max_with_index(x, axis=1), "
    "gk.min_with_index, or gk.sort and gk.argsort",
    "unique": "use gk.unique_values(x) or gk.unique_counts(x)",
    "type": "read x.dtype, and convert with x.to(dtype)",
    "new": "use x.new_zeros(shape) or x.new_tensor(data)",
    "H mH adjoint": "write x.mT.conj()",
    "fill": "use x.fill_(value)",
    "masked_select": "use x[mask]",
    "index_add index_add_ index_put index_put_": "use x.at[index].add(values), or x[index] = values; along "
    "axis 1 the index is [:, index]",
    "index_fill index_fill_ index_copy index_copy_ fill_diagonal_": "assign, as in x[:, index] = value",
    "squeeze_ unsqueeze_ t_ transpose_ resize_": "a write in place keeps the shape; assign, as in x = x.unsqueeze(0)",
    "bernoulli": "use gk.random.bernoulli(x)",
    "random_": "use x.copy_(gk.random.integers(low, high, size=x.shape))",
    "inverse det": "see gk.linalg",
    "stride strides is_contiguous data_ptr": "no operation depends on the layout in memory; x.numpy() shows it",
    "element_size": "use x.itemsize",
    "pin_memory share_memory_": "it is not needed; leave it out",
    "grad_fn": "x.requires_grad tells whether it has a derivative",
    "register_hook": "call x.retain_grad() to read a gradient, or use gk.custom_vjp to change one",
}
_ADVICE = {
    "gradkiln": _TOP_LEVEL,
    "Tensor": _TENSOR,
    "Module": {
        "compile": "put @gk.jit on the whole training step",
        "register_backward_hook": "use register_full_backward_hook",
    },
    "gradkiln.random": {
        "rand": "use gk.random.random(size=shape)",
        "randn": "use gk.random.normal(size=shape)",
        "randint": "use gk.random.integers(low, high, size=shape)",
        "multinomial": "NumPy's gives counts and PyTorch's positions; for positions use gk.multinomial(weights, n)",
        "RandomState": "use gk.random.default_rng(seed)",
        "key PRNGKey split": "there are no keys; call gk.random.seed(n) once, and every draw is new",
    },
    "gradkiln.linalg": {
        "eig eigvals": "only symmetric and Hermitian matrices are supported; use eigh or eigvalsh",
        "lu": "use lu_factor",
        "matrix_exp": "use expm",
        "cholesky_solve": "use cho_solve((factor, True), b) for a lower factor",
    },
    "gradkiln.nn": {
        "Bilinear": "it is not built in; compose it from tensor operations",
        "ZeroPad2d ReflectionPad2d": "use nn.functional.pad in forward",
        "LazyLinear LazyConv2d": "give the input's size to the ordinary layer",
        "ParameterDict": "assign the parameters as attributes, or use nn.ParameterList",
        "DataParallel parallel": "see gk.distributed",
    },
    "gradkiln.nn.functional": {
        "cosine_similarity": "use gk.vecdot(normalize(a, dim=1), normalize(b, dim=1), axis=1)",
    },
    "gradkiln.optim": {
        "Adamax NAdam": "subclass optim.Optimizer, and define init_state and update",
        "LBFGS": "use gk.minimize",
    },
    "gradkiln.optim.lr_scheduler": {
        "CyclicLR CosineAnnealingWarmRestarts PolynomialLR": "give the curve to LambdaLR, or join "
        "schedules with SequentialLR",
    },
}


def missing_in(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        advice = [text for names, text in _ADVICE[module].items() if name in names.split()]
        raise AttributeError(": ".join([f"module {module!r} has no attribute {name!r}", *advice]))

    return refuse


class _Missing:
    def __init__(self, message: str) -> None:
        self.message = message

    def __get__(self, instance: Any, owner: type | None = None) -> NoReturn:
        raise AttributeError(self.message)


def explain_missing(kind: type) -> None:
    """Give a class's missing attributes their advice. A `__getattr__` would slow down every other attribute."""
    for names, text in _ADVICE[kind.__name__].items():
        for name in names.split():
            setattr(kind, name, _Missing(f"{kind.__name__} has no attribute {name!r}: {text}"))


def public_names(namespace: dict[str, Any]) -> list[str]:
    """What a package's `__init__` has imported for users: all but modules and the helpers of this one."""
    helpers = [missing_in, public_names]
    others = (name for name, value in namespace.items() if not any(value is helper for helper in helpers))
    return [name for name in others if name[0] != "_" and not isinstance(namespace[name], ModuleType)]
