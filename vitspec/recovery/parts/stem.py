"""Recognise a stem: convolutions, norms, poolings and skips, from the image to the patch tokens."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from vitspec.recovery.maps.ends import as_next_tokens, last_before_tokens
from vitspec.recovery.maps.ledger import Ledger
from vitspec.recovery.maps.reader import read_maps
from vitspec.recovery.measurements import Placed, Tiles
from vitspec.recovery.part import PATCHES, Part, StreamView
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.region import Region, pixels_as_tokens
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
from vitspec.reference.parts.embedding import stem_stage
from vitspec.tracing.graph import Value, ancestors

KIND = PATCHES
_SPATIAL = ConvSpec | MapPoolSpec | ResampleSpec | UnfoldSpec


def recognise(region: Region, reading: Reading) -> Part | None:
    """Read all from the image to the first tokens as steps on maps, if one of them reads several places at once."""
    if region.start is not reading.trace.image:
        return None
    fork = region.next_fork
    if fork is None:
        return None
    image = region.last_known
    end = last_before_tokens(region, fork)
    ledger = read_maps(reading, pixels_as_tokens(image), [end])
    patches = as_next_tokens(ledger, region, end, fork)
    spec = StemSpec(ledger.graph("patch_embed.graph", patches.number))
    if not any(isinstance(step, _SPATIAL) for step in spec.graph.steps):
        return None

    location = reading.sites.get("patch_embed.graph.steps.0") or ledger.maps[patches.number].location
    for role in ("patch_embed", "patch_size", "width", "channels"):
        reading.assign(role, location)
    grid = spec.output(image.stream).grid
    size = tuple(max(round(side / count), 1) for side, count in zip(image.stream.grid, grid, strict=True))
    reading.stages["patches"] = patches.view
    reading.measure(Tiles(location, size, grid, image.stream.grid, True, _unread_pixels(spec.graph, image.stream)))
    reading.measure(Placed(location, "the stem"))
    part = region.part(reading, "patch_embed", KIND, spec, patches.view, location)
    assert part.end is not None
    return replace(part, end=replace(part.end, is_first_grid=False), maps=_skips(ledger, patches.number, end))


def _skips(ledger: Ledger, last: int, end: Value) -> dict[str, StreamView]:
    """Find the maps inside the stem that go round its `end` to an output, by their names as earlier stages.

    One that no weight has gone into is left to its reader, which makes it again from the image.
    """
    homes: dict[Value, tuple[str, StreamView]] = {}
    for step, number in enumerate(sorted(ledger.leading_to(last) - {0})):
        view = ledger.homes.get(number)
        if view and number != last and any(ledger.maps[earlier].sources for earlier in ledger.leading_to(number)):
            stage = stem_stage(step), StreamView(view, ledger[number], is_first_grid=False)
            homes |= dict.fromkeys(view.values, stage)
    outputs = list(ledger.reading.trace.outputs.values())
    ends = [end, *ledger.homes[last].values] if last in ledger.homes else [end]
    read = set(outputs)
    for node in ancestors(outputs, stop={*ends, *homes}):
        read.update(node.inputs)
    return dict(homes[value] for value in homes if value in read)


def _unread_pixels(graph: GraphSpec, image: Stream) -> int:
    """Count the pixels that a stem of one strided convolution never reads, which are those with no gradient.

    Any other stem counts as 0. So do tiles that overlap: they may leave an edge, as on a ragged image.
    """
    *pads, convolution = [step for step in graph.steps if isinstance(step, _SPATIAL | PadSpec)]
    if not isinstance(convolution, ConvSpec) or convolution.extra or not all(isinstance(pad, PadSpec) for pad in pads):
        return 0
    if math.prod(convolution.kernel) > math.prod(convolution.stride):
        return 0
    with torch.enable_grad():
        x = pixels = torch.ones(1, 1, *image.grid, requires_grad=True)
        for pad in pads:
            x = pad.apply(x)
        convolve, kernel = getattr(F, f"conv{len(image.grid)}d"), torch.ones(1, 1, *convolution.kernel)
        convolve(x, kernel, None, convolution.stride, convolution.padding, convolution.dilation).sum().backward()
    assert pixels.grad is not None
    unread = int((pixels.grad == 0).sum())
    if unread and any(side % step for side, step in zip(image.grid, convolution.stride, strict=True)):
        raise Unrecognised("an image that does not divide into its patches", None)
    return unread
