"""How two architectures differ, and what each difference means for a port."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeGuard

from vitspec.naming import folded
from vitspec.numerics import same
from vitspec.port_results import Difference, Effect, Place
from vitspec.porting.pairing import Pair, is_alike, tail
from vitspec.porting.role_kinds import is_bias, is_rotary_table, rotary_path
from vitspec.porting.sides import POSITIONS, Side
from vitspec.recovery.facts import line_behind
from vitspec.reference import parts as specs
from vitspec.reference.architecture import Architecture, stored_fields
from vitspec.reference.part_list import PartList
from vitspec.reference.windows import Windows
from vitspec.results import Location, size_in_words
from vitspec.tolerances import NEARLY

_GELUS = ("gelu", "gelu_tanh", "quick_gelu")

# These go by the name of a spec's field. A difference in any other field is one of structure, which no port bridges.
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
_BIAS_WORDS = {specs.NormSpec: "norm bias", specs.PatchSpec: "patch bias", specs.DenseSpec: "head bias"}
_STEP_WORDS = {specs.PoolSpec: "pooling", specs.ActivationSpec: "activation"}


@dataclass(frozen=True)
class _UnequalField:
    """One path into the architecture, such as "blocks.0.attn.heads", at which A and B have other values."""

    path: str
    a: Any
    b: Any
    owners: tuple[Any, Any] = (None, None)  # the specs that hold the two values

    @property
    def name(self) -> str:
        """The field's name in its spec, or its number in a chain of steps."""
        return self.path.rpartition(".")[2]

    @property
    def owner_path(self) -> str:
        return self.path.rpartition(".")[0]


def differences(pair: Pair, made_up_for: Collection[str] = ()) -> list[Difference]:
    """List how two architectures differ, in the order of the forward pass. The same change in many places is one.

    `made_up_for` has the paths at which the weights are known to make up for the change.
    """
    a, b = pair.a, pair.b
    groups: dict[tuple[str, str, str, Effect], list[_UnequalField]] = {}
    for field in _fields_to_report(a, b):
        effect = Effect.REWRITE if field.path in made_up_for else _effect(field)
        key = _name_in_words(field), _value_in_words(field.a), _value_in_words(field.b), effect
        groups.setdefault(key, []).append(field)

    found = []
    for (what, in_a, in_b, effect), fields in groups.items():
        paths = tuple(field.path for field in fields)
        found.append(Difference(what, in_a, in_b, effect, _places(paths, a, b), paths, wanted=fields[0].a))
    for difference in (
        *_cores(a, b),
        *_fixed_positions(a, b),
        *_rotary_angles(a, b),
        *_readouts(a, b),
        *_unpaired_outputs(pair),
    ):
        if difference.paths and all(path in made_up_for for path in difference.paths):
            difference = replace(difference, effect=Effect.REWRITE)
        found.append(difference)
    return found


def renumbers_steps(path: str) -> bool:
    """Tell whether a difference at a path is between chains of other steps. A role below it means two things, then."""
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
    return a.has_rounded_cores or any(_is_rounding(field) for field in _unequal_fields(a, b))


def value_at(parts: PartList, path: str) -> Any:
    """Return what a whole model has at the path of a difference."""
    return Architecture.of(parts).value_at(path)


def norms_of(parts: PartList) -> dict[str, specs.NormSpec]:
    """Find each norm of a whole model, or of the branches that were read of any other, by its path."""
    if parts.is_whole:
        return _norms_within("", Architecture.of(parts))
    norms: dict[str, specs.NormSpec] = {}
    for path, branch in parts.branches.items():
        norms.update(_norms_within(path, branch.body))
        norms.update(_norms_within(f"{path}_residual", branch.residual))
    return norms


def _norms_within(path: str, item: Any) -> dict[str, specs.NormSpec]:
    """Find each norm, by its path, in a spec or a tuple of specs that lies at `path`."""
    norms = {}
    if isinstance(item, specs.NormSpec):
        norms[path] = item
    if isinstance(item, tuple):
        for number, inner in enumerate(item):
            norms.update(_norms_within(_below(path, number), inner))
    elif is_dataclass(item) and not isinstance(item, specs.CoreSpec):
        for field in stored_fields(item):
            norms.update(_norms_within(_below(path, field.name), field.value))
    return norms


