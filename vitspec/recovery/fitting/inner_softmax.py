"""Measure each softmax of q·k inside a core that is otherwise not known: its scale, and the axis that it runs over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery import faults
from vitspec.recovery.fitting.miswired import factor_since_product
from vitspec.recovery.fitting.softmax import scaling_line
from vitspec.recovery.fitting.token_order import shuffles
from vitspec.recovery.measurements import Logits, Softmax
from vitspec.recovery.reading import Reading
from vitspec.recovery.spine import is_bilinear
from vitspec.recovery.views import Segment, TensorView, labels_of
from vitspec.reference.parts import Stream
from vitspec.tracing import products
from vitspec.tracing.graph import (
    Kind,
    Node,
    Scope,
    Value,
    ancestors,
    between,
    feeding,
    no_product,
    reads,
    takes_weights,
)
from vitspec.tracing.numbering import numbered
from vitspec.tracing.replay import follow, replay

_CHOOSING = ("topk", "kthvalue", "sort")


@dataclass(frozen=True, eq=False)
class _Softmax:
    first: Node
    summing: Node
    weights: Value  # laid out as the logits are
    axes: Sequence[int]


def measure_inner_softmaxes(reading: Reading, branch: Segment, stream: Stream) -> None:
    """Find each product of projected features, and measure what becomes of it on its way to the values."""
    scope = Scope(branch.end.values, since=min(value.order for value in branch.start.values))
    layers = [node for node in branch.path if node.kind is Kind.PRODUCT and node.name != "convolution"]
    for scores in layers:
        if not any(layer in layers for layer in _feeding(scores)):
            continue
        later = list(scope.downstream(scores.outputs, no_product))
        mixes = [node for node in later if is_bilinear(node) and node in layers]
        softmaxes = list(_softmaxes(later))
        _measure_axis(reading, softmaxes, later, mixes)
        has_fewer_keys = bool(softmaxes) and _is_of_tokens_and_others(scores, stream)
        if is_bilinear(scores) and (has_fewer_keys or _is_of_pairs(scores, branch, stream)):
            _measure_logits(reading, scores, softmaxes, later, mixes, stream)


def _measure_logits(
    reading: Reading,
    scores: Node,
    softmaxes: Sequence[_Softmax],
    later: Sequence[Node],
    mixes: Sequence[Node],
    stream: Stream,
) -> None:
    """Measure q·k, if both are projections with no more than a plain factor. After any other step the scale is free."""
    on_queries, on_keys = map(factor_since_product, products.operands(scores))
    if not (on_queries and on_keys) or any(map(is_bilinear, _feeding(scores))):
        return
    if not softmaxes:
        _measure_bare_logits(reading, scores, mixes)
        return
    entry = softmaxes[0].first
    if len(feeding(entry.inputs[0])) != 1:
        return
    factor = factor_since_product(entry.inputs[0]) or _factor_on_kept(scores, entry.inputs[0])
    if factor:
        _measure_scale(reading, scores, entry, on_queries * on_keys * factor, stream)
        _measure_overflow(reading, scores, softmaxes[0].summing, later, factor)


def _factor_on_kept(scores: Node, logits: Value) -> float | None:
    """Return the plain factor on the scores that a mask or a top-k lets through, if they get nothing else."""
    segment = Segment(TensorView.whole(scores.output), TensorView.whole(logits))
    if takes_weights(segment.path):
        return None
    with torch.enable_grad():
        x = noise(segment.start.shape).requires_grad_()
        result = segment(x)
        if not result.requires_grad:
            return None
        (slopes,) = torch.autograd.grad(result, x, torch.ones_like(result))
    kept = slopes[slopes != 0]
    return float(kept[0]) if len(kept) and same(kept, kept[:1].expand_as(kept)) else None


def _feeding(scores: Node) -> list[Node]:
    return [layer for operand in products.operands(scores) for layer in feeding(operand)]


def _is_of_tokens_and_others(scores: Node, stream: Stream) -> bool:
    """Tell whether each token meets some other vectors, such as keys that a layer has made of all the tokens."""
    (_, rows, size), (_, columns, _) = (products.rows_shape(scores, side) for side in (0, 1))
    return rows == stream.tokens and stream.tokens not in (columns, size) and min(columns, size) > 1


def _is_of_pairs(scores: Node, branch: Segment, stream: Stream) -> bool:
    """Tell whether a product has a result for each two tokens. One that sums over them may have that shape too."""
    rows, columns = (products.rows_shape(scores, side)[1] for side in (0, 1))
    if not rows == columns == stream.tokens == branch.start.shape[0] or products.rows_shape(scores, 0)[2] < 2:
        return False
    if products.rows_shape(scores, 0)[2] != stream.tokens:
        return True
    x = noise(branch.start.shape)
    before, after = (replay(scores.outputs, branch.start.fill(tokens))[0] for tokens in (x, x[shuffles(stream)[0]]))
    return not same(after, before)


def _softmaxes(nodes: Sequence[Node]) -> Iterator[_Softmax]:
    """Yield each softmax among these operators, be it torch's or written by hand."""
    for node in nodes:
        source = node.inputs[0].node
        if node.name in ("softmax", "safe_softmax"):
            yield _Softmax(node, node, node.output, [node.args[1]])
        elif node.name == "sum" and len(node.args) > 1 and source and source in nodes and source.name == "exp":
            first = [step for step in nodes if step.name in ("amax", "max", "exp")][0]
            yield _Softmax(first, node, source.output, node.args[1] or range(source.output.ndim))


