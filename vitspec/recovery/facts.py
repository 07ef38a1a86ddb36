"""An architecture in words: as flat facts, as a list of variants, and as one line."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from itertools import groupby
from typing import Any, TypeVar

from vitspec.recovery.part import Part
from vitspec.recovery.sources import Source, WeightMap
from vitspec.reference import parts as specs
from vitspec.reference.architecture import Architecture
from vitspec.reference.parts.attention_steps import STEPS
from vitspec.reference.parts.base import chosen
from vitspec.results import Facts, Location, size_in_words

Entry = TypeVar("Entry")

# Format 1 writes these fields at their defaults too. Any other is left out there, so that it changes no model's facts.
_ALWAYS_WRITTEN = """
    gain bias unbiased eps_outside pixel_affine norm_before norm_after query_bias key_bias value_bias query_norm
    key_norm rotary relative_bias masked inner_norm projection projection_bias gated first_bias gate_bias second_bias
    placement layer_scale skip_weight branch_weight query_projection skips
""".split()  # noqa: SIM905
_DIGITS = 6  # finer differences come from constants made in float32
# The parts whose lines show a fact best, where that is not the part that holds it.
_SHOWN_BY = {
    "query_bias": "query",
    "key_bias": "key",
    "value_bias": "value",
    "projection_bias": "proj",
    "projection": "proj",
    "first_bias": "fc1",
    "second_bias": "fc2",
    "gate_bias": "gate",
    "image_size": "patch_embed",
    "depth": "blocks.0.attn_residual",
}


@dataclass(frozen=True)
class StoredField:
    """One field of a spec, as locks and diffs have it."""

    name: str  # in the paths of a diff
    value: Any
    default: Any  # a lock leaves the field out at this value; MISSING if it always has it
    key: str = ""  # in a lock, if that is not its name


def stored_fields(spec: Any) -> list[StoredField]:
    """List a spec's fields in the form and the order of format 1. Only an attention's differ from the dataclass's."""
    if isinstance(spec, specs.AttentionSpec):
        return _attention_fields(spec)
    return [
        StoredField(field.name, getattr(spec, field.name), field.default, field.metadata.get("key", ""))
        for field in fields(spec)
    ]


def stored_value(spec: Any, name: str) -> Any:
    return {field.name: field.value for field in stored_fields(spec)}[name]


def with_stored_value(spec: Any, name: str, value: Any) -> Any:
    """Return a spec with another value in a field that it has, or in a step that is stored as its setting."""
    if isinstance(spec, specs.AttentionSpec) and name in STEPS:
        return spec.with_steps(**{name: value})
    return replace(spec, **{name: value})


def _attention_fields(spec: specs.AttentionSpec) -> list[StoredField]:
    """Format 1 has an attention's steps as flat fields among its others. A later row is stored under its name.

    Only an attention that takes such a row has its field, so a diff tells of another kind of attention.
    """
    steps = {step.name: step.setting for step in spec.steps}
    rotary, query_bias = steps.pop("query_rotary", None), steps.pop("offset_keys", None)
    steps.pop("key_rotary", None)
    steps.pop("value_blend", None)

    def own(name: str, default: Any = MISSING) -> StoredField:
        return StoredField(name, getattr(spec, name), default)

    def step(name: str, default: Any) -> StoredField:
        return StoredField(name, steps.pop(name, default), default)

    stored = [
        own("heads"),
        own("head_size"),
        own("value_size"),
        own("scale"),
        own("query_bias", True),
        own("key_bias", True),
        own("value_bias", True),
        step("query_norm", None),
        step("key_norm", None),
        StoredField("rotary", rotary.axes if rotary else None, None),
        step("relative_bias", False),
        step("masked", False),
        step("inner_norm", None),
        own("projection", True),
        own("projection_bias", True),
        own("key_heads", None),
        own("value_heads", None),
        step("value_norm", None),
        step("temperature", False),
        own("cosine", False),
        StoredField("learned_angles", bool(rotary and rotary.learned), False),
        own("windows", None),
        step("offset_bias", False),
        StoredField("offset_keys", query_bias.axes if query_bias else (), ()),
        StoredField("query_term_without_temperature", bool(query_bias and query_bias.skips_temperature), False),
        own("value_residual", False),
        own("pooling", None),
        step("value_gate", None),
        own("hides_self", False),
    ]
    is_re_attention = "mix_weights" in steps and "mix_logits" not in steps
    for name in ("mix_logits", "mix_weights"):
        if name in steps:
            stored.append(StoredField(f"{name}_bias", steps.pop(name).bias, MISSING))
    if is_re_attention:
        stored.append(StoredField("mix_norm", steps.pop("mix_norm", None), MISSING))
    return stored + [StoredField(name, setting, MISSING) for name, setting in steps.items()]


