"""Two models' architectures side by side, with none of their names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from vitspec.frozen_mapping import FrozenMapping
from vitspec.implementations.following import MeasuredSizes, SizeKind
from vitspec.measuring.core_matching import HeldCore, NoMatch
from vitspec.measuring.fingerprint import differing
from vitspec.recovery.facts import line_behind
from vitspec.results import Facts, Location


def _freeze_dicts(record: Any) -> None:
    for attribute in fields(record):
        value = getattr(record, attribute.name)
        if isinstance(value, dict):
            object.__setattr__(record, attribute.name, FrozenMapping(value))


@dataclass(frozen=True)
class Outline:
    """What `--vit-like` compares of one model."""

    call: str
    subject: str  # a whole model, or which kind of layer
    facts: Facts
    defaults: Facts  # what an absent fact stands for
    sites: Mapping[str, Location]
    sizes: MeasuredSizes
    extents: Mapping[SizeKind, object]  # each kind of size, in all the parts that have one
    branches: frozenset[str] = frozenset()  # the path of each
    cores: Mapping[str, HeldCore] = field(default_factory=dict)  # of those whose design is not known
    has_refused: bool = False  # it could not be built at the sizes that were asked for
    origins: Mapping[str, Location] = field(default_factory=dict)  # where each of torch's layers was made, by its path
    caveats: tuple[str, ...] = ()  # how the model differs from what was named

    def __post_init__(self) -> None:
        _freeze_dicts(self)

    def line(self, key: str) -> Location | None:
        """Find the line that decides a fact. For one of torch's layers, that is where it is made."""
        line = line_behind(key, self.sites)
        if line is None:  # a part that is lacking is shown by the last one of its block
            near = [site for name, site in self.sites.items() if name.split(".")[:2] == key.split(".")[:2]]
            if not near:
                return None
            line = near[-1]
        return self.origins.get(line.module, line)


@dataclass(frozen=True)
class Contrast:
    """A fact in which two models differ."""

    name: str
    ours: object
    theirs: object
    location: Location | None
    their_location: Location | None


@dataclass(frozen=True)
class Likeness:
    """A model and the one that it is to be like, built at the same sizes as far as both take them as arguments."""

    name: str  # of the other
    ours: Outline
    theirs: Outline
    other_defaults: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # of sizes that were set alike
    unmatched_cores: Mapping[str, NoMatch] = field(default_factory=dict)  # by their paths

    def __post_init__(self) -> None:
        _freeze_dicts(self)

    @property
    def sizes_apart(self) -> frozenset[SizeKind]:
        """The kinds of size that both models have, and in which they differ."""
        ours, theirs = self.ours.extents, self.theirs.extents
        return frozenset(kind for kind in ours.keys() & theirs.keys() if ours[kind] != theirs[kind])

    def contrasts(self) -> Iterator[Contrast]:
        """Yield each fact in which the two differ, but for those that merely follow from another."""
        ours, theirs = self.ours, self.theirs
        if ours.subject != theirs.subject:
            yield self._contrast("What is checked", "blocks.0.attn", ours.subject, theirs.subject)
            return
        defaults = {**theirs.defaults, **ours.defaults}
        found = differing(ours.facts, theirs.facts, defaults)
        resized = {change.name.removesuffix("head_size") for change in found if change.name.endswith(".head_size")}
        for change in found:
            if re.sub(r"(value_size|scale)$", "", change.name) in resized:
                continue
            if_absent = defaults.get(change.key, "absent")
            here = if_absent if change.before is None else change.before
            there = if_absent if change.after is None else change.after
            yield self._contrast(change.name, change.key.removeprefix("tables."), here, there)
        for path, found_apart in self.unmatched_cores.items():
            if found_apart.is_certain:
                own, other = found_apart.lines
                name = f"The core of {re.sub(r'[0-9]+', '*', path, count=1)} ({found_apart.reason})"
                yield Contrast(name, "one function", "another", own or ours.line(path), other or theirs.line(path))

    def _contrast(self, name: str, key: str, ours: object, theirs: object) -> Contrast:
        return Contrast(name, ours, theirs, self.ours.line(key), self.theirs.line(key))
