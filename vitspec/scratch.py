"""Keep Hypothesis's files out of the user's repo."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from hypothesis.configuration import set_hypothesis_home_dir, storage_directory


@contextmanager
def scratch_storage() -> Iterator[None]:
    """Even with no database, Hypothesis caches in ./.hypothesis. The user's own tests get that folder back."""
    home = storage_directory(intent_to_write=False).home_directory
    with TemporaryDirectory(prefix="vitspec-") as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(home)
