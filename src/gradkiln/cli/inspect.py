"""`gradkiln inspect`: a summary, listing or picture of any file that the library reads."""

from __future__ import annotations

import argparse
import collections
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gradkiln as gk
from gradkiln.core.node import describe_type
from gradkiln.formats.kinds import file_kind


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="summarise or draw a file",
        description="Summarise a graph file, a safetensors checkpoint, a KANN, ONNX or TFLite model, or IDX data.",
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--nodes", action="store_true", help="also list every node")
    parser.add_argument("--draw", metavar="OUT", help="write a picture: .svg, .png or .pdf, or Graphviz text as .dot")
    parser.set_defaults(run=run)


def _section(title: str, entries: Iterable[Any]) -> Iterator[str]:
    if lines := [str(entry) for entry in entries]:
        yield f"{title}:"
        yield from (f"  {line if line.isprintable() else repr(line)}" for line in lines)


def _typed(name: Any, value: Any) -> str:
    return f"{name}: {describe_type(value.shape, value.dtype)}"


def _tally(counts: Mapping[str, int]) -> Iterator[str]:
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    yield from _section("operations", [", ".join(f"{count} {name}" for name, count in ranked)] if ranked else [])


def _weights(module: Any) -> Iterator[str]:
    count = sum(int(parameter.size) for parameter in module.parameters())
    yield from _section(f"parameters ({count:,} values)", [_typed(*pair) for pair in module.named_parameters()])
    yield from _section("other state", [_typed(*pair) for pair in module.named_buffers()])


def _contents(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _contents(f"{name}/{key}" if name else str(key), entry)
    else:
        yield _typed(name or "tensor", value) if hasattr(value, "shape") else f"{name} = {value!r:.60}"


def _graph(loaded: Any) -> Iterator[str]:
    if isinstance(loaded, gk.graph.Function):
        graph, nodes = loaded.graph, loaded._wiring.plan.order
        yield "a function in a graph file"
        yield from _section("inputs", loaded.inputs)
        yield from _section("outputs", _contents("result", loaded.outputs))
        yield from _weights(loaded)
    else:
        graph, nodes = loaded, loaded.nodes()
        yield "a graph in a graph file"
        yield from _section("placeholders", [_typed(*pair) for pair in graph.placeholders.items()])
        computed = {name: node for name, node in graph.names.items() if node not in graph.leaves}
        yield from _section("named tensors", [_typed(*pair) for pair in computed.items()])
        variables = map(_typed, graph.variable_names(), graph.variables)
        yield from _section(f"variables ({graph.parameter_count:,} trainable values)", variables)
    yield from _tally(collections.Counter(node.primitive.name for node in nodes if node.inputs))


def _kann(model: Any, every_node: bool) -> Iterator[str]:
    nodes = model.describe_nodes()

    def line(number: int) -> str:
        record, shape = nodes[number]
        operands = f"({', '.join(map(str, record.operands))})" if record.operands else ""
        notes = [f"label {record.label}"] if record.label else []
        notes += [] if record.state is None else [f"carried to {record.state}"]
        return ", ".join([f"node {number}: {describe_type(shape, gk.float32)} = {record.kind}{operands}", *notes])

    yield f"a KANN model of {len(nodes)} nodes; shapes are for one step and a batch of one"
    for role in ("input", "truth", "output", "cost"):
        yield from _section(role, map(line, model.find(role)))
    yield from _section("pivots", map(line, model.pivots))
    yield from _weights(model)
    yield from _tally(collections.Counter(record.kind for record, _ in nodes if record.operands))
    if model.trailer:
        yield f"{len(model.trailer):,} bytes follow the model"
    if every_node:
        yield from _section("nodes", map(line, range(len(nodes))))


def _loaded(title: str, model: Any) -> Iterator[str]:
    yield title
    yield from _section("inputs", model.inputs)
    yield from _section("outputs", model.outputs)
    grids = getattr(model, "quantization", {}).items()
    yield from _section(
        "quantisation", [f"{name}: scale {scale:.9g}, zero point {zero}" for name, (scale, zero) in grids]
    )
    yield from _weights(model)
    yield from _tally(model.operator_counts())


def _write_picture(picture: Any, path: Path) -> None:
    import graphviz

    from gradkiln.formats.storage import write_atomically

    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("dot", "gv", "pdf", "png", "svg"):
        raise ValueError(f"inspect: got --draw {path}; end the name in .svg, .png, .pdf or .dot")
    try:
        write_atomically("inspect", path, picture.source.encode() if kind in ("dot", "gv") else picture.pipe(kind))
    except graphviz.ExecutableNotFound:
        raise OSError("inspect: Graphviz's `dot` program is missing; install it, or draw to a .dot file") from None


def run(arguments: argparse.Namespace) -> int:
    from gradkiln.formats.graph_file.file import VERSION_KEY
    from gradkiln.formats.storage import read_safetensors

    path, kind = arguments.file, file_kind("inspect", arguments.file)
    subject: Any = None
    if kind == "kann":
        lines = _kann(subject := gk.kann.load(path), arguments.nodes)
    elif kind == "onnx":
        lines = _loaded("an ONNX model", subject := gk.onnx.load(path))
    elif kind == "tflite":
        lines = _loaded("a TensorFlow Lite model", subject := gk.tflite.load(path))
    elif kind == "idx":
        lines = iter([_typed("IDX data", gk.data.read_idx(path))])
    elif VERSION_KEY in read_safetensors("inspect", path)[1]:
        lines = _graph(subject := gk.load_graph(path))
    else:
        lines = iter(["a checkpoint", *_section("contents", _contents("", gk.load(path)))])
    if subject is None and (arguments.draw or arguments.nodes):
        raise ValueError(f"inspect: {path} holds arrays but no graph, so there are no nodes to list or draw")
    print(f"{path}: " + "\n".join(lines))
    if arguments.draw or (arguments.nodes and kind != "kann"):
        example = subject.example_inputs() if kind in ("kann", "onnx", "tflite") else ()
        if arguments.nodes and kind != "kann":
            print("\n".join(_section("nodes", gk.graph.listing(subject, *example).split("\n"))))
        if arguments.draw:
            _write_picture(gk.graph.draw(subject, *example), Path(arguments.draw))
    return 0
