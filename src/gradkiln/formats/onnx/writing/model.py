"""`save`: trace a function and write it as an ONNX file."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gradkiln.compiler.rewrites.native_types import native_array
from gradkiln.core.body import Body
from gradkiln.core.context import pristine
from gradkiln.core.dim import Dim, UndecidableError
from gradkiln.core.dtypes import is_complex, is_half
from gradkiln.core.node import Node, Type, placeholder
from gradkiln.core.shapes import normalize_axis
from gradkiln.formats.onnx.module import OnnxModule
from gradkiln.formats.onnx.values import UnsupportedError, tensor_of
from gradkiln.formats.onnx.writing.control import guarded
from gradkiln.formats.onnx.writing.reals import in_real_types
from gradkiln.formats.onnx.writing.writer import OPSET, Model, described, needed_nodes
from gradkiln.formats.storage import PathLike, write_atomically
from gradkiln.graph.capture import plain_call
from gradkiln.graph.modes import check_mode
from gradkiln.graph.naming import StateNames, result_names
from gradkiln.nn.module import Module
from gradkiln.staging.arguments import Arguments, Kind, flatten, is_opaque_in_a_file
from gradkiln.staging.sizing import feed_names
from gradkiln.staging.trace import Trace
from gradkiln.staging.tracing import trace_for_a_file
from gradkiln.tensors.operands import Parameter, eagerly
from gradkiln.tensors.tensor import Tensor, value_of

Axes = Mapping[str, Mapping[int, str]]


def _has_keys(structure: Any) -> bool:
    return any(isinstance(key, str) for path in structure.paths() for key in path)


def _names(role: str, given: Sequence[str] | None, own: Sequence[Any], found: list[str], keyed: bool) -> list[str]:
    """The names given, or those of a loaded model's `own` ports, or for entries of dicts those `found` in Python."""
    count = len(found)
    if given is None:
        if len(own) == count or keyed:
            return [port.name for port in own] if len(own) == count else found
        return [role] if count == 1 else [f"{role}_{number}" for number in range(count)]
    if keyed and count > 1:  # The entries are taken in sorted order, which is seldom the one that was written.
        raise ValueError(f"onnx.save: the {role}s are named after their keys, as {found}; leave {role}_names out")
    if isinstance(given, str) or len(given) != count or not all(name and isinstance(name, str) for name in given):
        raise ValueError(f"onnx.save: got {role}_names={given!r}; pass a list of {count} names, one for each {role}")
    return list(given)


def _name_sizes(arguments: Arguments, names: list[str], batch: bool, axes: Axes) -> dict[str, tuple[str, int]]:
    """Give the arguments' dynamic axes named sizes. Returns where each size is first found."""
    if strangers := sorted(axes.keys() - set(names)):
        raise ValueError(f"onnx.save: dynamic_axes has {strangers}, but the inputs are {names}; outputs follow those")
    found: dict[str, tuple[str, int]] = {}
    examples: dict[str, int] = {}
    for slot, (name, node) in enumerate(zip(names, arguments.nodes)):
        shape: list[Any] = list(node.shape)
        own = axes.get(name, {0: "batch"} if batch and shape else {})
        if not isinstance(own, Mapping) or not all(label and isinstance(label, str) for label in own.values()):
            raise TypeError(f"onnx.save: got {own!r} in dynamic_axes; name each axis, as in {{0: 'batch'}}")
        for axis, label in own.items():
            axis = normalize_axis(f"onnx.save: dynamic_axes[{name!r}]", axis, node.ndim)
            if examples.setdefault(label, node.shape[axis]) != node.shape[axis]:
                raise ValueError(
                    f"onnx.save: the size {label!r} is {examples[label]} in {found[label][0]!r} but "
                    f"{node.shape[axis]} in {name!r}; say with dynamic_axes which axes vary"
                )
            if list(map(arguments.kinds.__getitem__, arguments.inputs))[slot] is Kind.GUEST:
                raise UnsupportedError(
                    f"onnx.save: {name!r} is a tensor of PyTorch, whose sizes cannot vary in a file; save it with "
                    "fixed sizes, or use torch.onnx.export"
                )
            shape[axis] = Dim(label)
            found.setdefault(label, (name, axis))
        arguments.nodes[slot] = placeholder(tuple(shape), node.dtype)
    return found


