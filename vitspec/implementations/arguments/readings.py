"""The ways to read a constructor's arguments as the sizes of a ViT, likeliest first.

A reading gives each argument one of the roles that its name allows, or none. For `ViT(dim=64, hidden_dim=128)`, the
first makes `dim` the width and `hidden_dim` that of the MLP, and a later one has them the other way round.
"""

from collections.abc import Iterator, Mapping
from itertools import islice, product

from vitspec.implementations.arguments.family import PLAIN, ModelFamily
from vitspec.implementations.arguments.plan import ArgumentPlan
from vitspec.implementations.arguments.roles import GRID, IMAGE, PATCH, Role
from vitspec.implementations.arguments.signature import (
    REQUIRED,
    ArgumentSlot,
    ConstructorSignature,
    Path,
    Values,
    is_inside,
)
from vitspec.implementations.arguments.vocabulary import evident, is_usual, is_whole, meanings, roles_for, settled

_Candidates = dict[Path, list[Role | None]]  # of each argument, likeliest first. None leaves it at its default

_MOST_READINGS = 32
_MOST_COMBINATIONS = 4096
# An ambiguous name takes a vacant meaning if it can, else keeps its default, and only then doubles another argument.
_LEAVING, _DOUBLING, _NO_WIDTH = 2.5, 3, 5


def readings(signature: ConstructorSignature, given: Values, family: ModelFamily = PLAIN) -> Iterator[ArgumentPlan]:
    """Yield a plan for each reading. The towers of a composite model are ranked apart, and move on together."""
    slots = signature.slots()
    candidates: _Candidates = {}
    for path in slots:
        roles = _candidate_roles(path, slots, given)
        if roles != [None]:
            candidates[path] = roles
    candidates |= {path: [role] for path, role in family.roles.items() if path in slots}

    rankings = [_ranked(group) for group in _by_tower(candidates, signature.towers())]
    for place in range(max(map(len, rankings))):
        reading: dict[Path, Role] = {}
        for ranking in rankings:
            reading |= ranking[min(place, len(ranking) - 1)]
        kept = {Role.RATIO, Role.BATCH}
        if _has_own_stride(slots, reading):
            kept |= PATCH
        yield ArgumentPlan(signature, given, reading, family=family).keeping(kept)


def unguessable(signature: ConstructorSignature, given: Values, family: ModelFamily = PLAIN) -> list[Path]:
    """List the required arguments that have no role, either by their names or by experiment."""
    slots = signature.slots()
    unnamed = [path for path in required_numbers(signature, given) if not meanings(path)]
    return [path for path in unnamed if slots[path].means is None and path not in family.roles]


def required_numbers(signature: ConstructorSignature, given: Values) -> list[Path]:
    """List the required arguments that may be whole numbers, whether or not their names are understood."""
    required = []
    for path, slot in signature.slots().items():
        is_given = path in given or is_inside(path, given)
        if slot.default is REQUIRED and slot.named and not is_given and evident(path, slot) is REQUIRED:
            required.append(path)
    return required


def _has_own_stride(slots: Mapping[Path, ArgumentSlot], reading: Mapping[Path, Role]) -> bool:
    """Tell whether a stride differs from the patch by default, and so was chosen for that patch."""
    for path, slot in slots.items():
        is_stride = path[-1].endswith("stride") and meanings(path) == (Role.PATCH, Role.OTHER)
        if is_stride and path not in reading and is_whole(slot.default):
            return True
    return False


def _by_tower(candidates: _Candidates, towers: list[Path]) -> list[_Candidates]:
    """Split the arguments into those outside every tower, and those of each tower."""
    groups: dict[Path, _Candidates] = {(): {}}
    for path, roles in candidates.items():
        enclosing = [tower for tower in towers if path[: len(tower)] == tower]
        if enclosing:
            groups.setdefault(enclosing[0], {})[path] = roles
        elif not towers or len(roles) == 1:  # an ambiguous name beside towers is one of a projection
            groups[()][path] = roles
    return list(groups.values())


def _candidate_roles(path: Path, slots: Mapping[Path, ArgumentSlot], given: Values) -> list[Role | None]:
    """List the roles that one argument may have, likeliest first."""
    slot = slots[path]
    if is_inside(path, given):
        return [None]
    if slot.means is not None:
        return [*slot.means] or [None]
    example = given.get(path, slot.default)
    if slot.annotation in (bool, str) and example is REQUIRED:
        return [None]

    siblings = {other[-1].lower(): slots[other] for other in slots if other[:-1] == path[:-1] and other != path}
    if path[-1].lower() == "width" and "height" in siblings:
        return [Role.IMAGE_WIDTH]
    if example is None and any(meanings((name,)) == meanings(path) for name in siblings):
        return [None]  # an alias, or an override of the argument beside it

    roles = roles_for(path, example)
    if roles and Role.OTHER in meanings(path):
        # A stride follows the patch, and key heads follow query heads, only where they do so by default.
        for name, sibling in siblings.items():
            if meanings((name,)) == meanings(path)[:1]:
                follows = example is REQUIRED or example == sibling.default
                return [roles[0]] if follows else [None]
    if roles and (settled(path) or example is REQUIRED):
        return [*roles]
    usual = [role for role in roles if is_usual(role, example)]
    unusual = [role for role in roles if role not in usual]
    return [*usual, None, *unusual]


def _ranked(candidates: _Candidates) -> list[dict[Path, Role]]:
    """Return the cheapest ways to pick one candidate for each argument."""
    choices = islice(product(*candidates.values()), _MOST_COMBINATIONS)
    ranking = []
    for choice in sorted(choices, key=lambda choice: _cost(choice, candidates))[:_MOST_READINGS]:
        ranking.append({path: role for path, role in zip(candidates, choice, strict=True) if role})
    return ranking


def _cost(choice: tuple[Role | None, ...], candidates: _Candidates) -> float:
    """Price a reading by how unlikely its roles are, by the sizes that it sets twice, and by lacking a width."""
    cost = 0.0
    for role, roles in zip(choice, candidates.values(), strict=True):
        place = roles.index(role)
        if role is not None:
            cost += place
        if None in roles[: place + 1]:
            cost += _LEAVING
    sizes = [_size_set_by(role) for role in choice if role and role is not Role.DROPOUT]
    cost += _DOUBLING * (len(sizes) - len(set(sizes)))
    if Role.WIDTH not in choice:
        cost += _NO_WIDTH
    return cost


def _size_set_by(role: Role) -> Role:
    """Map the forms of one size to one role. A width is apart, since it comes beside a height."""
    if role in (Role.IMAGE_WIDTH, Role.PATCH_WIDTH):
        return role
    if role in IMAGE:
        return Role.IMAGE
    if role in PATCH:
        return Role.PATCH
    if role in GRID:
        return Role.GRID
    return role
