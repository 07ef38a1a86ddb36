"""Turn a drawn size into constructor arguments, given what each argument means."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vitspec.implementations.arguments.blueprint import REQUIRED, Blueprint, Path, Values
from vitspec.implementations.arguments.family import PLAIN, Family
from vitspec.implementations.arguments.held import Held, Pair, as_pair
from vitspec.implementations.arguments.roles import GRID, IMAGE, INDICES, PATCH, Role
from vitspec.implementations.arguments.vocabulary import evident, is_whole
from vitspec.implementations.layouts import InputShape, Layout
from vitspec.implementations.sizes import Size, extended, squared

DROPOUT_RATE = 0.1
_ANY_HEADS_WIDTH = 96  # divides into every usual number of heads
_LONGEST_GRID = 16
_INDEPENDENT = {Role.WIDTH, Role.DEPTH, Role.HIDDEN, Role.RATIO, Role.CLASSES, Role.SIDE_WIDTH}


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    given: Values  # by the user
    roles: Mapping[Path, Role]
    kept: frozenset[Path] = frozenset()  # understood, but left at their defaults
    observed: Held = field(default_factory=Held)
    stride: int = 1  # how much a convolutional stem shrinks the image before it is cut into patches
    oblong: bool = False  # whether non-square images can be asked for
    free_width: bool = False  # whether the width may differ from heads x head size
    family: Family = PLAIN
    least_depth: int = 0  # with fewer blocks, the model leaves out steps that it takes at its own depth

    @property
    def varied(self) -> dict[Path, Role]:
        return {path: role for path, role in self.roles.items() if path not in self.given and path not in self.kept}

    def has(self, roles: set[Role]) -> bool:
        return not roles.isdisjoint(self.roles.values())

    def varies(self, roles: set[Role]) -> bool:
        return not roles.isdisjoint(self.varied.values())

    def keeping(self, roles: set[Role]) -> "Plan":
        """Leave the arguments with these roles at their defaults, where they have one."""
        slots = self.blueprint.slots()
        more = {path for path, role in self.varied.items() if role in roles and slots[path].default is not REQUIRED}
        # A list that keeps its default has an entry for every stage, and so must the others.
        family = replace(self.family, fewer_stages=False) if more & self.family.staged else self.family
        return replace(self, kept=self.kept | more, family=family)

    def at_defaults(self) -> "Plan":
        """With every argument at its default, where it has one, and nothing held that was seen at another size."""
        return replace(self, observed=Held(), stride=1).keeping(set(Role))

    def observing(self, **sizes: Any) -> "Plan":
        return replace(self, observed=replace(self.observed, **sizes))

    def taking(self, shape: InputShape) -> "Plan":
        channels, frames, image = self.family.layout.split(shape)
        return self.observing(channels=channels, frames=frames, image=image)

    def without(self, path: Path) -> "Plan":
        roles = {other: role for other, role in self.roles.items() if other != path}
        return replace(self, blueprint=self.blueprint.having(path, None), roles=roles)

    @property
    def held(self) -> Held:
        held, slots = Held(), self.blueprint.slots()
        # A default behind **kwargs may be overridden on the way, so it is not believed.
        known = {path: slots[path].default for path in self.roles if path in self.kept and slots[path].named}
        for path, value in {**known, **self.given}.items():
            if path in self.roles and value is not None:
                held = held.with_argument(self.roles[path], value)
        return replace(held, **{name: value for name, value in vars(self.observed).items() if value})

    def geometry(self, size: Size) -> tuple[Pair, Pair, Pair]:
        """The image, the patch and the grid: of one frame of a clip, and with one row for a signal."""
        held = self.held
        if self.family.layout is Layout.SIGNAL:
            length = held.image[1] if held.image else None
            side = held.patch[1] if held.patch else _dividing_patch(as_pair(length), size) if length else size.patch
            length = length or side * math.prod(size.grid)
            return (1, length), (1, side), (1, length // side)
        if held.image is None:
            grid = held.grid or (size if self.oblong else squared(size)).grid
            patch = held.patch or (size.patch, size.patch)
            return (grid[0] * patch[0] * self.stride, grid[1] * patch[1] * self.stride), patch, grid
        height, width = held.image
        if held.patch or not held.grid:
            patch = held.patch or as_pair(_dividing_patch(held.image, size))
            return held.image, patch, (height // patch[0], width // patch[1])
        return held.image, (height // held.grid[0], width // held.grid[1]), held.grid

    def timing(self, size: Size) -> Pair:
        """The frames of a clip, and those of one tubelet."""
        if not self.family.layout.has_time:
            return 1, 1
        held, size = self.held, extended(size)
        image, patch, _ = self.geometry(size)
        held = replace(held, tubelet=patch[0]) if self.family.cubic_patch else held
        held = replace(held, frames=image[0]) if self.family.cubic_image else held
        if held.frames and not held.tubelet:
            fitting = (count for count in (size.tubelet, 2, 3) if held.frames % count == 0 and held.frames > count)
            return held.frames, next(fitting, 1)
        tubelet = held.tubelet or size.tubelet
        return held.frames or size.steps * tubelet, tubelet

    def patch(self, size: Size) -> tuple[int, ...]:
        """With a length for each axis that is known to be cut."""
        patch = self.geometry(size)[1]
        if self.family.layout is Layout.SIGNAL:
            return patch[1:]
        is_cut = self.has({Role.TUBELET, Role.TUBE}) or self.held.tubelet or self.family.cubic_patch
        return (self.timing(size)[1], *patch) if is_cut else patch

    def channels(self, size: Size) -> int:
        return self.held.channels or (size.channels if self.varies({Role.CHANNELS, Role.CHW, Role.HWC}) else 3)

    def input_shape(self, size: Size) -> InputShape:
        return self.family.layout.shape(self.channels(size), self.timing(size)[0], self.geometry(size)[0])

    def widths(self, size: Size) -> tuple[int, int, int]:
        """The width, the number of heads and the size of one."""
        held = self.held
        width = held.width or (None if self.has({Role.HEADS, Role.HEAD_SIZE}) else _ANY_HEADS_WIDTH)
        if width is None:
            heads, head_size = held.heads or size.heads, held.head_size or size.head_size
            apart = self.free_width and size.patch % 2  # about half of the sizes, and not the smallest
            return heads * (head_size + 4 * apart), heads, head_size
        fitting = [count for count in range(2, 17) if width % (4 * count) == 0 and width >= 8 * count]
        fitting = fitting or [count for count in range(2, 17) if width % count == 0][:1] or [1]
        heads = held.heads or fitting[(size.heads - 2) % len(fitting)]
        return width, heads, held.head_size or width // heads

    def sizes(self, size: Size) -> dict[Role, Any]:
        """The value for an argument of each role."""
        (image, patch, grid), channels = self.geometry(size), self.channels(size)
        width, heads, head_size = self.widths(size)
        (frames, tubelet), held = self.timing(size), self.held
        window = held.window or extended(size).window[0]
        # Without heads of its own, a decoder may use the encoder's.
        side_heads = held.side_heads or (2 + (heads == 2) if self.has({Role.SIDE_HEADS}) else heads)
        if held.side_width and not held.side_heads:
            side_heads = math.gcd(held.side_width, 4)
        side_width = side_heads * (8 if side_heads * 8 != width else 12)
        return {
            Role.IMAGE: image[0] if image[0] == image[1] else image,
            Role.IMAGE_PAIR: image,
            Role.IMAGE_HEIGHT: image[0],
            Role.IMAGE_WIDTH: image[1],
            Role.CHW: (channels, *image),
            Role.HWC: (*image, channels),
            Role.PATCH: patch[self.family.layout is Layout.SIGNAL],
            Role.PATCH_PAIR: patch,
            Role.PATCH_HEIGHT: patch[0],
            Role.PATCH_WIDTH: patch[1],
            Role.GRID: grid[0],
            Role.GRID_PAIR: grid,
            Role.PATCH_COUNT: grid[0] * grid[1],
            Role.TOKEN_COUNT: grid[0] * grid[1] + 1,
            Role.PIXELS: channels * math.prod(self.patch(size)),
            Role.CHANNELS: channels,
            Role.WIDTH: width,
            Role.DEPTH: held.depth or max(size.depth, self.least_depth, self.family.depth_for_indices(self.given)),
            Role.HEADS: heads,
            Role.HEAD_SIZE: head_size,
            Role.INNER: heads * head_size,
            Role.HIDDEN: size.hidden + 4 * (size.hidden == width),
            Role.RATIO: 2,
            Role.CLASSES: size.classes,
            Role.BATCH: size.batch,
            Role.DROPOUT: DROPOUT_RATE if size.dropout else 0.0,
            Role.FRAMES: frames,
            Role.TUBELET: tubelet,
            Role.VOLUME: (frames, *image),
            Role.TUBE: (tubelet, *patch),
            Role.LENGTH: image[1],
            Role.WINDOW: window * (patch[0] * self.stride if self.blueprint.access.windows_in_pixels else 1),
            Role.SHIFT: window // 2,
            Role.SIDE_WIDTH: side_width,
            Role.SIDE_HIDDEN: 2 * side_width + 4,
            Role.SIDE_HEADS: side_heads,
            Role.SIDE_DEPTH: min(size.depth - 1, 2) or 1,
        }

    def values(self, size: Size) -> dict[Path, Any]:
        sizes, slots = self.sizes(size), self.blueprint.slots()
        of_family = partial(self.family.value, size=extended(size), sizes=sizes, least_depth=self.least_depth)
        drawn = {
            path: of_family(path, role) if path in self.family.roles else sizes[role]
            for path, role in self.varied.items()
            if role is not Role.DROPOUT or size.dropout or slots[path].default is REQUIRED
        }
        stand_ins = {path: slot.stand_in for path, slot in slots.items() if slot.stand_in is not REQUIRED}
        return {**self.evident_values(), **stand_ins, **drawn, **self.given}

    def evident_values(self) -> dict[Path, Any]:
        """For required arguments that are not sizes, and for a device that defaults to a GPU."""
        return {
            path: value
            for path, slot in self.blueprint.slots().items()
            if slot.default is REQUIRED or (path[-1] == "device" and str(slot.default).startswith(("cuda", "mps")))
            if self.roles.get(path, Role.DROPOUT) is Role.DROPOUT and (value := evident(path, slot)) is not REQUIRED
        }

    @property
    def knows_image(self) -> bool:
        """Whether the arguments say how large the images are. A number of tokens could as well be a text's."""
        return self.has(IMAGE) or (self.has(GRID - {Role.TOKEN_COUNT}) and self.has(PATCH)) or self.family.free_image

    @property
    def has_learned_geometry(self) -> bool:
        """Whether an argument that the other sizes must agree with has its role from one experiment."""
        slots = self.blueprint.slots()
        return any(slots[path].means and role not in _INDEPENDENT for path, role in self.varied.items())

    @property
    def has_windows_or_stages(self) -> bool:
        return self.family.stages > 1 or self.has({Role.WINDOW})

    @property
    def names_both_sides(self) -> bool:
        """Whether the arguments invite an oblong image, as opposed to letting a pair through."""
        return self.oblong and self.has({Role.IMAGE_PAIR, Role.IMAGE_HEIGHT, Role.CHW, Role.HWC, Role.VOLUME})

    def obscure(self) -> list[Path]:
        """Arguments that may rule a size out: windows, stages, block indices, unknown ones that look like sizes."""
        ruling = [
            path for path, role in self.roles.items() if role in {Role.WINDOW, *INDICES} or path in self.family.staged
        ]
        return ruling + [
            path
            for path, slot in self.blueprint.slots().items()
            if path not in self.roles and path not in self.given and slot.means is None
            for number in (slot.default[-1:] if isinstance(slot.default, tuple | list) else [slot.default])
            if is_whole(number) and number > 1
        ]


def _dividing_patch(image: Pair, size: Size) -> int:
    common = math.gcd(*image)
    sides = [side for side in range(2, min(image) // 2 + 1) if common % side == 0]
    sides = [side for side in sides if max(image) <= side * _LONGEST_GRID][:3] or sides[-1:] or [common]
    return sides[size.patch % len(sides)]
