"""`diff` and `convert`."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from vitspec.cli.common import BAD_SETUP, FAILED, IMPL_HELP, plain_errors, show
from vitspec.config.options import GivenFlags, check_tolerance, check_weights, from_command_line
from vitspec.config.project import load_project
from vitspec.config.settings import MODEL_OPTIONS
from vitspec.destinations import Readers, check_report_path, remove_report
from vitspec.errors import VitspecError
from vitspec.files import write_whole
from vitspec.port_results import Comparison, Refusal
from vitspec.reporting.diff_json import comparison_json
from vitspec.reporting.terminal import plain, render

if TYPE_CHECKING:
    from vitspec.checkpoints.sets import Checkpoint
    from vitspec.porting.messages import Request

KEY_HELP = MODEL_OPTIONS["weights-key"].command_help
First = Annotated[str, Argument(metavar="A", help=IMPL_HELP)]
Second = Annotated[str, Argument(metavar="B", help="Another, in any of those forms.")]
ForBoth = Annotated[
    list[str] | None,
    Option("--arg", "--vit-arg", metavar="KEY=VALUE", help="A constructor or config argument for both models."),
]
ForFirst = Annotated[list[str] | None, Option("--arg-a", metavar="KEY=VALUE", help="One for A alone.")]
ForSecond = Annotated[
    list[str] | None,
    Option(
        "--arg-b", metavar="KEY=VALUE", help="One for B alone, as in 'norm_layer=partial(nn.LayerNorm, eps=1e-12)'."
    ),
]


def diff(
    given: GivenFlags,
    a: First,
    b: Second,
    weights: Annotated[
        list[Path] | None,
        Option("--weights", "--weights-a", metavar="FILE", help="A's checkpoint. Given twice, the second is B's."),
    ] = None,
    weights_b: Annotated[Path | None, Option("--weights-b", metavar="FILE", help="B's checkpoint.")] = None,
    weights_key: Annotated[str | None, Option("--weights-key", metavar="KEY", help=KEY_HELP)] = None,
    key_a: Annotated[str | None, Option("--weights-key-a", metavar="KEY", help="The same, for A alone.")] = None,
    key_b: Annotated[str | None, Option("--weights-key-b", metavar="KEY", help="The same, for B alone.")] = None,
    tolerance: Annotated[
        float | None,
        Option("--tolerance", metavar="X", help="Let the output error alone decide, as for half precision or int8."),
    ] = None,
    json: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the comparison as JSON.")] = None,
    drawn: Annotated[bool, Option("--drawn", help="Use drawn weights even for hf: models.")] = False,
    as_built: Annotated[
        bool, Option("--as-built", help="Carry nothing: a model with no checkpoint keeps what it was built with.")
    ] = False,
    arg: ForBoth = None,
    arg_a: ForFirst = None,
    arg_b: ForSecond = None,
) -> None:
    """Compare two implementations on the same weights, or check a finished conversion.

    If one side has weights, they are carried into the other; if neither has, they are drawn. With weights for
    each, exact rewrites are equivalent, and the first part that really differs is named. Exits 0 if the two are
    equivalent, 1 if they are not or cannot be compared, and 4 if an option is wrong.
    """
    if json:
        remove_report(json)
    with plain_errors(FAILED):
        from vitspec.porting.comparison import compare
        from vitspec.porting.output_files import files_read_by
        from vitspec.reporting.ports import comparison_text
    with plain_errors(BAD_SETUP):
        first, second = _path_for_each_side(weights or [], weights_b)
        if drawn and (first or second or as_built):
            raise VitspecError("--drawn uses no other weights. Leave out either it or the other options for weights.")
        check_tolerance(tolerance)
        check_weights(first or second, weights_key)
        has_two = bool(first and second)
        own_a = _checkpoint(first, key_a, weights_key, has_two)
        own_b = _checkpoint(second, key_b, weights_key, has_two)
        ours = _request(a, given, arg, arg_a, own_a)
        theirs = _request(b, given, arg, arg_b, own_b)
        if json:
            check_report_path(json, [*files_read_by(ours), *files_read_by(theirs)])
    with plain_errors(FAILED), closing(Readers([json] if json else [])) as readers:
        try:
            comparison = compare(ours, theirs, _source_of_weights(drawn, as_built), _progress, tolerance)
        except VitspecError as error:
            _write_report(json, readers, comparison_json(Comparison((a, b), ("", ""), "none"), str(error)))
            raise
        show(comparison_text(comparison))
        _write_report(json, readers, comparison_json(comparison))
    raise typer.Exit(0 if comparison.equivalent else FAILED)


def convert(
    given: GivenFlags,
    a: First,
    b: Second,
    output: Annotated[
        Path,
        Option(
            "--output", "-o", metavar="FILE.safetensors", help="Where to write B's weights; for hf:, also a folder."
        ),
    ],
    weights: Annotated[
        Path | None, Option("--weights", "--weights-a", metavar="FILE", help="A's checkpoint; hf: models need none.")
    ] = None,
    weights_key: Annotated[str | None, Option("--weights-key", "--weights-key-a", metavar="KEY", help=KEY_HELP)] = None,
    new_head: Annotated[bool, Option("--new-head", help="Leave B's head as its constructor makes it.")] = False,
    resample_positions: Annotated[
        bool, Option("--resample-positions", help="Resample the position table to B's image size.")
    ] = False,
    as_built: Annotated[bool, Option("--as-built", help="Take the weights that A's constructor gives it.")] = False,
    force: Annotated[bool, Option("--force", "--overwrite", help="Replace the output if it exists.")] = False,
    arg: ForBoth = None,
    arg_a: ForFirst = None,
    arg_b: ForSecond = None,
) -> None:
    """Write A's weights under B's names and layouts, and verify the result.

    Exits 0 if the file was written, warnings or not, 1 if it was not, and 4 if an option is wrong.
    """
    with plain_errors(FAILED):
        from vitspec.porting import conversion, output_files
        from vitspec.porting.fine_tuning import FineTuning
        from vitspec.reporting.ports import conversion_text, refusal_text
    with plain_errors(BAD_SETUP):
        ours = _request(a, given, arg, arg_a, _checkpoint(weights, weights_key))
        theirs = _request(b, given, arg, arg_b, None)
        output_files.check_destination(output, force, ours, theirs)
    changes, paths = FineTuning(new_head, resample_positions), output_files.files_at(output, theirs)
    with plain_errors(FAILED), _tidy_termination(), closing(Readers(paths)) as readers:
        try:
            done, files = conversion.convert(
                ours, theirs, output, as_built=as_built, changes=changes, progress=_progress
            )
        except Refusal as refusal:
            typer.echo(render(refusal_text(refusal)), err=True)
            raise typer.Exit(FAILED) from None
        with plain_errors(BAD_SETUP):
            for path in paths:
                readers.check_unread(path)
        _progress(f"Writing {output}")
        output_files.check_destination(output, force, ours, theirs)  # again, since a minute may have passed
        output_files.write_files(files)
    show(conversion_text(done))


def _path_for_each_side(weights: Sequence[Path], weights_b: Path | None) -> tuple[Path | None, Path | None]:
    """Tell A's checkpoint from B's, which is either a second `--weights` or `--weights-b`."""
    if len(weights) > 2 or (len(weights) == 2 and weights_b):
        raise VitspecError("There is one checkpoint for each side: --weights-a FILE and --weights-b FILE.")
    if len(weights) == 2:
        return weights[0], weights[1]
    if weights:
        return weights[0], weights_b
    return None, weights_b


def _source_of_weights(drawn: bool, as_built: bool) -> Literal["drawn", "own", "given"]:
    if drawn:
        return "drawn"
    return "own" if as_built else "given"


def _checkpoint(
    path: Path | None, key: str | None, shared_key: str | None = None, has_two: bool = False
) -> "Checkpoint | None":
    """Name one side's checkpoint, if it has one. `shared_key` was given for no side in particular."""
    from vitspec.checkpoints.sets import Checkpoint

    check_weights(path, key)
    if path is None:
        return None
    if key is None and shared_key is not None:
        return Checkpoint(path, shared_key, has_two)
    return Checkpoint(path, key, False)


def _request(
    impl: str,
    given: GivenFlags,
    for_both: Sequence[str] | None,
    for_this_side: Sequence[str] | None,
    checkpoint: "Checkpoint | None",
) -> "Request":
    """Gather what one side's worker needs. `for_both` and `for_this_side` are constructor arguments, as KEY=VALUE."""
    project = load_project()
    assignments = [*(for_both or ()), *(for_this_side or ())]
    settings = project.settings(impl, from_command_line(assignments, given))
    project.make_importable()
    from vitspec.implementations.arguments.given import with_layers
    from vitspec.porting.messages import Request

    with_layers(settings.arguments)  # so that a slip in one counts as a wrong option
    return Request(impl, settings, checkpoint)


def _write_report(path: Path | None, readers: Readers, report: str) -> None:
    if path is not None:
        with plain_errors(BAD_SETUP):
            readers.check_unread(path)
            write_whole(path, report)


def _progress(step: str) -> None:
    typer.echo(render(plain(f"{step} ...")), err=True)


@contextmanager
def _tidy_termination() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, so that a draft of the output is removed."""
    if current_thread() is not main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
