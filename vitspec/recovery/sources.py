"""Say where a weight of the reference comes from, by index tensors into the model's own tensors and never by values.

If a model packs q, k and v into `qkv.weight`, the `Source` of the reference's key matrix is one `Piece`: that name, and
the index of its middle rows. A gain that is written `1 + g` is a piece of `g` and a fixed vector of ones. So a source
can be read from any state dict, and nothing about it is fitted. provenance.py finds sources in a trace.
"""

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
    """`factor` times the elements of `origin` at `index`, which is negative where the piece adds nothing.

    A whole index is as large as its weight, so that of a matrix is kept *factored*, as a column and a row that add up
    to it: [[0], [1]] and [[0, 2, 4]] stand for [[0, 2, 4], [1, 3, 5]], the transpose of a [3, 2] matrix.
    """

    origin: str | Value  # a tensor's name, or a value that the model computes
    parts: tuple[Tensor, ...]  # the index alone, or the column and the row
    factor: float = 1.0

    @property
    def index(self) -> Tensor:
        return sum(self.parts[1:], self.parts[0])

    @property
    def is_factored(self) -> bool:
        return len(self.parts) == 2

    @property
    def is_empty(self) -> bool:
        return not self.parts[0].numel() or bool(self.parts[0].max() < 0)

    @property
    def count(self) -> int:
        """Count the elements of its origin that the piece takes."""
        return int((self.parts[0].unique() >= 0).sum()) * math.prod(part.numel() for part in self.parts[1:])

    @property
    def names(self) -> set[str]:
        """Return the names of the model's tensors that the piece is made of."""
        if isinstance(self.origin, str):
            return {self.origin}
        return {value.name for value in leaves_of(self.origin) if value.name}

    @cached_property
    def steps(self) -> list[int] | None:
        """Return the strides with which the piece is a view of its origin, or None if it takes a copy."""
        if not self.is_factored or self.parts[0].min() < 0:
            return None
        strides = []
        for part in self.parts:
            gaps = part.flatten().diff().unique().tolist()
            if len(gaps) != 1 or gaps[0] <= 0:
                return None
            strides.append(gaps[0])
        return strides

    def read(self, weights: Mapping[str, Tensor]) -> Tensor:
        """Return the piece's numbers, given the model's tensors by name."""
        if isinstance(self.origin, str):
            whole = weights[self.origin]
        else:
            leaves = {leaf: weights[leaf.name] for leaf in leaves_of(self.origin) if leaf.name}
            whole = replay([self.origin], leaves)[0]
        taken = self._taken_from(whole.reshape(-1))
        return taken if self.factor == 1 else taken * self.factor

    def _taken_from(self, flat: Tensor) -> Tensor:
        if self.steps:
            shape = [part.numel() for part in self.parts]
            return flat.as_strided(shape, self.steps, flat.storage_offset() + int(self.parts[0][0]))
        index = self.index
        if index.min() >= 0:
            return flat[index]
        return torch.where(index >= 0, flat[index.clamp(min=0)], 0)

    def joined(self, other: "Piece") -> "Piece | None":
        """Return both pieces as one, if they have the same origin and factor and fill different elements."""
        if other.origin != self.origin or other.factor != self.factor:
            return None
        if self.is_factored and other.is_factored and torch.equal(self.parts[1], other.parts[1]):
            ours, theirs, shared_row = self.parts[0], other.parts[0], self.parts[1:]
        else:
            ours, theirs, shared_row = self.index, other.index, ()
        if ((ours >= 0) & (theirs >= 0)).any():
            return None
        return replace(self, parts=(torch.maximum(ours, theirs), *shared_row))

    def compressed(self) -> "Piece":
        """Return the piece with its index factored, if that is a column plus a row."""
        if self.is_factored:
            return self
        index = self.index
        if index.ndim != 2 or not index.numel() or index.min() < 0:
            return self
        column, row = index[:, :1].clone(), index[:1] - index[0, 0]
        if not torch.equal(column + row, index):
            return self
        return replace(self, parts=(column, row))


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor of the reference, as a sum of pieces of the model's tensors and a part that no weight changes."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...] = ()
    fixed: Tensor | None = None

    @classmethod
    def constant(cls, tensor: Tensor) -> "Source":
        return cls(tuple(tensor.shape), fixed=tensor)

    @property
    def names(self) -> set[str]:
        """Return the names of the model's tensors that the source is made of."""
        names: set[str] = set()
        for piece in self.pieces:
            names |= piece.names
        return names

    @property
    def is_plain(self) -> bool:
        """Tell whether the source only rearranges named tensors, with no sum, factor or fixed part."""
        if not self.pieces or self.fixed is not None:
            return False
        if not all(isinstance(piece.origin, str) and piece.factor == 1 for piece in self.pieces):
            return False
        return len(self.pieces) == 1 or int(self.coverage().max()) <= 1

    def is_like(self, other: "Source") -> bool:
        """Tell whether two sources take the same elements of the same named tensors."""
        if self.shape != other.shape or self.names != other.names or len(self.pieces) != len(other.pieces):
            return False
        for ours, theirs in zip(self.pieces, other.pieces, strict=True):
            if ours.factor != theirs.factor or not torch.equal(ours.index.clamp(min=-1), theirs.index.clamp(min=-1)):
                return False
        return True

    def view_of(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """Return what `read` gives, if that matrix shares its memory with one of `tensors`, element for element."""
        if len(self.pieces) != 1 or self.fixed is not None:
            return None
        (piece,) = self.pieces
        if not isinstance(piece.origin, str) or piece.factor != 1 or not piece.steps:
            return None
        whole = tensors.get(piece.origin)
        if whole is None or not whole.is_contiguous():
            return None
        (fine, length), (coarse, _) = sorted(zip(piece.steps, self.shape, strict=True))
        if fine * length > coarse:  # the rows may overlap
            return None
        return piece.read(tensors)

    def coverage(self, names: Collection[str] | None = None) -> Tensor:
        """Count the pieces that add to each element: all of them, or those that are made of one of `names`."""
        counts = torch.zeros(self.shape, dtype=torch.int8)
        for piece in self.pieces:
            if names is None or not piece.names.isdisjoint(names):
                counts = counts + (piece.index >= 0)
        return counts

    def read(self, weights: Mapping[str, Tensor]) -> Tensor:
        """Return the source's numbers, given the model's tensors by name."""
        terms = [piece.read(weights) for piece in self.pieces]
        if self.fixed is not None:
            terms.append(self.fixed)
        if not terms:
            return torch.zeros(self.shape, dtype=torch.float64)
        return sum(terms[1:], terms[0])

    def map(self, arrange: Callable[[Tensor], Tensor]) -> "Source":
        """Return the source of a rearrangement of this tensor, such as an indexing or a transposition."""
        pieces = [replace(piece, parts=(arrange(piece.index),)) for piece in self.pieces]
        arranged = pieces[0].index if pieces else arrange(torch.zeros(self.shape))
        fixed = None if self.fixed is None else arrange(self.fixed)
        return tidy(tuple(arranged.shape), pieces, fixed)

    def __getitem__(self, rows: Tensor | slice) -> "Source":
        pieces = [replace(piece, parts=(piece.parts[0][rows], *piece.parts[1:])) for piece in self.pieces]
        shape = (len(torch.arange(self.shape[0])[rows]), *self.shape[1:])
        return tidy(shape, pieces, None if self.fixed is None else self.fixed[rows])

    def __add__(self, other: "Source") -> "Source":
        fixed = self.fixed
        if other.fixed is not None:
            fixed = other.fixed if fixed is None else fixed + other.fixed
        return tidy(self.shape, [*self.pieces, *other.pieces], fixed)

    def __mul__(self, factor: float) -> "Source":
        pieces = tuple(replace(piece, factor=piece.factor * factor) for piece in self.pieces)
        return Source(self.shape, pieces, None if self.fixed is None else self.fixed * factor)

    def through(self, function: Callable[[Tensor], Tensor], named: Mapping[str, Value]) -> "Source":
        """Return the source of any function of this tensor, such as its reciprocal. `named` has the model's tensors."""
        names = sorted(self.names)

        def of_leaves(*tensors: Tensor) -> Tensor:
            return function(self.read(dict(zip(names, tensors, strict=True))))

        return computed(of_leaves, [named[name] for name in names])

    def compressed(self) -> "Source":
        """Return the source with the index of each piece factored, where it can be."""
        return replace(self, pieces=tuple(piece.compressed() for piece in self.pieces))


WeightMap = Mapping[str, Source]  # by the name of the reference's tensor


def computed(function: Callable[..., Tensor], leaves: Sequence[Value]) -> Source:
    """Return the source of what `function` makes of some of the model's tensors, where the trace has no such value."""
    tensor = function(*(widest(leaf.tensor) for leaf in leaves))
    if not leaves:
        return Source.constant(tensor)
    node = Node(0, function, "computed", Kind.OTHER, tuple(leaves), {}, list(leaves), (), "")
    node.outputs.append(Value(tensor, node, stored=True, learned=any(leaf.learned for leaf in leaves)))
    index = torch.arange(tensor.numel()).view(tensor.shape)
    return Source(tuple(tensor.shape), (Piece(node.output, (index,)),))


def stack_rows(sources: Sequence[Source]) -> Source:
    """Join sources along their first axis, as `torch.cat` joins tensors."""
    if len(sources) == 1:
        return sources[0]
    shape = (sum(source.shape[0] for source in sources), *sources[0].shape[1:])
    pieces, fixed, start = [], None, 0
    for source in sources:
        rows = slice(start, start + source.shape[0])
        start = rows.stop
        for piece in source.pieces:
            index = torch.full((shape[0], *piece.parts[0].shape[1:]), ABSENT)
            index[rows] = piece.parts[0]
            pieces.append(replace(piece, parts=(index, *piece.parts[1:])))
        if source.fixed is not None:
            if fixed is None:
                fixed = torch.zeros(shape, dtype=torch.float64)
            fixed[rows] = source.fixed
    return tidy(shape, pieces, fixed)


def tidy(shape: tuple[int, ...], pieces: Sequence[Piece], fixed: Tensor | None) -> Source:
    """Make a source with no empty piece and no fixed part of zeros, and with its pieces joined where they can be."""
    kept: list[Piece] = []
    for piece in pieces:
        if piece.is_empty:
            continue
        for position, other in enumerate(kept):
            both = other.joined(piece)
            if both is not None:
                kept[position] = both
                break
        else:
            kept.append(piece)
    if fixed is not None and not fixed.any():
        fixed = None
    return Source(shape, tuple(kept), fixed)


def leaves_of(value: Value) -> Iterator[Value]:
    """Yield the weights, constants and images that a value is computed from, once for each use."""
    for node in ancestors([value]):
        for operand in node.inputs:
            if operand.node is None:
                yield operand
