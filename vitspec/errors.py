"""The error that users see in place of a traceback."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from traceback import extract_tb

RAISE_BUGS = "VITSPEC_RAISE_BUGS"  # set by vitspec's own tests, and inherited by the processes that they start


class VitspecError(Exception):
    """Input that vitspec cannot use. The message names the cause and the next step."""


class NeedsGpu(VitspecError):
    """The model calls a kernel that runs only on a GPU."""


class OverLimit(VitspecError):
    """The model would need more memory than it is allowed."""


class Misnamed(VitspecError):
    """What was named is not one model: several fit, or there is no such part."""


def untraceable(version: str, problem: str) -> VitspecError:
    """Make the error for a torch on which tracing does not work as vitspec relies on."""
    return VitspecError(
        f"Tracing cannot be trusted on torch {version}, so no model is judged: {problem}. Upgrade vitspec, or install "
        "a torch that its README lists as tested. If a conftest or a plugin patches torch, leave that out."
    )


def cannot_read(path: Path, error: OSError) -> VitspecError:
    return VitspecError(f"Cannot read {path}: {error.strerror}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a space before it, that offers the choices near a mistyped word, if any are."""
    near = get_close_matches(word, list(choices), n=3)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def one_line(error: BaseException) -> str:
    """Return an error's type and the start of its message, on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}".removesuffix(": ")


def raise_under_tests(error: BaseException) -> None:
    """Raise a caught error of vitspec's own again, if the tests are running.

    A user is better served by an unverified part than by a traceback. But a test that expects `unverified` would then
    pass on a bug as well, so call this wherever such an error is caught.
    """
    if os.environ.get(RAISE_BUGS):
        raise error


def internal_error(error: BaseException) -> str:
    """Describe a caught error of vitspec's own, with the last of its lines that ran. Under the tests, raise it."""
    raise_under_tests(error)
    ours = [frame for frame in extract_tb(error.__traceback__) if Path(__file__).parent in Path(frame.filename).parents]
    return f"internal error at {Path(ours[-1].filename).name}:{ours[-1].lineno}: {one_line(error)}"
