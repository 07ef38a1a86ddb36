"""Lend a model other weights for a while, and give it back as it was."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vitspec.frameworks.translation import Translation
from vitspec.tracing.drawn_weights import Weights, cast, draw
from vitspec.tracing.graph import Node, Trace
from vitspec.tracing.recorder import record

_BOOKKEEPING = frozenset(vars(nn.Module()))
# A model may hook itself in its first call, and note that in an attribute. The two must be undone together.
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if name.startswith("_forward_"))
_TABLES = ("_parameters", "_buffers", "_modules", *_HOOK_TABLES)


def is_unfinished(model: nn.Module) -> bool:
    """Tell whether a model has layers that get their parameters only in its first call."""
    return model.is_unfinished if isinstance(model, Translation) else any(map(is_lazy, model.parameters()))


def _plain_call(model: nn.Module, images: Tensor) -> Any:
    return model(images)


class ModelContents:
    """Every module and tensor that a model holds, registered or not."""

    def __init__(self, model: nn.Module, forward: Callable[[nn.Module, Tensor], Any] = _plain_call) -> None:
        self.model, self.forward = model, forward
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.tensors: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
        self.registered = set(self.tensors)
        self._find_unregistered()
        # A lazy layer that is never called has no values to lend.
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not is_lazy(tensor)}
        parameters = {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor, nn.Parameter)}
        self.trainable = {name for name, tensor in self.tensors.items() if tensor.requires_grad}
        # In a model frozen for inference, being frozen says nothing about a tensor.
        frozen = sum(tensor.numel() for tensor in parameters.values() if not tensor.requires_grad)
        if 2 * frozen > sum(tensor.numel() for tensor in parameters.values()):
            self.trainable |= {name for name, tensor in parameters.items() if tensor.is_floating_point()}

    @property
    def like(self) -> Tensor:
        """Return a tensor that has the dtype and the device of the model's weights."""
        for tensor in self.tensors.values():
            if tensor.is_floating_point():
                return tensor
        return torch.empty(0)

    def own(self, dtype: torch.dtype = torch.float64) -> Weights:
        return cast({name: tensor.detach() for name, tensor in self.tensors.items()}, dtype)

    def draw(self, seed: int, overlapping: bool = False) -> Weights:
        return draw(self.tensors, self.trainable, seed, overlapping)

    @contextmanager
    def lent(
        self,
        weights: Mapping[str, Tensor] | None,
        training: bool = False,
        device: str = "cpu",
        is_first_look: bool = False,
    ) -> Iterator[None]:
        """Swap `weights` in, on `device`, and set eval or train mode. All is undone afterwards.

        With None for `weights` the model has its own, and stays where it is. At a first look the mode is set without
        the model's own `train`, which may merge an adapter for good, and a layer that makes its parameters on first
        use keeps them, with the attributes that go with them.
        """
        was_unfinished = is_first_look and is_unfinished(self.model)
        parameter_count = len(list(self.model.parameters())) if is_first_look else 0
        home = next((tensor.device for tensor in self.tensors.values() if tensor.is_floating_point()), None)
        states = [(table, dict(table) if table else None) for table in self._tables]
        modes = [(module, module.training) for module in self.modules.values()]
        leaves = [(name, tensor) for name, tensor in self.tensors.items() if tensor.is_leaf]
        saved = [(tensor, tensor.data, tensor.grad, tensor.requires_grad) for _, tensor in leaves]
        try:
            for name, tensor in leaves:
                tensor.grad = None
                data = tensor.data if weights is None else weights[name]
                tensor.data = data if isinstance(tensor, nn.Parameter) else data.clone()  # buffers get written to
                tensor.requires_grad_(name in self.trainable)
            for name, tensor in self.tensors.items():
                if not tensor.is_leaf and weights is not None:
                    saved.append((tensor, tensor.data, None, True))
                    tensor.data = weights[name]
            if weights is not None and home and (str(home), device) != ("cpu", "cpu"):
                self._move(home, device)
            if is_first_look:
                for module in self.modules.values():
                    module.training = training
            else:
                self.set_mode(training)
            yield
        finally:
            torch.clear_autocast_cache()  # inside an outer autocast, even a disabled one, it would outlast the weights
            for tensor, data, grad, requires_grad in saved:
                if tensor.is_leaf:
                    tensor.grad = None
                tensor.data = data
                if tensor.is_leaf:
                    tensor.requires_grad_(requires_grad).grad = grad
            if was_unfinished or (is_first_look and parameter_count != len(list(self.model.parameters()))):
                states = []
            # What a forward pass has cached would be in the wrong dtype, and from the wrong weights.
            for table, before in states:
                if table or before:
                    table.clear()
                    table.update(before or ())
            for module, mode in modes:
                if module.training != mode:  # a scripted module keeps it in C++
                    module.training = mode

    def _move(self, home: torch.device, device: str) -> None:
        """Move the model by its own `to`, which it may override, and which leaves unregistered tensors behind.

        A model that is told its device is built where it is to run. So its note of the device is changed, and its
        unregistered tensors go along.
        """
        self.model.to(device)
        is_told = home.type != "cpu" or "device" in inspect.signature(type(self.model).__init__).parameters
        for module in self.modules.values():
            for name, held in list(vars(module).items()):
                if isinstance(held, str | torch.device) and str(held) in (str(home), home.type):
                    vars(module)[name], is_told = type(held)(device), True
        if is_told:
            for tensor in self.tensors.values():
                tensor.data = tensor.data.to(device)

    @contextmanager
    def taking_gradients(self, take: Callable[[str, Tensor], None]) -> Iterator[None]:
        """Hand each tensor's gradient to `take` as soon as it is made, and keep none. Call this inside `lent`."""

        def hand_over(name: str, tensor: Tensor) -> None:
            gradient, tensor.grad = tensor.grad, None
            if gradient is not None:
                take(name, gradient)

        with ExitStack() as hooks:
            for name, tensor in self.tensors.items():
                if tensor.is_leaf and tensor.requires_grad:
                    hooks.enter_context(tensor.register_post_accumulate_grad_hook(partial(hand_over, name)))
            yield

    def set_mode(self, training: bool) -> None:
        """By the model's own `train`, and on the modules in plain lists too, which that does not reach."""
        try:
            self.model.train(training)
        except NotImplementedError:  # an exported program has one mode
            return
        for path, module in self.modules.items():
            if "[" in path:
                module.train(training)

    def trace(
        self, images: Tensor, *, mean_dropout: bool, split: bool, most_gb: float, nodes: list[Node] | None = None
    ) -> Trace:
        """Record the model as it stands: call this inside `lent`."""
        return record(
            partial(self.forward, self.model),
            images,
            self.tensors,
            self.trainable,
            self.modules,
            mean_dropout=mean_dropout,
            split=split,
            most_gb=most_gb,
            nodes=[] if nodes is None else nodes,
        )

    @property
    def _tables(self) -> list[dict[str, Any]]:
        """Those in which a forward pass may cache something."""
        return [table for module in self.modules.values() for table in _tables_of(module)]

    def _find_unregistered(self) -> None:
        seen = {id(item) for item in (*self.modules.values(), *self.tensors.values())}
        pending = deque(item for path, module in self.modules.items() for item in _held(path, module))
        while pending:
            path, item = pending.popleft()
            if id(item) in seen or not isinstance(item, Tensor | nn.Module | list | tuple | dict):
                continue
            seen.add(id(item))
            if isinstance(item, Tensor):
                self.tensors[path] = item
            elif isinstance(item, nn.Module):
                self.modules[path] = item
                children = (*item.named_parameters(recurse=False), *item.named_buffers(recurse=False))
                pending += [(f"{path}.{name}", child) for name, child in (*children, *item.named_children())]
                pending += _held(path, item)
            else:
                entries = item.items() if isinstance(item, dict) else enumerate(item)
                pending += [(f"{path}[{key!r}]", entry) for key, entry in entries]


def _held(path: str, module: nn.Module) -> list[tuple[str, Any]]:
    return [(f"{path}.{name}".lstrip("."), item) for name, item in vars(module).items() if name not in _BOOKKEEPING]


def _tables_of(module: nn.Module) -> list[dict[str, Any]]:
    attributes = vars(module)
    own = (attributes[name] for name in attributes.keys() - _BOOKKEEPING if type(attributes[name]) is dict)
    tables = (attributes, *map(attributes.get, _TABLES), *own)
    return [table for table in tables if isinstance(table, dict)]  # a scripted module's are no dicts
