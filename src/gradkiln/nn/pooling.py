"""Pooling layers. A stride defaults to the kernel's size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln.nn.arguments import refuse
from gradkiln.nn.functional.convolution import Sizes
from gradkiln.nn.functional.pooling import adaptive_average_pool, adaptive_max_pool, average_pool, max_pool
from gradkiln.nn.layer import Layer
from gradkiln.tensors.tensor import Tensor


class _Pool(Layer):
    _rank: int

    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        refuse(type(self).__name__, "gk.max_with_index gives positions along an axis", return_indices=return_indices)
        self.dilation = dilation

    def forward(self, input: Any) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return max_pool(self._rank, input, *settings, return_indices=False)


class MaxPool1d(_MaxPool):
    """The maximum of each window along the last axis."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window over the last two axes."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The maximum of each window over the last three axes."""

    _rank = 3


class _AveragePool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Any) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return average_pool(self._rank, input, *settings, self.divisor_override)


class AvgPool1d(_AveragePool):
    """The mean of each window along the last axis."""

    _rank = 1

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)


class AvgPool2d(_AveragePool):
    """The mean of each window over the last two axes."""

    _rank = 2


class AvgPool3d(_AveragePool):
    """The mean of each window over the last three axes."""

    _rank = 3


class _AdaptiveAveragePool(Layer):
    _rank: int

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Any) -> Tensor:
        return adaptive_average_pool(self._rank, input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAveragePool):
    """Means over `output_size` bins that cover the last axis."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAveragePool):
    """Means over `output_size` bins that cover the last two axes."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAveragePool):
    """Means over `output_size` bins that cover the last three axes."""

    _rank = 3


class _AdaptiveMaxPool(Layer):
    _rank: int

    def __init__(self, output_size: int | Sequence[int | None], return_indices: bool = False) -> None:
        super().__init__()
        refuse(type(self).__name__, "gk.max_with_index gives positions along an axis", return_indices=return_indices)
        self.output_size = output_size

    def forward(self, input: Any) -> Tensor:
        return adaptive_max_pool(self._rank, input, self.output_size, return_indices=False)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Maxima over `output_size` bins that cover the last axis."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Maxima over `output_size` bins that cover the last two axes."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Maxima over `output_size` bins that cover the last three axes."""

    _rank = 3