def _measure_bare_logits(reading: Reading, scores: Node, mixes: Sequence[Node]) -> None:
    """Measure logits that weigh the values as they are, with no function at all in the softmax's place."""
    for mix in mixes:
        for operand in products.operands(mix):
            if feeding(operand) == [scores] and factor_since_product(operand):
                reading.measure(faults.NoSoftmax(mix.location, faults.Weights.BARE_LOGITS))
                return


def _measure_scale(reading: Reading, scores: Node, entry: Node, scale: float, stream: Stream) -> None:
    heads, tokens, size = products.rows_shape(scores, 0)
    since = min(layer.order for layer in _feeding(scores))
    line = scaling_line(ancestors([entry.inputs[0]], since=since)) or scores.location
    reading.measure(Logits(line, scale, head_size=size, heads=heads, tokens=tokens, width=stream.width))


def _measure_overflow(reading: Reading, scores: Node, normaliser: Node, later: Sequence[Node], factor: float) -> None:
    """Keep the way from the scores to the weights, which a rule then runs on large logits."""
    ends = [normaliser]
    if normaliser.name == "sum":
        ends = [node for node in later if node.name == "div" and reads(node.inputs[-1], normaliser.outputs)]
    for end in ends[:1]:
        segment = Segment(TensorView.whole(scores.output), TensorView.whole(end.output))
        reading.measure(Softmax(end.location, segment, factor))


def _measure_axis(
    reading: Reading, softmaxes: Sequence[_Softmax], later: Sequence[Node], mixes: Sequence[Node]
) -> None:
    """Measure a fault if no softmax runs over the axis that the product with the values then sums over.

    Weights that are normalised once more, as slots that compete for the tokens are, may take either axis first.
    """
    summing = {softmax.summing for softmax in softmaxes}
    reducing = [node for node in later if node.kind is Kind.OTHER and node not in summing]
    if not all("max" in node.name or node.name in _CHOOSING for node in reducing):
        return
    wrong = []
    for softmax in softmaxes:
        for rows in _rows_at(mixes, softmax.weights, _groups(softmax.weights, softmax.axes)):
            if (rows == rows[..., :1]).all():
                return
            is_by_column = bool((rows == rows[:, :1]).all())
            how = faults.Weights.OVER_QUERIES if is_by_column else faults.Weights.OVER_HEADS
            wrong.append(faults.NoSoftmax(softmax.summing.location, how))
    for fault in wrong[:1]:
        reading.measure(fault)


def _groups(weights: Value, axes: Sequence[int]) -> Tensor:
    """Label each weight with the number of the set that it is normalised in."""
    shape = list(weights.shape)
    for axis in axes:
        shape[axis] = 1
    return numbered(shape).expand(weights.shape).contiguous()


def _rows_at(mixes: Sequence[Node], weights: Value, groups: Tensor) -> Iterator[Tensor]:
    """Yield the labels [matrices, rows, summed axis] that reach each product by moves and element-wise steps alone."""
    for mix in mixes:
        for side, operand in enumerate(products.operands(mix)):
            path = [node for node in between([weights], [operand]) if node.kind in (Kind.MOVE, Kind.POINTWISE)]
            label = labels_of(operand, follow({weights: groups}, path))
            if torch.all(label > 0):
                yield products.rows(mix, side, label)
