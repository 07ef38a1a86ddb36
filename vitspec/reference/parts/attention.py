"""An attention as plain values: its sizes, who meets whom, and the steps that it takes."""

from dataclasses import dataclass, replace
from typing import Any

from vitspec.reference.parts.attention_steps import (
    STEPS,
    AttentionSizes,
    AttentionStep,
    Elementwise,
    HeadMixSpec,
    HeadNormSpec,
    PoolOfHeads,
    Slot,
    ValueBlend,
)
from vitspec.reference.parts.base import PartSpec, Stream, chosen
from vitspec.reference.parts.flexible_attention import FlexibleAttention
from vitspec.reference.parts.graph import GraphSpec
from vitspec.reference.parts.norm import NormSpec
from vitspec.reference.windows import Windows

# The order in which reports name an attention's variants, by step or by field. Any other step comes before these.
_REPORT_ORDER = """
    biases query_norm key_norm value_norm cosine temperature key_heads query_rotary key_rotary relative_bias offset_bias
    offset_keys windows value_blend value_gate hides_self pooling inner_norm projection
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class AttentionSpec(PartSpec):
    """Softmax attention, with any of the steps in `attention_steps.STEPS`.

    For example, `AttentionSpec(4, 8, 8, 8**-0.5).with_steps(temperature=True, mix_logits=HeadMixSpec(bias=False))`.
    """

    heads: int
    head_size: int
    value_size: int
    scale: float
    query_bias: bool = True
    key_bias: bool = True
    value_bias: bool = True
    projection: bool = True
    projection_bias: bool = True
    key_heads: int | None = None  # if there are fewer than of the queries, each for a run of those
    value_heads: int | None = None
    cosine: bool = False  # the norms on q and k are meant to give unit length, so the scale is free
    hides_self: bool = False  # its mask keeps each token from itself, and from no other (Lee et al., 2021)
    steps: tuple[AttentionStep, ...] = ()  # in the order of the table
    windows: Windows | None = None
    pooling: GraphSpec | None = None  # from the tokens to what the keys and values are made of
    outputs: int | None = None  # of its projection, if it changes the width

    def with_steps(self, **settings: Any) -> "AttentionSpec":
        """Return the spec with these steps, by the names of their rows. None or False leaves a step out."""
        settings = {step.name: step.setting for step in self.steps} | settings
        steps = []
        for name in sorted(settings, key=list(STEPS).index):
            if settings[name] is not None and settings[name] is not False:
                steps.append(AttentionStep(name, settings[name]))
        return replace(self, steps=tuple(steps))

    def setting(self, name: str) -> Any:
        """Return the setting of a step, or None if the attention does not take it."""
        for step in self.steps:
            if step.name == name:
                return step.setting
        return None

    def steps_in(self, slot: Slot) -> list[AttentionStep]:
        return [step for step in self.steps if step.kind.slot is slot]

    # The steps that clauses and measurements ask about.

    @property
    def query_norm(self) -> HeadNormSpec | None:
        return self.setting("query_norm")

    @property
    def key_norm(self) -> HeadNormSpec | None:
        return self.setting("key_norm")

    @property
    def inner_norm(self) -> NormSpec | None:
        return self.setting("inner_norm")

    @property
    def rotary(self) -> bool:
        return self.setting("query_rotary") is not None

    @property
    def temperature(self) -> bool:
        return self.setting("temperature") is not None

    @property
    def relative_bias(self) -> bool:
        return self.setting("relative_bias") is not None

    @property
    def masked(self) -> bool:
        return self.setting("masked") is not None

    @property
    def offset_bias(self) -> bool:
        return self.setting("offset_bias") is not None

    @property
    def offset_keys(self) -> bool:
        return self.setting("offset_keys") is not None

    @property
    def value_residual(self) -> bool:
        return any(isinstance(step.kind, ValueBlend) for step in self.steps)

    @property
    def pools_heads(self) -> bool:
        return any(isinstance(step.kind, PoolOfHeads) for step in self.steps)

    @property
    def has_free_scale(self) -> bool:
        return self.temperature or self.cosine

    @property
    def key_bias_is_idle(self) -> bool:
        """A key bias adds the same to all the logits of a query. The softmax ignores that, unless a step bends it."""
        bends_logits = any(isinstance(step.kind, Elementwise) for step in self.steps_in(Slot.LOGITS))
        return not (self.steps_in(Slot.KEYS) or bends_logits)

    @property
    def may_weigh_masked_keys(self) -> bool:
        """The softmax gives a masked key the weight 0. Of the steps after it, only a mixing with no bias keeps that."""
        return any(step.setting != HeadMixSpec(bias=False) for step in self.steps_in(Slot.WEIGHTS))

    @property
    def flops_per_pair(self) -> int:
        """The cost of one query meeting one key."""
        steps = sum(step.kind.flops_per_pair(self.heads) for step in self.steps)
        return 2 * self.heads * (self.head_size + self.value_size) + steps

    def sizes(self, stream: Stream) -> AttentionSizes:
        window = Stream(0, self.windows.size, stream.width) if self.windows else stream
        of_queries, of_keys = self.setting("query_pool"), self.pooling or self.setting("key_pool")
        return AttentionSizes(
            width=stream.width,
            heads=self.heads,
            key_heads=self.key_heads or self.heads,
            value_heads=self.value_heads or self.heads,
            head_size=self.head_size,
            value_size=self.value_size,
            window_count=len(self.windows.slots(stream.grid)) if self.windows else 1,
            window=window,
            window_queries=of_queries.output(window) if of_queries else window,
            window_keys=of_keys.output(window) if of_keys else window,
        )

    def build(self, stream: Stream) -> FlexibleAttention:
        return FlexibleAttention(self, stream)

    def output(self, stream: Stream) -> Stream:
        grid = stream.grid
        if self.setting("query_pool"):
            sizes = self.sizes(stream)
            sides = zip(grid, sizes.window.grid, sizes.window_queries.grid, strict=True)
            grid = tuple(side * pooled // whole for side, whole, pooled in sides)
        return Stream(stream.prefix, grid, self.outputs or stream.width)

    def flops(self, stream: Stream, queries: int | None = None) -> int:
        """Count those of one image. `queries` is the number of tokens that attend, if not all do."""
        sizes = self.sizes(stream)
        rows = sizes.window_count * sizes.window.tokens
        if queries:
            sizes = replace(sizes, window_queries=Stream(0, (queries,), stream.width))
        key_features = sizes.key_heads * self.head_size + sizes.value_heads * self.value_size
        features = (queries or rows) * self.heads * self.head_size
        features += (sizes.keys if self.pooling else rows) * key_features
        total = 2 * stream.width * features + sizes.queries * sizes.window_keys.tokens * self.flops_per_pair
        if self.projection:
            total += 2 * sizes.queries * self.heads * self.value_size * self.output(stream).width
        total += sum(step.kind.flops(step.setting, sizes) for step in self.steps)
        if self.pooling:
            total += self.pooling.flops(stream)
        return total

    def words(self) -> str:
        """Name the kind of attention, which the steps that no fused kernel takes decide."""
        names, stream = [step.name for step in self.steps], Stream(0, (), 0)  # none of them speaks of the stream
        words = []
        for step in self.steps:
            if not step.kind.fits_kernel:
                words += step.kind.variants(step.setting, names, stream)
        return " and ".join(dict.fromkeys(words)) or "attention"

    def variants(self, stream: Stream) -> list[str]:
        names = [step.name for step in self.steps]
        by_step = {step.name: step.kind.variants(step.setting, names, stream) for step in self.steps}
        found = by_step | self._variants_by_field(stream)
        variants = []
        for name in [name for name in names if name not in _REPORT_ORDER] + _REPORT_ORDER:
            variants += found.get(name, [])
        return list(dict.fromkeys(variants))

    def _variants_by_field(self, stream: Stream) -> dict[str, list[str]]:
        biased = chosen({"q": self.query_bias, "k": self.key_bias, "v": self.value_bias})
        biases = f"bias on {' and '.join(biased)} only" if biased else "no qkv bias"
        found = {
            "biases": chosen({biases: len(biased) < 3}),
            "cosine": chosen({"cosine attention": self.cosine}),
            "key_heads": chosen({"shared key or value heads": self.key_heads or self.value_heads}),
            "hides_self": chosen({"no token attends to itself": self.hides_self}),
            "pooling": chosen({"pooled keys": self.pooling}),
            "projection": chosen(
                {
                    "heads x d differs from the width": self.heads * self.head_size != (self.outputs or stream.width),
                    "no output projection": not self.projection,
                    "no bias on the attention output": self.projection and not self.projection_bias,
                    "one head": self.heads == 1,
                }
            ),
        }
        if self.windows:
            padding = chosen({"windows that see their padding": self.windows.sees_padding})
            found["windows"] = [self.windows.words(), *padding]
        return found
