"""`--vit-like`: bring a model and the one that it is to be like to the same sizes, each in its own process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.implementations.following import MeasuredSizes, SizeArguments, SizeKind
from vitspec.judging.cases import Target
from vitspec.judging.outlining import loads, outline_at, set_likeness, size_arguments_of
from vitspec.judging.run import LOCKED, SuiteRun
from vitspec.measuring.core_matching import Matcher, NoMatch
from vitspec.measuring.likeness import Likeness, Outline
from vitspec.measuring.threads import suitable_threads
from vitspec.outcome import NotLookedAt, Unverified
from vitspec.results import Result
from vitspec.workers.hosting import Worker, hosted

Answer = TypeVar("Answer")

# At one size alone, a hard-coded number could happen to be the right one.
_SECOND_SIZES = MeasuredSizes(
    (16, 16), (8, 8), channels=2, width=48, heads=4, head_size=12, depth=2, hidden=68, classes=11
)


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
        """Call a function of outlining.py on this model in its own process, unless the answer is known."""
        key = function, *arguments
        if key not in self._answers:
            try:
                self._answers[key] = self._ask(function, arguments)
            except VitspecError as error:
                self._answers[key] = VitspecError(f"Cannot compare it with {self.name}. {error}")
        if isinstance(self._answers[key], VitspecError):
            raise self._answers[key]
        return self._answers[key]

    def _ask(self, function: Callable[..., Answer], arguments: tuple[Any, ...]) -> Answer:
        """Ask a worker. Arguments that are set for all the models are dropped if this one does not load with them."""
        bare = replace(self.settings, arguments={}, call_arguments={}, call=None)
        if bare != self.settings:
            with hosted(SuiteRun(self.target, self.settings), self.target, self.settings) as worker:
                if worker.call(loads):
                    return worker.call(function, *arguments)
            self.settings = bare
        with hosted(SuiteRun(self.target, bare), self.target, bare) as worker:
            return worker.call(function, *arguments)


def judged(model: Worker[SuiteRun], clauses: Sequence[str], pattern: Pattern | None) -> Result:
    """Judge a model in its worker, and compare it with `pattern` if there is one.

    All the clauses run before any is reported, since only then is it known which failure explains which.
    """
    if pattern and LOCKED in clauses:
        others = [clause for clause in clauses if clause != LOCKED]
        if model.call(SuiteRun.check_all, others):
            model.call(set_likeness, _likeness(model, pattern))
    return model.call(SuiteRun.run, clauses)


def _likeness(model: Worker[SuiteRun], pattern: Pattern) -> Likeness | NotLookedAt:
    try:
        return _matched(model, pattern)
    except Unverified as unverified:
        return unverified.outcome
    except VitspecError as error:
        return NotLookedAt(str(error))


def _matched(model: Worker[SuiteRun], pattern: Pattern) -> Likeness:
    """Build both models at the same sizes, and compare them.

    A size that both take as an argument is set alike, and small. Any other keeps its default, if it has one. If a
    size then differs, that might come of how the two were built, so they are compared at their defaults.
    """
    theirs, ours = pattern.call(size_arguments_of), model.call(size_arguments_of)
    free = both = ours.kinds & theirs.kinds
    if SizeKind.WIDTH in both:  # beside another width, an MLP's that is given as a number means nothing
        free = both | ({SizeKind.MLP} & (ours.kinds | theirs.kinds))
    if free:
        small = _side_by_side(model, pattern, free, both)
        sizes = small.ours.sizes
        hides_an_mlp = SizeKind.MLP in free and (
            _has_another_mlp(ours, theirs, sizes) or _has_another_mlp(theirs, ours, sizes)
        )
        if not small.sizes_apart and not hides_an_mlp:
            return replace(small, other_defaults=_other_defaults(ours, theirs, free))

    found = _side_by_side(model, pattern, frozenset(), ours.required & theirs.required)
    refused: set[SizeKind] = set()
    if found.ours.has_refused:
        refused |= ours.required
    if found.theirs.has_refused:
        refused |= theirs.required
    apart = sorted(kind.value for kind in refused & found.sizes_apart)
    if apart:
        raise Unverified(
            f"It could not be built with the {' and '.join(apart)} of {pattern.name}. Fix their sizes with `arguments`."
        )
    return found


def _side_by_side(
    model: Worker[SuiteRun], pattern: Pattern, free: frozenset[SizeKind], both: frozenset[SizeKind]
) -> Likeness:
    """Let the model follow the pattern's sizes, and the pattern those that the model cannot change.

    `free` are the kinds of size to set, and `both` those that each of the two can set. Models that look alike at the
    first sizes are compared at others too.
    """
    starts: list[MeasuredSizes | None] = [None]
    if both:
        starts.append(_SECOND_SIZES)
    for start in starts:
        theirs = _outline_of(pattern, free, start)
        own_sizes, their_sizes = theirs.sizes, start
        ours = _own_outline(model, free, own_sizes, theirs)
        ignores_an_argument = Likeness(pattern.name, ours, theirs).sizes_apart & both and not ours.has_refused
        if ours.sizes != theirs.sizes and not ignores_an_argument:
            their_sizes = ours.sizes
            theirs = _outline_of(pattern, free, their_sizes)
        # A known branch that stands against a core is read again as one.
        paths = ours.branches & theirs.branches & {*ours.cores, *theirs.cores}
        if not paths <= ours.cores.keys():
            ours = _own_outline(model, free, own_sizes, theirs, paths)
        if not paths <= theirs.cores.keys():
            theirs = _outline_of(pattern, free, their_sizes, None, paths)
        found = Likeness(pattern.name, ours, theirs, unmatched_cores=_unmatched(ours, theirs, sorted(paths)))
        if any(found.contrasts()) or ours.has_refused:
            break
    return found


def _own_outline(model: Worker[SuiteRun], *request: Any) -> Outline:
    found = model.call(outline_at, *request)
    if isinstance(found, NotLookedAt):
        raise Unverified(found.reason, found.location, found.because)
    return found


def _unmatched(ours: Outline, theirs: Outline, paths: Sequence[str]) -> dict[str, NoMatch]:
    matcher, unmatched = Matcher(), {}
    for path in paths:
        with suitable_threads(is_small=True):
            found = matcher.match(ours.cores.get(path), theirs.cores.get(path))
        if isinstance(found, NoMatch):
            unmatched[path] = found
    return unmatched


def _other_defaults(
    ours: SizeArguments, theirs: SizeArguments, free: frozenset[SizeKind]
) -> dict[str, tuple[Any, Any]]:
    """Return both defaults of each size that was set alike for the comparison, where they differ."""
    differing = {}
    for kind in free & ours.defaults.keys() & theirs.defaults.keys():
        if ours.defaults[kind] != theirs.defaults[kind]:
            differing[kind.value] = ours.defaults[kind], theirs.defaults[kind]
    return dict(sorted(differing.items()))


def _has_another_mlp(model: SizeArguments, other: SizeArguments, sizes: MeasuredSizes) -> bool:
    """Tell whether a model's default MLP width is not what the `other`, which has no such argument, would have."""
    hidden, width = model.defaults.get(SizeKind.MLP), model.defaults.get(SizeKind.WIDTH)
    if SizeKind.MLP in other.kinds or not (hidden and width and sizes.hidden and sizes.width):
        return False
    return hidden not in (sizes.hidden, sizes.hidden * width / sizes.width)


def _outline_of(pattern: Pattern, *request: Any) -> Outline:
    found = pattern.call(outline_at, *request)
    if isinstance(found, NotLookedAt):
        place = f" ({found.location})" if found.location else ""
        raise VitspecError(f"Cannot compare it with {pattern.name}, which was not recovered. {found.reason}{place}")
    return found
