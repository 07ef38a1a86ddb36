"""Where a weight comes from: indices into the model's own tensors, never values."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vitspec.tracing.graph import Kind, Node, Value, ancestors, widest
from vitspec.tracing.replay import replay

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
        return {value.name for value in leaves_of(self.origin) if value.name}

    def read(self, weights: Mapping[str, Tensor]) -> Tensor:
        if isinstance(self.origin, str):
            whole = weights[self.origin]
        else:
            whole = replay([self.origin], {leaf: weights[leaf.name] for leaf in leaves_of(self.origin) if leaf.name})[0]
        if steps := self.steps:
            flat = whole.reshape(-1)
            taken = flat.as_strided(
                [part.numel() for part in self.parts], steps, flat.storage_offset() + int(self.parts[0][0])
            )
        elif (index := self.index).min() >= 0:
            taken = whole.reshape(-1)[index]
        else:
            taken = torch.where(index >= 0, whole.reshape(-1)[index.clamp(min=0)], 0)
        return taken if self.factor == 1 else taken * self.factor

    @cached_property
    def steps(self) -> list[int] | None:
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
            a.factor == b.factor and torch.equal(a.index.clamp(min=-1), b.index.clamp(min=-1))
            for a, b in zip(self.pieces, other.pieces, strict=True)
        )

    def view_of(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """What `read` gives, if that is a matrix which shares its memory with one of `tensors`, element for element."""
        if len(self.pieces) != 1 or self.fixed is not None:
            return None
        (piece,) = self.pieces
        whole, steps = tensors.get(piece.origin) if isinstance(piece.origin, str) else None, piece.steps
        if whole is None or not whole.is_contiguous() or piece.factor != 1 or not steps:
            return None
        (fine, length), (coarse, _) = sorted(zip(steps, self.shape, strict=True))
        return piece.read(tensors) if fine * length <= coarse else None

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
        return tidy(tuple(shape), pieces, fixed)

    def __getitem__(self, rows: Tensor | slice) -> "Source":
        pieces = [replace(piece, parts=(piece.parts[0][rows], *piece.parts[1:])) for piece in self.pieces]
        shape = (len(torch.arange(self.shape[0])[rows]), *self.shape[1:])
        return tidy(shape, pieces, None if self.fixed is None else self.fixed[rows])

    def __add__(self, other: "Source") -> "Source":
        fixed = [one.fixed for one in (self, other) if one.fixed is not None]
        return tidy(self.shape, [*self.pieces, *other.pieces], sum(fixed[1:], fixed[0]) if fixed else None)

    def __mul__(self, factor: float) -> "Source":
        pieces = tuple(replace(piece, factor=piece.factor * factor) for piece in self.pieces)
        return Source(self.shape, pieces, None if self.fixed is None else self.fixed * factor)

    def through(self, function: Callable[[Tensor], Tensor], named: Mapping[str, Value]) -> "Source":
        """`function` of this tensor. `named` has the model's own tensors."""
        names = sorted(self.names)
        return computed(lambda *own: function(self.read(dict(zip(names, own, strict=True)))), [named[n] for n in names])

    def compressed(self) -> "Source":
        return replace(self, pieces=tuple(piece.compressed() for piece in self.pieces))


WeightMap = Mapping[str, Source]  # by the name of the reference's tensor


def computed(function: Callable[..., Tensor], leaves: Sequence[Value]) -> Source:
    """What `function` makes of some of the model's own tensors, where the trace has no such value."""
    tensor = function(*(widest(leaf.tensor) for leaf in leaves))
    if not leaves:
        return Source.constant(tensor)
    node = Node(0, function, "computed", Kind.OTHER, tuple(leaves), {}, list(leaves), (), "")
    node.outputs.append(Value(tensor, node, stored=True, learned=any(leaf.learned for leaf in leaves)))
    return Source(tuple(tensor.shape), (Piece(node.output, (torch.arange(tensor.numel()).view(tensor.shape),)),))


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
    return tidy(shape, pieces, fixed)


def tidy(shape: tuple[int, ...], pieces: Sequence[Piece], fixed: Tensor | None) -> Source:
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


def leaves_of(value: Value) -> Iterator[Value]:
    return (one for node in ancestors([value]) for one in node.inputs if one.node is None)
