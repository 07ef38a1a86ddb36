"""Hold the trace of any route against eval mode in float64, with each random mask replaced by its mean."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

import torch
from torch import Tensor

from vitspec.measuring.case import ModelCase, per_image_outputs
from vitspec.numerics import Outputs, relative_error
from vitspec.outcome import Unverified
from vitspec.recovery.provenance import linear_terms
from vitspec.results import Location
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.differences import departures, line_only_there, write_only_there
from vitspec.tracing.graph import Kind, Node, Scope, Stack, Trace, Value, between, varying_input
from vitspec.tracing.limits import idle_limits
from vitspec.tracing.masks import Mask, random_draws
from vitspec.tracing.replay import replay

_RATE_DIGITS = 6  # a rate may have gone through float32


@dataclass(frozen=True)
class Proof:
    """How far one route is from the one that was compared with the reference."""

    error: float
    compared: tuple[str, ...] = ()  # its outputs that stand for those of eval mode
    has_other_outputs: bool = False
    drops: Mapping[float, int] = field(default_factory=dict)  # how many numbers its masks draw, at each rate
    drawn_at: tuple[Location | None, ...] = ()  # the lines of those masks
    limits: Mapping[int, Location | None] = field(default_factory=dict)  # as `limits_of` gives them
    departs_at: Location | None = None
    departs_in: tuple[Stack, str] | None = None  # the lines and the module of the first operator that differs
    mask_mean: float = 1.0  # of the mask, if one explains the error
    mask_at: Location | None = None


@dataclass(frozen=True, eq=False)
class MaskedTrace:
    """A trace with the masks on the way to its outputs."""

    trace: Trace
    scope: Scope
    masks: list[Mask]

    @classmethod
    def of(cls, trace: Trace) -> "MaskedTrace":
        scope = Scope([value for value in trace.outputs.values() if value.varying])
        return cls(trace, scope, random_draws(scope)[0])

    def means(self, values: list[Value]) -> list[Tensor]:
        """Return what these values would be with each mask at its mean."""
        if not self.masks:
            return [value.tensor for value in values]
        averaged = {mask.applied: mask.averaged() for mask in self.masks}
        image = self.trace.image
        path = [averaged.get(node, node) for node in between([image], values)]
        return replay(values, {image: image.tensor}, path=path)

    def outputs(self) -> Outputs:
        """Return the means of the outputs that depend on the image."""
        returned = per_image_outputs(self.trace)
        return dict(zip(returned, self.means(list(returned.values())), strict=True))


def proof_of(
    masked: MaskedTrace, expected: Outputs, main: str, model: ModelCase, tolerance: float = TOLERANCE
) -> Proof:
    """Compare a float64 trace with what eval mode gives for the same images. If they differ, find the first line."""
    means = masked.outputs()
    error, compared = _against_eval(means, expected, main)
    drops: Counter[float] = Counter()
    for mask in {mask.drawn: mask for mask in masked.masks if 0 < mask.chance < 1}.values():
        drops[round(mask.rates()[0], _RATE_DIGITS)] += mask.drawn.output.numel()
    drawn_at = tuple(mask.drawn.location for mask in masked.masks)
    proof = Proof(error, compared, list(means) != list(expected), drops, drawn_at, limits_of(masked.scope.nodes))
    if error <= tolerance:
        return replace(proof, error=min(error, TOLERANCE))

    trace = masked.trace
    values = [node.output for node in between([trace.image], per_image_outputs(trace).values())]
    mean_of = dict(zip(values, masked.means(values), strict=True)) if masked.masks else {}
    in_eval = model.record(model.in_float64(trace.image.tensor, "on a batch"))
    returned = [trace.outputs[name] for name in compared]
    parted = departures(returned, in_eval, lambda value: mean_of.get(value, value.tensor))
    if not parted and proof.has_other_outputs:
        return replace(proof, error=0.0)  # it returns what eval mode goes on to combine
    if not parted:  # the same numbers, in other places
        return replace(proof, departs_at=line_only_there(returned[0], in_eval, levels=None))
    first = parted[0]
    location = write_only_there(first, in_eval) or line_only_there(first.output, in_eval) or first.location
    proof = replace(proof, departs_at=location, departs_in=(first.stack, first.module))
    found = _mask_at(first, masked)
    if found is None:
        return proof
    mask, before, after = found
    mean = float(mean_of[after].abs().sum() / mean_of.get(before, before.tensor).abs().sum())
    return replace(proof, mask_mean=mean, mask_at=mask.applied.location)


def limits_of(nodes: Iterable[Node]) -> dict[int, Location | None]:
    """Return where the idle limits act that trained numbers may reach: each as a signed power of two, with its line.

    Two spellings of one clamp give the same. Drawn numbers would never tell a route that has one from one that has not.
    """
    found = {}
    for limit in idle_limits(nodes):
        if limit.is_against_overflow or limit.is_under_a_divisor or not limit.is_set_by_its_operand:
            continue
        for sign in (-1, 1):
            acting = (sign * 2**power for power in range(16) if not limit.lets_through(float(sign * 2**power)))
            found[next(acting, 0)] = limit.node.location
    found.pop(0, None)
    return found


def _against_eval(means: Outputs, expected: Outputs, main: str) -> tuple[float, tuple[str, ...]]:
    """Return how far the outputs of a route are from eval's, and those of them that stand for eval's.

    A model may return more in train mode, such as each of two heads. Then one of them, or a mean, is eval's output.
    """
    is_alike = list(means) == list(expected)
    errors: list[float] = []
    compared: list[str] = []
    for name, output in expected.items():
        candidates = {}
        for key, mean in means.items():
            if mean.shape == output.shape and (key == name or not is_alike):
                candidates[key] = mean
        if not candidates:
            if is_alike or name == main:
                raise Unverified(
                    "In train mode, or in another dtype, the model returns other outputs than it does else."
                )
            continue
        error, keys = _closest_mean(candidates, output)
        # A further output of eval's, such as its features, need not be among them.
        if error <= TOLERANCE or name in means or name == main:
            errors.append(error)
            compared += keys
    return max(errors, default=0.0), tuple(dict.fromkeys(compared))


def _closest_mean(candidates: Outputs, expected: Tensor) -> tuple[float, tuple[str, ...]]:
    """Try each candidate, the mean of each two and that of all. Return the least error, and the names that give it."""
    choices = dict.fromkeys([*combinations(candidates, 1), *combinations(candidates, 2), tuple(candidates)])
    found = []
    for keys in choices:
        mean = torch.stack([candidates[key] for key in keys]).mean(0)
        found.append((relative_error(mean, expected), keys))
    return min(found)


def _mask_at(parted: Node, masked: MaskedTrace) -> tuple[Mask, Value, Value] | None:
    """Find the mask, if any, in the run of scalings that begins at `parted`, and the values around that run."""
    applying = {mask.applied: mask for mask in masked.masks}

    def scales(node: Node) -> bool:
        return node in applying or node.kind is Kind.MOVE or len(linear_terms(node)) == 1

    if not scales(parted):
        return None
    run = [parted] + [node for node in masked.scope.downstream(parted.outputs, scales) if scales(node)]
    applied = [node for node in run if node in applying]
    if not applied:
        return None
    last = [node for node in run if node.kind is not Kind.MOVE or node in applying][-1]
    return applying[applied[0]], varying_input(parted), last.output
