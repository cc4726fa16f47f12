"""Tensors and automatic differentiation that compile a whole training step to one native call."""

from __future__ import annotations

import importlib
from typing import Any

from gradkiln.array import namespace as _namespace
from gradkiln.array.autograd import enable_grad, is_grad_enabled, no_grad
from gradkiln.array.namespace import *  # noqa: F403
from gradkiln.array.tensor import Tensor
from gradkiln.staging.function import jit
from gradkiln.training import launcher as _launcher
from gradkiln.transforms.control_flow import checkpoint, cond, fori_loop, scan, switch, while_loop
from gradkiln.transforms.differentiation import (
    grad,
    hessian,
    hvp,
    jacfwd,
    jacobian,
    jacrev,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
)
from gradkiln.transforms.vectorizing import vmap

__version__ = "0.1.0"

__all__ = [
    "Tensor",
    "checkpoint",
    "cond",
    "enable_grad",
    "fori_loop",
    "grad",
    "hessian",
    "hvp",
    "is_grad_enabled",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "no_grad",
    "scan",
    "stop_gradient",
    "switch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
__all__ += _namespace.__all__

# Imported on first use, to keep `import gradkiln` quick: name -> the module that defines it, or None for a submodule.
_LAZY: dict[str, str | None] = {
    # One line each.
    "get_num_threads": "gradkiln.backends.c.runtime",
    "set_num_threads": "gradkiln.backends.c.runtime",
    "ShapeDtypeStruct": "gradkiln.transforms.host",
    "check_grads": "gradkiln.transforms.checking_gradients",
    "custom_jvp": "gradkiln.transforms.custom",
    "custom_vjp": "gradkiln.transforms.custom",
    "define_elementwise": "gradkiln.transforms.custom_elementwise",
    "io_callback": "gradkiln.transforms.host",
    "least_squares": "gradkiln.training.least_squares",
    "maximize": "gradkiln.training.minimize",
    "minimize": "gradkiln.training.minimize",
    "pure_callback": "gradkiln.transforms.host",
    "debug": None,
    "graph": None,
    "kann": None,
    "load_graph": "gradkiln.formats.graph_file",
    "save_graph": "gradkiln.formats.graph_file",
    "linalg": None,
    "nn": None,
    "onnx": None,
    "optim": None,
    "data": None,
    "distributed": None,
    "save": "gradkiln.formats.checkpoints",
    "load": "gradkiln.formats.checkpoints",
    "export_c": "gradkiln.formats.c_export.export",
    "fit": "gradkiln.training.fit",
    "Callback": "gradkiln.training.history",
    "History": "gradkiln.training.history",
    "random": None,
}

# A rank may fail long before it trains, as when it reads its data, and the others must not wait for it.
if _launcher.has_other_ranks():
    _launcher.abort_on_uncaught_exceptions()


def __getattr__(name: str) -> Any:
    if name in ("fft", "complex64", "complex128"):
        raise AttributeError(f"gradkiln.{name}: complex numbers and FFT are out of scope; use NumPy's or SciPy's")
    if name not in _LAZY:
        raise AttributeError(f"module 'gradkiln' has no attribute {name!r}")
    home = _LAZY[name]
    value = getattr(importlib.import_module(home), name) if home else importlib.import_module(f"gradkiln.{name}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY})
