"""The masks that each rate among the arguments brings about: where they lie, and how often they drop."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from vitspec.implementations.arguments.options import Option, Sets
from vitspec.measuring.builds import Builds, Changes
from vitspec.measuring.case import ModelCase
from vitspec.measuring.train_mode import masks_on_logits, masks_on_stream
from vitspec.outcome import Crash
from vitspec.recovery.outputs import main_output
from vitspec.recovery.spine import Spine
from vitspec.results import Location
from vitspec.tracing.graph import Node, Scope, reads
from vitspec.tracing.masks import Mask, random_draws, steering

RATE = 0.23  # far from its own complement, and from any default
ROUNDING = 0.01  # a mask that is drawn from whole numbers has its rate in steps
DEPTH = 3  # the fewest blocks that tell a rising rate from one in the last block alone

Site = Literal["attention weights", "attention", "MLP", "outside"]
WEIGHTS: Site = "attention weights"


@dataclass(frozen=True)
class Drop:
    """One random draw that masks something."""

    rates: tuple[float, ...]  # how often it drops; two numbers if the operators leave open which outcome is the drop
    block: int | None
    site: Site
    by_sample: bool
    location: Location | None
    is_doubled: bool = False  # it masks attention weights that another has masked already


@dataclass(frozen=True)
class Drops:
    masks: tuple[Drop, ...]
    blocks: int
    has_other_randomness: bool  # which may be the rate's doing, and has no rate to measure
    case: str
    on_stream: tuple[Location | None, ...]
    on_logits: tuple[Location | None, ...]

    @property
    def sites(self) -> set[Site]:
        return {mask.site for mask in self.masks}

    @property
    def by_block(self) -> list[tuple[float, ...]]:
        """For each block, the rates that its masks may have; 0 if it has none."""
        found = (
            {rate for mask in self.masks if mask.block == block for rate in mask.rates} for block in range(self.blocks)
        )
        return [tuple(sorted(rates)) or (0.0,) for rates in found]

    @property
    def rises(self) -> bool:
        """Whether the rate grows from block to block, up to RATE or to one step below it."""
        rates = [some[0] for some in self.by_block]
        grows = all(before < after for before, after in zip(rates, rates[1:], strict=False))
        return len(rates) > 1 and grows and RATE * (1 - 1 / len(rates)) - ROUNDING <= rates[-1] <= RATE + ROUNDING


def drops_by_rate(builds: Builds) -> Mapping[Option, Drops]:
    """Each rate in turn is RATE, and the others are 0. One that is refused, or fixed at 0, is left out."""
    rates = (one for one in builds.options if one.sets in (Sets.DROPOUT, Sets.DROP_PATH))
    found = ((one, drops_of(one, builds)) for one in rates if one.value or not one.is_fixed)
    return {option: drops for option, drops in found if drops}


def drops_of(option: Option, builds: Builds, beside: Changes | None = None) -> Drops | None:
    """The masks that are there with this rate, and not without."""
    rates = (one for one in builds.options if one.sets in (Sets.DROPOUT, Sets.DROP_PATH, Sets.PATCH_DROPOUT))
    none = {one.path: 0.0 for one in rates} | dict(beside or {})
    try:
        without, with_it = (
            builds.changed(changes, depth=DEPTH).study(_drops) for changes in (none, none | {option.path: RATE})
        )
    except Crash:
        return None
    fresh = tuple(drop for drop in with_it.masks if drop not in without.masks)
    return replace(with_it, masks=fresh)


def with_all_rates(builds: Builds) -> ModelCase:
    """The model as it stands, if it has no rates or refuses them."""
    rates = (one for one in builds.options if one.sets in (Sets.DROPOUT, Sets.DROP_PATH) and not one.is_fixed)
    with suppress(Crash):
        return builds.changed({one.path: RATE for one in rates})
    return builds.model


def is_switched_off(option: Option, builds: Builds) -> bool:
    """Whether the rate acts beside a flag that speaks of dropout, or that adds layers. A kernel's flag does neither."""
    for path, value in builds.switches:
        with suppress(Crash):
            adds = builds.changed({path: value}).contents.tensors.keys() - builds.model.contents.tensors.keys()
            if adds or re.search("drop|stochastic", path[-1].lower()):
                drops = drops_of(option, builds, {path: value})
                if drops and drops.masks:
                    return True
    return False


def _drops(model: ModelCase) -> Drops:
    images = model.images(model.batch)
    trace = model.record(model.in_training(images, "in train mode"))
    scope, main = Scope(list(trace.outputs.values())), main_output(trace)
    masks, others = random_draws(scope)
    spine = Spine(trace, trace.outputs[main] if main else trace.image)
    by_draw: dict[Node, list[Mask]] = {}
    for mask in masks:
        by_draw.setdefault(mask.drawn, []).append(mask)
    found = tuple(_drop(some, masks, spine, len(images)) for some in by_draw.values())
    places = tuple(masks_on_stream(masks, spine)), tuple(masks_on_logits(masks, spine))
    has_others = bool(others or steering(trace))
    trace.discard()
    return Drops(found, len(spine.attentions), has_others, model.built.call, *places)


def _drop(masks: list[Mask], others: list[Mask], spine: Spine, batch: int) -> Drop:
    applied, last = masks[0].applied, spine.last_sum
    level, rates = applied.output.level, tuple(sorted({round(rate, 9) for mask in masks for rate in mask.rates()}))
    begun = [mixed for mixed in spine.attentions if spine.scores_of(mixed) - 1 <= level]
    by_sample = masks[0].drawn.output.numel() <= batch
    if not begun or (last is not None and applied.order > last.order and not by_sample):
        return Drop(rates, None, "outside", by_sample, applied.location)
    is_attention = spine.scores_of(begun[-1]) <= level <= begun[-1] + 1  # a parallel MLP lies before the scores
    site: Site = "MLP" if not is_attention else WEIGHTS if level < begun[-1] else "attention"
    earlier = [one.applied.output for one in others if one not in masks and one.applied.output.level == level]
    is_doubled = site == WEIGHTS and bool(earlier) and reads(applied.output, earlier)
    return Drop(rates, len(begun) - 1, site, by_sample, applied.location, is_doubled)
