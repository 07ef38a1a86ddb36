"""Go through a stretch of the trace operator by operator, and enter each step in the ledger."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from vitspec.recovery.fitting.activations import ON_MAPS, fit_activation
from vitspec.recovery.fitting.norms import fit_norm
from vitspec.recovery.maps import operators
from vitspec.recovery.maps.held import Held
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
    """All that lies between the stream, or one of `taps`, and `ends`."""
    ledger = Ledger(reading, start, taps or {})
    nodes = [node for node in ancestors(ends, stop=ledger.labels) if node.output.varying]
    scope, done = Scope(ends, nodes[0].order - 1 if nodes else -1), set[Node]()
    for node in (node for node in nodes if node not in done):
        if any(value.varying and value not in ledger.labels for value in node.inputs):
            raise Unrecognised("a part that reads an earlier tensor as well as the stream", node.location)
        reader = operators.reader_of(node)
        if reader is None and node.kind is Kind.MOVE and carries_numbers(node.output):
            ledger.labels.update(zip(node.outputs, move(node, ledger.labels), strict=True))
            continue
        probed = None if reader or operators.absorbs(ledger, node) else _probed(ledger, node, scope, done)
        held = probed or (reader or operators.arithmetic)(ledger, node)
        ledger.lies_at(held.number, held.view)
    return ledger


def _probed(ledger: Ledger, node: Node, scope: Scope, done: set[Node]) -> Held | None:
    """The longest norm or activation that begins with `node`, however it is written."""
    first, *others = dict.fromkeys(value for value in node.inputs if value.varying)
    ends = [] if others else list(_ends(first, node, scope, done))
    for held in readings(ledger, first) if ends else ():
        for end, path in reversed(ends):
            segment = Segment(held.view, held.view.at(end))
            if not segment.end.is_complete:
                continue
            if fit := fit_norm(ledger.reading, segment):
                number = ledger.add(fit.spec, held.number, location=fit.location, weight=fit.gain, bias=fit.bias)
            elif activation := fit_activation(segment, held.view.shape, ON_MAPS):
                is_idle = activation.name == "identity"
                number = held.number if is_idle else ledger.add(activation, held.number, location=segment.location)
            else:
                continue
            done.update(path)
            return Held(number, segment.end)
        if all(step.kind in (Kind.MOVE, Kind.POINTWISE) for _, path in ends for step in path):
            break  # no other reading of the operand would give another answer
    if node.name == "native_layer_norm" and len(node.args[1]) == 1:  # which says what it takes a token to be
        as_rows(ledger, TensorView((first,), element_numbers(first).flatten(0, -2)))
    return None


def _ends(start: Value, first: Node, scope: Scope, done: Collection[Node]) -> Iterator[tuple[Value, list[Node]]]:
    """Each value that is made of `start` alone, by way of `first`, and of whose making nothing else is used."""
    known = {start}

    def passes(node: Node) -> bool:
        is_own = all(value in known or not value.varying for value in node.inputs) and node.order >= first.order
        return is_own and node not in done and operators.reader_of(node) is None and len(known) <= _LONGEST

    def takes(node: Node) -> bool:
        return node.output in known

    for node in scope.downstream([start], takes):
        if passes(node):
            known.update(node.outputs)
            if node.kind is not Kind.MOVE and node.output.numel() == start.numel():
                path = between([start], [node.output])
                inner = (value for step in path[:-1] for value in step.outputs)
                users = (user for value in inner for user in scope.users.get(value, ()))
                if first in path and set(path).issuperset(users):
                    yield node.output, path
