"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from gradkiln.core.basics import cast, reshape
from gradkiln.core.devices import as_device
from gradkiln.core.dtypes import float64
from gradkiln.core.shapes import as_shape
from gradkiln.nn import functional, init
from gradkiln.nn.arguments import float_type, whole_number
from gradkiln.nn.functional.convolution import spatial_input
from gradkiln.nn.functional.normalization import normalize_batch
from gradkiln.nn.layer import Layer, OptionalParameter
from gradkiln.tensors.operands import as_tensor, eagerly, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import assign


class _Normalization(Layer):
    def _make_weights(self, shape: Any, affine: bool, bias: bool, device: Any, dtype: Any) -> None:
        as_device(type(self).__name__, device)
        self.weight: OptionalParameter = self._parameter(shape, device, dtype) if affine else None
        self.bias: OptionalParameter = self._parameter(shape, device, dtype) if affine and bias else None
        self._initialize()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Normalization):
    """Bring the last axes, of `normalized_shape`, to mean 0 and variance 1; then scale and shift."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = as_shape("LayerNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._make_weights(normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Any) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Normalization):
    """Bring the last axes, of `normalized_shape`, to a mean square of 1; then scale."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = as_shape("RMSNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._make_weights(normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Any) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Normalization):
    """Bring each group of each example's channels to mean 0 and variance 1; then scale and shift each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_channels % whole_number("GroupNorm", "num_groups", num_groups):
            raise ValueError(f"GroupNorm: got num_channels={num_channels}; use a multiple of num_groups={num_groups}")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._make_weights(num_channels, affine, bias, device, dtype)

    def forward(self, input: Any) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _WithStatistics(_Normalization):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.num_features = whole_number(name, "num_features", num_features, 0)
        self.eps, self.momentum, self.affine, self.track_running_stats = eps, momentum, affine, track_running_stats
        statistic = np.zeros(num_features, float_type(name, dtype))
        starts = {"running_mean": statistic, "running_var": statistic, "num_batches_tracked": np.zeros((), np.int64)}
        for buffer, start in starts.items():
            with eagerly():
                tensor = as_tensor(name, start).to(device=as_device(name, device)) if track_running_stats else None
            self.register_buffer(buffer, tensor)
        self._make_weights(num_features, affine, bias, device, dtype)

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()


class _BatchNorm(_WithStatistics):
    _layouts: ClassVar[dict[int, str]]

    def forward(self, input: Any) -> Tensor:
        name = type(self).__name__
        x = node_of(name, input)
        if x.ndim not in self._layouts or x.shape[1] != self.num_features:
            layouts = " or ".join(self._layouts.values()).format(self.num_features)
            raise ValueError(f"{name}: got shape {x.shape}; pass {layouts}")
        uses_batch = self.training or self.running_mean is None
        counts = self.training and self.track_running_stats
        mean, variance = (self.running_mean, self.running_var) if counts or not uses_batch else (None, None)
        seen = read(self.num_batches_tracked) + 1 if counts else None
        momentum = wrap(1 / cast(seen, float64)) if self.momentum is None and seen is not None else self.momentum
        result = normalize_batch(
            wrap(x), mean, variance, self.weight, self.bias, uses_batch, momentum, self.eps, across_ranks=self.training
        )
        if seen is not None:
            assign(self.num_batches_tracked, seen)
        return result


class BatchNorm1d(_BatchNorm):
    """Normalise each feature over the batch. Evaluation uses running averages; `momentum=None` weighs all alike."""

    _layouts: ClassVar = {2: "(batch, {0})", 3: "(batch, {0}, length)"}


class BatchNorm2d(_BatchNorm):
    """Normalise each channel over the batch and the image. Evaluation uses running averages."""

    _layouts: ClassVar = {4: "(batch, {0}, height, width)"}


class BatchNorm3d(_BatchNorm):
    """Normalise each channel over the batch and the volume. Evaluation uses running averages."""

    _layouts: ClassVar = {5: "(batch, {0}, depth, height, width)"}


class _InstanceNorm(_WithStatistics):
    _rank: int

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Any) -> Tensor:
        name = type(self).__name__
        x = spatial_input(name, input, self._rank)
        batch = reshape(x, (1, *x.shape)) if x.ndim == self._rank + 1 else x
        if (self.affine or self.track_running_stats) and batch.shape[1] != self.num_features:
            raise ValueError(f"{name}: got shape {x.shape}; pass {self.num_features} channels before the spatial axes")
        # As in PyTorch, batches are not counted, and a momentum of None holds the statistics still.
        settings = self.training or not self.track_running_stats, 0.0 if self.momentum is None else self.momentum
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return wrap(reshape(read(functional.instance_norm(wrap(batch), *tensors, *settings, self.eps)), x.shape))


class InstanceNorm1d(_InstanceNorm):
    """Normalise each channel of each example over the last axis."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalise each channel of each example over the last two axes."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Normalise each channel of each example over the last three axes."""

    _rank = 3
