"""Take out the tokens that only pad a sequence, where nothing else depends on them.

A model may pad 197 tokens to 256 for its kernel, mask the new keys, and cut the new rows off at the end. Each element
is marked as real or as padding, and the marks are followed through the trace. Every node that they touch then gets a
*twin* that runs on the real elements alone. If the twins end with what the model has, they take its place.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from vitspec.numerics import noise, relative_error, same
from vitspec.recovery.spellings.editing import is_fixed_move, make_node, recorded, settle, take_over, varying_inputs
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value, between, substitute
from vitspec.tracing.replay import carries_numbers, move, replay

Marks = dict[Value, Tensor]  # true at the elements that are no padding; only for values that hold some

# The other operators that take any number of tokens: those that keep their input's shape, and the reductions.
_ROW_BY_ROW = ("softmax", "safe_softmax", "log_softmax", "native_layer_norm", "fused_rms_norm")
_REDUCTIONS = ("sum", "mean", "amax", "max", "var", "std", "var_mean", "logsumexp", "linalg_vector_norm")
_FELT = 1e-7  # a mask of -100 lets in 1e-43, and rounding 1e-15


@dataclass(frozen=True)
class Leak:
    """Padding that is cut off in the end, and changes the result all the same."""

    location: Location | None
    tokens: int  # of padding
    error: float  # how far other numbers in them move an output


@dataclass(frozen=True, eq=False)
class _Kept:
    """The places along each axis of a padded tensor that hold something real."""

    shape: tuple[int, ...]
    places: tuple[Tensor, ...]

    @classmethod
    def of(cls, real: Tensor) -> "_Kept":
        """Find the places from a tensor's marks: [[1, 1, 0], [1, 1, 0]] keeps the rows 0, 1 and the columns 0, 1."""
        places = []
        for axis, length in enumerate(real.shape):
            has_real = real.movedim(axis, 0).reshape(length, -1).any(1)
            places.append(has_real.nonzero()[:, 0])
        return cls(tuple(real.shape), tuple(places))

    @property
    def count(self) -> int:
        """Count the elements that are left once the padding is cut off."""
        return math.prod(len(places) for places in self.places)

    def narrow(self, tensor: Tensor) -> Tensor:
        """Cut the padding out of a tensor of this shape, or of one that is broadcast to it."""
        for axis in range(-tensor.ndim, 0):
            if len(self.places[axis]) < self.shape[axis] == tensor.shape[axis]:
                tensor = tensor.index_select(axis, self.places[axis])
        return tensor

    def widen(self, tensor: Tensor) -> Tensor:
        """Put zeros where `narrow` has cut the padding out."""
        for axis, (places, length) in enumerate(zip(self.places, self.shape, strict=True)):
            if len(places) < length:
                blank = tensor.new_zeros((*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]))
                tensor = blank.index_copy(axis, places, tensor)
        return tensor


@dataclass(frozen=True, eq=False)
class _NarrowedMove:
    """The operator of a move's twin. A move has sizes among its arguments, so it gets its padding back to run."""

    node: Node
    inputs: dict[Value, _Kept | None]
    outputs: list[_Kept | None]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        wide = {}
        for (value, kept), tensor in zip(self.inputs.items(), tensors, strict=True):
            wide[value] = kept.widen(tensor) if kept else tensor
        results = []
        for kept, result in zip(self.outputs, self.node.run(wide.__getitem__), strict=True):
            results.append(kept.narrow(result) if kept else result)
        return results


