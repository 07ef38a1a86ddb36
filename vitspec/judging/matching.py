"""`--vit-like`: bring a model and the one that it is to be like to the same sizes, each in its own process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.following import SizeArguments, SizeKind, Sizes
from vitspec.judging.cases import Target
from vitspec.judging.outlining import liken, loads, outline_at, size_arguments_of
from vitspec.judging.run import LOCKED, SuiteRun
from vitspec.measuring.likeness import Likeness, Outline
from vitspec.outcome import NotLookedAt, Unverified
from vitspec.results import Result
from vitspec.workers.hosting import Worker, hosted

Answer = TypeVar("Answer")

# At one size alone, a hard-coded number could happen to be the right one.
_SECOND_SIZES = Sizes((16, 16), (8, 8), channels=2, width=48, heads=4, head_size=12, depth=2, hidden=68, classes=11)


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
                if worker.call(loads):
                    return worker.call(function, *arguments)
            self.settings = bare
        with hosted(SuiteRun(self.target, bare), self.target, bare) as worker:
            return worker.call(function, *arguments)


def judged(model: Worker[SuiteRun], clauses: Sequence[str], pattern: Pattern | None) -> Result:
    """All the clauses run before any is reported, since only then is it known which failure explains which."""
    if pattern and LOCKED in clauses and model.call(SuiteRun.check_all, [one for one in clauses if one != LOCKED]):
        try:
            likeness: Likeness | NotLookedAt = _matched(model, pattern)
        except Unverified as unverified:
            likeness = unverified.outcome
        except VitspecError as error:
            likeness = NotLookedAt(str(error))
        model.call(liken, likeness)
    return model.call(SuiteRun.run, clauses)


def _matched(model: Worker[SuiteRun], pattern: Pattern) -> Likeness:
    """A size that both take as an argument is set alike, and small. Any other keeps its default, if it has one.

    If a size then differs, that might come of how the two were built, so they are compared at their defaults.
    """
    theirs, ours = pattern.call(size_arguments_of), model.call(size_arguments_of)
    free = both = ours.kinds & theirs.kinds
    if SizeKind.WIDTH in both:  # beside another width, an MLP's that is given as a number means nothing
        free |= {SizeKind.MLP} & (ours.kinds | theirs.kinds)
    if free and not (small := _side_by_side(model, pattern, free, both)).sizes_apart:
        pairs = (ours, theirs), (theirs, ours)
        if not (SizeKind.MLP in free and any(_has_another_mlp(*pair, small.ours.sizes) for pair in pairs)):
            return replace(small, other_defaults=_other_defaults(ours, theirs, free))
    found = _side_by_side(model, pattern, frozenset(), ours.required & theirs.required)
    unset = (arguments.required for arguments, one in ((ours, found.ours), (theirs, found.theirs)) if one.has_refused)
    if apart := sorted({kind.value for kinds in unset for kind in kinds & found.sizes_apart}):
        raise Unverified(
            f"It could not be built with the {' and '.join(apart)} of {pattern.name}. Fix their sizes with `arguments`."
        )
    return found


def _side_by_side(
    model: Worker[SuiteRun], pattern: Pattern, free: frozenset[SizeKind], both: frozenset[SizeKind]
) -> Likeness:
    """The model follows the pattern's sizes, and the pattern those that the model cannot change. `both` can be set."""
    for start in (None, _SECOND_SIZES) if both else (None,):
        theirs = _read(pattern, free, start)
        ours = model.call(outline_at, free, theirs.sizes, theirs)
        if isinstance(ours, NotLookedAt):
            raise Unverified(ours.reason, ours.location, ours.because)
        found = Likeness(pattern.name, ours, theirs)
        ignores_an_argument = found.sizes_apart & both and not ours.has_refused
        if ours.sizes != theirs.sizes and not ignores_an_argument:
            found = replace(found, theirs=_read(pattern, free, ours.sizes))
        if any(found.contrasts()) or ours.has_refused:
            break
    return found


def _other_defaults(
    ours: SizeArguments, theirs: SizeArguments, free: frozenset[SizeKind]
) -> dict[str, tuple[Any, Any]]:
    known = free & ours.defaults.keys() & theirs.defaults.keys()
    both = {kind.value: (ours.defaults[kind], theirs.defaults[kind]) for kind in known}
    return {words: (first, second) for words, (first, second) in sorted(both.items()) if first != second}


def _has_another_mlp(one: SizeArguments, other: SizeArguments, sizes: Sizes) -> bool:
    """Whether the default MLP width of one is not that which the other, with no such argument, would have."""
    hidden, width = one.defaults.get(SizeKind.MLP), one.defaults.get(SizeKind.WIDTH)
    if SizeKind.MLP in other.kinds or not (hidden and width and sizes.hidden and sizes.width):
        return False
    return hidden not in (sizes.hidden, sizes.hidden * width / sizes.width)


def _read(pattern: Pattern, *request: Any) -> Outline:
    found = pattern.call(outline_at, *request)
    if isinstance(found, NotLookedAt):
        place = f" ({found.location})" if found.location else ""
        raise VitspecError(f"Cannot compare it with {pattern.name}, which was not recovered. {found.reason}{place}")
    return found
