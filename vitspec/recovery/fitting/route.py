"""The steps on the logits and on the weights: the way from q·k, through the softmax, to the product with the values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch

from vitspec.numerics import noise, same
from vitspec.recovery.fitting.features import learned_factor, plain_factor
from vitspec.recovery.fitting.linear import linear_after
from vitspec.recovery.fitting.norms import leading_norm
from vitspec.recovery.provenance import scalar
from vitspec.recovery.reading import Reading, Unrecognised
from vitspec.recovery.sources import Source
from vitspec.recovery.views import Segment, TensorView
from vitspec.reference.parts.attention_steps import (
    STEPS,
    Elementwise,
    HeadMixSpec,
    LinearAcrossHeads,
    NormAcrossHeads,
    Slot,
)
from vitspec.tracing.graph import Kind, Node, Value, between, no_product

_SPREAD = 3.0  # of a probe, in units of a step's constant: wide enough that a cap or a clamp acts on some elements
_TINY = 2.0**-40  # a number that no cap bends
_LEAST_BOUND = 4.0  # ordinary logits reach a tighter one, which leaves no softmax over q·k
_DIGITS = 12  # a constant that the code holds as its reciprocal is told by these, without the division's rounding


@dataclass(frozen=True, eq=False)
class Route:
    """The steps on either side of the softmax. Each view is [heads, windows, one side, the other]."""

    logits: TensorView  # after the steps on the logits, where the stretch that holds the softmax begins
    maps: TensorView | None  # where that stretch ends, if steps on the weights follow
    last: TensorView  # after the last step; from here on, elements keep their places
    steps: dict[str, Any]  # the setting of each, by the name of its row
    factor: float  # on the scores, before the first step
    temperature: Source | None  # [heads]: a learned factor beside that one

    @property
    def largest_logit(self) -> float:
        """The bound that the element-wise steps put on the logits, which is infinite if they put none."""
        logit = torch.tensor(math.inf, dtype=torch.float64)
        for name, setting in self.steps.items():
            kind = STEPS[name]
            if isinstance(kind, Elementwise) and kind.slot is Slot.LOGITS:
                logit = kind.formula(logit, setting)
        return float(logit)


def read_route(reading: Reading, part: str, scores: TensorView, mixings: Sequence[Sequence[Node]]) -> Route:
    """Try each row of the slots LOGITS and WEIGHTS in turn, going on from where the last step that was found ends.

    `mixings` are the levels of linear layers between the scores and the values. Labels go through such a layer only if
    it is read, so each must be taken by a row. Whatever else is left over lies in the stretch that the caller holds to
    a softmax, or between `last` and the values, where it must be nothing.
    """
    before, after = _split_at_softmax(scores.values, mixings)
    walk = _Walk(reading, part, _by_pair(scores))
    logit_steps = walk.read_slot(Slot.LOGITS, before)
    factor, temperature = 1.0, None
    if logit_steps:
        factor, temperature = _read_factors(reading, logit_steps)
    logits = walk.position
    weight_steps = walk.read_slot(Slot.WEIGHTS, after)
    for step in weight_steps[1:]:
        if plain_factor(step.lead) != 1:
            raise Unrecognised("attention weights that are changed between two known steps", step.lead.location)
    return Route(
        logits=_by_head(logits, scores) if logit_steps else scores,
        maps=_by_head(weight_steps[0].lead.end, scores) if weight_steps else None,
        last=_by_head(walk.position, scores) if walk.settings else scores,
        steps=walk.settings,
        factor=factor,
        temperature=temperature,
    )


def _split_at_softmax(
    scores: Sequence[Value], mixings: Sequence[Sequence[Node]]
) -> tuple[Sequence[Node], Sequence[Node]]:
    """Return the layer that mixes the logits and the one that mixes the weights. Either may be empty."""
    if len(mixings) == 2:
        return mixings[0], mixings[1]
    if not mixings:
        return (), ()
    if has_reduction(scores, mixings[0]):
        return (), mixings[0]
    return mixings[0], ()


def has_reduction(start: Sequence[Value], products: Sequence[Node]) -> bool:
    """Tell whether elements are combined on the way to some products, as a softmax in any spelling combines them."""
    return any(node.kind is Kind.OTHER for node in between(start, [node.output for node in products]))


@dataclass(frozen=True, eq=False)
class _FoundStep:
    setting: Any
    lead: Segment  # from where the search began to where the step does
    gives: TensorView
    factor: float = 1.0  # that is folded into the step, as in `cap * tanh(scores * (scale / cap))`


@dataclass(eq=False)
class _Walk:
    """A place between the scores and the values, as [pairs of tokens, heads], and the steps that lie behind it."""

    reading: Reading
    part: str
    position: TensorView
    settings: dict[str, Any] = field(default_factory=dict)

    def read_slot(self, slot: Slot, mixing: Sequence[Node]) -> list[_FoundStep]:
        steps: list[_FoundStep] = []
        for name, kind in STEPS.items():
            if kind.slot is not slot:
                continue
            path, step = f"{self.part}.{kind.path or name}", None
            if isinstance(kind, LinearAcrossHeads) and mixing:
                step = self._linear(path, mixing)
            elif isinstance(kind, NormAcrossHeads) and mixing:
                step = self._norm(path)
            elif isinstance(kind, Elementwise):
                step = self._elementwise(path, kind)
            if step:
                steps.append(step)
                self.settings[name], self.position = step.setting, step.gives
        return steps

    def _linear(self, path: str, nodes: Sequence[Node]) -> _FoundStep:
        layer = linear_after(self.position, nodes, self.reading.spine.scope)
        if layer.gives.shape != self.position.shape:
            raise Unrecognised("a layer that changes the number of heads", layer.location)
        setting = HeadMixSpec(bias=layer.assign(self.reading, path))
        return _FoundStep(setting, Segment(self.position, layer.reads), layer.gives)

    def _norm(self, path: str) -> _FoundStep | None:
        fit = leading_norm(self.reading, self.position, [node.output for node in self._ahead()])
        if fit is None:
            return None
        return _FoundStep(fit.assign(self.reading, path), Segment(self.position, self.position), fit.gives)

    def _elementwise(self, path: str, kind: Elementwise) -> _FoundStep | None:
        """Look for a stretch that equals the row's formula on noise, with a constant that the stretch itself holds."""
        views = [self.position]
        for node in self._ahead():
            view = self.position.at(node.output)
            if view.is_complete:
                views.append(view)
        for start, end in combinations(views, 2):
            stretch = Segment(start, end)
            if not stretch.arithmetic or not stretch.is_pointwise:
                continue
            factor = _slope_at_zero(stretch) if kind.slot is Slot.LOGITS and not self.settings else 1.0
            for constant in _constants(stretch):
                if abs(constant) < _LEAST_BOUND and kind.slot is Slot.LOGITS:
                    continue
                x = noise(start.shape) * _SPREAD * abs(constant)
                x.view(-1)[:2] = x.new_tensor([-_SPREAD, _SPREAD])[: x.numel()] * abs(constant)
                if same(stretch(x / factor), kind.formula(x, constant)) and _is_only_way(stretch, self.reading):
                    if same(kind.formula(x, constant), x):
                        continue  # with this constant the row does nothing, so any plain factor would match
                    self.reading.assign(path, stretch.location)
                    self.reading.formulas.update(stretch.path)
                    return _FoundStep(constant, Segment(self.position, start), end, factor)
        return None

    def _ahead(self) -> list[Node]:
        """List the operators before the next product that give one number for each pair and head."""
        later = self.reading.spine.scope.downstream(self.position.values, no_product)
        return [node for node in later if no_product(node) and node.output.numel() == self.position.index.numel()]


