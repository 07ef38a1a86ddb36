"""Read a constructor's arguments as those of a model with stages, windows, a mask, a decoder or time.

All of this goes by names and default values. Calibration tries the readings in the order in which they come here.
"""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from vitspec.implementations.arguments.family import PLAIN, ModelFamily
from vitspec.implementations.arguments.roles import CLIP, GRID, IMAGE, PATCH, SIDES, Role
from vitspec.implementations.arguments.signature import (
    REQUIRED,
    ArgumentSlot,
    ConstructorSignature,
    Path,
    Values,
    is_inside,
)
from vitspec.implementations.arguments.vocabulary import (
    OF_PIXELS,
    SIDE_PREFIX,
    are_whole,
    bare_name,
    is_list,
    is_whole,
    meanings,
    normalised,
    roles_for,
    row_of,
)
from vitspec.implementations.layouts import InputLayout, InputShape, layouts_of

_SIDE_ROLES = {
    Role.WIDTH: Role.SIDE_WIDTH,
    Role.CHANNELS: Role.SIDE_WIDTH,
    Role.HIDDEN: Role.SIDE_HIDDEN,
    Role.HEADS: Role.SIDE_HEADS,
    Role.DEPTH: Role.SIDE_DEPTH,
}
_LIST_ANNOTATION = re.compile(r"(typing\.|collections\.abc\.|<class ')?(list|tuple|sequence)")
_USUAL_STAGES = 4  # where the arguments have no defaults to tell
_MOST_TAPS = 6  # a longer list names every block, or nearly


def families(signature: ConstructorSignature, given: Values, shape: InputShape | None) -> Iterator[ModelFamily]:
    """Yield the families that the names point to, boldest first. A plain ViT has none."""
    if _is_signal(shape):
        yield signal(signature, given)
    else:
        yield from _variants(named_family(signature, given), signature, given, shape)


def last_resorts(signature: ConstructorSignature, given: Values, shape: InputShape | None) -> Iterator[ModelFamily]:
    """Yield families for a model that runs in no other way: a length may be a signal's, and a number may be a list."""
    if _is_signal(shape):
        return
    if not shape:
        family = signal(signature, given)
        if family.roles:
            yield family

    required = [path for path, value in _examples(signature, given).items() if value is REQUIRED]
    depths = {path: (2,) * _USUAL_STAGES for path in required if meanings(path) == (Role.DEPTH,)}
    tubes = {path: (2, 4, 4) for path in required if meanings(path) == (Role.PATCH,)}
    windows = {path: (2, 3, 3) for path in required if is_window(path[-1], REQUIRED)}
    if depths:
        yield from _variants(named_family(signature, given, depths), signature, given, shape)
    if tubes:
        yield from _variants(named_family(signature, given, tubes | windows), signature, given, shape)


def _is_signal(shape: InputShape | None) -> bool:
    return shape is not None and len(shape) == len(InputLayout.SIGNAL.value)


def _variants(
    family: ModelFamily, signature: ConstructorSignature, given: Values, shape: InputShape | None
) -> Iterator[ModelFamily]:
    """Yield a family with each answer to what names leave open, those first that allow the smallest models."""
    roles = set(family.roles.values())
    is_clip = bool(roles & CLIP)
    if shape:
        layouts = layouts_of(shape)
    elif is_clip:
        layouts = [InputLayout.CLIP, InputLayout.FRAMES]
    else:
        layouts = [InputLayout.IMAGE]
    if family == PLAIN and layouts == [InputLayout.IMAGE]:
        return

    bodies = [family]
    if roles & SIDES:
        bodies.append(_without(family, SIDES))
    free_images = [False]
    if (family.stages > 1 or Role.WINDOW in roles) and not shape and not _names_an_image(signature, given, family):
        free_images = [True, False]
    fewer_stages = [False]
    if family.stages > 2 and family.staged.isdisjoint(given):
        fewer_stages = [True, False]
    for body, is_free, has_fewer, layout in product(bodies, free_images, fewer_stages, layouts):
        yield replace(body, free_image=is_free, fewer_stages=has_fewer, layout=layout)

    if is_clip and not shape:
        still = _without(family, CLIP)
        if still != PLAIN:
            yield still


