"""Plug the parts together for a given `Architecture`."""

from collections import OrderedDict

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference import architecture as specs
from vitspec.reference import variants as parts
from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Attention, PatchEmbed, Stage, TokenEmbed
from vitspec.reference.model import Images, ViT


class AssembledViT(ViT):
    """The reference for any architecture. It returns the main output; `stages` has the rest as `outputs.N`."""

    def __init__(self, architecture: specs.Architecture) -> None:
        nn.Module.__init__(self)
        self.architecture = architecture
        self.patch_embed = _patch_embed(architecture)
        self.token_embed = TokenEmbed(architecture.patches, architecture.width, num_prefix=architecture.prefix_tokens)
        self.input_norm = _norm(architecture.input_norm, architecture.width)
        self.blocks = nn.Sequential(*(_block(block, architecture) for block in architecture.blocks))
        self.readouts = nn.ModuleList(
            _chain(steps, architecture.width, architecture) for steps in architecture.readouts
        )
        self.patches, self.tokens = Stage(), Stage()
        self.outputs = nn.ModuleList(Stage() for _ in architecture.readouts)

    @shape_checked
    def forward(self, images: Images) -> Float[Tensor, "batch *features"]:  # noqa: F821
        x = self.patches(self.patch_embed(images))
        x = self.blocks(self.input_norm(self.tokens(self.token_embed(x))))
        return [stage(readout(x)) for stage, readout in zip(self.outputs, self.readouts, strict=True)][0]


def _norm(spec: specs.NormSpec | None, dim: int) -> nn.Module:
    return parts.Norm(spec, dim) if spec else nn.Identity()


def _patch_embed(whole: specs.Architecture) -> PatchEmbed:
    spec = whole.patch_embed
    layer = PatchEmbed(whole.image_size, whole.patch_size, whole.channels, whole.width)
    pixels = layer.proj.in_features
    layer.before = parts.Scale(pixels, bias=True) if spec.pixel_affine else _norm(spec.norm_before, pixels)
    layer.proj = nn.Linear(pixels, whole.width, spec.bias)
    layer.after = _norm(spec.norm_after, whole.width)
    return layer


def _attention(spec: specs.AttentionSpec, dim: int, tokens: int) -> Attention:
    layer = Attention(dim, spec.heads, qk_scale=spec.scale, head_size=spec.head_size)
    inner, values = spec.heads * spec.head_size, spec.heads * spec.value_size

    def after(norm: specs.HeadNormSpec | None) -> nn.Sequential:
        steps: OrderedDict[str, nn.Module] = OrderedDict()
        if norm:
            steps["heads"] = parts.HeadNorm(norm, spec.heads, spec.head_size)
        if spec.rotary:
            steps["rotary"] = parts.Rotary(tokens, inner)
        return nn.Sequential(steps)

    layer.query = nn.Linear(dim, inner, spec.query_bias)
    layer.key = nn.Linear(dim, inner, spec.key_bias)
    layer.value = nn.Linear(dim, values, spec.value_bias)
    layer.after_query, layer.after_key = after(spec.query_norm), after(spec.key_norm)
    if spec.relative_bias or spec.masked:
        layer.logit_bias = nn.Parameter(torch.zeros(spec.heads, tokens, tokens))
    layer.inner_norm = _norm(spec.inner_norm, values)
    layer.proj = nn.Linear(values, dim, spec.projection_bias) if spec.projection else nn.Identity()
    return layer


def _mlp(spec: specs.MlpSpec, dim: int) -> parts.FlexibleMlp:
    return parts.FlexibleMlp(
        nn.Linear(dim, spec.hidden, spec.first_bias),
        nn.Linear(dim, spec.hidden, spec.gate_bias) if spec.gated else None,
        parts.Activation(spec.activation),
        _norm(spec.inner_norm, spec.hidden),
        nn.Linear(spec.hidden, dim, spec.second_bias),
    )


def _block(spec: specs.BlockSpec, whole: specs.Architecture) -> parts.FlexibleBlock:
    return parts.FlexibleBlock(
        _attention(spec.attn, whole.width, whole.tokens),
        parts.Residual(spec.attn_residual, whole.width),
        _mlp(spec.mlp, whole.width),
        parts.Residual(spec.mlp_residual, whole.width),
    )


def _chain(steps: tuple[specs.StepSpec, ...], dim: int, whole: specs.Architecture) -> nn.Sequential:
    chain = nn.Sequential()
    for step in steps:
        match step:
            case specs.NormSpec():
                chain.append(parts.Norm(step, dim))
            case specs.ActivationSpec():
                chain.append(parts.Activation(step))
            case specs.PoolSpec():
                chain.append(parts.Pool(step, whole.prefix_tokens, whole.tokens))
            case specs.DenseSpec():
                chain.append(nn.Linear(dim, step.outputs, step.bias))
            case specs.AttentionPoolSpec():
                attention = _attention(step.attn, dim, whole.tokens)
                if not step.query_projection:
                    attention.add_module("query", nn.Identity())
                chain.append(parts.AttentionPool(attention, step.skipped_tokens))
            case specs.ScorePoolSpec():
                chain.append(parts.ScorePool(dim, step.bias, step.skipped_tokens))
            case specs.ResidualMlpSpec():
                chain.append(parts.ResidualMlp(parts.Norm(step.norm, dim), _mlp(step.mlp, dim)))
            case specs.AverageSpec():
                chain.append(parts.Average([_chain(head, dim, whole) for head in step.heads]))
        dim = width_after(step, dim)
    return chain


def width_after(step: specs.StepSpec, dim: int) -> int:
    match step:
        case specs.PoolSpec():
            return dim * len(step.parts)
        case specs.DenseSpec():
            return step.outputs
        case specs.AverageSpec():
            for inner in step.heads[0]:
                dim = width_after(inner, dim)
    return dim
