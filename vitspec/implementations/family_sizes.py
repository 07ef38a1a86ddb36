"""Fit a drawn size to a model with windows, stages, a mask or time, so that its typical faults can show."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, product

from vitspec.implementations.arguments.family import PLAIN
from vitspec.implementations.arguments.held import Pair
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.roles import INDICES, SIDES, Role
from vitspec.implementations.sizes import FamilySize, Size, extended, ladder, simpler, squared

MOST_TOKENS = 400  # in the first stage, where there is a choice
_FEWEST_PATCHES, _FEWEST_KEPT = 9, 3  # of a model that masks; with fewer, a wrong order is too often the right one
_WIDEST_STAGE = 160
_ALL = 99  # stages


@dataclass(frozen=True)
class _Deal:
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


def suited(plan: Plan, size: Size, place: int = 0, probe: Size | None = None) -> Iterator[Size]:
    """Like `ladder`: the size for that place in the order of drawing, then others that ask less of the model."""
    if plan.family == PLAIN:
        yield from ladder(size)
        return
    dealt = _dealt(plan, size, deal := _DEALS[place % len(_DEALS)])
    options: list[Size] = list(_on_grids(plan, dealt, deal, probe is None)) if plan.has_windows_or_stages else []
    if not plan.has_windows_or_stages:
        options = [_roomy(plan, one) for one in ladder(dealt)]
    elif probe is None:  # nothing is known to run yet, so the widths may be what is refused
        options += [replace(one, grid=options[0].grid) for one in ladder(options[0])]
    options = [_apart(plan, one) for one in options]
    if probe is not None and is_guesswork(plan):
        like = _like(probe, size)
        if place == 2 and plan.names_both_sides:
            options.insert(0, _stretched(plan, like))
        options.append(like)
    yield from dict.fromkeys(options)


def case_count(plan: Plan, examples: int) -> int:
    """Each size of a pyramid has more blocks and tokens, so it gets fewer."""
    family = plan.family
    share = 1 if family.stages == 1 else 2 if family.fewer_stages or family.stages == 2 else 3
    return max(examples // share, min(examples, 4))


def simpler_for(plan: Plan, size: Size) -> Iterator[Size]:
    keeps_grid = plan.has_windows_or_stages
    for one in simpler(size):
        if plan.family == PLAIN or (_roomy(plan, one) == one and not (keeps_grid and one.grid != size.grid)):
            yield one


def is_guesswork(plan: Plan) -> bool:
    """Whether sizes may break a rule that the model need not state, such as a grid that divides into windows."""
    knows_time = plan.has({Role.FRAMES, Role.VOLUME}) and plan.has({Role.TUBELET, Role.TUBE})
    return plan.has_windows_or_stages or plan.has(INDICES | SIDES) or (plan.family.layout.has_time and not knows_time)


def must_run(plan: Plan, size: Size, probe: Size) -> bool:
    """Whether a crash at this size would be the model's fault, and could not follow from a guess about its family."""
    if plan.has_learned_geometry:
        return size == _like(probe, size)
    if plan.family == PLAIN:
        return True
    if is_guesswork(plan):
        like = _like(probe, size)
        return size == like or (plan.names_both_sides and size == _stretched(plan, like))
    rows, columns = plan.geometry(size)[2]
    return rows in (1, columns) or plan.names_both_sides


def _like(probe: Size, size: Size) -> Size:
    """The size that is known to run, with those traits of another that no family has a rule about."""
    return replace(probe, channels=size.channels, classes=size.classes, dropout=size.dropout, seed=size.seed)


def _stretched(plan: Plan, size: Size) -> Size:
    """An oblong grid that divides as often as the given one."""
    unit = (plan.held.window or extended(size).window[1]) * 2 ** (plan.family.stage_count(extended(size)) - 1)
    rows, columns = size.grid
    return replace(size, grid=(rows, columns + (unit if columns % unit == 0 else columns)))


def _dealt(plan: Plan, size: Size, deal: _Deal) -> FamilySize:
    has_pair = any(
        role is Role.WINDOW and isinstance(plan.family.examples[path], tuple | list) and path not in plan.family.staged
        for path, role in plan.varied.items()
    )
    window = deal.window if has_pair else (deal.window[0], deal.window[0])
    dealt = replace(extended(size), window=window, stages=deal.stages, steps=deal.steps, tubelet=deal.tubelet)
    growth = 2 ** (plan.family.stage_count(dealt) - 1)
    while growth > 1 and dealt.width * growth > _WIDEST_STAGE and (dealt.heads, dealt.head_size) != (2, 8):
        narrower = dealt.head_size > 12 or dealt.heads == 2
        dealt = replace(dealt, head_size=dealt.head_size - 4) if narrower else replace(dealt, heads=dealt.heads - 1)
    return dealt


