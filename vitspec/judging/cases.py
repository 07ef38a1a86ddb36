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

from vitspec.config.lock import LEAST_DEPTH, LEAST_SIDE
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError, one_line, raise_under_tests
from vitspec.implementations.implementation import Implementation, SizeCase
from vitspec.implementations.loading import load
from vitspec.judging.clauses import judge
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase, recovered
from vitspec.measuring.likeness import Likeness
from vitspec.outcome import Crash, NotLookedAt, Outcome, Unverified, is_refuted
from vitspec.recovery.reading import SingleToken
from vitspec.rules import Rules, load_rules
from vitspec.scratch import scratch_storage
from vitspec.tracing.lines import KindsOfRun
from vitspec.tracing.trust import check_tracing

Target = str | nn.Module | Callable[..., Any]

SHRINK_STEPS = 8  # builds that may be spent on a smaller failing case
PYRAMID_CASES = 3


class Cases:
    """The sizes of one implementation. Each is built once, and each clause is judged on it once."""

    def __init__(
        self,
        target: Target,
        settings: Settings,
        suite: Path,
        loaded: Implementation | None = None,
        is_brief: bool = False,
    ) -> None:
        """With `is_brief`, the rules that need further builds or drawn examples are left out."""
        self._loaded, self._is_brief = loaded, is_brief
        self.target, self.settings, self.suite = target, settings, suite
        self.models: dict[SizeCase, ModelCase] = {}
        self._outcomes: dict[ModelCase, dict[str, dict[str, Outcome]]] = {}  # by clause and rule

    @cached_property
    def implementation(self) -> Implementation:
        check_tracing()
        check_device(self.settings.device)
        return self._loaded or load(self.target, self.settings)

    @cached_property
    def rules(self) -> Rules:
        rules = load_rules(self.suite)
        return tuple(rule for rule in rules if not (rule.once or "data" in rule.needs)) if self._is_brief else rules

    @cached_property
    def builds(self) -> Builds:
        return Builds(self.implementation, self.drawn[0], self.model(self.drawn[0]))

    def as_locked(self) -> "Cases":
        """Return the cases as the lock has built them, which are these unless it used another depth or size.

        Format 1 has locked a model at its own size where a config's default is a class.
        """
        plan, locked = self.implementation.plan, self.settings.locked or {}
        depth, side = int(locked.get(LEAST_DEPTH, 0)), int(locked.get(LEAST_SIDE, 0))
        kept_whole = []
        for name, member in plan.signature.members.items():
            has_locked_defaults = any(key.startswith(f"defaults.{name}.") for key in locked)
            if getattr(member, "is_class_default", False) and not has_locked_defaults:
                kept_whole.append(name)
        if not kept_whole and (depth, side) == (plan.least_depth, plan.least_side):
            return self
        implementation = load(self.target, self.settings, kept_whole) if kept_whole else self.implementation
        earlier = Cases(self.target, self.settings, self.suite)
        locked_plan = replace(implementation.plan, least_depth=depth, least_side=side)
        earlier.implementation = implementation.with_plan(locked_plan)
        return earlier

    @cached_property
    def canonical(self) -> SizeCase:
        """Return the one size at which the model is locked and compared with others."""
        if not self.implementation.resizable:
            return self.drawn[0]
        return self._large_enough(self.implementation.canonical())

    @cached_property
    def second_model(self) -> ModelCase | None:
        """Return the model at the second size at which it is locked, if it takes two. No clause draws that size."""
        case = self.implementation.second_canonical()
        if case is None:
            return None
        case = self._large_enough(case)
        model = self.model(case)
        del self.models[case]
        return model

    @cached_property
    def drawn(self) -> list[SizeCase]:
        """List the sizes to judge, smallest first. Those of a pyramid cost more, so it gets fewer."""
        cases = self.implementation.cases()
        if not self.implementation.resizable:
            return cases
        first = self._large_enough(cases[0])
        if first != cases[0]:
            oblong = [case for case in cases if self._is_oblong(case)]
            further = dict.fromkeys([*cases[1:PYRAMID_CASES], *oblong[:1]])
            cases = list(dict.fromkeys([first, *map(self._large_enough, further)]))
        if not self._has_layout(first):
            return cases
        # At some sizes a late stage or a shifted window may have a single token all the same.
        return [case for case in cases if not self._single_token_attentions(case)] or cases

    def _is_oblong(self, case: SizeCase) -> bool:
        sides = self.implementation.plan.input_shape(case.size)[-2:]
        return len(set(sides)) > 1

    def _has_layout(self, case: SizeCase) -> bool:
        recovery = self.model(case).studied(recovered)
        return recovery is not None and recovery.has_layout

    def _large_enough(self, case: SizeCase) -> SizeCase:
        """Enlarge the image until as few attentions as possible have a single token, which shows nothing of them.

        A pyramid leaves a small image one token in its last stage. The models of the sizes not taken are dropped.
        """
        counts = {case: self._single_token_attentions(case)}
        for factor in (2, 4, 8):
            if min(counts.values()) == 0:
                break
            larger = self.implementation.enlarged(case, factor)
            if larger is None:
                break
            counts[larger] = self._single_token_attentions(larger, if_unread=counts[case])
        best = min(counts, key=counts.__getitem__)
        for tried in counts:
            if tried != best:
                self.models.pop(tried, None)
        return best

    def _single_token_attentions(self, case: SizeCase, if_unread: int = 0) -> int:
        """Count the attentions that have a single token at this size. If the model is not read, give `if_unread`."""
        try:
            model = self.model(case)
            with model.threads():
                with suppress(Crash):  # first as its user runs it, so that no global cache starts out in float64
                    model.as_built(model.batch)
                count = sum(isinstance(part.unknown, SingleToken) for part in model.recovery.parts)
                return count + _has_softmax_over_one_key(model)
        except VitspecError:
            raise
        except (Crash, Unverified):  # the clauses meet the same, and report it
            return if_unread
        except Exception as error:
            raise_under_tests(error)
            return if_unread

    def model(self, case: SizeCase) -> ModelCase:
        """Return the model at one size, which is built when it is first asked for."""
        if case not in self.models:
            implementation = self.implementation
            earlier = next(iter(self.models.values()), None)
            self.models[case] = ModelCase(
                implementation.build(case),
                self.settings,
                case.seed,
                case.batch,
                self.rules,
                implementation.location,
                implementation.defaults(),
                known_epsilons=earlier.epsilons if earlier else None,
                followed=earlier.followed if earlier else KindsOfRun(),
            )
        return self.models[case]

    def judged(
        self, clause: str, case: SizeCase, builds: Builds | None = None, likeness: Likeness | NotLookedAt | None = None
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

    def shrunk(self, clause: str, case: SizeCase) -> SizeCase:
        """Shrink a size at which a clause fails, one step at a time, for as long as it still fails."""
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


def _has_softmax_over_one_key(model: ModelCase) -> bool:
    """Look in the opaque parts. Over one key, torch may take the weighted sum with no product, so it is not read."""
    for part in model.recovery.opaque:
        for node in part.nodes:
            if "softmax" in node.name and node.output.shape[node.args[1]] == 1:
                return True
    return False


def check_device(device: str) -> None:
    """Raise a VitspecError if this machine has no such device."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise VitspecError(
            f"The device {device!r} is not available here ({shorten(one_line(error), 120)}). "
            "Leave out --vit-device to use the CPU."
        ) from None
