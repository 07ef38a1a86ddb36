"""`convert`: write one model's weights under another's names and layouts."""

from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import load, save

from vitspec.destinations import check_checkpoint_path, named_files
from vitspec.errors import VitspecError
from vitspec.files import write_whole
from vitspec.port_results import Conversion, Difference, Effect, Refusal
from vitspec.porting.accounts import notes, reasons
from vitspec.porting.advice import argument_for
from vitspec.porting.checkpoints import State, usual_dtype
from vitspec.porting.comparison import returned_errors, tolerance_for
from vitspec.porting.differences import differences, with_shifts_undone
from vitspec.porting.host import Host, Request, only_a_layer
from vitspec.porting.measuring import distance, images_for, reference_stages, run
from vitspec.porting.pairing import Pair, paired
from vitspec.porting.sides import Progress, Side, open_model, quiet, recovered
from vitspec.porting.transfer import downcast, errors_by_role, transfer, unmatched
from vitspec.results import TOLERANCE
from vitspec.workers.memory import leaving_no_waste


@dataclass(frozen=True, eq=False)
class Port:
    """A's weights as B's state_dict, not yet verified."""

    pair: Pair
    state: State
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]  # all that was filled, dropped, folded or left as it was


def convert(
    first: Request, second: Request, path: Path, *, as_built: bool = False, progress: Progress = quiet
) -> tuple[Conversion, bytes]:
    """What is to be said of the file `path`, and its verified content.

    With `as_built`, A needs neither a checkpoint nor a hub.
    """
    with open_model(first, "A", progress, other=second) as source:
        if not (source.origin or as_built or source.borrowed):
            raise VitspecError(
                f"{first.name} comes with no weights, so there is nothing to convert. Give a checkpoint with "
                "--weights FILE, or add --as-built if its constructor loads them."
            )
        with open_model(second, "B", progress, published=False) as target:
            if target.framework:
                raise VitspecError(
                    f"convert writes checkpoints for PyTorch, and {second.name} is in {target.framework}."
                )
            return _converted(recovered(source, progress), recovered(target, progress), path, progress)


def _converted(a: Side, b: Side, path: Path, progress: Progress) -> tuple[Conversion, bytes]:
    for side in (side for side in (a, b) if side.is_layer):
        raise only_a_layer(side.request)
    progress("Carrying the weights")
    ported = port(a, b)
    content = save(ported.state, metadata={"format": "pt"})
    progress("Loading the result with strict=True, and running both models in float64")
    error, matched_error = verify(ported, load(content))
    warnings = tuple(one for one in ported.differences if one.effect in (Effect.SHIFT, Effect.OUTPUT))
    shifts = [one for one in warnings if one.effect is Effect.SHIFT]
    if shifts:
        progress("Looking for the arguments that make B match A")
    arguments = {one: argument for one in shifts if (argument := argument_for(one, ported.pair.b))}
    dtype = str(usual_dtype(ported.state.values())).removeprefix("torch.")
    origin = a.origin or f"{a.request.name}, as built"
    done = Conversion(path, origin, len(ported.state), dtype, warnings, arguments, ported.notes, error, matched_error)
    return done, content


def check_destination(path: Path, overwrite: bool, source: Request | None = None) -> None:
    if path.suffix != ".safetensors":
        raise VitspecError(f"The output is a safetensors file, so name it {path.stem or 'FILE'}.safetensors.")
    if path.exists() and not path.is_file():
        raise VitspecError(f"{path} is not a file. Name another.")
    if source is not None:
        check_checkpoint_path(path, [*named_files(source.name, source.settings), *filter(None, [source.checkpoint])])
    if path.exists() and not overwrite:
        raise VitspecError(f"{path} exists. Name another file, or add --force to replace it.")


def write_checkpoint(path: Path, content: bytes) -> None:
    write_whole(path, content)
    if path.read_bytes() != content:
        path.unlink()
        raise VitspecError(f"{path} did not read back as it was written, and was removed. Check the disk.")


@leaving_no_waste()
def port(a: Side, b: Side) -> Port:
    """Raises Refusal if B cannot express A."""
    pair = paired(a, b)
    a, b, found = pair.a, pair.b, tuple(differences(pair))
    if obstacles := [one for one in found if one.effect is Effect.STRUCTURE]:
        raise Refusal(obstacles)
    moved = transfer(a, b, b.saved)
    weights = downcast(moved, a)
    if wrong := unmatched(errors_by_role(a, replace(b, weights=weights))):
        raise Refusal([one for one in found if one.effect is Effect.TENSOR], reasons(a, b, wrong))
    return Port(pair, b.worker.call(Host.state_of, weights), found, tuple(notes(a, b, moved)))


def verify(ported: Port, state: State) -> tuple[float, float | None]:
    """The error of B on `state`, as it is and with its shifts undone. Raises unless shifts explain all of it."""
    a, b = ported.pair.a, ported.pair.b
    b = replace(b, weights=b.worker.call(Host.loaded, state, "The converted weights do not load into B"))
    images = images_for(a)
    ours, theirs = run(a, images), run(b, images)
    error, matched = max(one.error for one in returned_errors(a, ours, theirs)), None
    if any(one.effect is Effect.SHIFT for one in ported.differences):
        stages = reference_stages(
            replace(b, architecture=with_shifts_undone(b.architecture, ported.differences)), images
        )
        matched = max(distance(stages[stage], output[:1]) for stage, output in ours.returned.items())
    unexplained, reference_error = (
        error if matched is None else matched,
        max(ours.reference_error, theirs.reference_error),
    )
    if unexplained > tolerance_for(a, b, errors_by_role(a, b)) or reference_error > TOLERANCE:
        culprit = a if ours.reference_error > theirs.reference_error else b
        raise VitspecError(
            f"The converted weights give outputs that are off by {max(unexplained, reference_error):.1e}, and no "
            f"difference of architecture explains it. Nothing was written. Run `vitspec check {culprit.request.name}`: "
            "it may mix images, draw random numbers in eval mode, or take another path under no_grad."
        )
    return error, matched
