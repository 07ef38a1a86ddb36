"""A ViT from stock `torch.nn` parts, in their default [token, batch, feature] layout."""

import torch
from torch import nn


class ImageTransformer(nn.Module):
    def __init__(
        self, img_size=16, patch_size=4, in_chans=3, n_classes=10, d_model=32, nhead=4, num_layers=2, dim_feedforward=64
    ):
        super().__init__()
        if img_size % patch_size:
            raise ValueError("img_size must be a multiple of patch_size")
        self.img_size = img_size
        self.tokenizer = nn.Conv2d(in_chans, d_model, patch_size, stride=patch_size)
        self.cls = nn.Parameter(torch.zeros(1, 1, d_model))
        self.pos = nn.Parameter(0.02 * torch.randn((img_size // patch_size) ** 2 + 1, 1, d_model))
        layer = nn.TransformerEncoderLayer(
            d_model, nhead, dim_feedforward, dropout=0.0, activation="gelu", layer_norm_eps=1e-6, norm_first=True
        )
        # Nested tensors need batch-first, post-norm layers; leaving them on only earns a warning.
        self.encoder = nn.TransformerEncoder(
            layer, num_layers, norm=nn.LayerNorm(d_model, eps=1e-6), enable_nested_tensor=False
        )
        self.fc = nn.Linear(d_model, n_classes)

    def forward(self, src):
        if src.shape[-2:] != (self.img_size, self.img_size):
            raise ValueError(f"expected {self.img_size}x{self.img_size} images")
        src = self.tokenizer(src).flatten(2).permute(2, 0, 1)
        src = torch.cat([self.cls.expand(-1, src.size(1), -1), src]) + self.pos
        return self.fc(self.encoder(src)[0])
