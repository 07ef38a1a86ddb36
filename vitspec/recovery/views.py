"""Tensors of the specification, found in the trace in whatever layout, and the functions between them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from vitspec.recovery.provenance import element_numbers, expand, scalar
from vitspec.recovery.sources import ABSENT, Source
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Value, between
from vitspec.tracing.numbering import as_integers, is_serial, numbered, serial, shared
from vitspec.tracing.replay import carries_numbers, follow, move, replay

EXACT = 1e-10  # float64 rounding over a few operators stays far below this
UNMOVED = 1e-12  # rounding moves an output by 1e-15; the faintest real swap, in a deep mean-pooled model, by 1e-7
NEARLY = 1e-6  # many constants are made in float32


def largest(tensor: Tensor) -> float:
    """The largest size of any element: NaN if one is NaN, and 0 if there are none."""
    if not tensor.numel():
        return 0.0
    # Reading the two ends makes no copy.
    low, high = map(float, (tensor.abs() if tensor.is_complex() else tensor.detach()).aminmax())
    return max(-low, high)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    if not expected.numel():
        return 0.0
    error = largest(actual - expected) / max(largest(expected), 1e-300)
    return error if error == error else float("inf")


def same(actual: Tensor, expected: Tensor, tolerance: float = EXACT) -> bool:
    return actual.shape == expected.shape and relative_error(actual, expected) <= tolerance


def noise(shape: Sequence[int], seed: int = 0) -> Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed), dtype=torch.float32).double()


@dataclass(frozen=True, eq=False)
class TensorView:
    """A matrix such as [tokens, features], as places in some values of the trace, laid end to end."""

    values: tuple[Value, ...]
    index: Tensor

    @classmethod
    def whole(cls, value: Value) -> "TensorView":
        return cls((value,), element_numbers(value))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.index.shape)

    @property
    def location(self) -> Location | None:
        return self.values[-1].location

    def columns(self, chosen: Tensor) -> "TensorView":
        return self if len(chosen) == self.shape[1] and is_serial(chosen) else self[:, chosen]

    def __getitem__(self, key: object) -> "TensorView":
        return TensorView(self.values, shared(self.index[key]))  # type: ignore[index]

    @cached_property
    def is_whole(self) -> bool:
        """Whether it is all of one value, in that value's order. Most are, and need no index to be read or filled."""
        return len(self.values) == 1 and self.index.numel() == self.values[0].numel() and is_serial(self.index)

    def read(self, tensors: Sequence[Tensor] | None = None) -> Tensor:
        """The result may share its memory with the trace, so it is not to be written to."""
        tensors = [value.tensor for value in self.values] if tensors is None else tensors
        if self.is_whole:
            return tensors[0].reshape(self.shape)
        return (tensors[0] if len(tensors) == 1 else torch.cat([one.reshape(-1) for one in tensors])).take(self.index)

    def fill(self, matrix: Tensor, blank: bool = False) -> dict[Value, Tensor]:
        """The values with `matrix` in place of this view, and elsewhere as recorded, or `blank`."""
        if self.is_whole:
            return {self.values[0]: matrix.expand(self.shape).contiguous().view(self.values[0].shape)}
        sizes = [value.numel() for value in self.values]
        if blank or self.index.numel() == sum(sizes):
            flat = matrix.new_zeros(sum(sizes))
        else:
            flat = torch.cat([value.tensor.reshape(-1) for value in self.values])
        flat.put_(self.index, matrix.expand(self.shape).contiguous())
        return {value: part.view(value.shape) for value, part in zip(self.values, flat.split(sizes), strict=True)}

    def labels(self, path: Sequence[Node], lowest: bool = False) -> dict[Value, Tensor]:
        """Number this view's elements from 1, row by row, and follow them. Where two meet, keep the highest."""
        if not lowest:
            return follow(self.fill(numbered(self.shape), blank=True), path)
        top = self.index.numel() + 1
        backwards = follow(self.fill(top - numbered(self.shape), blank=True), path)
        return {value: torch.where(label > 0, top - label, 0) for value, label in backwards.items()}

    def at(self, *values: Value) -> "TensorView":
        """The same elements further on. Those that do not arrive have a negative index."""
        return self.located(values, self.labels(between(self.values, values)))

    def located(self, values: Sequence[Value], labels: Mapping[Value, Tensor]) -> "TensorView":
        arrived = [labels_of(value, labels).reshape(-1) for value in values]
        found = arrived[0] if len(arrived) == 1 else torch.cat(arrived)
        return TensorView(tuple(values), _inverse(found, serial(found.shape), self.shape))

    @property
    def is_complete(self) -> bool:
        return self.is_whole or bool(self.index.min() >= 0)


def _inverse(labels: Tensor, entries: Tensor, shape: Sequence[int]) -> Tensor:
    """For each element of a view of that shape, the one of `entries` that its label has come to, or else ABSENT."""
    count = math.prod(shape)
    if labels.numel() == count and is_serial(labels, first=1):
        return entries.reshape(tuple(shape))
    index = torch.full((count + 1,), ABSENT)
    index[labels] = entries
    return index[1:].view(tuple(shape))


