"""What becomes of a model's outputs when patches are moved or replaced."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.measuring.by_part import replayed
from vitspec.measuring.case import ModelCase
from vitspec.measuring.verification import verification
from vitspec.numerics import relative_error, same
from vitspec.outcome import NotApplicable
from vitspec.recovery.across import equal_rows
from vitspec.recovery.measurements import Selection, Tiles
from vitspec.recovery.part import ATTENTION, READOUT, TOKENS, Part, StreamView
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import AttentionSpec, ConvSpec, GraphSpec, Stream, walk
from vitspec.reference.windows import PADDING, Windows
from vitspec.results import Location
from vitspec.tolerances import UNMOVED
from vitspec.tracing.replay import Edits, replay


def without_positions(model: ModelCase, order: Tensor) -> float:
    """The change when the patches take their rows of the table along, and rotations and relative biases are undone."""
    return _change(model, model.recovery.stages["tokens"], order, model.recovery.remove_positions)


def leaving_positions(model: ModelCase, order: Tensor) -> float:
    """The change when the patches move, and the positions stay where they are."""
    return _change(model, _patches(model).view, order, {})


def patch_count(model: ModelCase) -> int:
    return _patches(model).stream.patches


def without_gradient(model: ModelCase, tiles: Tiles) -> list[int]:
    """The patches on whose pixels the gradient is zero, of those that a model which masks has kept."""
    gradient, patch = model.study(verification).input_gradient, _patch_of_pixels(model, tiles)
    sizes = torch.zeros(math.prod(tiles.grid), dtype=torch.float64)
    sizes = sizes if gradient is None else sizes.index_add(0, patch.flatten(), gradient.flatten())
    kept = next((one.kept.tolist() for one in model.recovery.measured(Selection)), range(len(sizes)))
    return [number for number in sorted(kept) if sizes[number] == 0]


def with_another_patch(model: ModelCase, tiles: Tiles, patch: int) -> float:
    """The change when one patch comes from another image."""
    image = torch.where(_patch_of_pixels(model, tiles) == patch, model.images(1, salt=1), model.images(1))
    outputs = model.run(image, "on a batch of 1")
    return max(relative_error(outputs[name], model.trace.outputs[name].tensor) for name in _compared(model))


def within_windows(model: ModelCase, rank: Tensor) -> Iterator[tuple[Part, float]]:
    """For each branch alone, without positions: how far a shuffle within its windows is from shuffling its result.

    `rank` orders the patches, and each takes the place of the next in its window.
    """
    for part in model.recovery.parts:
        inside = list(walk(part.spec))
        if not (part.branches and part.start and part.end) or any(
            isinstance(one, GraphSpec | ConvSpec) for one in inside
        ):
            continue
        start, end, stream = part.start.view, part.end.view, part.start.stream
        windows = {one.windows for one in inside if isinstance(one, AttentionSpec)} or {None}
        if len(windows) > 1 or part.reading.taps or start.shape != end.shape or start.shape[0] != stream.tokens:
            continue
        order = torch.arange(stream.tokens)
        for members in _groups(windows.pop(), stream):
            cycle = members[rank[members % len(rank)].argsort(stable=True)]
            order[cycle] = cycle.roll(1)
        x, edits = start.read(), model.recovery.remove_positions
        plain, shuffled = (end.read(replay(end.values, start.fill(one), edits)) for one in (x, x[order]))
        yield part, relative_error(shuffled, plain[order])


def _groups(windows: Windows | None, stream: Stream) -> list[Tensor]:
    """The patches that attend to each other."""
    if windows is None:
        return [torch.arange(stream.prefix, stream.tokens)]
    slots = windows.slots(stream.grid)
    seen = windows.allowed(stream.grid) & (slots != PADDING)[:, None]
    return [tokens[row] for tokens, rows in zip(slots, seen, strict=True) for row in rows.unique(dim=0) if row.any()]


def _patch_of_pixels(model: ModelCase, tiles: Tiles) -> Tensor:
    """Laid out like one image."""
    image, patch = model.recovery.parts[0].start, torch.zeros(tiles.image, dtype=torch.long)
    assert image is not None
    places = torch.meshgrid(*map(torch.arange, tiles.image), indexing="ij")
    for place, side, count in zip(places, tiles.image, tiles.grid, strict=True):
        patch = patch * count + place * count // side
    return image.view.fill(patch.expand(image.view.shape))[model.trace.image][0]


def _patches(model: ModelCase) -> StreamView:
    """The patches that are kept, as they are just before the prefix and the positions join them."""
    start = next(part.start for part in model.recovery.parts if part.kind == TOKENS and part.start)
    for kept in (one.kept.sort().values for one in model.recovery.measured(Selection)):
        return StreamView(start.view[kept], Stream(0, (1, len(kept)), start.stream.width))
    return start


def _compared(model: ModelCase) -> list[str]:
    """The outputs, but for hidden states and attention maps."""
    bound, outputs = model.recovery.outputs, model.trace.outputs.items()
    floats = (name for name, value in outputs if value.varying and value.is_floating_point())
    return [name for name in floats if name not in bound or bound[name].is_readout]


def _change(model: ModelCase, view: TensorView, order: Tensor, edits: Edits) -> float:
    """Outputs that have a row for each token are put in the same order before they are compared."""

    def rows(count: int) -> Tensor:
        prefix = count - len(order)
        return torch.cat([torch.arange(prefix), order + prefix])

    names = _compared(model)
    values, x = [model.trace.outputs[name] for name in names], view.read()
    after = dict(zip(names, replay(values, view.fill(x[rows(len(x))]), edits), strict=True))
    before = dict(
        zip(names, replay(values, view.fill(x), edits) if edits else [one.tensor for one in values], strict=True)
    )
    for part in (part for part in model.recovery.parts if part.kind == READOUT):
        stream, is_dense = (
            part.end.stream if part.end else None,
            any(isinstance(one, GraphSpec) for one in walk(part.spec)),
        )
        for name, binding in part.reading.outputs.items():
            if stream and stream.patches == len(order) and not is_dense:
                laid = before[name].new_zeros(stream.tokens, stream.width).put(binding.index, before[name])
                before[name] = laid[rows(stream.tokens)].take(binding.index)
    return max(relative_error(after[name], before[name]) for name in names)


@dataclass(frozen=True)
class Placeless:
    tokens: int  # that have one position, and whose order changes no output
    of: int  # all that enter the block
    location: Location | None  # where they enter it


@torch.no_grad()
def placeless_tokens(model: ModelCase) -> Placeless | None:
    """Find tokens that get no position before the first block that was read, and none after.

    On an image of one colour, only a position or a padded edge can make one token differ from another. Those that
    are then equal are shuffled on an ordinary image. If no output changes either, nothing later tells them apart.
    """
    first = next((part for part in model.recovery.parts if part.kind == ATTENTION and part.start), None)
    if first is None or first.start is None:
        model.recovery.require_whole()
        raise NotApplicable("There is no attention.")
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
