import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gradkiln as gk
from gradkiln import nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def test_a_nest_comes_back_as_it_was(path):
    matrix = np.arange(6.0).reshape(2, 3)
    plain = {"none": None, 1: [0.1, float("inf"), 2**70, True], "1": ("é\n", ()), "empty": {}}
    views = {"transposed": gk.tensor(matrix).T, "spread": gk.broadcast_to(gk.tensor(2), (3,)), "none": gk.ones((0, 2))}
    colliding = {"a/b": gk.tensor(True), "a": {"b": gk.tensor(3, dtype=gk.uint64)}}
    gk.save({"plain": plain, "views": views, "array": matrix.astype(">f4")[:, ::2], **colliding}, path)
    loaded = gk.load(path)
    assert loaded["plain"] == plain and list(loaded) == ["plain", "views", "array", "a/b", "a"]
    for name, view in views.items():
        np.testing.assert_array_equal(loaded["views"][name].numpy(), view.numpy(), strict=True)
    np.testing.assert_array_equal(loaded["array"], matrix.astype("float32")[:, ::2], strict=True)
    assert (loaded["a/b"].item(), loaded["a"]["b"].item(), loaded["a"]["b"].dtype) == (True, 3, gk.uint64)


def test_one_tensor_loads_into_a_parameter(path):
    gk.save(gk.tensor([1.0, 2.0]), path)
    parameter = nn.Parameter(gk.zeros(2))
    assert gk.load(path, into=parameter).tolist() == parameter.tolist() == [1, 2] and parameter.requires_grad


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_weights_move_to_and_from_torch(path, precision):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    theirs = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(getattr(torch, precision))
    save_file(theirs.state_dict(), path)
    ours = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    assert gk.load(path, into=ours)["0.weight"].dtype == gk.float32
    gk.save(ours, path)
    torch.testing.assert_close(load_file(path), dict(theirs.float().state_dict()), rtol=0, atol=0)


def test_any_cut_or_changed_byte_is_refused(path):
    gk.save({"weight": gk.tensor([1.0, 2.0]), "epoch": 3}, path)
    whole = path.read_bytes()
    for position in range(len(whole)):
        flipped = bytearray(whole)
        flipped[position] ^= 1
        for content in (whole[:position], flipped):
            path.write_bytes(content)
            with pytest.raises(ValueError, match=path.name):
                gk.load(path)


def test_files_of_other_kinds_are_named(path):
    with pytest.raises(FileNotFoundError, match=r"load: cannot read .*saved"):
        gk.load(path)
    path.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(ValueError, match="pickle"):
        gk.load(path)
    safetensors.numpy.save_file({}, path, {"gradkiln.checkpoint_version": "2"})
    with pytest.raises(ValueError, match="format version 2"):
        gk.load(path)
    header = b'{"z":{"dtype":"F8_E4M3","shape":[1],"data_offsets":[0,1]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(ValueError, match=r"'z' .* has type F8_E4M3"):
        gk.load(path)


def test_a_mismatch_names_the_key_and_changes_nothing(path):
    gk.save({"random": gk.random, "first": nn.Linear(2, 2), "second": nn.Linear(2, 3)}, path)
    targets = {"random": gk.random, "first": nn.Linear(2, 2), "second": nn.Linear(2, 4)}
    before = targets["first"].weight.tolist(), gk.random.get_state()
    with pytest.raises(ValueError, match=r"(?s)\['second'\] does not fit.*weight"):
        gk.load(path, into=targets)
    with pytest.raises(ValueError, match=r"holds the states \['random', 'first', 'second'\]; say which"):
        gk.load(path, into=targets["first"])
    with pytest.raises(ValueError, match="has no 'third'"):
        gk.load(path, into={"first": targets["first"], "third": targets["second"]})
    assert (targets["first"].weight.tolist(), gk.random.get_state()) == before


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    gk.save([1], path)
    with pytest.raises(TypeError, match="function at 'model/loss'"):
        gk.save({"model": {"loss": lambda: 0}}, path)
    with pytest.raises(TypeError, match="cannot store the datetime64"):
        gk.save(np.datetime64("2020-01-01", "ns"), path)
    with pytest.raises(TypeError, match=r"gk.save\(obj, path\)"):
        gk.save(path, {})
    with pytest.raises(FileNotFoundError, match="create its folder"):
        gk.save([2], path.parent / "missing" / "file")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        gk.save([2], path)
    assert gk.load(path) == [1] and list(path.parent.iterdir()) == [path]


