"""The least that makes a ViT of one layer, so that every rule can judge it. Locks record it, so it must not change."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vitspec.implementations.access import Call
from vitspec.implementations.harness import Harness, TokenOrder
from vitspec.tracing.outputs import tensors

SCAFFOLD = "scaffold"  # the path of all that is not the user's


def run_layer(harness: Harness, call: Call, layer: nn.Module, x: Tensor, rows: int) -> Tensor:
    """Call a layer on tokens [B, T, D], and return its first result in the same order."""
    if harness.order is TokenOrder.MAP:
        return _first(call(layer, x.unflatten(1, (rows, -1)).contiguous())).flatten(1, 2)
    if harness.order is TokenOrder.SEQUENCE:
        return _first(call(layer, x.transpose(0, 1).contiguous())).transpose(0, 1)
    return _first(call(layer, x))


class Scaffold(nn.Module):
    """A small ViT around one layer, which supplies all that the layer lacks.

    Each pixel is a patch, so that an argument which gives the layer an image or a grid means the same.
    """

    def __init__(self, layer: nn.Module, harness: Harness, call: Call) -> None:
        super().__init__()
        self.harness, self.call, width = harness, call, harness.width(layer)
        parts: dict[str, nn.Module] = {"patches": nn.Conv2d(3, width, 1), "final_norm": nn.LayerNorm(width)}
        if harness.prefix:
            parts["prefix"] = nn.Embedding(harness.prefix, width)
        if harness.lacks_norm:
            parts["norm"] = nn.LayerNorm(width)
        if harness.branch == "attention":
            parts["mlp"] = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
            )
        elif harness.branch == "MLP":
            parts["attention"] = nn.Sequential(nn.LayerNorm(width), _Attention(width))
        like = next(parameter for parameter in layer.parameters() if parameter.is_floating_point())
        self.scaffold, self.layer = nn.ModuleDict(parts).to(like), layer

    def forward(self, images: Tensor) -> Tensor:
        own, harness = self.scaffold, self.harness
        x = rearrange(own["patches"](images), "batch width rows columns -> batch (rows columns) width").contiguous()
        if harness.prefix:
            x = torch.cat([own["prefix"].get_parameter("weight").expand(len(x), -1, -1), x], dim=1)
        places = torch.arange(math.prod(x.shape[1:]), dtype=torch.float64).view(x.shape[1:])
        x = x + places.square().sin().to(x)
        if harness.branch == "MLP":
            x = x + own["attention"](x)
        given = own["norm"](x) if harness.lacks_norm else x
        result = run_layer(harness, self.call, self.layer, given, rows=images.shape[2])
        x = x + result if harness.lacks_skip else result
        if harness.branch == "attention":
            x = x + own["mlp"](x)
        return own["final_norm"](x)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x)[:, None].chunk(3, dim=-1)  # one head
        return self.proj(F.scaled_dot_product_attention(q, k, v)[:, 0])


def _first(output: object) -> Tensor:
    return next(iter(tensors(output).values()))
