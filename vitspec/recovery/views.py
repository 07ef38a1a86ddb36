"""Find the tensors of the specification in a trace, in whatever layout, and probe the functions between them.

A `TensorView` is an index tensor that says where each element of, say, [tokens, features] lies in the trace. It is
found with *labels*: each element is given a number, and the operators that only move elements are run on those numbers.
A `Segment` is the function from one view to another. docs/recovery.md takes an attention through both.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from vitspec.recovery.provenance import element_numbers, expand, scalar
from vitspec.recovery.sources import ABSENT, Source
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Value, between, computing
from vitspec.tracing.numbering import as_integers, is_serial, numbered, serial, shared
from vitspec.tracing.replay import carries_numbers, follow, move, replay


@dataclass(frozen=True, eq=False)
class TensorView:
    """A tensor of the specification, such as [tokens, features], as places in some values of the trace.

    The values are flattened and laid end to end, and `index` points into that. If a model holds 2 tokens of 3 features
    channels first, as one value of shape [3, 2], the view of [tokens, features] has the index [[0, 2, 4], [1, 3, 5]].
    A negative entry stands for an element that is in none of the values.
    """

    values: tuple[Value, ...]
    index: Tensor

    @classmethod
    def whole(cls, value: Value) -> "TensorView":
        """Return the view of a value in its own shape and order."""
        return cls((value,), element_numbers(value))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.index.shape)

    @property
    def location(self) -> Location | None:
        return self.values[-1].location

    @cached_property
    def is_whole(self) -> bool:
        """Tell whether the view is all of one value, in its order. Most are, and need no index to be read or filled."""
        return len(self.values) == 1 and self.index.numel() == self.values[0].numel() and is_serial(self.index)

    @property
    def is_complete(self) -> bool:
        """Tell whether every element of the view has a place in its values."""
        return self.is_whole or bool(self.index.min() >= 0)

    def columns(self, chosen: Tensor) -> "TensorView":
        """Return the view of the chosen columns, which is this same view if they are all there and in order."""
        if len(chosen) == self.shape[1] and is_serial(chosen):
            return self
        return self[:, chosen]

    def __getitem__(self, key: object) -> "TensorView":
        return TensorView(self.values, shared(self.index[key]))  # type: ignore[index]

    def read(self, tensors: Sequence[Tensor] | None = None) -> Tensor:
        """Return the view's numbers as recorded, or as they are in `tensors`, which has one for each value.

        The result may share its memory with the trace, so it is not to be written to.
        """
        if tensors is None:
            tensors = [value.tensor for value in self.values]
        if self.is_whole:
            return tensors[0].reshape(self.shape)
        if len(tensors) == 1:
            return tensors[0].take(self.index)
        return torch.cat([tensor.reshape(-1) for tensor in tensors]).take(self.index)

    def fill(self, matrix: Tensor, blank: bool = False) -> dict[Value, Tensor]:
        """Return a tensor for each value, such that the view reads `matrix`.

        The elements outside the view keep their recorded numbers, or are 0 with `blank`.
        """
        if self.values[0].dtype.is_complex:
            matrix = matrix.to(self.values[0].dtype)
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
        """Number the view's elements from 1, row by row, and return the labels of each value that they reach on `path`.

        Where two elements meet, as in a sum, the higher label is kept, or with `lowest` the lower.
        """
        if not lowest:
            return follow(self.fill(numbered(self.shape), blank=True), path)
        top = self.index.numel() + 1
        backwards = follow(self.fill(top - numbered(self.shape), blank=True), path)
        return {value: torch.where(label > 0, top - label, 0) for value, label in backwards.items()}

    def at(self, *values: Value) -> "TensorView":
        """Return the view of the same elements in later values. Those that do not arrive have a negative index.

        After `y = x.T.exp()`, `TensorView.whole(x).at(y)` is shaped like `x`, and reads `x.exp()`.
        """
        return self.located(values, self.labels(between(self.values, values)))

    def located(self, values: Sequence[Value], labels: Mapping[Value, Tensor]) -> "TensorView":
        """Return the view of the same elements in later values, from labels that have been followed already."""
        arrived = [labels_of(value, labels).reshape(-1) for value in values]
        found = arrived[0] if len(arrived) == 1 else torch.cat(arrived)
        return TensorView(tuple(values), _by_label(found, serial(found.shape), self.shape))


def _by_label(labels: Tensor, entries: Tensor, shape: Sequence[int]) -> Tensor:
    """Put each of `entries` at the place of `shape` that its label names. A place that no label names is ABSENT.

    The labels [3, 0, 1] with the entries [7, 8, 9] give [9, ABSENT, 7].
    """
    count = math.prod(shape)
    if labels.numel() == count and is_serial(labels, first=1):
        return entries.reshape(tuple(shape))
    index = torch.full((count + 1,), ABSENT)  # the first takes the entries that have no label
    index[labels] = entries
    return index[1:].view(tuple(shape))


def labels_of(value: Value, labels: Mapping[Value, Tensor]) -> Tensor:
    """Return a value's labels as integers, which are all 0 if none has reached it."""
    if value in labels:
        return as_integers(labels[value])
    return torch.zeros(value.shape, dtype=torch.long)


