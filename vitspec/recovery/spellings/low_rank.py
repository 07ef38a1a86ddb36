"""Merge a LoRA branch into the linear layer that it runs beside: x W + s (x A) B becomes x (W + s A B).

The *join* is the sum at which the branch meets the result of the *base* layer. The branch may be any chain of linear
maps, gains and moves on the rows that the base reads, and may reach only some of its outputs, as when q and v of a
fused qkv are adapted. The merged weight is a node of the trace, so it is still made of the model's named tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitspec.numerics import noise, same
from vitspec.recovery.provenance import element_numbers, linear_terms
from vitspec.recovery.spellings.editing import (
    is_fixed_move,
    make_node,
    recorded,
    refresh,
    settle,
    take_over,
    varying_inputs,
)
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Trace, Value, ancestors, between, substitute
from vitspec.tracing.numbering import numbered
from vitspec.tracing.replay import carries_numbers, follow, move, replay


@dataclass(frozen=True, eq=False)
class _Step:
    """One linear map of a branch. Without `columns` it only scales each feature."""

    entries: Tensor  # of its constant: [groups, outputs, inputs], or [features]
    columns: Tensor | None = None  # [groups, inputs]: the features that each group reads

    def after(self, matrix: Tensor | None, constant: Tensor, width: int) -> Tensor:
        """Return the matrix of this step, with the numbers of `constant`, after the steps that have made `matrix`.

        Both are [features, width]. None stands for the identity.
        """
        weight = constant.take(self.entries)
        if self.columns is None:
            return weight.diag() if matrix is None else weight[:, None] * matrix
        if matrix is None:
            blank = weight.new_zeros(*weight.shape[:2], width)
            return blank.scatter_add(2, self.columns[:, None].expand_as(weight), weight).flatten(0, 1)
        return (weight @ matrix[self.columns]).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class _Term:
    """A linear function of each row of the layer's input, as it lies in some value."""

    labels: Tensor  # 1 + row * features + feature, and 0 where it adds nothing
    features: int
    factor: float = 1.0
    steps: tuple[_Step, ...] = ()
    constants: tuple[Value, ...] = ()  # one for each step

    @property
    def is_factored(self) -> bool:
        """Tell whether the term has two matrices, which may have been multiplied before they meet the input."""
        matrices = [value for value, step in zip(self.constants, self.steps, strict=True) if step.columns is not None]
        return len(matrices) > 1 or any(map(_is_product_of_weights, matrices))


@dataclass(frozen=True, eq=False)
class _Update:
    """What one term of a branch adds to some rows of the layer's weight."""

    steps: tuple[_Step, ...]
    factor: float
    outputs: Tensor  # of the layer
    features: Tensor  # of the branch, one for each of those outputs


@dataclass(frozen=True, eq=False)
class _MergedWeight:
    """The operator that gives W + s A B, from W and then the constants of each update's steps in turn."""

    entries: Tensor  # [outputs, inputs] of the layer's own weight
    updates: tuple[_Update, ...]

    def __call__(self, weight: Tensor, *constants: Tensor) -> Tensor:
        merged, remaining = weight.reshape(-1), iter(constants)
        for update in self.updates:
            matrix = None
            for step in update.steps:
                matrix = step.after(matrix, next(remaining), self.entries.shape[1])
            assert matrix is not None
            change = matrix[update.features] * update.factor
            merged = merged.index_add(0, self.entries[update.outputs].flatten(), change.flatten())
        return merged.view(weight.shape)


def merge_low_rank(trace: Trace, scope: Scope) -> bool:
    """Merge every LoRA branch of a trace, and tell whether there was any."""
    ends = [node.output for node in scope.nodes if _is_layer(node) and _may_end_branch(node)]
    joins = [node for node in scope.downstream(ends, _is_linear_step) if _is_join(node)]
    has_merged = False
    for join in joins:
        if _merge_at(trace, scope, join):
            has_merged = True
            scope = Scope(scope.targets)  # the graph has changed
    return has_merged


def _merge_at(trace: Trace, scope: Scope, join: Node) -> bool:
    """Try each layer behind either operand of a sum as the base, until one takes the other operand in."""
    for side in (0, 1):
        for base in _layers_behind(join.args[side]):
            if _merge(trace, scope, join, base, side):
                return True
    return False