def _below(path: str, name: str | int) -> str:
    return f"{path}.{name}" if path else str(name)


def _fields_to_report(a: Side, b: Side) -> list[_UnequalField]:
    """List the unequal fields, without roundings and without sizes that follow from another and would bury it."""
    reported = []
    if len(a.parts.blocks) != len(b.parts.blocks):
        reported.append(_UnequalField("depth", len(a.parts.blocks), len(b.parts.blocks)))
    fields = [field for field in _unequal_fields(a, b) if not (_is_rounding(field) or field.path in a.unmatched_cores)]
    paths = {field.path for field in fields}
    for field in fields:
        if field.name == "reads" and f"{field.owner_path}.steps" in paths:
            continue
        if field.name in ("value_size", "scale") and f"{field.owner_path}.head_size" in paths:
            continue
        reported.append(field)
    return reported


def _unequal_fields(a: Side, b: Side) -> Iterator[_UnequalField]:
    return _walk("", Architecture.of(a.parts), Architecture.of(b.parts))


def _walk(path: str, a: Any, b: Any, owners: tuple[Any, Any] = (None, None)) -> Iterator[_UnequalField]:
    """Descend into two values side by side, and yield the deepest paths at which they differ.

    `a` and `b` lie at `path` in the two architectures, as fields of the specs `owners`. Two specs of one kind are
    compared field by field, and two tuples of parts item by item. The descent ends at anything else: a number, a size
    such as (16, 16), an activation, or two values of different kinds. For example:

        A has                       B has                       the path that is yielded
        12 heads                    6 heads                     blocks.0.attn.heads
        GELU                        ReLU                        blocks.0.mlp.activation
        a norm before the blocks    none                        input_norm
        patches of (16, 16)         (8, 8)                      patch_size
        (norm, linear) in front     (linear, norm)              blocks.2.before

    In the last row the steps cannot be paired, so the chain differs as a whole. Its norms are still paired in their
    order, and another eps among them is yielded as well.
    """
    if a == b:
        return
    if _have_same_fields(a, b):
        for ours, theirs in zip(stored_fields(a), stored_fields(b), strict=True):
            yield from _walk(_below(path, ours.name), ours.value, theirs.value, (a, b))
    elif _are_tuples_of_parts(a, b):
        yield from _walk_tuples(path, a, b, owners)
    else:
        yield _UnequalField(path, a, b, owners)
        yield from _shifts_within(path, a, b)


def _walk_tuples(path: str, a: tuple[Any, ...], b: tuple[Any, ...], owners: tuple[Any, Any]) -> Iterator[_UnequalField]:
    """Compare two chains of steps, or two tuples of blocks or of chains. Go item by item if the items can be paired."""
    depth = len(path.split("."))
    is_chain = not any(isinstance(item, tuple | specs.BlockSpec) for item in (*a, *b))
    if is_chain and not (is_alike(a, b) or tail(a, b) or tail(b, a)):
        if depth > 2:  # `_readouts` tells of the outermost, such as "readouts.0"
            yield _UnequalField(path, a, b, owners)
        yield from _shifts_within(path, a, b)
    elif not is_chain and len(a) != len(b) and depth > 1:  # "blocks" and "readouts" are counted elsewhere
        yield _UnequalField(path, len(a), len(b), owners)
    else:
        for number, (ours, theirs) in enumerate(zip(a, b, strict=False)):
            yield from _walk(_below(path, number), ours, theirs)


def _have_same_fields(a: Any, b: Any) -> bool:
    """Tell whether two specs are of one kind, and so can be compared field by field."""
    if (
        type(a) is not type(b)
        or not is_dataclass(a)
        or isinstance(a, specs.ActivationSpec | specs.PoolSpec | specs.CoreSpec)
    ):
        return False
    return [field.name for field in stored_fields(a)] == [field.name for field in stored_fields(b)]


