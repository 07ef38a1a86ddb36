"""Find the images that a model takes when its arguments do not say."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vitspec.config.settings import Settings
from vitspec.frameworks.translation import traits_of
from vitspec.implementations.arguments.held import as_pair
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.vocabulary import roles_for
from vitspec.implementations.layouts import InputShape
from vitspec.implementations.running.clips import likely_clips, likely_signals, reader
from vitspec.implementations.running.construction import Made
from vitspec.implementations.running.observation import Outcome, commonest_axis, run, tilings
from vitspec.implementations.running.observation import shapes as parameter_shapes

_USUAL_SIDES = (224, 32, 28, 64, 256, 384, 96, 128, 16, 8, 48, 112, 144, 512)
_SMALL_SIDE = 64
_PREFIXES = (1, 0, 2, 5, 4, 3, 8, 9)  # class, distillation and register tokens, commonest first
_LARGEST_SIDE = 1100
_MOST_TOKENS = 4096  # a wrong guess must not fill the memory with attention weights
_MOST_IMAGES = 150
_MOST_TRIES = 230


class OneBatchOnly(Exception):
    """The image's shape is right, but the model crashes on other batches."""


def first_running(made: Made, shapes: Iterable[InputShape], settings: Settings) -> tuple[InputShape, Outcome]:
    """The first shape that the model takes; failing that, the first of all, with its crash."""
    tried = list(islice(dict.fromkeys(shapes), _MOST_TRIES))
    failures: list[Outcome] = []
    for shape in tried:
        outcome = run(made, shape, settings, settings.seed)
        if not isinstance(outcome, Exception):
            return shape, outcome
        failures = failures or [outcome]
    for batch, shape in product(other_batches(made.model), tried if len(tried) > 1 else ()):
        if not isinstance(run(made, shape, settings, settings.seed, batch), Exception):
            return shape, OneBatchOnly()
    return tried[0], failures[0]


def other_batches(model: nn.Module) -> list[int]:
    """A model that holds a token for each slot runs at that one batch, and one that drops the batch axis at 1."""
    slots = {shape[0] for shape in parameter_shapes(model) if len(shape) == 3 and shape[1] == 1}
    return sorted({1, *slots} - {2})


def likely_channels(model: nn.Module) -> list[int]:
    convolutions = [each.in_channels for each in model.modules() if isinstance(each, nn.Conv2d) and each.in_channels]
    convolutions += [first.in_channels] if isinstance(first := reader(model), nn.Conv3d) else []
    if not convolutions and first is not None and first.in_channels < commonest_axis(model):
        convolutions = [first.in_channels]
    return list(dict.fromkeys([*sorted(convolutions)[:1], *(tile[0] for tile in tilings(model)[:1]), 3, 1]))


def likely_shapes(model: nn.Module, patch: tuple[int, int] | None = None) -> Iterator[InputShape]:
    """Guesses, those first that the model was probably built for: it may take others by resampling or cropping."""
    if (traits := traits_of(model)) and traits.sample_shape:
        yield traits.sample_shape
        return
    if traits and traits.takes_any_image:  # so the first guess holds, and must not have thousands of tokens
        patch = patch or _remembered_patch(model)
        if not (patch or any(_remembered_images(model))):
            yield 3, _SMALL_SIDE, _SMALL_SIDE
    first, counts = reader(model), list(_patch_counts(model))
    images = _likely_images(model, patch)
    if isinstance(first, nn.Conv3d):
        yield from likely_clips(model, first.in_channels, _remembered_images(model), counts)
    # Images come first, but must leave some tries for the rest.
    yield from (tried := list(islice(dict.fromkeys(images), _MOST_IMAGES)))
    sides = dict.fromkeys((shape[1], shape[2]) for shape in tried)
    yield from likely_clips(model, likely_channels(model)[0], sides, counts)
    fan_in = next((each.in_features for each in model.modules() if isinstance(each, nn.Linear)), None)
    yield from likely_signals(model, counts, fan_in)