def remove_padding(trace: Trace, scope: Scope) -> list[Leak]:
    """Take the padding tokens out of a trace, or return where they change the result.

    All of the padding goes, or none: it stays if it is no run of whole tokens, if it reaches an output, or if it leaks.
    """
    pads: dict[Node, Tensor] = {}  # the nodes that pad, each with the marks of its result
    for node in scope.nodes:
        real = _padding_marks(node)
        if real is not None:
            pads[node] = real
    if not pads:
        return []
    marks = _spread(pads, scope)
    if not marks or not scope.targets.isdisjoint(marks):
        return []
    kept = {value: _Kept.of(real) for value, real in marks.items()}
    if any(kept[value].count != real.sum() for value, real in marks.items()):
        return []

    touched = [node for node in scope.nodes if _touches(node, marks)]
    twins: dict[Value, Value] = {}
    made = []
    for node in touched:
        made += _narrowed(node, kept, twins)
    ends = [value for value in twins if value not in kept]
    if not all(_agree(twins[value].tensor, recorded(value)) for value in ends):
        return _leaks(pads, touched, kept, twins, scope)
    for value in ends:
        take_over(value, twins[value])
    settle(trace, made)
    return []


def _touches(node: Node, marks: Marks) -> bool:
    return any(value in marks for value in (*node.inputs, *node.outputs))


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """Tell whether two tensors are the same, though they may hold infinities, indices or conditions."""
    return torch.equal(actual, expected) or same(actual.double(), expected.double())


def _padding_marks(node: Node) -> Tensor | None:
    """Return the marks of a move that makes a tensor longer along one axis with a constant, and None for any other."""
    if not (node.output.varying and is_fixed_move(node) and node.output.numel()):
        return None
    if node.name != "constant_pad_nd" and not any(map(_is_filler, node.inputs)):
        return None
    real = _moved(node, {})[0]
    kept = _Kept.of(real)
    longer_axes = sum(len(places) < length for places, length in zip(kept.places, kept.shape, strict=True))
    if longer_axes != 1 or kept.count != real.sum():
        return None
    return real


def _is_filler(value: Value) -> bool:
    """Tell whether a value is a constant that may pad. A stored one must be uniform, or it is a frozen token."""
    if value.varying or value.learned or value.random or not carries_numbers(value) or not value.numel():
        return False
    return not value.stored or bool((value.tensor == value.tensor.flatten()[0]).all())


def _moved(node: Node, marks: Marks) -> list[Tensor]:
    """Return the marks of a move's results. An input that has none is all real, unless it is a filler."""
    labels = {}
    for value in filter(carries_numbers, node.inputs):
        real = marks[value] if value in marks else torch.full(value.shape, not _is_filler(value))
        labels[value] = real.double()
    return [moved > 0 for moved in move(node, labels)]


def _spread(pads: dict[Node, Tensor], scope: Scope) -> Marks | None:
    """Follow the padding through the trace, and return the marks of each value that holds some.

    Returns None unless it comes to an attention as whole tokens, and goes through known operators only.
    """
    marks: Marks = {}
    runs = {_run(real) for real in pads.values()}
    is_attended = False
    for node in scope.nodes:
        if node not in pads and not any(value in marks for value in node.inputs):
            continue
        results = _carried(node, marks)
        if results is None:
            return None
        for value, real in zip(node.outputs, results, strict=True):
            if not real.all():
                marks[value] = real
        if not is_attended and _is_scores(node, marks):
            if not _has_a_run(node, marks, runs):
                return None
            is_attended = True
    return marks if is_attended else None


def _run(real: Tensor) -> tuple[int, int]:
    """Return by how much a tensor's one padded axis has grown, and to what length."""
    kept = _Kept.of(real)
    return max((length - len(places), length) for places, length in zip(kept.places, kept.shape, strict=True))


def _has_a_run(scores: Node, marks: Marks, runs: set[tuple[int, int]]) -> bool:
    """Tell whether the queries or the keys of an attention are padded just as one of the `runs` has padded an axis.

    A padded grid is not: it has more padding than one axis gained, or fewer tokens in a window than that axis has.
    """
    for side in (0, 1):
        real = _rows(scores, side, marks).any(2)  # [slabs, tokens]
        if real.all():
            continue
        padding, tokens = int((~real[0]).sum()), real.shape[1]
        if any(padding == gained and tokens >= length for gained, length in runs):
            return True
    return False


