"""The boxes in which the HTML page draws a model: a group for each block, and one for what lies between blocks."""

import re
from dataclasses import dataclass
from itertools import groupby

from vitspec.reporting.narrative import error_text, shape_text
from vitspec.results import Location, ModelSummary, PartReport, StageReport
from vitspec.tolerances import TOLERANCE

_LOOKS = {"failed": "failed", "opaque": "unverified", "accepted": "accepted"}  # of a part, as a class of the page's


@dataclass(frozen=True)
class Box:
    name: str
    look: str  # empty if nothing was compared
    shape: str = ""
    caption: str = ""
    location: Location | None = None
    diverges: bool = False


@dataclass(frozen=True)
class BoxGroup:
    block: str  # empty outside the blocks
    boxes: list[Box]

    @property
    def has_failed(self) -> bool:
        return bool(self.block) and any(box.look in ("failed", "differs") for box in self.boxes)


def diagram(summary: ModelSummary) -> list[BoxGroup]:
    """Lay out a box for each stage of a model, grouped by block.

    A stage is green only if it matches the reference and its part is verified. A part that has no stage, as when the
    reference cannot express its fault, gets a box of its own at its place in the forward pass.
    """
    owners = {}
    for part in summary.parts:
        for name in part.stages:
            owners[name] = part
    drawn = {owners[stage.name] for stage in summary.stages if stage.name in owners}
    waiting = [part for part in summary.parts if part.status != "verified" and part not in drawn]
    boxes: list[Box] = []
    for stage in summary.stages:
        owner = owners.get(stage.name)
        while waiting and owner and summary.parts.index(waiting[0]) < summary.parts.index(owner):
            boxes.append(_of_a_part(waiting.pop(0)))
        boxes.append(_of_a_stage(stage, owner, stage.name == summary.diverges))
    boxes += map(_of_a_part, waiting)
    return [BoxGroup(block, list(group)) for block, group in groupby(boxes, _block)]


def _of_a_part(part: PartReport) -> Box:
    return Box(part.name, _LOOKS[part.status], caption=part.status, location=part.location)


def _of_a_stage(stage: StageReport, owner: PartReport | None, diverges: bool) -> Box:
    look, words = "", [error_text(stage.error)]
    if stage.error is not None:
        look = "matches" if stage.error <= TOLERANCE else "differs"
    if diverges:
        words.append("diverges")
    if owner and owner.status != "verified" and look != "differs":
        look = _LOOKS[owner.status]
        words.append(owner.status)
    return Box(stage.name, look, shape_text(stage.shape), " · ".join(filter(None, words)), stage.location, diverges)


def _block(box: Box) -> str:
    match = re.match(r"(blocks\.\d+)\.", box.name)
    return match[1] if match else ""
