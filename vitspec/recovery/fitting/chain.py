"""From the last block's tokens to one output, as a chain of steps."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from vitspec.recovery import faults
from vitspec.recovery.fitting.activations import IN_MLP, fit_activation
from vitspec.recovery.fitting.linear import Linear, Misaligned, linear_after, operand_values
from vitspec.recovery.fitting.mlp import read_mlp
from vitspec.recovery.fitting.norms import fit_norm, leading_norm, not_a_norm
from vitspec.recovery.fitting.pooling import fit_pooling, fit_score_pool, pooling, read_attention_pool
from vitspec.recovery.fitting.residual import find_join, fit_residual
from vitspec.recovery.fitting.scaling import ARITHMETIC, leading_scaling
from vitspec.recovery.measurements import BranchSum, Pooled
from vitspec.recovery.part import StreamView
from vitspec.recovery.provenance import element_numbers, expand
from vitspec.recovery.reading import Faulty, Reading, Unrecognised
from vitspec.recovery.views import Segment, TensorView, is_scrambled, labels_of
from vitspec.reference import parts as specs
from vitspec.results import Location
from vitspec.tracing import products
from vitspec.tracing.graph import Kind, Node, Scope, Value, between, computing, no_product, reads

AT_THE_END = (*IN_MLP, "sigmoid", "unit length", "log_softmax", "softmax")


class Chain:
    """The walk from the stream to `end`. `view` is where it stands, with a row for each of `tokens`, or one row.

    It takes the products level by level, and between them whichever of a norm, an activation, a pooling and a scaling
    fits. For `self.head(self.norm(x[:, 0]))`, the index narrows `tokens` to [0], and the norm becomes the first step.
    The pooling is added only when the linear layer needs it, so the steps are (norm, token 0, linear), just as they
    are for `self.head(self.norm(x)[:, 0])`.
    """

    def __init__(self, reading: Reading, part: str, start: StreamView, end: Sequence[Value]) -> None:
        self.reading, self.part, self.start, self.end = reading, part, start, tuple(end)
        stream = start.view
        self.view, self.count = stream, start.stream.tokens
        self.tokens: list[int] | None = list(range(stream.shape[0]))
        self.steps: list[specs.PartSpec] = []
        self.scope = Scope(end, min(value.order for value in stream.values))
        self.chosen_at: Location | None = None
        levels: dict[int, list[Node]] = {}
        for node in between(stream.values, end):
            if node.kind is Kind.PRODUCT:
                levels.setdefault(node.output.level, []).append(node)
        self.levels = [levels[level] for level in sorted(levels)]

    @property
    def role(self) -> str:
        return f"{self.part}.{len(self.steps)}"

    @property
    def prefix(self) -> int:
        """How many tokens may be of the prefix. Where it is not known which is which, any that are picked out may."""
        is_known = self.start.has_prefix or len(self.tokens or ()) == self.count
        return self.start.stream.prefix if is_known else self.count

    @property
    def location(self) -> Location | None:
        return self.reading.sites.get(f"{self.part}.0")

    @property
    def index(self) -> Tensor:
        """The place of each element of `view` in the result of the steps so far."""
        width = self.view.shape[1]
        return torch.tensor(self.tokens or [0])[:, None] * width + torch.arange(width)

    def walk(self) -> None:
        while self.levels:
            if not all(map(products.is_linear, self.levels[0])):
                raise Unrecognised(
                    "attention after the last block that is no known pooling", self.levels[0][0].location
                )
            if not self._residual_mlp():
                self._advance(operand_values(self.levels[0]))
                self._linear_step()
        self._advance(self.end)
        self.settle()

    def _advance(self, targets: Sequence[Value]) -> None:
        """Take the steps without products, as far as `targets`."""
        scope = Scope(targets, min(value.order for value in self.view.values))
        while True:
            self._select(scope)
            if not any(node.kind is not Kind.MOVE for node in between(self.view.values, targets)):
                # Tokens that are only joined side by side.
                if self.tokens and len(self.tokens) > 1 and self.levels and len(targets) == 1 and self._is_wider():
                    self._pool(targets)
                return
            cuts = list(scope.cuts(self.view.values, no_product))
            if not (self._norm(cuts) or self._activation(cuts) or self._pool_or_scaling(cuts)):
                raise self._unknown(cuts, targets)

    def _is_wider(self) -> bool:
        node = self.levels[0][0]
        operand = products.activation(node)
        return products.rows_shape(node, products.operands(node).index(operand))[-1] > self.view.shape[1]

    def _select(self, scope: Scope) -> None:
        """Drop the tokens that go no further."""
        if self.tokens is None:
            return
        for cut in list(scope.cuts(self.view.values, lambda node: node.kind is Kind.MOVE)):
            if cut.numel() < self.view.index.numel():
                there = self.view.at(cut)
                kept = (there.index >= 0).all(dim=1)
                if int(kept.sum()) * there.shape[1] != cut.numel():
                    raise Faulty(faults.WrongReadout(cut.location, faults.Output.PARTS_OF_TOKENS))
                self.tokens = [token for token, keep in zip(self.tokens, kept.tolist(), strict=True) if keep]
                self.view, self.chosen_at = there[kept], cut.location

    def settle(self) -> None:
        """Make a pooling step of a single token. It is done late, so that a norm comes first in any spelling."""
        if self.tokens and len(self.tokens) == 1 and self.count > 1:
            part = pooling("token", self.tokens, self.prefix, self.count - self.prefix, self.chosen_at)
            self._add_pool(specs.PoolSpec((part,)), self.chosen_at)

    def _add_pool(self, spec: specs.PoolSpec, location: Location | None) -> None:
        picked = tuple(sorted({token for part in spec.parts for token in part.tokens}))
        if self.start.has_prefix or not picked:
            self.reading.measure(Pooled(location, picked, self.prefix))
        self.reading.assign(self.role, location)
        self.steps.append(spec)
        self.tokens = None

    def _norm(self, cuts: Sequence[Value]) -> bool:
        # Views that follow the norm are left alone: a later step may read its result by another way.
        computed = [cut for cut in cuts if cut.node and (cut.node.kind is not Kind.MOVE or len(cut.node.inputs) > 1)]
        fit = leading_norm(self.reading, self.view, computed)
        if fit:
            self.steps.append(fit.assign(self.reading, self.role))
            self.view = fit.gives
        return fit is not None

    def _activation(self, cuts: Sequence[Value]) -> bool:
        for cut in reversed([cut for cut in cuts if cut.numel() == self.view.index.numel()]):
            segment = Segment(self.view, self.view.at(cut))
            if not segment.arithmetic or not segment.end.is_complete:
                continue
            activation = fit_activation(segment, self.view.shape, AT_THE_END)
            if activation:
                if activation.name != "identity":
                    self.settle()
                    self.reading.assign(self.role, segment.arithmetic[-1].location)
                    self.steps.append(activation)
                self.view = segment.end
                return True
        return False

    def _pool_or_scaling(self, cuts: Sequence[Value]) -> bool:
        """Take a pooling, or else a scaling. `(x / n).sum(1)` is a mean, and `(x * 8).mean(1)` a factor before one."""
        try:
            return self._pool(cuts) or self._scaling(cuts)
        except Unrecognised as problem:
            fault = problem.fault if isinstance(problem, Faulty) else None
            if isinstance(fault, faults.UnscaledMean) and self._makes_a_sum(fault.total, fault.total / fault.weight):
                raise
            # A factor before a sum is its divisor, and the fault is that of both together.
            scaling = leading_scaling(self.reading, self.view, cuts)
            if scaling is None or not (self._pools_soundly(scaling.segment.end, cuts) and self._scaling(cuts)):
                raise
            return True

    def _scaling(self, cuts: Sequence[Value]) -> bool:
        scaling = leading_scaling(self.reading, self.view, cuts)
        if scaling is None:
            return False
        last, end = self.steps[-1] if self.steps else None, scaling.segment.end
        if isinstance(scaling.spec, specs.FactorSpec) and isinstance(last, specs.PoolSpec):
            for part in last.parts:
                count = len(part.tokens) + part.patches * self.start.stream.patches
                if part.how == "mean" and self._makes_a_sum(scaling.spec.factor, count):
                    return False
        # On the class logits it must come last: before an activation it may be part of that, as in a soft cap.
        is_on_logits = not self.levels and any(isinstance(step, specs.DenseSpec) for step in self.steps)
        if is_on_logits and any(node.name not in ARITHMETIC for node in computing(between(end.values, self.end))):
            return False
        self.reading.assign(self.role, scaling.segment.location, weight=scaling.gain, bias=scaling.bias)
        self.steps.append(scaling.spec)
        self.view = end
        return True

    def _pools_soundly(self, view: TensorView, cuts: Sequence[Value]) -> bool:
        """Tell whether the pooling among `cuts` has no fault if it begins at `view`, or after further scalings."""
        later = [cut for cut in cuts if cut.order > view.values[0].order]
        try:
            return self._find_pool(view, later) is not None
        except Unrecognised:
            scaling = leading_scaling(self.reading, view, later)
            return scaling is not None and self._pools_soundly(scaling.segment.end, later)

    def _makes_a_sum(self, factor: float, count: float) -> bool:
        """Tell whether a factor undoes the division of a mean of `count` tokens. The width's root may by chance."""
        return math.isclose(factor, count) and not math.isclose(factor**2, self.view.shape[1])

    def _pool(self, cuts: Sequence[Value]) -> bool:
        found = self._find_pool(self.view, cuts)
        if found:
            spec, segment = found
            self._add_pool(spec, segment.location)
            self.view = TensorView(segment.end.values, segment.end.index.reshape(1, -1))
        return found is not None

    def _find_pool(self, view: TensorView, cuts: Sequence[Value]) -> tuple[specs.PoolSpec, Segment] | None:
        if self.tokens is None or len(self.tokens) == 1:
            return None
        width, fault = view.shape[1], None
        # The last that fits, since a mean may be written as a sum and a division.
        for cut in reversed(cuts):
            if cut.numel() % width == 0 and cut.numel() <= 3 * width:
                segment = Segment(view, TensorView((cut,), element_numbers(cut).reshape(-1, width)))
                try:
                    spec = fit_pooling(segment, self.tokens, self.prefix, self.count - self.prefix)
                except Unrecognised as lost:
                    fault = lost
                    continue
                if spec:
                    return spec, segment
        if fault:
            raise fault
        return None

    def _unknown(self, cuts: Sequence[Value], targets: Sequence[Value]) -> Unrecognised:
        whole = [cut for cut in cuts if cut.numel() == self.view.index.numel()]
        for cut in whole:
            segment = Segment(self.view, self.view.at(cut))
            softmax = any("softmax" in node.name for node in segment.path)
            if softmax and self.steps and isinstance(self.steps[-1], specs.DenseSpec):
                return Faulty(faults.WrongReadout(segment.location, faults.Output.SOFTMAX_ON_OTHER_AXIS))
            if segment.end.is_complete and not segment.is_pointwise and not softmax:
                longest = Segment(self.view, self.view.at(whole[-1]))
                problem = not_a_norm(self.reading, longest, faults.NormPlace.AFTER_BLOCKS)
                is_in_head = any(isinstance(step, specs.DenseSpec | specs.NormSpec) for step in self.steps)
                return problem.as_unknown() if is_in_head and isinstance(problem, Faulty) else problem
        step = next(node for node in between(self.view.values, targets) if node.kind is not Kind.MOVE)
        return Unrecognised(
            f"a step in the readout (`{step.name}`) that is no known norm, pooling or activation", step.location
        )

    def _linear(self) -> Linear:
        try:
            return linear_after(self.view, self.levels.pop(0), self.scope)
        except Misaligned as misaligned:
            raise Unrecognised(
                f"a layer in the readout that reads {misaligned.how}", misaligned.location
            ) from misaligned

    def _linear_step(self) -> None:
        self.settle()
        layer = self._linear()
        scores = self.tokens and layer.gives.shape[1] == 1
        end = fit_score_pool(self.reading, self.view, layer, self.scope) if scores else None
        if end:
            self.steps.append(specs.ScorePoolSpec(layer.assign(self.reading, f"{self.role}.score"), self._skips(layer)))
            self.levels = [nodes for nodes in self.levels if nodes[0].order > end.values[0].order]
            self.view, self.tokens = end, None
            return
        pools = len(self.levels) >= 2 and not any(map(products.is_linear, self.levels[1]))
        if pools and self.tokens and all(map(products.is_linear, self.levels[0])):
            levels, skips = [*self.levels, []][:3], self._skips(layer)
            self.reading.assign(self.role, layer.location)
            spec, self.view, taken = read_attention_pool(self.reading, self.role, layer, levels, self.scope, skips)
            self.levels, self.tokens = self.levels[taken:], None
            self.steps.append(spec)
            return
        self.steps.append(specs.DenseSpec(layer.gives.shape[1], layer.assign(self.reading, self.role)))
        self.view = layer.gives

    def _skips(self, layer: Linear) -> int:
        """Count the leading tokens that a learned pooling leaves out."""
        skips = self.count - layer.reads.shape[0]
        if self.tokens != list(range(skips, self.count)) or skips > self.prefix:
            raise Unrecognised("attention pooling over part of the patches", layer.location)
        return skips

    def _residual_mlp(self) -> bool:
        if self.tokens is not None or len(self.levels) < 2:
            return False
        beyond = operand_values(self.levels[2]) if len(self.levels) > 2 else self.end
        if not any(reads(value, self.view.values) for value in beyond):
            return False
        first = self._linear()
        mlp, second = read_mlp(self.reading, f"{self.role}.mlp", first, self.levels.pop(0), self.scope)
        norm = fit_norm(self.reading, Segment(self.view, first.reads))
        join = find_join(second.gives, self.scope)
        total = fit_residual(self.reading, self.view, first.reads, second.gives, join)
        weights = total.skip_weight, total.branch_weight
        self.reading.measure(BranchSum(join.location, "MLP after pooling", *weights, None, total.from_normed))
        if not norm or total.layer_scale or total.late_bias or total.from_normed or weights != (1, 1):
            raise Unrecognised("an MLP after pooling that is not x + mlp(norm(x))", join.location)
        self.steps.append(specs.ResidualMlpSpec(norm.assign(self.reading, f"{self.role}.norm"), mlp))
        self.view = join.stream
        return True


