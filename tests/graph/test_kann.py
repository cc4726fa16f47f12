import gzip
import struct

import numpy as np
import pytest
from graph.kann_files import every_operator, leaf, node, packed

import gradkiln as gk
from gradkiln import graph, kann, optim
from gradkiln.cli import main

_MODELS = """adder conv1d_pool conv2d_pad gru losses mlp mlp_dropout_layernorm rnn rnn_pool seq2seq shape_ops textgen
vae rspamd/gelu_attn rspamd/symbols quirks/concat_grad quirks/conv1d_pad_grad quirks/conv2d_top_pad
quirks/pool_left_pad quirks/select_two_steps"""
MODELS = _MODELS.split()
ALWAYS_COMPILED = ["conv1d_pool", "rnn", "quirks/pool_left_pad"]


def close(actual, expected):
    np.testing.assert_allclose(
        np.asarray(actual), expected, rtol=1e-4, atol=1e-5, strict=np.ndim(expected) > 0 and hasattr(expected, "dtype")
    )


def numbered(stored, prefix):
    return {int(key.removeprefix(prefix)): stored[key] for key in stored if key.startswith(prefix)}


def sample(folder, name):
    return kann.load(folder / "kann" / f"{name}.kan"), dict(np.load(folder / "kann" / f"{name}.npz"))


def compare(model, stored, wrap=lambda function: function, mode="", noise="noise_"):
    (cost,) = model.find("cost")

    def evaluate(feeds, draws):
        results = model.evaluate(feeds, unroll=tuple(stored["unroll"]), noise=draws)
        results[cost].backward()
        return results

    results = wrap(evaluate)(numbered(stored, "input_") | numbered(stored, "truth_"), numbered(stored, noise))
    outputs = numbered(stored, f"{mode}output_") | {cost: stored[f"{mode}cost"]}
    assert results.keys() == outputs.keys()
    for number, expected in outputs.items():
        close(results[number].detach(), expected)
    gradients = numbered(stored, "exact_grad_") or numbered(stored, f"{mode}grad_")
    assert len(gradients) == len(list(model.parameters()))
    for number, expected in gradients.items():
        close(np.zeros_like(expected) if model[number].grad is None else model[number].grad, expected)


def test_the_list_has_every_sample(reference_data):
    folder = reference_data / "kann"
    assert sorted(MODELS) == sorted(
        path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.kan")
    )


@pytest.mark.parametrize("name", MODELS)
def test_outputs_cost_gradients_and_bytes(reference_data, tmp_path, name):
    model, stored = sample(reference_data, name)
    for number, value in numbered(stored, "value_").items():
        np.testing.assert_array_equal(model[number].numpy(), value)
    compare(model, stored)
    model.save(tmp_path / "again.kan")
    assert (tmp_path / "again.kan").read_bytes() == (reference_data / "kann" / f"{name}.kan").read_bytes()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ALWAYS_COMPILED else [pytest.mark.slow]) for name in MODELS]
)
def test_compiled(reference_data, name):
    compare(*sample(reference_data, name), gk.jit)


def test_training_mode_with_the_stored_masks(reference_data):
    model, stored = sample(reference_data, "mlp_dropout_layernorm")
    compare(model.train(), stored, mode="train_", noise="train_mask_")
    (x,) = numbered(stored, "input_").values()
    assert not np.array_equal(model(x).numpy(), model(x).numpy())


@pytest.mark.parametrize(("left", "right"), [(400958, 737471), (123456789, 987654321)])
def test_adder_adds(reference_data, left, right):
    model, _ = sample(reference_data, "adder")
    bits = np.array([[[left >> step & 1, right >> step & 1]] for step in range(64)], np.float32)
    output = model(bits).numpy()[:, 0]
    assert sum(int(high > low) << step for step, (low, high) in enumerate(output)) == left + right


