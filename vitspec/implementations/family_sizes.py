"""Fit a drawn size to a model with windows, stages, a mask or time, so that its typical faults can show."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from vitspec.implementations.arguments.family import PLAIN
from vitspec.implementations.arguments.held import Pair
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import INDICES, SIDES, Role
from vitspec.implementations.arguments.vocabulary import is_list
from vitspec.implementations.sizes import Size, ladder, simpler, squared

MOST_TOKENS = 400  # in the first stage, where there is a choice
_FEWEST_PATCHES, _FEWEST_KEPT = 9, 3  # of a model that masks; with fewer, a wrong order is too often the right one
_WIDEST_STAGE = 160
_ALL = 99  # stages


@dataclass(frozen=True)
class _Deal:
    """The traits of a family that one drawn size gets."""

    window: Pair
    grid: Pair  # of the second stage, if there is one. A square grid has these rows
    stages: int
    is_odd: bool  # whether the first merger gets an odd grid
    steps: int
    tubelet: int


# Traits are dealt out, since free draws would miss some. A large model gets only the first few.
_DEALS = (
    _Deal((2, 2), (4, 4), 2, False, steps=2, tubelet=3),
    _Deal((4, 4), (5, 7), 2, False, steps=4, tubelet=2),
    _Deal((3, 3), (6, 9), 2, False, steps=3, tubelet=2),
    _Deal((4, 4), (7, 5), 2, True, steps=2, tubelet=2),
    _Deal((2, 2), (6, 4), _ALL, False, steps=5, tubelet=1),
    _Deal((3, 2), (5, 6), 3, True, steps=2, tubelet=4),
    _Deal((4, 4), (8, 8), 2, False, steps=3, tubelet=3),
    _Deal((2, 2), (5, 4), 2, True, steps=4, tubelet=2),
    _Deal((3, 3), (7, 4), 3, False, steps=2, tubelet=3),
    _Deal((4, 3), (6, 9), 2, False, steps=6, tubelet=2),
    _Deal((2, 2), (4, 6), 3, False, steps=2, tubelet=1),
    _Deal((3, 3), (9, 6), 2, False, steps=3, tubelet=2),
)
CANONICAL_DEAL = 4  # which has every stage


def suited(plan: ArgumentPlan, size: Size, place: int = 0, probe: Size | None = None) -> Iterator[Size]:
    """Yield a drawn size as the model's family needs it, and then others that ask less of the model.

    `place` is that of the size in the order of drawing, and picks the family's traits. `probe` is a size that is known
    to run, if one is.
    """
    if plan.family == PLAIN:
        yield from ladder(size)
        return
    deal = _DEALS[place % len(_DEALS)]
    dealt = _dealt(plan, size, deal)
    if plan.has_windows_or_stages:
        options = list(_on_grids(plan, dealt, deal, is_probe=probe is None))
        if probe is None:  # nothing is known to run yet, so the widths may be what is refused
            options += [replace(rung, grid=options[0].grid) for rung in ladder(options[0])]
    else:
        options = [_with_enough_patches(plan, rung) for rung in ladder(dealt)]
    options = [_with_axes_apart(plan, option) for option in options]
    if probe is not None and is_guesswork(plan):
        safe = _like_probe(probe, size)
        if place == 2 and plan.names_both_sides:
            options.insert(0, _stretched(plan, safe))
        options.append(safe)
    yield from dict.fromkeys(options)


def case_count(plan: ArgumentPlan, examples: int) -> int:
    """Return how many sizes to draw. Each size of a pyramid has more blocks and tokens, so it gets fewer."""
    family = plan.family
    if family.stages == 1:
        return examples
    share = 2 if family.fewer_stages or family.stages == 2 else 3
    return max(examples // share, min(examples, 4))


def simpler_for(plan: ArgumentPlan, size: Size) -> Iterator[Size]:
    """Yield the simpler sizes that still suit the model's family."""
    for option in simpler(size):
        loses_its_grid = plan.has_windows_or_stages and option.grid != size.grid
        if plan.family == PLAIN or (_with_enough_patches(plan, option) == option and not loses_its_grid):
            yield option


