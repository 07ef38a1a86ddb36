"""Merge a LoRA branch into the linear layer that it runs beside: x W + s (x A) B becomes x (W + s A B)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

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
from vitspec.recovery.views import noise, same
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
        """`matrix` [features, width] is what the steps before have made; None stands for the identity."""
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
        """Whether it has two matrices, which may have been multiplied before they meet the input."""
        matrices = [one for one, step in zip(self.constants, self.steps, strict=True) if step.columns is not None]
        return len(matrices) > 1 or any(map(_is_product_of_weights, matrices))


@dataclass(frozen=True, eq=False)
class _Update:
    steps: tuple[_Step, ...]
    factor: float
    outputs: Tensor  # of the layer
    features: Tensor  # of the branch, one for each of those outputs


@dataclass(frozen=True, eq=False)
class _MergedWeight:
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
    """Returns whether any branch was merged."""
    ends = [node.output for node in scope.nodes if _is_layer(node) and _may_end_branch(node)]
    joins = [node for node in scope.downstream(ends, _is_linear_step) if _is_join(node)]
    merged = False
    for join in joins:
        if any(_merge(trace, scope, join, base, side) for side in (0, 1) for base in _layers_behind(join.args[side])):
            merged, scope = True, Scope(scope.targets)
    return merged


def _merge(trace: Trace, scope: Scope, join: Node, base: Node, side: int) -> bool:
    """Merge what `join` adds to its operand `side` into the layer `base`, if that changes no result."""
    operand, kept, branch = products.activation(base), join.args[side], join.args[1 - side]
    position, source = products.operands(base).index(operand), _before_moves(operand)
    weight, weights = products.operands(base)[1 - position], [factor for _, factor in linear_terms(join)]
    path = between([source], [branch])
    if base in path or weights[side] != 1 or not all(_is_layer(node) or _is_linear_step(node) for node in path):
        return False
    seed = _input_labels(base, source)
    terms = None if seed is None else _terms(source, seed, path, branch)
    if not terms or not all(term.is_factored for term in terms):
        return False
    entries = products.rows(base, 1 - position, element_numbers(weight)).flatten(0, 1)
    to_join = between(base.outputs, [kept])
    arrived = follow({base.output: _output_labels(base, position)}, to_join).get(kept)
    if arrived is None:
        return False
    updates = []
    for term in terms:
        ours, theirs = (one.long().flatten() - 1 for one in torch.broadcast_tensors(arrived, term.labels))
        both = (ours >= 0) & (theirs >= 0)
        features = torch.full((len(entries),), -1)
        features[ours[both] % len(entries)] = theirs[both] % term.features
        outputs = (features >= 0).nonzero()[:, 0]
        updates.append(_Update(term.steps, term.factor * weights[1 - side], outputs, features[outputs]))
    constants = [constant for term in terms for constant in term.constants]
    merged = make_node(base, _MergedWeight(entries, tuple(updates)), "merged_weight", Kind.OTHER, weight, *constants)
    args = substitute(base.args, lambda value: merged.output if value is weight else value)
    layer = make_node(base, base.op, base.name, base.kind, *args, **base.kwargs)

    # The update now arrives early, so whatever else reads the layer's result must not notice.
    changed = _carriers(base, {*to_join, join}, scope)
    if not _is_exact(source, base, layer, branch, changed, scope):
        return False
    passing = make_node(join, torch.broadcast_to, "copy", Kind.MOVE, kept, tuple(join.output.shape))
    layer.detached, passing.detached = base.detached, any(node.detached for node in (*path, join))
    base.output.held = layer.output.tensor
    take_over(base.output, layer.output)
    take_over(join.output, passing.output)
    refresh([passing if node is join else node for node in changed])
    settle(trace, [merged, layer, passing])
    return True


def _carriers(base: Node, to_join: set[Node], scope: Scope) -> list[Node]:
    """The nodes that carry the layer's result on: moves, biases, and the way to the join."""

    def carries(node: Node) -> bool:
        return is_fixed_move(node) or node in to_join or (node.name == "add" and len(varying_inputs(node)) == 1)

    return [node for node in scope.downstream(base.outputs, carries) if carries(node)]


def _is_exact(source: Value, base: Node, layer: Node, branch: Value, changed: Sequence[Node], scope: Scope) -> bool:
    inside = set(changed)
    values = [base.output, *(value for node in changed for value in node.outputs)]
    exits = [one for one in values if one in scope.targets or not inside.issuperset(scope.users.get(one, ()))]
    probe = {source: noise(source.shape)}
    operand = replay([products.activation(base)], probe)[0]
    result = layer.run(lambda value: operand if value.varying else recorded(value))[0]
    merged = replay(exits, probe | {base.output: result, branch: torch.zeros_like(recorded(branch))})
    return all(map(same, merged, replay(exits, probe)))


def _input_labels(base: Node, source: Value) -> _Term | None:
    """The identity on the rows that `base` reads, as they lie in `source`."""
    operand = products.activation(base)
    arrived = follow({source: numbered(source.shape)}, between([source], [operand])).get(operand)
    if arrived is None or not products.is_plain(base):
        return None
    rows = products.rows(base, products.operands(base).index(operand), arrived).long()
    labels = torch.zeros(source.numel() + 1, dtype=torch.float64)
    labels[rows] = numbered(rows.shape[1:])
    return _Term(labels[1:].view(source.shape), rows.shape[-1])


