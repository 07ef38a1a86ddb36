"""Recognise a norm that the whole stream goes through before the first block, as in CLIP."""

from vitspec.recovery.fitting.linear import operand_values
from vitspec.recovery.fitting.norms import leading_norm
from vitspec.recovery.part import NORM, TOKENS, Part
from vitspec.recovery.reading import Reading
from vitspec.recovery.region import Region
from vitspec.recovery.spine import Spine
from vitspec.tracing.graph import Kind, Value, between, computing, no_product

KIND = NORM


def recognise(region: Region, reading: Reading) -> Part | None:
    """Read a norm right after the tokens, unless it is the first branch's own."""
    if not (region.follows_part and region.parts and region.parts[-1].kind == TOKENS):
        return None
    spine, stream = region.spine, region.last_known.view
    fit = leading_norm(reading, stream, spine.scope.cuts(stream.values, no_product))
    if fit is None:
        return None
    if _feeds_branch(spine, fit.gives.values[0]) and not _is_post_norm(region):
        return None
    return region.part(reading, "input_norm", KIND, fit.assign(reading, "input_norm"), fit.gives, fit.location)


def _feeds_branch(spine: Spine, value: Value) -> bool:
    """Tell whether the next linear layers read `value` as it is, with no norm of their own."""
    operands = operand_values(spine.products(value.level + 1))
    return not computing(between([value], operands))


def _is_post_norm(region: Region) -> bool:
    """Tell whether the second branch also leaves the stream right after a norm, as it does in a post-norm model.

    A norm before the first branch is then not that branch's own.
    """
    spine = region.spine
    later_levels = [level for level in spine.forks if level > region.start.level]
    if region.fork is None or not later_levels:
        return False
    second_fork = spine.forks[min(later_levels)]
    if not _feeds_branch(spine, second_fork):
        return False
    cuts = [cut for cut in spine.cuts if cut.level == second_fork.level]
    return any(node.kind is Kind.OTHER for node in between(cuts[:1], [second_fork]))
