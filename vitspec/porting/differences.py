"""How two architectures differ, and what each difference means for a port."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from os.path import commonprefix
from typing import Any

from vitspec.naming import folded
from vitspec.numerics import same
from vitspec.port_results import Difference, Effect, Place
from vitspec.porting.pairing import Pair, tail
from vitspec.porting.sides import POSITIONS, Side
from vitspec.recovery.facts import line_behind
from vitspec.reference import parts as specs
from vitspec.reference.architecture import Architecture, stored_fields
from vitspec.reference.part_list import PartList
from vitspec.reference.windows import Windows
from vitspec.results import size_in_words
from vitspec.tolerances import NEARLY


@dataclass(frozen=True)
class _Change:
    path: str
    a: Any
    b: Any
    owners: tuple[Any, Any] = (None, None)  # the specs that hold the two values


GELUS = ("gelu", "gelu_tanh", "quick_gelu")
_SHIFTS = ("eps", "eps_outside", "unbiased")
_TENSORS = ("gain", "layer_scale", "positions")  # and every bias
_WORDS = {
    "attn": "kind of attention",
    "eps": "norm eps",
    "kind": "kind of norm",
    "gain": "norm gain",
    "unbiased": "variance over D - 1",
    "eps_outside": "eps outside the square root",
    "scale": "attention scale",
    "steps": "steps on maps",
    "hidden": "MLP width",
    "norm_before": "norm before the patch projection",
    "norm_after": "norm after the patch projection",
    "input_norm": "norm before the first block",
    "gated": "MLP gate",
    "outputs": "number of outputs",
    "placement": "place of the norm",
    "masked": "attention mask",
    "layer_scale": "LayerScale",
    "first_bias": "bias of the MLP's first layer",
    "second_bias": "bias of the MLP's second layer",
    "projection": "attention output projection",
    "pixel_affine": "pixel scaling",
    "size": "window size",
    "shift": "window shift",
    "sees_padding": "attention to padding",
    "before": "steps or padding in front",
    "offset_bias": "relative bias in windows",
    "offset_keys": "number of tables for a bias from the queries",
}


def differences(pair: Pair, made_up_for: Collection[str] = ()) -> list[Difference]:
    """In the order of the forward pass. The same change in many places is one difference.

    `made_up_for` has the paths at which the weights are known to make up for the change.
    """
    a, b = pair.a, pair.b
    groups: dict[tuple[str, str, str, Effect], list[_Change]] = {}
    for change in _changes(a, b):
        effect = Effect.REWRITE if change.path in made_up_for else _effect(change)
        key = _what(change), _in_words(change.a), _in_words(change.b), effect
        groups.setdefault(key, []).append(change)
    found = [
        Difference(*key, _places(group, a, b), tuple(change.path for change in group), group[0].a)
        for key, group in groups.items()
    ]
    return found + [
        replace(one, effect=Effect.REWRITE) if one.paths and all(path in made_up_for for path in one.paths) else one
        for one in (*_fixed_tables(a, b), *_readouts(pair))
    ]


def renumbers_steps(path: str) -> bool:
    """Whether a difference there is between chains of other steps, so that a role below it means another tensor."""
    return bool(re.fullmatch(r"readouts\.\d+|.*\.(steps|before)", path))


def with_shifts_undone(b: Side, found: Iterable[Difference]) -> Side:
    """Give B's reference A's eps and A's flavour of GELU."""
    overrides = {}
    for difference in found:
        if difference.effect is Effect.SHIFT:
            overrides.update(dict.fromkeys(difference.paths, difference.wanted))
    return replace(b, overrides=overrides)


def has_rounded_constants(a: Side, b: Side) -> bool:
    """Tell whether some constant is the same on both sides only to float32's precision."""
    return any(_is_rounding(change) for change in _all_changes(a, b))


def value_at(parts: PartList, path: str) -> Any:
    """Return what a whole model has at the path of a difference."""
    return Architecture.of(parts).value_at(path)


def norms_of(parts: PartList) -> dict[str, specs.NormSpec]:
    """Find each norm of a whole model, or of the branches that were read of any other, by its path."""
    norms: dict[str, specs.NormSpec] = {}
    if parts.is_whole:
        return dict(_norms_within("", Architecture.of(parts)))
    for path, branch in parts.branches.items():
        norms.update(_norms_within(path, branch.body))
        norms.update(_norms_within(f"{path}_residual", branch.residual))
    return norms


