"""ONNX's operators that are whole layers, in torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.frameworks.onnx.operators import Unwritten
from vitspec.frameworks.onnx.resizing import resize

Sides = Sequence[int] | None


def gemm(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = _times((left.mT if transA else left) @ (right.mT if transB else right), alpha)
    return product if bias is None else product + _times(bias, beta)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _padded(
    x: Tensor, spans: Sequence[int], strides: Sequence[int], pads: Sides, auto_pad: str, fill: float = 0
) -> tuple[Tensor, list[int]]:
    """The input, and the padding on both sides that is left to torch's own operator."""
    rank = len(spans)
    before, after = (list(pads[:rank]), list(pads[rank:])) if pads else ([0] * rank, [0] * rank)
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], spans, strides, strict=True)
        totals = [max((math.ceil(n / step) - 1) * step + span - n, 0) for n, span, step in axes]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = (after, before) if auto_pad == "SAME_LOWER" else (before, after)
    if before == after:
        return x, before
    return F.pad(x, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair], value=fill), [0] * rank


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sides = None,
    group: int = 1,
    kernel_shape: Sides = None,
    pads: Sides = None,
    strides: Sides = None,
) -> Tensor:
    ones = [1] * (weight.ndim - 2)
    spans = [(side - 1) * gap + 1 for side, gap in zip(weight.shape[2:], dilations or ones, strict=True)]
    x, padding = _padded(x, spans, strides or ones, pads, auto_pad)
    return getattr(F, f"conv{len(ones)}d")(x, weight, bias, strides or ones, padding, dilations or ones, group)


def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sides = None,
    group: int = 1,
    kernel_shape: Sides = None,
    output_padding: Sides = None,
    pads: Sides = None,
    strides: Sides = None,
) -> Tensor:
    rank, pads = weight.ndim - 2, list(pads or ())
    if auto_pad.startswith("SAME") or pads[:rank] != pads[rank:]:
        raise Unwritten("uneven padding")
    function = getattr(F, f"conv_transpose{rank}d")
    return function(x, weight, bias, strides or 1, pads[:rank] or 0, output_padding or 0, group, dilations or 1)


def _pool(is_max: bool) -> Callable[..., Tensor]:
    def pooled(
        x: Tensor,
        *,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Sides = None,
        pads: Sides = None,
        storage_order: int = 0,
        strides: Sides = None,
    ) -> Tensor:
        rank, strides = len(kernel_shape), strides or [1] * len(kernel_shape)
        if set(dilations or [1]) != {1}:
            raise Unwritten("dilations")
        fill = -math.inf if is_max else 0
        given, padding = _padded(x, kernel_shape, strides, pads, auto_pad, fill)
        if any(2 * amount > side for amount, side in zip(padding, kernel_shape, strict=True)):  # which torch refuses
            given = F.pad(x, [amount for amount in reversed(padding) for _ in range(2)], value=fill)
            padding = [0] * rank
        if given is not x and ceil_mode:
            raise Unwritten("ceil_mode, and padding that is uneven or wide")
        if is_max:
            return getattr(F, f"max_pool{rank}d")(given, kernel_shape, strides, padding, ceil_mode=bool(ceil_mode))
        function = getattr(F, f"avg_pool{rank}d")
        mean = function(given, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))
        if given is x or count_include_pad:
            return mean
        ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype)
        layout: dict[str, Any] = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
        return mean / pooled(ones, count_include_pad=1, **layout)  # the share of each window that is no padding

    return pooled


def layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    scaled = F.layer_norm(x, x.shape[axis:], eps=epsilon) * gain
    return scaled if bias is None else scaled + bias


def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return x * (x.square().mean(list(range(axis % x.ndim, x.ndim)), keepdim=True) + epsilon).rsqrt() * gain


def _batch_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        return F.batch_norm(x, None, None, gain, bias, training=True, eps=epsilon)
    return F.batch_norm(x, mean, variance, gain, bias, eps=epsilon)


def _dropout(x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0) -> Tensor:
    if training_mode is not None and training_mode.item() and (ratio is None or ratio.item()):
        raise Unwritten("training_mode on, as a model has it that was exported without eval()")
    return x


def _heads_of(x: Tensor, count: int) -> Tensor:
    return x.unflatten(-1, (count, -1)).transpose(1, 2) if x.ndim == 3 else x


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    q, k, v = _heads_of(queries, q_num_heads), _heads_of(keys, kv_num_heads), _heads_of(values, kv_num_heads)
    if k.shape[1] != q.shape[1]:
        k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
    logits = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    if mask is not None:
        if mask.ndim and mask.shape[-1] not in (1, k.shape[-2]):
            raise Unwritten("a mask for only some of the keys")
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else logits + mask
    if is_causal:
        logits = logits.masked_fill(torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    # A query whose keys are all masked gets zeros, as in torch's own attention, where a softmax would give NaN.
    weights = logits.softmax(-1) if mask is None else torch.ops.aten._safe_softmax(logits, -1)
    mixed = weights @ v
    return mixed.transpose(1, 2).flatten(2) if queries.ndim == 3 else mixed


def _rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads_of(x, num_heads)
    size = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((one if positions is None else one[positions])[:, None, :, : size // 2] for one in (cos, sin))
    first, second = (heads[..., :size:2], heads[..., 1:size:2]) if interleaved else heads[..., :size].chunk(2, -1)
    turned = torch.stack([cos * first - sin * second, sin * first + cos * second], -1 if interleaved else -2)
    whole = torch.cat([turned.flatten(-2), heads[..., size:]], -1)
    return whole.transpose(1, 2).flatten(2) if x.ndim == 3 else whole


LAYERS: dict[str, Callable[..., Any]] = {
    "Gemm": gemm,
    "Conv": convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _pool(is_max=True),
    "AveragePool": _pool(is_max=False),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Resize": resize,
    "LayerNormalization": layer_norm,
    "RMSNormalization": rms_norm,
    "SimplifiedLayerNormalization": rms_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda x, gain, bias, *, epsilon=1e-5: F.group_norm(x, x.shape[1], gain, bias, epsilon),
    "GroupNormalization": lambda x, gain, bias, *, num_groups, epsilon=1e-5, stash_type=1: F.group_norm(
        x, num_groups, gain, bias, epsilon
    ),
    "LpNormalization": lambda x, *, axis=-1, p=2: F.normalize(x, p, axis),
    "Dropout": _dropout,
    "Attention": attention,
    "RotaryEmbedding": _rotary,
}
