"""ONNX's operators that are whole layers, in torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.frameworks.onnx.operators import UnsupportedForm, torchs_padding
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
    if transA:
        left = left.mT
    if transB:
        right = right.mT
    product = _times(left @ right, alpha)
    if bias is None:
        return product
    return product + _times(bias, beta)


def _times(x: Tensor, factor: float) -> Tensor:
    """Multiply by a factor, and leave no step in the trace if that is 1."""
    if factor == 1:
        return x
    return x * factor


def _padded(
    x: Tensor, spans: Sequence[int], strides: Sequence[int], pads: Sides, auto_pad: str, fill: float = 0.0
) -> tuple[Tensor, list[int]]:
    """Return the input of a window that covers `spans`, and the padding that is left to torch's own operator.

    torch pads both sides of an axis alike. Any other padding is applied here.
    """
    rank = len(spans)
    if auto_pad.startswith("SAME"):
        before, after = [], []
        for length, span, stride in zip(x.shape[2:], spans, strides, strict=True):
            total = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
            before.append(total // 2)
            after.append(total - total // 2)
        if auto_pad == "SAME_LOWER":
            before, after = after, before
    elif pads:
        before, after = list(pads[:rank]), list(pads[rank:])
    else:
        return x, [0] * rank
    if before == after:
        return x, before
    return F.pad(x, torchs_padding(before, after), value=fill), [0] * rank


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
    rank = weight.ndim - 2
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    spans = [(side - 1) * dilation + 1 for side, dilation in zip(weight.shape[2:], dilations, strict=True)]
    x, padding = _padded(x, spans, strides, pads, auto_pad)
    return getattr(F, f"conv{rank}d")(x, weight, bias, strides, padding, dilations, group)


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
    rank = weight.ndim - 2
    pads = list(pads or ())
    if auto_pad.startswith("SAME") or pads[:rank] != pads[rank:]:
        raise UnsupportedForm("uneven padding")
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
        rank = len(kernel_shape)
        strides = strides or [1] * rank
        if set(dilations or [1]) != {1}:
            raise UnsupportedForm("dilations")
        fill = -math.inf if is_max else 0.0
        given, padding = _padded(x, kernel_shape, strides, pads, auto_pad, fill)
        if any(2 * amount > side for amount, side in zip(padding, kernel_shape, strict=True)):  # which torch refuses
            given = F.pad(x, torchs_padding(padding, padding), value=fill)
            padding = [0] * rank
        if given is not x and ceil_mode:
            raise UnsupportedForm("ceil_mode, and padding that is uneven or wide")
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
    if bias is None:
        return scaled
    return scaled + bias


def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    axes = list(range(axis % x.ndim, x.ndim))
    mean_square = x.square().mean(axes, keepdim=True)
    return x * (mean_square + epsilon).rsqrt() * gain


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


def _dropout(
    x: Tensor, ratio: Tensor | float | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> Tensor:
    if training_mode is not None and training_mode.item() and (ratio is None or float(ratio)):
        raise UnsupportedForm("training_mode on, as a model has it that was exported without eval()")
    return x


def _heads_of(x: Tensor, count: int) -> Tensor:
    """Split [batch, tokens, features] into [batch, heads, tokens, size], unless that is done already."""
    if x.ndim != 3:
        return x
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def _laid_out_like(original: Tensor, heads: Tensor) -> Tensor:
    """Join the heads again, if `_heads_of` had to split `original`."""
    if original.ndim != 3:
        return heads
    return heads.transpose(1, 2).flatten(2)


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
    q = _heads_of(queries, q_num_heads)
    k = _heads_of(keys, kv_num_heads)
    v = _heads_of(values, kv_num_heads)
    if k.shape[1] != q.shape[1]:
        group_size = q.shape[1] // k.shape[1]
        k = k.repeat_interleave(group_size, 1)
        v = v.repeat_interleave(group_size, 1)
    logits = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    if mask is not None:
        if mask.ndim and mask.shape[-1] not in (1, k.shape[-2]):
            raise UnsupportedForm("a mask for only some of the keys")
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else logits + mask
    if is_causal:
        logits = logits.masked_fill(torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    # A query whose keys are all masked gets zeros, as in torch's own attention, where a softmax would give NaN.
    weights = logits.softmax(-1) if mask is None else torch.ops.aten._safe_softmax(logits, -1)
    return _laid_out_like(queries, weights @ v)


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
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    cos = cos[:, None, :, : size // 2]
    sin = sin[:, None, :, : size // 2]
    if interleaved:
        first, second = heads[..., :size:2], heads[..., 1:size:2]
        pair_axis = -1
    else:
        first, second = heads[..., :size].chunk(2, -1)
        pair_axis = -2
    turned = torch.stack([cos * first - sin * second, sin * first + cos * second], pair_axis)
    return _laid_out_like(x, torch.cat([turned.flatten(-2), heads[..., size:]], -1))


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
