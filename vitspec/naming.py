"""Names as reports give them: many in few words, the modules around one, and that of a dtype."""

import re
from collections.abc import Collection, Iterable

_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)")  # the first number in a dotted name
_FEW = 4


def folded(names: Iterable[str]) -> str:
    """List names, and write those that differ only in their block as one: "blocks.0-3,7.mlp.fc1.bias"."""
    blocks: dict[tuple[str, ...], set[int]] = {}  # by the text before and after the block's number
    for name in names:
        around = tuple(_BLOCK.split(name, maxsplit=1))
        numbers = blocks.setdefault(around, set())
        number = _BLOCK.search(name)
        if number:
            numbers.add(int(number[0]))
    return ", ".join(_runs(numbers).join(around) for around, numbers in blocks.items())


def some(names: Collection[str], separator: str = ", ", most: int = _FEW) -> str:
    """List the first few names, and count the others: "a, b, c, d and 3 more"."""
    listed = separator.join(list(names)[:most])
    if len(names) > most:
        listed += f" and {len(names) - most} more"
    return listed


def numberless(name: str) -> str:
    """Write a name as all blocks have it: "blocks.3.mlp.0.bias" as "blocks.N.mlp.N.bias"."""
    return re.sub(r"\d+(?=\.)", "N", name)


def enclosing(path: str) -> list[str]:
    """List the modules on the way to a dotted path: "a.b.c" gives "a", "a.b" and "a.b.c"."""
    names = path.split(".")
    return [".".join(names[:length]) for length in range(1, len(names) + 1)]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _runs(numbers: set[int]) -> str:
    """Write {0, 1, 2, 3, 7} as "0-3,7"."""
    runs = []
    for start in sorted(numbers):
        if start - 1 in numbers:
            continue
        end = start
        while end + 1 in numbers:
            end += 1
        runs.append(f"{start}-{end}" if end > start else str(start))
    return ",".join(runs)
