"""Find the images, clips or signals that a model takes when its arguments do not say."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vitspec.config.settings import Settings
from vitspec.frameworks.translation import traits_of
from vitspec.implementations.arguments.family_readings import is_frame_count
from vitspec.implementations.arguments.held import Pair, as_pair
from vitspec.implementations.arguments.roles import Role
from vitspec.implementations.arguments.vocabulary import OF_THE_INPUT, are_whole, is_whole, roles_for
from vitspec.implementations.layouts import InputLayout, InputShape
from vitspec.implementations.running.construction import BuiltModel
from vitspec.implementations.running.observation import (
    Outcome,
    Tile,
    commonest_axis,
    parameter_shapes,
    reader,
    run,
    tilings,
)

_USUAL_SIDES = (224, 32, 28, 64, 256, 384, 96, 128, 16, 8, 48, 112, 144, 512)
_SMALL_SIDE = 64
_PREFIXES = (1, 0, 2, 5, 4, 3, 8, 9)  # class, distillation and register tokens, commonest first
_LARGEST_SIDE = 1100
_MOST_TOKENS = 4096  # a wrong guess must not fill the memory with attention weights
_MOST_IMAGES = 150
_MOST_CLIPS = 60  # which leaves tries for images
_MOST_TRIES = 230
_TUBELET_COUNTS = (4, 2, 8, 16, 5, 6, 3, 32)  # for a model that does not tell

Clip = tuple[int, Pair]  # the frames, and the size of one


class OneBatchOnly(Exception):
    """The image's shape is right, but the model crashes on other batches."""


def first_running(made: BuiltModel, shapes: Iterable[InputShape], settings: Settings) -> tuple[InputShape, Outcome]:
    """Return the first shape that the model takes, with its outputs. Failing that, return the first with its crash."""
    tried = list(islice(dict.fromkeys(shapes), _MOST_TRIES))
    crashes: list[Exception] = []
    for shape in tried:
        outcome = run(made, shape, settings, settings.seed)
        if not isinstance(outcome, Exception):
            return shape, outcome
        if not crashes:  # each would keep its tensors alive
            crashes.append(outcome)
    if len(tried) > 1:
        for batch, shape in product(other_batches(made.model), tried):
            if not isinstance(run(made, shape, settings, settings.seed, batch), Exception):
                return shape, OneBatchOnly()
    return tried[0], crashes[0]


def other_batches(model: nn.Module) -> list[int]:
    """List the batches to try besides 2: that for which a model holds a token each, and 1, which needs no axis."""
    slots = {shape[0] for shape in parameter_shapes(model) if len(shape) == 3 and shape[1] == 1}
    return sorted({1, *slots} - {2})


def likely_channels(model: nn.Module) -> list[int]:
    """List numbers of channels, likeliest first: those of the first convolution, of the first tiling, 3 and 1."""
    first = reader(model)
    counts = [layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels]
    if isinstance(first, nn.Conv3d):
        counts.append(first.in_channels)
    if not counts and first is not None and first.in_channels < commonest_axis(model):
        counts.append(first.in_channels)
    tiled = [channels for channels, _, _ in tilings(model)[:1]]
    return list(dict.fromkeys([*sorted(counts)[:1], *tiled, 3, 1]))


def likely_shapes(model: nn.Module, patch: Pair | None = None) -> Iterator[InputShape]:
    """Yield shapes for one sample, those first that the model was probably built for.

    The order matters, since a model may take other shapes too, by resampling or cropping.
    """
    traits = traits_of(model)
    if traits and traits.sample_shape:
        yield traits.sample_shape
        return
    if traits and traits.takes_any_image:  # so the first guess holds, and must not have thousands of tokens
        patch = patch or _remembered_patch(model)
        if not (patch or _remembered_images(model)):
            yield 3, _SMALL_SIDE, _SMALL_SIDE
    first, counts = reader(model), _patch_counts(model)
    if isinstance(first, nn.Conv3d):
        yield from _likely_clips(model, first.in_channels, _remembered_images(model), counts)
    # Images come first, but must leave some tries for the rest.
    images = _likely_images(model, patch)[:_MOST_IMAGES]
    yield from images
    sides = list(dict.fromkeys((height, width) for _, height, width in images))
    yield from _likely_clips(model, likely_channels(model)[0], sides, counts)
    yield from _likely_signals(model, counts)