def earliest(view: TensorView) -> TensorView:
    """Return the view of the same elements where they were computed, before the operators that only rearrange them."""
    while len(view.values) == 1:
        value = view.values[0]
        node = value.node
        if node is None or node.kind is not Kind.MOVE:
            break
        source, *others = [operand for operand in dict.fromkeys(node.inputs) if carries_numbers(operand)]
        if others or not source.varying or source.numel() != value.numel():
            break
        moved = move(node, {source: element_numbers(source).double()})[node.outputs.index(value)]
        view = TensorView((source,), view.read([moved]).long())
    return view


def numbered_places(view: TensorView, value: Value) -> Tensor:
    """Return, for each element of `value`, its place in `view`, which must hold them all."""
    return view.fill(numbered(view.shape, first=0))[value].long()


def places(values: Sequence[Value]) -> dict[Value, Tensor]:
    """Return, for each element of each value, the index that it has in a view over `values`."""
    numbers, start = {}, 0
    for value in values:
        numbers[value] = serial(value.shape, start)
        start += value.numel()
    return numbers


def joined(views: Sequence[TensorView], axis: int) -> TensorView:
    """Join complete views along an axis, as `torch.cat` joins tensors."""
    homes = places(list(dict.fromkeys(value for view in views for value in view.values)))
    return TensorView(
        tuple(homes), torch.cat([view.read([homes[value] for value in view.values]) for view in views], axis)
    )


@dataclass(frozen=True, eq=False)
class Constant:
    """An operand that does not depend on the image, such as a gain or a table, laid out like the view it acts on."""

    node: Node
    value: Value
    index: Tensor  # into `value`; negative where it does not act

    @property
    def source(self) -> Source:
        return expand(self.value, self.index)

    @property
    def is_per_column(self) -> bool:
        """Tell whether every row meets the same entries, as with a bias and not with a table of positions."""
        return self.index.stride(0) == 0 or bool((self.index == self.index[:1]).all())


