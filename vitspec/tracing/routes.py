"""List the route of a call: the operators that lead to its outputs, with their constants, and casts aside.

Each tensor is given the number of the expression that computes it. A `RouteTable` gives equal expressions equal
numbers, so two calls take the same route exactly if their outputs get the same numbers:

    float64     y = (x * 0.5).softmax(-1)                  1: x    2: mul(1, 0.5)    3: softmax(2, -1)
    bfloat16    y = (x * 0.5).float().softmax(-1).to(x)    3 again, since a cast keeps its operand's number
    no_grad     y = x.softmax(-1)                          4: softmax(1, -1)

A listing keeps no graph and looks for no lines, which makes it several times cheaper than a trace.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from vitspec import torch_private as private
from vitspec.locations import innermost
from vitspec.numerics import Outputs
from vitspec.results import Location
from vitspec.torch_private import Mode, Operator
from vitspec.tracing.epsilons import Epsilon, OwnEpsilons, epsilon_in, with_own_epsilon
from vitspec.tracing.lines import unfollowed
from vitspec.tracing.operators import RESHAPES, Geometry, geometry

LEAST_SKIPPED = 2**14  # elements of an operand. A smaller operator is quicker to run than to look up
_COPIES = ("clone", "detach", "alias", "lift_fresh", "lift_fresh_copy")
_ROUNDED = (torch.float32, torch.bfloat16, torch.float16)
_OF_MEMORY = ("device", "layout", "memory_format", "pin_memory", "non_blocking", "generator")

Layout = tuple[Geometry, torch.dtype, int]  # of a result, with the bytes of its storage


@dataclass(frozen=True)
class Route:
    """What one call computes. Only routes from one `RouteTable` can be compared."""

    outputs: tuple[tuple[str, int], ...]  # the number of each
    epsilons: tuple[Epsilon, ...] = field(compare=False)  # as the model chose them, in order
    connected: frozenset[str] | None = field(compare=False)  # the tensors that a gradient can reach, if that is known
    written: Mapping[str, Location | None] = field(compare=False)  # the tensors that it changes in place, and where


@dataclass(eq=False)
class RouteTable:
    """All the expressions that the calls of one model have computed."""

    numbers: dict[Any, int] = field(default_factory=dict)
    varying: set[int] = field(default_factory=set)  # those that depend on the images
    unshaped: dict[int, tuple[int, torch.Size]] = field(default_factory=dict)  # what each reshape began with
    constants: dict[Any, int] = field(default_factory=dict)  # the tensors that were not seen being made, by content
    layouts: dict[Any, list[Layout]] = field(default_factory=dict)  # of the results of each large operator

    def number(self, *expression: Any) -> int:
        return self.numbers.setdefault(expression, len(self.numbers))

    def constant(self, tensor: Tensor) -> int:
        """Number a tensor by what it holds. One that is an earlier one, rounded, is that one."""
        with private.without_modes():  # or float64's would undo each rounding
            key = _content(tensor)
            if key not in self.constants:
                self.constants[key] = self.number("constant", key)
                for dtype in _ROUNDED if tensor.is_floating_point() else ():
                    self.constants.setdefault(_content(tensor.to(dtype)), self.constants[key])
        return self.constants[key]


@dataclass(slots=True)
class _Memory:
    """The views of one storage, each with its number and the count of writes that it has seen, and those writes."""

    pin: object
    name: str = ""  # of the model's tensor that lies in it
    views: dict[Any, tuple[int, int]] = field(default_factory=dict)
    writes: list[int] = field(default_factory=list)


class Lister(Mode):
    """The dispatch mode that numbers the tensors of one call.

    With `may_skip`, a large operator on activations is computed only the first time that the table meets it at its
    shapes. After that its result is zeros that are never written, so a deep model costs no more than one block. If
    `is_doubtful` then, the model has looked at such numbers, and must be listed again without.
    """

    def __init__(self, table: RouteTable, own_epsilons: OwnEpsilons, may_skip: bool) -> None:
        super().__init__()
        self.table, self.own_epsilons, self.may_skip = table, own_epsilons, may_skip
        self.has_skipped = self.has_dropped = self.is_doubtful = False
        self._memories: dict[int, _Memory] = {}
        self._epsilons: list[Epsilon] = []
        self._written: dict[str, Location | None] = {}

    def listing(self, call: Callable[[Tensor], Outputs], images: Tensor, named: Mapping[str, Tensor]) -> Route:
        """Make the call, and return its route. `named` are the model's tensors."""
        for name, tensor in named.items():
            self._bind(tensor, self.table.number("tensor", name))
            self._memory(tensor).name = name
        number = self.table.number("images", images.shape)
        self.table.varying.add(number)
        self._bind(images, number)
        with private.unwinding(), saved_tensors_hooks(self._for_backward, lambda tensor: tensor), self:
            outputs = call(images)
        numbers = tuple((name, self._number(output)) for name, output in outputs.items())
        return Route(numbers, tuple(self._epsilons), _connected(outputs.values(), named), self._written)

    def _for_backward(self, tensor: Tensor) -> Tensor | None:
        """Keep no large activation, since no backward pass follows. A model that takes one itself then crashes."""
        if self.may_skip and tensor.numel() >= LEAST_SKIPPED:
            self.has_dropped = True
            return None
        return tensor.detach()

    @unfollowed
    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_composite(op):  # under inference_mode these arrive whole
            with self:
                return private.decompose(op, *args, **kwargs)

        listed = args
        epsilon = epsilon_in(op, args)
        if epsilon:
            self._epsilons.append(epsilon)
            listed = with_own_epsilon(op, args, self.own_epsilons)
        operands: list[tuple[Tensor, int]] = []
        given = self._described(listed, operands)
        options = [(key, self._described(item, operands)) for key, item in kwargs.items() if key not in _OF_MEMORY]
        expression = (op, given, tuple(option for option in options if option[1] is not None))
        varying = [tensor for tensor, number in operands if number in self.table.varying]

        result = self._result(op, args, kwargs, expression, operands, varying)
        results = _tensors(result)
        if not results:
            self.is_doubtful |= self.has_skipped and bool(varying)
            return result
        written = private.written_by(op, args, kwargs)
        if written and torch.Tag.inplace_view in op.tags:
            written = []
        for place, tensor in enumerate(results):
            number = self._number_of_result(op, expression, operands, tensor, place)
            if varying:
                self.table.varying.add(number)
            if any(tensor is target for target in written):
                self._note_write(self._memory(tensor), number)
            self._bind(tensor, number)
        return result

    def _note_write(self, memory: _Memory, number: int) -> None:
        memory.writes.append(number)
        if memory.name and memory.name not in self._written:
            self._written[memory.name] = innermost(walk_stack(sys._getframe()))

    def _number_of_result(
        self, op: Operator, expression: Any, operands: list[tuple[Tensor, int]], result: Tensor, place: int
    ) -> int:
        """Number one result of an operator. Copies, casts and reshapes that undo each other give no new number."""
        name, table = private.base_name(op), self.table
        if not operands:
            return table.number(expression, place)
        first, number = operands[0]
        if name in _COPIES or (name == "to_copy" and _kind(first.dtype) == _kind(result.dtype)):
            return number
        if name in RESHAPES and first.dtype == result.dtype:
            number, shape = table.unshaped.get(number, (number, first.shape))
            if shape == result.shape:
                return number
            reshaped = table.number("reshape", number, result.shape)
            table.unshaped[reshaped] = number, shape
            return reshaped
        if name == "as_strided":
            return table.number(expression, geometry(first))
        return table.number(expression, place)

    def _result(
        self,
        op: Operator,
        args: Any,
        kwargs: dict[str, Any],
        expression: Any,
        operands: list[tuple[Tensor, int]],
        varying: list[Tensor],
    ) -> Any:
        """Run an operator, or give zeros that are laid out as its results would be."""
        if not (self.may_skip and varying) or op.is_view:
            return op(*args, **kwargs)
        if any(not tensor.is_floating_point() for tensor in varying):  # which may set the shape of the result
            self.is_doubtful |= self.has_skipped and torch.Tag.dynamic_output_shape in op.tags
            return op(*args, **kwargs)
        is_large = any(tensor.numel() >= LEAST_SKIPPED for tensor, _ in operands)
        if not is_large or torch.Tag.dynamic_output_shape in op.tags or private.written_by(op, args, kwargs):
            return op(*args, **kwargs)

        shapes = tuple((geometry(tensor)[:2], tensor.dtype) for tensor, _ in operands)
        key = _without_operands(expression), kwargs.get("dtype"), kwargs.get("memory_format"), shapes
        layouts = self.table.layouts.get(key)
        if layouts:
            self.has_skipped = True
            zeros = tuple(map(_zeros, layouts))
            return zeros if len(zeros) > 1 else zeros[0]
        result = op(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        if all(self._is_fresh(tensor) for tensor in results):
            layouts = [(geometry(tensor), tensor.dtype, tensor.untyped_storage().nbytes()) for tensor in results]
            self.table.layouts[key] = layouts
        return result

    def _is_fresh(self, result: Any) -> bool:
        """Tell whether a result is floating-point numbers on the CPU, in memory of their own."""
        if not (isinstance(result, Tensor) and result.is_floating_point() and result.is_cpu and result.numel()):
            return False
        return private.storage_id(result) not in self._memories

    def _described(self, item: Any, operands: list[tuple[Tensor, int]]) -> Any:
        """Return an argument as a part of an expression, and add each tensor in it to `operands`."""
        if isinstance(item, Tensor):
            operands.append((item, self._number(item)))
            return _Operand(operands[-1][1:])
        if isinstance(item, list | tuple):
            return tuple([self._described(part, operands) for part in item])
        if isinstance(item, torch.dtype):
            return _kind(item)
        return item

    def _number(self, tensor: Tensor) -> int:
        """Return the number of what a tensor holds now, after any writes through other views of its memory."""
        memory = self._memory(tensor)
        number, seen = memory.views.get(_view(tensor), (None, 0))
        if number is None:
            number = self.table.constant(tensor)
        elif seen == len(memory.writes):
            return number
        else:
            earlier = (number, *memory.writes[seen:])
            number = self.table.number("overwritten", earlier)
            if not self.table.varying.isdisjoint(earlier):
                self.table.varying.add(number)
        self._bind(tensor, number)
        return number

    def _bind(self, tensor: Tensor, number: int) -> None:
        """Give a view its number, unless it is one that has a current number already."""
        memory = self._memory(tensor)
        view, seen = _view(tensor), len(memory.writes)
        if memory.views.get(view, (0, -1))[1] != seen:
            memory.views[view] = number, seen

    def _memory(self, tensor: Tensor) -> _Memory:
        key = private.storage_id(tensor)
        if key not in self._memories:
            self._memories[key] = _Memory(private.pinned(tensor))
        return self._memories[key]


class _Operand(frozenset[int]):
    """The number of a tensor among an operator's arguments, which no plain number or list of them is equal to."""


def _content(tensor: Tensor) -> tuple[Any, ...]:
    plain = tensor.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return tensor.shape, tensor.dtype, hashlib.sha256(plain.view(-1).view(torch.uint8).numpy().tobytes()).digest()


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _without_operands(expression: Any) -> Any:
    if isinstance(expression, tuple):
        return tuple(map(_without_operands, expression))
    return Tensor if isinstance(expression, _Operand) else expression


def _kind(dtype: torch.dtype) -> Any:
    """Return what two dtypes share if a cast between them only rounds. That is None for all real floats."""
    if dtype.is_floating_point:
        return None
    return complex if dtype.is_complex else dtype


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, list | tuple):
        return [item for item in result if isinstance(item, Tensor)]
    return []


def _zeros(layout: Layout) -> Tensor:
    """Make zeros with NumPy, which leaves it to the system to provide them if they are ever read."""
    view, dtype, size = layout
    storage = torch.from_numpy(np.zeros(size, np.uint8)).untyped_storage()
    shape, stride, offset = view
    return torch.empty(0, dtype=dtype).set_(storage, offset, shape, stride)


def _connected(outputs: Iterable[Tensor], named: Mapping[str, Tensor]) -> frozenset[str] | None:
    """Walk autograd's graph to the model's tensors. Return None at a hand-written function, which may hide some."""
    pending = [output.grad_fn for output in outputs]
    nodes, leaves = set(), set()
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction):
            return None
        if node is not None and node not in nodes:
            nodes.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            pending += [earlier for earlier, _ in node.next_functions]
    return frozenset(name for name, tensor in named.items() if id(tensor) in leaves)
