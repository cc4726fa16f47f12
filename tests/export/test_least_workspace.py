"""Memory does not grow with depth, and for a microcontroller it is little more than the activations."""

import numpy as np
import pytest
from export_support import run_self_test

import gradkiln as gk
from gradkiln import nn


def chain(depth, channels=16):
    layers = [own for _ in range(depth) for own in (nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers).eval()


def exported(model, shape, folder, **options):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    return gk.export_c(model, x, path=folder, **options)


@pytest.mark.parametrize("target", ["scalar", "neon", "avx2"])
def test_depth_costs_no_workspace(target, tmp_path):
    sizes = [exported(chain(depth), (1, 16, 32, 32), tmp_path, target=target).workspace_bytes for depth in (4, 16)]
    assert sizes[0] == sizes[1] <= (2.01 if target == "scalar" else 2.5) * 16 * 32 * 32 * 4


class Skip(nn.Sequential):
    def forward(self, x):
        return gk.maximum(x + super().forward(x), 0)


MODELS = {  # Each with its input, and the most floats that are alive at once.
    "small images": (lambda: chain(6, 64), (1, 64, 4, 4), 2 * 64 * 16),
    "separable": (
        lambda: nn.Sequential(
            *[nn.Conv2d(1, 30, (10, 4), 2, (5, 1)), nn.BatchNorm2d(30), nn.ReLU6()],
            *[nn.Conv2d(30, 30, 3, 2, 1, groups=30), nn.BatchNorm2d(30), nn.ReLU(), nn.Conv2d(30, 9, 1), nn.ReLU()],
            *[nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(9, 17)],
        ),
        (1, 1, 49, 10),
        30 * 25 * 5 + 30 * 13 * 3,
    ),
    "residual with pooling": (
        lambda: nn.Sequential(
            *[nn.Conv2d(3, 14, 3, padding=2, dilation=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
            *[Skip(nn.Conv2d(14, 14, 3, padding=1, groups=2), nn.ReLU(), nn.AvgPool2d(3, 1, 1)) for _ in range(2)],
        ),
        (2, 3, 15, 15),
        2 * 14 * (15 * 15 + 8 * 8),
    ),
    "one axis": (lambda: nn.Sequential(*[nn.Conv1d(5, 5, 4, padding=5) for _ in range(3)]), (5, 200), 5 * 2 * 221),
    "three axes": (lambda: nn.Sequential(*[nn.Conv3d(6, 6, 3, padding=1) for _ in range(3)]), (1, 6, 4, 5, 6), 1440),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_microcontroller_needs_little_more_than_the_activations(name, tmp_path):
    make, shape, alive = MODELS[name]
    export = exported(make().eval(), shape, tmp_path, target="scalar", self_test=True)
    assert export.workspace_bytes <= 1.25 * 4 * alive + 2048
    run_self_test(export, flags=["-O1", "-fsanitize=address,undefined"])


def test_channels_last_and_a_gradient(tmp_path):
    model = chain(3, 5)

    def run(x):
        def features(x):
            return model(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

        return features(x), gk.grad(lambda x: (features(x) ** 2).sum())(x)

    run_self_test(exported(run, (1, 7, 6, 5), tmp_path, target="scalar", self_test=True))
