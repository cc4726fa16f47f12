"""Models of resizing, volume and decoder layers at a run-time batch size, compiled and exported."""

import numpy as np
import pytest
from export_support import Loaded, normal

import gradkiln as gk
from gradkiln import nn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

BATCH = {"dynamic_axes": {"x": {0: "batch"}}, "max_sizes": {"batch": 4}}


def images(nn):
    model = nn.Sequential(
        *[nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), nn.Conv2d(2, 4, 1, bias=False)],
        *[nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.Hardswish(), nn.PixelShuffle(2)],
        *[nn.Upsample((7, 5), mode="bicubic"), nn.UpsamplingNearest2d(scale_factor=2), nn.AdaptiveMaxPool2d(3)],
    )
    model[1].register_forward_hook(lambda module, args, output: output * args[0][:, :1])
    model[3].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] + outputs[0],))
    return model, (2, 3, 4)


def volumes(nn):
    layers = [nn.Conv3d(1, 2, 2, bias=False), nn.BatchNorm3d(2), nn.ReLU6(), nn.ConvTranspose3d(2, 1, 2, 2)]
    return nn.Sequential(*layers, nn.MaxPool3d(2, 1), nn.AvgPool3d(2), nn.AdaptiveAvgPool3d(1)), (1, 3, 3, 4)


def sequences(nn):
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 3, 0.0, batch_first=True), 1)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    model.register_forward_pre_hook(lambda module, args: (args[0], args[0][:, 1:], mask))
    return model, (3, 4)


def twins(build):
    torch.manual_seed(0)
    (ours, shape), (theirs, _) = build(nn), build(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, shape


def gradients(model, x):
    model.zero_grad()
    model(x).sin().mean().backward()
    return [*[parameter.grad for parameter in model.parameters()], *model.buffers()]


@pytest.mark.parametrize("build", [images, volumes, sequences])
def test_one_compilation_trains_every_batch_size(build):
    ours, theirs, shape = twins(build)
    compiled = gk.jit(lambda x: gradients(ours, x), **BATCH)
    for batch in 3, 1, 4:
        x = normal(batch, *shape, seed=batch)
        for actual, expected in zip(compiled(gk.tensor(x)), gradients(theirs, torch.tensor(x)), strict=True):
            np.testing.assert_allclose(actual.numpy(), expected.numpy(), 1e-4, 1e-5)
    assert compiled.compile_count == 1


@pytest.mark.parametrize("build", [images, volumes, sequences])
def test_exported_predictions(build, tmp_path):
    ours, theirs, shape = twins(build)
    x = normal(3, *shape)
    ours.eval()
    gk.export_c(gk.no_grad(lambda x: ours(x)), x, path=tmp_path, target="scalar", **BATCH)
    expected = theirs.eval()(torch.tensor(x[:2])).detach().numpy()
    np.testing.assert_allclose(Loaded(tmp_path).call("run", 2, x[:2], shape=expected.shape), expected, 1e-4, 1e-5)
