"""`nn.TransformerEncoder` predicts on nested tensors, which leave out the padded positions. Here those are masked."""

from __future__ import annotations

import math
from typing import Any

import torch

own_forward = torch.nn.TransformerEncoder.forward


def _would_nest(encoder: Any, src: torch.Tensor) -> bool:
    """PyTorch's conditions, but for those on the masks."""
    first = encoder.layers[0]
    is_able = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    if not is_able or first.training or src.ndim != 3 or torch.is_autocast_enabled():
        return False
    return not (torch.is_grad_enabled() and any(own.requires_grad for own in (src, *first.parameters())))


def forward(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
    padding = src_key_padding_mask
    is_padded = padding is not None and (padding.dtype is torch.bool or padding.is_floating_point())
    if not is_padded or mask is not None or is_causal or not _would_nest(self, src):
        return own_forward(self, src, mask, padding, is_causal)
    is_padding = padding.bool()
    is_left_out = torch.ones_like(is_padding).cumsum(1) > (~is_padding).sum(1, keepdim=True)
    bias = torch.zeros_like(padding, dtype=src.dtype).masked_fill(is_left_out, -math.inf)
    if getattr(self, "mask_check", True):  # Then a gap in any row keeps all rows whole.
        nests = (is_left_out == is_padding).all()
        given = padding if padding.is_floating_point() else torch.zeros_like(bias).masked_fill(padding, -math.inf)
        bias, is_left_out = torch.where(nests, bias, given), is_left_out & nests
    output = src.masked_fill(is_left_out[..., None], 0.0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=bias)
    output = output.masked_fill(is_left_out[..., None], 0.0)
    return output if self.norm is None else self.norm(output)
