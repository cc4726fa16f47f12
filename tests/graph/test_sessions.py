import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import graph, nn, optim


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def close(actual, expected):
    assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-4, atol=1e-5)


def test_open_sizes_and_sizes_as_tensors():
    with graph.Graph():
        x = graph.placeholder("x", (None, 2, "width"))
        fetches = {
            "flat": gk.reshape(x, (x.shape[0], -1)),
            "shape": gk.asarray(x.shape),
            "count": x.size,
            "mean": x.sum() / x.size,
            "rest": (x[1:] * gk.arange(x.shape[2]),),
        }
    session = graph.Session()
    for batch, width in [(3, 4), (1, 1), (3, 4)]:
        data = normal(batch, 2, width)
        found = session.run(fetches, {"x": data})
        assert_array_equal(found["flat"], data.reshape(batch, -1))
        assert (found["shape"].tolist(), found["count"].item()) == ([batch, 2, width], data.size)
        close(found["mean"], data.mean())
        close(found["rest"][0], data[1:] * np.arange(width))
    assert session.compile_count == 2


def test_errors_while_building():
    with graph.Graph():
        x, w = graph.placeholder("x", (None, 3)), graph.variable("w", np.ones((4, 2), np.float32))
        for build, error, message in [
            (lambda: x @ w, ValueError, "matmul"),
            (lambda: x + gk.ones((5, 3)), ValueError, "broadcast"),
            (lambda: graph.placeholder("x"), ValueError, "named 'x' already"),
            (lambda: graph.variable("w", 1.0), ValueError, "named 'w' already"),
            (lambda: graph.variable("v", x), TypeError, "depends on 'x'"),
            (lambda: graph.assign(x, x), TypeError, "got a placeholder"),
            (lambda: graph.assign(w, gk.ones(2)), ValueError, r"shape \(2,\) for a variable"),
            (lambda: graph.gradients(x, gk.ones(3)), TypeError, "graph.constant"),
            (lambda: (w * w).sum().backward(), RuntimeError, "graph.operation"),
            (lambda: w.data.add_(x.sum()), TypeError, "graph.assign"),
            (lambda: x.sum().item(), TypeError, "no value"),
        ]:
            with pytest.raises(error, match=message):
                build()
    with pytest.raises(RuntimeError, match="no graph is open"):
        graph.placeholder("y")


def test_bad_feeds_are_named():
    with graph.Graph():
        x, labels = graph.placeholder("x", (None, 3)), graph.placeholder("labels", (None,), gk.int8)
        w = graph.variable("w", 1.0)
        y, ones, short = x.sum(axis=1) + labels, gk.ones(x.shape), gk.zeros(x.shape[0] - 5)
    with graph.Graph():
        stranger = graph.placeholder("other") + y
    data, session = normal(2, 3), graph.Session()
    for fetch, feeds, error, message in [
        (y, {x: data}, ValueError, r"no feed for the placeholder 'labels' \(int8\[batch\]\)"),
        (ones, {}, ValueError, "'x' .* gives the size 'batch'"),
        (y, {x: data.T, labels: [1, 2, 3]}, ValueError, r"'x' has shape \(3, 2\), but it needs \(batch, 3\)"),
        (y, {x: data, labels: [1]}, ValueError, "is 2 in the feed for 'x' but 1 in the feed for 'labels'"),
        (y, {x: data, labels: [0.5, 1]}, TypeError, "'labels' has type float64"),
        (y, {x: data, labels: [1, 300]}, ValueError, "do not fit in int8"),
        (y, {"z": data}, KeyError, "nothing is named 'z'"),
        (y, {x: data, "x": data}, ValueError, "fed twice"),
        (y, {w: 2.0}, TypeError, "variable"),
        (short, {x: data}, ValueError, "negative"),
        (stranger, {"other": 1.0}, ValueError, "another graph"),
        (y * w, {}, TypeError, "inside the `with` block"),
    ]:
        with pytest.raises(error, match=message):
            session.run(fetch, feeds)


def test_assignments_are_deferred_atomic_and_per_session():
    with graph.Graph() as network:
        a, b = graph.variable("a", 1.0), graph.variable("b", 2.0)
        index = graph.placeholder("index", (), gk.int64)
        swap = [graph.assign(a, b), graph.assign(b, a), a * 10, gk.tensor([5.0, 6.0])[index]]
    first, second = graph.Session(network), graph.Session(network)
    assert [value.item() for value in first.run(swap, {index: 1})] == [2, 1, 10, 6]
    with pytest.raises(IndexError):
        first.run(swap, {index: 2})
    assert [first["a"].item(), first[b].item(), second[a].item(), a.item()] == [2, 1, 1, 1]
    second["a"] = 7
    assert second.run("a").item() == 7
    first.commit()
    assert [a.item(), b.item(), second[b].item()] == [2, 1, 2]


