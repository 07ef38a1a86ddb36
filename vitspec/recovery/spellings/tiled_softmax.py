"""Write a softmax that is normalised after the values, or taken tile by tile, as product, softmax and product.

`(e @ v) / e.sum(-1)` with `e = exp(q @ k.T - maximum)` is the simplest of these, and flash attention's loop over tiles
with a running maximum is the longest. No spelling is matched: wiring.py finds q, k, v and the result, logits.py
measures the logits, and the whole must then equal `softmax(logits) @ v`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from vitspec.numerics import noise, relative_error, same
from vitspec.recovery.provenance import linear_terms
from vitspec.recovery.spellings.editing import Gather, make_node, settle, take_over, varying_inputs
from vitspec.recovery.spellings.logits import LogitFormula, dot_products, measure_logits, read
from vitspec.recovery.spellings.wiring import SUMS, Wiring, is_plain_factor, read_wiring
from vitspec.recovery.views import TensorView
from vitspec.results import Location
from vitspec.tolerances import EXACT, NEARLY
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
    keys: int
    widest_tile: int  # of keys
    error: float  # against the softmax, on noise


@dataclass(frozen=True)
class UnshiftedExp:
    """An attention that is a softmax for small logits, and is not finite for large ones."""

    location: Location | None


def join_softmaxes(trace: Trace, scope: Scope) -> list[Miscomputed | UnshiftedExp]:
    """Rewrite each attention in steps that equals a plain one, and return what was measured to be wrong with any."""
    levels: dict[int, list[Node]] = {}
    for node in scope.nodes:
        if node.name in ("mm", "bmm", "mv") and all(map(_is_activation, node.inputs)):
            levels.setdefault(node.output.level, []).append(node)
    faults: list[Miscomputed | UnshiftedExp] = []
    for level, scores in sorted(levels.items()):
        if not _goes_on_after_values(scores, levels.get(level + 1, []), scope):
            continue
        wiring = read_wiring(scores, scope)
        if wiring is not None:
            faults += _join(trace, wiring)
            scope = Scope(scope.targets)  # the graph may have changed
    return faults


def _is_activation(value: Value) -> bool:
    return value.varying and value.is_floating_point() and value.numel() > 0


def _goes_on_after_values(scores: Sequence[Node], mixes: Sequence[Node], scope: Scope) -> bool:
    """Tell whether the weighted values are summed, or meet something else that is made of the scores.

    In a plain attention they do neither, so this spares it the probes.
    """
    if not mixes:
        return False
    moved = scope.downstream([node.output for node in mixes], lambda node: node.kind is Kind.MOVE)
    steps = [node for node in computing(moved) if no_product(node)]
    if not steps:
        return False
    if len(mixes) > 1 or any(node.name in SUMS for node in steps):
        return True
    after_scores = set(scope.downstream([node.output for node in scores], no_product))
    return not after_scores.isdisjoint(steps)


def _join(trace: Trace, wiring: Wiring) -> list[Miscomputed | UnshiftedExp]:
    """Put a plain attention in the place of this one if they agree: on noise, as recorded, and on large logits."""
    (end,), sources = wiring.gives.values, wiring.sources
    path = between(sources, [end])
    if end.node not in path or not _reads_only(sources, path):
        return []
    if not computing(between([mix.node.output for mix in wiring.mixes], [end])):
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
    faults: list[Miscomputed | UnshiftedExp] = [] if is_finite else [UnshiftedExp(first_overflow(path, large).location)]
    made = _plain_attention(wiring, path, logits)
    take_over(end, made[-1].output)
    settle(trace, made)
    return faults


def _reads_only(sources: Sequence[Value], path: Sequence[Node]) -> bool:
    """Tell whether the image reaches a path through `sources` alone."""
    known = set(sources)
    for node in path:
        if not known.issuperset(varying_inputs(node)):
            return False
        known.update(node.outputs)
    return True


def _actual(wiring: Wiring, path: list[Node], probe: Mapping[Value, Tensor], lift: float = 0.0) -> Tensor:
    """Run the model's attention on a probe, with `lift` added to every score, which a softmax does not notice."""
    edits = None
    if lift:
        edits = {node.output: lambda scores: scores + lift for node in wiring.scores}
    return wiring.gives.read(replay(wiring.gives.values, probe, edits, path))