def _culprit(error: Exception) -> str:
    """The innermost layer that was running when `error` was raised."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    layers = [owner for owner in owners if isinstance(owner, Module)]
    if not layers:
        return "the function"
    name = next((name for name, layer in layers[0].named_modules() if layer is layers[-1]), "")
    return f"the {type(layers[-1]).__name__} layer{f' {name!r}' if name else ''}"


def _trace(function: Callable[..., Any], arguments: Arguments, varying: list[str]) -> Trace:
    try:
        trace = trace_for_a_file("onnx.save", function, arguments)
    except (TypeError, ValueError) as error:
        if not varying or type(error) not in (TypeError, UndecidableError, ValueError):
            raise
        raise type(error)(
            f"onnx.save: {_culprit(error)} cannot be traced while the sizes {varying} vary; if it needs one of them "
            f"as a number, leave that axis out of the dynamic ones. The cause: {error}"
        ) from error
    kept = {(id(state.owner), state.name) for state in trace.state}
    if trace.updates or trace.gradients_after or any((id(owner), name) in kept for owner, name, _ in trace.stores):
        raise UnsupportedError(
            "onnx.save: the function changes state, such as weights, running statistics or the random stream, and an "
            "ONNX model cannot; call model.eval() first, or pass the state in and out"
        )
    check_mode("onnx.save", trace, lambda: trace_for_a_file("onnx.save", function, arguments))
    if not trace.result_count or any(leaf is not None for leaf in trace.returned.leaves):
        others = [leaf for leaf in trace.returned.leaves if leaf is not None]
        raise TypeError(f"onnx.save: the function must return tensors and nothing else, not {others or None!r:.80}")
    return trace


def save(
    function: Callable[..., Any],
    *example_arguments: Any,
    path: PathLike,
    dynamic_batch: bool = False,
    dynamic_axes: Axes | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write a function or module, as it runs on arguments like these, as an ONNX model of opset 18.

    Arrays, tensors and floats become inputs, in order, and the tensors returned become outputs. With
    `dynamic_batch` the first axis of every input may have any size. `dynamic_axes`, such as
    `{"tokens": {0: "batch", 1: "time"}}`, decides that for the inputs it names.
    """
    function, positional, keywords = plain_call(function, example_arguments, {})
    with eagerly():
        leaves, structure = flatten((positional, keywords), is_opaque_in_a_file)
        plain = [leaf.detach() if type(leaf) in (Tensor, Parameter) else leaf for leaf in leaves]
        arguments = Arguments(*structure.unflatten(plain))
        ports = (function.inputs, function.outputs) if isinstance(function, OnnxModule) else ((), ())
        inputs = _names("input", input_names, ports[0], feed_names(function, arguments), _has_keys(structure))
        axes = _name_sizes(arguments, inputs, dynamic_batch, dynamic_axes or {})
        trace = _trace(function, arguments, list(axes))
        returned = trace.returned.structure
        outputs = _names("output", output_names, ports[1], result_names(returned), _has_keys(returned))
        if len({*inputs, *outputs}) != len(inputs) + len(outputs):
            raise ValueError(f"onnx.save: the inputs {inputs} and outputs {outputs} must all have different names")
        names = StateNames([function], [trace])
        weights = [names.of(state.tensor, "weight") for state in trace.state]
        model = Model([*inputs, *outputs, *weights])
        model.axes = axes
        content = _serialized(_graph(model, trace, weights, inputs, outputs))
    write_atomically("onnx.save", path, content)


def _in_file(given: Node, real: Node) -> Type:
    return given.type if is_half(given.dtype) else real.type


def _graph(model: Model, trace: Trace, weights: list[str], inputs: list[str], outputs: list[str]) -> onnx.GraphProto:
    arrays: dict[str, np.ndarray] = {}
    operands: list[Any] = list(inputs)
    for state, name in zip(trace.state, weights):
        if name in (*inputs, *outputs) or name in arrays:
            name = model.fresh(name)
        array = value_of("onnx.save", state.tensor)
        arrays[name] = native_array(array) if is_complex(array.dtype) else array
        operands.append(name)
    given = Body(trace.body.inputs, trace.body.outputs[: len(outputs)], trace.body.effects)
    with pristine(recording=0):
        body = in_real_types(given)
    taken, returned = list(map(_in_file, given.inputs, body.inputs)), list(map(_in_file, given.outputs, body.outputs))
    writer = model.outermost()
    operands = [writer.cast(name, dtype, node.dtype) for name, (_, dtype), node in zip(operands, taken, body.inputs)]
    results = [
        writer.cast(guarded(writer, name), node.dtype, dtype)
        for name, node, (_, dtype) in zip(writer.inline(body, operands), body.outputs, returned)
    ]
    if model.problems:
        listed = ", ".join(f"{problem} (at {line})" for problem, line in model.problems.items())
        raise UnsupportedError(
            f"onnx.save: ONNX cannot express {listed}; compute that outside the model, or use gk.export_c"
        )
    model.nodes += [helper.make_node("Identity", [result], [name]) for result, name in zip(results, outputs)]
    nodes, used = needed_nodes(model.nodes, outputs)
    arrays = {name: array for name, array in arrays.items() if name in used}
    if sum(array.nbytes for array in arrays.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError("onnx.save: the weights take more than the 2 GB that one ONNX file holds; save it in parts")
    return helper.make_graph(
        nodes,
        "main",
        described(inputs, taken[: len(inputs)]),
        described(outputs, returned),
        [tensor_of(array, name) for name, array in arrays.items()],
    )


def _serialized(graph: onnx.GraphProto) -> bytes:
    opsets = [helper.make_opsetid("", OPSET)]
    version = helper.find_min_ir_version_for(opsets)
    content = helper.make_model(
        graph, opset_imports=opsets, ir_version=version, producer_name="gradkiln"
    ).SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    return content
