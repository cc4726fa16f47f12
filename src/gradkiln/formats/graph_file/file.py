"""`gk.save_graph` and `gk.load_graph`: a safetensors file whose metadata describes the graph in JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradkiln.core.node import PLACEHOLDER, Node
from gradkiln.formats.checkpoints import GRAPH_VERSION_KEY
from gradkiln.formats.graph_file import operations as read
from gradkiln.formats.graph_file.nodes import MOST_NODES, Reader, Writer
from gradkiln.formats.graph_file.operations import require
from gradkiln.formats.storage import PathLike, check_version, read_safetensors, write_safetensors
from gradkiln.graph import marks
from gradkiln.graph.capture import from_callable
from gradkiln.graph.function import Function
from gradkiln.graph.graph import Graph
from gradkiln.graph.plan import check_leaves
from gradkiln.graph.session import Session
from gradkiln.tensors.operands import Parameter, eagerly
from gradkiln.tensors.scope import StreamPosition
from gradkiln.tensors.tensor import Tensor, read_in, value_of, wrap

FORMAT_VERSION = 1
VERSION_KEY, GRAPH_KEY = GRAPH_VERSION_KEY, "gradkiln.graph"
_KINDS: dict[str, type[Tensor]] = {"stream": StreamPosition, "parameter": Parameter, "tensor": Tensor}
_PLAIN = (type(None), bool, int, float, str)


def _encode_results(value: Any, writer: Writer) -> Any:
    if isinstance(value, Tensor):
        return {"node": writer.positions[read_in(None, value)]}
    if isinstance(value, dict) and all(type(key) in _PLAIN for key in value):
        return {"dict": [[key, _encode_results(entry, writer)] for key, entry in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode_results(entry, writer) for entry in value]}
    if type(value) not in _PLAIN:
        raise TypeError(
            f"save_graph: the function returns a {type(value).__name__}, which a file cannot hold; return tensors and "
            "numbers in tuples, lists or dicts"
        )
    return value


def _decode_results(entry: Any, reader: Reader, depth: int = 0) -> Any:
    def decode(inner: Any) -> Any:
        return _decode_results(inner, reader, depth + 1)

    require(depth < 64, "the results are nested too deeply")
    match entry:
        case {"node": position}:
            return reader.graph.adopt(reader.tensor(position))
        case {"dict": pairs}:
            return dict(read.sequence(read.record(_plain, decode))(pairs))
        case {"list": entries}:
            return list(read.sequence(decode)(entries))
        case {"tuple": entries}:
            return read.sequence(decode)(entries)
    return _plain(entry)


def _plain(value: Any) -> Any:
    require(type(value) in _PLAIN, f"{value!r:.40} is not a number or text")
    return value


def _label(value: Any) -> str | int:
    return value if type(value) is int else read.text(value)


def _describe(subject: Graph | Function) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    graph = subject if isinstance(subject, Graph) else subject.graph
    wiring = None if isinstance(subject, Graph) else subject._wiring
    nodes = graph.nodes([] if wiring is None else wiring.roots)
    check_leaves("save_graph", graph, nodes)
    if wiring is None and all(node.primitive is PLACEHOLDER for node in nodes):
        raise ValueError("save_graph: no result of this graph has a name; give those to keep one with graph.name")
    writer = Writer(graph, nodes)
    variables = []
    for position, (name, tensor) in enumerate(zip(graph.variable_names(), graph.variables)):
        key = f"variable.{position}.{name}"
        writer.arrays[key] = value_of("save_graph", tensor)
        kind = next(kind for kind, own in _KINDS.items() if isinstance(tensor, own))
        variables.append([key, kind, tensor.requires_grad])
    number = writer.positions
    description = {
        "variables": variables,
        "nodes": writer.entries,
        "names": [[name, number[node]] for name, node in graph.names.items()],
        "labels": [[label, number[node]] for label, node in graph.labels],
        "constants": writer.numbers(graph.constant_nodes),
        "effects": writer.numbers(graph.effects),
        "links": [writer.numbers(link) for link in graph.links.items()],
        "function": wiring
        and {
            "inputs": writer.numbers(wiring.feeds),
            "actions": writer.numbers(wiring.actions),
            "results": _encode_results(subject.outputs, writer),  # type: ignore[union-attr]
        },
    }
    return description, writer.arrays


def _rebuild(description: Any, arrays: Mapping[str, np.ndarray]) -> Graph | Function:
    require(type(description) is dict, "the description is not an object")
    require(len(description["nodes"]) <= MOST_NODES, f"it has more than {MOST_NODES:,} nodes")
    graph = Graph()
    reader = Reader(graph, arrays)
    for value, kind, trained in read.sequence(read.record(reader.array, read.text, read.flag))(
        description["variables"]
    ):
        require(kind in _KINDS, f"{kind!r:.40} is not a kind of variable")
        graph.add_variable(wrap(value, _KINDS[kind]).requires_grad_(trained))
    read.sequence(reader.add)(description["nodes"])
    for name, node in read.sequence(read.record(read.text, reader.tensor))(description["names"]):
        graph.set_name("name", name, node)
    graph.labels += read.sequence(read.record(_label, reader.tensor))(description["labels"])
    graph.constant_nodes += read.sequence(reader.tensor)(description["constants"])
    require(all(node.inputs and node.primitive.name == "identity" for node in graph.constant_nodes), "a bad constant")
    graph.effects += read.sequence(reader.effect)(description["effects"])
    graph.pools += [node for node in reader.nodes if node.primitive is marks.OVER_TIME]
    for state, value in read.sequence(read.record(reader.tensor, reader.tensor))(description["links"]):
        require(state.primitive is marks.STATE and state.type == value.type, "a recurrent state does not fit its value")
        graph.links[state] = value
    check_leaves("the graph", graph, graph.nodes())
    if (function := description["function"]) is None:
        return graph.with_variables(graph.variables)  # What is added later reads the variables afresh.
    require(type(function) is dict, "the function is not an object")
    inputs = [graph.adopt(node) for node in read.sequence(reader.tensor)(function["inputs"])]
    actions: tuple[Node, ...] = read.sequence(reader.node)(function["actions"])
    return Function(graph, inputs, _decode_results(function["results"], reader), actions)


def save_graph(subject: Any, path: PathLike, /, *example: Any, **keywords: Any) -> None:
    """Write a computation with its weights and random state to one file, atomically.

    `subject` is a `Graph` or `Session`, of which the named and labelled tensors are kept; or a function or module,
    followed by example arguments. A compiled function needs none once it has been called.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"save_graph: got {type(path).__name__} as the path; call it as gk.save_graph(subject, path, *examples)"
        )
    with eagerly():
        if isinstance(subject, Session):
            if (graph := subject.graph) is None:
                raise ValueError("save_graph: this session has no graph yet; make it with Session(graph)")
            subject = graph.with_variables(
                [
                    wrap(read_in(None, subject[own]), type(own)).requires_grad_(own.requires_grad)
                    for own in graph.variables
                ]
            )
        if callable(subject) and (example or keywords or not isinstance(subject, Function)):
            subject = from_callable("save_graph", subject, example, keywords, for_a_file=True)
        elif example or keywords or not isinstance(subject, Graph | Function):
            raise TypeError(
                f"save_graph: got {type(subject).__name__}; pass a Graph or Session alone, or a function or module "
                "with example arguments"
            )
        description, arrays = _describe(subject)
        encoded = json.dumps(description, separators=(",", ":"))
        try:
            _rebuild(json.loads(encoded), arrays)
        except ValueError as error:
            raise ValueError(f"save_graph: the graph goes beyond what a file may hold: {error}") from None
    write_safetensors("save_graph", path, arrays, {VERSION_KEY: str(FORMAT_VERSION), GRAPH_KEY: encoded})


def load_graph(path: PathLike) -> Any:
    """Read what `gk.save_graph` wrote: a `graph.Graph`, or for a function or module a `graph.Function`.

    Nothing in the file is executed, and every operation in it is checked.
    """
    name = os.fspath(path)
    arrays, metadata = read_safetensors("load_graph", path, widen=False)
    if VERSION_KEY not in metadata:
        raise ValueError(f"load_graph: {name} holds arrays but no graph; read it with gk.load")
    check_version("load_graph", path, metadata[VERSION_KEY], FORMAT_VERSION)
    try:
        with eagerly():
            return _rebuild(json.loads(metadata[GRAPH_KEY]), arrays)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"load_graph: {name} is not a valid graph file: {problem}") from None
