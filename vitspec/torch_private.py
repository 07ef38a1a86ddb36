"""All that vitspec uses of torch's private API."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vitspec.errors import one_line, untraceable

__all__ = ["Mode", "Operator", "without_modes"]

aten = torch.ops.aten
try:
    from torch._ops import OpOverload as Operator
    from torch.multiprocessing.reductions import StorageWeakRef
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as without_modes

    FUSED_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
    INNER_CONVOLUTION = aten._convolution.default
except (ImportError, AttributeError) as error:
    raise untraceable(torch.__version__, one_line(error)) from None


class Mode(TorchDispatchMode):
    """The base of vitspec's dispatch modes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps every mode in a dynamo guard, whose import takes 2 s


@contextmanager
def unwinding() -> Iterator[None]:
    """Take off afterwards any dispatch mode that the enclosed code has left on.

    A RecursionError can strike while a mode is being left, which would leave it on for the whole process.
    """
    depth = torch._C._len_torch_dispatch_stack()
    try:
        yield
    finally:
        while torch._C._len_torch_dispatch_stack() > depth:
            torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def without_numbers(shape: tuple[int, ...], like: Tensor) -> Iterator[Tensor]:
    """Give a fake tensor. What is computed from it has only a shape, and all else is computed as usual."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = torch.empty(shape, dtype=like.dtype, device=like.device)
    log = logging.getLogger(FakeTensorMode.__module__)  # it logs each error that it raises
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield fake
    finally:
        log.disabled = was_disabled


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(tensor, FakeTensor)


def next_graph_number() -> int:
    """Return the number that autograd will give to the next node that it makes."""
    return torch.autograd._get_sequence_nr()


def number_in_graph(node: Any) -> int:
    return node._sequence_nr()


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def pinned(tensor: Tensor) -> object:
    """Return an object that keeps any other storage from getting this tensor's id. The memory is freed all the same."""
    return StorageWeakRef(tensor.untyped_storage())


@cache
def base_name(op: Operator) -> str:
    """Return an operator's name without overload or underscores: `add` for `aten.add_.Tensor`."""
    return op._schema.name.partition("::")[2].strip("_")


@cache
def argument_names(op: Operator) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def writes_first_argument(op: Operator) -> bool:
    arguments = op._schema.arguments
    return bool(arguments) and arguments[0].alias_info is not None and arguments[0].alias_info.is_write


def written_by(op: Operator, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a call of an operator writes to."""
    if not op._schema.is_mutable:
        return []
    written = []
    for position, argument in enumerate(op._schema.arguments):
        if not (argument.alias_info and argument.alias_info.is_write):
            continue
        if argument.name in kwargs:
            value = kwargs[argument.name]
        elif position < len(args):
            value = args[position]
        else:
            continue
        if isinstance(value, list | tuple):
            written += [item for item in value if isinstance(item, Tensor)]
        elif isinstance(value, Tensor):
            written.append(value)
    return written


@cache
def is_composite(op: Operator) -> bool:
    """Tell whether an operator is made of other operators, and has no kernel of its own for the CPU."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    keys = torch._C.DispatchKey
    return has_kernel(op.name(), keys.CompositeImplicitAutograd) and not has_kernel(op.name(), keys.CPU)


def decompose(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator by its C++ kernel. `op.decompose` prefers a Python one, which imports sympy.

    Under inference_mode its steps have not been through autocast, which is off inside a mode and is switched on again.
    """
    is_reentrant = torch.is_inference_mode_enabled() and not op.is_view  # a view would be tracked twice
    with torch.overrides.enable_reentrant_dispatch() if is_reentrant else nullcontext():
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **options: Any
) -> Tensor:
    """Compute what FUSED_ATTENTION does, as separate operators."""
    mask = options.get("attn_mask")
    is_grouped = query.shape[1] != key.shape[1]
    output, _weights = aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout_p, is_causal, scale=options.get("scale"), enable_gqa=is_grouped
    )
    return output
