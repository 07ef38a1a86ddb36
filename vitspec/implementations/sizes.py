"""The sizes at which models are examined, chosen so that no two axes can be mistaken for each other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Literal, TypeVar

from hypothesis import strategies as st

T = TypeVar("T")
Coin = Callable[[], bool]
DrawFunction = Callable[..., Any]  # st.DrawFn is a protocol that cannot be checked at run time
Form = Literal["square", "wide", "tall"]

# Each list starts with its simplest value, which is where Hypothesis shrinks to.
_WIDE = ((2, 3), (2, 5), (3, 4), (3, 5))
_GRIDS: dict[Form, tuple[tuple[int, int], ...]] = {
    "square": ((2, 2), (3, 3), (4, 4)),
    "wide": _WIDE,
    "tall": tuple((columns, rows) for rows, columns in _WIDE),
}
_PATCHES = (2, 3, 4, 5)
_CHANNELS = (3, 1, 2, 4)
_HEADS = (2, 3, 4, 5)
_HEAD_SIZES = (8, 12, 16, 20)  # never 64, where a hard-coded scale of 1/8 would be right
_DEPTHS = (2, 3, 4)
_CLASSES = (7, 11, 13)
_BATCHES = (2, 3, 4, 5, 6)
_MAX_WIDTH = 64
_ROUND = 12  # sizes drawn at a time; each round has every trait


@dataclass(frozen=True)
class Size:
    """The sizes of one small model and its input. In a model with stages, they are those of the first."""

    grid: tuple[int, int]  # rows and columns of patches
    patch: int
    channels: int
    heads: int
    head_size: int
    depth: int
    hidden: int  # the MLP's width
    classes: int
    batch: int
    dropout: bool = False
    seed: int = 0  # for weights and images
    # Only some families have these, and family_sizes.py deals them out.
    window: tuple[int, int] = field(default=(2, 2), repr=False)
    stages: int = field(default=2, repr=False)  # at most
    steps: int = field(default=2, repr=False)  # tubelets in a clip
    tubelet: int = field(default=2, repr=False)  # frames in each

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def image(self) -> tuple[int, int]:
        return self.grid[0] * self.patch, self.grid[1] * self.patch

    @property
    def cost(self) -> int:
        """Roughly the work of one image, for ordering."""
        return self.depth * (self.grid[0] * self.grid[1] + 1) * self.width * (4 * self.width + 2 * self.hidden)

    @property
    def distinct(self) -> bool:
        """Whether the axes differ in length, with or without a class token."""
        patches = self.grid[0] * self.grid[1]
        return len({self.batch, patches, patches + 1, self.heads, self.head_size, self.width}) == 6


MINIMAL = Size((2, 2), patch=2, channels=3, heads=2, head_size=8, depth=2, hidden=28, classes=7, batch=3)


def _pick(flip: Coin, options: Sequence[T]) -> T:
    """Pick by coin flips alone, since Hypothesis mixes constants of the user's modules into the integers it draws."""
    while len(options) > 1:
        half = (len(options) + 1) // 2
        options = options[half:] if flip() else options[:half]
    return options[0]


@st.composite
def sizes(
    draw: DrawFunction,
    *,
    form: Form | None = None,
    channels: int | None = None,
    head_size: int | None = None,
    depth: int | None = None,
    dropout: bool | None = None,
) -> Size:
    """Small ViT sizes whose batch, token count, width, head count and head size all differ.

    A keyword fixes that part of the size. `form` is the shape of the grid of patches.
    """
    return _size(lambda: draw(st.booleans()), form, channels, head_size, depth, dropout)


def _size(
    flip: Coin, form: Form | None, channels: int | None, head_size: int | None, depth: int | None, dropout: bool | None
) -> Size:
    """Draw what is not fixed, each axis from the lengths that those before it have left free."""
    head_size = head_size or _pick(flip, _HEAD_SIZES)
    heads = _pick(flip, [count for count in _HEADS if count * head_size <= _MAX_WIDTH] or _HEADS[:1])
    width = heads * head_size
    taken = {heads, head_size, width}
    grids = _GRIDS[form] if form else _pick(flip, list(_GRIDS.values()))
    free_grids = [(rows, columns) for rows, columns in grids if taken.isdisjoint((rows * columns, rows * columns + 1))]
    rows, columns = _pick(flip, free_grids)
    taken |= {rows * columns, rows * columns + 1}
    return Size(
        grid=(rows, columns),
        patch=_pick(flip, _PATCHES),
        channels=channels or _pick(flip, _CHANNELS),
        heads=heads,
        head_size=head_size,
        depth=depth or _pick(flip, _DEPTHS),
        hidden=_pick(flip, (width + 12, 2 * width + 4)),
        classes=_pick(flip, [count for count in _CLASSES if count not in taken]),
        batch=_pick(flip, [count for count in _BATCHES if count not in taken][:2]),
        dropout=_pick(flip, (False, True)) if dropout is None else dropout,
        seed=_pick(flip, range(256)),
    )