def _all_changes(a: Side, b: Side) -> Iterator[_Change]:
    return _walk("", Architecture.of(a.parts), Architecture.of(b.parts))


def _norms_within(path: str, item: Any) -> Iterator[tuple[str, specs.NormSpec]]:
    """Each with its path, in a part or a tuple of parts that lies at `path`."""
    if isinstance(item, specs.NormSpec):
        yield path, item
    if isinstance(item, tuple):
        for number, inner in enumerate(item):
            yield from _norms_within(f"{path}.{number}".lstrip("."), inner)
    elif is_dataclass(item):
        for field in stored_fields(item):
            yield from _norms_within(f"{path}.{field.name}".lstrip("."), field.value)


def _changes(a: Side, b: Side) -> Iterator[_Change]:
    if len(a.parts.blocks) != len(b.parts.blocks):
        yield _Change("depth", len(a.parts.blocks), len(b.parts.blocks))
    changes = [change for change in _all_changes(a, b) if not _is_rounding(change)]
    # Sizes that merely follow from another change would bury it.
    resized = {change.path.rpartition(".")[0] for change in changes if change.path.endswith(".head_size")}
    for change in changes:
        part, _, name = change.path.rpartition(".")
        follows = name == "reads" and any(other.path == f"{part}.steps" for other in changes)
        if not (follows or (part in resized and name in ("value_size", "scale"))):
            yield change


def _walk(path: str, a: Any, b: Any, owners: tuple[Any, Any] = (None, None)) -> Iterator[_Change]:
    if a == b:
        return
    if _have_same_fields(a, b):
        for ours, theirs in zip(stored_fields(a), stored_fields(b), strict=True):
            yield from _walk(f"{path}.{ours.name}".lstrip("."), ours.value, theirs.value, (a, b))
    elif isinstance(a, tuple) and isinstance(b, tuple) and not all(isinstance(item, int) for item in (*a, *b)):
        is_chain = not any(isinstance(item, tuple | specs.BlockSpec) for item in (*a, *b))
        if not is_chain and len(a) != len(b) and "." in path:  # the blocks and the outputs are counted elsewhere
            yield _Change(path, len(a), len(b), owners)
        elif not is_chain or list(map(type, a)) == list(map(type, b)) or tail(a, b) or tail(b, a):
            for number, items in enumerate(zip(a, b, strict=False)):
                yield from _walk(f"{path}.{number}", *items)
        else:
            yield from [_Change(path, a, b, owners)] * (path.count(".") > 1)  # `_readouts` tells of the outermost
            yield from _shifts_within(path, a, b)
    else:
        yield _Change(path, a, b, owners)
        yield from _shifts_within(path, a, b)


def _have_same_fields(a: Any, b: Any) -> bool:
    """Tell whether two specs are of one kind, and so can be compared field by field."""
    if type(a) is not type(b) or not is_dataclass(a) or isinstance(a, specs.ActivationSpec | specs.PoolSpec):
        return False
    return [field.name for field in stored_fields(a)] == [field.name for field in stored_fields(b)]


def _shifts_within(path: str, a: Any, b: Any) -> Iterator[_Change]:
    """Steps that were merged or moved must not hide another eps. Its path is that in B."""
    ours, theirs = (list(_norms_within(path, item)) for item in (a, b))
    for (_, first), (at, second) in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
        yield from (change for change in _walk(at, first, second) if _effect(change) is Effect.SHIFT)


def _is_rounding(change: _Change) -> bool:
    a, b = change.a, change.b
    if isinstance(a, specs.ActivationSpec) and isinstance(b, specs.ActivationSpec):
        return a.name == b.name
    return isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=NEARLY)


def _what(change: _Change) -> str:
    name = change.path.rpartition(".")[2]
    if name == "bias":
        owners = {specs.NormSpec: "norm bias", specs.PatchSpec: "patch bias", specs.DenseSpec: "head bias"}
        return owners.get(type(change.owners[0]), "bias")
    if name.isdigit():
        return {specs.PoolSpec: "pooling", specs.ActivationSpec: "activation"}.get(type(change.a), "readout")
    return _WORDS.get(name, name.replace("_", " "))


