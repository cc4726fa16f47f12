"""float16 and bfloat16 as native code holds them: the sixteen bits, in a uint16."""

from __future__ import annotations

from gradkiln.core.dtypes import as_stored_dtype, float32, uint16
from gradkiln.primitives.definition import Elementwise, define_elementwise

_COST = 4


def _define(name: str) -> tuple[Elementwise, Elementwise]:
    return (
        define_elementwise(
            f"from_{name}",
            lambda bits: bits.view(as_stored_dtype(name, name)).astype(float32),
            {"u": f"gk_from_{name}({{0}})"},
            result=float32,
            cost=_COST,
        ),
        define_elementwise(
            f"to_{name}",
            lambda x: x.astype(as_stored_dtype(name, name)).view(uint16),
            f"gk_to_{name}({{0}})",
            result=uint16,
            cost=_COST,
        ),
    )


_BOTH = {name: _define(name) for name in ("float16", "bfloat16")}
WIDEN, NARROW = ({name: pair[place] for name, pair in _BOTH.items()} for place in range(2))
