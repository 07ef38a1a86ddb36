"""Take out the tokens that only pad a sequence, where nothing else depends on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vitspec.recovery.spellings.editing import is_fixed_move, make_node, recorded, settle, take_over, varying_inputs
from vitspec.recovery.views import noise, relative_error, same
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
    seen: str


@dataclass(frozen=True, eq=False)
class _Kept:
    """The places along each axis that are no padding."""

    shape: tuple[int, ...]
    places: tuple[Tensor, ...]

    @classmethod
    def of(cls, real: Tensor) -> "_Kept":
        axes = range(real.ndim)
        along = (real.movedim(axis, 0).reshape(real.shape[axis], -1).any(1).nonzero()[:, 0] for axis in axes)
        return cls(tuple(real.shape), tuple(along))

    @property
    def count(self) -> int:
        return torch.Size(len(places) for places in self.places).numel()

    def narrow(self, tensor: Tensor) -> Tensor:
        """`tensor` may be one that is broadcast to this shape."""
        for axis in range(-tensor.ndim, 0):
            if len(self.places[axis]) < self.shape[axis] == tensor.shape[axis]:
                tensor = tensor.index_select(axis, self.places[axis])
        return tensor

    def widen(self, tensor: Tensor) -> Tensor:
        for axis, (places, length) in enumerate(zip(self.places, self.shape, strict=True)):
            if len(places) < length:
                blank = tensor.new_zeros((*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]))
                tensor = blank.index_copy(axis, places, tensor)
        return tensor


@dataclass(frozen=True, eq=False)
class _NarrowedMove:
    """A move has sizes among its arguments, so it gets its padding back for as long as it runs."""

    node: Node
    inputs: dict[Value, _Kept | None]
    outputs: list[_Kept | None]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        given = zip(self.inputs.items(), tensors, strict=True)
        wide = {value: kept.widen(tensor) if kept else tensor for (value, kept), tensor in given}
        results = zip(self.outputs, self.node.run(wide.__getitem__), strict=True)
        return [kept.narrow(result) if kept else result for kept, result in results]


def remove_padding(trace: Trace, scope: Scope) -> list[Leak]:
    """All of the padding goes, or none: it stays if it is no run of whole tokens, or if it leaks."""
    pads = {node: real for node in scope.nodes if (real := _pads(node)) is not None}
    marks = _spread(pads, scope) if pads else None
    if not marks or not scope.targets.isdisjoint(marks):
        return []
    touched = [node for node in scope.nodes if any(value in marks for value in (*node.inputs, *node.outputs))]
    kept = {value: _Kept.of(real) for value, real in marks.items()}
    if any(one.count != marks[value].sum() for value, one in kept.items()):
        return []
    twins: dict[Value, Value] = {}
    made = [twin for node in touched for twin in _narrowed(node, kept, twins)]
    ends = [value for value in twins if value not in kept]
    if not all(_agree(twins[value].tensor, recorded(value)) for value in ends):
        return _leaks(pads, touched, kept, twins, scope)
    for value in ends:
        take_over(value, twins[value])
    settle(trace, made)
    return []


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return torch.equal(actual, expected) or same(actual.double(), expected.double())


def _pads(node: Node) -> Tensor | None:
    """The marks of a move that makes a tensor longer along one axis, with a constant."""
    if not (node.output.varying and is_fixed_move(node) and node.output.numel()):
        return None
    if node.name != "constant_pad_nd" and not any(map(_is_filler, node.inputs)):
        return None
    real = _moved(node, {})[0]
    kept = _Kept.of(real)
    longer = sum(len(places) < length for places, length in zip(kept.places, kept.shape, strict=True))
    return real if longer == 1 and kept.count == real.sum() else None


def _is_filler(value: Value) -> bool:
    if value.varying or value.learned or value.random or not carries_numbers(value) or not value.numel():
        return False
    return not value.stored or bool((value.tensor == value.tensor.flatten()[0]).all())  # or it is a frozen token


def _moved(node: Node, marks: Marks) -> list[Tensor]:
    tensors = filter(carries_numbers, node.inputs)
    labels = {one: marks.get(one, torch.full(one.shape, not _is_filler(one))).double() for one in tensors}
    return [one > 0 for one in move(node, labels)]


def _spread(pads: dict[Node, Tensor], scope: Scope) -> Marks | None:
    """Follow the padding. None unless it comes to an attention as whole tokens, and through known operators only."""
    marks: Marks = {}
    runs = {_run(real) for real in pads.values()}
    is_attended = False
    for node in scope.nodes:
        if node not in pads and not any(value in marks for value in node.inputs):
            continue
        results = _carried(node, marks)
        if results is None:
            return None
        marks |= {value: real for value, real in zip(node.outputs, results, strict=True) if not real.all()}
        if _is_scores(node, marks):
            keys = [_rows(node, side, marks).any(2) for side in (0, 1)]
            # A padded grid has more padding than one axis gained, or fewer tokens in a window than that axis has.
            gained = ((int((~real[0]).sum()), real.shape[1]) for real in keys if not real.all())
            is_attended |= any(count == ours and total >= length for count, total in gained for ours, length in runs)
            if not is_attended:
                return None
    return marks if is_attended else None


def _run(real: Tensor) -> tuple[int, int]:
    """How much one axis was padded, and to what length."""
    kept = _Kept.of(real)
    return max((length - len(places), length) for places, length in zip(kept.places, kept.shape, strict=True))


def _is_scores(node: Node, marks: Marks) -> bool:
    """Whether it is a product of two activations that sums over no padding."""
    if node.kind is not Kind.PRODUCT or products.is_linear(node):
        return False
    return all(bool(_rows(node, side, marks).any(1).all()) for side in (0, 1))


def _rows(node: Node, side: int, marks: Marks) -> Tensor:
    value = products.operands(node)[side]
    return products.rows(node, side, marks.get(value, torch.ones(value.shape, dtype=torch.bool)))


def _carried(node: Node, marks: Marks) -> list[Tensor] | None:
    shapes = [value.shape for value in node.outputs]
    if node.kind is Kind.MOVE:
        return _moved(node, marks) if is_fixed_move(node) else None
    reals = [marks[value] for value in node.inputs if value in marks]
    if node.kind is Kind.POINTWISE:
        real = torch.stack([one.expand(shapes[0]) for one in reals]).all(0)
        # An activation that is real where it meets padding is overwritten, or lengthened by a sum.
        spans = (marks.get(one, real.new_ones(one.shape)) for one in varying_inputs(node))
        is_aligned = all(_Kept.of(real).narrow(one).numel() == one.sum() for one in spans)
        return [real] * len(shapes) if is_aligned and real.any() else None
    if node.name in ("mm", "bmm"):
        left, right = (_rows(node, side, marks) for side in (0, 1))
        summed = [one.any(1).any(0) for one in (left, right)]
        sides = zip(products.operands(node), summed, strict=True)
        if any((one.varying or one.learned) and not torch.equal(ours, summed[0] & summed[1]) for one, ours in sides):
            return None
        if not all(one.any(2).any(1).all() for one in (left, right)):
            return None
        return [(left.any(2)[:, :, None] & right.any(2)[:, None]).reshape(shapes[0])]
    if len(node.inputs) > 1 or not reals[0].any():
        return None
    if node.name in _ROW_BY_ROW:
        if "norm" in node.name and (len(node.args[1]) > 1 or not reals[0].flatten(0, -2).any(0).all()):
            return None
        return [reals[0] if shape == reals[0].shape else reals[0].any(-1, keepdim=True) for shape in shapes]
    if node.name in _REDUCTIONS:
        blank, filled = (node.run(lambda _: one * (1 + noise(one.shape).abs())) for one in (reals[0] & False, reals[0]))  # noqa: B023
        return [blank[0] != filled[0]] * len(shapes)
    if node.name == "view_as_complex":
        return [reals[0].any(-1)] if reals[0].flatten(0, -2).any(0).all() else None
    return [reals[0][..., None].expand(shapes[0])] if node.name == "view_as_real" else None


def _narrowed(node: Node, kept: dict[Value, _Kept], twins: dict[Value, Value]) -> list[Node]:
    """The same step on tensors without their padding, after any constants that are cut to fit. Adds to `twins`."""
    made: list[Node] = []

    def narrow(value: Value) -> Value:
        if value in kept:
            return twins[value]
        fit = None if value.varying or node.kind is Kind.MOVE else _fit(node, value, kept)
        if fit is None or fit.narrow(value.tensor).shape == value.shape:
            return value
        made.append(make_node(node, fit.narrow, "index", Kind.MOVE, value))
        return made[-1].output

    op: Callable[..., Any] = node.op
    args: Sequence[Any] = substitute(node.args, narrow)
    kwargs = {key: substitute(item, narrow) for key, item in node.kwargs.items()}
    if node.kind is Kind.MOVE:
        inputs = {value: kept.get(value) for value in node.inputs}
        op = _NarrowedMove(replace(node), inputs, [kept.get(value) for value in node.outputs])
        args, kwargs = [narrow(value) for value in inputs], {}
    # Labels go through `constant_pad_nd` and `to_copy` by their arguments, which a narrowed move does not have.
    twin = make_node(node, op, "index" if node.kind is Kind.MOVE else node.name, node.kind, *args, **kwargs)
    twin.detached = node.detached
    twins |= zip(node.outputs, twin.outputs, strict=True)
    return [*made, twin]


def _fit(node: Node, constant: Value, kept: dict[Value, _Kept]) -> _Kept | None:
    """What is needed of a constant operand, such as a mask, a table or the weights of a mean."""
    if node.kind is Kind.POINTWISE:
        return kept[node.output]
    side = products.operands(node).index(constant)
    other, shape = kept[products.operands(node)[1 - side]], constant.shape
    places = [torch.arange(length) for length in shape]
    places[-1 - side] = other.places[side - 2]
    return _Kept(tuple(shape), tuple(places))


def _leaks(
    pads: dict[Node, Tensor], touched: Sequence[Node], kept: dict[Value, _Kept], twins: dict[Value, Value], scope: Scope
) -> list[Leak]:
    """Other numbers in the padding must change an output. Some designs add a constant token for just that, and pass."""
    count = max(_run(real)[0] for real in pads.values())
    scores = next(node for node in touched if node.kind is Kind.PRODUCT and not products.is_linear(node))
    if scores.output not in kept:  # the features of a head are padded, and not the tokens
        return []
    is_key_alone = not all(value in kept for value in products.operands(scores))
    is_in_front = not any(real.flatten()[0] for real in pads.values())
    if count == 1 and (is_key_alone or is_in_front):  # a zero key, or a class token of zeros
        return []
    if any(_adds_learned_rows(node, kept) for node in touched if node.order < scores.order):
        return []
    outputs = [value for value in scope.targets if value.varying and carries_numbers(value)]
    edits = {node.output: partial(_with_other_padding, real) for node, real in pads.items()}
    start = {value: recorded(value) for node in pads for value in varying_inputs(node) if not between(edits, [value])}
    changed = replay(outputs, start, edits)
    error = max(relative_error(new, recorded(value)) for new, value in zip(changed, outputs, strict=True))
    if not _FELT < error < math.inf:
        return []

    def differs(node: Node) -> bool:
        wide = recorded(node.output)
        return not _agree(twins[node.output].tensor, kept[node.output].narrow(wide) if node.output in kept else wide)

    culprit = next(node for node in touched if differs(node))
    tokens = "The padding token changes" if count == 1 else f"The {count} padding tokens change"
    return [Leak(culprit.location, f"{tokens} the result: other numbers there move an output by {error:.1e}.")]


def _with_other_padding(real: Tensor, padded: Tensor) -> Tensor:
    return padded.where(real, noise(real.shape))


def _adds_learned_rows(node: Node, kept: dict[Value, _Kept]) -> bool:
    """Whether a table gives the padding learned values of its own, which makes it registers."""
    if node.kind is not Kind.POINTWISE or node.output not in kept:
        return False
    tables = (value.tensor for value in node.inputs if value.learned and not value.varying)
    return any(kept[node.output].narrow(table).shape != table.shape for table in tables)
