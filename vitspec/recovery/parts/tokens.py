"""From the patch tokens to the stream that enters the first block: prefix tokens and positions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Literal

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.fitting.norms import leading_norm, not_a_norm
from vitspec.recovery.fitting.selection import whole_table
from vitspec.recovery.measurements import Selection
from vitspec.recovery.part import TOKENS, Part
from vitspec.recovery.provenance import element_numbers, expand, has_table, is_additive
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.sources import Source, stack_rows
from vitspec.recovery.views import Segment, TensorView, labels_of, scrambled_at
from vitspec.reference.parts import TokenSpec
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.draws import returned_draws
from vitspec.tracing.graph import Kind, Node, Value, ancestors, between, no_product
from vitspec.tracing.replay import carries_numbers

KIND = TOKENS


def recognise(region: Region, reading: Reading) -> Part | None:
    spine, fork = region.spine, region.spine.fork_after(0)
    is_due = region.start.level == (fork.level if fork else spine.bilinear[0] - 2) and region.is_linear(True)
    if not is_due or any(part.kind == KIND for part in region.parts):
        return None
    if not (region.follows_part or region.start is region.fork or _begins_here(region)) or region.stream is None:
        return None
    patches, reader = region.stream.view, min(region.products(1), key=products.is_spatial)
    operand = products.activation(reader)
    if not region.parts:
        with reading.attempt():
            _check_last_layer(region, patches)
    # A random choice is part of it only where the model returns that choice.
    draws = returned_draws(reading.trace) if region.follows_part else []
    cuts = spine.scope.cuts(patches.values, lambda node: is_additive(node) and bool(draws or not node.output.random))
    end = [patches.values[-1], *cuts][-1]
    wider = _first_of_size(reading, patches, operand) if end.numel() < operand.numel() else None
    if wider:
        raise not_a_norm(reading, Segment(patches, patches.at(wider)), faults.NormPlace.AFTER_PATCH_PROJECTION)
    path = between(patches.values, [end])
    adds = [node for node in path if node.name == "add"]
    location = adds[-1].location if adds else _unused_table(reading) or end.location

    def read() -> tuple[TensorView, Tensor, Source, Source]:
        """Return the tokens, the places of the patches among them, the prefix and the table."""
        kept = _kept(patches, end) if end.random else torch.arange(patches.shape[0])
        tokens = _as_tokens(reading, patches[kept], end, reader)
        return tokens, kept, *_added(reading, patches, tokens, tokens.shape[0] - len(kept), location)

    def kept_positions() -> tuple[Tensor, Source]:
        _, kept, _, table = read()
        return kept, table[prefix:]

    tokens, kept, learned, table = read()
    prefix, count = learned.shape[0], patches.shape[0]
    if end.random:
        _measure_selection(reading, path, tokens.index[prefix:, 0], kept, count)
        whole = whole_table(reading, draws, count, kept_positions, location)
        table = stack_rows([table[:prefix], whole]) if prefix else whole
        reading.assign("token_embed", None, kept=Source.constant(torch.isin(torch.arange(count), kept).double()))
    joins = [node for node in path if node.output.numel() == end.numel()]
    reading.assign("token_embed", location, prefix=learned, positions=table)
    if location:
        reading.sites["positions"] = location
        reading.sites["prefix_tokens"] = (joins[0].location if joins else None) or location
    kind: Literal["learned", "fixed", "none"] = "fixed"
    if reading.is_learned(table):
        kind = "learned"
    elif reading.is_nothing(table[prefix:]):
        kind = "none"
    reading.stages["tokens"] = tokens
    spec = TokenSpec(prefix, kind, len(kept) if end.random else None)
    part = region.part(reading, "token_embed", KIND, spec, tokens, location)
    assert part.end is not None
    if end.random:
        mask = torch.isin(torch.arange(count), kept).view(region.stream.stream.grid)
        return replace(part, end=replace(part.end, has_grid=False, kept=mask, is_first_grid=False))
    # An unread stem may have joined tokens of its own.
    moves = (node.inputs for node in ancestors([region.start]) if node.kind is Kind.MOVE and node.output.varying)
    is_known = region.follows_part or all(sum(map(carries_numbers, set(inputs))) == 1 for inputs in moves)
    return replace(part, end=replace(part.end, has_prefix=is_known))


def _added(
    reading: Reading, patches: TensorView, tokens: TensorView, prefix: int, location: Location | None
) -> tuple[Source, Source]:
    """Return the prefix tokens, and the table that has a row for each of `tokens`."""
    whole = expand(tokens.values[0], tokens.index, stop=patches.values)
    for piece in whole.pieces:
        if isinstance(piece.origin, Value) and piece.origin.varying and piece.factor != 1:
            raise Unrecognised(f"patch tokens that are scaled by {piece.factor:.4g}", tokens.location)
    added = [piece for piece in whole.pieces if not (isinstance(piece.origin, Value) and piece.origin.varying)]
    twice = any(a.origin == b.origin and torch.equal(a.index, b.index) for a, b in combinations(added, 2))
    if twice or any(piece.factor != 1 and reading.is_learned(Source((), (piece,))) for piece in added):
        raise Unrecognised("a learned token or position table that enters with a factor other than 1", location)
    table = replace(whole, pieces=tuple(piece for piece in added if piece.index[prefix:].max() >= 0))
    return Source(whole.shape, tuple(piece for piece in added if piece.index[prefix:].max() < 0))[:prefix], table


def _kept(patches: TensorView, end: Value) -> Tensor:
    return (patches.at(end).index >= 0).any(1).nonzero().flatten()


def _measure_selection(reading: Reading, path: Sequence[Node], starts: Tensor, kept: Tensor, count: int) -> None:
    """Record which patches are kept. `starts` is where each lies in the model's own tensor."""
    returned = {name: value for name, value in reading.trace.outputs.items() if not value.varying and not value.stored}
    picks = [node for node in path if node.output.random]
    if not picks:
        raise Unrecognised(
            "tokens that depend on a random draw which picks no patches", path[-1].location if path else None
        )
    reading.measure(Selection(picks[0].location, kept[starts.argsort()], count, returned))