def flatten(architecture: Architecture) -> Facts:
    """`norm_eps` and `activation` repeat the first block's, for a quick look."""
    first = architecture.blocks[0]
    norms = [spec for spec in specs.walk(architecture.blocks) if isinstance(spec, specs.NormSpec)]
    norm = first.attn_residual.norm or next(iter(norms), None)
    mlp = next(block.mlp for block in architecture.blocks if block.mlp)
    summary: Facts = {"depth": len(architecture.blocks), "activation": mlp.activation.name}
    return {**summary, **({"norm_eps": norm.eps} if norm else {}), **dict(_flat("", architecture))}


def default_facts(architecture: Architecture) -> Facts:
    """What each key of this architecture stands for in a lock that lacks it."""
    return dict(_flat("", architecture, defaults=True))


def part_facts(parts: Iterable[Part], defaults: bool = False) -> Facts:
    """For a model that is not read whole: the facts of its parts, under the keys that they have in one that is."""
    facts: dict[str, Any] = {}
    for part in parts:
        match part.spec:
            case specs.BranchSpec() | specs.ParallelSpec():
                entries: Mapping[str, object] = {name: branch.body for name, branch in part.branches}
                entries = {**entries, **{f"{name}_residual": branch.residual for name, branch in part.branches}}
            case specs.ChainSpec(steps):
                entries = {part.role: steps}
            case specs.PatchEmbedSpec() | specs.TokenSpec():
                entries = {"": part.spec}
            case _:
                entries = {part.role: part.spec} if part.spec else {}
        facts |= {key: fact for path, item in entries.items() for key, fact in _flat(path, item, defaults)}
    return facts


def site_of(key: str, sites: Mapping[str, Location]) -> Location | None:
    """The line behind a fact: that of the most specific part that it belongs to."""
    for ours, theirs in (
        ("norm_before", "before"),
        ("norm_after", "after"),
        ("query_norm", "after_query.heads.norm"),
        ("key_norm", "after_key.heads.norm"),
        ("layer_scale", "scale"),
    ):
        key = key.replace(ours, theirs)
    parts = key.split(".")
    return next((sites[name] for n in range(len(parts), 0, -1) if (name := ".".join(parts[:n])) in sites), None)


def line_behind(path: str, sites: Mapping[str, Location]) -> Location | None:
    """The line to show where two models differ in a fact, which one of them may lack."""
    part, dot, name = path.rpartition(".")
    if path == "input_norm":
        return sites.get(path) or sites.get("token_embed")
    return site_of(f"{part}{dot}{_SHOWN_BY.get(name, name)}", sites)


def renumbered(table: Mapping[str, Entry], order: Sequence[int]) -> dict[str, Entry]:
    """Roles or lines, once the steps of the main readout are taken in this order."""

    def moved(step: re.Match[str]) -> str:
        return f"readouts.0.{order.index(int(step[1]))}" if int(step[1]) in order else step[0]

    return {re.sub(r"^readouts\.0\.(\d+)", moved, name): entry for name, entry in table.items()}


def headline(whole: Architecture) -> str:
    readout = specs.ChainSpec(whole.readouts[0]).words() or "the tokens as they are"
    patches = whole.patch_embed.words() or f"{size_in_words(whole.patch_size)} patches"
    stages = groupby(
        ((block, block.output(stream)) for block, stream in whole.with_inputs()), lambda pair: (type(pair[0]), pair[1])
    )
    words = [_stage_in_words(stream, [block for block, _ in some]) for (_, stream), some in stages]
    return f"{size_in_words((whole.channels, *whole.image_size))} images, {patches}, {', '.join(words)}, then {readout}"


