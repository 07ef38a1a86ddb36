"""Two models' architectures side by side, with none of their names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from vitspec.implementations.following import SizeKind, Sizes
from vitspec.measuring.fingerprint import differing, readout_in_words
from vitspec.recovery.facts import line_behind
from vitspec.results import Facts, Location


@dataclass(frozen=True)
class Outline:
    call: str
    subject: str  # a whole model, or which kind of layer
    facts: Facts
    defaults: Facts  # what an absent fact stands for
    sites: Mapping[str, Location]
    sizes: Sizes
    extents: Mapping[SizeKind, object]  # each kind of size, in all the parts that have one
    has_refused: bool = False  # it could not be built at the sizes that were asked for
    origins: Mapping[str, Location] = field(default_factory=dict)  # where each of torch's layers was made, by its path
    caveats: tuple[str, ...] = ()  # how the model differs from what was named

    def line(self, key: str) -> Location | None:
        """What one of torch's layers does is decided where it is made. A part that is lacking is shown by one near."""
        near = (line for name, line in reversed(list(self.sites.items())) if name.split(".")[:2] == key.split(".")[:2])
        line = line_behind(key, self.sites) or next(near, None)
        return self.origins.get(line.module, line) if line else None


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

    @property
    def sizes_apart(self) -> frozenset[SizeKind]:
        ours, theirs = self.ours.extents, self.theirs.extents
        return frozenset(kind for kind in ours.keys() & theirs.keys() if ours[kind] != theirs[kind])

    def contrasts(self) -> Iterator[Contrast]:
        ours, theirs = self.ours, self.theirs
        if ours.subject != theirs.subject:
            yield self._contrast("What is checked", "blocks.0.attn", ours.subject, theirs.subject)
            return
        facts = [ours.facts, theirs.facts]
        if (first := readout_in_words(ours.facts)) != (second := readout_in_words(theirs.facts)):
            steps = (key for key in {**facts[0], **facts[1]} if re.fullmatch(r"readouts\.0\.\d+\.(step|is)", key))
            moved = next(key for key in steps if facts[0].get(key) != facts[1].get(key))
            yield self._contrast("The readout", moved, f"({first})", f"({second})")
            facts = [{key: fact for key, fact in one.items() if not key.startswith("readouts.")} for one in facts]
        defaults = {**theirs.defaults, **ours.defaults}
        found = differing(facts[0], facts[1], defaults)
        resized = {one.name.removesuffix("head_size") for one in found if one.name.endswith(".head_size")}
        for one in found:
            if re.sub(r"(value_size|scale)$", "", one.name) not in resized:  # these merely follow
                key = one.keys[0]
                values = (defaults.get(key, "absent") if fact is None else fact for fact in (one.before, one.after))
                yield self._contrast(one.name, key.removeprefix("tables."), *values)

    def _contrast(self, name: str, key: str, ours: object, theirs: object) -> Contrast:
        return Contrast(name, ours, theirs, self.ours.line(key), self.theirs.line(key))