def _names_an_image(signature: ConstructorSignature, given: Values, family: ModelFamily) -> bool:
    """Tell whether the likeliest meaning of some argument is the size of the image or of its grid."""
    for path, value in _examples(signature, given).items():
        roles = [family.roles[path]] if path in family.roles else roles_for(path, value)
        if roles and roles[0] in IMAGE | GRID:
            return True
    return False


def _without(family: ModelFamily, roles: set[Role]) -> ModelFamily:
    """Leave the arguments with these roles at their defaults, as far as they have any."""
    left = {}
    for path, role in family.roles.items():
        if role not in roles or family.examples[path] is REQUIRED:
            left[path] = role
        elif path in family.staged:  # it must still be cut with the other lists
            left[path] = Role.PER_STAGE
    return replace(family, roles=left, examples={path: family.examples[path] for path in left})


def signal(signature: ConstructorSignature, given: Values) -> ModelFamily:
    """Read the arguments as those of a model that takes [C, L]. The names suit images too, so this is tried late."""
    lengths = {}
    for path, value in _examples(signature, given).items():
        is_length = row_of(path).family is Role.LENGTH or meanings(path)[:1] == (Role.IMAGE,)
        if is_length and _may_be_whole(value):
            lengths[path] = value
    sides = {path: slot.default for path, slot in signature.slots().items() if Role.IMAGE_HEIGHT in (slot.means or ())}
    if len(sides) == 1:  # it was seen to lengthen the table of positions, and no second side was
        lengths |= sides
    return ModelFamily(dict.fromkeys(lengths, Role.LENGTH), lengths, layout=InputLayout.SIGNAL)


def named_family(signature: ConstructorSignature, given: Values, supposed: Values | None = None) -> ModelFamily:
    """Give a role to each argument whose name and value belong to a family, and count the stages.

    For `depths=(2, 2, 6), num_heads=(3, 6, 12), window_size=7` that is three stages, two lists with an entry for each,
    and one window for all. `supposed` gives the form of arguments that have no default to show it.
    """
    slots = signature.slots()
    examples = _examples(signature, given)
    for path, entries in (supposed or {}).items():
        examples[path] = _as_annotated(entries, slots[path])
    required = {path: slots[path] for path, value in examples.items() if value is REQUIRED}
    examples |= _required_forms(required, examples)

    roles, stage_roles = {}, {}
    for path, value in examples.items():
        if role := _role(path, value):
            roles[path] = role
        elif role := _stage_role(path, value):
            stage_roles[path] = role

    own_stages, stages = _stage_counts(stage_roles, examples, given)
    if stages == 3:  # then strides that shrink are one for each stage, and not those of a tubelet
        for path, role in list(roles.items()):
            if role is Role.TUBE and examples[path][0] > examples[path][1]:
                del roles[path]
    staged = set()
    if stages > 1:
        for path, value in examples.items():
            if value == own_stages and row_of(path).family is Role.STAGE_COUNT:
                roles[path] = Role.STAGE_COUNT
            elif is_list(value) and len(value) in (own_stages, stages) and _may_be_staged(path, value, roles.get(path)):
                roles.setdefault(path, stage_roles.get(path, Role.PER_STAGE))
                staged.add(path)
    if Role.TUBE in roles.values():
        roles |= {path: Role.VOLUME for path, value in examples.items() if _is_triple(path, value, Role.IMAGE)}

    named = set(roles.values())
    roles = {path: role for path, role in roles.items() if _is_supported(role, named, stages)}
    forms = {path: examples[path] for path in roles}
    return ModelFamily(
        roles, forms, frozenset(staged & roles.keys()), stages, mask_ratio=_mask_ratio(signature, examples)
    )


