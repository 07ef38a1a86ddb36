"""Measure the logits of an attention made of many steps: factor * q·k, plus a table and a mask."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitspec.recovery.provenance import linear_terms
from vitspec.recovery.spellings.editing import recorded, varying_inputs
from vitspec.recovery.spellings.wiring import Wiring
from vitspec.recovery.views import NEARLY, TensorView, places, same
from vitspec.tracing.graph import Kind, Node, Value
from vitspec.tracing.replay import replay

_MASKING = ("masked_fill", "where")
_OPEN = 50.0  # a logit that is shifted further than this is masked, and has lost digits to the mask
_NORMAL = 1e-200  # a weight above this is far from underflow, so its logarithm has all its digits


@dataclass(frozen=True, eq=False)
class Table:
    view: TensorView  # [heads, queries, keys], in the model's own tensors
    weight: float
    added_by: Node


@dataclass(frozen=True, eq=False)
class Logits:
    factor: float
    per_score: float  # the part of the factor that comes after the product
    table: Table | None
    fixed: Tensor  # [heads, queries, keys]: what no weight changes, such as a mask
    steps: Sequence[Node]  # from the scores to the logits

    def of(self, scores: Tensor) -> Tensor:
        logits = scores * self.factor + self.fixed
        return logits + self.table.view.read() * self.table.weight if self.table else logits


def measure_logits(wiring: Wiring, path: Sequence[Node], probe: Mapping[Value, Tensor]) -> Logits | None:
    """None unless, within each tile, the weights of a query are in proportion to the exp of such logits."""
    outputs = [node.output for node in wiring.scores]
    steps = _affine_steps(outputs, path)
    scores, weights = wiring.view(outputs), wiring.view(dict.fromkeys(mix.weights for mix in wiring.mixes))
    ends = wiring.view([*outputs, *(value for node in steps for value in node.outputs if value in wiring.pairs)])
    values = [*ends.values, *weights.values]
    found = dict(zip(values, replay(values, probe, path=list(path)), strict=True))
    scored, shifted, weighed = (read(view, found) for view in (scores, ends, weights))
    outer = _exponent(wiring, shifted, weighed)

    def at_rest(given: Mapping[Value, Tensor]) -> Tensor:
        zeros = {value: torch.zeros_like(recorded(value)) for value in outputs}
        return ends.read(replay(ends.values, {**zeros, **given}, path=steps))

    offset, exact = at_rest({}), dot_products(wiring, probe)
    is_open = (offset.abs() < _OPEN) & (weighed > 0)
    if outer is None or not is_open.any():
        return None
    factor = outer * _slope(exact[is_open], (shifted - offset)[is_open])
    table, fixed = None, offset
    if added := _added_table(wiring, steps):
        view, node = added
        fixed, raised = (at_rest({one: torch.full_like(recorded(one), n) for one in view.values}) for n in (0, 1))
        table = Table(view, outer * float((raised - fixed)[is_open].mean()), node)
    fixed = (fixed * outer).masked_fill(weighed == 0, -math.inf)
    logits = Logits(factor, outer * _slope(scored[is_open], (shifted - offset)[is_open]), table, fixed, steps)
    is_whole = table is None or table.view.is_complete
    return logits if is_whole and factor and same(logits.of(exact)[is_open], shifted[is_open] * outer) else None


def read(view: TensorView, tensors: Mapping[Value, Tensor]) -> Tensor:
    return view.read([tensors[value] for value in view.values])


def dot_products(wiring: Wiring, probe: Mapping[Value, Tensor]) -> Tensor:
    return read(wiring.queries, probe) @ read(wiring.keys, probe).mT


def _affine_steps(scores: Sequence[Value], path: Sequence[Node]) -> list[Node]:
    reached, steps = set(scores), []
    for node in path:
        inputs = varying_inputs(node)
        is_affine = len(inputs) == 1 and (node.name in _MASKING or bool(linear_terms(node)))
        if reached.issuperset(inputs) and (node.kind is Kind.MOVE or is_affine):
            reached.update(node.outputs)
            steps.append(node)
    return steps


def _exponent(wiring: Wiring, logits: Tensor, weights: Tensor) -> float | None:
    """The slope of the weights' logarithm, from neighbours in a tile, which have the same maximum taken off."""
    rises = []
    for mix in wiring.mixes:
        pairs = mix.arranged(wiring.pairs[mix.weights].long() - 1, mix.values.tensor, mix.node.output.tensor)[0]
        x, y = logits.take(pairs), weights.take(pairs)
        usable = (y > _NORMAL) & (x.abs() < -math.log(_NORMAL))
        rises.append(torch.stack([x.diff(), y.log().diff()])[:, usable[..., 1:] & usable[..., :-1]])
    across, up = torch.cat(rises, dim=1)
    slope = _slope(across, up)
    return slope if weights.min() >= 0 and math.isfinite(slope) and same(across * slope, up, NEARLY) else None


def _slope(x: Tensor, y: Tensor) -> float:
    return float((x * y).sum() / (x * x).sum())


def _added_table(wiring: Wiring, steps: Sequence[Node]) -> tuple[TensorView, Node] | None:
    """The tensors of the model's own that are added to the scores: the learned ones, if there are any."""
    sums = (node for node in steps if node.name in ("add", "sub") and node.output in wiring.pairs)
    added = [(node, value) for node in sums for value in node.inputs if value.stored and not value.varying]
    added = [(node, value) for node, value in added if value.learned] or added
    if not added or not all(value.is_floating_point() for _, value in added):
        return None
    where = places(list(dict.fromkeys(value for _, value in added)))
    index = torch.full((math.prod(wiring.shape) + 1,), -1)
    for node, value in added:
        index[wiring.pairs[node.output].long()] = where[value].expand(node.output.shape)
    return TensorView(tuple(where), index[1:].view(wiring.shape)), added[0][0]