@pytest.mark.parametrize("name", ["rnn", "gru", "textgen"])
def test_step_by_step_and_with_open_sizes(reference_data, name):
    model, stored = sample(reference_data, name)
    (x,), (expected,) = numbered(stored, "input_").values(), numbered(stored, "output_").values()
    state = None
    for inputs, wanted in zip(x, expected):
        output, state = model.step(inputs, state=state)
        close(output.detach(), wanted)
    if name == "rnn":
        with graph.Graph():
            (described,) = model.inputs
            y = model(graph.placeholder("x", described.shape))
        close(graph.Session().run(y, {"x": x}), expected)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_last_step_of_an_open_length(tmp_path, steps):
    records = [leaf((1, 1), roles=1), leaf((1, 1), flag=2), node(1, (0, 1), state=1)]
    model = opened(tmp_path, packed([*records, node(12, (2,), (-1,), roles=2, flag=4)], [0]))
    with graph.Graph() as network:
        y = model(graph.placeholder("x", ("steps", None, 1)))
    x = np.ones((steps, 2, 1), np.float32)
    for function in (model, network.function(["x"], y)):
        close(gk.vjp(function, x)[0], [[1 if steps == 2 else steps]] * 2)  # Of two steps, KANN takes the first.


def opened(tmp_path, content, name="model.kan"):
    (tmp_path / name).write_bytes(content)
    return kann.load(tmp_path / name)


def regression(order="<"):
    records = [leaf((1, 2), roles=1, order=order), leaf((1, 2), flag=1, order=order)]
    records += [node(3, (0, 1), roles=2, order=order), leaf((1, 1), roles=4, order=order)]
    return packed([*records, node(29, (2, 3), roles=8, order=order)], [1, 10], order) + b"tail"


@pytest.mark.parametrize(
    ("operator", "params", "x", "second", "expected"),
    [
        (1, (), [[0, 0, 0], [0, 0, 0]], [[1], [2]], [[1, 2, 1], [2, 1, 2]]),
        (18, (3, 1, 0, 0), [[[1, 2, 3, 4, 5]]], [[[1, 10, 100]]], [[[123, 234, 345]]]),
        (19, (3, 1, 1, 1), [[[9, 1, 2, 3, 4]]], None, [[[9, 2, 3, 4, 4]]]),
        (28, (3, 1, 1, 1), [[[1, 2, 3, 4, 5]]], None, [[[4 / 3, 7 / 3, 10 / 3, 13 / 3, 5]]]),
        (28, (2, 2, 0, 1), [[[1, 2, 3, 4, 5]]], None, [[[1.5, 3.5, 5]]]),
        (32, (), [[0, 1e-10, 2e-10], [0.1, 0.1, 0.1]], None, [[-1.2247449, 0, 1.2247449], [0, 0, 0]]),
        (30, (0, -1, 1), [[1, 2]], None, [[[1], [2]]]),
        (22, (), [[0]], [[1]], 20.723266),
    ],
)
def test_published_values(tmp_path, operator, params, x, second, expected):
    records = [leaf(np.shape(x), roles=1)] + ([] if second is None else [leaf(np.shape(second), flag=2)])
    records.append(node(operator, range(len(records)), params, roles=2))
    close(opened(tmp_path, packed(records, () if second is None else second))(np.float32(x)), expected)


def test_the_floor_of_a_cross_entropy_keeps_its_slope(tmp_path):
    model = opened(tmp_path, packed([leaf((1, 1), roles=1), leaf((1, 1), flag=2), node(22, (0, 1), roles=2)], [1]))
    close(gk.grad(model)(gk.zeros((1, 1))), [[-1e9]])


def test_two_pivots_over_one_recurrence_go_on_from_each_other(tmp_path):
    records = [leaf((1, 1), roles=1), leaf((1, 1), flag=2), node(1, (0, 1), state=1)]
    records += [node(12, (2,), (-1,), roles=2, flag=4), node(35, (2,), roles=2, flag=4)]
    x = np.arange(1, 8, dtype=np.float32).reshape(7, 1, 1)
    results = opened(tmp_path, packed(records, [100])).evaluate({0: x}, unroll=(3, 4))
    close(results[3], [[106]])
    close(results[4][:, 0, 0], [110, 115, 121, 128])


