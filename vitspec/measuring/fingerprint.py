"""The facts that a lock holds, and how two sets of facts differ.

They are all that is known by name and could change under a checkpoint without making it fail to load.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from vitspec.config.lock import LEAST_DEPTH, LEAST_SIDE, LIMITS
from vitspec.measuring.case import ModelCase
from vitspec.measuring.parameters import inputs_of_nodes
from vitspec.measuring.signatures import condensed, projected
from vitspec.naming import numberless
from vitspec.numerics import noise
from vitspec.recovery.facts import facts_of, site_of
from vitspec.recovery.measurements import MeasuredLimit
from vitspec.recovery.part import Part
from vitspec.recovery.wording import is_computed
from vitspec.results import Facts, Location
from vitspec.tracing.drawn_weights import MATRIX_GAIN, draw_like
from vitspec.tracing.graph import ancestors
from vitspec.tracing.replay import replay

SUMMARY = ("norm_eps", "activation")  # these facts repeat those of the first block
# A signature moves less than this between machines, where a table or a constant is made in float32.
AGREEMENT = {"tables": 1e-3, "accepted": 1e-5, "computed": 1e-5}


@dataclass(frozen=True)
class FactChange:
    """One difference between two sets of facts."""

    name: str  # the key, with a star for the block if it is the same in several
    key: str  # the first that differs, by which its line is found
    before: object  # None if it is absent
    after: object


def fingerprint(model: ModelCase) -> Facts:
    """Return the facts that a lock holds. Raise Unverified unless every part was read or is accepted."""
    recovery = model.recovery
    recovery.require_read()
    facts = dict(facts_of(recovery.listed))
    if model.built.least_depth:
        facts[LEAST_DEPTH] = model.built.least_depth
    if model.built.least_side:
        facts[LEAST_SIDE] = model.built.least_side
    for part in recovery.accepted:
        if part.nodes:
            facts[f"accepted.{part.name}"] = behaviour(part)
    for name, value in model.defaults.items():
        facts[f"defaults.{name}"] = value
    limits = sorted({limit.words for limit in recovery.measured(MeasuredLimit)})
    facts[LIMITS] = "; ".join(limits) or "none"
    facts.update(_tables(model))
    facts.update(_computations(model))
    facts.update(_layouts(model))
    return facts


def change_in_words(model: ModelCase, change: FactChange) -> tuple[str, Location | None]:
    """Tell of a fact that is not the one in the lock, and find its line."""
    name = change.name
    if name.startswith("layout."):
        tensor = name.removeprefix("layout.")
        seen = f"The elements of `{tensor}` play other roles than before ({change.before} is now {change.after})."
        return seen, _reader(model, name)
    if name == LIMITS:
        limits = model.recovery.measured(MeasuredLimit)
        new = [limit.location for limit in limits if limit.words not in str(change.before)]
        return f"The clamps and guards were {change.before}, and are now {change.after}.", new[0] if new else None
    for part in model.recovery.accepted:
        if name == f"accepted.{part.name}" and change.before is not None:
            return f"The accepted part `{part.name}` computes something else than before.", part.location
    before = "absent" if change.before is None else change.before
    after = "absent" if change.after is None else change.after
    role = change.key.removeprefix("tables.").removeprefix("computed.")
    return f"{name} was {before}, and is now {after}.", site_of(role, model.recovery.sites)


def behaviour(part: Part) -> float:
    """Return one number for what a part computes on noise. Its weights are drawn by their order, not by name."""
    made = set()
    for node in part.nodes:
        made.update(node.outputs)
    used = [value for value in inputs_of_nodes(part.nodes) if value not in made]
    constants = [value for value in used if not value.varying]
    generator = torch.Generator().manual_seed(0)
    given = {}
    for value in dict.fromkeys([*constants, *inputs_of_nodes(ancestors(constants))]):
        if value.name and value.learned:
            given[value] = _stand_in(value.tensor, generator)
    for value in used:
        if value.varying and value.is_floating_point():
            given[value] = noise(value.shape)
    try:
        (output,) = replay([part.nodes[-1].output], given)
    except (RuntimeError, IndexError):  # torch's own, where a shape depends on the numbers
        output = replay([part.nodes[-1].output], {})[0]
    return round(condensed(output), 7)


def _stand_in(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Draw gains near 1, and matrices that keep their input's size, so that the first layer of many still shows."""
    if weight.squeeze().ndim > 1:
        return draw_like(torch.zeros(weight.shape), generator) / MATRIX_GAIN
    return draw_like((weight > 0.5).double(), generator)


def _tables(model: ModelCase) -> Iterator[tuple[str, float]]:
    """Yield a signature of each table that no checkpoint carries, such as sin-cos positions or rotary angles."""
    saved = model.built.model.state_dict().keys()
    plain_draw = cache(partial(model.contents.draw, model.seed))
    for role, source in model.recovery.weights.items():
        exists = source.pieces or source.fixed is not None
        if exists and source.names.isdisjoint(saved) and not role.endswith(".kept"):
            # Of a tensor that trains and is not saved, a lock holds the signature on a draw without overlaps.
            overlaps = model.weights.overlap and source.names & model.contents.trainable
            weights = plain_draw() if overlaps else model.weights
            yield f"tables.{role}", table_signature(source.read(weights))


