"""Convolutional layers. The input is (batch, channels, ...) or, for one example, (channels, ...)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln.nn.arguments import check_choice, per_axis, whole_number
from gradkiln.nn.basic import reset_by_fan_in
from gradkiln.nn.functional.convolution import Sizes, convolve, convolve_transposed, padding_widths, spatial_input
from gradkiln.nn.layer import Layer, OptionalParameter
from gradkiln.primitives.arrays.windows import Window
from gradkiln.tensors.tensor import Tensor

_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "replicate", "circular": "circular"}


class _Kernel(Layer):
    _rank: int

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes, groups: int
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.in_channels = whole_number(name, "in_channels", in_channels, 0)
        self.out_channels = whole_number(name, "out_channels", out_channels, 0)
        self.groups = whole_number(name, "groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: got {in_channels} and {out_channels} channels; groups={groups} must divide both")
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._rank)
        self.stride = per_axis(name, "stride", stride, self._rank)
        self.dilation = per_axis(name, "dilation", dilation, self._rank)

    def _make_weights(self, first: int, second: int, bias: bool, device: Any, dtype: Any) -> None:
        self.weight = self._parameter((first, second // self.groups, *self.kernel_size), device, dtype)
        self.bias: OptionalParameter = self._parameter(self.out_channels, device, dtype) if bias else None
        self._initialize()

    def _windows(self) -> list[Window]:
        return [Window(axis, *row) for axis, row in enumerate(zip(self.kernel_size, self.stride, self.dilation))]

    def reset_parameters(self) -> None:
        reset_by_fan_in(self.weight, self.bias)


class _Convolution(_Kernel):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        check_choice(type(self).__name__, "padding_mode", padding_mode, _MODES)
        widths = padding_widths(type(self).__name__, padding, self._windows())
        self.padding = padding if isinstance(padding, str) else tuple(width for width, _ in widths)
        self.padding_mode = padding_mode
        self._make_weights(out_channels, in_channels, bias, device, dtype)

    def forward(self, input: Any) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups, _MODES[self.padding_mode]
        return convolve(self._rank, input, self.weight, self.bias, *settings)


class Conv1d(_Convolution):
    """Convolution along the last axis. `padding` is a width, "valid" or "same"."""

    _rank = 1


class Conv2d(_Convolution):
    """Convolution over the last two axes. `padding` is a width, a pair, "valid" or "same"."""

    _rank = 2


class Conv3d(_Convolution):
    """Convolution over the last three axes. `padding` is a width, three of them, "valid" or "same"."""

    _rank = 3


class _TransposedConvolution(_Kernel):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        check_choice(name, "padding_mode", padding_mode, ["zeros"])
        self.padding = per_axis(name, "padding", padding, self._rank, 0)
        self.output_padding = per_axis(name, "output_padding", output_padding, self._rank, 0)
        self._make_weights(in_channels, out_channels, bias, device, dtype)

    def _padding_for(self, input: Any, output_size: Sequence[int]) -> tuple[int, ...]:
        name, rank = type(self).__name__, self._rank
        shape, windows = spatial_input(name, input, rank).shape, self._windows()
        least = tuple(
            (length - 1) * window.step + window.span - 2 * width
            for length, window, width in zip(shape[-rank:], windows, self.padding)
        )
        extras = tuple(size - smallest for size, smallest in zip(output_size[-rank:], least))
        if len(output_size) not in (rank, len(shape)) or not all(
            0 <= extra < window.step for extra, window in zip(extras, windows)
        ):
            raise ValueError(
                f"{name}: got output_size={tuple(output_size)}, but an input of shape {shape} gives {least}, "
                f"or less than the stride {self.stride} more"
            )
        return extras

    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> Tensor:
        extras = self.output_padding if output_size is None else self._padding_for(input, output_size)
        settings = self.stride, self.padding, extras, self.groups, self.dilation
        return convolve_transposed(self._rank, input, self.weight, self.bias, *settings)


class ConvTranspose1d(_TransposedConvolution):
    """The transpose of `Conv1d`, which a stride makes lengthen its input."""

    _rank = 1


class ConvTranspose2d(_TransposedConvolution):
    """The transpose of `Conv2d`, which a stride makes enlarge its input."""

    _rank = 2


class ConvTranspose3d(_TransposedConvolution):
    """The transpose of `Conv3d`, which a stride makes enlarge its input."""

    _rank = 3