def test_a_session_works_inside_the_block_and_the_graph_can_grow():
    with graph.Graph() as network, graph.Session() as session:
        x = graph.placeholder("x")
        x /= 2  # The feed still goes into the placeholder.
        hidden = x * x
        assert session.run(hidden, {x: 6}).item() == 9
    with network:
        y = hidden + graph.variable("late", 1.0)
    assert session.run(y, {hidden: 5}).item() == 6


def test_gradients_to_any_order_and_by_any_node():
    with graph.Graph():
        x, unused = graph.placeholder("x", (None,), gk.float64), graph.placeholder("unused", (2,))
        scale = graph.constant(2.0, gk.float64)
        inner = scale * x
        y = gk.sin(inner)
    found = graph.gradients(y, {"x": x, "inner": inner, "scale": scale, "y": y, "unused": unused})
    found["third"] = graph.gradients(graph.gradients(found["x"], x), x)
    found["seeded"] = graph.gradients([y, inner], x, [x, 3])
    data = np.array([0.1, 0.7])
    slope = np.cos(2 * data)
    expected = {"x": 2 * slope, "inner": slope, "scale": data @ slope, "y": [1, 1], "unused": [0, 0]}
    expected |= {"third": -8 * slope, "seeded": 2 * slope * data + 6}
    for name, value in graph.Session().run(found, {x: data}).items():
        assert_allclose(value, expected[name], rtol=1e-12)


def test_operations_own_their_effects(capsys):
    @graph.operation
    def noisy(x, text):
        gk.debug.print(text + " {}", x)
        return x

    with graph.Graph():
        x, other = graph.placeholder("x"), graph.placeholder("other")
        first, second, _ = noisy(x, "first"), noisy(x + 1, "second"), noisy(x, "never")
        gk.debug.check(x > 0, "x must be positive")
        gk.debug.check(other > 0, "other must be positive")
        total = second + first + second
    session = graph.Session()
    assert session.run(total, {x: 1}).item() == 5
    assert capsys.readouterr().out == "second 2.0\nfirst 1.0\n"
    with pytest.raises(AssertionError, match="x must be positive"):
        session.run(total, {x: -1})


def test_training_with_an_optimiser_dropout_and_statistics_equals_eager():
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 2))
    twin = copy.deepcopy(model)

    def train(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    optimizer = optim.Adam(model.parameters(), lr=0.05)
    with graph.Graph() as network:
        x, labels = graph.placeholder("x", (None, 3)), graph.placeholder("labels", (None,), gk.int64)
        loss = F.cross_entropy(model(x), labels)
        step = graph.operation(train)(loss, optimizer)
        prediction = model.eval()(x)
    session, optimizer = graph.Session(network), optim.Adam(twin.parameters(), lr=0.05)
    for seed in range(3):
        data, classes = normal(6, 3, seed=seed), np.arange(6) % 2
        found, _ = session.run([loss, step], {x: data, labels: classes})
        expected = F.cross_entropy(twin.train()(gk.tensor(data)), classes)
        train(expected, optimizer)
        close(found, expected.detach())
        close(session.run(prediction, {x: data}), twin.eval()(gk.tensor(data)).detach())
    session.commit()
    for name, value in twin.state_dict().items():
        close(model.state_dict()[name], value)


def test_only_the_draws_that_are_needed_move_the_stream():
    generator, reference = gk.random.Generator(5), gk.random.Generator(5)
    with graph.Graph():
        x = graph.placeholder("x", (None,))
        first, _, third = generator.random(2), generator.random(x.shape), generator.random(3)
    session = graph.Session()
    for _ in range(2):
        for found, size in zip(session.run([first, third]), (2, 3)):
            assert_array_equal(found, reference.random(size))


def test_modules_made_inside_the_block():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.shift = nn.Parameter(gk.random.normal(size=2)), nn.Parameter(gk.zeros(2))
            nn.init.uniform_(self.shift, 1, 2)
            self.linear = nn.Linear(2, 2)

        def forward(self, x):
            return self.linear(x * self.scale**2 + self.shift)

    with graph.Graph() as network:
        model = graph.name(Own(), "own")
        y = model(graph.placeholder("x", (None, 2)))
    assert network.parameter_count == 10 and network["own.linear.weight"] is model.linear.weight
    assert model.shift.min().item() >= 1
    session, data = graph.Session(network), normal(3, 2)
    close(session.run(y, {"x": data}), model(gk.tensor(data)).detach())
    session["own.scale"] = [0, 0]
    close(session.run(y, {"x": data}), model(gk.zeros((3, 2))).detach())


def test_layers_and_transforms_with_an_open_batch():
    layers = {
        "image": (nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(2), nn.Flatten()), (2, 4, 4)),
        "words": (nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True), (3, 4)),
        "series": (lambda x, lstm=nn.LSTM(2, 3, batch_first=True): lstm(x)[0], (4, 2)),  # noqa: B008
        "rows": (gk.vmap(gk.grad(lambda row: gk.jit(gk.sin)(row).prod())), (3,)),
    }
    fetches, feeds = {}, {name: normal(3, *shape) for name, (_, shape) in layers.items()}
    with graph.Graph():
        for name, (layer, shape) in layers.items():
            y = layer(x := graph.placeholder(name, (None, *shape)))
            fetches[name] = y, graph.gradients(y**3, x)
    for name, (y, slope) in graph.Session().run(fetches, feeds).items():
        expected = layers[name][0](x := gk.tensor(feeds[name], requires_grad=True))
        (expected**3).sum().backward()
        close(y, expected.detach())
        close(slope, x.grad)


