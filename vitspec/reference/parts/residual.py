"""The wiring around a branch, and the block of two branches."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Stage, Tokens
from vitspec.reference.parts.attention import AttentionSpec
from vitspec.reference.parts.base import Features, PartSpec, Stream, chosen
from vitspec.reference.parts.mlp import MlpSpec
from vitspec.reference.parts.norm import USUAL_EPS, NormSpec, Scale, optional_norm

# Where the norm stands: x + f(norm(x)); norm(x + f(x)); x + norm(f(x)); norm(x) + f(norm(x)).
Placement = Literal["pre", "post", "res-post", "shared"]


@dataclass(frozen=True)
class ResidualSpec(PartSpec):
    norm: NormSpec | None
    placement: Placement = "pre"
    layer_scale: bool = False
    skip_weight: float = 1.0
    branch_weight: float = 1.0

    def build(self, stream: Stream) -> nn.Module:
        return Residual(self, stream.width)

    def variants(self, stream: Stream) -> list[str]:
        return chosen({"LayerScale": self.layer_scale, f"{self.placement}-norm": self.placement.endswith("post")})

    def _corrected(self, clauses: Collection[str]) -> "ResidualSpec":
        spec, is_shared = self, self.placement == "shared"
        if "structure.residual" in clauses:
            spec = replace(spec, skip_weight=1.0, branch_weight=1.0, placement="pre" if is_shared else spec.placement)
        if "structure.norm" in clauses:
            norm = spec.norm or NormSpec("layer", USUAL_EPS, gain=False, bias=False)
            spec = replace(spec, norm=norm, placement=spec.placement if is_shared else "pre")
        return spec


@dataclass(frozen=True)
class BranchSpec(PartSpec):
    """Half a block. Its modules are `name` and `name_residual`, as they are in the whole block."""

    name: Literal["attn", "mlp"]
    body: AttentionSpec | MlpSpec
    residual: ResidualSpec

    def build(self, stream: Stream) -> nn.Module:
        return Branch(self, stream)

    def flops(self, stream: Stream) -> int:
        return self.body.flops(stream)


@dataclass(frozen=True)
class BlockSpec(PartSpec):
    attn: AttentionSpec
    attn_residual: ResidualSpec
    mlp: MlpSpec
    mlp_residual: ResidualSpec

    def build(self, stream: Stream) -> nn.Module:
        return FlexibleBlock(self, stream)


class Residual(nn.Module):
    """The wiring around one branch: its norm, its LayerScale and the skip connection."""

    def __init__(self, spec: ResidualSpec, dim: int) -> None:
        super().__init__()
        self.spec, self.dim = spec, dim
        self.norm = optional_norm(spec.norm, dim)
        self.scale = Scale(dim) if spec.layer_scale else nn.Identity()

    @shape_checked
    def forward(self, x: Features, branch: nn.Module) -> Features:
        spec = self.spec
        read = x if spec.placement.endswith("post") else self.norm(x)
        skip = read if spec.placement == "shared" else x
        added = self.norm(branch(read)) if spec.placement == "res-post" else branch(read)
        total = spec.skip_weight * skip + spec.branch_weight * self.scale(added)
        return self.norm(total) if spec.placement == "post" else total


class Branch(nn.ModuleDict):
    def __init__(self, spec: BranchSpec, stream: Stream) -> None:
        super().__init__({spec.name: spec.body.build(stream), f"{spec.name}_residual": spec.residual.build(stream)})
        self.dim = stream.width

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        body, residual = self.values()
        return residual(x, body)


class FlexibleBlock(nn.Module):
    def __init__(self, spec: BlockSpec, stream: Stream) -> None:
        super().__init__()
        self.dim = stream.width
        self.attn, self.attn_residual = spec.attn.build(stream), spec.attn_residual.build(stream)
        self.mlp, self.mlp_residual = spec.mlp.build(stream), spec.mlp_residual.build(stream)
        self.attended, self.output = Stage(), Stage()

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        x = self.attended(self.attn_residual(x, self.attn))
        return self.output(self.mlp_residual(x, self.mlp))
