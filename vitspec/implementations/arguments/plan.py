"""Turn a drawn size into constructor arguments, given what each argument means."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vitspec.implementations.arguments.family import PLAIN, ModelFamily
from vitspec.implementations.arguments.held import FixedSizes, Pair, as_pair
from vitspec.implementations.arguments.roles import GRID, IMAGE, INDICES, PATCH, Role
from vitspec.implementations.arguments.signature import REQUIRED, ConstructorSignature, Path, Values
from vitspec.implementations.arguments.vocabulary import evident, is_list, is_whole
from vitspec.implementations.layouts import InputLayout, InputShape
from vitspec.implementations.sizes import Size, lengthened, squared

DROPOUT_RATE = 0.1
_ANY_HEADS_WIDTH = 96  # divides into every usual number of heads
_LONGEST_GRID = 16
_INDEPENDENT = {Role.WIDTH, Role.DEPTH, Role.HIDDEN, Role.RATIO, Role.CLASSES, Role.SIDE_WIDTH}


class PatchGeometry(NamedTuple):
    """How one image is cut. A clip has that of one frame, and a signal has one row."""

    image: Pair
    patch: Pair
    grid: Pair


@dataclass(frozen=True)
class ArgumentPlan:
    """One reading of a constructor's arguments, from which the call and the input at any drawn size follow.

    An argument with a role is *varied* with the size, unless the user has *given* it or it is *kept* at its default.
    The sizes that those fix, with the ones that were *observed* on a built model, are *held*, and the varied ones
    are fitted to them: with `heads=3` given, the drawn width is three times the drawn size of a head.
    """

    signature: ConstructorSignature
    given: Values  # by the user
    roles: Mapping[Path, Role]
    kept: frozenset[Path] = frozenset()  # understood, but left at their defaults
    observed: FixedSizes = field(default_factory=FixedSizes)
    stride: int = 1  # how much a convolutional stem shrinks the image before it is cut into patches
    oblong: bool = False  # whether non-square images can be asked for
    free_width: bool = False  # whether the width may differ from heads x head size
    family: ModelFamily = PLAIN
    least_depth: int = 0  # with fewer blocks, the model leaves out steps that it takes at its own depth
    least_side: int = 0  # with fewer patches a side, the model crashes, or selects all its tokens

    @property
    def varied(self) -> dict[Path, Role]:
        """The arguments that follow the drawn size."""
        return {path: role for path, role in self.roles.items() if path not in self.given and path not in self.kept}

    def varied_as(self, role: Role) -> list[Path]:
        return [path for path, other in self.varied.items() if other is role]

    def has(self, roles: set[Role]) -> bool:
        """Tell whether some argument has one of these roles."""
        return not roles.isdisjoint(self.roles.values())

    def varies(self, roles: set[Role]) -> bool:
        """Tell whether some argument with one of these roles follows the drawn size."""
        return not roles.isdisjoint(self.varied.values())

    def keeping(self, roles: set[Role]) -> "ArgumentPlan":
        """Leave the arguments with these roles at their defaults, where they have one."""
        slots = self.signature.slots()
        more = {path for path, role in self.varied.items() if role in roles and slots[path].default is not REQUIRED}
        plan = replace(self, kept=self.kept | more)
        if more & self.family.staged:  # a list that keeps its default has an entry for every stage, and so must all
            return plan.in_family(fewer_stages=False)
        return plan

    def at_defaults(self) -> "ArgumentPlan":
        """Leave every argument at its default, where it has one, and hold nothing that was seen at another size."""
        return replace(self, observed=FixedSizes(), stride=1).keeping(set(Role))

    def observing(self, **sizes: Any) -> "ArgumentPlan":
        """Hold some sizes at what the model was seen to have."""
        return replace(self, observed=replace(self.observed, **sizes))

    def in_family(self, **traits: Any) -> "ArgumentPlan":
        """Change some traits of the family."""
        return replace(self, family=replace(self.family, **traits))

    def taking(self, shape: InputShape) -> "ArgumentPlan":
        """Hold the input at this shape."""
        channels, frames, image = self.family.layout.split(shape)
        return self.observing(channels=channels, frames=frames, image=image)

    def without(self, path: Path) -> "ArgumentPlan":
        """Drop an argument that the constructor turned out not to take."""
        roles = {other: role for other, role in self.roles.items() if other != path}
        return replace(self, signature=self.signature.having(path, None), roles=roles)

    @property
    def held(self) -> FixedSizes:
        """The sizes that do not follow the draw."""
        held, slots = FixedSizes(), self.signature.slots()
        # A default behind **kwargs may be overridden on the way, so it is not believed.
        known = {path: slots[path].default for path in self.roles if path in self.kept and slots[path].named}
        for path, value in {**known, **self.given}.items():
            if path in self.roles and value is not None:
                held = held.with_argument(self.roles[path], value)
        observed = {name: value for name, value in vars(self.observed).items() if value}
        return replace(held, **observed)

    def geometry(self, size: Size) -> PatchGeometry:
        """Work out the image, the patch and the grid from those of them that are held, and from the drawn size."""
        held = self.held
        if self.family.layout is InputLayout.SIGNAL:
            return _signal_geometry(held, lengthened(size, self.least_side))
        if held.image is None:
            if not self.oblong:
                size = squared(size)
            rows, columns = held.grid or lengthened(size, self.least_side).grid
            patch = held.patch or (size.patch, size.patch)
            image = rows * patch[0] * self.stride, columns * patch[1] * self.stride
            return PatchGeometry(image, patch, (rows, columns))
        height, width = held.image
        if held.grid and not held.patch:
            return PatchGeometry(held.image, (height // held.grid[0], width // held.grid[1]), held.grid)
        patch = held.patch or as_pair(_dividing_patch(held.image, size))
        return PatchGeometry(held.image, patch, (height // patch[0], width // patch[1]))

    def timing(self, size: Size) -> Pair:
        """Work out the frames of a clip, and those of one tubelet."""
        if not self.family.layout.has_time:
            return 1, 1
        held, geometry = self.held, self.geometry(size)
        tubelet = geometry.patch[0] if self.family.cubic_patch else held.tubelet
        frames = geometry.image[0] if self.family.cubic_image else held.frames
        if frames and not tubelet:
            for count in (size.tubelet, 2, 3):
                if frames % count == 0 and frames > count:
                    return frames, count
            return frames, 1
        tubelet = tubelet or size.tubelet
        return frames or size.steps * tubelet, tubelet

    def patch(self, size: Size) -> tuple[int, ...]:
        """Return the patch, with a length for each axis that is known to be cut."""
        patch = self.geometry(size).patch
        if self.family.layout is InputLayout.SIGNAL:
            return patch[1:]
        if self.has({Role.TUBELET, Role.TUBE}) or self.held.tubelet or self.family.cubic_patch:
            _, tubelet = self.timing(size)
            return tubelet, *patch
        return patch

    def channels(self, size: Size) -> int:
        drawn = size.channels if self.varies({Role.CHANNELS, Role.CHW, Role.HWC}) else 3
        return self.held.channels or drawn

    def input_shape(self, size: Size) -> InputShape:
        frames, _ = self.timing(size)
        return self.family.layout.shape(self.channels(size), frames, self.geometry(size).image)

    def identity(self, size: Size) -> tuple[str, InputShape]:
        """Return the constructor call and the input. Sizes that no argument reaches leave both as they are."""
        return self.signature.spell(self.values(size)), self.input_shape(size)

    def widths(self, size: Size) -> tuple[int, int, int]:
        """Work out the width, the number of heads and the size of one."""
        held = self.held
        if held.width or not self.has({Role.HEADS, Role.HEAD_SIZE}):
            width = held.width or _ANY_HEADS_WIDTH
            fitting = _head_counts(width)
            heads = held.heads or fitting[(size.heads - 2) % len(fitting)]
            return width, heads, held.head_size or width // heads
        heads, head_size = held.heads or size.heads, held.head_size or size.head_size
        if self.free_width and size.patch % 2:  # about half of the sizes, and not the smallest
            return heads * (head_size + 4), heads, head_size
        return heads * head_size, heads, head_size

    def _side_widths(self, width: int, heads: int) -> tuple[int, int]:
        """Work out the width and the heads of a decoder or a neck, unlike the encoder's where they can be."""
        held = self.held
        if held.side_heads:
            side_heads = held.side_heads
        elif held.side_width:
            side_heads = math.gcd(held.side_width, 4)
        elif self.has({Role.SIDE_HEADS}):
            side_heads = _unless_equal(2, heads, step=1)
        else:  # without heads of its own, a decoder may use the encoder's
            side_heads = heads
        return _unless_equal(8 * side_heads, width, step=4 * side_heads), side_heads

    def sizes(self, size: Size) -> dict[Role, Any]:
        """Return the value for an argument of each role."""
        held, channels = self.held, self.channels(size)
        image, patch, grid = self.geometry(size)
        frames, tubelet = self.timing(size)
        width, heads, head_size = self.widths(size)
        side_width, side_heads = self._side_widths(width, heads)
        window = held.window or size.window[0]
        window_unit = patch[0] * self.stride if self.signature.access.windows_in_pixels else 1
        return {
            Role.IMAGE: image[0] if image[0] == image[1] else image,
            Role.IMAGE_PAIR: image,
            Role.IMAGE_HEIGHT: image[0],
            Role.IMAGE_WIDTH: image[1],
            Role.CHW: (channels, *image),
            Role.HWC: (*image, channels),
            Role.PATCH: patch[1] if self.family.layout is InputLayout.SIGNAL else patch[0],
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
            Role.HIDDEN: _unless_equal(size.hidden, width, step=4),
            Role.RATIO: 2,
            Role.CLASSES: size.classes,
            Role.BATCH: size.batch,
            Role.DROPOUT: DROPOUT_RATE if size.dropout else 0.0,
            Role.FRAMES: frames,
            Role.TUBELET: tubelet,
            Role.VOLUME: (frames, *image),
            Role.TUBE: (tubelet, *patch),
            Role.LENGTH: image[1],
            Role.WINDOW: window * window_unit,
            Role.SHIFT: window // 2,
            Role.SIDE_WIDTH: side_width,
            Role.SIDE_HIDDEN: 2 * side_width + 4,
            Role.SIDE_HEADS: side_heads,
            Role.SIDE_DEPTH: min(size.depth - 1, 2) or 1,
        }

    def values(self, size: Size) -> dict[Path, Any]:
        """Return the arguments to pass at a drawn size."""
        sizes, slots = self.sizes(size), self.signature.slots()
        values = self._evident_values()
        values |= {path: slot.stand_in for path, slot in slots.items() if slot.stand_in is not REQUIRED}
        for path, role in self.varied.items():
            if role is Role.DROPOUT and not size.dropout and slots[path].default is not REQUIRED:
                continue
            if path in self.family.roles:
                values[path] = self.family.value(path, role, size, sizes, self.least_depth)
            else:
                values[path] = sizes[role]
        return {**values, **self.given}

    def _evident_values(self) -> dict[Path, Any]:
        """Return values for required arguments that are not sizes, and for a device that defaults to a GPU."""
        values = {}
        for path, slot in self.signature.slots().items():
            wants_a_gpu = path[-1] == "device" and str(slot.default).startswith(("cuda", "mps"))
            if (slot.default is REQUIRED or wants_a_gpu) and self.roles.get(path) in (None, Role.DROPOUT):
                value = evident(path, slot)
                if value is not REQUIRED:
                    values[path] = value
        return values

    @property
    def knows_image(self) -> bool:
        """Whether the arguments say how large the images are. A number of tokens could as well be a text's."""
        return self.has(IMAGE) or (self.has(GRID - {Role.TOKEN_COUNT}) and self.has(PATCH)) or self.family.free_image

    @property
    def has_learned_geometry(self) -> bool:
        """Whether an argument that the other sizes must agree with has its role from one experiment."""
        slots = self.signature.slots()
        return any(slots[path].means and role not in _INDEPENDENT for path, role in self.varied.items())

    @property
    def has_windows_or_stages(self) -> bool:
        return self.family.stages > 1 or self.has({Role.WINDOW})

    @property
    def names_both_sides(self) -> bool:
        """Whether the arguments invite an oblong image, as opposed to letting a pair through."""
        return self.oblong and self.has({Role.IMAGE_PAIR, Role.IMAGE_HEIGHT, Role.CHW, Role.HWC, Role.VOLUME})

    def obscure(self) -> list[Path]:
        """List the arguments that may rule a size out: windows, stages, indices, and unknown ones that may be sizes."""
        obscure = []
        for path, role in self.roles.items():
            if role is Role.WINDOW or role in INDICES or path in self.family.staged:
                obscure.append(path)
        for path, slot in self.signature.slots().items():
            is_unknown = path not in self.roles and path not in self.given and slot.means is None
            if is_unknown and _may_be_a_size(slot.default):
                obscure.append(path)
        return obscure