def read_readout(chain: Chain) -> tuple[specs.Steps, Tensor]:
    """Return a readout's steps, and the place of each element of the model's output in their result."""
    (output,) = chain.end
    heads = _averaged_heads(chain.view, output)
    if heads:
        return _read_average(chain, heads)
    chain.walk()
    # After a linear layer the features may be pixels, which a decoder is free to lay out as an image.
    decoded = any(isinstance(step, specs.DenseSpec) for step in chain.steps)
    return tuple(chain.steps), bind(chain.view, output, chain.tokens, decoded)


def bind(view: TensorView, output: Value, rows: Sequence[int] | None = None, any_layout: bool = False) -> Tensor:
    """Find where each element of `output` lies in the reference's tensor, of which `view` holds `rows`."""
    label = labels_of(output, view.labels(between(view.values, [output]))) - 1
    width = view.shape[-1]
    if label.min() < 0 or len(label.unique()) % width:
        raise Unrecognised("an output that is part of a known tensor, or is joined to something else", output.location)
    if not any_layout and view.index.ndim == 2 and label.ndim > 2 and is_scrambled(label + 1, width):
        raise Faulty(faults.WrongReadout(output.location, faults.Output.SCRAMBLED))
    return label if rows is None else torch.tensor(rows)[label // width] * width + label % width


def _averaged_heads(stream: TensorView, output: Value) -> list[tuple[Node, float]]:
    """If the output is a weighted sum of several heads, list the last product of each, with its weight."""
    if output.level <= stream.values[0].level:
        return []
    heads = []
    for term in expand(output, element_numbers(output)).pieces:
        if term.index.min() < 0:  # it is joined to the others, and not added
            return []
        if isinstance(term.origin, Value) and term.origin.varying:
            node = term.origin.node
            if node is None or node.kind is not Kind.PRODUCT:
                return []
            heads.append((node, term.factor))
    if len(heads) < 2:
        return []
    for (first, _), (second, _) in product(heads, repeat=2):
        if between([first.output], [second.output]):  # a term that another is computed from is a skip connection
            return []
    return sorted(heads, key=lambda head: head[0].order)


def _read_average(whole: Chain, heads: list[tuple[Node, float]]) -> tuple[specs.Steps, Tensor]:
    reading, part, (output,) = whole.reading, whole.part, whole.end
    if any(abs(weight * len(heads) - 1) > 1e-12 for _, weight in heads):
        raise Faulty(faults.SummedHeads(output.location, tuple(weight for _, weight in heads)))
    chains = []
    for number, (node, _) in enumerate(heads):
        biased = linear_end(node, Scope([output], node.order - 1))
        chains.append(Chain(reading, f"{part}.0.heads.{number}", whole.start, [biased]))
        chains[-1].walk()
    if any(chain.tokens is not None for chain in chains):
        raise Unrecognised("heads that are averaged token by token", output.location)
    reading.assign(f"{part}.0", output.location)
    average = specs.AverageSpec(tuple(tuple(chain.steps) for chain in chains))
    return (average,), bind(chains[0].view, output)


def linear_end(node: Node, scope: Scope) -> Value:
    """Return a product's output, once its bias is added."""
    for step in scope.downstream([node.output], lambda step: step.kind is Kind.MOVE):
        if step.name == "add" and not all(value.varying for value in step.inputs):
            return step.output
    return node.output