def _check_last_layer(region: Region, patches: TensorView) -> None:
    """Check that each row which the last layer of an unread stem gives stays one token."""
    layer, *others = region.products(0)
    if others or not products.is_linear(layer) or not products.is_plain(layer):
        return
    side = products.operands(layer).index(products.activation(layer))
    gives = TensorView((layer.output,), products.results(layer, side, element_numbers(layer.output)).flatten(0, 1))
    if gives.shape == patches.shape:
        label = patches.read([labels_of(region.start, gives.labels(between(gives.values, patches.values)))]) - 1
        rows = label // gives.shape[1]
        if len(label.unique()) == label.numel() and label.min() >= 0 and (rows != rows[:, :1]).any():
            location = scrambled_at(gives, region.start) or layer.location
            raise Faulty(faults.WrongPatches(location, faults.Patching.REGROUPED))


def _begins_here(region: Region) -> bool:
    """Tell whether the next step joins a learned token to the patches, or adds a table."""
    users = region.spine.scope.users.get(region.start, [])
    joins = any(value.stored and not value.varying for node in users if node.kind is Kind.MOVE for value in node.inputs)
    return joins or has_table([node for node in users if node.name == "add"])


def _first_of_size(reading: Reading, patches: TensorView, operand: Value) -> Value | None:
    """Find the end of a step that comes before the prefix tokens are joined, if there is such a step."""
    cuts = list(reading.spine.scope.cuts(patches.values, no_product))
    if not any(value.numel() == operand.numel() for value in cuts):
        return None
    own = [value for value in cuts if value.numel() == patches.index.numel()]
    return own[-1] if own and operand.numel() > patches.index.numel() else None


def _as_tokens(reading: Reading, patches: TensorView, end: Value, reader: Node) -> TensorView:
    """Group the elements of `end` into tokens as the first block reads them."""
    count, width = patches.shape
    operand = products.activation(reader)
    side = products.operands(reader).index(operand)
    own = labels_of(end, patches.labels(between(patches.values, [end]))).flatten() - 1
    arrived = torch.bincount(own[own >= 0], minlength=count * width)
    if arrived.min() != 1 or arrived.max() != 1:
        missing = int((arrived.view(count, width).amin(1) == 0).sum())
        if not missing:
            raise Unrecognised("patch tokens that are copied", end.location)
        raise Faulty(faults.LostPatches(_loses(patches, end), missing, count))
    labels = TensorView.whole(end).labels(between([end], [operand]))
    read = products.rows(reader, side, labels_of(operand, labels))[0] - 1
    read = read[read.amax(1) >= 0]  # without the padding of windows
    is_whole = len(read) and read.min() >= 0 and len(read.unique()) == read.numel() == end.numel()
    if not is_whole or (
        end.shape[-1] == width and (read.shape[1] != width or _is_regrouped_behind_a_norm(reading, end, read))
    ):
        # What a branch makes of the stream is judged with its block; the stream's own last axis gives the tokens.
        read = element_numbers(end).reshape(-1, end.shape[-1])
    label = own[read]
    is_patch = (label >= 0).any(dim=1)
    rows, columns = label[is_patch] // width, label[is_patch] % width
    if label.shape[1] != width or (rows != rows[:, :1]).any() or (columns != columns[:1]).any() or rows.min() < 0:
        first = next((node.location for node in between(patches.values, [operand]) if node.kind is Kind.MOVE), None)
        raise Faulty(faults.WrongPatches(scrambled_at(patches, operand) or first, faults.Patching.REGROUPED))
    ordered = torch.cat([read[~is_patch], read[is_patch][rows[:, 0].argsort()]])
    return TensorView((end,), ordered[:, columns[0].argsort()])


def _is_regrouped_behind_a_norm(reading: Reading, end: Value, read: Tensor) -> bool:
    """Tell whether a layer reads other rows than those of `end`, though a norm before it has taken those."""
    rows = read // end.shape[-1]
    if (rows == rows[:, :1]).all():
        return False
    own = TensorView((end,), element_numbers(end).reshape(-1, end.shape[-1]))
    inside = [
        node.output for node in reading.spine.scope.downstream([end], no_product) if node.kind is not Kind.PRODUCT
    ]
    return leading_norm(reading, own, inside) is not None


def _loses(patches: TensorView, end: Value) -> Location | None:
    path = between(patches.values, [end])
    short = (node for node in path if node.output.numel() < patches.index.numel())
    return next(short, path[-1]).location


def _unused_table(reading: Reading) -> Location | None:
    """Find a sum of the tokens and a constant whose result is thrown away."""
    live = set(reading.spine.scope.nodes)
    for node in reading.trace.nodes:
        constant = any(value.stored and not value.varying for value in node.inputs)
        if node.name == "add" and node.output.level == 1 and constant and node not in live:
            return node.location
    return None
