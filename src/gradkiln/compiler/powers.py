"""Taking a power once where several are likely to be equal, though only the running program can tell.

An optimiser raises its decay rate to each parameter's count of steps, and those counts nearly always agree.
"""

from __future__ import annotations

from gradkiln.compiler.program import Expression, Kernel, Program, Stage, walk
from gradkiln.primitives.transcendental import power

_UNLESS_KNOWN = Stage("pow", "{1} == {2} ? {3} : pow{f}({0}, {1})", power.cost)
"""Of a base and an exponent, and an earlier exponent of that base with its result."""


def share_powers(program: Program) -> None:
    for kernel in walk(program.statements):
        if not isinstance(kernel, Kernel) or kernel.points > 1:
            continue
        latest: dict[Expression, Expression] = {}
        for expression in kernel.expressions:
            if expression.operation is power and expression.dtype.kind == "f":
                base = expression.operands[0]
                if (earlier := latest.get(base)) is not None:
                    expression.operation = _UNLESS_KNOWN
                    expression.operands += (earlier.operands[1], earlier)
                latest[base] = expression
