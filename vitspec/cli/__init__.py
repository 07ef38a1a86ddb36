"""The `vitspec` command. Each subcommand imports torch only once it has to, so that --help is quick."""

from importlib.metadata import version
from typing import Annotated, no_type_check

import typer
from typer import Option

from vitspec.cli import gate, init, ports
from vitspec.cli.common import with_options
from vitspec.guarding.made import one_run
from vitspec.workers.collector import whole_process

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(with_options(init.init))
app.command()(with_options(gate.check, gate.PYTEST_FLAGS_LISTED_AFTER))
for command in (gate.describe, gate.lock, ports.diff, ports.convert):
    app.command()(with_options(command))


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"vitspec {version('vitspec')}")
        raise typer.Exit


@app.callback()
@no_type_check  # typer asks for the annotation `typer.Context`, but passes an instance of its base class
def main(
    context: typer.Context,
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Check any Vision Transformer against an executable specification, with no adapter code.

    Naming an implementation runs its code, with your rights.
    """
    context.with_resource(whole_process())
    context.with_resource(one_run())
