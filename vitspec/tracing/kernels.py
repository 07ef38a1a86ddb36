"""Take a fused kernel that has no float64 for attention, if it gives what attention gives.

Such a kernel is probed where it runs, on noise with sharp logits, so that no wrong scale can pass for rounding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitspec.numerics import noise, rms_error
from vitspec.torch_private import Operator
from vitspec.tracing.graph import Node, Value

_ROUNDINGS = 10  # as for any kernel in low precision
_SPREAD = 1.5  # of the probe, which gives logits of about 2


@dataclass(frozen=True)
class _Attention:
    """One reading of a kernel's arguments. Its tensors are q, k and v, or one that packs them, and then any mask."""

    tokens_first: bool  # [batch, tokens, heads, size], as flash-attn and xformers have it
    scale: float | None
    is_causal: bool
    others: tuple[Tensor, ...]  # its further results, which only a backward pass reads

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)]
        if tensors[0].ndim == 5:
            tensors = [*tensors[0].unbind(2), *tensors[1:]]
        q, k, v, *masks = tensors
        if self.tokens_first:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mask = masks[0] if masks else None
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.is_causal, scale=self.scale)
        return mixed.transpose(1, 2) if self.tokens_first else mixed, *self.others


def as_attention(node: Node) -> Callable[..., Any] | None:
    """Return attention in the place of a library's own operator or a GPU's fused one, if that is what it computes."""
    if not (isinstance(node.op, Operator) and node.output.is_floating_point() and node.output.ndim == 4):
        return None
    if node.op.namespace == "aten" and "attention" not in node.name:
        return None
    like = node.output.tensor
    probes = {value: value.tensor for value in node.inputs}
    for seed, value in enumerate(node.inputs[:3]):
        if value.varying and value.is_floating_point():
            probes[value] = (_SPREAD * noise(value.shape, seed)).to(like.device, value.dtype)
    actual = node.run(probes.__getitem__)[0]

    def exact(value: Value) -> Tensor:
        tensor = probes[value].cpu()
        return tensor.double() if tensor.is_floating_point() else tensor

    best, least = None, _ROUNDINGS * torch.finfo(like.dtype).eps / 2
    for reading in _readings(node):
        try:
            expected = reading(*map(exact, node.inputs))[0]
        except (RuntimeError, ValueError, IndexError):  # its tensors do not fit this reading
            continue
        if expected.shape == actual.shape:
            error = rms_error({"": actual}, {"": expected})
            if error < least:
                best, least = reading, error
    return best


def _readings(node: Node) -> Iterator[_Attention]:
    numbers = [item for item in (*node.args, *node.kwargs.values()) if type(item) is float and item]
    others = tuple(value.tensor.cpu() for value in node.outputs[1:])
    for tokens_first, scale, is_causal in product((False, True), (*numbers, None), (False, True)):
        yield _Attention(tokens_first, scale, is_causal, others)
