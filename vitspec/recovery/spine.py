"""Find the places at which a trace can be cut into parts, from its shape alone."""

from functools import cached_property
from itertools import pairwise

from torch import Tensor

from vitspec.recovery.views import TensorView
from vitspec.tracing import products
from vitspec.tracing.graph import SUMS, Kind, Node, Scope, Trace, Value, ancestors, between, feeding, reads, widest

_MOST_BETWEEN = 3  # levels from the scores to the product with the values, which leaves room for two linear layers
_MOST_BEFORE = 3  # levels from the fork to the scores, which leaves room for a convolution that pools the keys


class Spine:
    """The outline of a trace: its products in order, its attentions, and where its branches leave the stream.

    The *level* of a value counts the matrix products on the longest path from the image to it. A plain ViT begins:

        level     1          2      3         4              5       6      7
        product   patches    qkv    q @ k     weights @ v    proj    fc1    fc2

    Levels 3 and 4 are *bilinear*: both sides of their products depend on the image. Such a pair is an attention, which
    is known by its second level. A *cut* is a value that every path to the output goes through, such as the stream
    between two branches. A *fork* is where a branch leaves the stream that it is later added to: here at 1 and at 5.
    """

    def __init__(self, trace: Trace, main: Value, as_released: bool = False) -> None:
        """With `as_released`, recognisers leave unread what the release of 01e12f8 did. Its locks hold that reading."""
        self.trace, self.main, self.as_released = trace, main, as_released
        self.weights = {name: widest(value.tensor) for name, value in trace.named.items()}
        self.indices: list[Tensor] = []  # see Reading.interned
        self.first_values: TensorView | None = None  # of the first attention, once that has been read
        self._survey(main)
        self.last_sum = self._last_sum()
        self.has_long_skips = False
        # A long skip leaves no cut behind the blocks, and puts its products among theirs. So follow the blocks alone.
        last = self.last_sum
        if last is not None and not (self.is_cut(last.level) and self._takes_all_products(last)):
            self.has_long_skips = True
            self._survey(last)

    @property
    def main_name(self) -> str:
        """Return the name of the output that the spine leads to."""
        return next(name for name, value in self.trace.outputs.items() if value is self.main)

    def products(self, level: int) -> list[Node]:
        return self.levels.get(level, [])

    def is_linear(self, level: int) -> bool:
        """Tell whether a level exists, and holds linear layers alone."""
        return level in self.levels and level not in self.bilinear

    def is_cut(self, level: int) -> bool:
        """Tell whether the trace can be cut between the products of this level and those of the next."""
        return any(cut.level == level for cut in self.cuts)

    @cached_property
    def connections(self) -> list[tuple[Value, Value]]:
        """List the fork and the sum of each skip connection, whatever it goes round. An old reading knows of none."""
        if self.as_released:
            return []
        found = []
        for fork, end in pairwise(self.cuts):
            if end.node and end.node.name in SUMS and fork.level and skips_into(fork, end):
                found.append((fork, end))
        return found

    def connection_from(self, value: Value) -> tuple[Value, Value] | None:
        """Return the first skip connection that leaves the stream at a value, or after it."""
        return next((connection for connection in self.connections if connection[0].order >= value.order), None)

    def is_past_the_mixers(self, value: Value) -> bool:
        """Tell whether the last attention lies behind a value, or in a model with none the last branch."""
        if self.attentions:
            return value.level >= self.attentions[-1]
        return bool(self.connections) and self.connection_from(value) is None

    def scores_of(self, mixed: int) -> int:
        """Return the level of the scores of the attention that meets its values at level `mixed`."""
        return self.bilinear[self.bilinear.index(mixed) - 1]

    def fork_after(self, level: int) -> Value | None:
        """Return where the first attention after `level` leaves the stream, or any branch in a model with none."""
        later = [mixed for mixed in self.attentions if mixed > level]
        if not self.attentions:
            return next((fork for fork, _ in self.connections if fork.level >= level), None)
        if not later:
            return None
        mixed = later[0]
        scores = self.scores_of(mixed)
        earliest = max(level, scores - _MOST_BEFORE)
        skips = []
        for node, older in self._sums:
            if earliest <= older.level <= self._latest_fork(mixed) and node.output.level >= mixed:
                skips.append(older.level)
        for fork, end in self.connections:
            if not skips and level <= fork.level < scores and mixed <= end.level:
                return fork
        start = max(skips, default=scores - 2)  # with no skip connection, it leaves just before the qkv layer
        if start in self.forks:
            return self.forks[start]
        cuts = [cut for cut in self.cuts if cut.level == start]
        return cuts[-1] if cuts else None

    def _latest_fork(self, mixed: int) -> int:
        """Return the last level at which an attention can leave the stream. A later skip lies inside it."""
        return self.scores_of(mixed) - (1 if self.as_released else 2)

    def next_start(self, value: Value) -> Value | None:
        """Return the first place after `value` at which a part may begin."""
        for start in self._starts:
            if start.order > value.order:
                return start
        return None

    def _survey(self, end: Value) -> None:
        """Find the levels, cuts, attentions and forks of all that leads to `end`."""
        self.scope = Scope([end])
        self.blends = _value_blends(self.scope)
        if self.blends:  # they would leave no cut between the first block and the last
            self.scope = Scope([end], without={(older, node) for node, older in self.blends.items()})
        self.levels: dict[int, list[Node]] = {}
        self._sums: list[tuple[Node, Value]] = []  # each skip connection: the sum, and the operand that has skipped
        for node in self.scope.nodes:
            if node.kind is Kind.PRODUCT and node.output.varying:
                self.levels.setdefault(node.output.level, []).append(node)
            older = skipping(node)
            if older is not None and node not in self.blends:
                self._sums.append((node, older))
        self.bilinear = sorted(level for level, nodes in self.levels.items() if any(map(is_bilinear, nodes)))
        self.cuts = list(self.scope.cuts([self.trace.image], lambda _: True))
        self.attentions = self._attentions()
        self._sums = self._sums_of_streams()
        last_cuts = {cut.level: cut for cut in self.cuts}
        self.forks: dict[int, Value] = {}  # by level
        for _, older in self._sums:
            self.forks[older.level] = last_cuts.get(older.level) or self._fork_before(older)
        forks = [fork for level, fork in self.forks.items() if self.is_linear(level + 1)]
        self._starts = sorted({*self.cuts, *forks}, key=lambda value: value.order)

    def _sums_of_streams(self) -> list[tuple[Node, Value]]:
        """Leave out the skips inside a branch. One that goes past a branch's end, as a decoder's does, stays."""
        inner = {node for node, older in self._sums if self._takes_a_share(node, older)}
        ends = [node.output for node, _ in self._sums if node not in inner]
        return [
            (node, older)
            for node, older in self._sums
            if node not in inner or any(older.level < end.level and end.order < node.output.order for end in ends)
        ]

    def _takes_a_share(self, total: Node, skipped: Value) -> bool:
        """Tell whether a sum takes only a share of the first results that lead to it, such as the queries."""
        if self.as_released or self.is_cut(skipped.level):
            return False
        beside = self.products(skipped.level)
        earliest = min((node.order for node in beside), default=total.order)
        layers = set(beside).intersection(ancestors([total.output], since=earliest - 1))
        is_a_share = skipped.numel() < sum(node.output.numel() for node in layers)
        return is_a_share and all(node.output.level == skipped.level for node in feeding(skipped))

    def _attentions(self) -> list[int]:
        """List the level at which each attention's weights meet its values.

        An attention is two bilinear levels that are near each other, with no cut between, since the values go round.
        """
        found: list[int] = []
        for scores, mixed in zip(self.bilinear, self.bilinear[1:], strict=False):
            if scores in found or mixed - scores > _MOST_BETWEEN:
                continue
            if not any(map(self.is_cut, range(scores, mixed))):
                found.append(mixed)
        return found

    def _takes_all_products(self, end: Value) -> bool:
        """Tell whether every product up to the level of `end` leads to it, so that none belongs to a side branch."""
        mixed = self.attentions[-1]
        if end.level <= mixed + 1 and all(node.output.level != self.scores_of(mixed) for node in feeding(end)):
            return True  # no MLP has been added since the last attention, so the products beside it may be that MLP
        on_the_way = set(ancestors([end]))
        return all(on_the_way.issuperset(self.products(level)) for level in range(end.level + 1))

    def _fork_before(self, older: Value) -> Value:
        """Return the last value on the way to `older` that the next layers read too, for a level that has no cut."""
        operands = [products.activation(node) for node in self.products(older.level + 1)]
        while older.node and older.node.kind is not Kind.PRODUCT:
            if any(reads(operand, [older]) for operand in operands):
                break
            varying = [value for value in older.node.inputs if value.varying]
            older = max(varying, key=lambda value: value.level)
        return older

    def _last_sum(self) -> Value | None:
        """Return the sum that closes the MLP after the last attention, or with no such MLP that attention itself."""
        if not self.attentions:
            return None
        mixed = self.attentions[-1]
        spans = [(older.level, node.output) for node, older in self._sums]
        closing = [(start, end) for start, end in spans if start < mixed <= end.level <= mixed + 1]
        outer = [end for start, end in closing if self.as_released or start <= self._latest_fork(mixed)]
        if not outer:
            return None
        first = attended = outer[0]
        for start, end in closing:  # branches side by side may be added one after the other
            if start >= self.scores_of(mixed) - 2 and _adds_to(end, first):
                attended = end
        for start, end in spans:
            if start == attended.level and 2 <= end.level - start <= 3:
                return end
        return attended