def labels_of(value: Value, labels: Mapping[Value, Tensor]) -> Tensor:
    return as_integers(labels[value]) if value in labels else torch.zeros(value.shape, dtype=torch.long)


def earliest(view: TensorView) -> TensorView:
    """The same elements where they were computed, before all that has only moved them."""
    while len(view.values) == 1 and (node := view.values[0].node) and node.kind is Kind.MOVE:
        source, *others = (value for value in dict.fromkeys(node.inputs) if carries_numbers(value))
        if others or not source.varying or source.numel() != view.values[0].numel():
            break
        places = move(node, {source: TensorView.whole(source).index.double()})[node.outputs.index(view.values[0])]
        view = TensorView((source,), view.read([places]).long())
    return view


def numbered_places(view: TensorView, value: Value) -> Tensor:
    """For each element of `value`, all of which `view` holds, its place in that view."""
    return view.fill(numbered(view.shape, first=0))[value].long()


def places(values: Sequence[Value]) -> dict[Value, Tensor]:
    """Each element's index in a view over `values`."""
    numbers, start = {}, 0
    for value in values:
        numbers[value] = serial(value.shape, start)
        start += value.numel()
    return numbers


@dataclass(frozen=True, eq=False)
class Constant:
    """A constant operand, laid out like the view that it acts on."""

    node: Node
    value: Value
    index: Tensor  # into `value`; negative where it does not act

    @property
    def source(self) -> Source:
        return expand(self.value, self.index)

    @property
    def is_per_column(self) -> bool:
        return self.index.stride(0) == 0 or bool((self.index == self.index[:1]).all())


@dataclass(frozen=True, eq=False)
class Segment:
    """What the model does between two views, as a function that can be probed."""

    start: TensorView
    end: TensorView
    held: Mapping[Value, Tensor] = field(default_factory=dict)  # other inputs, in place of what was recorded

    @cached_property
    def path(self) -> list[Node]:
        return between([*self.start.values, *self.held], self.end.values)

    def __call__(self, matrix: Tensor) -> Tensor:
        return self.end.read(replay(self.end.values, {**self.held, **self.start.fill(matrix)}, path=self.path))

    @property
    def arithmetic(self) -> list[Node]:
        return [node for node in self.path if node.kind is not Kind.MOVE]

    @property
    def is_pointwise(self) -> bool:
        return all(node.kind is Kind.POINTWISE or node.name.startswith("view_as") for node in self.arithmetic)

    @property
    def location(self) -> Location | None:
        """Its most telling line: the first that reduces, else the first that computes, else its end."""
        telling = [node for node in self.arithmetic if node.kind is not Kind.POINTWISE] or self.arithmetic
        return telling[0].location if telling else self.end.location

    def constants(self, *names: str) -> list[Constant]:
        return list(constants(self.start, self.path, names))

    def per_column(self, *names: str) -> list[Source]:
        """Constant operands that are the same for every row, joined where each acts on some of the columns."""
        layers: list[tuple[Source, Tensor]] = []
        for constant in self.constants(*names):
            if constant.is_per_column:
                source, acts = expand(constant.value, constant.index[0]), constant.index[0] >= 0
                for position, (other, covered) in enumerate(layers):
                    if not (covered & acts).any():
                        layers[position] = other + source, covered | acts
                        break
                else:
                    layers.append((source, acts))
        return [source for source, _ in layers]


def constants(view: TensorView, path: Sequence[Node], names: Sequence[str]) -> Iterator[Constant]:
    """The tensors that the operators called `names` apply to `view` along `path`."""
    found = [
        (node, value)
        for node in path
        if node.name in names
        for value in node.inputs
        if not value.varying and carries_numbers(value) and (scalar(value) is None or value.numel() > 1)
    ]
    labels = view.labels(path) if found else {}
    for node, value in found:
        meeting, entries = node.output, element_numbers(value).expand(node.output.shape)
        if meeting not in labels:  # it goes into a statistic first, as in (x - mean) * (gain / deviation)
            carried = follow({meeting: entries.double() + 1}, path)
            meeting = next((one for one in carried if one in labels), meeting)
            entries = carried[meeting].long() - 1
        index = _inverse(labels_of(meeting, labels), entries, view.shape)
        if index.max() >= 0:
            yield Constant(node, value, index)


def scrambled_at(view: TensorView, target: Value) -> Location | None:
    """The line from which, all the way to `target`, some axis runs over both tokens and features."""
    path = between(view.values, [target])
    labels, culprit = view.labels(path), None
    for node in path:
        label = labels_of(node.output, labels)
        if label.max() > 0 and not is_scrambled(label, view.shape[-1]):
            culprit = None
        elif culprit is None:
            culprit = node
    return culprit.location if culprit else None


def is_scrambled(label: Tensor, width: int) -> bool:
    return any(_mixes(label, axis, width) for axis in range(label.ndim))


def _mixes(label: Tensor, axis: int, width: int) -> bool:
    length = label.shape[axis] - 1
    before, after = label.narrow(axis, 0, length) - 1, label.narrow(axis, 1, length) - 1
    both = (before >= 0) & (after >= 0)
    return bool((both & (before // width != after // width)).any() and (both & (before % width != after % width)).any())
