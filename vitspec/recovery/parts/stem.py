"""Convolutions, norms, poolings and skips, from the image to the patch tokens."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from vitspec.recovery.maps.ends import as_next_tokens, last_before_tokens
from vitspec.recovery.maps.reader import read_maps
from vitspec.recovery.measurements import Placed, Tiles
from vitspec.recovery.part import PATCHES, Part
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.region import Region
from vitspec.recovery.views import TensorView
from vitspec.reference.parts import (
    ConvSpec,
    GraphSpec,
    MapPoolSpec,
    PadSpec,
    ResampleSpec,
    StemSpec,
    Stream,
    UnfoldSpec,
)

KIND = PATCHES
_SPATIAL = ConvSpec | MapPoolSpec | ResampleSpec | UnfoldSpec


def recognise(region: Region, reading: Reading) -> Part | None:
    if region.start is not reading.trace.image or (fork := region.next_fork) is None:
        return None
    image = region.last_known
    pixels = image.at(TensorView(image.view.values, image.view.index.flatten(1).T))
    end = last_before_tokens(region, fork)
    ledger = read_maps(reading, pixels, [end])
    held = as_next_tokens(ledger, region, end, fork)
    spec, location = StemSpec(ledger.graph("patch_embed.graph", held.number)), ledger.maps[held.number].location
    if not any(isinstance(step, _SPATIAL) for step in spec.graph.steps):
        return None
    location = reading.sites.get("patch_embed.graph.steps.0") or location
    for role in ("patch_embed", "patch_size", "width", "channels"):
        reading.assign(role, location)
    grid = spec.output(image.stream).grid
    size = tuple(max(round(side / count), 1) for side, count in zip(image.stream.grid, grid, strict=True))
    reading.stages["patches"] = held.view
    reading.measure(Tiles(location, size, grid, image.stream.grid, True, _unread_pixels(spec.graph, image.stream)))
    reading.measure(Placed(location, "the stem"))
    part = region.part(reading, "patch_embed", KIND, spec, held.view, location)
    return replace(part, end=part.end and replace(part.end, is_first_grid=False))


def _unread_pixels(graph: GraphSpec, image: Stream) -> int:
    """Of a stem that is one strided convolution. Tiles that overlap may leave an edge, as on a ragged image."""
    spatial = [step for step in graph.steps if isinstance(step, _SPATIAL | PadSpec)]
    *pads, first = spatial
    if not isinstance(first, ConvSpec) or first.extra or not all(isinstance(pad, PadSpec) for pad in pads):
        return 0
    with torch.enable_grad():
        x = pixels = torch.ones(1, 1, *image.grid, requires_grad=True)
        for pad in pads:
            x = pad.apply(x)
        convolve = getattr(F, f"conv{len(image.grid)}d")
        convolve(x, torch.ones(1, 1, *first.kernel), None, first.stride, first.padding, first.dilation).sum().backward()
    assert pixels.grad is not None
    unread = int((pixels.grad == 0).sum())
    if math.prod(first.kernel) > math.prod(first.stride):
        return 0
    if unread and any(side % step for side, step in zip(image.grid, first.stride, strict=True)):
        raise Unrecognised("an image that does not divide into its patches", None)
    return unread
