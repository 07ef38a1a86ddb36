"""A convnet author's ViT: tokens stay [batch, channel, token] and every linear layer is a 1x1 convolution."""

import torch
from torch import nn


class ChannelNorm(nn.Module):
    def __init__(self, planes: int):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(1, planes, 1))
        self.beta = nn.Parameter(torch.zeros(1, planes, 1))

    def forward(self, x):
        var, mean = torch.var_mean(x, dim=1, correction=0, keepdim=True)
        return (x - mean) / (var + 1e-6).sqrt() * self.gamma + self.beta


class NonLocal(nn.Module):
    def __init__(self, planes: int, head_num: int):
        super().__init__()
        self.head_num = head_num
        self.conv_kqv = nn.Conv1d(planes, 3 * planes, 1)
        self.conv_out = nn.Conv1d(planes, planes, 1)

    def forward(self, x):
        n, c, length = x.shape
        k, q, v = self.conv_kqv(x).view(n, 3, self.head_num, c // self.head_num, length).unbind(1)
        # Half of the scale goes on each side. Keys index the rows, so the softmax runs down the columns.
        root = (c // self.head_num) ** -0.25
        affinity = ((k * root).transpose(2, 3) @ (q * root)).softmax(dim=2)
        return self.conv_out((v @ affinity).reshape(n, c, length))


class Unit(nn.Module):
    def __init__(self, planes: int, head_num: int, inner: int):
        super().__init__()
        self.spatial = nn.Sequential(ChannelNorm(planes), NonLocal(planes, head_num))
        self.pointwise = nn.Sequential(
            ChannelNorm(planes), nn.Conv1d(planes, inner, 1), nn.GELU(), nn.Conv1d(inner, planes, 1)
        )

    def forward(self, x):
        x = torch.add(x, self.spatial(x))
        return torch.add(x, self.pointwise(x))


class PointwiseViT(nn.Module):
    def __init__(
        self,
        input_resolution: int | tuple[int, int] = (8, 16),
        kernel_size: int = 4,
        in_c: int = 3,
        dim: int = 16,
        num_blks: int = 2,
        head_num: int = 2,
        mlp_ratio: float = 3.0,
        output_dim: int = 4,
    ):
        super().__init__()
        h, w = (input_resolution,) * 2 if isinstance(input_resolution, int) else input_resolution
        if h % kernel_size or w % kernel_size or dim % head_num:
            raise ValueError("kernel_size must divide input_resolution, and head_num must divide dim")
        self.resolution = (h, w)
        self.to_depth = nn.PixelUnshuffle(kernel_size)
        self.conv_in = nn.Conv2d(in_c * kernel_size**2, dim, 1)
        self.token = nn.Parameter(torch.zeros(1, dim, 1))
        self.pos = nn.Parameter(0.02 * torch.randn(1, dim, 1 + h * w // kernel_size**2))
        self.features = nn.Sequential(
            *[Unit(dim, head_num, int(dim * mlp_ratio)) for _ in range(num_blks)], ChannelNorm(dim)
        )
        self.conv_cls = nn.Conv1d(dim, output_dim, 1)

    def forward(self, x):
        if tuple(x.shape[2:]) != self.resolution:
            raise ValueError(f"built for {self.resolution}, got {tuple(x.shape[2:])}")
        x = self.conv_in(self.to_depth(x)).flatten(2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=2) + self.pos
        return self.conv_cls(self.features(x)[:, :, :1]).squeeze(2)
