"""Networks as people build them. `library` is the module `torch` or `gradkiln`."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from benchmarks.workloads import Sizes

Module = Tensor = Any

# Each block's output width in units of the size "width", its stride, and how much it widens its input.
INVERTED_BLOCKS = ((2, 1, 1), (3, 2, 6), (3, 1, 6), (4, 2, 6), (4, 1, 6), (8, 2, 6))
MOST_NORM_GROUPS = 4


def residual(library: ModuleType, *layers: Module, shortcut: Module | None = None) -> Module:
    nn = library.nn

    class Residual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.branch = nn.Sequential(*layers)
            self.shortcut = shortcut

        def forward(self, x: Tensor) -> Tensor:
            return self.branch(x) + (x if self.shortcut is None else self.shortcut(x))

    return Residual()


def attention(library: ModuleType, width: int, heads: int, is_causal: bool) -> Module:
    nn, F = library.nn, library.nn.functional

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.project = nn.Linear(width, 3 * width)
            self.mix = nn.Linear(width, width)

        def forward(self, x: Tensor) -> Tensor:
            batch, steps, _ = x.shape
            parts = [part.view(batch, steps, heads, -1).swapaxes(1, 2) for part in self.project(x).chunk(3, dim=2)]
            attended = F.scaled_dot_product_attention(*parts, is_causal=is_causal)
            return self.mix(attended.swapaxes(1, 2).reshape(batch, steps, width))

    return Attention()


def embeddings(library: ModuleType, sizes: Sizes, width: int) -> Module:
    nn = library.nn

    class Embeddings(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(sizes["vocabulary"], width)
            self.positions = nn.Embedding(sizes["steps"], width)

        def forward(self, tokens: Tensor) -> Tensor:
            return self.tokens(tokens) + self.positions(library.arange(tokens.shape[1]))

    return Embeddings()


def feed_forward(library: ModuleType, width: int) -> list[Module]:
    nn = library.nn
    return [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]


def gpt(library: ModuleType, sizes: Sizes) -> Module:
    nn, width = library.nn, sizes["heads"] * sizes["head_width"]
    layers = [embeddings(library, sizes, width)]
    for _ in range(sizes["layers"]):
        layers.append(residual(library, nn.LayerNorm(width), attention(library, width, sizes["heads"], is_causal=True)))
        layers.append(residual(library, nn.LayerNorm(width), *feed_forward(library, width)))
    return nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, sizes["vocabulary"], bias=False))


def minilm(library: ModuleType, sizes: Sizes) -> Module:
    """BERT's encoder, which normalises after each sum."""
    nn, width = library.nn, sizes["heads"] * sizes["head_width"]
    layers = [embeddings(library, sizes, width), nn.LayerNorm(width)]
    for _ in range(sizes["layers"]):
        layers += [residual(library, attention(library, width, sizes["heads"], is_causal=False)), nn.LayerNorm(width)]
        layers += [residual(library, *feed_forward(library, width)), nn.LayerNorm(width)]
    return nn.Sequential(*layers)


def recommender(library: ModuleType, sizes: Sizes, **table_options: bool) -> Module:
    nn = library.nn

    class Recommender(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.users = nn.Embedding(sizes["rows"], sizes["width"], **table_options)
            self.items = nn.Embedding(sizes["rows"], sizes["width"], **table_options)

        def forward(self, users: Tensor, items: Tensor) -> Tensor:
            return (self.users(users) * self.items(items)).sum(dim=1)

    return Recommender()


def normalised(library: ModuleType, inputs: int, outputs: int, side: int, stride: int = 1, groups: int = 1) -> Module:
    """A convolution and its BatchNorm."""
    nn = library.nn
    convolution = nn.Conv2d(inputs, outputs, side, stride, padding=side // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def classifier(library: ModuleType, layers: list[Module], width: int, classes: int) -> Module:
    nn = library.nn
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def mobilenet(library: ModuleType, sizes: Sizes) -> Module:
    nn, convolution, inputs = library.nn, partial(normalised, library), 2 * sizes["width"]
    layers = [convolution(sizes["channels"], inputs, 3, stride=2), nn.ReLU6(inplace=True)]
    for units, stride, expansion in INVERTED_BLOCKS:
        wide, outputs = expansion * inputs, units * sizes["width"]
        block = [convolution(inputs, wide, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []
        block += [
            convolution(wide, wide, 3, stride, groups=wide),
            nn.ReLU6(inplace=True),
            convolution(wide, outputs, 1),
        ]
        layers += [residual(library, *block)] if stride == 1 and inputs == outputs else block
        inputs = outputs
    layers += [convolution(inputs, 4 * inputs, 1), nn.ReLU6(inplace=True)]
    return classifier(library, layers, 4 * inputs, sizes["classes"])


def basic_blocks(library: ModuleType, sizes: Sizes, stem: list[Module], stages: int) -> Module:
    """A ResNet of two blocks to a stage. Each stage after the first halves the image and doubles the width."""
    nn, convolution, inputs, layers = library.nn, partial(normalised, library), sizes["width"], [*stem]
    for block in range(2 * stages):
        outputs = sizes["width"] * 2 ** (block // 2)
        stride = outputs // inputs
        branch = [convolution(inputs, outputs, 3, stride), nn.ReLU(inplace=True), convolution(outputs, outputs, 3)]
        shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else None
        layers += [residual(library, *branch, shortcut=shortcut), nn.ReLU(inplace=True)]
        inputs = outputs
    return classifier(library, layers, inputs, sizes["classes"])


def resnet14(library: ModuleType, sizes: Sizes) -> Module:
    stem = [normalised(library, sizes["channels"], sizes["width"], 3), library.nn.ReLU(inplace=True)]
    return basic_blocks(library, sizes, stem, stages=3)


def resnet18(library: ModuleType, sizes: Sizes) -> Module:
    nn, first = library.nn, normalised(library, sizes["channels"], sizes["width"], 7, stride=2)
    return basic_blocks(library, sizes, [first, nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)], stages=4)


def unet(library: ModuleType, sizes: Sizes) -> Module:
    nn, F, width = library.nn, library.nn.functional, sizes["width"]
    groups = max(count for count in range(1, MOST_NORM_GROUPS + 1) if width % count == 0)

    def level(inputs: int, outputs: int) -> Module:
        layers = []
        for channels in (inputs, outputs):
            convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.GroupNorm(groups, outputs), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers)

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList([level(sizes["channels"], width), level(width, 2 * width)])
            self.bottom = level(2 * width, 4 * width)
            self.up = nn.ModuleList([level(6 * width, 2 * width), level(3 * width, width)])
            self.head = nn.Conv2d(width, sizes["channels"], 1)

        def forward(self, x: Tensor) -> Tensor:
            skipped = []
            for down in self.down:
                skipped.append(down(x))
                x = F.max_pool2d(skipped[-1], 2)
            x = self.bottom(x)
            for up, skip in zip(self.up, reversed(skipped)):
                x = up(library.cat([skip, F.interpolate(x, size=skip.shape[2:], mode="bilinear")], dim=1))
            return self.head(x)

    return UNet()


MODELS: dict[str, Callable[[ModuleType, Sizes], Module]] = {
    **dict.fromkeys(("long_context", "gpt", "deep"), gpt),
    "recommender": recommender,
    "mobilenet": mobilenet,
    "resnet": resnet14,
    "unet": unet,
    "resnet18": resnet18,
    "minilm": minilm,
}