def _adds_to(total: Value, earlier: Value) -> bool:
    """Tell whether one sum goes on from another. A norm or a resampling between them belongs to a head."""
    if not reads(total, [earlier]):
        return False
    return all(node.kind in (Kind.MOVE, Kind.POINTWISE) for node in between([earlier], [total]))


def _value_blends(scope: Scope) -> dict[Node, Value]:
    """Find the operators that mix an earlier attention's values into a later one's, each with that earlier operand.

    In `weights @ (v + first_v)`, that is the sum, with `first_v`. The values are the operand that is older than the
    scores, so the search goes back from there, through element-wise steps, to one from an earlier qkv layer.
    """
    bilinear = [node for node in scope.nodes if is_bilinear(node)]
    projections = {node.output.level - 1 for node in bilinear}
    pending: list[Value] = []
    for product in bilinear:
        pending += [value for value in product.inputs if value.level < product.output.level - 1]
    found: dict[Node, Value] = {}
    while pending:
        node = pending.pop().node
        if node is None or node.kind not in (Kind.MOVE, Kind.POINTWISE):
            continue
        for value in node.inputs:
            if not value.varying:
                continue
            if value.level == node.output.level:
                pending.append(value)
            elif value.level in projections and value.level < node.output.level - 2:
                found[node] = value
    return found


