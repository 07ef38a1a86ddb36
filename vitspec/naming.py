"""Names as reports give them: many in few words, the modules around one, and that of a dtype."""

import re
from collections.abc import Collection, Iterable

_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)")  # the first number in a dotted name
_FEW = 4


def folded(names: Iterable[str]) -> str:
    """Every name, with those that differ only in their block as one: "blocks.0-3,7.mlp.fc1.bias"."""
    blocks: dict[tuple[str, ...], set[int]] = {}
    for name in names:
        blocks.setdefault(tuple(_BLOCK.split(name, maxsplit=1)), set()).update(map(int, _BLOCK.findall(name)[:1]))
    return ", ".join(_runs(numbers).join(parts) for parts, numbers in blocks.items())


def some(names: Collection[str], separator: str = ", ", most: int = _FEW) -> str:
    rest = len(names) - most
    return separator.join(list(names)[:most]) + (f" and {rest} more" if rest > 0 else "")


def enclosing(path: str) -> list[str]:
    """Each leading run of a dotted path's parts, the whole path last."""
    names = path.split(".")
    return [".".join(names[:length]) for length in range(1, len(names) + 1)]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _runs(numbers: set[int]) -> str:
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
