"""Walk along the spine: at each place take the first part that recognises it, or else step on to the next place."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from vitspec.errors import VitspecError, internal_error
from vitspec.recovery import faults
from vitspec.recovery.across import measure_across
from vitspec.recovery.opaque import Skip, first_outside_reader, with_unread_parts
from vitspec.recovery.outputs import main_output, read_other_outputs
from vitspec.recovery.part import READOUT, TOKENS, UNKNOWN, Part, StreamView
from vitspec.recovery.parts import RECOGNISERS, stem
from vitspec.recovery.parts.patches import Resampled, as_pixels
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.recovered import Recovery
from vitspec.recovery.region import Region, latest
from vitspec.recovery.spellings import Respelled
from vitspec.recovery.spine import Spine, is_bilinear
from vitspec.reference.parts import Stream
from vitspec.tracing.graph import Node, Trace, Value, ancestors
from vitspec.tracing.numbering import forget_numbers
from vitspec.workers.memory import Tidy


@torch.no_grad()
def recover(respelled: Respelled, embedding_only: bool = False, as_released: bool = False) -> Recovery:
    """Read a model's parts from the trace of one image, with biases split off, on weights that are all distinct."""
    try:
        return Recovery(_parts(respelled.trace, embedding_only, as_released), respelled)
    finally:
        forget_numbers()


def _parts(trace: Trace, embedding_only: bool, as_released: bool) -> list[Part]:
    main = main_output(trace)
    spine = Spine(trace, trace.outputs[main] if main else trace.image, as_released)
    if main is None or not spine.bilinear:
        whole = Skip(spine.scope.nodes, 0, Reading(spine, 0.0), UNKNOWN, _without_attention(trace, main))
        return with_unread_parts(spine, [], [whole])
    parts, skips = _walk(spine, TOKENS if embedding_only else READOUT)
    if embedding_only and parts and parts[-1].kind == TOKENS:
        return with_unread_parts(spine, parts, skips)
    parts += read_other_outputs(spine, main, parts, skips)
    return measure_across(with_unread_parts(spine, parts, skips))


def _walk(spine: Spine, last_kind: str) -> tuple[list[Part], list[Skip]]:
    """Go from the image to the first part of `last_kind`. Return the parts that were read, and what was skipped."""
    image = spine.trace.image
    pixels = as_pixels(spine)
    region = Region(spine, image, StreamView(pixels, Stream(0, pixels.shape[1:], pixels.shape[0])))
    skips: list[Skip] = []
    passed, tidy = {image}, Tidy()

    def up_to(ends: Iterable[Value]) -> list[Node]:
        nodes = [node for node in ancestors(ends, passed) if node.output.varying]
        passed.update(value for node in nodes for value in node.outputs)
        return nodes

    while not region.parts or region.parts[-1].kind != last_kind:
        found = _recognise(region, stage=float(len(region.parts) + len(skips)))
        if isinstance(found, Part):
            assert found.end is not None
            ends = found.end.view.values
            tidy.freed(sum(node.output.nbytes for node in found.nodes))
            region = Region(spine, latest(ends), found.end, (*region.parts, replace(found, nodes=up_to(ends))))
            continue
        following = spine.next_start(region.start)
        skips.append(replace(found, nodes=up_to([following or spine.main])))
        if following is None:
            break
        region = replace(region, start=following)
    if region.parts and region.parts[-1].rest:
        last = region.parts[-1]
        reading = Reading(spine, last.reading.stage + 1)
        skips.append(Skip(up_to([spine.main]), len(region.parts), reading, UNKNOWN, last.rest))
    return list(region.parts), skips


def _recognise(region: Region, stage: float) -> Part | Skip:
    """Ask each recogniser in turn. A fault ends the search, and keeps what was measured on the way to it."""
    nearest: Unrecognised | None = None
    for recogniser in RECOGNISERS:
        reading = Reading(region.spine, stage)
        try:
            part = recogniser.recognise(region, reading)
            if part:
                return _self_contained(part)
        except Faulty as faulty:
            return Skip([], len(region.parts), reading, recogniser.KIND, faulty)
        except Unrecognised as problem:
            # A stem's reason is the more telling, unless the patches were to be cut from another image.
            if nearest is None or (recogniser is stem and not isinstance(nearest, Resampled)):
                nearest = problem
        except (VitspecError, MemoryError):
            raise
        except Exception as error:  # a part that defeats a recogniser must not blind the others
            nearest = nearest or Unrecognised(f"a part that vitspec could not read ({internal_error(error)})", None)
    return Skip([], len(region.parts), Reading(region.spine, stage), UNKNOWN, nearest)


def _self_contained(part: Part) -> Part:
    """Refuse a part that reads more than its stream and its taps: the probes would take the rest for a constant."""
    given = list(part.start.view.values) if part.start else []
    for view in part.reading.taps.values():
        given += view.values
    reader = first_outside_reader(part.nodes, given)
    if part.spec and reader:
        raise Unrecognised("a part that reads an earlier tensor as well as the stream", reader.location)
    return part


def _without_attention(trace: Trace, main: str | None) -> Unrecognised:
    used = [node for node in trace.nodes if node.output.varying]
    if main is None and used and trace.outputs:
        return Faulty(faults.CutOff(used[-1].location, faults.Cut.IMAGE_UNUSED))
    if main is None:
        return Unrecognised("no attention was found: no output depends on the image", None)
    for node in used:
        if is_bilinear(node):
            return Faulty(faults.UnusedAttention(node.location))
    return Unrecognised("no attention was found: no product has two sides that depend on the image", None)
