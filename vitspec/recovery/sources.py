"""Where a weight comes from: indices into the model's own tensors, never values."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Value, ancestors
from vitspec.tracing.private import storage_id
from vitspec.tracing.replay import carries_numbers, move, numbered, replay, widest

ABSENT = -(2**40)  # stays negative whatever index is added to it


@dataclass(frozen=True, eq=False)
class Piece:
    """`factor` times the elements of `origin` at `index`, which is negative where the piece adds nothing."""

    origin: str | Value  # a tensor's name, or a value that the model computes
    parts: tuple[Tensor, ...]  # they add up to the index; a row and a column are enough for a matrix in any packing
    factor: float = 1.0

    @property
    def index(self) -> Tensor:
        return sum(self.parts[1:], self.parts[0])

    @property
    def count(self) -> int:
        """How many of its origin's elements it takes."""
        return int((self.parts[0].unique() >= 0).sum()) * math.prod(part.numel() for part in self.parts[1:])

    @property
    def names(self) -> set[str]:
        if isinstance(self.origin, str):
            return {self.origin}
        return {value.name for value in _leaves(self.origin) if value.name}

    def read(self, weights: Mapping[str, Tensor]) -> Tensor:
        if isinstance(self.origin, str):
            whole = weights[self.origin]
        else:
            whole = replay([self.origin], {leaf: weights[leaf.name] for leaf in _leaves(self.origin) if leaf.name})[0]
        if steps := self._steps():
            flat = whole.reshape(-1)
            taken = flat.as_strided(
                [part.numel() for part in self.parts], steps, flat.storage_offset() + int(self.parts[0][0])
            )
        elif (index := self.index).min() >= 0:
            taken = whole.reshape(-1)[index]
        else:
            taken = torch.where(index >= 0, whole.reshape(-1)[index.clamp(min=0)], 0)
        return taken if self.factor == 1 else taken * self.factor

    def _steps(self) -> list[int] | None:
        """The strides of a matrix that is a view of its origin, and so needs no copy."""
        whole = self.is_factored and self.parts[0].min() >= 0
        steps = [part.flatten().diff().unique().tolist() for part in self.parts] if whole else [[]]
        return [step[0] for step in steps] if all(len(step) == 1 and step[0] > 0 for step in steps) else None

    @property
    def is_factored(self) -> bool:
        return len(self.parts) == 2

    @property
    def is_empty(self) -> bool:
        return not self.parts[0].numel() or bool(self.parts[0].max() < 0)

    def joined(self, other: "Piece") -> "Piece | None":
        """Both as one piece, if they take from one origin for different elements."""
        if other.origin != self.origin or other.factor != self.factor:
            return None
        by_rows = self.is_factored and other.is_factored and torch.equal(self.parts[1], other.parts[1])
        ours, theirs = (self.parts[0], other.parts[0]) if by_rows else (self.index, other.index)
        if ((ours >= 0) & (theirs >= 0)).any():
            return None
        return replace(self, parts=(torch.maximum(ours, theirs), *(self.parts[1:] if by_rows else ())))

    def compressed(self) -> "Piece":
        if self.is_factored:
            return self
        index = self.index
        if index.ndim != 2 or index.min() < 0:
            return self
        rows, columns = index[:, :1].clone(), index[:1] - index[0, 0]
        return replace(self, parts=(rows, columns)) if torch.equal(rows + columns, index) else self


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor of the reference, as a sum of pieces and a part that no weight changes."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...] = ()
    fixed: Tensor | None = None

    @classmethod
    def constant(cls, tensor: Tensor) -> "Source":
        return cls(tuple(tensor.shape), fixed=tensor)

    @property
    def names(self) -> set[str]:
        return {name for piece in self.pieces for name in piece.names}

    @property
    def is_plain(self) -> bool:
        """Whether it only rearranges named tensors."""
        named = all(isinstance(piece.origin, str) and piece.factor == 1 for piece in self.pieces)
        overlaps = len(self.pieces) > 1 and int(self.coverage().max()) > 1
        return bool(self.pieces) and named and not overlaps and self.fixed is None

    def is_like(self, other: "Source") -> bool:
        """Whether the two take the same elements of the same named tensors."""
        if self.shape != other.shape or self.names != other.names or len(self.pieces) != len(other.pieces):
            return False
        return all(
            torch.equal(a.index.clamp(min=-1), b.index.clamp(min=-1))
            for a, b in zip(self.pieces, other.pieces, strict=True)
        )

    def coverage(self, names: Collection[str] | None = None) -> Tensor:
        """How many pieces, of all or of those from `names`, add to each element."""
        chosen = (piece for piece in self.pieces if names is None or not piece.names.isdisjoint(names))
        return sum((piece.index >= 0 for piece in chosen), torch.zeros(self.shape, dtype=torch.int8))

    def read(self, weights: Mapping[str, Tensor]) -> Tensor:
        terms = [piece.read(weights) for piece in self.pieces] + ([] if self.fixed is None else [self.fixed])
        return sum(terms[1:], terms[0]) if terms else torch.zeros(self.shape, dtype=torch.float64)

    def map(self, arrange: Callable[[Tensor], Tensor]) -> "Source":
        """Apply an indexing or a transposition."""
        pieces = [replace(piece, parts=(arrange(piece.index),)) for piece in self.pieces]
        shape = (pieces[0].index if pieces else arrange(torch.zeros(self.shape))).shape
        fixed = None if self.fixed is None else arrange(self.fixed)
        return _tidy(tuple(shape), pieces, fixed)

    def __getitem__(self, rows: Tensor | slice) -> "Source":
        pieces = [replace(piece, parts=(piece.parts[0][rows], *piece.parts[1:])) for piece in self.pieces]
        shape = (len(torch.arange(self.shape[0])[rows]), *self.shape[1:])
        return _tidy(shape, pieces, None if self.fixed is None else self.fixed[rows])

    def __add__(self, other: "Source") -> "Source":
        fixed = [one.fixed for one in (self, other) if one.fixed is not None]
        return _tidy(self.shape, [*self.pieces, *other.pieces], sum(fixed[1:], fixed[0]) if fixed else None)

    def __mul__(self, factor: float) -> "Source":
        pieces = tuple(replace(piece, factor=piece.factor * factor) for piece in self.pieces)
        return Source(self.shape, pieces, None if self.fixed is None else self.fixed * factor)

    def compressed(self) -> "Source":
        return replace(self, pieces=tuple(piece.compressed() for piece in self.pieces))


