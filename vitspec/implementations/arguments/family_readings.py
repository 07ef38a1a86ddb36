"""The families that a model may be of, in the order in which calibration tries them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint, Values
from vitspec.implementations.arguments.family import PLAIN, Family
from vitspec.implementations.arguments.family_names import USUAL_STAGES, examples_of, is_window, named_family, signal
from vitspec.implementations.arguments.roles import CLIP, GRID, IMAGE, SIDES, Role
from vitspec.implementations.arguments.vocabulary import meanings, roles_for
from vitspec.implementations.layouts import InputShape, Layout, layouts_of


def families(blueprint: Blueprint, given: Values, shape: InputShape | None) -> Iterator[Family]:
    """The ways in which the arguments may be those of a family, boldest first. A plain ViT has none."""
    if shape and len(shape) == len(Layout.SIGNAL.value):
        yield signal(blueprint, given)
    else:
        yield from _variants(named_family(blueprint, given), blueprint, given, shape)


def last_resorts(blueprint: Blueprint, given: Values, shape: InputShape | None) -> Iterator[Family]:
    """For a model that runs in no other way: a length may be a signal's, and a required number may be a list."""
    if shape and len(shape) == len(Layout.SIGNAL.value):
        return
    if not shape and (family := signal(blueprint, given)).roles:
        yield family
    required = [path for path, value in examples_of(blueprint, given).items() if value is REQUIRED]
    depths = {path: (2,) * USUAL_STAGES for path in required if meanings(path) == (Role.DEPTH,)}
    tubes = {path: (2, 4, 4) for path in required if meanings(path) == (Role.PATCH,)}
    windows = {path: (2, 3, 3) for path in required if is_window(path[-1], REQUIRED)}
    if depths:
        yield from _variants(named_family(blueprint, given, depths), blueprint, given, shape)
    if tubes:
        yield from _variants(named_family(blueprint, given, tubes | windows), blueprint, given, shape)


def _variants(family: Family, blueprint: Blueprint, given: Values, shape: InputShape | None) -> Iterator[Family]:
    is_clip = not CLIP.isdisjoint(family.roles.values())
    layouts = layouts_of(shape) if shape else [Layout.CLIP, Layout.FRAMES] if is_clip else [Layout.IMAGE]
    if family == PLAIN and layouts == [Layout.IMAGE]:
        return
    can_cut = family.stages > 2 and family.staged.isdisjoint(given)
    says_image = shape or any(role in IMAGE | GRID for role in _likeliest(blueprint, given, family))
    has_windows = family.stages > 1 or family.having(Role.WINDOW)
    bodies = [family, *([_without(family, SIDES)] if not SIDES.isdisjoint(family.roles.values()) else [])]
    for body, free, cut, layout in product(
        bodies, (True, False) if has_windows and not says_image else (False,), dict.fromkeys((can_cut, False)), layouts
    ):
        yield replace(body, free_image=free, fewer_stages=cut, layout=layout)
    if is_clip and not shape and (still := _without(family, CLIP)) != PLAIN:
        yield still


def _likeliest(blueprint: Blueprint, given: Values, family: Family) -> Iterator[Role]:
    for path, value in examples_of(blueprint, given).items():
        yield from [family.roles[path]] if path in family.roles else roles_for(path, value)[:1]


def _without(family: Family, roles: set[Role]) -> Family:
    """An entry for each stage must still be cut with the others."""
    left = {
        path: Role.PER_STAGE if role in roles and family.examples[path] is not REQUIRED else role
        for path, role in family.roles.items()
        if role not in roles or path in family.staged or family.examples[path] is REQUIRED
    }
    return replace(family, roles=left, examples={path: family.examples[path] for path in left})
