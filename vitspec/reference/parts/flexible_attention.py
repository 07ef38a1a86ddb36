"""The one attention module that every recovered attention is built as."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from jaxtyping import Float
from torch import Tensor, nn

from vitspec.reference.checking import shape_checked
from vitspec.reference.layers import Attention, Context, Keys, Queries, Results, Tokens, Values
from vitspec.reference.parts.attention_steps import Slot, StepInputs
from vitspec.reference.parts.base import Earlier, ReadsEarlier, Stream

FIRST_VALUES = "blocks.0.attn.values"  # among the earlier stages

# An optimiser's saved state goes by the order of the parameters. Any other member comes after these.
_STORED_ORDER = "query key value after_query after_key after_value inner_norm proj".split()  # noqa: SIM905


class FlexibleAttention(Attention, ReadsEarlier):
    """The attention of an `AttentionSpec`: the plain formula, with the spec's steps in their slots.

    The spec also says who meets whom. With windows, each window is attended to as if it were an image of its own. With
    a pooling, the keys and values are made from the pooled tokens. Pooled queries give fewer tokens than it takes.
    """

    logit_bias: Tensor | None  # a relative bias or a mask, if there is one

    def __init__(self, spec: Any, stream: Stream) -> None:
        sizes = spec.sizes(stream)
        super().__init__(sizes.width, sizes.heads, qk_scale=spec.scale, head_size=sizes.head_size)
        self.spec, self.sizes, self.grid, self.gives = spec, sizes, stream.grid, spec.output(stream)
        self.query = nn.Linear(sizes.width, sizes.heads * sizes.head_size, spec.query_bias)
        self.key = nn.Linear(sizes.width, sizes.key_heads * sizes.head_size, spec.key_bias)
        self.value = nn.Linear(sizes.width, sizes.value_heads * sizes.value_size, spec.value_bias)
        self.proj = nn.Identity()
        if spec.projection:
            self.proj = nn.Linear(sizes.heads * sizes.value_size, self.gives.width, spec.projection_bias)
        self.pooling = spec.pooling.build(stream) if spec.pooling else nn.Identity()
        self.logit_bias = None
        for step in spec.steps:
            for path, member in step.kind.build(step.setting, sizes).items():
                self._hold(path, member)
        self.fits_kernel = all(step.kind.fits_kernel for step in spec.steps)
        self._put_in_stored_order()

    @shape_checked
    def forward(  # type: ignore[override]  # a mask is a part of its bias
        self, x: Tokens, context: Context | None = None, earlier: Earlier = None
    ) -> Float[Tensor, "batch given outputs={self.gives.width}"]:
        x = self._into_windows(x)
        context = self.pooling(x) if context is None else context
        inputs = StepInputs(self, context)
        if self.spec.value_residual:
            assert earlier is not None
            inputs = replace(inputs, first_values=self._into_windows(earlier[FIRST_VALUES]))

        query = self._heads(Slot.QUERIES, self.query(x), inputs)
        key = self._heads(Slot.KEYS, self.key(context), inputs)
        value = self._heads(Slot.VALUES, self.value(context), inputs)
        attend = self._attend_fused if self.fused and self.fits_kernel else self._attend
        inputs = replace(inputs, queries=query)
        mixed = rearrange(attend(query, key, value, inputs), "b h t d -> b t (h d)")
        return self._out_of_windows(self.proj_drop(self.proj(self._run(Slot.OUTPUT, mixed, inputs))))

    def values(self, x: Tensor) -> Tensor:
        """Compute the values alone, token by token, for later blocks to blend with theirs."""
        context = self.pooling(x)
        return self._run(Slot.VALUES, self.value(context), StepInputs(self, context))

    @shape_checked
    def _attend(self, query: Queries, key: Keys, value: Values, inputs: StepInputs) -> Results:
        logits = einsum(query, key, "b h q d, b h k d -> b h q k") * self.scale
        logits = self._run(Slot.LOGITS, logits, inputs)
        bias = self._bias(query, inputs)
        if bias is not None:
            logits = logits + bias
        weights = self._run(Slot.WEIGHTS, self.maps(logits.softmax(dim=-1)), inputs)
        return self.attn_drop(weights) @ value

    def _attend_fused(self, query: Tensor, key: Tensor, value: Tensor, inputs: StepInputs) -> Tensor:
        bias = self._bias(query, inputs)
        query = self._run(Slot.LOGITS, query, inputs)  # the only such steps that fit the kernel are factors
        drop = self.attn_drop.p if self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, bias, drop, scale=self.scale)

    def _run(self, slot: Slot, x: Tensor, inputs: StepInputs) -> Tensor:
        for step in self.spec.steps_in(slot):
            x = step.kind.apply(x, step.setting, inputs)
        return x

    def _heads(self, slot: Slot, projected: Tensor, inputs: StepInputs) -> Float[Tensor, "batch heads tokens size"]:
        """Run a slot and split its result. A head of keys or values may serve a run of several heads of queries."""
        heads, _ = self.sizes.heads_in(slot)
        x = self._run(slot, projected, inputs)
        return repeat(x, "b t (h d) -> b (h run) t d", h=heads, run=self.num_heads // heads)

    def _bias(self, query: Tensor, inputs: StepInputs) -> Tensor | None:
        """Sum all that is added to the logits. A key that may not be seen gets -inf."""
        has_mask = self.spec.windows and not self.spec.pools_heads  # pooled queries lie in plain windows
        if not (self.spec.steps_in(Slot.BIAS) or has_mask):
            return self.logit_bias
        bias = self._run(Slot.BIAS, query.new_zeros(()) if self.logit_bias is None else self.logit_bias, inputs)
        if not has_mask:
            return bias
        allowed = self.spec.windows.allowed(self.grid).to(query.device)
        allowed = repeat(allowed, "windows q k -> (b windows) h q k", b=len(query) // len(allowed), h=self.num_heads)
        return torch.where(allowed, bias, -torch.inf)

    def _into_windows(self, x: Tensor) -> Tensor:
        return self.spec.windows.split(x, self.grid) if self.spec.windows else x

    def _out_of_windows(self, x: Tensor) -> Tensor:
        if not self.spec.windows:
            return x
        return replace(self.spec.windows, size=self.sizes.window_queries.grid).merge(x, self.gives.grid)

    def _hold(self, path: str, member: nn.Module | nn.Parameter) -> None:
        """Register a step's module or parameter, with an empty module for each part of its path that is missing."""
        *parents, name = path.split(".")
        owner: nn.Module = self
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = owner.get_submodule(parent)
        setattr(owner, name, member)

    def _put_in_stored_order(self) -> None:
        leading = [name for name in _STORED_ORDER if name in self._modules]
        others = [name for name in self._modules if name not in leading]
        for name in leading + others:
            self._modules[name] = self._modules.pop(name)
