"""Activation layers. Each applies the function of the same name in `nn.functional`."""

from __future__ import annotations

from typing import Any

from gradkiln.nn import functional, init
from gradkiln.nn.arguments import check_choice
from gradkiln.nn.layer import Layer
from gradkiln.tensors.operands import as_tensor
from gradkiln.tensors.tensor import Tensor, refuse_lost_derivative


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, input: Any) -> Tensor:
        return functional.tanh(input)


class Sigmoid(Layer):
    """1 / (1 + exp(-x))."""

    def forward(self, input: Any) -> Tensor:
        return functional.sigmoid(input)


class LogSigmoid(Layer):
    """log(sigmoid(x))."""

    def forward(self, input: Any) -> Tensor:
        return functional.logsigmoid(input)


class Softsign(Layer):
    """x / (1 + |x|)."""

    def forward(self, input: Any) -> Tensor:
        return functional.softsign(input)


class Tanhshrink(Layer):
    """x - tanh(x)."""

    def forward(self, input: Any) -> Tensor:
        return functional.tanhshrink(input)


class _MayBeInPlace(Layer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_MayBeInPlace):
    """max(x, 0)."""

    def forward(self, input: Any) -> Tensor:
        return functional.relu(input, self.inplace)


class SiLU(_MayBeInPlace):
    """x · sigmoid(x)."""

    def forward(self, input: Any) -> Tensor:
        return functional.silu(input, self.inplace)


class ReLU6(_MayBeInPlace):
    """x, held between 0 and 6."""

    def forward(self, input: Any) -> Tensor:
        return functional.relu6(input, self.inplace)


class Hardsigmoid(_MayBeInPlace):
    """relu6(x + 3) / 6."""

    def forward(self, input: Any) -> Tensor:
        return functional.hardsigmoid(input, self.inplace)


class Hardswish(_MayBeInPlace):
    """x · hardsigmoid(x)."""

    def forward(self, input: Any) -> Tensor:
        return functional.hardswish(input, self.inplace)


class Mish(_MayBeInPlace):
    """x · tanh(softplus(x))."""

    def forward(self, input: Any) -> Tensor:
        return functional.mish(input, self.inplace)


class SELU(_MayBeInPlace):
    """`ELU` with alpha 1.6733, times 1.0507."""

    def forward(self, input: Any) -> Tensor:
        return functional.selu(input, self.inplace)


class Hardtanh(_MayBeInPlace):
    """x, held between `min_val` and `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Any) -> Tensor:
        return functional.hardtanh(input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(_MayBeInPlace):
    """x where it is positive, and `negative_slope` · x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Any) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope, self.inplace)


class ELU(_MayBeInPlace):
    """x where it is positive, and alpha · (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Any) -> Tensor:
        return functional.elu(input, self.alpha, self.inplace)


class CELU(_MayBeInPlace):
    """x where it is positive, and alpha · (exp(x / alpha) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Any) -> Tensor:
        return functional.celu(input, self.alpha, self.inplace)


class RReLU(_MayBeInPlace):
    """`LeakyReLU` with random slopes from `lower` to `upper` in training mode, and otherwise their mean."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.lower, self.upper = lower, upper

    def forward(self, input: Any) -> Tensor:
        return functional.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class Threshold(_MayBeInPlace):
    """x where it is above `threshold`, and `value` elsewhere."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.threshold, self.value = threshold, value

    def forward(self, input: Any) -> Tensor:
        return functional.threshold(input, self.threshold, self.value, self.inplace)


class PReLU(Layer):
    """`LeakyReLU` with a trained slope: one in all, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        if isinstance(init, Tensor):
            refuse_lost_derivative("PReLU", init, "F.prelu")
        self.num_parameters, self.init = num_parameters, init
        self.weight = self._parameter(num_parameters, device, dtype)
        self._initialize()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Any) -> Tensor:
        return functional.prelu(input, self.weight)


class GELU(Layer):
    """x times the standard normal probability of a smaller value."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        check_choice("GELU", "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, input: Any) -> Tensor:
        return functional.gelu(input, self.approximate)


class Softplus(Layer):
    """log(1 + exp(beta · x)) / beta."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Any) -> Tensor:
        return functional.softplus(input, self.beta, self.threshold)


class _Shrink(Layer):
    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd


class Hardshrink(_Shrink):
    """0 where |x| is at most `lambd`, and x elsewhere."""

    def forward(self, input: Any) -> Tensor:
        return functional.hardshrink(input, self.lambd)


class Softshrink(_Shrink):
    """x, moved towards 0 by `lambd` but not past it."""

    def forward(self, input: Any) -> Tensor:
        return functional.softshrink(input, self.lambd)


class GLU(Layer):
    """The first half along `dim`, times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Any) -> Tensor:
        return functional.glu(input, self.dim)


class _AlongAxis(Layer):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class Softmax(_AlongAxis):
    """exp(x), scaled to sum to 1 along `dim`."""

    def forward(self, input: Any) -> Tensor:
        return functional.softmax(input, self.dim)


class Softmin(_AlongAxis):
    """softmax(-x) along `dim`."""

    def forward(self, input: Any) -> Tensor:
        return functional.softmin(input, self.dim)


class Softmax2d(Layer):
    """`Softmax` over the channels of (batch, channels, height, width) or (channels, height, width)."""

    def forward(self, input: Any) -> Tensor:
        x = as_tensor("Softmax2d", input)
        if x.ndim not in (3, 4):
            raise ValueError(f"Softmax2d: got shape {x.shape}; pass (batch, channels, height, width), or use Softmax")
        return functional.softmax(x, -3)


class LogSoftmax(_AlongAxis):
    """log(softmax(x)) along `dim`."""

    def forward(self, input: Any) -> Tensor:
        return functional.log_softmax(input, self.dim)
