"""Write a model's facts once for each run of blocks that share them."""

import re
from collections import Counter
from collections.abc import Mapping

from vitspec.results import Facts

_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")
_BLOCKS = re.compile(r"blocks\.(\d{1,4})-(\d{1,4})\.(.+)")
_NUMBER = re.compile(r"\d+")
_ROLE_IN_BLOCK = re.compile(r"\bblock (\d+)\b")


def fold_blocks(facts: Facts) -> Facts:
    """Turn equal `blocks.0.attn.heads` to `blocks.11.attn.heads` into `blocks.0-11.attn.heads`."""
    folded = {}
    for key, value in facts.items():
        if not (match := _BLOCK.fullmatch(key)):
            folded[key] = value
            continue
        first, name = int(match[1]), match[2]
        if _same(facts.get(f"blocks.{first - 1}.{name}"), value):
            continue
        last = first
        while _same(facts.get(f"blocks.{last + 1}.{name}"), value):
            last += 1
        folded[f"blocks.{first}-{last}.{name}" if last > first else key] = value
    return folded


def unfold_blocks(folded: Facts) -> Facts:
    facts: dict[str, str | int | float | bool] = {}
    for key, value in folded.items():
        if match := _BLOCKS.fullmatch(key):
            facts |= {f"blocks.{index}.{match[3]}": value for index in range(int(match[1]), int(match[2]) + 1)}
        else:
            facts[key] = value
    return facts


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


def _same(one: object, other: object) -> bool:
    return type(one) is type(other) and one == other  # 1, 1.0 and True are equal, but not the same fact
