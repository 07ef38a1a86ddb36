"""Write a softmax that is normalised after the values, or taken tile by tile, as product, softmax and product."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from vitspec.recovery.provenance import linear_terms
from vitspec.recovery.spellings.editing import Gather, make_node, settle, take_over, varying_inputs
from vitspec.recovery.spellings.logits import Logits, dot_products, measure_logits, read
from vitspec.recovery.spellings.wiring import SUMS, Wiring, is_plain_factor, read_wiring
from vitspec.recovery.views import EXACT, NEARLY, TensorView, noise, relative_error, same
from vitspec.results import Location
from vitspec.torch_private import aten
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value, between, computing, no_product
from vitspec.tracing.replay import first_overflow, replay

_LARGE = 3000.0  # the spread of logits at which a bare exp overflows, even in float64
_LIFT = 30.0  # logits this high drown a sink or an epsilon in the denominator, and do not overflow
_PLAINLY_WRONG = 1e-2  # an epsilon in the denominator stays far below this


@dataclass(frozen=True)
class Miscomputed:
    """An attention whose weights are the exp of its logits, and whose result is not that of their softmax."""

    location: Location | None
    seen: str


@dataclass(frozen=True)
class Overflow:
    location: Location | None


def join_softmaxes(trace: Trace, scope: Scope) -> list[Miscomputed | Overflow]:
    """Rewrite each such attention that is exact, and return what is wrong with any."""
    levels: dict[int, list[Node]] = {}
    for node in scope.nodes:
        if node.name in ("mm", "bmm", "mv") and all(map(_is_activation, node.inputs)):
            levels.setdefault(node.output.level, []).append(node)
    faults: list[Miscomputed | Overflow] = []
    for level, scores in sorted(levels.items()):
        if _goes_on_after_values(scores, levels.get(level + 1, []), scope) and (wiring := read_wiring(scores, scope)):
            faults += _join(trace, wiring)
            scope = Scope(scope.targets)
    return faults


def _is_activation(value: Value) -> bool:
    return value.varying and value.is_floating_point() and value.numel() > 0


def _goes_on_after_values(scores: Sequence[Node], mixes: Sequence[Node], scope: Scope) -> bool:
    """Whether the weighted values are summed, or meet something else that is made of the scores."""
    if not mixes:
        return False
    moved = scope.downstream([node.output for node in mixes], lambda node: node.kind is Kind.MOVE)
    steps = [node for node in computing(moved) if no_product(node)]
    if not steps or len(mixes) > 1 or any(node.name in SUMS for node in steps):
        return bool(steps)
    return not set(scope.downstream([node.output for node in scores], no_product)).isdisjoint(steps)


def _join(trace: Trace, wiring: Wiring) -> list[Miscomputed | Overflow]:
    (end,), sources = wiring.gives.values, wiring.sources
    path = between(sources, [end])
    known = {*sources, *(value for node in path for value in node.outputs)}
    is_closed = all(known.issuperset(varying_inputs(node)) for node in path) and end.node in path
    if not is_closed or not computing(between([mix.node.output for mix in wiring.mixes], [end])):
        return []
    size = wiring.queries.shape[-1]
    probe = {value: noise(value.shape, seed) * size**-0.25 for seed, value in enumerate(sources)}
    logits = measure_logits(wiring, path, probe)
    if logits is None or _has_other_weights(path, logits):
        return []

    actual, expected = _actual(wiring, path, probe), _expected(wiring, logits, probe)
    if not same(actual, expected):
        return _counterexample(wiring, path, logits, probe)
    if not same(wiring.gives.read(), _expected(wiring, logits, {value: value.tensor for value in sources})):
        return []
    large = {value: tensor * math.sqrt(_LARGE / abs(logits.factor)) for value, tensor in probe.items()}
    actual, expected = _actual(wiring, path, large), _expected(wiring, logits, large)
    is_finite = bool(actual.isfinite().all())
    # A clamp spoils most results. A mask of -100 gives way in a few, as it does in a plain softmax.
    if is_finite and (actual - expected).abs().median() > NEARLY * expected.abs().max():
        return []
    faults: list[Miscomputed | Overflow] = [] if is_finite else [Overflow(first_overflow(path, large).location)]
    made = _plain_attention(wiring, path, logits)
    take_over(end, made[-1].output)
    settle(trace, made)
    return faults


def _actual(wiring: Wiring, path: list[Node], probe: Mapping[Value, Tensor], lift: float = 0) -> Tensor:
    edits = {node.output: lambda scores: scores + lift for node in wiring.scores} if lift else None
    return wiring.gives.read(replay(wiring.gives.values, probe, edits, path))


def _expected(wiring: Wiring, logits: Logits, probe: Mapping[Value, Tensor]) -> Tensor:
    return logits.of(dot_products(wiring, probe)).softmax(-1) @ read(wiring.values, probe)


def _has_other_weights(path: Sequence[Node], logits: Logits) -> bool:
    """A probe would take a learned or random number for a constant."""
    table = set(logits.table.view.values if logits.table else ())
    constants = (value for node in path for value in node.inputs if not value.varying and value not in table)
    return any(value.learned or value.random for value in constants)


def _counterexample(
    wiring: Wiring, path: list[Node], logits: Logits, probe: Mapping[Value, Tensor]
) -> list[Miscomputed | Overflow]:
    """Only for a self-attention over several tiles of keys, in which no design explains the difference."""
    _, queries, keys = wiring.shape
    visible = int((logits.fixed > -_LIFT).any(1).sum(-1).max())
    if wiring.widest_tile == keys or queries not in (keys, visible):
        return []
    probe = {value: tensor / math.sqrt(abs(logits.factor)) for value, tensor in probe.items()}
    actual, expected = _actual(wiring, path, probe, _LIFT / logits.per_score), _expected(wiring, logits, probe)
    error = relative_error(actual, expected)
    is_scaled = same(actual, expected * (actual * expected).sum() / expected.square().sum(), NEARLY)
    if is_scaled or not _PLAINLY_WRONG < error < math.inf:
        return []
    seen = (
        f"Attention over {keys} keys, taken {wiring.widest_tile} at a time, is not the softmax over all of them: "
        f"on random queries, keys and values its result is off by {error:.0%}."
    )
    return [Miscomputed(computing(path)[-1].location, seen)]


def _plain_attention(wiring: Wiring, path: Sequence[Node], logits: Logits) -> list[Node]:
    """Each new step has the line of the step that it stands for."""
    made: list[Node] = []

    def step(like: Node, name: str, kind: Kind, *args: object) -> Value:
        made.append(make_node(like, getattr(aten, name), name.strip("_"), kind, *args))
        return made[-1].output

    def gather(like: Node, view: TensorView) -> Value:
        made.append(make_node(like, Gather(view.index), "take", Kind.MOVE, *view.values))
        return made[-1].output

    def scaled(like: Node, value: Value, factor: float) -> Value:
        return value if math.isclose(factor, 1, rel_tol=EXACT) else step(like, "mul", Kind.POINTWISE, value, factor)

    first, mix, last = wiring.scores[0], wiring.mixes[0].node, path[-1]
    keys = TensorView(wiring.keys.values, wiring.keys.index.mT)
    x = step(first, "bmm", Kind.PRODUCT, gather(first, wiring.queries), gather(first, keys))
    made[-1].detached = any(node.detached for node in wiring.scores)
    before = [node for node in path if node.order < mix.order]
    scaling = next(filter(is_plain_factor, before), first)
    written = (factor for _, factor in linear_terms(scaling) if math.isclose(factor, logits.factor, rel_tol=EXACT))
    x = scaled(scaling, x, next(written, logits.factor))
    if table := logits.table:
        bias = scaled(table.added_by, gather(table.added_by, table.view), table.weight)
        x = step(table.added_by, "add", Kind.POINTWISE, x, bias)
    if logits.fixed.any():
        masks = (node for node in (*logits.steps, *before) if node.kind is Kind.POINTWISE and _has_table(node))
        x = step(next(masks, first), "add", Kind.POINTWISE, x, Value(logits.fixed))
    exponential = next((node for node in reversed(before) if "exp" in node.name or "softmax" in node.name), mix)
    x = step(exponential, "_softmax", Kind.OTHER, x, -1, False)
    x = step(mix, "bmm", Kind.PRODUCT, x, gather(mix, wiring.values))
    made[-1].detached = any(one.node.detached for one in wiring.mixes)
    gather(last, TensorView((x,), wiring.gives.index.flatten().argsort().view(wiring.gives.values[0].shape)))
    made[-1].detached = last.detached
    return made


def _has_table(node: Node) -> bool:
    return any(not (value.varying or value.learned) and value.numel() > 1 for value in node.inputs)