def _stage_in_words(stream: specs.Stream, blocks: list[specs.BlockSpec | specs.ClassBlocksSpec]) -> str:
    first = blocks[0]
    if isinstance(first, specs.ClassBlocksSpec):
        return first.words()
    mlp = f" and MLP {first.mlp.hidden}" if first.mlp else ""
    attention = f"{first.attn.heads}x{first.attn.head_size} attention"
    return f"{stream.tokens} tokens of width {stream.width}, {len(blocks)} blocks of {attention}{mlp}"


def variants(architecture: Architecture, roles: WeightMap, class_token_last: bool) -> tuple[str, ...]:
    """Each choice in which the model differs from the plain reference."""
    names = [*_embedding_variants(architecture, roles, class_token_last)]
    names += [
        *architecture.embedding.variants(architecture.image),
        *architecture.token_embed.variants(architecture.stream),
    ]
    front = [((architecture.patch_embed, architecture.input_norm), architecture.stream)]
    blocks = [(block, block.output(stream)) for block, stream in architecture.with_inputs()]
    for item, stream in (*front, *blocks, (architecture.readouts, architecture.last_stream)):
        names += [name for spec in specs.walk(item) for name in spec.variants(stream)]
    if len({(stream.grid, stream.width) for _, stream in blocks}) > 1:
        names.append("stages that change the grid or the width")
    elif len(set(architecture.blocks)) > 1:
        names.append("options that differ from block to block")
    if any(is_computed(role, source) for role, source in roles.items()):
        names.append("computed weights")
    gains = (source for role, source in roles.items() if "norm" in role or "readouts" in role)
    if any(source.pieces and source.fixed is not None and (source.fixed == 1).all() for source in gains):
        names.append("gain stored as 1+g")
    return tuple(dict.fromkeys([*names, *_readout_variants(architecture)]))


def is_computed(role: str, source: Source) -> bool:
    """Whether it is the weight of a linear layer or a convolution, and more than a rearranged tensor."""
    return role.endswith(".weight") and len(source.shape) > 1 and ".norm." not in role and not source.is_plain


def part_variants(parts: Iterable[Part]) -> tuple[str, ...]:
    """The same for a model that is not read whole, as far as the parts show them one by one."""
    names = (
        name
        for part in parts
        if part.start
        for spec in specs.walk(part.spec)
        for name in spec.variants(part.start.stream)
    )
    return tuple(dict.fromkeys(names))


def role_in_words(role: str) -> str:
    for ours, words in (
        ("patch_embed.proj", "patch projection"),
        ("token_embed.prefix", "class and other prefix tokens"),
        ("token_embed.positions", "position table"),
        ("attn_residual.norm", "attention norm"),
        ("mlp_residual.norm", "MLP norm"),
        ("_residual.scale", " LayerScale"),
        ("attn.proj", "attention output"),
        ("attn.logit_bias", "relative position bias"),
        ("attn.offset_bias", "relative position bias"),
        ("attn.offset_keys", "relative position table"),
        ("patch_embed.graph.steps", "stem step"),
        ("before.0.steps", "neck step"),
        ("readouts.0.0.steps", "head step"),
        ("attn.after_value.heads", "value"),
        ("attn.after_query.heads", "query"),
        ("attn.after_key.heads", "key"),
        ("attn.", ""),
        ("blocks", "block"),
        ("readouts.0.", "readout step "),
    ):
        role = role.replace(ours, words)
    return role.replace(".", " ").replace("_", " ")


