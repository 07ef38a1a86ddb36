"""Class-attention blocks: the class token alone attends, and alone goes through the MLP (Touvron et al., 2021)."""

from dataclasses import dataclass, replace

import torch
from einops import repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Stage, Tokens
from vitspec.reference.parts.base import PartSpec, Stream
from vitspec.reference.parts.residual import BlockSpec


@dataclass(frozen=True)
class ClassBlocksSpec(PartSpec):
    blocks: tuple[BlockSpec, ...]
    joins_token: bool = True  # otherwise the stream has brought it

    def build(self, stream: Stream) -> nn.Module:
        return ClassBlocks(self, self.output(stream))

    def output(self, stream: Stream) -> Stream:
        return replace(stream, prefix=stream.prefix + self.joins_token)

    def flops(self, stream: Stream) -> int:
        stream, alone = self.output(stream), Stream(1, (0,), stream.width)
        return sum(block.attn.flops(stream, queries=1) + block.mlp.flops(alone) for block in self.blocks if block.mlp)

    def words(self) -> str:
        return f"{len(self.blocks)} class-attention blocks"

    def variants(self, stream: Stream) -> list[str]:
        return ["class-attention blocks"]


class ClassBlock(nn.Module):
    def __init__(self, spec: BlockSpec, stream: Stream) -> None:
        super().__init__()
        assert spec.mlp and spec.mlp_residual
        self.dim = stream.width
        self.attn, self.attn_residual = spec.attn.build(stream), spec.attn_residual.build(stream)
        self.mlp, self.mlp_residual = spec.mlp.build(stream), spec.mlp_residual.build(stream)
        self.attended, self.output = Stage(), Stage()

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        # The wiring sees all the tokens, since its norm is the keys' too. Only the first token of its result is kept.
        token = self.attn_residual(x, lambda read: self.attn(read[:, :1], read).expand_as(read))[:, :1]
        return torch.cat([self.output(self.mlp_residual(self.attended(token), self.mlp)), x[:, 1:]], dim=1)


class ClassBlocks(nn.Module):
    def __init__(self, spec: ClassBlocksSpec, stream: Stream) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(stream.width)) if spec.joins_token else None
        self.blocks = nn.Sequential(*(ClassBlock(block, stream) for block in spec.blocks))

    @shape_checked
    def forward(self, x: Float[Tensor, "batch given width"]) -> Float[Tensor, "batch tokens width"]:
        if self.token is not None:
            x = torch.cat([repeat(self.token, "d -> b 1 d", b=len(x)), x], dim=1)
        return self.blocks(x)
