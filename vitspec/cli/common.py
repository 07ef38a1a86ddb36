"""What the subcommands share: options, exit codes, and the way that they print."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from typer import Option

from vitspec.errors import VitspecError
from vitspec.reporting.terminal import plain, render

FAILED, BAD_SETUP = 1, 4  # pytest's exit codes for the same

IMPL_HELP = "mypkg.vit, mypkg.vit:ViT, path/to/vit.py, timm:NAME, torchvision:NAME or hf:REPO."
Arguments = Annotated[
    list[str] | None, Option("--arg", "--vit-arg", metavar="KEY=VALUE", help="A fixed constructor or config argument.")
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
    float | None, Option("--memory-limit", "--vit-memory-limit", metavar="GB", help="Refuse a model that needs more.")
]


@contextmanager
def plain_errors(exit_code: int, preface: str = "") -> Iterator[None]:
    """Show a VitspecError as one message and exit, and keep libraries' warnings out of the output."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except VitspecError as error:
        typer.echo(render(plain(f"ERROR: {preface}{error}")), err=True)
        raise typer.Exit(exit_code) from None


def show(renderable: RenderableType) -> None:
    console = Console()
    text = render(renderable, console.width, colour=console.is_terminal and not console.no_color)
    # Redirected output on Windows, or a bare locale, cannot hold every character.
    typer.echo(text.encode(console.encoding, "replace").decode(console.encoding))
