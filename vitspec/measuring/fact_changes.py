"""How two sets of facts differ, told as briefly as it can be."""

import re
from dataclasses import dataclass

from vitspec.results import Facts

SUMMARY = ("norm_eps", "activation")
# A signature moves less than this between machines, where a table or a constant is made in float32.
AGREEMENT = {"tables": 1e-3, "accepted": 1e-5, "computed": 1e-5}


@dataclass(frozen=True)
class Change:
    keys: list[str]
    pattern: str  # of the keys, with a star for the block
    before: object  # None if it is absent
    after: object

    @property
    def name(self) -> str:
        return self.pattern if len(self.keys) > 1 else self.keys[0]


def differing(earlier: Facts, later: Facts, defaults: Facts) -> list[Change]:
    """The same change in many blocks is one, and what merely follows from another is left out."""
    groups: dict[tuple[str, object, object], list[str]] = {}
    for key in {**earlier, **later}:
        before, after = earlier.get(key), later.get(key)
        if {before, after} == {None, defaults.get(key)}:
            continue  # an absent key reads as its default
        # A tensor that is renamed or gone fails to load, loudly, and an argument that is gone fails the call.
        optional = key.startswith(("layout.", "defaults.", "tables.")) and (before is None or after is None)
        if before != after and not optional and not _near(key, before, after):
            groups.setdefault((re.sub(r"^blocks\.\d+", "blocks.*", key), before, after), []).append(key)
    # The summary repeats facts of the first block, so it is named only if it alone differs.
    groups = {group: keys for group, keys in groups.items() if group[0] not in SUMMARY} or groups
    # A part that came or went is one change, not one for each of its fields; and it moves every layout with it.
    changed = [group for group in groups if None not in group[1:] and not group[0].startswith("layout.")]
    parts = [group for group in groups if "none" in group[1:] or group[0].endswith(".step")]
    shown = [*changed, *(group for group in parts if group not in changed)] or list(groups)
    return [Change(groups[group], *group) for group in shown]


def readout_in_words(facts: Facts) -> str:
    steps = [key.removesuffix("step") for key in facts if re.fullmatch(r"readouts\.0\.\d+\.step", key)]
    return ", ".join(str(facts.get(f"{step}is", facts[f"{step}step"])) for step in sorted(steps))


def _near(key: str, before: object, after: object) -> bool:
    most = AGREEMENT.get(key.partition(".")[0], 0)
    return isinstance(before, float) and isinstance(after, float) and abs(before - after) <= most