def likely_shapes_around(model: nn.Module, channels: int, image: Pair) -> list[InputShape]:
    """List clips of a known image, for a model that reads with a 3-D convolution and has no argument for the frames."""
    if not isinstance(reader(model), nn.Conv3d):
        return []
    clips = _likely_clips(model, channels, [image], _patch_counts(model))
    return [shape for shape in clips if shape[-2:] == image]


def tells_its_image(model: nn.Module) -> bool:
    """Tell whether the model remembers an image size, or has a table of positions."""
    return bool(_remembered_images(model) or _patch_counts(model))


def _likely_images(model: nn.Module, patch: Pair | None) -> list[InputShape]:
    """List images: those that the model remembers, those that fit its table of positions, and then usual ones."""
    channel_counts, tiles, counts = likely_channels(model), tilings(model)[:4], _patch_counts(model)
    remembered = _remembered_images(model)
    if tiles and not counts:  # an `input_size` may as well be the number of values in one patch
        remembered = [image for image in remembered if image != as_pair(math.prod(tiles[0]))]

    guesses: list[InputShape] = [(channels, *image) for image, channels in product(remembered, channel_counts)]
    guesses += _tiled(tiles, _square_grids(counts))
    guesses += _tiled(tiles, _oblong_grids(counts[:6])[:8])
    if patch:
        guesses += _tiled([(channels, *patch) for channels in channel_counts], [(4, 4)])
    guesses += _tiled(tiles[:1], [(4, 4)])
    guesses += [(channels, side, side) for side, channels in product(_USUAL_SIDES, channel_counts)]
    guesses += _tiled(tiles[:2], [(side, side) for side in range(2, 17)])

    patch_area = tiles[0][1] * tiles[0][2] if tiles else _LARGEST_SIDE
    distinct = dict.fromkeys(guesses)
    return [
        shape for shape in distinct if max(shape) <= _LARGEST_SIDE and math.prod(shape[1:]) <= _MOST_TOKENS * patch_area
    ]


def _tiled(tiles: list[Tile], grids: list[Pair]) -> list[InputShape]:
    """List the image that each patch gives on each grid."""
    images: list[InputShape] = []
    for channels, height, width in tiles:
        images += [(channels, rows * height, columns * width) for rows, columns in grids]
    return images


def _square_grids(counts: list[int]) -> list[Pair]:
    return [as_pair(math.isqrt(count)) for count in counts if math.isqrt(count) ** 2 == count]


