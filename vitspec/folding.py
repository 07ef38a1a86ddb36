"""Write a model's facts once for each run of blocks that share them."""

import re

from vitspec.results import Facts

_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")
_BLOCKS = re.compile(r"blocks\.(\d{1,4})-(\d{1,4})\.(.+)")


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


def _same(one: object, other: object) -> bool:
    return type(one) is type(other) and one == other  # 1, 1.0 and True are equal, but not the same fact
