"""`diff` and `convert`."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from vitspec.cli.common import (
    BAD_SETUP,
    FAILED,
    IMPL_HELP,
    CallArguments,
    CallFunction,
    InProcess,
    Input,
    MemoryLimit,
    Seed,
    TimeLimit,
    call_options,
    common_options,
    plain_errors,
    show,
)
from vitspec.config.options import from_command_line
from vitspec.config.project import load_project
from vitspec.destinations import Readers
from vitspec.errors import VitspecError
from vitspec.port_results import Refusal
from vitspec.reporting.terminal import plain, render

if TYPE_CHECKING:
    from vitspec.porting.host import Request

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
    a: First,
    b: Second,
    weights: Annotated[
        list[Path] | None,
        Option("--weights", "--weights-a", metavar="FILE", help="A's checkpoint. Given twice, the second is B's."),
    ] = None,
    weights_b: Annotated[Path | None, Option("--weights-b", metavar="FILE", help="B's checkpoint.")] = None,
    drawn: Annotated[bool, Option("--drawn", help="Use drawn weights even for hf: models.")] = False,
    as_built: Annotated[
        bool, Option("--as-built", help="Carry nothing: a model with no checkpoint keeps what it was built with.")
    ] = False,
    arg: ForBoth = None,
    arg_a: ForFirst = None,
    arg_b: ForSecond = None,
    seed: Seed = None,
    input: Input = None,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
    in_process: InProcess = False,
    call_arg: CallArguments = None,
    call: CallFunction = None,
) -> None:
    """Compare two implementations on the same weights, or check a finished conversion.

    If one side has weights, they are carried into the other; if neither has, they are drawn. With a checkpoint for
    each, the tensors that differ are named. Exits 0 if the two are equivalent, 1 if they are not or cannot be
    compared, and 4 if an option is wrong.
    """
    given = common_options(seed, input, time_limit, memory_limit, in_process) | call_options(call, call_arg)
    with plain_errors(FAILED):
        from vitspec.porting.comparison import compare
        from vitspec.reporting.ports import comparison_text
    with plain_errors(BAD_SETUP):
        first, later = (weights[0], weights[1:]) if weights else (None, [])
        seconds = [*later, *([weights_b] if weights_b else [])]
        if len(seconds) > 1:
            raise VitspecError("There is one checkpoint for each side: --weights-a FILE and --weights-b FILE.")
        if drawn and (first or seconds or as_built):
            raise VitspecError("--drawn uses no other weights. Leave out either it or the other options for weights.")
        ours = _request(a, [*(arg or ()), *(arg_a or ())], given, first)
        theirs = _request(b, [*(arg or ()), *(arg_b or ())], given, next(iter(seconds), None))
    with plain_errors(FAILED):
        comparison = compare(ours, theirs, "drawn" if drawn else "own" if as_built else "given", _progress)
    show(comparison_text(comparison))
    raise typer.Exit(0 if comparison.equivalent else FAILED)


def convert(
    a: First,
    b: Second,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.safetensors", help="Where to write B's weights.")],
    weights: Annotated[
        Path | None, Option("--weights", "--weights-a", metavar="FILE", help="A's checkpoint; hf: models need none.")
    ] = None,
    as_built: Annotated[bool, Option("--as-built", help="Take the weights that A's constructor gives it.")] = False,
    force: Annotated[bool, Option("--force", "--overwrite", help="Replace the output if it exists.")] = False,
    arg: ForBoth = None,
    arg_a: ForFirst = None,
    arg_b: ForSecond = None,
    seed: Seed = None,
    input: Input = None,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
    in_process: InProcess = False,
    call_arg: CallArguments = None,
    call: CallFunction = None,
) -> None:
    """Write A's weights under B's names and layouts, and verify the result.

    Exits 0 if the file was written, warnings or not, 1 if it was not, and 4 if an option is wrong.
    """
    given = common_options(seed, input, time_limit, memory_limit, in_process) | call_options(call, call_arg)
    with plain_errors(FAILED):
        from vitspec.porting import conversion
        from vitspec.reporting.ports import conversion_text, refusal_text
    with plain_errors(BAD_SETUP):
        ours = _request(a, [*(arg or ()), *(arg_a or ())], given, weights)
        theirs = _request(b, [*(arg or ()), *(arg_b or ())], given, None)
        conversion.check_destination(output, force, ours)
    with plain_errors(FAILED), _tidy_termination(), closing(Readers([output])) as readers:
        try:
            done, content = conversion.convert(ours, theirs, output, as_built=as_built, progress=_progress)
        except Refusal as refusal:
            typer.echo(render(refusal_text(refusal)), err=True)
            raise typer.Exit(FAILED) from None
        with plain_errors(BAD_SETUP):
            readers.check_unread(output)
        _progress(f"Writing {output}")
        conversion.check_destination(output, force)  # again, since a minute may have passed
        conversion.write_checkpoint(output, content)
    show(conversion_text(done))


def _request(impl: str, assignments: Sequence[str], given: Mapping[str, Any], checkpoint: Path | None) -> "Request":
    project = load_project()
    settings = project.settings(impl, from_command_line(assignments, given))
    if checkpoint and not checkpoint.exists():
        raise VitspecError(f"There is no checkpoint {checkpoint}.")
    project.make_importable()
    from vitspec.implementations.arguments.layers import with_layers
    from vitspec.porting.host import Request

    with_layers(settings.arguments)  # so that a slip in one counts as a wrong option
    return Request(impl, settings, checkpoint)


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
