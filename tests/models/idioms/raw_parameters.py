"""No layers, only arrays: weights are [in..., out...] tensors, as someone coming from JAX would keep them."""

import math

import torch
from torch import nn


def normal(*shape, fan_in):
    return nn.Parameter(torch.randn(shape) / math.sqrt(fan_in))


def zeros(*shape):
    return nn.Parameter(torch.zeros(shape))


def ones(*shape):
    return nn.Parameter(torch.ones(shape))


def layer_norm(x, scale, offset):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-6) * scale + offset


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def init_layer(width, num_heads, mlp_dim):
    d = width // num_heads
    return nn.ParameterDict(
        {
            "scale_0": ones(width),
            "offset_0": zeros(width),
            "w_qkv": normal(width, num_heads, d, 3, fan_in=width),
            "b_qkv": zeros(num_heads, d, 3),
            "w_o": normal(num_heads, d, width, fan_in=width),
            "b_o": zeros(width),
            "scale_1": ones(width),
            "offset_1": zeros(width),
            "w_up": normal(width, mlp_dim, fan_in=width),
            "b_up": zeros(mlp_dim),
            "w_down": normal(mlp_dim, width, fan_in=mlp_dim),
            "b_down": zeros(width),
        }
    )


def apply_layer(p, x):
    y = layer_norm(x, p["scale_0"], p["offset_0"])
    q, k, v = (torch.tensordot(y, p["w_qkv"], dims=1) + p["b_qkv"]).unbind(-1)
    logits = torch.einsum("bqhd,bkhd->bhqk", q / math.sqrt(q.shape[-1]), k)
    y = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v)
    x = x + (torch.tensordot(y, p["w_o"], dims=2) + p["b_o"])

    y = layer_norm(x, p["scale_1"], p["offset_1"])
    y = gelu(torch.einsum("btd,df->btf", y, p["w_up"]) + p["b_up"])
    return x + (y @ p["w_down"] + p["b_down"])


class ArrayViT(nn.Module):
    def __init__(self, input_shape=(3, 8, 12), patch=4, width=16, depth=2, num_heads=2, mlp_dim=40, classes=6):
        super().__init__()
        channels, height, breadth = input_shape
        if height % patch or breadth % patch or width % num_heads:
            raise ValueError("patch must divide the image, and num_heads the width")
        self.tiling = (channels, height // patch, patch, breadth // patch, patch)
        self.w_embed = normal(patch, patch, channels, width, fan_in=patch * patch * channels)
        self.b_embed = zeros(width)
        self.cls = zeros(width)
        self.posemb = normal(1 + (height // patch) * (breadth // patch), width, fan_in=width)
        self.layers = nn.ModuleList(init_layer(width, num_heads, mlp_dim) for _ in range(depth))
        self.scale, self.offset = ones(width), zeros(width)
        self.w_head, self.b_head = normal(width, classes, fan_in=width), zeros(classes)

    def forward(self, image):
        channels, rows, patch, cols, _ = self.tiling
        if image.shape[1:] != (channels, rows * patch, cols * patch):
            raise ValueError(f"unexpected image shape {tuple(image.shape)}")
        n = image.shape[0]
        x = torch.tensordot(image.reshape(n, *self.tiling), self.w_embed, dims=([3, 5, 1], [0, 1, 2])) + self.b_embed
        x = torch.cat([self.cls.expand(n, 1, -1), x.flatten(1, 2)], dim=1) + self.posemb
        for p in self.layers:
            x = apply_layer(p, x)
        return layer_norm(x, self.scale, self.offset)[:, 0] @ self.w_head + self.b_head
