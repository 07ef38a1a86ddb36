"""Whether a model with parts that were not read can see where a token lies."""

from dataclasses import dataclass

import torch

from vitspec.measuring.by_part import replayed
from vitspec.measuring.case import ModelCase
from vitspec.outcome import NotApplicable
from vitspec.recovery.across import equal_rows
from vitspec.recovery.part import ATTENTION
from vitspec.recovery.views import UNMOVED, same
from vitspec.results import Location
from vitspec.tracing.replay import replay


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
