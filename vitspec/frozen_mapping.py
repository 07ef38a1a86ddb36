"""A mapping that takes no writes, for what several rules share."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


class FrozenMapping(Mapping[Key, Entry]):
    """A read-only copy of a mapping. Unlike a `MappingProxyType`, it can be sent from one worker to another."""

    def __init__(self, entries: Mapping[Key, Entry]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: Key) -> Entry:
        return self._entries[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
