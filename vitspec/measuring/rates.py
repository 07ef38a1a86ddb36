"""The masks that each rate among the arguments brings about: where they lie, and how often they drop."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from vitspec.implementations.arguments.options import Option, Sets
from vitspec.measuring.builds import Builds, Changes
from vitspec.measuring.case import ModelCase
from vitspec.measuring.idle_draws import steering_draws
from vitspec.measuring.train_mode import masks_on_logits, masks_on_stream
from vitspec.outcome import Crash
from vitspec.recovery.outputs import main_output
from vitspec.recovery.spine import Spine
from vitspec.results import Location
from vitspec.tracing.graph import Node, Scope, reads
from vitspec.tracing.masks import Mask, random_draws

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
    """The masks of one build in train mode."""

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
        found: list[set[float]] = [set() for _ in range(self.blocks)]
        for mask in self.masks:
            if mask.block is not None:
                found[mask.block].update(mask.rates)
        return [tuple(sorted(rates or {0.0})) for rates in found]

    @property
    def rises(self) -> bool:
        """Whether the rate grows from block to block, up to RATE or to one step below it."""
        rates = [possible[0] for possible in self.by_block]
        grows = all(before < after for before, after in pairwise(rates))
        return len(rates) > 1 and grows and RATE * (1 - 1 / len(rates)) - ROUNDING <= rates[-1] <= RATE + ROUNDING


def drops_by_rate(builds: Builds) -> Mapping[Option, Drops]:
    """Set each rate in turn to RATE, and the others to 0. One that is refused, or fixed at 0, is left out."""
    found = {}
    for option in _options(builds, Sets.DROPOUT, Sets.DROP_PATH):
        if option.value or not option.is_fixed:
            drops = drops_of(option, builds)
            if drops:
                found[option] = drops
    return found


def _options(builds: Builds, *kinds: Sets) -> list[Option]:
    return [option for option in builds.options if option.sets in kinds]


def drops_of(option: Option, builds: Builds, beside: Changes | None = None) -> Drops | None:
    """Return the masks that are there with this rate and not without, or None if either build crashes."""
    rates = _options(builds, Sets.DROPOUT, Sets.DROP_PATH, Sets.PATCH_DROPOUT)
    all_off = {rate.path: 0.0 for rate in rates} | dict(beside or {})
    try:
        without = builds.changed(all_off, depth=DEPTH).study(_drops)
        with_it = builds.changed(all_off | {option.path: RATE}, depth=DEPTH).study(_drops)
    except Crash:
        return None
    fresh = tuple(drop for drop in with_it.masks if drop not in without.masks)
    return replace(with_it, masks=fresh)


def with_all_rates(builds: Builds) -> ModelCase:
    """Build the model with every rate at RATE. Return it as it stands if it has no rates, or refuses them."""
    rates = _options(builds, Sets.DROPOUT, Sets.DROP_PATH)
    with suppress(Crash):
        return builds.changed({rate.path: RATE for rate in rates if not rate.is_fixed})
    return builds.model


def is_switched_off(option: Option, builds: Builds) -> bool:
    """Tell whether the rate acts beside a flag that speaks of dropout or adds layers, as a kernel's flag does not."""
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
    drops = Drops(
        masks=tuple(_drop(of_a_draw, masks, spine, len(images)) for of_a_draw in by_draw.values()),
        blocks=len(spine.attentions),
        has_other_randomness=bool(others or steering_draws(model, trace)),
        case=model.built.call,
        on_stream=tuple(masks_on_stream(masks, spine)),
        on_logits=tuple(masks_on_logits(masks, spine)),
    )
    trace.discard()
    return drops


def _drop(masks: list[Mask], all_masks: list[Mask], spine: Spine, batch: int) -> Drop:
    """Place the `masks` of one draw in a block and at a site, by their level: how many products lie before them."""
    applied, last = masks[0].applied, spine.last_sum
    level = applied.output.level
    possible: set[float] = set()
    for mask in masks:
        possible.update(round(rate, 9) for rate in mask.rates())
    rates = tuple(sorted(possible))
    by_sample = masks[0].drawn.output.numel() <= batch
    begun = [mixed for mixed in spine.attentions if spine.scores_of(mixed) - 1 <= level]
    if not begun or (last is not None and applied.order > last.order and not by_sample):
        return Drop(rates, None, "outside", by_sample, applied.location)

    scores, mixed = spine.scores_of(begun[-1]), begun[-1]
    site: Site = "MLP"  # a parallel one lies before the scores
    if scores <= level < mixed:
        site = WEIGHTS
    elif scores <= level <= mixed + 1:
        site = "attention"
    beside = [mask.applied.output for mask in all_masks if mask not in masks and mask.applied.output.level == level]
    is_doubled = site == WEIGHTS and bool(beside) and reads(applied.output, beside)
    return Drop(rates, len(begun) - 1, site, by_sample, applied.location, is_doubled)
