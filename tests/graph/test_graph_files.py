import copy
import importlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import graph, nn, optim
from gradkiln.cli import main
from gradkiln.core.primitive import PRIMITIVES
from gradkiln.formats.graph_file.file import GRAPH_KEY, VERSION_KEY
from gradkiln.formats.graph_file.operations import OPERATIONS
from gradkiln.formats.storage import write_safetensors

HERE = Path(__file__).parent
X = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)
LABELS = np.arange(6) % 2


def close(actual, expected):
    assert_allclose(np.asarray(actual.detach()), np.asarray(expected), rtol=1e-4, atol=1e-6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.gk"


def test_a_training_step_goes_on_in_a_process_without_its_code(path):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))
    optimizer = optim.Adam(model.parameters(), lr=0.1)

    @gk.jit
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    step(X, LABELS)
    gk.save_graph(step, path)
    script = (
        "import sys, gradkiln as gk; step = gk.load_graph(sys.argv[1]); "
        f"print([step({X.tolist()}, labels={LABELS.tolist()}).item() for _ in range(3)]); "
        "gk.save_graph(step, sys.argv[1])"
    )
    printed = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert_allclose(json.loads(printed), [step(X, LABELS).item() for _ in range(3)], rtol=1e-4)
    loaded = gk.load_graph(path)
    assert list(map(str, loaded.inputs)) == ["x: float32[6, 3]", "labels: int64[6]"]
    assert model.state_dict().keys() < loaded.state_dict().keys()
    close(loaded.state_dict()["3.weight"], model[3].weight.detach())


