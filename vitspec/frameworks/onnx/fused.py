"""The operators of the domain com.microsoft, into which onnxruntime's optimisers fuse the standard ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from vitspec.frameworks.onnx.layers import attention, convolution, gemm, layer_norm, rms_norm
from vitspec.frameworks.onnx.operators import OPERATORS, UnsupportedForm

_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "Elu", "HardSigmoid", "HardSwish", "Softplus")


def _activated(x: Tensor, activation: str, parameters: Sequence[float]) -> Tensor:
    """Apply a fused activation. `parameters` are the activation's alpha and beta, or the bounds of a Clip."""
    if not activation:
        return x
    if activation == "Clip":
        return x.clamp(*parameters)
    if activation not in _ACTIVATIONS:
        raise UnsupportedForm(f"activation={activation}")
    if activation == "HardSwish":  # whose parameters are always the same
        return F.hardswish(x)
    return OPERATORS[activation](x, **dict(zip(("alpha", "beta"), parameters, strict=False)))


def _fused_gemm(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    parameters = [number for number in (activation_alpha, activation_beta) if number is not None]
    return _activated(gemm(left, right, bias, **attributes), activation, parameters)


def _fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    result = convolution(x, weight, bias, **attributes)
    return _activated(_plus(result, skip), activation, activation_params)


def _fused_matmul(
    left: Tensor,
    right: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
    scales_left: bool = False,
) -> Tensor:
    """Multiply two stacks of matrices.

    `transBatch` says that the rows are the first axis, as in [tokens, batch, features].
    `scales_left` is no attribute of the file's. It says that `alpha` is to be applied before the product.
    """
    if scales_left and alpha != 1:
        left, alpha = left * alpha, 1.0
    if transBatchA:
        left = left.movedim(0, -2)
    if transBatchB:
        right = right.movedim(0, -2)
    return gemm(left, right, alpha=alpha, transA=transA and left.ndim > 1, transB=transB and right.ndim > 1)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    return x + bias


def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    """Return the norm of a sum, and that sum as the fourth output. The two statistics between are left out."""
    total = _plus(x, bias) + skip
    return [layer_norm(total, gain, shift, epsilon=epsilon), None, None, total]


def _skip_rms_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    total = _plus(x, bias) + skip
    return [rms_norm(total, gain, epsilon=epsilon), None, None, total]


def _multi_head_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None = None,
    padding_mask: Tensor | None = None,
    logit_bias: Tensor | None = None,
    *,
    num_heads: int,
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = 0.0,
) -> Tensor:
    """Attend with projected inputs. `bias` holds the biases of the three projections, one after another."""
    if padding_mask is not None:
        raise UnsupportedForm("a padding mask")
    if bias is not None:
        width = queries.shape[-1]
        queries = queries + bias[:width]
        if keys.ndim == 3:  # keys and values that come split into heads have their biases already
            keys, values = keys + bias[width : 2 * width], values + bias[2 * width :]
    heads = {"q_num_heads": num_heads, "kv_num_heads": num_heads}
    return attention(queries, keys, values, logit_bias, scale=scale, is_causal=unidirectional, **heads)


def _projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding_mask: Tensor | None = None,
    past: Tensor | None = None,
    logit_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = 0.0,
) -> Tensor:
    if past is not None:
        raise UnsupportedForm("a cache of keys")
    q, k, v = gemm(x, weight, bias).split(qkv_hidden_sizes or weight.shape[1] // 3, -1)
    return _multi_head_attention(
        q, k, v, None, padding_mask, logit_bias, num_heads=num_heads, scale=scale, unidirectional=unidirectional
    )


FUSED: dict[str, Callable[..., Any]] = {
    "com.microsoft.Gelu": lambda x: F.gelu(x),
    "com.microsoft.BiasGelu": lambda x, bias: F.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: F.gelu(_plus(x, bias), approximate="tanh"),
    "com.microsoft.QuickGelu": lambda x, *, alpha=1.702: x * (alpha * x).sigmoid(),
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedConv": _fused_convolution,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "com.microsoft.Attention": _projected_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
}
