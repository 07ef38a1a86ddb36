"""Rewrite a trace before recovery, so that the recognisers meet one plain spelling of each part.

Each rewrite is kept only if a probe shows that the graph computes what it did. low_rank.py merges LoRA branches into
their layers, tiled_softmax.py writes an online softmax as a plain one, and padding.py takes out masked padding.
selection.py moves a choice of patches behind their projection, and class_token.py joins a class token to the stream.
editing.py has the tools for a new rewrite.
"""

from dataclasses import dataclass

import torch

from vitspec.recovery.outputs import main_output
from vitspec.recovery.spellings.class_token import join_class_token
from vitspec.recovery.spellings.low_rank import merge_low_rank
from vitspec.recovery.spellings.padding import Leak, remove_padding
from vitspec.recovery.spellings.selection import project_before_selecting
from vitspec.recovery.spellings.tiled_softmax import Miscomputed, UnshiftedExp, join_softmaxes
from vitspec.results import Location
from vitspec.tracing.graph import Scope, Trace, ancestors
from vitspec.tracing.products import flops

__all__ = ["Leak", "Miscomputed", "Respelled", "respell"]


@dataclass(frozen=True, eq=False)
class Respelled:
    """A trace after the graph rewriting, with what that has taken out of it and what it has measured."""

    trace: Trace
    variants: tuple[str, ...] = ()
    further_flops: int = 0  # for one image, beyond those that reach the outputs of `trace`
    overflows: tuple[Location | None, ...] = ()  # where a softmax that was rewritten is not finite for large logits
    miscomputed: tuple[Miscomputed, ...] = ()  # these attentions are left as they are
    leaks: tuple[Leak, ...] = ()  # and so is this padding


@torch.no_grad()
def respell(trace: Trace, as_released: bool = False) -> Respelled:
    """Rewrite `trace` in place. The nodes that are replaced stay in it, and reach no output.

    With `as_released`, it makes only the rewrites that an older lock was written with.
    """
    flops_before = _flops(trace)
    has_lora = merge_low_rank(trace, Scope(trace.outputs.values()))
    main = main_output(trace)
    faults = join_softmaxes(trace, Scope([trace.outputs[main]])) if main else []
    leaks = remove_padding(trace, Scope(trace.outputs.values()))
    further_flops = max(flops_before - _flops(trace), 0)  # einsum takes a tile of one key with no product
    if main and not as_released:
        project_before_selecting(trace, Scope([trace.outputs[main]]))
        join_class_token(trace, Scope([trace.outputs[main]]))
    return Respelled(
        trace,
        variants=("LoRA",) if has_lora else (),
        further_flops=further_flops,
        overflows=tuple(fault.location for fault in faults if isinstance(fault, UnshiftedExp)),
        miscomputed=tuple(fault for fault in faults if isinstance(fault, Miscomputed)),
        leaks=tuple(leaks),
    )


def _flops(trace: Trace) -> int:
    """Count the FLOPs on the way from the image to the outputs."""
    return sum(flops(node) for node in ancestors(trace.outputs.values()) if node.output.varying)
