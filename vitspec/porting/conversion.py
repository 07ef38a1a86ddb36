"""`convert`: write one model's weights under another's names and layouts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load, save
from torch import Tensor

from vitspec.checkpoints.loading import usual_dtype
from vitspec.checkpoints.sets import State
from vitspec.errors import VitspecError
from vitspec.naming import dtype_name
from vitspec.port_results import Conversion, Difference, Effect, Refusal
from vitspec.porting.accounts import notes, reasons
from vitspec.porting.advice import argument_for
from vitspec.porting.cores import with_cores_matched
from vitspec.porting.differences import differences, undecided_cores, with_shifts_undone
from vitspec.porting.fine_tuning import FineTuning, adapted
from vitspec.porting.host import Host, only_a_layer
from vitspec.porting.messages import Request
from vitspec.porting.output_files import Files, is_folder
from vitspec.porting.pairing import Pair, paired
from vitspec.porting.reproducing import check_reproducible
from vitspec.porting.runs import Stages, ignores_images, images_for, reference_stages, run_side, shared_error
from vitspec.porting.shared_weights import tolerance_for
from vitspec.porting.sides import Progress, Side, open_model, recovered
from vitspec.porting.transfer import downcast, errors_by_role, transfer, unmatched
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.drawn_weights import Weights
from vitspec.workers.memory import leaving_no_waste
from vitspec.workers.progress import report

AS_IT_IS = FineTuning()


@dataclass(frozen=True, eq=False)
class Port:
    """A's weights as B's state_dict, not yet verified."""

    pair: Pair
    state: State
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]  # all that was filled, dropped, folded or left as it was
    original: Side | None = None  # A, if the pair has it with another head or grid
    trial_head: Weights = field(default_factory=dict)  # what B's new head holds while the rest is verified


class Verified(NamedTuple):
    error: float  # of B as it is
    matched_error: float | None  # with its shifts undone, if it has any
    is_blind: bool  # A returns the same for every image, so the errors are also of the stream after the last block


def convert(
    first: Request,
    second: Request,
    path: Path,
    *,
    as_built: bool = False,
    changes: FineTuning = AS_IT_IS,
    progress: Progress = report,
) -> tuple[Conversion, Files]:
    """Convert A's weights for B. Return what is to be said of the output `path`, and its verified content.

    With `as_built`, A needs neither a checkpoint nor a hub.
    """
    with open_model(first, "A", progress, other=second) as source:
        if not (source.origin or as_built or source.borrowed):
            raise VitspecError(
                f"{first.name} comes with no weights, so there is nothing to convert. Give a checkpoint with "
                "--weights FILE, or add --as-built if its constructor loads them."
            )
        check_reproducible(source, progress)
        with open_model(second, "B", progress, published=False) as target:
            if target.framework:
                raise VitspecError(
                    f"convert writes checkpoints for PyTorch, and {second.name} is in {target.framework}."
                )
            return _converted(recovered(source, progress), recovered(target, progress), path, changes, progress)


def _converted(a: Side, b: Side, path: Path, changes: FineTuning, progress: Progress) -> tuple[Conversion, Files]:
    for side in (a, b):
        if side.is_layer:
            raise only_a_layer(side.request)
    a, b = with_cores_matched(a, b, progress)
    progress("Carrying the weights")
    ported = port(a, b, changes)
    files = {path: save(ported.state, metadata={"format": "pt"})}
    progress("Loading the result with strict=True, and running both models in float64")
    written = load(files[path])
    error, matched_error, is_blind = verify(ported, written)
    check_reproducible(b, progress, written)
    in_folder = is_folder(path, b.request)
    if in_folder:
        progress("Saving it as transformers does, and opening that with from_pretrained")
        files = {path / name: content for name, content in b.worker.call(Host.as_folder, ported.state).items()}
    warnings = tuple(_with_effect(ported.differences, Effect.SHIFT, Effect.OUTPUT))
    shifts = _with_effect(warnings, Effect.SHIFT)
    if shifts:
        progress("Looking for the arguments that make B match A")
    arguments = {}
    for shift in shifts:
        if argument := argument_for(shift, ported.pair.b):
            arguments[shift] = argument
    done = Conversion(
        path,
        a.origin or f"{a.request.name}, as built",
        len(ported.state),
        dtype_name(usual_dtype(ported.state.values())),
        warnings,
        arguments,
        tuple(dict.fromkeys([*a.notes, *b.notes, *ported.notes])),
        error,
        matched_error,
        in_folder,
        ported.original is not None,
        is_blind,
    )
    return done, files


@leaving_no_waste()
def port(a: Side, b: Side, changes: FineTuning = AS_IT_IS) -> Port:
    """Carry A's weights into B's tensors. Raises Refusal if B cannot express A."""
    start = adapted(a, b, changes)
    pair = paired(start.side, b)
    ours, theirs = pair.a, pair.b
    found = tuple(differences(pair))
    if obstacles := _with_effect(found, Effect.STRUCTURE):
        raise Refusal(obstacles, _flags(a, b, changes, obstacles))
    if undecided := undecided_cores(ours):
        raise VitspecError(f"{' '.join(undecided)} Nothing was written.")
    moved = transfer(ours, theirs, b.saved)
    weights = downcast(moved, ours)
    if wrong := unmatched(errors_by_role(ours, replace(theirs, weights=weights))):
        raise Refusal(_with_effect(found, Effect.TENSOR), reasons(ours, theirs, wrong))
    usual = usual_dtype(a.weights.values())
    state = b.worker.call(Host.state_of, weights | {name: b.weights[name].to(usual) for name in start.trial_head})
    told = (*start.notes, *notes(ours, theirs, moved, start.accounted_for))
    trial = {name: weights[name] for name in start.trial_head}
    return Port(pair, state, found, told, None if start.side is a else a, trial)


def verify(ported: Port, state: State) -> Verified:
    """Run B on `state`. Raises unless shifts explain all of its error."""
    a, b = ported.pair.a, ported.pair.b
    weights = b.worker.call(Host.loaded, state, "The converted weights do not load into B")
    b = replace(b, weights=weights | ported.trial_head)
    source = ported.original or a
    own_images = images_for(source)
    images = own_images if source.input_shape == b.input_shape else images_for(b)
    ours, theirs = run_side(source, own_images, every_stage=False), run_side(b, images, every_stage=False)
    # With another head or grid, A exists only as a reference, which the run of A itself vouches for.
    expected = reference_stages(a, images) if ported.original else ours.returned
    error = _error(theirs.returned, expected, theirs.returned)
    matched = None
    unshifted = with_shifts_undone(b, ported.differences)
    if unshifted.overrides:
        matched = _error(reference_stages(unshifted, images, every_stage=False), expected, theirs.returned)
    # Behind a head of zeros, any two models agree. A new head holds drawn values, and so hides nothing.
    is_blind = not ported.trial_head and ignores_images(ours.returned)
    if is_blind:
        stream = _last_stream(a, images)
        error = max(error, shared_error(_last_stream(b, images), stream))
        if matched is not None:
            matched = max(matched, shared_error(_last_stream(unshifted, images), stream))
    unexplained = error if matched is None else matched
    reference_error = max(ours.reference_error, theirs.reference_error)
    if unexplained > tolerance_for(a, b, errors_by_role(a, b)) or reference_error > TOLERANCE:
        culprit = a if ours.reference_error > theirs.reference_error else b
        raise VitspecError(
            f"The converted weights give outputs that are off by {max(unexplained, reference_error):.1e}, and no "
            f"difference of architecture explains it. Nothing was written. Run `vitspec check {culprit.request.name}`: "
            "it may mix images, draw random numbers in eval mode, or take another path under no_grad."
        )
    return Verified(error, matched, is_blind)


def _last_stream(side: Side, images: Tensor) -> Tensor:
    """Return the tokens of the first image after the last block of the side's reference."""
    stages = reference_stages(side, images)
    return stages[[name for name in stages if name.startswith("blocks.")][-1]]


def _error(actual: Stages, expected: Stages, returned: Stages) -> float:
    """Return the worst error at the stages that are returned."""
    errors = []
    for stage in returned:
        if stage in expected:
            count = min(len(actual[stage]), len(expected[stage]))  # a reference has run on the first image alone
            errors.append(shared_error(actual[stage][:count], expected[stage][:count]))
    return max(errors)


def _with_effect(found: Sequence[Difference], *effects: Effect) -> list[Difference]:
    return [difference for difference in found if difference.effect in effects]


def _flags(a: Side, b: Side, changes: FineTuning, obstacles: Sequence[Difference]) -> Iterator[str]:
    """Suggest each flag that would remove one of the obstacles."""
    for more, hint in (
        (replace(changes, new_head=True), "To carry all but the head, as for fine-tuning, add --new-head."),
        (replace(changes, resample_positions=True), "To resample the positions to B's grid, add --resample-positions."),
    ):
        if more == changes:
            continue
        with suppress(Refusal):  # that flag would not help
            left = differences(paired(adapted(a, b, more).side, b))
            if len(_with_effect(left, Effect.STRUCTURE)) < len(obstacles):
                yield hint