@dataclass(frozen=True, eq=False)
class Segment:
    """What the model does between two views, as a function that can be called on other numbers.

    It takes a tensor that is shaped like `start` and returns one like `end`, whatever the layouts in the trace. So
    `same(segment(x), F.gelu(x))` on noise shows that a stretch is a GELU, however that is written.
    """

    start: TensorView
    end: TensorView
    held: Mapping[Value, Tensor] = field(default_factory=dict)  # other inputs, in place of what was recorded

    @cached_property
    def path(self) -> list[Node]:
        return between([*self.start.values, *self.held], self.end.values)

    def __call__(self, matrix: Tensor) -> Tensor:
        given = {**self.held, **self.start.fill(matrix)}
        return self.end.read(replay(self.end.values, given, path=self.path))

    @property
    def arithmetic(self) -> list[Node]:
        """List the nodes of the path that do more than move elements."""
        return computing(self.path)

    @property
    def is_pointwise(self) -> bool:
        """Tell whether the segment has only element-wise arithmetic, and so no reduction, norm or product."""
        return all(node.kind is Kind.POINTWISE or node.name.startswith("view_as") for node in self.arithmetic)

    @property
    def location(self) -> Location | None:
        """Return the most telling line: the first that reduces, else the first that computes, else that of the end."""
        arithmetic = self.arithmetic
        for node in arithmetic:
            if node.kind is not Kind.POINTWISE:
                return node.location
        return arithmetic[0].location if arithmetic else self.end.location

    def constants(self, *names: str) -> list[Constant]:
        """List the constant tensors that the operators called `names` apply on the way."""
        return list(constants(self.start, self.path, names))

    def per_column(self, *names: str) -> list[Source]:
        """List the vectors that the operators called `names` apply to every row alike, such as gains or biases.

        Vectors that act on different columns, as when each head has a gain of its own, are joined into one.
        """
        vectors: list[tuple[Source, Tensor]] = []  # each with the columns that it acts on
        for constant in self.constants(*names):
            if not constant.is_per_column:
                continue
            source, acts = expand(constant.value, constant.index[0]), constant.index[0] >= 0
            for position, (other, covered) in enumerate(vectors):
                if not (covered & acts).any():
                    vectors[position] = other + source, covered | acts
                    break
            else:
                vectors.append((source, acts))
        return [source for source, _ in vectors]


def constants(view: TensorView, path: Sequence[Node], names: Sequence[str]) -> Iterator[Constant]:
    """Yield the constant tensors that the operators called `names` apply to the elements of `view` along `path`.

    Each comes with the entry that every element meets. In `x * gain`, with `x` of shape [2, 3], that index is
    [[0, 1, 2], [0, 1, 2]]. Plain numbers are left out.
    """
    operands = []
    for node in path:
        if node.name in names:
            operands += [(node, value) for value in node.inputs if _is_constant_tensor(value)]
    if not operands:
        return
    labels = view.labels(path)
    for node, value in operands:
        meeting, entries = node.output, element_numbers(value).expand(node.output.shape)
        if meeting not in labels:  # it goes into a statistic first, as in (x - mean) * (gain / deviation)
            carried = follow({meeting: entries.double() + 1}, path)
            for later in carried:
                if later in labels:
                    meeting = later
                    break
            entries = carried[meeting].long() - 1
        index = _by_label(labels_of(meeting, labels), entries, view.shape)
        if index.max() >= 0:
            yield Constant(node, value, index)


def _is_constant_tensor(value: Value) -> bool:
    return not value.varying and carries_numbers(value) and (scalar(value) is None or value.numel() > 1)


def scrambled_at(view: TensorView, target: Value) -> Location | None:
    """Return the line from which, all the way to `target`, some axis runs over both tokens and features.

    A sound model may flatten the two into one axis and take them apart again, so only the last such stretch counts.
    """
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
    """Tell whether both the token and the feature change along some axis of the labels of a [tokens, width] view.

    With a width of 2, [[1, 3, 5], [2, 4, 6]] is a transposition, and [[1, 2, 3], [4, 5, 6]] is scrambled.
    """
    for axis in range(label.ndim):
        length = label.shape[axis] - 1
        before, after = label.narrow(axis, 0, length) - 1, label.narrow(axis, 1, length) - 1
        labelled = (before >= 0) & (after >= 0)
        token_changes = (labelled & (before // width != after // width)).any()
        if token_changes and (labelled & (before % width != after % width)).any():
            return True
    return False