@pytest.mark.parametrize("shared", [False, True])
def test_steps_share_their_noise_only_when_flagged(tmp_path, shared):
    records = [leaf((1, 8), roles=1), node(24, (0,), [0] * 8, flag=0x10 * shared), node(35, (1,), roles=2, flag=4)]
    steps = opened(tmp_path, packed(records))(np.ones((4, 2, 8), np.float32)).numpy()
    assert len(np.unique(steps)) == (16 if shared else 64)


@pytest.mark.parametrize("order", "<>")
def test_training_further_and_saving(tmp_path, order):
    model = opened(tmp_path, regression(order))
    assert list(map(str, model.inputs)) == ["input_0: float32[batch, 2]"]
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    x, truth = np.eye(2, dtype=np.float32), np.float32([[3], [4]])

    @gk.jit
    def step(x, truth):
        optimizer.zero_grad()
        model.evaluate({0: x, 3: truth})[4].backward()
        optimizer.step()

    step(x, truth)
    model.save(tmp_path / "new.kan")
    assert (tmp_path / "new.kan").read_bytes() == regression(order)[:-12] + np.array(
        [2, 7], f"{order}f4"
    ).tobytes() + b"tail"
    assert model.evaluate({0: x}).keys() == {2}


def test_packed_files(tmp_path):
    zstandard, msgpack = pytest.importorskip("zstandard"), pytest.importorskip("msgpack")
    frame = zstandard.compress(regression())
    matrix = zstandard.compress(struct.pack("<4i2f", 2, 2, 2, 1, 5, 6))
    bundle = msgpack.packb({"magic": "RNM1", "ann_data": frame, "pca_data": matrix, "name": "rule"})
    for content in (gzip.compress(regression()), frame, bundle):
        model = opened(tmp_path, content, "packed")
        model.save(tmp_path / "plain.KAN")
        assert (tmp_path / "plain.KAN").read_bytes() == regression()
        model.save(tmp_path / "again")
        assert (tmp_path / "again").read_bytes()[:2] == content[:2]
        close(kann.load(tmp_path / "again")([[1.0, 2.0]]).detach(), [[21]])
        with pytest.raises(ValueError, match="damaged"):
            opened(tmp_path, content[:-3])
    close(kann.load(tmp_path / "again").pca, [[5], [6]])


def test_the_compressed_sample(reference_data):
    pytest.importorskip("zstandard")
    compare(kann.load(reference_data / "kann/rspamd/symbols.kan.zst"), sample(reference_data, "rspamd/symbols")[1])


def test_errors_name_the_node(tmp_path):
    model = opened(tmp_path, regression())
    for feeds, unroll, message in [
        ({0: np.ones((3, 5))}, None, r"node 0 has shape \(3, 5\), but it needs \(3, 2\)"),
        ({0: np.ones((3, 2)), 3: np.ones((2, 1))}, None, r"node 3 has shape \(2, 1\), but it needs \(3, 1\)"),
        ({}, None, "no feed for node 0"),
        ({1: np.ones((1, 2))}, None, r"among the nodes \[0, 3\]"),
        ({0: np.ones((3, 2))}, (4,), "for each of the pivots"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.evaluate(feeds, unroll)
    for content, message in [
        (b"hello", "does not start with 'KAN'"),
        (regression()[:-6], "values of node 1 are cut short"),
        (packed([leaf((1, 2)), node(99, (0,))]), "node 1: operator 99 is unknown"),
        (packed([leaf((1, 2)), leaf((1, 3)), node(1, (0, 1))]), r"node 2 \(add\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            opened(tmp_path, content)


def test_inspect(tmp_path, capsys):
    pytest.importorskip("graphviz")
    (tmp_path / "model").write_bytes(gzip.compress(every_operator()))
    assert main(["inspect", str(tmp_path / "model"), "--nodes", "--draw", str(tmp_path / "model.dot")]) == 0
    assert "node 0: float32[1, 2, 4, 4] = feed" in capsys.readouterr().out
    assert "windows" in (tmp_path / "model.dot").read_text()
