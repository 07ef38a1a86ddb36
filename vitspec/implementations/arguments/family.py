"""What sets a model apart from a plain ViT, and the values of the arguments that only such models have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vitspec.implementations.arguments.blueprint import Path
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.vocabulary import is_whole
from vitspec.implementations.layouts import Layout
from vitspec.implementations.sizes import FamilySize

_TWO_KEYS = 2  # the pooling of keys that still leaves several on a small grid


@dataclass(frozen=True)
class Family:
    roles: Mapping[Path, Role] = field(default_factory=dict)  # which come before what the names mean in a plain ViT
    examples: Mapping[Path, Any] = field(default_factory=dict)  # their given or default values, which show their form
    staged: frozenset[Path] = frozenset()  # the arguments with an entry for each stage
    stages: int = 1
    fewer_stages: bool = False  # whether the last stages can be left out
    mask_ratio: float = 0.0
    layout: Layout = Layout.IMAGE
    free_image: bool = False  # no argument sets the image, and the model takes many
    cubic_patch: bool = False  # the patch's side is its number of frames too
    cubic_image: bool = False  # likewise

    def having(self, role: Role) -> list[Any]:
        return [self.examples[path] for path, each in self.roles.items() if each is role]

    def stage_count(self, size: FamilySize) -> int:
        return min(size.stages, self.stages) if self.fewer_stages else self.stages

    def depth_for_indices(self, given: Mapping[Path, Any]) -> int:
        """The number of blocks that the lists of block indices call for."""
        needs = [0]
        for path, role in self.roles.items() if self.stages == 1 else ():
            if role in (Role.TAPS, Role.CHOSEN_BLOCKS):
                indices = self.examples[path]
                if path in given:  # and one block that is not chosen
                    needs.append(max(max(indices) + 1, len(indices) + (role is Role.CHOSEN_BLOCKS)))
                elif role is Role.TAPS:
                    needs.append(len(indices))
        return max(needs)

    def value(self, path: Path, role: Role, size: FamilySize, sizes: Mapping[Role, Any], least_depth: int) -> Any:
        """For one of `roles`, in the form of its example. `sizes` are those of the first stage."""
        example = self.examples[path]
        if not isinstance(example, tuple | list):
            return self.stage_count(size) if role is Role.STAGE_COUNT else sizes[role]
        entries = self._entries(path, role, size, sizes, least_depth)
        entries = entries[: self.stage_count(size)] if path in self.staged else entries
        return list(entries) if isinstance(example, list) else tuple(entries)

    def _entries(
        self, path: Path, role: Role, size: FamilySize, sizes: Mapping[Role, Any], least_depth: int
    ) -> list[Any]:
        example, depth = self.examples[path], sizes[Role.DEPTH]
        match role:
            case Role.WIDTH | Role.HEADS | Role.HEAD_SIZE:
                return [sizes[role] * factor for factor in self._growth(role, example)]
            case Role.DEPTH:  # two blocks where there were two, since every second one may be shifted
                deepest = example.index(max(example[: self.stage_count(size)]))
                others = max(least_depth, 2)
                return [min(count, depth if place == deepest else others) for place, count in enumerate(example)]
            case Role.WINDOW if path not in self.staged:
                return [2, *size.window][-len(example) :]
            case Role.WINDOW | Role.SHIFT:
                return [_replaced(entry, sizes[role]) for entry in example]
            case Role.KEY_POOLING:
                return [min(entry, _TWO_KEYS) for entry in example]
            case Role.TAPS if self.stages > 1:
                dropped = self.stages - self.stage_count(size)
                return [index for index in example if index <= max(example) - dropped] or [max(example) - dropped]
            case Role.TAPS:
                return list(range(max(depth - len(example), 0), depth))
            case Role.CHOSEN_BLOCKS:  # the last block differs from the rest, which leaves room for a shifted one
                return list(range(depth - 1)) if 0 in example else [depth - 1]
            case Role.SIDE_WIDTH | Role.SIDE_HIDDEN:
                return [sizes[role] * (1 + sorted(set(example)).index(entry)) for entry in example]
            case Role.PER_STAGE:
                return list(example)
        return list(sizes[role])

    def _growth(self, role: Role, example: list[int]) -> list[int]:
        """How many times the first stage's size each stage has. Models often count on their own doubling."""
        own = _factors(example)
        widths = [each for each in self.having(Role.WIDTH) if isinstance(each, tuple | list)]
        if role is Role.HEADS and widths:
            return [mine if wide % mine == 0 else wide for mine, wide in zip(own, _factors(widths[0]), strict=False)]
        return own


PLAIN = Family()


def _factors(example: Any) -> list[int]:
    return [max(round(entry / example[0]), 1) for entry in example]


def _replaced(entry: Any, number: int) -> Any:
    """An entry of 0 or None, which turns a stage's windows off, stays."""
    if isinstance(entry, tuple | list):
        return type(entry)(_replaced(each, number) for each in entry)
    return number if is_whole(entry) else entry
