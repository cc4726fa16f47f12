"""`eigh`, `svd` and `qr` by a call back to PyTorch, whose signs depend on the LAPACK that it was built with."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gradkiln.core.dtypes import part_of
from gradkiln.core.node import Node, Type, apply_many
from gradkiln.core.primitive import Primitive
from gradkiln.primitives.linalg.factorizations import EIGH, QR, SVD, of_finite
from gradkiln.pytorch.private import unrecorded
from gradkiln.tensors.tensor import Tensor, wrap


def factored_by_pytorch(function: str, a: Node, option: str | bool) -> list[Tensor]:
    """`torch.linalg.<function>(a, option)`. PyTorch's own autograd differentiates it, so the node has no rules."""
    return list(map(wrap, apply_many(PYTORCH_FACTORS, [a], {"kind": function, "option": option})))


def _infer(a: Node, kind: str, option: str | bool) -> list[Type]:
    if kind == "qr":
        return QR.infer(a, complete=option == "complete")
    types = list(SVD.infer(a, full=option) if kind == "svd" else EIGH.infer(a))
    types[kind == "svd"] = types[kind == "svd"][0], part_of(a.dtype)  # The values are real.
    return types


def _call(a: np.ndarray, kind: str, option: str | bool) -> list[np.ndarray]:
    with unrecorded():
        factors = getattr(torch.linalg, kind)(torch.from_numpy(a.copy()), option)
        return [factor.numpy(force=True) for factor in factors]


def _evaluate(a: np.ndarray, **params: Any) -> list[np.ndarray]:
    """PyTorch's `qr` takes NaN. For the others it is the rules that raise."""
    return (_call if params["kind"] == "qr" else of_finite(_call))(a, **params)


PYTORCH_FACTORS = Primitive("pytorch_factors", _infer, _evaluate, many=True, fallible=True)
