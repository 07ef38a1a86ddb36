"""`--vit-like`: bring a model and the one that it is to be like to the same sizes, each in its own process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.following import MLP_WIDTH, WIDTH, SizeArguments, Sizes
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
    """A size that both take as an argument is set alike, and small. Any other keeps its default, if it has one.

    Where that does not bring the two to the same sizes, a difference might come of how they were built. They are
    then compared at their defaults.
    """
    their_arguments, our_arguments = pattern.call(SuiteRun.size_arguments), model.call(SuiteRun.size_arguments)
    free, required = our_arguments.kinds & their_arguments.kinds, our_arguments.required | their_arguments.required
    if WIDTH in free:  # beside another width, an MLP's that is given as a number means nothing
        free |= {MLP_WIDTH} & (our_arguments.kinds | their_arguments.kinds)
    for kinds in dict.fromkeys((free, frozenset[str]())):
        theirs = _read(pattern, kinds, None)
        ours = model.call(SuiteRun.outline, kinds, theirs.sizes)
        if isinstance(ours, Outcome):
            return ours
        theirs = theirs if ours.sizes == theirs.sizes else _read(pattern, kinds, ours.sizes)
        measured = sorted((kinds | required) & ours.extents.keys() & theirs.extents.keys())
        apart = [kind for kind in measured if ours.extents[kind] != theirs.extents[kind]]
        pairs = (our_arguments, their_arguments), (their_arguments, our_arguments)
        if not (apart or (MLP_WIDTH in kinds and any(_has_another_mlp(*pair, ours.sizes) for pair in pairs))):
            both = sorted(kinds & our_arguments.defaults.keys() & their_arguments.defaults.keys())
            defaults = {kind: (our_arguments.defaults[kind], their_arguments.defaults[kind]) for kind in both}
            return Likeness(
                pattern.name, ours, theirs, {kind: two for kind, two in defaults.items() if two[0] != two[1]}
            )
    return Outcome(
        "unverified",
        f"It could not be built with the {' and '.join(apart)} of {pattern.name}. Fix their sizes with `arguments`.",
    )


def _has_another_mlp(one: SizeArguments, other: SizeArguments, sizes: Sizes) -> bool:
    """Whether the default MLP width of one is not that which the other, with no such argument, would have."""
    hidden, width = one.defaults.get(MLP_WIDTH), one.defaults.get(WIDTH)
    if MLP_WIDTH in other.kinds or not (hidden and width and sizes.hidden and sizes.width):
        return False
    return hidden not in (sizes.hidden, sizes.hidden * width / sizes.width)


def _read(pattern: Pattern, *request: Any) -> Outline:
    found = pattern.call(SuiteRun.outline, *request)
    if isinstance(found, Outcome):
        place = f" ({found.location})" if found.location else ""
        raise VitspecError(f"Cannot compare it with {pattern.name}, which was not recovered. {found.message}{place}")
    return found
