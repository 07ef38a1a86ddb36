"""Walk along the spine: at each place take the first part that recognises it, or else step on to the next place."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from vitspec.errors import VitspecError, internal_error, raise_under_tests
from vitspec.recovery import faults
from vitspec.recovery.across import measure_across
from vitspec.recovery.labels import with_labels
from vitspec.recovery.measurements import Fault
from vitspec.recovery.opaque import Skip, as_one_part, first_outside_reader, with_unread_parts
from vitspec.recovery.outputs import main_output, read_other_outputs
from vitspec.recovery.part import ATTENTION, MLP, NECK, READOUT, TOKENS, UNKNOWN, Part, StreamView
from vitspec.recovery.parts import RECOGNISERS, core, stem
from vitspec.recovery.parts.patches import Resampled, as_pixels
from vitspec.recovery.reading import Faulty, Reading, SingleToken, Unrecognised
from vitspec.recovery.recovered import Recovery
from vitspec.recovery.region import Region, latest
from vitspec.recovery.spellings import Respelled
from vitspec.recovery.spine import Spine, is_bilinear
from vitspec.reference.parts import Stream
from vitspec.tracing.graph import Node, Trace, Value, ancestors
from vitspec.tracing.numbering import forget_numbers
from vitspec.workers.memory import Tidy


def _never(_: object) -> bool:
    return False


@dataclass(frozen=True)
class Approach:
    """How a trace is to be read."""

    embedding_only: bool = False  # it stops at the tokens
    as_released: bool = False  # as in `Spine`
    is_waived: Callable[[Fault], bool] = _never  # a branch whose faults are all waived is read as a core
    as_cores: frozenset[str] = frozenset()  # and so are the branches of these names, to be matched with other cores


USUAL = Approach()


@torch.no_grad()
def recover(respelled: Respelled, approach: Approach = USUAL) -> Recovery:
    """Read a model's parts from the trace of one image, with biases split off, on weights that are all distinct."""
    try:
        return Recovery(with_labels(_parts(respelled.trace, approach)), respelled)
    finally:
        forget_numbers()


def _parts(trace: Trace, approach: Approach) -> list[Part]:
    main = main_output(trace)
    spine = Spine(trace, trace.outputs[main] if main else trace.image, approach.as_released)
    parts, skips = _walk(spine, approach) if main and (spine.bilinear or spine.connections) else ([], [])
    if approach.embedding_only and parts and parts[-1].kind == TOKENS:
        return with_unread_parts(spine, parts, skips)
    if main is None or not (spine.bilinear or any(map(core.is_a_token_mixer, parts))):
        whole = Skip(spine.scope.nodes, 0, Reading(spine, 0.0), UNKNOWN, _without_attention(trace, main))
        return [as_one_part(whole)]
    parts += read_other_outputs(spine, main, parts, skips)
    return measure_across(with_unread_parts(spine, parts, skips))


def _walk(spine: Spine, approach: Approach) -> tuple[list[Part], list[Skip]]:
    """Go from the image to the readout. Return the parts that were read, and what was skipped."""
    last_kind = TOKENS if approach.embedding_only else READOUT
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
        found = _as_core(region, found, approach) or found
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
                return _self_contained(_read_once(part, region))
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


def _as_core(region: Region, found: Part | Skip, approach: Approach) -> Part | None:
    """Read the branch that begins here as a core, unless what was found is a known part or has a fault that counts."""
    earlier, problems = found.reading, list(found.reading.problems)
    if isinstance(found, Skip):
        problems += filter(None, [found.problem])
    elif found.kind == READOUT:  # a head would explain a last MLP of unknown design, and miss that MLP
        if not (region.is_due_an_mlp and (found.rest or region.spine.connection_from(region.start))):
            return None
    elif found.kind not in (ATTENTION, MLP) or not (problems or found.name in approach.as_cores):
        return None
    faults = [problem.fault for problem in problems if isinstance(problem, Faulty)]
    if approach.as_released or not region.blocks_may_begin or not all(map(approach.is_waived, faults)):
        return None
    if any(isinstance(problem, SingleToken) for problem in problems):
        return None  # a larger image is tried instead
    reading = Reading(region.spine, earlier.stage)
    try:
        part = core.recognise(region, reading, problems[0] if problems and found.kind != READOUT else None)
    except Unrecognised:
        return None
    except (VitspecError, MemoryError):
        raise
    except Exception as error:  # the branch stays opaque, as after any recogniser that it defeats
        raise_under_tests(error)
        return None
    if part and found.kind != READOUT:
        reading.take_over(earlier, faults)
    return part


def _read_once(part: Part, region: Region) -> Part:
    """Refuse a neck that was followed back through an earlier part: that part's weights would get a second role."""
    if part.kind != NECK or part.end is None:
        return part
    own = {name for source in part.reading.sources.values() for name in source.names}
    earlier = {name for other in region.parts for source in other.reading.sources.values() for name in source.names}
    later = ancestors(part.end.view.values, since=region.start.order)
    later += ancestors(value for node in later for value in node.inputs if not value.varying)
    if (own & earlier) - {value.name for node in later for value in node.inputs}:
        raise Unrecognised("steps between blocks that take a map from inside an earlier part", part.location)
    return part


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
    return Unrecognised(
        "no attention was found: no product has two sides that depend on the image, and no branch mixes tokens", None
    )
