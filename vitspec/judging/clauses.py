"""Judge one clause on one model at one size, by its rules in conformance/."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, given
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from vitspec.catalogue import CLAUSES
from vitspec.compat import no_constants_from_source, outside_any_property
from vitspec.errors import VitspecError
from vitspec.measuring.builds import Builds
from vitspec.measuring.case import ModelCase
from vitspec.measuring.likeness import Likeness
from vitspec.outcome import Broken, Held, NotLookedAt, Outcome, gravest, is_refuted
from vitspec.rules import Rule
from vitspec.workers.progress import report

MOST_SHRINKS = 24  # runs of the model that may be spent on a simpler counterexample
_NOT_OF_A_LAYER = NotLookedAt("Its subject lies outside this layer.", is_absent=True)


def judge(
    clause: str, model: ModelCase, builds: Builds | None = None, likeness: Likeness | NotLookedAt | None = None
) -> dict[str, Outcome]:
    """Return how each rule of the clause ends, by the rule's name.

    Every structural rule runs. After a counterexample the others do not, since they would only repeat it. `builds`
    is given at one size, which is where the rules that run once do.
    """
    report(f"{clause}, clause {list(CLAUSES).index(clause) + 1} of {len(CLAUSES)}")
    outcomes: dict[str, Outcome] = {}
    with model.threads():
        for rule in model.rules:
            if rule.clause != clause or (rule.once and not builds):
                continue
            if rule.is_structural or not is_refuted(outcomes.values()):
                outcomes[rule.name] = _outcome(rule, model, builds, likeness)
            else:
                outcomes[rule.name] = NotLookedAt("An earlier rule of this clause is broken.", because=clause)
    return outcomes


def _outcome(rule: Rule, model: ModelCase, builds: Builds | None, likeness: Likeness | NotLookedAt | None) -> Outcome:
    """Run one rule, unless it does not apply to a layer that is judged alone or to a model of this framework."""

    def run(data: object = None) -> Outcome:
        return rule.run(
            model=lambda: model,
            parts=lambda: model.recovery,
            builds=lambda: builds,
            likeness=lambda: likeness,
            data=lambda: data,
        )

    harness, traits = model.built.access.harness, model.built.traits
    if harness and rule.clause in harness.unasked:
        return _NOT_OF_A_LAYER
    if traits and rule.clause in traits.left_out:
        return NotLookedAt(traits.left_out[rule.clause], is_absent=True)
    outcome = for_drawn_examples(run, rule.examples, model.seed) if "data" in rule.needs else run()
    if harness and rule.clause in harness.supplied and isinstance(outcome, Held):
        return replace(_NOT_OF_A_LAYER, remarks=outcome.remarks)  # it holds of the scaffold
    return outcome


class _Enough(BaseException):
    """Ends the search. Hypothesis would take any Exception for a failure to be shrunk."""


def for_drawn_examples(run: Callable[[st.DataObject], Outcome], examples: int, seed: int) -> Outcome:
    """Run a rule on examples that Hypothesis draws, let it shrink one that fails, and return the gravest outcome."""
    outcomes: list[Outcome] = []
    errors: list[VitspecError] = []

    def holds(data: st.DataObject) -> None:
        try:
            outcomes.append(run(data))
        except VitspecError as error:
            errors.append(error)
        if errors or len(outcomes) > examples + MOST_SHRINKS:
            raise _Enough
        if isinstance(outcomes[-1], NotLookedAt) and not outcomes[-1].is_absent:
            raise _Enough
        if isinstance(outcomes[-1], Broken):
            raise AssertionError

    with outside_any_property(), no_constants_from_source(), suppress(_Enough, AssertionError, Flaky):
        test = _with_own_settings(given(st.data())(holds), examples)
        hypothesis.seed(seed)(test)()
    if errors:
        raise errors[0]
    return gravest(reversed(outcomes))  # the last failure is the simplest


def _with_own_settings(test: Callable[[], None], count: int) -> Callable[[], None]:
    """Give a test a value for each of Hypothesis's settings, so that no profile of the user's changes a verdict."""
    settings = hypothesis.settings(
        max_examples=count,
        phases=(Phase.generate, Phase.shrink),
        database=None,
        deadline=None,
        derandomize=False,
        backend="hypothesis",
        print_blob=False,
        report_multiple_bugs=False,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    return settings(test)
