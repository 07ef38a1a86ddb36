"""The sizes that the user or the model fixes, read from the arguments that set them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.vocabulary import is_whole

Pair = tuple[int, int]


@dataclass(frozen=True)
class Held:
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

    def with_argument(self, role: Role, value: Any) -> "Held":
        match role:
            case Role.IMAGE | Role.IMAGE_PAIR:
                return replace(self, image=as_pair(value))
            case Role.IMAGE_HEIGHT:
                return replace(self, image=(value, self.image[1] if self.image else value))
            case Role.IMAGE_WIDTH:
                return replace(self, image=(self.image[0] if self.image else value, value))
            case Role.CHW:
                return replace(self, channels=value[0], image=as_pair(value[1:]))
            case Role.HWC:
                return replace(self, channels=value[2], image=as_pair(value[:2]))
            case Role.PATCH | Role.PATCH_PAIR:
                return replace(self, patch=as_pair(value))
            case Role.PATCH_HEIGHT:
                return replace(self, patch=(value, self.patch[1] if self.patch else value))
            case Role.PATCH_WIDTH:
                return replace(self, patch=(self.patch[0] if self.patch else value, value))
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
                return replace(self, **{role.name.lower(): value[0] if isinstance(value, tuple | list) else value})
            case Role.CHANNELS | Role.FRAMES | Role.TUBELET | Role.DEPTH | Role.SIDE_HEADS | Role.SIDE_WIDTH:
                return replace(self, **{role.name.lower(): value}) if is_whole(value) else self
        return self


def as_pair(value: Any) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def _longest(value: Any) -> int:
    return max(map(_longest, value), default=0) if isinstance(value, tuple | list) else value or 0