def _stage_counts(stage_roles: Mapping[Path, Role], examples: Values, given: Values) -> tuple[int, int]:
    """Count the stages of the defaults, and those that the user's arguments ask for."""
    # A decoder may have a list of widths too, but only an encoder with stages has a list of depths or heads.
    telling = [path for path, role in stage_roles.items() if role in (Role.DEPTH, Role.HEADS)]
    if not telling:
        return 1, 1
    by_default = [len(examples[path]) for path in telling if path not in given]
    asked = [len(examples[path]) for path in telling if path in given]
    return (by_default or asked)[0], (asked or by_default)[0]


def is_of_a_family(name: str, default: Any) -> bool:
    return bool(_role((name,), default) or _stage_role((name,), default))


def is_window(name: str, value: Any) -> bool:
    return _role((name,), value) is Role.WINDOW


def is_frame_count(name: str, value: Any) -> bool:
    return _role((name,), value) is Role.FRAMES


def is_mask_ratio(path: Path, value: Any) -> bool:
    return isinstance(value, float) and bool(0 < value < 1) and row_of(path).family is Role.MASK_RATIO


def _examples(signature: ConstructorSignature, given: Values) -> dict[Path, Any]:
    """Collect the given or default value of each argument whose name is all that is known of it."""
    examples = {}
    for path, slot in signature.slots().items():
        if slot.means is None and not slot.stray and not is_inside(path, given):
            examples[path] = given.get(path, slot.default)
    return examples


def _required_forms(required: Mapping[Path, ArgumentSlot], examples: Values) -> dict[Path, Any]:
    """Make up typical values for the lists that have no default, which their annotations or plural names give away."""
    listed = []
    for path, slot in required.items():
        is_plural = bare_name(path).endswith(("depths", "dims", "sizes", "widths"))
        if is_plural or _LIST_ANNOTATION.match(str(slot.annotation).lower()):
            listed.append(path)
    roles = {path: _stage_role(path, [1, 1]) for path in listed}
    lengths = [len(value) for path, value in examples.items() if _stage_role(path, value) is Role.DEPTH]
    if not lengths and Role.DEPTH not in roles.values():
        return {}
    for path, slot in required.items():
        if meanings(path) == (Role.HEADS,) and not slot.annotation:
            roles[path] = Role.HEADS

    count = lengths[0] if lengths else _USUAL_STAGES
    doubling = [2**stage for stage in range(count)]
    forms = {Role.DEPTH: [2] * count, Role.HEADS: doubling, Role.WIDTH: doubling, Role.HEAD_SIZE: [1] * count}
    lists = {path: forms[role] for path, role in roles.items() if role in forms}
    for path in listed:
        if is_window(path[-1], 2):
            lists[path] = [2] * count if path[-1].endswith("s") else [2, 2]
    return {path: _as_annotated(entries, required[path]) for path, entries in lists.items()}


def _as_annotated(entries: Sequence[int], slot: ArgumentSlot) -> Sequence[int]:
    if "list" in str(slot.annotation).lower():
        return list(entries)
    return tuple(entries)


def _may_be_whole(value: Any) -> bool:
    return value is REQUIRED or is_whole(value)


def _is_triple(path: Path, value: Any, role: Role) -> bool:
    """Tell whether an argument gives an image or a patch a third side. A plural name has one entry for each stage."""
    return role in meanings(path)[:2] and are_whole(value) and len(value) == 3 and not path[-1].endswith("s")