def test_a_loaded_module_is_trained_like_the_original(path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    gk.save_graph(model, path, X)
    loaded = gk.load_graph(path)
    assert list(loaded.state_dict()) == list(model.state_dict())
    twin = copy.deepcopy(loaded)
    slopes = gk.grad(lambda module: F.cross_entropy(module(X), LABELS))(loaded)
    for module in (model, loaded):
        F.cross_entropy(module(X), LABELS).backward()
        optim.SGD(module.parameters(), lr=1).step()
    for name, parameter in model.named_parameters():
        close(loaded.get_parameter(name), parameter.detach())
        close(slopes.get_parameter(name), parameter.grad)
        close(twin.get_parameter(name), (parameter + parameter.grad).detach())
    with pytest.raises(ValueError, match=r"'input' has shape \(2, 3\), but it needs \(6, 3\)"):
        loaded(X[:2])
    with pytest.raises(TypeError, match=r"it takes \(input: float32\[6, 3\]\)"):
        loaded(X, X)


def test_nested_arguments_results_and_state_in_an_attribute(path):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = gk.zeros(3)

        def forward(self, batch, scale, power):
            self.total = self.total + batch["x"].sum(axis=0) ** power * scale
            return {"total": self.total, "more": (batch["y"], None, "text", [3])}

    gk.save_graph(Running(), path, {"x": X, "y": LABELS}, 1.0, power=2)
    loaded = gk.load_graph(path)
    assert [each.name for each in loaded.inputs] == ["batch_x", "batch_y", "scale"]
    loaded({"y": LABELS, "x": X}, 1.0)
    found = loaded(X, LABELS, scale=2.0)
    close(found["total"], 3 * X.sum(axis=0) ** 2)
    assert found["more"][1:] == (None, "text", [3]) and found["more"][0].tolist() == LABELS.tolist()


def test_a_session_with_its_graph(path):
    with graph.Graph() as network:
        x = graph.label(graph.placeholder("x", (None, 3)), "input", 7)
        w, mode = graph.variable("w", [1.0, 2.0, 3.0]), graph.variable("mode", True)
        loss = graph.name(((graph.switch(mode, x, F.dropout(x, 0.5)) * w)[: x.shape[0] // 2] ** 2).mean(), "loss")
        graph.name(graph.assign(w, w - graph.constant(0.1) * graph.gradients(loss, w)), "train")
        gk.debug.check(x < 100, "x is too large")
    session = graph.Session(network)
    session.run("train", {x: X})
    gk.save_graph(session, path)
    loaded = gk.load_graph(path)
    assert (loaded.parameter_count, loaded.constant_count, len(loaded.find("input", 7))) == (3, 1, 1)
    other = graph.Session(loaded)
    for _ in range(2):
        assert_array_equal(other.run("train", {"x": X}), session.run("train", {"x": X}))
    with pytest.raises(AssertionError, match="too large"):
        other.run("train", {"x": X + 200})


def test_every_built_in_operation_is_stored_or_deliberately_not():
    importlib.import_module("gradkiln.distributed")  # It defines some.
    importlib.import_module("gradkiln.eager.layer")
    left_out = {name for name in PRIMITIVES.keys() - OPERATIONS.keys() if not name.startswith("user_")}
    on_the_host = {"transfer", "pure_callback", "io_callback", "all_reduce", "sum_shards", "shard_mean"}
    left_out -= {"pytorch_factors"}  # It is defined only once PyTorch code has been traced.
    compiler_only = {"formula", "packed_convolution", "packed_depthwise", "to_strips", "lu_panel", "lu_strips"}
    compiler_only |= {"attention_forward", "attention_backward", "packed_mixed", "direct_windows", "fft_of_parts"}
    compiler_only |= {name for name in left_out if name.endswith(("float16", "half numbers"))}
    assert left_out == {"constant", "placeholder", "released", "eager_layer", *on_the_host, *compiler_only}
    assert OPERATIONS.keys() <= PRIMITIVES.keys()


def test_what_cannot_be_saved(path):
    cube = gk.define_elementwise("cube", lambda x: x**3, "{0} * {0} * {0}", lambda x: 3 * x * x)
    path.write_bytes(b"earlier")
    for function, message in [(cube, "operation cube"), (lambda x: gk.debug.print("{}", x), "io_callback")]:
        with pytest.raises(TypeError, match=message):
            gk.save_graph(function, path, X)
    with pytest.raises(ValueError, match=r"graph\.name"):
        gk.save_graph(graph.Graph(), path)
    assert path.read_bytes() == b"earlier"

    rounded = gk.custom_jvp(gk.round)
    rounded.defjvp(lambda primals, tangents: (gk.round(primals[0]), tangents[0]))
    gk.save_graph(rounded, path, X)
    close(gk.load_graph(path)(X), X.round())
    with pytest.raises(TypeError, match="custom derivative"):
        gk.grad(lambda x: gk.load_graph(path)(x).sum())(X)


def crafted(path, *nodes, version="1", name="x"):
    """A file by hand, whose function takes a matrix and indices and returns the last node."""
    feeds = [
        {"op": "feed", "name": name, "shape": [2, 3], "dtype": "float32"},
        {"op": "feed", "name": "i", "shape": [1], "dtype": "int64"},
    ]
    description = {key: [] for key in ("variables", "names", "labels", "constants", "effects", "links")}
    description["nodes"] = [*feeds, *nodes]
    description["function"] = {"inputs": [0, 1], "actions": [], "results": {"node": len(nodes) + 1}}
    write_safetensors("test", path, {}, {VERSION_KEY: version, GRAPH_KEY: json.dumps(description)})
    return gk.load_graph(path)


def test_indices_are_checked_and_text_stays_out_of_c(path):
    words = '*/ "); abort(); /*'
    check = {"op": "checked_index", "in": [1], "size": 99, "wrap": False, "message": words}
    loaded = crafted(path, check, {"op": "gather", "in": [0, 2]}, name=words)
    close(loaded(X[:2], [1]), X[1:2])
    with pytest.raises(IndexError, match="index 50 in a graph file is out of range"):
        loaded(X[:2], [50])
    assert "abort" not in gk.jit(loaded).source(X[:2], np.array([1]))


ARGUMENT = {"op": "argument", "shape": [2, 3], "dtype": "float32"}


def doubling_bodies(depth):
    nodes = [ARGUMENT, {"op": "sin", "in": [2]}]
    for _ in range(depth):
        last = len(nodes) + 1
        call = {"op": "call", "in": [2], "bodies": [[[2], [last], []]]}
        nodes += [call, call, *[{"op": "result", "in": [last + k], "index": 0} for k in (1, 2)]]
        nodes.append({"op": "add", "in": [last + 3, last + 4]})
    return nodes


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([{"op": "pure_callback", "in": [0]}], "not an operation that a file may hold"),
        ([{"op": "sin", "in": [2]}], "not an integer from 0 to 1"),
        ([{"op": "sin", "in": [0, 0]}], "cannot take 2 operands"),
        ([{"op": "sin", "in": [0], "code": "x"}], "needs exactly"),
        ([{"op": "reshape", "in": [0], "shape": ["6); abort("]}], "not an integer"),
        ([{"op": "reshape", "in": [0], "shape": [-2, -3]}], "negative"),
        ([{"op": "broadcast_to", "in": [0], "shape": [2**40, 2, 3]}], "limits"),
        ([{"op": "slice", "in": [0], "place": [[1, 1], [0, 1]], "shape": [2, 3]}], "does not fit"),
        ([{"op": "assemble", "in": [0, 0, 0], "places": [[[0, 1], [0, 1]]] * 2}], "overlap"),
        ([{"op": "cholesky", "in": [0]}], "cholesky cannot take"),
        ([{"op": "where", "in": [0, 0, 0]}], "where cannot take"),
        ([{"op": "cast", "in": [0], "dtype": "object"}], "not a data type"),
        ([{"op": "call", "in": [], "bodies": [[[], [0], []]]}], "its own arguments"),
        ([ARGUMENT], "another graph or trace"),
        (doubling_bodies(30), "more than 1,000,000 nodes"),
    ],
)
def test_bad_nodes_are_refused(path, nodes, message):
    with pytest.raises(ValueError, match=message):
        crafted(path, *nodes)


def test_other_files_are_explained(path):
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        crafted(path, version="2")
    gk.save({"w": gk.ones(2)}, path)
    with pytest.raises(ValueError, match=r"gk\.load"):
        gk.load_graph(path)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("options", [["400"], pytest.param(["3000", "--compile", "0.3"], marks=pytest.mark.slow)])
def test_damaged_files_give_an_error_or_a_model(options):
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GRADKILN_THREADS": "1"}  # Each reserves address space.
    command = [sys.executable, HERE / "fuzz_readers.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, env=one_thread)
    assert done.returncode == 0, done.stdout[-20:] + done.stderr


def test_inspect(path, tmp_path, capsys):
    def inspect(*arguments):
        status, captured = main(["inspect", *map(str, arguments)]), capsys.readouterr()
        return captured.err if status else captured.out

    model = nn.Linear(3, 2)
    gk.save_graph(model, path, X)
    assert all(part in inspect(path, "--nodes") for part in ["input: float32[6, 3]", "(8 values)", "= contract("])
    assert "last: float32[3]" in inspect(HERE.parent / "formats/stored/graph_1.gk")
    gk.save({"model": model, "epoch": 3}, path)
    assert "model/weight: float32[2, 3]\n" in inspect(path) and "no graph" in inspect(path, "--nodes")
    assert "uint8[" in inspect(next(Path(gk.__file__).parent.rglob("t10k-labels*.gz")))
    assert "is not a graph file" in inspect(__file__) and "No such file" in inspect(tmp_path / "absent")
    pytest.importorskip("graphviz"), pytest.importorskip("onnx")
    gk.onnx.save(model, X, path=path)
    assert "an ONNX model" in inspect(path, "--draw", tmp_path / "picture.dot")
    assert "float32[2, 3]" in (tmp_path / "picture.dot").read_text()


def test_names_that_a_module_uses_get_an_underscore(path):
    with graph.Graph() as built:
        parts = [graph.variable(name, 1.0) for name in ("inputs.weight", "a", "a.b", "__deepcopy__", "graph")]
        graph.name(sum(parts), "total")
    gk.save_graph(built.function([], "total"), path)
    loaded = copy.deepcopy(gk.load_graph(path))
    assert set(loaded.state_dict()) == {"inputs_.weight", "a", "a_.b", "deepcopy__", "graph_"} and loaded() == 5
    with pytest.raises(ValueError, match=r"holds a graph; read it with gk\.load_graph"):
        gk.load(path)


def test_pickling_is_refused_with_advice(path):
    gk.save_graph(nn.Linear(3, 2), path, X)
    loaded = gk.load_graph(path)
    for subject in (loaded, loaded.graph, graph.Session(loaded.graph)):
        assert type(copy.copy(subject)) is type(subject)
        with pytest.raises(TypeError, match=r"cannot be pickled; write it with gk\.save_graph"):
            pickle.dumps(subject)


def test_a_dict_is_matched_by_its_keys(path):
    gk.save_graph(lambda batch: batch["x"] - batch["y"], path, {"x": X, "y": X})
    with pytest.raises(TypeError, match="in the place of 'batch_x'"):
        gk.load_graph(path)({"z": X, "y": X})
    gk.save_graph(lambda batch: batch["x"] * 2, path, {"x": X})
    close(gk.load_graph(path)({"x": X}), X * 2)
