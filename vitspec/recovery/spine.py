"""The places at which a trace can be cut into parts."""

from torch import Tensor

from vitspec.recovery.views import TensorView
from vitspec.tracing import products
from vitspec.tracing.graph import SUMS, Kind, Node, Scope, Trace, Value, ancestors, between, feeding, reads, widest

_MOST_BETWEEN = 3  # levels from the scores to the product with the values, which leaves room for two linear layers
_MOST_BEFORE = 3  # levels from the fork to the scores, which leaves room for a convolution that pools the keys


class Spine:
    """A *level* counts the products between the image and a value. A *cut* is a value that every path goes through."""

    def __init__(self, trace: Trace, main: Value) -> None:
        self.trace, self.main = trace, main
        self.weights = {name: widest(value.tensor) for name, value in trace.named.items()}
        self.indices: list[Tensor] = []  # see Reading.interned
        self.first_values: TensorView | None = None  # of the first attention, once that has been read
        self._survey(main)
        # A long skip leaves no cut behind the blocks, and puts its products among theirs. So follow the blocks alone.
        last = self.last_sum = self._last_sum()
        self.has_long_skips = last is not None and not (self.is_cut(last.level) and self._takes_all_products(last))
        if last is not None and self.has_long_skips:
            self._survey(last)

    @property
    def main_name(self) -> str:
        return next(name for name, value in self.trace.outputs.items() if value is self.main)

    def products(self, level: int) -> list[Node]:
        return self.levels.get(level, [])

    def is_linear(self, level: int) -> bool:
        return level in self.levels and level not in self.bilinear

    def scores_of(self, mixed: int) -> int:
        """The level of the scores of the attention that meets its values at level `mixed`."""
        return self.bilinear[self.bilinear.index(mixed) - 1]

    def fork_after(self, level: int) -> Value | None:
        """Where the first attention after `level` leaves the stream."""
        mixed = next((one for one in self.attentions if one > level), None)
        if mixed is None:
            return None
        scores = self.scores_of(mixed)
        spans = (older.level for node, older in self._sums if older.level < scores and node.output.level >= mixed)
        start = max((one for one in spans if one >= max(level, scores - _MOST_BEFORE)), default=scores - 2)
        return self.forks.get(start) or next((cut for cut in reversed(self.cuts) if cut.level == start), None)

    def is_cut(self, level: int) -> bool:
        return any(cut.level == level for cut in self.cuts)

    def next_start(self, value: Value) -> Value | None:
        return next((start for start in self._starts if start.order > value.order), None)

    def _survey(self, end: Value) -> None:
        self.scope = Scope([end])
        self.blends = _value_blends(self.scope)
        if self.blends:  # they would leave no cut between the first block and the last
            self.scope = Scope([end], without={(older, node) for node, older in self.blends.items()})
        self.levels: dict[int, list[Node]] = {}
        for node in self.scope.nodes:
            if node.kind is Kind.PRODUCT and node.output.varying:
                self.levels.setdefault(node.output.level, []).append(node)
        self.bilinear = sorted(level for level, nodes in self.levels.items() if any(map(is_bilinear, nodes)))
        self.cuts = list(self.scope.cuts([self.trace.image], lambda _: True))
        self.attentions = self._attentions()
        self._sums = [
            (node, older) for node in self.scope.nodes if (older := skipping(node)) and node not in self.blends
        ]
        last_cuts = {cut.level: cut for cut in self.cuts}
        # By level: the value at which a branch leaves the stream that it is later added to.
        self.forks = {older.level: last_cuts.get(older.level) or self._fork_before(older) for _, older in self._sums}
        forks = (fork for level, fork in self.forks.items() if self.is_linear(level + 1))
        self._starts = sorted({*self.cuts, *forks}, key=lambda value: value.order)

    def _attentions(self) -> list[int]:
        """The level at which each attention's weights meet its values."""
        found: list[int] = []
        for scores, mixed in zip(self.bilinear, self.bilinear[1:], strict=False):
            is_near = mixed - scores <= _MOST_BETWEEN and scores not in found
            if is_near and not any(map(self.is_cut, range(scores, mixed))):
                found.append(mixed)
        return found

    def _takes_all_products(self, end: Value) -> bool:
        mixed = self.attentions[-1]
        if end.level <= mixed + 1 and all(node.output.level != self.scores_of(mixed) for node in feeding(end)):
            return True  # no MLP has been added since the last attention, so the products beside it may be that MLP
        on_the_way = set(ancestors([end]))
        return all(on_the_way.issuperset(self.products(level)) for level in range(end.level + 1))

    def _fork_before(self, older: Value) -> Value:
        """Where a long skip leaves no cut: the last value on the way to `older` that the next layers read too."""
        operands = [products.activation(node) for node in self.products(older.level + 1)]
        while older.node and older.node.kind is not Kind.PRODUCT and not any(reads(one, [older]) for one in operands):
            older = max((value for value in older.node.inputs if value.varying), key=lambda value: value.level)
        return older

    def _last_sum(self) -> Value | None:
        """The sum that closes the last attention, or the MLP after it."""
        if not self.attentions:
            return None
        mixed, spans = self.attentions[-1], [(older.level, node.output) for node, older in self._sums]
        closing = [(start, end) for start, end in spans if start < mixed <= end.level <= mixed + 1]
        if not closing:
            return None
        # Branches side by side may be added one after the other.
        beside = (end for start, end in closing if start >= self.scores_of(mixed) - 2 and _adds_to(end, closing[0][1]))
        attended = max(beside, key=lambda end: end.order, default=closing[0][1])
        return next((end for start, end in spans if start == attended.level and 2 <= end.level - start <= 3), attended)


def _adds_to(total: Value, earlier: Value) -> bool:
    """Whether one sum goes on from another. A norm or a resampling between them belongs to a head."""
    if not reads(total, [earlier]):
        return False
    return all(node.kind in (Kind.MOVE, Kind.POINTWISE) for node in between([earlier], [total]))


def _value_blends(scope: Scope) -> dict[Node, Value]:
    """The operators that mix an earlier attention's values into a later one's, each with that earlier operand."""
    found: dict[Node, Value] = {}
    bilinear = [node for node in scope.nodes if is_bilinear(node)]
    projections = {node.output.level - 1 for node in bilinear}
    pending = [value for node in bilinear for value in node.inputs if value.level < node.output.level - 1]
    while pending:
        if (node := pending.pop().node) and node.kind in (Kind.MOVE, Kind.POINTWISE):
            inputs = [value for value in node.inputs if value.varying]
            for one in inputs:
                if one.level in projections and one.level < node.output.level - 2:
                    found[node] = one
            pending += [value for value in inputs if value.level == node.output.level]
    return found


def is_bilinear(node: Node) -> bool:
    """Whether it is a product of which both sides depend on the image, as in attention."""
    return node.kind is Kind.PRODUCT and node.output.varying and not products.is_linear(node)


def skipping(node: Node) -> Value | None:
    """The operand of a sum that has come past some products."""
    older = (value for value in node.inputs if value.varying and value.level < node.output.level)
    return next(older, None) if node.name in SUMS else None
