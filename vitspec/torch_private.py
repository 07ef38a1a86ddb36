"""All that vitspec uses of torch's private API."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vitspec.errors import one_line, untraceable

__all__ = ["Mode", "Operator"]

aten = torch.ops.aten
try:
    from torch._ops import OpOverload as Operator
    from torch.multiprocessing.reductions import StorageWeakRef
    from torch.utils._python_dispatch import TorchDispatchMode

    FUSED_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
    INNER_CONVOLUTION = aten._convolution.default
except (ImportError, AttributeError) as error:
    raise untraceable(torch.__version__, one_line(error)) from None


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps every mode in a dynamo guard, whose import takes 2 s


@contextmanager
def unwinding() -> Iterator[None]:
    """A RecursionError can strike while a mode is being left, which would leave it on for the whole process."""
    depth = torch._C._len_torch_dispatch_stack()
    try:
        yield
    finally:
        while torch._C._len_torch_dispatch_stack() > depth:
            torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def without_numbers(shape: tuple[int, ...], like: Tensor) -> Iterator[Tensor]:
    """A fake tensor. What is computed from it has only a shape, and all else is computed as usual."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = torch.empty(shape, dtype=like.dtype, device=like.device)
    log = logging.getLogger(FakeTensorMode.__module__)  # it logs each error that it raises
    was_disabled, log.disabled = log.disabled, True
    try:
        yield fake
    finally:
        log.disabled = was_disabled


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(tensor, FakeTensor)


def next_graph_number() -> int:
    """The number that autograd will give to the next node that it makes."""
    return torch.autograd._get_sequence_nr()


def number_in_graph(node: Any) -> int:
    return node._sequence_nr()


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def pinned(tensor: Tensor) -> object:
    """While the result lives, no other storage gets this one's id. Its memory is freed all the same."""
    return StorageWeakRef(tensor.untyped_storage())


@cache
def base_name(op: Operator) -> str:
    """The name without overload or underscores: `add` for `aten.add_.Tensor`."""
    return op._schema.name.partition("::")[2].strip("_")


@cache
def writes_first_argument(op: Operator) -> bool:
    arguments = op._schema.arguments
    return bool(arguments) and arguments[0].alias_info is not None and arguments[0].alias_info.is_write


def written_by(op: Operator, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call writes to."""
    if not op._schema.is_mutable:
        return []
    arguments = op._schema.arguments
    given = dict(zip((one.name for one in arguments), args, strict=False)) | kwargs
    items = [given.get(one.name) for one in arguments if one.alias_info and one.alias_info.is_write]
    flat = (one for item in items for one in (item if isinstance(item, list | tuple) else [item]))
    return [one for one in flat if isinstance(one, Tensor)]


@cache
def is_composite(op: Operator) -> bool:
    has_kernel, keys = torch._C._dispatch_has_kernel_for_dispatch_key, torch._C.DispatchKey
    known = torch._C._dispatch_has_kernel(op.name())
    return known and has_kernel(op.name(), keys.CompositeImplicitAutograd) and not has_kernel(op.name(), keys.CPU)


def decompose(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """By the C++ kernel: `op.decompose` prefers a Python one, which imports sympy."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **options: Any
) -> Tensor:
    """What FUSED_ATTENTION computes, as separate operators."""
    mask, scale, grouped = options.get("attn_mask"), options.get("scale"), query.shape[1] != key.shape[1]
    return aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )[0]
