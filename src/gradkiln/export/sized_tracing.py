"""Tracing an exported function with run-time sizes, and padding it to their maxima."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from gradkiln.compiler.rewrites.pad_sizes import pad_sizes
from gradkiln.core import dim
from gradkiln.core.body import Body
from gradkiln.core.context import describe_source
from gradkiln.core.devices import CPU, moved
from gradkiln.core.dim import Dim
from gradkiln.core.node import constant
from gradkiln.export.limits import Limits, Questions, limits_of, resized
from gradkiln.staging.arguments import Arguments, Kind
from gradkiln.staging.guests import bridge
from gradkiln.staging.python.watcher import CannotUndo
from gradkiln.staging.sizing import Request
from gradkiln.staging.trace import Trace
from gradkiln.staging.tracing import trace_call
from gradkiln.tensors.tensor import Tensor, wrap

_REMEDY = "leave the size out of dynamic_axes"


def _refuse_numbers(questions: Questions) -> None:
    if questions.needed:
        raise ValueError(
            f"export_c: the size {min(questions.needed)!r} is taken as a Python number at "
            f"{describe_source(questions.needed_at)}, so the C would serve that number alone. Compute with "
            f"gk.asarray(size), loop with gk.scan, or {_REMEDY}"
        )


def _with_sizes(questions: Questions, step: Callable[[], Any]) -> Any:
    """Take a step that works at fixed sizes, so that only their varying can be at fault."""
    try:
        result = step()
    except (Exception, CannotUndo) as error:
        _refuse_numbers(questions)
        reason = str(error) or "the function uses an iterator or has an effect"
        raise ValueError(
            f"export_c: the sizes {list(questions.sizes)} cannot all vary: {reason}. Change that, or {_REMEDY}"
        ) from error
    _refuse_numbers(questions)
    return result


def trace_with_request(
    function: Callable[..., Any], arguments: Arguments, request: Request, changing: Iterable[Tensor]
) -> Trace:
    """For a function that has been traced on these arguments at their own sizes."""
    sizes = request.sizes_for(function, arguments)
    if sizes is None:
        raise ValueError("export_c: an example is empty along one of its dynamic_axes; give one with some entries")
    sizes.example = questions = Questions(sizes.example.sizes)
    return _with_sizes(questions, lambda: trace_call(function, arguments, None, changing, sizes))


def arguments_at(trace: Trace, sizes: dict[str, int]) -> tuple[Any, Any]:
    """The trace's positional and keyword arguments, cut short or repeated to other sizes."""
    arguments, shapes = trace.arguments, trace.sizes.shapes  # type: ignore[union-attr]
    leaves = list(arguments.leaves)
    for position, slot in arguments.inputs.items():
        if slot in shapes:
            node = arguments.nodes[slot]
            leaves[position] = array = resized(moved(node.value, CPU), dim.bind(shapes[slot], sizes))
            if isinstance(given := arguments.leaves[position], Tensor):
                leaves[position] = wrap(constant(array)).requires_grad_(given.requires_grad)
            elif arguments.kinds[position] is Kind.GUEST:
                leaves[position] = bridge().from_array(array).requires_grad_(given.requires_grad)
    return arguments.structure.unflatten(leaves)


def padded(name: str, trace: Trace, body: Body, trace_at: Callable[[tuple[Any, ...]], Trace]) -> tuple[Body, Limits]:
    """`body`, a part of the trace, for the maxima and with the sizes as its last inputs; and the sizes it serves."""
    sizes: Any = trace.sizes

    def works_at(other: dict[str, int]) -> bool:
        positional, _ = arguments_at(trace, other)
        try:
            trace_at(positional)
        except Exception:
            return False
        return True

    result = _with_sizes(sizes.example, lambda: pad_sizes(body, sizes.bounds, sizes.example))
    varying = [size for node in body.outputs for size in node.shape if isinstance(size, Dim)]
    return result, limits_of(name, sizes.example, sizes.bounds, varying, works_at)
