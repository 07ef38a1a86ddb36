"""Run a rule on examples that Hypothesis draws, and let it shrink one that fails."""

from collections.abc import Callable
from contextlib import suppress

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, given
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from vitspec.compat import no_constants_from_source, outside_any_property
from vitspec.errors import VitspecError
from vitspec.outcome import Broken, NotLookedAt, Outcome, gravest

MOST_SHRINKS = 24  # runs of the model that may be spent on a simpler counterexample


class _Enough(BaseException):
    """Hypothesis would take any Exception for a failure to be shrunk."""


def for_drawn_examples(run: Callable[[st.DataObject], Outcome], examples: int, seed: int) -> Outcome:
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
        hypothesis.seed(seed)(_own_settings(examples)(given(st.data())(holds)))()
    if errors:
        raise errors[0]
    return gravest(reversed(outcomes))  # the last failure is the simplest


def _own_settings(count: int) -> hypothesis.settings:
    """All of them, so that no profile of the user's changes a verdict."""
    return hypothesis.settings(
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
