"""What a lock holds: all that could change under a checkpoint without making it fail to load."""

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from vitspec.config.lock import LEAST_DEPTH
from vitspec.measuring.case import ModelCase
from vitspec.numerics import noise
from vitspec.recovery.facts import default_facts, flatten, is_computed, part_facts, site_of
from vitspec.recovery.part import Part
from vitspec.results import Facts, Location
from vitspec.tracing.drawn_weights import MATRIX_GAIN, Overlapping, draw_like
from vitspec.tracing.graph import ancestors
from vitspec.tracing.replay import replay

SUMMARY = ("norm_eps", "activation")
# A signature moves less than this between machines, where a table or a constant is made in float32.
AGREEMENT = {"tables": 1e-3, "accepted": 1e-5, "computed": 1e-5}


@dataclass(frozen=True)
class Change:
    keys: list[str]
    pattern: str  # of the keys, with a star for the block
    before: object  # None if it is absent
    after: object

    @property
    def name(self) -> str:
        return self.pattern if len(self.keys) > 1 else self.keys[0]


def fingerprint(model: ModelCase) -> Facts:
    defaults = {f"defaults.{name}": value for name, value in model.defaults.items()}
    recovery = model.recovery
    recovery.require_read()
    facts = flatten(recovery.architecture) if recovery.architecture else part_facts(recovery.parts)
    accepted = {f"accepted.{part.name}": behaviour(part) for part in recovery.accepted}
    if model.built.least_depth:
        facts = {**facts, LEAST_DEPTH: model.built.least_depth}
    return {**facts, **accepted, **defaults, **dict(_tables(model)), **dict(_computations(model)), **_layouts(model)}


def changes(model: ModelCase, locked: Facts) -> list[tuple[str, Location | None]]:
    """Each change in words, with its line."""
    now = fingerprint(model)
    if readout_in_words(locked) != readout_in_words(now):
        # Steps are numbered, so one that comes or moves would show as a change in all that follow.
        seen = f"The readout was ({readout_in_words(locked)}), and is now ({readout_in_words(now)})."
        moved = next((key for key in now if key.endswith((".step", ".is")) and now[key] != locked.get(key)), "")
        kept = {key: fact for key, fact in locked.items() if not key.startswith(("readouts.", "layout."))}
        return [
            (seen, site_of(moved, model.recovery.sites)),
            *changes(model, kept | {key: now[key] for key in now if key.startswith("readouts.")}),
        ]
    whole = model.recovery.architecture
    defaults = default_facts(whole) if whole else part_facts(model.recovery.parts, defaults=True)
    return [_in_words(model, change) for change in differing(locked, now, defaults)]


def _in_words(model: ModelCase, change: Change) -> tuple[str, Location | None]:
    name, before, after = change.name, change.before, change.after
    seen = f"{name} was {'absent' if before is None else before}, and is now {'absent' if after is None else after}."
    location = site_of(change.keys[0].removeprefix("tables.").removeprefix("computed."), model.recovery.sites)
    if name.startswith("layout."):
        seen = (
            f"The elements of `{name.removeprefix('layout.')}` play other roles than before ({before} is now {after})."
        )
        location = _reader(model, name)
    for part in (part for part in model.recovery.accepted if name == f"accepted.{part.name}" and before is not None):
        return f"The accepted part `{part.name}` computes something else than before.", part.location
    return seen, location


def behaviour(part: Part) -> float:
    """One number for what a part computes, on noise and on weights that depend on nothing outside it."""
    generator, made = torch.Generator().manual_seed(0), {value for node in part.nodes for value in node.outputs}
    used = [value for node in part.nodes for value in node.inputs if value not in made]
    constants = [value for value in used if not value.varying]
    leaves = [*constants, *(value for node in ancestors(constants) for value in node.inputs)]
    given = {
        value: _stand_in(value.tensor, generator) for value in dict.fromkeys(leaves) if value.name and value.learned
    }
    given |= {value: noise(value.shape) for value in used if value.varying and value.is_floating_point()}
    result = replay([part.nodes[-1].output], given)[0].double().nan_to_num(0, 0, 0).flatten()
    size = float(result.square().mean().sqrt()) or 1
    return round(_signature(result) / size + math.log(size), 7)