def _flat(path: str, item: Any, defaults: bool = False) -> Iterator[tuple[str, Any]]:
    def under(name: object) -> str:
        return f"{path}.{name}".lstrip(".")

    if defaults and is_dataclass(item) and not isinstance(item, specs.ActivationSpec | specs.PoolSpec):
        for field in stored_fields(item):
            key = under(field.key or field.name)
            if field.default is not MISSING:
                yield from _flat(key, field.default)
            yield from _flat(key, field.value, defaults)
    elif defaults:
        for number, inner in enumerate(item) if isinstance(item, tuple) else ():
            yield from _flat(under(number), inner, defaults)
    elif isinstance(item, specs.ActivationSpec | specs.PoolSpec):
        yield path, item.words()
    elif is_dataclass(item):
        for field in stored_fields(item):
            key = field.key or field.name
            if key in _ALWAYS_WRITTEN or field.value != field.default:
                yield from _flat(under(key), field.value)
    elif isinstance(item, tuple) and item and isinstance(item[0], int):
        yield path, size_in_words(item)
    elif isinstance(item, tuple):
        for number, inner in enumerate(item):
            if isinstance(inner, specs.PartSpec) and inner.step:
                yield f"{under(number)}.step", inner.step
            yield from _flat(
                f"{under(number)}.is" if isinstance(inner, specs.ActivationSpec | specs.PoolSpec) else under(number),
                inner,
            )
    else:
        yield path, "none" if item is None else float(f"{item:.{_DIGITS}g}") if isinstance(item, float) else item


def _embedding_variants(whole: Architecture, roles: WeightMap, class_token_last: bool) -> list[str]:
    patches, prefix = (
        whole.patch_embed if isinstance(whole.patch_embed, specs.PatchSpec) else specs.PatchSpec(),
        whole.prefix_tokens,
    )
    table = roles["token_embed.positions"][:prefix]
    pools = (spec for spec in specs.walk(whole.readouts) if isinstance(spec, specs.PoolSpec))
    steps = [part for pool in pools for part in pool.parts if part.how == "token"]
    distilled = {0, 1} <= {token for spec in steps for token in spec.tokens}
    extra, later = prefix - 1 - distilled, {type(spec) for spec in specs.walk(whole.blocks)}
    return chosen(
        {
            "no patch bias": not patches.bias,
            "pixel scaling on entry": patches.pixel_affine,
            "norm before the patch projection": patches.norm_before,
            "norm after the patch projection": patches.norm_after,
            "non-square patches": len(set(whole.patch_size[-2:])) > 1,
            "patches over time": len(whole.patch_size) == 3,
            "patches of one axis": len(whole.patch_size) == 1,
            "no class token": not (prefix or whole.class_blocks or specs.PrefixSpec in later),
            "class token last": prefix and class_token_last,
            "distillation token": distilled,
            f"{prefix} prefix tokens (registers)": extra > 0,
            "fixed positions": whole.positions == "fixed",
            "no position table": whole.positions == "none" and specs.PrefixSpec not in later,
            "no positions on the prefix": prefix
            and whole.positions != "none"
            and not table.pieces
            and table.fixed is None,
            "norm before the first block": whole.input_norm,
        }
    )


def _readout_variants(whole: Architecture) -> list[str]:
    main = whole.readouts[0]
    steps = main[0].heads[0] if main and isinstance(main[0], specs.AverageSpec) else main
    kinds = [type(step) for step in steps]
    pools = [number for number, kind in enumerate(kinds) if issubclass(kind, specs.AnyPoolSpec)]
    dense = [step for step in steps if isinstance(step, specs.DenseSpec)]
    poolings = [step for step in steps if isinstance(step, specs.PoolSpec)]
    return chosen(
        {
            **{f"pooling: {step.words()}": step.parts != (specs.Pooling("token", (0,)),) for step in poolings},
            "attention pooling": specs.AttentionPoolSpec in kinds,
            "pooling by a learned score": specs.ScorePoolSpec in kinds,
            "norm after pooling": pools and specs.NormSpec in kinds[pools[0] :],
            "MLP head": len(dense) > 1,
            "two averaged heads": steps is not main,
            "bare projection": dense and not dense[-1].bias,
            "log-probabilities": specs.ActivationSpec("log_softmax") in steps,
            "unit-length output": specs.ActivationSpec("unit length") in steps,
            "dense head": specs.GraphSpec in kinds,
            "returns its loss": any(isinstance(step, specs.PixelLossSpec) for step in specs.walk(whole.readouts)),
            "returns tokens": not pools and specs.GraphSpec not in kinds,
            "returns pooled features": pools and not dense,
            f"{len(whole.readouts)} outputs": len(whole.readouts) > 1,
        }
    )
