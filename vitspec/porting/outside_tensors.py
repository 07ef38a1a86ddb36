"""Find the tensors that a forward pass reads from outside its checkpoint, and run it with one of them replaced.

Operators are watched, and not attributes, because such a tensor may also be a global, a cache or a NumPy array.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from vitspec.locations import innermost
from vitspec.results import Location
from vitspec.torch_private import Mode, Operator, pinned, storage_id

# What tells one such tensor from another in any build of a model: its name or its line, and a count of that.
Key = tuple[str, int]


@dataclass(frozen=True, eq=False)
class OutsideTensor:
    name: str | None  # in the model, if that holds it
    location: Location | None  # of the operator that reads it
    value: Tensor


class OutsideWatcher(Mode):
    """Lists each use of a tensor that is neither `known` nor computed during the run, in `found`."""

    supports_higher_order_operators = True  # such as flex_attention

    def __init__(self, known: Iterable[Tensor], named: Mapping[str, Tensor], replacements: Mapping[Key, Tensor]):
        super().__init__()
        self.found: dict[Key, OutsideTensor] = {}
        self._replacements = replacements
        self._names = {storage_id(tensor): name for name, tensor in named.items() if _has_values(tensor)}
        self._uses: Counter[str] = Counter()
        self._inside: dict[int, object] = {}
        self._add_inside(list(known))

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: self._seen(value) for name, value in (kwargs or {}).items()}
        result = op(*map(self._seen, args), **options)
        self._add_inside(result)
        return result

    def _seen(self, argument: Any) -> Any:
        """Note an operator's argument if it comes from outside, and return it or what is to replace it."""
        if type(argument) in (list, tuple):
            return type(argument)(map(self._seen, argument))
        if not _has_values(argument) or storage_id(argument) in self._inside:
            return argument
        name, location = self._names.get(storage_id(argument)), innermost(walk_stack(sys._getframe()))
        label = name or str(location)
        self._uses[label] += 1
        key = label, self._uses[label]
        self.found[key] = OutsideTensor(name, location, argument.detach().cpu().clone())
        # A copy even so: a view of it would share its storage, and hide the next use of that.
        return self._replacements.get(key, argument).to(argument.device, copy=True)

    def _add_inside(self, result: Any) -> None:
        if isinstance(result, list | tuple):
            for item in result:
                self._add_inside(item)
        elif _has_values(result):
            self._inside[storage_id(result)] = pinned(result)


def differ(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors that can take each other's place hold other values. Two NaNs are alike."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return not bool(((first == second) | (first.isnan() & second.isnan())).all())


def plain_numbers(model: nn.Module) -> dict[str, list[float]]:
    """Collect, by name, the attributes of the model's modules that are a number or a list of numbers."""
    found = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            numbers = list(value) if isinstance(value, list | tuple) else [value]
            if all(isinstance(number, Real) for number in numbers):
                found[f"{path}.{name}".removeprefix(".")] = numbers
    return found


def _has_values(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized
    return is_plain and not value.is_nested and value.numel() > 0