def _merge(trace: Trace, scope: Scope, join: Node, base: Node, side: int) -> bool:
    """Merge what `join` adds to its operand `side` into the layer `base`, if that changes no result.

    The branch is read as a sum of terms, each a chain of matrices. A new layer with those added to its weight takes
    the place of `base`, and the join then only passes its operand on. Returns whether that was done.
    """
    kept, branch = join.args[side], join.args[1 - side]
    signs = [factor for _, factor in linear_terms(join)]
    source = _before_moves(products.activation(base))
    path = between([source], [branch])
    if base in path or signs[side] != 1 or not all(_is_layer(node) or _is_linear_step(node) for node in path):
        return False
    identity = _input_labels(base, source)
    if identity is None:
        return False
    terms = _terms(source, identity, path, branch)
    if not terms or not all(term.is_factored for term in terms):
        return False

    input_side = products.operands(base).index(products.activation(base))
    to_join = between(base.outputs, [kept])
    arrived = follow({base.output: _output_labels(base, input_side)}, to_join).get(kept)
    if arrived is None:
        return False
    weight = products.operands(base)[1 - input_side]
    entries = products.rows(base, 1 - input_side, element_numbers(weight)).flatten(0, 1)
    updates: list[_Update] = []
    constants: list[Value] = []
    for term in terms:
        updates.append(_update(term, signs[1 - side], arrived, len(entries)))
        constants += term.constants
    merged = make_node(base, _MergedWeight(entries, tuple(updates)), "merged_weight", Kind.OTHER, weight, *constants)
    args = substitute(base.args, lambda value: merged.output if value is weight else value)
    layer = make_node(base, base.op, base.name, base.kind, *args, **base.kwargs)

    # The update now arrives early, so whatever else reads the layer's result must not notice.
    changed = _carriers(base, {*to_join, join}, scope)
    if not _is_exact(source, base, layer, branch, changed, scope):
        return False
    passing = make_node(join, torch.broadcast_to, "copy", Kind.MOVE, kept, tuple(join.output.shape))
    layer.detached = base.detached
    passing.detached = any(node.detached for node in (*path, join))
    base.output.held = layer.output.tensor
    take_over(base.output, layer.output)
    take_over(join.output, passing.output)
    refresh([passing if node is join else node for node in changed])
    settle(trace, [merged, layer, passing])
    return True


def _update(term: _Term, sign: float, arrived: Tensor, width: int) -> _Update:
    """Pair each of a layer's `width` outputs with the term's feature that it meets. `arrived` labels those outputs."""
    arrived, labels = torch.broadcast_tensors(arrived, term.labels)
    of_layer, of_term = arrived.long().flatten() - 1, labels.long().flatten() - 1
    both = (of_layer >= 0) & (of_term >= 0)
    features = torch.full((width,), -1)
    features[of_layer[both] % width] = of_term[both] % term.features
    outputs = (features >= 0).nonzero()[:, 0]
    return _Update(term.steps, term.factor * sign, outputs, features[outputs])


def _carriers(base: Node, to_join: set[Node], scope: Scope) -> list[Node]:
    """List the nodes that carry a layer's result on: moves, biases, and the way to the join."""

    def carries(node: Node) -> bool:
        return is_fixed_move(node) or node in to_join or (node.name == "add" and len(varying_inputs(node)) == 1)

    return [node for node in scope.downstream(base.outputs, carries) if carries(node)]


def _is_exact(source: Value, base: Node, layer: Node, branch: Value, changed: Sequence[Node], scope: Scope) -> bool:
    """Tell whether `layer` without the branch gives what `base` does with it, on noise at `source`.

    They are compared at each value that is used outside the `changed` nodes.
    """
    inside, exits = set(changed), []
    for node in (base, *changed):
        for value in node.outputs:
            if value in scope.targets or not inside.issuperset(scope.users.get(value, ())):
                exits.append(value)
    probe = {source: noise(source.shape)}
    operand = replay([products.activation(base)], probe)[0]
    result = layer.run(lambda value: operand if value.varying else recorded(value))[0]
    merged = replay(exits, probe | {base.output: result, branch: torch.zeros_like(recorded(branch))})
    return all(map(same, merged, replay(exits, probe)))


def _input_labels(base: Node, source: Value) -> _Term | None:
    """Return the term that is the identity on the rows that `base` reads, as they lie in `source`."""
    operand = products.activation(base)
    arrived = follow({source: numbered(source.shape)}, between([source], [operand])).get(operand)
    if arrived is None or not products.is_plain(base):
        return None
    rows = products.rows(base, products.operands(base).index(operand), arrived).long()
    labels = torch.zeros(source.numel() + 1, dtype=torch.float64)
    labels[rows] = numbered(rows.shape[1:])
    return _Term(labels[1:].view(source.shape), rows.shape[-1])


def _output_labels(node: Node, side: int, groups: int = 1, rows: Tensor | None = None) -> Tensor:
    """Label a product's result as a `_Term` is labelled, with the outputs of all its groups side by side.

    `rows` [groups, count] tells which row of the layer's input each of its rows is. By default they are in order.
    """
    places = products.results(node, side, element_numbers(node.output))
    if groups > 1:
        places = _by_group(places, groups)
    slabs, count, outputs = places.shape
    if rows is None:
        rows = torch.arange(count).expand(slabs, -1)
    labels = torch.zeros(node.output.numel(), dtype=torch.float64)
    labels[places] = rows[..., None] * (slabs * outputs) + numbered((slabs, 1, outputs))
    return labels.view(node.output.shape)


def _by_group(rows: Tensor, groups: int) -> Tensor:
    """Split a grouped convolution's [1, rows, channels] into [groups, rows, channels of a group]."""
    return rows[0].unflatten(1, (groups, -1)).transpose(0, 1)


