"""What arguments mean in models with stages, windows, masks, decoders or time. Calibration confirms these guesses."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint, Path, Slot, Values, is_inside
from vitspec.implementations.arguments.family import Family
from vitspec.implementations.arguments.roles import CLIP, IMAGE, PATCH, Role
from vitspec.implementations.arguments.vocabulary import is_whole, meanings, roles_for, spellings
from vitspec.implementations.layouts import Layout

_TIME = "(frames?|temporal|time|t|slices?)"
_BLOCKS = "(blocks?|blks?|layers?)"
_INDICES = "(indexes|indices|index|idxs?|ids)"
# Whole names, spelt as in the plain vocabulary. The first match counts.
_TABLE = {
    "(attn|attention|local)?(window|win)(s|sizes?|sz|shape)?|wss?|partitionsize": Role.WINDOW,
    "(window)?shift(s|sizes?)?": Role.SHIFT,
    "(sr|(spatial|sequence)reduction|kv|kvpool)(ratios?|strides?)|reductionratios?": Role.KEY_POOLING,
    f"(global|full|window|windowed|local|residual)(attn|att|attention)?({_BLOCKS}{_INDICES}?|{_INDICES})": (
        Role.CHOSEN_BLOCKS
    ),
    f"(out|output|feature|features|hook|tap|extract|intermediate|return|select|selected|skip)"
    f"({_BLOCKS}{_INDICES}?|{_INDICES})|deepstack[a-z]*{_INDICES}|hooks|taps": Role.TAPS,
    "(num|n|nb|all|max|input)?frames|framecount|(clip|video)(len|length|frames)|(temporal|time)(size|len|length)"
    "|(num|n)(frame|slices)": Role.FRAMES,
    f"tube(let)?s?(size|len|length|depth|frames|t)?|{_TIME}patch(size)?|patch(size)?{_TIME}|framesper(patch|tubelet)": (
        Role.TUBELET
    ),
    "(image|img|spatial|space)patch(size)?": Role.PATCH,
}
_STAGE_TABLE = {
    f"(stages?)?depths?|stages|(num|n)?{_BLOCKS}(perstage|nums?)?|stage{_BLOCKS}": Role.DEPTH,
    "(base|head)(dims|sizes)": Role.HEAD_SIZE,
    "(stage|embed|embedding|hidden)?(dims|sizes|widths|channels)": Role.WIDTH,
    "(mlp|ff|ffn|intermediate)(dims?|sizes?)": Role.SIDE_HIDDEN,
}
_STAGE_COUNT = re.compile("(num|n)(stages?|levels?|encoderblocks)")
_SIDE = re.compile("(decoder|dec|neck|fusion|fpn)(.+)")
_SIDE_ROLES = {
    Role.WIDTH: Role.SIDE_WIDTH,
    Role.CHANNELS: Role.SIDE_WIDTH,
    Role.HIDDEN: Role.SIDE_HIDDEN,
    Role.HEADS: Role.SIDE_HEADS,
    Role.DEPTH: Role.SIDE_DEPTH,
}
_MASK_RATIO = re.compile("(patch|token)?mask(ing|ed)?(ratio|rate|prob|fraction|frac)")
_LENGTH = re.compile(
    "(max)?(seq|sequence|signal|series|input|context|audio|wave|sample|window)?(len|length)"
    "|(seq|sequence|signal|series)size|(num|n)?(samples|timesteps|points)"
)
_OF_PIXELS = re.compile(".*(mean|std)")
USUAL_STAGES = 4  # where the arguments have no defaults to tell
_MOST_TAPS = 6  # a longer list names every block, or nearly


def signal(blueprint: Blueprint, given: Values) -> Family:
    """The reading under which the model takes [C, L]. Its names also suit images, so it is tried after them."""
    examples = examples_of(blueprint, given)
    lengths = {
        path: value
        for path, value in examples.items()
        if _LENGTH.fullmatch(spellings(path)[-1]) or meanings(path)[:1] == (Role.IMAGE,)
        if value is REQUIRED or is_whole(value)
    }
    sides = {path: slot.default for path, slot in blueprint.slots().items() if Role.IMAGE_HEIGHT in (slot.means or ())}
    lengths |= sides if len(sides) == 1 else {}
    return Family(dict.fromkeys(lengths, Role.LENGTH), lengths, layout=Layout.SIGNAL)


def named_family(blueprint: Blueprint, given: Values, supposed: Values | None = None) -> Family:
    """`supposed` gives the form of arguments that have no default to show it."""
    slots, examples = blueprint.slots(), examples_of(blueprint, given)
    examples |= {path: _as_annotated(entries, slots[path]) for path, entries in (supposed or {}).items()}
    examples |= _required_forms({path: slots[path] for path, value in examples.items() if value is REQUIRED}, examples)
    roles = {path: role for path, value in examples.items() if (role := _role(path, value))}
    stage_roles = {
        path: role for path, value in examples.items() if path not in roles and (role := _stage_role(path, value))
    }
    # A decoder may have a list of widths too, but only an encoder with stages has a list of depths or heads.
    telling = [path for path, role in stage_roles.items() if role in (Role.DEPTH, Role.HEADS)]
    own = next((len(examples[path]) for path in sorted(telling, key=given.__contains__)), 1)
    stages = next((len(examples[path]) for path in telling if path in given), own)
    if stages == 3:  # then strides that shrink are one for each stage, and not those of a tubelet
        roles = {p: role for p, role in roles.items() if role is not Role.TUBE or examples[p][0] <= examples[p][1]}
    staged = set()
    for path, value in examples.items() if stages > 1 else ():
        if value == own and _STAGE_COUNT.fullmatch(spellings(path)[-1]):
            roles[path] = Role.STAGE_COUNT
        elif _is_list(value) and len(value) in (own, stages) and _may_be_staged(path, value, roles.get(path)):
            roles[path] = roles.get(path) or stage_roles.get(path, Role.PER_STAGE)
            staged.add(path)
    if Role.TUBE in roles.values():
        roles |= {path: Role.VOLUME for path, value in examples.items() if _is_triple(path, value, Role.IMAGE)}
    roles = {path: role for path, role in roles.items() if _is_supported(role, set(roles.values()), stages)}
    forms = {path: examples[path] for path in roles}
    return Family(roles, forms, frozenset(staged & roles.keys()), stages, mask_ratio=_mask_ratio(blueprint, examples))


def is_of_a_family(name: str, default: Any) -> bool:
    return bool(_role((name,), default) or _stage_role((name,), default))


def is_window(name: str, value: Any) -> bool:
    return _role((name,), value) is Role.WINDOW


def is_frame_count(name: str, value: Any) -> bool:
    return _role((name,), value) is Role.FRAMES


def is_mask_ratio(path: Path, value: Any) -> bool:
    return isinstance(value, float) and 0 < value < 1 and bool(_MASK_RATIO.fullmatch(spellings(path)[-1]))


def examples_of(blueprint: Blueprint, given: Values) -> dict[Path, Any]:
    """The given or default value of each argument whose name is all that is known of it."""
    return {
        path: given.get(path, slot.default)
        for path, slot in blueprint.slots().items()
        if slot.means is None and not slot.stray and not is_inside(path, given)
    }


def _required_forms(required: Mapping[Path, Slot], examples: Mapping[Path, Any]) -> dict[Path, Any]:
    """Typical values for the lists that have no default, which their annotations or plural names give away."""
    listed = {
        path
        for path, slot in required.items()
        if re.match(r"(typing\.|collections\.abc\.|<class ')?(list|tuple|sequence)", str(slot.annotation).lower())
        or re.search("(depth|dim|size|width)s$", spellings(path)[-1])
    }
    roles = {path: _stage_role(path, [1, 1]) for path in listed}
    lengths = [len(value) for path, value in examples.items() if _stage_role(path, value) is Role.DEPTH]
    count = lengths[0] if lengths else USUAL_STAGES
    if not lengths and Role.DEPTH not in roles.values():
        return {}
    roles |= {
        path: Role.HEADS for path, slot in required.items() if meanings(path) == (Role.HEADS,) and not slot.annotation
    }
    doubling = [2**stage for stage in range(count)]
    forms = {Role.DEPTH: [2] * count, Role.HEADS: doubling, Role.WIDTH: doubling, Role.HEAD_SIZE: [1] * count}
    windows = {path: [2] * (count if path[-1].endswith("s") else 2) for path in listed if is_window(path[-1], 2)}
    lists = {path: forms[role] for path, role in roles.items() if role in forms} | windows
    return {path: _as_annotated(entries, required[path]) for path, entries in lists.items()}


def _as_annotated(entries: Sequence[int], slot: Slot) -> Sequence[int]:
    return list(entries) if "list" in str(slot.annotation).lower() else tuple(entries)


def _is_list(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _are_whole(value: Any) -> bool:
    return _is_list(value) and bool(value) and all(map(is_whole, value))


def _is_triple(path: Path, value: Any, role: Role) -> bool:
    return role in meanings(path)[:2] and _are_whole(value) and len(value) == 3 and not path[-1].endswith("s")


def _named(table: Mapping[str, Role], path: Path) -> Role | None:
    names = spellings(path)[1:]
    return next((role for pattern, role in table.items() for name in names if re.fullmatch(pattern, name)), None)


def _role(path: Path, value: Any) -> Role | None:
    role = _named(_TABLE, path)
    is_number = value is REQUIRED or is_whole(value)
    if _is_triple(path, value, Role.PATCH) or (role is Role.TUBELET and _are_whole(value) and len(value) == 3):
        return Role.TUBE
    match role:
        case Role.WINDOW | Role.SHIFT:
            flat = [one for each in value for one in (each if _is_list(each) else [each])] if _is_list(value) else []
            return role if (is_number and value != 1) or any(map(is_whole, flat)) else None
        case Role.KEY_POOLING:
            return role if _are_whole(value) else None
        case Role.CHOSEN_BLOCKS | Role.TAPS:
            are_indices = _is_list(value) and value and all(type(each) is int and each >= 0 for each in value)
            return role if are_indices and (role is not Role.TAPS or len(value) <= _MOST_TAPS) else None
        case Role.PATCH if _are_whole(value) and len(value) == 2:
            return Role.PATCH_PAIR
        case Role.FRAMES:
            return role if is_number and value != 1 else None
        case None:
            return _side_role(path, value)
    return role if is_number else None


def _side_role(path: Path, value: Any) -> Role | None:
    if not (found := _SIDE.fullmatch(spellings(path)[1])):
        return None
    plain = meanings((found[2],)) or meanings((found[2].removesuffix("s"),))
    role = _SIDE_ROLES.get(plain[0]) if plain else None
    if role is Role.SIDE_HIDDEN and Role.WIDTH in plain:  # a decoder's "hidden" size may have to divide into heads
        role = Role.SIDE_WIDTH
    return role if value is REQUIRED or is_whole(value) or (role is Role.SIDE_WIDTH and _are_whole(value)) else None


def _stage_role(path: Path, value: Any) -> Role | None:
    if not _are_whole(value) or len(value) < 2:
        return None
    plain = (role for role in meanings(path) if role in (Role.WIDTH, Role.HEADS, Role.HEAD_SIZE, Role.DEPTH))
    is_of_image = not (IMAGE | PATCH).isdisjoint(meanings(path)[:1])
    return _named(_STAGE_TABLE, path) or (None if is_of_image else next(plain, None))


def _may_be_staged(path: Path, value: Any, role: Role | None) -> bool:
    """Whether a list that is as long as there are stages has an entry for each, and not one for each axis."""
    is_plural = path[-1].endswith("s")
    if role is Role.WINDOW:
        return is_plural or not _are_whole(value) or len(value) > 3 or (len(value) == 3 and value[0] == value[1])
    if role is not None:
        return role in (Role.SHIFT, Role.KEY_POOLING, Role.SIDE_WIDTH)
    return (is_plural or not roles_for(path, value)) and not _OF_PIXELS.fullmatch(spellings(path)[-1])


def _is_supported(role: Role, roles: set[Role], stages: int) -> bool:
    """Some names say too little alone."""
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


def _mask_ratio(blueprint: Blueprint, examples: Mapping[Path, Any]) -> float:
    forward = getattr(blueprint.make, "forward", None)
    parameters = inspect.signature(forward).parameters if inspect.isfunction(forward) else {}
    values: dict[Path, Any] = {(name,): each.default for name, each in parameters.items()}
    values |= examples
    return max((value for path, value in values.items() if is_mask_ratio(path, value)), default=0.0)