def _role(path: Path, value: Any) -> Role | None:
    """Return the role that an argument's name has in a family, if its value suits that role."""
    role = row_of(path).family
    if _is_triple(path, value, Role.PATCH) or (role is Role.TUBELET and are_whole(value) and len(value) == 3):
        return Role.TUBE
    if role is Role.PATCH and are_whole(value) and len(value) == 2:
        return Role.PATCH_PAIR
    match role:
        case None:
            return _side_role(path, value)
        case Role.WINDOW | Role.SHIFT:
            suits = (_may_be_whole(value) and value != 1) or _holds_a_side(value)
        case Role.KEY_POOLING:
            suits = are_whole(value)
        case Role.CHOSEN_BLOCKS:
            suits = _are_indices(value)
        case Role.TAPS:
            suits = _are_indices(value) and len(value) <= _MOST_TAPS
        case Role.FRAMES:
            suits = _may_be_whole(value) and value != 1
        case Role.TUBELET | Role.PATCH:
            suits = _may_be_whole(value)
        case _:  # a length, a count of stages and a mask's ratio are read where the rest is known
            suits = False
    return role if suits else None


def _holds_a_side(value: Any) -> bool:
    """Tell whether a list of windows, or of their sides, has any that is switched on."""
    return is_list(value) and any(is_whole(entry) or _holds_a_side(entry) for entry in value)


def _are_indices(value: Any) -> bool:
    return is_list(value) and bool(value) and all(type(index) is int and index >= 0 for index in value)


def _side_role(path: Path, value: Any) -> Role | None:
    """Return the role of a size of a decoder or a neck, such as `decoder_embed_dim`."""
    prefixed = SIDE_PREFIX.fullmatch(normalised(path[-1]))
    if not prefixed:
        return None
    rest = prefixed[2]
    plain = meanings((rest,)) or meanings((rest.removesuffix("s"),))
    if not plain:
        return None
    role = _SIDE_ROLES.get(plain[0])
    if role is Role.SIDE_HIDDEN and Role.WIDTH in plain:  # a decoder's "hidden" size may have to divide into heads
        role = Role.SIDE_WIDTH
    if _may_be_whole(value) or (role is Role.SIDE_WIDTH and are_whole(value)):
        return role
    return None


def _stage_role(path: Path, value: Any) -> Role | None:
    """Return what the entries of a list are, if it may have one for each stage."""
    if not are_whole(value) or len(value) < 2:
        return None
    if row_of(path).per_stage:
        return row_of(path).per_stage
    plain = meanings(path)
    if plain and plain[0] in IMAGE | PATCH:
        return None
    for role in plain:
        if role in (Role.WIDTH, Role.HEADS, Role.HEAD_SIZE, Role.DEPTH):
            return role
    return None


def _may_be_staged(path: Path, value: Any, role: Role | None) -> bool:
    """Tell whether a list that is as long as there are stages has an entry for each, and not one for each axis."""
    is_plural = path[-1].endswith("s")
    if role is Role.WINDOW:
        return is_plural or not are_whole(value) or len(value) > 3 or (len(value) == 3 and value[0] == value[1])
    if role is not None:
        return role in (Role.SHIFT, Role.KEY_POOLING, Role.SIDE_WIDTH)
    return (is_plural or not roles_for(path, value)) and not OF_PIXELS.fullmatch(bare_name(path))


def _is_supported(role: Role, roles: set[Role], stages: int) -> bool:
    """Tell whether the other arguments back a role whose name says too little alone."""
    match role:
        case Role.SHIFT:
            return Role.WINDOW in roles
        case Role.PATCH | Role.PATCH_PAIR:
            return not CLIP.isdisjoint(roles)
        case Role.KEY_POOLING:
            return stages > 1
        case Role.CHOSEN_BLOCKS:
            return stages == 1
    return True


def _mask_ratio(signature: ConstructorSignature, examples: Values) -> float:
    """Return the share of patches that the constructor's or the forward method's arguments mask, or 0."""
    values: dict[Path, Any] = {}
    forward = getattr(signature.make, "forward", None)
    if inspect.isfunction(forward):
        values = {(name,): parameter.default for name, parameter in inspect.signature(forward).parameters.items()}
    values |= examples
    return max((value for path, value in values.items() if is_mask_ratio(path, value)), default=0.0)
