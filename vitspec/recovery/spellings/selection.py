"""Move a random choice of patches behind their projection.

A masked autoencoder may project only the patches that it keeps:

    x = self.norm(self.proj(patches.gather(1, index))) + self.table.gather(1, index)

Each step there takes one patch at a time, so it is `self.norm(self.proj(patches)).gather(1, index)`. In that spelling
every pixel is read, and the choice is still made by the model's own indices, whatever is drawn.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import same
from vitspec.recovery.provenance import element_numbers
from vitspec.recovery.spellings.editing import Gather, make_node, recorded, settle, take_over, varying_inputs
from vitspec.recovery.views import TensorView, labels_of
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value, ancestors, between, substitute
from vitspec.tracing.replay import carries_numbers, move


@dataclass(frozen=True, eq=False)
class _AllPatches:
    """What a value of the kept patches would be for all of them, with the patches along `axis`."""

    value: Value
    axis: int


def project_before_selecting(trace: Trace, scope: Scope) -> None:
    """Rewrite the trace, if its first layer reads whole patches that were drawn at random."""
    layers = [node for node in scope.nodes if node.kind is Kind.PRODUCT and node.output.level == 1]
    if len(layers) != 1 or not products.is_linear(layers[0]) or not products.is_plain(layers[0]):
        return
    choice = _choice(layers[0], scope)
    if not choice:
        return
    (patches,), picked = varying_inputs(choice[0]), choice[-1].output
    found = _all_patches(patches, picked, layers[0])
    if found is None:
        return
    index, axis, numbers = found
    made = _kept_numbers(choice, patches, numbers, axis)
    kept = made[-1].output
    made.append(make_node(choice[0], Gather(index), "take", Kind.MOVE, patches))
    whole = {picked: _AllPatches(made[-1].output, axis)}

    end, count = None, len(made)
    for cut in scope.cuts([picked], lambda node: node.output.level <= 1):
        for node in ancestors([cut], stop=whole, since=picked.order):
            if node.output.varying:
                made += _for_all_patches(node, whole, kept.tensor)
        if cut not in whole:
            break
        if cut.level == 1:
            end, count = cut, len(made)
    if end is None:
        return
    first = next(node for node in choice if node.output.random)
    last = make_node(first, torch.index_select, "index_select", Kind.MOVE, whole[end].value, whole[end].axis, kept)
    last.order = end.order
    take_over(end, last.output)
    settle(trace, [*made[:count], last])


def _choice(layer: Node, scope: Scope) -> list[Node]:
    """List the moves that choose pixels by a random index, with those that follow at once."""
    drawn = [node for node in ancestors([products.activation(layer)]) if node.output.varying and node.output.random]
    if not drawn or drawn[0].kind is not Kind.MOVE or len(varying_inputs(drawn[0])) != 1:
        return []
    ends = [drawn[0].output, *scope.cuts([drawn[0].output], _only_moves_pixels)]
    return between(varying_inputs(drawn[0]), ends[-1:]) if _only_moves_pixels(drawn[0]) else []


def _only_moves_pixels(node: Node) -> bool:
    """Tell whether a node is a move of numbers that depend on the image, to places that do not."""
    is_plain = all(value.varying == carries_numbers(value) for value in node.inputs)
    return node.kind is Kind.MOVE and is_plain and len(node.outputs) == 1 and node.name != "constant_pad_nd"


def _all_patches(patches: Value, picked: Value, layer: Node) -> tuple[Tensor, int, Tensor] | None:
    """Find the patches that were chosen from. Each row that `layer` reads must be one whole slice of `patches`.

    Returns the index into `patches` that lays out all of them as `picked` has the kept ones, the axis that lists them
    there, and the number of the patch of each element of `patches`.
    """
    operand = products.activation(layer)
    labels = TensorView.whole(patches).labels(between([patches], [operand]))
    rows = products.rows(layer, products.operands(layer).index(operand), labels_of(operand, labels)).flatten(0, 1) - 1
    if rows.min() < 0:
        return None
    places = torch.unravel_index(rows[0], patches.shape)
    within = [axis for axis, place in enumerate(places) if len(place.unique()) > 1]
    slices = element_numbers(patches).movedim(within, list(range(-len(within), 0)))
    if slices.shape[slices.ndim - len(within) :].numel() != rows.shape[1]:
        return None
    slices = slices.reshape(-1, rows.shape[1])
    position = slices.flatten().argsort()
    arrived = position[labels_of(picked, labels) - 1]
    spread = _for_each_row(arrived, slices, len(rows))
    if spread is None:
        return None
    return *spread, (position // slices.shape[1]).view(patches.shape)


def _for_each_row(arrived: Tensor, rows: Tensor, count: int) -> tuple[Tensor, int] | None:
    """Extend a move of `count` rows to all of `rows`. `arrived` has the place of each element in [rows, columns].

    Returns the entries of `rows` in the moved layout, and the axis that lists the rows. There is none unless every row
    stays whole, and has its columns moved alike.
    """
    width = rows.shape[1]
    for axis in reversed(range(arrived.ndim)):
        if arrived.shape[axis] != count:
            continue
        leading = arrived.movedim(axis, 0)
        row, column = leading.reshape(count, -1) // width, leading % width
        if (row == row[:, :1]).all() and (column == column[:1]).all():
            return rows[:, column[0]].movedim(0, axis), axis
    return None


def _kept_numbers(choice: Sequence[Node], patches: Value, numbers: Tensor, axis: int) -> list[Node]:
    """Make nodes that take the model's choice among the patches' numbers. The last gives the kept ones, as [kept]."""
    stand_ins, made = {patches: Value(numbers)}, []
    for node in choice:
        made.append(_again(node, stand_ins))
        stand_ins[node.output] = made[-1].output
    chosen = element_numbers(made[-1].output).movedim(axis, 0)
    firsts = Gather(chosen.reshape(len(chosen), -1)[:, 0])
    return [*made, make_node(choice[-1], firsts, "take", Kind.MOVE, made[-1].output)]


def _for_all_patches(node: Node, whole: dict[Value, _AllPatches], kept: Tensor) -> list[Node]:
    """Make a node that does to all patches what `node` does to the kept ones, and enter its results in `whole`.

    None is made if the result for a kept patch would then be another, or if `node` takes the draw again.
    """
    given = varying_inputs(node)
    if any(value not in whole for value in given) or any(value.random for value in node.inputs if value not in given):
        return []
    if node.kind is Kind.MOVE:
        new = _moved(node, whole[given[0]], len(kept)) if len(node.inputs) == len(node.outputs) == 1 else None
    else:
        try:
            new = _again(node, {value: whole[value].value for value in given})
        except RuntimeError:  # it has an operand with a row for each kept patch
            new = None
    if new is None:
        return []
    count = whole[given[0]].value.shape[whole[given[0]].axis]
    for old, value in zip(node.outputs, new.outputs, strict=True):
        for axis in range(value.ndim):
            if value.shape[axis] == count:
                chosen = value.tensor.index_select(axis, kept)
                if chosen.shape == old.shape and same(chosen, recorded(old)):
                    whole[old] = _AllPatches(value, axis)
    return [new]


def _moved(node: Node, given: _AllPatches, count: int) -> Node | None:
    """Make a move of all patches from a move of `count` of them, whose arguments may hold that count."""
    (old,) = node.inputs
    position = element_numbers(old).movedim(given.axis, 0).flatten().argsort().view(old.shape)
    arrived = move(node, {old: position.double() + 1})[0].long() - 1
    rows = element_numbers(given.value).movedim(given.axis, 0)
    spread = _for_each_row(arrived, rows.reshape(len(rows), -1), count) if arrived.min() >= 0 else None
    if spread is None:
        return None
    new = make_node(node, Gather(spread[0]), "take", Kind.MOVE, given.value)
    new.detached = node.detached
    return new


def _again(node: Node, stand_ins: Mapping[Value, Value]) -> Node:
    """Make a node with the operator and the arguments of `node`, but for those in `stand_ins`."""
    args = substitute(node.args, lambda value: stand_ins.get(value, value))
    new = make_node(node, node.op, node.name, node.kind, *args, **node.kwargs)
    new.detached = node.detached
    return new