def small_network():
    with graph.Graph() as network:
        x = graph.label(graph.placeholder("x", (None, 2)), "input", 1)
        w, b = graph.variable("w", [[1.0], [2.0]]), graph.variable("b", [3.0])
        graph.variable("steps", 0)
        y = graph.label(graph.name(x @ w + b * graph.constant([1.0], name="one"), "y"), "output", 1)
    return network, y


def test_looking_up_counting_and_flat_vectors():
    network, _ = small_network()
    assert [len(network.find(*labels)) for labels in [(1,), ("output", 1), ("output", "input")]] == [2, 1, 0]
    assert (len(network.variables), network.parameter_count, network.constant_count) == (3, 3, 1)
    assert "y" in network and list(network.placeholders) == ["x"]
    session = graph.Session(network)
    session.set_flat([10, 20, 30])
    assert session.run(network.find("output")[0], {"x": [[1, 1]]}).item() == 60
    assert (session.get_flat().tolist(), network.get_flat().tolist()) == ([10, 20, 30], [1, 2, 3])
    with pytest.raises(ValueError, match="the 3 parameter values"):
        session.set_flat([1, 2])


def test_clones_share_weights_or_not():
    network, y = small_network()
    shared, separate = network.clone(share_weights=True), network.clone()
    with shared:
        grow = graph.name(graph.assign(shared["b"], shared["b"] + 100), "grow")
    assert "grow" not in network and separate[network["w"]] is separate["w"] is not network["w"]
    session, feeds = graph.Session(network), {"x": [[1, 1]]}
    session.run(grow)
    assert [session.run(own["y"], feeds).item() for own in (network, shared, separate)] == [106, 106, 6]
    separate.set_flat([0, 0, -1])
    assert graph.Session(separate).run(y, feeds).item() == -1


def test_a_switch_leaves_the_other_cases_out():
    with graph.Graph() as network:
        mode, w = graph.variable("mode", 0), graph.variable("w", 4.0)
        y = graph.switch(mode, w * 2, graph.placeholder("x") + w, gk.sqrt(-w))
        slope = graph.gradients(y, w)
    session = graph.Session(network)
    assert [value.item() for value in session.run([y, slope])] == [8, 2]
    session["mode"] = 1
    assert [value.item() for value in session.run([y, slope], {"x": 1})] == [5, 1]
    with pytest.raises(ValueError, match="no feed"):
        session.run([y, slope])
    session["mode"] = 3
    with pytest.raises(ValueError, match="'mode' is 3; set it from 0 to 2"):
        session.run([y, slope])


def encoder_and_decoder():
    with graph.Graph() as one_step:
        source, target = graph.placeholder("source", (None, 2)), graph.placeholder("target", (None, 2))
        w = graph.variable("w", normal(2, 2))
        h = graph.state(0.0, source.shape)
        summary = graph.over_time(graph.recur(h, gk.tanh(h @ w + source)))[-1]
        s = graph.state(summary)
        output = graph.name(graph.recur(s, gk.tanh(s @ w - target) + summary), "output")
        graph.name(graph.over_time((output**2).sum()).mean(), "cost")
    return one_step