def _are_tuples_of_parts(a: Any, b: Any) -> bool:
    """Tell whether two values are tuples other than sizes, which are compared whole."""
    if not (isinstance(a, tuple) and isinstance(b, tuple)):
        return False
    return not all(isinstance(item, int) for item in (*a, *b))


def _shifts_within(path: str, a: Any, b: Any) -> Iterator[_UnequalField]:
    """Pair the norms of two values in order, so that merged or moved steps hide no other eps. The paths are B's."""
    ours, theirs = _norms_within(path, a), _norms_within(path, b)
    if len(ours) != len(theirs):
        return
    for our_norm, (path_in_b, their_norm) in zip(ours.values(), theirs.items(), strict=True):
        for field in _walk(path_in_b, our_norm, their_norm):
            if _effect(field) is Effect.SHIFT:
                yield field


def _is_rounding(field: _UnequalField) -> bool:
    a, b = field.a, field.b
    if isinstance(a, specs.ActivationSpec) and isinstance(b, specs.ActivationSpec):
        return a.name == b.name
    return isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=NEARLY)


def _effect(field: _UnequalField) -> Effect:
    """Decide what an unequal field means for a port."""
    if field.name == "key_bias" and all(attention.key_bias_is_idle for attention in field.owners):
        return Effect.NONE
    if field.name in _SHIFTS or (is_gelu(field.a) and is_gelu(field.b)):
        return Effect.SHIFT
    if field.name in _TENSORS or is_bias(field.name):
        return Effect.TENSOR
    return Effect.STRUCTURE


def is_gelu(value: Any) -> TypeGuard[specs.ActivationSpec]:
    """Tell whether a value is the spec of some flavour of GELU."""
    return isinstance(value, specs.ActivationSpec) and value.name in _GELUS


def _name_in_words(field: _UnequalField) -> str:
    if field.name == "bias":
        return _BIAS_WORDS.get(type(field.owners[0]), "bias")
    if field.name.isdigit():
        return _STEP_WORDS.get(type(field.a), "readout")
    return _WORDS.get(field.name, field.name.replace("_", " "))


def _value_in_words(value: Any) -> str:
    match value:
        case None | False:
            return "absent"
        case True:
            return "present"
        case float():
            return f"{value:.7g}"
        case specs.NormSpec():
            return "LayerNorm" if value.kind == "layer" else "RMSNorm"
        case specs.HeadNormSpec():
            return _value_in_words(value.norm)
        case specs.AverageSpec():
            return f"the average of {len(value.heads)} heads"
        case specs.PartSpec() | Windows():
            return value.words() or "present"
        case (int(), *_):
            return size_in_words(value)
        case tuple():
            steps = ", ".join(_value_in_words(step) for step in value)
            return f"({steps or 'the tokens as they are'})"
    return str(value)


def _places(paths: Sequence[str], a: Side, b: Side) -> tuple[Place, ...]:
    """Find the lines behind the paths in both models. Paths with the same two lines, as in a loop, share a place."""
    by_lines: dict[tuple[str, str], list[Place]] = {}
    for path in paths:
        place = Place(path, line_behind(path, a.sites), line_behind(path, b.sites))
        by_lines.setdefault((str(place.in_a), str(place.in_b)), []).append(place)
    merged = []
    for places in by_lines.values():
        merged.append(replace(places[0], part=folded(place.part for place in places)))
    return tuple(merged)


def undecided_cores(side: Side) -> list[str]:
    """Say of the cores that could be neither matched nor told apart why that is."""
    by_reason: dict[str, list[str]] = {}
    for path, found in side.unmatched_cores.items():
        if not found.is_certain:
            by_reason.setdefault(found.reason, []).append(path)
    return [f"The cores of {folded(paths)} could not be compared: {reason}." for reason, paths in by_reason.items()]