def _oblong_grids(counts: list[int]) -> list[Pair]:
    """List the grids with one of these numbers of patches, those first that are nearest to a square."""
    grids = []
    for count in counts:
        grids += [(rows, count // rows) for rows in range(2, count // 2 + 1) if count % rows == 0]
    return sorted(grids, key=lambda grid: max(grid) / min(grid))


def _likely_clips(model: nn.Module, channels: int, images: list[Pair], counts: list[int]) -> list[InputShape]:
    """List clips in both layouts, or none for a model that shows no sign of time.

    `images` are the likely sizes of a frame, and `counts` the likely numbers of patches.
    """
    first = reader(model)
    frame_counts, clips = _remembered_clips(model)
    if isinstance(first, nn.Conv3d):
        channels = first.in_channels
        clips += _clips_of_tubelets(first.stride, frame_counts, images, counts)
    elif frame_counts:
        clips += [(frames, image) for image, frames in product(images[:_MOST_CLIPS], frame_counts)]
    else:
        return []
    shapes = []
    for frames, image in clips:
        shapes += [InputLayout.CLIP.shape(channels, frames, image), InputLayout.FRAMES.shape(channels, frames, image)]
    return list(dict.fromkeys(shapes))[:_MOST_CLIPS]


def _clips_of_tubelets(
    stride: tuple[int, ...], frame_counts: list[int], images: list[Pair], counts: list[int]
) -> list[Clip]:
    """List the clips for a 3-D convolution, those first on which the table of positions and the attributes agree."""
    tubelet, height, width = stride
    by_table = []
    for count in reversed(counts[:4]):
        for rows in range(math.isqrt(count), 1, -1):
            if count % rows**2 == 0:
                by_table.append((count // rows**2 * tubelet, (rows * height, rows * width)))

    clips = [(frames, image) for frames, image in by_table if frames in frame_counts or image in images]
    clips += product(frame_counts, images)
    clips += [(image[0], image) for image in images if image[0] % tubelet == 0]  # a cube
    clips += sorted(by_table, key=lambda clip: clip[0] == tubelet)  # a single tubelet comes last
    # With one table for space and one for time, a remembered number of frames may count tubelets.
    by_space = [(rows * height, rows * width) for rows, _ in _square_grids(counts)]
    clips += [(frames * step, image) for image, frames, step in product(by_space[:2], frame_counts, (tubelet, 1))]
    frame_sizes = images or [image for _, image in by_table] or [(4 * height, 4 * width)]
    clips += [(steps * tubelet, image) for steps, image in product(_TUBELET_COUNTS, frame_sizes)]
    return clips


def _likely_signals(model: nn.Module, counts: list[int]) -> Iterator[InputShape]:
    """Yield signals [C, L] for a 1-D convolution, or for a linear layer that reads patches of any channels."""
    first = reader(model)
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if isinstance(first, nn.Conv1d):
        for count in (*counts[:8], 8):
            yield first.in_channels, count * first.stride[0]
    elif first is None and linears:
        fan_in = linears[0].in_features
        for count, channels in product(counts[:2], (3, 1, 2, 4, 12)):
            if fan_in % channels == 0 and fan_in > channels:
                yield channels, count * fan_in // channels


def _attribute_tables(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Yield the attributes of each module, and those of its config."""
    for module in model.modules():
        yield vars(module)
        yield getattr(getattr(module, "config", None), "__dict__", {})


def _remembered_images(model: nn.Module) -> list[Pair]:
    """List the image sizes that the model keeps in attributes."""
    images = []
    for attributes in _attribute_tables(model):
        sizes: dict[Role, Any] = {}
        for name, value in attributes.items():
            if isinstance(value, int | tuple | list) and (roles := roles_for((name,), value)):
                sizes[roles[0]] = value
        height = sizes.get(Role.IMAGE) or sizes.get(Role.IMAGE_HEIGHT)
        if Role.IMAGE_PAIR in sizes:
            images.append(as_pair(sizes[Role.IMAGE_PAIR]))
        elif Role.CHW in sizes:
            images.append(as_pair(sizes[Role.CHW][1:]))
        elif height:
            images.append((height, sizes.get(Role.IMAGE_WIDTH, height)))
    return images


def _remembered_clips(model: nn.Module) -> tuple[list[int], list[Clip]]:
    """List the numbers of frames that the model keeps in attributes, and the whole sizes of clips."""
    frame_counts, clips = [], []
    for attributes in _attribute_tables(model):
        for name, value in attributes.items():
            if is_whole(value) and is_frame_count(name, value):
                frame_counts.append(value)
            elif are_whole(value) and len(value) == 3 and OF_THE_INPUT.match(name.lower()):
                clips.append((value[0], as_pair(value[1:])))
    return list(dict.fromkeys(frame_counts)), clips


def _remembered_patch(model: nn.Module) -> Pair | None:
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, int | tuple) and roles_for((name,), value)[:1] in ([Role.PATCH], [Role.PATCH_PAIR]):
                return as_pair(value)
    return None


def _patch_counts(model: nn.Module) -> list[int]:
    """List the numbers of patches that would suit the tensors shaped like a table of positions."""
    width = commonest_axis(model)
    lengths = []
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.MultiheadAttention | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            continue
        for value in chain(module.parameters(recurse=False), module.buffers(recurse=False), vars(module).values()):
            if isinstance(value, Tensor) and not is_lazy(value) and width in value.shape:
                lengths.append(value.numel() // width)
    rarest_first = sorted(dict.fromkeys(lengths), key=lengths.count)
    return [length - prefix for length, prefix in product(rarest_first, _PREFIXES) if length - prefix >= 4]
