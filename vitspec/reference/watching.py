"""Collect the tensors that pass through a model's stages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from vitspec.reference.layers import Attention, Stage


@contextmanager
def watching(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """`ViT.watch`, for any module that is made of the reference's layers."""
    seen: dict[str, Tensor] = {}
    with ExitStack() as undo:
        for name, module in model.named_modules():
            if isinstance(module, Stage):
                undo.enter_context(module.register_forward_hook(partial(_keep, seen, name)))
            if isinstance(module, Attention):
                undo.callback(setattr, module, "fused", module.fused)
                module.fused = False
        yield seen


def _keep(seen: dict[str, Tensor], name: str, _stage: nn.Module, _inputs: object, tensor: Tensor) -> None:
    seen[name] = tensor