def _cores(a: Side, b: Side) -> Iterator[Difference]:
    """Report the cores that are other functions, at the lines where they part, and where they stand."""
    by_lines: dict[str, list[str]] = {}
    for path, found in a.unmatched_cores.items():
        if found.is_certain:
            by_lines.setdefault(f"{path.rpartition('.')[2]} {[str(line) for line in found.lines]}", []).append(path)
    for paths in by_lines.values():
        found, (standing, *_) = a.unmatched_cores[paths[0]], _places(paths, a, b)
        parting = Place(standing.part, found.lines[0] or standing.in_a, found.lines[1] or standing.in_b)
        in_one_function = (
            parting.in_b is None or standing.in_b is None or parting.in_b.function == standing.in_b.function
        )
        places = (parting,) if in_one_function else (parting, standing)
        kind = "MLP" if paths[0].endswith("mlp") else "attention"
        yield Difference(
            f"core of the {kind} ({found.reason})", "one function", "another", Effect.STRUCTURE, places, tuple(paths)
        )


def _fixed_positions(a: Side, b: Side) -> Iterator[Difference]:
    """Compare two position tables that no training changes, since such tables are part of the architecture."""
    are_fixed = a.parts.token_embed.positions == b.parts.token_embed.positions == "fixed"
    if not are_fixed or a.roles[POSITIONS].shape != b.roles[POSITIONS].shape:
        return
    patches = slice(a.parts.prefix_tokens, None)
    if not same(b.read(POSITIONS)[patches], a.read(POSITIONS)[patches], NEARLY):
        place = Place(POSITIONS, line_behind("positions", a.sites), line_behind("positions", b.sites))
        yield Difference("fixed position table", "one", "another", Effect.TENSOR, (place,), (POSITIONS,))


def _rotary_angles(a: Side, b: Side) -> Iterator[Difference]:
    """Compare the fixed rotary angles, which are part of the architecture. Learned ones are weights."""
    turned = []
    for role, source in a.roles.items():
        is_fixed = is_rotary_table(role) and source.names.isdisjoint(a.trainable)
        if is_fixed and role in b.roles and not same(b.read(role), a.read(role), NEARLY):
            turned.append(rotary_path(role))
    if turned and a.parts.first_stream.tokens == b.parts.first_stream.tokens:
        paths = tuple(dict.fromkeys(turned))
        yield Difference("rotary angles", "one set", "another", Effect.STRUCTURE, _places(paths, a, b), paths)


def _readouts(a: Side, b: Side) -> Iterator[Difference]:
    """Report each pair of readouts that take other kinds of steps, at the first step where they part."""
    for number, (ours, theirs) in enumerate(zip(a.parts.readouts, b.parts.readouts, strict=True)):
        if is_alike(ours, theirs):
            continue
        shared = 0
        while shared < min(len(ours), len(theirs)) and type(ours[shared]) is type(theirs[shared]):
            shared += 1
        path = f"readouts.{number}"
        place = Place(path, _line_of_step(a, number, shared), _line_of_step(b, number, shared))
        differs_in_tail = f"outputs.{number}" in (*a.tails, *b.tails)
        effect = Effect.OUTPUT if differs_in_tail else Effect.STRUCTURE
        yield Difference("readout", _value_in_words(ours), _value_in_words(theirs), effect, (place,), (path,))


def _line_of_step(side: Side, readout: int, step: int) -> Location | None:
    """Find the line of a readout's step. The last step stands in if the readout is shorter, or else the last block."""
    last_step = len(side.parts.readouts[readout]) - 1
    last_block = len(side.parts.blocks) - 1
    line = side.sites.get(f"readouts.{readout}.{min(step, last_step)}")
    return line or side.sites.get(f"blocks.{last_block}.mlp_residual")


def _unpaired_outputs(pair: Pair) -> Iterator[Difference]:
    """Report each output that only one side has. It matters only if it has tensors of its own."""
    for unpaired in pair.unpaired:
        what = f"output `{unpaired.output}`"
        effect = Effect.OUTPUT if unpaired.tensors else Effect.NONE
        if unpaired.label == pair.a.label:
            yield Difference(what, "present", "absent", effect, ())
        else:
            yield Difference(what, "absent", "present", effect, ())