def _slope_at_zero(stretch: Segment) -> float:
    """Return the factor that a stretch puts on small numbers, which the formulas of the rows leave as they are."""
    slope = float(stretch(torch.full(stretch.start.shape, _TINY, dtype=torch.float64))[0, 0]) / _TINY
    return slope if 0 < slope < _TINY**-0.5 else 1.0


def _is_only_way(stretch: Segment, reading: Reading) -> bool:
    """Tell whether all that goes on from the stretch's start goes through its end."""
    return stretch.end.values[0] in reading.spine.scope.cuts(stretch.start.values, no_product)


def _constants(stretch: Segment) -> list[float]:
    """List the plain numbers in a stretch, with their sizes and reciprocals."""
    constants = []
    for node in stretch.arithmetic:
        for operand in (*node.args, *node.kwargs.values()):
            number = scalar(operand)
            if number:
                constants += [abs(number), number, float(f"{1 / number:.{_DIGITS}g}")]
    return list(dict.fromkeys(constants))


def _read_factors(reading: Reading, steps: Sequence[_FoundStep]) -> tuple[float, Source | None]:
    """Read the scale and the temperature before the first step on the logits. Nothing may lie between two steps."""
    first, *others = steps
    for step in others:
        if plain_factor(step.lead) != 1:
            raise Unrecognised("logits that are changed between two known steps", step.lead.location)
    factor = plain_factor(first.lead)
    if factor is not None:
        return factor * first.factor, None
    learned = learned_factor(reading, first.lead, heads=first.lead.start.shape[1])
    if learned is not None:
        return learned[0] * first.factor, learned[1]
    step_words = "are mixed across heads" if isinstance(first.setting, HeadMixSpec) else "go through a known step"
    raise Unrecognised(f"logits that are changed before they {step_words}", first.lead.location)


def _by_pair(scores: TensorView) -> TensorView:
    return TensorView(scores.values, scores.index.flatten(1).T)


def _by_head(pairs: TensorView, scores: TensorView) -> TensorView:
    return TensorView(pairs.values, pairs.index.T.reshape(scores.shape))
