"""Compare two models that were read whole, each on its own weights. What happens inside a part is free."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from vitspec.naming import dtype_name, some
from vitspec.port_results import Comparison, Effect, PartDifference, StageError
from vitspec.porting.boundaries import PATCHES, TOKENS, boundaries, place_of, stages_of
from vitspec.porting.by_part import Level, PartResult, compare_parts, undone_later
from vitspec.porting.differences import differences, renumbers_steps, with_shifts_undone
from vitspec.porting.folds import wrong_tensors
from vitspec.porting.measuring import Run, doubts, ignores_images, returned_errors, stage_errors
from vitspec.porting.mismatches import roundings
from vitspec.porting.pairing import Pair
from vitspec.porting.rounding import ROUNDED, half_of
from vitspec.porting.sides import Progress, Side
from vitspec.porting.transfer import errors_by_role, is_exact_copy, unmatched
from vitspec.results import TOLERANCE

_OTHER_IMAGE = 10  # how much more the same rounding may move the output for another image
_NEW_IN_MAPS = 30  # times the error of the stream that enters, which the maps may inherit
_NO_EARLIER = 1e3  # the embedding inherits nothing, so its own error, this many times smaller, stands in
_NAMED_PARTS = 4  # two unrelated checkpoints differ in every part, and naming a tensor's fault is slow


def on_own_weights(
    comparison: Comparison, pair: Pair, images: Tensor, ours: Run, theirs: Run, progress: Progress
) -> Comparison:
    """A part has a cause of its own if it really differs on the same input, or its architecture does for good.

    The first such part is where the two diverge. If there is none, it is the first that half precision has moved.
    """
    a, b, found = pair.a, pair.b, differences(pair)
    stages = {one.name: one for one in stage_errors(ours.stages, theirs.stages)}
    errors = errors_by_role(a, b)
    is_copy = is_exact_copy(a, b, errors)
    known, unequal = boundaries(stages), unmatched(errors)
    changed = [path for one in found if one.effect in (Effect.TENSOR, Effect.STRUCTURE) for path in one.paths]
    results, across = dict.fromkeys(known, PartResult(Level.SAME, 0)), set[str]()
    if changed or not is_copy:
        progress("Comparing part by part")
        # A shift is told by itself, and would hide what else is wrong in its part.
        unshifted = replace(b, architecture=with_shifts_undone(b.architecture, found))
        results, across = _by_part(a, unshifted, images, (ours, theirs), stages, errors, changed)
    levels = {name: Level.SAME if name in across else one.level for name, one in results.items()}
    real, halves = ([name for name in known if levels[name] is level] for level in (Level.REAL, Level.HALF))
    rewritten = {name for role in unequal for name in stages_of(role, known)}

    def makes_up(name: str) -> bool:
        """Only other weights can make up for another architecture, and only in a part that shows anything."""
        result = results[name]
        return name not in real and result.responds and (name in rewritten or result.error <= TOLERANCE)

    found = differences(pair, [path for path in changed if (at := stages_of(path, known)) and all(map(makes_up, at))])
    decisive = [one for one in found if one.effect in (Effect.SHIFT, Effect.OUTPUT, Effect.STRUCTURE)]
    own_cause = {*real, *(name for one in decisive for path in one.paths for name in stages_of(path, known))}
    first = next((name for name in known if name in own_cause), next(iter(halves), None))
    outputs = returned_errors(a, ours, theirs)
    grown = max((stages[one.name].error for one in outputs), default=0) * _OTHER_IMAGE * (first is None)
    tolerance = TOLERANCE if is_copy else max(ROUNDED, grown)
    stray = next((one for one in outputs if one.error > tolerance), None)
    rounded = [role for role in unequal if set(stages_of(role, known)) & set(halves) and not real]
    harmless = [role for role in unequal if all(levels[name] is Level.SAME for name in stages_of(role, known))]
    half = half_of([*a.tensors(rounded), *b.tensors(rounded)])
    return replace(
        comparison,
        differences=tuple(found),
        decisive=tuple(decisive),
        parts=tuple(_parts(pair, real, results, stages, unequal, changed)),
        roundings=tuple(roundings(a, b, rounded)),
        stages=tuple(stages.values()),
        consequences=tuple(_consequences(known, own_cause, stages, tolerance)),
        outputs=tuple(outputs),
        diverges=_sharpened(first, stages) if first else stray,
        tolerance=tolerance,
        explained_by=dtype_name(half) if half and not own_cause else None,
        doubts=tuple(doubts(a, b, ours, theirs)),
        is_blind=ignores_images(ours.returned) and ignores_images(theirs.returned),
        notes=(*comparison.notes, *_notes(b, harmless, [name for name in known if name in across])),
    )


def _by_part(
    a: Side,
    b: Side,
    images: Tensor,
    runs: tuple[Run, Run],
    stages: Mapping[str, StageError],
    errors: Mapping[str, float],
    changed: Sequence[str],
) -> tuple[dict[str, PartResult], set[str]]:
    """Each part on A's streams, and those that a later one undoes. That may show only on B's streams."""
    stream_errors = {name: one.error for name, one in stages.items()}
    ours, theirs = ({name: one.stages[name] for name in boundaries(stream_errors)} for one in runs)
    results = compare_parts(a, b, images, ours, errors, changed)
    across = undone_later(results, stream_errors)
    is_left = any(one.level is Level.REAL and name not in across for name, one in results.items())
    if is_left and all(error <= ROUNDED for name, error in stream_errors.items() if name.startswith("outputs.")):
        across |= undone_later(compare_parts(b, a, images, theirs, errors, changed), stream_errors)
    return results, across


def _parts(
    pair: Pair,
    real: Sequence[str],
    results: Mapping[str, PartResult],
    stages: Mapping[str, StageError],
    unequal: Sequence[str],
    changed: Sequence[str],
) -> Iterator[PartDifference]:
    a, b, known = pair.a, pair.b, list(results)
    renumbered = [f"{path}." for path in changed if renumbers_steps(path)]
    for number, name in enumerate(real):
        stage = _sharpened(name, stages).name if name == TOKENS else name
        roles = [role for role in dict.fromkeys([*a.roles, *b.roles]) if name in stages_of(role, known)]
        left_out = (*renumbered, *["patch_embed."] * (stage == TOKENS))
        roles = [role for role in roles if not role.startswith(left_out)]
        wrong = wrong_tensors(a, b, roles, unequal) if number < _NAMED_PARTS else ()
        yield PartDifference(place_of(stage, a, b), stage, results[name].error, tuple(wrong))


def _sharpened(name: str, stages: Mapping[str, StageError]) -> StageError:
    """The stage inside the first part that differs, if the difference shows there already."""
    inner = stages.get(PATCHES if name == TOKENS else name.replace(".attended", ".attn.maps"), stages[name])
    known = boundaries(stages)
    inherited = stages[known[known.index(name) - 1]].error if name != known[0] else stages[name].error / _NO_EARLIER
    return inner if inner.error > max(ROUNDED, _NEW_IN_MAPS * inherited) else stages[name]


def _consequences(
    known: Sequence[str], own_cause: set[str], stages: Mapping[str, StageError], tolerance: float
) -> Iterator[str]:
    start = next((number for number, name in enumerate(known) if name in own_cause), len(known))
    return (name for name in known[start:] if name not in own_cause and stages[name].error > tolerance)


def _notes(b: Side, harmless: Sequence[str], across: Sequence[str]) -> Iterator[str]:
    if names := list(dict.fromkeys(name for role in harmless if role in b.roles for name in b.names(role))):
        yield f"These tensors differ to no effect, as after a fold or a reordering: {some(names)}."
    if across:
        yield f"A rewrite spans several parts: the streams part at `{across[0]}`, and agree again at `{across[-1]}`."
