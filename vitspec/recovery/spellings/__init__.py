"""Rewrite a trace before recovery, so that the recognisers meet one plain spelling of each part."""

from dataclasses import dataclass

import torch

from vitspec.recovery.outputs import main_output
from vitspec.recovery.spellings.low_rank import merge_low_rank
from vitspec.recovery.spellings.padding import Leak, remove_padding
from vitspec.recovery.spellings.tiled_softmax import Miscomputed, Overflow, join_softmaxes
from vitspec.results import Location
from vitspec.tracing.graph import Scope, Trace
from vitspec.tracing.products import flops

__all__ = ["Leak", "Miscomputed", "Respelled", "respell"]


@dataclass(frozen=True, eq=False)
class Respelled:
    trace: Trace
    variants: tuple[str, ...] = ()
    further_flops: int = 0  # for one image, beyond those that reach the outputs of `trace`
    overflows: tuple[Location | None, ...] = ()  # where a softmax that was rewritten is not finite for large logits
    miscomputed: tuple[Miscomputed, ...] = ()  # these attentions are left as they are
    leaks: tuple[Leak, ...] = ()  # and so is this padding


@torch.no_grad()
def respell(trace: Trace) -> Respelled:
    """Rewrite `trace` in place. The nodes that are replaced stay in it, and reach no output."""

    def live() -> Scope:
        return Scope(trace.outputs.values())

    def spent() -> int:
        return sum(flops(node) for node in live().nodes if node.output.varying)

    before = spent()
    has_lora = merge_low_rank(trace, live())
    main = main_output(trace)
    faults = join_softmaxes(trace, Scope([trace.outputs[main]])) if main else []
    leaks = remove_padding(trace, live())
    return Respelled(
        trace,
        ("LoRA",) if has_lora else (),
        max(before - spent(), 0),  # einsum takes a tile of one key with no product
        tuple(fault.location for fault in faults if isinstance(fault, Overflow)),
        tuple(fault for fault in faults if isinstance(fault, Miscomputed)),
        tuple(leaks),
    )
