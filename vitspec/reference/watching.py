"""Collect the tensors that pass through a model's stages."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from vitspec.reference.layers import Attention, InputOf, OutputOf, Staged

Visit = Callable[[str, Tensor], Tensor | None]


@contextmanager
def watching(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Collect the stages of each forward pass made inside, for any module that is made of the reference's layers."""
    seen: dict[str, Tensor] = {}
    with ExitStack() as undo:
        undo.enter_context(at_stages(model, seen.__setitem__))
        for module in model.modules():
            if isinstance(module, Attention):  # a fused kernel does not show its weights
                undo.callback(setattr, module, "fused", module.fused)
                module.fused = False
        yield seen


@contextmanager
def at_stages(model: nn.Module, visit: Visit, names: Container[str] | None = None) -> Iterator[None]:
    """Show `visit` the name and the tensor of each stage, or of those named. What it returns takes its place."""
    with ExitStack() as hooks:
        for name, place, layer in _stages(model):
            if names is not None and name not in names:
                continue
            # A scripted module refuses its own methods for hooks, though it runs those that it has.
            if isinstance(place, InputOf):
                hooks.enter_context(nn.Module.register_forward_pre_hook(layer, partial(_visit_input, visit, name)))
            else:
                hooks.enter_context(nn.Module.register_forward_hook(layer, partial(_visit_output, visit, name)))
        yield


def _stages(model: nn.Module) -> Iterator[tuple[str, InputOf | OutputOf, nn.Module]]:
    for path, module in model.named_modules():
        if not isinstance(module, Staged):
            continue
        for stage, place in module.STAGES.items():
            layer = getattr(module, place.path, None) if place.path else module
            if isinstance(layer, nn.Module):  # or a subclass has done away with it
                yield f"{path}.{stage}".strip("."), place, layer


def _visit_input(visit: Visit, name: str, _layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    replacement = visit(name, inputs[0])
    return None if replacement is None else (replacement, *inputs[1:])


def _visit_output(visit: Visit, name: str, _layer: nn.Module, _inputs: object, output: Any) -> Tensor | None:
    return visit(name, output)
