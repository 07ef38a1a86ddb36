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
        total = 0
        for block in self.blocks:
            if block.mlp:
                total += block.attn.flops(stream, queries=1) + block.mlp.flops(alone)
        return total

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
        token = self.attended(self.attn_residual(x, self._attend_from_first)[:, :1])
        token = self.output(self.mlp_residual(token, self.mlp))
        return torch.cat([token, x[:, 1:]], dim=1)

    def _attend_from_first(self, tokens: Tensor) -> Tensor:
        return self.attn(tokens[:, :1], tokens).expand_as(tokens)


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