@pytest.mark.parametrize(("lengths", "steps"), [((4, 3), (4, 3)), ((None, "m"), (2, 5)), (None, (1, 1))])
def test_unrolling_an_encoder_and_a_decoder(lengths, steps):
    torch = pytest.importorskip("torch")
    source, target = normal(steps[0], 3, 2, seed=1), normal(steps[1], 3, 2, seed=2)
    w, h, outputs = torch.tensor(normal(2, 2), requires_grad=True), torch.zeros(3, 2), []
    for x in torch.tensor(source):
        s = h = torch.tanh(h @ w + x)
    for x in torch.tensor(target):
        outputs.append(s := torch.tanh(s @ w - x) + h)
    cost = (torch.stack(outputs) ** 2).sum((1, 2)).mean()
    cost.backward()
    if lengths is None:
        found = graph.Session(encoder_and_decoder()).run("cost", {"source": source[0], "target": target[0]})
        return close(found, cost.item())
    unrolled = encoder_and_decoder().unroll(*lengths)
    fetches = ["output", "cost", graph.gradients(unrolled["cost"], unrolled["w"])]
    found = graph.Session(unrolled).run(fetches, {"source": source, "target": target})
    for actual, expected in zip(found, [torch.stack(outputs).detach(), cost.item(), w.grad]):
        close(actual, expected)


def test_unrolled_steps_draw_anew_and_may_keep_a_placeholder_fixed():
    generator, reference = gk.random.Generator(1), gk.random.Generator(1)
    with graph.Graph() as one_step:
        total, gain = graph.state(0.0), graph.placeholder("gain")
        noise = generator.random(())
        graph.name(graph.over_time(graph.recur(total, total + gain * noise)), "totals")
        graph.name(graph.over_time(noise).max(), "largest")
    session = graph.Session(one_step.unroll(3, 3, fixed=["gain"]))
    for _ in range(2):
        draws = reference.random(3).numpy()
        totals, largest = session.run(["totals", "largest"], {"gain": 2})
        close(totals, 2 * draws.cumsum())
        close(largest, draws.max())
    for lengths, message in [((3,), "one length for each"), ((3, 4), "give them one length"), ((0, 0), "one step")]:
        with pytest.raises(ValueError, match=message):
            one_step.unroll(*lengths)
    recurrent = encoder_and_decoder()
    with pytest.raises(TypeError, match="unroll the graph first"):
        graph.gradients(recurrent["cost"], recurrent["w"])


def test_a_deep_graph_needs_no_recursion():
    with graph.Graph() as network:
        y = x = graph.placeholder("x", (), gk.float64)
        for _ in range(3000):
            y = y * 1.0001
    assert gk.grad(network.function([x], y))(1.0).item() == pytest.approx(1.0001**3000)


def test_listings_and_pictures():
    pytest.importorskip("graphviz")
    network, _ = small_network()
    assert "x: float32[batch, 2] = placeholder" in str(network) and "y: float32[batch, 1] = add(" in str(network)
    w = gk.ones(3).requires_grad_()
    assert graph.listing((w * 2).sum()).splitlines() == [
        "%0: float32[3] = variable",
        "%1: float32[3] = multiply(%0, 2.0)",
        "%2: float32[] = sum(%1, axes=(0,))",
        "return %2",
    ]

    def running(xs):
        return gk.scan(lambda total, x: (total + x, None), w, xs)[0]

    assert "    return" in graph.listing(running, np.ones((5, 3), np.float32))
    assert "cluster" in graph.draw(running, np.ones((5, 3), np.float32)).source
    with network:
        graph.name(network["y"] + 1, '<b>"&amp;\\N\\')
    if (svg := network._repr_svg_()) is not None:
        assert "&lt;b&gt;&quot;&amp;amp;\\N\\" in svg and "float32[batch, 2]" in svg


def test_what_is_fixed_in_time_must_be_a_placeholder():
    with graph.Graph() as step:
        x, gain = graph.placeholder("x", 3), graph.placeholder("gain", 3)
        total = graph.state(0.0, 3)
        graph.name(graph.over_time(graph.recur(total, total + x * gain))[-1], "last")
    shapes = {name: tensor.shape for name, tensor in step.unroll(4, fixed=gain).placeholders.items()}
    assert shapes == {"x": (4, 3), "gain": (3,)}
    with pytest.raises(TypeError, match="only placeholders can be fixed"):
        step.unroll(4, fixed=["last"])
    with pytest.raises(TypeError, match="a function and example arguments"):
        graph.listing(step, normal(3))