def _round(seed: int, number: int) -> list[Size]:
    """Draw twelve sizes that have every trait between them.

    Hypothesis does not draw them, since its releases differ in what a seed gives and a replay must meet the same sizes.
    """
    generator = Random(f"{seed}/{number}")

    def flip() -> bool:
        return generator.random() < 0.5

    # Twelve free draws would sometimes miss a trait, so the traits are dealt out and the rest is drawn.
    forms = tuple(_GRIDS)
    drawn = []
    for place in range(_ROUND):
        channels = head_size = None
        if place < len(_CHANNELS):
            channels, head_size = _CHANNELS[place], _HEAD_SIZES[place]
        depth = (2, 3, 2, None)[place % 4]
        drawn.append(_size(flip, forms[place % 3], channels, head_size, depth, place in (2, 3, 7, 10)))
    return drawn


def stream(seed: int) -> Iterator[Size]:
    """Yield distinct sizes in the order of drawing, the minimal one first."""
    yield replace(MINIMAL, seed=seed)
    seen = {MINIMAL}
    for number in range(2**16):
        drawn = _round(seed, number)
        if number == 0:
            del drawn[0]  # the minimal size has taken its place
        for size in drawn:
            unseeded = replace(size, seed=0)
            if unseeded not in seen:
                seen.add(unseeded)
                yield replace(size, seed=(seed * 256 + size.seed) * 1024 + len(seen))


def squared(size: Size) -> Size:
    """Give a size a square grid: of its shorter side if the axes then still differ, and else of its longer one."""
    shorter, longer = sorted(size.grid)
    smaller = replace(size, grid=(shorter, shorter))
    if smaller.distinct:
        return smaller
    return replace(size, grid=(longer, longer))


def lengthened(size: Size, least_side: int) -> Size:
    """Add rows and columns to a grid with too short a side. Grids that differed still do, and so do the axes."""
    if min(size.grid) >= least_side:
        return size
    others = {size.batch, size.heads, size.head_size, size.width}
    rows, columns = (side + least_side - MINIMAL.grid[0] for side in size.grid)
    while not others.isdisjoint((rows * columns, rows * columns + 1)):
        rows, columns = rows + 1, columns + 1
    return replace(size, grid=(rows, columns))


def simpler(size: Size) -> Iterator[Size]:
    """Yield sizes that are simpler in one respect, each with a batch that keeps its axes apart."""
    grids = [grid for grid in ((2, 2), (2, 3), (3, 2), (3, 3)) if grid[0] * grid[1] < size.grid[0] * size.grid[1]]
    simpler_values: dict[str, Sequence[Any]] = {
        "dropout": [False],
        "depth": range(2, size.depth),
        "grid": grids,
        "heads": range(2, size.heads),
        "head_size": range(8, size.head_size, 4),
        "patch": range(2, size.patch),
        "hidden": [min(size.hidden, size.width + 12)],
        "channels": [MINIMAL.channels],
        "classes": [MINIMAL.classes],
    }
    for name, values in simpler_values.items():
        for value in values:
            if value == getattr(size, name):
                continue
            for batch in _BATCHES:
                option = replace(size, batch=batch, **{name: value})
                if option.distinct:
                    yield option
                    break


def ladder(size: Size) -> Iterator[Size]:
    """Yield a size, then others like it that meet the demands which constructors commonly make."""
    square = squared(size)
    side = square.grid[0]
    yield from dict.fromkeys(
        [
            size,
            square,
            replace(size, grid=(size.grid[0] + 3, size.grid[1] + 3)),
            replace(square, grid=(side + 3, side + 3)),
            replace(square, grid=(2 * side, 2 * side)),
            replace(square, channels=3),
            replace(square, depth=size.depth + size.depth % 2),
            replace(square, head_size=24),
            replace(square, head_size=32, hidden=64 * size.heads),
            replace(square, patch=4, channels=3),
            replace(square, patch=16, channels=3),
            replace(square, grid=(8, 8), patch=4, channels=3, heads=8, head_size=32, hidden=512),
        ]
    )