def is_guesswork(plan: ArgumentPlan) -> bool:
    """Tell whether sizes may break a rule that the model need not state, such as a grid that divides into windows."""
    knows_time = plan.has({Role.FRAMES, Role.VOLUME}) and plan.has({Role.TUBELET, Role.TUBE})
    return plan.has_windows_or_stages or plan.has(INDICES | SIDES) or (plan.family.layout.has_time and not knows_time)


def must_run(plan: ArgumentPlan, size: Size, probe: Size) -> bool:
    """Tell whether a crash at this size would be the model's fault, and could not follow from a guess."""
    safe = _like_probe(probe, size)
    if plan.has_learned_geometry:
        return size == safe
    if plan.family == PLAIN:
        return True
    if is_guesswork(plan):
        return size == safe or (plan.names_both_sides and size == _stretched(plan, safe))
    rows, columns = plan.geometry(size).grid
    return rows in (1, columns) or plan.names_both_sides


def _like_probe(probe: Size, size: Size) -> Size:
    """Return the size that is known to run, with those traits of another that no family has a rule about."""
    return replace(probe, channels=size.channels, classes=size.classes, dropout=size.dropout, seed=size.seed)


def _merging(plan: ArgumentPlan, size: Size) -> int:
    """Return how many tokens along a side of the first stage become one of the last."""
    return 2 ** (plan.family.stage_count(size) - 1)


def _stretched(plan: ArgumentPlan, size: Size) -> Size:
    """Make a grid oblong, so that it still divides as often as before."""
    unit = (plan.held.window or size.window[1]) * _merging(plan, size)
    rows, columns = size.grid
    if columns % unit == 0:
        return replace(size, grid=(rows, columns + unit))
    return replace(size, grid=(rows, 2 * columns))


def _dealt(plan: ArgumentPlan, size: Size, deal: _Deal) -> Size:
    """Give a size the dealt traits, and narrow it until its last stage is small too."""
    window = deal.window[0], deal.window[0]
    for path in plan.varied_as(Role.WINDOW):
        if is_list(plan.family.examples[path]) and path not in plan.family.staged:  # it takes a pair
            window = deal.window
    size = replace(size, window=window, stages=deal.stages, steps=deal.steps, tubelet=deal.tubelet)
    growth = _merging(plan, size)
    while growth > 1 and size.width * growth > _WIDEST_STAGE and (size.heads, size.head_size) != (2, 8):
        if size.head_size > 12 or size.heads == 2:
            size = replace(size, head_size=size.head_size - 4)
        else:
            size = replace(size, heads=size.heads - 1)
    return size


def _on_grids(plan: ArgumentPlan, size: Size, deal: _Deal, is_probe: bool) -> Iterator[Size]:
    """Yield the size on ever more regular grids, from one that nothing divides to one that all windows and mergers do.

    An irregular grid shows faults of padding, but a model need not take it. With windows of 4, two stages and the
    dealt grid 7 x 5, the first stage gets 13 x 9 (odd), 14 x 10 (even), 16 x 16 (whole windows in both stages),
    8 x 16 and 8 x 8.
    """
    merging = _merging(plan, size)
    window = plan.held.window or (size.window[0] if plan.has({Role.WINDOW}) else 1)
    sides = _second_stage_sides(plan, deal)
    first_stage = _first_stage_sides(plan, sides, merging)
    unit, least = window * merging, 2 * max(window, merging)
    smallest = _multiple(least, unit)

    grids = []
    if deal.is_odd and merging > 1:
        too_short = max(2 * merging, window + 1)
        grids.append([side + 1 if side <= too_short else side - 1 for side in first_stage])
    grids.append(first_stage)
    grids.append([_multiple(side, merging) for side in first_stage])
    grids.append([_multiple(max(side, least), unit) for side in first_stage])
    grids.append([smallest, smallest if sides[0] == sides[1] else smallest + unit])
    if plan.signature.access.windows_in_pixels:  # such a tower cuts its last windows short, which is not read
        grids = grids[-1:]
    for rows, columns in grids:
        if plan.oblong and rows * columns <= MOST_TOKENS:
            yield replace(size, grid=(rows, columns))
        if rows * rows <= MOST_TOKENS:
            yield replace(size, grid=(rows, rows))

    # Mergers or strides that no argument tells of need a larger grid still.
    even = replace(size, window=(size.window[0], size.window[0]), depth=size.depth + size.depth % 2)
    for side in (smallest, 2 * smallest, 4 * smallest):
        if side**2 <= MOST_TOKENS or (side == smallest and is_probe):
            yield replace(even, grid=(side, side))


