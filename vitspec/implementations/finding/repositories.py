"""The files of a published model: in a folder, or on the Hugging Face Hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitspec.errors import VitspecError, cannot_read, one_line
from vitspec.lfs import refuse_lfs_pointer

CONFIG = "config.json"


@dataclass(frozen=True)
class Repository:
    """A folder, or a repository on the Hub, that holds a model's config and weights."""

    impl: str  # as the user named it
    place: Path | str  # a folder, or a name on the Hub
    revision: str | None = None  # a branch, a tag or a commit
    weights_file: str | None = None  # if its config names one
    why_no_weights: str | None = None  # if its config shows that they cannot be read

    def file(self, name: str) -> Path | None:
        """Return the path of one of its files, which is downloaded if need be, or None if it has no such file."""
        if isinstance(self.place, Path):
            path = self.place / name
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self.place, name, revision=self.revision))
        except Exception as error:  # the Hub, the connection and the cache each raise their own kinds
            is_offline = isinstance(error, LocalEntryNotFoundError)
            if isinstance(error, EntryNotFoundError) and (not is_offline or self._is_known_to_lack(name)):
                return None
            raise VitspecError(
                f"Cannot fetch {name} of {self.impl}: {one_line(error)} "
                "Check the name, the revision and the connection, or give a folder."
            ) from None

    def config_path(self) -> Path:
        path = self.file(CONFIG)
        if path is not None:
            return path
        if isinstance(self.place, Path):
            raise VitspecError(f"The folder {self.place} has no {CONFIG}. Give the folder that the model was saved to.")
        raise VitspecError(f"{self.impl} has no {CONFIG}, so it names no architecture.")

    def config(self) -> dict[str, Any]:
        path = self.config_path()
        refuse_lfs_pointer(path)
        try:
            entries = json.loads(path.read_bytes())
        except OSError as error:
            raise cannot_read(path, error) from error
        except (ValueError, RecursionError) as error:
            raise VitspecError(f"Cannot read the config of {self.impl}: {path} is not JSON ({error}).") from None
        if not isinstance(entries, dict):
            raise VitspecError(f"Cannot read the config of {self.impl}: {path} holds no table of names and values.")
        return entries

    def _is_known_to_lack(self, name: str) -> bool:
        """Tell whether the cache remembers that a file was not there. Without a connection, nothing else can."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(str(self.place), name, revision=self.revision) is not None


def in_folder(impl: str, folder: str) -> Repository:
    return Repository(impl, Path(os.path.expanduser(folder)))


def on_hub(impl: str, name: str) -> Repository:
    """Return the Hub's repository of this name, which is `owner/model` or `owner/model@revision`."""
    repository, at, revision = name.partition("@")
    if not repository or (at and not revision):
        raise VitspecError(f"{impl} is incomplete. Write owner/model, or owner/model@revision.")
    return Repository(impl, repository, revision or None)


def in_folder_or_on_hub(impl: str, name: str) -> Repository:
    """Return the folder of this name if there is one, as transformers does, and otherwise the Hub's repository."""
    if name.startswith((".", "/", "~")) or os.path.isdir(name):
        return in_folder(impl, name)
    return on_hub(impl, name)
