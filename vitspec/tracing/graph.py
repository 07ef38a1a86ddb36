"""A recorded forward pass, as a graph in which every value is written once."""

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
    MOVE = "copies elements without changing them"
    POINTWISE = "each output element comes from the same place in each input"
    PRODUCT = "a matrix product or convolution"
    RANDOM = "draws random numbers"
    OTHER = "norms, softmax, reductions and the rest"


@dataclass(frozen=True, slots=True)
class Released:
    """What is still known of a tensor whose numbers were let go."""

    shape: torch.Size
    dtype: torch.dtype


# A repr would spell out the whole graph behind each.
@dataclass(eq=False, slots=True, repr=False)
class Value:
    held: Tensor | Released
    node: "Node | None" = None
    name: str | None = None  # of the model's own tensor
    varying: bool = False  # depends on the image
    stored: bool = False  # depends on a named tensor
    learned: bool = False  # depends on a trainable one
    random: bool = False
    level: int = 0  # products on the longest path from the image

    @property
    def tensor(self) -> Tensor:
        """Its numbers. Those that were let go are computed again at each reading."""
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
    order: int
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
    outputs: list[Value] = field(default_factory=list)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def location(self) -> Location | None:
        return locations.running(self.stack, self.module) if self.stack else None

    def run(self, lookup: Callable[[Value], Tensor]) -> list[Tensor]:
        result = self.op(*substitute(self.args, lookup), **{k: substitute(v, lookup) for k, v in self.kwargs.items()})
        return [result] if isinstance(result, Tensor) else [one for one in result if isinstance(one, Tensor)]


@dataclass(frozen=True, eq=False)
class Trace:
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

    def discard(self) -> None:
        """Nodes and values refer to each other, so their gigabytes would otherwise wait for the garbage collector."""
        for node in self.nodes:
            node.outputs.clear()


def substitute(item: Any, lookup: Callable[[Any], Any], kind: type = Value) -> Any:
    """An operator's arguments, with each of that kind looked up. It runs for every node, where a pytree is too slow."""
    if isinstance(item, kind):
        return lookup(item)
    return type(item)(substitute(one, lookup, kind) for one in item) if type(item) in (list, tuple) else item


