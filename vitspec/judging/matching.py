"""`--vit-like`: bring a model and the one that it is to be like to the same sizes, each in its own process."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.judging.cases import Target
from vitspec.judging.run import LOCKED, SuiteRun
from vitspec.measuring.likeness import Likeness, Outline
from vitspec.outcome import Outcome
from vitspec.results import Result
from vitspec.workers.hosting import Worker, hosted

Answer = TypeVar("Answer")


@dataclass(eq=False)
class Pattern:
    """The model that others are to be like. It keeps its answers, since a whole sweep asks it the same."""

    target: Target
    settings: Settings
    _answers: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return SuiteRun(self.target, self.settings).name

    def call(self, function: Callable[..., Answer], *arguments: Any) -> Answer:
        key = function, *arguments
        if key not in self._answers:
            try:
                self._answers[key] = self._asked(function, arguments)
            except VitspecError as error:
                self._answers[key] = VitspecError(f"Cannot compare it with {self.name}. {error}")
        if isinstance(self._answers[key], VitspecError):
            raise self._answers[key]
        return self._answers[key]

    def _asked(self, function: Callable[..., Answer], arguments: tuple[Any, ...]) -> Answer:
        """Arguments that are set for all the models may have names that this one lacks."""
        bare = replace(self.settings, arguments={}, call_arguments={}, call=None)
        if bare != self.settings:
            with hosted(SuiteRun(self.target, self.settings), self.target, self.settings) as worker:
                if worker.call(SuiteRun.loads):
                    return worker.call(function, *arguments)
            self.settings = bare
        with hosted(SuiteRun(self.target, bare), self.target, bare) as worker:
            return worker.call(function, *arguments)


def judged(model: Worker[SuiteRun], clauses: Sequence[str], pattern: Pattern | None) -> Result:
    """All the clauses run before any is reported, since only then is it known which failure explains which."""
    if pattern and LOCKED in clauses and model.call(SuiteRun.check_all, [one for one in clauses if one != LOCKED]):
        try:
            likeness = _matched(model, pattern)
        except VitspecError as error:
            likeness = Outcome("unverified", str(error))
        model.call(SuiteRun.liken, likeness)
    return model.call(SuiteRun.run, clauses)


def _matched(model: Worker[SuiteRun], pattern: Pattern) -> Likeness | Outcome:
    """A size that both take as an argument is set alike, and small. Any other keeps its default, if it has one."""
    their_kinds, their_defaults = pattern.call(SuiteRun.size_arguments)
    our_kinds, our_defaults = model.call(SuiteRun.size_arguments)
    free = our_kinds & their_kinds
    theirs = _read(pattern, free, None)
    ours = model.call(SuiteRun.outline, free, theirs.sizes)
    if isinstance(ours, Outcome):
        return ours
    if ours.sizes != theirs.sizes and their_kinds:
        theirs = _read(pattern, free, ours.sizes)
    measured = sorted(free & ours.extents.keys() & theirs.extents.keys())
    if apart := [kind for kind in measured if ours.extents[kind] != theirs.extents[kind]]:
        return _at_own_sizes(model, pattern, apart)
    both = sorted(free & our_defaults.keys() & their_defaults.keys())
    defaults = {kind: (our_defaults[kind], their_defaults[kind]) for kind in both}
    return Likeness(pattern.name, ours, theirs, {kind: pair for kind, pair in defaults.items() if pair[0] != pair[1]})


def _at_own_sizes(model: Worker[SuiteRun], pattern: Pattern, apart: list[str]) -> Likeness | Outcome:
    """A difference that may come of how the two were built proves nothing."""
    with suppress(VitspecError):
        theirs, ours = _read(pattern, None, None), model.call(SuiteRun.outline, None, None)
        return ours if isinstance(ours, Outcome) else Likeness(pattern.name, ours, theirs, {})
    return Outcome(
        "unverified",
        f"It could not be built with the {' and the '.join(apart)} of {pattern.name}, nor could both be built at their "
        "defaults. Fix the sizes of each with `arguments`.",
    )


def _read(pattern: Pattern, *request: Any) -> Outline:
    found = pattern.call(SuiteRun.outline, *request)
    if isinstance(found, Outcome):
        place = f" ({found.location})" if found.location else ""
        raise VitspecError(f"Cannot compare it with {pattern.name}, which was not recovered. {found.message}{place}")
    return found
