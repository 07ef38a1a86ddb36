"""What can still be measured of an attention that has a fault, so that one fault does not hide the next."""

from collections.abc import Sequence

from vitspec.recovery import faults
from vitspec.recovery.fitting.logits import measure_reach
from vitspec.recovery.fitting.softmax import read_softmax, scaling_line
from vitspec.recovery.measurements import Fault, Logits, Softmax
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Reading
from vitspec.recovery.views import Segment, TensorView, labels_of
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Value, ancestors, between, no_product, reads


def measure_logits(reading: Reading, scores: Sequence[Node], stream: Sequence[int]) -> None:
    """Measure the scale from the plain factors on q, on k and on their product, as far as the softmax."""
    node, scope = scores[0], reading.spine.scope
    steps = scope.downstream(node.outputs, no_product)
    entry = next((step for step in steps if "softmax" in step.name or step.name in ("exp", "amax")), None)
    if reading.has(Logits) or entry is None:
        return
    ends = (*products.operands(node), entry.inputs[0])
    factors = [factor_since_product(end) for end in ends]
    groups, queries, size = products.rows_shape(node, 0)
    if all(factors) and min(queries, size) > 1:
        since = reading.spine.products(node.output.level - 1)[0].order
        line = scaling_line(ancestors(ends, since=since)) or node.location
        heads = groups * len(scores) if queries == stream[0] else stream[1] // size
        scale = factors[0] * factors[1] * factors[2]
        reading.measure(Logits(line, scale, head_size=size, heads=heads or 1, tokens=stream[0], width=stream[1]))


def measure_softmax(reading: Reading, scores: Sequence[Node], mixes: Sequence[Node], known: Fault) -> None:
    """Measure the softmax, taking the keys to be whatever the product with the values sums over."""
    mix, logits = mixes[0], TensorView.whole(scores[0].output)
    sides = [side for side, operand in enumerate(products.operands(mix)) if reads(operand, logits.values)]
    if reading.has(Softmax) or isinstance(known, faults.NoSoftmax) or len(sides) != 1:
        return
    operand = products.operands(mix)[sides[0]]
    index = products.rows(mix, sides[0], labels_of(operand, logits.labels(between(logits.values, [operand])))) - 1
    if index.shape[-1] > 1 and index.min() >= 0 and len(index.unique()) == index.numel() == logits.index.numel():
        weights = TensorView((operand,), products.rows(mix, sides[0], element_numbers(operand)))
        with reading.attempt(Softmax):
            segment = Segment(TensorView(logits.values, index), weights)
            measure_reach(reading, segment, read_softmax(reading, segment).allowed.all(0), has_grid=False)


def factor_since_product(value: Value) -> float:
    """Return the factor by which `value` is a multiple of the last product's result, but for constants. Else 0."""
    factors = set()
    for piece in expand(value, element_numbers(value)).pieces:
        if isinstance(piece.origin, Value) and piece.origin.varying:
            if piece.origin.node is None or piece.origin.node.kind is not Kind.PRODUCT:
                return 0.0
            factors.add(piece.factor)
    return factors.pop() if len(factors) == 1 else 0.0