def _is_scores(node: Node, marks: Marks) -> bool:
    """Tell whether a node is a product of two activations that sums over no padding."""
    if node.kind is not Kind.PRODUCT or products.is_linear(node):
        return False
    return all(bool(_rows(node, side, marks).any(1).all()) for side in (0, 1))


def _marks_of(value: Value, marks: Marks) -> Tensor:
    return marks[value] if value in marks else torch.ones(value.shape, dtype=torch.bool)


def _rows(node: Node, side: int, marks: Marks) -> Tensor:
    """Return the marks of one operand of a product, as [slabs, rows, the summed axis]."""
    return products.rows(node, side, _marks_of(products.operands(node)[side], marks))


def _carried(node: Node, marks: Marks) -> list[Tensor] | None:
    """Return the marks of each result of a node, or None if it cannot run without the padding."""
    if node.kind is Kind.MOVE:
        return _moved(node, marks) if is_fixed_move(node) else None
    if node.kind is Kind.POINTWISE:
        return _through_pointwise(node, marks)
    if node.name in ("mm", "bmm"):
        return _through_product(node, marks)
    if len(node.inputs) > 1:
        return None
    real = marks[node.inputs[0]]
    if not real.any():
        return None
    if node.name in _ROW_BY_ROW:
        if "norm" in node.name and (len(node.args[1]) > 1 or _pads_last_axis(real)):
            return None
        # A norm also returns the statistics of each row.
        return [real if value.shape == real.shape else real.any(-1, keepdim=True) for value in node.outputs]
    if node.name in _REDUCTIONS:  # a result is real if the real elements can change it
        numbers = real * (1 + noise(real.shape).abs())
        blank, filled = node.run(lambda _: torch.zeros_like(numbers)), node.run(lambda _: numbers)
        return [blank[0] != filled[0] for _ in node.outputs]
    if node.name == "view_as_complex" and not _pads_last_axis(real):
        return [real.any(-1)]
    if node.name == "view_as_real":
        return [real[..., None].expand(node.output.shape)]
    return None


def _pads_last_axis(real: Tensor) -> bool:
    return not real.flatten(0, -2).any(0).all()


def _through_pointwise(node: Node, marks: Marks) -> list[Tensor] | None:
    """Return the marks of an element-wise step, whose result is real where all its operands are."""
    real = torch.stack([marks[value].expand(node.output.shape) for value in node.inputs if value in marks]).all(0)
    if not real.any():
        return None
    kept = _Kept.of(real)
    for value in varying_inputs(node):
        # An activation that is real where it meets padding is overwritten, or lengthened by a sum.
        own = _marks_of(value, marks)
        if kept.narrow(own).numel() != own.sum():
            return None
    return [real for _ in node.outputs]


def _through_product(node: Node, marks: Marks) -> list[Tensor] | None:
    """Return the marks of a matrix product, whose result is real where the rows of both its sides are.

    A sum over padding must lose nothing real of an activation or a weight, and no whole slab may be padding.
    """
    left, right = _rows(node, 0, marks), _rows(node, 1, marks)
    summed = left.any(1).any(0), right.any(1).any(0)  # the real places along the summed axis
    on_both_sides = summed[0] & summed[1]
    for operand, real in zip(products.operands(node), summed, strict=True):
        if (operand.varying or operand.learned) and not torch.equal(real, on_both_sides):
            return None
    left_rows, right_rows = left.any(2), right.any(2)
    if not (left_rows.any(1).all() and right_rows.any(1).all()):
        return None
    return [(left_rows[:, :, None] & right_rows[:, None]).reshape(node.output.shape)]