def table_signature(table: Tensor) -> float:
    return round(projected(table.nan_to_num(neginf=-1).flatten()), 4)


def _computations(model: ModelCase) -> Iterator[tuple[str, float]]:
    """Yield a signature of how each computed weight is made, as by a weight norm or with the factor of a LoRA."""
    for role, source in model.recovery.weights.items():
        if is_computed(role, source):
            generator = torch.Generator().manual_seed(0)
            names = sorted(source.names & model.contents.trainable)
            given = {name: _stand_in(model.weights[name], generator) for name in names}
            yield f"computed.{role}", round(projected(source.read(model.weights | given).flatten()), 7)


def _pattern(name: str) -> str:
    return "layout." + numberless(name)


def _layouts(model: ModelCase) -> dict[str, str]:
    """Return a digest of the roles of the elements of each of the model's tensors. It shows a change of packing."""
    digests: dict[str, hashlib._Hash] = {}
    for role, source in sorted(model.recovery.weights.items()):
        for piece in source.pieces:
            if isinstance(piece.origin, str) and piece.origin in model.contents.trainable:
                digest = digests.setdefault(_pattern(piece.origin), hashlib.sha256())
                offset = source.fixed is not None and len(source.shape) == 1
                digest.update(f"{role} {piece.origin} {offset}".encode())
                digest.update(piece.index.clamp(min=-1).numpy().astype("<i8").tobytes())
    return {name: digest.hexdigest()[:8] for name, digest in digests.items()}


def _reader(model: ModelCase, pattern: str) -> Location | None:
    """Find the line of the first role that a tensor of this pattern plays."""
    roles = [role for role, source in model.recovery.weights.items() if pattern in map(_pattern, source.names)]
    return site_of(roles[0] if roles else "", model.recovery.sites)


def differing(earlier: Facts, later: Facts, defaults: Facts) -> list[FactChange]:
    """List how two sets of facts differ, as briefly as it can be told. An absent fact reads as in `defaults`.

    The same change in many blocks is one, and what merely follows from another is left out:

        {"blocks.0.attn.heads": 2, "blocks.1.attn.heads": 2} and the same with 4
        give [Change("blocks.*.attn.heads", "blocks.0.attn.heads", 2, 4)]
    """
    readout = _readout_change(earlier, later)
    if readout is None:
        return _changes_by_key(earlier, later, defaults)
    # Steps are numbered, so one that comes or moves would show as a change in all that follow, and in the layouts.
    told = ("readouts.", "layout.")
    earlier = {key: fact for key, fact in earlier.items() if not key.startswith(told)}
    later = {key: fact for key, fact in later.items() if not key.startswith(told)}
    return [readout, *_changes_by_key(earlier, later, defaults)]


def _readout_change(earlier: Facts, later: Facts) -> FactChange | None:
    """Return the change in the steps that give the main output, as one, or None if they are the same."""
    before, after = _readout_in_words(earlier), _readout_in_words(later)
    if before == after:
        return None
    steps = [key for key in {**earlier, **later} if re.fullmatch(r"readouts\.0\.\d+\.(step|is)", key)]
    moved = [key for key in steps if earlier.get(key) != later.get(key)]
    return FactChange("The readout", moved[0], f"({before})", f"({after})")


def _changes_by_key(earlier: Facts, later: Facts, defaults: Facts) -> list[FactChange]:
    groups: dict[tuple[str, object, object], list[str]] = {}
    for key in {**earlier, **later}:
        before, after = earlier.get(key), later.get(key)
        if _is_a_change(key, before, after, defaults.get(key)):
            pattern = re.sub(r"^blocks\.\d+", "blocks.*", key)
            groups.setdefault((pattern, before, after), []).append(key)
    found = []
    for (pattern, old, new), keys in groups.items():
        found.append(FactChange(pattern if len(keys) > 1 else keys[0], keys[0], old, new))
    # The summary is named only if it alone differs.
    found = [change for change in found if change.key not in SUMMARY] or found
    # A part that came or went is one change, not one for each of its fields; and it moves every layout with it.
    of_values, of_parts = [], []
    for change in found:
        facts = (change.before, change.after)
        if None not in facts and not change.key.startswith("layout."):
            of_values.append(change)
        elif "none" in facts or change.key.endswith(".step"):
            of_parts.append(change)
    return of_values + of_parts or found


def _is_a_change(key: str, before: object, after: object, default: object) -> bool:
    if before == after or {before, after} == {None, default}:
        return False
    if before is None or after is None:
        # A tensor that is renamed or gone fails to load, loudly, and an argument that is gone fails the call.
        return not key.startswith(("layout.", "defaults.", "tables."))
    if isinstance(before, float) and isinstance(after, float):
        is_near = abs(before - after) <= AGREEMENT.get(key.partition(".")[0], 0)
        return not is_near
    return True


def _readout_in_words(facts: Facts) -> str:
    steps = [key.removesuffix(".step") for key in facts if re.fullmatch(r"readouts\.0\.\d+\.step", key)]
    return ", ".join(str(facts.get(f"{step}.is", facts[f"{step}.step"])) for step in sorted(steps))
