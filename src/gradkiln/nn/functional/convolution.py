"""Convolution as a product with sliding windows, and its transpose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln.core.basics import reshape
from gradkiln.core.dim import is_negative
from gradkiln.core.node import Node
from gradkiln.eager import convolution as eager
from gradkiln.nn.arguments import SPATIAL_AXES, along, check_choice, per_axis, weight_for, whole_number
from gradkiln.nn.functional.padding import Widths, padded
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.windows import Window, overlap_add, take_windows
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, wrap

Sizes = int | Sequence[int]


def spatial_input(function: str, input: Any, rank: int) -> Node:
    x = node_of(function, input)
    if x.ndim - rank not in (1, 2):
        axes = SPATIAL_AXES[rank]
        raise ValueError(f"{function}: got shape {x.shape}; pass (batch, channels, {axes}) or (channels, {axes})")
    return x


def sliding(function: str, x: Node, sizes: Sizes, steps: Sizes, dilations: Sizes, rank: int) -> list[Window]:
    """Windows along the last `rank` axes."""
    named = {"kernel_size": sizes, "stride": steps, "dilation": dilations}
    columns = [per_axis(function, name, value, rank) for name, value in named.items()]
    return [Window(axis, *row) for axis, row in enumerate(zip(*columns), x.ndim - rank)]


def check_fit(function: str, x: Node, windows: Sequence[Window], widths: Widths) -> None:
    if any(is_negative(x.shape[window.axis] + sum(pair) - window.span) for window, pair in zip(windows, widths)):
        raise ValueError(
            f"{function}: a kernel that spans {tuple(window.span for window in windows)} does not fit an input of "
            f"shape {x.shape} with padding {list(widths)}; use a smaller kernel or more padding"
        )


def padding_widths(function: str, padding: Sizes | str, windows: Sequence[Window]) -> Widths:
    if not isinstance(padding, str):
        return [(width, width) for width in per_axis(function, "padding", padding, len(windows), 0)]
    check_choice(function, "padding", padding, ("same", "valid"))
    if padding == "valid":
        return [(0, 0)] * len(windows)
    if any(window.step != 1 for window in windows):
        raise ValueError(f"{function}: padding='same' needs a stride of 1; give the padding as a number")
    return [((window.span - 1) // 2, window.span // 2) for window in windows]


def _checked_kernel(function: str, x: Node, weight: Any, rank: int, groups: int, *, transposed: bool) -> Node:
    """The weight, if its type and channels fit those of `x`."""
    kernel = weight_for(function, "the weight", weight, x)
    if kernel.ndim != rank + 2 or kernel.shape[0] % whole_number(function, "groups", groups):
        raise ValueError(
            f"{function}: the weight has shape {kernel.shape}; it needs {rank + 2} axes, the first a multiple of "
            f"groups={groups}"
        )
    axis, channels = x.ndim - rank - 1, kernel.shape[0] if transposed else kernel.shape[1] * groups
    if x.shape[axis] != channels:
        raise ValueError(
            f"{function}: an input of shape {x.shape} has {x.shape[axis]} channels on axis {axis}, but the weight "
            f"{kernel.shape} takes {channels}; channels come before the spatial axes, so add or move that axis"
        )
    return kernel


def _grouped(x: Node, kernel: Node, windows: Sequence[Window], groups: int) -> tuple[Node, Node, Sequence[Window]]:
    """With several groups, the input and the kernel get an axis for them before their channels."""
    if groups == 1:
        return x, kernel, windows
    axis = windows[0].axis - 1
    return (
        reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])),
        reshape(kernel, (groups, kernel.shape[0] // groups, *kernel.shape[1:])),
        [window._replace(axis=window.axis + 1) for window in windows],
    )


def _ungrouped(y: Node, rank: int, groups: int) -> Node:
    return y if groups == 1 else reshape(y, (*y.shape[: -rank - 2], groups * y.shape[-rank - 1], *y.shape[-rank:]))


def _labels(x: Node, rank: int, groups: int) -> tuple[str, str, range, range]:
    """Labels for the batch, the groups, positions and offsets in the kernel. Channels are "i" and "o"."""
    group = "g" * (groups != 1)
    return "n" * (x.ndim - rank - 1 - len(group)), group, range(rank), range(rank, 2 * rank)


def correlate(x: Node, kernel: Node, windows: Sequence[Window], groups: int) -> Node:
    """The convolution of an input that is padded already, over any number of axes."""
    x, kernel, windows = _grouped(x, kernel, windows, groups)
    batch, group, positions, offsets = _labels(x, len(windows), groups)
    y = contract(
        take_windows(x, windows),
        kernel,
        [*batch, *group, "i", *positions, *offsets],
        [*group, "o", "i", *offsets],
        [*batch, *group, "o", *positions],
    )
    return _ungrouped(y, len(windows), groups)


def correlate_transposed(x: Node, kernel: Node, windows: Sequence[Window], groups: int) -> Node:
    """The transpose of `correlate`, with nothing cropped yet."""
    x, kernel, windows = _grouped(x, kernel, windows, groups)
    rank = len(windows)
    batch, group, positions, offsets = _labels(x, rank, groups)
    patches = contract(
        x,
        kernel,
        [*batch, *group, "i", *positions],
        [*group, "i", "o", *offsets],
        [*batch, *group, "o", *positions, *offsets],
    )
    lengths = [(x.shape[window.axis] - 1) * window.step + window.span for window in windows]
    return _ungrouped(overlap_add(patches, windows, (*patches.shape[: -2 * rank], *lengths)), rank, groups)


def with_bias(function: str, y: Node, bias: Any, rank: int) -> Tensor:
    if bias is not None:
        y = y + along(weight_for(function, "the bias", bias, y, (y.shape[-rank - 1],)), 0, rank + 1)
    return wrap(y)


def convolve(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    mode: str = "constant",
) -> Tensor:
    function = f"conv{rank}d"
    x = spatial_input(function, input, rank)
    kernel = _checked_kernel(function, x, weight, rank, groups, transposed=False)
    windows = sliding(function, x, kernel.shape[-rank:], stride, dilation, rank)
    widths = padding_widths(function, padding, windows)
    check_fit(function, x, windows, widths)
    if mode != "constant":
        x, widths = padded(function, x, widths, mode), [(0, 0)] * rank

    def compose(x: Node, kernel: Node) -> Node:
        return correlate(padded(function, x, widths), kernel, windows, groups)

    y = eager.convolve(compose, x, kernel, windows, widths) if groups == 1 else compose(x, kernel)
    return with_bias(function, y, bias, rank)


def convolve_transposed(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    function = f"conv_transpose{rank}d"
    x = spatial_input(function, input, rank)
    kernel = _checked_kernel(function, x, weight, rank, groups, transposed=True)
    windows = sliding(function, x, kernel.shape[-rank:], stride, dilation, rank)
    crops = per_axis(function, "padding", padding, rank, 0)
    extras = per_axis(function, "output_padding", output_padding, rank, 0)
    if any(extra >= max(window.step, window.dilation) for extra, window in zip(extras, windows)):
        raise ValueError(f"{function}: got output_padding={extras}; it must be below the stride or the dilation")
    y = correlate_transposed(x, kernel, windows, groups)
    y = padded(function, y, [(-crop, extra - crop) for crop, extra in zip(crops, extras)])
    return with_bias(function, y, bias, rank)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, channels, length) with a weight (out_channels, channels / groups, size)."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, channels, height, width) with a weight (out_channels, channels / groups, rows, columns)."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, channels, depth, height, width) with a weight (out_channels, channels / groups, *sizes)."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv1d`, with a weight (channels, out_channels / groups, size)."""
    return convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, with a weight (channels, out_channels / groups, rows, columns)."""
    return convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv3d`, with a weight (channels, out_channels / groups, planes, rows, columns)."""
    return convolve_transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
