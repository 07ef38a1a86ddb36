"""A recorded forward pass, as a graph in which every value is written once, and the walks over it.

A `Node` is one operator, and a `Value` is one tensor between operators. recorder.py shows an example.
"""

import heapq
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from vitspec import locations
from vitspec.locations import Stack as Stack
from vitspec.results import Location

SUMS = ("add", "sub", "lerp")  # the operators by which a branch may join the stream
MEAN_DROPOUT = "mean_dropout"  # the name of a node that gives the mean of a dropout mask in place of the mask


class Kind(Enum):
    """How the elements of an operator's result depend on those of its arguments."""

    MOVE = "copies elements without changing them"
    POINTWISE = "each output element comes from the same place in each input"
    PRODUCT = "a matrix product or convolution"
    RANDOM = "draws random numbers"
    OTHER = "norms, softmax, reductions and the rest"


@dataclass(frozen=True, slots=True)
class Released:
    """What is still known of a tensor whose numbers were released to save memory."""

    shape: torch.Size
    dtype: torch.dtype


# A repr would spell out the whole graph behind each.
@dataclass(eq=False, slots=True, repr=False)
class Value:
    """One tensor of a trace as it was at one moment, with what it depends on."""

    held: Tensor | Released
    node: "Node | None" = None  # that computed it. The image, a weight and a constant have none
    name: str | None = None  # of the model's own tensor
    varying: bool = False  # depends on the image
    stored: bool = False  # depends on a named tensor
    learned: bool = False  # depends on a trainable one
    random: bool = False  # depends on a random draw
    level: int = 0  # products on the longest path from the image

    @property
    def tensor(self) -> Tensor:
        """Return the value's numbers. Those that were released are computed again at each reading."""
        return self.held if isinstance(self.held, Tensor) else _computed_again(self)

    @property
    def shape(self) -> torch.Size:
        return self.held.shape

    @property
    def ndim(self) -> int:
        return len(self.held.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.held.dtype

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def numel(self) -> int:
        return self.held.shape.numel()

    def is_floating_point(self) -> bool:
        return self.held.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.held.dtype.is_complex

    @property
    def order(self) -> int:
        return self.node.order if self.node else -1

    @property
    def location(self) -> Location | None:
        return self.node.location if self.node else None


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operator of a trace, which can be run again, with the user's lines that ran it."""

    order: int  # its place among the nodes of the trace
    op: Callable[..., Any]  # never writes to its arguments
    name: str
    kind: Kind
    args: tuple[Any, ...]  # with a Value in place of each tensor
    kwargs: dict[str, Any]
    inputs: list[Value]
    stack: Stack
    module: str  # the path of the innermost running module
    detached: bool = False  # an input that should carry a gradient does not
    has_graph: bool = True  # gradients were on
    is_in_place: bool = False  # as the model ran it, it wrote to memory that other tensors may view
    outputs: list[Value] = field(default_factory=list)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def location(self) -> Location | None:
        return locations.running(self.stack, self.module) if self.stack else None

    def run(self, lookup: Callable[[Value], Tensor]) -> list[Tensor]:
        """Run the operator on the tensors that `lookup` gives for its inputs, and return one for each output."""
        kwargs = {key: substitute(item, lookup) for key, item in self.kwargs.items()}
        result = self.op(*substitute(self.args, lookup), **kwargs)
        if isinstance(result, Tensor):
            return [result]
        return [item for item in result if isinstance(item, Tensor)]


@dataclass(frozen=True, eq=False)
class Trace:
    """The graph of one forward pass, from the image and the model's named tensors to its outputs."""

    image: Value
    named: dict[str, Value]
    nodes: list[Node]  # all of them, whether or not they reach an output
    outputs: dict[str, Value]
    unregistered: list[Node]  # first uses of trainable tensors that the model does not hold
    detached: list[str]  # the outputs that carry no gradient
    zeroed: list[Value]  # spare results that are multiplied by 0, to keep their weights in the autograd graph
    downcast_at: Location | None  # the first cast to 16 bits, which the trace itself leaves out
    # In train mode: each operator before which Python or NumPy has drawn. The trace takes such numbers for constants.
    after_draws: list[Node] = field(default_factory=list)
    read_by_python: dict[Value, Stack] = field(default_factory=dict)  # as by `item`, or in the test of an `if`

    def discard(self) -> None:
        """Free the trace's numbers now.

        Nodes and values refer to each other, so their gigabytes would otherwise wait for the garbage collector.
        """
        for node in self.nodes:
            node.outputs.clear()


def substitute(item: Any, lookup: Callable[[Any], Any], kind: type = Value) -> Any:
    """Return an operator's arguments with `lookup` applied to each of type `kind`, in lists and tuples too.

    This runs for every node, where a pytree is too slow.
    """
    if isinstance(item, kind):
        return lookup(item)
    if type(item) in (list, tuple):
        return type(item)([substitute(part, lookup, kind) for part in item])
    return item


def widest(tensor: Tensor) -> Tensor:
    """Return a floating-point tensor in float64, and any other as it is."""
    return tensor.double() if tensor.is_floating_point() else tensor


def last_uses(path: Sequence[Node]) -> dict[Value, Node]:
    """Return, for each value that `path` reads, the last node that reads it."""
    last_use = {}
    for node in path:
        for value in node.inputs:
            last_use[value] = node
    return last_use


def run_path(
    path: Sequence[Node],
    given: Mapping[Value, Tensor],
    targets: Sequence[Value],
    edits: Mapping[Value, Callable[[Tensor], Tensor]] | None = None,
) -> list[Tensor]:
    """Run the nodes of `path` in float64, and return the tensors of `targets`.

    An input that is neither `given` nor computed on the way has its recorded numbers. Each of `edits` is applied to
    its value once that is computed. A tensor is freed after its last use, so a long path takes little memory.
    """
    known, kept = dict(given), set(targets)
    last_use = last_uses(path)

    def lookup(value: Value) -> Tensor:
        return known[value] if value in known else widest(value.tensor)

    for node in path:
        for value, result in zip(node.outputs, node.run(lookup), strict=True):
            if value in given:
                continue
            if edits and value in edits:
                result = edits[value](result)
            known[value] = result
        for value in node.inputs:
            if last_use[value] is node and value not in kept:
                known.pop(value, None)
    return [lookup(value) for value in targets]


def _computed_again(value: Value) -> Tensor:
    """Compute a released value from the nearest ones that still hold their numbers."""
    path = ancestors([value], stop=_HeldValues())
    return run_path(path, {}, [value])[0].to(value.dtype)


class _HeldValues:
    """The set of all values that were not released."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and isinstance(value.held, Tensor)


def ancestors(targets: Iterable[Value], stop: Container[Value] = (), since: int = -1) -> list[Node]:
    """List the nodes that compute `targets`, in order, back to the values in `stop` or the node numbered `since`."""
    found: set[Node] = set()
    pending = list(targets)
    while pending:
        value = pending.pop()
        if value.node and value.node.order > since and value.node not in found and value not in stop:
            found.add(value.node)
            pending += value.node.inputs
    return sorted(found, key=lambda node: node.order)


def between(sources: Iterable[Value], targets: Iterable[Value]) -> list[Node]:
    """List the nodes on any path from `sources` to `targets`, in order."""
    reached = set(sources)
    earliest = min((value.order for value in reached), default=-1)
    path = []
    for node in ancestors(targets, reached, earliest):
        if not reached.isdisjoint(node.inputs):
            path.append(node)
            reached.update(node.outputs)
    return path


def reads(target: Value, sources: Collection[Value]) -> bool:
    """Tell whether `target` comes from one of `sources` with no product between."""
    earliest = min(value.order for value in sources)
    pending, seen = [target], {target}
    while pending:
        value = pending.pop()
        if value in sources:
            return True
        if value.node and value.node.order > earliest and value.node.kind is not Kind.PRODUCT:
            for earlier in value.node.inputs:
                if earlier.varying and earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)
    return False


def feeding(target: Value) -> list[Node]:
    """List the products whose results reach `target` with no other product between, in order."""
    seen: set[Node] = set()
    products = []
    pending = [target]
    while pending:
        node = pending.pop().node
        if node is None or node in seen or not node.output.varying:
            continue
        seen.add(node)
        if node.kind is Kind.PRODUCT:
            products.append(node)
        else:
            pending += node.inputs
    return sorted(products, key=lambda node: node.order)


class Scope:
    """The part of a graph that reaches `targets`, to be walked forwards."""

    def __init__(
        self, targets: Collection[Value], since: int = -1, without: Collection[tuple[Value, Node]] = ()
    ) -> None:
        """Index who uses each value. The uses in `without` do not count, nor does whatever leads to them alone."""
        self.targets = set(targets)
        self.nodes: list[Node] = []
        self.users: dict[Value, list[Node]] = {}
        for node in reversed(ancestors(targets, since=since)):
            if without and not any(map(self._demand, node.outputs)):
                continue
            self.nodes.append(node)
            for value in dict.fromkeys(node.inputs):
                if (value, node) not in without:
                    self.users.setdefault(value, []).insert(0, node)
        self.nodes.reverse()

    def downstream(self, sources: Iterable[Value], passes: Callable[[Node], bool]) -> Iterator[Node]:
        """Yield the nodes that `sources` lead to, in order. The walk goes on only through those that `passes`."""
        queued: set[Node] = set()
        heap: list[tuple[int, Node]] = []
        reached = sources
        while True:
            for value in reached:
                for user in self.users.get(value, ()):
                    if user not in queued:
                        queued.add(user)
                        heapq.heappush(heap, (user.order, user))
            if not heap:
                return
            _, node = heapq.heappop(heap)
            yield node
            reached = node.outputs if passes(node) else ()

    def cuts(self, sources: Collection[Value], passes: Callable[[Node], bool]) -> Iterator[Value]:
        """Yield the values that every path from `sources` goes through, up to the first node that `passes` refuses.

        In `a = x.exp(); b = a.sum(); c = a / b`, the cuts from `x` are `a` and `c`. `b` is none, since `a` goes round
        it. The walk counts the uses that each value still waits for, and is at a cut when only one value is waiting.
        """
        waiting = {value: self._demand(value) for value in sources if self._demand(value)}
        for node in self.downstream(sources, passes):
            if not passes(node):
                return
            for value in waiting.keys() & node.inputs:
                if node in self.users[value]:
                    waiting[value] -= 1
                    if not waiting[value]:
                        del waiting[value]
            for value in node.outputs:
                if self._demand(value):
                    waiting[value] = self._demand(value)
            if len(waiting) == 1:
                yield next(iter(waiting))

    def _demand(self, value: Value) -> int:
        """Count the uses of a value, of which being a target is one."""
        return len(self.users.get(value, ())) + (value in self.targets)


def common_caller(first: Node, last: Node) -> Location | None:
    """Return the line that leads to `last`, in the innermost function that runs both nodes."""
    shared = None
    for (first_code, first_line), (code, line) in zip(first.stack, last.stack, strict=False):
        if first_code is code:
            shared = code, line
        if (first_code, first_line) != (code, line):
            break
    if shared is None:
        return last.location
    return locations.at(*shared, common_module([first, last]))


def parting_line(first: Node, second: Node) -> Location | None:
    """Return the outermost line on the way to `second` that is not on the way to `first`."""
    for first_line, line in zip(first.stack, second.stack, strict=False):
        if line != first_line:
            return second.location if line == second.stack[-1] else locations.at(*line)
    return second.location


def common_module(nodes: Iterable[Node]) -> str:
    """Return the path of the innermost module that runs all of `nodes`."""
    return ".".join(commonprefix([node.module.split(".") for node in nodes]))


def computing(nodes: Iterable[Node]) -> list[Node]:
    """List the nodes that do more than move elements."""
    return [node for node in nodes if node.kind is not Kind.MOVE]


def takes_weights(nodes: Iterable[Node]) -> bool:
    """Tell whether any of the nodes takes a learned tensor that does not depend on the image."""
    for node in nodes:
        for value in node.inputs:
            if value.learned and not value.varying:
                return True
    return False


def varying_input(node: Node) -> Value:
    """Return the first input of an operator that depends on the image."""
    return [value for value in node.inputs if value.varying][0]


def no_product(node: Node) -> bool:
    return node.kind is not Kind.PRODUCT
