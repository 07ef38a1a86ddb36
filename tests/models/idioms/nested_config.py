"""Sizes in nested dataclasses, einops for every reshape, fused attention and an output object."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from einops import pack, rearrange, repeat
from einops.layers.torch import Rearrange
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


@dataclass(frozen=True)
class InputConfig:
    image_height: int = 12
    image_width: int = 16
    num_channels: int = 3
    patch_size: int = 4


@dataclass(frozen=True)
class AttentionConfig:
    num_attention_heads: int = 4


@dataclass(frozen=True)
class EncoderConfig:
    hidden_size: int = 32
    num_hidden_layers: int = 2
    intermediate_size: int = 56
    layer_norm_eps: float = 1e-6
    attention: AttentionConfig = field(default_factory=AttentionConfig)


@dataclass(frozen=True)
class ModelConfig:
    inputs: InputConfig = field(default_factory=InputConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    num_labels: int = 9


@dataclass
class Prediction:
    logits: Tensor
    loss: Tensor | None = None


class EncoderLayer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.heads = config.attention.num_attention_heads
        if size % self.heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        self.input_norm = nn.LayerNorm(size, config.layer_norm_eps)
        self.query_key_value = nn.Linear(size, 3 * size)
        self.dense = nn.Linear(size, size)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size, config.layer_norm_eps),
            nn.Linear(size, config.intermediate_size),
            nn.GELU(),
            nn.Linear(config.intermediate_size, size),
        )

    def forward(self, states: Tensor) -> Tensor:
        packed = self.query_key_value(self.input_norm(states))
        query, key, value = rearrange(packed, "b t (h role d) -> role b h t d", role=3, h=self.heads)
        context = scaled_dot_product_attention(query, key, value)
        states = states + self.dense(rearrange(context, "b h t d -> b t (h d)"))
        return states + self.feed_forward(states)


class ConfiguredClassifier(nn.Module):
    def __init__(self, config: ModelConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or ModelConfig()
        inputs, size = config.inputs, config.encoder.hidden_size
        side = inputs.patch_size
        if inputs.image_height % side or inputs.image_width % side:
            raise ValueError("the image must be a whole number of patches")
        rows, cols = inputs.image_height // side, inputs.image_width // side
        self.to_patches = Rearrange("b c (r y) (s x) -> b (r s) (y x c)", r=rows, s=cols, y=side, x=side)
        self.projection = nn.Linear(side * side * inputs.num_channels, size)
        self.summary = nn.Parameter(0.02 * torch.randn(size))
        self.positions = nn.Parameter(0.02 * torch.randn(1 + rows * cols, size))
        self.layers = nn.ModuleList(EncoderLayer(config.encoder) for _ in range(config.encoder.num_hidden_layers))
        self.output_norm = nn.LayerNorm(size, config.encoder.layer_norm_eps)
        self.classifier = nn.Linear(size, config.num_labels)

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Prediction:
        patches = self.projection(self.to_patches(pixel_values))
        states, _ = pack([repeat(self.summary, "d -> b d", b=len(patches)), patches], "b * d")
        states = states + self.positions
        for layer in self.layers:
            states = layer(states)
        logits = self.classifier(self.output_norm(states)[:, 0])
        return Prediction(logits, None if labels is None else nn.functional.cross_entropy(logits, labels))
