"""What the text of an `--impl` tells before any model is built: what its wildcard matches, and its repository.

This imports no torch, because the plugin expands wildcards before it knows that anything will run.
"""

import importlib
import os
from glob import glob
from pathlib import Path
from typing import Any

from vitspec.errors import VitspecError, one_line
from vitspec.implementations.finding.repositories import Repository, in_folder, in_folder_or_on_hub, on_hub
from vitspec.workers.preloading import shelving

_TIMM_SOURCES = {"hf-hub": on_hub, "hf_hub": on_hub, "local-dir": in_folder}  # as timm.create_model spells them


def expand(impl: str) -> list[str]:
    """Return the names that a wildcard matches, among files or among timm's models. Any other name stays as it is."""
    source, colon, rest = impl.partition(":")
    if "*" in source and not os.path.exists(source):  # as pyproject.toml has it, where no shell expands it
        files = sorted(filter(os.path.isfile, glob(source, recursive=True)))
        if not files:
            raise VitspecError(f"No file matches {source}. Paths start from {os.getcwd()}.")
        return [f"{Path(file).as_posix()}{colon}{rest}" for file in files]
    if source == "timm" and is_timm_pattern(rest):
        with shelving():
            return [f"timm:{name}" for name in timm_matches(rest)]
    return [impl]


def repository_of(impl: str) -> Repository | None:
    """Return the folder or the Hub's repository that an implementation's name points to, if any. Nothing is fetched."""
    registry, _, name = impl.partition(":")
    source, _, place = name.partition(":")
    if registry == "timm" and source in _TIMM_SOURCES:
        return _TIMM_SOURCES[source](impl, place)
    if impl.startswith("hf:"):
        return in_folder_or_on_hub(impl, name)
    return None


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise VitspecError(
            f"{name} cannot be imported ({one_line(error)}). Run: pip install 'vitspec[{name}]'"
        ) from None


def is_timm_pattern(name: str) -> bool:
    """Tell whether a name has a wildcard. After a source, as in `local-dir:runs/[old]`, it is part of a path."""
    return ":" not in name and not set("*?[").isdisjoint(name)


def timm_matches(pattern: str) -> list[str]:
    """Return the architectures that match a pattern; with the tags of their weights, if the pattern has a dot."""
    has_tag = "." in pattern
    names: list[str] = library("timm").list_models(pattern, include_tags=has_tag)
    if not names:
        call = "timm.list_models(include_tags=True)" if has_tag else "timm.list_models()"
        raise VitspecError(f"No timm model matches {pattern!r}. `{call}` gives the names.")
    return names
