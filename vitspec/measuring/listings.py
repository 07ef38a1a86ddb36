"""The routes of one model at one size, each listed once, and the proof of each that is not the first."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from vitspec.measuring import precision
from vitspec.measuring.batch import batch
from vitspec.measuring.by_part import inputs_of
from vitspec.measuring.case import ModelCase, Modes, per_image_outputs
from vitspec.measuring.conditions import TRAIN, Condition
from vitspec.measuring.proofs import MaskedTrace, Proof, proof_of
from vitspec.measuring.train_mode import training
from vitspec.numerics import Outputs, distance, noise, rms_error
from vitspec.outcome import Crash, Unsupported
from vitspec.results import Location
from vitspec.running.runner import Run
from vitspec.tolerances import TOLERANCE
from vitspec.tracing.epsilons import OwnEpsilons, paired
from vitspec.tracing.graph import Kind, Trace, Value, ancestors
from vitspec.tracing.routes import Route, RouteTable
from vitspec.tracing.widening import (
    NotReplayable,
    exact_constants,
    replay_in_float64,
    rounded_constants,
    use_exact_numbers,
)

Answer = TypeVar("Answer")

_NUDGES = 4  # roundings of a constant that the proved route lacks, whose effect on the output is allowed for


@dataclass(frozen=True)
class Unproved:
    """A route that cannot be computed again in float64, and so can be held only to its own rounding."""

    condition: Condition
    reason: str
    location: Location | None
    error: float | None  # in its own dtype; None if its outputs are random, or not those of eval mode


@dataclass(eq=False)
class Listings:
    """`like` is the model that was read. `model` is that one, or the same at another size."""

    model: ModelCase
    like: ModelCase
    proofs: dict[Route, Proof | Unproved] = field(default_factory=dict)
    _table: RouteTable = field(default_factory=RouteTable)
    _routes: dict[Condition, Route | Crash | Unsupported] = field(default_factory=dict)
    _epsilons: dict[Condition, OwnEpsilons] = field(default_factory=dict)  # by precision
    _expected: dict[bool, Outputs] = field(default_factory=dict)  # for one image, and for a batch

    def route(self, condition: Condition) -> Route:
        """Return the route of a condition. Raise Crash or Unsupported if it has none."""
        if condition not in self._routes:
            try:
                self._routes[condition] = self._listed(condition)
            except (Crash, Unsupported) as stop:
                self._routes[condition] = stop.with_traceback(None)
        route = self._routes[condition]
        if isinstance(route, Exception):
            raise route
        return route

    def is_proved(self, condition: Condition) -> bool:
        """Tell whether a condition takes the very route that is compared with the reference."""
        return self.route(condition) == self.route(Condition(is_single=condition.is_single))

    def proof(self, condition: Condition) -> Proof | Unproved:
        if self.is_proved(condition):
            return Proof(0.0)
        route = self.route(condition)
        if route not in self.proofs:
            if self.model is self.like and condition.train and route == self.route(TRAIN):
                self.proofs[route] = self.model.study(training).proof
            else:
                self.proofs[route] = self._replayed(condition)
        return self.proofs[route]

    def is_unproved(self, condition: Condition) -> bool:
        """Tell whether a condition that has been listed takes a route that could not be computed again."""
        route = self._routes.get(condition)
        return isinstance(route, Route) and isinstance(self.proofs.get(route), Unproved)

    def crashes_unwatched(self, condition: Condition) -> bool:
        """Tell whether a plain call crashes too. A tensor that has no storage, say, only defeats the listing."""

        def call(run: Run, modes: Modes) -> None:
            with self.model.session(run) as session, modes():
                session.call()

        try:
            self._call(condition, call)
        except Crash:
            return True
        return False

    def trace(self, condition: Condition, mean_dropout: bool = False) -> Trace:
        """Record a condition's route in its own dtypes."""

        def record(run: Run, modes: Modes) -> Trace:
            with self.model.session(replace(run, mean_dropout=mean_dropout)) as session, modes():
                return session.trace(as_it_runs=True)

        return self._call(condition, record)

    def _listed(self, condition: Condition) -> Route:
        """List a route. If it takes other epsilons than float64, they are paired with the model's own first."""
        plain = Condition(condition.dtype, condition.autocast)
        route = self._call(condition, self._list)
        if condition.dtype is torch.float64 or plain in self._epsilons:
            return route
        own = self.model.epsilons
        usual = [
            epsilon._replace(value=own.get(epsilon, epsilon.value)) for epsilon in self.route(Condition()).epsilons
        ]
        if set(route.epsilons) <= set(usual):
            return route
        self._epsilons[plain] = {}
        with suppress(Crash, Unsupported):  # this call differs from float64's in nothing but the precision
            self._epsilons[plain] = paired(self._call(plain, self._list).epsilons, usual)
        return self._call(condition, self._list) if self._epsilons[plain] else route

    def _list(self, run: Run, modes: Modes) -> Route:
        return self.model.route(run, self._table, modes)

    def _call(self, condition: Condition, call: Callable[[Run, Modes], Answer]) -> Answer:
        """Make a condition's call. If autocast crashes on a CPU, it casts for all that it would on a GPU."""
        run = condition.run(self.model, self.like.study(training).eval_modules if condition.train else ())
        if condition.dtype is not torch.float64:
            run = replace(run, epsilons=self._epsilons.get(Condition(condition.dtype, condition.autocast), {}))
        try:
            return call(run, partial(precision.products, self.model))
        except Crash:
            if not condition.autocast or condition.device != "cpu":
                raise
        return call(run, partial(precision.as_on_a_gpu, self.model))

    def _replayed(self, condition: Condition) -> Proof | Unproved:
        trace, expected = self.trace(condition), self._expected_for(condition)
        choices = {value: value.tensor.cpu() for value in trace.read_by_python if value.varying}
        try:
            masked, tolerance = self._in_float64(trace, condition)
            proof = proof_of(masked, expected, self.like.main, self.model, tolerance)
            for value, chosen in choices.items():
                if proof.error > TOLERANCE and distance(chosen, value.tensor) > TOLERANCE:
                    raise NotReplayable("Python reads a number from it that depends on how it rounds", value.location)
        except NotReplayable as obstacle:
            return Unproved(condition, str(obstacle), obstacle.location, self._own_error(condition))
        finally:
            trace.discard()
        return proof

    def _own_error(self, condition: Condition) -> float | None:
        """Return a route's error in its own dtypes, with each dropout mask at its mean, if it can be compared."""
        trace, expected = self.trace(condition, mean_dropout=True), self._expected_for(condition)
        own = {name: value.tensor for name, value in per_image_outputs(trace).items()}
        path = ancestors(trace.outputs.values())
        is_random = not self.model.draws and any(node.kind is Kind.RANDOM for node in path)
        trace.discard()
        return None if is_random or not own.keys() >= expected.keys() else rms_error(own, expected)

    def _in_float64(self, trace: Trace, condition: Condition) -> tuple[MaskedTrace, float]:
        """Compute a trace again in float64. Return it with the error that its own rounded constants explain."""
        model, dtype = self.model, condition.dtype
        given = inputs_of(trace, model.weights, condition.images(model))
        rounded: list[Value] = []
        if dtype is not torch.float64:
            rounded = rounded_constants(trace)
            if rounded:
                given |= exact_constants(rounded, model.trace, dtype)
            if any(value.is_floating_point() and not value.varying for value in trace.read_by_python):
                use_exact_numbers(trace, model.trace, dtype)
        unknown = {value: value.tensor.cpu() for value in rounded if value not in given}
        nudged = None
        if unknown:
            replay_in_float64(trace, given | _nudged(unknown, _NUDGES), model.draws)
            nudged = MaskedTrace.of(trace).outputs()
        replay_in_float64(trace, given | _nudged(unknown, 0), model.draws)
        masked = MaskedTrace.of(trace)
        if nudged is None:
            return masked, TOLERANCE
        return masked, TOLERANCE + distance(nudged, masked.outputs())

    def _expected_for(self, condition: Condition) -> Outputs:
        """Return what the proved route gives for the images of a condition."""
        if condition.is_single not in self._expected:
            studied = self.model.studied(batch)
            if studied and not condition.is_single:
                outputs = studied.returned
            else:
                outputs = self.model.run(condition.images(self.model), "on a batch")
            self._expected[condition.is_single] = {name: outputs[name] for name in per_image_outputs(self.like.trace)}
        return self._expected[condition.is_single]


def listings(model: ModelCase) -> Listings:
    return Listings(model, model)


def _nudged(constants: dict[Value, Tensor], roundings: int) -> dict[Value, Tensor]:
    """Widen constants, and move each element that is no whole number up or down by so many of its roundings."""
    found = {}
    for seed, (value, tensor) in enumerate(constants.items()):
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
        factors = 1 + roundings * torch.finfo(tensor.dtype).eps / 2 * noise(wide.shape, seed).sign()
        found[value] = torch.where(wide == wide.real.round(), wide, wide * factors)
    return found