def _effect(change: _Change) -> Effect:
    name = change.path.rpartition(".")[2]
    if name == "key_bias" and all(attention.key_bias_is_idle for attention in change.owners):
        return Effect.NONE
    if name in _SHIFTS or all(
        isinstance(one, specs.ActivationSpec) and one.name in GELUS for one in (change.a, change.b)
    ):
        return Effect.SHIFT
    return Effect.TENSOR if name in _TENSORS or name.endswith("bias") else Effect.STRUCTURE


def _in_words(value: Any) -> str:
    match value:
        case None | False if not isinstance(value, float):
            return "absent"
        case True:
            return "present"
        case float():
            return f"{value:.7g}"
        case specs.NormSpec():
            return "LayerNorm" if value.kind == "layer" else "RMSNorm"
        case specs.HeadNormSpec():
            return _in_words(value.norm)
        case specs.AverageSpec():
            return f"the average of {len(value.heads)} heads"
        case specs.PartSpec() | Windows():
            return value.words() or "present"
        case (int(), *_):
            return size_in_words(value)
        case tuple():
            return f"({', '.join(map(_in_words, value)) or 'the tokens as they are'})"
    return str(value)


def _places(changes: Sequence[_Change], a: Side, b: Side) -> tuple[Place, ...]:
    """One for each pair of lines."""
    places: dict[tuple[str, str], list[Place]] = {}
    for change in changes:
        place = Place(change.path, line_behind(change.path, a.sites), line_behind(change.path, b.sites))
        places.setdefault((str(place.in_a), str(place.in_b)), []).append(place)
    return tuple(replace(alike[0], part=folded(place.part for place in alike)) for alike in places.values())


def _fixed_tables(a: Side, b: Side) -> Iterator[Difference]:
    """Tables that no training changes are part of the architecture."""
    first, second = a.parts.token_embed, b.parts.token_embed
    if first.positions == second.positions == "fixed" and a.roles[POSITIONS].shape == b.roles[POSITIONS].shape:
        tables = [side.read(POSITIONS)[first.prefix_tokens :] for side in (a, b)]
        if not same(tables[1], tables[0], NEARLY):
            place = Place(POSITIONS, line_behind("positions", a.sites), line_behind("positions", b.sites))
            yield Difference("fixed position table", "one", "another", Effect.TENSOR, (place,), (POSITIONS,))
    angles = [role for role in a.roles if role in b.roles and role.endswith((".rotary.cos", ".rotary.sin"))]
    angles = [role for role in angles if a.roles[role].names.isdisjoint(a.trainable)]  # learned ones are weights
    turned = [role for role in angles if not same(b.read(role), a.read(role), NEARLY)]
    if turned and a.parts.first_stream.tokens == b.parts.first_stream.tokens:
        changes = dict.fromkeys(_Change(f"{role.partition('.after_')[0]}.rotary", None, None) for role in turned)
        places, paths = _places(list(changes), a, b), tuple(change.path for change in changes)
        yield Difference("rotary angles", "one set", "another", Effect.STRUCTURE, places, paths)


def _readouts(pair: Pair) -> Iterator[Difference]:
    a, b = pair.a, pair.b
    for number, chains in enumerate(zip(a.parts.readouts, b.parts.readouts, strict=True)):
        kinds = [list(map(type, chain)) for chain in chains]
        if kinds[0] == kinds[1]:
            continue
        shared = len(commonprefix([[kind.__name__ for kind in chain] for chain in kinds]))
        lines = [
            side.sites.get(f"readouts.{number}.{min(shared, len(chain) - 1)}")
            or side.sites.get(f"blocks.{len(side.parts.blocks) - 1}.mlp_residual")
            for side, chain in zip((a, b), chains, strict=True)
        ]
        effect = Effect.OUTPUT if f"outputs.{number}" in (*a.tails, *b.tails) else Effect.STRUCTURE
        place = Place(f"readouts.{number}", *lines)
        yield Difference("readout", _in_words(chains[0]), _in_words(chains[1]), effect, (place,), (place.part,))
    for one in pair.unpaired:
        values = ("present", "absent") if one.label == a.label else ("absent", "present")
        yield Difference(f"output `{one.output}`", *values, Effect.OUTPUT if one.tensors else Effect.NONE, ())
