"""Rewrite a trace before recovery, so that the recognisers meet one plain spelling of each part."""

from dataclasses import dataclass

import torch

from vitspec.recovery.spellings.low_rank import merge_low_rank
from vitspec.results import Location
from vitspec.tracing.graph import Scope, Trace
from vitspec.tracing.products import flops

__all__ = ["Respelled", "respell"]


@dataclass(frozen=True, eq=False)
class Respelled:
    trace: Trace
    variants: tuple[str, ...] = ()
    further_flops: int = 0  # for one image, beyond those that reach the outputs of `trace`
    overflows: tuple[Location | None, ...] = ()  # where a softmax that was rewritten is not finite for large logits


@torch.no_grad()
def respell(trace: Trace) -> Respelled:
    """Rewrite `trace` in place. The nodes that are replaced stay in it, and reach no output."""
    before = Scope(trace.outputs.values())
    spent = sum(map(flops, before.nodes))
    has_lora = merge_low_rank(trace, before)
    further = spent - sum(map(flops, Scope(trace.outputs.values()).nodes))
    return Respelled(trace, ("LoRA",) if has_lora else (), further)
