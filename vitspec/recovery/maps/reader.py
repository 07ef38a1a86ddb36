"""Go through a stretch of the trace operator by operator, and enter each step in the ledger."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from vitspec.recovery.fitting.activations import ON_MAPS, fit_activation
from vitspec.recovery.fitting.norms import fit_norm
from vitspec.recovery.maps import operators
from vitspec.recovery.maps.held import HeldMap
from vitspec.recovery.maps.ledger import Ledger
from vitspec.recovery.maps.places import as_rows, readings
from vitspec.recovery.part import StreamView
from vitspec.recovery.provenance import element_numbers
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.views import Segment, TensorView
from vitspec.tracing.graph import Kind, Node, Scope, Value, ancestors, between
from vitspec.tracing.replay import carries_numbers, move

_LONGEST = 24  # operators in a norm or an activation that is written by hand


def read_maps(
    reading: Reading, start: StreamView, ends: Sequence[Value], taps: Mapping[str, StreamView] | None = None
) -> Ledger:
    """Read all that lies between the stream, or one of `taps`, and `ends` as steps on maps.

    A move only carries the labels on. Any other operator is a step by itself, such as a convolution, or the start of
    a norm or an activation that is written by hand, or plain arithmetic. Raises `Unrecognised` if it is none of these.
    """
    ledger = Ledger(reading, start, taps or {})
    nodes = [node for node in ancestors(ends, stop=ledger.labels) if node.output.varying]
    scope = Scope(ends, nodes[0].order - 1 if nodes else -1)
    done: set[Node] = set()  # the operators inside the norms and activations that have been read
    for node in nodes:
        if node in done:
            continue
        if any(value.varying and value not in ledger.labels for value in node.inputs):
            raise Unrecognised("a part that reads an earlier tensor as well as the stream", node.location)
        reader = operators.reader_of(node)
        if reader is not None:
            held = reader(ledger, node)
        elif node.kind is Kind.MOVE and carries_numbers(node.output):
            ledger.labels.update(zip(node.outputs, move(node, ledger.labels), strict=True))
            continue
        elif operators.absorbs(ledger, node):
            held = operators.arithmetic(ledger, node)
        else:
            held = _norm_or_activation(ledger, node, scope, done) or operators.arithmetic(ledger, node)
        ledger.lies_at(held.number, held.view)
    return ledger


def _norm_or_activation(ledger: Ledger, node: Node, scope: Scope, done: set[Node]) -> HeldMap | None:
    """Enter the longest norm or activation that begins with `node`, however it is written, and add its nodes to `done`.

    The longest is taken because `x.sigmoid() * x` begins with a sigmoid, and is a SiLU.
    """
    operand, *others = dict.fromkeys(value for value in node.inputs if value.varying)
    stretches = [] if others else list(_stretches(operand, node, scope, done))
    if stretches:
        for held in readings(ledger, operand):
            for end, path in reversed(stretches):
                result = _probed(ledger, held, end)
                if result is not None:
                    done.update(path)
                    return result
            if all(_is_elementwise(path) for _, path in stretches):
                break  # no other reading of the operand would give another answer
    if node.name == "native_layer_norm" and len(node.args[1]) == 1:
        # This operator says what it takes a token to be, so a scrambled operand is raised as such.
        as_rows(ledger, TensorView((operand,), element_numbers(operand).flatten(0, -2)))
    return None


def _probed(ledger: Ledger, held: HeldMap, end: Value) -> HeldMap | None:
    """Enter what the model does from a map to `end`, if a probe shows that to be a norm or an activation."""
    segment = Segment(held.view, held.view.at(end))
    if not segment.end.is_complete:
        return None
    norm = fit_norm(ledger.reading, segment)
    if norm is not None:
        number = ledger.add(norm.spec, held.number, location=norm.location, weight=norm.gain, bias=norm.bias)
        return HeldMap(number, segment.end)
    activation = fit_activation(segment, held.view.shape, ON_MAPS)
    if activation is None:
        return None
    if activation.name == "identity":
        return HeldMap(held.number, segment.end)
    return HeldMap(ledger.add(activation, held.number, location=segment.location), segment.end)


def _is_elementwise(path: Sequence[Node]) -> bool:
    return all(node.kind in (Kind.MOVE, Kind.POINTWISE) for node in path)


def _stretches(start: Value, first: Node, scope: Scope, done: Collection[Node]) -> Iterator[tuple[Value, list[Node]]]:
    """Yield the end and the nodes of each stretch that may be a norm or an activation of `start`, shortest first.

    Such a stretch goes through `first`, reads no activation but `start`, and gives as many elements as it takes.
    Nothing outside it uses a value from inside it.
    """
    known = {start}
    for node in scope.downstream([start], lambda node: node.output in known):
        if node.order < first.order or node in done or len(known) > _LONGEST or operators.reader_of(node):
            continue
        if any(value.varying and value not in known for value in node.inputs):
            continue
        known.update(node.outputs)
        if node.kind is not Kind.MOVE and node.output.numel() == start.numel():
            path = between([start], [node.output])
            if first in path and _has_one_exit(path, scope):
                yield node.output, path


def _has_one_exit(path: Sequence[Node], scope: Scope) -> bool:
    """Tell whether only the last node of a path has results that are used outside it."""
    inside = set(path)
    for node in path[:-1]:
        for value in node.outputs:
            if not inside.issuperset(scope.users.get(value, ())):
                return False
    return True