def _narrowed(node: Node, kept: dict[Value, _Kept], twins: dict[Value, Value]) -> list[Node]:
    """Make a node's twin, and enter its results in `twins`. Returns the nodes that cut its constants, and the twin."""
    made: list[Node] = []

    def narrow(value: Value) -> Value:
        if value in kept:
            return twins[value]
        if value.varying or node.kind is Kind.MOVE:
            return value
        needed = _needed_of(node, value, kept)
        if needed.narrow(value.tensor).shape == value.shape:
            return value
        made.append(make_node(node, needed.narrow, "index", Kind.MOVE, value))
        return made[-1].output

    if node.kind is Kind.MOVE:
        inputs = {value: kept.get(value) for value in node.inputs}
        op = _NarrowedMove(replace(node), inputs, [kept.get(value) for value in node.outputs])
        # Labels go through `constant_pad_nd` and `to_copy` by their arguments, which the twin lacks. So it is renamed.
        twin = make_node(node, op, "index", Kind.MOVE, *map(narrow, inputs))
    else:
        args = substitute(node.args, narrow)
        kwargs = {key: substitute(item, narrow) for key, item in node.kwargs.items()}
        twin = make_node(node, node.op, node.name, node.kind, *args, **kwargs)
    twin.detached = node.detached
    twins.update(zip(node.outputs, twin.outputs, strict=True))
    return [*made, twin]


def _needed_of(node: Node, constant: Value, kept: dict[Value, _Kept]) -> _Kept:
    """Return the places that a twin needs of a constant operand, such as a mask, a table or the weights of a mean."""
    if node.kind is Kind.POINTWISE:
        return kept[node.output]
    side = products.operands(node).index(constant)
    other = kept[products.operands(node)[1 - side]]
    places = [torch.arange(length) for length in constant.shape]
    places[-1 - side] = other.places[side - 2]  # the summed axis of each
    return _Kept(tuple(constant.shape), tuple(places))


def _leaks(
    pads: dict[Node, Tensor], touched: Sequence[Node], kept: dict[Value, _Kept], twins: dict[Value, Value], scope: Scope
) -> list[Leak]:
    """Return a leak, at the first node that differs from its twin, if other numbers in the padding change an output."""
    count = max(_run(real)[0] for real in pads.values())
    if _is_a_design(pads, count, touched, kept):
        return []
    outputs = [value for value in scope.targets if value.varying and carries_numbers(value)]
    edits = {node.output: partial(_with_other_padding, real) for node, real in pads.items()}
    start = {}
    for node in pads:
        for value in varying_inputs(node):
            if not between(edits, [value]):  # or it would hide an earlier edit
                start[value] = recorded(value)
    changed = replay(outputs, start, edits)
    error = max(relative_error(new, recorded(value)) for new, value in zip(changed, outputs, strict=True))
    if not _FELT < error < math.inf:
        return []

    def differs(node: Node) -> bool:
        expected = recorded(node.output)
        if node.output in kept:
            expected = kept[node.output].narrow(expected)
        return not _agree(twins[node.output].tensor, expected)

    culprit = next(filter(differs, touched))
    return [Leak(culprit.location, count, error)]


def _is_a_design(pads: dict[Node, Tensor], count: int, touched: Sequence[Node], kept: dict[Value, _Kept]) -> bool:
    """Tell whether the `count` constants that were added are meant to take part, and so are no padding tokens."""
    scores = next(node for node in touched if node.kind is Kind.PRODUCT and not products.is_linear(node))
    if scores.output not in kept:  # the features of a head are padded, and not the tokens
        return True
    is_key_alone = not all(value in kept for value in products.operands(scores))
    is_in_front = not any(real.flatten()[0] for real in pads.values())
    if count == 1 and (is_key_alone or is_in_front):  # a zero key, or a class token of zeros
        return True
    return any(_adds_learned_rows(node, kept) for node in touched if node.order < scores.order)


def _with_other_padding(real: Tensor, padded: Tensor) -> Tensor:
    return padded.where(real, noise(real.shape))


def _adds_learned_rows(node: Node, kept: dict[Value, _Kept]) -> bool:
    """Tell whether a table gives the padding learned values of its own, which makes it registers."""
    if node.kind is not Kind.POINTWISE or node.output not in kept:
        return False
    tables = [value.tensor for value in node.inputs if value.learned and not value.varying]
    return any(kept[node.output].narrow(table).shape != table.shape for table in tables)
