"""LayerNorm, RMSNorm and LayerScale."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.parts.base import Features, PartSpec, Stream, chosen

USUAL_EPS = 1e-6


@dataclass(frozen=True)
class NormSpec(PartSpec):
    kind: Literal["layer", "rms"]
    eps: float
    gain: bool = True
    bias: bool = True
    unbiased: bool = False  # the variance divides by D - 1
    eps_outside: bool = False  # eps is added after the square root

    step = "norm"

    def build(self, stream: Stream) -> nn.Module:
        return Norm(self, stream.width)

    def variants(self, stream: Stream) -> list[str]:
        return chosen(
            {
                f"eps {self.eps:.3g}": self.eps != USUAL_EPS,
                "RMSNorm": self.kind == "rms",
                "eps added to the root mean square": self.kind == "rms" and self.eps_outside,
                "norm without an affine part": not self.gain and not self.bias,
                "norm without a bias": self.gain and not self.bias and self.kind == "layer",
            }
        )


def optional_norm(spec: NormSpec | None, dim: int) -> nn.Module:
    return Norm(spec, dim) if spec else nn.Identity()


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last axis. `groups` gives leading axes their own gains."""

    def __init__(self, spec: NormSpec, dim: int, groups: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.spec, self.dim = spec, dim
        self.weight = nn.Parameter(torch.ones(*groups, dim)) if spec.gain else None
        self.bias = nn.Parameter(torch.zeros(*groups, dim)) if spec.bias else None

    @shape_checked
    def forward(self, x: Features) -> Features:
        if self.spec.kind == "layer":
            x = x - x.mean(dim=-1, keepdim=True)
        variance = (x * x).sum(dim=-1, keepdim=True) / (self.dim - self.spec.unbiased)
        if not self.spec.eps:  # a token of padding may be all zeros
            variance = variance.clamp(min=torch.finfo(variance.dtype).tiny)
        if self.spec.eps_outside:
            return _affine(x / (variance.sqrt() + self.spec.eps), self.weight, self.bias)
        return _affine(x / (variance + self.spec.eps).sqrt(), self.weight, self.bias)


class Scale(nn.Module):
    """LayerScale; with a bias, any scaling of channels, such as that of the pixels on entry."""

    def __init__(self, dim: int, bias: bool = False, gain: bool = True) -> None:
        super().__init__()
        self.dim = dim
        self.weight = nn.Parameter(torch.ones(dim)) if gain else None
        self.bias = nn.Parameter(torch.zeros(dim)) if bias else None

    @shape_checked
    def forward(self, x: Features) -> Features:
        return _affine(x, self.weight, self.bias)


def _affine(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    if gain is not None:
        x = x * gain
    if bias is not None:
        x = x + bias
    return x