def _second_stage_sides(plan: ArgumentPlan, deal: _Deal) -> list[int]:
    """Fit the dealt grid to a window that is fixed, or shrink it for a model that has no windows to fill."""
    sides, fixed = list(deal.grid), plan.held.window
    if fixed:
        sides = [_for_window(side, deal.window[0], fixed) for side in deal.grid]
        if max(sides) ** 2 > MOST_TOKENS:  # two windows a side, the second of them mostly padding
            sides = [fixed + side // 2 for side in deal.grid]
    if not plan.has({Role.WINDOW, Role.KEY_POOLING}):
        return [side // 2 + 1 for side in sides]
    return sides


def _first_stage_sides(plan: ArgumentPlan, sides: list[int], merging: int) -> list[int]:
    """Undo the first merger, if there is one, and leave at least two tokens a side for the last stage."""
    rows, columns = (max(side * min(merging, 2), 2 * merging) for side in sides)
    if plan.held.window and rows * columns > MOST_TOKENS:
        rows, columns = (max(side, 2 * merging) for side in sides)
    if rows == columns and sides[0] != sides[1]:  # it was dealt an oblong grid
        columns += merging
    return [rows, columns]


def _for_window(side: int, dealt: int, own: int) -> int:
    """Return a side with as many windows of the model's own size as it has dealt ones, and a like remainder."""
    whole, rest = divmod(side, dealt)
    if rest >= 2:
        rest = max(own - dealt + rest, 1)
    return whole * own + rest


def _multiple(number: int, of: int) -> int:
    """Round up to a multiple."""
    return -(-number // of) * of


def _with_enough_patches(plan: ArgumentPlan, size: Size) -> Size:
    """Enlarge the grid until a mask keeps several patches, and a neck can halve the map."""
    ratio = plan.family.mask_ratio
    if not ratio and not plan.has({Role.TAPS}):
        return size
    if not plan.oblong:
        size = squared(size)
    steps = size.steps if plan.family.layout.has_time else 1
    rows, columns = size.grid
    while rows * columns <= MOST_TOKENS:
        patches = rows * columns
        kept = int(steps * patches * (1 - ratio))
        if min(rows, columns) > 2 and patches >= _FEWEST_PATCHES and kept >= _FEWEST_KEPT:
            break
        rows, columns = rows + 1, columns + 1
    return replace(size, grid=(rows, columns))


def _with_axes_apart(plan: ArgumentPlan, size: Size) -> Size:
    """Move the sizes that are free until the axes differ again, since equal lengths hide transposes."""
    taken = set()
    if plan.family.layout.has_time:
        channels = plan.channels(size)
        _, tubelet = plan.timing(size)
        while channels in (size.steps, size.steps * tubelet):
            size = replace(size, steps=size.steps + 1)
        tokens = size.steps * size.grid[0] * size.grid[1]
        taken |= {tokens, tokens + 1}
    if plan.has({Role.WINDOW}):
        taken.add(size.window[0] * size.window[1])
    for head_size, batch in product((size.head_size, size.head_size + 4), (size.batch, 2, 3, 5)):
        option = replace(size, head_size=head_size, batch=batch)
        if option.distinct and taken.isdisjoint((batch, head_size)):
            return option
    return size
