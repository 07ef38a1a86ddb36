"""Class-attention blocks: the class token alone attends, and alone goes through the MLP (Touvron et al., 2021)."""

from dataclasses import dataclass, replace

import torch
from einops import repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Stage, Tokens
from vitspec.reference.parts.base import PartSpec, Stream, chosen
from vitspec.reference.parts.norm import NormSpec, optional_norm
from vitspec.reference.parts.residual import BlockSpec


@dataclass(frozen=True)
class ClassBlockSpec(BlockSpec):
    """One such block. As a rule its first norm takes all the tokens, all are keys, and the patches stay as they are.

    XCiT's (El-Nouby et al., 2021) runs its two sums over all the tokens, and a branch hands on the patches that it
    was given:

        x = x + scale * cat([attn(norm(x)), norm(x)[1:]])      adds_normed_patches
        x = norm(x)                                            second_norm_on_patches, or on the token alone
        x = x + cat([scale * mlp(x[:1]), x[1:]])               doubles_patches, and skips_from_norm
    """

    norms_token_alone: bool = False  # the patches are read as they are, or through `patch_norm`
    patch_norm: NormSpec | None = None
    patches_are_only_keys: bool = False  # the token does not attend to itself
    adds_normed_patches: bool = False
    second_norm_on_patches: bool = False
    doubles_patches: bool = False
    skips_from_norm: bool = False  # the MLP's skip connection starts behind its norm

    def build(self, stream: Stream) -> nn.Module:
        return ClassBlock(self, stream)

    @property
    def changes_patches(self) -> bool:
        return self.adds_normed_patches or self.second_norm_on_patches or self.doubles_patches

    def variants(self, stream: Stream) -> list[str]:
        return chosen(
            {
                "class attention to patches that are not normed": self.norms_token_alone and not self.patch_norm,
                "class attention with a norm for the patches": self.patch_norm,
                "class attention to the patches alone": self.patches_are_only_keys,
                "class blocks that change the patches": self.changes_patches,
                "class blocks with their second norm on the stream": self.skips_from_norm,
            }
        )


@dataclass(frozen=True)
class ClassBlocksSpec(PartSpec):
    blocks: tuple[ClassBlockSpec, ...]
    joins_token: bool = True  # otherwise the stream has brought it
    norm: NormSpec | None = None  # of the patches, before the token joins them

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
        return chosen({"class-attention blocks": True, "a norm before the class blocks": self.norm})


class ClassBlock(nn.Module):
    def __init__(self, spec: ClassBlockSpec, stream: Stream) -> None:
        super().__init__()
        assert spec.mlp and spec.mlp_residual
        self.spec, self.dim = spec, stream.width
        self.attn, self.attn_residual = spec.attn.build(stream), spec.attn_residual.build(stream)
        wiring = replace(spec.mlp_residual, placement="shared") if spec.skips_from_norm else spec.mlp_residual
        self.mlp, self.mlp_residual = spec.mlp.build(stream), wiring.build(stream)
        self.patch_norm = optional_norm(spec.patch_norm, stream.width)
        self.attended, self.output = Stage(), Stage()

    @shape_checked
    def forward(self, x: Tokens) -> Tokens:
        token, patches = x[:, :1], x[:, 1:]
        read = self.patch_norm(patches) if self.spec.norms_token_alone else self.attn_residual.read(patches)
        token = self.attended(self.attn_residual(token, lambda query: self._attend(query, read)))
        token = self.output(self.mlp_residual(token, self.mlp))
        if self.spec.adds_normed_patches:
            patches = patches + self.attn_residual.scale(read)
        if self.spec.second_norm_on_patches:
            patches = self.mlp_residual.read(patches)
        if self.spec.doubles_patches:
            patches = 2 * patches
        return torch.cat([token, patches], dim=1)

    def _attend(self, query: Tensor, patches: Tensor) -> Tensor:
        return self.attn(query, patches if self.spec.patches_are_only_keys else torch.cat([query, patches], dim=1))


class ClassBlocks(nn.Module):
    def __init__(self, spec: ClassBlocksSpec, stream: Stream) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(stream.width)) if spec.joins_token else None
        self.norm = optional_norm(spec.norm, stream.width)
        self.blocks = nn.Sequential(*(block.build(stream) for block in spec.blocks))

    @shape_checked
    def forward(self, x: Float[Tensor, "batch given width"]) -> Float[Tensor, "batch tokens width"]:
        x = self.norm(x)
        if self.token is not None:
            x = torch.cat([repeat(self.token, "d -> b 1 d", b=len(x)), x], dim=1)
        return self.blocks(x)