def is_bilinear(node: Node) -> bool:
    """Tell whether a node is a product of which both sides depend on the image, as in attention."""
    return node.kind is Kind.PRODUCT and node.output.varying and not products.is_linear(node)


def skips_into(fork: Value, end: Value) -> list[tuple[Value, Node]]:
    """List the terms of the sum `end` that are the stream at `fork`, each with the operator that adds it.

    In `(x + a) + b`, that is `x` with the inner sum. The stream may be moved or scaled on its way. The list is empty
    unless there is another term of the same size.
    """
    skips, has_branch = [], False
    pending = [end.node] if end.node else []
    while pending:
        node = pending.pop()
        for term in node.inputs:
            if not term.varying or term.numel() != end.numel():
                continue
            if _is_stream(term, fork):
                skips.append((term, node))
            elif term.node and term.node.name in SUMS and term.order > fork.order:
                pending.append(term.node)
            else:
                has_branch = True
    return skips if has_branch else []


def _is_stream(value: Value, fork: Value) -> bool:
    while value is not fork and value.node and value.order > fork.order:
        operands = [operand for operand in value.node.inputs if operand.varying]
        if len(operands) != 1 or not (value.node.kind is Kind.MOVE or value.node.name in ("mul", "div", "neg")):
            return False
        value = operands[0]
    return value is fork


def skipping(node: Node) -> Value | None:
    """Return the operand of a sum that has come past some products, as `x` has in `x + mlp(x)`."""
    if node.name in SUMS:
        for value in node.inputs:
            if value.varying and value.level < node.output.level:
                return value
    return None
