"""Find where a stem or a neck ends, and which tokens it gives to the block after it."""

from vitspec.recovery.maps.held import HeldMap
from vitspec.recovery.maps.ledger import Ledger
from vitspec.recovery.maps.places import readings
from vitspec.recovery.provenance import has_table
from vitspec.recovery.region import Region
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value, between, computing, takes_weights


def last_before_tokens(region: Region, fork: Value) -> Value:
    """Return the stem's last value before `fork`. Prefix tokens, positions and random choices are the next part's."""
    limit = fork.order + 1
    for node in between([region.start], [fork]):
        if node.output.level == fork.level and _makes_tokens(node):
            limit = node.order
            break
    cuts = [cut for cut in region.spine.cuts if cut.order < limit] or [fork]
    if 0 < cuts[-1].level < fork.level and not region.spine.as_released:
        # A skip from inside the stem to a neck leaves the spine no later cut, so the stem's own are taken.
        cuts = [cut for cut in Scope([fork]).cuts([region.start], lambda _: True) if cut.order < limit]
    steps = computing(between([region.start], cuts[-1:]))
    if not steps:
        return cuts[0]
    return next(cut for cut in cuts if cut.order >= steps[-1].order)  # the moves after it are left to the next part


def as_next_tokens(ledger: Ledger, region: Region, end: Value, fork: Value) -> HeldMap:
    """Read `end` as a map whose tokens are as wide as the layer after `fork` takes them, or else in the first way."""
    layers = [node for node in region.spine.products(fork.level + 1) if products.is_linear(node)]
    widths = {products.row_width(node) for node in layers if not products.is_spatial(node)}
    first = None
    for held in readings(ledger, end):
        if held.view.shape[1] in widths:
            return held
        first = first or held
    assert first is not None
    return first


def _makes_tokens(node: Node) -> bool:
    """Tell whether a node joins a learned token, draws at random, or adds a table of positions."""
    joins = node.kind is Kind.MOVE and takes_weights([node])
    return joins or node.output.random or (node.name == "add" and has_table([node]))
