"""Keep Hypothesis's files out of the user's repo."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis.configuration import set_hypothesis_home_dir

from vitspec.compat import hypothesis_home

within: Path | None = None  # in a worker, the folder that its parent removes


@contextmanager
def scratch_storage() -> Iterator[None]:
    """Give Hypothesis a temporary folder for the enclosed code, and the user's own tests their folder back afterwards.

    Even with no database, Hypothesis caches in ./.hypothesis.
    """
    home = hypothesis_home()
    with TemporaryDirectory(prefix="vitspec-", dir=within) as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(home)
