"""Write a model's facts, and the roles of its tensors, once for each run of blocks that share them."""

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
        match = _BLOCK.fullmatch(key)
        if not match:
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
    """Turn `blocks.0-11.attn.heads` back into a fact for each block."""
    facts: dict[str, str | int | float | bool] = {}
    for key, value in folded.items():
        match = _BLOCKS.fullmatch(key)
        if not match:
            facts[key] = value
            continue
        for index in range(int(match[1]), int(match[2]) + 1):
            facts[f"blocks.{index}.{match[3]}"] = value
    return facts


def by_part(facts: Facts) -> dict[str, str]:
    """Fold facts, and give each part one line: `blocks.0-11.attn` has `heads=12, head_size=64, ...`."""
    parts: dict[str, list[str]] = {}
    for key, value in fold_blocks(facts).items():
        part, _, name = key.rpartition(".")
        parts.setdefault(part or "model", []).append(f"{name}={value}")
    return {part: ", ".join(entries) for part, entries in parts.items()}


def fold_roles(roles: Mapping[str, str]) -> dict[str, str]:
    """Give tensors that play the same role in each of several blocks one row, with `N` for the block's number."""
    rows: dict[tuple[str, str], list[str]] = {}
    for name, role in roles.items():
        rows.setdefault(_for_any_block(name, role), []).append(name)
    # A name that has another role in some block is not folded: one row would hide the other.
    patterns = Counter(map(_numberless, roles))
    folded = {}
    for (pattern, role), names in rows.items():
        if 1 < len(names) == patterns[pattern]:
            folded[pattern] = role
        else:
            for name in names:
                folded[name] = roles[name]
    return folded


def _same(first: object, second: object) -> bool:
    return type(first) is type(second) and first == second  # 1, 1.0 and True are equal, but not the same fact


def _for_any_block(name: str, role: str) -> tuple[str, str]:
    """Put `N` for the block's number in a tensor's name and in its role, if both have the same number."""
    if set(_ROLE_IN_BLOCK.findall(role)) != set(_NUMBER.findall(name)[:1]):
        return name, role
    return _numberless(name), _ROLE_IN_BLOCK.sub("block N", role)


def _numberless(name: str) -> str:
    # Only the first number is the block's, as in torchvision's `encoder_layer_3.mlp.3.bias`.
    return _NUMBER.sub("N", name, count=1)
