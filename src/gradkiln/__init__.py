"""Tensors and automatic differentiation that compile a whole training step to one native call."""

# Type checkers read __init__.pyi in place of this file. `python tools/write_stubs.py` writes it.
# ruff: noqa: F401, F403

import importlib as _importlib
import importlib.util as _importlib_util

from gradkiln.formats.pickles import find_moved_modules as _find_moved_modules
from gradkiln.functions import dtypes as _dtypes
from gradkiln.functions.methods.advice import missing_in as _missing_in
from gradkiln.functions.methods.advice import public_names as _public_names
from gradkiln.functions.methods.numpy import attach_methods as _attach_methods
from gradkiln.functions.namespace import *
from gradkiln.mpi import launcher as _launcher
from gradkiln.staging.function import Compiled, jit
from gradkiln.tensors.autograd import enable_grad, is_grad_enabled, no_grad
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.control_flow import checkpoint, cond, fori_loop, scan, switch, while_loop
from gradkiln.transforms.differentiation import (
    grad,
    hessian,
    hvp,
    jacfwd,
    jacobian,
    jacrev,
    jvp,
    linearize,
    stop_gradient,
    value_and_grad,
    vjp,
)
from gradkiln.transforms.vectorizing import vmap

__version__ = "0.1.0"
__array_api_version__ = _dtypes.API_VERSIONS[-1]
__array_namespace_info__ = _dtypes.namespace_info

# Imported on first use, to keep `import gradkiln` quick: the public modules, and names by the module that has them.
_MODULES = (
    "data",
    "debug",
    "distributed",
    "distributions",
    "fft",
    "graph",
    "integrate",
    "kann",
    "linalg",
    "mcmc",
    "nn",
    "onnx",
    "optim",
    "random",
    "special",
    "tflite",
)
_LAZY = {
    "backends.c.runtime": ("get_num_threads", "set_num_threads"),
    "export.api": ("export_c",),
    "formats.checkpoints": ("load", "save"),
    "formats.graph_file.file": ("load_graph", "save_graph"),
    "functions.random": ("multinomial",),
    "quantization.api": ("quantize",),
    "solvers.failures": ("rejecting_failures",),
    "solvers.implicit.fixed_points": ("fixed_point",),
    "solvers.implicit.roots": ("root",),
    "solvers.least_squares": ("least_squares",),
    "solvers.minimize": ("maximize", "minimize"),
    "training.fit": ("fit",),
    "training.history": ("Callback", "History"),
    "transforms.checks.gradients": ("check_grads",),
    "transforms.custom.derivatives": ("custom_jvp", "custom_vjp"),
    "transforms.custom.elementwise": ("define_elementwise",),
    "transforms.custom.implicit": ("custom_linear_solve", "custom_root"),
    "transforms.host": ("ShapeDtypeStruct", "io_callback", "pure_callback"),
    "transforms.raveling": ("ravel_pytree",),
}
_HOMES = {name: home for home, names in _LAZY.items() for name in names}

__all__ = [*_public_names(globals()), "__array_api_version__", "__array_namespace_info__", *_HOMES, *_MODULES]
_NEED_EXTRAS = ("onnx", "tflite")  # `from gradkiln import *` must work without the packages of these names.
__all__ = [name for name in __all__ if name not in _NEED_EXTRAS]

_attach_methods()
_find_moved_modules()

# A rank may fail long before it trains, as when it reads its data, and the others must not wait for it.
if _launcher.has_other_ranks():
    _launcher.abort_on_uncaught_exceptions()


def __getattr__(name: str) -> object:
    if name == "bfloat16":
        return _dtypes.dtypes.bfloat16()
    if name not in _HOMES and name not in _MODULES:
        _missing_in(__name__)(name)
    module = _importlib.import_module(f"gradkiln.{_HOMES.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    # `help` reads every name listed here.
    return [*__all__, "__version__", *filter(_importlib_util.find_spec, _NEED_EXTRAS)]
