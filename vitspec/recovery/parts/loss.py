"""The loss that a masked autoencoder returns beside its prediction."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.measurements import Selection, Tiles
from vitspec.recovery.part import LOSS, Part
from vitspec.recovery.reading import Binding, Faulty, Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts import ChainSpec, PixelLossSpec
from vitspec.reference.parts.base import IMAGES

_EPS = (None, 1e-6, 1e-5)  # of a patch's standardised pixels


def read_loss(reading: Reading, parts: Sequence[Part], main: Part, number: int, name: str) -> Part:
    """Read an output as the main readout once more, followed by a loss on the pixels of the removed patches."""
    output, image = reading.trace.outputs[name], parts[0].start
    tilings: list[Tiles] = []
    draws: list[Selection] = []
    for part in parts:
        tilings += part.reading.measured(Tiles)
        draws += part.reading.measured(Selection)
    unknown = Unrecognised(f"an output, `{name}`, that is no known loss", output.location)
    if not (tilings and draws and image and main.end and main.start):
        raise unknown
    tiles, drawn = tilings[0], draws[0]
    stream, predicted = main.end.stream, main.end.view
    if (
        not isinstance(main.spec, ChainSpec)
        or main.index is None
        or (stream.patches, main.rest) != (drawn.patches, None)
    ):
        raise unknown
    kept = torch.zeros(drawn.patches, dtype=torch.float64).index_fill(0, drawn.kept, 1)
    x, pixels = noise((stream.tokens, stream.width)), image.view.read()[None]
    loss = Segment(predicted, TensorView.whole(output))(x.take(main.index))
    for removed, by_channel, eps in product((0, 1), (False, True), _EPS):
        spec = PixelLossSpec(tiles.size, by_channel, eps)
        module = spec.build(stream)
        module.kept = (kept - removed).abs()
        if pixels.numel() == stream.patches * stream.width and same(loss.view(1, 1), module(x[None], {IMAGES: pixels})):
            break
    else:
        raise unknown
    if removed:
        raise Faulty(faults.Misplaced(output.location, faults.Move.LOSS_ON_KEPT))
    role, steps = f"readouts.{number}", main.spec.steps
    reading.sources |= {own.replace(main.role, role, 1): source for own, source in main.reading.sources.items()}
    reading.assign(f"{role}.{len(steps)}", output.location, kept=Source.constant(kept))
    index, whole = torch.zeros((), dtype=torch.long), ChainSpec((*steps, spec))
    reading.outputs[name] = Binding(f"outputs.{number}", index)
    reading.taps = {**main.reading.taps, IMAGES: TensorView(image.view.values, image.view.index.flatten(1).T)}
    end = replace(main.end, view=TensorView.whole(output), stream=whole.output(main.start.stream))
    nodes = reading.nodes_between(main.start.view, end.view)
    return Part(role, LOSS, nodes, reading, output.location, whole, role, main.start, end, index)
