"""A model's facts and roles as short tables."""

import re
from collections import Counter
from collections.abc import Mapping

from vitspec.folding import fold_blocks
from vitspec.results import Facts

_NUMBER = re.compile(r"\d+")
_ROLE_IN_BLOCK = re.compile(r"\bblock (\d+)\b")


def by_part(facts: Facts) -> dict[str, str]:
    """The folded facts, a line for each part: `blocks.0-11.attn` has `heads=12, head_size=64, ...`."""
    parts: dict[str, list[str]] = {}
    for key, value in fold_blocks(facts).items():
        part, _, name = key.rpartition(".")
        parts.setdefault(part or "model", []).append(f"{name}={value}")
    return {part: ", ".join(entries) for part, entries in parts.items()}


def fold_roles(roles: Mapping[str, str]) -> dict[str, str]:
    """One row, with `N` for the block's number, for tensors that play the same role in each of several blocks."""
    rows: dict[tuple[str, str], list[str]] = {}
    for name, role in roles.items():
        rows.setdefault(_for_any_block(name, role), []).append(name)
    # A name that has another role in some block is not folded: one row would hide the other.
    patterns = Counter(map(_numberless, roles))
    folded: dict[str, str] = {}
    for (pattern, role), names in rows.items():
        alike = 1 < len(names) == patterns[pattern]
        folded |= {pattern: role} if alike else {name: roles[name] for name in names}
    return folded


def _for_any_block(name: str, role: str) -> tuple[str, str]:
    if set(_ROLE_IN_BLOCK.findall(role)) != set(_NUMBER.findall(name)[:1]):
        return name, role
    return _numberless(name), _ROLE_IN_BLOCK.sub("block N", role)


def _numberless(name: str) -> str:
    """Only the first number is the block's, as in torchvision's `encoder_layer_3.mlp.3.bias`."""
    return _NUMBER.sub("N", name, count=1)
