"""A model's parts in words: as one line, as a list of variants, and the role of each tensor."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from vitspec.recovery.part import Part
from vitspec.recovery.sources import Source, WeightMap
from vitspec.reference import parts as specs
from vitspec.reference.part_list import PartList
from vitspec.reference.parts.base import chosen
from vitspec.results import size_in_words

# Replaced in this order, so that a longer path comes before a piece of it.
_ROLE_WORDS = {
    "patch_embed.proj": "patch projection",
    "token_embed.prefix": "class and other prefix tokens",
    "token_embed.positions": "position table",
    "attn_residual.norm": "attention norm",
    "mlp_residual.norm": "MLP norm",
    "_residual.scale": " LayerScale",
    "attn.proj": "attention output",
    "attn.logit_bias": "relative position bias",
    "attn.offset_bias": "relative position bias",
    "attn.offset_keys": "relative position table",
    "patch_embed.graph.steps": "stem step",
    "before.0.steps": "neck step",
    "readouts.0.0.steps": "head step",
    "attn.tensors": "attention core, tensor",
    "mlp.tensors": "MLP core, tensor",
    "attn.after_value.heads": "value",
    "attn.after_query.heads": "query",
    "attn.after_key.heads": "key",
    "attn.": "",
    "blocks": "block",
    "readouts.0.": "readout step ",
}


def role_in_words(role: str) -> str:
    """Say what a tensor of the reference is: "blocks.0.attn.proj.bias" is "block 0 attention output bias"."""
    for path, words in _ROLE_WORDS.items():
        role = role.replace(path, words)
    return role.replace(".", " ").replace("_", " ")


def headline(parts: PartList) -> str:
    """Describe a whole model in one line. One that was not read whole gets none."""
    if not parts.is_whole:
        return ""
    embedding = parts.embedding.words() if isinstance(parts.embedding, specs.StemSpec) else ""
    words = [
        f"{size_in_words((parts.image.width, *parts.image.grid))} images",
        embedding or f"{size_in_words(parts.patch_size)} patches",
    ]
    for (_, stream), alike in groupby(_blocks_with_streams(parts), lambda pair: (type(pair[0]), pair[1])):
        words.append(_stage_in_words(stream, [block for block, _ in alike]))
    readout = specs.ChainSpec(parts.readouts[0]).words() or "the tokens as they are"
    return f"{', '.join(words)}, then {readout}"


def variants(parts: PartList, roles: WeightMap, class_token_last: bool) -> tuple[str, ...]:
    """List each choice in which a whole model differs from the plain reference."""
    names = _embedding_variants(parts, roles, class_token_last)
    names += parts.embedding.variants(parts.image)
    names += parts.token_embed.variants(parts.first_stream)
    names += _variants_within((parts.embedding, parts.input_norm), parts.first_stream)
    blocks = _blocks_with_streams(parts)
    for block, stream in blocks:
        names += _variants_within(block, stream)
    names += _variants_within(parts.readouts, parts.last_stream)
    if len({(stream.grid, stream.width) for _, stream in blocks}) > 1:
        names.append("stages that change the grid or the width")
    elif len(set(parts.blocks)) > 1:
        names.append("options that differ from block to block")
    if any(is_computed(role, source) for role, source in roles.items()):
        names.append("computed weights")
    if any(_is_stored_less_one(role, source) for role, source in roles.items()):
        names.append("gain stored as 1+g")
    names += _readout_variants(parts)
    return tuple(dict.fromkeys(names))


def part_variants(parts: Iterable[Part]) -> tuple[str, ...]:
    """List the variants that single parts show, for a model that was not read whole."""
    names = []
    for part in parts:
        if part.start:
            names += _variants_within(part.spec, part.start.stream)
    return tuple(dict.fromkeys(names))


def is_computed(role: str, source: Source) -> bool:
    """Tell whether a role is the weight of a linear layer or a convolution, and more than a rearranged tensor."""
    return role.endswith(".weight") and len(source.shape) > 1 and ".norm." not in role and not source.is_plain


def _is_stored_less_one(role: str, source: Source) -> bool:
    may_be_a_gain = "norm" in role or "readouts" in role
    return may_be_a_gain and bool(source.pieces) and source.fixed is not None and bool((source.fixed == 1).all())


def _variants_within(item: object, stream: specs.Stream) -> list[str]:
    names = []
    for spec in specs.walk(item):
        names += spec.variants(stream)
    return names


def _blocks_with_streams(parts: PartList) -> list[tuple[specs.BlockSpec | specs.ClassBlocksSpec, specs.Stream]]:
    """List each block with the stream after its attention."""
    return [
        (block, (replace(block, mlp=None) if isinstance(block, specs.BlockSpec) else block).output(stream))
        for block, stream in parts.blocks_with_inputs()
    ]


def _stage_in_words(stream: specs.Stream, blocks: list[specs.BlockSpec | specs.ClassBlocksSpec]) -> str:
    first = blocks[0]
    if isinstance(first, specs.ClassBlocksSpec):
        return first.words()
    attention, mlp = "an unknown core", " and an unknown MLP" if first.mlp else ""
    if isinstance(first.attn, specs.AttentionSpec):
        attention = f"{first.attn.heads}x{first.attn.head_size} attention"
    if isinstance(first.mlp, specs.MlpSpec):
        mlp = f" and MLP {first.mlp.hidden}"
    return f"{stream.tokens} tokens of width {stream.width}, {len(blocks)} blocks of {attention}{mlp}"


def _embedding_variants(parts: PartList, roles: WeightMap, class_token_last: bool) -> list[str]:
    embedding = parts.embedding
    patches = embedding.patch_embed if isinstance(embedding, specs.PatchEmbedSpec) else specs.PatchSpec()
    prefix, positions = parts.token_embed.prefix_tokens, parts.token_embed.positions
    prefix_rows = roles["token_embed.positions"][:prefix]
    places_prefix = bool(prefix_rows.pieces) or prefix_rows.fixed is not None
    is_distilled = {0, 1} <= _tokens_read(parts)
    plain_prefix = 2 if is_distilled else 1
    adds_prefix_later = any(isinstance(spec, specs.PrefixSpec) for spec in specs.walk(parts.blocks))
    return chosen(
        {
            "no patch bias": not patches.bias,
            "pixel scaling on entry": patches.pixel_affine,
            "norm before the patch projection": patches.norm_before,
            "norm after the patch projection": patches.norm_after,
            "non-square patches": len(set(parts.patch_size[-2:])) > 1,
            "patches over time": len(parts.patch_size) == 3,
            "patches of one axis": len(parts.patch_size) == 1,
            "no class token": not (prefix or parts.class_blocks or adds_prefix_later),
            "class token last": prefix and class_token_last,
            "distillation token": is_distilled,
            f"{prefix} prefix tokens (registers)": prefix > plain_prefix,
            "fixed positions": positions == "fixed",
            "no position table": positions == "none" and not adds_prefix_later,
            "no positions on the prefix": prefix and positions != "none" and not places_prefix,
            "norm before the first block": parts.input_norm,
        }
    )


def _tokens_read(parts: PartList) -> set[int]:
    """Return the tokens that some readout picks by their place."""
    tokens: set[int] = set()
    for spec in specs.walk(parts.readouts):
        if isinstance(spec, specs.PoolSpec):
            for pooling in spec.parts:
                if pooling.how == "token":
                    tokens.update(pooling.tokens)
    return tokens


def _readout_variants(parts: PartList) -> list[str]:
    steps = parts.readouts[0]
    is_averaged = False
    if steps and isinstance(steps[0], specs.AverageSpec):
        steps, is_averaged = steps[0].heads[0], True
    kinds = [type(step) for step in steps]
    pools = [number for number, step in enumerate(steps) if isinstance(step, specs.AnyPoolSpec)]
    dense = [step for step in steps if isinstance(step, specs.DenseSpec)]
    names = []
    for step in steps:
        if isinstance(step, specs.PoolSpec) and step.parts != (specs.Pooling("token", (0,)),):
            names.append(f"pooling: {step.words()}")
    return names + chosen(
        {
            "attention pooling": specs.AttentionPoolSpec in kinds,
            "pooling by a learned score": specs.ScorePoolSpec in kinds,
            "norm after pooling": pools and specs.NormSpec in kinds[pools[0] :],
            "MLP head": len(dense) > 1,
            "two averaged heads": is_averaged,
            "bare projection": dense and not dense[-1].bias,
            "log-probabilities": specs.ActivationSpec("log_softmax") in steps,
            "unit-length output": specs.ActivationSpec("unit length") in steps,
            "dense head": specs.GraphSpec in kinds,
            "returns its loss": any(isinstance(step, specs.PixelLossSpec) for step in specs.walk(parts.readouts)),
            "returns tokens": not pools and specs.GraphSpec not in kinds,
            "returns pooled features": pools and not dense,
            f"{len(parts.readouts)} outputs": len(parts.readouts) > 1,
        }
    )
