"""The sizes that the user or the model fixes, read from the arguments that set them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.vocabulary import is_list, is_whole

Pair = tuple[int, int]


@dataclass(frozen=True)
class FixedSizes:
    """The sizes that do not follow the draw. None stands for one that does."""

    image: Pair | None = None
    patch: Pair | None = None
    grid: Pair | None = None
    channels: int | None = None
    width: int | None = None
    heads: int | None = None
    head_size: int | None = None
    depth: int | None = None
    frames: int | None = None
    tubelet: int | None = None
    window: int | None = None
    side_heads: int | None = None
    side_width: int | None = None

    def with_argument(self, role: Role, value: Any) -> "FixedSizes":
        """Return a copy that also holds what an argument of this role and value fixes."""
        match role:
            case Role.IMAGE | Role.IMAGE_PAIR:
                return replace(self, image=as_pair(value))
            case Role.IMAGE_HEIGHT:
                _, width = self.image or (value, value)
                return replace(self, image=(value, width))
            case Role.IMAGE_WIDTH:
                height, _ = self.image or (value, value)
                return replace(self, image=(height, value))
            case Role.CHW:
                return replace(self, channels=value[0], image=as_pair(value[1:]))
            case Role.HWC:
                return replace(self, channels=value[2], image=as_pair(value[:2]))
            case Role.PATCH | Role.PATCH_PAIR:
                return replace(self, patch=as_pair(value))
            case Role.PATCH_HEIGHT:
                _, width = self.patch or (value, value)
                return replace(self, patch=(value, width))
            case Role.PATCH_WIDTH:
                height, _ = self.patch or (value, value)
                return replace(self, patch=(height, value))
            case Role.GRID | Role.GRID_PAIR:
                return replace(self, grid=as_pair(value))
            case Role.PATCH_COUNT | Role.TOKEN_COUNT:
                return replace(self, grid=as_pair(math.isqrt(value)))
            case Role.VOLUME:
                return replace(self, frames=value[0], image=as_pair(value[1:]))
            case Role.TUBE:
                return replace(self, tubelet=value[0], patch=as_pair(value[1:]))
            case Role.LENGTH:
                return replace(self, image=(1, value))
            case Role.WINDOW:
                return replace(self, window=_longest(value))
            case Role.WIDTH | Role.HEADS | Role.HEAD_SIZE:
                of_first_stage = value[0] if is_list(value) else value
                return replace(self, **{role.name.lower(): of_first_stage})
            case Role.CHANNELS | Role.FRAMES | Role.TUBELET | Role.DEPTH | Role.SIDE_HEADS | Role.SIDE_WIDTH:
                if is_whole(value):
                    return replace(self, **{role.name.lower(): value})
        return self


def as_pair(value: Any) -> Pair:
    """Return the two sides of a size that is one number or a pair."""
    if isinstance(value, int):
        return value, value
    return value[0], value[1]


def _longest(window: Any) -> int:
    """Return the longest side in a window, or in a list with one for each stage."""
    if is_list(window):
        return max(map(_longest, window), default=0)
    return window or 0