def _may_be_a_size(default: Any) -> bool:
    if is_list(default) and default:
        default = default[-1]
    return is_whole(default) and default > 1


def _unless_equal(number: int, other: int, step: int) -> int:
    """Move a number on by `step` if it equals another, since equal sizes hide a mix-up."""
    return number + step if number == other else number


def _head_counts(width: int) -> list[int]:
    """List the numbers of heads that suit a width: those with heads of 8, 12, 16 and so on, or else any one."""
    dividing = [count for count in range(2, 17) if width % count == 0]
    usual = [count for count in dividing if width % (4 * count) == 0 and width >= 8 * count]
    return usual or dividing[:1] or [1]


def _signal_geometry(held: FixedSizes, size: Size) -> PatchGeometry:
    if held.patch:
        patch = held.patch[1]
    elif held.image:
        patch = _dividing_patch(as_pair(held.image[1]), size)
    else:
        patch = size.patch
    length = held.image[1] if held.image else patch * math.prod(size.grid)
    return PatchGeometry((1, length), (1, patch), (1, length // patch))


def _dividing_patch(image: Pair, size: Size) -> int:
    """Pick, by the drawn patch, one of the three smallest sides that cut a fixed image into a modest grid."""
    common = math.gcd(*image)
    dividing = [side for side in range(2, min(image) // 2 + 1) if common % side == 0]
    modest = [side for side in dividing if max(image) <= side * _LONGEST_GRID]
    sides = modest[:3] or dividing[-1:] or [common]
    return sides[size.patch % len(sides)]
