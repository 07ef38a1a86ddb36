"""`--vit-like`: what `matching.py` asks of each of the two models, in that model's own process."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from vitspec.errors import VitspecError
from vitspec.frameworks.translation import Untranslated
from vitspec.implementations.following import MeasuredSizes, SizeArguments, SizeKind, kinds_taken, plans, size_arguments
from vitspec.implementations.implementation import BuiltCase
from vitspec.judging.cases import Cases
from vitspec.judging.origins import Origins
from vitspec.judging.run import SuiteRun
from vitspec.measuring.case import ModelCase
from vitspec.measuring.likeness import Likeness, Outline
from vitspec.measuring.outline import outline
from vitspec.outcome import Crash, NotLookedAt, Unverified, unreadable
from vitspec.rules import load_rules


@dataclass(frozen=True)
class _Follower:
    """A model that was built to follow the sizes of another."""

    model: ModelCase
    rebuild: Callable[[], BuiltCase]
    follows: bool  # the constructor took the sizes that were asked for


def loads(run: SuiteRun) -> bool:
    """Tell whether the run's target can be loaded with its settings."""
    with suppress(VitspecError, Untranslated):
        return bool(run.cases.implementation)
    return False


def size_arguments_of(run: SuiteRun) -> SizeArguments:
    """Return the kinds of size that the run's model takes as arguments, and their defaults."""
    try:
        return size_arguments(run.cases.implementation.plan)
    except Untranslated as missing:
        raise VitspecError(str(missing)) from None


def outline_at(
    run: SuiteRun,
    free: Collection[SizeKind],
    sizes: MeasuredSizes | None,
    other: Outline | None = None,
    as_cores: frozenset[str] = frozenset(),
) -> Outline | NotLookedAt:
    """Build the model with the `free` kinds of size as in `sizes`, and return its outline or why it was not read.

    The lines that made its layers cost another build, which is saved if nothing sets it apart from `other`. The
    branches at the paths `as_cores` are taken for cores, even if they are known.
    """
    try:
        built = _following(run.cases, free, sizes)
        with built.model.threads():
            found = outline(replace(built.model, as_cores=as_cores) if as_cores else built.model)
        found = replace(found, has_refused=not built.follows, caveats=run.cases.implementation.caveats)
        is_same = other and (found.subject, found.facts, found.sizes) == (other.subject, other.facts, other.sizes)
        if is_same or not built.model.is_small:
            return found
        origins = Origins(built.model, lambda _: built.rebuild().model)
        return replace(found, origins=origins.of_torch_layers())
    except Unverified as unverified:
        return unverified.outcome
    except VitspecError:
        raise
    except Exception as error:
        return unreadable(error)


def set_likeness(run: SuiteRun, likeness: Likeness | NotLookedAt) -> None:
    """Give a run the comparison by which it is to judge `structure.locked`."""
    run.likeness = likeness


def _following(cases: Cases, free: Collection[SizeKind], sizes: MeasuredSizes | None) -> _Follower:
    """Build the model with the `free` kinds of size as in `sizes`, or else small, and the rest at their defaults."""
    own = cases.implementation
    first = None if kinds_taken(own.plan) else cases.drawn[0]
    for plan, follows in plans(own.plan, free, sizes):
        if first and plan.input_shape(first.size) == own.plan.input_shape(first.size):
            return _Follower(cases.model(first), partial(own.build, first), follows)  # which is traced already
        other = Cases(cases.target, cases.settings, cases.suite)
        other.implementation = own.with_plan(plan)
        with suppress(VitspecError, Crash):
            model = other.model(other.canonical)
            model.as_built(model.batch)
            return _Follower(model, partial(other.implementation.build, other.canonical), follows)
    return _Follower(ModelCase(own.own(), cases.settings, rules=load_rules(cases.suite)), own.own, follows=False)
