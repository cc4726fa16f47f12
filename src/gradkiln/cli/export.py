"""`gradkiln export`: a saved graph, or an ONNX, TensorFlow Lite or KANN model, as C."""

from __future__ import annotations

import argparse
import importlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradkiln.cli.wiring import wired
from gradkiln.core import dim
from gradkiln.core.dtypes import is_float, is_half
from gradkiln.formats.kinds import file_kind
from gradkiln.functions.creation import zeros_like
from gradkiln.tensors import tree
from gradkiln.tensors.stateful import Stateful


def add_command(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write a saved graph, or an ONNX, TensorFlow Lite or KANN model, as C",
        description="Write a model as one C file and its header. Sizes that the file leaves open are 1 unless given.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="a file of gk.save_graph, ONNX, TensorFlow Lite or KANN, whatever its name")
    add("-o", "--folder", metavar="DIR", required=True, help="where to write; it is made if need be")
    add("--name", default="model", help="of the files, and the prefix of the symbols (default: %(default)s)")
    add("--size", metavar="NAME=N", action="append", default=[], help="an open size, as in batch=8 or steps=50")
    add("--max-size", metavar="NAME=N", action="append", default=[], help="an open size that varies, and its maximum")
    add("--shape", metavar="INPUT=N,N", action="append", default=[], help="an input's whole shape, as in x=1,3,32,32")
    add("--output", metavar="NAME", action="append", default=[], help="a result to keep; the default is all")
    add("--fix", metavar="INPUT=V,V", action="append", default=[], help="a constant for an input, as in sr=16000")
    add("--state", metavar="OUTPUT=INPUT", action="append", default=[], help="a result that is the next call's input")
    add("--stream", action="store_true", help="of a recurrent KANN model: one step a call, with the rest as state")
    add("--weights", choices=("const", "file"), default="const", help="in the C file (default), or in one of their own")
    add("--keep-half", action="store_true", help="of ONNX and TensorFlow Lite: do not widen 16-bit float weights")
    add("--self-test", action="store_true", help="also write a program that checks the C against Python")
    add("--target", default="host", help="the widest processor: host (default), avx512, avx2, sse, neon, wasm, scalar")
    parser.set_defaults(run=run)


def _assignments(option: str, texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    found = {}
    for text in texts:
        name, _, numbers = text.rpartition("=")
        parts = [part.strip() for part in numbers.split(",")]
        if not name or not all(part.isdecimal() for part in parts) or (option != "--shape" and len(parts) > 1):
            example = "x=1,3,32,32" if option == "--shape" else "batch=8"
            raise ValueError(f"export: got {option} {text!r}; write it as in {option} {example}")
        found[name] = tuple(map(int, parts))
    return found


class _Sizes(dict[str, int]):
    """Notes which sizes were asked for. One that was not given is 1."""

    def __init__(self, given: Mapping[str, int]) -> None:
        super().__init__()
        self.given = given

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, self.given.get(name, 1))


def _numbers(option: str, texts: Sequence[str]) -> dict[str, int]:
    return {name: value for name, (value,) in _assignments(option, texts).items()}


def _dynamic_axes(inputs: Sequence[Any], most: Mapping[str, int]) -> dict[str, dict[int, str]]:
    """The axes that have one of these sizes, under the names that `export_c` has for the entries of one dict."""
    axes: dict[str, dict[int, str]] = {}
    names: dict[str, None] = {}
    for name, declared, _ in inputs:
        for axis, size in enumerate(declared or ()):
            label = size or "?" if isinstance(size, str | None) else dim.size_name(size)
            if label is None and (inside := dim.names_in(size) & most.keys()):
                raise ValueError(f"export: the input {name!r} has the size {size}; fix {min(inside)!r} with --size")
            if label is not None:
                names[label] = None
                if label in most:
                    axes.setdefault(f"input0_{name}", {})[axis] = label
    if strangers := [name for name in most if name not in names]:
        raise ValueError(f"export: got --max-size for {strangers}, but the open sizes are {list(names)}")
    return axes


def _examples(
    inputs: Sequence[Any], arguments: argparse.Namespace, most: dict[str, int]
) -> OrderedDict[str, np.ndarray]:
    """Floats and int8 are random, so that a self-test sees the weights at work. Other integers are 0, a valid index."""
    shapes = _assignments("--shape", arguments.shape)
    sizes = _Sizes(most | _numbers("--size", arguments.size))
    random, examples = np.random.default_rng(0), OrderedDict()
    for name, declared, dtype in inputs:
        if declared is None and name not in shapes:
            raise ValueError(f"export: the file has no shape for the input {name!r}; give one with --shape")
        shape = shapes.pop(name, None) or [
            sizes[size or "?"] if isinstance(size, str | None) else dim.bind(size, sizes) for size in declared
        ]
        whole = random.integers(-128, 128, shape) if dtype == np.int8 else np.zeros(shape)
        examples[name] = (random.random(shape) if is_float(dtype) else whole).astype(dtype)
    if shapes:
        raise ValueError(f"export: got --shape for {list(shapes)}, but the inputs are {list(examples)}")
    if strangers := [name for name in sizes.given if name not in sizes and name not in most]:
        raise ValueError(f"export: got --size for {strangers}, but the open sizes are {list(sizes)}")
    if assumed := [f"{name}=1" for name in sizes if name not in sizes.given]:
        print(f"Taking {', '.join(assumed)}; --size or --shape sets others, and --max-size lets them vary")
    return examples


def _chosen(available: Sequence[str], wanted: Sequence[str]) -> list[str]:
    if strangers := [name for name in wanted if name not in available]:
        raise ValueError(f"export: got --output {strangers[0]!r}, but the results with names are {list(available)}")
    return list(wanted or available)


def _open_graph(path: Path, wanted: Sequence[str]) -> tuple[Any, Any]:
    from gradkiln.formats.graph_file.file import load_graph
    from gradkiln.graph import Graph, marks
    from gradkiln.graph.plan import Plan

    graph = load_graph(path)
    if not isinstance(graph, Graph):
        if wanted:
            raise ValueError("export: this file holds a function, whose results are all kept; leave --output out")
        return graph, graph.inputs
    if graph.pools:
        graph = graph.unroll(*["steps" if place == 0 else f"steps{place + 1}" for place in range(len(graph.pools))])
    results = [name for name, node in graph.names.items() if not marks.is_feed(node) and not marks.is_read(node)]
    labelled = {graph.node(tensor) for tensor in graph.find("output")}
    names = _chosen(results, wanted) if wanted else [name for name in results if graph.node(name) in labelled]
    outputs: Any = OrderedDict((name, name) for name in names) or graph.find("output")
    if not outputs and len(results) != 1:
        raise ValueError(f"export: say with --output which of the graph's results to keep: {results}")
    outputs = outputs or {results[0]: results[0]}
    needed = set(Plan("export", graph, list(map(graph.node, tree.flatten(outputs)[0]))).missing)
    function = graph.function(
        [name for name, feed in graph.placeholders.items() if graph.node(feed) in needed], outputs
    )
    return function, function.inputs


def _open_model(kind: str, path: Path, wanted: Sequence[str], widen: bool) -> tuple[Any, Any]:
    model = importlib.import_module(f"gradkiln.{kind}").load(path, widen=widen).eval()
    if not widen and not any(is_half(tensor.dtype) for tensor in model.state_dict().values()):
        raise ValueError("export: got --keep-half, but the file has no float16 or bfloat16 weights; leave it out")
    for name, (scale, zero) in getattr(model, "quantization", {}).items():
        print(f"A byte q of {name!r} stands for (q {'-+'[zero < 0]} {abs(zero)}) * {scale:.9g}")
    available = [port.name for port in model.outputs]
    names = _chosen(available, wanted)

    def by_name(*inputs: Any) -> Any:
        results = dict(zip(available, tree.flatten(model(*inputs))[0]))
        return OrderedDict((name, results[name]) for name in names)

    by_name.quantization = getattr(model, "quantization", None)  # type: ignore[attr-defined]
    return by_name, model.inputs


class _Stream(Stateful):
    """A recurrent KANN model that takes one step a call."""

    def __init__(self, model: Any, examples: Sequence[np.ndarray]) -> None:
        self.model = model
        following = model.step(*examples)[1]
        if not following:
            raise ValueError("export: got --stream, but the model is not recurrent; leave it out")
        if computed := [number for number in following if not hasattr(model, f"node_{number}")]:
            raise ValueError(f"export: got --stream, but the state starts from node {computed[0]}, which is computed")
        self.numbers = tuple(following)
        self.memory = tuple((zeros_like(following[number]) + model[number]).detach() for number in following)

    def __call__(self, *inputs: Any) -> Any:
        output, following = self.model.step(*inputs, state=dict(zip(self.numbers, self.memory)))
        self.memory = tuple(following[number] for number in self.numbers)
        return output


def run(arguments: argparse.Namespace) -> None:
    from gradkiln.export.api import export_c
    from gradkiln.formats.kann.model import load

    path = Path(arguments.file)
    kind = file_kind("export", arguments.file)
    if kind == "idx":
        raise ValueError(f"export: {path} holds IDX data; pass a graph file, or an ONNX, TensorFlow Lite or KANN model")
    if arguments.stream and kind != "kann":
        raise ValueError("export: --stream is for KANN models; for other formats use --state OUTPUT=INPUT")
    if arguments.keep_half and kind not in ("onnx", "tflite"):
        raise ValueError("export: --keep-half is for ONNX and TensorFlow Lite models; other files keep their types")
    if arguments.output and kind == "kann":
        raise ValueError("export: a KANN model's outputs have no names and are all kept; leave --output out")
    if arguments.state and kind == "kann":
        raise ValueError("export: a KANN model's outputs have no names; use --stream in the place of --state")
    if kind == "kann":
        model = load(path)
        if model.pca is not None:
            print("The input is this bundle's PCA matrix times the raw features; gk.kann.load(FILE).pca has it")
        inputs = [
            own._replace(shape=own.shape[1:]) if arguments.stream and own.shape[:1] == (dim.Dim("steps"),) else own
            for own in model.inputs
        ]
    else:
        carried = [name for text in arguments.state for name in text.split("=")[:1]]
        wanted = list(dict.fromkeys(arguments.output + carried)) if arguments.output else []
        if kind in ("onnx", "tflite"):
            model, inputs = _open_model(kind, path, wanted, not arguments.keep_half)
        else:
            model, inputs = _open_graph(path, wanted)
    most = _numbers("--max-size", arguments.max_size)
    axes, examples = _dynamic_axes(inputs, most), _examples(inputs, arguments, most)
    function = _Stream(model, list(examples.values())) if arguments.stream else model
    if arguments.fix or arguments.state:
        function, examples = wired(function, examples, arguments.fix, arguments.state)
        if bound := [name for name in axes if name.removeprefix("input0_") not in examples]:
            name = bound[0].removeprefix("input0_")
            raise ValueError(f"export: {name!r} is fixed or is state, so its size cannot vary; use --size for it")
    options = {name: getattr(arguments, name) for name in ("name", "weights", "self_test", "target")}
    options |= {"dynamic_axes": axes, "max_sizes": most}

    def exported(*named: Any) -> Any:
        return function(*named[0].values())

    exported.quantization = getattr(model, "quantization", None)  # type: ignore[attr-defined]
    print(export_c(exported, examples, path=arguments.folder, **options))
