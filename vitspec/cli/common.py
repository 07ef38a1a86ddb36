"""What the subcommands share: options, exit codes, and the way that they print."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from typer import Option

from vitspec.compat import warnings_ignored
from vitspec.errors import VitspecError
from vitspec.reporting.terminal import plain, render

FAILED, BAD_SETUP = 1, 4  # pytest's exit codes for the same

IMPL_HELP = (
    "mypkg.vit, vit.py, vit.ipynb, vit.py:ViT, clip.py:Clip.visual, model.onnx, timm:NAME, torchvision:NAME or hf:REPO."
)
KEY_HELP = "Which of several sets of weights in a checkpoint to take, such as model_ema."
Arguments = Annotated[
    list[str] | None, Option("--arg", "--vit-arg", metavar="KEY=VALUE", help="A fixed constructor or config argument.")
]
CallArguments = Annotated[
    list[str] | None,
    Option("--call-arg", "--vit-call-arg", metavar="KEY=VALUE", help="A further argument of forward."),
]
CallFunction = Annotated[
    str | None,
    Option("--call", "--vit-call", metavar="FILE.py:FUNCTION", help="A function(model, images) that makes the call."),
]
Accept = Annotated[
    list[str] | None, Option("--accept", "--vit-accept", metavar="PATH=REASON", help="Vouch for an opaque part.")
]
Input = Annotated[
    str | None, Option("--input", "--vit-input", metavar="C,H,W", help="One image's shape, if it cannot be worked out.")
]
Seed = Annotated[int | None, Option("--seed", "--vit-seed", metavar="N", help="The seed of every draw.")]
TimeLimit = Annotated[
    float | None,
    Option("--time-limit", "--vit-time-limit", metavar="SECONDS", help="For one import, construction or forward pass."),
]
MemoryLimit = Annotated[
    float | None,
    Option("--memory-limit", "--vit-memory-limit", metavar="GB", help="Refuse or stop a model that needs more."),
]
InProcess = Annotated[
    bool, Option("--in-process", "--vit-in-process", help="Run the model in this process, as a debugger needs.")
]


def common_options(
    seed: int | None, input: str | None, time_limit: float | None, memory_limit: float | None, in_process: bool
) -> dict[str, Any]:
    """By their keys in `[tool.vitspec]`. None stands for an option that was not given."""
    limits = {"time-limit": time_limit, "memory-limit": memory_limit}
    return {"seed": seed, "input": input, **limits, "in-process": in_process or None}


def call_options(call: str | None, call_arg: list[str] | None) -> dict[str, Any]:
    return {"call": call, "call-arg": call_arg or None}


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