def _expected(wiring: Wiring, logits: LogitFormula, probe: Mapping[Value, Tensor]) -> Tensor:
    """Run a plain attention with these logits on a probe."""
    return logits.of(dot_products(wiring, probe)).softmax(-1) @ read(wiring.values, probe)


def _has_other_weights(path: Sequence[Node], logits: LogitFormula) -> bool:
    """Tell whether a path has learned or random numbers beside its table, which a probe would take for constants."""
    table = logits.table.view.values if logits.table else ()
    for node in path:
        for value in node.inputs:
            if (value.learned or value.random) and not value.varying and value not in table:
                return True
    return False


def _counterexample(
    wiring: Wiring, path: list[Node], logits: LogitFormula, probe: Mapping[Value, Tensor]
) -> list[Miscomputed | UnshiftedExp]:
    """Measure how far an attention is from the softmax, if no design explains the difference.

    That is only so for a self-attention over several tiles of keys. A sink or an epsilon in the denominator is drowned
    by lifting the logits, and a result that is a multiple of the softmax's is let be.
    """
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
    return [Miscomputed(computing(path)[-1].location, keys, wiring.widest_tile, error)]


def _plain_attention(wiring: Wiring, path: Sequence[Node], logits: LogitFormula) -> list[Node]:
    """Make the nodes of `softmax(q @ k.T * factor + table + mask) @ v`, the last laid out like the model's result.

    Each has the line of the step that it stands for, so that a finding still points into the user's code.
    """
    made: list[Node] = []

    def step(like: Node, name: str, kind: Kind, *args: object) -> Value:
        made.append(make_node(like, getattr(aten, name), name.strip("_"), kind, *args))
        return made[-1].output

    def gather(like: Node, view: TensorView) -> Value:
        made.append(make_node(like, Gather(view.index), "take", Kind.MOVE, *view.values))
        return made[-1].output

    def scaled(like: Node, value: Value, factor: float) -> Value:
        if math.isclose(factor, 1, rel_tol=EXACT):
            return value
        return step(like, "mul", Kind.POINTWISE, value, factor)

    first_score, first_mix, last = wiring.scores[0], wiring.mixes[0].node, path[-1]
    before_mix = [node for node in path if node.order < first_mix.order]

    keys = TensorView(wiring.keys.values, wiring.keys.index.mT)
    x = step(first_score, "bmm", Kind.PRODUCT, gather(first_score, wiring.queries), gather(first_score, keys))
    made[-1].detached = any(node.detached for node in wiring.scores)
    scaling = next(filter(is_plain_factor, before_mix), first_score)
    x = scaled(scaling, x, _as_written(logits.factor, scaling))
    table = logits.table
    if table is not None:
        bias = scaled(table.added_by, gather(table.added_by, table.view), table.weight)
        x = step(table.added_by, "add", Kind.POINTWISE, x, bias)
    if logits.fixed.any():
        masking = next(filter(_applies_mask, [*logits.steps, *before_mix]), first_score)
        x = step(masking, "add", Kind.POINTWISE, x, Value(logits.fixed))

    exponential = next(filter(_is_exponential, reversed(before_mix)), first_mix)
    x = step(exponential, "_softmax", Kind.OTHER, x, -1, False)
    x = step(first_mix, "bmm", Kind.PRODUCT, x, gather(first_mix, wiring.values))
    made[-1].detached = any(mix.node.detached for mix in wiring.mixes)
    as_the_model_has_it = wiring.gives.index.flatten().argsort().view(wiring.gives.values[0].shape)
    gather(last, TensorView((x,), as_the_model_has_it))
    made[-1].detached = last.detached
    return made


def _as_written(measured: float, scaling: Node) -> float:
    """Return the factor that `scaling` applies if it is the measured one, which is off by some rounding."""
    for _, factor in linear_terms(scaling):
        if math.isclose(factor, measured, rel_tol=EXACT):
            return factor
    return measured


def _is_exponential(node: Node) -> bool:
    return "exp" in node.name or "softmax" in node.name


def _applies_mask(node: Node) -> bool:
    """Tell whether a node is element-wise, with a tensor that neither the image nor training changes."""
    if node.kind is not Kind.POINTWISE:
        return False
    return any(not (value.varying or value.learned) and value.numel() > 1 for value in node.inputs)