def widest(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def run_path(
    path: Sequence[Node],
    given: Mapping[Value, Tensor],
    targets: Sequence[Value],
    edits: Mapping[Value, Callable[[Tensor], Tensor]] | None = None,
) -> list[Tensor]:
    """Run `path` in float64, on the `given` tensors and else on the recorded ones. Only `targets` outlast their use."""
    known, kept = dict(given), set(targets)
    last_use = {value: node for node in path for value in node.inputs}

    def lookup(value: Value) -> Tensor:
        return known[value] if value in known else widest(value.tensor)

    for node in path:
        for value, result in zip(node.outputs, node.run(lookup), strict=True):
            if value not in given:
                known[value] = edits[value](result) if edits and value in edits else result
        for value in node.inputs:
            if last_use[value] is node and value not in kept:
                known.pop(value, None)
    return [lookup(value) for value in targets]


def _computed_again(value: Value) -> Tensor:
    """From the nearest values that still hold their numbers."""
    return run_path(ancestors([value], _Holding()), {}, [value])[0].to(value.dtype)


class _Holding:
    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and isinstance(value.held, Tensor)


def ancestors(targets: Iterable[Value], stop: Container[Value] = (), since: int = -1) -> list[Node]:
    """The nodes that compute `targets`, in order, going back no further than `stop` or the node numbered `since`."""
    found: set[Node] = set()
    pending = list(targets)
    while pending:
        value = pending.pop()
        if value.node and value.node.order > since and value.node not in found and value not in stop:
            found.add(value.node)
            pending += value.node.inputs
    return sorted(found, key=lambda node: node.order)


def between(sources: Iterable[Value], targets: Iterable[Value]) -> list[Node]:
    """The nodes on some path from `sources` to `targets`, in order."""
    reached = set(sources)
    path = []
    for node in ancestors(targets, reached, min((value.order for value in reached), default=-1)):
        if not reached.isdisjoint(node.inputs):
            path.append(node)
            reached.update(node.outputs)
    return path


def reads(target: Value, sources: Collection[Value]) -> bool:
    """Whether `target` comes from one of `sources` with no product between."""
    earliest = min(value.order for value in sources)
    pending, seen = [target], {target}
    while pending:
        value = pending.pop()
        if value in sources:
            return True
        if value.node and value.node.order > earliest and value.node.kind is not Kind.PRODUCT:
            fresh = [one for one in value.node.inputs if one.varying and one not in seen]
            seen.update(fresh)
            pending += fresh
    return False


def feeding(target: Value) -> list[Node]:
    """The products, in order, whose results reach `target` with no other product between."""
    found: set[Node] = set()
    pending = [target]
    while pending:
        node = pending.pop().node
        if node and node not in found and node.output.varying:
            found.add(node)
            pending += node.inputs if no_product(node) else ()
    return sorted((node for node in found if not no_product(node)), key=lambda node: node.order)


class Scope:
    """The part of a graph that reaches `targets`, to be walked forwards."""

    def __init__(
        self, targets: Collection[Value], since: int = -1, without: Collection[tuple[Value, Node]] = ()
    ) -> None:
        """`without` are the uses of values that do not count, with whatever leads to them alone."""
        self.targets = set(targets)
        self.nodes: list[Node] = []
        self.users: dict[Value, list[Node]] = {}
        for node in reversed(ancestors(targets, since=since)):
            if not without or any(map(self._demand, node.outputs)):
                self.nodes.append(node)
                for value in (value for value in dict.fromkeys(node.inputs) if (value, node) not in without):
                    self.users.setdefault(value, []).insert(0, node)
        self.nodes.reverse()

    def downstream(self, sources: Iterable[Value], passes: Callable[[Node], bool]) -> Iterator[Node]:
        """The nodes that `sources` lead to, in order. The walk goes on only through those that `passes` accepts."""
        queued = {node for value in sources for node in self.users.get(value, ())}
        heap = sorted((node.order, node) for node in queued)
        while heap:
            node = heapq.heappop(heap)[1]
            yield node
            for value in node.outputs if passes(node) else ():
                for user in self.users.get(value, ()):
                    if user not in queued:
                        queued.add(user)
                        heapq.heappush(heap, (user.order, user))

    def cuts(self, sources: Collection[Value], passes: Callable[[Node], bool]) -> Iterator[Value]:
        """The values that every path from `sources` goes through, up to the first node that `passes` refuses."""
        waiting = {value: self._demand(value) for value in sources if self._demand(value)}
        for node in self.downstream(sources, passes):
            if not passes(node):
                return
            for value in [value for value in waiting.keys() & node.inputs if node in self.users[value]]:
                waiting[value] -= 1
                if not waiting[value]:
                    del waiting[value]
            waiting.update({value: self._demand(value) for value in node.outputs if self._demand(value)})
            if len(waiting) == 1:
                yield next(iter(waiting))

    def _demand(self, value: Value) -> int:
        return len(self.users.get(value, ())) + (value in self.targets)


def common_caller(first: Node, last: Node) -> Location | None:
    """The line that leads to `last`, in the innermost function that runs both nodes."""
    shared = None
    for ours, theirs in zip(first.stack, last.stack, strict=False):
        shared = theirs if ours[0] is theirs[0] else shared
        if ours != theirs:
            break
    return locations.at(*shared, common_module([first, last])) if shared else last.location


def parting_line(first: Node, second: Node) -> Location | None:
    """The outermost line on the way to `second` that is not on the way to `first`."""
    own = (theirs for ours, theirs in zip(first.stack, second.stack, strict=False) if ours != theirs)
    line = next(own, None)
    return locations.at(*line) if line and line != second.stack[-1] else second.location


def common_module(nodes: Iterable[Node]) -> str:
    """The path of the innermost module that runs all of `nodes`."""
    return ".".join(commonprefix([node.module.split(".") for node in nodes]))


def computing(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.kind is not Kind.MOVE]


def takes_weights(nodes: Iterable[Node]) -> bool:
    """Whether one of them takes a learned tensor that does not depend on the image."""
    return any(value.learned and not value.varying for node in nodes for value in node.inputs)


def no_product(node: Node) -> bool:
    return node.kind is not Kind.PRODUCT