def likely_shapes_around(model: nn.Module, channels: int, image: tuple[int, int]) -> list[InputShape]:
    """Clips of a known image, for a model that reads with a 3-D convolution and has no argument for the frames."""
    if not isinstance(reader(model), nn.Conv3d):
        return []
    clips = likely_clips(model, channels, [image], list(_patch_counts(model)))
    return [shape for shape in clips if shape[-2:] == image]


def tells_its_image(model: nn.Module) -> bool:
    """Whether the model remembers an image size, or has a table of positions."""
    return any(_remembered_images(model)) or any(_patch_counts(model))


def _likely_images(model: nn.Module, patch: tuple[int, int] | None) -> Iterator[InputShape]:
    channels, tiles = likely_channels(model), tilings(model)[:4]
    counts = list(_patch_counts(model))
    squares = [(side, side) for count in counts if (side := math.isqrt(count)) ** 2 == count]
    oblongs = [(rows, n // rows) for n in counts[:6] for rows in range(2, n // 2 + 1) if n % rows == 0]
    oblongs.sort(key=lambda grid: max(grid) / min(grid))
    # An `input_size` may as well be the number of values in one patch.
    pixels = {(math.prod(tile),) * 2 for tile in tiles[:1] if not counts}
    guesses = chain(
        ((count, *image) for image in _remembered_images(model) if image not in pixels for count in channels),
        ((count, rows * height, columns * width) for count, height, width in tiles for rows, columns in squares),
        ((count, rows * height, columns * width) for count, height, width in tiles for rows, columns in oblongs[:8]),
        ((count, 4 * patch[0], 4 * patch[1]) for count in channels if patch),
        ((count, 4 * height, 4 * width) for count, height, width in tiles[:1]),
        ((count, side, side) for side in _USUAL_SIDES for count in channels),
        ((count, side * height, side * width) for count, height, width in tiles[:2] for side in range(2, 17)),
    )
    area = tiles[0][1] * tiles[0][2] if tiles else _LARGEST_SIDE
    return (shape for shape in guesses if max(shape) <= _LARGEST_SIDE and shape[1] * shape[2] <= _MOST_TOKENS * area)


def _remembered_images(model: nn.Module) -> Iterator[tuple[int, int]]:
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            sides: dict[Role, Any] = {
                role: value
                for name, value in getattr(holder, "__dict__", {}).items()
                if isinstance(value, int | tuple | list)
                for role in roles_for((name,), value)[:1]
            }
            if Role.IMAGE_PAIR in sides or Role.CHW in sides:
                height, width = sides.get(Role.IMAGE_PAIR) or sides[Role.CHW][1:]
                yield height, width
            elif height := sides.get(Role.IMAGE, sides.get(Role.IMAGE_HEIGHT, 0)):
                yield height, sides.get(Role.IMAGE_WIDTH, height)


def _remembered_patch(model: nn.Module) -> tuple[int, int] | None:
    for name, value in (item for module in model.modules() for item in vars(module).items()):
        if isinstance(value, int | tuple) and roles_for((name,), value)[:1] in ([Role.PATCH], [Role.PATCH_PAIR]):
            return as_pair(value)
    return None


def _patch_counts(model: nn.Module) -> Iterator[int]:
    """The numbers of patches that would suit the tensors shaped like a table of positions."""
    stream = commonest_axis(model)
    layers = nn.Linear | nn.MultiheadAttention | nn.Conv1d | nn.Conv2d
    lengths = [
        each.numel() // stream
        for module in model.modules()
        if not isinstance(module, layers)
        for each in chain(module.parameters(recurse=False), module.buffers(recurse=False), vars(module).values())
        if isinstance(each, Tensor) and not is_lazy(each) and stream in each.shape
    ]
    once = sorted(dict.fromkeys(lengths), key=lengths.count)
    return (length - prefix for length in once for prefix in _PREFIXES if length - prefix >= 4)
