"""A whole model in the form of the stored formats: lock 1, JSON report 1, diff JSON 1 and `to_reference`'s state dict.

The model itself is its `PartList`. This view of it is read only where those formats are made. The names and the order
of the fields here are keys in files that users keep, so none may change.
"""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal

from vitspec.reference.part_list import PartList
from vitspec.reference.parts import (
    AttentionSpec,
    BlockSpec,
    ClassBlocksSpec,
    NormSpec,
    PatchEmbedSpec,
    PatchSpec,
    StemSpec,
    Steps,
    Stream,
    TokenSpec,
)
from vitspec.reference.parts.attention_steps import STEPS


@dataclass(frozen=True)
class Architecture:
    image_size: tuple[int, ...]
    patch_size: tuple[int, ...]  # behind a stem, how far apart the tokens lie
    channels: int
    width: int  # where the first block begins, as are the prefix and the positions
    patch_embed: PatchSpec | StemSpec
    prefix_tokens: int
    positions: Literal["learned", "fixed", "none"]
    input_norm: NormSpec | None
    blocks: tuple[BlockSpec, ...]
    readouts: tuple[Steps, ...]  # a chain of steps for each output, the main one first
    kept_patches: int | None = None
    class_blocks: ClassBlocksSpec | None = None
    channel_axis: int = 0  # in one sample: 1 for a clip [T, C, H, W]

    @classmethod
    def of(cls, parts: PartList) -> "Architecture":
        embedding, tokens = parts.embedding, parts.token_embed
        return cls(
            image_size=parts.image.grid,
            patch_size=parts.patch_size,
            channels=parts.image.width,
            width=parts.patches.width,
            patch_embed=embedding.patch_embed if isinstance(embedding, PatchEmbedSpec) else embedding,
            prefix_tokens=tokens.prefix_tokens,
            positions=tokens.positions,
            input_norm=parts.input_norm,
            blocks=parts.blocks,
            readouts=parts.readouts,
            kept_patches=tokens.kept_patches,
            class_blocks=parts.class_blocks,
            channel_axis=parts.channel_axis,
        )

    @property
    def image(self) -> Stream:
        return Stream(0, self.image_size, self.channels)

    @property
    def embedding(self) -> PatchEmbedSpec | StemSpec:
        if isinstance(self.patch_embed, StemSpec):
            return self.patch_embed
        return PatchEmbedSpec(self.patch_size, self.width, self.patch_embed)

    @property
    def token_embed(self) -> TokenSpec:
        return TokenSpec(self.prefix_tokens, self.positions, self.kept_patches)

    def value_at(self, path: str) -> Any:
        """Return what a diff's path, such as "blocks.0.attn_residual.norm.eps", stands for."""
        item: Any = self
        for name in path.split("."):
            item = item[int(name)] if name.isdigit() else _stored_value(item, name)
        return item

    def with_value(self, path: str, value: object) -> "Architecture":
        """Return the architecture with another value at a diff's path."""
        return _with_value(self, path.split("."), value)


@dataclass(frozen=True)
class StoredField:
    """One field of a spec, as locks and diffs have it."""

    name: str  # in the paths of a diff
    value: Any
    default: Any  # a lock leaves the field out at this value; MISSING if it always has it
    key: str = ""  # in a lock, if that is not its name


def stored_fields(spec: Any) -> list[StoredField]:
    """List a spec's fields in the form and the order of format 1. Only an attention's differ from the dataclass's."""
    if isinstance(spec, AttentionSpec):
        return _attention_fields(spec)
    return [
        StoredField(field.name, getattr(spec, field.name), field.default, field.metadata.get("key", ""))
        for field in fields(spec)
    ]


def _stored_value(spec: Any, name: str) -> Any:
    return {field.name: field.value for field in stored_fields(spec)}[name]


def _attention_fields(spec: AttentionSpec) -> list[StoredField]:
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
        own("outputs", None),
    ]
    is_re_attention = "mix_weights" in steps and "mix_logits" not in steps
    for name in ("mix_logits", "mix_weights"):
        if name in steps:
            stored.append(StoredField(f"{name}_bias", steps.pop(name).bias, MISSING))
    if is_re_attention:
        stored.append(StoredField("mix_norm", steps.pop("mix_norm", None), MISSING))
    return stored + [StoredField(name, setting, MISSING) for name, setting in steps.items()]


def _with_value(item: Any, names: Sequence[str], value: object) -> Any:
    if not names:
        return value
    name, *rest = names
    if name.isdigit():
        entries = list(item)
        entries[int(name)] = _with_value(entries[int(name)], rest, value)
        return tuple(entries)
    changed = _with_value(_stored_value(item, name), rest, value)
    if isinstance(item, AttentionSpec) and name in STEPS:  # a step is stored as its setting
        return item.with_steps(**{name: changed})
    return replace(item, **{name: changed})