WeightMap = Mapping[str, Source]  # by the name of the reference's tensor


def stack_rows(sources: Sequence[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    shape = (sum(source.shape[0] for source in sources), *sources[0].shape[1:])
    pieces, fixed, start = [], None, 0
    for source in sources:
        rows = slice(start, start := start + source.shape[0])
        for piece in source.pieces:
            index = torch.full((shape[0], *piece.parts[0].shape[1:]), ABSENT)
            index[rows] = piece.parts[0]
            pieces.append(replace(piece, parts=(index, *piece.parts[1:])))
        if source.fixed is not None:
            fixed = torch.zeros(shape, dtype=torch.float64) if fixed is None else fixed
            fixed[rows] = source.fixed
    return _tidy(shape, pieces, fixed)


def element_numbers(value: Value) -> Tensor:
    return torch.arange(value.tensor.numel()).view(value.tensor.shape)


def expand(value: Value, index: Tensor, stop: Collection[Value] = ()) -> Source:
    """The elements of `value` at `index`, traced back through copies, sums and plain factors."""
    pieces, fixed = [], None
    pending = [(value, index, 1.0)]
    while pending:
        value, at, factor = pending.pop()
        node, filled = value.node, None
        if not at.numel() or at.max() < 0:
            continue
        if value.name or value in stop:
            pieces.append(Piece(value.name or value, (at,), factor))
        elif node is None or not (value.stored or value.varying):
            filled = at
        elif node.kind is Kind.MOVE and any(map(carries_numbers, node.inputs)):
            origins, filled = _moved_from(node, value, at)
            pending += [(origin, places, factor) for origin, places in origins]
        elif terms := linear_terms(node):
            for term, weight in terms:
                if isinstance(term, Value):
                    places = _take(element_numbers(term).expand(value.tensor.shape), at, ABSENT)
                    pending.append((term, places, factor * weight))
                else:
                    addend = (at >= 0).double() * (term * weight * factor)
                    fixed = addend if fixed is None else fixed + addend
        else:
            pieces.append(Piece(value, (at,), factor))
        if filled is not None:
            addend = _take(widest(value.tensor), filled, 0).double() * factor
            fixed = addend if fixed is None else fixed + addend
    return _tidy(tuple(index.shape), pieces, fixed)


def expand_matrix(value: Value, entries: Tensor, columns: Tensor) -> Source:
    """`expand` for `entries[:, columns]`. A view of a named tensor is read off its strides, at no cost for its size."""
    root = value
    while root.node and root.node.kind is Kind.MOVE and len(root.node.inputs) == 1:
        root = root.node.inputs[0]
    view, whole = value.tensor, root.tensor
    if not (root.name and whole.is_contiguous() and storage_id(view) == storage_id(whole)):
        return expand(value, entries[:, columns])

    def offsets(numbers: Tensor) -> Tensor:
        start = torch.full_like(numbers, view.storage_offset() - whole.storage_offset())
        for length, stride in zip(reversed(view.shape), reversed(view.stride()), strict=True):
            start, numbers = start + numbers % length * stride, numbers // length
        return start

    first_row = offsets(entries[:1, columns])
    parts = offsets(entries[:, columns[:1]]), first_row - first_row[0, 0]
    return Source((len(entries), len(columns)), (Piece(root.name, parts),))


def scalar(item: object) -> float | None:
    """The number that an operand holds throughout, if no training or image can change it."""
    if isinstance(item, int | float):
        return float(item)
    if not isinstance(item, Value) or item.varying or item.learned or item.tensor.is_complex():
        return None
    tensor = item.tensor
    # A stored vector that happens to be uniform is still a gain or a table.
    if not tensor.numel() or (item.stored and tensor.numel() > 1) or tensor.min() != tensor.max():
        return None
    return float(tensor.reshape(-1)[0])


def linear_terms(node: Node) -> list[tuple[Value | float, float]]:
    """A sum, or a product with a plain number, as its terms and their weights. Empty for any other node."""
    args = node.args
    if node.name in ("add", "sub", "rsub"):
        alpha = args[2] if len(args) > 2 else node.kwargs.get("alpha", 1)
        weights = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[node.name]
        return list(zip(args[:2], weights, strict=True))
    if node.name == "neg":
        return [(args[0], -1.0)]
    if node.name == "mul":
        for term, other in (args, args[::-1]):
            if isinstance(term, Value) and (factor := scalar(other)) is not None:
                return [(term, factor)]
    if node.name == "div" and not node.kwargs.get("rounding_mode") and (divisor := scalar(args[1])):
        return [(args[0], 1 / divisor)]
    return []


def _moved_from(node: Node, value: Value, at: Tensor) -> tuple[list[tuple[Value, Tensor]], Tensor | None]:
    """For each input, which of its elements arrive at `at`; and those of `at` that come from no input."""
    inputs = [one for one in dict.fromkeys(node.inputs) if carries_numbers(one)]
    starts = [1, *(1 + torch.tensor([one.tensor.numel() for one in inputs]).cumsum(0)).tolist()]
    labels = {one: numbered(one.tensor.shape, start) for one, start in zip(inputs, starts, strict=False)}
    arrived = _take(move(node, labels)[node.outputs.index(value)], at, -1).long()
    if len(inputs) == 1 and arrived.min() > 0:
        return [(inputs[0], arrived.sub_(1))], None
    origins = [
        (one, torch.where((arrived >= start) & (arrived < end), arrived - start, ABSENT))
        for one, start, end in zip(inputs, starts, starts[1:], strict=False)
    ]
    return origins, torch.where(arrived == 0, at, ABSENT)


def _take(tensor: Tensor, index: Tensor, missing: float) -> Tensor:
    if index.min() >= 0:
        return tensor.take(index)
    return torch.where(index >= 0, tensor.take(index.clamp(min=0)), missing)


def _tidy(shape: tuple[int, ...], pieces: Sequence[Piece], fixed: Tensor | None) -> Source:
    """Drop empty pieces, and join those that take different elements from one origin."""
    kept: list[Piece] = []
    for piece in pieces:
        if piece.is_empty:
            continue
        for position, other in enumerate(kept):
            if both := other.joined(piece):
                kept[position] = both
                break
        else:
            kept.append(piece)
    return Source(shape, tuple(kept), fixed if fixed is not None and fixed.any() else None)


def _leaves(value: Value) -> Iterator[Value]:
    return (one for node in ancestors([value]) for one in node.inputs if one.node is None)