SETUP = """
import gradkiln as gk
from gradkiln import nn, optim

model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 1))
optimizer = optim.Adam(model.parameters(), lr=0.1)
schedule = optim.lr_scheduler.LinearLR(optimizer, 0.2)
everything = {"model": model, "optimizer": optimizer, "schedule": schedule, "random": gk.random}

@gk.jit
def step():
    optimizer.zero_grad()
    (model(gk.random.normal(size=(5, 3))) ** 2).sum().backward()
    optimizer.step()

def two_steps():
    for _ in range(2):
        step()
        schedule.step()
"""
RESUME = """
import itertools, sys

for number, order in enumerate(itertools.permutations(everything)):
    gk.load(sys.argv[1], into={key: everything[key] for key in order})
    two_steps()
    gk.save(everything, f"{sys.argv[1]}.{number}")
assert step.compile_count == 1
"""


def test_resuming_in_a_new_process_in_any_order_gives_the_same_bits(path):
    run = {}
    exec(SETUP, run)
    run["two_steps"]()
    gk.save(run["everything"], path)
    run["two_steps"]()
    subprocess.run([sys.executable, "-c", SETUP + RESUME, path], check=True)
    gk.save(run["everything"], path)
    for number in range(24):
        np.testing.assert_equal(*map(safetensors.numpy.load_file, (f"{path}.{number}", path)))
    assert gk.load(f"{path}.0")["schedule"]["last_epoch"] == 4


def test_an_array_loads_into_a_tensor_unless_its_fractions_would_be_lost(path):
    gk.save(np.array([1.5, 2.0]), path)
    floats, integers = gk.zeros(2), gk.tensor([0, 0])
    gk.load(path, into=floats)
    with pytest.raises(ValueError, match=r"got float64\[2\] for a tensor of int64\[2\]"):
        gk.load(path, into=integers)
    assert (floats.tolist(), integers.tolist()) == ([1.5, 2], [0, 0])


@pytest.mark.parametrize(
    ("name", "load"),
    [("checkpoint_1.safetensors", gk.load), ("fit_1.safetensors", gk.load), ("graph_1.gk", gk.load_graph)],
)
def test_damage_to_the_key_of_the_sum_is_refused_in_stored_files(name, load, path):
    content = (Path(__file__).parent / "stored" / name).read_bytes()
    path.write_bytes(content.replace(b"gradkiln.sha256", b"gradkiln.sha257"))
    with pytest.raises(ValueError, match="checksum is missing"):
        load(path)


def test_the_metadata_names_the_format_that_hugging_face_asks_for(path):
    gk.save(nn.Linear(2, 2), path)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format"] == "pt"


def tied(layers):
    model = layers.Sequential(layers.Embedding(3, 3), layers.Linear(3, 3), layers.Linear(3, 3))
    model[1].weight = model[2].weight = model[0].weight
    return model


def test_tied_weights_that_are_stored_once(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_model

    torch.manual_seed(0)
    theirs, ours = tied(torch.nn), tied(nn)
    save_model(theirs, str(path))
    assert "1.weight" not in gk.load(path, into=ours)
    np.testing.assert_allclose(ours(np.arange(3)).numpy(), theirs(torch.arange(3)).detach(), 1e-5, 1e-6)
    assert ours[2].weight is ours[0].weight


def test_any_one_name_of_a_tied_weight_is_enough(path):
    model, state = tied(nn), dict(tied(nn).state_dict())
    del state["0.weight"], state["1.weight"]
    gk.save({"model": state}, path)
    gk.load(path, into={"model": model})
    assert model[0].weight.tolist() == state["2.weight"].tolist()


def test_a_weight_that_was_a_slice_of_another_is_not_guessed(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_model

    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2))
    theirs[1].weight = torch.nn.Parameter(theirs[0].weight[1:])
    save_model(theirs, str(path))
    with pytest.raises(ValueError, match=r"missing keys \['1.weight'\]"):
        gk.load(path, into=nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)))


def test_different_values_for_a_tied_weight_are_refused(path):
    model = tied(nn)
    gk.save(model, path)
    gk.load(path, into=model)
    gk.save({**model.state_dict(), "2.weight": gk.zeros((3, 3))}, path)
    with pytest.raises(ValueError, match=r"different values for '0.weight' and '2.weight'"):
        gk.load(path, into=model)
