"""Compare two models that were read whole, each on its own weights. What happens inside a part is free."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from vitspec.naming import dtype_name, some
from vitspec.port_results import Comparison, Difference, Effect, PartDifference, StageError
from vitspec.porting.by_part import (
    PATCHES,
    TOKENS,
    Level,
    PartResult,
    boundaries,
    compare_on_streams,
    place_of,
    stages_of,
    undone_later,
)
from vitspec.porting.differences import differences, renumbers_steps, with_shifts_undone
from vitspec.porting.folds import wrong_tensors
from vitspec.porting.mismatches import roundings
from vitspec.porting.pairing import Pair
from vitspec.porting.rounding import ROUNDED, half_of
from vitspec.porting.runs import SideRun, doubts, ignores_images, returned_errors, stage_errors
from vitspec.porting.sides import Progress, Side
from vitspec.porting.transfer import errors_by_role, is_exact_copy, unmatched
from vitspec.tolerances import TOLERANCE

_OTHER_IMAGE = 10  # how much more the same rounding may move the output for another image
_NEW_IN_MAPS = 30  # times the error of the stream that enters, which the maps may inherit
_NO_EARLIER = 1e3  # the embedding inherits nothing, so its own error, this many times smaller, stands in
_NAMED_PARTS = 4  # two unrelated checkpoints differ in every part, and naming a tensor's fault is slow


@dataclass(frozen=True)
class _Parts:
    """How each part compares on the same input. A part is known by the boundary at which it ends."""

    results: Mapping[str, PartResult]
    undone: set[str]  # the parts of a rewrite that spans several
    unequal: Sequence[str]  # the roles in which the weights differ

    @property
    def known(self) -> list[str]:
        return list(self.results)

    def level(self, name: str) -> Level:
        return Level.SAME if name in self.undone else self.results[name].level

    def at(self, level: Level) -> list[str]:
        return [name for name in self.results if self.level(name) is level]

    def levels_of(self, role: str) -> set[Level]:
        return {self.level(name) for name in stages_of(role, self.known)}

    def makes_up_for(self, path: str) -> bool:
        """Tell whether the weights make up for the change of architecture at a path.

        Only other weights can do that, and only in a part that shows anything.
        """
        names = stages_of(path, self.known)
        for name in names:
            result = self.results[name]
            is_rewritten = any(name in stages_of(role, self.known) for role in self.unequal)
            if self.level(name) is Level.REAL or not result.responds:
                return False
            if not is_rewritten and result.error > TOLERANCE:
                return False
        return bool(names)


def on_own_weights(
    comparison: Comparison, pair: Pair, images: Tensor, ours: SideRun, theirs: SideRun, progress: Progress
) -> Comparison:
    """Find where two models diverge, and why.

    A part has a cause of its own if it really differs on the same input, or if its architecture differs and the weights
    do not make up for that. The first such part is where the two diverge. If there is none, it is the first that half
    precision has moved.
    """
    a, b = pair.a, pair.b
    found = differences(pair)
    changed = _paths(found, Effect.TENSOR, Effect.STRUCTURE)
    stages = {stage.name: stage for stage in stage_errors(ours.stages, theirs.stages)}
    known = boundaries(stages)
    errors = errors_by_role(a, b)
    is_copy = is_exact_copy(a, b, errors)
    if changed or not is_copy:
        progress("Comparing part by part")
        # A shift is told by itself, and would hide what else is wrong in its part.
        parts = _by_part(a, with_shifts_undone(b, found), images, (ours, theirs), stages, errors, changed)
    else:
        parts = _Parts(dict.fromkeys(known, PartResult(Level.SAME, 0.0)), set(), unmatched(errors))

    found = differences(pair, [path for path in changed if parts.makes_up_for(path)])
    deciding = (Effect.SHIFT, Effect.OUTPUT, Effect.STRUCTURE)
    real = parts.at(Level.REAL)
    own_cause = set(real)
    for path in _paths(found, *deciding):
        own_cause.update(stages_of(path, known))
    suspects = [name for name in known if name in own_cause] or parts.at(Level.HALF)

    outputs = returned_errors(a, ours, theirs)
    tolerance = TOLERANCE if is_copy else ROUNDED
    if not (is_copy or suspects):  # all is rounding, and the references show how far that has grown
        grown = max((stages[output.name].error for output in outputs), default=0)
        tolerance = max(ROUNDED, _OTHER_IMAGE * grown)
    if suspects:
        diverges: StageError | None = _sharpened(suspects[0], stages)
    else:
        diverges = next((output for output in outputs if output.error > tolerance), None)

    rounded = [] if real else [role for role in parts.unequal if Level.HALF in parts.levels_of(role)]
    half = half_of([*a.tensors(rounded), *b.tensors(rounded)])
    return replace(
        comparison,
        differences=tuple(found),
        decisive=tuple(difference for difference in found if difference.effect in deciding),
        parts=tuple(_part_differences(pair, parts, stages, changed)),
        roundings=tuple(roundings(a, b, rounded)),
        stages=tuple(stages.values()),
        consequences=tuple(_consequences(known, own_cause, stages, tolerance)),
        outputs=tuple(outputs),
        diverges=diverges,
        tolerance=tolerance,
        explained_by=dtype_name(half) if half and not own_cause else None,
        doubts=tuple(doubts(a, b, ours, theirs)),
        is_blind=ignores_images(ours.returned) and ignores_images(theirs.returned),
        notes=(*comparison.notes, *_notes(b, parts)),
    )


def _paths(found: Sequence[Difference], *effects: Effect) -> list[str]:
    paths: list[str] = []
    for difference in found:
        if difference.effect in effects:
            paths += difference.paths
    return paths


def _by_part(
    a: Side,
    b: Side,
    images: Tensor,
    runs: tuple[SideRun, SideRun],
    stages: Mapping[str, StageError],
    errors: Mapping[str, float],
    changed: Sequence[str],
) -> _Parts:
    """Compare each part on A's streams. That a later part undoes an earlier one may show only on B's streams."""
    stream_errors = {name: stage.error for name, stage in stages.items()}
    ours = {name: runs[0].stages[name] for name in boundaries(stages)}
    results = compare_on_streams(a, b, images, ours, errors, changed)
    parts = _Parts(results, undone_later(results, stream_errors), unmatched(errors))
    outputs_agree = all(error <= ROUNDED for name, error in stream_errors.items() if name.startswith("outputs."))
    if not (parts.at(Level.REAL) and outputs_agree):
        return parts
    theirs = {name: runs[1].stages[name] for name in boundaries(stages)}
    undone_in_b = undone_later(compare_on_streams(b, a, images, theirs, errors, changed), stream_errors)
    return replace(parts, undone=parts.undone | undone_in_b)


def _part_differences(
    pair: Pair, parts: _Parts, stages: Mapping[str, StageError], changed: Sequence[str]
) -> list[PartDifference]:
    """Describe each part that really differs, and name the wrong tensors of the first few."""
    a, b = pair.a, pair.b
    renumbered = tuple(f"{path}." for path in changed if renumbers_steps(path))
    found = []
    for number, name in enumerate(parts.at(Level.REAL)):
        stage = _sharpened(name, stages).name if name == TOKENS else name
        left_out = (*renumbered, "patch_embed.") if stage == TOKENS else renumbered  # the patches agree, then
        roles = []
        for role in dict.fromkeys([*a.roles, *b.roles]):
            if name in stages_of(role, parts.known) and not role.startswith(left_out):
                roles.append(role)
        wrong = wrong_tensors(a, b, roles, parts.unequal) if number < _NAMED_PARTS else ()
        found.append(PartDifference(place_of(stage, a, b), stage, parts.results[name].error, tuple(wrong)))
    return found


def _sharpened(name: str, stages: Mapping[str, StageError]) -> StageError:
    """Return the stage inside a part, its patches or its attention maps, if the difference shows there already."""
    inner_name = PATCHES if name == TOKENS else name.replace(".attended", ".attn.maps")
    inner = stages.get(inner_name, stages[name])
    known = boundaries(stages)
    place = known.index(name)
    inherited = stages[known[place - 1]].error if place else stages[name].error / _NO_EARLIER
    return inner if inner.error > max(ROUNDED, _NEW_IN_MAPS * inherited) else stages[name]


def _consequences(
    known: Sequence[str], own_cause: set[str], stages: Mapping[str, StageError], tolerance: float
) -> list[str]:
    """List the boundaries at which the streams differ only because an earlier part does."""
    found = []
    has_begun = False
    for name in known:
        if name in own_cause:
            has_begun = True
        elif has_begun and stages[name].error > tolerance:
            found.append(name)
    return found


def _notes(b: Side, parts: _Parts) -> list[str]:
    harmless: list[str] = []
    for role in parts.unequal:
        if role in b.roles and parts.levels_of(role) <= {Level.SAME}:
            harmless += b.names(role)
    notes = []
    if harmless:
        names = some(list(dict.fromkeys(harmless)))
        notes.append(f"These tensors differ to no effect, as after a fold or a reordering: {names}.")
    across = [name for name in parts.known if name in parts.undone]
    if across:
        first, last = across[0], across[-1]
        notes.append(f"A rewrite spans several parts: the streams part at `{first}`, and agree again at `{last}`.")
    return notes
