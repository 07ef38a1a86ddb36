"""From the patch tokens to the stream that enters the first block: prefix tokens and positions."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from vitspec.recovery.norms import not_a_norm
from vitspec.recovery.provenance import element_numbers, expand, linear_terms
from vitspec.recovery.reading import Outside, Reading, Unrecognised, Violation
from vitspec.recovery.sources import Source
from vitspec.recovery.views import NEARLY, Segment, TensorView, labels_of, scrambled_at
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, between, no_product


@dataclass(frozen=True, eq=False)
class Embedding:
    tokens: TensorView  # [prefix + patches, width]
    prefix: int
    positions: Literal["learned", "fixed", "none"]
    table: Source  # [tokens, width]
    location: Location | None  # where positions are added, or would be


def is_additive(node: Node) -> bool:
    return node.kind is Kind.MOVE or bool(linear_terms(node))


def read_embedding(reading: Reading, patches: TensorView) -> Embedding:
    reader = reading.levels[2][0]
    operand = products.activation(reader)
    end = next(reversed(list(reading.scope.cuts(patches.values, is_additive))), patches.values[-1])
    if end.tensor.numel() < operand.tensor.numel() and (wider := _first_of_size(reading, patches, operand)):
        raise not_a_norm(Segment(patches, patches.at(wider)), "after the patch projection", "shape.patches")
    tokens = _token_sheet(patches, end, reader)
    prefix = tokens.shape[0] - patches.shape[0]
    whole = expand(end, tokens.index, stop=patches.values)
    for piece in whole.pieces:
        if isinstance(piece.origin, Value) and piece.origin.varying and piece.factor != 1:
            raise Outside(f"patch tokens that are scaled by {piece.factor:.4g}", end.location)
    added = [piece for piece in whole.pieces if not (isinstance(piece.origin, Value) and piece.origin.varying)]
    path = between(patches.values, [end])
    adds = [node for node in path if node.name == "add"]
    location = adds[-1].location if adds else _unused_table(reading, tokens) or end.location
    twice = any(a.origin == b.origin and torch.equal(a.index, b.index) for i, a in enumerate(added) for b in added[:i])
    if twice or any(piece.factor != 1 and reading.is_learned(Source((), (piece,))) for piece in added):
        raise Unrecognised("a learned token or position table that enters with a factor other than 1", location)

    table = replace(whole, pieces=tuple(piece for piece in added if piece.index[prefix:].max() >= 0))
    learned = Source(whole.shape, tuple(piece for piece in added if piece.index[prefix:].max() < 0))
    joins = [node for node in path if node.output.tensor.numel() == end.tensor.numel()]
    reading.assign("token_embed", location, prefix=learned[:prefix], positions=table)
    if location:
        reading.sites["positions"] = location
        reading.sites["prefix_tokens"] = (joins[0].location if joins else None) or location
    kind = "learned" if reading.is_learned(table) else "none" if reading.is_nothing(table[prefix:]) else "fixed"
    return Embedding(tokens, prefix, kind, table, location)  # type: ignore[arg-type]


def check_positions(
    reading: Reading, embedding: Embedding, columns: int, rotations: list[Tensor], biased: bool
) -> None:
    """No two patches may look alike to the table and the `rotations` [tokens, pairs] together."""
    signature = torch.cat([embedding.table.read(reading.weights), *rotations], dim=1)[embedding.prefix :]
    if biased or len(signature) < 2:
        return  # a relative bias tells patches apart by their neighbours; the swaps of the clause judge it
    distances = torch.cdist(signature, signature, compute_mode="donot_use_mm_for_euclid_dist")
    twins = (distances <= NEARLY * signature.abs().max()).triu(1).nonzero()
    if not len(twins):
        return
    location = reading.sites["rotary"] if rotations else embedding.location
    if not signature.any():
        zeros = bool(embedding.table.pieces)
        seen = "The position table is frozen at zero" if zeros else "No positions are added to the tokens"
        hint = "Make it trainable, or fill it" if zeros else "Add the table and keep the result: x = x + positions"
    elif len(twins) == len(signature) * (len(signature) - 1) // 2:
        seen, hint = "Every patch gets the same position", "Give the table one row for each token, and add them all"
    else:
        first, second = (divmod(patch, columns) for patch in twins[0].tolist())
        seen, hint = f"The patches at {first} and {second} get the same position", "Check how the table is indexed"
    reading.find("permutation.sensitive", f"{seen}, so the model cannot see where a patch lies.", f"{hint}.", location)


def _first_of_size(reading: Reading, patches: TensorView, operand: Value) -> Value | None:
    """The end of a step that comes before the prefix tokens are joined, if there is such a step."""
    cuts = list(reading.scope.cuts(patches.values, no_product))
    if not any(value.tensor.numel() == operand.tensor.numel() for value in cuts):
        return None
    own = [value for value in cuts if value.tensor.numel() == patches.index.numel()]
    return own[-1] if own and operand.tensor.numel() > patches.index.numel() else None


def _token_sheet(patches: TensorView, end: Value, reader: Node) -> TensorView:
    """Group the elements of `end` into tokens as the first block reads them."""
    count, width = patches.shape
    operand = products.activation(reader)
    side = products.operands(reader).index(operand)
    own = labels_of(end, patches.labels(between(patches.values, [end]))).flatten() - 1
    if end.random:
        raise Outside("tokens that are dropped or shuffled at random", end.location)
    arrived = torch.bincount(own[own >= 0], minlength=count * width)
    if arrived.min() != 1 or arrived.max() != 1:
        missing = int((arrived.view(count, width).amin(1) == 0).sum())
        if not missing:
            raise Outside("patch tokens that are copied", end.location)
        seen = f"{missing} of the {count} patch tokens never reach the first block."
        raise Violation("permutation.reach", seen, "Join prefix tokens to all of the patches.", _loses(patches, end))
    read = (
        products.rows(reader, side, labels_of(operand, TensorView.whole(end).labels(between([end], [operand]))))[0] - 1
    )
    if read.min() < 0 or read.numel() != end.tensor.numel() or len(read.unique()) != read.numel():
        # A reader of part of the stream is judged with its block; the stream's own last axis gives the tokens.
        read = element_numbers(end).reshape(-1, end.tensor.shape[-1])
    label = own[read]
    is_patch = (label >= 0).any(dim=1)
    rows, columns = label[is_patch] // width, label[is_patch] % width
    if label.shape[1] != width or (rows != rows[:, :1]).any() or (columns != columns[:1]).any() or rows.min() < 0:
        seen = "The patch features are regrouped, so that a token holds pieces of several patches."
        hint = "A feature map [B, D, h, w] needs a transposition, not a reshape: x.flatten(2).transpose(1, 2)."
        raise Violation("shape.patches", seen, hint, scrambled_at(patches, operand) or reader.location)
    ordered = torch.cat([read[~is_patch], read[is_patch][rows[:, 0].argsort()]])
    return TensorView((end,), ordered[:, columns[0].argsort()])


def _loses(patches: TensorView, end: Value) -> Location | None:
    path = between(patches.values, [end])
    short = (node for node in path if node.output.tensor.numel() < patches.index.numel())
    return next(short, path[-1]).location


def _unused_table(reading: Reading, tokens: TensorView) -> Location | None:
    """A sum of the tokens and a constant whose result is thrown away."""
    live = set(reading.scope.nodes)
    for node in reading.trace.nodes:
        constant = any(value.stored and not value.varying for value in node.inputs)
        if node.name == "add" and node.output.level == 1 and constant and node not in live:
            return node.location
    return None
