"""Find all that a model holds, swap other weights into it for a while, and leave it as it was."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vitspec.frameworks.translation import Translation
from vitspec.tracing.drawn_weights import DrawnWeights, Weights, cast, draw
from vitspec.tracing.graph import Node, Trace
from vitspec.tracing.recorder import record

_BOOKKEEPING = frozenset(vars(nn.Module()))
# A model may hook itself in its first call, and note that in an attribute. The two must be undone together.
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if name.startswith("_forward_"))
_TABLES = ("_parameters", "_buffers", "_modules", *_HOOK_TABLES)


def is_unfinished(model: nn.Module) -> bool:
    """Tell whether a model has layers that get their parameters only in its first call."""
    if isinstance(model, Translation):
        return model.is_unfinished
    return any(map(is_lazy, model.parameters()))


def _plain_call(model: nn.Module, images: Tensor) -> Any:
    return model(images)


class ModelContents:
    """Every module and tensor that a model holds, registered or not.

    One that is not registered is named by the way to it, as in `blocks[0].weight` for a plain list of layers.
    `forward` says how the model is called on images.
    """

    def __init__(self, model: nn.Module, forward: Callable[[nn.Module, Tensor], Any] = _plain_call) -> None:
        self.model, self.forward = model, forward
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.tensors: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
        self.registered = set(self.tensors)
        self._find_unregistered()
        # A lazy layer that is never called has no values to swap.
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
        """Return the model's present tensors on the CPU, in `dtype`. They may share the model's memory."""
        return dict(cast({name: tensor.detach() for name, tensor in self.tensors.items()}, dtype))

    def draw(self, seed: int, overlapping: bool = False) -> DrawnWeights:
        """Draw float64 weights that can be swapped in for the model's own."""
        return draw(self.tensors, self.trainable, seed, overlapping)

    @contextmanager
    def swapped_in(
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
        home = self._home()
        with self._attributes_restored(is_first_look), self._tensors_swapped(weights):
            if weights is not None and home and (str(home), device) != ("cpu", "cpu"):
                self._move(home, device)
            if is_first_look or self._has_plain_modes:
                for module in self.modules.values():
                    _set_training(module, training)
            else:
                self.set_mode(training)
            yield

    @cached_property
    def _has_plain_modes(self) -> bool:
        """Whether `train` only sets a flag in each module, which takes a tenth of the time without it."""
        modules = self.modules.values()
        return all(type(module).train is nn.Module.train and "train" not in vars(module) for module in modules)

    def _home(self) -> torch.device | None:
        """Return the device of the model's weights, if it has any."""
        for tensor in self.tensors.values():
            if tensor.is_floating_point():
                return tensor.device
        return None

    @contextmanager
    def _tensors_swapped(self, weights: Mapping[str, Tensor] | None) -> Iterator[None]:
        """Swap the data of each tensor and not the tensor itself, so that ties and other references to it hold."""
        leaves = {name: tensor for name, tensor in self.tensors.items() if tensor.is_leaf}
        saved = [(tensor, tensor.data, tensor.grad, tensor.requires_grad) for tensor in leaves.values()]
        try:
            for name, tensor in leaves.items():
                tensor.grad = None
                data = tensor.data if weights is None else weights[name]
                tensor.data = data if isinstance(tensor, nn.Parameter) else data.clone()  # buffers get written to
                tensor.requires_grad_(name in self.trainable)
            for name, tensor in self.tensors.items():
                if not tensor.is_leaf and weights is not None:
                    saved.append((tensor, tensor.data, None, True))
                    tensor.data = weights[name]
            yield
        finally:
            torch.clear_autocast_cache()  # inside an outer autocast, even a disabled one, it would outlast the weights
            for tensor, data, grad, requires_grad in saved:
                if tensor.is_leaf:
                    tensor.grad = None
                tensor.data = data
                if tensor.is_leaf:
                    tensor.requires_grad_(requires_grad)
                    tensor.grad = grad

    @contextmanager
    def _attributes_restored(self, keeps_new_layers: bool) -> Iterator[None]:
        """Put back each module's attributes, hooks and mode afterwards.

        What a forward pass has cached would be in the wrong dtype, and from the wrong weights. With
        `keeps_new_layers`, a model that has got parameters in the meantime keeps all but its mode.
        """
        was_unfinished = keeps_new_layers and is_unfinished(self.model)
        parameter_count = len(list(self.model.parameters())) if keeps_new_layers else 0
        saved = []
        for module in self.modules.values():
            for table in _tables_of(module):
                saved.append((table, dict(table) if table else None))  # most are empty, and need no copy
        modes = [(module, module.training) for module in self.modules.values()]
        try:
            yield
        finally:
            has_grown = keeps_new_layers and parameter_count != len(list(self.model.parameters()))
            if not (was_unfinished or has_grown):
                for table, before in saved:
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
                    vars(module)[name] = type(held)(device)
                    is_told = True
        if is_told:
            for tensor in self.tensors.values():
                tensor.data = tensor.data.to(device)

    @contextmanager
    def taking_gradients(self, take: Callable[[str, Tensor], None]) -> Iterator[None]:
        """Hand each tensor's gradient to `take` as soon as it is made, and keep none. Call this inside `swapped_in`."""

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
        """Set train or eval mode by the model's own `train`, and on modules in plain lists, which that misses."""
        try:
            self.model.train(training)
        except NotImplementedError:  # an exported program has one mode
            return
        for path, module in self.modules.items():
            if "[" in path:
                module.train(training)

    def trace(self, images: Tensor, *, nodes: list[Node] | None = None, **options: Any) -> Trace:
        """Record the model as it stands: call this inside `swapped_in`. The options are those of `record`."""
        call, nodes = partial(self.forward, self.model), [] if nodes is None else nodes
        return record(call, images, self.tensors, self.trainable, self.modules, nodes=nodes, **options)

    def _find_unregistered(self) -> None:
        """Add the tensors and modules that hide in plain attributes, lists and dicts, each by its shortest path."""
        seen = {id(item) for item in (*self.modules.values(), *self.tensors.values())}
        pending: deque[tuple[str, Any]] = deque()
        for path, module in self.modules.items():
            pending += _attributes(path, module)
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
                pending += _attributes(path, item)
            else:
                entries = item.items() if isinstance(item, dict) else enumerate(item)
                pending += [(f"{path}[{key!r}]", entry) for key, entry in entries]


def _set_training(module: nn.Module, training: bool) -> None:
    if type(module).__setattr__ is nn.Module.__setattr__:
        vars(module)["training"] = training
    else:  # a scripted or compiled module keeps it elsewhere
        module.training = training


def _attributes(path: str, module: nn.Module) -> list[tuple[str, Any]]:
    """List the attributes that a module's own code has set, each with its path."""
    return [(f"{path}.{name}".lstrip("."), item) for name, item in vars(module).items() if name not in _BOOKKEEPING]


def _tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    """List the dicts of a module in which a forward pass may cache something."""
    attributes = vars(module)
    tables = [attributes]
    for name in _TABLES:
        if isinstance(attributes.get(name), dict):  # a scripted module's are no dicts
            tables.append(attributes[name])
    for name in attributes.keys() - _BOOKKEEPING:
        if type(attributes[name]) is dict:
            tables.append(attributes[name])
    return tables
