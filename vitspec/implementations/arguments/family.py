"""What sets a model apart from a plain ViT, and the values of the arguments that only such models have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vitspec.implementations.arguments.roles import INDICES, Role
from vitspec.implementations.arguments.signature import Path
from vitspec.implementations.arguments.vocabulary import is_list, is_whole
from vitspec.implementations.layouts import InputLayout
from vitspec.implementations.sizes import Size

_TWO_KEYS = 2  # the pooling of keys that still leaves several on a small grid


@dataclass(frozen=True)
class ModelFamily:
    """One reading of the arguments that a plain ViT does not have. The default is a plain ViT."""

    roles: Mapping[Path, Role] = field(default_factory=dict)  # which come before what the names mean in a plain ViT
    examples: Mapping[Path, Any] = field(default_factory=dict)  # their given or default values, which show their form
    staged: frozenset[Path] = frozenset()  # the arguments with an entry for each stage
    stages: int = 1
    fewer_stages: bool = False  # whether the last stages can be left out
    mask_ratio: float = 0.0
    layout: InputLayout = InputLayout.IMAGE
    free_image: bool = False  # no argument sets the image, and the model takes many
    cubic_patch: bool = False  # the patch's side is its number of frames too
    cubic_image: bool = False  # the image's side is its number of frames too

    def stage_count(self, size: Size) -> int:
        """Return the number of stages that the model has at a drawn size."""
        if self.fewer_stages:
            return min(size.stages, self.stages)
        return self.stages

    def depth_for_indices(self, given: Mapping[Path, Any]) -> int:
        """Return the number of blocks that the lists of block indices call for."""
        if self.stages != 1:
            return 0
        depth = 0
        for path, role in self.roles.items():
            if role not in INDICES:
                continue
            indices = self.examples[path]
            if role is Role.TAPS:
                depth = max(depth, len(indices))
            if path in given:
                depth = max(depth, max(indices) + 1)
                if role is Role.CHOSEN_BLOCKS:  # one block must be left that is not chosen
                    depth = max(depth, len(indices) + 1)
        return depth

    def value(self, path: Path, role: Role, size: Size, sizes: Mapping[Role, Any], least_depth: int) -> Any:
        """Return the value for one of `roles`, in the form of its example. `sizes` are those of the first stage."""
        example = self.examples[path]
        if not is_list(example):
            return self.stage_count(size) if role is Role.STAGE_COUNT else sizes[role]
        entries = self._entries(path, role, size, sizes, least_depth)
        if path in self.staged:
            entries = entries[: self.stage_count(size)]
        if isinstance(example, list):
            return entries
        return tuple(entries)

    def _entries(self, path: Path, role: Role, size: Size, sizes: Mapping[Role, Any], least_depth: int) -> list[Any]:
        """Return the entries of an argument that is a list, before any stages are cut off."""
        example, depth = self.examples[path], sizes[Role.DEPTH]
        match role:
            case Role.WIDTH | Role.HEADS | Role.HEAD_SIZE:
                return [sizes[role] * factor for factor in self._growth(role, example)]
            case Role.DEPTH:
                # Two blocks stay where there were two, since every second one may be shifted.
                depths = [min(count, max(least_depth, 2)) for count in example]
                deepest = example.index(max(example[: self.stage_count(size)]))
                depths[deepest] = min(example[deepest], depth)
                return depths
            case Role.WINDOW if path not in self.staged:
                return [2, *size.window][-len(example) :]
            case Role.WINDOW | Role.SHIFT:
                return [with_side(entry, sizes[role]) for entry in example]
            case Role.KEY_POOLING:
                return [min(entry, _TWO_KEYS) for entry in example]
            case Role.TAPS if self.stages > 1:
                last = max(example) - (self.stages - self.stage_count(size))
                return [index for index in example if index <= last] or [last]
            case Role.TAPS:
                return list(range(max(depth - len(example), 0), depth))
            case Role.CHOSEN_BLOCKS:  # the last block differs from the rest, which leaves room for a shifted one
                return list(range(depth - 1)) if 0 in example else [depth - 1]
            case Role.SIDE_WIDTH | Role.SIDE_HIDDEN:
                ascending = sorted(set(example))
                return [sizes[role] * (1 + ascending.index(entry)) for entry in example]
            case Role.PER_STAGE:
                return list(example)
        return list(sizes[role])

    def _growth(self, role: Role, example: Sequence[int]) -> list[int]:
        """Return how many times the first stage's size each stage has. Models often count on their own doubling."""
        own = _factors(example)
        widths = [self.examples[path] for path, other in self.roles.items() if other is Role.WIDTH]
        width_lists = list(filter(is_list, widths))
        if role is not Role.HEADS or not width_lists:
            return own
        growth = []
        for heads, width in zip(own, _factors(width_lists[0]), strict=False):
            growth.append(heads if width % heads == 0 else width)  # the heads must still divide the width
        return growth


PLAIN = ModelFamily()


def _factors(example: Sequence[Any]) -> list[int]:
    return [max(round(entry / example[0]), 1) for entry in example]


def with_side(entry: Any, side: int) -> Any:
    """Put a side into one stage's window or shift. An entry of 0 or None, which turns the windows off, stays."""
    if is_list(entry):
        return type(entry)(with_side(inner, side) for inner in entry)
    return side if is_whole(entry) else entry
