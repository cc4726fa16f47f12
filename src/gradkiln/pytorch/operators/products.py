"""Products of matrices and vectors."""

from __future__ import annotations

from typing import Any

from gradkiln.functions import namespace as gk
from gradkiln.pytorch.operators.elementwise import scaled
from gradkiln.pytorch.operators.table import rule
from gradkiln.tensors.tensor import Tensor

rule("mm", "bmm", "mv", "dot")(lambda x, y: gk.matmul(x, y))
rule("vdot")(lambda x, y: gk.matmul(gk.conj(x), y))


def _added(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    product = scaled(product, alpha)
    return product if type(beta) in (int, float, bool, complex) and beta == 0 else product + scaled(x, beta)


rule("addmm", "baddbmm", "addmv")(lambda x, a, b, *, beta, alpha: _added(x, gk.matmul(a, b), beta, alpha))
rule("addbmm")(lambda x, a, b, *, beta, alpha: _added(x, gk.einsum("nij,njk->ik", a, b), beta, alpha))