def _stand_in(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Gains near 1 and matrices that keep their input's size, so that the first layer of many still shows."""
    if weight.squeeze().ndim > 1:
        return draw_like(torch.zeros(weight.shape), generator) / MATRIX_GAIN
    return draw_like((weight > 0.5).double(), generator)


def _signature(numbers: Tensor) -> float:
    signs = (torch.arange(len(numbers), dtype=torch.float64) ** 2).sin()
    return float(numbers @ signs / signs.norm())


def _tables(model: ModelCase) -> Iterator[tuple[str, float]]:
    """A signature of each table that no checkpoint carries, such as sin-cos positions or rotary angles."""
    saved, plain = model.built.model.state_dict().keys(), cache(partial(model.contents.draw, model.seed))
    for role, source in model.recovery.weights.items():
        if (
            source.names.isdisjoint(saved)
            and (source.pieces or source.fixed is not None)
            and not role.endswith(".kept")
        ):
            # Of a tensor that trains and is not saved, a lock holds the signature on a draw without overlaps.
            is_drawn = isinstance(model.weights, Overlapping) and source.names & model.contents.trainable
            yield f"tables.{role}", table_signature(source.read(plain() if is_drawn else model.weights))


def table_signature(table: Tensor) -> float:
    return round(_signature(table.nan_to_num(neginf=-1).flatten()), 4)


def _computations(model: ModelCase) -> Iterator[tuple[str, float]]:
    """A signature of how each computed weight is made, as by a weight norm or with the factor of a LoRA."""
    for role, source in model.recovery.weights.items():
        if is_computed(role, source):
            generator = torch.Generator().manual_seed(0)
            given = {
                name: _stand_in(model.weights[name], generator)
                for name in sorted(source.names & model.contents.trainable)
            }
            yield f"computed.{role}", round(_signature(source.read(model.weights | given).flatten()), 7)


def _pattern(name: str) -> str:
    return "layout." + re.sub(r"\d+(?=\.)", "N", name)


def _layouts(model: ModelCase) -> dict[str, str]:
    """For each of the model's tensors, a digest of the role of each element: it shows a change of packing."""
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
    roles = (role for role, source in model.recovery.weights.items() if pattern in map(_pattern, source.names))
    return site_of(next(roles, ""), model.recovery.sites)


def differing(earlier: Facts, later: Facts, defaults: Facts) -> list[Change]:
    """The same change in many blocks is one, and what merely follows from another is left out."""
    groups: dict[tuple[str, object, object], list[str]] = {}
    for key in {**earlier, **later}:
        before, after = earlier.get(key), later.get(key)
        if {before, after} == {None, defaults.get(key)}:
            continue  # an absent key reads as its default
        # A tensor that is renamed or gone fails to load, loudly, and an argument that is gone fails the call.
        optional = key.startswith(("layout.", "defaults.", "tables.")) and (before is None or after is None)
        if before != after and not optional and not _near(key, before, after):
            groups.setdefault((re.sub(r"^blocks\.\d+", "blocks.*", key), before, after), []).append(key)
    # The summary repeats facts of the first block, so it is named only if it alone differs.
    groups = {group: keys for group, keys in groups.items() if group[0] not in SUMMARY} or groups
    # A part that came or went is one change, not one for each of its fields; and it moves every layout with it.
    changed = [group for group in groups if None not in group[1:] and not group[0].startswith("layout.")]
    parts = [group for group in groups if "none" in group[1:] or group[0].endswith(".step")]
    shown = [*changed, *(group for group in parts if group not in changed)] or list(groups)
    return [Change(groups[group], *group) for group in shown]


def readout_in_words(facts: Facts) -> str:
    steps = [key.removesuffix("step") for key in facts if re.fullmatch(r"readouts\.0\.\d+\.step", key)]
    return ", ".join(str(facts.get(f"{step}is", facts[f"{step}step"])) for step in sorted(steps))


def _near(key: str, before: object, after: object) -> bool:
    most = AGREEMENT.get(key.partition(".")[0], 0)
    return isinstance(before, float) and isinstance(after, float) and abs(before - after) <= most
