"""What the subcommands share: their flags, their exit codes, and the way that they print."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType

from vitspec.compat import warnings_ignored
from vitspec.config.settings import ALL_OPTIONS, COMMAND_ORDER, RunOption, in_order
from vitspec.errors import VitspecError
from vitspec.reporting.terminal import plain, render

FAILED, BAD_SETUP = 1, 4  # pytest's exit codes for the same

IMPL_HELP = (
    "mypkg.vit, vit.py, vit.ipynb, vit.py:ViT, clip.py:Clip.visual, model.onnx, timm:NAME, torchvision:NAME or hf:REPO."
)

Command = Callable[..., None]


def with_options(command: Command, listed_after: Mapping[str, str] | None = None) -> Command:
    """Give a command the flags of the options that name it in config/settings.py.

    typer reads a command's flags from its signature. So the function that is returned has the command's own parameters
    and one for each option. It hands the values of those to the command as one mapping, `given`.

    `--help` lists the command's own flags first. `listed_after` maps any that it lists later to the key of an option.
    """
    listed_after = listed_after or {}
    own = dict(signature(command).parameters)
    del own["given"]
    offered = [option for option in ALL_OPTIONS.values() if command.__name__ in option.commands]

    parameters = [own[name] for name in own if name not in listed_after]
    for option in in_order(offered, COMMAND_ORDER):
        parameters.append(_parameter_for(option))
        parameters += [own[name] for name, key in listed_after.items() if key == option.key]

    @wraps(command)
    def run(**values: Any) -> None:
        given = {}
        for option in offered:
            value = values.pop(_parameter_name(option))
            if value is not False:  # a switch that was left out must not turn off one that pyproject.toml sets
                given[option.flag] = value
        command(given=given, **values)

    by_keyword = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    vars(run)["__signature__"] = Signature(by_keyword)
    return run


def _parameter_name(option: RunOption) -> str:
    return f"vit_{option.keyword}"


def _parameter_for(option: RunOption) -> Parameter:
    flag = typer.Option(
        f"--{option.flag}", option.pytest_flag, metavar=option.metavar, help=option.command_help or option.help
    )
    value_type: Any
    if option.kind.flag_type is bool:
        value_type, default = bool, False
    elif option.kind.flag_type is list:
        value_type, default = list[str] | None, None
    else:
        value_type, default = option.kind.flag_type | None, None
    annotation = Annotated[value_type, flag]
    return Parameter(_parameter_name(option), Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


@contextmanager
def plain_errors(exit_code: int, preface: str = "") -> Iterator[None]:
    """Show a VitspecError as one message and exit, and keep libraries' warnings out of the output."""
    try:
        with warnings_ignored():
            yield
    except VitspecError as error:
        typer.echo(render(plain(f"ERROR: {preface}{error}")), err=True)
        raise typer.Exit(exit_code) from None


def show(renderable: RenderableType) -> None:
    console = Console()
    text = render(renderable, console.width, colour=console.is_terminal and not console.no_color)
    # Redirected output on Windows, or a bare locale, cannot hold every character.
    typer.echo(text.encode(console.encoding, "replace").decode(console.encoding))
