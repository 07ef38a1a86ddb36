"""The sizes at which one implementation is judged, and the model that is built at each."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from torch import nn

from vitspec.config.lock import LEAST_DEPTH
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line, raise_under_tests
from vitspec.implementations.implementation import Draw, Implementation
from vitspec.implementations.loading import load
from vitspec.judging.clauses import judge
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase, recovered
from vitspec.measuring.likeness import Likeness
from vitspec.outcome import Crash, NotLookedAt, Outcome, Unverified, is_refuted
from vitspec.recovery.reading import SingleToken
from vitspec.rules import load_rules
from vitspec.scratch import scratch_storage
from vitspec.tracing.trust import check_tracing

Target = str | nn.Module | Callable[..., Any]

SHRINK_STEPS = 8  # builds that may be spent on a smaller failing case
PYRAMID_CASES = 3


class Cases:
    def __init__(self, target: Target, settings: Settings, suite: Path, loaded: Implementation | None = None) -> None:
        self._loaded = loaded
        self.target, self.settings, self.suite = target, settings, suite
        self.models: dict[Draw, ModelCase] = {}
        self._outcomes: dict[ModelCase, dict[str, dict[str, Outcome]]] = {}  # by clause and rule

    @cached_property
    def implementation(self) -> Implementation:
        check_tracing()
        check_device(self.settings.device)
        return self._loaded or load(self.target, self.settings)

    @cached_property
    def builds(self) -> Builds:
        return Builds(self.implementation, self.drawn[0], self.model(self.drawn[0]))

    def as_locked(self) -> "Cases":
        """At the lock's depth. Format 1 has locked a model at its own size where a config's default is a class."""
        plan, locked = self.implementation.plan, self.settings.locked or {}
        members, least_depth = plan.blueprint.members, int(locked.get(LEAST_DEPTH, 0))
        configs = (name for name, member in members.items() if getattr(member, "is_class_default", False))
        whole = [name for name in configs if not any(key.startswith(f"defaults.{name}.") for key in locked)]
        if not whole and least_depth == plan.least_depth:
            return self
        implementation = load(self.target, self.settings, whole) if whole else self.implementation
        earlier = Cases(self.target, self.settings, self.suite)
        earlier.implementation = implementation.with_plan(replace(implementation.plan, least_depth=least_depth))
        return earlier

    @cached_property
    def canonical(self) -> Draw:
        implementation = self.implementation
        return self._large_enough(implementation.canonical()) if implementation.resizable else self.drawn[0]

    @cached_property
    def drawn(self) -> list[Draw]:
        """Smallest first. Those of a pyramid cost more, so it gets fewer."""
        cases = self.implementation.cases()
        if not self.implementation.resizable:
            return cases
        if (first := self._large_enough(cases[0])) != cases[0]:
            oblong = [case for case in cases if len(set(self.implementation.plan.input_shape(case.size)[-2:])) > 1]
            cases = [first, *map(self._large_enough, dict.fromkeys([*cases[1:PYRAMID_CASES], *oblong[:1]]))]
            cases = list(dict.fromkeys(cases))
        if not self._has_layout(first):
            return cases
        # At some sizes a late stage or a shifted window may have a single token all the same.
        return [case for case in cases if not self._single_token_attentions(case)] or cases

    def _has_layout(self, case: Draw) -> bool:
        recovery = self.model(case).studied(recovered)
        return recovery is not None and recovery.has_layout

    def _large_enough(self, case: Draw) -> Draw:
        """A pyramid leaves a small image one token, which shows nothing of its attention. So enlarge the image."""
        options = {case: self._single_token_attentions(case)}
        for factor in (2, 4, 8):
            if not min(options.values()) or (larger := self.implementation.enlarged(case, factor)) is None:
                break
            options[larger] = self._single_token_attentions(larger, if_unread=options[case])
        best = min(options, key=options.__getitem__)
        self.models = {one: model for one, model in self.models.items() if one == best or one not in options}
        return best

    def _single_token_attentions(self, case: Draw, if_unread: int = 0) -> int:
        try:
            with (model := self.model(case)).threads():
                with suppress(Crash):  # first as its user runs it, so that no global cache starts out in float64
                    model.as_built(model.batch)
                # Over one key, torch may take the weighted sum with no product, and only the softmax shows it.
                unread = (node for part in model.recovery.opaque for node in part.nodes if "softmax" in node.name)
                lone = any(node.output.shape[node.args[1]] == 1 for node in unread)
                return lone + sum(isinstance(part.unknown, SingleToken) for part in model.recovery.parts)
        except VitspecError:
            raise
        except (Crash, Unverified):  # the clauses meet the same, and report it
            return if_unread
        except Exception as error:
            raise_under_tests(error)
            return if_unread

    def model(self, case: Draw) -> ModelCase:
        if case not in self.models:
            implementation = self.implementation
            self.models[case] = ModelCase(
                implementation.build(case),
                self.settings,
                case.seed,
                case.batch,
                load_rules(self.suite),
                implementation.location,
                implementation.defaults(),
            )
        return self.models[case]

    def judged(
        self, clause: str, case: Draw, builds: Builds | None = None, likeness: Likeness | NotLookedAt | None = None
    ) -> dict[str, Outcome]:
        """Return how each rule of a clause ends at one size. The rules run once, however often that is asked."""
        by_clause = self._outcomes.setdefault(self.model(case), {})
        if clause not in by_clause:
            by_clause[clause] = judge(clause, self.model(case), builds, likeness)
        return by_clause[clause]

    def outcomes_of(self, model: ModelCase) -> list[Outcome]:
        """List how each rule that has run on this model has ended, in the order in which they ran."""
        outcomes: list[Outcome] = []
        for by_rule in self._outcomes.get(model, {}).values():
            outcomes += by_rule.values()
        return outcomes

    def shrunk(self, clause: str, case: Draw) -> Draw:
        """Go on from the smallest drawn size that fails, one size at a time."""
        budget = 0 if case == self.drawn[0] else SHRINK_STEPS
        # A limit that is met while shrinking takes nothing from the failure already found.
        with suppress(VitspecError), scratch_storage():
            while budget > 0:
                for smaller in islice(self.implementation.smaller(case), budget):
                    budget -= 1
                    if is_refuted(self.judged(clause, smaller).values()):
                        case = smaller
                        break
                else:
                    break
        return case


def check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise VitspecError(
            f"The device {device!r} is not available here ({shorten(one_line(error), 120)}). "
            "Leave out --vit-device to use the CPU."
        ) from None
