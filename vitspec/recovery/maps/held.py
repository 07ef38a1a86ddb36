"""A map as an operand holds it, and the line that has put it so."""

from dataclasses import dataclass

from vitspec.recovery.views import TensorView
from vitspec.results import Location
from vitspec.tracing.graph import Kind


@dataclass(frozen=True, eq=False)
class HeldMap:
    number: int  # of the map
    view: TensorView  # [tokens, channels], in the reference's order


def moved_at(view: TensorView) -> Location | None:
    """Of the lines that only move elements since they were computed, find one that drops some, or else the last."""
    value = view.values[-1]
    while value.node and value.node.kind is Kind.MOVE:
        earlier = [operand for operand in value.node.inputs if operand.varying]
        if not earlier:
            break
        if earlier[0].numel() > value.numel():
            return value.location
        value = earlier[0]
    return view.location
