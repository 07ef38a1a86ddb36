"""Tell whether a module is one layer that maps tokens to tokens, and what a block would add around it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vitspec.errors import VitspecError
from vitspec.frameworks.translation import traits_of
from vitspec.implementations.access import Access, Call
from vitspec.implementations.arguments.roles import IMAGE
from vitspec.implementations.arguments.trials import Trial
from vitspec.implementations.harness import Harness, TokenOrder
from vitspec.implementations.running.observation import CallWatcher, TorchCall, first_look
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


@dataclass(frozen=True)
class _LayerCall:
    """What one call of a layer went through."""

    first_input: Tensor | None  # of its first linear layer
    attends: bool
    linears_at_end: int  # after the last attention


def as_layer(trial: Trial, access: Access) -> Access | None:
    """Find a way to call the model as one layer. Return None unless it gives tokens back in the shape that it takes."""
    layer, method = access.find(trial.made.whole)
    lacking = access.lacking(layer, method)
    if traits_of(layer) or len(lacking) not in (0, 2) or any(map(is_lazy, layer.parameters())):
        return None
    if lacking:
        access = replace(access, function=_to_itself)
    call = partial(access.call, method=method)
    sides = list(_SIDES)
    if trial.plan.has(IMAGE):  # which a layer takes as its resolution
        told, _ = trial.plan.geometry(trial.size).image
        if told <= _LONGEST_SIDE:
            sides = list(dict.fromkeys([told, *sides]))

    with first_look(layer, trial.settings, images=torch.empty(0)) as session, session.computing():
        for side, prefix, order, width_of in product(
            sides, (0, 1), (TokenOrder.TOKENS, TokenOrder.MAP), _widths(layer)
        ):
            harness = Harness(width_of, order, prefix)
            tokens = _taken(harness, call, layer, (side, side))
            if tokens is None:
                continue
            takes_any_grid = _taken(harness, call, layer, _OTHER_GRID) is not None
            harness = _completed(harness, call, layer, tokens, side)
            if takes_any_grid:
                return replace(access, harness=harness, cell=1)
            return replace(access, harness=replace(harness, grid=(side, side)), cell=None)
    return None


def _to_itself(layer: Callable[..., Any], tokens: Tensor, **arguments: Any) -> Any:
    """Call an attention that takes queries, keys and values, with the same tokens for all three."""
    return layer(tokens, tokens, tokens, **arguments)


def _widths(layer: nn.Module) -> list[tuple[str, int]]:
    """List a parameter and an axis for each length that a token may have: inputs of matrices first."""
    parameters = list(layer.named_parameters())
    matrices = [(name, parameter) for name, parameter in parameters if parameter.ndim > 1]
    found: dict[int, tuple[str, int]] = {}
    for name, matrix in matrices[: 2 * _MOST_WIDTHS]:
        found.setdefault(matrix.shape[1], (name, 1))
    for name, parameter in parameters[:_MOST_WIDTHS]:
        if parameter.ndim:
            found.setdefault(parameter.shape[0], (name, 0))
    return [place for width, place in found.items() if width > 1]


def _taken(harness: Harness, call: Call, layer: nn.Module, grid: tuple[int, int]) -> Tensor | None:
    """Return random tokens on this grid, if the layer takes them and keeps their shape."""
    like = layer.get_parameter(harness.width_of[0])
    tokens = torch.randn(2, grid[0] * grid[1] + harness.prefix, harness.width(layer)).to(like)
    try:
        result = run_layer(harness, call, layer, tokens.clone(), grid[0])
    except VitspecError:
        raise
    except Exception:  # it takes something else
        return None
    return tokens if result.shape == tokens.shape else None


def _completed(harness: Harness, call: Call, layer: nn.Module, tokens: Tensor, rows: int) -> Harness:
    """Find out whether a layer is whole blocks or a single branch, and what that branch lacks.

    It has a norm if its first linear layer gets the same input when the tokens are doubled. It has a skip if its
    result still follows the tokens when all its matrices are zero. It is whole blocks if it has either, and more
    than one linear layer after its last attention. Blocks get nothing from the scaffold, so that a norm or a skip
    that they lack is found.
    """

    def result(x: Tensor) -> Tensor:
        return run_layer(harness, call, layer, x.clone(), rows)

    plain, doubled = _watch(layer, result, tokens), _watch(layer, result, 2 * tokens)
    has_norm = _are_same(plain.first_input, doubled.first_input)
    with _matrices(layer, torch.zeros_like):
        has_skip = not _are_same(result(tokens), result(tokens.flip(-1)))
    order = harness.order
    with _matrices(layer, lambda matrix: torch.randn_like(matrix) / matrix[0].numel() ** 0.5):
        if order is TokenOrder.TOKENS and _is_sequence_first(result, tokens):
            order = TokenOrder.SEQUENCE

    if plain.attends and plain.linears_at_end > 1 and (has_norm or has_skip):
        return replace(harness, order=order)
    return replace(
        harness,
        order=order,
        branch="attention" if plain.attends else "MLP",
        lacks_norm=not (has_norm or has_skip),
        lacks_skip=not has_skip,
    )


def _watch(layer: nn.Module, result: Callable[[Tensor], Tensor], tokens: Tensor) -> _LayerCall:
    """Call a layer and watch for linear layers, which multiply by a weight, and attentions, which multiply data."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    linear_inputs: list[Tensor] = []
    linears_before_attention: list[int] = []

    def note(call: TorchCall) -> None:
        name = call.bare_name
        operands = [argument for argument in call.args if isinstance(argument, Tensor)]
        data = [operand for operand in operands if operand.untyped_storage().data_ptr() not in weights]
        if data and (name in _LINEAR or (name in _PRODUCTS and len(data) < len(operands))):
            linear_inputs.append(data[0].clone())
        if name in ATTENDING or (name in _PRODUCTS and len(data) > 1):
            linears_before_attention.append(len(linear_inputs))

    with CallWatcher(note):
        result(tokens)
    return _LayerCall(
        first_input=linear_inputs[0] if linear_inputs else None,
        attends=bool(linears_before_attention),
        linears_at_end=len(linear_inputs) - max(linears_before_attention, default=0),
    )


def _is_sequence_first(result: Callable[[Tensor], Tensor], tokens: Tensor) -> bool:
    """Tell whether a layer mixes along the first axis, and along that alone."""
    changed = tokens.clone()
    changed[0, 0] = 3 * torch.randn_like(tokens[0, 0])
    moved = (result(changed) != result(tokens)).any(-1)
    return bool(moved[1, 0]) and not moved[:, 1:].any()


def _are_same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool((first - second).abs().max() <= _SAME * first.abs().max())


def _matrices(layer: nn.Module, like: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Swap other matrices in for the layer's own."""
    contents = ModelContents(layer)
    weights = {name: tensor.detach() for name, tensor in contents.tensors.items()}
    for name, parameter in layer.named_parameters():
        if parameter.ndim > 1 and parameter.is_floating_point():
            weights[name] = like(weights[name])
    return contents.swapped_in(weights, device=str(contents.like.device), is_first_look=True)
