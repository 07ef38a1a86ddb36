"""Guess the clips or signals that a model takes, from its first layer and the numbers that it remembers."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

from torch import nn

from vitspec.implementations.arguments.family_names import is_frame_count
from vitspec.implementations.arguments.vocabulary import is_whole
from vitspec.implementations.layouts import InputShape, Layout

_STEPS = (4, 2, 8, 16, 5, 6, 3, 32)  # in time, for a model that does not tell
_MOST_GUESSES = 60  # which leaves tries for images


def reader(model: nn.Module) -> nn.Conv1d | nn.Conv2d | nn.Conv3d | None:
    """The convolution that is likeliest to read the input."""
    found = [each for each in model.modules() if isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    return min((each for each in found if each.in_channels), key=lambda each: each.in_channels, default=None)


def likely_clips(
    model: nn.Module, channels: int, images: Iterable[tuple[int, int]], counts: list[int]
) -> Iterator[InputShape]:
    """`counts` are the likely numbers of patches. There are none for a model that shows no sign of time."""
    first = reader(model)
    remembered, sizes = _remembered(model)
    guesses = [(frames, image) for frames, image in sizes]
    if isinstance(first, nn.Conv3d):
        channels, (tubelet, height, width) = first.in_channels, first.stride
        images = list(images)
        grids = [(rows, n // rows**2) for n in counts[:4] for rows in range(2, math.isqrt(n) + 1) if n % rows**2 == 0]
        tabled = [(steps * tubelet, (rows * height, rows * width)) for rows, steps in reversed(grids)]
        guesses += [one for one in tabled if one[0] in remembered or one[1] in images]
        guesses += [(frames, image) for frames in remembered for image in images]
        guesses += [(image[0], image) for image in images if image[0] % tubelet == 0]
        guesses += sorted(tabled, key=lambda one: one[0] == tubelet)
        spaces = images or [image for _, image in tabled] or [(4 * height, 4 * width)]
        guesses += [(steps * tubelet, image) for steps in _STEPS for image in spaces]
    elif remembered:
        guesses += [(frames, image) for image in islice(images, _MOST_GUESSES) for frames in remembered]
    else:
        return iter(())
    layouts = (Layout.CLIP, Layout.FRAMES)
    shapes = dict.fromkeys(layout.shape(channels, frames, image) for frames, image in guesses for layout in layouts)
    return islice(shapes, _MOST_GUESSES)


def likely_signals(model: nn.Module, counts: list[int], fan_in: int | None) -> Iterator[InputShape]:
    """`fan_in` is that of the first linear layer, which may read patches of any number of channels."""
    if isinstance(first := reader(model), nn.Conv1d):
        yield from ((first.in_channels, count * first.stride[0]) for count in (*counts[:8], 8))
    elif first is None and fan_in:
        channels = [count for count in (3, 1, 2, 4, 12) if fan_in % count == 0 and fan_in > count]
        yield from ((each, count * fan_in // each) for count in counts[:2] for each in channels)


def _remembered(model: nn.Module) -> tuple[list[int], list[tuple[int, tuple[int, int]]]]:
    """The numbers of frames in the model's attributes, and the whole sizes of clips."""
    holders = (holder for module in model.modules() for holder in (module, getattr(module, "config", None)))
    attributes = [each for holder in holders for each in getattr(holder, "__dict__", {}).items()]
    frames = [value for name, value in attributes if is_whole(value) and is_frame_count(name, value)]
    sizes = [
        (value[0], (value[1], value[2]))
        for name, value in attributes
        if isinstance(value, tuple | list) and len(value) == 3 and all(map(is_whole, value))
        if name.lower().startswith(("clip", "video", "volume", "img", "image", "input"))
    ]
    return list(dict.fromkeys(frames)), sizes
