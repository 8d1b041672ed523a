"""The GPT in plain PyTorch: the oracle for logits and gradients, and the training peer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    """The switches of the model table in docs/design.md."""

    layers: int
    heads: int
    width: int
    context: int
    vocab: int = 65
    kv_heads: int | None = None  # None: as many as heads
    hidden: int | None = None  # of the MLP. None: 4 x width; 0: no MLP
    norm: str = "layer"  # layer | rms
    epsilon: float = 1e-5
    positions: str = "learned"  # learned | rope | none
    rope_base: float = 10000.0
    activation: str = "gelu"  # gelu | gelu-tanh | relu | swiglu
    qk_norm: bool = False  # RMSNorm on each query and key head, before rotation
    qkv_bias: bool = False
    bias: bool = False  # attention output and MLP
    head_bias: bool = False
    tied: bool = True
    dropout: float = 0.0  # attention weights and residual branches
    embedding_dropout: float = 0.0


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def make_norm(shape: Shape) -> nn.Module:
    return (nn.LayerNorm if shape.norm == "layer" else nn.RMSNorm)(shape.width, eps=shape.epsilon)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions in the split-halves convention that Hugging Face files use."""
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).type_as(x)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width = shape.width
        self.hidden = 4 * width if shape.hidden is None else shape.hidden
        self.head_size = width // shape.heads
        self.qkv_widths = [width] + 2 * [(shape.kv_heads or shape.heads) * self.head_size]
        self.attention_norm = make_norm(shape)
        self.qkv = nn.Linear(width, sum(self.qkv_widths), shape.qkv_bias)
        if shape.qk_norm:
            self.q_norm = nn.RMSNorm(self.head_size, eps=shape.epsilon)
            self.k_norm = nn.RMSNorm(self.head_size, eps=shape.epsilon)
        self.attention_out = nn.Linear(width, width, shape.bias)
        if self.hidden:
            self.mlp_norm = make_norm(shape)
            self.mlp_in = nn.Linear(width, self.hidden * (2 if shape.activation == "swiglu" else 1), shape.bias)
            self.mlp_out = nn.Linear(self.hidden, width, shape.bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        shape = self.shape
        dropout = shape.dropout if self.training else 0.0
        parts = self.qkv(self.attention_norm(x)).split(self.qkv_widths, -1)
        q, k, v = (part.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for part in parts)
        if shape.qk_norm:
            q, k = self.q_norm(q.float()).type_as(v), self.k_norm(k.float()).type_as(v)
        if shape.positions == "rope":
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=bool(shape.kv_heads)
        )
        x = x + F.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)), dropout)
        if not self.hidden:
            return x
        hidden = ACTIVATIONS[shape.activation](self.mlp_in(self.mlp_norm(x)))
        return x + F.dropout(self.mlp_out(hidden), dropout)


class Gpt(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocab, shape.width)
        if shape.positions == "learned":
            self.positions = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = make_norm(shape)
        self.head = nn.Linear(shape.width, shape.vocab, shape.head_bias)
        if shape.tied:
            self.head.weight = self.tokens.weight
        half = shape.width // shape.heads // 2
        self.register_buffer("frequencies", shape.rope_base ** (-torch.arange(half) / half), persistent=False)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                depth = 2 * shape.layers if name.endswith("_out.weight") else 1
                nn.init.normal_(weight, std=0.02 / math.sqrt(depth))
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)
        x = self.tokens(ids)
        if self.shape.positions == "learned":
            x = x + self.positions(places)
        x = F.dropout(x, self.shape.embedding_dropout, self.training)
        angles = places[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.final_norm(x))

    def loss(self, windows: Tensor) -> Tensor:
        """Mean cross-entropy of each window's tokens, given those before them."""
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1).float(), windows[:, 1:].flatten())
