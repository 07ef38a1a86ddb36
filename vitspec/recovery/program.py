"""Cut a stretch out of a trace, as a function of its input and of the model's tensors that outlives the trace."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from vitspec.recovery.reading import Unrecognised
from vitspec.recovery.views import TensorView
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Released, Value, run_path, substitute, widest
from vitspec.tracing.products import flops

Use = tuple[Value, Node]  # a value, as an input of one node


@dataclass(frozen=True, eq=False)
class Program:
    """Copies of some operators. They hold no activations and no weights, so they can leave the model's process."""

    nodes: tuple[Node, ...]
    lines: Mapping[Node, Location | None]  # of those that do more than move elements
    reads: TensorView
    gives: TensorView
    tensors: tuple[Value, ...]  # the model's floating-point tensors that it takes, in the order of their use

    @classmethod
    def cut_out(cls, start: TensorView, end: TensorView, silenced: Collection[Use] = ()) -> "Program":
        """Copy all that leads from `start` to `end`. The `silenced` uses, such as a skip, get zeros instead."""
        copies = {value: _without_numbers(value) for value in start.values}
        tensors: list[Value] = []

        def copy_of(value: Value, user: Node) -> Value:
            if (value, user) in silenced:
                return Value(torch.zeros((), dtype=torch.float64).expand(value.shape))
            if value not in copies:
                is_weight = value.name is not None and value.is_floating_point()
                copies[value] = _without_numbers(value) if is_weight else Value(widest(value.tensor))
                if is_weight:
                    tensors.append(copies[value])
            return copies[value]

        nodes, lines = [], {}
        for node in _needed(start, end, silenced):
            lookup = partial(copy_of, user=node)
            args, inputs = substitute(node.args, lookup), [lookup(value) for value in node.inputs]
            kwargs = {key: substitute(item, lookup) for key, item in node.kwargs.items()}
            copy = Node(node.order, node.op, node.name, node.kind, args, kwargs, inputs, (), node.module)
            copy.outputs = [_without_numbers(value, copy) for value in node.outputs]
            copies.update(zip(node.outputs, copy.outputs, strict=True))
            nodes.append(copy)
            if node.kind is not Kind.MOVE:
                lines[copy] = node.location
        reads = TensorView(tuple(copies[value] for value in start.values), start.index)
        gives = TensorView(tuple(copies[value] for value in end.values), end.index)
        return cls(tuple(nodes), lines, reads, gives, tuple(tensors))

    @property
    def names(self) -> list[str]:
        return [str(value.name) for value in self.tensors]

    @property
    def flops(self) -> int:
        """Count those of the products that depend on the image."""
        return sum(flops(node) for node in self.nodes if node.output.varying)

    def __call__(self, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        return self.gives.read(self.values(self.gives.values, x, tensors))

    def values(self, wanted: Sequence[Value], x: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Run it in the dtype of `x`, and return what some of its values then hold."""
        given = self.reads.fill(x, blank=True) | dict(zip(self.tensors, tensors, strict=True))
        if x.dtype is torch.float64:
            return run_path(self.nodes, given, wanted)
        # Its constants, and the tensors that it makes from nothing, were traced in float64.
        made = [value for node in self.nodes for value in node.outputs if value.is_floating_point()]
        taken = {value for node in self.nodes for value in node.inputs if value.is_floating_point()}
        given |= {value: value.tensor.to(x) for value in taken.difference(made, given)}
        return run_path(self.nodes, given, wanted, dict.fromkeys(made, partial(Tensor.to, dtype=x.dtype)))


def has_float32_constants(nodes: Iterable[Node], fixed: Iterable[Tensor] = ()) -> bool:
    """Tell whether any number that the nodes take was rounded to float32, which another spelling may do otherwise."""
    for constant in (*_constants(nodes), *fixed):
        finite = constant[constant.isfinite()]
        is_short = (finite == finite.half()) | (finite == finite.round())
        if ((finite == finite.float()) & ~is_short).any():
            return True
    return False


def _constants(nodes: Iterable[Node]) -> Iterator[Tensor]:
    for node in nodes:
        for item in (*node.args, *node.kwargs.values(), *node.inputs):
            if isinstance(item, float):
                yield torch.tensor(item, dtype=torch.float64)
            elif isinstance(item, Value) and not (item.varying or item.stored):
                if item.is_complex():
                    yield torch.view_as_real(item.tensor.resolve_conj()).double()
                elif item.is_floating_point():
                    yield item.tensor.double()


def _without_numbers(value: Value, node: Node | None = None) -> Value:
    return replace(value, held=Released(value.shape, value.dtype), node=node)


def _needed(start: TensorView, end: TensorView, silenced: Collection[Use]) -> list[Node]:
    """List the nodes that compute `end` from `start` and from the model's tensors. Constants are taken as recorded."""
    earliest = min(value.order for value in start.values)
    found: set[Node] = set()
    pending = list(end.values)
    while pending:
        value = pending.pop()
        node = value.node
        if value in start.values or node in found or not (value.varying or value.stored):
            continue
        if value.varying and value.order <= earliest:
            raise Unrecognised("a part that reads an earlier tensor as well as the stream", end.location)
        if node:
            found.add(node)
            pending += [operand for operand in node.inputs if (operand, node) not in silenced]
    return sorted(found, key=lambda node: node.order)
