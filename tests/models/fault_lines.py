"""The line at which each planted fault of `catalogue.FAULTS` must be shown.

That is the line which ends in `# fault: NAME`, unless the fault is listed here. A marked line may run no operator, or
only pick an axis, a table or a layer for another line. An entry holds the path of the running module, which tells the
callers of a shared helper apart, and the source of the line.
"""

CONSTRUCTOR = (
    "def __init__(self, image_size: int | tuple[int, int] = 16, patch_size: int | tuple[int, int] = 4, "
    "in_channels: int = 3,"
)
PROJECT = "x = self.project(x)"
EXPAND_TOKENS = "return torch.cat([t.to(x).expand(len(x), -1, -1) for t in present], 1)"
JOIN = 'return torch.cat([patches, extra.flip(dim)] if o.class_token == "last" else [extra, patches], dim)'
ADD_TABLE = "return x + table"
RESAMPLE = "plane = F.interpolate(patches.mT.unflatten(2, o.grid), grid, mode=o.interpolate, align_corners=False)"
STATISTICS = "variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)"
MEAN_SQUARE = "power = x.square().mean(axis, keepdim=True) + self.eps"
GAIN = 'x = x * (1 + self.gain if self.o.norm_affine == "offset_gain" else self.gain)'
QKV = "q, k, v = self.split(self.q(x)), self.split(self.k(x)), self.split(self.v(x))"
ROTATE = "turned = [a * cos - b * sin, a * sin + b * cos]"
SCORES = "products = q @ k.mT"
WEIGH_VALUES = "return F.dropout(self.weights(self.scores(q, k)), o.attention_dropout, self.training) @ v"
GATE = "gate, value = self.up(x).chunk(2, -1) if self.gate is None else (self.gate(x), self.up(x))"
HEAD = "logits = self.head(pooled)"
ATTENTION = "blocks.0.attention"

# These lines compute the wrong thing, use the wrong tensor, or stand where a step is missing.
WHERE_IT_ACTS = {
    # The statistics are taken along the wrong axis.
    "pixel_norm_over_image": ("embedding.patches.before", STATISTICS),
    "patch_norm_over_tokens": ("embedding.patches.after", STATISTICS),
    "norm_over_tokens": ("blocks.0.norm1", STATISTICS),
    "norm_over_whole_image": ("blocks.0.norm1", STATISTICS),
    "norm_over_batch": ("blocks.0.norm1", STATISTICS),
    "qk_norm_over_tokens": (f"{ATTENTION}.q_norm", STATISTICS),
    "qk_norm_over_heads": (f"{ATTENTION}.q_norm", MEAN_SQUARE),
    "attention_norm_over_tokens": (f"{ATTENTION}.norm", STATISTICS),
    "mlp_norm_over_tokens": ("blocks.0.mlp.norm", STATISTICS),
    "pooled_norm_over_batch": ("readout.norm", STATISTICS),
    # A wrong table, or wrong angles, are put to use.
    "sincos_index_halved": ("embedding.positions", ADD_TABLE),
    "sincos_rows_twice": ("embedding.positions", ADD_TABLE),
    "resize_grid_swapped": ("embedding.positions", RESAMPLE),
    "resize_miscounts_prefix": ("embedding.positions", RESAMPLE),
    "rotary_on_class_token": (ATTENTION, ROTATE),
    "rotary_grid_swapped": (ATTENTION, ROTATE),
    "rotary_rows_twice": (ATTENTION, ROTATE),
    "relative_bias_same_for_all_keys": ("blocks.1.attention", "scores = scores + self.bias()"),
    # The product of attention is given the wrong tensors.
    "rotary_pairings_differ": (ATTENTION, SCORES),
    "heads_ignored": (ATTENTION, SCORES),
    "attention_over_batch": (ATTENTION, SCORES),
    "keys_as_values": (ATTENTION, WEIGH_VALUES),
    # A step is missing just before or after the line.
    "scale_missing": (ATTENTION, SCORES),
    "activation_missing": ("blocks.0.mlp.down", "return self.down(x)"),
    "final_norm_missing": ("readout.head", HEAD),
    # A layer or a tensor that was built wrongly is used.
    "class_token_unregistered": ("embedding", EXPAND_TOKENS),
    "norm_shared": ("", "return self.add(x, self.mlp(self.norm2(x)), self.gamma2)"),
    "gate_missing": ("blocks.0.mlp.up", GATE),
    "blocks_shared": (f"{ATTENTION}.q", QKV),
    "blocks_recomputed": (f"{ATTENTION}.q", QKV),
    "one_class_too_many": ("readout.head", HEAD),
    "depth_off_by_one": ("", CONSTRUCTOR),
    # The step itself should not run.
    "activation_after_mlp": ("blocks.0.mlp", "return function(x)"),
    "patch_dropout_in_eval": ("embedding", "kept = torch.rand(batch, count, device=x.device).argsort(1)[:, :keep]"),
}

# These lines are sound, and only lie near the fault. The marked line would serve a user better, so an entry is to be
# removed as soon as vitspec finds that.
NEARBY = {
    # The line before or after a slice, a rearrangement or a `detach`.
    "patch_sides_swapped": ("embedding.patches.project", PROJECT),
    "silent_crop": ("embedding.patches.project", PROJECT),
    "class_token_per_slot": ("embedding", JOIN),
    "resize_slices_table": ("embedding.positions", ADD_TABLE),
    "class_token_detached": ("embedding", EXPAND_TOKENS),
    "norm_statistics_detached": ("blocks.0.norm1", "return (x - mean) * (variance + self.eps).rsqrt()"),
    "second_output_detached": ("readout", "return patches.mean(1)"),
    # Another line of the same part.
    "positions_unused": ("embedding", JOIN),
    "rms_without_root": ("blocks.0.norm1", MEAN_SQUARE),
    "queries_as_keys": (ATTENTION, WEIGH_VALUES),
    "scale_slightly_off": (ATTENTION, WEIGH_VALUES),
    "scale_missing_in_training": (ATTENTION, "return scores.softmax(-1)"),
    # A line inside a layer or a helper, whose caller is at fault.
    "rotary_on_q_only": (ATTENTION, ROTATE),
    "rotary_keys_backwards": (ATTENTION, ROTATE),
    "embedding_norm_discarded": ("embedding.norm", GAIN),
    "post_norm": ("blocks.0.norm1", "return F.layer_norm(x, x.shape[-1:], eps=self.eps)"),
    "post_norm_residual_missing": ("blocks.0.mlp", "return self.down(x)"),
    "blocks_not_chained": ("blocks.0.norm1", GAIN),
    "blocks_in_plain_list": ("blocks[0].norm1", GAIN),
}

SHOWN_AT = WHERE_IT_ACTS | NEARBY
