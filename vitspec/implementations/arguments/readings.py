"""The ways to read a constructor's arguments, likeliest first."""

from collections.abc import Iterator
from itertools import islice, product

from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint, Path, Slot, Values, is_inside
from vitspec.implementations.arguments.family import PLAIN, Family
from vitspec.implementations.arguments.plan import Plan
from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH, Role
from vitspec.implementations.arguments.vocabulary import evident, is_usual, is_whole, meanings, roles_for, settled

_Options = dict[Path, list[Role | None]]

_MOST_READINGS = 32
_MOST_COMBINATIONS = 4096
# An ambiguous name takes a vacant meaning if it can, else keeps its default, and only then doubles another argument.
_LEAVING, _DOUBLING, _NO_WIDTH = 2.5, 3, 5


def readings(blueprint: Blueprint, given: Values, family: Family = PLAIN) -> Iterator[Plan]:
    slots = blueprint.slots()
    options = {path: each for path in slots if (each := _options(path, slots, given)) != [None]}
    options |= {path: [role] for path, role in family.roles.items() if path in slots}
    towers = blueprint.towers()
    groups: dict[Path, _Options] = {(): {}}
    for path, each in options.items():
        groups.setdefault(next((one for one in towers if path[: len(one)] == one), ()), {})[path] = each
    if towers:  # the sizes are theirs, and an ambiguous name beside them is one of a projection
        groups[()] = {path: each for path, each in groups[()].items() if len(each) == 1}
    ranked = [_ranked(group) for group in groups.values()]
    for place in range(max(map(len, ranked))):
        roles = {path: role for some in ranked for path, role in some[min(place, len(some) - 1)].items()}
        # A stride that differs from the patch by default was chosen for that patch.
        strides = (path for path in slots.keys() - roles.keys() if meanings(path) == (Role.PATCH, Role.OTHER))
        overlaps = any(path[-1].endswith("stride") and is_whole(slots[path].default) for path in strides)
        plan = Plan(blueprint, given, roles, family=family)
        yield plan.keeping({Role.RATIO, Role.BATCH, *(PATCH if overlaps else ())})


def _ranked(options: _Options) -> list[dict[Path, Role]]:
    combinations = islice(product(*options.values()), _MOST_COMBINATIONS)
    choices = sorted(combinations, key=lambda choice: _cost(choice, options))[:_MOST_READINGS]
    return [{path: role for path, role in zip(options, choice, strict=True) if role} for choice in choices]


def unguessable(blueprint: Blueprint, given: Values, family: Family = PLAIN) -> list[Path]:
    slots = blueprint.slots()
    unnamed = (path for path in required_numbers(blueprint, given) if not meanings(path))
    return [path for path in unnamed if slots[path].means is None and path not in family.roles]


def required_numbers(blueprint: Blueprint, given: Values) -> list[Path]:
    """The required arguments that may be whole numbers, whether or not their names are understood."""
    return [
        path
        for path, slot in blueprint.slots().items()
        if slot.default is REQUIRED and slot.named and not any(path[: len(other)] == other for other in given)
        if evident(path, slot) is REQUIRED
    ]


def _options(path: Path, slots: dict[Path, Slot], given: Values) -> list[Role | None]:
    slot = slots[path]
    if is_inside(path, given):
        return [None]
    if slot.means is not None:
        return [*slot.means] or [None]
    example = given.get(path, slot.default)
    if slot.annotation in (bool, str) and example is REQUIRED:
        return [None]
    roles = roles_for(path, example)
    siblings = {other[-1].lower(): each for other, each in slots.items() if other[:-1] == path[:-1] and other != path}
    if path[-1].lower() == "width" and "height" in siblings:
        return [Role.IMAGE_WIDTH]
    if example is None and any(meanings((name,)) == meanings(path) for name in siblings):
        return [None]  # an alias, or an override of the argument beside it
    if roles and Role.OTHER in meanings(path):
        # A stride follows the patch, and key heads follow query heads, only where they do so by default.
        leaders = [each.default for name, each in siblings.items() if meanings((name,)) == meanings(path)[:1]]
        if leaders:
            return [roles[0] if example is REQUIRED or example == leaders[0] else None]
    if roles and (settled(path) or example is REQUIRED):
        return [*roles]
    usual = [role for role in roles if is_usual(role, example)]
    return [*usual, None, *(role for role in roles if role not in usual)]


def _cost(choice: tuple[Role | None, ...], options: _Options) -> float:
    ranks = sum(_rank(role, each) for role, each in zip(choice, options.values(), strict=True))
    kinds = [_kind(role) for role in choice if role and role is not Role.DROPOUT]
    return ranks + _DOUBLING * (len(kinds) - len(set(kinds))) + _NO_WIDTH * (Role.WIDTH not in choice)


def _rank(role: Role | None, options: list[Role | None]) -> float:
    left = None in options[: options.index(role) + 1]
    return options.index(role) * (role is not None) + _LEAVING * left


def _kind(role: Role) -> Role:
    if role in (Role.IMAGE_WIDTH, Role.PATCH_WIDTH):
        return role
    kinds = ((IMAGE, Role.IMAGE), (PATCH, Role.PATCH), (GRID, Role.GRID))
    return next((head for members, head in kinds if role in members), role)
