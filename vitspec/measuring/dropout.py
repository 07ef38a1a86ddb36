"""Where the random masks of train mode lie."""

from collections.abc import Iterator, Sequence

from vitspec.recovery.spine import Spine, skipping
from vitspec.recovery.views import noise, same
from vitspec.results import Location
from vitspec.tracing.graph import Kind, Node, Value, between, common_caller, no_product, reads
from vitspec.tracing.masks import Mask
from vitspec.tracing.replay import replay


def on_logits(masks: Sequence[Mask], spine: Spine) -> Iterator[Location | None]:
    """The masks that lie between an attention's scores and its softmax."""
    for mask in masks:
        if any(spine.scores_of(mixed) == mask.applied.output.level for mixed in spine.attentions):
            later = spine.scope.downstream(mask.applied.outputs, no_product)
            if any("softmax" in node.name or node.name == "exp" for node in later):
                yield mask.applied.location


def on_stream(masks: Sequence[Mask], spine: Spine) -> Iterator[Location | None]:
    """The masks between two branches that change what goes past them.

    Being on that path is not enough: `x + mask * (block(x) - x)` lets x through whatever is drawn.
    """
    sums = [(node, older) for node in spine.scope.nodes if (older := skipping(node))]
    for mask in masks if spine.attentions else ():
        applied = mask.applied
        start = next((cut for cut in reversed(spine.cuts) if cut.order < applied.order), None)
        end = next((cut for cut in spine.cuts if cut.order >= applied.order), None)
        if start is None or end is None:
            continue
        follows_block = end.node is not applied or any(reads(start, node.outputs) for node, _ in sums)
        is_skipped = any(node.output is end or reads(older, [end]) for node, older in sums)
        # After the last block it is the head's dropout, unless it takes all of a sample.
        is_by_sample = mask.drawn.output.numel() <= len(spine.trace.image.tensor)
        if (
            follows_block
            and (is_skipped or (is_by_sample and applied.output.level >= spine.attentions[0]))
            and _changes_the_skip(mask, start, end)
        ):
            beside = start.node if end.node is applied else end.node
            yield common_caller(beside, applied) if beside else applied.location


def _changes_the_skip(mask: Mask, start: Value, end: Value) -> bool:
    """With every branch held still, whether the way from `start` to `end` depends on what is drawn."""
    reached = {start, mask.drawn.output}
    path: list[Node] = []
    for node in between(reached, [end]):
        if node.kind is not Kind.PRODUCT and not reached.isdisjoint(node.inputs):
            path.append(node)
            reached.update(node.outputs)
    nudged = start.tensor + noise(start.shape)
    gains = [
        replay([end], {start: nudged, mask.drawn.output: draws}, path=path)[0]
        - replay([end], {start: start.tensor, mask.drawn.output: draws}, path=path)[0]
        for draws in mask.draws
    ]
    return not same(gains[0] + 1, gains[1] + 1)