def _on_grids(plan: Plan, size: FamilySize, deal: _Deal, is_probe: bool) -> Iterator[FamilySize]:
    """From a grid that nothing divides to one that every window and merger does."""
    merged = 2 ** (plan.family.stage_count(size) - 1)
    own = plan.held.window
    window = own or (size.window[0] if plan.has({Role.WINDOW}) else 1)
    sides = [_for_window(side, deal.window[0], own) if own else side for side in deal.grid]
    if own and max(sides) ** 2 > MOST_TOKENS:  # two windows a side, the second of them mostly padding
        sides = [own + side // 2 for side in deal.grid]
    if not plan.has({Role.WINDOW, Role.KEY_POOLING}):
        sides = [side // 2 + 1 for side in sides]
    doubled = [max(side * min(merged, 2), 2 * merged) for side in sides]
    if own and doubled[0] * doubled[1] > MOST_TOKENS:
        doubled = [max(side, 2 * merged) for side in sides]
    if doubled[0] == doubled[1] and sides[0] != sides[1]:
        doubled[1] += merged
    unit, least = window * merged, 2 * max(window, merged)
    grids = [[side - 1 + 2 * (side <= max(2 * merged, window + 1)) for side in doubled]] * (deal.is_odd and merged > 1)
    grids += [doubled, [_multiple(side, merged) for side in doubled]]
    grids += [[_multiple(max(side, least), unit) for side in doubled]]
    smallest = _multiple(least, unit)
    grids += [[smallest, smallest + unit * (sides[0] != sides[1])]]
    even = replace(size, window=(size.window[0], size.window[0]), depth=size.depth + size.depth % 2)
    if plan.blueprint.access.windows_in_pixels:  # such a tower cuts its last windows short, which is not read
        grids = grids[-1:]
    for rows, columns in grids:
        for grid in [(rows, columns)] * plan.oblong + [(rows, rows)]:
            if grid[0] * grid[1] <= MOST_TOKENS:
                yield replace(size, grid=grid)
    # Mergers or strides that no argument tells of need a larger grid still.
    for side in (smallest, 2 * smallest, 4 * smallest):
        if side**2 <= MOST_TOKENS or (side == smallest and is_probe):
            yield replace(even, grid=(side, side))


def _for_window(side: int, dealt: int, own: int) -> int:
    """A side with as many windows of the model's own size, and a like remainder."""
    whole, rest = divmod(side, dealt)
    return whole * own + (rest if rest < 2 else max(own - dealt + rest, 1))


def _multiple(number: int, of: int) -> int:
    return -(-number // of) * of


def _roomy(plan: Plan, size: Size) -> Size:
    """Enough patches for a mask to keep several, and for a neck to halve the map."""
    ratio = plan.family.mask_ratio
    if not ratio and not plan.has({Role.TAPS}):
        return size
    size = size if plan.oblong else squared(size)
    steps = extended(size).steps if plan.family.layout.has_time else 1
    grids = ((size.grid[0] + more, size.grid[1] + more) for more in count())
    for rows, columns in grids:
        patches = rows * columns
        is_roomy = min(rows, columns) > 2 and patches >= _FEWEST_PATCHES
        if patches > MOST_TOKENS or (is_roomy and int(steps * patches * (1 - ratio)) >= _FEWEST_KEPT):
            break
    return replace(size, grid=(rows, columns))


def _apart(plan: Plan, size: Size) -> Size:
    """Equal lengths hide transposes, so move the sizes that are free until the axes differ again."""
    size = extended(size)
    taken = set()
    if plan.family.layout.has_time:
        channels = plan.channels(size)
        tubelet = plan.timing(size)[1]
        size = replace(size, steps=next(n for n in count(size.steps) if channels not in (n, n * tubelet)))
        taken |= {size.steps * size.grid[0] * size.grid[1] + prefix for prefix in (0, 1)}
    if plan.has({Role.WINDOW}):
        taken.add(size.window[0] * size.window[1])
    options = (
        replace(size, head_size=head_size, batch=batch)
        for head_size, batch in product((size.head_size, size.head_size + 4), (size.batch, 2, 3, 5))
    )
    return next((one for one in options if one.distinct and taken.isdisjoint((one.batch, one.head_size))), size)
