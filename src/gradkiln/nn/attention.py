"""Attention layers. Here a bool mask is true where attention is forbidden, as in PyTorch's layers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from gradkiln.core.basics import reshape
from gradkiln.core.dtypes import is_bool
from gradkiln.core.node import Node
from gradkiln.core.shapes import Shape
from gradkiln.functions.creation import full, triu
from gradkiln.functions.reductions import mean_over
from gradkiln.nn import functional, init
from gradkiln.nn.arguments import check_choice, float_type, refuse, whole_number
from gradkiln.nn.basic import Dropout, Linear
from gradkiln.nn.containers import ModuleList
from gradkiln.nn.functional.attention import attention_weights, long_attention, mask_node, may_be_long
from gradkiln.nn.functional.dense import project
from gradkiln.nn.functional.noise import drop, drops
from gradkiln.nn.layer import Layer, OptionalParameter, Rate
from gradkiln.nn.module import Module
from gradkiln.nn.normalization import LayerNorm
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.movement import slice_axis, transpose
from gradkiln.tensors.operands import as_tensor, eagerly, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap

_NAME = "MultiheadAttention"


def _allowed(name: str, mask: Any, layouts: dict[Shape, Shape]) -> list[Node]:
    """A mask as `attention_weights` takes it. `layouts` maps each shape it may have to one that broadcasts."""
    if mask is None:
        return []
    node = mask_node(_NAME, name, mask)
    if node.shape not in layouts:
        raise ValueError(f"{_NAME}: {name} has shape {node.shape}; pass {' or '.join(map(str, layouts))}")
    return [reshape(~node if is_bool(node.dtype) else node, layouts[node.shape])]


class MultiheadAttention(Layer):
    """Attention with `num_heads` heads between projections of the queries, keys and values.

    Inputs are (length, batch, features), with `batch_first` (batch, length, features), or one sequence.
    """

    dropout = Rate()

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        refuse(_NAME, "append to the keys and values yourself", add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn)
        if whole_number(_NAME, "embed_dim", embed_dim) % whole_number(_NAME, "num_heads", num_heads):
            raise ValueError(f"{_NAME}: got embed_dim={embed_dim}; use a multiple of num_heads={num_heads}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if width is None else width for width in (kdim, vdim))
        self.dropout, self.batch_first = dropout, batch_first
        joined = self.kdim == self.vdim == embed_dim
        self.in_proj_weight: OptionalParameter = (
            self._parameter((3 * embed_dim, embed_dim), device, dtype) if joined else None
        )
        for letter, width in zip("qkv", (embed_dim, self.kdim, self.vdim)):
            setattr(
                self, f"{letter}_proj_weight", None if joined else self._parameter((embed_dim, width), device, dtype)
            )
        self.in_proj_bias: OptionalParameter = self._parameter(3 * embed_dim, device, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._initialize()

    def reset_parameters(self) -> None:
        for weight in (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight):
            if weight is not None:
                init.xavier_uniform_(weight)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                init.zeros_(bias)

    def _third(self, whole: Node, axis: int, position: int) -> Node:
        return slice_axis(whole, axis, position * self.embed_dim, self.embed_dim)

    def _project(self, query: Any, key: Any, value: Any) -> list[Node]:
        joined, bias = self.in_proj_weight, self.in_proj_bias
        if query is key is value and joined is not None:
            together = project(_NAME, node_of(_NAME, query), joined, bias)
            return [self._third(together, together.ndim - 1, position) for position in range(3)]
        apart = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        return [
            project(
                _NAME,
                node_of(_NAME, source),
                apart[position] if joined is None else wrap(self._third(read(joined), 0, position)),
                None if bias is None else wrap(self._third(read(bias), 0, position)),
            )
            for position, source in enumerate((query, key, value))
        ]

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, with `need_weights`, the attention weights. `is_causal` needs no `attn_mask` with it."""
        projected = self._project(query, key, value)
        shapes = [x.shape[:-1] for x in projected]
        layout = "t" if len(shapes[0]) == 1 else "nt" if self.batch_first else "tn"
        sizes = [dict(zip(layout, shape)) for shape in shapes]
        if {*map(len, shapes)} != {len(layout)} or sizes[1] != sizes[2] or sizes[0].get("n") != sizes[1].get("n"):
            order = "(batch, length" if self.batch_first else "(length, batch"
            raise ValueError(
                f"{_NAME}: query, key and value begin with shapes {shapes}; pass each as {order}, features) with one "
                "batch size, and as many keys as values"
            )
        heads, lengths = self.num_heads, (sizes[0]["t"], sizes[1]["t"])
        batch = (sizes[0]["n"],) if "n" in layout else ()
        masks = _allowed(
            "attn_mask", attn_mask, {lengths: lengths, (math.prod(batch) * heads, *lengths): (*batch, heads, *lengths)}
        ) + _allowed("key_padding_mask", key_padding_mask, {(*batch, lengths[1]): (*batch, 1, 1, lengths[1])})

        queries, keys, values = (reshape(x, (*x.shape[:-1], heads, self.head_dim)) for x in projected)
        by_query, by_key, pairs = layout + "hd", layout.replace("t", "k") + "hd", "n" * len(batch) + "htk"
        factor = 1 / math.sqrt(self.head_dim)
        if not need_weights and may_be_long(queries, lengths[1]):
            by_head = pairs.replace("k", "d")
            parts = [transpose(x, list(map(by_query.index, by_head))) for x in (queries * factor, keys, values)]
            rate = self._dropout if drops(self._dropout, self.training) else None
            found = long_attention(parts[0], parts[1], parts[2], masks, is_causal, rate)
            found = reshape(transpose(found, list(map(by_head.index, by_query))), projected[0].shape)
            return self.out_proj(wrap(found)), None
        scores = contract(queries, keys, by_query, by_key, pairs) * factor
        weights = drop(attention_weights(scores, masks, is_causal), self._dropout, self.training)
        output = self.out_proj(wrap(reshape(contract(weights, values, pairs, by_key, by_query), projected[0].shape)))
        if not need_weights:
            return output, None
        return output, wrap(mean_over(weights, (len(batch),)) if average_attn_weights else weights)