def _terms(source: Value, identity: _Term, path: Sequence[Node], end: Value) -> list[_Term] | None:
    """Write `end` as a sum of linear maps of the rows in `source`, or return None if it is something else.

    `2 * (x @ a @ b) + x @ c` has two terms: the steps (a, b) with the factor 2, and the step (c).
    """
    known = {source: [identity]}
    for node in path:
        inputs = varying_inputs(node)
        if any(value not in known for value in inputs):
            return None
        known |= {output: [] for output in node.outputs}
        for value in inputs:
            for term in known[value]:
                results = _through(node, value, term)
                if results is None:
                    return None
                for output, result in zip(node.outputs, results, strict=True):
                    if result.labels.any():
                        known[output].append(result)
    return known.get(end)


def _through(node: Node, value: Value, term: _Term) -> list[_Term] | None:
    """Return what a term of the input `value` becomes in each output of a node, or None if that is not linear."""
    if node.kind is Kind.PRODUCT:
        return _through_layer(node, value, term)
    constants = [operand for operand in node.inputs if not operand.varying and carries_numbers(operand)]
    has_stored = any(constant.stored for constant in constants)
    if has_stored and (node.kind is Kind.MOVE or node.name not in ("mul", "div")):
        return None  # a bias, which may be zero only for now
    if node.kind is Kind.MOVE:
        return [replace(term, labels=labels) for labels in move(node, {value: term.labels})]
    labels = term.labels.expand(node.output.shape)
    summands = linear_terms(node)
    if summands and not has_stored:
        factor = sum(weight for summand, weight in summands if summand is value)
        return [replace(term, labels=labels, factor=term.factor * factor)]
    if node.name != "mul" or len(constants) != 1:
        return None
    # A gain for each feature, or a stored number for them all.
    (gain,), is_labelled = constants, labels > 0
    features = (labels[is_labelled].long() - 1) % term.features
    entries = torch.zeros(term.features, dtype=torch.long)
    entries[features] = element_numbers(gain).expand(node.output.shape)[is_labelled]
    return [replace(term, labels=labels, steps=(*term.steps, _Step(entries)), constants=(*term.constants, gain))]


def _through_layer(node: Node, value: Value, term: _Term) -> list[_Term] | None:
    """Return a term with one more matrix, or None if the layer reads something outside the term."""
    side = products.operands(node).index(value)
    matrix = products.operands(node)[1 - side]
    groups = node.args[8] if node.name == "convolution" else 1
    labels = products.rows(node, side, term.labels).long() - 1
    entries = products.rows(node, 1 - side, element_numbers(matrix))
    if groups > 1:
        labels, entries = _by_group(labels, groups), entries[0].unflatten(0, (groups, -1))
    if labels.min() < 0:
        return None
    step = _Step(entries, labels[:, 0] % term.features)
    results = _output_labels(node, side, groups, labels[..., 0] // term.features)
    return [_Term(results, entries.shape[:2].numel(), term.factor, (*term.steps, step), (*term.constants, matrix))]


def _is_layer(node: Node) -> bool:
    """Tell whether a node is a linear layer without a bias. A 1x1 convolution may have groups, as in LoRA on qkv."""
    if node.kind is not Kind.PRODUCT or not node.output.varying or len(node.inputs) != 2:
        return False
    if not products.is_linear(node):
        return False
    if node.name != "convolution":
        return True
    weight, is_transposed = node.args[1], node.args[6]
    return not weight.varying and (products.is_plain(node) or not (is_transposed or products.is_spatial(node)))


def _is_join(node: Node) -> bool:
    return node.name in ("add", "sub") and len(varying_inputs(node)) == 2


def _is_linear_step(node: Node) -> bool:
    """Tell whether a node is a fixed move, a sum, or a product with a constant, element by element."""
    if node.kind is Kind.MOVE:
        return is_fixed_move(node)
    return bool(linear_terms(node)) or (node.name == "mul" and sum(value.varying for value in node.inputs) == 1)


def _is_product_of_weights(value: Value) -> bool:
    return value.stored and any(node.kind is Kind.PRODUCT for node in ancestors([value]))


def _may_end_branch(layer: Node) -> bool:
    """Tell whether a layer follows another with only moves and factors between, or has a product for its weight."""
    value = products.activation(layer)
    while value.node and value.node.name not in ("add", "sub") and _is_linear_step(value.node):
        value = varying_inputs(value.node)[0]
    if value.node is not None and _is_layer(value.node):
        return True
    return any(not operand.varying and _is_product_of_weights(operand) for operand in layer.inputs)


def _before_moves(value: Value) -> Value:
    """Go back through the moves that lead to a value, but not through padding, whose rows the layer reads too."""
    while value.node and is_fixed_move(value.node) and len(value.node.inputs) == 1 and "pad" not in value.node.name:
        value = value.node.inputs[0]
    return value


def _layers_behind(end: Value) -> Iterator[Node]:
    """Yield the latest linear layers whose results reach `end` through moves and sums."""
    pending, seen = [end], {end}
    while pending:
        node = pending.pop().node
        if node is None:
            continue
        if _is_layer(node):
            yield node
        elif node.kind is Kind.MOVE or node.name == "add":
            fresh = [value for value in varying_inputs(node) if value.level == end.level and value not in seen]
            seen.update(fresh)
            pending += fresh
