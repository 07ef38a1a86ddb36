"""Measure the logits of an attention made of many steps: factor * q·k, plus a table and a mask."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.numerics import same
from vitspec.recovery.provenance import linear_terms
from vitspec.recovery.spellings.editing import recorded, varying_inputs
from vitspec.recovery.spellings.wiring import Wiring
from vitspec.recovery.views import TensorView, places
from vitspec.tolerances import NEARLY
from vitspec.tracing.graph import Kind, Node, Value
from vitspec.tracing.replay import replay

_MASKING = ("masked_fill", "where")
_OPEN = 50.0  # a logit that is shifted further than this is masked, and has lost digits to the mask
_NORMAL = 1e-200  # a weight above this is far from underflow, so its logarithm has all its digits


@dataclass(frozen=True, eq=False)
class BiasTable:
    """Tensors of the model's own that are added to the scores, such as a relative bias."""

    view: TensorView  # [heads, queries, keys], in the model's own tensors
    weight: float
    added_by: Node


@dataclass(frozen=True, eq=False)
class LogitFormula:
    """How an attention makes its logits of the dot products of its queries and keys."""

    factor: float
    per_score: float  # the part of the factor that comes after the product
    table: BiasTable | None
    fixed: Tensor  # [heads, queries, keys]: what no weight changes, such as a mask
    steps: Sequence[Node]  # from the scores to the logits

    def of(self, scores: Tensor) -> Tensor:
        """Return the logits for these dot products."""
        logits = scores * self.factor + self.fixed
        if self.table is None:
            return logits
        return logits + self.table.view.read() * self.table.weight


def measure_logits(wiring: Wiring, path: Sequence[Node], probe: Mapping[Value, Tensor]) -> LogitFormula | None:
    """Measure the formula of the logits by running `path` on the queries, keys and values of `probe`.

    An online softmax never holds its logits whole, so they are measured in two stretches:

        scores --(factors, tables, masks)--> shifted --(minus a maximum, exp)--> weights

    The first is affine. With the scores at 0 it gives the offset, and the rest is a multiple of q·k. The second may
    hide one more factor, as `exp2` does, which shows in the slope of the weights' logarithm. Returns None unless,
    within each tile, the weights of a query are in proportion to the exp of such logits.
    """
    outputs = [node.output for node in wiring.scores]
    steps = _affine_steps(outputs, path)
    stages = list(outputs)
    for node in steps:
        stages += [value for value in node.outputs if value in wiring.pairs]
    shifted_view = wiring.view(stages)
    weights_view = wiring.view(dict.fromkeys(mix.weights for mix in wiring.mixes))
    wanted = [*shifted_view.values, *weights_view.values]
    found = dict(zip(wanted, replay(wanted, probe, path=list(path)), strict=True))
    scores, shifted, weights = read(wiring.view(outputs), found), read(shifted_view, found), read(weights_view, found)

    def without_scores(tables: Sequence[Value] = (), number: float = 0.0) -> Tensor:
        """Run the affine steps on scores of 0, and with `tables` filled with `number`."""
        given = {value: torch.zeros_like(recorded(value)) for value in outputs}
        given |= {value: torch.full_like(recorded(value), number) for value in tables}
        return shifted_view.read(replay(shifted_view.values, given, path=steps))

    exponent, offset = _exponent(wiring, shifted, weights), without_scores()
    is_open = (offset.abs() < _OPEN) & (weights > 0)
    if exponent is None or not is_open.any():
        return None
    dots, scaled = dot_products(wiring, probe), (shifted - offset)[is_open]
    factor = exponent * _slope(dots[is_open], scaled)
    per_score = exponent * _slope(scores[is_open], scaled)

    table, fixed = None, offset
    added = _added_table(wiring, steps)
    if added is not None:
        view, node = added
        if not view.is_complete:
            return None
        fixed, raised = without_scores(view.values, 0), without_scores(view.values, 1)
        table = BiasTable(view, exponent * float((raised - fixed)[is_open].mean()), node)
    fixed = (fixed * exponent).masked_fill(weights == 0, -math.inf)
    formula = LogitFormula(factor, per_score, table, fixed, steps)
    if not factor or not same(formula.of(dots)[is_open], shifted[is_open] * exponent):
        return None
    return formula


def read(view: TensorView, tensors: Mapping[Value, Tensor]) -> Tensor:
    """Read a view from the given tensors, in place of the recorded ones."""
    return view.read([tensors[value] for value in view.values])


def dot_products(wiring: Wiring, probe: Mapping[Value, Tensor]) -> Tensor:
    """Return q·k of a probe, as [heads, queries, keys]."""
    return read(wiring.queries, probe) @ read(wiring.keys, probe).mT


def _affine_steps(scores: Sequence[Value], path: Sequence[Node]) -> list[Node]:
    """List the nodes that follow the scores for as long as they only move, scale, shift or mask them."""
    reached, steps = set(scores), []
    for node in path:
        inputs = varying_inputs(node)
        is_affine = len(inputs) == 1 and (node.name in _MASKING or bool(linear_terms(node)))
        if reached.issuperset(inputs) and (node.kind is Kind.MOVE or is_affine):
            reached.update(node.outputs)
            steps.append(node)
    return steps


def _exponent(wiring: Wiring, logits: Tensor, weights: Tensor) -> float | None:
    """Return the `a` for which the weights are in proportion to exp(a * logits), or None if there is none.

    It is the slope of their logarithm between neighbours in a tile, which have had the same maximum taken off.
    """
    differences = []
    for mix in wiring.mixes:
        pairs = mix.arranged(wiring.pairs[mix.weights].long() - 1, mix.values.tensor, mix.node.output.tensor)[0]
        x, y = logits.take(pairs), weights.take(pairs)
        usable = (y > _NORMAL) & (x.abs() < -math.log(_NORMAL))
        differences.append(torch.stack([x.diff(), y.log().diff()])[:, usable[..., 1:] & usable[..., :-1]])
    across, up = torch.cat(differences, dim=1)
    slope = _slope(across, up)
    if weights.min() >= 0 and math.isfinite(slope) and same(across * slope, up, NEARLY):
        return slope
    return None


def _slope(x: Tensor, y: Tensor) -> float:
    """Return the slope of the least-squares line through the origin."""
    return float((x * y).sum() / (x * x).sum())


def _added_table(wiring: Wiring, steps: Sequence[Node]) -> tuple[TensorView, Node] | None:
    """Return the view of the model's own tensors that are added to the scores, and the first node that adds one.

    If some are learned, only those count, and a stored mask beside them stays in the fixed part.
    """
    stored = []
    for node in steps:
        if node.name in ("add", "sub") and node.output in wiring.pairs:
            stored += [(node, value) for value in node.inputs if value.stored and not value.varying]
    added = [(node, value) for node, value in stored if value.learned] or stored
    if not added or not all(value.is_floating_point() for _, value in added):
        return None
    where = places(list(dict.fromkeys(value for _, value in added)))
    index = torch.full((math.prod(wiring.shape) + 1,), -1)
    for node, value in added:
        index[wiring.pairs[node.output].long()] = where[value].expand(node.output.shape)
    return TensorView(tuple(where), index[1:].view(wiring.shape)), added[0][0]
