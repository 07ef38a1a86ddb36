"""What becomes of a model's outputs when patches are moved or replaced."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.measuring.by_part import replayed, replayed_outputs
from vitspec.measuring.case import ModelCase
from vitspec.measuring.verification import verification
from vitspec.numerics import Outputs, compare, distance, same
from vitspec.outcome import NotApplicable
from vitspec.recovery.across import equal_rows
from vitspec.recovery.measurements import Selection, Tiles
from vitspec.recovery.part import ATTENTION, READOUT, TOKENS, Part, StreamView
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import AttentionSpec, ConvSpec, GraphSpec, PatchPoolSpec, Stream, walk
from vitspec.reference.windows import PADDING, Windows
from vitspec.results import Location
from vitspec.tolerances import UNMOVED
from vitspec.tracing.replay import Edits, replay


def without_positions(model: ModelCase, order: Tensor) -> float:
    """Measure the change when patches take their rows of the table along, and rotations and biases are undone."""
    return _change(model, model.recovery.stages["tokens"], order, model.recovery.remove_positions)


def leaving_positions(model: ModelCase, order: Tensor) -> float:
    """Measure the change in the outputs when the patches move, and the positions stay where they are."""
    return _change(model, _patches(model).view, order, {})


def patch_count(model: ModelCase) -> int:
    return _patches(model).stream.patches


def without_gradient(model: ModelCase, tiles: Tiles) -> list[int]:
    """List the patches on whose pixels the gradient is zero, of those that a model which masks has kept."""
    gradient = model.study(verification).input_gradient
    sizes = torch.zeros(math.prod(tiles.grid), dtype=torch.float64)
    if gradient is not None:
        sizes = sizes.index_add(0, _patch_of_pixels(model, tiles).flatten(), gradient.flatten())
    selections = model.recovery.measured(Selection)
    kept = selections[0].kept.tolist() if selections else range(len(sizes))
    return [patch for patch in sorted(kept) if sizes[patch] == 0]


def with_another_patch(model: ModelCase, tiles: Tiles, patch: int) -> float:
    """Measure the change in the outputs when one patch comes from another image."""
    image = torch.where(_patch_of_pixels(model, tiles) == patch, model.images(1, salt=1), model.images(1))
    outputs = model.run(image, "on a batch of 1")
    return distance(outputs, _compared(model))


def within_windows(model: ModelCase, rank: Tensor) -> Iterator[tuple[Part, float]]:
    """Yield each branch, with how far a shuffle of its input within its windows is from that shuffle of its result.

    Each runs alone, without positions. `rank` orders the patches, and each takes the place of the next in its window.
    """
    for part in model.recovery.parts:
        inside = list(walk(part.spec))
        is_spatial = any(isinstance(spec, GraphSpec | ConvSpec | PatchPoolSpec) for spec in inside)
        if not (part.branches and part.start and part.end) or is_spatial:
            continue
        start, end, stream = part.start.view, part.end.view, part.start.stream
        windows = {spec.windows for spec in inside if isinstance(spec, AttentionSpec)} or {None}
        if len(windows) > 1 or part.reading.taps or start.shape != end.shape or start.shape[0] != stream.tokens:
            continue
        order = torch.arange(stream.tokens)
        for members in _groups(windows.pop(), stream):
            cycle = members[rank[members % len(rank)].argsort(stable=True)]
            order[cycle] = cycle.roll(1)
        yield part, _equivariance_error(start, end, order, model.recovery.remove_positions)


def _equivariance_error(start: TensorView, end: TensorView, order: Tensor, edits: Edits) -> float:
    def branch(x: Tensor) -> Tensor:
        return end.read(replay(end.values, start.fill(x), edits))

    return compare(lambda x: branch(x[order]), lambda x: branch(x)[order], start.read())


def _groups(windows: Windows | None, stream: Stream) -> list[Tensor]:
    """List the groups of patches that attend to each other."""
    if windows is None:
        return [torch.arange(stream.prefix, stream.tokens)]
    slots = windows.slots(stream.grid)
    seen = windows.allowed(stream.grid) & (slots != PADDING)[:, None]
    groups = []
    for tokens, rows in zip(slots, seen, strict=True):
        groups += [tokens[row] for row in rows.unique(dim=0) if row.any()]
    return groups


def _patch_of_pixels(model: ModelCase, tiles: Tiles) -> Tensor:
    """Return the number of the patch that each pixel lies in, laid out like one image."""
    image, patch = model.recovery.parts[0].start, torch.zeros(tiles.image, dtype=torch.long)
    assert image is not None
    places = torch.meshgrid(*map(torch.arange, tiles.image), indexing="ij")
    for place, side, count in zip(places, tiles.image, tiles.grid, strict=True):
        patch = patch * count + place * count // side
    return image.view.fill(patch.expand(image.view.shape))[model.trace.image][0]


def _patches(model: ModelCase) -> StreamView:
    """Return the patches that are kept, as they are just before the prefix and the positions join them."""
    start = [part.start for part in model.recovery.parts if part.kind == TOKENS and part.start][0]
    selections = model.recovery.measured(Selection)
    if not selections:
        return start
    kept = selections[0].kept.sort().values
    return StreamView(start.view[kept], Stream(0, (1, len(kept)), start.stream.width))


def _compared(model: ModelCase) -> Outputs:
    """Return the traced outputs that depend on the image, but for hidden states and attention maps."""
    bound, outputs = model.recovery.outputs, {}
    for name, value in model.trace.outputs.items():
        if value.varying and value.is_floating_point() and (name not in bound or bound[name].is_readout):
            outputs[name] = value.tensor
    return outputs


def _change(model: ModelCase, view: TensorView, order: Tensor, edits: Edits) -> float:
    """Put the patches of `view` in this order, replay the rest of the model, and measure the change in its outputs.

    Outputs that have a row for each token are put in the same order before they are compared.
    """

    def shuffled(tokens: Tensor) -> Tensor:
        prefix = len(tokens) - len(order)
        return tokens[torch.cat([torch.arange(prefix), order + prefix])]

    x, before = view.read(), _compared(model)
    after = replayed_outputs(model.trace, before, view.fill(shuffled(x)), edits)
    if edits:
        before = replayed_outputs(model.trace, before, view.fill(x), edits)
    for part in model.recovery.parts:
        if part.kind != READOUT or part.end is None:
            continue
        stream = part.end.stream
        is_dense = any(isinstance(spec, GraphSpec) for spec in walk(part.spec))
        if stream.patches == len(order) and not is_dense:
            for name, binding in part.reading.outputs.items():
                tokens = before[name].new_zeros(stream.tokens, stream.width).put(binding.index, before[name])
                before[name] = shuffled(tokens).take(binding.index)
    return distance(after, before)


@dataclass(frozen=True)
class Placeless:
    """Tokens that a model cannot tell apart by their place."""

    tokens: int  # that have one position, and whose order changes no output
    of: int  # all that enter the block
    location: Location | None  # where they enter it


@torch.no_grad()
def placeless_tokens(model: ModelCase) -> Placeless | None:
    """Find tokens that get no position before the first block that was read, and none after.

    On an image of one colour, only a position or a padded edge can make one token differ from another. Those that
    are then equal are shuffled on an ordinary image. If no output changes either, nothing later tells them apart.
    """
    attentions = [part for part in model.recovery.parts if part.kind == ATTENTION and part.start]
    if not attentions:
        model.recovery.require_whole()
        raise NotApplicable("There is no attention.")
    first = attentions[0]
    assert first.start is not None
    view, image = first.start.view, model.images(1)
    colour = image.flatten(2)[..., 0].view(1, -1, *[1] * (image.ndim - 2))
    on_one_colour = replayed(model, [view], model.weights, colour.expand_as(image).contiguous())[view]
    tokens = view.read()
    # Registers may be equal too, but do not depend on the image.
    patches = torch.nonzero((tokens != on_one_colour).any(dim=1))[:, 0]
    if len(patches) < 2 or not on_one_colour.isfinite().all():
        return None
    twins = patches[equal_rows(on_one_colour[patches])]
    if not len(twins):
        return None
    alike = twins[twins[:, 0] == twins[0, 0]].unique()
    main = first.reading.spine.main
    (shuffled,) = replay([main], view.fill(tokens.index_copy(0, alike, tokens[alike.roll(1)])))
    # Sorted, since a backbone returns its tokens in their new order.
    if not same(shuffled.flatten().sort().values, main.tensor.flatten().sort().values, UNMOVED):
        return None
    return Placeless(len(alike), len(tokens), view.location)
