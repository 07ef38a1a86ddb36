"""Tell whether a module is one layer that maps tokens to tokens, and what a block would add around it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.frameworks.translation import traits_of
from vitspec.implementations.access import Access, Call
from vitspec.implementations.arguments.roles import IMAGE
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.harness import Harness, Order
from vitspec.implementations.running.observation import first_look
from vitspec.implementations.running.scaffold import run_layer
from vitspec.implementations.running.stages import ATTENDING
from vitspec.tracing.weights import ModelContents

_SIDES = (3, 4, 7, 8, 14, 2)  # of the grid, for a layer that takes only one. The probe's comes first
_OTHER_GRID = (5, 6)
_LONGEST_SIDE = 64
_MOST_WIDTHS = 4
_LINEAR = ("linear", "conv1d", "conv2d", "addmm", "multi_head_attention_forward")
_PRODUCTS = ("matmul", "einsum", "bmm", "mm")
_SAME = 1e-2  # how far a norm's eps and float32 may move a result


class _Calls(TorchFunctionMode):
    """Notes the linear layers, each with its input, and the attentions."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weights = {one.untyped_storage().data_ptr() for one in layer.parameters()}
        self.seen: list[Tensor | None] = []  # None for an attention

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        operands = [one for one in args if isinstance(one, Tensor)]
        data = [one for one in operands if one.untyped_storage().data_ptr() not in self.weights]
        if data and (name in _LINEAR or (name in _PRODUCTS and len(data) < len(operands))):
            self.seen.append(data[0].clone())
        if name in ATTENDING or (name in _PRODUCTS and len(data) > 1):
            self.seen.append(None)
        return func(*args, **(kwargs or {}))


def as_layer(trial: Trial, access: Access, settings: Settings) -> Access | None:
    """None unless it gives tokens back in the shape in which it takes them."""
    layer, method = access.find(trial.made.whole)
    lacking = access.lacking(layer, method)
    if traits_of(layer) or len(lacking) not in (0, 2) or any(map(is_lazy, layer.parameters())):
        return None
    access = replace(access, function=_to_itself) if lacking else access
    call = partial(access.call, method=method)
    told = trial.plan.geometry(trial.size)[0][:1] if trial.plan.has(IMAGE) else ()  # as a layer's resolution
    sides = dict.fromkeys([*(side for side in told if side <= _LONGEST_SIDE), *_SIDES])
    with first_look(layer, settings, images=torch.empty(0)) as session, session.computing():
        for side, prefix, order, width_of in product(sides, (0, 1), (Order.TOKENS, Order.MAP), _widths(layer)):
            harness = Harness(width_of, order, prefix)
            if (tokens := _taken(harness, call, layer, (side, side))) is not None:
                is_free = _taken(harness, call, layer, _OTHER_GRID) is not None
                harness = replace(
                    _completed(harness, call, layer, tokens, side), grid=None if is_free else (side, side)
                )
                return replace(access, harness=harness, cell=1 if is_free else None)
    return None


def _to_itself(layer: Callable[..., Any], tokens: Tensor, **arguments: Any) -> Any:
    """For an attention that takes queries, keys and values."""
    return layer(tokens, tokens, tokens, **arguments)


def _widths(layer: nn.Module) -> list[tuple[str, int]]:
    matrices = ((name, one) for name, one in layer.named_parameters() if one.ndim > 1)
    found: dict[int, tuple[str, int]] = {}
    for name, matrix in islice(matrices, 2 * _MOST_WIDTHS):
        found.setdefault(matrix.shape[1], (name, 1))
    for name, matrix in islice(layer.named_parameters(), _MOST_WIDTHS):
        found.setdefault(matrix.shape[0] if matrix.ndim else 0, (name, 0))
    return [place for width, place in found.items() if width > 1]


def _taken(harness: Harness, call: Call, layer: nn.Module, grid: tuple[int, int]) -> Tensor | None:
    like = layer.get_parameter(harness.width_of[0])
    tokens = torch.randn(2, grid[0] * grid[1] + harness.prefix, harness.width(layer)).to(like)
    try:
        return tokens if run_layer(harness, call, layer, tokens.clone(), grid[0]).shape == tokens.shape else None
    except VitspecError:
        raise
    except Exception:  # it takes something else
        return None


def _completed(harness: Harness, call: Call, layer: nn.Module, tokens: Tensor, rows: int) -> Harness:
    """Blocks get nothing, so that a norm or a skip that one lacks is found. A single branch gets what it lacks."""

    def result(x: Tensor) -> Tensor:
        return run_layer(harness, call, layer, x.clone(), rows)

    def calls(x: Tensor) -> list[Tensor | None]:
        with _Calls(layer) as watch:
            result(x)
        return watch.seen

    once, twice = calls(tokens), calls(2 * tokens)
    inputs = [pair for pair in zip(once, twice, strict=False) if pair[0] is not None]
    has_norm = any(_are_same(*pair) for pair in inputs[:1])
    with _matrices(layer, torch.zeros_like):
        has_skip = not _are_same(result(tokens), result(tokens.flip(-1)))
    with _matrices(layer, lambda one: torch.randn_like(one) / one[0].numel() ** 0.5):
        order = (
            Order.SEQUENCE if harness.order is Order.TOKENS and _is_sequence_first(result, tokens) else harness.order
        )
    attentions = [place for place, one in enumerate(once) if one is None]
    is_followed = bool(attentions) and len(once) - attentions[-1] > 2
    if is_followed and (has_norm or has_skip):
        return replace(harness, order=order)
    lacks_norm = not (has_norm or has_skip)
    return replace(
        harness,
        order=order,
        branch="attention" if attentions else "MLP",
        lacks_norm=lacks_norm,
        lacks_skip=not has_skip,
    )


def _is_sequence_first(result: Callable[[Tensor], Tensor], tokens: Tensor) -> bool:
    """Whether it mixes along the first axis, and along that alone."""
    changed = tokens.clone()
    changed[0, 0] = 3 * torch.randn_like(tokens[0, 0])
    moved = (result(changed) != result(tokens)).any(-1)
    return bool(moved[1, 0]) and not moved[:, 1:].any()


def _are_same(first: Tensor | None, second: Tensor | None) -> bool:
    assert first is not None and second is not None
    return first.shape == second.shape and bool((first - second).abs().max() <= _SAME * first.abs().max())


def _matrices(layer: nn.Module, like: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Swap other matrices in for the layer's own."""
    contents = ModelContents(layer)
    weights = {name: tensor.detach() for name, tensor in contents.tensors.items()}
    for name, parameter in layer.named_parameters():
        if parameter.ndim > 1 and parameter.is_floating_point():
            weights[name] = like(weights[name])
    return contents.lent(weights, device=str(contents.like.device), is_first_look=True)
