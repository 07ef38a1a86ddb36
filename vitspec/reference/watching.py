"""Collect the tensors that pass through a model's stages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from vitspec.reference.layers import Attention, InputOf, Staged


@contextmanager
def watching(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collect the stages of each forward pass made inside, for any module that is made of the reference's layers."""
    seen: dict[str, Tensor] = {}
    with ExitStack() as undo:
        for path, module in model.named_modules():
            if isinstance(module, Staged):
                _hook_stages(module, path, seen, undo)
            if isinstance(module, Attention):  # a fused kernel does not show its weights
                undo.callback(setattr, module, "fused", module.fused)
                module.fused = False
        yield seen


def _hook_stages(module: Staged, path: str, seen: dict[str, Tensor], undo: ExitStack) -> None:
    for stage, place in module.STAGES.items():
        layer = getattr(module, place.path, None) if place.path else module
        if not isinstance(layer, nn.Module):
            continue  # a subclass has done away with it
        name = f"{path}.{stage}".strip(".")
        # A scripted module refuses its own methods for hooks, though it runs those that it has.
        if isinstance(place, InputOf):
            undo.enter_context(nn.Module.register_forward_pre_hook(layer, partial(_keep_input, seen, name)))
        else:
            undo.enter_context(nn.Module.register_forward_hook(layer, partial(_keep_output, seen, name)))


def _keep_input(seen: dict[str, Tensor], name: str, _layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    seen[name] = inputs[0]


def _keep_output(seen: dict[str, Tensor], name: str, _layer: nn.Module, _inputs: object, output: Any) -> None:
    seen[name] = output
