"""ONNX's operators that are whole layers, in torch, and those into which onnxruntime's optimiser fuses others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.frameworks.onnx.operators import Axes, Unwritten, listed

Sides = Sequence[int] | None


def _gemm(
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


def _convolution(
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
        given, padding = _padded(x, kernel_shape, strides, pads, auto_pad, -math.inf if is_max else 0)
        if set(dilations or [1]) != {1} or not (is_max or count_include_pad or given is x):
            raise Unwritten("dilations or uneven padding")
        if is_max:
            return getattr(F, f"max_pool{rank}d")(given, kernel_shape, strides, padding, ceil_mode=bool(ceil_mode))
        function = getattr(F, f"avg_pool{rank}d")
        return function(given, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))

    return pooled


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Axes = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sides = None,
) -> Tensor:
    wanted, placing = listed(sizes) or listed(scales), coordinate_transformation_mode.removeprefix("pytorch_")
    unchanged = list(x.shape) if listed(sizes) else [1.0] * x.ndim
    by_axis = dict(zip((axis % x.ndim for axis in axes or range(x.ndim)), wanted, strict=True))
    full = [by_axis.get(axis, same) for axis, same in enumerate(unchanged)]
    if full[:2] != unchanged[:2] or keep_aspect_ratio_policy != "stretch":
        raise Unwritten("other axes than the last ones")
    size: dict[str, Any] = {"size" if listed(sizes) else "scale_factor": full[2:]}
    if mode == "nearest" and (placing, nearest_mode) == ("asymmetric", "floor"):
        return F.interpolate(x, **size)
    if mode == "nearest" and (placing, nearest_mode) == ("half_pixel", "round_prefer_ceil"):
        return F.interpolate(x, **size, mode="nearest-exact")
    is_torchs_cubic = mode == "cubic" and cubic_coeff_a == (-0.5 if antialias else -0.75)
    if placing not in ("half_pixel", "align_corners") or not (mode == "linear" or is_torchs_cubic):
        raise Unwritten(f"mode={mode}, {coordinate_transformation_mode} and antialias={antialias}")
    name = ("", "bi", "tri")[x.ndim - 3] + mode
    return F.interpolate(x, **size, mode=name, align_corners=placing == "align_corners", antialias=bool(antialias))


def _layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    scaled = F.layer_norm(x, x.shape[axis:], eps=epsilon) * gain
    return scaled if bias is None else scaled + bias


def _rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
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


def _attention(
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
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else logits + mask
    if is_causal:
        logits = logits.masked_fill(torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    mixed = logits.softmax(-1) @ v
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


def _skip_layer_norm(
    x: Tensor, skip: Tensor, gain: Tensor, shift: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float
) -> list[Tensor | None]:
    total = (x if bias is None else x + bias) + skip
    return [_layer_norm(total, gain, shift, epsilon=epsilon), None, None, total]


def _packed_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sides = None,
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = 0.0,
) -> Tensor:
    q, k, v = _gemm(x, weight, bias).split(qkv_hidden_sizes or weight.shape[1] // 3, -1)
    return _attention(q, k, v, q_num_heads=num_heads, kv_num_heads=num_heads, scale=scale, is_causal=unidirectional)


LAYERS: dict[str, Callable[..., Any]] = {
    "Gemm": _gemm,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _pool(is_max=True),
    "AveragePool": _pool(is_max=False),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Resize": _resize,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda x, gain, bias, *, epsilon=1e-5: F.group_norm(x, x.shape[1], gain, bias, epsilon),
    "GroupNormalization": lambda x, gain, bias, *, num_groups, epsilon=1e-5, stash_type=1: F.group_norm(
        x, num_groups, gain, bias, epsilon
    ),
    "LpNormalization": lambda x, *, axis=-1, p=2: F.normalize(x, p, axis),
    "Dropout": _dropout,
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "com.microsoft.Gelu": lambda x: F.gelu(x),
    "com.microsoft.BiasGelu": lambda x, bias: F.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: F.gelu(x if bias is None else x + bias, approximate="tanh"),
    "com.microsoft.QuickGelu": lambda x, *, alpha=1.702: x * (alpha * x).sigmoid(),
    "com.microsoft.FusedMatMul": lambda left, right, *, transBatchA=0, transBatchB=0, **rest: _gemm(
        left, right, **rest
    ),
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.Attention": _packed_attention,
}
