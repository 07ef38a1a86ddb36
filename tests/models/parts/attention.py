"""Self-attention, with the two kinds of position that act inside it."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import Norm, coordinates, join


def _angles(o, grid, like):
    """[T, d/2]: half of the pairs turn with the row, half with the column, and extra tokens do not turn."""
    rows, cols = coordinates(grid, like.device)
    if o.fault == "rotary_axes_swapped":
        rows, cols = cols, rows  # fault: rotary_axes_swapped
    elif o.fault == "rotary_grid_swapped":
        rows, cols = coordinates(grid[::-1], like.device)  # fault: rotary_grid_swapped
    elif o.fault == "rotary_rows_twice":
        cols = rows  # fault: rotary_rows_twice
    count, dtype = like.shape[-1] // 4, torch.promote_types(like.dtype, torch.float32)
    speeds = 100.0 ** -(torch.arange(count, dtype=dtype, device=like.device) / count)
    angles = torch.cat([rows[:, None] * speeds, cols[:, None] * speeds], 1)
    if o.fault == "rotary_on_class_token":
        return join(o, angles[-1:].expand(o.extra, -1), angles, 0)  # fault: rotary_on_class_token
    return join(o, angles.new_zeros(o.extra, 2 * count), angles, 0)


def _rotate(x, angles, pairing):
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1) if pairing == "halves" else (x[..., 0::2], x[..., 1::2])
    turned = [a * cos - b * sin, a * sin + b * cos]
    return torch.cat(turned, -1) if pairing == "halves" else torch.stack(turned, -1).flatten(-2)


class RelativeBias(nn.Module):
    """One logit for each head and 2-D offset, and three for the pairs that involve an extra token."""

    def __init__(self, o):
        super().__init__()
        self.fault = o.fault
        (height, width), (rows, cols) = o.grid, coordinates(o.grid)
        offsets = (2 * height - 1) * (2 * width - 1)
        between = (rows[:, None] - rows + height - 1) * (2 * width - 1) + cols[:, None] - cols + width - 1
        from_patches = join(o, torch.full((len(rows), o.extra), offsets), between)
        from_extra = join(o, torch.full((o.extra, o.extra), offsets + 1), torch.full((o.extra, len(rows)), offsets + 2))
        self.register_buffer("index", join(o, from_extra, from_patches, 0), persistent=False)
        self.table = nn.Parameter(0.1 * torch.randn(o.num_heads, offsets + 3))

    def forward(self):
        # A softmax ignores whatever is the same for every key.
        if self.fault == "relative_bias_same_for_all_keys":
            return self.table[:, self.index[:, -1:]]  # fault: relative_bias_same_for_all_keys
        return self.table[:, self.index]


class Attention(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o, self.heads = o, o.num_heads
        if o.fault == "heads_ignored":
            self.heads = 1  # fault: heads_ignored
        self.size = o.embed_dim // self.heads + 4 * o.wide_heads
        inner, biased = self.heads * self.size, o.qkv_bias
        if o.fault == "bias_on_wrong_projection":
            biased = biased.replace("v", "k")  # fault: bias_on_wrong_projection
        self.q, self.k, self.v = (nn.Linear(o.embed_dim, inner, bias=role in biased) for role in "qkv")
        self.q_norm, self.k_norm = (Norm(o, self.size) if o.qk_norm else None for _ in "qk")
        self.bias = RelativeBias(o) if o.relative_bias else None
        self.norm = Norm(o, inner) if o.attention_norm else None
        self.out = nn.Linear(inner, o.embed_dim) if o.out_projection else nn.Identity()

    def split(self, x):
        if self.o.fault == "split_without_transpose":
            return x.reshape(len(x), self.heads, -1, self.size)  # fault: split_without_transpose
        return x.unflatten(-1, (self.heads, self.size)).transpose(1, 2)

    def merge(self, x):
        if self.o.fault == "merge_without_transpose":
            return x.reshape(len(x), -1, self.heads * self.size)  # fault: merge_without_transpose
        if self.o.fault == "heads_averaged":
            return x.mean(1).repeat(1, 1, self.heads)  # fault: heads_averaged
        return x.transpose(1, 2).flatten(2)

    def normalise(self, q, k):
        if self.o.fault == "qk_norm_over_tokens":
            return self.q_norm(q, axis=2), self.k_norm(k, axis=2)  # fault: qk_norm_over_tokens
        if self.o.fault == "qk_norm_over_heads":
            return self.q_norm(q, axis=1), self.k_norm(k, axis=1)  # fault: qk_norm_over_heads
        if self.o.fault == "qk_norm_on_q_only":
            return self.q_norm(q), k  # fault: qk_norm_on_q_only
        return self.q_norm(q), self.k_norm(k)

    def rotate(self, q, k, grid):
        angles, pairing = _angles(self.o, grid, q), self.o.rotary
        if self.o.fault == "rotary_on_q_only":
            return _rotate(q, angles, pairing), k  # fault: rotary_on_q_only
        if self.o.fault == "rotary_keys_backwards":
            return _rotate(q, angles, pairing), _rotate(k, -angles, pairing)  # fault: rotary_keys_backwards
        if self.o.fault == "rotary_pairings_differ":
            return _rotate(q, angles, "halves"), _rotate(k, angles, "interleaved")  # fault: rotary_pairings_differ
        return _rotate(q, angles, pairing), _rotate(k, angles, pairing)

    def scores(self, q, k):
        o, fault, scale = self.o, self.o.fault, self.size**-0.5
        if fault == "scores_across_batch":
            # Right, but at a cost that grows with the square of the batch.
            pairs = torch.einsum("ahid,bhjd->hijab", q, k)  # fault: scores_across_batch
            return pairs.diagonal(0, 3, 4).movedim(3, 0) * scale
        products = q @ k.mT
        if fault == "scale_missing":
            return products  # fault: scale_missing
        if fault == "scale_by_width":
            return products * o.embed_dim**-0.5  # fault: scale_by_width
        if fault == "scale_hard_coded":
            return products / 8  # fault: scale_hard_coded
        if fault == "scale_slightly_off":
            return products * (self.size + 0.01) ** -0.5  # fault: scale_slightly_off
        if fault == "scale_from_width_over_heads":
            return products * (o.embed_dim / self.heads) ** -0.5  # fault: scale_from_width_over_heads
        if fault == "scale_without_root_in_last_block" and o.is_last:
            return products / self.size  # fault: scale_without_root_in_last_block
        if fault == "scale_missing_in_training" and self.training:
            return products  # fault: scale_missing_in_training
        if fault == "scores_in_bfloat16":
            return (products * scale).bfloat16().to(q.dtype)  # fault: scores_in_bfloat16
        return products * scale

    def weights(self, scores):
        fault = self.o.fault
        if fault == "bias_after_softmax":
            return scores.softmax(-1) + self.bias()  # fault: bias_after_softmax
        if self.bias is not None:
            scores = scores + self.bias()
        if fault == "causal_mask":
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scores = scores.masked_fill(later, -torch.inf)  # fault: causal_mask
        if fault == "last_key_masked":
            last = torch.arange(scores.shape[-1], device=scores.device) == scores.shape[-1] - 1
            scores = scores + -1e4 * last.to(scores.dtype)  # fault: last_key_masked
        if fault == "softmax_over_queries":
            return scores.softmax(-2)  # fault: softmax_over_queries
        if fault == "softmax_over_heads":
            return scores.softmax(1)  # fault: softmax_over_heads
        if fault == "softmax_twice":
            return scores.softmax(-1).softmax(-1)  # fault: softmax_twice
        if fault == "softmax_overflows":
            return scores.exp() / scores.exp().sum(-1, keepdim=True)  # fault: softmax_overflows
        return scores.softmax(-1)

    def attend(self, q, k, v):
        o = self.o
        if o.fault == "fused_dropout_in_eval":
            return F.scaled_dot_product_attention(q, k, v, None, o.attention_dropout)  # fault: fused_dropout_in_eval
        if o.fault == "no_grad_path_scales_twice" and not torch.is_grad_enabled():
            return F.scaled_dot_product_attention(q * self.size**-0.5, k, v)  # fault: no_grad_path_scales_twice
        if o.fused:
            bias = None if self.bias is None else self.bias()
            return F.scaled_dot_product_attention(q, k, v, bias, o.attention_dropout if self.training else 0.0)
        return F.dropout(self.weights(self.scores(q, k)), o.attention_dropout, self.training) @ v

    def forward(self, x, grid):
        o = self.o
        q, k, v = self.split(self.q(x)), self.split(self.k(x)), self.split(self.v(x))
        if o.fault == "keys_as_values":
            v = k  # fault: keys_as_values
        elif o.fault == "queries_as_keys":
            k = q  # fault: queries_as_keys
        if o.qk_norm:
            q, k = self.normalise(q, k)
        if o.rotary != "none":
            q, k = self.rotate(q, k, grid)
        x = self.merge(self.attend(q, k, v))
        if o.fault == "attention_norm_over_tokens":
            x = self.norm(x, axis=1)  # fault: attention_norm_over_tokens
        elif self.norm is not None:
            x = self.norm(x)
        return self.out(x)