class _TransformerLayer(Module):
    _has_memory = False  # Whether it also attends to an encoder's output.

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shared = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)
        if self._has_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        self.norm_first = norm_first
        self.norm1 = LayerNorm(d_model, layer_norm_eps, **shared)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, **shared)
        if self._has_memory:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, **shared)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._has_memory:
            self.dropout3 = Dropout(dropout)
        if isinstance(activation, str):
            check_choice(type(self).__name__, "activation", activation, ("relu", "gelu"))
        self.activation = getattr(functional, activation) if isinstance(activation, str) else activation

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _residual(self, x: Tensor, block: Callable[[Tensor], Tensor], dropout: Module, norm: Module) -> Tensor:
        return x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))


def _attending(attention: Module, memory: Any, mask: Any, padding: Any, is_causal: bool) -> Callable[[Tensor], Tensor]:
    """Attention to `memory`, or with None to the queries themselves."""

    def attend(x: Tensor) -> Tensor:
        keys = x if memory is None else memory
        masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
        return attention(x, keys, keys, need_weights=False, **masks)[0]

    return attend


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and a two-layer perceptron, each with a residual connection and layer normalisation."""

    def forward(
        self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Tensor:
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(as_tensor("TransformerEncoderLayer", src), attend, self.dropout1, self.norm1)
        return self._residual(x, self._feed_forward, self.dropout2, self.norm2)


class TransformerDecoderLayer(_TransformerLayer):
    """A `TransformerEncoderLayer` that, before its perceptron, also attends to an encoder's output, `memory`."""

    _has_memory = True

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x, memory = as_tensor("TransformerDecoderLayer", tgt), as_tensor("TransformerDecoderLayer", memory)
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        x = self._residual(x, attend, self.dropout1, self.norm1)
        x = self._residual(x, recall, self.dropout2, self.norm2)
        return self._residual(x, self._feed_forward, self.dropout3, self.norm3)


def _copies(function: str, layer: Module, count: int) -> ModuleList:
    with eagerly():
        return ModuleList(copy.deepcopy(layer) for _ in range(whole_number(function, "num_layers", count)))


class TransformerEncoder(Module):
    """`num_layers` copies of `encoder_layer`, and then `norm` if it is given."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__()
        self.layers = _copies("TransformerEncoder", encoder_layer, num_layers)
        self.num_layers, self.norm = len(self.layers), norm

    def forward(
        self, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)


class TransformerDecoder(Module):
    """`num_layers` copies of `decoder_layer`, and then `norm` if it is given."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__()
        self.layers = _copies("TransformerDecoder", decoder_layer, num_layers)
        self.num_layers, self.norm = len(self.layers), norm

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        for layer in self.layers:
            tgt = layer(
                tgt,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return tgt if self.norm is None else self.norm(tgt)


class Transformer(Layer):
    """An encoder and a decoder (Vaswani and others, 2017), without embeddings. All matrices start as Xavier's."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shared = bias, device, dtype
        settings = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first

        def stack(kind: Callable[..., Module], layer: type[_TransformerLayer], count: int) -> Module:
            return kind(layer(*settings, *shared), count, LayerNorm(d_model, layer_norm_eps, True, *shared))

        if custom_encoder is None:
            custom_encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._initialize()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self.decoder(
            tgt,
            self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal),
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        """The float mask that hides later positions: -inf above the diagonal, and 0 elsewhere."""
        return triu(full((sz, sz), -math.inf, dtype=float_type("Transformer", dtype), device=device), k=1)