def _output_labels(node: Node, side: int, groups: int = 1, rows: Tensor | None = None) -> Tensor:
    """Labels for a product's result. `rows` [groups, count] tells which row of the input each of its rows is."""
    places = products.results(node, side, element_numbers(node.output))
    if groups > 1:
        places = places[0].unflatten(1, (groups, -1)).transpose(0, 1)
    slabs, count, outputs = places.shape
    rows = torch.arange(count).expand(slabs, -1) if rows is None else rows
    labels = torch.zeros(node.output.numel(), dtype=torch.float64)
    labels[places] = rows[..., None] * (slabs * outputs) + numbered((slabs, 1, outputs))
    return labels.view(node.output.shape)


def _terms(source: Value, seed: _Term, path: Sequence[Node], end: Value) -> list[_Term] | None:
    """What `end` holds, as a sum of linear maps of the rows. None if it is something else."""
    known = {source: [seed]}
    for node in path:
        if any(value not in known for value in varying_inputs(node)):
            return None
        known |= {value: [] for value in node.outputs}
        for value in varying_inputs(node):
            for term in known[value]:
                results = _through(node, value, term)
                if results is None:
                    return None
                for output, result in zip(node.outputs, results, strict=True):
                    known[output] += [result] if result.labels.any() else []
    return known.get(end)


def _through(node: Node, value: Value, term: _Term) -> list[_Term] | None:
    constants = [one for one in node.inputs if not one.varying and carries_numbers(one)]
    shape = node.output.shape
    if node.kind is Kind.PRODUCT:
        return _through_layer(node, value, term)
    if (node.kind is Kind.MOVE or node.name not in ("mul", "div")) and any(one.stored for one in constants):
        return None  # a bias, which may be zero only for now
    if node.kind is Kind.MOVE:
        return [replace(term, labels=labels) for labels in move(node, {value: term.labels})]
    labels = term.labels.expand(shape)
    if (summands := linear_terms(node)) and not any(one.stored for one in constants):
        factor = sum(weight for summand, weight in summands if summand is value)
        return [replace(term, labels=labels, factor=term.factor * factor)]
    if node.name != "mul" or len(constants) != 1:
        return None
    entries = torch.zeros(term.features, dtype=torch.long)
    entries[(labels[labels > 0].long() - 1) % term.features] = element_numbers(constants[0]).expand(shape)[labels > 0]
    return [replace(term, labels=labels, steps=(*term.steps, _Step(entries)), constants=(*term.constants, *constants))]


def _through_layer(node: Node, value: Value, term: _Term) -> list[_Term] | None:
    side = products.operands(node).index(value)
    matrix, groups = products.operands(node)[1 - side], node.args[8] if node.name == "convolution" else 1
    labels = products.rows(node, side, term.labels).long() - 1
    entries = products.rows(node, 1 - side, element_numbers(matrix))
    if groups > 1:
        labels, entries = labels[0].unflatten(1, (groups, -1)).transpose(0, 1), entries[0].unflatten(0, (groups, -1))
    if labels.min() < 0:
        return None
    step = _Step(entries, labels[:, 0] % term.features)
    results = _output_labels(node, side, groups, labels[..., 0] // term.features)
    return [_Term(results, entries.shape[:2].numel(), term.factor, (*term.steps, step), (*term.constants, matrix))]


def _is_layer(node: Node) -> bool:
    if node.kind is not Kind.PRODUCT or not node.output.varying or len(node.inputs) != 2:
        return False
    is_grouped_pointwise = node.name == "convolution" and not node.args[6] and not products.is_spatial(node)
    is_weighted = node.name != "convolution" or not node.args[1].varying
    return products.is_linear(node) and is_weighted and (products.is_plain(node) or is_grouped_pointwise)


def _is_join(node: Node) -> bool:
    return node.name in ("add", "sub") and len(varying_inputs(node)) == 2


def _is_linear_step(node: Node) -> bool:
    if node.kind is Kind.MOVE:
        return is_fixed_move(node)
    return bool(linear_terms(node)) or (node.name == "mul" and sum(value.varying for value in node.inputs) == 1)


def _is_product_of_weights(value: Value) -> bool:
    return value.stored and any(node.kind is Kind.PRODUCT for node in ancestors([value]))


def _may_end_branch(layer: Node) -> bool:
    value = products.activation(layer)
    while value.node and value.node.name not in ("add", "sub") and _is_linear_step(value.node):
        value = varying_inputs(value.node)[0]
    follows_layer = value.node is not None and _is_layer(value.node)
    return follows_layer or any(not one.varying and _is_product_of_weights(one) for one in layer.inputs)


def _before_moves(value: Value) -> Value:
    """Back to any padding, whose rows the layer reads too."""
    while value.node and is_fixed_move(value.node) and len(value.node.inputs) == 1 and "pad" not in value.node.name:
        value = value.node.inputs[0]
    return value


def _layers_behind(end: Value) -> Iterator[Node]:
    """The latest linear layers whose results reach `end` through moves and sums."""
    pending, seen = [end], {end}
    while pending:
        node = pending.pop().node
        if node and _is_layer(node):
            yield node
        elif node and (node.kind is Kind.MOVE or node.name == "add"):
            fresh = [one for one in varying_inputs(node) if one.level == end.level and one not in seen]
            seen.update(fresh)
            pending += fresh
