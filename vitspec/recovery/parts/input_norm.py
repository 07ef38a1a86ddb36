"""A norm that the whole stream goes through before the first block."""

from vitspec.recovery.fitting.linear import operand_values
from vitspec.recovery.fitting.norms import leading_norm
from vitspec.recovery.part import NORM, TOKENS, Part
from vitspec.recovery.reading import Reading
from vitspec.recovery.region import Region
from vitspec.recovery.spine import Spine
from vitspec.tracing.graph import Kind, Value, between, computing, no_product

KIND = NORM


def recognise(region: Region, reading: Reading) -> Part | None:
    if not (region.follows_part and region.parts and region.parts[-1].kind == TOKENS):
        return None
    spine, stream = region.spine, region.last_known.view
    fit = leading_norm(reading, stream, spine.scope.cuts(stream.values, no_product))
    if fit is None or (_feeds_branch(spine, fit.gives.values[0]) and not _is_post_norm(region)):
        return None
    return region.part(reading, "input_norm", KIND, fit.assign(reading, "input_norm"), fit.gives, fit.location)


def _feeds_branch(spine: Spine, value: Value) -> bool:
    return not computing(between([value], operand_values(spine.products(value.level + 1))))


def _is_post_norm(region: Region) -> bool:
    """Then a norm before the first branch is not that branch's own: the next one also forks right after a norm."""
    spine = region.spine
    later = next((fork for level, fork in sorted(spine.forks.items()) if level > region.start.level), None)
    if region.fork is None or later is None or not _feeds_branch(spine, later):
        return False
    first = next((cut for cut in spine.cuts if cut.level == later.level), later)
    return any(node.kind is Kind.OTHER for node in between([first], [later]))
