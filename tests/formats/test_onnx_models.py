"""Models that other tools export, against ONNX Runtime and against training them in PyTorch."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import gradkiln as gk

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
torch = pytest.importorskip("torch")
layers = torch.nn


class Residual(layers.Module):
    def __init__(self):
        super().__init__()
        self.stem = layers.Sequential(layers.Conv2d(3, 4, 3, padding=1), layers.ReLU(), layers.MaxPool2d(3, 2, 1))
        self.block = layers.Sequential(
            layers.Conv2d(4, 4, 3, padding=1, groups=2),
            layers.BatchNorm2d(4),
            layers.ReLU(),
            layers.Conv2d(4, 4, 3, padding=1, bias=False),
        )
        self.head = layers.Linear(4, 3)

    def forward(self, x):
        x = self.stem(x)
        x = torch.nn.functional.adaptive_avg_pool2d(torch.relu(x + self.block(x)), 1)
        return self.head(x.view(x.size(0), -1))


class Recurrent(layers.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(4, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.head = layers.Linear(10, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Encoder(layers.Module):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(11, 8)
        layer = layers.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.encoder = layers.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = layers.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0).mean(1))


class Decoder(layers.Module):
    def __init__(self):
        super().__init__()
        self.up = layers.ConvTranspose2d(3, 4, 3, stride=2, padding=1, output_padding=1)
        self.norm = layers.GroupNorm(2, 4)

    def forward(self, x):
        functional = torch.nn.functional
        x = functional.silu(self.norm(self.up(functional.pad(x, (1, 0, 1, 2), mode="reflect"))))
        x = functional.interpolate(x, scale_factor=1.5, mode="bilinear")
        x = functional.avg_pool2d(functional.interpolate(x, scale_factor=2.0), 3, 2, ceil_mode=True)
        first, second = x.chunk(2, 1)
        return (first * second.clamp(-0.5, 0.5)).flatten(1)[:, ::7].log_softmax(1)


MODELS = {
    "mlp": (lambda: layers.Sequential(layers.Linear(6, 8), layers.Tanh(), layers.Linear(8, 3)), (6,)),
    "cnn": (Residual, (3, 8, 8)),
    "lstm": (lambda: Recurrent(layers.LSTM), (6, 4)),
    "gru": (lambda: Recurrent(layers.GRU), (6, 4)),
    "transformer": (Encoder, (5,)),
    "decoder": (Decoder, (3, 4, 4)),
}


def sample(name, batch):
    generator = np.random.default_rng(batch)
    shape = (batch, *MODELS[name][1])
    if name != "transformer":
        return generator.normal(size=shape).astype(np.float32)
    tokens = generator.integers(1, 11, shape)
    tokens[0, -2:] = 0
    return tokens


def export(name, path, **options):
    torch.manual_seed(0)
    model = MODELS[name][0]().eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.from_numpy(sample(name, 2)),), path, input_names=["x"], **options)
    return model


def export_by_tracing(name, path, **options):
    return export(name, path, dynamo=False, dynamic_axes={"x": {0: "batch"}}, **options)


def runtime(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_pytorch_export_matches_onnx_runtime_and_can_be_saved_again(name, tmp_path):
    export_by_tracing(name, tmp_path / "model.onnx")
    model = gk.onnx.load(tmp_path / "model.onnx")
    gk.onnx.save(model, sample(name, 2), path=tmp_path / "again.onnx", dynamic_batch=True)
    for batch in (1, 3):
        x = sample(name, batch)
        (expected,) = runtime(tmp_path / "model.onnx", x=x)
        assert_close(model(x), expected)
        assert_close(runtime(tmp_path / "again.onnx", x=x)[0], expected)
    with gk.no_grad():
        assert_close(gk.jit(model)(x), expected)
    assert_close(pickle.loads(pickle.dumps(copy.deepcopy(model)))(x=x), expected)


@pytest.mark.parametrize("opset", [9, 11, 13, 20])
@pytest.mark.parametrize("name", ["cnn", "gru"])
def test_other_opsets(name, opset, tmp_path):
    export_by_tracing(name, tmp_path / "model.onnx", opset_version=opset)
    x = sample(name, 3)
    assert_close(gk.onnx.load(tmp_path / "model.onnx")(x), runtime(tmp_path / "model.onnx", x=x)[0])


def check_training(name, path, compiled):
    reference = export_by_tracing(name, path, do_constant_folding=False)
    model = gk.onnx.load(path)
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    optimizer, their_optimizer = gk.optim.SGD(model.parameters(), 0.1), torch.optim.SGD(reference.parameters(), 0.1)

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = ((model(x) - 1) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    x = sample(name, 3)
    own_step = gk.jit(step) if compiled else step
    for _ in range(3):
        expected = step(reference, their_optimizer, torch.from_numpy(x))
        assert_close(own_step(model, optimizer, x), expected.detach().numpy())
    for key, value in model.state_dict().items():
        assert_close(value, reference.state_dict()[key].numpy())


@pytest.mark.parametrize("name", MODELS)
def test_training_goes_on_as_in_pytorch(name, tmp_path):
    check_training(name, tmp_path / "model.onnx", compiled=name == "mlp")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_compiled_training_goes_on_as_in_pytorch(name, tmp_path):
    check_training(name, tmp_path / "model.onnx", compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_dynamo_exporter(name, tmp_path):
    pytest.importorskip("onnxscript")
    dynamic = name not in ("lstm", "gru")  # PyTorch fixes their batch size.
    shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
    export(name, tmp_path / "model.onnx", dynamo=True, dynamic_shapes=shapes, external_data=True, verbose=False)
    model, x = gk.onnx.load(tmp_path / "model.onnx"), sample(name, 3 if dynamic else 2)
    (expected,) = runtime(tmp_path / "model.onnx", x=x)
    assert_close(model(x), expected)
    with gk.no_grad():
        assert_close(gk.jit(model)(x), expected)
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_scikit_learn_networks(classes, tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import neural_network, pipeline, preprocessing

    x = np.random.default_rng(0).normal(2, 3, (40, 5)).astype(np.float32)
    kind = neural_network.MLPClassifier if classes else neural_network.MLPRegressor
    fitted = pipeline.make_pipeline(
        preprocessing.StandardScaler(), kind(hidden_layer_sizes=(7,), max_iter=30, random_state=0)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fitted.fit(x, 10 + x[:, :classes].argmax(1) if classes else x[:, 0])
    results = gk.jit(gk.onnx.load(skl2onnx.to_onnx(fitted, x[:1])))(x)
    if classes:
        np.testing.assert_array_equal(results[0], fitted.predict(x))
        assert_close(results[1], fitted.predict_proba(x))
    else:
        assert_close(results[:, 0], fitted.predict(x))


KERAS = {
    "cnn": lambda layers: [
        layers.Reshape((3, 2, 4)),
        layers.Conv2D(4, 2, padding="same", activation="relu"),
        layers.BatchNormalization(),
        layers.DepthwiseConv2D(2, strides=2, padding="same"),
        layers.MaxPooling2D(padding="same"),
        layers.GlobalAveragePooling2D(),
    ],
    "lstm": lambda layers: [layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.Flatten()],
    "gru": lambda layers: [layers.LayerNormalization(), layers.GRU(3)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERAS)
def test_keras_networks_through_tf2onnx(name, tmp_path):
    tf2onnx, tensorflow = pytest.importorskip("tf2onnx"), pytest.importorskip("tensorflow")
    keras, path = tensorflow.keras, tmp_path / "model.onnx"
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((6, 4)), *KERAS[name](keras.layers), keras.layers.Dense(3, "softmax")])
    signature = [tensorflow.TensorSpec((None, 6, 4), name="x")]
    tf2onnx.convert.from_function(tensorflow.function(lambda x: network(x)), signature, output_path=str(path))
    model, x = gk.onnx.load(path), sample("lstm", 3)
    expected = network(x).numpy()
    assert_close(model(x), expected)
    with gk.no_grad():
        assert_close(gk.jit(model)(x), expected)
    model(x)[:, 0].sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.slow
def test_the_published_minilm(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = gk.onnx.load(path)
    axes = {port.name: {0: "batch", 1: "time"} for port in model.inputs}
    gk.onnx.save(model, *model.example_inputs(), path=tmp_path / "again.onnx", dynamic_axes=axes)
    for shape in [(1, 5), (2, 12)]:
        tokens = np.random.default_rng(0).integers(1000, 20000, shape)
        mask = np.ones_like(tokens)
        mask[0, -2:] = 0
        inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
        (expected,) = runtime(path, **inputs)
        assert_close(model(**inputs), expected)
        assert_close(runtime(tmp_path / "again.onnx", **inputs)[0], expected)
    with gk.no_grad():
        assert_close(gk.jit(model)(**inputs), expected)
    model(**inputs)[:, 0, 0].sum().backward()
    assert all(np.isfinite(parameter.grad.numpy()).all() for parameter in model.parameters())
